"""The states of all cards, for the metrics, the dashboard and `moorage status`.

It listens to nothing. When asked, it compares the ledger's generations with those that it last saw, and
counts again only the hosts that differ, with a pause after each.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from moorage.containment import Listeners
from moorage.ledger.card_states import LENDABLE, WHOLE, StateSplit, card_states, lendable, overbooked_cards
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import Ledger
from moorage.placement.model.pausable import Steps

K = TypeVar("K")


class CardCount(NamedTuple):
    """One card, or a sum of cards."""

    split: StateSplit = StateSplit()
    lendable: int = 0
    """The part of `split.committed` in which a borrower could start."""
    whole_free: int = 0
    """How many of the cards are wholly free."""

    @property
    def cards(self) -> int:
        return sum(self.split) // WHOLE

    @property
    def states(self) -> list[str]:
        """Those in which any part of it is."""
        found = [state for state, part in self.split._asdict().items() if part]
        return [*found, LENDABLE] if self.lendable else found

    def plus(self, other: "CardCount", times: int = 1) -> "CardCount":
        pairs = zip(self.split, other.split, strict=True)
        return CardCount(
            StateSplit(*(own + times * more for own, more in pairs)),
            self.lendable + times * other.lendable,
            self.whole_free + times * other.whole_free,
        )


class HostCards(NamedTuple):
    """One host's cards."""

    name: str
    labels: Mapping[str, str]
    by_model: dict[str, CardCount]
    overbooked: int


class CardStatistics:
    def __init__(self, ledger: Ledger) -> None:
        self.hosts: dict[int, HostCards] = {}
        """By the ledger's row: each host that has cards, or whose cards cannot be read."""
        self.overbooked = 0
        self.listeners = Listeners[[HostCards | None, HostCards | None]]()
        """Told what a row held before and holds now, whenever it is counted again."""
        self._ledger = ledger
        self._generations = np.zeros(0, np.int64)
        self._by_model: dict[str, CardCount] = {}

    def models(self) -> list[tuple[str, CardCount]]:
        return sorted(self._by_model.items())

    def fleet(self) -> CardCount:
        return total(self._by_model.values())

    def refresh(self) -> Steps[None]:
        """Several may run at once: each step leaves the sums equal to the tallies."""
        ledger = self._ledger
        self._generations = np.pad(self._generations, (0, len(ledger.generations) - len(self._generations)))
        for row in np.flatnonzero(self._generations != ledger.generations).tolist():
            host_state = ledger.at(row)
            if self._generations[row] != host_state.generation:
                self._generations[row] = host_state.generation
                self._count_again(row, host_state)
            yield

    def _count_again(self, row: int, host_state: HostState) -> None:
        old = self.hosts.pop(row, None)
        if old:
            self._count(old, -1)
        if has_cards(host_state):
            self.hosts[row] = _tally(host_state, self._ledger.now)
            self._count(self.hosts[row], 1)
        self.listeners.notify(old, self.hosts.get(row))

    def _count(self, tally: HostCards, sign: int) -> None:
        self.overbooked += sign * tally.overbooked
        for model, count in tally.by_model.items():
            add_count(self._by_model, model, count, sign)


def has_cards(host_state: HostState) -> bool:
    """Or may have, since its cards cannot be read."""
    return host_state.known and bool(host_state.host.cards or host_state.host.card_fault)


def count_cards(host_state: HostState, now: float) -> list[CardCount]:
    """For each card in order. Every figure that Moorage gives for a state is a sum of these."""
    splits = card_states(host_state, now)
    return [
        CardCount(split, offered, int(split.free == WHOLE))
        for split, offered in zip(splits, lendable(host_state, splits, now), strict=True)
    ]


def total(counts: Iterable[CardCount]) -> CardCount:
    listed = list(counts)
    split = StateSplit(*map(sum, zip(*(count.split for count in listed), strict=True)))
    return CardCount(split, sum(one.lendable for one in listed), sum(one.whole_free for one in listed))


def add_count(sums: dict[K, CardCount], key: K, count: CardCount, sign: int = 1) -> None:
    """A sum that comes to nothing is left out."""
    after = sums.pop(key, CardCount()).plus(count, sign)
    if after.cards:
        sums[key] = after


def _tally(host_state: HostState, now: float) -> HostCards:
    host = host_state.host
    counts: dict[str, list[CardCount]] = {}
    for card, count in zip(host.cards, count_cards(host_state, now), strict=True):
        counts.setdefault(card.model, []).append(count)
    by_model = {model: total(parts) for model, parts in counts.items()}
    return HostCards(host.name, host.labels, by_model, overbooked_cards(host_state, now))
