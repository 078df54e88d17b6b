"""Each way to write a gang, from the stored objects to where its pods go."""

from collections import Counter

import pytest

from moorage.api.operators import closeness
from moorage.api.operators.gangs import GROUP_LABEL, KAI_GROUPS, KAI_SUBGROUP, VOLCANO_GROUPS
from moorage.api.operators.owners import GANG, JOB_SET_EXCLUSIVE
from moorage.errors import InputError
from moorage.placement.model.reasons import Reason
from tests.support.builders import node, pod
from tests.support.gangs import members, pod_group
from tests.support.stage import Stage
from tests.support.workloads import (
    INDEX,
    job_set,
    job_set_pods,
    kubeflow_pod,
    leader_worker_set,
    owned,
    owner,
    pytorch_job,
    racks,
    ray_cluster,
    ray_pod,
    replica_pod,
    topology,
)

KUEUE = "kueue.x-k8s.io"
PLAIN = {f"{KUEUE}/pod-group-name": "job", f"{KUEUE}/pod-group-total-count": "3"}
KOORDINATOR = {
    f"gang.scheduling.koordinator.sh/{key}": text for key, text in (("name", "job"), ("min-available", "3"))
}
NAMED = {GROUP_LABEL: "job"}
IS_GANG = {GANG: "true"}
RACK = {closeness.KUEUE_REQUIRED: "rack"}


@pytest.fixture
def stage():
    return Stage("scheduling.gangsFromOwners=true")


@pytest.fixture
def racked(stage):
    """Two blocks, with the same names for their racks."""
    stage.run(topology("block", "rack"), *racks({"a.r1": 2, "a.r2": 4, "b.r1": 3, "b.r2": 4}))
    return stage


def rack_of(stage, name):
    return stage.host(name).rpartition(".")[0]


def spanned(stage, names):
    return Counter(rack_of(stage, name) for name in names)


def indexed(parent, count, notes, first=0):
    name = parent["metadata"]["name"]
    return [owned(parent, f"{name}-{at}", {INDEX: str(at)}, annotations=notes) for at in range(first, count)]


def a_job(size, name="train", **spec):
    return owner("batch/v1", "Job", name, **{"parallelism": size, "completions": size} | spec)


def kai_pod(name, subgroup):
    return pod(name, cards=1, annotations={"pod-group-name": "job"}, labels={KAI_SUBGROUP: subgroup})


def kai_group(*subgroups, **spec):
    return pod_group("job", 1, api_version=KAI_GROUPS.api_version, subGroups=subgroups, **spec)


@pytest.mark.parametrize("notes", [PLAIN, KOORDINATOR])
def test_pods_can_carry_their_own_minimum(stage, notes):
    assert stage.run(node("a", 4), *(pod(name, cards=1, annotations=notes) for name in "xy")) == []
    assert stage.run(pod("z", cards=1, annotations=notes)) == ["x", "y", "z"]


def test_a_level_that_kueue_has_applied_itself_is_not_applied_again(stage):
    notes = PLAIN | RACK | {closeness.PLACED_BY_KUEUE: "w"}

    assert len(stage.run(node("a", 4), *(pod(name, cards=1, annotations=notes) for name in "xyz"))) == 3


def test_min_resources_leave_out_what_is_counted_elsewhere_and_tasks_need_a_minimum_that_covers_them(stage):
    resources = {"cpu": "2", "count/pods": 2, "nvidia.com/gpumem": "9"}
    stage.run(pod_group("job", 2, minResources=resources, minTaskMember={"a": 3}), *members("job", 1))

    terms = stage.cycle.gangs.get("default/job").terms
    assert (terms.resources, terms.root.children) == ((("cpu", 2000),), ())


@pytest.mark.parametrize(
    ("notes", "group", "named"),
    [
        ([PLAIN | {f"{KUEUE}/pod-group-total-count": "many"}], None, "pod-group-total-count"),
        ([{f"{KUEUE}/pod-group-name": "job"}], None, "pod-group-total-count"),
        ([PLAIN, PLAIN | {f"{KUEUE}/pod-group-total-count": "4"}], None, "minimum"),
        ([NAMED | RACK], pod_group("job", 2, annotations={closeness.REQUIRED: "zone"}), "topology"),
        ([NAMED], pod_group("job", 10**6), "at most 8192"),
        ([NAMED], pod_group("job", 2, subGroupPolicy=[{}]), "spec.subGroupPolicy[0] has no name"),
        (
            [NAMED],
            pod_group("job", 2, networkTopology={"highestTierAllowed": 2}),
            "no level stands for tier 2",
        ),
        ([NAMED], pod_group("job", 1, subGroups=[{"name": "x", "parent": "x"}]), "missing, or a circle"),
        ([NAMED], pod_group("job", 1, subGroups=[{"name": "x"}, {"name": "x"}]), "used twice"),
        ([NAMED], pod_group("job", 1, subGroups=[{"name": "x"}], minSubGroup=2), "minSubGroup is 2"),
        ([NAMED | {closeness.SLICE_SIZE: "2"}], pod_group("job", 2), "both a size and a level"),
        (
            [NAMED | {closeness.SLICE_SIZE: "2", closeness.SLICE_REQUIRED: "r"}],
            pod_group("job", 2),
            "Indexed",
        ),
        ([NAMED | {closeness.KUEUE_NESTED_SLICES: "[{"}], pod_group("job", 2), closeness.KUEUE_NESTED_SLICES),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(stage, notes, group, named):
    pods = (pod(f"p{at}", cards=1, annotations=one) for at, one in enumerate(notes))

    assert stage.run(node("a", 4), *filter(None, [group]), *pods) == []
    assert (stage.why("p0"), named in stage.says("p0")) == (Reason.GANG_INVALID, True)


@pytest.mark.parametrize(
    ("notes", "has_owner", "reason", "named"),
    [
        ({closeness.REQUIRED: "rakc"}, True, Reason.UNKNOWN_LEVEL, "one rakc, and no node has that label"),
        ({closeness.KAI_TOPOLOGY: "other", **RACK}, True, Reason.UNKNOWN_LEVEL, 'no Topology "other"'),
        (
            {closeness.KAI_TOPOLOGY: "default", closeness.KAI_REQUIRED: "row"},
            True,
            Reason.UNKNOWN_LEVEL,
            "block, rack",
        ),
        (
            {closeness.SLICE_SIZE: "3", closeness.SLICE_REQUIRED: "rack"},
            True,
            Reason.GANG_INVALID,
            "3 does not divide",
        ),
        (IS_GANG, False, Reason.OWNER_UNREADABLE, "its Job default/train cannot be read"),
    ],
)
def test_a_gang_that_cannot_be_understood_is_told_why_and_holds_nothing(
    racked, notes, has_owner, reason, named
):
    train = a_job(4)

    assert racked.run(*[train] * has_owner, *indexed(train, 4, notes)) == racked.run(after=600) == []
    assert (racked.why("train-0"), named in racked.says("train-0")) == (reason, True)
    assert len(racked.run(*(pod(f"p{at}", cards=1) for at in range(13)))) == 13


def test_an_owner_that_cannot_be_decoded_is_named_and_one_that_comes_late_is_enough(racked):
    train = a_job(2)

    assert racked.run(a_job("two"), *indexed(train, 2, IS_GANG)) == []
    assert "parallelism" in racked.says("train-0")
    assert len(racked.run(train)) == 2


@pytest.mark.parametrize("key", [closeness.REQUIRED, closeness.KUEUE_REQUIRED, closeness.KAI_REQUIRED])
def test_a_job_with_a_required_level_takes_one_rack_or_waits(racked, key):
    fits, too_large = a_job(3), a_job(5, "large")

    assert spanned(racked, racked.run(fits, *indexed(fits, 3, {key: "rack"}))) == {"b.r1": 3}
    assert racked.run(too_large, *indexed(too_large, 5, {key: "rack"})) == []
    assert "the roomiest rack has room for 4" in racked.says("large-0")


def test_a_job_is_no_gang_unless_it_opts_in_and_the_setting_is_on(stage):
    train = a_job(3)
    assert len(stage.run(node("a", 2), train, *indexed(train, 3, {}))) == 2

    off = Stage()
    assert len(off.run(*racks({"a.r1": 1, "a.r2": 1}), train, *indexed(train, 3, RACK))) == 2
    assert "gangsFromOwners is off" in off.component.explain(off.runtime.pods.get("default/train-2"))[0]
    with pytest.raises(InputError, match="gangsFromOwners is off"):
        off.run(*indexed(train, 1, IS_GANG))


def test_a_job_does_not_wait_for_members_that_have_finished_and_been_deleted(stage):
    train = a_job(3)
    stage.run(node("a", 3), train, *indexed(train, 3, IS_GANG))
    stage.finish("train-0")
    stage.end("train-0", "train-1", "train-2")

    assert stage.run(train | {"status": {"succeeded": 1}}, *indexed(train, 2, IS_GANG, 1)) == []
    assert stage.run(*indexed(train, 3, IS_GANG, 2)) == ["train-1", "train-2"]


def test_a_second_job_that_names_the_same_group_waits_whole_and_a_retry_does_not(stage):
    first, second = a_job(3, "first"), a_job(3, "second")
    stage.run(node("a", 3), pod_group("job", 3), *indexed(first, 3, NAMED))
    stage.finish("first-0", "first-1")
    stage.finish("first-2", phase="Failed")
    assert stage.run(*indexed(first, 4, NAMED, 3)) == ["first-3"]
    stage.finish("first-3")

    assert stage.run(pod("other", cards=1), *indexed(second, 3, NAMED)) == ["other"]
    assert stage.end("first-0", "first-1") == []
    assert len(stage.end("other")) == 3


def test_slices_are_runs_of_indexes_and_a_replacement_goes_back_to_its_own(racked):
    train = a_job(6)
    notes = {
        closeness.KUEUE_SLICE_SIZE: "2",
        closeness.KUEUE_SLICE_REQUIRED: "rack",
        closeness.REQUIRED: "block",
    }
    racked.run(train, *indexed(train, 6, notes))

    assert [racked.host(f"train-{at}") for at in range(6)] == [
        node["metadata"]["name"] for node in racks({"a.r1": 2, "a.r2": 4})
    ]
    racked.run(*racks({"a.r0": 2}))
    racked.end("train-3")
    assert racked.run(*indexed(train, 4, notes, 3)) == ["train-3"]
    assert rack_of(racked, "train-3") == "a.r2"


def test_slices_can_be_nested(racked):
    train = a_job(12)
    nested = '[{"topology": "block", "size": 6}, {"topology": "rack", "size": 2}]'

    assert len(racked.run(train, *indexed(train, 12, {closeness.KUEUE_NESTED_SLICES: nested}))) == 12
    assert [rack_of(racked, f"train-{at}") for at in range(0, 12, 2)] == [
        "a.r1",
        "a.r2",
        "a.r2",
        "b.r1",
        "b.r2",
        "b.r2",
    ]


@pytest.mark.parametrize("api_version", ["kueue.x-k8s.io/v1beta2", "kai.scheduler/v1alpha1"])
def test_a_rack_is_its_whole_path_in_another_system_s_topology_too(stage, api_version):
    train = a_job(2)
    stage.run(
        topology("block", "rack", name="theirs", api_version=api_version), *racks({"a.r1": 1, "b.r1": 1})
    )

    assert stage.run(train, *indexed(train, 2, RACK)) == []
    assert spanned(stage, stage.run(*racks({"b.r1": 2}))) == {"b.r1": 2}


def test_each_stage_of_a_job_set_starts_whole_and_takes_no_place_in_the_queue_from_the_one_before(stage):
    train = job_set(
        "js", ("fetch", 1, 1), ("node", 2, 2, {"dependsOn": [{"name": "fetch", "status": "Complete"}]})
    )
    assert stage.run(node("a", 4), train, *job_set_pods(train, "fetch", cards=None)) == ["js-fetch-0-0"]
    stage.run(pod("old", cards=1))
    workers = list(job_set_pods(train, "node"))

    assert stage.run(*workers[:3]) == stage.run(*workers[3:]) == []
    assert not stage.cycle.entry_of("js-node-0-0").half_bound
    stage.finish("js-fetch-0-0")
    assert len(stage.end("js-fetch-0-0", "old")) == 4


def test_a_job_set_s_attempts_are_never_mixed_and_its_roles_have_their_own_racks(racked):
    train = job_set("js", ("x", 1, 3), ("y", 2, 2))
    before = [*job_set_pods(train, "x", annotations=RACK)]

    assert racked.run(train, *before, *job_set_pods(train, "y", 1, annotations=RACK)) == []
    started = racked.run(*job_set_pods(train, "x", 1, annotations=RACK))
    assert [len(spanned(racked, (name for name in started if f"-{role}-" in name))) for role in "xy"] == [
        1,
        1,
    ]
    assert all(name.endswith("again") for name in started)


def test_an_exclusive_job_set_starts_the_first_pods_of_its_jobs_without_the_others(stage):
    train = job_set("js", ("node", 2, 3), annotations={JOB_SET_EXCLUSIVE: "rack"})
    pods = list(job_set_pods(train, "node"))

    assert stage.run(node("a", 6), train, pods[0]) == []
    assert len(stage.run(pods[3])) == 2
    assert stage.run(pods[1], pods[4]) == []
    assert stage.run(pods[2]) == ["js-node-0-1", "js-node-0-2"]


def test_each_replica_of_a_leader_worker_set_is_a_gang(stage):
    serve = leader_worker_set("lws", 2)
    leaders, workers = ([replica_pod(serve, group, index) for group in range(3)] for index in (0, 1))

    assert stage.run(node("a", 3), serve, *leaders) == []
    assert stage.run(*workers) == ["lws-0", "lws-0-1"]


def test_a_leader_whose_workers_come_later_starts_only_if_they_fit_and_their_room_is_kept(stage):
    serve = leader_worker_set("lws", 3, startupPolicy="LeaderReady")

    assert stage.run(node("a", 7), serve, *(replica_pod(serve, group, 0) for group in range(7))) == [
        "lws-0",
        "lws-1",
    ]
    assert stage.run(pod("fits", cards=1), pod("rival", cards=1)) == ["fits"]
    assert stage.run(replica_pod(serve, 1, 1), after=600) == []
    assert stage.run(replica_pod(serve, 1, 2)) == ["lws-1-1", "lws-1-2"]
    assert stage.run(replica_pod(serve, 0, 1), replica_pod(serve, 0, 2)) == ["lws-0-1", "lws-0-2"]


def test_a_leader_preempts_for_its_workers_too(stage):
    serve = leader_worker_set("lws", 2, startupPolicy="LeaderReady")
    stage.run(node("a", 2), pod("x", cards=1), pod("y", cards=1))

    assert stage.run(serve, replica_pod(serve, 0, 0, priority=5)) == []
    assert stage.victims() == {"x", "y"}
    assert stage.end("x", "y") == ["lws-0"]


def test_a_pytorch_job_has_its_master_first_in_the_network_s_order(racked):
    train = pytorch_job("pt", 5, {closeness.KAI_REQUIRED: "block"})
    workers = [kubeflow_pod(train, "worker", index) for index in reversed(range(5))]

    assert racked.run(train, *workers) == []
    assert len(racked.run(kubeflow_pod(train, "master"))) == 6
    hosts = [racked.host(name) for name in ("pt-master-0", *(f"pt-worker-{at}" for at in range(5)))]
    assert hosts == sorted(hosts) and {host[0] for host in hosts} == {"a"}


def test_an_elastic_job_grows_and_gives_that_up_before_its_equals_and_its_master_last(stage):
    train = pytorch_job("pt", 4, elasticPolicy={"minReplicas": 2})
    workers = [kubeflow_pod(train, "worker", index) for index in range(4)]
    stage.run(node("a", 4), pod("plain", cards=1))

    assert stage.run(train, *workers, kubeflow_pod(train, "master")) == [
        "pt-master-0",
        "pt-worker-0",
        "pt-worker-1",
    ]
    stage.run(pod("urgent", cards=1, priority=1))
    assert stage.victims() == {"pt-worker-1"}
    stage.end("pt-worker-1")
    stage.run(pod("second", cards=1, priority=1))
    assert stage.victims() == {"plain"}


def test_an_mpi_launcher_that_waits_for_its_workers_is_not_waited_for(stage):
    roles = {"Launcher": {"replicas": 1}, "Worker": {"replicas": 2}}
    late, early = (
        owner("kubeflow.org/v2beta1", "MPIJob", name, mpiReplicaSpecs=roles, launcherCreationPolicy=policy)
        for name, policy in (("late", "WaitForWorkersReady"), ("early", "AtStartup"))
    )
    workers = (kubeflow_pod(one, "worker", index) for one in (late, early) for index in range(2))

    assert stage.run(node("a", 4), late, early, *workers) == ["late-worker-0", "late-worker-1"]
    assert len(stage.run(*(kubeflow_pod(one, "launcher", cards=None) for one in (late, early)))) == 4


def test_a_ray_cluster_starts_with_its_head_and_grows_and_shrinks_by_whole_replicas(stage):
    ray = ray_cluster(
        "ray",
        {"groupName": "tpu", "replicas": 3, "minReplicas": 1, "numOfHosts": 2},
        {"groupName": "off", "minReplicas": 9, "suspend": True},
        enableInTreeAutoscaling=True,
    )
    workers = [ray_pod(ray, f"{replica}{host}", "tpu", replica) for replica in "xyz" for host in range(2)]

    assert stage.run(node("a", 5), ray, *workers) == []
    assert stage.run(ray_pod(ray, "head")) == ["head", "x0", "x1", "y0", "y1"]
    stage.run(pod("urgent", cards=2, priority=1))
    assert stage.victims() == {"y0", "y1"}


def test_kai_s_subgroups_each_have_a_rack_and_only_so_many_are_needed(racked):
    in_rack = {"topologyConstraint": {"topology": "default", "requiredTopologyLevel": "rack"}}
    group = kai_group(
        {"name": "decode", "minSubGroup": 1},
        *({"name": name, "parent": "decode", "minMember": 3, **in_rack} for name in ("d1", "d2")),
        {"name": "prefill", "minMember": 2, **in_rack},
        topologyConstraint={"requiredTopologyLevel": "block"},
    )
    decode = [kai_pod(f"{name}-{at}", name) for name in ("d1", "d2") for at in range(3)]

    assert racked.run(group, *decode) == []
    assert "group prefill" in racked.says("d1-0")
    started = racked.run(kai_pod("p-0", "prefill"), kai_pod("p-1", "prefill"))
    assert spanned(racked, started) == {"a.r2": 3, "a.r1": 2}
    assert spanned(racked, racked.run(*racks({"a.r3": 3}))) == {"a.r3": 3}


def test_volcano_s_subgroups_are_by_label_and_its_tiers_are_the_levels_from_the_narrowest(racked):
    policy = {"name": "part", "matchLabelKeys": ["part"], "subGroupSize": 3, "minSubGroups": 2}
    policy["networkTopology"] = {"mode": "hard", "highestTierAllowed": 1}
    spec = {"subGroupPolicy": [policy], "networkTopology": {"highestTierName": "block"}}
    notes = {"scheduling.k8s.io/group-name": "job"}
    pods = (
        pod(f"{part}{at}", cards=1, labels={"part": part}, annotations=notes)
        for at in range(3)
        for part in "xy"
    )

    started = racked.run(pod_group("job", 6, api_version=VOLCANO_GROUPS.api_version, **spec), *pods)

    assert sorted(spanned(racked, started[:3]) | spanned(racked, started[3:])) == ["b.r1", "b.r2"]
    assert len(spanned(racked, started[:3])) == 1


@pytest.mark.parametrize(("version", "mode"), [("v1beta1", {"all": {}}), ("v1alpha2", "PodGroup")])
def test_kubernetes_own_group_has_a_minimum_a_level_and_may_go_only_whole(racked, version, mode):
    spec = {"schedulingPolicy": {"gang": {"minCount": 2}}, "disruptionMode": mode}
    group = owner(f"scheduling.k8s.io/{version}", "PodGroup", "job", **spec)
    group["spec"]["schedulingConstraints"] = {"topology": [{"key": "rack"}]}
    pods = [pod(f"p{at}", cards=1, schedulingGroup={"podGroupName": "job"}) for at in range(3)]
    pods = [one | {"spec": one["spec"] | {"nodeSelector": {"block": "b"}}} for one in pods]

    assert racked.run(*pods) == []
    assert racked.why("p0") is Reason.GANG_MISSING
    assert spanned(racked, racked.run(group)) == {"b.r1": 3}
    racked.run(pod("urgent", cards=1, priority=1, nodeSelector={"block": "b", "rack": "r1"}))
    assert racked.victims() == {"p0", "p1", "p2"}


@pytest.mark.parametrize("phase", ["", "Failed"])
def test_a_lost_member_s_room_is_kept_for_a_while_but_not_that_of_a_gang_that_is_deleted(stage, phase):
    stage.run(node("a", 3), pod_group("job", 3), *members("job", 3), pod("rival", cards=1))

    assert (stage.finish("job-0", phase=phase) if phase else stage.end("job-0")) == []
    assert stage.run(*members("job", 1, 3), after=30) == ["job-3"]
    assert stage.end("job-1", "job-2", "job-3") == ["rival"]


def test_the_room_goes_to_others_if_no_replacement_comes_or_the_member_has_succeeded(stage):
    stage.run(node("a", 3), pod_group("job", 3), *members("job", 3), pod("x", cards=1), pod("y", cards=1))

    assert stage.finish("job-0") == ["x"]
    assert stage.end("job-1") == []
    assert stage.run(after=70) == ["y"]


@pytest.mark.parametrize("annotation", ["gpu-fraction", "gpu-memory"])
def test_a_share_in_kai_s_words_is_refused_and_does_not_run_without_a_card(stage, annotation):
    with pytest.raises(InputError, match=f"{annotation} is not supported.*nvidia.com/gpumem"):
        stage.run(pod("p", annotations={annotation: "0.5"}))


def test_job_sets_whose_first_stages_take_cards_do_not_take_each_other_s_room_for_the_second(stage):
    template = {"template": {"spec": {"template": {"spec": pod("", cards=2)["spec"]}, "parallelism": 1}}}
    order = {"startupPolicy": {"startupPolicyOrder": "InOrder"}}
    x, y = (job_set(name, *((role, 1, 1, template) for role in "abc"), **order) for name in "xy")

    assert stage.run(node("n", 8), x, y, *job_set_pods(x, "a", cards=2), *job_set_pods(y, "a", cards=2)) == [
        "x-a-0-0"
    ]
    assert stage.run(*job_set_pods(x, "b", cards=2), pod("rival", cards=3)) == ["x-b-0-0"]
    assert stage.run(*job_set_pods(x, "c", cards=2)) == ["x-c-0-0"]


def test_an_owner_that_is_scaled_up_while_it_runs_is_not_short_and_grows_as_far_as_it_can(stage):
    small, large = (ray_cluster("ray", {"groupName": "gpu", "replicas": size}) for size in (2, 5))
    workers = [ray_pod(small, f"w{at}", "gpu") for at in range(5)]
    stage.run(node("a", 3), small, ray_pod(small, "head"), *workers[:2])

    assert stage.run(large, *workers[2:]) == ["w2"]
    (gang,) = stage.cycle.gangs
    assert gang.lacking(["head", "w0", "w1"]) == 0


def test_a_replica_that_has_no_room_holds_up_no_member_that_can_join_alone(stage):
    groups = ({"groupName": "big", "numOfHosts": 2}, {"groupName": "gpu"}, {"groupName": "cpu"})
    ray = ray_cluster("ray", *groups, enableInTreeAutoscaling=True)
    stage.run(node("a"), ray, ray_pod(ray, "head"))
    replica = (ray_pod(ray, f"x{at}", "big", "x") for at in range(2))

    assert stage.run(
        *replica, ray_pod(ray, "large", "gpu", cards=2), ray_pod(ray, "light", "cpu", cards=None)
    ) == ["light"]


def test_the_last_index_of_a_job_does_not_wait_for_a_slice_that_will_never_be_whole(racked):
    train = a_job(4, completions=5)
    notes = {closeness.SLICE_SIZE: "2", closeness.SLICE_REQUIRED: "rack"}
    racked.run(train, *indexed(train, 4, notes))
    racked.finish("train-0")

    assert racked.run(*indexed(train, 5, notes, 4)) == ["train-4"]


def test_a_job_that_finished_beside_another_of_its_gang_still_counts_whatever_its_retries(stage):
    def made_at(second, manifests):
        return [
            one | {"metadata": one["metadata"] | {"creationTimestamp": f"2026-01-01T00:00:{second}Z"}}
            for one in manifests
        ]

    x, y = a_job(2, "x"), a_job(2, "y")
    stage.run(node("a", 4), pod_group("job", 4), *made_at(10, [*indexed(x, 2, NAMED), *indexed(y, 2, NAMED)]))
    stage.finish("x-0", "x-1", phase="Failed")
    stage.finish(*stage.run(*made_at(20, indexed(x, 4, NAMED, 2))))
    stage.finish("y-0", phase="Failed")

    assert stage.run(*made_at(30, indexed(y, 3, NAMED, 2))) == ["y-2"]


def test_an_annotation_that_makes_no_gang_is_not_passed_over_in_silence(stage):
    train = a_job(1, annotations=RACK)
    stage.run(node("a"), train, *indexed(train, 1, {}))

    assert "Put it in spec.template" in stage.component.explain(stage.runtime.pods.get("default/train-0"))[0]
    with pytest.raises(InputError, match='is "True"'):
        stage.run(*indexed(train, 2, {GANG: "True"}, 1))
