"""Which namespace's work comes first.

Each team knows the first among its children, so a change in one namespace touches only the teams above it.
"""

import heapq

from moorage.placement.queue.shares import Shares
from moorage.placement.queue.waiting import Position, Rank

Front = tuple[Position, str]
"""A namespace and the position of its first work, with the standings of only the teams passed so far."""

_TOP = ""


class _Siblings:
    """A heap whose entries can be replaced."""

    def __init__(self) -> None:
        self._fronts: dict[str, Front] = {}
        self._heap: list[tuple[Front, str]] = []

    def put(self, name: str, front: Front | None) -> None:
        if front is None:
            self._fronts.pop(name, None)
        elif front != self._fronts.get(name):
            self._fronts[name] = front
            heapq.heappush(self._heap, (front, name))
            if len(self._heap) > 2 * len(self._fronts) + 16:
                self._heap = sorted((front, name) for name, front in self._fronts.items())

    def first(self) -> Front | None:
        while self._heap:
            front, name = self._heap[0]
            if self._fronts.get(name) == front:
                return front
            heapq.heappop(self._heap)
        return None


class Fronts:
    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._below: dict[str, _Siblings] = {_TOP: _Siblings()}
        self._ranks: dict[str, Rank] = {}

    def first(self) -> str | None:
        front = self._below[_TOP].first()
        return front[1] if front else None

    def rank_of(self, namespace: str) -> Rank | None:
        return self._ranks.get(namespace)

    def put(self, namespace: str, rank: Rank | None) -> None:
        """`rank` is that of its first work, if it has any. Call it too when its team's standing changes."""
        front: Front | None = None
        if rank is None:
            self._ranks.pop(namespace, None)
        else:
            self._ranks[namespace] = rank
            is_whole, negated_priority, since, _ = rank
            urgency = self._shares.urgency(namespace, negated_priority)
            front = (is_whole, urgency, (), negated_priority, since), namespace
        # No Team's name has a colon.
        self._pass_up(f":{namespace}", front, self._shares.teams.line_of(namespace))

    def restand(self, team: str) -> None:
        """For a team whose standing has changed."""
        if siblings := self._below.get(team):
            front = self._with_standing(team, siblings.first())
            self._pass_up(team, front, self._shares.teams.tree.line(team)[1:])

    def _pass_up(self, name: str, front: Front | None, line: tuple[str, ...]) -> None:
        for team in line:
            if team not in self._below:
                self._below[team] = _Siblings()
            self._below[team].put(name, front)
            name = team
            front = self._with_standing(team, self._below[team].first())
            if front is None:
                del self._below[team]
        self._below[_TOP].put(name, front)

    def _with_standing(self, team: str, front: Front | None) -> Front | None:
        if front is None:
            return None
        (is_whole, urgency, standings, negated_priority, since), namespace = front
        standings = (self._shares.standing(team), *standings)
        return (is_whole, urgency, standings, negated_priority, since), namespace
