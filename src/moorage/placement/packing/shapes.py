"""The summary of a request that the kernel ranks hosts by, and the card types that it is sized for."""

from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np

from moorage.ledger.amounts import CPU, MEMORY, PODS, Share
from moorage.ledger.hosts import Card
from moorage.placement.model.requests import CardRequest, Models, Request, Role
from moorage.placement.packing import kernel


class Demand(NamedTuple):
    card_request: CardRequest
    models: Models


NO_DEMAND = Demand(CardRequest(count=0), Models())


class Shape(NamedTuple):
    """A host that cannot take the shape cannot take the request. The reverse may not hold."""

    cpu: int
    memory: int
    pods: int
    demand: Demand


@lru_cache(maxsize=1024)
def shape_of(request: Request) -> Shape:
    resources, demand = dict(request.resources), NO_DEMAND
    if request.card_requests:
        card_request = max(
            request.card_requests, key=lambda a: (a.count, not a.memory_mib, a.memory_mib, a.memory_percent)
        )
        if card_request.position or card_request.role is not Role.APP:
            card_request = msgspec.structs.replace(card_request, position=0, role=Role.APP)
        demand = Demand(card_request, request.rules.models)
    return Shape(resources.get(CPU, 0), resources.get(MEMORY, 0), resources.get(PODS, 0), demand)


class CardTypes:
    """Cards that no request can tell apart while they are empty, numbered in the order first seen."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, str, int, int, int, bool, bool], int] = {}
        self._samples: list[tuple[Card, bool]] = []
        self.array = np.zeros((0, 3), np.int64)
        self.row = lru_cache(maxsize=1024)(self._row)
        """A demand as the kernel takes it."""

    def __len__(self) -> int:
        return len(self._samples)

    @property
    def cards(self) -> list[Card]:
        """One card of each sort."""
        return [card for card, _ in self._samples]

    def number(self, card: Card, *, counted: bool) -> int:
        key = (card.model, card.mode, card.memory_mib, card.cores, card.seats, card.is_instance, counted)
        if key not in self._numbers:
            self._numbers[key] = len(self._samples)
            self._samples.append((card, counted))
            self.array = np.vstack([self.array, card.whole])
            self.row.cache_clear()
        return self._numbers[key]

    def _row(self, demand: Demand) -> list[int]:
        card_request, models = demand

        def need(card: Card, counted: bool) -> int:
            if not models.accepts(card):
                return -kernel.WRONG_MODEL
            if not card_request.suits_mode_of(card, counted=counted):
                return -kernel.WHOLE_ONLY
            return card_request.memory_on(card)

        return [card_request.count, card_request.cores, *(need(*sample) for sample in self._samples)]

    def sizes(self, demand: Demand) -> list[float]:
        """The part of each card type that a demand takes, or 0 if it could not use even an empty one."""
        cores = demand.card_request.cores
        return [
            card.fraction(Share(need, cores)) if 0 < need <= card.memory_mib and cores <= card.cores else 0.0
            for (card, _), need in zip(self._samples, self.row(demand)[kernel.NEED :], strict=True)
        ]
