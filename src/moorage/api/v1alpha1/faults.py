"""Fault, and the two notes on a Node through which its agent and the controller talk of faults."""

import math
from datetime import datetime
from enum import StrEnum
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from moorage.api.crd import Column, CustomKind
from moorage.api.fields import Text, Time
from moorage.api.meta import API, GROUP, Kind, Object, Wire
from moorage.errors import InputError

AGENT_REPORT = f"{GROUP}/signals"
"""Annotation on a Node: an `AgentReport`."""
REPAIR_NOTE = f"{GROUP}/repair"
"""Annotation on a Node: a `RepairNote`."""
LAST_FAILURE = f"{GROUP}/last-failure"
"""Annotation on a Node: when a fault last took it or one of its cards out of use, in RFC 3339."""
FAULT_CONDITION = "GpuFault"

MOST_SIGNALS = 128
MOST_LOST_MEMBERS = 128
LONGEST_MESSAGE = 500

CardId = Annotated[str, Meta(pattern=r"^[^,:;\s]*$", max_length=128)]
CardIds = Annotated[tuple[CardId, ...], Meta(max_length=64)]
Message = Annotated[str, Meta(max_length=LONGEST_MESSAGE)]
N = TypeVar("N", bound=Wire)


class Action(StrEnum):
    """What a cause calls for, in rising order."""

    NONE = "none"
    RECORD = "record"
    RESET_WHEN_IDLE = "resetWhenIdle"
    VALIDATE = "validate"
    RESET = "reset"
    REBOOT = "reboot"
    PERSON = "person"

    @property
    def rank(self) -> int:
        return list(Action).index(self)

    @property
    def closes(self) -> bool:
        """Whether the card, or the node, must take no more work."""
        return self.rank >= Action.VALIDATE.rank


class Signal(Wire):
    """Something that is wrong at present."""

    id: Text
    """It differs each time that the same thing goes wrong."""
    cause: Text
    """What was seen, such as an Xid."""
    action: Action
    """What that cause calls for."""
    message: Message = ""
    """The details, for people."""
    card: CardId = ""
    """Empty if it is about the whole node."""
    devices: CardIds = ()
    """What is registered of that card: itself, or its MIG instances."""


class AgentReport(Wire):
    boot_id: Text = msgspec.field(name="bootID")
    signals: Annotated[tuple[Signal, ...], Meta(max_length=MOST_SIGNALS)] = ()
    let_go: str = ""
    """Repeats the note's, once the agent has closed NVML."""


class LostMember(Wire):
    """A gang's member that a fault sends away."""

    gang: str
    uid: str
    size: Annotated[int, Meta(ge=0, le=10**6)]
    """How many members the gang had."""
    until: int
    """Room is kept for its replacement until then, in Unix seconds."""
    role: str = ""


class RepairNote(Wire):
    closed: tuple[CardId, ...] = ()
    """Cards that take no work, whatever the registration says."""
    card_fault: str = ""
    """Why the cards that the node seems to have are not real."""
    cleared: tuple[str, ...] = ()
    """The signals that the agent is to forget."""
    let_go: str = ""
    """Names a reset, for which the agent must close NVML."""
    cordoned_at: int = 0
    """Since when a fault has needed the node cordoned."""
    owns_cordon: bool = False
    lost_members: Annotated[tuple[LostMember, ...], Meta(max_length=MOST_LOST_MEMBERS)] = ()


class FaultSource(StrEnum):
    AGENT = "agent"
    CONDITION = "condition"
    REGISTRATION = "registration"
    CONTROLLER = "controller"


class FaultPhase(StrEnum):
    REPORTED = "Reported"
    CLOSED = "Closed"
    DRAINED = "Drained"
    RESETTING = "Resetting"
    DRAINING_NODE = "DrainingNode"
    REBOOTING = "Rebooting"
    VALIDATING = "Validating"
    NEEDS_PERSON = "NeedsPerson"
    RELEASED = "Released"


class FaultSpec(Wire):
    source: FaultSource
    """Who saw it."""
    signal: Signal
    node: Text = ""
    """Empty for the breaker."""
    boot_id: Text = msgspec.field(name="bootID", default="")
    """The node's boot in which it was seen."""
    occurrence: Annotated[int, Meta(ge=0, le=10**9)] = 0
    """How often a signal with this id has come and gone before."""
    offered: Annotated[int, Meta(ge=0, le=10**9)] = 0
    """For a lost registration: the node's allocatable GPUs, which are seats and not cards."""
    cleared: bool = False
    """A person has dealt with it."""


class RepairAttempt(Wire):
    remedy: Action
    """What was tried."""
    at: Time
    """When it began."""
    boot_id: Text = msgspec.field(name="bootID", default="")
    """The node's boot at that time."""
    cards: CardIds = ()
    """The cards whose faults it was to cure. A later fault of one of them is a repeat."""
    signals: tuple[Text, ...] = ()
    """The ids of the signals that it was to cure."""
    done: bool = False
    """The reset or the reboot has taken place."""


class FaultStatus(Wire):
    phase: FaultPhase | None = None
    """How far the repair has got."""
    since: Time | None = None
    """When that phase began."""
    message: str = ""
    """What it waits for, or how it ended."""
    closes_node: bool = False
    """Whether the whole node takes no new work, and not only the card."""
    until_cleared: bool = False
    """It stays even if its signal goes."""
    attempts: tuple[RepairAttempt, ...] = ()
    """The resets and reboots that were tried."""
    node_deleted: bool = False
    """It was released only for that, so its signal counts again if the node comes back."""


class Fault(Object):
    """One thing that is wrong with a node or a card, and what has been done about it."""

    spec: FaultSpec
    status: FaultStatus = msgspec.field(default_factory=FaultStatus)

    @property
    def is_open(self) -> bool:
        return self.status.phase is not FaultPhase.RELEASED

    @property
    def created_at(self) -> float:
        created = self.metadata.creation_timestamp
        return created.timestamp() if created else 0

    @property
    def phase_began_at(self) -> float:
        return self.status.since.timestamp() if self.status.since else self.created_at

    @property
    def summary(self) -> str:
        signal = self.spec.signal
        return f"{signal.cause} on {signal.card}" if signal.card else signal.cause


FAULTS = Kind(API, "Fault", "faults", Fault)

FAULT_DEFINITION = CustomKind(
    FAULTS,
    (
        Column("Node", ".spec.node"),
        Column("Card", ".spec.signal.card"),
        Column("Cause", ".spec.signal.cause"),
        Column("Phase", ".status.phase"),
    ),
)


def agent_report_of(node: Object) -> AgentReport | None:
    """Raises InputError if it cannot be read, which is never the same as no signal."""
    return _read(node, AGENT_REPORT, AgentReport)


def repair_note_of(node: Object) -> RepairNote:
    """One that cannot be read is empty. The controller writes it again from the Faults."""
    try:
        return _read(node, REPAIR_NOTE, RepairNote) or RepairNote()
    except InputError:
        return RepairNote()


def last_failure_of(node: Object) -> float:
    """It only bears on a preference, so one that cannot be read is none."""
    text = node.metadata.annotations.get(LAST_FAILURE)
    try:
        return msgspec.convert(text, datetime).timestamp() if text else -math.inf
    except (ValueError, OverflowError, msgspec.ValidationError):
        return -math.inf


def encode_note(note: AgentReport | RepairNote) -> str:
    return msgspec.json.encode(note).decode()


def _read(node: Object, key: str, shape: type[N]) -> N | None:
    text = node.metadata.annotations.get(key)
    try:
        return None if text is None else msgspec.json.decode(text, type=shape)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InputError(f"{key} cannot be read: {error}") from error
