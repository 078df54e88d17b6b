"""How many members each host could take, as arrays. These are upper bounds: only placing is exact."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from moorage.ledger.ledger import LedgerView
from moorage.placement.engine.engine import Engine, most_copies
from moorage.placement.model.columns import Counts
from moorage.placement.model.requests import Request
from moorage.placement.model.reserved_room import ReservedRoom
from moorage.placement.packing.shapes import shape_of
from moorage.placement.packing.table import AbovePriority, CapacityView
from moorage.placement.plugins.slot_groups import idle_cards, slot_group_for

AnyView = CapacityView | AbovePriority | None
"""Which claims count as in the way. None is for the fleet as it is."""


class Batch(NamedTuple):
    """Members that are of one size, and may use the same nodes."""

    request: Request
    size: int

    @property
    def cards_each(self) -> int:
        return shape_of(self.request).demand.card_request.count


def batch_key(request: Request) -> Hashable:
    nodes = (request.tolerations, request.node_selector, request.node_affinity)
    return shape_of(request), request.devices, request.evictable, request.seconds, nodes


def batches_of(requests: Iterable[Request]) -> list[Batch]:
    """The one that takes the most cards comes first."""
    alike: dict[Hashable, list[Request]] = {}
    for request in requests:
        alike.setdefault(batch_key(request), []).append(request)
    batches = [Batch(same[0], len(same)) for same in alike.values()]
    return sorted(batches, key=lambda batch: (-batch.size * batch.cards_each, -batch.size))


class Room(NamedTuple):
    engine: Engine
    view: LedgerView
    reserved: ReservedRoom
    capacity_view: AnyView = None

    def most(self, request: Request) -> Counts:
        """With all that the plan may count on. A team's slots look taken, so it gets the empty fleet's."""
        capacity_view = CapacityView.EMPTY if self.has_slots(request) else self.capacity_view
        return most_copies(self.engine.cycle_state(self.view, request, reserved=self.reserved), capacity_view)

    def free(self, request: Request) -> Counts:
        """With nobody evicted or waited for."""
        copies = most_copies(self.engine.cycle_state(self.view, request, reserved=self.reserved), None)
        return copies + self.in_slots(request) if self.has_slots(request) else copies

    def has_slots(self, request: Request) -> bool:
        return slot_group_for(self.view, request) in self.view.base.slot_groups

    def in_slots(self, request: Request) -> Counts:
        inside = replace(request, parent=slot_group_for(self.view, request))
        idle = idle_cards(self.engine.cycle_state(self.view, inside)).clip(0)
        copies = idle // max(Batch(request, 1).cards_each, 1)
        return np.asarray(np.minimum(copies, self.most(request)), np.int64)
