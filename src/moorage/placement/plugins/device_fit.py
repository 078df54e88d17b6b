"""Whether one host has the DRA devices that a request needs. It is part of `host_fit`, so always runs."""

from collections.abc import Collection, Iterator
from functools import partial

from msgspec.structs import replace

from moorage.api import hami
from moorage.ledger.amounts import CARDS_WITHOUT_IDS, Amounts, Share
from moorage.ledger.claims import Claim
from moorage.ledger.devices import HeldDevices
from moorage.ledger.host_state import HostState
from moorage.ledger.hosts import Card, Handover
from moorage.placement.devices.allocator import Allocator
from moorage.placement.devices.extended import card_alternatives, giver_of
from moorage.placement.devices.usage import DeviceUsage
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.listers.devices import Gate
from moorage.placement.model.device_requests import (
    EXTENDED_RESOURCES,
    Allocation,
    Alternatives,
    ClaimRequest,
    DeviceGrant,
    DeviceNeeds,
    extended_request_name,
)
from moorage.placement.model.placement import Grants
from moorage.placement.model.reasons import Reason, Rejection
from moorage.placement.model.requests import CardRequest, InjectionMode, Request
from moorage.placement.plugins import team_limits
from moorage.placement.plugins.card_choice import card_refusal
from moorage.placement.sources.node_kinds import NO_COUNT

_TRIES_ON_A_HOST = 20_000
_TRIES_IN_A_DECISION = 60_000
_TRIES_AFTER_THAT = 100
"""On each further host, so that one hard claim cannot hold up the queue for long."""
_NO_NEEDS = DeviceNeeds()
_GATE_UNKNOWN = Rejection(
    Reason.HANDOVER,
    "nothing shows yet that the gate DRAExtendedResource is on, so no gang or preemptor counts on it",
    "give the node's DeviceClass an extendedResourceName",
)


def allocate(
    cycle_state: CycleState, host_state: HostState, used: Amounts, preferred_cards: Collection[str]
) -> tuple[Allocation, ...] | Rejection:
    """For those of the pod's claims that have no allocation yet, once it can join those that have."""
    claims = []
    for claim in (cycle_state.request.devices or _NO_NEEDS).claims:
        held = cycle_state.view.devices_of(claim.key)
        if held is None and claim.key and not claim.requests:
            return Rejection(Reason.CLAIM_ELSEWHERE, f"ResourceClaim {claim.key} is being released", "wait")
        if held is None:
            claims.append(claim)
        elif rejection := _why_not_join(cycle_state, host_state, held):
            return rejection
        elif _charged_for(host_state, held) is None:
            # Its pod is a victim in this plan, but its devices will not come free.
            used = Amounts.sum((used, held.amounts))

    extended = _extended_requests(cycle_state, host_state)
    if isinstance(extended, Rejection):
        return extended
    if extended:
        claims.append(ClaimRequest(EXTENDED_RESOURCES, extended))
    return _search(cycle_state, host_state, used, claims, preferred_cards) if claims else ()


def from_plugins(cycle_state: CycleState, host_state: HostState) -> Iterator[tuple[str, int]]:
    """The extended resources that a class could serve, but that this node's kubelet offers itself."""
    for resource in (cycle_state.request.devices or _NO_NEEDS).extended:
        if host_state.host.resources.get(resource.name):
            yield resource.name, resource.amount


def container_grants(request: Request, allocations: tuple[Allocation, ...]) -> Grants:
    """The cards that containers' limits have come to, on a node that has only a DRA driver."""
    allocation = next(one for one in allocations if one.is_for_extended_resources)
    by_request: dict[str, list[hami.Grant]] = {}
    for grant in allocation.grants:
        if grant.share:
            card = hami.Grant(grant.device.card, grant.share.memory_mib, grant.share.cores)
            by_request.setdefault(grant.request.name, []).append(card)
    grants = []
    for card_request in request.card_requests:
        name = extended_request_name(giver_of(card_request, request.card_requests).position, hami.GPU)
        grants.append(tuple(by_request.get(name, ()))[: card_request.count])
    return tuple(grants)


def claims_hold_plugins_cards(host_state: HostState) -> bool:
    """It goes by the holders and not by the slices, which go whenever their driver restarts."""
    not_the_plugins = {card.id for card in host_state.host.cards if card.by_claim_only}
    held = (held for claim in host_state.claims.values() for held in claim.devices)
    return any(one.amounts.cards.keys() - not_the_plugins for one in held)


def _why_not_join(cycle_state: CycleState, host_state: HostState, held: HeldDevices) -> Rejection | None:
    """The pod may outlast the claim's other pods, so it must have a right to the devices itself."""
    host = host_state.host
    if held.node_selector and not held.node_selector.admits(host.name, host.labels):
        problem = f"ResourceClaim {held.key} is allocated, and the node cannot reach its devices"
        return Rejection(Reason.CLAIM_ELSEWHERE, problem, "make room on a node that can")
    holder = _charged_for(host_state, held)
    if holder is None:
        return None
    if host_state.has_holds and _is_promised_to_another(cycle_state, host_state, holder, held):
        problem = f"the devices of ResourceClaim {held.key} are booked, or are being cleared for another pod"
        return Rejection(Reason.CLAIM_PROMISED, problem, "wait for the claim's other pods to end")
    is_in_quota_already = bool(holder.parent or (holder.pod_info and holder.pod_info.guaranteed))
    return None if is_in_quota_already else team_limits.on_taking_over(cycle_state, host, held.amounts)


def _charged_for(host_state: HostState, held: HeldDevices) -> Claim | None:
    return next((claim for claim in host_state.claims.values() if held in claim.devices), None)


def _is_promised_to_another(
    cycle_state: CycleState, host_state: HostState, holder: Claim, held: HeldDevices
) -> bool:
    others = host_state.copy()
    others.remove(holder.id)
    slot = host_state.claims.get(holder.parent or "")
    used = others.in_the_way(
        cycle_state.view.now,
        cycle_state.window,
        running=True,
        evictable=cycle_state.request.evictable,
        parent=slot.family if slot else None,
    )
    over = others.excess(Amounts.sum((used, held.amounts))).beyond(others.excess(held.amounts))
    return over.meets(held.amounts) or not over.resources.keys().isdisjoint(held.amounts.resources)


def _extended_requests(
    cycle_state: CycleState, host_state: HostState
) -> tuple[Alternatives, ...] | Rejection:
    """For the limits that no device plugin serves on this host."""
    request = cycle_state.request
    host = host_state.host
    devices = cycle_state.listers.devices
    found: list[Alternatives] = []
    for resource in (request.devices or _NO_NEEDS).extended:
        if not host.resources.get(resource.name):
            found += ((one,) for one in resource.requests)
    card_requests = request.container_card_requests if host.handover is Handover.DRA else ()
    if card_requests and request.rules.injection_mode is InjectionMode.NONE:
        return NO_COUNT
    for card_request in card_requests:
        if giver_of(card_request, card_requests) is not card_request:
            continue
        alternatives = card_alternatives(devices, host, card_request)
        if isinstance(alternatives, Rejection):
            return alternatives
        found.append(alternatives)
    is_part_of_a_plan = cycle_state.view is not cycle_state.view.base
    if found and is_part_of_a_plan and devices.extended_resources is Gate.UNKNOWN:
        return _GATE_UNKNOWN
    return tuple(found)


def _search(
    cycle_state: CycleState,
    host_state: HostState,
    used: Amounts,
    claims: list[ClaimRequest],
    preferred_cards: Collection[str],
) -> tuple[Allocation, ...] | Rejection:
    host = host_state.host
    cards = {card.id: card for card in host.cards}
    check_card = partial(_card_refusal, cycle_state, host_state, used)
    usage = DeviceUsage(cards, used, cycle_state.view.fleet_wide_use, check_card)
    most_tries = _TRIES_ON_A_HOST if cycle_state.device_tries < _TRIES_IN_A_DECISION else _TRIES_AFTER_THAT
    allocator = Allocator(cycle_state.listers.devices, host, usage, preferred_cards, most_tries)
    outcome = allocator.allocate(claims)
    cycle_state.device_tries += max(allocator.tries - _TRIES_AFTER_THAT, 0)
    return outcome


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
    if card.is_only_tainted:
        # The allocator has found that the request tolerates that.
        card = replace(card, cordoned=False)
    wanted = CardRequest(memory_mib=grant.share.memory_mib, cores=grant.share.cores, is_summary=True)
    return card_refusal(card, use, wanted, cycle_state.request.rules, counted=False)
