"""The Sandbox and SandboxSet kinds: idle cloud pods to exec into."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from moorage.api.crd import Column, CustomKind, rule
from moorage.api.durations import Duration
from moorage.api.meta import API, GROUP, Condition, Kind, Object, Wire

SANDBOX_SET = f"{GROUP}/sandbox-set"
"""Label on a set's boxes: the set's UID."""

LabelValue = Annotated[str, Meta(max_length=63, pattern="^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$")]


class BoxPhase(StrEnum):
    PENDING = "Pending"
    PROVISIONING = "Provisioning"
    INITIALIZING = "Initializing"
    READY = "Ready"
    FAILED = "Failed"
    EXPIRED = "Expired"


class BoxResources(Wire):
    requests: dict[str, int | str] = {}
    """As in a container."""
    limits: dict[str, int | str] = {}
    """As in a container, with the number of cards."""


class BoxSpec(Wire):
    node_pool_ref: LabelValue
    """The NodePool to rent from."""
    image: Annotated[str, Meta(min_length=1, max_length=1024)] = "ubuntu:24.04"
    """The container's image."""
    accelerator_type: LabelValue | None = None
    """The type of card, such as h100."""
    resources: BoxResources | None = None
    """What its container asks for."""
    env: Annotated[tuple[dict[str, Any], ...], Meta(max_length=256, description="As in a container.")] = ()
    ttl: Annotated[Duration, Meta(description="Counted from when the box is first Ready.")] | None = None


class BoxStatus(Wire):
    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    conditions: tuple[Condition, ...] = ()
    """The latest observations of its state."""
    phase: BoxPhase | None = None
    """How far it has got."""
    pod_name: str = ""
    """The pod to exec into."""
    ready_at: datetime | None = None
    """When it was first Ready."""


def _kept(field: str) -> str:
    new, old = f"self.{field}", f"oldSelf.{field}"
    return f"(has({new}) ? has({old}) && {new} == {old} : !has({old}))"


class Sandbox(Object):
    """An idle pod in a cloud, to exec into."""

    spec: Annotated[
        BoxSpec,
        rule(
            " && ".join(map(_kept, ("nodePoolRef", "image", "acceleratorType", "resources", "env"))),
            "only ttl can be changed; make a new Sandbox",
        ),
    ]
    status: BoxStatus = msgspec.field(default_factory=BoxStatus)

    @property
    def ended(self) -> bool:
        return self.status.phase in (BoxPhase.FAILED, BoxPhase.EXPIRED)


class TemplateMeta(Wire):
    labels: dict[str, str] = {}
    """For each Sandbox."""
    annotations: dict[str, str] = {}
    """For each Sandbox."""


class BoxTemplate(Wire):
    spec: BoxSpec
    """The spec of each Sandbox."""
    metadata: TemplateMeta = msgspec.field(default_factory=TemplateMeta)
    """The labels and annotations of each Sandbox."""


class SetSpec(Wire):
    template: BoxTemplate
    """What each Sandbox is made from."""
    replicas: Annotated[int, Meta(ge=0, le=1000)] = 1
    """How many Sandboxes to keep."""


class SetStatus(Wire):
    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    conditions: tuple[Condition, ...] = ()
    """The latest observations of its state."""
    replicas: int = 0
    """How many Sandboxes it has."""
    ready_replicas: int = 0
    """How many of them are Ready."""
    selector: str = ""
    """The label selector of its Sandboxes, for kubectl scale."""


class SandboxSet(Object):
    """A number of equal Sandboxes."""

    spec: SetSpec
    status: SetStatus = msgspec.field(default_factory=SetStatus)


SANDBOXES = Kind(API, "Sandbox", "sandboxes", Sandbox, namespaced=True)
SANDBOX_SETS = Kind(API, "SandboxSet", "sandboxsets", SandboxSet, namespaced=True)
SANDBOX_DEFINITION = CustomKind(
    SANDBOXES,
    (
        Column("Phase", ".status.phase"),
        Column("Pool", ".spec.nodePoolRef"),
        Column("Accelerator", ".spec.acceleratorType"),
    ),
    ("sb",),
)
SANDBOX_SET_DEFINITION = CustomKind(
    SANDBOX_SETS,
    (Column("Desired", ".spec.replicas", "integer"), Column("Ready", ".status.readyReplicas", "integer")),
    ("sbs",),
    scalable=True,
)
