"""Whose view is built: the whole fleet's, or one team's."""

from collections.abc import Iterable
from dataclasses import dataclass

from moorage.runtime.audience import Audience
from moorage.runtime.runtime import Runtime


@dataclass(frozen=True)
class Scope:
    audience: Audience
    teams: frozenset[str] = frozenset()
    """Those whose names a team's view may hold."""
    is_administrator: bool = False
    """Whether the viewer may choose another scope."""

    @classmethod
    def of_namespace(cls, runtime: Runtime, namespace: str) -> "Scope":
        """Its team's. A namespace that is in no team, or in two, stands alone."""
        team = runtime.ledger.teams.payer(namespace)
        namespaces = {namespace, *runtime.ledger.teams.namespaces(team)}
        return cls._of(runtime, [team], namespaces, is_administrator=False)

    @classmethod
    def chosen_by_administrator(cls, runtime: Runtime, team: str) -> "Scope":
        """That team's, with the teams below it; or the fleet's if there is no such team."""
        teams = runtime.ledger.teams
        if team not in teams and not teams.namespaces(team):
            return FLEET
        subtree = list(teams.tree.subtree(team))
        return cls._of(runtime, subtree, teams.namespaces_under(team), is_administrator=True)

    @classmethod
    def _of(
        cls, runtime: Runtime, teams: list[str], namespaces: Iterable[str], *, is_administrator: bool
    ) -> "Scope":
        """The first of the teams is the view's own."""
        shown = frozenset(teams)
        return cls(Audience(teams[0], frozenset(namespaces), runtime, shown), shown, is_administrator)

    @property
    def team(self) -> str:
        """Empty for the fleet."""
        return self.audience.team

    def sees_team(self, team: str) -> bool:
        return self.audience.is_everyone or team in self.teams


FLEET = Scope(Audience.everyone(), is_administrator=True)
