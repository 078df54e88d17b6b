"""Large gangs avoid nodes that failed lately: faults repeat, and one stops the whole gang."""

import numpy as np

from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.framework.steps import Weigher
from moorage.placement.model.columns import Mask, Scores

_LARGE_CARDS = 16
_LATELY_SECONDS = 7 * 86400


def hosts_to_avoid(cycle_state: CycleState) -> Mask | None:
    """None unless the request is that of a large gang's member, and a host has failed lately."""
    request, view, listers = cycle_state.request, cycle_state.view, cycle_state.listers
    if not (request.pod_info and request.pod_info.gang):
        return None
    cards = sum(card_request.count for card_request in request.card_requests)
    if cards * listers.gang_size(request.pod_info.gang) < _LARGE_CARDS:
        return None
    failed_at = listers.columns.get(
        view, view.host_generations, "failed at", lambda host_state: host_state.host.failed_at, np.float64
    )
    avoided = failed_at > view.now - _LATELY_SECONDS
    return avoided if avoided.any() else None


def _no_recent_failure(cycle_state: CycleState, _: Mask) -> Scores | None:
    avoided = hosts_to_avoid(cycle_state)
    return None if avoided is None else np.asarray(~avoided, np.float64)


NO_RECENT_FAILURE = Weigher("no-recent-failure", _no_recent_failure, 1.25)
