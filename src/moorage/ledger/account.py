"""One host and the claims on it.

Two sums must each stay within the host:

- *occupied*: what is in use now, which is running claims and begun holds that are not lent;
- *promised*: at every instant, the claims that cannot be evicted.

Evictable work has to fit the first, a future hold the second, and all else both.
A parent and its children are charged the larger of the parent and the children's sum.
"""

import itertools
import math
from collections.abc import Iterable

from moorage.ledger.amounts import LOOSE_CARDS, NO_SHARE, Amounts, Share
from moorage.ledger.claims import Claim, Closure, Tenure, Window
from moorage.ledger.hosts import Host

_stamps = itertools.count(1)


def new_stamp() -> int:
    return next(_stamps)


class Account:
    """`stamp` names this exact state: no two states of any account, in any overlay, share one."""

    __slots__ = ("_closures", "_holds", "_total", "claims", "host", "known", "row", "stamp")

    def __init__(self, name: str, row: int) -> None:
        self.host = Host(name)
        self.known = False
        """False while only claims name the host: before its Node is seen, or after it is removed."""
        self.row = row
        self.claims: dict[str, Claim] = {}
        self.stamp = new_stamp()
        self._total = Amounts()
        self._holds = 0
        self._closures = 0

    def copy(self) -> "Account":
        other = Account(self.host.name, self.row)
        other.host, other.known = self.host, self.known
        other._holds, other._closures = self._holds, self._closures
        other.claims, other._total = self.claims.copy(), self._total.copy()
        return other

    def add(self, claim: Claim) -> None:
        self.claims[claim.id] = claim
        self._count(claim, 1)

    def remove(self, claim_id: str) -> None:
        self._count(self.claims.pop(claim_id), -1)

    def _count(self, claim: Claim, sign: int) -> None:
        self._total.add(claim.amounts, sign)
        self._holds += sign * (not claim.running)
        self._closures += sign * (claim.closure is not None)
        self.stamp = new_stamp()

    def occupied(self, now: float, without: str | None = None) -> Amounts:
        """The caller must not change the result."""
        if not self._holds:
            return self._total
        return _charged(
            claim
            for claim in self.claims.values()
            if claim.id != without and (claim.running or (claim.window.covers(now) and not claim.lent))
        )

    def promised(self, window: Window, now: float, without: str | None = None) -> Amounts:
        """The most that is promised at any instant of `window`, in each dimension."""
        window = window.within(Window(now))
        spans = [
            (claim, span)
            for claim in self.claims.values()
            if claim.id != without and (span := self._firm(claim, now)) and span.overlaps(window)
        ]
        peak = Amounts()
        # Use only rises where a claim starts, so those instants are the only ones to look at.
        for instant in {max(span.start, window.start) for _, span in spans}:
            peak.raise_to(_charged(claim for claim, span in spans if span.covers(instant)))
        return peak

    def _firm(self, claim: Claim, now: float) -> Window | None:
        """When a claim is safe from eviction. A child is safe only as long as its parent lasts."""
        if claim.tenure is Tenure.EVICTABLE:
            return None
        parent = self.claims.get(claim.parent) if claim.parent else None
        return claim.lasts(now).within(parent.window) if parent else claim.lasts(now)

    def permanent(self) -> Amounts:
        """What will be in use however far ahead one looks."""
        return Amounts.sum(
            claim.amounts
            for claim in self.claims.values()
            if claim.running
            and claim.window.end == math.inf
            and claim.tenure is not Tenure.EVICTABLE
            and claim.parent not in self.claims
        )

    def in_the_way(
        self, now: float, window: Window, *, running: bool, evictable: bool = False, parent: str | None = None
    ) -> Amounts:
        """What a new claim has to fit beside. A child may use what its parent holds."""
        if not running:
            return self.promised(window, now, parent)
        if evictable or not self._holds:
            return self.occupied(now, parent)
        if parent in self.claims:
            window = window.within(self.claims[parent].window)
        used = self.promised(window, now, parent)
        used.raise_to(self.occupied(now, parent))
        return used

    def closure(self, window: Window, now: float, *, wants_cards: bool) -> Closure | None:
        for claim in self.claims.values() if self._closures else ():
            closure = claim.closure
            if closure and (wants_cards or not closure.cards_only) and claim.lasts(now).overlaps(window):
                return closure
        return None

    def card_use(self, used: Amounts) -> list[Share]:
        """`used` for each card in order, with loose cards laid on the last idle cards that work."""
        cards = self.host.cards
        shares = [used.cards.get(card.id, NO_SHARE) for card in cards]
        # A node can change to the stock plugin under pods that were given cards by id.
        if loose := used.resources.get(LOOSE_CARDS, 0) + (len(used.cards) if self.host.counted else 0):
            order = sorted(range(len(cards)), key=lambda i: (not cards[i].healthy, shares[i], -i))
            for index in order[:loose]:
                shares[index] = cards[index].whole
        return shares

    def admits(self, claim: Claim, now: float) -> bool:
        """Whether `claim` can be added without over-booking anything that it uses."""
        wanted = claim.amounts
        loose = wanted.resources.get(LOOSE_CARDS, 0)
        window = claim.lasts(now).within(Window(now))
        if not self.known or self.closure(window, now, wants_cards=bool(loose or wanted.cards)):
            return False
        evictable = claim.tenure is Tenure.EVICTABLE
        used = self.in_the_way(now, window, running=claim.running, evictable=evictable, parent=claim.parent)
        free = {
            card.id: card.whole.plus(share, -1)
            for card, share in zip(self.host.cards, self.card_use(used), strict=True)
        }
        return (
            loose <= sum(free[card.id] == card.whole for card in self.host.cards)
            and all(min(free.get(card, NO_SHARE).plus(s, -1)) >= 0 for card, s in wanted.cards.items())
            and all(
                used.resources.get(name, 0) + value <= self.host.resources.get(name, 0)
                for name, value in wanted.resources.items()
                if name != LOOSE_CARDS
            )
        )


def _charged(claims: Iterable[Claim]) -> Amounts:
    """The sum of `claims`, where children count only for what they exceed their parent by."""
    present = {claim.id: claim for claim in claims}
    children: dict[str, Amounts] = {}
    for claim in present.values():
        if claim.parent in present:
            children.setdefault(claim.parent, Amounts()).add(claim.amounts)
    total = Amounts()
    for claim in present.values():
        if claim.parent in present:
            continue
        inside = children.get(claim.id)
        if inside is not None:
            inside.raise_to(claim.amounts)
        total.add(claim.amounts if inside is None else inside)
    return total
