"""The next thing to do for a claim. In order of precedence:

1. Note that the claim is over, if it is.
2. Settle an attempt whose outcome is unknown. Nothing else is tried meanwhile.
3. Delete an instance that is no longer wanted, until it is known to be gone.
4. Follow the instance.
5. With no attempt open, choose an offer, or clear up.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from moorage.api.k8s.pods import Pod
from moorage.api.v1alpha1.node_claims import Attempt, ClaimStatus, NodeClaim
from moorage.api.v1alpha1.routing import wanted_pool
from moorage.burst.decisions import reruns, transitions
from moorage.burst.decisions.transitions import Why
from moorage.burst.identity import virtual_node_name
from moorage.burst.provider import Fault, Instance, State


@dataclass(frozen=True)
class ObservedCloud:
    """A provider's latest complete listing."""

    began: float = -math.inf
    by_id: Mapping[str, Instance] = field(default_factory=dict)
    by_name: Mapping[str, Instance] = field(default_factory=dict)
    unlisted: frozenset[str] = frozenset()
    lists_gone_seconds: float = 0

    def covers(self, attempt: Attempt, since: float) -> bool:
        return self.began > since and attempt.offer.region not in self.unlisted

    def shows_all_since(self, since: float) -> bool:
        """Whether it also has every instance that has come and gone since then."""
        return self.began <= since + self.lists_gone_seconds


@dataclass(frozen=True)
class Record:
    status: ClaimStatus


@dataclass(frozen=True)
class WriteOff:
    """Record that a request's outcome will never be known, and tell the pod's owner."""

    status: ClaimStatus


@dataclass(frozen=True)
class Observe:
    instance: Instance


@dataclass(frozen=True)
class Verify:
    """Ask the provider for the instance itself: one absence from a listing proves nothing."""


@dataclass(frozen=True)
class Release:
    pass


@dataclass(frozen=True)
class Choose:
    pass


@dataclass(frozen=True)
class ClearUp:
    pass


@dataclass(frozen=True)
class Wait:
    until: float = math.inf


Step = Record | WriteOff | Observe | Verify | Release | Choose | ClearUp | Wait


def next_step(
    claim: NodeClaim,
    pod: Pod | None,
    observed: ObservedCloud,
    now: float,
    block_seconds: float,
    stop: str = "",
) -> Step:
    """`stop` is the monthly budget that is used up, if one is."""
    status, attempt = claim.status, claim.status.attempt
    if not status.ending and (why := _why_over(claim, pod, now)):
        return Record(transitions.ended(status, *why, now))
    retry_at = status.retry_at.timestamp() if status.retry_at else now
    if attempt is None:
        return ClearUp() if status.ending else Wait(retry_at) if now < retry_at else Choose()
    if not attempt.instance_id:
        return _settle(status, pod, observed, now, block_seconds)
    instance = observed.by_id.get(attempt.instance_id)
    if pod and instance and not status.ending and reruns.has_started_after_all(attempt, instance, pod):
        return Record(reruns.started_after_all(status, pod, now))
    if status.ending or attempt.outcome:
        return Wait(retry_at) if now < retry_at else Release()
    if stop:
        return Record(transitions.out_of_money(status, stop, now))
    fresh = observed.covers(attempt, (attempt.created_at or attempt.requested_at).timestamp())
    if instance and fresh and transitions.is_overdue(attempt, instance, observed.began):
        return Record(transitions.never_started(status))
    if not fresh:
        return Wait()
    return Observe(instance) if instance and instance.state is not State.GONE else Verify()


def _settle(
    status: ClaimStatus, pod: Pod | None, observed: ObservedCloud, now: float, block_seconds: float
) -> Step:
    attempt = status.attempt
    assert attempt is not None
    if instance := observed.by_name.get(attempt.instance_name):
        return Observe(instance)
    if not observed.covers(attempt, attempt.settle_at.timestamp()):
        return Wait()
    was_still_queued = attempt.outcome == Fault.NO_CAPACITY
    was_never_made = observed.shows_all_since(attempt.requested_at.timestamp())
    if pod is None or status.ending or was_still_queued or was_never_made:
        return Record(transitions.closed(status, now, block_seconds))
    return WriteOff(reruns.never_seen(status, pod, now, block_seconds))


def may_be_hidden(attempt: Attempt, now: float) -> bool:
    """Whether the provider's 404 might mean no more than that the instance is too new."""
    return not attempt.started_at and now < attempt.settle_at.timestamp()


def _why_over(claim: NodeClaim, pod: Pod | None, now: float) -> tuple[Why, str] | None:
    status = claim.status
    if pod is None or pod.terminating:
        return Why.TERMINATED, "the pod was deleted"
    if pod.spec.node_name not in ("", virtual_node_name(claim.spec.pool_ref)):
        return Why.WITHDRAWN, f"the pod was placed on {pod.spec.node_name}"
    if pod.ended:
        return Why.TERMINATED, "the pod has ended"
    unused = not (pod.spec.node_name or status.bound_at)
    if claim.metadata.deletion_timestamp:
        # A pod that is withdrawn gets a new claim, or a node of the fleet.
        may_run_twice = status.attempt is not None and reruns.runs_at_most_once(pod)
        return Why.WITHDRAWN if unused and not may_run_twice else Why.TERMINATED, "the NodeClaim was deleted"
    if unused and not status.attempt and wanted_pool(pod) != claim.spec.pool_ref:
        return Why.WITHDRAWN, "the pod no longer names this pool"
    seconds = pod.spec.active_deadline_seconds
    if seconds and status.bound_at and now >= status.bound_at.timestamp() + seconds:
        return Why.DEADLINE_EXCEEDED, "the pod was active for longer than activeDeadlineSeconds"
    return None
