"""One node, and who holds each of its cards."""

import math

import msgspec

from moorage.dashboard.pages import team_words
from moorage.dashboard.scope import Scope
from moorage.ledger.amounts import Share
from moorage.ledger.card_states import WHOLE, StateSplit, card_states, percent, trouble
from moorage.ledger.claims import Claim
from moorage.ledger.host_state import HostState
from moorage.ledger.hosts import Card
from moorage.ledger.ledger import Ledger
from moorage.placement.reservations.offers import SlotTerms
from moorage.runtime.holders import holders, team_of


class Holder(msgspec.Struct, rename="camel"):
    name: str
    role: str
    """pod, borrower, leaving, slot, later (a slot that has not begun), nominee, or others (teams)."""
    team: str
    percent: int
    memory_mib: int = 0
    cores: int = 0
    start: float = -math.inf
    end: float = math.inf
    found: bool = False
    """Whether the search names it."""


class CardView(msgspec.Struct, rename="camel"):
    id: str
    index: int
    model: str
    memory_mib: int
    split: StateSplit
    note: str
    holders: list[Holder]
    found: bool
    """Whether the search names it, or one of its holders."""


class NodeView(msgspec.Struct):
    name: str
    note: str
    cards: list[CardView]


def node_view(ledger: Ledger, host_state: HostState, words: list[str], scope: Scope) -> NodeView:
    host = host_state.host
    now = ledger.now
    # A word that names the node itself singles out none of its cards.
    own_text = " ".join((host.name, *(card.model for card in host.cards))).casefold()
    words = [word for word in words if word not in own_text]
    claims = (claim for claim in host_state.claims.values() if claim.lasts(now).end > now)

    cards = []
    columns = zip(host.cards, card_states(host_state, now), holders(host_state, claims), strict=True)
    for card, split, held in columns:
        held.sort(key=lambda pair: (not pair[0].running, not pair[0].lasts(now).covers(now)))
        listed = [
            _holder(
                ledger, host_state, card, claim, share, _names_any(holder_words(ledger, claim, scope), words)
            )
            for claim, share in held
            if _is_seen(ledger, claim, scope)
        ]
        listed += _other_teams(card, [pair for pair in held if not _is_seen(ledger, pair[0], scope)], now)
        found = _names_any(card.id, words) or any(holder.found for holder in listed)
        cards.append(
            CardView(card.id, card.index, card.model, card.memory_mib, split, _note(card), listed, found)
        )
    return NodeView(host.name, _why_closed(host_state, now, scope), cards)


def holder_words(ledger: Ledger, claim: Claim, scope: Scope) -> str:
    """What a search finds a claim by. Another team's has none, or a hit would confirm a name."""
    if not _is_seen(ledger, claim, scope):
        return ""
    return f"{_name(claim)} {team_words(ledger.teams, team_of(ledger.teams, claim), scope)}"


def _is_seen(ledger: Ledger, claim: Claim, scope: Scope) -> bool:
    return scope.audience.sees_team(team_of(ledger.teams, claim))


def _names_any(text: str, words: list[str]) -> bool:
    return any(word in text.casefold() for word in words)


def _holder(
    ledger: Ledger, host_state: HostState, card: Card, claim: Claim, share: Share, found: bool
) -> Holder:
    return Holder(
        name=_name(claim),
        role=_role(host_state, claim, ledger.now),
        team=team_of(ledger.teams, claim),
        percent=percent(card, share),
        memory_mib=share.memory_mib,
        cores=share.cores,
        start=claim.window.start,
        end=claim.window.end,
        found=found,
    )


def _other_teams(card: Card, held: list[tuple[Claim, Share]], now: float) -> list[Holder]:
    """One total, of what they hold now. A pod and the slot that it is in count once."""
    present = [(claim, percent(card, share)) for claim, share in held if claim.lasts(now).covers(now)]
    running = sum(part for claim, part in present if claim.running)
    set_aside = sum(part for claim, part in present if not claim.running)
    return [Holder("", "others", "", min(max(running, set_aside), WHOLE))] if present else []


def _role(host_state: HostState, claim: Claim, now: float) -> str:
    if claim.running:
        if claim.pod_info and claim.pod_info.terminating:
            return "leaving"
        return "borrower" if host_state.borrows(claim, now) else "pod"
    if not claim.slot_group:
        return "nominee"
    return "slot" if claim.window.covers(now) else "later"


def _name(claim: Claim) -> str:
    """A slot goes by the name of its commitment."""
    return (isinstance(claim.terms, SlotTerms) and claim.terms.commitment) or str(claim.owner)


def _note(card: Card) -> str:
    if not card.healthy:
        return "unhealthy"
    return "cordoned" if card.cordoned else ""


def _why_closed(host_state: HostState, now: float, scope: Scope) -> str:
    closed = trouble(host_state, now)
    if closed is None:
        return ""
    split, why = closed
    if scope.audience.is_everyone:
        return why
    # The reason may quote any team's object.
    return "it is closed for maintenance, or cordoned" if split.draining else "it takes no new GPU pods"
