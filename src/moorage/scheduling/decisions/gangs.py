"""What a gang's members add up to: its PodGroup's status, and whether it has to be rolled back.

Binds are not atomic, so a crash can leave part of a gang bound. The rest then goes first in the queue. If it
finds no room in time, the part that runs is evicted, so that no gang holds cards while it waits for more.

The time runs from a condition on the running members, so that a new leader neither starts it again nor
guesses at what became of members that are gone.
"""

import math
from collections.abc import Collection, Container, Iterable
from typing import Any, NamedTuple

from moorage.api.fields import seconds
from moorage.api.k8s.pods import Pod
from moorage.api.meta import GROUP, Condition, Kind, find_condition, moment
from moorage.api.operators.gangs import AnyGroup
from moorage.scheduling.decisions.intake import controller_of

RECHECK_SECONDS = 2
SHORT = f"{GROUP}/GangShort"
"""Condition on a running member: since when its gang has been short of members that wait."""


class MemberCounts(NamedTuple):
    running: int = 0
    starting: int = 0
    """Bound and not running yet."""
    leaving: int = 0
    succeeded: int = 0
    failed: int = 0
    waiting: int = 0

    @property
    def live(self) -> int:
        return self.running + self.starting

    def was_whole(self, minimum: int) -> bool:
        return self.live + self.leaving + self.succeeded + self.failed >= minimum

    def is_stuck(self, minimum: int) -> bool:
        """A gang that has nobody waiting may be finishing. A member that leaves frees its room."""
        return self.live > 0 and self.waiting > 0 and self.live + self.leaving + self.succeeded < minimum


def count_members(members: Collection[Pod]) -> MemberCounts:
    counts = dict.fromkeys(MemberCounts._fields, 0)
    for pod in members:
        if pod.ended:
            counts[pod.status.phase.lower()] += 1
        elif not pod.spec.node_name:
            counts["waiting"] += not pod.terminating
        elif pod.terminating:
            counts["leaving"] += 1
        else:
            counts["running" if pod.status.phase == "Running" else "starting"] += 1
    return MemberCounts(**counts)


def is_live(pod: Pod) -> bool:
    return bool(pod.spec.node_name) and not (pod.ended or pod.terminating)


def earlier_runs(members: Iterable[Pod], unfinished: Container[str], minimum: int) -> set[str]:
    """The UIDs of the members that made up a whole gang, and whose controllers have all finished.

    A PodGroup's name is used again by the next Job. A Job that has finished beside others that go on is too
    small to be a whole run, and its members still count.
    """
    oldest_first = sorted(members, key=_created_at)
    newest_run_began = min(
        (_created_at(pod) for pod in oldest_first if controller_of(pod) in unfinished), default=0
    )
    finished: dict[str, list[str]] = {}
    for pod in oldest_first:
        if controller_of(pod) not in unfinished:
            finished.setdefault(controller_of(pod), []).append(pod.metadata.uid)
    # A controller that made a pod since then ran beside the others.
    beside = {controller_of(pod) for pod in oldest_first if _created_at(pod) > newest_run_began}
    finished = {
        controller: uids for controller, uids in finished.items() if controller and controller not in beside
    }
    earlier: set[str] = set()
    run: list[str] = []
    for uids in finished.values():
        run += uids
        if len(run) >= minimum:
            earlier.update(run)
            run = []
    return earlier


def _created_at(pod: Pod) -> float:
    return seconds(pod.metadata.creation_timestamp, 0)


def members_needed(counts: MemberCounts, minimum: int, lacking: int) -> int:
    """A gang with groups can be short with its minimum of members, and whole without its later stages."""
    present = counts.live + counts.succeeded
    if lacking:
        return present + lacking
    return min(present, minimum)


class Mark(NamedTuple):
    pods: list[Pod]


class Unmark(NamedTuple):
    pods: list[Pod]


class WaitUntil(NamedTuple):
    until: float


class RollBack(NamedTuple):
    pods: list[Pod]


def rollback_step(
    members: Collection[Pod], minimum: int, patience_seconds: float, now: float, *, is_being_completed: bool
) -> Mark | Unmark | WaitUntil | RollBack | None:
    """`is_being_completed` says that room is held for members that wait."""
    counts = count_members(members)
    live = list(filter(is_live, members))
    marked = [pod for pod in live if find_condition(pod.status.conditions, SHORT)]
    due = min(map(_marked_at, marked), default=now) + patience_seconds
    # A member that has been rolled back counts as leaving, which must not call the rest off.
    has_begun = (
        bool(marked) and due <= now and counts.leaving > 0 and counts.live + counts.succeeded < minimum
    )
    if not (has_begun or counts.is_stuck(minimum)):
        return Unmark(marked) if marked else None
    if is_being_completed:
        return WaitUntil(now + RECHECK_SECONDS)
    if not marked:
        return Mark(live)
    return RollBack(live) if due <= now else WaitUntil(due)


def _marked_at(pod: Pod) -> float:
    condition = find_condition(pod.status.conditions, SHORT)
    since = condition.last_transition_time if condition else None
    # The API server keeps whole seconds.
    return since.timestamp() + 1 if since else math.inf


def group_status(counts: MemberCounts, minimum: int, phase: str, *, volcano: bool) -> dict[str, Any]:
    """Volcano's job controller makes no pods while the phase is empty or Pending."""
    started = counts.running + counts.succeeded + (counts.starting if volcano else 0)
    if counts.succeeded >= minimum and not counts.live:
        phase = "Completed" if volcano else "Finished"
    elif started >= minimum or (phase == "Running" and counts.live):
        phase = "Running"
    elif volcano:
        phase = "Inqueue"
    elif counts.live:
        phase = "Scheduling"
    else:
        phase = "Failed" if counts.failed and counts.was_whole(minimum) and not counts.waiting else "Pending"
    return {"phase": phase, "running": counts.running, "succeeded": counts.succeeded, "failed": counts.failed}


def scheduled_condition(
    kind: Kind[AnyGroup], group: AnyGroup, now: float, *, is_scheduled: bool
) -> Condition | None:
    """What to write on Kubernetes' own PodGroup, if anything. Once it is true, it stays so."""
    name = "PodGroupScheduled" if kind.api_version.endswith("/v1alpha2") else "PodGroupInitiallyScheduled"
    stored = (
        one for one in group.status.conditions or () if isinstance(one, dict) and one.get("type") == name
    )
    status = next(stored, {}).get("status")
    if status in ("True", str(is_scheduled)):
        return None
    if is_scheduled:
        return Condition(name, "True", "Scheduled", "Its minimum of pods is bound.", moment(now))
    return Condition(
        name, "False", "Unschedulable", "Its pods' PodScheduled condition says why.", moment(now)
    )
