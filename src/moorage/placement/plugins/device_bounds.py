"""What can be said of a request's DRA devices on all hosts at once.

These are bounds: they spare `device_fit` only the hosts that are sure to fail it.
"""

from collections.abc import Callable, Iterator

import numpy as np

from moorage.ledger.devices import MOST_HOLDERS, DevicePool
from moorage.ledger.host_state import HostState
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.framework.steps import FilterMask
from moorage.placement.model.columns import Counts, Mask, Scores
from moorage.placement.model.device_requests import (
    Alternatives,
    DeviceNeeds,
    DeviceRequest,
    Selectors,
)
from moorage.placement.model.reasons import Reason, Rejection
from moorage.placement.packing.table import AbovePriority, CapacityView
from moorage.placement.plugins.node_affinity import selected, tolerated


def everywhere(cycle_state: CycleState) -> Rejection | None:
    """Why no host would do, whoever left it."""
    view = cycle_state.view
    for claim in _needs(cycle_state).claims:
        if claim.requests and view.is_nominated(claim.key) and not view.devices_of(claim.key):
            problem = f"another pod of ResourceClaim {claim.key} waits for room that is being cleared for it"
            return Rejection(Reason.CLAIM_NOMINATED, problem, "wait")
    # A selector that fails on a device of any node that the pod may use keeps it off all of them.
    for alternatives in _own_requests(cycle_state):
        for request in alternatives:
            if error := _selector_error(cycle_state, request.selectors):
                return Rejection(Reason.DEVICE_SELECTOR, error, "repair the selector")
    return None


def _selector_error(cycle_state: CycleState, selectors: Selectors) -> str:
    def error_on(host_state: HostState) -> str:
        matches = (cycle_state.listers.devices.match(selectors, pool) for pool in host_state.host.pools)
        return next((match.error for match in matches if match.error), "")

    erring = cycle_state.hosts_where(("selector fails", selectors), lambda one: bool(error_on(one)))
    if not erring.any():
        return ""
    usable = erring & selected(cycle_state) & tolerated(cycle_state)
    return error_on(cycle_state.view.at(int(usable.argmax()))) if usable.any() else ""


def device_masks(cycle_state: CycleState) -> Iterator[FilterMask]:
    yield FilterMask(_within_reach(cycle_state), Reason.CLAIM_ELSEWHERE, lambda _: None)

    def reasons(refused: Mask) -> dict[Reason, int]:
        in_use = int((refused & could_ever_fit(cycle_state)).sum())
        return {Reason.DEVICES_IN_USE: in_use, Reason.NO_MATCHING_DEVICE: int(refused.sum()) - in_use}

    capacity_view = CapacityView.of(cycle_state.request, cycle_state.view.now)
    yield FilterMask(most_copies(cycle_state, capacity_view) > 0, reasons, lambda _: None)


def could_ever_fit(cycle_state: CycleState) -> Mask:
    """Whoever leaves."""
    return most_copies(cycle_state, CapacityView.EMPTY) > 0


def most_copies(cycle_state: CycleState, capacity_view: CapacityView | AbovePriority) -> Counts:
    """How many such pods each host's devices could serve at most."""
    copies = np.where(_within_reach(cycle_state), MOST_HOLDERS, 0)
    for alternatives in _own_requests(cycle_state):
        of_request = sum(_copies(cycle_state, request, capacity_view) for request in alternatives)
        copies = np.minimum(copies, of_request)
    for resource in _needs(cycle_state).extended:
        by_class = np.minimum.reduce([_copies(cycle_state, one, capacity_view) for one in resource.requests])
        copies = np.minimum(
            copies, np.where(_offered_by_kubelet(cycle_state, resource.name), copies, by_class)
        )
    return copies


def preference(cycle_state: CycleState) -> Scores | None:
    """For each host, how early the alternatives are that it may be able to meet. Each step counts 1."""
    capacity_view = CapacityView.of(cycle_state.request, cycle_state.view.now)
    total = None
    for alternatives in _own_requests(cycle_state):
        if len(alternatives) > 1:
            possible = [_copies(cycle_state, request, capacity_view) > 0 for request in alternatives]
            steps = len(alternatives) - 1 - np.argmax(possible, axis=0)
            total = steps if total is None else total + steps
    return None if total is None else np.asarray(total, np.float64)


def _own_requests(cycle_state: CycleState) -> Iterator[Alternatives]:
    """Those that the pod cannot count on another to have allocated."""
    for claim in _needs(cycle_state).claims:
        if not (claim.is_shared or cycle_state.view.devices_of(claim.key)):
            yield from claim.requests


def _within_reach(cycle_state: CycleState) -> Mask:
    """Of the claims that are allocated."""
    mask = cycle_state.everywhere(True)
    for claim in _needs(cycle_state).claims:
        held = cycle_state.view.devices_of(claim.key)
        if held and held.node_selector:
            mask &= cycle_state.listers.columns.selected(cycle_state.view, held.node_selector)
    return mask


def _offered_by_kubelet(cycle_state: CycleState, resource: str) -> Mask:
    return cycle_state.hosts_where(("offers", resource), lambda one: bool(one.host.resources.get(resource)))


def _copies(
    cycle_state: CycleState, request: DeviceRequest, capacity_view: CapacityView | AbovePriority
) -> Counts:
    view = cycle_state.view
    devices = cycle_state.listers.devices
    selectors = request.selectors
    if request.admin_access:
        capacity_view = CapacityView.EMPTY

    def free_in(pool: DevicePool, holders: Callable[[str], int]) -> int:
        matching, error = devices.match(selectors, pool)
        # The allocator has more to say of these than that they are in use.
        if error or (matching and pool.problem):
            return MOST_HOLDERS
        return sum(max(device.type.most_holders - holders(device.resource), 0) for device in matching)

    def free_on(host_state: HostState) -> int:
        if not host_state.host.pools:
            return 0
        used = capacity_view.used(host_state, view.now).resources
        return sum(free_in(pool, lambda name: used.get(name, 0)) for pool in host_state.host.pools)

    free = cycle_state.count_in_host_states(("free devices", selectors, capacity_view), free_on)
    for pool in devices.fleet_wide_pools.values():
        free = free + free_in(
            pool, (lambda _: 0) if capacity_view is CapacityView.EMPTY else view.fleet_wide_use
        )
    copies = free // request.least_count
    return np.where(copies > 0, MOST_HOLDERS, 0) if request.admin_access else copies


def _needs(cycle_state: CycleState) -> DeviceNeeds:
    return cycle_state.request.devices or DeviceNeeds()
