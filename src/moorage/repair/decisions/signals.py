"""All that is wrong with one node, from its agent, its conditions and its registration."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from moorage.api import hami, quantity
from moorage.api.fields import seconds
from moorage.api.k8s.nodes import Node
from moorage.api.meta import ObjectMeta
from moorage.api.v1alpha1.faults import (
    Action,
    AgentReport,
    Fault,
    FaultPhase,
    FaultSource,
    FaultSpec,
    Signal,
    agent_report_of,
)
from moorage.disruption.host_jobs import unique_name
from moorage.errors import InputError
from moorage.ledger.claims import Claim
from moorage.ledger.hosts import Handover, Host
from moorage.repair.decisions.conditions import condition_signals
from moorage.repair.settings import RepairSettings

CARD_UNHEALTHY = "CardUnhealthy"
CARD_MISSING = "CardMissing"
REGISTRATION_LOST = "RegistrationLost"
UNREADABLE_REPORT = "UnreadableSignals"
BURN_IN = "BurnIn"

_NEW_NODE_SECONDS = 3600


@dataclass
class NodeSignals:
    present: dict[str, FaultSpec] = field(default_factory=dict)
    """By the signal's id, as each would be stored. An agent's may be from before the last reboot."""
    report: AgentReport | None = None
    """None unless the agent has written it since the node last booted."""
    is_report_unreadable: bool = False

    def lasts(self, fault: Fault) -> bool:
        """An agent's signal ends with its boot. One that cannot be read has not ended."""
        spec = fault.spec
        if spec.source is FaultSource.AGENT:
            return self.is_report_unreadable or (self.report is not None and spec.signal.id in self.present)
        return spec.signal.id in self.present


def read_signals(
    node: Node, host: Host, claims: Sequence[Claim], faults: Sequence[Fault], settings: RepairSettings
) -> NodeSignals:
    """`host` is as it is registered, with no card closed by a fault, and `claims` are those of its pods."""
    found = NodeSignals()

    def add(source: FaultSource, signal: Signal, boot_id: str = node.boot_id) -> None:
        found.present.setdefault(signal.id, FaultSpec(source, signal, node.key, boot_id))

    try:
        report = agent_report_of(node)
    except InputError as error:
        report = None
        found.is_report_unreadable = True
        add(
            FaultSource.REGISTRATION,
            Signal(UNREADABLE_REPORT, UNREADABLE_REPORT, Action.RECORD, str(error)[:300]),
        )
    if report:
        found.report = report if node.boot_id in ("", report.boot_id) else None
        for signal in report.signals:
            add(FaultSource.AGENT, signal, report.boot_id)

    named_cards = () if host.counted else host.cards
    for signal in condition_signals(node, named_cards, settings.conditions):
        add(FaultSource.CONDITION, signal)
    # A card needs only one fault to keep it closed, and the others say more than these two.
    others = [
        fault for fault in faults if fault.is_open and fault.spec.source is not FaultSource.REGISTRATION
    ]
    known = [spec.signal for spec in (*found.present.values(), *(fault.spec for fault in others))]
    explained = {
        CARD_UNHEALTHY: {device for signal in known if signal.action.closes for device in signal.devices},
        CARD_MISSING: {
            device for fault in others if closes_its_card(fault) for device in fault.spec.signal.devices
        },
    }
    for signal in _of_registration(host, claims, faults):
        if signal.card not in explained[signal.cause]:
            add(FaultSource.REGISTRATION, signal)
    for fault in faults:
        if _is_kept_by_its_fault(fault, node, host):
            found.present[fault.spec.signal.id] = fault.spec
    return found


def closes_its_card(fault: Fault) -> bool:
    """In every mode, a card that its agent has withdrawn, or that has gone, is not free."""
    signal = fault.spec.signal
    is_out = signal.cause == CARD_MISSING or (fault.spec.source is FaultSource.AGENT and signal.action.closes)
    return fault.is_open and (is_out or fault.status.phase not in (None, FaultPhase.REPORTED))


def _of_registration(host: Host, claims: Sequence[Claim], faults: Sequence[Fault]) -> Iterator[Signal]:
    """Neither says what is wrong, so neither is a reason to reboot."""

    def signal(cause: str, card: str, message: str) -> Signal:
        return Signal(f"{cause}/{card}", cause, Action.PERSON, message, card, (card,))

    for card in host.cards:
        if not card.healthy and card.seats:
            yield signal(CARD_UNHEALTHY, card.id, "its device plugin says that it is unhealthy")
    missing = {
        fault.spec.signal.card
        for fault in faults
        if fault.spec.signal.cause == CARD_MISSING and fault.is_open and not fault.spec.cleared
    }
    # A registration that cannot be read lists no card, and closes the node by itself.
    is_registered = host.handover not in (Handover.STOCK, Handover.DRA, Handover.NONE)
    if is_registered and (host.cards or not host.card_fault):
        missing |= {card for claim in claims for card in claim.amounts.cards if hami.is_card_id(card)}
    if not host.counted:
        for card_id in sorted(missing - {card.id for card in host.cards}):
            yield signal(CARD_MISSING, card_id, "it left the node's registration while pods were on it")


def _is_kept_by_its_fault(fault: Fault, node: Node, host: Host) -> bool:
    """For the two signals that only a moment showed."""
    spec = fault.spec
    if not fault.is_open or spec.cleared:
        return False
    if spec.signal.cause == REGISTRATION_LOST:
        return host.counted and offered_gpus(node) == spec.offered
    return spec.signal.cause == BURN_IN


def offered_gpus(node: Node) -> int:
    return quantity.amount(hami.GPU, node.status.allocatable.get(hami.GPU, "0"))


def lost_registration(old: Node, new: Node) -> FaultSpec | None:
    """The kubelet goes on offering the seats of shared cards, and those would be taken for cards."""
    if hami.REGISTRATION in new.metadata.annotations or hami.REGISTRATION not in old.metadata.annotations:
        return None
    try:
        cards = hami.decode_registration(old.metadata.annotations[hami.REGISTRATION])
    except InputError:
        cards = ()
    offered = offered_gpus(new)
    if offered <= len(cards) or offered != offered_gpus(old):
        return None
    message = (
        f"its annotation {hami.REGISTRATION} was removed, and the {offered} {hami.GPU} that it offers "
        "are seats on shared cards. Restart its device plugin"
    )
    signal = Signal(REGISTRATION_LOST, REGISTRATION_LOST, Action.PERSON, message)
    return FaultSpec(FaultSource.REGISTRATION, signal, new.key, new.boot_id, offered=offered)


def burn_in(
    node: Node, host: Host, claims: Sequence[Claim], faults: Sequence[Fault], now: float
) -> FaultSpec | None:
    """A node that is in use already is not new, so switching burn-in on closes none that works."""
    is_young = now - seconds(node.metadata.creation_timestamp, 0) < _NEW_NODE_SECONDS
    if not is_young or not host.cards or any(claim.amounts.card_count for claim in claims):
        return None
    signal = Signal(f"{BURN_IN}/{node.metadata.uid}", BURN_IN, Action.VALIDATE, "it is new")
    if any(fault.spec.signal.id == signal.id for fault in faults):
        return None
    return FaultSpec(FaultSource.CONTROLLER, signal, node.key, node.boot_id)


def new_faults(signals: NodeSignals, faults: Sequence[Fault]) -> Iterator[Fault]:
    """One for each signal that has none. The name follows from the signal, so none is made twice."""
    for spec in signals.present.values():
        earlier = [fault for fault in faults if fault.spec.signal.id == spec.signal.id]
        # Only the ids of these come again.
        may_recur = spec.source is FaultSource.REGISTRATION
        is_dealt_with = not may_recur and any(not fault.status.node_deleted for fault in earlier)
        if spec.signal.action is Action.NONE or is_dealt_with or any(fault.is_open for fault in earlier):
            continue
        spec.occurrence = max((fault.spec.occurrence + 1 for fault in earlier), default=0)
        name = unique_name(
            f"{spec.node}-{spec.signal.cause}", spec.node, spec.signal.id, str(spec.occurrence)
        )
        yield Fault(ObjectMeta(name), spec)
