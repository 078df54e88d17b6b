"""The Team kind, and the record of what the teams used on one day."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta

from moorage.api.crd import Column, CustomKind
from moorage.api.durations import Duration
from moorage.api.fields import READY_COLUMNS, PlainStatus, Time
from moorage.api.meta import API, Condition, Kind, Object, Wire

NamespaceName = Annotated[str, Meta(max_length=63, pattern="^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]
Gpus = Annotated[float, Meta(ge=0, le=1_000_000)]


class Period(StrEnum):
    """Of the calendar, in UTC. A week starts on Monday."""

    DAY = "day"
    WEEK = "week"
    MONTH = "month"


class TeamLimit(Wire):
    gpus: Annotated[Gpus | None, Meta(description="Of all models together. A share is a fraction.")] = None
    models: Annotated[
        dict[str, Gpus], Meta(max_length=64, description="By a whole word of the model's name, such as H100.")
    ] = {}


class TeamQuota(Wire):
    gpus: Annotated[
        Gpus | None, Meta(description="Of all models together. Without it, only the named models are owed.")
    ] = None
    models: Annotated[
        dict[str, Gpus], Meta(max_length=64, description="How many of those may be of a model, such as H100.")
    ] = {}


class TeamBudget(Wire):
    gpu_hours: Annotated[float, Meta(ge=0, le=1e9, description="Once these are used, new GPU pods wait.")]
    period: Period = Period.MONTH
    """The calendar period that they are for, in UTC."""


class SelfBooking(Wire):
    horizon: Annotated[Duration, Meta(description="How far from now a Booking may end, such as 14d.")]


class TeamSpec(Wire):
    namespaces: Annotated[
        tuple[NamespaceName, ...], Meta(max_length=1024, description="Their pods are this team's.")
    ] = ()
    weight: Annotated[float, Meta(gt=0, le=1_000_000, description="Its share among teams that wait.")] = 1
    limit: TeamLimit | None = None
    """The most GPUs that it may hold at once."""
    budget: TeamBudget | None = None
    """The most GPU-hours that it may use in a period."""
    parent: Annotated[
        str, Meta(max_length=253, description="The Team above it. A Team with children has no namespaces.")
    ] = ""
    quota: Annotated[TeamQuota | None, Meta(description="Owed on demand, and lent while it is idle.")] = None
    min_runtime: Annotated[
        Duration | None,
        Meta(
            description="How long its borrowers run before they are reclaimed. Default: its parent's, or 0."
        ),
    ] = None
    preempt_within_team: Annotated[
        bool | None,
        Meta(description="Whether its urgent work displaces its own lower work. Default: only with a quota."),
    ] = None
    self_booking: Annotated[
        SelfBooking | None, Meta(description="Lets its namespaces book GPUs out of its quota, by Bookings.")
    ] = None


class BudgetUse(Wire):
    used_gpu_hours: float
    """What it has used in this period."""
    period: Period
    """The period that is counted."""
    period_end: datetime
    """When the count starts again."""


class PastUse(Wire):
    gpus: Annotated[float, Meta(ge=0, le=1e9, description="What it has borrowed, as a decaying average.")]
    at: Time
    """When that average was taken."""


class TeamStatus(Wire):
    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    conditions: tuple[Condition, ...] = ()
    """The latest observations of its state."""
    gpus: Annotated[float | None, Meta(description="What its pods hold now.")] = None
    budget: BudgetUse | None = None
    """How much of its budget is used."""
    past_use: PastUse | None = None
    """What it has borrowed lately, which lowers its share."""


class Team(Object):
    """Namespaces that share a quota, a limit, a budget and a weight."""

    spec: TeamSpec = msgspec.field(default_factory=TeamSpec)
    status: TeamStatus = msgspec.field(default_factory=TeamStatus)


TEAMS = Kind(API, "Team", "teams", Team)
TEAM_DEFINITION = CustomKind(
    TEAMS,
    (
        Column("Namespaces", ".spec.namespaces"),
        Column("Weight", ".spec.weight", "number"),
        Column("GPUs", ".status.gpus", "number"),
        Column("Limit", ".spec.limit.gpus", "number"),
        *READY_COLUMNS,
        Column("Parent", ".spec.parent"),
        Column("Quota", ".spec.quota.gpus", "number"),
    ),
)


class Used(Wire):
    gpu_hours: float = 0.0
    """The hours for which its pods held GPUs. A share is a fraction."""
    idle_committed_hours: float = 0.0
    """The GPU-hours that were promised to it and not used."""
    cloud_usd: float = msgspec.field(name="cloudUSD", default=0.0)
    """What its cloud instances cost."""

    def plus(self, other: "Used", times: float = 1.0) -> "Used":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Used(*(own + more * times for own, more in pairs))


class UsageSpec(Wire):
    through: Annotated[Time, Meta(description="Everything up to this moment is counted.")]
    teams: dict[str, Used] = {}
    """What each team used, by name."""


class UsageRecord(Object):
    """Named for its day, as in 2027-01-07."""

    spec: UsageSpec
    status: PlainStatus = msgspec.field(default_factory=PlainStatus)


USAGE_RECORDS = Kind(API, "UsageRecord", "usagerecords", UsageRecord)
USAGE_DEFINITION = CustomKind(
    USAGE_RECORDS,
    (Column("Through", ".spec.through"),),
    rules=(
        ("self.metadata.name.matches('^2[0-9]{3}-[01][0-9]-[0-3][0-9]$')", "name it for a day: 2027-01-07"),
    ),
)
