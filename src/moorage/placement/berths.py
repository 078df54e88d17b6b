"""A team's slots on one host form a berth, which the team's pods run inside."""

from collections.abc import Iterator

import msgspec
import numpy as np

from moorage.ledger.account import Account
from moorage.ledger.amounts import CPU, LOOSE_CARDS, MEMORY, NO_SHARE, Amounts, Share
from moorage.ledger.book import Book
from moorage.ledger.claims import Claim, Tenure
from moorage.ledger.teams import Teams
from moorage.placement.columns import Scores
from moorage.placement.requests import Request
from moorage.placement.scene import Scene


def berth_name(team: str, *, cards: bool) -> str:
    """A pod without cards must not use up the CPU that a team's cards need, so it has a berth of its own."""
    return f"{'cards' if cards else 'plain'}:{team}"


def _berth_of(teams: Teams, namespace: str, *, cards: bool) -> str:
    team = teams.find(namespace)
    return berth_name(team, cards=cards) if team else ""


def berth_for(book: Book, request: Request) -> str:
    """The berth that a pod may draw on. Only its namespace decides."""
    tenant = request.tenant
    return _berth_of(book.teams, tenant.namespace, cards=bool(request.asks)) if tenant else ""


def berth_around(teams: Teams, claim: Claim) -> str:
    """The same, for a pod that is placed."""
    return _berth_of(teams, claim.owner.namespace, cards=claim.amounts.card_count > 0) if claim.tenant else ""


def has_room(idle: Amounts, *, cards: bool) -> bool:
    if cards:
        return LOOSE_CARDS in idle.resources or any(share.memory_mib for share in idle.cards.values())
    return CPU in idle.resources or MEMORY in idle.resources


def idle_cards(scene: Scene) -> Scores:
    """For each host, the cards that the request's parent leaves idle there; -1 where it has no room."""
    book, request, parent = scene.book, scene.request, scene.request.parent or ""
    counts = np.full(len(scene.stamps), -1.0)
    named = book.claim(parent)
    for host in (named.host,) if named else book.berth_hosts(parent):
        account = book.account(host)
        if account and has_room(idle := account.idle(parent, book.now), cards=bool(request.asks)):
            shares = (
                card.fraction(idle.cards[card.id]) for card in account.host.cards if card.id in idle.cards
            )
            counts[account.row] = idle.resources.get(LOOSE_CARDS, 0) + sum(shares)
    return counts


def confined(account: Account, used: Amounts, idle: Amounts, own: list[int]) -> Amounts:
    """`used`, raised so that only the idle memory of the cards at the indexes `own` is left."""
    cards = {}
    for index, (card, share) in enumerate(zip(account.host.cards, account.card_use(used), strict=True)):
        left = idle.cards.get(card.id, NO_SHARE).memory_mib
        cards[card.id] = share.at_least(Share(card.memory_mib - left)) if index in own else card.whole
    return Amounts({name: value for name, value in used.resources.items() if name != LOOSE_CARDS}, cards)


def home(
    account: Account, wanted: Amounts, holds: list[Claim], idle: Amounts, *, overflow: bool
) -> Claim | None:
    """Which of `holds` to charge: the one with most of the cards used, then the one with most to spare."""
    if not overflow and wanted.resources.get(LOOSE_CARDS, 0) > idle.resources.get(LOOSE_CARDS, 0):
        return None
    if wanted.card_count:
        holds = [h for h in holds if wanted.meets(h.amounts) and wanted.meets(_both(h.amounts, idle))]
    if len(holds) < 2:
        return holds[0] if holds else None

    def suitability(hold: Claim) -> tuple[int, int, str]:
        children = (claim.amounts for claim in account.claims.values() if claim.parent == hold.id)
        spare = hold.amounts.beyond(Amounts.sum(children))
        return -len(wanted.cards.keys() & spare.cards.keys()), -spare.resources.get(LOOSE_CARDS, 0), hold.id

    return min(holds, key=suitability)


def _both(held: Amounts, idle: Amounts) -> Amounts:
    cards = {card: share for card, share in idle.cards.items() if card in held.cards and share[:2] != (0, 0)}
    return Amounts(idle.resources, cards)


def settle(book: Book, host: str) -> None:
    """Charge each pod on a host to the slot of its team that has its cards, and to no other."""
    if account := book.account(host):
        for claim in settled(account.copy(), book.teams, book.now):
            book.put(claim)


def settled(trial: Account, teams: Teams, now: float) -> Iterator[Claim]:
    """Settles `trial`, which is the caller's to change, and yields the claims that changed."""
    slots = sorted(
        (claim for claim in trial.claims.values() if claim.berth and claim.window.end > now),
        key=lambda slot: (max(slot.window.start, now), slot.id),
    )
    strays = []
    for pod in sorted((c for c in trial.claims.values() if c.running and c.tenant), key=lambda c: c.id):
        berth = berth_around(teams, pod)
        own = [s for s in slots if s.berth == berth and (s.amounts.meets(pod.amounts) or s.id == pod.parent)]
        if pod.amounts.card_count:
            own = [slot for slot in own if slot.amounts.meets(pod.amounts)]
        if not any(slot.id == pod.parent and slot.window.covers(now) for slot in own) and (own or pod.parent):
            strays.append((pod, own))
            _replace(trial, pod, None)
    for pod, own in strays:
        parent = next((slot.id for slot in own if _may_adopt(trial, slot, pod, now)), None)
        changed = _replace(trial, pod, parent)
        if parent != pod.parent:
            yield changed


def _replace(trial: Account, pod: Claim, parent: str | None) -> Claim:
    trial.remove(pod.id)
    trial.add(changed := msgspec.structs.replace(pod, parent=parent))
    return changed


def _may_adopt(trial: Account, slot: Claim, pod: Claim, now: float) -> bool:
    holds = trial.begun(slot.berth, max(slot.window.start, now))
    others = [claim for claim in trial.claims.values() if claim.id != pod.id]
    # A team's preemptible pods give way to its others, so they take no room from those.
    ahead = (c for c in others if pod.tenure is Tenure.EVICTABLE or c.tenure is not Tenure.EVICTABLE)
    if not pod.amounts.meets(_both(slot.amounts, trial.unused(holds, ahead))):
        return False
    if pod.tenure is not Tenure.SHELTERED:
        return True
    # Shelter is a promise too, and part of the pod may lie on cards that are promised to others.
    before = trial.excess(trial.peak(others, slot.window, now))
    after = trial.excess(
        trial.peak([*others, msgspec.structs.replace(pod, parent=slot.id)], slot.window, now)
    )
    return after.beyond(before) == Amounts()
