"""What a request counts as, in millionths of a GPU. A share of a card counts by the size of that card."""

from collections import Counter
from collections.abc import Collection, Iterable
from functools import lru_cache

from moorage.ledger.allowances import MICRO
from moorage.ledger.amounts import Amounts, Share
from moorage.ledger.hosts import Card
from moorage.placement.model.requests import CardRequest, Models, Request
from moorage.placement.sources.effective_requests import peak

CardNeed = tuple[tuple[CardRequest, ...], Models]
"""All of a request that its charge depends on."""

_MOST_REMEMBERED = 4096


def need_of(request: Request) -> CardNeed:
    return request.card_requests, request.rules.models


@lru_cache(maxsize=_MOST_REMEMBERED)
def charge_on(need: CardNeed, card: Card) -> int:
    """On cards like this one. It is 0 if they would not do."""
    card_requests, models = need
    if not models.accepts(card) or any(one.memory_on(card) > card.memory_mib for one in card_requests):
        return 0

    def charge(one: CardRequest) -> Amounts:
        part = int(card.fraction(Share(one.memory_on(card), one.cores)) * MICRO)
        return Amounts({"": one.count * part})

    return peak((one.role, charge(one)) for one in card_requests).resources.get("", 0)


def least_charge(need: CardNeed, cards: Iterable[Card]) -> int:
    return min(filter(None, (charge_on(need, card) for card in cards)), default=0)


def charges_by_model(requests: Iterable[Request], cards: Collection[Card]) -> dict[str, int]:
    """For each model that one of the requests could use, what they come to if all use it that can."""
    needs = Counter(need_of(request) for request in requests if request.card_requests)
    least = {need: least_charge(need, cards) for need in needs}
    found: dict[str, int] = {}
    for card in cards:
        if any(charge_on(need, card) for need in needs):
            total = sum(count * (charge_on(need, card) or least[need]) for need, count in needs.items())
            found[card.model] = max(total, found.get(card.model, 0))
    return found
