"""Autoscaling, queues, rates and health, with the time passed in."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.api.meta import ObjectMeta, moment
from moorage.api.v1alpha1.functions import (
    Burst,
    FunctionVersion,
    InstanceFailure,
    Phase,
    RateLimit,
    Scale,
    Template,
    VersionSpec,
)
from moorage.api.v1alpha1.instances import InstancePod, InstanceRequest, RequestSpec
from moorage.api.v1alpha1.routing import BURST, ENDPOINT, NEBULA
from moorage.burst.pod_spec import FullPod
from moorage.burst.workload import Port, read_workload
from moorage.functions.controllers.edits import new_deployment
from moorage.functions.controllers.tasks import judge
from moorage.functions.decisions.health import troubles
from moorage.functions.decisions.pods import address, function_pod
from moorage.functions.decisions.scaling import Load, Member, ScalingPlan, phase, plan, targets
from moorage.functions.gateway.queue import CallQueue, Worker
from moorage.functions.gateway.rates import RateMeter
from moorage.functions.settings import FunctionSettings


@pytest.mark.parametrize(
    ("scale", "now", "load", "target"),
    [
        (Scale(0, 10), 1, Load(demand=10), 10),
        (Scale(0, 10, 4), 1, Load(demand=9), 3),
        (Scale(0, 10), 0, Load(demand=1), 1),
        (Scale(1, 4), 1, Load(demand=500), 4),
        (Scale(0, 10), 5, Load(), 1),
        (Scale(0, 10), 0, Load(), 0),
        (Scale(0, 10), 5, Load(idle=True), 0),
        (Scale(2, 10), 5, Load(idle=True), 2),
        pytest.param(Scale(0, 10), 5, None, 5, id="missing data holds the count"),
    ],
)
def test_the_target_follows_queued_plus_running_calls(scale, now, load, target):
    assert targets([scale], {0: now}, load) == [target]


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(1, 5), st.integers(1, 8)), min_size=1, max_size=3),
    st.integers(0, 200),
)
def test_targets_stay_in_bounds_and_cover_the_demand_if_they_can(bounds, demand):
    scales = [Scale(least, least + more, places) for least, more, places in bounds]
    found = list(zip(scales, targets(scales, {}, Load(demand=demand)), strict=True))
    assert all(scale.min <= count <= scale.max for scale, count in found)
    assert sum(s.concurrency * n for s, n in found) >= demand or all(n == s.max for s, n in found)


def test_idle_instances_go_first_and_a_draining_one_is_taken_back_before_another_starts():
    deployment = new_deployment([Scale(0, 3)])
    members = [Member("busy", 0, True), Member("idle", 0, True), Member("starting", 0, False)]
    assert plan(deployment, members, Load(demand=1, busy=("busy",)), closing=False).drain == [
        "starting",
        "idle",
    ]
    assert plan(deployment, [Member("old", 0, True, True)], Load(demand=2), closing=False) == ScalingPlan(
        [0], ["old"], []
    )


def going(name, **fields):
    return Member(name, 0, True, leaving=True)._replace(**fields)


@pytest.mark.parametrize(
    ("members", "load", "expected"),
    [
        ([going("a"), going("b")], Load(demand=2), ScalingPlan([0, 0], [], [])),
        ([going("a"), Member("new", 0, False)], Load(demand=1), ScalingPlan([], [], [])),
        (
            [going("a"), going("b"), Member("new", 0, True), Member("slow", 0, False)],
            Load(demand=2, busy=("a",)),
            ScalingPlan([], [], ["b"]),
        ),
        ([going("a", overdue=True), Member("stuck", 0, False)], Load(demand=1), ScalingPlan([], [], ["a"])),
        ([going("a", ready=False)], Load(demand=1), ScalingPlan([0], [], ["a"])),
        ([going("a", draining=True)], Load(demand=1), ScalingPlan([0], [], [])),
        ([going("a")], Load(idle=True), ScalingPlan([], [], ["a"])),
        ([going("a")], None, ScalingPlan([0], [], [])),
        ([going("a"), Member("new", 0, True)], None, ScalingPlan([], [], ["a"])),
    ],
)
def test_an_instance_that_must_leave_serves_until_its_replacement_is_ready(members, load, expected):
    assert plan(new_deployment([Scale(0, 2)]), members, load, closing=False) == expected


async def test_one_call_after_45_idle_minutes_is_demand_and_so_is_one_between_two_looks():
    queue = CallQueue(0)
    assert queue.peak(45 * 60, 30) == 0
    turn = queue.join("a")
    assert targets([Scale()], {}, Load(demand=queue.peak(45 * 60 + 1, 30))) == [1]
    queue.workers["x"] = Worker("x", "http://x", 1)
    queue.dispatch()
    queue.leave("a", turn)
    assert (queue.running, queue.peak(2702, 30), queue.peak(2740, 30)) == (0, 1, 0)
    queue.release(queue.take())
    assert queue.peak(2741, 30) == 1


def test_every_window_must_allow_and_a_refused_call_counts_in_none():
    meter, limit = RateMeter(), RateLimit("2-S,3-M")
    assert [meter.admit(limit, "t", "k", now) for now in (0, 0, 0.5, 1, 2, 60)] == [0, 0, 0.5, 0, 58, 0]
    meter, limit = RateMeter(), RateLimit("1-S", "2-S", {"big": "9-S"}, ("free",))
    assert [meter.admit(limit, who, who, 0) for who in ["free"] * 3 + ["big"] * 3] == [0, 0, 1] * 2


@pytest.mark.parametrize(
    ("ready", "before", "failures", "expected"),
    [
        (0, None, 0, Phase.DEPLOYING),
        (2, Phase.ERROR, 3, Phase.ACTIVE),
        (1, Phase.ACTIVE, 0, Phase.DEGRADING),
        (0, Phase.DEGRADING, 1, Phase.DEGRADED),
        (0, Phase.DEPLOYING, 3, Phase.ERROR),
    ],
)
def test_a_versions_status(ready, before, failures, expected):
    assert (
        phase(2, ready, before, InstanceFailure(moment(0), "", "", failures) if failures else None, 10)
        == expected
    )


def reported(notes=None, **status):
    meta = {"creationTimestamp": moment(0), "annotations": notes or {}}
    return msgspec.convert({"metadata": meta, "status": status}, InstancePod)


@pytest.mark.parametrize(
    ("status", "was_ready", "after", "cause"),
    [
        ({"phase": "Failed"}, True, 0, "failed"),
        ({"conditions": [{"type": "PodScheduled", "status": "False"}]}, False, 600, "unschedulable"),
        (
            {"containerStatuses": [{"state": {"waiting": {"reason": "ErrImagePull"}}}]},
            False,
            60,
            "image-pull-issues",
        ),
        ({"containerStatuses": [{"restartCount": 3}]}, False, 600, "container-restart-loop"),
        ({"initContainerStatuses": [{}]}, False, 7200, "init-container-stuck"),
        ({}, True, 1800, "degraded-worker"),
    ],
)
def test_an_instance_fails_after_its_causes_own_time(status, was_ready, after, cause):
    assert min(troubles(reported(**status), was_ready=was_ready))[:2] == (after, cause)


def test_a_task_that_runs_out_of_time_is_not_judged_by_its_exit_code():
    assert (
        judge(reported(phase="Failed", reason="DeadlineExceeded"), 0).phase == "EXCEEDED_MAX_RUNTIME_DURATION"
    )


def version(**fields):
    return FunctionVersion(
        ObjectMeta("v", "n", "id"), VersionSpec("f", "name", Template(image="i", **fields))
    )


def test_only_a_function_that_opts_in_bursts_or_is_called_at_a_public_address():
    record, public = InstanceRequest(ObjectMeta("r", "n"), RequestSpec()), version(burst=Burst("cloud", True))
    pod = function_pod(record, public, Scale(), FunctionSettings())
    asked = read_workload(msgspec.convert(pod, FullPod))
    assert (asked.published, asked.readiness) == ((Port(8000),), None)
    assert BURST not in function_pod(record, version(), Scale(), FunctionSettings())["metadata"]["labels"]

    def rented(notes):
        return reported(
            pod["metadata"]["annotations"] | notes, conditions=[{"type": "Ready", "status": "True"}]
        )

    assert address(rented({ENDPOINT: "https://cloud.test/"}), public) == "https://cloud.test"
    assert address(rented({ENDPOINT: "machine.test"}), public) == "http://machine.test:8000"
    assert address(rented({ENDPOINT: "https://cloud.test"}), version()) == ""
    assert address(rented({f"{NEBULA}/endpoint": "https://anyone-may-write.test"}), public) == ""
