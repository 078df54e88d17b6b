"""Whose view is built: the whole fleet's, or one team's."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from moorage.runtime.audience import Audience
from moorage.runtime.runtime import Runtime

_NAME = r"[a-z0-9](?:[-.a-z0-9]*[a-z0-9])?"
_TEAM = re.compile(rf"\b(?P<words>[Tt]eam|teams outside|teams under) (?P<name>{_NAME})")
_TWO_TEAMS = re.compile(rf"is in the teams {_NAME}(?: and {_NAME})+")
_CYCLE = re.compile(rf"(?<=its parents go round): {_NAME}(?: > {_NAME})+")


@dataclass(frozen=True)
class _TeamAudience(Audience):
    """A message about a team's own pod may name the teams above it, or one that claims its namespace too."""

    shown_teams: frozenset[str] = frozenset()

    def conceal(self, text: str) -> str:
        text = _TWO_TEAMS.sub("is in more than one team", super().conceal(text))
        return _TEAM.sub(self._without_name, _CYCLE.sub("", text))

    def _without_name(self, found: re.Match[str]) -> str:
        assert self._runtime is not None
        teams = self._runtime.ledger.teams
        name = found["name"]
        if name in self.shown_teams or name not in teams:
            return found[0]
        nameless = "a parent team" if name in teams.tree.line(self.team) else "another team"
        if found["words"] == "Team":
            return nameless.capitalize()
        return nameless if found["words"] == "team" else f"{found['words']} {nameless}"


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
        return cls(_TeamAudience(teams[0], frozenset(namespaces), runtime, shown), shown, is_administrator)

    @property
    def team(self) -> str:
        """Empty for the fleet."""
        return self.audience.team

    def sees_team(self, team: str) -> bool:
        return self.audience.is_everyone or team in self.teams


FLEET = Scope(Audience.everyone(), is_administrator=True)
