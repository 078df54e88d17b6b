"""Splits each card between six states, in whole percent, so that any sum of cards adds up exactly.

The first rule that matches takes the whole card, whoever is on it:

1. *broken*: the card is unhealthy;
2. *draining*: maintenance has closed the node, which may then be down for a reboot;
3. *broken*: the node is not ready, its plugin is down, or an allocation on it cannot be read;
4. *draining*: the node or the card is cordoned.

Any other card is divided. A hold that has not begun takes none of it.
"""

from enum import StrEnum
from typing import NamedTuple

from moorage.api.k8s.nodes import CORDON, OUTAGE_TAINTS
from moorage.ledger.amounts import CARDS_WITHOUT_IDS, Amounts, Share
from moorage.ledger.claims import Window
from moorage.ledger.host_state import HostState
from moorage.ledger.hosts import Card

WHOLE = 100
LENDABLE = "lendable"
"""No state of its own, but the part of *committed* in which a borrower could start."""


class CardState(StrEnum):
    USED = "used"
    COMMITTED = "committed"
    """Set aside, and idle."""
    LENT = "lent"
    """Set aside, with a borrower in it."""
    DRAINING = "draining"
    BROKEN = "broken"
    FREE = "free"


class StateSplit(NamedTuple):
    """Percent of a card in each state, in the order of `CardState`."""

    used: int = 0
    committed: int = 0
    lent: int = 0
    draining: int = 0
    broken: int = 0
    free: int = 0


_DRAINING, _BROKEN = StateSplit(draining=WHOLE), StateSplit(broken=WHOLE)


def percent(card: Card, share: Share) -> int:
    """Any share at all counts, so a card with a holder is never wholly free."""
    return min(max(round(WHOLE * card.fraction(share)), any(share)), WHOLE)


def trouble(host_state: HostState, now: float) -> tuple[StateSplit, str] | None:
    """The state of all the host's healthy cards, and why, if the host takes no new GPU work."""
    host, instant = host_state.host, Window(now, now + 1)
    if block := host_state.block(instant, now, wants_cards=False):
        return _DRAINING, block.message
    if any(taint.key in OUTAGE_TAINTS for taint in host.taints):
        return _BROKEN, "it is not ready"
    if host.card_fault:
        return _BROKEN, host.card_fault
    if block := host_state.block(instant, now, wants_cards=True):
        return _BROKEN, block.message
    return (_DRAINING, "it is cordoned") if CORDON in host.taints else None


def card_states(host_state: HostState, now: float) -> list[StateSplit]:
    cards, closed = host_state.host.cards, trouble(host_state, now)
    splits = [closed[0]] * len(cards) if closed else _divided(host_state, now)
    return [
        _BROKEN if not card.healthy else _DRAINING if card.cordoned and not closed else split
        for card, split in zip(cards, splits, strict=True)
    ]


def lendable(host_state: HostState, splits: list[StateSplit], now: float) -> list[int]:
    """For each of the host's `splits`, the percent that is set aside, idle and open to borrowers."""
    if not any(split.committed for split in splits):
        return [0] * len(splits)
    # A hold that lends does not occupy its room.
    occupied = map(percent, host_state.host.cards, host_state.card_use(host_state.occupied(now)))
    return [
        min(max(WHOLE - split.free - taken, 0), split.committed)
        for split, taken in zip(splits, occupied, strict=True)
    ]


def overbooked_cards(host_state: HostState, now: float) -> int:
    """Cards on which more runs than fits. Holds are left out: a borrower may be on its way out of one."""
    running = _running(host_state) if host_state.has_holds else host_state.occupied(now)
    excess = host_state.excess(running)
    named = sum(card.id in excess.cards for card in host_state.host.cards) if excess.cards else 0
    # A node whose plugin is down lists no cards, and its pods still run on them.
    return named + min(excess.resources.get(CARDS_WITHOUT_IDS, 0), len(host_state.host.cards))


def _running(host_state: HostState) -> Amounts:
    return Amounts.sum(claim.amounts for claim in host_state.claims.values() if claim.running)


def _divided(host_state: HostState, now: float) -> list[StateSplit]:
    def percents(amounts: Amounts) -> list[int]:
        return list(map(percent, host_state.host.cards, host_state.card_use(amounts)))

    occupied = percents(host_state.occupied(now))
    if not host_state.has_holds:
        return [StateSplit(used=taken, free=WHOLE - taken) for taken in occupied]
    firm = [
        c for c in host_state.claims.values() if c.lasts(now).covers(now) and not host_state.borrows(c, now)
    ]
    promised = percents(host_state.charged(firm))
    staying = percents(Amounts.sum(claim.amounts for claim in firm if claim.running))
    splits = []
    for held, due, stays, runs in zip(
        occupied, promised, staying, percents(_running(host_state)), strict=True
    ):
        taken = max(held, due, runs)
        # What is promised and what is borrowed overlap by as much as their sum exceeds what is taken.
        lent = max(due + (runs - stays) - taken, 0)
        splits.append(StateSplit(used=runs - lent, committed=taken - runs, lent=lent, free=WHOLE - taken))
    return splits
