"""What an install does to a fleet that runs NVIDIA's stock plugin, on a real API server."""

import json
import ssl
from pathlib import Path

import aiohttp

from moorage import install
from moorage.api.k8s.pods import PODS
from moorage.api.meta import SYSTEM_NAMESPACE
from moorage.documents import read_documents
from moorage.kube.errors import KubeError
from moorage.kube.lease import LEASES
from moorage.runtime.settings import Settings
from moorage.sandbox.setup import account_kubeconfig
from moorage.scheduling.controllers.webhook_enforcement import why_unreachable
from tests.support.builders import pod, real_node
from tests.support.cluster import Server, eventually

ORDINARY = read_documents(Path(__file__).parents[2] / "support" / "whole_card_workloads.yaml")
STOCK = real_node("stock", 0, allocatable={"nvidia.com/gpu": "64", "rdma/hca": "64"})
SMALL_AGENT = real_node("small", agent="Ready", changes={"handover": "env"})


async def stored_pods(cluster):
    """Each workload's pod as the API server stores it, without what differs from one creation to the next."""
    await cluster.create(*ORDINARY)

    async def all_made():
        pods = await cluster.list("v1", "Pod")
        return pods if len(pods) == len(ORDINARY) else None

    found = {}
    for stored in await eventually(all_made):
        meta, spec = stored["metadata"], stored["spec"]
        labels = {key: value for key, value in meta["labels"].items() if "controller-uid" not in key}
        if labels["app"] != "validator":
            spec.pop("nodeName", None)
        # Those that the Binding adds.
        bound = ("moorage.dev/epoch", "moorage.dev/placement")
        notes = {key: value for key, value in meta.get("annotations", {}).items() if key not in bound}
        found[labels["app"]] = {"labels": labels, "annotations": notes, **spec}
    return found


async def test_ordinary_whole_card_workloads_differ_only_in_the_schedulers_name(cluster):
    await cluster.create(STOCK)
    manager = cluster.start_controller_manager("job", "deployment", "replicaset")
    without = await stored_pods(cluster)
    manager.stop(0)
    await cluster.wipe()

    await cluster.create(STOCK)
    cluster.start_controller_manager("job", "deployment", "replicaset")
    await cluster.start_with_webhook()
    with_moorage = await stored_pods(cluster)

    names = {app: spec.pop("schedulerName") for app, spec in with_moorage.items()}
    assert {spec.pop("schedulerName") for spec in without.values()} == {"default-scheduler"}
    assert with_moorage == without
    assert {app for app, name in names.items() if name != "moorage"} == {"validator"}
    # Nothing here makes the claim of its NVLink channel.
    assert (await cluster.waiting("dra")).reason == "ResourceClaimNotReady"
    bound = {p.metadata.labels["app"] for p in await cluster.bound_count(len(ORDINARY) - 1)}
    assert bound == names.keys() - {"dra"}


async def test_a_pod_for_an_empty_pool_looks_to_an_autoscaler_as_kube_scheduler_would_leave_it(cluster):
    await cluster.create(SMALL_AGENT)
    await cluster.start_with_webhook()
    wanted = {"cards": 4, "schedulerName": "default-scheduler"}

    stored = await cluster.create(pod("p", **wanted))

    cards = {"nvidia.com/gpu": "4"}
    assert stored["spec"]["containers"][0]["resources"] == {"limits": cards, "requests": cards}
    assert (await cluster.waiting("p")).reason == "Unschedulable"
    await cluster.create(STOCK)
    assert (await cluster.bound("p")).spec.node_name == "stock"


async def test_the_webhook_blocks_no_pod_until_a_controller_has_answered_through_it(cluster):
    async def is_refused():
        manifest = pod("p", cards=1, schedulerName="default-scheduler")
        try:
            await cluster.client.call("POST", PODS.path("default"), manifest, params={"dryRun": "All"})
        except KubeError as error:
            assert "failed calling webhook" in str(error)
            return True
        return False

    async def probe_is_turned_away():
        return "connection refused" in await why_unreachable(cluster.client)

    settings = await cluster.install_webhook()
    await eventually(probe_is_turned_away)
    assert not await is_refused()

    # It is ready, but the API server's calls go to another port.
    out_of_reach = await cluster.start_controller("scheduling.webhook.listen=127.0.0.1:0", *settings)
    await eventually(lambda: "connection refused" in out_of_reach.log.read_text())
    assert not await is_refused()
    out_of_reach.stop()

    reached = await cluster.start_controller(
        f"scheduling.webhook.listen={cluster.webhook_address}", *settings
    )
    await eventually(cluster.webhook_fails_closed)
    reached.stop(0)
    await eventually(is_refused)
    assert not await cluster.list(
        "coordination.k8s.io/v1", "Lease", labelSelector="moorage.dev/webhook-probe"
    )


async def test_the_lease_is_renewed_in_the_seats_for_elections_and_bindings_are_not(cluster):
    schemas = [m for m in install.manifests(Settings()) if m["kind"] == "FlowSchema"]
    cluster.admission += schemas
    await cluster.apply(*schemas)
    levels = await cluster.list("flowcontrol.apiserver.k8s.io/v1", "PriorityLevelConfiguration")
    names = {level["metadata"]["uid"]: level["metadata"]["name"] for level in levels}
    kubeconfig = await account_kubeconfig(cluster.client, cluster.plane, install.CONTROLLER_ACCOUNT)
    token = json.loads(kubeconfig.read_text())["users"][0]["user"]["token"]
    tls = ssl.create_default_context(cafile=cluster.plane.pki / "ca.crt")

    async def level_of(method, path):
        async with (
            aiohttp.ClientSession(headers={"Authorization": f"Bearer {token}"}) as session,
            session.request(method, cluster.plane.url + path, json={}, ssl=tls) as response,
        ):
            return names[response.headers["X-Kubernetes-PF-PriorityLevel-UID"]]

    async def renewal_is_apart():
        return await level_of("PUT", LEASES.path(SYSTEM_NAMESPACE, "moorage-controller")) == "leader-election"

    await eventually(renewal_is_apart)
    assert await level_of("POST", PODS.path("default", "p", "binding")) == "workload-low"


async def test_on_a_nodes_network_the_ports_answer_on_both_families_and_loopback_may_not_bind(lab):
    """In the lab's network namespace, since it listens on every address."""
    flags = ["--advertise=::1", "--set=install.hostNetwork=true"]
    for name, port in (("controller", 9395), ("gateway", 9396)):
        server = Server(name, lab.plane.kubeconfig, lab.logs / f"{name}.log", [f"--listen=:{port}", *flags])
        server.url = f"http://127.0.0.1:{port}"
        lab.run(server)

    for server in lab.processes:
        await server.ready()
        server.url = server.url.replace("127.0.0.1", "[::1]")
        assert await server.get("/healthz") == "ok\n"
    async with aiohttp.request("POST", "http://[::1]:9395/bind", json={}) as response:
        assert response.status == 403
