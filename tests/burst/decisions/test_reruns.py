import dataclasses

import pytest
from msgspec.structs import replace

from moorage.api.meta import ObjectMeta, OwnerReference
from moorage.api.v1alpha1.node_claims import ClaimSpec, NodeClaim, PodRef
from moorage.burst.decisions import transitions
from moorage.burst.decisions.blocks import instant
from moorage.burst.decisions.steps import Release, next_step
from moorage.burst.provider import CloudError, Fault, State
from tests.burst.decisions.test_steps import ASKED, HELD, seen, step
from tests.support.burst import job_pod
from tests.support.fleet import typed_pod

JOB = typed_pod(job_pod("p", "work"))
ON_FAILURE = typed_pod(job_pod("p", "work", restartPolicy="OnFailure"))
_SANDBOX = OwnerReference("moorage.dev/v1alpha1", "Sandbox", "p", "uid", controller=True)
BOX = replace(JOB, metadata=replace(JOB.metadata, owner_references=(_SANDBOX,)))


def refused(fault):
    return transitions.refused(ASKED, CloudError(fault, "no", unsettled=True), 1, 60, 30)


def with_the_gone(listing):
    return dataclasses.replace(listing, lists_gone_seconds=600)


def sequel(status):
    return status.ending.disruption if status.ending else f"{status.restarts} restarts"


@pytest.mark.parametrize(
    ("status", "listing", "pod", "expected"),
    [
        pytest.param(refused(Fault.UNKNOWN), seen(121), JOB, "OutcomeUnknown", id="no reply"),
        pytest.param(ASKED, seen(121), JOB, "OutcomeUnknown", id="a crash"),
        pytest.param(refused(Fault.NO_CAPACITY), seen(121), JOB, "0 restarts", id="still queued"),
        pytest.param(ASKED, with_the_gone(seen(121)), JOB, "0 restarts", id="it would be listed"),
        pytest.param(ASKED, with_the_gone(seen(601)), JOB, "OutcomeUnknown", id="listed too late"),
        pytest.param(ASKED, seen(121), ON_FAILURE, "1 restarts", id="OnFailure"),
        pytest.param(ASKED, seen(121), BOX, "0 restarts", id="a Sandbox"),
    ],
)
def test_a_job_with_no_instance_fails_only_if_its_command_may_have_run(status, listing, pod, expected):
    status = step(status, listing, listing.began, pod).status
    assert (status.attempt, sequel(status)) == (None, expected)


@pytest.mark.parametrize(("pod", "expected"), [(JOB, "InstanceLost"), (ON_FAILURE, "1 restarts")])
def test_an_instance_that_starts_while_its_delete_is_retried_counts_as_a_run(pod, expected):
    given_up = transitions.never_started(HELD)
    assert isinstance(step(given_up, seen(910, State.PENDING), 910, pod), Release)

    status = step(given_up, seen(920, State.RUNNING), 920, pod).status
    assert sequel(status) == expected
    assert isinstance(step(status, seen(920, State.RUNNING), 920, pod), Release)


def test_a_queued_instance_that_leaves_no_trace_may_have_run():
    assert sequel(transitions.observed(HELD, None, "Never", 200)) == "InstanceLost"


def test_deleting_the_claim_of_a_job_that_was_sent_does_not_put_it_back_in_the_queue():
    meta = ObjectMeta(name="c", deletion_timestamp=instant(5))
    claim = NodeClaim(meta, ClaimSpec(PodRef("default", "p", "uid"), "cloud"), ASKED)
    reasons = [next_step(claim, pod, seen(5), 5, 30).status.reason for pod in (JOB, ON_FAILURE)]
    assert reasons == ["Terminated", "Withdrawn"]
