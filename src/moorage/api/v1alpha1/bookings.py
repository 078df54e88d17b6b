"""The Booking kind: a team's own request for a Commitment, made with rights in one namespace."""

from typing import Annotated

import msgspec
from msgspec import Meta

from moorage.api.crd import Column, CustomKind, rule
from moorage.api.fields import READY, READY_COLUMNS, Time
from moorage.api.meta import API, Condition, Kind, Object, Wire, find_condition
from moorage.api.v1alpha1.commitments import Alternatives, CommitmentSpec
from moorage.api.v1alpha1.reservations import MOST_GPUS, Gpus
from moorage.api.v1alpha1.topologies import WantedTopology

LONGEST_NAME = 63


class BookedGpus(Wire):
    """Whole cards, each with its share of its node's CPU and memory."""

    count: Annotated[int, Meta(ge=1, le=MOST_GPUS, description="How many cards.")]
    model: Annotated[
        str, Meta(max_length=128, description="Whole words of the card's name, such as H100.")
    ] = ""
    per_node: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | None, Meta(description="Cards that stay together on a node.")
    ] = None


class BookingSpec(Wire):
    gpus: Annotated[BookedGpus, Meta(description="What to book.")]
    end: Annotated[Time, Meta(description="No further from now than the Team's selfBooking.horizon.")]
    start: Annotated[Time, Meta(description="Default: now.")] | None = None
    lend: Annotated[bool, Meta(description="Let preemptible pods use idle cards.")] = False
    topology: Annotated[WantedTopology, Meta(description="How close together its cards are.")] | None = None

    def as_commitment(self, team: str, booking_key: str) -> CommitmentSpec:
        return CommitmentSpec(
            team=team,
            gpus=Gpus(self.gpus.count, self.gpus.model, self.gpus.per_node),
            start=self.start,
            end=self.end,
            lend=self.lend,
            topology=self.topology,
            booking=booking_key,
        )

    @classmethod
    def of(cls, spec: CommitmentSpec) -> "BookingSpec | None":
        """None for a Commitment that a Booking could not have asked for."""
        if spec.gpus is None or spec.end is None:
            return None
        gpus = BookedGpus(spec.gpus.count, spec.gpus.model, spec.gpus.per_node)
        return cls(gpus, spec.end, spec.start, spec.lend, spec.topology)


class BookingStatus(Wire):
    observed_generation: Annotated[int, Meta(description="The last generation that was answered.")] = 0
    conditions: Annotated[tuple[Condition, ...], Meta(description="Ready says whether it is booked.")] = ()
    team: Annotated[str, Meta(description="The team of its namespace, whose pods use it.")] = ""
    accepted_spec: Annotated[BookingSpec, Meta(description="What is promised.")] | None = None
    short: Annotated[int, Meta(description="Cards that are promised and not held.")] = 0
    used_gpus: Annotated[str, Meta(description="How many of its cards the team's pods use.")] = ""
    alternatives: Annotated[Alternatives, Meta(description="What would fit in its place.")] | None = None


_RULES = rule(
    "!has(self.start) || self.end > self.start",
    "end must be after start",
    (
        "!has(self.gpus.perNode) || self.gpus.count % self.gpus.perNode == 0",
        "gpus.count must be a multiple of gpus.perNode",
    ),
)


class Booking(Object):
    """GPUs that a team books out of its own quota, if its Team allows that. Deleting it gives them back."""

    spec: Annotated[BookingSpec, _RULES, Meta(description="What the team asks for.")]
    status: Annotated[BookingStatus, Meta(description="The answer.")] = msgspec.field(
        default_factory=BookingStatus
    )

    @property
    def verdict(self) -> Condition | None:
        """The Ready condition, if it is about the spec as it is now."""
        ready = find_condition(self.status.conditions, READY)
        return ready if ready and ready.observed_generation == self.metadata.generation else None


def commitment_name(booking_key: str) -> str:
    """A namespace's name has no dot, so no two Bookings share one."""
    return booking_key.replace("/", ".")


BOOKINGS = Kind(API, "Booking", "bookings", Booking, namespaced=True)
BOOKING_DEFINITION = CustomKind(
    BOOKINGS,
    (
        Column("GPUs", ".spec.gpus.count", "integer"),
        Column("Model", ".spec.gpus.model"),
        Column("Start", ".spec.start"),
        Column("End", ".spec.end"),
        *READY_COLUMNS,
    ),
    rules=((f"size(self.metadata.name) <= {LONGEST_NAME}", f"the name may have {LONGEST_NAME} characters"),),
)
