"""The Reservation kind: one slot on one host. Its spec alone says what it holds; its status is a report."""

from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta, field

from moorage.api import quantity
from moorage.api.crd import Column, CustomKind, rule
from moorage.api.fields import READY_COLUMNS, Quantity, Text, Time
from moorage.api.k8s.pods import Toleration
from moorage.api.meta import API, GROUP, Condition, Kind, Object, Wire
from moorage.api.v1alpha1.flavors import Flavor
from moorage.api.v1alpha1.pipelines import Decision
from moorage.api.v1alpha1.topologies import WantedTopology

REQUEST_ID = f"{GROUP}/request-id"
"""Annotation: the request that last wrote an object."""
MOST_GPUS = 100_000

Resources = Annotated[dict[str, Quantity], Meta(max_length=16)]
Selector = Annotated[dict[str, str], Meta(max_length=32)]
Tolerations = Annotated[tuple[Toleration, ...], Meta(max_length=32)]
TeamName = Annotated[
    str, Meta(max_length=253, pattern="^(namespace/)?[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$")
]


class Gpus(Wire):
    count: Annotated[int, Meta(ge=1, le=MOST_GPUS, description="Cards, or shares of a card.")]
    model: Annotated[
        str, Meta(max_length=128, description="Whole words of the card's name, such as H100.")
    ] = ""
    per_node: Annotated[int, Meta(ge=1, le=64, description="Cards that stay together on a node.")] | None = (
        None
    )
    memory_mib: Annotated[int, Meta(ge=1, lt=2**20, description="Book shares of this size.")] | None = field(
        name="memoryMiB", default=None
    )
    cores: (
        Annotated[int, Meta(ge=1, le=100, description="Percent of a card's cores in each share.")] | None
    ) = None
    cpu: Annotated[Quantity, Meta(description="With each card. Default: the node's share.")] | None = None
    memory: Annotated[Quantity, Meta(description="With each card. Default: the node's share.")] | None = None


GPU_RULES = (
    (
        "!has(self.gpus) || !has(self.gpus.perNode) || self.gpus.count % self.gpus.perNode == 0",
        "gpus.count must be a multiple of gpus.perNode",
    ),
    (
        "!has(self.gpus) || !has(self.gpus.cores) || has(self.gpus.memoryMiB)",
        "gpus.cores sizes a share, so gpus.memoryMiB is required with it",
    ),
)


class SlotType(StrEnum):
    COMMITTED = "CommittedResourceReservation"
    FAILOVER = "FailoverReservation"
    IN_FLIGHT = "InFlightReservation"


class HeldCard(Wire):
    id: Annotated[str, Meta(min_length=1, max_length=128)]
    """The card's id."""
    memory_mib: Annotated[int, Meta(ge=1, le=2**31)] = field(name="memoryMiB")
    """The memory that is held on it."""
    cores: Annotated[int, Meta(ge=0, le=2**31)] = 0
    """The percent of its cores that is held."""


class Allocation(Wire):
    creation_timestamp: Time | None = None
    """When the VM was put in the slot."""
    resources: Resources = {}
    """What the VM takes."""


class VmSlot(Wire):
    """A slot for a project's VMs."""

    resource_name: Text = ""
    """The flavor that it is sized for."""
    resource_group: Text = ""
    """That flavor's group."""
    commitment_uuid: Text = field(name="commitmentUUID", default="")
    """The commitment's id in the LIQUID API."""
    project_id: Text = field(name="projectID", default="")
    """The OpenStack project."""
    domain_id: Text = field(name="domainID", default="")
    """That project's domain."""
    allocations: dict[str, Allocation] = {}
    """The VMs in it, by id."""
    domain_name: Text = ""
    """Decides which hosts it may be on."""


class Cover(Wire):
    """Room to evacuate any one of some VMs to."""

    resource_group: Text = ""
    """The flavor group of those VMs."""
    allocations: Annotated[dict[str, str], Meta(description="The host that each VM runs on.")] = {}


class Flight(Wire):
    """A VM that Nova asked about. It holds room while `targetHost` is set, and is a record afterwards."""

    instance_uuid: Text = field(name="instanceUUID")
    """The VM's id."""
    flavor: Flavor = field()
    """The VM's flavor."""
    project_id: Text = field(name="projectID", default="")
    """The VM's project."""
    slot: Annotated[Text, Meta(description="The project's slot that the hold is charged to.")] = ""
    host: Annotated[Text, Meta(description="Where the VM was last seen.")] = ""
    arrived_at: Time | None = None
    """When the VM was first seen on a host."""


class ReservationSpec(Wire):
    type: SlotType = SlotType.COMMITTED
    """What it holds room for: a commitment, a failover, or a VM on its way."""
    commitment: Annotated[Text, Meta(description="The Commitment that this slot was cut from.")] = ""
    team: TeamName = ""
    """Whose pods may use it."""
    availability_zone: Text = ""
    """Only hosts in this zone."""
    resources: Resources = {}
    """The CPU, memory and other resources that it holds."""
    gpus: Gpus | None = None
    """The cards that it holds."""
    start_time: Time | None = None
    """When it begins. Default: now."""
    end_time: Time | None = None
    """When it ends. Default: open."""
    lend: bool = False
    """Let preemptible pods use it while it is idle."""
    adopt: bool = True
    """Count the team's running pods towards it."""
    node_selector: Selector = {}
    """The labels that its node must have."""
    tolerations: Tolerations = ()
    """The taints that its node may have."""
    topology: WantedTopology | None = None
    """How close it is to its commitment's other slots."""
    target_host: Text = ""
    """The host that it is on. Empty until it is placed."""
    cards: Annotated[tuple[HeldCard, ...], Meta(max_length=64)] = ()
    """The particular cards that it holds there."""
    committed_resource_reservation: VmSlot | None = None
    failover_reservation: Cover | None = None
    in_flight_reservation: Flight | None = None

    @property
    def on_hypervisor(self) -> bool:
        return self.type is not SlotType.COMMITTED or self.committed_resource_reservation is not None


class Confirmed(Wire):
    allocations: Annotated[dict[str, str], Meta(description="The VMs that their host lists.")] = {}


class CoverStatus(Wire):
    allocations: dict[str, str] = {}
    """The host of each VM that it covers."""
    last_changed: Time | None = None
    """When those last changed."""
    acknowledged_at: Time | None = None
    """When a trial evacuation last passed."""


class ReservationStatus(Wire):
    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    host: str = ""
    """The host on which it holds room."""
    conditions: tuple[Condition, ...] = ()
    """The latest observations of its state."""
    committed_resource_reservation: Confirmed | None = None
    """For a project's slot: the VMs that are seen in it."""
    failover_reservation: CoverStatus | None = None
    """For a failover slot: what it covers."""
    decisions: tuple[Decision, ...] = ()
    """The last decisions about where it goes."""


_RULES = rule(
    "!has(self.startTime) || !has(self.endTime) || self.endTime > self.startTime",
    "endTime must be after startTime",
    *GPU_RULES,
    (
        "!has(self.gpus) || (self.type == 'CommittedResourceReservation' && "
        "!has(self.committedResourceReservation))",
        "gpus are held on Nodes, for a team, and not in a slot for VMs",
    ),
    (
        "!has(self.cards) || (has(self.gpus) && size(self.cards) == self.gpus.count)",
        "cards must list gpus.count cards",
    ),
    ("has(self.gpus) || has(self.resources)", "give resources or gpus"),
)


class Reservation(Object):
    """One slot on one host: room that is held for a commitment, a failover or a VM on its way."""

    spec: Annotated[ReservationSpec, _RULES]
    status: ReservationStatus = msgspec.field(default_factory=ReservationStatus)


def read_resources(resources: dict[str, int | str]) -> dict[str, int]:
    """Quantities in the ledger's units, without the zeros."""
    return {
        name: value for name, text in resources.items() if (value := quantity.amount(name, str(text))) > 0
    }


def written_resources(amounts: dict[str, int]) -> dict[str, int | str]:
    return {name: quantity.show(name, value) for name, value in amounts.items()}


RESERVATIONS = Kind(API, "Reservation", "reservations", Reservation)
RESERVATION_DEFINITION = CustomKind(
    RESERVATIONS,
    (
        Column("Commitment", ".spec.commitment"),
        Column("Host", ".spec.targetHost"),
        Column("GPUs", ".spec.gpus.count", "integer"),
        Column("Start", ".spec.startTime"),
        Column("End", ".spec.endTime"),
        *READY_COLUMNS,
    ),
)
