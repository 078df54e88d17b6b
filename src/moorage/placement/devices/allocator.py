"""Chooses the devices for all of a pod's claims on one host, by a search with backtracking.

Any choice that meets the claims is valid. The order of the candidates makes it a good one: the cards that the
packing kernel prefers come first, and then the fullest.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from moorage.api.k8s.devices import Attribute
from moorage.api.k8s.resource_claims import MOST_DEVICES
from moorage.api.k8s.selectors import NodeSelector, NodeSelectorTerm, Requirement
from moorage.ledger.amounts import Amounts
from moorage.ledger.devices import Device, DevicePool, HeldDevices
from moorage.ledger.hosts import Host
from moorage.placement.devices.capacity import consumed_on, is_tolerated
from moorage.placement.devices.usage import DeviceUsage
from moorage.placement.listers.devices import Devices
from moorage.placement.model.device_requests import (
    EXTENDED_RESOURCES,
    Allocation,
    Alternatives,
    ClaimRequest,
    DeviceGrant,
    DeviceRequest,
)
from moorage.placement.model.reasons import Reason, Rejection
from moorage.placement.sources.gpu_drivers import share_of
from moorage.placement.sources.held_devices import device_amounts

_WAIT = "wait for the claims or bookings that hold them to end"
_FIXES = {
    Reason.NO_MATCHING_DEVICE: "change the request's class, selectors, count or names of capacities",
    Reason.DEVICE_TAINTED: "tolerate the taint in the request, or repair the device",
    Reason.DEVICE_CAPACITY: f"ask for less capacity, or {_WAIT}",
    Reason.DEVICE_CONSTRAINT: f"check the constraints' attribute names, loosen them, or {_WAIT}",
    Reason.DEVICE_POOL_UNUSABLE: "check the driver that publishes the pool",
    Reason.DEVICE_SELECTOR: "repair the selector",
    Reason.DEVICE_SEARCH_LIMIT: "give the claims fewer requests or constraints",
    Reason.CARDS_PUBLISHED_TWICE: "run either NVIDIA's device plugin or its DRA driver on a node",
    Reason.CARD_TYPE_MISMATCH: "change the pod's annotations about models",
    Reason.CARD_NOT_HEALTH: "repair the cards",
}


class Candidate(NamedTuple):
    pool: DevicePool
    grant: DeviceGrant


class _Wanted(NamedTuple):
    """One request of one claim."""

    claim: ClaimRequest
    alternatives: Alternatives


class _Stop(Exception):
    """No other choice on this host could help."""

    def __init__(self, reason: Reason, problem: str) -> None:
        self.rejection = Rejection(reason, problem, _FIXES[reason])


class Allocator:
    """For one pod on one host."""

    def __init__(
        self,
        devices: Devices,
        host: Host,
        usage: DeviceUsage,
        preferred_cards: Collection[str],
        most_tries: int,
    ) -> None:
        self.tries = 0
        self._devices = devices
        self._host = host
        self._usage = usage
        self._preferred_cards = preferred_cards
        self._most_tries = most_tries
        self._pools = (*host.pools, *devices.fleet_wide_pools.values())
        self._candidates: dict[DeviceRequest, list[Candidate]] = {}
        self._why_short: dict[DeviceRequest, tuple[Reason, str]] = {}
        """For the requests that have too few candidates even by themselves."""
        self._chosen: dict[str, list[Candidate]] = {}
        """By claim."""
        self._was_constrained = False

    def allocate(self, claims: Sequence[ClaimRequest]) -> tuple[Allocation, ...] | Rejection:
        wanted = [_Wanted(claim, alternatives) for claim in claims for alternatives in claim.requests]
        self._chosen = {claim.name: [] for claim in claims}
        try:
            for one in wanted:
                if not any(map(self._has_enough, one.alternatives)):
                    return self._shortage(one)
            if not self._could_all_be_met(wanted) or not self._meet_all(wanted):
                return self._conflict()
        except _Stop as stop:
            return stop.rejection
        return tuple(self._allocation(claim) for claim in claims)

    # Each request by itself.

    def _has_enough(self, request: DeviceRequest) -> bool:
        if request not in self._candidates:
            self._find_candidates(request)
        return request not in self._why_short

    def _find_candidates(self, request: DeviceRequest) -> None:
        found: list[Candidate] = []
        refused = Counter[Reason]()
        unusable = ""
        for pool in self._pools:
            for device in self._matching(request, pool):
                if pool.problem:
                    unusable = f"pool {pool.key} {pool.problem}"
                    continue
                outcome = self._grant(request, pool, device)
                if isinstance(outcome, Reason):
                    refused[outcome] += 1
                else:
                    found.append(Candidate(pool, outcome))
        self._candidates[request] = sorted(found, key=self._order)
        if request.wants_all:
            # A pool with slices missing may have more devices that match.
            unusable = unusable or self._any_unusable_pool()
            is_enough = 0 < len(found) <= MOST_DEVICES and not refused and not unusable
        else:
            is_enough = len(found) >= request.count
        if not is_enough:
            self._why_short[request] = _why_short(request, len(found), refused, unusable)

    def _matching(self, request: DeviceRequest, pool: DevicePool) -> Iterator[Device]:
        host = self._host
        devices, error = self._devices.match(request.selectors, pool)
        if error and self._reaches(pool):
            raise _Stop(Reason.DEVICE_SELECTOR, error)
        for device in devices:
            # A request for all devices means all those that are large enough.
            is_too_small = request.wants_all and consumed_on(device.type, request) is None
            if not is_too_small and (pool.node or device.is_reached_from(host.name, host.labels)):
                yield device

    def _grant(self, request: DeviceRequest, pool: DevicePool, device: Device) -> DeviceGrant | Reason:
        """What the request would take of the device, or why it cannot have it."""
        consumed = consumed_on(device.type, request)
        if consumed is None:
            return Reason.DEVICE_CAPACITY
        if device.type.taints and not is_tolerated(device.type, request):
            return Reason.DEVICE_TAINTED
        card = self._usage.cards.get(device.card)
        grant = DeviceGrant(
            request, device, consumed, share_of(card, device.type, consumed) if card else None
        )
        return grant if request.admin_access else self._usage.refusal(pool, grant) or grant

    def _reaches(self, pool: DevicePool) -> bool:
        host = self._host
        return any(device.is_reached_from(host.name, host.labels) for device in pool.devices.values())

    def _any_unusable_pool(self) -> str:
        unusable = (pool for pool in self._pools if pool.problem and (pool.node or self._reaches(pool)))
        return next((f"pool {pool.key} {pool.problem}" for pool in unusable), "")

    def _order(self, candidate: Candidate) -> tuple[bool, bool, bool, int]:
        """A device that needs no attaching and no other node could use goes first."""
        device = candidate.grant.device
        card = self._usage.cards.get(device.card)
        return (
            bool(device.published.binding_conditions),
            not candidate.pool.node,
            device.card not in self._preferred_cards,
            card.memory_mib - self._usage.on_card(card.id).memory_mib if card else 0,
        )

    # All of them together.

    def _could_all_be_met(self, wanted: Sequence[_Wanted]) -> bool:
        """Nine requests for one of eight devices would otherwise be tried in every order."""
        if len(wanted) == 1:
            return True
        needed = 0
        devices: set[Device] = set()
        for _, alternatives in wanted:
            grants = [one.grant for request in alternatives for one in self._candidates_of(request)]
            if not any(grant.request.admin_access or grant.device.type.is_shareable for grant in grants):
                needed += min(request.least_count for request in alternatives)
                devices.update(grant.device for grant in grants)
        return needed <= len(devices)

    def _candidates_of(self, request: DeviceRequest) -> list[Candidate]:
        return self._candidates[request] if self._has_enough(request) else []

    def _meet_all(self, wanted: Sequence[_Wanted]) -> bool:
        """Each generator on the stack holds one way to meet a request, and gives the next when asked."""
        stack: list[Iterator[bool]] = []
        while len(stack) < len(wanted):
            stack.append(self._ways_to_meet(wanted[len(stack)]))
            while not next(stack[-1], False):
                stack.pop()
                if not stack:
                    return False
        return True

    def _ways_to_meet(self, wanted: _Wanted) -> Iterator[bool]:
        claim = wanted.claim
        for request in wanted.alternatives:
            candidates = self._candidates_of(request)
            count = len(candidates) if request.wants_all else request.count
            if not candidates or len(self._chosen[claim.name]) + count > MOST_DEVICES:
                continue
            yield from self._ways_to_take(claim, candidates, count)

    def _ways_to_take(self, claim: ClaimRequest, candidates: list[Candidate], count: int) -> Iterator[bool]:
        """Each set of `count` different devices, once."""
        if not count:
            yield True
            return
        for index in range(len(candidates) - count + 1):
            if self._can_take(claim, candidates[index]):
                self._take(claim, candidates[index])
                yield from self._ways_to_take(claim, candidates[index + 1 :], count - 1)
                self._give_back(claim)

    def _can_take(self, claim: ClaimRequest, candidate: Candidate) -> bool:
        self.tries += 1
        if self.tries > self._most_tries:
            raise _Stop(Reason.DEVICE_SEARCH_LIMIT, f"no allocation was found in {self._most_tries} tries")
        grant = candidate.grant
        if not grant.device.type.is_shareable and any(
            other.grant.device is grant.device for other in self._chosen[claim.name]
        ):
            return False
        if not grant.request.admin_access and self._usage.refusal(*candidate):
            return False
        if not self._meets_constraints(claim, grant):
            self._was_constrained = True
            return False
        return True

    def _meets_constraints(self, claim: ClaimRequest, grant: DeviceGrant) -> bool:
        for attribute, requests, must_differ in claim.constraints:
            if not grant.request.is_named_by(requests):
                continue
            value = grant.device.attribute(attribute)
            if value is None or value == Attribute():
                return False
            for _, other in self._chosen[claim.name]:
                is_equal = other.device.attribute(attribute) == value
                if other.request.is_named_by(requests) and is_equal == must_differ:
                    return False
        return True

    def _take(self, claim: ClaimRequest, candidate: Candidate) -> None:
        self._chosen[claim.name].append(candidate)
        if not candidate.grant.request.admin_access:
            self._usage.take(*candidate)

    def _give_back(self, claim: ClaimRequest) -> None:
        candidate = self._chosen[claim.name].pop()
        if not candidate.grant.request.admin_access:
            self._usage.give_back(*candidate)

    # The answer.

    def _allocation(self, claim: ClaimRequest) -> Allocation:
        on_the_node = Amounts()
        fleet_wide = Amounts()
        for pool, grant in self._chosen[claim.name]:
            if not grant.request.admin_access:
                total = on_the_node if pool.node else fleet_wide
                total.add(device_amounts(grant.device, grant.consumed, grant.share))
        grants = tuple(grant for _, grant in self._chosen[claim.name])
        held = HeldDevices(claim.key, on_the_node, fleet_wide.resources, _node_selector(self._host, grants))
        return Allocation(claim.name, grants, held)

    def _shortage(self, wanted: _Wanted) -> Rejection:
        reasons = [self._why_short[request] for request in wanted.alternatives]
        # An alternative that has devices here says more than one that has none.
        reason, problem = min(reasons, key=lambda why: why[0] is Reason.NO_MATCHING_DEVICE)
        request = wanted.alternatives[0]
        name = f"claim {wanted.claim.name}, request {request.name.partition('/')[0]}"
        where = f"class {request.class_name}" if wanted.claim.name == EXTENDED_RESOURCES else name
        return Rejection(reason, f"{where}: {problem}", _FIXES.get(reason, _WAIT))

    def _conflict(self) -> Rejection:
        if self._was_constrained:
            reason, problem = Reason.DEVICE_CONSTRAINT, "no set of free devices meets the constraints"
        else:
            reason, problem = Reason.DEVICES_IN_USE, "too few devices are free for all the requests together"
        return Rejection(reason, problem, _FIXES.get(reason, f"ask for fewer, or {_WAIT}"))


def _why_short(
    request: DeviceRequest, free: int, refused: Counter[Reason], unusable: str
) -> tuple[Reason, str]:
    if unusable:
        return Reason.DEVICE_POOL_UNUSABLE, unusable
    matching = free + refused.total()
    if request.wants_all and free > MOST_DEVICES:
        return Reason.NO_MATCHING_DEVICE, f"{free} devices match, and a claim can have {MOST_DEVICES}"
    if not refused or matching < request.least_count:
        asked = "all" if request.wants_all else request.count
        return Reason.NO_MATCHING_DEVICE, f"devices that match: {matching}; asked for: {asked}"
    problem = ", ".join(sorted(f"{count}/{matching} {reason}" for reason, count in refused.items()))
    return refused.most_common(1)[0][0], problem


def _node_selector(host: Host, grants: Sequence[DeviceGrant]) -> NodeSelector | None:
    """The nodes that reach all of the devices. None stands for every node."""
    devices = [grant.device for grant in grants]
    if any(device.node_name or device.published.binds_to_node for device in devices):
        this_node = Requirement("metadata.name", "In", (host.name,))
        return NodeSelector((NodeSelectorTerm(match_fields=(this_node,)),))
    # The API server allows a slice's selector only one term.
    terms = [device.node_selector.node_selector_terms[0] for device in devices if device.node_selector]
    if not terms:
        return None
    expressions = dict.fromkeys(one for term in terms for one in term.match_expressions)
    fields = dict.fromkeys(one for term in terms for one in term.match_fields)
    return NodeSelector((NodeSelectorTerm(tuple(expressions), tuple(fields)),))
