"""What a gang's members add up to: its PodGroup's status, and whether it has to be rolled back.

Binds are not atomic, so a crash can leave part of a gang bound. The rest then goes first in the queue. If it
finds no room in time, the part that runs is evicted, so that no gang holds cards while it waits for more.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from moorage.api.pods import Pod


class Roll(NamedTuple):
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

    def is_stuck(self, minimum: int, *, once_whole: bool) -> bool:
        """A gang that was whole and has nobody waiting is finishing. A member that leaves frees its room."""
        short = self.live > 0 and self.live + self.leaving + self.succeeded < minimum
        return short and (self.waiting > 0 or not once_whole)


def roll(members: Collection[Pod]) -> Roll:
    counts = dict.fromkeys(Roll._fields, 0)
    for pod in members:
        if pod.ended:
            counts[pod.status.phase.lower()] += 1
        elif not pod.spec.node_name:
            counts["waiting"] += not pod.terminating
        else:
            counts[
                "leaving" if pod.terminating else "running" if pod.status.phase == "Running" else "starting"
            ] += 1
    return Roll(**counts)


def group_status(now: Roll, minimum: int, phase: str, *, volcano: bool) -> dict[str, Any]:
    """Volcano's job controller makes no pods while the phase is empty or Pending."""
    started = now.running + now.succeeded + (now.starting if volcano else 0)
    if now.succeeded >= minimum and not now.live:
        phase = "Completed" if volcano else "Finished"
    elif started >= minimum or (phase == "Running" and now.live):
        phase = "Running"
    elif volcano:
        phase = "Inqueue"
    elif now.live:
        phase = "Scheduling"
    else:
        phase = "Failed" if now.failed and now.was_whole(minimum) and not now.waiting else "Pending"
    return {"phase": phase, "running": now.running, "succeeded": now.succeeded, "failed": now.failed}
