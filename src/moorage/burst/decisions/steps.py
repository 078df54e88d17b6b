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
from moorage.burst.decisions import transitions
from moorage.burst.decisions.transitions import Why
from moorage.burst.identity import virtual_node_name
from moorage.burst.provider import Instance, State


@dataclass(frozen=True)
class ObservedCloud:
    """A provider's latest complete listing."""

    began: float = -math.inf
    by_id: Mapping[str, Instance] = field(default_factory=dict)
    by_name: Mapping[str, Instance] = field(default_factory=dict)
    unlisted: frozenset[str] = frozenset()

    def covers(self, attempt: Attempt, since: float) -> bool:
        return self.began > since and attempt.offer.region not in self.unlisted


@dataclass(frozen=True)
class Record:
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


Step = Record | Observe | Verify | Release | Choose | ClearUp | Wait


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
        if instance := observed.by_name.get(attempt.instance_name):
            return Observe(instance)
        if observed.covers(attempt, attempt.settle_at.timestamp()):
            return Record(transitions.closed(status, now, block_seconds))
        return Wait()
    if status.ending or attempt.outcome:
        return Wait(retry_at) if now < retry_at else Release()
    if stop:
        return Record(transitions.out_of_money(status, stop, now))
    instance = observed.by_id.get(attempt.instance_id)
    fresh = observed.covers(attempt, (attempt.created_at or attempt.requested_at).timestamp())
    if instance and fresh and transitions.is_overdue(attempt, instance, observed.began):
        return Record(transitions.never_started(status))
    if not fresh:
        return Wait()
    return Observe(instance) if instance and instance.state is not State.GONE else Verify()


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
        return Why.WITHDRAWN if unused else Why.TERMINATED, "the NodeClaim was deleted"
    if unused and not status.attempt and wanted_pool(pod) != claim.spec.pool_ref:
        return Why.WITHDRAWN, "the pod no longer names this pool"
    seconds = pod.spec.active_deadline_seconds
    if seconds and status.bound_at and now >= status.bound_at.timestamp() + seconds:
        return Why.DEADLINE_EXCEEDED, "the pod was active for longer than activeDeadlineSeconds"
    return None
