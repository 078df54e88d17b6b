"""Whether a request fits a host, which no pipeline can switch off, and the packing weigher."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from moorage.api import quantity
from moorage.ledger.amounts import CPU, MEMORY, PODS, Amounts
from moorage.ledger.claims import Window
from moorage.ledger.host_state import HostState
from moorage.ledger.hosts import Handover, Host
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.framework.steps import FilterMask, Weigher
from moorage.placement.model.columns import Mask, Scores
from moorage.placement.model.device_requests import Allocation
from moorage.placement.model.placement import Grants
from moorage.placement.model.reasons import Reason, Rejection
from moorage.placement.model.requests import CardPolicy, CardRules, NodePolicy
from moorage.placement.model.reserved_room import NOTHING_RESERVED
from moorage.placement.packing import kernel
from moorage.placement.packing.table import CapacityView
from moorage.placement.plugins import device_bounds, device_fit, resource_quotas, slot_groups, team_limits
from moorage.placement.plugins.card_choice import SHARE_REASONS, Misfit, choose_cards, misfit_rejection
from moorage.placement.sources.effective_requests import granted, peak
from moorage.placement.sources.node_kinds import handover_rejection

_SHORT_OF = {CPU: Reason.INSUFFICIENT_CPU, MEMORY: Reason.INSUFFICIENT_MEMORY, PODS: Reason.TOO_MANY_PODS}
_VERDICTS = {
    kernel.NO_CPU: Reason.INSUFFICIENT_CPU,
    kernel.NO_MEMORY: Reason.INSUFFICIENT_MEMORY,
    kernel.NO_PODS: Reason.TOO_MANY_PODS,
    kernel.UNAVAILABLE: Reason.CARDS_UNAVAILABLE,
    kernel.FEW_CARDS: Reason.NODE_INSUFFICIENT_DEVICE,
    kernel.UNHEALTHY: Reason.CARD_NOT_HEALTH,
    kernel.CORDONED: Reason.CARD_CORDONED,
    kernel.WRONG_MODEL: Reason.CARD_TYPE_MISMATCH,
    kernel.WHOLE_ONLY: Reason.WHOLE_CARDS_ONLY,
    **{kernel.CARD_FIT + verdict: reason for verdict, reason in SHARE_REASONS.items()},
}


class Fit(NamedTuple):
    grants: Grants
    amounts: Amounts
    parent: str | None = None
    allocations: tuple[Allocation, ...] = ()


_OUTSIDE = Rejection(
    Reason.OUTSIDE_PARENT, "its reservation has no room for it here", "enlarge the reservation"
)
_PUBLISHED_TWICE = Rejection(
    Reason.CARDS_PUBLISHED_TWICE,
    "ResourceClaims hold some of its cards, and NVIDIA's stock plugin could hand out the same ones",
    "run either that plugin or the DRA driver on a node",
)


def fit_masks(cycle_state: CycleState) -> Iterator[FilterMask]:
    """These only spare `fit` the hosts that are sure to fail it, so they have nothing of their own to say."""
    request, verdicts = cycle_state.request, cycle_state.ranking.verdicts
    if request.parent:
        roomy = slot_groups.idle_cards(cycle_state) >= slot_groups.cards_needed_inside(request)
        yield FilterMask(roomy, Reason.OUTSIDE_PARENT, lambda _: None)

    if request.devices:
        yield from device_bounds.device_masks(cycle_state)

    def reasons(refused: Mask) -> dict[Reason, int]:
        # A node whose registration cannot be read has no cards for the kernel to find fault with.
        faulty = cycle_state.hosts_where("card fault", lambda a: bool(a.host.card_fault)) & bool(
            request.card_requests
        )
        codes = np.where(faulty, kernel.UNAVAILABLE, verdicts)[refused]
        counts = np.bincount(codes, minlength=kernel.CODES).tolist()
        return {reason: counts[code] for code, reason in _VERDICTS.items()}

    fits = verdicts == kernel.FITS
    mig = _mig_hosts(cycle_state)
    yield FilterMask(fits if mig is None else fits | mig, reasons, lambda _: None)
    for name, wanted in request.resources:
        if name not in _SHORT_OF:
            yield FilterMask(
                _has_free(cycle_state, name, wanted), Reason.INSUFFICIENT_RESOURCE, lambda _: None
            )
    if (within := team_limits.hosts_within(cycle_state)) is not None:
        yield FilterMask(*within, lambda _: None)
    if cycle_state.reserved is not NOTHING_RESERVED:
        yield FilterMask(not_reserved(cycle_state), Reason.KEPT, lambda _: None)


def not_reserved(cycle_state: CycleState) -> Mask:
    """The hosts that may still have cards for the request, beside what is kept from it."""
    reserved, now, allowed = cycle_state.reserved, cycle_state.view.now, cycle_state.everywhere(True)

    def has_no_card_left(host_state: HostState) -> bool:
        used = host_state.occupied(now)
        if (more := reserved.beside(host_state, used)) is used:
            return False
        pairs = zip(host_state.host.cards, host_state.card_use(more), strict=True)
        return all(use.memory_mib >= card.memory_mib for card, use in pairs)

    if cycle_state.request.card_requests and (reserved.backfill or reserved.idle_cards):
        hosts = None if reserved.idle_cards else (host for one in reserved.backfill for host in one.amounts)
        allowed &= ~cycle_state.listers.columns.get(
            cycle_state.view,
            cycle_state.generations,
            ("kept", reserved.key),
            has_no_card_left,
            np.bool_,
            hosts,
        )
    allowed[list(reserved.rows)] = False
    return allowed


def _mig_hosts(cycle_state: CycleState) -> Mask | None:
    """The kernel wants distinct cards, but one card in dynamic MIG mode can supply several instances."""
    if all(card_request.count == 1 for card_request in cycle_state.request.card_requests):
        return None
    mig = cycle_state.hosts_where("dynamic MIG", lambda a: any(card.profiles for card in a.host.cards))
    return mig if mig.any() else None


def _has_free(cycle_state: CycleState, name: str, wanted: int) -> Mask:
    capacity_view, now = CapacityView.of(cycle_state.request, cycle_state.view.now), cycle_state.view.now

    def free(host_state: HostState) -> int:
        return max(
            host_state.host.resources.get(name, 0)
            - capacity_view.used(host_state, now).resources.get(name, 0),
            0,
        )

    return cycle_state.count_in_host_states(("free", capacity_view, name), free) >= wanted


def fit(
    cycle_state: CycleState, host_state: HostState, preferred_cards: Collection[int] = ()
) -> Fit | Rejection:
    if cycle_state.request.parent:
        return _fit_inside(cycle_state, host_state, cycle_state.request.parent)
    used = cycle_state.used(host_state)
    if rejection := next(shortages(cycle_state, host_state, used), None):
        return rejection
    return _fitted(cycle_state, host_state, used, preferred_cards)


def _fitted(
    cycle_state: CycleState, host_state: HostState, used: Amounts, preferred_cards: Collection[int]
) -> Fit | Rejection:
    found = cards_and_devices(cycle_state, host_state, used, preferred_cards)
    if isinstance(found, Rejection):
        return found
    found.amounts.resources.update(cycle_state.request.resources)
    if cycle_state.request.devices:
        found.amounts.resources.update(device_fit.from_plugins(cycle_state, host_state))
    return team_limits.on(cycle_state, host_state.host, found.amounts) or found


def _fit_inside(cycle_state: CycleState, host_state: HostState, parent: str) -> Fit | Rejection:
    """A child is promised room until its parent ends, so each end among the holds is a case of its own."""
    request, now = cycle_state.request, cycle_state.view.now
    holds, idle = host_state.begun(parent, now), host_state.idle(parent, now)
    outcome: Fit | Rejection = _OUTSIDE
    for end in sorted({hold.window.end for hold in holds}, reverse=True):
        window = cycle_state.window.within(Window(end=end))
        used = host_state.in_the_way(
            now, window, running=request.running, evictable=request.evictable, parent=holds[0].family
        )
        if rejection := next(shortages(cycle_state, host_state, used, window), None):
            outcome = rejection
            continue
        lasting = {card for hold in holds if hold.window.end >= end for card in hold.amounts.cards}
        own = [
            i for i, card in enumerate(host_state.host.cards) if card.id in lasting and card.id in idle.cards
        ]
        if not (request.overflow or host_state.host.counted):
            used = slot_groups.confined(host_state, used, idle, own)
        outcome = _fitted(cycle_state, host_state, used, own)
        if isinstance(outcome, Fit):
            ending = [hold for hold in holds if hold.window.end == end]
            if home := slot_groups.home(host_state, outcome.amounts, ending, idle, overflow=request.overflow):
                return outcome._replace(parent=home.id)
            outcome = _OUTSIDE
    return outcome


def shortages(
    cycle_state: CycleState, host_state: HostState, used: Amounts, window: Window | None = None
) -> Iterator[Rejection]:
    """Everything but the cards themselves that keeps the request off this host."""
    request, host = cycle_state.request, host_state.host
    if block := host_state.block(
        window or cycle_state.window, cycle_state.view.now, wants_cards=bool(request.card_requests)
    ):
        yield Rejection(Reason.NODE_CLOSED, block.message, "resolve that, or wait until it ends")
    from_plugins = device_fit.from_plugins(cycle_state, host_state) if request.devices else ()
    for name, wanted in (*request.resources, *from_plugins):
        free = max(host.resources.get(name, 0) - used.resources.get(name, 0), 0)
        if wanted > free:
            fix = f"ask for {name}: {quantity.show(name, free)} or less"
            yield Rejection(
                _SHORT_OF.get(name, Reason.INSUFFICIENT_RESOURCE),
                f"less than {quantity.show(name, wanted)} {name} is free",
                fix if free and name != PODS else f"free some {name}",
            )


def cards_and_devices(
    cycle_state: CycleState, host_state: HostState, used: Amounts, preferred_cards: Collection[int]
) -> Fit | Rejection:
    """The amounts are only theirs."""
    request, host = cycle_state.request, host_state.host
    grants = _cards_for(cycle_state, host_state, used, preferred_cards)
    if isinstance(grants, Rejection):
        return grants
    # A hold needs no claim: it only keeps the cards for pods that will have one.
    needs_a_claim = bool(grants) and host.handover is Handover.DRA and request.running
    found = Fit(grants, Amounts() if needs_a_claim else _charge(cycle_state, host, grants))
    if request.devices or needs_a_claim:
        chosen = {grant.card for cards in grants for grant in cards} if needs_a_claim else set()
        preferred = chosen or {host.cards[index].id for index in preferred_cards}
        allocated = _with_devices(cycle_state, host_state, used, found, preferred)
        if isinstance(allocated, Rejection):
            return allocated
        found = allocated
    if cycle_state.listers.quotas.by_namespace:
        return resource_quotas.on(cycle_state, host, found.amounts) or found
    return found


def _cards_for(
    cycle_state: CycleState, host_state: HostState, used: Amounts, preferred_cards: Collection[int]
) -> Grants | Rejection:
    """For the containers that ask by their limits."""
    request, host = cycle_state.request, host_state.host
    card_requests = request.container_card_requests
    if not card_requests:
        return ()
    if host.card_fault:
        return Rejection(Reason.CARDS_UNAVAILABLE, host.card_fault, "repair the node")
    if rejection := handover_rejection(host, request.rules.injection_mode):
        return rejection
    if host.counted and used.cards and device_fit.claims_hold_plugins_cards(host_state):
        return _PUBLISHED_TWICE
    use, rules = host_state.card_use(used), _rules(cycle_state)
    grants = choose_cards(host, use, card_requests, rules, preferred_cards, used.resources)
    return misfit_rejection(host, grants, rules) if isinstance(grants, Misfit) else grants


def _with_devices(
    cycle_state: CycleState, host_state: HostState, used: Amounts, found: Fit, preferred_cards: set[str]
) -> Fit | Rejection:
    if found.amounts.card_count:
        used = Amounts.sum((used, found.amounts))
    allocations = device_fit.allocate(cycle_state, host_state, used, preferred_cards)
    if isinstance(allocations, Rejection):
        return allocations
    for allocation in allocations:
        found.amounts.add(allocation.held.amounts)
    grants = found.grants
    if grants and host_state.host.handover is Handover.DRA:
        grants = device_fit.container_grants(cycle_state.request, allocations)
    return Fit(grants, found.amounts, allocations=allocations)


def _charge(cycle_state: CycleState, host: Host, grants: Grants) -> Amounts:
    pairs = zip(cycle_state.request.container_card_requests, grants, strict=True)
    return peak((card_request.role, granted(cards, counted=host.counted)) for card_request, cards in pairs)


def _rules(cycle_state: CycleState) -> CardRules:
    """Under HAMi's node policies, cards that name no policy go by HAMi's default for cards."""
    rules, policy = cycle_state.request.rules, cycle_state.request.policy or cycle_state.listers.packer.policy
    if rules.policies or (
        policy not in (NodePolicy.BINPACK, NodePolicy.SPREAD) and rules.weights == (1, 1, 1)
    ):
        return rules
    return msgspec.structs.replace(rules, policies=(CardPolicy.SPREAD,))


def _packing(cycle_state: CycleState, _: Mask) -> Scores:
    if cycle_state.request.parent:
        # The fullest holds first, which keeps the others whole for a larger pod.
        return np.asarray(1 / (2 + slot_groups.idle_cards(cycle_state).clip(0)), np.float64)
    scores = cycle_state.ranking.scores
    if _mig_hosts(cycle_state) is not None:
        scores = np.maximum(scores, 0)
    # An earlier alternative of a claim outweighs any difference in packing.
    steps = device_bounds.preference(cycle_state) if cycle_state.request.devices else None
    return scores if steps is None else (steps + scores.clip(0, 0.999)) / (steps.max() + 1)


PACKING = Weigher("packing", _packing)
