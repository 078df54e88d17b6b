"""How each team stands, which decides whose work goes first.

With no quotas, that is priority, and then what the team holds for its weight. With quotas, teams that are
under theirs go first. The others are compared down the tree, by what they borrow for their weight.
"""

from typing import NamedTuple

from moorage.ledger.allowances import MICRO
from moorage.ledger.ledger import Change, Ledger
from moorage.placement.queue.waiting import Position, Rank


class Changed(NamedTuple):
    teams: set[str]
    """With those above them."""
    namespaces: set[str]
    """Of the teams whose own pods have changed."""


class Shares:
    def __init__(self, ledger: Ledger) -> None:
        self.changes = 0
        self.teams = ledger.teams
        self._ledger = ledger
        self._standings: dict[str, float] = {}
        self._changed: set[str] | None = set()
        """Teams that hold more or less than they did. None stands for all."""
        ledger.listeners.append(self._on_change)
        ledger.teams.listeners.append(self._on_teams)
        ledger.teams.past_use_listeners.append(self._on_team)

    def standing(self, team: str) -> float:
        """Among siblings the least goes first. It is below 0 for a team that is under its quota."""
        if team not in self._standings:
            self._standings[team] = self._work_out(team)
        return self._standings[team]

    def urgency(self, namespace: str, negated_priority: int) -> int:
        """What counts before any standing."""
        if not self.teams.tree.has_quotas:
            return negated_priority
        return int(self.standing(self.teams.payer(namespace)) >= 0)

    def position(self, namespace: str, rank: Rank) -> Position:
        is_whole, negated_priority, since, _ = rank
        standings = tuple(map(self.standing, reversed(self.teams.line_of(namespace))))
        return is_whole, self.urgency(namespace, negated_priority), standings, negated_priority, since

    def pop_changed(self) -> Changed | None:
        """Those whose standing may differ from what it was at the last call. None stands for all."""
        changed = self._changed
        self._changed = set()
        if changed is None:
            return None
        teams = self.teams
        return Changed(
            {above for team in changed for above in teams.tree.line(team)},
            {namespace for team in changed for namespace in teams.namespaces(team)},
        )

    def _work_out(self, team: str) -> float:
        teams = self.teams
        held = sum(self._ledger.held_by(team).values())
        quota = teams.tree.quota(team).total
        if held < quota:
            return held / quota - 1
        past_use = teams.past_use(team) if teams.tree.has_quotas else 0
        # Judging a team halfway through its next card favours neither small weights nor large.
        return (held - quota + past_use + MICRO / 2) / teams.allowance(team).weight

    def _on_change(self, change: Change) -> None:
        claim = change.new or change.old
        if claim and claim.pod_info:
            self._on_team(self.teams.payer(claim.pod_info.namespace))
        elif claim is None and change.host:
            self._on_host(change.host)

    def _on_host(self, host: str) -> None:
        """A share of a card counts by the size of that card."""
        host_state = self._ledger.host_state(host)
        claims = host_state.claims.values() if host_state else ()
        for namespace in {claim.pod_info.namespace for claim in claims if claim.pod_info}:
            self._on_team(self.teams.payer(namespace))

    def _on_team(self, team: str) -> None:
        self.changes += 1
        for above in self.teams.tree.line(team):
            self._standings.pop(above, None)
        if self._changed is not None:
            self._changed.add(team)

    def _on_teams(self) -> None:
        self.changes += 1
        self._standings.clear()
        self._changed = None
