"""Plays the agent's part in a fault, for a simulated node."""

import msgspec

from moorage.agent.causes import APPLICATION_XIDS, XidError, action_for
from moorage.agent.health import broken_devices
from moorage.api import hami
from moorage.api.crd import Manifest
from moorage.api.k8s.nodes import Node
from moorage.api.v1alpha1.faults import (
    AGENT_REPORT,
    Action,
    AgentReport,
    Signal,
    agent_report_of,
    encode_note,
    repair_note_of,
)
from moorage.errors import InputError, quoted

SIMULATE_XID = "moorage.dev/simulate-xid"
"""`CARD-ID:CODE`. It is taken off the node once it has been raised."""


def agent_annotations(node: Node) -> Manifest:
    """What an agent would change. Raises InputError if the annotation names no card or no code."""
    notes = node.metadata.annotations
    if not node.boot_id or notes.keys().isdisjoint((SIMULATE_XID, AGENT_REPORT)):
        return {}
    cards = hami.decode_registration(notes.get(hami.REGISTRATION, "[]"))
    old = agent_report_of(node) or AgentReport(node.boot_id)
    note = repair_note_of(node)
    signals = [
        signal for signal in old.signals if old.boot_id == node.boot_id and signal.id not in note.cleared
    ]
    if SIMULATE_XID in notes:
        new = _signal(node, [card.id for card in cards])
        if new.action is not Action.NONE and all((s.card, s.cause) != (new.card, new.cause) for s in signals):
            signals.append(new)
    report = AgentReport(node.boot_id, tuple(signals), note.let_go)

    wanted = {SIMULATE_XID: None, AGENT_REPORT: encode_note(report)}
    broken = broken_devices(report)
    if changed := broken ^ broken_devices(old):
        cards = tuple(
            msgspec.structs.replace(c, health=c.id not in broken) if c.id in changed else c for c in cards
        )
        wanted[hami.REGISTRATION] = hami.encode_registration(cards)
    return {key: value for key, value in wanted.items() if notes.get(key) != value}


def _signal(node: Node, cards: list[str]) -> Signal:
    text = node.metadata.annotations[SIMULATE_XID]
    card, _, code = (part.strip() for part in text.rpartition(":"))
    if card not in cards or not (code.isascii() and code.isdigit() and len(code) < 10):
        example = f"{cards[0] if cards else 'CARD-ID'}:95"
        raise InputError(
            f"{SIMULATE_XID} is {quoted(text)}. Name one of the node's cards and a code: {example}"
        )
    cause = XidError(int(code)).cause
    action = action_for(cause, {}, APPLICATION_XIDS)
    # The node's version is new at every write, so it tells this error from every other.
    return Signal(
        node.metadata.resource_version, cause, action, f"a simulated Xid {int(code)}", card, (card,)
    )
