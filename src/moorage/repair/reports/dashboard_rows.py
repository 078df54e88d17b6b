"""What the dashboard shows of faults."""

import re
from collections.abc import Iterator

from moorage.api.v1alpha1.faults import Fault, FaultPhase
from moorage.repair.decisions.node_marks import is_under_repair
from moorage.repair.state import RepairState
from moorage.runtime.dashboard_rows import FaultRow, Tone


def fault_rows(state: RepairState) -> Iterator[FaultRow]:
    for fault in list(state.faults.items.values()):
        if fault.is_open:
            phase = re.sub("(?<=.)([A-Z])", r" \1", fault.status.phase or FaultPhase.REPORTED).capitalize()
            parts = (fault.summary, fault.spec.signal.message, fault.status.message)
            detail = ": ".join(filter(None, parts))
            # The kernel's line and the drain's news may name any team's processes and pods.
            yield FaultRow(
                fault.key,
                phase,
                _tone(fault),
                detail,
                fault.created_at,
                fault.spec.node,
                detail_for_teams=fault.summary,
            )


def _tone(fault: Fault) -> Tone:
    if is_under_repair(fault):
        return Tone.BUSY
    return Tone.BAD if fault.spec.signal.action.closes else Tone.IDLE
