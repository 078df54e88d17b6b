"""Who reads an answer or a message, and so which names it may hold.

Messages are written in full, for an administrator. One that a team can read passes through `conceal`, which
knows the ways in which they name somebody: `NAMESPACE/NAME`, `slot NAME` and `team NAME`.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from moorage.placement.sources.pods import slot_id

if TYPE_CHECKING:
    from moorage.runtime.runtime import Runtime

OTHERS_WORK = "another team's work"
OTHERS_SLOT = "slot of another team"

_NAME = r"[a-z0-9](?:[-.a-z0-9]*[a-z0-9])?"
_WORK = re.compile(
    r"(?<![-./\w])(?:(?:Pod|PodGroup|ResourceClaim|pod|gang) )?"
    rf"(?P<namespace>{_NAME})/{_NAME}(?:/{_NAME})*(?: of team (?:namespace/)?{_NAME})?"
)
_SLOT = re.compile(rf"\bslot (?P<name>{_NAME})(?: of commitment {_NAME})?")
_UNREADABLE_SLOT = re.compile(rf"\bReservation {_NAME}(?=: )")
"""Nobody can tell whose it is."""
_TEAM = re.compile(rf"\b(?P<words>[Tt]eam|teams outside|teams under) (?P<name>{_NAME})")
_TWO_TEAMS = re.compile(rf"is in the teams {_NAME}(?: and {_NAME})+")
_CYCLE = re.compile(rf"(?<=its parents go round): {_NAME}(?: > {_NAME})+")
_REPEATED = re.compile(rf"{OTHERS_WORK}(?:, {OTHERS_WORK})+")


@dataclass(frozen=True)
class Audience:
    team: str = ""
    namespaces: frozenset[str] = frozenset()
    """Those whose objects it may be shown."""
    teams: frozenset[str] = frozenset()
    """Those whose names it may be shown: `team` and, in a view of a parent team, those below it."""
    _runtime: "Runtime | None" = None

    @classmethod
    def everyone(cls) -> "Audience":
        """An administrator, from whom nothing is kept."""
        return cls()

    @classmethod
    def of_namespace(cls, runtime: "Runtime", namespace: str) -> "Audience":
        return cls.of_teams(runtime, [runtime.ledger.teams.payer(namespace)], [namespace])

    @classmethod
    def of_teams(cls, runtime: "Runtime", teams: Sequence[str], namespaces: Iterable[str]) -> "Audience":
        """The first of the teams is its own."""
        return cls(teams[0], frozenset(namespaces), frozenset(teams), runtime)

    @property
    def is_everyone(self) -> bool:
        return self._runtime is None

    def sees(self, namespace: str) -> bool:
        return self.is_everyone or namespace in self.namespaces

    def sees_team(self, team: str) -> bool:
        return self.is_everyone or team in self.teams

    def conceal(self, text: str) -> str:
        """The text, without the names of other teams, their work or their bookings."""
        runtime = self._runtime
        if runtime is None:
            return text
        text = _WORK.sub(partial(self._work, runtime), text)
        text = _REPEATED.sub(OTHERS_WORK, text)
        text = _SLOT.sub(partial(self._slot, runtime), text)
        text = _UNREADABLE_SLOT.sub("a Reservation", text)
        text = _TWO_TEAMS.sub("is in more than one team", text)
        text = _CYCLE.sub("", text)
        return _TEAM.sub(partial(self._team, runtime), text)

    def _work(self, runtime: "Runtime", found: re.Match[str]) -> str:
        namespace = found["namespace"]
        # `8/8` and `nvidia.com/gpu` have the same shape.
        if namespace not in runtime.engine.listers.namespace_labels:
            return found[0]
        return found[0] if self.sees_team(runtime.ledger.teams.payer(namespace)) else OTHERS_WORK

    def _slot(self, runtime: "Runtime", found: re.Match[str]) -> str:
        claim = runtime.ledger.claim(slot_id(found["name"]))
        return OTHERS_SLOT if claim and not self.sees_team(claim.team) else found[0]

    def _team(self, runtime: "Runtime", found: re.Match[str]) -> str:
        teams = runtime.ledger.teams
        name = found["name"]
        if self.sees_team(name) or name not in teams:
            return found[0]
        nameless = "a parent team" if name in teams.tree.line(self.team) else "another team"
        if found["words"] == "Team":
            return nameless.capitalize()
        return nameless if found["words"] == "team" else f"{found['words']} {nameless}"
