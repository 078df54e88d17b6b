"""What to do next about one version of a function, from all that has been observed of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from moorage.api.meta import moment
from moorage.api.v1alpha1.functions import Deployment, FunctionVersion, InstanceFailure, Phase
from moorage.api.v1alpha1.instances import InstanceRequest
from moorage.functions.decisions import scaling
from moorage.functions.decisions.scaling import Load, Member
from moorage.functions.settings import FunctionSettings

_MOST_STARTS = 50


@dataclass(frozen=True)
class ObservedVersion:
    version: FunctionVersion
    has_function: bool
    records: list[InstanceRequest]
    now: float
    load: Load | None = None
    """None unless a live gateway reports on its queue."""
    has_queue_owner: bool = False
    cluster_is_draining: bool = False
    leaving_seconds: Mapping[str, float] = field(default_factory=dict)
    """By record, for how long it has had to leave its node."""
    draining_seconds: Mapping[str, float] = field(default_factory=dict)
    carried: frozenset[str] = frozenset()
    """The records that still serve calls for a gateway that no longer owns the queue."""


@dataclass
class VersionStep:
    phase: Phase
    failure: InstanceFailure | None = None
    delete: list[InstanceRequest] = field(default_factory=list)
    start: list[int] = field(default_factory=list)
    """The index of a scale for each new instance."""
    drain: list[InstanceRequest] = field(default_factory=list)
    revive: list[InstanceRequest] = field(default_factory=list)
    remove_deployment: bool = False
    is_settled: bool = True
    """False if time alone could change the next step."""


def next_step(seen: ObservedVersion, settings: FunctionSettings) -> VersionStep:
    deployment = seen.version.deployment
    if deployment is None or not seen.has_function:
        return VersionStep(Phase.INACTIVE, delete=seen.records)

    current = [r for r in seen.records if r.spec.deployment_id == deployment.id and not r.deleted]
    live = [record for record in current if not record.failed]
    failure = _latest_failure(seen, deployment, current)
    step = VersionStep(_phase(seen, deployment, live, failure), failure)
    step.delete = [record for record in seen.records if record not in live]
    if deployment.ending and not seen.records and _has_no_calls(seen):
        step.remove_deployment = True
        return step

    members = [_member(seen, record, settings) for record in live]
    plan = scaling.plan(
        deployment, members, seen.load, closing=deployment.closing or seen.cluster_is_draining
    )
    is_backing_off = seen.now < scaling.retry_at(failure)
    if not is_backing_off and not seen.cluster_is_draining:
        step.start = plan.start[:_MOST_STARTS]
    step.drain = [record for record in live if record.metadata.name in plan.drain]
    step.revive = [record for record in live if record.metadata.name in plan.revive]
    draining = [record for record in live if record.spec.draining and record not in step.revive]
    step.delete += [record for record in draining if _has_drained(seen, record, settings)]
    is_moving = any(member.leaving for member in members)
    step.is_settled = not (is_backing_off or draining or deployment.ending or is_moving)
    return step


def _latest_failure(
    seen: ObservedVersion, deployment: Deployment, current: list[InstanceRequest]
) -> InstanceFailure | None:
    """Failures are counted until an instance that was made after the last of them runs."""
    status = seen.version.status
    stored = status.failure if status.deployment_id == deployment.id else None
    failed = next((record for record in current if record.failed), None)
    if failed is not None:
        if stored and stored.request_id == failed.metadata.uid:
            return stored
        in_a_row = stored.in_a_row + 1 if stored else 1
        return InstanceFailure(
            moment(seen.now), failed.metadata.uid, failed.status.last_reconcile_error, in_a_row
        )
    if stored is None:
        return None
    for record in current:
        if record.running and (record.metadata.creation_timestamp or stored.at) >= stored.at:
            return None
    return stored


def _phase(
    seen: ObservedVersion,
    deployment: Deployment,
    live: list[InstanceRequest],
    failure: InstanceFailure | None,
) -> Phase:
    if deployment.closing:
        return Phase.INACTIVE
    status = seen.version.status
    before = status.phase if status.deployment_id == deployment.id else None
    ready = sum(record.running and not record.spec.draining for record in live)
    return scaling.phase(deployment.minimum, ready, before, failure, seen.now)


def _has_no_calls(seen: ObservedVersion) -> bool:
    """Only a queue's owner that has seen the version as it is now can say so."""
    if seen.load is None:
        return not seen.has_queue_owner
    return seen.load.generation >= seen.version.metadata.generation and not seen.load.demand


def _member(seen: ObservedVersion, record: InstanceRequest, settings: FunctionSettings) -> Member:
    return Member(
        name=record.metadata.name,
        scale_index=record.spec.scale_index,
        ready=record.running,
        draining=record.spec.draining,
        leaving=record.key in seen.leaving_seconds,
        overdue=seen.leaving_seconds.get(record.key, 0) > settings.handover_seconds,
    )


def _has_drained(seen: ObservedVersion, record: InstanceRequest, settings: FunctionSettings) -> bool:
    """Whether the queue's owner has let it go, or it has had all the time that there is."""
    if seen.draining_seconds.get(record.key, 0) > settings.drain_seconds:
        return True
    if record.key in seen.carried:
        return False
    if seen.load is None:
        return not seen.has_queue_owner
    return seen.load.released.get(record.metadata.name) == record.metadata.generation
