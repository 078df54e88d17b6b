"""The list of nodes: which of them a viewer asks for, and who holds each card of those on one page."""

import re

import msgspec

from moorage.dashboard.pages import Page, Query, mentions, page
from moorage.ledger.amounts import Share
from moorage.ledger.card_states import CardState, StateSplit, card_states, percent, trouble
from moorage.ledger.claims import Claim
from moorage.ledger.host_state import HostState
from moorage.ledger.hosts import Card
from moorage.ledger.ledger import Ledger
from moorage.placement.model.pausable import Steps
from moorage.placement.reservations.offers import SlotTerms
from moorage.runtime.card_statistics import CardStatistics, HostCards
from moorage.runtime.holders import holders

_PAGE = 16
_NUMBERS = re.compile("[0-9]+")


class Holder(msgspec.Struct, rename="camel"):
    name: str
    role: str
    """pod, borrower, leaving, slot, later (a slot that has not begun) or nominee."""
    team: str
    percent: int
    memory_mib: int
    cores: int
    start: float
    end: float


class CardView(msgspec.Struct, rename="camel"):
    id: str
    index: int
    model: str
    memory_mib: int
    split: StateSplit
    note: str
    holders: list[Holder]


class NodeView(msgspec.Struct):
    name: str
    note: str
    cards: list[CardView]


class NodeList:
    def __init__(self, ledger: Ledger, card_statistics: CardStatistics) -> None:
        self._ledger, self._card_statistics = ledger, card_statistics
        self._names: dict[int, tuple[str, str]] = {}
        """By row: a host's name, and the form of it that sorts node-2 before node-10."""
        self._texts: dict[int, tuple[int, str]] = {}
        """By row: a generation, and all that a search looks through."""

    def page(self, query: Query) -> Steps[Page[NodeView]]:
        found, words = [], query.words
        for row, tally in self._card_statistics.hosts.copy().items():
            if _has(tally, query) and (not words or mentions(self._text(row), words)):
                found.append((self._order(row, tally.name), tally.name))
            yield
        found.sort()
        names = page(found, query.nodes, _PAGE, lambda pair: pair[1])
        rows = []
        for name in names.rows:
            if host_state := self._ledger.host_state(name):
                rows.append(self._node(host_state))
            yield
        return Page(names.total, names.number, names.size, rows)

    def _order(self, row: int, name: str) -> str:
        if row not in self._names or self._names[row][0] != name:
            self._names[row] = name, _NUMBERS.sub(lambda digits: digits[0].zfill(12), name)
        return self._names[row][1]

    def _text(self, row: int) -> str:
        host_state = self._ledger.at(row)
        if row not in self._texts or self._texts[row][0] != host_state.generation:
            host = host_state.host
            parts = [host.name, *{card.model for card in host.cards}, *(card.id for card in host.cards)]
            parts += (f"{_name(c)} {c.team}" for c in host_state.claims.values() if c.amounts.card_count)
            self._texts[row] = host_state.generation, " ".join(parts).casefold()
        return self._texts[row][1]

    def _node(self, host_state: HostState) -> NodeView:
        now, cards = self._ledger.now, []
        claims = (claim for claim in host_state.claims.values() if claim.lasts(now).end > now)
        for card, split, held in zip(
            host_state.host.cards, card_states(host_state, now), holders(host_state, claims), strict=True
        ):
            note = "unhealthy" if not card.healthy else "cordoned" if card.cordoned else ""
            held.sort(key=lambda pair: (not pair[0].running, not pair[0].lasts(now).covers(now)))
            found = [self._holder(host_state, card, claim, share) for claim, share in held]
            cards.append(CardView(card.id, card.index, card.model, card.memory_mib, split, note, found))
        closed = trouble(host_state, now)
        return NodeView(host_state.host.name, closed[1] if closed else "", cards)

    def _holder(self, host_state: HostState, card: Card, claim: Claim, share: Share) -> Holder:
        now = self._ledger.now
        if not claim.running:
            role = "nominee" if not claim.slot_group else "slot" if claim.window.covers(now) else "later"
        elif claim.pod_info and claim.pod_info.terminating:
            role = "leaving"
        else:
            role = "borrower" if host_state.borrows(claim, now) else "pod"
        team = claim.team or self._ledger.teams.find(claim.owner.namespace) or ""
        return Holder(_name(claim), role, team, percent(card, share), *share[:2], *claim.window)


def _name(claim: Claim) -> str:
    """A slot goes by the name of its commitment."""
    return (isinstance(claim.terms, SlotTerms) and claim.terms.commitment) or str(claim.owner)


def _has(tally: HostCards, query: Query) -> bool:
    if not (query.model or query.state):
        return True
    if not tally.by_model:
        # Its cards cannot be read, and so are in no sum.
        return query.state is CardState.BROKEN and not query.model
    splits = (count.split for model, count in tally.by_model.items() if query.model in ("", model))
    return any(query.state is None or getattr(split, query.state) for split in splits)
