"""The Commitment kind, and the CommitmentChange that stores a batch of changes to them."""

import math
from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta, field

from moorage.api.crd import Column, CustomKind, rule
from moorage.api.fields import READY, READY_COLUMNS, PlainStatus, Quantity, Text, Time, seconds
from moorage.api.meta import API, Condition, Kind, Object, Wire, find_condition
from moorage.api.v1alpha1.reservations import (
    GPU_RULES,
    Gpus,
    ReservationSpec,
    Selector,
    TeamName,
    Tolerations,
)
from moorage.api.v1alpha1.topologies import WantedTopology

GUARANTEED = "Guaranteed"
UUID_PATTERN = "^[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}$"
LONGEST_NAME = 240
"""A slot's name is its commitment's and a number."""


class CommitmentState(StrEnum):
    """The life cycle of LIQUID."""

    PLANNED = "planned"
    PENDING = "pending"
    GUARANTEED = "guaranteed"
    CONFIRMED = "confirmed"
    SUPERSEDED = "superseded"
    EXPIRED = "expired"


class ResourceType(StrEnum):
    MEMORY = "memory"
    CORES = "cores"


class CommitmentReason(StrEnum):
    ACCEPTED = "Accepted"
    RESERVING = "Reserving"
    PLANNED = "Planned"
    REJECTED = "Rejected"
    EXPIRED = "Expired"


class CommitmentSpec(Wire):
    team: Annotated[TeamName, Meta(description="A Team, or a namespace that is in none.")] = ""
    gpus: Gpus | None = None
    """The cards to promise."""
    start: Annotated[Time, Meta(description="Default: now.")] | None = None
    end: Annotated[Time, Meta(description="Default: open.")] | None = None
    lend: Annotated[bool, Meta(description="Let preemptible pods use idle slots.")] = False
    adopt: Annotated[bool, Meta(description="Count the team's running pods towards the amount.")] = True
    node_selector: Selector = {}
    """The labels that its nodes must have."""
    tolerations: Tolerations = ()
    """The taints that its nodes may have. nvidia.com/gpu is always tolerated."""
    topology: Annotated[WantedTopology, Meta(description="How close together its cards are.")] | None = None
    split_from: Annotated[Text, Meta(description="Take the cards from this Commitment, which shrinks.")] = ""
    availability_zone: Text = ""
    """Only hosts in this zone."""
    allow_rejection: Annotated[bool, Meta(description="If false, hold what fits and keep trying.")] = True

    commitment_uuid: Annotated[str, Meta(pattern=UUID_PATTERN)] = field(name="commitmentUUID", default="")
    """Its id in the LIQUID API."""
    flavor_group_name: Text = ""
    """For VMs: the FlavorGroup."""
    resource_type: ResourceType | None = None
    """For VMs: what the amount counts."""
    amount: Quantity | None = None
    """For VMs: how much memory, or how many cores."""
    project_id: Text = field(name="projectID", default="")
    """For VMs: the OpenStack project that it is promised to."""
    domain_id: Text = field(name="domainID", default="")
    """For VMs: that project's domain."""
    state: CommitmentState = CommitmentState.CONFIRMED
    """Its state in LIQUID. Planned, superseded and expired hold nothing."""
    domain_name: Annotated[Text, Meta(description="Decides which hosts the slots may be on.")] = ""
    booking: Annotated[
        Text,
        Meta(description="The NAMESPACE/NAME of the Booking that it goes with. It must fit the quota."),
    ] = ""

    @property
    def owner(self) -> str:
        return self.team or self.project_id

    @property
    def window(self) -> tuple[float, float]:
        return seconds(self.start, -math.inf), seconds(self.end)

    def over(self, now: float) -> bool:
        return self.state in (CommitmentState.SUPERSEDED, CommitmentState.EXPIRED) or seconds(self.end) <= now

    def holds(self, now: float) -> bool:
        return self.state is not CommitmentState.PLANNED and not self.over(now)


class Alternatives(Wire):
    """What would have been accepted in place of a rejected spec."""

    earliest_start: Time | None = None
    """The first time at which all of it would fit."""
    largest_count: int | None = None
    """The most that would fit in its window."""


class CommitmentStatus(Wire):
    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    conditions: tuple[Condition, ...] = ()
    """The latest observations of its state."""
    accepted_spec: Annotated[CommitmentSpec, Meta(description="What is promised.")] | None = None
    accepted_at: Time | None = None
    """When that spec was accepted."""
    slots: int = 0
    """How many Reservations hold it."""
    short: Annotated[int, Meta(description="Cards, or MiB for VMs, that are promised and not held.")] = 0
    used_resources: dict[str, str] = {}
    """How much of it is in use, by resource."""
    assigned_instances: Annotated[tuple[str, ...], Meta(description="The first 100 pods or VMs.")] = ()
    alternatives: Alternatives | None = None


_RULES = rule(
    "!has(self.start) || !has(self.end) || self.end > self.start",
    "end must be after start",
    *GPU_RULES,
    ("has(self.team) || has(self.projectID)", "team is required"),
    ("has(self.gpus) != has(self.amount)", "give either gpus or, for VMs, amount"),
    (
        "!has(self.amount) || (has(self.flavorGroupName) && has(self.resourceType))",
        "amount needs flavorGroupName and resourceType",
    ),
    (
        "has(self.gpus) || !(has(self.splitFrom) || has(self.nodeSelector) || has(self.tolerations) || "
        "(has(self.lend) && self.lend))",
        "splitFrom, nodeSelector, tolerations and lend need gpus",
    ),
    ("has(self.gpus) || !has(self.topology)", "topology needs gpus"),
)


class Commitment(Object):
    """A promise of GPUs to a team, or of room for VMs to a project, for a window of time."""

    spec: Annotated[CommitmentSpec, _RULES]
    status: CommitmentStatus = msgspec.field(default_factory=CommitmentStatus)

    @property
    def verdict(self) -> Condition | None:
        """The Ready condition, if it is about the spec as it is now."""
        ready = find_condition(self.status.conditions, READY)
        return ready if ready and ready.observed_generation == self.metadata.generation else None


class ChangeEntry(Wire):
    """All that one commitment is to be."""

    name: Text
    """The Commitment's name."""
    spec: Annotated[CommitmentSpec, Meta(description="The spec to accept; absent for none.")] | None = None
    write: Annotated[bool, Meta(description="Store that spec too, or with none delete the object.")] = False
    slots: Annotated[dict[str, ReservationSpec], Meta(description="To write, by name.")] = {}
    released: Annotated[tuple[Text, ...], Meta(description="The slots to delete.")] = ()
    uid: Annotated[Text, Meta(description="Of the Commitment to change. It is not made again.")] = ""


class ChangeSpec(Wire):
    request_id: Text = field(name="requestID")
    """The request that asked for the change."""
    entries: tuple[ChangeEntry, ...] = ()
    """One for each commitment that changes."""


class CommitmentChange(Object):
    """A batch of changes to Commitments, stored so that all of it is applied, even after a crash."""

    spec: Annotated[ChangeSpec, Meta(description="Written by the controller, which deletes it once applied.")]
    status: PlainStatus = msgspec.field(default_factory=PlainStatus)


COMMITMENTS = Kind(API, "Commitment", "commitments", Commitment)
COMMITMENT_DEFINITION = CustomKind(
    COMMITMENTS,
    (
        Column("Team", ".spec.team"),
        Column("GPUs", ".spec.gpus.count", "integer"),
        Column("Model", ".spec.gpus.model"),
        Column("Start", ".spec.start"),
        Column("End", ".spec.end"),
        *READY_COLUMNS,
        Column("Short", ".status.short", "integer"),
    ),
)
CHANGES = Kind(API, "CommitmentChange", "commitmentchanges", CommitmentChange)
CHANGE_DEFINITION = CustomKind(CHANGES, (Column("Request", ".spec.requestID"), *READY_COLUMNS))
