"""Keeps whole racks free: of hosts that are otherwise as good, a pod takes one in the fullest rack."""

import numpy as np

from moorage.ledger.host_state import HostState
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.framework.steps import Weigher
from moorage.placement.model.columns import Mask, Scores
from moorage.placement.model.topology import above_nodes

_WIDER_LEVEL = 1 / 64
"""How much a level counts, beside the one below it."""


def _is_idle(host_state: HostState) -> int:
    return bool(host_state.host.cards) and not any(
        one.amounts.card_count for one in host_state.claims.values()
    )


def _fullest_rack(cycle_state: CycleState, _: Mask) -> Scores | None:
    levels = above_nodes(cycle_state.listers.default_topology)
    if not (levels and cycle_state.request.card_requests):
        return None
    idle = cycle_state.count_in_host_states("idle for racks", _is_idle)
    cost = np.zeros(len(idle))
    for depth in range(len(levels)):
        totals = cycle_state.listers.columns.paths(cycle_state.view, levels[: depth + 1]).totals(idle)
        cost = cost * _WIDER_LEVEL + totals / max(totals.max(), 1)
    return np.asarray(1 - cost / max(cost.max(), 1), np.float64)


WHOLE_RACKS = Weigher("whole-racks", _fullest_rack, 1e-6)
"""It only breaks ties, so that it costs packing nothing."""
