"""The teams' standings as arrays, by which the table of unschedulable work is put in the queue's order."""

import math

import numpy as np
from numpy.typing import NDArray

from moorage.ledger.team_tree import MOST_LEVELS
from moorage.placement.queue.numbers import Numbers
from moorage.placement.queue.shares import Changed, Shares

_NO_TEAM = 0
"""Fills the levels below a short line, and comes before any standing, as a shorter tuple does."""


class StandingArrays:
    """Namespaces go by the numbers that the table gives them."""

    def __init__(self, shares: Shares) -> None:
        self.levels = 1
        self._shares = shares
        self._teams = Numbers()
        self._teams.take(None)
        self._standings = np.full(1, -math.inf)
        self._lines = np.zeros((0, MOST_LEVELS), np.int64)
        """By namespace, the teams above it from the top down."""
        self._own_team = np.zeros(0, np.int64)
        self._namespaces: dict[str, int] = {}

    def add(self, namespace: str, number: int) -> None:
        line = self._shares.teams.line_of(namespace)
        teams = [self._teams.take(team) for team in reversed(line)]
        if number >= len(self._lines):
            self._lines = np.pad(self._lines, ((0, number + 1), (0, 0)))
            self._own_team = np.pad(self._own_team, (0, number + 1))
        if (highest := max(teams, default=0)) >= len(self._standings):
            self._standings = np.pad(self._standings, (0, highest + 1))
        self._namespaces[namespace] = number
        self._lines[number] = teams + [_NO_TEAM] * (MOST_LEVELS - len(teams))
        self._own_team[number] = teams[-1] if teams else _NO_TEAM
        self.levels = max(self.levels, len(teams))
        for team in line:
            self._read(team)

    def remove(self, namespace: str) -> None:
        for team in self._lines[self._namespaces.pop(namespace)].tolist():
            if team != _NO_TEAM:
                self._teams.give_back(team)

    def update(self, changed: Changed | None) -> None:
        """With None, the tree itself may have changed."""
        if changed is not None:
            for team in changed.teams:
                self._read(team)
            return
        for namespace, number in list(self._namespaces.items()):
            self.remove(namespace)
            self.add(namespace, number)

    def at_level(self, level: int, namespaces: NDArray[np.int64]) -> NDArray[np.float64]:
        return self._standings.take(self._lines[:, level].take(namespaces))

    def has_used_its_quota(self, namespaces: NDArray[np.int64]) -> NDArray[np.bool_]:
        own = self._own_team.take(namespaces)
        return np.asarray((self._standings.take(own) >= 0) | (own == _NO_TEAM))

    def _read(self, team: str) -> None:
        if team in self._teams.of:
            self._standings[self._teams.of[team]] = self._shares.standing(team)
