"""How a claim's status changes. Each function takes a status and gives the next."""

import math
from collections.abc import Sequence
from enum import StrEnum

from msgspec.structs import replace

from moorage.api.fields import ready_condition
from moorage.api.meta import with_condition
from moorage.api.v1alpha1.node_claims import Attempt, ClaimPhase, ClaimStatus, Ending, NodeClaim, Skipped
from moorage.api.v1alpha1.pools import Block, Scope
from moorage.backoff import Backoff
from moorage.burst.decisions import budgets
from moorage.burst.decisions.blocks import instant, merged
from moorage.burst.decisions.offers import label
from moorage.burst.identity import virtual_node_name
from moorage.burst.provider import CloudError, Fault, Instance, State

_RESTART_BACKOFF = Backoff(10, 300)
"""A kubelet's, for a container that keeps ending."""
_CALL_BACKOFF = Backoff(0.5, 60)
_LONGEST_UNEXPLAINED_SECONDS = 600

MOST_HISTORY = 10
MOST_SKIPPED = 40
MOST_FAILED_STARTS = 5
_DOUBTS_BEFORE_MOVING_ON = 3
_COST_EVERY_SECONDS = 60
_WHOLE_PROVIDER = (Fault.AUTH, Fault.BILLING)
_ONE_OFFER = (Fault.NO_CAPACITY, Fault.QUOTA, Fault.UNSUPPORTED_ACCELERATOR)


class Why(StrEnum):
    """The reasons that a claim gives, besides the classes of Fault."""

    NO_POOL = "NoPool"
    PAUSED = "PoolPaused"
    TEAM_NOT_ALLOWED = "TeamNotAllowed"
    UNSUPPORTED = "UnsupportedField"
    CONFIG_ERROR = "ConfigError"
    ALL_BLOCKED = "AllBlocked"
    OVER_BUDGET = "OverBudget"
    NO_CANDIDATE = "NoCandidate"

    PROVISIONING = "Provisioning"
    INITIALIZING = "Initializing"
    RUNNING = "Running"
    SETTLING = "OutcomeUnknown"
    RELEASING = "Releasing"
    DELETE_FAILED = "DeleteFailed"
    RESTARTING = "CrashLoopBackOff"

    NEVER_STARTED = "NeverStarted"
    VANISHED = "Vanished"
    WRONG_REGION = "WrongRegion"
    PRICE_RAISED = "PriceRaised"

    COMPLETED = "Completed"
    FAILED = "Failed"
    TERMINATED = "Terminated"
    PROVISION_FAILED = "ProvisionFailed"
    DEADLINE_EXCEEDED = "DeadlineExceeded"
    WITHDRAWN = "Withdrawn"


class Disruption(StrEnum):
    """The reasons of a pod's DisruptionTarget condition."""

    INSTANCE_LOST = "InstanceLost"
    OVER_BUDGET = "OverBudget"
    OUTCOME_UNKNOWN = "OutcomeUnknown"


def shared_scope(fault: str, offer: Scope) -> Scope | None:
    """What a refusal or an abandoned instance blocks for every pod."""
    if fault in _WHOLE_PROVIDER:
        return Scope(offer.provider)
    return offer if fault in (*_ONE_OFFER, Why.WRONG_REGION, Why.PRICE_RAISED) else None


def deferred(status: ClaimStatus, reason: str, message: str, skipped: Sequence[Skipped] = ()) -> ClaimStatus:
    return replace(status, reason=reason, message=message, skipped=tuple(skipped[:MOST_SKIPPED]))


def requested(
    status: ClaimStatus, attempt: Attempt, skipped: Sequence[Skipped], team: str = ""
) -> ClaimStatus:
    status = deferred(status, Why.PROVISIONING, f"asking {label(attempt.offer)}", skipped)
    status = replace(status, team=status.team or team, retry_at=None, endpoint="", public_ports={})
    return replace(status, attempt=attempt, attempts=status.attempts + 1)


def refused(
    status: ClaimStatus, error: CloudError, now: float, grace_seconds: float, block_seconds: float
) -> ClaimStatus:
    attempt = _open(status)
    if error.unsettled:
        known = "" if error.fault is Fault.UNKNOWN else error.fault
        attempt = replace(attempt, settle_at=instant(now + grace_seconds), outcome=known, message=str(error))
        message = f"waiting to see whether {attempt.offer.provider} made an instance: {error}"
        return replace(status, attempt=attempt, reason=Why.SETTLING, message=message)
    status = closed(given_up(status, error.fault, str(error)), now, block_seconds)
    if error.fault in (Fault.IMAGE_PULL, Fault.INVALID_REQUEST):
        return ended(status, Why.PROVISION_FAILED, f"{error.fault}: {error}", now)
    if error.fault in (Fault.THROTTLED, Fault.UNAVAILABLE):
        repeats = sum(past.outcome == error.fault for past in status.history)
        return replace(status, retry_at=instant(now + (error.retry_seconds or _CALL_BACKOFF.after(repeats))))
    return status


def given_up(status: ClaimStatus, outcome: str, message: str) -> ClaimStatus:
    attempt = replace(_open(status), outcome=outcome, message=message)
    return replace(status, attempt=attempt, reason=Why.RELEASING, message=f"{outcome}: {message}")


def closed(status: ClaimStatus, now: float, block_seconds: float) -> ClaimStatus:
    """The attempt has no instance, and can have none."""
    attempt = _open(status)
    outcome = attempt.outcome or (status.ending.reason if status.ending else Fault.UNKNOWN)
    attempt = replace(attempt, outcome=outcome, ended_at=instant(now))
    history = (*status.history, attempt)[-MOST_HISTORY:]
    status = replace(status, attempt=None, history=history, retry_at=None)
    status = replace(status, closed_cost_usd=round(status.closed_cost_usd + attempt.cost_usd(now), 6))
    month_usd = budgets.closed_this_month(status, now) + budgets.cost_this_month(attempt, now)
    status = replace(status, month=budgets.month_of(now), month_cost_usd=round(month_usd, 6))
    if status.ending:
        return replace(status, reason=status.ending.reason, message=status.ending.message)
    why = f"{outcome}: {attempt.message}" if attempt.message else outcome
    status = replace(status, reason=outcome, message=f"{label(attempt.offer)}: {attempt.message or outcome}")
    doubts = sum(past.outcome == Fault.UNKNOWN and past.offer == attempt.offer for past in history)
    if outcome == Why.RESTARTING:
        return replace(status, retry_at=instant(now + _RESTART_BACKOFF.after(status.restarts)))
    if sum(past.outcome in (Why.NEVER_STARTED, Why.VANISHED) for past in history) >= MOST_FAILED_STARTS:
        return ended(
            status, Why.PROVISION_FAILED, f"{MOST_FAILED_STARTS} instances never started; {why}", now
        )
    if outcome == Fault.UNKNOWN and doubts < _DOUBTS_BEFORE_MOVING_ON:
        return replace(status, retry_at=instant(now + _CALL_BACKOFF.after(doubts)))
    if outcome == Fault.UNEXPLAINED:
        repeats = sum(past.outcome == outcome for past in history)
        pause = Backoff(max(block_seconds, 1), max(block_seconds, _LONGEST_UNEXPLAINED_SECONDS)).after(
            repeats
        )
        return replace(
            status, blocks=merged((*status.blocks, Block(attempt.offer, why, instant(now + pause))), now)
        )
    if outcome in (Fault.REJECTED, Fault.DENIED, Fault.UNKNOWN, Why.NEVER_STARTED, Why.VANISHED):
        block = Block(
            attempt.offer, why, None if outcome == Fault.REJECTED else instant(now + max(block_seconds, 1))
        )
        return replace(status, blocks=merged((*status.blocks, block), now))
    return status


def ended(status: ClaimStatus, reason: str, message: str, now: float, code: int | None = None) -> ClaimStatus:
    began = status.attempt.started_at if status.attempt else None
    ending = Ending(reason, instant(now), message, code, began)
    return replace(status, ending=ending, reason=reason, message=message, retry_at=None)


def disrupted(status: ClaimStatus, cause: Disruption, message: str, now: float) -> ClaimStatus:
    """An end that is not the pod's own doing."""
    status = ended(status, Why.TERMINATED, message, now)
    assert status.ending is not None
    return replace(status, ending=replace(status.ending, disruption=cause))


def out_of_money(status: ClaimStatus, message: str, now: float) -> ClaimStatus:
    """A pod that no provider has held an instance for yet can still wait."""
    if status.bound_at:
        return disrupted(status, Disruption.OVER_BUDGET, message, now)
    return given_up(status, Why.OVER_BUDGET, message)


def is_overdue(attempt: Attempt, instance: Instance, looked_at: float) -> bool:
    """Whether it was seen, after its start deadline, not to have started."""
    if instance.may_have_started:
        return False
    starting = instance.state in (State.QUEUED, State.PENDING) and not attempt.started_at
    return starting and min(looked_at, instance.pending_at) > attempt.start_by.timestamp()


def never_started(status: ClaimStatus) -> ClaimStatus:
    message = f"instance {_open(status).instance_id} was not running by the pool's failover.startDeadline"
    return given_up(status, Why.NEVER_STARTED, message)


def delete_failed(status: ClaimStatus, error: CloudError, now: float) -> ClaimStatus:
    attempt = replace(_open(status), failed_deletes=_open(status).failed_deletes + 1)
    retry_at = instant(now + (error.retry_seconds or _CALL_BACKOFF.after(attempt.failed_deletes)))
    message = f"instance {attempt.instance_id} is not known to be deleted, and is tried again: {error}"
    return replace(status, attempt=attempt, retry_at=retry_at, reason=Why.DELETE_FAILED, message=message)


def adopted(status: ClaimStatus, instance: Instance, now: float, grace_seconds: float) -> ClaimStatus:
    attempt = replace(_open(status), instance_id=instance.id, created_at=instant(now))
    attempt = replace(attempt, settle_at=instant(now + grace_seconds), region=instance.region)
    return replace(status, attempt=attempt)


def observed(status: ClaimStatus, instance: Instance | None, restart_policy: str, now: float) -> ClaimStatus:
    """None is an instance that is known not to exist."""
    attempt = _open(status)
    if instance is None or instance.is_over:
        return _over(status, instance, restart_policy, now)
    attempt = replace(attempt, region=instance.region or attempt.region)
    attempt = replace(attempt, hourly_usd=instance.hourly_usd or attempt.hourly_usd)
    if instance.state is State.RUNNING and not attempt.started_at:
        attempt = replace(attempt, started_at=instant(now))
    held = instance.state is not State.QUEUED
    return replace(
        status,
        attempt=attempt,
        endpoint=instance.endpoint or status.endpoint,
        public_ports={str(port): at for port, at in instance.public_ports.items()} or status.public_ports,
        bound_at=status.bound_at or (instant(now) if held else None),
        reason=Why.RUNNING if attempt.started_at else Why.INITIALIZING if held else Why.PROVISIONING,
        message=f"instance {instance.id} of {label(attempt.offer)}"
        + (f": {instance.message}" if instance.message else ""),
    )


def _over(status: ClaimStatus, instance: Instance | None, restart_policy: str, now: float) -> ClaimStatus:
    attempt = _open(status)
    subject = f"instance {attempt.instance_id}"
    detail = f": {instance.message}" if instance and instance.message else ""
    if instance and instance.fault:
        return ended(status, Why.PROVISION_FAILED, f"{instance.fault}{detail}", now)
    if instance and instance.exit_code is not None:
        code, status = instance.exit_code, replace(status, bound_at=status.bound_at or instant(now))
        reason, message = Why.FAILED if code else Why.COMPLETED, f"the command exited with {code}"
        if restart_policy == "Never" or (restart_policy == "OnFailure" and not code):
            return ended(status, reason, message, now, code)
        last_exit = Ending(reason, instant(now), message, code, attempt.started_at)
        status = replace(status, restarts=status.restarts + 1, last_exit=last_exit)
        return given_up(status, Why.RESTARTING, message)
    if instance and instance.state is State.FAILED:
        return ended(status, Why.FAILED, f"{subject} failed{detail}", now)
    # A job may start and end between two polls, and must not run again because nobody saw it.
    may_have_run = instance.may_have_run if instance else bool(status.bound_at) or restart_policy == "Never"
    if attempt.started_at or (may_have_run and restart_policy != "Always"):
        status = replace(status, bound_at=status.bound_at or instant(now))
        return disrupted(
            status, Disruption.INSTANCE_LOST, f"{subject} was ended at the provider{detail}", now
        )
    return given_up(status, Why.VANISHED, f"{subject} went away before it started{detail}")


def finished(claim: NodeClaim, status: ClaimStatus, now: float) -> ClaimStatus:
    """The status with the fields that follow from the others."""
    attempt = status.attempt
    if status.ending:
        phase = ClaimPhase.TERMINATING if attempt else ClaimPhase.TERMINATED
    else:
        phase = ClaimPhase.BOUND if status.bound_at else ClaimPhase.PROVISIONING
    # The cost moves in steps, so that a poll that finds nothing new writes nothing.
    stepped = math.floor(now / _COST_EVERY_SECONDS) * _COST_EVERY_SECONDS
    ready = ready_condition(status.reason == Why.RUNNING, status.reason or Why.PROVISIONING)
    return replace(
        status,
        phase=phase,
        observed_generation=claim.metadata.generation,
        conditions=with_condition(status.conditions, ready, now),
        instance_id=attempt.instance_id if attempt else status.instance_id if status.ending else "",
        node_name=virtual_node_name(claim.spec.pool_ref) if status.bound_at else "",
        fleet_room_since=status.fleet_room_since if attempt and not status.ending else None,
        hourly_usd=attempt.hourly_usd if attempt else 0.0,
        cost_usd=max(round(status.cost_at(stepped), 6), status.cost_usd),
    )


def _open(status: ClaimStatus) -> Attempt:
    assert status.attempt is not None
    return status.attempt
