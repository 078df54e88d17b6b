"""Which claims are on each card of a host."""

from collections.abc import Iterable

from moorage.ledger.amounts import CARDS_WITHOUT_IDS, Amounts, Share
from moorage.ledger.claims import Claim
from moorage.ledger.host_state import HostState
from moorage.ledger.teams import Teams


def team_of(teams: Teams, claim: Claim) -> str:
    """Empty for a claim that is no team's, such as a drain's."""
    namespace = claim.owner.namespace
    return claim.team or (teams.payer(namespace) if namespace else "")


def holders(host_state: HostState, claims: Iterable[Claim]) -> list[list[tuple[Claim, Share]]]:
    """For each card in order.

    Cards without ids have no names, so pods and holds are each laid out in turn.
    """
    cards = host_state.host.cards
    found: list[list[tuple[Claim, Share]]] = [[] for _ in cards]
    places = {card.id: place for place, card in enumerate(cards)}
    laid = {True: Amounts(), False: Amounts()}
    without_ids = []
    for claim in sorted(
        claims, key=lambda claim: (host_state.host.counted and claim.parent is None, claim.owner)
    ):
        if CARDS_WITHOUT_IDS in claim.amounts.resources or (host_state.host.counted and claim.amounts.cards):
            without_ids.append(claim)
            continue
        laid[claim.running].add(claim.amounts)
        for card, share in claim.amounts.cards.items():
            if card in places:
                found[places[card]].append((claim, share))
    for claim in without_ids:
        before = host_state.card_use(laid[claim.running])
        laid[claim.running].add(claim.amounts)
        for place, share in enumerate(host_state.card_use(laid[claim.running])):
            if share != before[place]:
                found[place].append((claim, share))
    return found
