"""What history keeps. Times are Unix seconds.

A workload is a bare pod, a Job or a gang. Only its name is stored for it: its figures are added up from its
pods whenever it is read, so nothing is ever counted up in place, or twice.
"""

from enum import StrEnum
from typing import NamedTuple

import msgspec

from moorage.api.k8s.pods import Toleration
from moorage.api.k8s.selectors import NodeSelector

_LONGEST_NAME = 400


class State(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    COMPLETED = "Completed"
    FAILED = "Failed"
    TIMED_OUT = "TimedOut"
    EVICTED = "Evicted"
    CANCELLED = "Cancelled"
    UNKNOWN = "Unknown"
    """It went while nobody was recording."""


class Asked(msgspec.Struct, rename="camel", omit_defaults=True, frozen=True, gc=False):
    """What a replay needs of a pod. It is stored as JSON, so a field may be added and never renamed."""

    cpu_milli: int = 0
    memory_mib: int = 0
    card_memory_mib: int = 0
    card_percent: int = 100
    card_cores: int = 0
    model: str = ""
    use_models: tuple[str, ...] = ()
    avoid_models: tuple[str, ...] = ()
    node_selector: dict[str, str] | None = None
    node_affinity: NodeSelector | None = None
    tolerations: tuple[Toleration, ...] = ()
    priority: int = 0
    deadline_seconds: int | None = None
    preemptible: bool | None = None
    in_gang: bool = False


class PodRecord(msgspec.Struct, rename="camel", kw_only=True, gc=False):
    uid: str
    workload: str
    """The id of its workload."""
    namespace: str
    name: str
    owner_uid: str = ""
    """Of its controller, after its namespace."""
    team: str
    user: str = ""
    """Empty if it is not known."""
    node: str = ""
    in_cloud: bool = False
    model: str = ""
    cards: int = 0
    gpus: float = 0
    """A share counts as its part of a card. Known only once the pod has started."""
    asked: Asked = Asked()
    submitted: float
    started: float | None = None
    ended: float | None = None
    state: State
    exit_code: int | None = None
    job_state: State | None = None
    """That of the Job that made it. `Running` stands for any Job that has not finished."""


class Span(msgspec.Struct, gc=False):
    """A time in which a pod held the same amount of one model, for the same team. Usage adds these up."""

    pod: str
    model: str
    started: float
    ended: float | None
    gpus: float
    namespace: str
    team: str
    user: str


class Holding(NamedTuple):
    """What a pod holds from a moment on."""

    since: float
    team: str
    gpus: dict[str, float]
    """By model."""


class Sighting(NamedTuple):
    """What the leader has seen of a pod since it last stored it."""

    pod: PodRecord
    holdings: tuple[Holding, ...]
    kind: str
    name: str
    """With `kind`, of its workload."""
    gang: str = ""
    """Set for a gang whose name may be used again. The store then chooses which workload the pod is in."""


def storable(text: str) -> str:
    """PostgreSQL refuses a NUL and a long key, and one refused row would hold up all others."""
    return text[:_LONGEST_NAME].replace("\0", "\ufffd")
