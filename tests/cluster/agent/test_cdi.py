"""Cards through CDI, and nodes that cannot give cards at all, on real kubelets with real containers."""

import asyncio

import pytest

from moorage.agent.checkpoint import read_holders
from moorage.agent.host import on_host
from moorage.agent.library import folder_id_of
from moorage.agent.settings import PLUGIN_DIR
from moorage.api import hami
from moorage.api.k8s.nodes import NODES
from moorage.api.v1alpha1 import handover
from tests.support import nvidia
from tests.support.builders import pod, sidecar
from tests.support.cluster import eventually
from tests.support.gpu_pods import (
    REPORT,
    agent_state,
    assert_is_its_own,
    assert_sees_its_own,
    containers_with_cards,
    crash_and_await_restart,
    gpu_pod,
    read_report,
    reporting,
    said,
    seen_by,
)
from tests.support.nvml import StubNvml, a10s
from tests.support.real_node import IMAGE, PODMAN, PODMAN_RUN


async def podman_report(node, token):
    """What a container sees that podman gives the same CDI devices, and nothing else."""
    devices = ["--device=moorage.dev/driver=current", f"--device=moorage.dev/gpu={token}"]
    return read_report(await node.run(*PODMAN_RUN, *devices, f"localhost/{IMAGE}", "sh", "-c", REPORT))


@pytest.mark.lengthy
async def test_forty_shares_get_only_their_own_cards_and_limits_from_containerd_and_podman(lab, tmp_path):
    nvml = StubNvml(tmp_path / "nvml", a10s(8))
    (node,), _ = await asyncio.gather(
        lab.add_nodes("gpu", cdi=True), lab.start_with_webhook("scheduling.webhook.handover=plugin")
    )
    nvidia.gpu_operator(node.root, nvml, 8)
    await lab.start_agent(node, nvml, given=False)
    assert {card.handover for card in await agent_state(lab, node)} == {"cdi"}
    shares = [gpu_pod(f"p{i}", 2001 + i, 1 + i % 19, 1 + (i % 8 == 0)) for i in range(38)]
    # The kubelet gives an init container's ids to later containers too.
    inits = [
        reporting("warm", mib=9001, cores=50, stay=False),
        reporting("proxy", make=sidecar, mib=501, cores=5),
    ]
    shares.append(gpu_pod("several", 3001, initContainers=inits))
    shares.append(gpu_pod("injected", 3002, annotations={handover.CHOICE: "env"}))

    await lab.create_many(shares)

    pods = await lab.running(*(share["metadata"]["name"] for share in shares), seconds=200)
    for stored in pods:
        await assert_sees_its_own(lab, stored, by_cdi=True)
    assert [p.metadata.name for p in pods if handover.INJECTED in p.metadata.annotations] == ["injected"]
    assert {p.metadata.annotations[hami.BIND_PHASE] for p in pods} == {"success"}
    env = await seen_by(lab, "p0")
    assert (env["PRELOAD"], env["DRIVER"]) == ("/usr/local/vgpu/libvgpu.so", nvidia.VERSION)
    assert "update-ldcache" in await node.run("cat", "/var/log/nvidia-hooks")
    await lab.assert_audit_is_clean()

    await node.run(*PODMAN, "load", "--quiet", "--input=/var/images/base.tar")
    holders = read_holders(on_host(node.root, PLUGIN_DIR))
    folder_ids = {(holder.pod_uid, holder.container): folder_id_of(holder.folder) for holder in holders}
    reports = await asyncio.gather(*(podman_report(node, folder_ids[p.metadata.uid, "main"]) for p in pods))
    for stored, report in zip(pods, reports, strict=True):
        assert_is_its_own(report, *containers_with_cards(stored)[-1], by_cdi=True)

    # A reboot empties the folder, and each start fills it again.
    for file in (node.root / "run/cdi").glob("moorage*"):
        file.unlink()
    await crash_and_await_restart(lab, node, "p1")
    await assert_sees_its_own(lab, pods[1], by_cdi=True)


async def test_a_node_that_cannot_give_cards_says_why_and_starts_no_container_without_one(lab, tmp_path):
    nvml = StubNvml(tmp_path / "nvml", a10s(2))
    (node,), _ = await asyncio.gather(lab.add_nodes("gpu"), lab.start_with_webhook())
    await lab.create(gpu_pod("first", annotations={handover.CHOICE: "env"}))

    async def explains(name, reason):
        await eventually(lambda: said(lab, node, reason))
        await lab.waiting(name)
        assert reason in (await lab.moorage("explain", name))[1]

    # There is no driver at all.
    agent = await lab.start_agent(node, nvml, given=False, wait=False)
    await explains("first", "NVML cannot be started")
    await eventually(lambda: not agent.running)

    # The agent finds GKE's driver, but there is neither CDI nor NVIDIA's runtime.
    nvidia.gke(node.root, nvml, 2)
    agent = await lab.start_agent(node, nvml, given=False, wait=False)
    await explains("first", "did not give the agent the driver")
    assert "has it off or lacks it" in await agent.get("/readyz")
    await asyncio.to_thread(agent.stop, 20)

    # With NVIDIA's runtime it opens. Once that ignores env, what has run can restart and nothing new starts.
    agent = await lab.start_agent(node, nvml)
    (first,) = await lab.running("first")
    await asyncio.to_thread(agent.stop, 20)
    nvidia.ignoring_unprivileged_env(node.root)
    agent = await lab.start_agent(node, nvml, wait=False)
    await lab.create(gpu_pod("second"))
    await explains("second", "ignore unprivileged")
    await lab.offers_cards(node)
    await crash_and_await_restart(lab, node, "first")
    await assert_sees_its_own(lab, first)


async def test_a_runtime_that_passes_over_cdi_devices_does_not_start_the_container(lab, tmp_path):
    """The agent is told to use CDI and cannot ask containerd, which has it switched off."""
    nvml = StubNvml(tmp_path / "nvml", a10s(2))
    (node,), _ = await asyncio.gather(lab.add_nodes("gpu", cdi=False), lab.start_with_webhook())
    nvidia.gke(node.root, nvml, 2)
    await lab.start_agent(node, nvml, "agent.handover=cdi", "agent.runtimeSocket=/run/none", given=False)

    await lab.create(gpu_pod("p", restartPolicy="Never"))

    async def ended():
        statuses = (await lab.get(pod("p")))["status"].get("containerStatuses", [])
        return next((status["state"].get("terminated") for status in statuses), None)

    outcome = await eventually(ended)
    assert outcome["reason"] == "StartError"
    assert "the-container-runtime-did-not-apply-CDI" in outcome["message"]
    assert hami.LOCK not in (await lab.client.get(NODES, "gpu")).metadata.annotations
