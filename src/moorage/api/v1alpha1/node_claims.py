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
    name: str
    uid: str

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


class ClaimSpec(Wire):
    """The last four fields are filled in from the attempt that holds an instance."""

    pod_ref: Annotated[PodRef, rule("self == oldSelf", "podRef cannot be changed")]
    pool_ref: Annotated[str, rule("self == oldSelf", "poolRef cannot be changed")]
    provider: str = ""
    capacity_type: Tier | None = None
    region: str = ""
    accelerator: str = ""


class Attempt(Wire):
    """One request for an instance. It is stored before the request is sent, and counts until it is closed."""

    offer: Scope
    hourly_usd: float = msgspec.field(name="hourlyUSD")
    instance_name: str
    requested_at: datetime
    settle_at: datetime
    """Until then, that the provider shows no instance proves nothing."""
    start_by: datetime
    instance_id: str = msgspec.field(name="instanceID", default="")
    region: str = ""
    """Where the instance is, once that is known."""
    created_at: datetime | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None
    connect_port: int = 0
    """A port for which the provider has still to give an address."""
    outcome: str = ""
    """Set once the attempt is given up. It then stays open until its instance is known to be gone."""
    message: str = ""
    failed_deletes: int = 0

    def cost_usd(self, now: float) -> float:
        if not self.instance_id:
            return 0.0
        end = self.ended_at.timestamp() if self.ended_at else now
        return self.hourly_usd * max(end - self.requested_at.timestamp(), 0) / 3600


class Ending(Wire):
    reason: str
    at: datetime
    message: str = ""
    exit_code: int | None = None
    started_at: datetime | None = None
    disruption: str = ""
    """The reason of the pod's DisruptionTarget condition, if the end was not the pod's own doing."""


class Skipped(Wire):
    offer: str
    reason: str
    message: str = ""


class ClaimStatus(Wire):
    observed_generation: int = 0
    conditions: tuple[Condition, ...] = ()
    phase: ClaimPhase | None = None
    reason: str = ""
    message: str = ""
    instance_id: str = msgspec.field(name="instanceID", default="")
    node_name: str = ""
    endpoint: str = ""
    hourly_usd: float = msgspec.field(name="hourlyUSD", default=0.0)
    cost_usd: float = msgspec.field(name="costUSD", default=0.0)
    closed_cost_usd: float = msgspec.field(name="closedCostUSD", default=0.0)
    """The part of the cost that closed attempts make up."""
    month: str = ""
    month_cost_usd: float = msgspec.field(name="monthCostUSD", default=0.0)
    """The part of `closedCostUSD` that fell in that month."""
    team: str = ""
    """Whose budget pays."""
    public_ports: dict[str, str] = {}
    fleet_room_since: datetime | None = None
    """Since when the fleet has had room for the pod again."""
    attempt: Attempt | None = None
    attempts: int = 0
    history: tuple[Attempt, ...] = ()
    """The latest closed attempts."""
    skipped: tuple[Skipped, ...] = ()
    blocks: tuple[Block, ...] = ()
    """Refusals that concern this pod alone."""
    retry_at: datetime | None = None
    bound_at: datetime | None = None
    restarts: int = 0
    last_exit: Ending | None = None
    ending: Ending | None = None
    """Why the claim is over. Nothing more is rented once this is set."""

    def cost_at(self, now: float) -> float:
        return self.closed_cost_usd + (self.attempt.cost_usd(now) if self.attempt else 0.0)


class NodeClaim(Object):
    spec: ClaimSpec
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
