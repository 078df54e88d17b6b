"""The Team kind."""

from typing import Annotated

import msgspec
from msgspec import Meta

from moorage.api.crd import Column, CustomKind
from moorage.api.meta import GROUP, VERSION, Condition, Kind, Object, Wire

NamespaceName = Annotated[str, Meta(max_length=63, pattern="^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]


class TeamLimit(Wire):
    gpus: Annotated[float, Meta(ge=0, le=1_000_000)] | None = None


class TeamSpec(Wire):
    namespaces: Annotated[
        tuple[NamespaceName, ...], Meta(max_length=1024, description="Their pods are this team's.")
    ] = ()
    weight: Annotated[float, Meta(gt=0, le=1_000_000)] = 1
    limit: TeamLimit | None = None


class TeamStatus(Wire):
    observed_generation: int = 0
    conditions: tuple[Condition, ...] = ()


class Team(Object):
    spec: TeamSpec = msgspec.field(default_factory=TeamSpec)
    status: TeamStatus = msgspec.field(default_factory=TeamStatus)


TEAMS = Kind(f"{GROUP}/{VERSION}", "Team", "teams", Team)
TEAM_DEFINITION = CustomKind(
    TEAMS,
    (
        Column("Namespaces", ".spec.namespaces"),
        Column("Ready", '.status.conditions[?(@.type=="Ready")].status'),
    ),
)
