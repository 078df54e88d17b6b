"""Whether a host has the DRA devices that a request needs. It is part of `host_fit`, so always runs."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

import numpy as np
from msgspec.structs import replace

from moorage.api import hami
from moorage.ledger.amounts import CARDS_WITHOUT_IDS, Amounts, Share
from moorage.ledger.devices import MOST_HOLDERS, DevicePool
from moorage.ledger.host_state import HostState
from moorage.ledger.hosts import Card, Handover
from moorage.placement.devices.allocator import Allocator
from moorage.placement.devices.extended import card_alternatives
from moorage.placement.devices.usage import DeviceUsage
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.framework.steps import FilterMask
from moorage.placement.listers.devices import Devices
from moorage.placement.model.columns import Counts, Mask, Scores
from moorage.placement.model.device_requests import (
    EXTENDED_RESOURCES,
    Allocation,
    Alternatives,
    ClaimRequest,
    DeviceGrant,
    DeviceNeeds,
    DeviceRequest,
    Selectors,
    extended_request_name,
)
from moorage.placement.model.placement import Grants
from moorage.placement.model.reasons import Reason, Rejection
from moorage.placement.model.requests import CardRequest, Request
from moorage.placement.packing.table import AbovePriority, CapacityView
from moorage.placement.plugins.card_choice import card_refusal
from moorage.placement.plugins.node_affinity import selected, tolerated

_TRIES_ON_A_HOST = 20_000
_TRIES_IN_A_DECISION = 60_000
_TRIES_AFTER_THAT = 100
"""On each further host, so that one hard claim cannot hold up the queue for long."""
_NO_NEEDS = DeviceNeeds()


# One host, exactly.


def allocate(
    cycle_state: CycleState, host_state: HostState, used: Amounts, preferred_cards: Collection[str]
) -> tuple[Allocation, ...] | Rejection:
    """For those of the pod's claims that have no allocation yet."""
    claims = _claims_to_allocate(cycle_state, host_state)
    if isinstance(claims, Rejection):
        return claims
    if not claims:
        return ()
    host = host_state.host
    check_card = partial(_card_refusal, cycle_state, host_state, used)
    usage = DeviceUsage(
        {card.id: card for card in host.cards}, used, cycle_state.view.fleet_wide_use, check_card
    )
    most_tries = _TRIES_ON_A_HOST if cycle_state.device_tries < _TRIES_IN_A_DECISION else _TRIES_AFTER_THAT
    allocator = Allocator(cycle_state.listers.devices, host, usage, preferred_cards, most_tries)
    outcome = allocator.allocate(claims)
    cycle_state.device_tries += max(allocator.tries - _TRIES_AFTER_THAT, 0)
    return outcome


def from_plugins(cycle_state: CycleState, host_state: HostState) -> Iterator[tuple[str, int]]:
    """The extended resources that a class could serve, but that this node's kubelet offers itself."""
    for resource in (cycle_state.request.devices or _NO_NEEDS).extended:
        if host_state.host.resources.get(resource.name):
            yield resource.name, resource.amount


def container_grants(request: Request, allocations: tuple[Allocation, ...]) -> Grants:
    """The cards that containers' limits have come to, on a node that has only a DRA driver."""
    allocation = next(one for one in allocations if one.name == EXTENDED_RESOURCES)
    by_request: dict[str, list[hami.Grant]] = {}
    for grant in allocation.grants:
        if grant.share:
            card = hami.Grant(grant.device.card, grant.share.memory_mib, grant.share.cores)
            by_request.setdefault(grant.request.name, []).append(card)
    names = (extended_request_name(one.position, hami.GPU) for one in request.card_requests)
    return tuple(tuple(by_request.get(name, ())) for name in names)


def _claims_to_allocate(cycle_state: CycleState, host_state: HostState) -> list[ClaimRequest] | Rejection:
    request = cycle_state.request
    host = host_state.host
    needs = request.devices or _NO_NEEDS
    claims = []
    for claim in needs.claims:
        held = cycle_state.view.devices_of(claim.key)
        if held is None and claim.key and not claim.requests:
            return Rejection(Reason.CLAIM_ELSEWHERE, f"ResourceClaim {claim.key} is being released", "wait")
        if held is None:
            claims.append(claim)
        elif held.node_selector and not held.node_selector.admits(host.name, host.labels):
            problem = f"ResourceClaim {claim.key} is allocated, and the node cannot reach its devices"
            return Rejection(Reason.CLAIM_ELSEWHERE, problem, "make room on a node that can")

    extended: list[Alternatives] = []
    for resource in needs.extended:
        if not host.resources.get(resource.name):
            extended += ((one,) for one in resource.requests)
    for card_request in request.container_card_requests if host.handover is Handover.DRA else ():
        alternatives = card_alternatives(cycle_state.listers.devices, host, card_request)
        if isinstance(alternatives, Rejection):
            return alternatives
        extended.append(alternatives)
    return [*claims, ClaimRequest(EXTENDED_RESOURCES, tuple(extended))] if extended else claims


def _card_refusal(
    cycle_state: CycleState, host_state: HostState, used: Amounts, card: Card, use: Share, grant: DeviceGrant
) -> Reason | None:
    """A card that comes by a claim is held to the rules of any other."""
    assert grant.share is not None
    if host_state.host.card_fault:
        return Reason.CARDS_UNAVAILABLE
    if host_state.block(cycle_state.window, cycle_state.view.now, wants_cards=True):
        return Reason.NODE_CLOSED
    if CARDS_WITHOUT_IDS in used.resources and not card.by_claim_only:
        # The kubelet has given some of the cards to others, and nothing says which.
        return Reason.CARDS_PUBLISHED_TWICE
    if grant.device.type.taints:
        card = replace(card, cordoned=False)
    wanted = CardRequest(memory_mib=grant.share.memory_mib, cores=grant.share.cores, by_claim=True)
    return card_refusal(card, use, wanted, cycle_state.request.rules, counted=False)


# All hosts at once. These are bounds: they spare the allocator only the hosts that are sure to fail.


def everywhere(cycle_state: CycleState) -> Rejection | None:
    """A selector that fails on a device of any node that the pod may use keeps it off all of them."""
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


def unusable_pool(devices: Devices, needs: DeviceNeeds) -> str:
    """Names one that has devices for the pod and can give none out, if there is one."""
    selectors = {one.selectors for claim in needs.claims for request in claim.requests for one in request}
    for pool in devices.unusable_pools.values():
        if any(devices.match(one, pool).devices for one in selectors):
            return f"pool {pool.key} {pool.problem}"
    return ""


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
    for resource in (cycle_state.request.devices or _NO_NEEDS).extended:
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
    for claim in (cycle_state.request.devices or _NO_NEEDS).claims:
        if not (claim.is_shared or cycle_state.view.devices_of(claim.key)):
            yield from claim.requests


def _within_reach(cycle_state: CycleState) -> Mask:
    """Of the claims that are allocated."""
    mask = cycle_state.everywhere(True)
    for claim in (cycle_state.request.devices or _NO_NEEDS).claims:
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
    copies = free // max(request.count, 1)
    return np.where(copies > 0, MOST_HOLDERS, 0) if request.admin_access else copies
