"""How many instances a version gets, and which ones go. Pure."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from moorage.api.functions import Deployment, Failure, Phase, Scale

FAILURES_FOR_ERROR = 3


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


class Member(NamedTuple):
    name: str
    scale_index: int
    ready: bool
    draining: bool = False
    leaving: bool = False
    """It must go from where it is, and serves only until a replacement is ready."""
    overdue: bool = False
    """It has waited for that as long as it may."""


class Plan(NamedTuple):
    start: list[int]
    """The index of a scale for each new instance."""
    revive: list[str]
    drain: list[str]


def targets(scales: Sequence[Scale], counts: Mapping[int, int], load: Load | None) -> list[int]:
    """Minimums first; the rest of the demand fills the scales in order. With no report, counts hold."""
    if load is None:
        return [min(max(counts.get(i, 0), scale.min), scale.max) for i, scale in enumerate(scales)]
    left, found = load.demand - sum(scale.min * scale.concurrency for scale in scales), []
    for scale in scales:
        more = min(max(math.ceil(left / scale.concurrency), 0), scale.max - scale.min)
        left -= more * scale.concurrency
        found.append(scale.min + more)
    if not any(found) and not load.idle:
        for index in [i for i in range(len(scales)) if counts.get(i)][:1]:
            found[index] = 1
    return found


def plan(deployment: Deployment, members: Sequence[Member], load: Load | None, *, closing: bool) -> Plan:
    """While `closing`, only the calls that were already accepted keep instances."""
    scales = list(deployment.scales)
    if closing:
        scales = [msgspec.structs.replace(scale, min=0) for scale in scales]
        load = msgspec.structs.replace(load or Load(), idle=True)
    serving = [member for member in members if not member.draining]
    staying = Counter(member.scale_index for member in serving if not member.leaving)
    # The larger of the two, since their sum would grow with every replacement.
    counts = staying | Counter(member.scale_index for member in serving if member.leaving)
    busy = set(load.busy if load else ())
    found = Plan([], [], [member.name for member in serving if not 0 <= member.scale_index < len(scales)])
    for index, target in enumerate(targets(scales, counts, load)):
        own = sorted((m for m in members if m.scale_index == index), key=lambda m: (m.name in busy, m.ready))
        stay = [member for member in own if not (member.draining or member.leaving)]
        if (short := target - len(stay)) > 0:
            revived = [member.name for member in own if member.draining and not member.leaving][-short:]
            found.revive.extend(revived)
            found.start.extend([index] * (short - len(revived)))
        else:
            found.drain.extend(member.name for member in stay[:-short])
        leaving = [member for member in reversed(own) if member.leaving and not member.draining]
        uncovered = max(target - sum(member.ready for member in stay), 0)
        kept = [member for member in leaving if member.ready and not member.overdue][:uncovered]
        found.drain.extend(member.name for member in leaving if member not in kept)
    return found


def retry_at(failure: Failure | None) -> float:
    """No instance starts before this, so a broken image does not spin."""
    return failure.at.timestamp() + min(4 ** min(failure.in_a_row - 1, 5), 300) if failure else 0


def phase(minimum: int, ready: int, before: Phase | None, failure: Failure | None, now: float) -> Phase:
    if (
        not ready
        and failure
        and failure.in_a_row >= FAILURES_FOR_ERROR
        and (minimum or now < retry_at(failure))
    ):
        return Phase.ERROR
    if ready >= minimum:
        return Phase.ACTIVE
    if before in (Phase.ACTIVE, Phase.DEGRADING, Phase.DEGRADED):
        return Phase.DEGRADING if ready else Phase.DEGRADED
    return Phase.DEPLOYING
