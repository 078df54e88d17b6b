"""Chooses as few racks as will hold some work, by arrays. Gangs and bookings both use it.

It takes the narrowest domain that holds all of the work, and of those the one that is filled most tightly.
Inside that it takes the roomiest children first, and for the last the tightest that holds the rest.
"""

import numpy as np

from moorage.ledger.ledger import LedgerView
from moorage.placement.model.columns import Columns, Counts, Mask, Scores
from moorage.placement.model.topology import Levels

ROUNDING = 1e-6
"""Room may be in fractions, which do not add up exactly."""

_MOST_COMPARED = 16


def compact_region(
    columns: Columns, view: LedgerView, levels: Levels, room: Scores, wanted: float, near: Mask | None = None
) -> Mask | None:
    """The hosts of the chosen domains, or None if the labelled hosts have too little `room` for all.

    A domain that holds all and has a host that is `near` wins over any that is only tighter.
    """
    codes = [columns.paths(view, levels[: depth + 1]).codes for depth in range(len(levels))]
    room = room * (codes[-1] != 0)
    rows = np.flatnonzero(room > 0)
    if room.sum() + ROUNDING < wanted:
        return None
    tree = _Tree([level[rows] for level in codes], room[rows])
    everywhere = np.arange(len(rows))
    for hosts in ([near] if near is not None and near.any() else []) + [None]:
        for depth in reversed(range(len(levels))):
            among = (
                everywhere if hosts is None else everywhere[np.isin(tree.codes[depth], codes[depth][hosts])]
            )
            if (chosen := tree.in_one_domain(among, depth, wanted)) is not None:
                return np.isin(codes[-1], chosen)
    return np.isin(codes[-1], tree.spread(everywhere, 0, wanted))


class _Tree:
    """Of the hosts that have room. Its methods return the codes of domains at the last level."""

    def __init__(self, codes: list[Counts], room: Scores) -> None:
        self.codes = codes
        self._room = room

    def in_one_domain(self, among: Counts, depth: int, wanted: float) -> list[int] | None:
        sums = self._sums(among, depth)
        holding = np.flatnonzero(sums + ROUNDING >= wanted)
        if not len(holding):
            return None
        tightest: list[int] = holding[np.argsort(sums[holding], kind="stable")].tolist()
        if depth == len(self.codes) - 1:
            return tightest[:1]
        # The tightest is often the most broken up, so the roomiest are compared too.
        compared = dict.fromkeys(tightest[:_MOST_COMPARED] + tightest[-_MOST_COMPARED:])
        return min(
            (self.spread(self._inside(among, depth, one), depth + 1, wanted) for one in compared), key=len
        )

    def spread(self, among: Counts, depth: int, wanted: float) -> list[int]:
        sums = self._sums(among, depth)
        order = np.argsort(-sums, kind="stable")
        whole = int(np.searchsorted(np.cumsum(sums[order]) + ROUNDING, wanted))
        is_taken = np.isin(self.codes[depth][among], order[:whole])
        rest = self.in_one_domain(among[~is_taken], depth, wanted - sums[order[:whole]].sum())
        return [*np.unique(self.codes[-1][among[is_taken]]).tolist(), *(rest or ())]

    def _sums(self, among: Counts, depth: int) -> Scores:
        return np.asarray(np.bincount(self.codes[depth][among], self._room[among]), np.float64)

    def _inside(self, among: Counts, depth: int, domain: int) -> Counts:
        return np.asarray(among[self.codes[depth][among] == domain])
