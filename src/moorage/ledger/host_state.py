"""One host and the claims on it.

Two sums must each stay within the host:

- *occupied*: what is in use now, which is running claims and begun holds that are not lent;
- *promised*: at every instant, the claims that cannot be evicted.

Evictable work has to fit the first, a future hold the second, and all else both.
A parent and its children are charged the larger of the parent and the children's sum. The holds of one slot
group count as one parent.
"""

import itertools
import math
from collections.abc import Iterable

from moorage.ledger import card_fit
from moorage.ledger.amounts import CARDS_WITHOUT_IDS, NO_SHARE, Amounts, Share
from moorage.ledger.claims import Claim, HostBlock, Preemptibility, Window
from moorage.ledger.hosts import Host

_generations = itertools.count(1)


def new_generation() -> int:
    return next(_generations)


class HostState:
    """`generation` names this exact state: no two states of any host, in any overlay, share one."""

    __slots__ = ("_blocks", "_holds", "_idle", "_total", "claims", "generation", "host", "known", "row")

    def __init__(self, name: str, row: int) -> None:
        self.host = Host(name)
        self.known = False
        """False while only claims name the host: before its Node is seen, or after it is removed."""
        self.row = row
        self.claims: dict[str, Claim] = {}
        self.generation = new_generation()
        self._total = Amounts()
        self._holds = 0
        self._blocks = 0
        self._idle: tuple[int, dict[str, Amounts]] = (0, {})

    @property
    def has_holds(self) -> bool:
        return self._holds > 0

    def copy(self) -> "HostState":
        other = HostState(self.host.name, self.row)
        other.host, other.known = self.host, self.known
        other._holds, other._blocks = self._holds, self._blocks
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
        self._blocks += sign * (claim.block is not None)
        self.generation = new_generation()

    def occupied(self, now: float, without: str | None = None, expecting: Window | None = None) -> Amounts:
        """The caller must not change the result. Imminent holds count if they overlap `expecting`."""
        if not self._holds:
            return self._total
        family = self._family(without)
        return self.charged(
            claim
            for claim in self.claims.values()
            if claim.family != family
            and (
                claim.running
                or (claim.window.covers(now) and not claim.lent)
                or (expecting is not None and claim.imminent(now) and claim.window.overlaps(expecting))
            )
        )

    def promised(self, window: Window, now: float, without: str | None = None) -> Amounts:
        """The most that is promised at any instant of `window`, in each dimension."""
        family = self._family(without)
        return self.peak((claim for claim in self.claims.values() if claim.family != family), window, now)

    def peak(self, claims: Iterable[Claim], window: Window, now: float) -> Amounts:
        """As `promised`, for some of this host's claims."""
        start, end = max(window.start, now), window.end
        spans, instants = [], set()
        for claim in claims:
            span = self.firm(claim, now)
            if span and (since := max(span.start, start)) < min(span.end, end):
                spans.append((claim, span))
                # Use rises only where a claim starts, or where a child stops being charged to its parent.
                instants.add(since)
                if (
                    claim.parent in self.claims
                    and start < (left := self.claims[claim.parent].window.end) < end
                ):
                    instants.add(left)
        if len(instants) == 1:
            return self.charged(claim for claim, _ in spans)
        peak = Amounts()
        for instant in instants:
            peak.raise_to(self.charged(claim for claim, span in spans if span.start <= instant < span.end))
        return peak

    def firm(self, claim: Claim, now: float) -> Window | None:
        """When a claim is safe from eviction."""
        if claim.preemptibility is Preemptibility.EVICTABLE:
            return None
        if claim.preemptibility is not Preemptibility.PROTECTED:
            return claim.lasts(now)
        parent = self.claims.get(claim.parent or "")
        return claim.lasts(now).within(parent.window) if parent else None

    def borrows(self, claim: Claim, now: float) -> bool:
        """Whether a workload must give way to the owner of its room. One past its deadline must."""
        if not claim.running:
            return False
        if claim.preemptibility in (Preemptibility.EVICTABLE, Preemptibility.PROTECTED):
            span = self.firm(claim, now)
            return not (span and span.covers(now))
        return claim.window.end <= now

    def permanent(self) -> Amounts:
        """What will be in use however far ahead one looks."""
        return Amounts.sum(
            claim.amounts
            for claim in self.claims.values()
            if claim.running
            and claim.window.end == math.inf
            and claim.preemptibility not in (Preemptibility.EVICTABLE, Preemptibility.PROTECTED)
            and claim.parent not in self.claims
        )

    def in_the_way(
        self, now: float, window: Window, *, running: bool, evictable: bool = False, parent: str | None = None
    ) -> Amounts:
        """What a new claim has to fit beside. A child may use all that its parent's slot group holds."""
        if not running:
            return self.promised(window, now, parent)
        if not self._holds:
            return self._total
        if evictable:
            return self.occupied(now, parent, None if parent else window)
        if parent in self.claims:
            window = window.within(self.claims[parent].window)
        used = self.promised(window, now, parent)
        used.raise_to(self.occupied(now, parent))
        return used

    def begun(self, parent: str, now: float) -> list[Claim]:
        """The holds of a slot group, or of a hold's slot group, whose windows are open."""
        family = self._family(parent)
        return [c for c in self.claims.values() if c.family == family and c.window.covers(now)]

    def idle(self, parent: str, now: float) -> Amounts:
        """What children leave of `begun`. The caller must not change the result."""
        if self._idle[0] != self.generation:
            self._idle = (self.generation, {})
        known = self._idle[1]
        if parent not in known:
            known[parent] = self.unused(self.begun(parent, now), self.claims.values())
        return known[parent]

    def unused(self, holds: list[Claim], claims: Iterable[Claim]) -> Amounts:
        """What the children among `claims` leave of `holds`."""
        inside = (c.amounts for c in claims if c.parent and any(self._joins(c, hold) for hold in holds))
        return Amounts.sum(hold.amounts for hold in holds).beyond(Amounts.sum(inside))

    def charged(self, claims: Iterable[Claim]) -> Amounts:
        """The sum of `claims`, where children count only for what they exceed their parents by."""
        present = list(claims)
        total, inside = Amounts(), dict[str, Amounts]()
        tops = [claim for claim in present if claim.parent not in self.claims]
        for child in present if len(tops) < len(present) else ():
            if child.parent in self.claims:
                family = next((top.family for top in tops if self._joins(child, top)), None)
                (inside.setdefault(family, Amounts()) if family else total).add(child.amounts)
        for claim in tops:
            total.add(claim.amounts)
        for family, amounts in inside.items():
            total.add(amounts.beyond(Amounts.sum(top.amounts for top in tops if top.family == family)))
        return total

    def _joins(self, child: Claim, hold: Claim) -> bool:
        """Whether a child lives in `hold`: its parent, or another of that slot group that has its cards."""
        if child.parent == hold.id:
            return True
        parent = self.claims.get(child.parent or "")
        if not (
            parent
            and hold.slot_group
            and parent.slot_group == hold.slot_group
            and child.amounts.meets(hold.amounts)
        ):
            return False
        # Cards without ids have no names, so all that can be said is that the hold is not a later pod's.
        return bool(child.amounts.cards) or parent.window.start < hold.window.end

    def _family(self, name: str | None) -> str | None:
        return self.claims[name].family if name in self.claims else name

    def excess(self, used: Amounts) -> Amounts:
        """By how much `used` over-books the host."""
        cards = self.host.cards
        idle = max(len(cards) - len(used.cards), 0)
        whole = {card.id: card.whole for card in cards}
        return used.beyond(Amounts(self.host.resources | {CARDS_WITHOUT_IDS: idle}, whole))

    def block(self, window: Window, now: float, *, wants_cards: bool) -> HostBlock | None:
        for claim in self.claims.values() if self._blocks else ():
            block = claim.block
            if block and (wants_cards or not block.cards_only) and claim.lasts(now).overlaps(window):
                return block
        return None

    def card_use(self, used: Amounts) -> list[Share]:
        """`used` for each card in order, with cards without ids laid on the last idle cards that work."""
        cards = self.host.cards
        shares = [used.cards.get(card.id, NO_SHARE) for card in cards]
        without_ids = used.resources.get(CARDS_WITHOUT_IDS, 0)
        if used.cards and self.host.counted:
            # A node can change to the stock plugin under pods that were given cards by id.
            without_ids += len(used.cards.keys() - {card.id for card in cards})
        if without_ids:
            order = sorted(
                range(len(cards)), key=lambda i: (cards[i].by_claim_only, not cards[i].healthy, shares[i], -i)
            )
            for index in order[:without_ids]:
                shares[index] = cards[index].whole
        return shares

    def admits(self, claim: Claim, now: float) -> bool:
        """Whether `claim` can be added without over-booking anything that it uses."""
        wanted = claim.amounts
        without_ids = wanted.resources.get(CARDS_WITHOUT_IDS, 0)
        window = claim.lasts(now).within(Window(now))
        if not self.known or self.block(window, now, wants_cards=bool(without_ids or wanted.cards)):
            return False
        evictable = claim.preemptibility is Preemptibility.EVICTABLE
        used = self.in_the_way(now, window, running=claim.running, evictable=evictable, parent=claim.parent)
        return self._has_cards_for(claim, used) and self._has_resources_for(wanted, used)

    def _has_cards_for(self, claim: Claim, used: Amounts) -> bool:
        card_use = self.card_use(used)
        if claim.amounts.resources.get(CARDS_WITHOUT_IDS, 0) > card_use.count(NO_SHARE):
            return False
        unchecked = dict(claim.amounts.cards)
        for card, use in zip(self.host.cards, card_use, strict=True):
            wanted = unchecked.pop(card.id, None)
            if wanted is None:
                continue
            if card.verdict(use, wanted) != card_fit.FITS or (claim.needs_idle_cards and use.seats):
                return False
        return not unchecked

    def _has_resources_for(self, wanted: Amounts, used: Amounts) -> bool:
        return all(
            used.resources.get(name, 0) + value <= self.host.resources.get(name, 0)
            for name, value in wanted.resources.items()
            if name != CARDS_WITHOUT_IDS
        )
