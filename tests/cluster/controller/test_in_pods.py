"""The install's own pods on a real kubelet, from the image and the chart that `scripts/release` has made."""

import asyncio

import aiohttp
import pytest

from moorage import install
from moorage.agent.component import NODE_LABEL, OPERATOR_CLIENT_LABEL
from moorage.api.k8s.pods import PODS
from moorage.api.meta import SYSTEM_NAMESPACE, find_condition
from moorage.api.v1alpha1 import handover
from moorage.runtime.settings import Settings
from moorage.sandbox.setup import admission_is_on
from tests.support import built_image, nvidia
from tests.support.builders import pod
from tests.support.cluster import eventually
from tests.support.gpu_pods import (
    agent_state,
    assert_sees_its_own,
    crash_and_await_restart,
    gpu_pod,
    reporting,
    said,
    seen_by,
)
from tests.support.helm import helm
from tests.support.nvml import StubNvml, a10s

pytestmark = [
    pytest.mark.lengthy,
    pytest.mark.timeout(600),
    pytest.mark.parametrize("lab_plane", [()], indirect=True, ids=["all admission plugins"]),
]
ADOPT = ("--take-ownership", "--server-side=false")
SMALL = ("functions.gateways=1", "install.resources.requests.cpu=10m")
SMALL += ("functions.gatewayResources.requests.cpu=10m",)


@pytest.fixture(scope="module", autouse=True)
def image():
    built_image.require_release()


@pytest.fixture
async def node(lab):
    """A node for the agent that has the built image, in a cluster with Kubernetes' own controllers."""
    lab.start_controller_manager("*")
    lab.start_kube_scheduler()
    labels = {NODE_LABEL: "true", OPERATOR_CLIENT_LABEL: "true"}
    (added,) = await lab.add_nodes("gpu", labels=labels, lent=[built_image.FOLDER], cdi=True)
    await added.import_image(built_image.ARCHIVE)
    async with lab.api_service():
        yield added


async def own_pods(lab, count, image=built_image.TAG):
    """The install's pods, once there are just so many, all ready and of this image."""

    def is_ready(one):
        state = find_condition(one.status.conditions, "Ready")
        return state and state.status == "True" and one.spec.containers[0].image == image

    async def check():
        pods = await lab.client.list(PODS, SYSTEM_NAMESPACE)
        states = [status.state for one in pods for status in one.status.container_statuses]
        assert not [state for state in states if state and state.terminated and state.terminated.exit_code]
        return pods if len(pods) == count and all(map(is_ready, pods)) else await asyncio.sleep(0.5)

    pods = await eventually(check, 240)
    await eventually(lambda: admission_is_on(lab.client))
    return pods


async def test_the_built_image_hands_over_a_share_and_steps_aside_for_the_gpu_operator(lab, node, tmp_path):
    nvidia.gpu_operator(node.root, StubNvml(tmp_path / "nvml", a10s(2)), 2)
    platform = ("agent.privileged=true", "agent.gpuOperator=true", "agent.libPath=/home/vgpu")

    await lab.apply(*install.manifests(Settings(overrides=[*SMALL, *platform])))

    pods = await own_pods(lab, 4)
    await lab.create(gpu_pod("notebook", 8001, 25))
    await assert_sees_its_own(lab, *await lab.running("notebook"), by_cdi=True)
    assert (await seen_by(lab, "notebook"))["DRIVER"] == nvidia.VERSION
    assert len(list((node.root / "home/vgpu/moorage/containers").iterdir())) == 1

    # Only the leader's extender refuses a caller, so the standby must have reached it at its pod's address.
    roles = []
    for replica in (p for p in pods if p.metadata.name.startswith("moorage-controller")):
        async with aiohttp.request("GET", f"http://{replica.status.pod_ip}:9395/readyz") as response:
            roles.append(await response.text())
        async with aiohttp.request("POST", f"http://{replica.status.pod_ip}:9395/bind", json={}) as response:
            assert response.status == 403
    assert sorted(roles) == ["leading\n", "standing by\n"]
    for own in pods:
        assert "Traceback" not in await lab.output(own.metadata.name, namespace=SYSTEM_NAMESPACE)

    # The Operator waits for the pods that have its label in their nodeSelector.
    (agent,) = (p for p in pods if p.metadata.name.startswith("moorage-agent"))
    assert agent.spec.node_selector[OPERATOR_CLIENT_LABEL] == "true"
    paused = {OPERATOR_CLIENT_LABEL: "paused-for-driver-upgrade"}
    await lab.patch(node.manifest, {"metadata": {"labels": paused}})
    await own_pods(lab, 3)
    assert await said(lab, node, "Stopped")
    await lab.patch(node.manifest, {"metadata": {"labels": {OPERATOR_CLIENT_LABEL: "true"}}})
    await eventually(lambda: said(lab, node, "Ready"), 90)


async def test_an_upgrade_from_a_release_restarts_no_pod_and_its_pods_can_restart(
    lab, node, release, tmp_path
):
    nvml = StubNvml(tmp_path / "nvml", a10s(4))
    nvidia.gke(node.root, nvml, 4)
    # The release's code over the built image, with NVML where NVIDIA's runtime would have put it.
    old_image = "docker.io/example/moorage:release"
    files = {f"opt/nvml/{file.name}": file.read_bytes() for file in nvml.folder.iterdir()}
    sources = (file for file in (release / "src").rglob("*") if file.is_file())
    files |= {f"opt/{file.relative_to(release)}": file.read_bytes() for file in sources}
    env = ["PYTHONPATH=/opt/src", "LD_LIBRARY_PATH=/opt/nvml", "NUMBA_DISABLE_JIT=1"]
    (node.root / "tmp/old.tar").write_bytes(built_image.derived_archive(old_image, files, env))
    await node.import_image("/tmp/old.tar")

    async def helm_applies(chart, *flags):
        flags += (f"--kubeconfig={lab.plane.kubeconfig}", f"--namespace={SYSTEM_NAMESPACE}")
        values = ",".join((*SMALL, "install.replicas=1"))
        await asyncio.to_thread(helm, "upgrade", "--install", "moorage", chart, f"--set={values}", *flags)

    async def containers():
        statuses = {name: (await lab.get(pod(name)))["status"]["containerStatuses"] for name in names}
        return {
            name: [(s["containerID"], s["restartCount"], s["state"]) for s in statuses[name]]
            for name in names
        }

    # The fixture has installed the accounts and definitions, which Helm takes over.
    await helm_applies(release / "charts/moorage", f"--set=install.image={old_image}", *ADOPT)
    await own_pods(lab, 3, old_image)
    assert {card.handover for card in await agent_state(lab, node)} == {""}
    names = ("share", "pair", "whole")
    whole = gpu_pod("whole", containers=[reporting(cards=1)])
    await lab.create(gpu_pod("share", 3001), gpu_pod("pair", 3002, cards=2), whole)
    old_pods = await lab.running(*names)
    assert all(handover.INJECTED in stored.metadata.annotations for stored in old_pods)
    before = await containers()

    await helm_applies(built_image.PACKAGED_CHART, *ADOPT)

    await own_pods(lab, 3)
    assert {card.handover for card in await agent_state(lab, node)} == {"cdi"}
    await lab.create(gpu_pod("new", 3003))
    await assert_sees_its_own(lab, *await lab.running("new"), by_cdi=True)
    assert (await seen_by(lab, "new"))["DRIVER"] == nvidia.VERSION
    assert await containers() == before

    await crash_and_await_restart(lab, node, "share")
    for stored in old_pods:
        await assert_sees_its_own(lab, stored)
    assert (await seen_by(lab, "share"))["PRELOAD"] == "/usr/local/vgpu/libvgpu.so"
    await lab.assert_audit_is_clean()
