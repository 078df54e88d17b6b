"""For every host, the least that room for a request could cost there. A kernel works it out."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from moorage.ledger.ledger import Change, Generations, Ledger, LedgerView
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.model.columns import Recent, Scores
from moorage.placement.model.pausable import Steps
from moorage.placement.model.requests import Request
from moorage.placement.packing import bounds
from moorage.placement.packing.packer import Packer
from moorage.placement.packing.shapes import shape_of
from moorage.placement.packing.table import CapacityView
from moorage.placement.preemption.host_victims import VictimRule
from moorage.placement.preemption.victim_table import NOTHING_KEPT, KeptRoom, VictimTable, kept_room

_MOST_SHAPES = 64
_MOST_RESERVATIONS = 8
_READS_IN_A_STEP = 16
_MOST_CHANGED_GANGS = 1024


class HostCosts(NamedTuple):
    generations: Generations
    levels: Scores
    prices: Scores
    """Infinite where nothing helps."""

    @classmethod
    def unknown(cls, rows: int) -> "HostCosts":
        return cls(np.zeros(rows, np.int64), np.zeros(rows), np.zeros(rows))


class CostBounds:
    def __init__(self, ledger: Ledger, packer: Packer) -> None:
        self._ledger = ledger
        self._packer = packer
        self._tables: dict[type, VictimTable] = {}
        self._bounds: Recent[HostCosts] = Recent(_MOST_SHAPES)
        self._kept: Recent[tuple[Generations, KeptRoom]] = Recent(_MOST_RESERVATIONS)
        self._changed_gangs: set[str] = set()
        ledger.listeners.append(self._on_change)

    def catch_up(self, view: LedgerView, request: Request, rule: VictimRule) -> Steps[None]:
        """Read the hosts that have changed. Call `of` next, with no pause in between."""
        capacity_view = _capacity_view(request, view.now)
        widest = rule.widest()
        while True:
            if self._changed_gangs:
                self._reread_changed_gangs()
                widest = rule.widest()
            table = self._table(rule, len(view.host_generations))
            self._reread_changed_namespaces(table, widest)
            has_free_room = self._packer.catch_up(view, capacity_view)
            if has_free_room and table.refresh(view, view.generations, widest, _READS_IN_A_STEP):
                return
            yield

    def of(self, cycle_state: CycleState, rule: VictimRule) -> tuple[HostCosts, Generations]:
        """The bounds, and by host a number that changes whenever the price of its victims may have."""
        view = cycle_state.view
        rows = len(cycle_state.generations)
        capacity_view = _capacity_view(cycle_state.request, view.now)
        free = self._packer.table(view, cycle_state.generations, capacity_view)
        victims = self._table(rule, rows)
        shape = shape_of(cycle_state.request)
        kept = self._kept_room(cycle_state)
        key: Hashable = (
            type(rule),
            rule.highest_level,
            capacity_view,
            shape,
            cycle_state.reserved.backfill,
            rows,
        )
        costs = self._bounds.get(key) or self._bounds.put(key, HostCosts.unknown(rows))
        bounds.bound_costs(
            self._packer.as_array(shape),
            float(rule.highest_level),
            victims.serials,
            free.hosts,
            free.cards,
            self._packer.card_types.array,
            victims.spans,
            victims.amounts,
            victims.costs,
            kept.spans,
            kept.amounts,
            costs.generations,
            costs.levels,
            costs.prices,
        )
        return costs, victims.serials

    def _table(self, rule: VictimRule, rows: int) -> VictimTable:
        table = self._tables.get(type(rule))
        if table is None or len(table.generations) != rows:
            table = self._tables[type(rule)] = VictimTable(rows)
        return table

    def _kept_room(self, cycle_state: CycleState) -> KeptRoom:
        reserved = cycle_state.reserved
        if not reserved.backfill:
            return NOTHING_KEPT
        hosts = cycle_state.view.host_generations
        known = self._kept.get(reserved.backfill)
        if known is None or not np.array_equal(known[0], hosts):
            known = self._kept.put(reserved.backfill, (hosts.copy(), kept_room(cycle_state.view, reserved)))
        return known[1]

    def gang_changed(self, key: str) -> None:
        if self._tables:
            self._changed_gangs.add(key)
        if len(self._changed_gangs) > _MOST_CHANGED_GANGS:
            self._reread_changed_gangs()

    def _on_change(self, change: Change) -> None:
        claim = change.new or change.old
        if claim and claim.pod_info and claim.pod_info.gang:
            self.gang_changed(claim.pod_info.gang)

    def _reread_changed_namespaces(self, table: VictimTable, rule: VictimRule) -> None:
        before = table.namespace_states
        table.namespace_states = now = rule.namespace_states()
        changed = [name for name in before.keys() | now.keys() if before.get(name) != now.get(name)]
        rows = [self._ledger.pods.rows[claim.id] for claim in self._ledger.pods_in(changed)]
        table.generations[[row for row in rows if row < len(table.generations)]] = 0

    def _reread_changed_gangs(self) -> None:
        """What it costs to evict a member depends on the other members, which may be on any host."""
        ledger = self._ledger
        while self._changed_gangs:
            members = ledger.tally.gangs.get(self._changed_gangs.pop(), ())
            rows = np.array([ledger.pods.rows[member] for member in members], np.int64)
            for table in self._tables.values():
                table.generations[rows[rows < len(table.generations)]] = 0


def _capacity_view(request: Request, now: float) -> CapacityView:
    return CapacityView.NOW if request.start > now else CapacityView.of(request, now)
