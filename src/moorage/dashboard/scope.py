"""Whose view is built: the whole fleet's, or one team's."""

from dataclasses import dataclass

from moorage.runtime.audience import Audience
from moorage.runtime.runtime import Runtime


@dataclass(frozen=True)
class Scope:
    audience: Audience
    is_administrator: bool = False
    """Whether the viewer may choose another scope."""

    @classmethod
    def of_namespace(cls, runtime: Runtime, namespace: str) -> "Scope":
        """Its team's. A namespace that is in no team, or in two, stands alone."""
        team = runtime.ledger.teams.payer(namespace)
        namespaces = {namespace, *runtime.ledger.teams.namespaces(team)}
        return cls(Audience.of_teams(runtime, [team], namespaces))

    @classmethod
    def chosen_by_administrator(cls, runtime: Runtime, team: str) -> "Scope":
        """That team's, with the teams below it; or the fleet's if there is no such team."""
        teams = runtime.ledger.teams
        if team not in teams and not teams.namespaces(team):
            return FLEET
        subtree = list(teams.tree.subtree(team))
        return cls(Audience.of_teams(runtime, subtree, teams.namespaces_under(team)), is_administrator=True)

    @property
    def team(self) -> str:
        """Empty for the fleet."""
        return self.audience.team


FLEET = Scope(Audience.everyone(), is_administrator=True)
