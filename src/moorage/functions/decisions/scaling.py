"""How many instances a version gets, and which ones go. Pure."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from moorage.api.v1alpha1.functions import Deployment, InstanceFailure, Phase, Scale
from moorage.backoff import Backoff

FAILURES_FOR_ERROR = 3
_START_BACKOFF = Backoff(1, 300, factor=4)


class Load(msgspec.Struct, rename="camel", omit_defaults=True):
    """What a queue's owner reports. It judges time itself, so no two clocks need agree."""

    generation: int = 0
    """Of the version, as the owner had seen it."""
    demand: int = 0
    """The most calls queued plus running, within the scale-down delay."""
    idle: bool = False
    busy: tuple[str, ...] = ()
    released: dict[str, int] = {}
    """Draining instances that have no call and will get none, each with its record's generation."""
    for_engines: int = 0
    """The most instances that the engines' own queues and caches called for, within the same delay."""


class Member(NamedTuple):
    name: str
    scale_index: int
    ready: bool
    draining: bool = False
    leaving: bool = False
    """It must go from where it is, and serves only until a replacement is ready."""
    overdue: bool = False
    """It has waited for that as long as it may."""


class ScalingPlan(NamedTuple):
    start: list[int]
    """The index of a scale for each new instance."""
    revive: list[str]
    drain: list[str]


def targets(scales: Sequence[Scale], counts: Mapping[int, int], load: Load | None) -> list[int]:
    """Minimums first; the rest of the demand fills the scales in order. With no report, counts hold."""
    if load is None:
        return [min(max(counts.get(i, 0), scale.min), scale.max) for i, scale in enumerate(scales)]
    unmet = load.demand - sum(scale.min * scale.concurrency for scale in scales)
    wanted = []
    for scale in scales:
        needed = max(math.ceil(unmet / scale.concurrency), 0)
        extra = min(needed, scale.max - scale.min)
        unmet -= extra * scale.concurrency
        wanted.append(scale.min + extra)
    for index, scale in enumerate(scales):
        wanted[index] = min(wanted[index] + max(load.for_engines - sum(wanted), 0), scale.max)
    # The last instance stays until the queue has been idle for long enough.
    in_use = [index for index in range(len(scales)) if counts.get(index)]
    if in_use and not any(wanted) and not load.idle:
        wanted[in_use[0]] = 1
    return wanted


def plan(
    deployment: Deployment, members: Sequence[Member], load: Load | None, *, closing: bool
) -> ScalingPlan:
    """While `closing`, only the calls that were already accepted keep instances."""
    scales = list(deployment.scales)
    if deployment.minimum and not any(scale.min for scale in scales):
        scales[0] = msgspec.structs.replace(scales[0], min=deployment.minimum)
    if closing:
        scales = [msgspec.structs.replace(scale, min=0) for scale in scales]
        load = msgspec.structs.replace(load or Load(), idle=True)
    serving = [member for member in members if not member.draining]
    staying = Counter(member.scale_index for member in serving if not member.leaving)
    leaving = Counter(member.scale_index for member in serving if member.leaving)
    # The larger of the two, since their sum would grow with every replacement.
    counts = staying | leaving
    busy = set(load.busy if load else ())
    without_a_scale = [member.name for member in serving if not 0 <= member.scale_index < len(scales)]
    found = ScalingPlan(start=[], revive=[], drain=without_a_scale)
    for index, target in enumerate(targets(scales, counts, load)):
        own = [member for member in members if member.scale_index == index]
        own.sort(key=lambda member: (member.name in busy, member.ready))
        _resize(found, index, target, own)
        _replace_leavers(found, target, own)
    return found


def _resize(found: ScalingPlan, index: int, target: int, own: list[Member]) -> None:
    """`own` are the members of one scale, the least useful first."""
    staying = [member for member in own if not (member.draining or member.leaving)]
    surplus = len(staying) - target
    if surplus >= 0:
        found.drain.extend(member.name for member in staying[:surplus])
        return
    lacking = -surplus
    revivable = [member.name for member in own if member.draining and not member.leaving]
    revived = revivable[-lacking:]
    found.revive.extend(revived)
    found.start.extend([index] * (lacking - len(revived)))


def _replace_leavers(found: ScalingPlan, target: int, own: list[Member]) -> None:
    """A member that must leave serves on for as long as no ready one can take its place."""
    ready = sum(member.ready and not (member.draining or member.leaving) for member in own)
    leaving = [member for member in reversed(own) if member.leaving and not member.draining]
    able_to_serve = [member for member in leaving if member.ready and not member.overdue]
    kept = able_to_serve[: max(target - ready, 0)]
    found.drain.extend(member.name for member in leaving if member not in kept)


def retry_at(failure: InstanceFailure | None) -> float:
    """No instance starts before this, so a broken image does not spin."""
    return failure.at.timestamp() + _START_BACKOFF.after(failure.in_a_row) if failure else 0


def phase(
    minimum: int, ready: int, before: Phase | None, failure: InstanceFailure | None, now: float
) -> Phase:
    keeps_failing = failure is not None and failure.in_a_row >= FAILURES_FOR_ERROR
    if keeps_failing and not ready and (minimum or now < retry_at(failure)):
        return Phase.ERROR
    if ready >= minimum:
        return Phase.ACTIVE
    if before in (Phase.ACTIVE, Phase.DEGRADING, Phase.DEGRADED):
        return Phase.DEGRADING if ready else Phase.DEGRADED
    return Phase.DEPLOYING
