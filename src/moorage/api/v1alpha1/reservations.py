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
    memory_mib: Annotated[int, Meta(ge=1, le=2**31)] = field(name="memoryMiB")
    cores: Annotated[int, Meta(ge=0, le=2**31)] = 0


class Allocation(Wire):
    creation_timestamp: Time | None = None
    resources: Resources = {}


class VmSlot(Wire):
    """A slot for a project's VMs."""

    resource_name: Text = ""
    resource_group: Text = ""
    commitment_uuid: Text = field(name="commitmentUUID", default="")
    project_id: Text = field(name="projectID", default="")
    domain_id: Text = field(name="domainID", default="")
    allocations: dict[str, Allocation] = {}
    domain_name: Text = ""


class Cover(Wire):
    """Room to evacuate any one of some VMs to."""

    resource_group: Text = ""
    allocations: Annotated[dict[str, str], Meta(description="The host that each VM runs on.")] = {}


class Flight(Wire):
    """A VM that Nova asked about. It holds room while `targetHost` is set, and is a record afterwards."""

    instance_uuid: Text = field(name="instanceUUID")
    flavor: Flavor = field()
    project_id: Text = field(name="projectID", default="")
    slot: Annotated[Text, Meta(description="The project's slot that the hold is charged to.")] = ""
    host: Annotated[Text, Meta(description="Where the VM was last seen.")] = ""
    arrived_at: Time | None = None


class ReservationSpec(Wire):
    type: SlotType = SlotType.COMMITTED
    commitment: Annotated[Text, Meta(description="The Commitment that this slot was cut from.")] = ""
    team: TeamName = ""
    availability_zone: Text = ""
    resources: Resources = {}
    gpus: Gpus | None = None
    start_time: Time | None = None
    end_time: Time | None = None
    lend: bool = False
    adopt: bool = True
    node_selector: Selector = {}
    tolerations: Tolerations = ()
    topology: WantedTopology | None = None
    target_host: Text = ""
    cards: Annotated[tuple[HeldCard, ...], Meta(max_length=64)] = ()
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
    last_changed: Time | None = None
    acknowledged_at: Time | None = None


class ReservationStatus(Wire):
    observed_generation: int = 0
    host: str = ""
    conditions: tuple[Condition, ...] = ()
    committed_resource_reservation: Confirmed | None = None
    failover_reservation: CoverStatus | None = None
    decisions: tuple[Decision, ...] = ()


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
