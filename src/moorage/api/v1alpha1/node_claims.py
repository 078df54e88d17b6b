"""The NodeClaim kind: the record of everything that is tried and rented for one pod."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

import msgspec

from moorage.api.crd import Column, CustomKind, rule
from moorage.api.meta import API, GROUP, Condition, Kind, Object, Wire
from moorage.api.v1alpha1.pools import Block, Scope, Tier

TERMINATE_INSTANCE = f"{GROUP}/terminate-instance"
"""The finalizer that stays until no instance can exist for the claim."""


class ClaimPhase(StrEnum):
    PROVISIONING = "Provisioning"
    BOUND = "Bound"
    TERMINATING = "Terminating"
    TERMINATED = "Terminated"


class PodRef(Wire):
    namespace: str
    """The pod's namespace."""
    name: str
    """The pod's name."""
    uid: str
    """The pod's UID."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


class ClaimSpec(Wire):
    """The last four fields are filled in from the attempt that holds an instance."""

    pod_ref: Annotated[PodRef, rule("self == oldSelf", "podRef cannot be changed")]
    """The pod that it rents for."""
    pool_ref: Annotated[str, rule("self == oldSelf", "poolRef cannot be changed")]
    """The NodePool that it rents from."""
    provider: str = ""
    """The provider of its instance."""
    capacity_type: Tier | None = None
    """The tier of its instance."""
    region: str = ""
    """The region of its instance."""
    accelerator: str = ""
    """The type and number of its instance's cards."""


class Attempt(Wire):
    """One request for an instance. It is stored before the request is sent, and counts until it is closed."""

    offer: Scope
    """What was asked for."""
    hourly_usd: float = msgspec.field(name="hourlyUSD")
    """Its price for an hour."""
    instance_name: str
    """The name by which the instance is found again."""
    requested_at: datetime
    """When it was asked for."""
    settle_at: datetime
    """Until then, that the provider shows no instance proves nothing."""
    start_by: datetime
    """If it is not running by then, it is deleted."""
    instance_id: str = msgspec.field(name="instanceID", default="")
    """The provider's id for the instance."""
    region: str = ""
    """Where the instance is, once that is known."""
    created_at: datetime | None = None
    """When the instance was known to exist."""
    started_at: datetime | None = None
    """When its container started."""
    ended_at: datetime | None = None
    """When its cost stopped."""
    connect_port: int = 0
    """A port for which the provider has still to give an address."""
    outcome: str = ""
    """Set once the attempt is given up. It then stays open until its instance is known to be gone."""
    message: str = ""
    """The details of the outcome."""
    failed_deletes: int = 0
    """How often deleting the instance has failed."""

    def cost_usd(self, now: float) -> float:
        if not self.instance_id:
            return 0.0
        end = self.ended_at.timestamp() if self.ended_at else now
        return self.hourly_usd * max(end - self.requested_at.timestamp(), 0) / 3600


class Ending(Wire):
    reason: str
    """The cause, in one word."""
    at: datetime
    """When it ended."""
    message: str = ""
    """The cause, for people."""
    exit_code: int | None = None
    """The container's, if it is known."""
    started_at: datetime | None = None
    """When that run had started."""
    disruption: str = ""
    """The reason of the pod's DisruptionTarget condition, if the end was not the pod's own doing."""


class Skipped(Wire):
    offer: str
    """The offer that was passed over."""
    reason: str
    """Why, in one word."""
    message: str = ""
    """Why, for people."""


class ClaimStatus(Wire):
    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    conditions: tuple[Condition, ...] = ()
    """The latest observations of its state."""
    phase: ClaimPhase | None = None
    """How far it has got."""
    reason: str = ""
    """Why it is in that phase, in one word."""
    message: str = ""
    """The same, for people."""
    instance_id: str = msgspec.field(name="instanceID", default="")
    """The provider's id for its instance."""
    node_name: str = ""
    """The virtual node that its pod is bound to."""
    endpoint: str = ""
    """The address of its instance."""
    hourly_usd: float = msgspec.field(name="hourlyUSD", default=0.0)
    """What it costs for an hour at present."""
    cost_usd: float = msgspec.field(name="costUSD", default=0.0)
    """What it had cost when this status was written."""
    closed_cost_usd: float = msgspec.field(name="closedCostUSD", default=0.0)
    """The part of the cost that closed attempts make up."""
    month: str = ""
    """The calendar month that monthCostUSD is for."""
    month_cost_usd: float = msgspec.field(name="monthCostUSD", default=0.0)
    """The part of `closedCostUSD` that fell in that month."""
    team: str = ""
    """Whose budget pays."""
    public_ports: dict[str, str] = {}
    """The public address of each port of the container."""
    fleet_room_since: datetime | None = None
    """Since when the fleet has had room for the pod again."""
    attempt: Attempt | None = None
    attempts: int = 0
    """How many attempts have been made."""
    history: tuple[Attempt, ...] = ()
    """The latest closed attempts."""
    skipped: tuple[Skipped, ...] = ()
    """The offers that were passed over, and why."""
    blocks: tuple[Block, ...] = ()
    """Refusals that concern this pod alone."""
    retry_at: datetime | None = None
    """When it is tried again."""
    bound_at: datetime | None = None
    """When its pod was bound."""
    restarts: int = 0
    """How often its container has been started again."""
    last_exit: Ending | None = None
    """How its container's last run ended."""
    ending: Ending | None = None
    """Why the claim is over. Nothing more is rented once this is set."""

    def cost_at(self, now: float) -> float:
        return self.closed_cost_usd + (self.attempt.cost_usd(now) if self.attempt else 0.0)


class NodeClaim(Object):
    """The record of all that is tried and rented in a cloud for one pod. The controller writes it."""

    spec: ClaimSpec
    """Whom it rents for, and what it has rented."""
    status: ClaimStatus = msgspec.field(default_factory=ClaimStatus)


NODE_CLAIMS = Kind(API, "NodeClaim", "nodeclaims", NodeClaim)
NODE_CLAIM_DEFINITION = CustomKind(
    NODE_CLAIMS,
    (
        Column("Namespace", ".spec.podRef.namespace"),
        Column("Pod", ".spec.podRef.name"),
        Column("Phase", ".status.phase"),
        Column("Reason", ".status.reason"),
        Column("Provider", ".spec.provider"),
        Column("Accelerator", ".spec.accelerator"),
        Column("USD/h", ".status.hourlyUSD", "number"),
        Column("USD", ".status.costUSD", "number"),
    ),
    ("nc",),
)
