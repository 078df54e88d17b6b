"""What each team has booked, in slots that have begun, and how much of that its own pods leave idle."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from moorage.ledger.allowances import summed
from moorage.ledger.amounts import Amounts
from moorage.ledger.host_state import HostState
from moorage.ledger.tally import TeamTotals, by_model
from moorage.ledger.teams import Teams


class Booked(NamedTuple):
    """In millionths of a GPU, by model."""

    cards: dict[str, int]
    idle: dict[str, int]


def booked_on(host_state: HostState, slot_group: str, now: float) -> Booked:
    held = Amounts.sum(hold.amounts for hold in host_state.begun(slot_group, now))
    used = held.beyond(host_state.idle(slot_group, now))
    cards = by_model(host_state.host, held)
    return Booked(cards, summed([cards], less=[by_model(host_state.host, used)]))


class BookingTotals:
    """A host that has changed is read again when a total is next asked for."""

    def __init__(
        self, teams: Teams, host_state: Callable[[str], HostState | None], now: Callable[[], float]
    ) -> None:
        self._host_state = host_state
        self._now = now
        self._cards = TeamTotals(teams, lambda team: teams.tree.line(team))
        self._idle = TeamTotals(teams, lambda team: teams.tree.line(team))
        self._on_host: dict[str, list[tuple[str, Booked]]] = {}
        self._changed: set[str] = set()

    def note_change(self, host_state: HostState) -> None:
        name = host_state.host.name
        if host_state.has_holds or name in self._on_host:
            self._changed.add(name)

    def cards(self, team: str) -> Mapping[str, int]:
        self._read_changed()
        return self._cards.of(team)

    def idle(self, team: str) -> Mapping[str, int]:
        self._read_changed()
        return self._idle.of(team)

    def own_idle(self, team: str) -> int:
        """Of all models, and without the teams below it."""
        self._read_changed()
        return sum(self._idle.by_holder.get(team, {}).values())

    def idle_by_team(self) -> dict[str, int]:
        self._read_changed()
        return {team: self.own_idle(team) for team in self._idle.by_holder}

    def _read_changed(self) -> None:
        while self._changed:
            name = self._changed.pop()
            self._count(self._on_host.pop(name, []), -1)
            host_state = self._host_state(name)
            if host_state and (found := self._read(host_state)):
                self._on_host[name] = found
                self._count(found, 1)

    def _read(self, host_state: HostState) -> list[tuple[str, Booked]]:
        teams = {claim.slot_group: claim.team for claim in host_state.claims.values() if claim.slot_group}
        return [(team, booked_on(host_state, group, self._now())) for group, team in teams.items()]

    def _count(self, found: list[tuple[str, Booked]], sign: int) -> None:
        for team, booked in found:
            self._cards.add(team, booked.cards, sign)
            self._idle.add(team, booked.idle, sign)
