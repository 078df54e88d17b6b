"""What each host could get back from its possible victims, as the arrays that `packing.bounds` takes."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from moorage.ledger.amounts import CARDS_WITHOUT_IDS, CPU, MEMORY, NO_SHARE, PODS, Amounts
from moorage.ledger.host_state import HostState
from moorage.ledger.hosts import Host
from moorage.ledger.ledger import Generations, LedgerView
from moorage.placement.model.reserved_room import ReservedRoom
from moorage.placement.packing import bounds
from moorage.placement.packing.kernel import Ints
from moorage.placement.preemption.host_victims import VictimRule

Entry = tuple[int, ...]

_COST_OF_A_DEBT = (-math.inf, 0, 0)
_SIGN_BIT = 63


class VictimTable:
    def __init__(self, rows: int) -> None:
        self.generations: Generations = np.zeros(rows, np.int64)
        """The state that each host was read in."""
        self.serials: Generations = np.zeros(rows, np.int64)
        """Changes whenever a host is read, which may be twice in one state."""
        self.spans = np.zeros((rows, 3), np.int64)
        self.amounts = np.zeros((0, bounds.AMOUNTS), np.int64)
        self.costs = np.zeros((0, 3))
        self.namespace_states: Mapping[str, Hashable] = {}
        """Those of the rule that it was read by."""
        self._capacities = [0] * rows
        self._used = 0

    def refresh(self, view: LedgerView, generations: Generations, rule: VictimRule, most: int) -> bool:
        """Read `most` of the hosts that have changed. Returns whether that was all."""
        changed = (self.generations != generations).nonzero()[0]
        for row in changed[:most].tolist():
            self._read(view, view.at(row), rule)
            self.generations[row] = generations[row]
            self.serials[row] += 1
        return len(changed) <= most

    def _read(self, view: LedgerView, host_state: HostState, rule: VictimRule) -> None:
        host = host_state.host
        victims = sorted(rule.possible_victims(view, host_state), key=lambda victim: victim.level)
        amounts: list[Entry] = []
        # A nomination and its victims hold the same room, and the packing table shows no less than none.
        if victims and host_state.has_holds:
            amounts += _debts(host, host_state.excess(host_state.occupied(view.now)))
        costs: list[tuple[float, float, float]] = [_COST_OF_A_DEBT] * len(amounts)
        units = Counter(victim.unit for victim in victims)
        bits = _bits(host)
        for victim in victims:
            amounts.append(_entry(host, bits, victim.claim.amounts))
            costs.append((victim.level, victim.price, victim.price / units[victim.unit]))

        first = self._make_room(host_state.row, len(amounts))
        # One card in dynamic MIG mode can serve for several, which the kernel does not know.
        plain_cards = not any(card.profiles for card in host.cards)
        self.spans[host_state.row] = (first, len(amounts), plain_cards)
        if amounts:
            self.amounts[first : first + len(amounts)] = amounts
            self.costs[first : first + len(amounts)] = costs

    def _make_room(self, row: int, length: int) -> int:
        """Where the host's entries go. A host that outgrows its place leaves it for a larger one."""
        if length <= self._capacities[row]:
            return int(self.spans[row, bounds.FIRST])
        first = self._used
        self._capacities[row] = length + length // 2
        self._used += self._capacities[row]
        if self._used > len(self.costs):
            more = ((0, self._used + self._used // 2 - len(self.costs)), (0, 0))
            self.amounts = np.pad(self.amounts, more)
            self.costs = np.pad(self.costs, more)
        return first


class KeptRoom(NamedTuple):
    """Backfill reservations, as debts."""

    spans: Ints
    amounts: Ints


NOTHING_KEPT = KeptRoom(np.zeros((0, 2), np.int64), np.zeros((0, bounds.AMOUNTS), np.int64))


def kept_room(view: LedgerView, reserved: ReservedRoom) -> KeptRoom:
    by_host: dict[str, Amounts] = {}
    for reservation in reserved.backfill:
        for name, amounts in reservation.amounts.items():
            by_host.setdefault(name, Amounts()).add(amounts)
    spans = np.zeros((len(view.host_generations), 2), np.int64)
    debts: list[Entry] = []
    for name, amounts in by_host.items():
        if host_state := view.host_state(name):
            own = list(_debts(host_state.host, amounts))
            spans[host_state.row] = (len(debts), len(own))
            debts += own
    return KeptRoom(spans, np.array(debts, np.int64).reshape(-1, bounds.AMOUNTS))


def _bits(host: Host) -> dict[str, int]:
    """The highest bit is an int64's sign."""
    return {card.id: -(1 << i) if i == _SIGN_BIT else 1 << i for i, card in enumerate(host.cards)}


def _entry(host: Host, bits: dict[str, int], amounts: Amounts) -> Entry:
    """A claim that holds unequal shares counts with its largest on each card."""
    resources = _resources(amounts)
    if host.counted:
        return *resources, amounts.card_count, 0, *NO_SHARE
    on_cards = 0
    largest = NO_SHARE
    for card_id, share in amounts.cards.items():
        largest = largest.at_least(share) if on_cards else share
        on_cards |= bits.get(card_id, 0)
    return *resources, amounts.resources.get(CARDS_WITHOUT_IDS, 0), on_cards, *largest


def _debts(host: Host, amounts: Amounts) -> Iterator[Entry]:
    without_ids = amounts.resources.get(CARDS_WITHOUT_IDS, 0) if host.counted else 0
    yield *_negated(_resources(amounts)), -without_ids, 0, *NO_SHARE
    bits = _bits(host)
    for card_id, share in amounts.cards.items():
        if card_id in bits and not host.counted:
            yield 0, 0, 0, 0, bits[card_id], *_negated(share)


def _resources(amounts: Amounts) -> Sequence[int]:
    resources = amounts.resources
    return resources.get(CPU, 0), resources.get(MEMORY, 0), resources.get(PODS, 0)


def _negated(values: Iterable[int]) -> list[int]:
    return [-value for value in values]
