"""The least that a pod's claims take in cards, whichever devices they get.

It is a bound and not a choice: a host that cannot take the summary cannot take the claims. A request that
some device other than a card could meet has none, and is then judged by the allocator alone.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from moorage.ledger.devices import DeviceType
from moorage.ledger.host_state import HostState
from moorage.ledger.hosts import Card
from moorage.ledger.ledger import LedgerView
from moorage.placement.devices.capacity import consumed_on, is_tolerated
from moorage.placement.listers.devices import Devices
from moorage.placement.model.columns import Columns
from moorage.placement.model.device_requests import ClaimRequest, DeviceRequest, Selectors
from moorage.placement.model.requests import CardRequest
from moorage.placement.sources.gpu_drivers import share_of

Offers = frozenset[tuple[DeviceType, Card | None]]
"""The types of the devices that some selectors pass, each with its card, but without the card's id."""


class CardSummary(NamedTuple):
    card_requests: tuple[CardRequest, ...]
    models: tuple[str, ...]
    """Of all the cards that the claims could get."""


def card_summary(
    view: LedgerView, columns: Columns, devices: Devices, claims: Iterable[ClaimRequest]
) -> CardSummary:
    card_requests = []
    models: set[str] = set()
    for claim in claims:
        for alternatives in claim.requests:
            bounds: list[_Bound | None] = []
            for request in alternatives:
                offers = _offers(view, columns, devices, request.selectors)
                models.update(card.model for _, card in offers if card)
                bounds += _bounds(request, offers)
            if not claim.is_shared and (least := _least(bounds)):
                card_requests.append(least)
    return CardSummary(tuple(card_requests), tuple(sorted(models)))


def _offers(view: LedgerView, columns: Columns, devices: Devices, selectors: Selectors) -> Offers:
    def on_host(host_state: HostState) -> Offers:
        host = host_state.host
        cards = {card.id: card for card in host.cards}
        matching = (device for pool in host.pools for device in devices.match(selectors, pool).devices)
        return _interned(frozenset((device.type, _anonymous(cards.get(device.card))) for device in matching))

    by_host = columns.get(view, view.host_generations, ("device offers", selectors), on_host, object)
    fleet_wide = (
        (device.type, None)
        for pool in devices.fleet_wide_pools.values()
        for device in devices.match(selectors, pool).devices
    )
    return frozenset(fleet_wide).union(*set(by_host.tolist()))


def _anonymous(card: Card | None) -> Card | None:
    return card and replace(card, id="", index=0, numa=0, healthy=True, cordoned=False, is_only_tainted=False)


@lru_cache(maxsize=1024)
def _interned(offers: Offers) -> Offers:
    """Equal hosts then have one object, which is quick to tell from others."""
    return offers


class _Bound(NamedTuple):
    cards: int
    memory_mib: int
    is_all_memory: bool
    cores: int


@lru_cache(maxsize=4096)
def _bounds(request: DeviceRequest, offers: Offers) -> tuple[_Bound | None, ...]:
    """One for each offer that could meet the request. It is None where that need not take a card."""
    bounds: list[_Bound | None] = []
    for device_type, card in offers:
        consumed = consumed_on(device_type, request)
        if consumed is None:
            continue
        # The kernel keeps every request off a tainted card, and so cannot judge one that tolerates it.
        takes_tainted = bool(device_type.taints) and is_tolerated(device_type, request)
        if card is None or request.admin_access or takes_tainted:
            bounds.append(None)
            continue
        memory_mib, cores, _ = share_of(card, device_type, consumed)
        # Several MIG devices may be on one card.
        cards = 1 if device_type.partition else request.least_count
        bounds.append(_Bound(cards, memory_mib, memory_mib == card.memory_mib, cores))
    return tuple(bounds)


def _least(possible: list[_Bound | None]) -> CardRequest | None:
    bounds = [bound for bound in possible if bound]
    if not bounds or len(bounds) < len(possible):
        return None
    is_all_memory = all(bound.is_all_memory for bound in bounds)
    return CardRequest(
        count=min(bound.cards for bound in bounds),
        memory_mib=0 if is_all_memory else min(bound.memory_mib for bound in bounds),
        cores=min(bound.cores for bound in bounds),
        is_summary=True,
    )
