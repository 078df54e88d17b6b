"""What a node's Faults together want of it: closed cards, a block, a cordon, labels and a condition."""

from collections.abc import Sequence

from moorage.api.crd import Manifest
from moorage.api.k8s.nodes import Node
from moorage.api.meta import moment
from moorage.api.v1alpha1.faults import (
    FAULT_CONDITION,
    LAST_FAILURE,
    REPAIR_NOTE,
    Fault,
    FaultPhase,
    FaultSource,
    RepairNote,
    encode_note,
    repair_note_of,
)
from moorage.disruption.closing import next_cordon
from moorage.repair.decisions.breaker import is_failure
from moorage.repair.decisions.signals import (
    BURN_IN,
    REGISTRATION_LOST,
    NodeSignals,
    closes_its_card,
)

PAUSED = "paused-for-repair"

_MOST_NAMED = 5
_IN_TURN = (FaultPhase.RESETTING, FaultPhase.DRAINING_NODE, FaultPhase.REBOOTING, FaultPhase.VALIDATING)


def is_under_repair(fault: Fault) -> bool:
    return fault.status.phase in _IN_TURN


def holds_turn(fault: Fault) -> bool:
    """Whether it counts against the budget. A node that a failed repair has left closed still does."""
    if fault.spec.signal.cause == BURN_IN:
        return False
    return is_under_repair(fault) or (fault.status.closes_node and bool(fault.status.attempts))


def closes_all_cards(fault: Fault) -> bool:
    """Such a node takes no GPU work from the first, and its other pods are left alone."""
    return fault.is_open and fault.spec.signal.cause in (REGISTRATION_LOST, BURN_IN)


def reset_token(fault: Fault) -> str:
    return f"{fault.metadata.uid}/{len(fault.status.attempts)}"


def cured_signals(faults: Sequence[Fault]) -> set[str]:
    """Those that a reset or a reboot has dealt with."""
    attempts = (attempt for fault in faults for attempt in fault.status.attempts)
    return {signal for attempt in attempts if attempt.done for signal in attempt.signals}


def repair_note(
    node: Node, faults: Sequence[Fault], signals: NodeSignals, now: float, *, has_slots: bool, has_jobs: bool
) -> tuple[RepairNote, bool]:
    """The note, and whether the node is to be cordoned. `has_jobs` says that a Job may still act on it."""
    old = repair_note_of(node)
    still_open = [fault for fault in faults if fault.is_open]
    closed = {device for fault in faults if closes_its_card(fault) for device in fault.spec.signal.devices}
    lost = (fault.spec.signal.message for fault in still_open if fault.spec.signal.cause == REGISTRATION_LOST)
    over = (fault for fault in faults if not (fault.is_open or fault.status.node_deleted))
    done_with = cured_signals(faults) | {fault.spec.signal.id for fault in over}
    of_agent = {signal for signal, spec in signals.present.items() if spec.source is FaultSource.AGENT}
    resets = (reset_token(fault) for fault in faults if fault.status.phase is FaultPhase.RESETTING)

    # A node that still works keeps its pods until its slots have moved.
    closers = [fault for fault in faults if fault.status.closes_node]
    may_wait = all(
        fault.status.phase is FaultPhase.DRAINING_NODE and fault.spec.signal.card for fault in closers
    )
    is_wanted = bool(closers) and not (may_wait and has_slots and not old.cordoned_at)
    is_wanted |= bool(old.cordoned_at) and has_jobs
    cordoned, owns_cordon = next_cordon(node, is_wanted=is_wanted, is_ours=old.owns_cordon)
    note = RepairNote(
        closed=tuple(sorted(closed)),
        card_fault=next(lost, ""),
        cleared=tuple(sorted(done_with & of_agent)),
        let_go=next(resets, ""),
        cordoned_at=(old.cordoned_at or int(now)) if is_wanted else 0,
        owns_cordon=owns_cordon,
        lost_members=old.lost_members,
    )
    return note, cordoned


def node_patch(
    node: Node, note: RepairNote, faults: Sequence[Fault], paused_labels: Sequence[str], *, cordoned: bool
) -> Manifest:
    """What differs; empty if nothing."""
    meta = node.metadata
    notes = {REPAIR_NOTE: None if note == RepairNote() else encode_note(note)}
    if failures := [fault.created_at for fault in faults if is_failure(fault)]:
        notes[LAST_FAILURE] = f"{moment(max(failures)):%Y-%m-%dT%H:%M:%SZ}"
    if note.let_go:
        labels = {key: PAUSED for key in paused_labels if meta.labels.get(key) == "true"}
    else:
        labels = {key: "true" for key, value in meta.labels.items() if value == PAUSED}
    notes = {key: text for key, text in notes.items() if meta.annotations.get(key) != text}
    if not (notes or labels or cordoned != node.spec.unschedulable):
        return {}
    return {"metadata": {"annotations": notes, "labels": labels}, "spec": {"unschedulable": cordoned}}


def fault_condition(node: Node, faults: Sequence[Fault], now: float) -> Manifest | None:
    """The condition, if it has to be written. A node that has never had a fault has none."""
    stored = next((c for c in node.status.conditions if c.type == FAULT_CONDITION), None)
    told = [fault for fault in faults if fault.is_open and fault.spec.signal.cause != BURN_IN]
    message = "; ".join(f"{fault.summary} (fault {fault.key})" for fault in told[:_MOST_NAMED])
    status = str(bool(told))
    if (stored.status, stored.message) == (status, message) if stored else not told:
        return None
    since = stored.last_transition_time if stored and stored.status == status else moment(now)
    reason = told[0].spec.signal.cause if told else "NoFault"
    return {
        "type": FAULT_CONDITION,
        "status": status,
        "reason": reason,
        "message": message,
        "lastTransitionTime": since,
    }
