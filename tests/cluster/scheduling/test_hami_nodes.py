"""Nodes with HAMi's plugin, quotas, closed nodes and the extender, on a real API server."""

import asyncio
import contextlib
import time

import aiohttp

from moorage.api import hami
from moorage.api.k8s.nodes import NODES
from moorage.api.k8s.pods import EPOCH, PODS
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from moorage.kube.informer import Informer
from moorage.scheduling.routes.extender_api import TOKEN_VARIABLE
from tests.support.bad_requests import assert_refuses_bad_bodies
from tests.support.builders import container, node, pod, quota, real_node
from tests.support.cluster import Cluster, eventually
from tests.support.hami_plugin import allocate


@contextlib.asynccontextmanager
async def plugin_on(cluster, name):
    """Plays the kubelet too, which admits pods in the order bound. Gives the env that each pod got."""
    pods, arrivals, served = (
        Informer(cluster.client, PODS, params={"fieldSelector": f"spec.nodeName={name}"}),
        asyncio.Queue(),
        {},
    )
    pods.subscribe(lambda old, new: old or arrivals.put_nowait(new))

    async def admit():
        while arrived := await arrivals.get():
            await asyncio.sleep(0.02)
            assert arrivals.empty(), "a second pod was bound before the first was served"
            served[arrived.metadata.name] = await allocate(cluster.client, name, 1)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(work) for work in (pods.run(), admit())]
        yield served
        for task in tasks:
            task.cancel()


async def lock_of(cluster, name):
    return (await cluster.client.get(NODES, name)).metadata.annotations.get(hami.LOCK)


async def reasons(cluster):
    return {event["reason"] for event in await cluster.list("v1", "Event")}


def on(name):
    return {"nodeSelector": {"kubernetes.io/hostname": name}}


async def test_a_pod_on_hamis_node_gets_the_label_for_its_monitor_even_from_a_later_leader(cluster):
    holding = {"mib": 100, "annotations": {EPOCH: "earlier"}}
    await cluster.create(
        real_node("a"),
        real_node("agent", agent="Ready"),
        pod("on-the-agent", on="agent", holding="GPU-agent-0,NVIDIA,100,0:;", **holding),
        pod("earlier", on="a", holding="GPU-a-0,NVIDIA,100,0:;", **holding),
        pod("new", mib=100, **on("a")),
    )
    await cluster.start_controller()

    async def as_the_monitor_lists():
        found = await cluster.client.list(PODS, params={"labelSelector": hami.ASSIGNED_NODE})
        return {p.metadata.name: p.metadata.labels[hami.ASSIGNED_NODE] for p in found} == {
            "earlier": "a",
            "new": "a",
        }

    await eventually(as_the_monitor_lists)


async def test_forty_pods_take_the_lock_in_turn_and_a_stuck_node_delays_no_other(cluster):
    await cluster.create(real_node("stuck"), real_node("a", cards=8))
    await cluster.create_many(pod(f"s{i}", mib=1000, **on("stuck")) for i in range(3))
    controller = await cluster.start_controller("scheduling.bindsInFlight=1")
    (holder,) = await cluster.bound_count(1)
    assert holder.metadata.annotations[hami.BIND_PHASE] == "allocating"
    assert (await lock_of(cluster, "stuck")).endswith(f"Z,default,{holder.metadata.name}")

    async with plugin_on(cluster, "a") as served:
        await cluster.create_many(pod(f"p{i}", mib=1001 + i, cores=1 + i % 9, **on("a")) for i in range(40))
        await eventually(lambda: len(served) == 40, 90)

    for i in range(40):
        assert served[f"p{i}"]["CUDA_DEVICE_MEMORY_LIMIT_0"] == f"{1001 + i}m"
        assert served[f"p{i}"]["CUDA_DEVICE_SM_LIMIT"] == str(1 + i % 9)
    assert await lock_of(cluster, "a") is None

    async def only_the_stuck_wait():
        return await controller.metric("moorage_pods_waiting", state="locking") == 2

    await eventually(only_the_stuck_wait)
    assert "FailedScheduling" not in await reasons(cluster)
    waiter = min({"s0", "s1"} - {holder.metadata.name})
    explained = " ".join((await cluster.moorage("explain", f"default/{waiter}"))[1].split())
    assert f"release the node's annotation {hami.LOCK}, which is held for {holder.key}." in explained

    # The lock of a pod that is gone is taken by the next.
    await cluster.delete(pod(holder.metadata.name))
    await cluster.bound_count(41)
    assert await controller.metric("hami_gpu_shared_count", node="a", zone="vGPU") == 40
    assert (
        await controller.metric("hami_vgpu_memory_allocated_bytes", pod="p1", container_index="0")
        == 1002 * 2**20
    )


async def test_abandoned_locks_are_taken_and_a_refused_bind_gives_its_lock_back(cluster, proxy):
    long_ago, now = (
        "2020-01-01T00:00:00Z,default,slow",
        hami.encode_lock(hami.Lock(time.time(), "default/slow")),
    )
    locks = {"junk": "not a lock", "old": long_ago, "live": now}
    await cluster.create(*(real_node(name, annotations={hami.LOCK: lock}) for name, lock in locks.items()))
    await cluster.create(real_node("free"), pod("slow", schedulerName="hami-scheduler"))
    refusing = asyncio.Event()

    async def refuse(request, _):
        if request.path.endswith("/free/binding"):
            refusing.set()
            return aiohttp.web.Response(status=403)
        return None

    proxy.intercept = refuse
    await cluster.start_controller(server=proxy.url)
    init_only = {"initContainers": [container("init", mib=100)]}
    await cluster.create(*(pod(name, **init_only, **on(name)) for name in ("live", "free", "junk", "old")))

    for name in ("junk", "old"):
        assert (await cluster.bound(name)).metadata.annotations[
            hami.TO_ALLOCATE
        ] == f"GPU-{name}-0,NVIDIA,100,0:;;"
        assert (await lock_of(cluster, name)).endswith(f",default,{name}")
    await refusing.wait()

    async def released():
        return await lock_of(cluster, "free") is None

    await eventually(released)
    assert await lock_of(cluster, "live") == now
    assert not (await cluster.client.get(PODS, "live", "default")).spec.node_name


async def test_an_unreadable_allocation_or_registration_takes_out_its_node_alone(cluster):
    bad = pod("bad", mib=100, on="a", holding="GPU-a-0,NVIDIA,abc,0:;")
    await cluster.create(node("a"), node("b"), node("garbled", annotations={hami.REGISTRATION: "[{"}), bad)
    controller = await cluster.start_controller()
    await cluster.create(pod("gpu", mib=100, **on("a")), pod("cpu", **on("a")), pod("elsewhere", mib=100))

    await cluster.waiting("gpu", saying="NodeClosed")
    await cluster.bound("cpu")
    assert (await cluster.bound("elsewhere")).spec.node_name == "b"
    status = (await cluster.moorage("status"))[1]
    assert f"Node a takes no new GPU pods: pod default/bad: {hami.ALLOCATED} cannot be read" in status
    assert f"Node garbled takes no new GPU pods: {hami.REGISTRATION} cannot be read" in status
    assert await controller.metric("moorage_nodes_closed", cause="UnreadableAllocation") == 1
    assert await controller.metric("moorage_nodes_closed", cause="CardsUnavailable") == 1

    await cluster.patch(bad, {"metadata": {"annotations": {hami.ALLOCATED: "GPU-a-0,NVIDIA,100,0:;"}}})
    await cluster.bound("gpu")
    assert await controller.metric("moorage_nodes_closed", cause="UnreadableAllocation") == 0


async def test_quota_holds_under_a_burst_and_is_given_out_again_when_freed_or_raised(cluster):
    await cluster.create(
        node("a", cards=4), node("b", cards=4), quota(mib=8000), pod("first", mib=4000, **on("b"))
    )
    controller = await cluster.start_controller()
    await cluster.bound("first")
    await cluster.create_many(pod(f"p{i}", percent=25, **on("a")) for i in range(6))

    placed = {p.metadata.name for p in await cluster.bound_count(2)}
    for name in {f"p{i}" for i in range(6)} - placed:
        await cluster.waiting(name, saying="ResourceQuotaNotFit")
    assert await controller.metric("hami_resource_quota_used", namespace="default", limit="8000") == 8000

    await cluster.delete(pod("first"))
    assert len(await cluster.bound_count(2)) == 2
    await cluster.patch(quota(), quota(mib=16000))
    await cluster.bound_count(4)
    await cluster.delete(quota())
    await cluster.bound_count(6)


async def test_a_quota_written_in_bytes_is_reported_with_the_number_to_write(cluster):
    await cluster.create(quota("bytes", mib="24Gi"), quota("large", mib=2**21))
    await cluster.start_controller()

    assert (await eventually(lambda: cluster.events("bytes")))["QuotaInBytes"].endswith("Write 24576.")
    code, out, err = await cluster.moorage("audit")
    assert (code, "default/bytes" in out + err, "default/large" in out + err) == (1, True, False)


async def call(server, route, **body):
    async with aiohttp.request("POST", f"{server.url}/{route}", json=body) as response:
        assert response.status == 200, await response.text()
        return await response.json()


async def filter_and_bind(server, stored, nodes):
    verdict, meta = await call(server, "filter", Pod=stored, NodeNames=nodes), stored["metadata"]
    if verdict["NodeNames"]:
        names = {"PodName": meta["name"], "PodNamespace": meta["namespace"], "PodUID": meta["uid"]}
        assert await call(server, "bind", **names, Node=verdict["NodeNames"][0]) == {"Error": ""}
    return verdict


async def test_the_extender_never_hands_out_a_card_twice_whichever_replica_is_asked(cluster):
    await cluster.create(node("a", cards=2), node("big", cards=8), node("cpu", cards=0))
    replicas = [await cluster.start_controller(), await cluster.start_controller()]
    assert await replicas[1].get("/readyz") == "standing by\n"

    def theirs(name, **options):
        return cluster.create(pod(name, schedulerName="default-scheduler", **options))

    pods = [await theirs(f"p{i}", mib=10000) for i in range(20)]
    verdicts = await asyncio.gather(
        *(filter_and_bind(replicas[i % 2], p, ["a", "cpu"]) for i, p in enumerate(pods))
    )

    cards = sorted(p.metadata.annotations[hami.ALLOCATED] for p in await cluster.bound_count(2))
    assert cards == ["GPU-a-0,NVIDIA,10000,0:;", "GPU-a-1,NVIDIA,10000,0:;"]
    refused = {"a": "2/2 CardInsufficientMemory", "cpu": "node unregistered"}
    assert [v["FailedNodes"] for v in verdicts if not v["NodeNames"]] == [refused] * 18

    # A second filter replaces the first hold, and a pod deleted before its bind keeps nothing.
    whole, leader = await theirs("whole", cards=8), replicas[0]
    for _ in range(2):
        assert (await call(leader, "filter", pod=whole, nodenames=["big"]))["NodeNames"] == ["big"]
    await cluster.delete(whole)
    later = await theirs("later", cards=8)

    async def fits():
        return (await filter_and_bind(leader, later, ["big"]))["NodeNames"]

    await eventually(fits)
    assert "is bound" in (await call(leader, "filter", Pod=later, NodeNames=["big"]))["Error"]

    assert (await call(leader, "filter", Pod=await theirs("plain"), NodeNames=["a", "cpu"]))["NodeNames"] == [
        "a",
        "cpu",
    ]
    simulated = await call(
        leader, "filter", Pod=whole, Nodes={"items": [node("a", cards=2), node("big", cards=8)]}
    )
    assert [item["metadata"]["name"] for item in simulated["Nodes"]["items"]] == ["big"]
    endless = pod("p", cards=1, activeDeadlineSeconds=10**400) | {"metadata": {"uid": "u"}}
    async with aiohttp.request("POST", f"{leader.url}/filter", json={"Pod": endless}) as response:
        assert (response.status, "activeDeadlineSeconds" in await response.text()) == (400, True)
    for replica in replicas:
        from_a_page = {"Origin": "http://example.test"}
        async with aiohttp.request("POST", f"{replica.url}/bind", json={}, headers=from_a_page) as response:
            assert response.status == 403
    await assert_refuses_bad_bodies([f"{r.url}/{route}" for r in replicas for route in ("filter", "bind")])
    await cluster.assert_audit_is_clean()


async def test_the_extender_works_behind_kube_scheduler_with_the_policies_on(cluster):
    await cluster.create(
        real_node("a", cards=2), real_node("tainted", taints=[{"key": "x", "effect": "NoSchedule"}])
    )
    await cluster.install_policies()
    controller = await cluster.start_controller(env={TOKEN_VARIABLE: "s3cret"})
    extender = {
        "urlPrefix": controller.url.replace("//", "//moorage:s3cret@"),
        "filterVerb": "filter",
        "bindVerb": "bind",
        "nodeCacheCapable": True,
        "httpTimeout": "30s",
        "managedResources": [{"name": name, "ignoredByScheduler": True} for name in sorted(hami.RESOURCES)],
    }
    cluster.start_kube_scheduler(extenders=[extender])
    async with aiohttp.request("POST", f"{controller.url}/bind", json={}) as response:
        assert response.status == 403

    async with (
        connect(Target(await cluster.hami_account())) as client,
        plugin_on(Cluster(cluster.plane, client, cluster.logs), "a") as served,
    ):
        await cluster.create_many(
            pod(f"p{i}", mib=7001 + i, schedulerName="default-scheduler") for i in range(4)
        )
        await eventually(lambda: len(served) == 4)

    assert [served[f"p{i}"]["CUDA_DEVICE_MEMORY_LIMIT_0"] for i in range(4)] == [
        f"{7001 + i}m" for i in range(4)
    ]
    await cluster.create(pod("late", mib=7001, schedulerName="default-scheduler"))
    await cluster.waiting("late", saying="2/2 CardInsufficientMemory")
    assert {"FilteringSucceed", "BindingSucceed"} <= await reasons(cluster)
    await cluster.assert_audit_is_clean()
