"""Offers freed room to unschedulable work in the queue's order, and wakes one class at a time.

A host is first compared with every class by arrays. The first class that is left gets an exact look. If that
fails, all the classes that are like it are ruled out with it. Once the room has been taken, the arrays rule
out the rest, so a freed card costs the same however much work waits.
"""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from moorage.ledger.amounts import CPU, MEMORY, Amounts
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import Ledger
from moorage.placement.engine.engine import Engine, most_copies
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.model.columns import Mask, Recent
from moorage.placement.model.reasons import Rejection
from moorage.placement.model.requests import Request
from moorage.placement.model.reserved_room import NOTHING_RESERVED, ReservedRoom
from moorage.placement.packing.table import AbovePriority
from moorage.placement.plugins.host_fit import fit
from moorage.placement.plugins.node_affinity import suits
from moorage.placement.plugins.pod_affinity import clashes_on
from moorage.placement.queue.backfill import BackfillReservations
from moorage.placement.queue.queue import Queue
from moorage.placement.queue.unschedulable import Unschedulable, size_of
from moorage.placement.queue.waiting import EquivalenceClass

_LOOKS_IN_A_STEP = 64
_MOST_ANSWERS = 1024


class FreedRoom:
    def __init__(self, ledger: Ledger, engine: Engine, queue: Queue, backfill: BackfillReservations) -> None:
        self._ledger = ledger
        self._engine = engine
        self._queue = queue
        self._table = queue.unschedulable
        self._backfill = backfill
        self._answers = Recent[bool](_MOST_ANSWERS)
        self._compared_at: dict[str, int] = {}
        """The generation in which each offered host was last compared with the table."""

    def offer(self, host_state: HostState) -> None:
        name = host_state.host.name
        wants_room = self._table.columns["wants_room"]
        offer = self._table.offers[name] = wants_room.copy()
        self._compared_at.pop(name, None)
        self._narrow(name)
        too_little = wants_room & ~offer & self._table.columns["could_starve"]
        if too_little.any():
            self._backfill.note_too_little(
                too_little & roughly_fitting(host_state, Amounts(), self._table.columns)
            )

    def withdraw_offers(self) -> None:
        self._table.offers.clear()
        self._compared_at.clear()

    def wake_next(self) -> bool:
        """Wake the first class that can use freed room, unless active work comes before it.

        Returns False if it has to look further before the next decision can be made.
        """
        table = self._table
        for host in list(table.offers):
            self._narrow(host)
        if not table.offers:
            return True
        active = self._queue.first()
        before = self._queue.position(active) if active else None
        offered = self._offered()
        row = table.first(offered)
        order = None
        for _ in range(_LOOKS_IN_A_STEP):
            equivalence_class = table.at(row)
            if before is not None and self._queue.position(self._queue.head(equivalence_class)) > before:
                return True
            if self._consider_for_offers(equivalence_class, row):
                self._queue.wake([equivalence_class])
                return True
            offered = self._offered()
            order = table.in_order(offered) if order is None else order[offered[order]]
            if not len(order):
                self.withdraw_offers()
                return True
            row = int(order[0])
        return False

    def _offered(self) -> Mask:
        first, *others = self._table.offers.values()
        return np.logical_or.reduce([first, *others]) if others else first

    def _narrow(self, host: str) -> None:
        offer = self._table.offers[host]
        host_state = self._ledger.host_state(host)
        if host_state and self._compared_at.get(host) != host_state.generation:
            self._compared_at[host] = host_state.generation
            offer &= self._could_fit(host_state, offer)
        if not (host_state and host_state.known and offer.any()):
            del self._table.offers[host]
            self._compared_at.pop(host, None)

    def _could_fit(self, host_state: HostState, among: Mask) -> Mask:
        columns = self._table.columns
        now = self._ledger.now
        passing = roughly_fitting(host_state, host_state.occupied(now), columns)
        for priority in sorted(_priorities(host_state), reverse=True):
            preemptors = among & (columns["preempts_below"] > priority)
            if preemptors.any():
                staying = AbovePriority(priority + 1).used(host_state, now)
                passing |= preemptors & roughly_fitting(host_state, staying, columns)
                among = among & ~preemptors
        return passing

    def _consider_for_offers(self, equivalence_class: EquivalenceClass, row: int) -> bool:
        for host, offer in self._table.offers.items():
            host_state = self._ledger.host_state(host)
            if not (offer[row] and host_state):
                continue
            try:
                if self._consider(equivalence_class, host_state, offer):
                    return True
            except Exception:
                # Its decision meets the same failure, and reports it.
                return True
            offer[row] = False
        return False

    def _consider(self, equivalence_class: EquivalenceClass, host_state: HostState, offer: Mask) -> bool:
        """Whether to wake the class. A no takes out of `offer` the classes that would get the same."""
        unschedulable = self._table[equivalence_class]
        columns = self._table.columns
        row = self._table.row_of(equivalence_class)
        if not unschedulable.copies:
            return True

        # 1. May it use this node at all?
        requests = [request for request in unschedulable.requests if suits(host_state.host, request)]
        if not requests:
            offer &= (columns["nodes"] != columns["nodes"][row]) | (columns["copies"] == 0)
            return False
        if self._is_still_filtered_out(unschedulable, host_state):
            return False

        # 2. Could it make room here by preempting?
        if unschedulable.preempts_below > min(_priorities(host_state), default=math.inf):
            return self._gang_has_room(unschedulable, host_state, NOTHING_RESERVED, preempting=True)

        # 3. Does a pod of it fit?
        if not any(self._fits(host_state, request, NOTHING_RESERVED) for request in unschedulable.requests):
            too_large = self._no_smaller(equivalence_class, host_state)
            self._backfill.note_too_little(offer & too_large)
            offer &= ~too_large
            return False
        if unschedulable.blocked_on_host and all(self._clashes(host_state, request) for request in requests):
            return False

        # 4. Does it still, beside what earlier work has reserved?
        work = self._queue.head(equivalence_class)
        reserved = self._backfill.reserved_from(work)
        if not any(self._fits(host_state, request, reserved) for request in unschedulable.requests):
            if columns["needs_backfill_news"][row]:
                equivalence_class.knows_of_backfill = True
                return True
            offer &= ~self._no_smaller(equivalence_class, host_state) | columns["needs_backfill_news"]
            return False

        # 5. Is there room for the rest of its gang?
        if self._gang_has_room(unschedulable, host_state, reserved, preempting=False):
            return True
        if unschedulable.reserves:
            return self._backfill.reconsider_for(work, host_state.host.name, self._ledger.now)
        same_nodes = columns["nodes"] == columns["nodes"][row]
        no_fewer = columns["copies"] >= unschedulable.copies
        cannot_preempt = columns["preempts_below"] <= self._lowest_priority()
        offer &= ~(self._no_smaller(equivalence_class, host_state) & same_nodes & no_fewer & cannot_preempt)
        return False

    def _no_smaller(self, equivalence_class: EquivalenceClass, host_state: HostState) -> Mask:
        """The classes that fit on the host only if this one does."""
        columns = self._table.columns
        row = self._table.row_of(equivalence_class)
        lowest = min(_priorities(host_state), default=math.inf)
        alike = (columns["size"] == columns["size"][row]) & (columns["preempts_below"] <= lowest)
        if host_state.has_holds or self._backfill.has_any:
            requests = self._table[equivalence_class].requests
            alike &= columns["seconds"] >= max(request.seconds for request in requests)
        return np.asarray(alike)

    def _is_still_filtered_out(self, unschedulable: Unschedulable, host_state: HostState) -> bool:
        """Whether a filter refused the host that has had no cause to change its mind."""
        filtered = unschedulable.refusal.filtered
        row = host_state.row
        if unschedulable.blocked_on_host or row >= len(filtered) or filtered[row]:
            return False
        return bool(self._ledger.host_generations[row] <= unschedulable.host_generation)

    def _gang_has_room(
        self, unschedulable: Unschedulable, host_state: HostState, reserved: ReservedRoom, *, preempting: bool
    ) -> bool:
        """Whether the fleet, or the host's topology domain, could take enough pods."""
        if unschedulable.copies == 1:
            return True
        preempting = preempting or unschedulable.preempts_below > self._lowest_priority()
        cycle_state = self._engine.cycle_state(self._ledger, unschedulable.requests[0], reserved=reserved)
        copies = most_copies(
            cycle_state, AbovePriority(int(unschedulable.preempts_below)) if preempting else None
        )
        if unschedulable.topology:
            codes = self._engine.listers.columns.paths(self._ledger, unschedulable.topology).codes
            copies = copies[codes == codes[host_state.row]]
        return int(copies.sum()) >= unschedulable.copies

    def _lowest_priority(self) -> float:
        return min(self._ledger.tally.priorities, default=math.inf)

    def _clashes(self, host_state: HostState, request: Request) -> bool:
        return clashes_on(host_state, request, self._engine.listers.namespace_labels)

    def _fits(self, host_state: HostState, request: Request, reserved: ReservedRoom) -> bool:
        reserved = reserved.against(request.window(self._ledger.now))
        here = tuple(one for one in reserved.backfill if host_state.host.name in one.amounts)
        lifetime = request.seconds if host_state.has_holds else None
        key: Hashable = (host_state.generation, size_of(request), lifetime, here)
        known = self._answers.get(key)
        if known is None:
            # Left out is all that changes without the host: limits, quotas, and the rule on MIG instances.
            bare = replace(request, pod_info=None)
            kept = ReservedRoom(here) if here else NOTHING_RESERVED
            cycle_state = CycleState(self._ledger, bare, self._engine.listers, reserved=kept)
            known = self._answers.put(key, not isinstance(fit(cycle_state, host_state), Rejection))
        return known


def _priorities(host_state: HostState) -> set[int]:
    return {claim.priority for claim in host_state.claims.values() if claim.pod_info}


def roughly_fitting(host_state: HostState, used: Amounts, needs: dict[str, NDArray[Any]]) -> Mask:
    """A few comparisons that pass whatever fits beside `used`, and some that does not."""
    host = host_state.host
    free_cpu = max(host.resources.get(CPU, 0) - used.resources.get(CPU, 0), 0)
    free_memory = max(host.resources.get(MEMORY, 0) - used.resources.get(MEMORY, 0), 0)
    passing = (needs["cpu"] <= free_cpu) & (needs["memory"] <= free_memory)
    # One card in dynamic MIG mode can serve for several.
    if any(card.profiles for card in host.cards):
        return passing
    left = [
        (card.memory_mib - use.memory_mib, card.cores - use.cores)
        for card, use in zip(host.cards, host_state.card_use(used), strict=True)
        if use.memory_mib < card.memory_mib
    ]
    passing &= needs["cards"] <= len(left)
    if left and passing.any():
        for name, amounts in zip(("mib", "cores"), zip(*left, strict=True), strict=True):
            # By the number of cards wanted, what the least roomy of the roomiest has left.
            least = np.array([math.inf, *sorted(amounts, reverse=True)])
            passing &= needs[name] <= least.take(needs["cards"], mode="clip")
    return passing
