"""What every Kubernetes object has, and how a kind is addressed."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar

import msgspec

GROUP = "moorage.dev"
VERSION = "v1alpha1"
API = f"{GROUP}/{VERSION}"
SYSTEM_NAMESPACE = "moorage-system"


class Wire(msgspec.Struct, rename="camel", omit_defaults=True, gc=False):
    """Base of every struct that travels as Kubernetes JSON."""


class FrozenWire(msgspec.Struct, rename="camel", omit_defaults=True, gc=False, frozen=True):
    """The same, for structs that must be hashable."""


class OwnerReference(Wire):
    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool = False
    block_owner_deletion: bool = False


class ObjectMeta(Wire):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    finalizers: tuple[str, ...] = ()
    owner_references: tuple[OwnerReference, ...] = ()


class Condition(Wire):
    type: str
    """What it is about, such as Ready."""
    status: str
    """True, False or Unknown."""
    reason: str = ""
    """The cause, in one word for programs."""
    message: str = ""
    """The cause, for people."""
    last_transition_time: datetime | None = None
    """When its status last changed."""
    observed_generation: int = 0
    """The generation of the spec that it is about."""


class Object(Wire):
    metadata: ObjectMeta

    @property
    def key(self) -> str:
        """`namespace/name`, or the name alone for a cluster-scoped object."""
        meta = self.metadata
        return f"{meta.namespace}/{meta.name}" if meta.namespace else meta.name


T = TypeVar("T", bound=Object)


@dataclass(frozen=True)
class Kind(Generic[T]):
    """Where a kind is served, and the struct that it decodes to."""

    api_version: str
    name: str
    plural: str
    struct: type[T]
    namespaced: bool = False

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        root = "/apis/" if self.group else "/api/"
        scope = f"/namespaces/{namespace}" if namespace else ""
        tail = "".join(f"/{part}" for part in (name, subresource) if part)
        return f"{root}{self.api_version}{scope}/{self.plural}{tail}"


def owned_by(kind: Kind[Any], owner: Object, *, controller: bool = False) -> OwnerReference:
    return OwnerReference(kind.api_version, kind.name, owner.metadata.name, owner.metadata.uid, controller)


def revision(item: Object) -> int:
    """Within one kind, resource versions are numbers that only rise."""
    return int(item.metadata.resource_version)


def find_condition(conditions: tuple[Condition, ...], condition_type: str) -> Condition | None:
    return next((c for c in conditions if c.type == condition_type), None)


def with_condition(conditions: tuple[Condition, ...], new: Condition, now: float) -> tuple[Condition, ...]:
    """`conditions` with `new` set. Its transition time moves only when its status changes."""
    old = find_condition(conditions, new.type)
    since = old.last_transition_time if old and old.status == new.status else moment(now)
    new = msgspec.structs.replace(new, last_transition_time=since)
    return tuple(new if c is old else c for c in conditions) if old else (*conditions, new)


def moment(seconds: float) -> datetime:
    """A Unix time as the API server stores it: UTC, in whole seconds."""
    return datetime.fromtimestamp(int(seconds), UTC)
