"""What is stored on a Node about one rollout. It is the only record of what has run there."""

from enum import StrEnum
from typing import TypeVar

import msgspec

from moorage.api.k8s.nodes import Node
from moorage.api.meta import GROUP, Wire
from moorage.api.v1alpha1.rollouts import Interrupt, InterruptType
from moorage.errors import InputError

STATE, TURN, CORDON, STATUS, VERSION = (
    f"{GROUP}/{name}_" for name in ("nodeState", "turn", "cordon", "status", "version")
)
"""Each is followed by the rollout's name."""
WAS_CORDONED = f"{GROUP}/was-cordoned"
BOOT_ID = f"{GROUP}/boot-id"
AUTO_TAINTED = f"{GROUP}/autoTaint_"
UPSTREAM_PREFIXES = ("nodewright.nvidia.com/", "skyhook.nvidia.com/")
FORMAT = "1"
R = TypeVar("R")


class Stage(StrEnum):
    APPLY = "apply"
    UPGRADE = "upgrade"
    CONFIG = "config"
    INTERRUPT = "interrupt"
    POST_INTERRUPT = "post-interrupt"
    UNINSTALL = "uninstall"
    UNINSTALL_INTERRUPT = "uninstall-interrupt"


class StageState(StrEnum):
    IN_PROGRESS = "in_progress"
    COMPLETE = "complete"
    ERRORING = "erroring"
    SKIPPED = "skipped"
    UNKNOWN = "unknown"


class InterruptAttempt(Wire):
    """One interrupt. It keeps its id through any number of Jobs, which is why it happens once."""

    id: str
    interrupt: Interrupt
    boot_id: str
    since: int


class Entry(Wire):
    """One version of a package, some of whose files may be on the host."""

    name: str
    version: str
    image: str
    stage: Stage
    state: StageState
    container_sha: str | None = msgspec.field(name="containerSHA", default=None)
    restarts: int = 0
    run: str = ""
    """Names the one Job whose end counts for this stage. Without it the stage has yet to be started."""
    fingerprint: str = ""
    mounted: str = ""
    """The hash of the config that this run was given."""
    config_hash: str = ""
    """The hash of the config that the last config stage to succeed was given."""
    keys: dict[str, str] | None = None
    """Each key's hash, as the last config stage to start was given it."""
    owes: tuple[str, ...] = ()
    """The changed keys, and `*` for the package's own, that no interrupt has followed yet."""
    attempt: InterruptAttempt | None = None
    unverified: bool = False
    """An interrupt has happened, and post-interrupt has not passed since."""
    superseded: bool = False
    """Another version has been started since, so this one is no longer in effect."""

    @property
    def key(self) -> str:
        return f"{self.name}|{self.version}"

    @property
    def interrupting(self) -> bool:
        return (
            self.stage in (Stage.INTERRUPT, Stage.UNINSTALL_INTERRUPT)
            and self.state is not StageState.COMPLETE
        )

    @property
    def rebooting(self) -> bool:
        return self.attempt is not None and self.attempt.interrupt.type is InterruptType.REBOOT

    @property
    def running(self) -> bool:
        return self.state is StageState.IN_PROGRESS and bool(self.run) and not self.superseded

    @property
    def failing(self) -> bool:
        return self.state is StageState.ERRORING or self.restarts > 0


Entries = dict[str, Entry]


class TurnOutcome(StrEnum):
    DONE = "done"
    FAILED = "failed"
    LEFT = "left"


class Turn(Wire):
    """A node's place in a batch. It counts against every budget until it has an outcome."""

    ticket: str
    round: int
    compartment: str
    batch: int
    order: int
    closes: bool = False
    """The node is to be drained, and so is no longer capacity."""
    cordoned_at: int = 0
    draining_since: int = 0
    began: bool = False
    failure: str = ""
    """Why its drain was given up. That stands until the rollout is past `failed_at`, its generation then."""
    failed_at: int = 0
    outcome: TurnOutcome | None = None
    completed_once: bool = False

    @property
    def active(self) -> bool:
        return self.outcome is None


def read_entries(node: Node, rollout: str) -> Entries:
    """Raises InputError for a record that cannot be read, which is never the same as an empty one."""
    notes = node.metadata.annotations
    if notes.get(VERSION + rollout, FORMAT) != FORMAT:
        raise InputError(f"{VERSION}{rollout} is not {FORMAT}: a later Moorage wrote this node's state")
    keys = (STATE + rollout, *(f"{prefix}nodeState_{rollout}" for prefix in UPSTREAM_PREFIXES))
    key = next((key for key in keys if key in notes), None)
    if key is None:
        return {}
    entries = _decode(key, notes[key], Entries)
    if any(name != entry.key for name, entry in entries.items()):
        raise InputError(f"{key} cannot be read: an entry is not under its own name|version")
    return entries


def read_turn(node: Node, rollout: str) -> Turn | None:
    text = node.metadata.annotations.get(TURN + rollout)
    return None if text is None else _decode(TURN + rollout, text, Turn)


def encode(record: Entries | Turn) -> str:
    return msgspec.json.encode(record, order="deterministic").decode()


def rollouts_on(node: Node) -> set[str]:
    """The rollouts that have more than their entries on the node."""
    node_patch = (TURN, CORDON, STATUS)
    return {key.partition("_")[2] for key in node.metadata.annotations if key.startswith(node_patch)}


def _decode(key: str, text: str, shape: type[R]) -> R:
    try:
        return msgspec.json.decode(text, type=shape)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InputError(f"{key} cannot be read: {error}") from error
