"""The cheapest set of claims on one host whose going would let a request fit.

Cheapest means first the lowest level, which is a priority for preemption and an end for backfill, and then
the lowest price, which is the number of pods or the work lost. The search aims at the cards that cost least
to clear, and lets back whatever can stay, so with any one victim back the request does not fit.
"""

import bisect
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from moorage.ledger import card_fit
from moorage.ledger.amounts import CPU, MEMORY, Share
from moorage.ledger.claims import Claim
from moorage.ledger.host_state import HostState
from moorage.ledger.hosts import Card
from moorage.ledger.ledger import LedgerView
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.model.columns import Mask
from moorage.placement.model.reasons import Rejection
from moorage.placement.model.requests import CardRequest
from moorage.placement.packing.shapes import shape_of
from moorage.placement.plugins.host_fit import fit
from moorage.placement.preemption.reprieve import needed_victims


class PossibleVictim(NamedTuple):
    claim: Claim
    level: float
    price: int
    """Of itself and all that it takes with it; 0 if it is going anyway."""
    unit: str
    """Candidates that go together share this."""


class VictimSet(NamedTuple):
    level: float
    price: int
    victims: tuple[Claim, ...]
    """With those on other hosts that have to go too."""


class VictimRule(Protocol):
    """Who may be counted on to go."""

    @property
    def key(self) -> Hashable:
        """Names all that its answers depend on, besides the host."""

    @property
    def highest_level(self) -> float:
        """Nobody above this may go."""

    def widest(self) -> "VictimRule":
        """The rule of this sort that lets everybody go whom any other does, at no higher a cost."""

    def namespace_states(self) -> Mapping[str, Hashable]:
        """By namespace, all that `widest` knows of its pods that their hosts do not say."""

    def hosts(self, cycle_state: CycleState) -> Mask | None:
        """On no other could it make room. None stands for all."""

    def possible_victims(self, view: LedgerView, host_state: HostState) -> list[PossibleVictim]: ...

    def widen(self, view: LedgerView, chosen: Sequence[PossibleVictim]) -> VictimSet | Claim:
        """All that goes with `chosen`, or else one of them that cannot go with the others."""

    def count(self, victims: Iterable[Claim]) -> None:
        """These are now part of the plan."""


def cheapest_on(cycle_state: CycleState, host_state: HostState, rule: VictimRule) -> VictimSet | None:
    pool = rule.possible_victims(cycle_state.view, host_state)
    while pool and (chosen := _Search(cycle_state, host_state).within(pool)) is not None:
        outcome = rule.widen(cycle_state.view, chosen)
        if isinstance(outcome, VictimSet):
            return outcome
        pool = [possible for possible in pool if possible.claim is not outcome]
    return None


class _Search:
    def __init__(self, cycle_state: CycleState, host_state: HostState) -> None:
        self._cycle_state, self._account, self._shape = cycle_state, host_state, shape_of(cycle_state.request)

    def within(self, pool: list[PossibleVictim]) -> list[PossibleVictim] | None:
        levels = sorted({possible.level for possible in pool})
        enough = bisect.bisect_left(
            levels[:-1], True, key=lambda top: self._fits(c for c in pool if c.level <= top)
        )
        pool = sorted((c for c in pool if c.level <= levels[enough]), key=self._worth)
        aimed = self._on_cheapest_cards(pool)
        if aimed and self._fits(aimed):
            return self._thinned(aimed)
        if not self._fits(pool):
            return None
        orders = [[*(c for c in pool if c not in aimed), *aimed], pool] if aimed else [pool]
        return min(map(self._thinned, orders), key=_price)

    def _fits(self, gone: Iterable[PossibleVictim]) -> bool:
        trial = self._account.copy()
        for possible in gone:
            trial.remove(possible.claim.id)
        return not isinstance(fit(self._cycle_state, trial), Rejection)

    def _thinned(self, gone: list[PossibleVictim]) -> list[PossibleVictim]:
        """Lets back, in order, whoever can stay. Those that cost nothing are tried last."""
        in_order = sorted(gone, key=lambda possible: not possible.price)
        needed = needed_victims(in_order, lambda rest: bool(rest) and self._fits(rest))
        return [possible for possible in gone if possible in needed]

    def _worth(self, possible: PossibleVictim) -> tuple[float, float, str]:
        """How much of the request it frees, for its price."""
        amounts, shape = possible.claim.amounts, self._shape
        sizes = [(amounts.resources.get(CPU, 0), shape.cpu), (amounts.resources.get(MEMORY, 0), shape.memory)]
        sizes.append((amounts.card_count, shape.demand.card_request.count))
        freed = sum(min(held / wanted, 1) for held, wanted in sizes if wanted)
        return freed / possible.price if possible.price else math.inf, -possible.level, possible.claim.id

    def _on_cheapest_cards(self, pool: list[PossibleVictim]) -> list[PossibleVictim]:
        host_state, (card_request, models) = self._account, self._shape.demand
        if not card_request.count or host_state.host.counted:
            return []
        holders: dict[str, list[PossibleVictim]] = {}
        spans: Counter[str] = Counter()
        for possible in pool:
            spans[possible.unit] += len(possible.claim.amounts.cards)
            for card_id in possible.claim.amounts.cards:
                holders.setdefault(card_id, []).append(possible)
        options = []
        for card, use in zip(
            host_state.host.cards, host_state.card_use(self._cycle_state.used(host_state)), strict=True
        ):
            usable = card.healthy and not card.cordoned and models.accepts(card)
            if usable and (going := _clear(card, use, card_request, holders.get(card.id, []))) is not None:
                # A victim that holds several cards is paid for once.
                units = {c.unit: c.price / min(spans[c.unit], card_request.count) for c in going}
                options.append((sum(units.values()), sum(c.level for c in going), sorted(units), going))
        options.sort(key=lambda option: option[:3])
        aimed = {c.claim.id for option in options[: card_request.count] for c in option[3]}
        return [possible for possible in pool if possible.claim.id in aimed]


def _clear(
    card: Card, use: Share, card_request: CardRequest, holders: list[PossibleVictim]
) -> list[PossibleVictim] | None:
    """Few of one card's holders whose going leaves room for `card_request`."""
    wanted = card_request.share_on(card)
    # For a container that must be alone, every seat that is freed counts.
    aim = wanted._replace(seats=card.seats) if card_request.cores >= card.cores else wanted

    def gain(possible: PossibleVictim) -> tuple[float, float]:
        lacking = aim.plus(use).plus(card.whole, -1)
        pairs = zip(possible.claim.amounts.cards[card.id], lacking, strict=True)
        freed = sum(min(held / lack, 1) for held, lack in pairs if lack > 0)
        return freed / (possible.price or 1e-9), -possible.level

    staying = list(holders)
    going = []
    while card.verdict(use, wanted) != card_fit.FITS:
        if not staying:
            return None
        best = max(staying, key=gain)
        going.append(best)
        staying.remove(best)
        use = use.plus(best.claim.amounts.cards[card.id], -1)
    return going


def _price(chosen: list[PossibleVictim]) -> int:
    return sum({possible.unit: possible.price for possible in chosen}.values())
