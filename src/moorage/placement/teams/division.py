"""How siblings divide what their parent has. All amounts are in millionths of a GPU.

Each first gets its quota, as far as it wants it. The rest is poured out until every team that wants more has
the same for each unit of its weight. What a team has borrowed of late counts as poured already.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Claimant(NamedTuple):
    demand: int
    quota: int
    weight: float
    past_use: int = 0

    @property
    def owed(self) -> int:
        return min(self.quota, self.demand)

    @property
    def wants_more(self) -> int:
        return self.demand - self.owed

    def extra_at(self, level: float) -> int:
        return round(min(max(level * self.weight - self.past_use, 0), self.wants_more))


def divide(total: int, claimants: Sequence[Claimant]) -> list[int]:
    """Quotas that add up to more than `total` are not scaled down. There is then nothing left to divide."""
    rest = total - sum(claimant.owed for claimant in claimants)
    level = _level(rest, [claimant for claimant in claimants if claimant.wants_more]) if rest > 0 else 0
    return [claimant.owed + claimant.extra_at(level) for claimant in claimants]


def _level(rest: int, claimants: Sequence[Claimant]) -> float:
    """The amount for each unit of weight at which `rest` is used up."""
    if sum(claimant.wants_more for claimant in claimants) <= rest:
        return math.inf
    # Each begins to receive at one level, and has had enough at another.
    turns = [(one.past_use / one.weight, one.weight) for one in claimants]
    turns += [((one.past_use + one.wants_more) / one.weight, -one.weight) for one in claimants]
    level = poured = receiving_weight = 0.0
    for next_level, change in sorted(turns):
        more = (next_level - level) * receiving_weight
        if poured + more >= rest:
            return level + (rest - poured) / receiving_weight
        poured += more
        level = next_level
        receiving_weight += change
    return level
