"""Gangs as users write them, on a real API server with the real Job and StatefulSet controllers."""

import json
from collections import Counter

from moorage.api.k8s.pods import PODS
from moorage.api.operators import closeness
from moorage.api.operators.gangs import GROUP_LABEL
from moorage.api.operators.owners import GANG, LEADER_WORKER_SETS, LWS, RAY_CLUSTERS
from moorage.api.v1alpha1.reservations import RESERVATIONS
from tests.support.builders import node, pod
from tests.support.cluster import eventually
from tests.support.gangs import members, pod_group
from tests.support.workloads import (
    INDEX,
    definition_of,
    job,
    leader_worker_set,
    racks,
    ray_cluster,
    ray_pod,
    replica_notes,
    stateful_set,
    topology,
)

FROM_OWNERS = "scheduling.gangsFromOwners=true"
HOST = "kubernetes.io/hostname"
JOB_NAME = "batch.kubernetes.io/job-name"


async def pods_of_job(cluster, name, count, *, bound=True):
    """By index, once so many are bound, or have been told why they wait."""

    async def check():
        pods = [one for one in await cluster.client.list(PODS) if one.metadata.labels.get(JOB_NAME) == name]
        found = [one for one in pods if (one.spec.node_name if bound else one.status.conditions)]
        return found if len(found) == count else None

    return sorted(await eventually(check), key=lambda one: int(one.metadata.labels.get(INDEX, 0)))


def in_racks(pods):
    return Counter(one.spec.node_name.rpartition(".")[0] for one in pods)


async def test_a_job_takes_one_rack_in_rank_order_or_waits_and_a_lost_member_gets_its_room_back(cluster):
    sizes = {"a.r1": 2, "a.r2": 2, "b.r1": 2}
    await cluster.create(topology("block", "rack"), *racks(sizes, cards=8))
    cluster.start_controller_manager("job")
    await cluster.start_controller(FROM_OWNERS)
    booking = ("--team", "speech", "--gpus", "16", "--required-topology", "rack", "--for", "1h")
    code, _, error = await cluster.moorage("commit", "create", "launch", *booking)
    assert code == 0, error
    assert len({slot.spec.target_host[:4] for slot in await cluster.client.list(RESERVATIONS)}) == 1

    await cluster.create(job("ours", 16, {closeness.REQUIRED: "rack"}), pod("small", cards=1))
    ours = await pods_of_job(cluster, "ours", 16)
    assert list(in_racks(ours).values()) == [16]
    assert [one.spec.node_name for one in ours] == sorted(one.spec.node_name for one in ours)
    assert "FailedScheduling" not in await cluster.events(ours[0].metadata.name)

    await cluster.bound("small")
    await cluster.create(job("kueues", 16, {closeness.KUEUE_REQUIRED: "rack"}))
    first, *_ = await pods_of_job(cluster, "kueues", 16, bound=False)
    await cluster.waiting(first.metadata.name, saying="in one rack")
    _, out, _ = await cluster.moorage("explain", "job/kueues", "--set", FROM_OWNERS)
    assert "needs 16 members at once, in one rack" in out and "NodeAffinityMismatch" not in out

    rack = dict(zip(("block", "rack"), ours[3].spec.node_name.split("."), strict=False))
    await cluster.create(pod("rival", cards=1, nodeSelector=rack))
    await cluster.waiting("rival")
    plan = await cluster.moorage(
        "drain", ours[0].spec.node_name, "--dry-run", "-o", "json", "--set", FROM_OWNERS
    )
    assert [key.partition(".")[0] for key in json.loads(plan[1])["breaksGangs"]] == ["default/Job/ours"]
    await cluster.delete(pod(ours[3].metadata.name))
    await cluster.waiting("rival", saying="KeptForEarlierWork")
    assert in_racks(await pods_of_job(cluster, "ours", 16)) == in_racks(ours)
    await cluster.assert_audit_is_clean()


async def test_members_that_differ_all_start_and_equal_ones_share_a_model_and_kai_s_share_is_refused(cluster):
    def on(fleet, **more):
        return {"nodeSelector": {"fleet": fleet, **more}}

    term = {"topologyKey": HOST, "labelSelector": {"matchLabels": {"role": "leader"}}}
    near = {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}
    await cluster.create(
        node("four", 4, labels={"fleet": "near"}),
        *(node(name, labels={"fleet": "pinned"}) for name in ("first", "second")),
        *(
            node(f"{model}-{at}".lower(), 4, model=model, labels={"fleet": "models"})
            for model in ("L4", "H100")
            for at in "ab"
        ),
        *(pod_group(name, size) for name, size in (("near", 3), ("pinned", 2), ("equal", 8))),
        *members("near", 2, cards=2, **near, **on("near")),
        *members("near", 1, 2, {"role": "leader"}, cards=None),
        *members("pinned", 1, cpu=8, **on("pinned")),
        *members("pinned", 1, 1, cpu=4, **on("pinned", **{HOST: "first"})),
        *members("equal", 8, **on("models")),
        pod("kai", annotations={"gpu-fraction": "0.5"}),
    )
    await cluster.start_controller()

    await cluster.bound_count(13)
    equal = [await cluster.bound(f"equal-{at}") for at in range(8)]
    assert len({one.spec.node_name.partition("-")[0] for one in equal}) == 1
    assert (await cluster.waiting("kai", saying="gpu-fraction")).reason == "UnsupportedField"


async def test_a_second_job_that_names_a_group_waits_whole_and_one_that_is_being_made_gets_no_warning(
    cluster,
):
    await cluster.create(node("a", 3), pod_group("job", 3), pod_group("slow", 2))
    cluster.start_controller_manager("job")
    await cluster.start_controller()
    await cluster.create(*members("slow", 1))
    await cluster.waiting("slow-0", saying="needs 2 members")
    assert await cluster.events("slow-0") == {}

    await cluster.create(job("first", 3, labels={GROUP_LABEL: "job"}))
    for one in await pods_of_job(cluster, "first", 3):
        await cluster.patch(pod(one.metadata.name), {"status": {"phase": "Succeeded"}}, "status")
    await cluster.create(pod("other", cards=1))
    await cluster.bound("other")
    await cluster.create(job("second", 3, labels={GROUP_LABEL: "job"}))
    for one in await pods_of_job(cluster, "second", 3, bound=False):
        await cluster.waiting(one.metadata.name, saying="needs 3 members at once")
    await cluster.delete(pod("other"))
    await pods_of_job(cluster, "second", 3)
    assert "FailedScheduling" in await eventually(lambda: cluster.events("slow-0"))


async def test_a_leader_keeps_room_for_its_workers_across_a_restart_and_a_head_with_no_card_comes_along(
    cluster,
):
    serve = leader_worker_set("lws", 3, startupPolicy="LeaderReady")
    ray = ray_cluster("ray", {"groupName": "gpu", "replicas": 1})
    await cluster.apply(definition_of(LEADER_WORKER_SETS), definition_of(RAY_CLUSTERS))
    await cluster.create(node("a", 4), serve, ray)
    cluster.start_controller_manager("statefulset")
    first = await cluster.start_controller(FROM_OWNERS, "leader.leaseSeconds=3")

    def pods_of_replica(group, name, index, count):
        labels, notes = replica_notes(serve, group)
        return stateful_set(name, count, labels | {f"{LWS}worker-index": str(index)}, notes, index)

    await cluster.create(pods_of_replica(0, "leader", 0, 1))
    await cluster.bound("leader-0")
    await cluster.create(pods_of_replica(1, "another", 0, 1))
    await eventually(lambda: cluster.get(pod("another-0")))
    await cluster.waiting("another-0", saying="needs 3 members at once")
    first.stop(0)
    await cluster.create(pod("rival", cards=2))
    await cluster.start_with_webhook(FROM_OWNERS, "leader.leaseSeconds=3")
    await cluster.waiting("rival", saying="KeptForEarlierWork")
    await cluster.create(pods_of_replica(0, "worker", 1, 2))
    await cluster.bound_count(3)

    await cluster.create(node("b"))
    stored = await cluster.get(ray)
    names = {"head": "", "work": "gpu"}
    await cluster.create(
        *(ray_pod(stored, name, group, schedulerName="default-scheduler") for name, group in names.items())
    )
    assert {(await cluster.bound(name)).spec.scheduler_name for name in names} == {"moorage"}
    await cluster.create(pod("loner", annotations={GANG: "false"}, schedulerName="default-scheduler"))
    assert (await cluster.get(pod("loner")))["spec"]["schedulerName"] == "default-scheduler"
    assert (
        json.loads((await cluster.moorage("explain", "raycluster/ray", "-o", "json"))[1])["state"] == "Placed"
    )
    for owner in (serve, ray):
        await cluster.delete(owner)


async def test_defrag_frees_a_whole_rack(cluster):
    await cluster.create(topology("block", "rack"), *racks({"a.r1": 2, "a.r2": 3}))
    await cluster.create(*(pod(f"stays-{at}", cards=1, nodeSelector={"rack": "r2"}) for at in range(2)))
    cluster.start_controller_manager("statefulset")
    cluster.start_simulated_kubelet()
    await cluster.start_controller()
    await cluster.bound_count(2)
    towards = [
        {
            "weight": 1,
            "preference": {"matchExpressions": [{"key": "rack", "operator": "In", "values": ["r1"]}]},
        }
    ]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": towards}}
    await cluster.create(stateful_set("web", 1, {"app": "web"}, {}, affinity=affinity))
    assert (await cluster.bound("web-0")).spec.node_name.startswith("a.r1")

    code, out, error = await cluster.moorage("defrag", "--level", "rack", "--yes")

    assert (code, "a/r1" in out, "Idle domains gained: 1." in out) == (0, True, True), error
    assert (await cluster.bound("web-0")).spec.node_name.startswith("a.r2")
