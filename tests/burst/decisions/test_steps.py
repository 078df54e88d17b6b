import pytest
from msgspec.structs import replace

from moorage.api.meta import ObjectMeta
from moorage.api.v1alpha1.node_claims import Attempt, ClaimSpec, ClaimStatus, NodeClaim, PodRef
from moorage.api.v1alpha1.pools import Scope, Tier
from moorage.burst.controllers.handoff import outlasting_outages
from moorage.burst.controllers.pods import due_at
from moorage.burst.decisions import transitions
from moorage.burst.decisions.blocks import instant
from moorage.burst.decisions.steps import (
    Choose,
    ClearUp,
    Observe,
    ObservedCloud,
    Record,
    Release,
    Verify,
    Wait,
    WriteOff,
    next_step,
)
from moorage.burst.identity import Installation
from moorage.burst.provider import CloudError, Fault, Instance, State
from tests.support.burst import burst_pod
from tests.support.fleet import typed_pod

OFFER = Scope("x", Tier.ON_DEMAND, "here", "l4:1", "l4")
ASKED = ClaimStatus(
    attempt=Attempt(OFFER, 3.6, "name", instant(0), settle_at=instant(120), start_by=instant(900))
)
HELD = transitions.adopted(ASKED, Instance("id", "name", State.PENDING), 10, 60)
RUNNING = transitions.observed(HELD, Instance("id", "name", State.RUNNING), "Never", 20)
POD = typed_pod(burst_pod("p"))


def seen(began, state=None, unlisted=()):
    found = [Instance("id", "name", state)] if state else []
    return ObservedCloud(began, {i.id: i for i in found}, {i.name: i for i in found}, frozenset(unlisted))


def step(status, observed, now, pod=POD):
    claim = NodeClaim(ObjectMeta(name="c"), ClaimSpec(PodRef("default", "p", "uid"), "cloud"), status)
    return next_step(claim, pod, observed, now, 30)


def over(status):
    return transitions.ended(status, "Terminated", "", 30)


@pytest.mark.parametrize(
    ("status", "observed", "now", "expected"),
    [
        (ClaimStatus(), ObservedCloud(), 0, Choose),
        (ClaimStatus(retry_at=instant(5)), ObservedCloud(), 0, Wait),
        (ASKED, seen(20), 20, Wait),
        (ASKED, seen(119), 600, Wait),
        (ASKED, seen(121, unlisted=["here"]), 600, Wait),
        (ASKED, seen(121), 121, WriteOff),
        (ASKED, seen(20, State.PENDING), 20, Observe),
        (over(ASKED), seen(20), 40, Wait),
        (over(ASKED), seen(20, State.RUNNING), 40, Observe),
        (HELD, seen(9), 11, Wait),
        (HELD, seen(11), 11, Verify),
        (HELD, seen(899, State.PENDING), 5000, Observe),
        (HELD, seen(901, State.PENDING), 901, Record),
        (HELD, seen(901, State.RUNNING), 901, Observe),
        (RUNNING, seen(901, State.GONE), 901, Verify),
        (over(RUNNING), ObservedCloud(), 630, Release),
        (over(ClaimStatus()), ObservedCloud(), 30, ClearUp),
    ],
)
def test_the_next_step(status, observed, now, expected):
    assert isinstance(step(status, observed, now), expected)


@pytest.mark.parametrize(
    ("pod", "reason"),
    [
        (None, "Terminated"),
        (typed_pod(burst_pod("p", on="real")), "Withdrawn"),
        (typed_pod(burst_pod("p", on="moorage-cloud", activeDeadlineSeconds=10)), "DeadlineExceeded"),
    ],
)
def test_a_claim_is_over_before_its_instance_is_deleted(pod, reason):
    status = step(RUNNING, seen(30, State.RUNNING), 30, pod).status
    assert (status.ending.reason, status.attempt) == (reason, RUNNING.attempt)


def test_deletes_are_retried_with_backoff_for_as_long_as_the_cloud_is_away():
    status, now, pauses = over(RUNNING), 30, []
    while now < 630:
        assert isinstance(step(status, ObservedCloud(), now), Release)
        status = transitions.delete_failed(status, CloudError(Fault.UNAVAILABLE, "refused"), now)
        pauses.append(step(status, ObservedCloud(), now).until - now)
        now += pauses[-1]
    assert pauses == sorted(pauses) and (pauses[0], pauses[-1]) == (0.5, 60)
    status = transitions.closed(status, 1000, 30)
    assert (status.reason, status.closed_cost_usd) == ("Terminated", 1)


@pytest.mark.parametrize(
    ("fault", "shared", "own", "ends"),
    [
        (Fault.AUTH, Scope("x"), False, False),
        (Fault.BILLING, Scope("x"), False, False),
        *(
            (fault, OFFER, False, False)
            for fault in (Fault.NO_CAPACITY, Fault.QUOTA, Fault.UNSUPPORTED_ACCELERATOR)
        ),
        *((fault, None, False, True) for fault in (Fault.IMAGE_PULL, Fault.INVALID_REQUEST)),
        *((fault, None, True, False) for fault in (Fault.DENIED, Fault.REJECTED)),
        *((fault, None, False, False) for fault in (Fault.THROTTLED, Fault.UNAVAILABLE, Fault.UNKNOWN)),
    ],
)
def test_what_each_class_of_error_blocks(fault, shared, own, ends):
    status = transitions.refused(ASKED, CloudError(fault, "no", retry_seconds=12), 1, 60, 30)

    assert (transitions.shared_scope(fault, OFFER), bool(status.blocks), bool(status.ending)) == (
        shared,
        own,
        ends,
    )
    assert bool(status.attempt) == (fault is Fault.UNKNOWN)
    assert (status.retry_at == instant(13)) == (fault in (Fault.THROTTLED, Fault.UNAVAILABLE))


def test_a_pod_moves_on_after_three_settled_doubts_and_fails_after_five_failed_starts():
    status, blocked = ClaimStatus(), []
    for _ in range(3):
        status = transitions.closed(replace(status, attempt=ASKED.attempt), 200, 30)
        blocked.append(bool(status.blocks))
    assert blocked == [False, False, True]
    never_booted = Instance("id", "name", State.GONE, may_have_run=False)
    for _ in range(5):
        assert status.ending is None
        status = transitions.closed(
            transitions.observed(replace(status, attempt=HELD.attempt), never_booted, "Never", 200), 200, 30
        )
    assert status.ending.reason == "ProvisionFailed"


@pytest.mark.parametrize(
    ("policy", "code", "reason"),
    [
        ("Never", 0, "Completed"),
        ("Never", 2, "Failed"),
        ("OnFailure", 0, "Completed"),
        ("OnFailure", 2, None),
        ("Always", 0, None),
    ],
)
def test_an_exit_ends_the_pod_or_restarts_it_as_its_policy_says(policy, code, reason):
    status = transitions.observed(RUNNING, Instance("id", "name", State.ENDED, exit_code=code), policy, 30)
    assert (status.ending and status.ending.reason, status.restarts) == (reason, int(reason is None))


def test_a_pod_is_due_once_the_fleet_has_refused_it_and_is_not_making_room():
    refused = {"type": "PodScheduled", "status": "False", "lastTransitionTime": "1970-01-01T00:01:00Z"}
    full, invalid = ({"conditions": [refused | {"reason": r}]} for r in ("Unschedulable", "InvalidRequest"))
    statuses = (None, invalid, full | {"nominatedNodeName": "a"}, full)

    assert [due_at(typed_pod(burst_pod("p"), status), None) for status in statuses] == [None, None, None, 90]
    assert due_at(typed_pod(burst_pod("p", gpu="l4")), None) == 0


def test_names_tell_installations_and_pods_apart():
    ours, theirs = Installation("aaaa"), Installation("aaaab")
    assert ours.claim_of(ours.instance_name("uid", 12)) == ours.claim_name("uid") != theirs.claim_name("uid")
    assert (
        ours.claim_of(theirs.instance_name("uid", 1))
        is ours.claim_of(ours.instance_name("uid", 1) + "\n")
        is None
    )


def test_a_pod_outlasts_a_lapsed_lease_and_keeps_its_other_tolerations():
    own = {"key": "gpu", "effect": "NoExecute", "tolerationSeconds": 5}
    found = outlasting_outages((own, {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 9}))
    assert found[0] == own and [t.get("tolerationSeconds") for t in found[1:]] == [None] * 3
