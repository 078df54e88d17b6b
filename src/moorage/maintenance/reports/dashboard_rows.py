"""What the dashboard shows of rollouts."""

from collections.abc import Iterator

from moorage.api.v1alpha1.rollouts import NodeRollout, Status
from moorage.disruption.windows import check_windows, openings
from moorage.errors import InputError
from moorage.maintenance.state import MaintenanceState
from moorage.runtime.dashboard_rows import (
    DAYS_AHEAD,
    DashboardRow,
    RolloutRow,
    TimelineRow,
    TimelineSpan,
    Tone,
)

_TONES = {
    Status.COMPLETE: Tone.GOOD,
    Status.IN_PROGRESS: Tone.BUSY,
    Status.WAITING: Tone.BUSY,
    Status.ERRORING: Tone.BAD,
    Status.BLOCKED: Tone.BAD,
}


def rollout_rows(state: MaintenanceState, now: float) -> Iterator[DashboardRow]:
    for stored in list(state.stored.items.values()):
        status = stored.status.status or Status.UNKNOWN
        head = (stored.key, status.replace("_", " ").capitalize(), _TONES.get(status, Tone.IDLE))
        packages = stored.status.package_list
        # The message may name the pods that a drain waits for.
        detail = stored.status.message or packages
        yield RolloutRow(*head, detail, stored.status.node_counts, detail_for_teams=packages)
        spans = [*_windows(stored, now), *_turns(state, stored, now)]
        if spans and status not in (Status.COMPLETE, Status.DISABLED):
            progress = f"rollout: {stored.status.complete_nodes} nodes"
            yield TimelineRow(*head, progress, spans, detail_for_teams=progress)


def _windows(stored: NodeRollout, now: float) -> list[TimelineSpan]:
    windows = stored.spec.maintenance_windows
    try:
        check_windows(windows)
    except InputError:
        # The rollout's status says what is wrong with them.
        return []
    return [TimelineSpan(start, end, "window") for start, end in sorted(openings(windows, now, DAYS_AHEAD))]


def _turns(state: MaintenanceState, stored: NodeRollout, now: float) -> Iterator[TimelineSpan]:
    """The batch under way, for as long as the ledger expects its nodes to stay closed."""
    if count := stored.status.nodes_in_progress:
        batch = [node for part in stored.status.compartment_statuses.values() for node in part.batch]
        end = max((state.closed_until(node) or now for node in batch), default=now)
        more = f" and {count - 1} more" if count > 1 else ""
        yield TimelineSpan(now, end, "turn", f"{batch[0]}{more}" if batch else f"{count} nodes")
