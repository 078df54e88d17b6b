"""The NodePool kind: where pods may be rented, by whom, and for how much."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta

from moorage.api.crd import Column, CustomKind, rule
from moorage.api.durations import Duration
from moorage.api.fields import READY_COLUMNS
from moorage.api.meta import API, Condition, FrozenWire, Kind, Object, Wire


class Tier(StrEnum):
    ON_DEMAND = "OnDemand"
    SPOT = "Spot"


class PoolStrategy(StrEnum):
    ORDERED = "Ordered"
    LOWEST_PRICE = "LowestPrice"
    WEIGHTED = "Weighted"


class EgressMode(StrEnum):
    OPEN = "Open"
    BLOCKED = "Blocked"
    ALLOWLIST = "Allowlist"


class PoolProvider(Wire):
    name: Annotated[str, Meta(min_length=1, max_length=63)]
    """Such as runpod, aws or modal."""
    weight: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    """Its share, under the strategy Weighted."""
    regions: Annotated[
        tuple[Annotated[str, Meta(min_length=1, max_length=32)], ...],
        Meta(max_length=64, description="Regions, or groups such as us, eu and ap. Default: all."),
    ] = ()


class Egress(Wire):
    mode: EgressMode = EgressMode.OPEN
    """Providers that cannot enforce it are skipped."""
    targets: Annotated[
        tuple[Annotated[str, Meta(max_length=253, pattern=r"^(\*\.)?[0-9A-Za-z.:_-]+(/[0-9]{1,3})?$")], ...],
        Meta(min_length=1, max_length=64, description="CIDRs, addresses, and domains with an optional *."),
    ] = ()


class Failover(Wire):
    blocklist_ttl: Duration = msgspec.field(name="blocklistTTL", default="30s")
    """How long a refused offer is left alone."""
    start_deadline: Annotated[
        Duration, Meta(description="An instance that is not running by then is deleted, and the next tried.")
    ] = "15m"


Usd = Annotated[float, Meta(ge=0, le=1e9)]
EACH_TEAM = "*"


class Budget(Wire, kw_only=True):
    max_hourly_usd: Usd | None = msgspec.field(name="maxHourlyUSD", default=None)
    """The most that its instances may cost together for an hour."""
    max_monthly_usd: Annotated[
        Usd | None, Meta(description="For a calendar month in UTC. Instances are ended to stay inside it.")
    ] = msgspec.field(name="maxMonthlyUSD", default=None)


class TeamBudget(Budget):
    team: Annotated[
        str,
        Meta(min_length=1, max_length=253, description="A Team, namespace/NAME, or * for each other team."),
    ]


_HAS_LIMIT = "has(self.maxHourlyUSD) || has(self.maxMonthlyUSD)"


class PoolBudget(Budget):
    teams: Annotated[
        tuple[Annotated[TeamBudget, rule(_HAS_LIMIT, "give maxHourlyUSD, maxMonthlyUSD or both")], ...],
        Meta(
            max_length=1024,
            extra_json_schema={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["team"]},
        ),
    ] = ()
    """The same limits for single teams."""

    def of_team(self, team: str) -> Budget:
        by_name = {entry.team: entry for entry in self.teams}
        return by_name.get(team) or by_name.get(EACH_TEAM) or Budget()

    @property
    def is_monthly(self) -> bool:
        return any(budget.max_monthly_usd is not None for budget in (self, *self.teams))


class CloudVolume(Wire):
    """What one provider mounts in place of a PersistentVolumeClaim."""

    claim: Annotated[
        str,
        Meta(max_length=317, pattern="^[-a-z0-9]+/[-.a-z0-9]+$", description="NAMESPACE/NAME of the claim."),
    ]
    provider: Annotated[str, Meta(min_length=1, max_length=63)]
    """The provider that mounts it."""
    source: Annotated[
        str,
        Meta(
            max_length=128,
            pattern="^(s3://)?[A-Za-z0-9][-A-Za-z0-9_.]*$",
            description="A RunPod network volume's id, a Modal volume's name, s3://BUCKET or an EFS id.",
        ),
    ]
    path: Annotated[
        str,
        Meta(max_length=512, description="A folder inside the source. Default: all of it."),
        rule(
            "!self.startsWith('/') && !('/' + self + '/').contains('/../')", "write a path inside the source"
        ),
    ] = ""
    region: Annotated[str, Meta(max_length=32, description="Pods that mount it are rented only there.")] = ""


class ComeHome(Wire):
    after: Annotated[Duration, Meta(description="How long the fleet must have had room for the pod.")] = "5m"


class PoolSpec(Wire):
    providers: Annotated[
        tuple[PoolProvider, ...],
        Meta(min_length=1, max_length=8),
        rule("self.all(a, self.exists_one(b, a.name == b.name))", "list each provider once"),
    ]
    """The clouds to rent from."""
    capacity_types: Annotated[tuple[Tier, ...], Meta(min_length=1, max_length=2)] = (
        Tier.ON_DEMAND,
        Tier.SPOT,
    )
    """The tiers to rent, in the order in which they are tried."""
    strategy: PoolStrategy = PoolStrategy.ORDERED
    """How a provider is chosen: as listed, by price, or by weight."""
    failover: Failover = msgspec.field(default_factory=Failover)
    """When the next offer is tried."""
    egress: Annotated[
        Egress,
        rule(
            "(has(self.mode) && self.mode == 'Allowlist') == has(self.targets)",
            "targets is required with mode Allowlist, and forbidden with any other",
        ),
    ] = msgspec.field(default_factory=Egress)
    """What its instances may connect to."""
    burst_after: Annotated[Duration, Meta(description="How long a pod waits for the fleet first.")] = "30s"
    budget: Annotated[
        PoolBudget | None,
        rule(f"{_HAS_LIMIT} || has(self.teams)", "give maxHourlyUSD, maxMonthlyUSD or teams"),
    ] = None
    """The most that it may spend."""
    teams: Annotated[
        tuple[Annotated[str, Meta(min_length=1, max_length=253)], ...],
        Meta(max_length=1024, description="Teams, or namespace/NAME, that may use the pool. Default: all."),
    ] = ()
    paused: Annotated[bool, Meta(description="Rent nothing new. What runs keeps running.")] = False
    volumes: Annotated[
        tuple[
            Annotated[
                CloudVolume,
                rule(
                    "self.provider != 'aws' || self.source.startsWith('s3://') || "
                    "self.source.startsWith('fs-')",
                    "for aws, source is s3://BUCKET or the id of an EFS file system",
                    (
                        "has(self.region) || !(self.provider == 'runpod' || "
                        "self.provider == 'aws' && self.source.startsWith('fs-'))",
                        "a RunPod volume or an EFS file system needs its region",
                    ),
                ),
            ],
            ...,
        ],
        Meta(
            max_length=256,
            extra_json_schema={
                "x-kubernetes-list-type": "map",
                "x-kubernetes-list-map-keys": ["claim", "provider"],
            },
        ),
    ] = ()
    """What providers mount in place of PersistentVolumeClaims."""
    come_home: Annotated[
        ComeHome | None, Meta(description="Evict restartable pods when the fleet has room for them again.")
    ] = None

    @property
    def max_hourly_usd(self) -> float | None:
        return self.budget.max_hourly_usd if self.budget else None

    @property
    def has_monthly_budget(self) -> bool:
        return self.budget is not None and self.budget.is_monthly


class Scope(FrozenWire, frozen=True):
    """What a block covers. With no tier it covers the whole provider."""

    provider: str
    """The cloud."""
    capacity_type: Tier | None = None
    """The tier. With none, the whole provider is meant."""
    region: str = ""
    """The region."""
    accelerator: str = ""
    """The type and number of cards."""
    accelerator_id: str = msgspec.field(name="acceleratorID", default="")
    """The provider's name for that type."""


class Block(FrozenWire, frozen=True):
    scope: Scope
    """The offers that are left alone."""
    reason: str
    """The refusal that led to it."""
    until: datetime | None = None
    """When it ends. One of a claim's own may have no end."""


class ListedOffer(Wire):
    provider: str
    """The cloud."""
    capacity_type: Tier
    """The tier."""
    accelerator_type: str
    """The type of card."""
    accelerator_id: str = msgspec.field(name="acceleratorID")
    """The provider's name for that type."""
    hourly_usd: float = msgspec.field(name="hourlyUSD")
    """The price for an hour."""
    gpu_count: int = 0
    """0: any count, and the price is for one."""
    memory_mib: int = 0
    """The memory of each card."""
    region: str = ""
    """Empty if it is the same in all."""
    available: bool = False
    """Whether the provider has any."""
    updated: str = ""
    """The date of the price."""


class Orphan(Wire):
    provider: str
    """The cloud that it runs in."""
    instance_id: str = msgspec.field(name="instanceID")
    """The provider's id for it."""
    name: str
    """Its name there."""
    region: str = ""
    """Where it runs."""
    hourly_usd: float = msgspec.field(name="hourlyUSD", default=0.0)
    """What it costs for an hour."""
    delete_at: datetime | None = None
    """When it is deleted. Absent if it is only reported."""


class Spending(Wire):
    """One month's cost. Claims go with their pods, so each is added here before it is let go."""

    month: str = ""
    """The calendar month, in UTC."""
    total_usd: float = msgspec.field(name="totalUSD", default=0.0)
    """What the pool has cost in it."""
    team_usd: dict[str, float] = msgspec.field(name="teamUSD", default_factory=dict)
    """The same, by team."""
    settled_usd: dict[str, float] = msgspec.field(name="settledUSD", default_factory=dict)
    """By team, the part that deleted claims make up."""
    settled_claims: tuple[str, ...] = ()
    """The UIDs of those among them that still exist, so that none is counted twice."""


class PoolStatus(Wire):
    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    conditions: tuple[Condition, ...] = ()
    """The latest observations of its state."""
    node_name: str = ""
    """The virtual node that its pods are bound to."""
    placed: dict[str, int] = {}
    """How many bound instances it has, by provider."""
    hourly_usd: float = msgspec.field(name="hourlyUSD", default=0.0)
    """What it costs for an hour at present."""
    blocks: tuple[Block, ...] = ()
    """The offers that are left alone for now, after a refusal."""
    offers: tuple[ListedOffer, ...] = ()
    """What its providers sell, cheapest first."""
    orphans: tuple[Orphan, ...] = ()
    """This installation's instances that no claim accounts for."""
    spending: Spending | None = None
    """Kept while the pool or one of its teams has a monthly budget."""


class NodePool(Object):
    """Where pods may be rented in a cloud, by whom, and for how much."""

    spec: Annotated[
        PoolSpec,
        rule(
            "!has(self.strategy) || self.strategy != 'Weighted' || self.providers.all(p, has(p.weight))",
            "strategy Weighted needs a weight on every provider",
        ),
    ]
    status: PoolStatus = msgspec.field(default_factory=PoolStatus)


NODE_POOLS = Kind(API, "NodePool", "nodepools", NodePool)
NODE_POOL_DEFINITION = CustomKind(
    NODE_POOLS,
    (
        Column("Strategy", ".spec.strategy"),
        Column("USD/h", ".status.hourlyUSD", "number"),
        Column("Budget", ".spec.budget.maxHourlyUSD", "number"),
        *READY_COLUMNS,
    ),
    ("np",),
)
