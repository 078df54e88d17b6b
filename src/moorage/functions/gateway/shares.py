"""A limit that teams share. One team may fill it, and each of the others still has a part of its own."""

from collections import defaultdict

_OWN_PART = 1 / 16
_RESERVE = 1 / 2


class SharedLimit:
    def __init__(self, limit: int, least_part: int = 1) -> None:
        """Past `limit`, a team that holds little draws on a reserve, which is half as large again."""
        self._limit = limit
        self._own_part = max(limit * _OWN_PART, min(least_part, limit * _RESERVE))
        self._by_team: dict[str, int] = defaultdict(int)
        self.total = 0

    def allows(self, team: str, more: int) -> bool:
        total = self.total + more
        if total <= self._limit:
            return True
        return self._by_team[team] + more <= self._own_part and total <= self._limit * (1 + _RESERVE)

    def add(self, team: str, amount: int) -> None:
        """A negative amount gives room back."""
        self.total += amount
        self._by_team[team] += amount
