"""What the scheduler writes to a pod's ResourceClaims before its Binding, and what it takes back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from msgspec.structs import replace

from moorage.api import hami, quantity
from moorage.api.k8s.devices import DeviceClass, DeviceConfig
from moorage.api.k8s.pods import ExtendedResourceClaimStatus, Pod, RequestMapping
from moorage.api.k8s.resource_claims import (
    EXTENDED_RESOURCE_CLAIM,
    FINALIZER,
    AllocatedDevices,
    AllocationResult,
    CapacityRequests,
    Consumer,
    DeviceClaim,
    DeviceResult,
    ExactRequest,
    NamedRequest,
    ResourceClaim,
    claim_names,
)
from moorage.api.meta import moment
from moorage.errors import MoorageError
from moorage.ledger.hosts import Host
from moorage.placement.devices.extended import giver_of
from moorage.placement.model.device_requests import (
    EXTENDED_RESOURCES,
    Allocation,
    DeviceGrant,
    extended_request_name,
    split_extended_request_name,
)
from moorage.placement.model.placement import Placement
from moorage.placement.model.requests import CardRequest

_LONGEST_POD_NAME = 38
"""Leaves a claim's name within 63 characters."""


class ClaimUse(NamedTuple):
    """One ResourceClaim that a pod needs."""

    key: str
    uid: str
    """As it was when the pod was placed. Empty for one that has yet to be made."""
    allocation: Allocation | None
    """None if it is allocated already, or if another pod's attempt is allocating it."""

    @property
    def is_for_extended_resources(self) -> bool:
        return self.allocation is not None and self.allocation.is_for_extended_resources


def claim_uses(
    pod: Pod, placement: Placement, claims: Mapping[str, ResourceClaim], suffix: str
) -> list[ClaimUse]:
    """`suffix` makes the name unique of a claim that has to be made for the pod's extended resources."""
    names = claim_names(pod)
    names[EXTENDED_RESOURCES] = (
        f"{pod.metadata.name[:_LONGEST_POD_NAME].rstrip('.')}-extended-resources-{suffix}"
    )
    needs = placement.request.devices
    allocations: dict[str, Allocation | None] = {claim.name: None for claim in needs.claims} if needs else {}
    allocations |= {allocation.name: allocation for allocation in placement.allocations}
    uses = []
    for entry, allocation in allocations.items():
        key = f"{pod.metadata.namespace}/{names[entry]}"
        uid = claims[key].metadata.uid if key in claims else ""
        keyed = allocation and allocation._replace(held=replace(allocation.held, key=key))
        uses.append(ClaimUse(key, uid, keyed))
    return uses


# The claim for extended resources.


def extended_claim(pod: Pod, use: ClaimUse) -> dict[str, Any]:
    assert use.allocation is not None
    requests = []
    for request in dict.fromkeys(grant.request for grant in use.allocation.grants):
        capacity = {name: quantity.show_milli(amount) for name, amount in request.capacity}
        exactly = ExactRequest(
            request.class_name, count=request.count, capacity=CapacityRequests(capacity) if capacity else None
        )
        requests.append(NamedRequest(_mapping(pod, request.name).request_name, exactly))
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.metadata.name, "uid": pod.metadata.uid}
    metadata = {
        "name": use.key.partition("/")[2],
        "namespace": pod.metadata.namespace,
        "annotations": {EXTENDED_RESOURCE_CLAIM: "true"},
        "finalizers": [FINALIZER],
        "ownerReferences": [owner | {"controller": True}],
    }
    return {"metadata": metadata, "spec": {"devices": DeviceClaim(tuple(requests))}}


def extended_status(
    pod: Pod, use: ClaimUse, card_requests: Sequence[CardRequest]
) -> ExtendedResourceClaimStatus:
    """Tells the kubelet which container gets the devices of which request."""
    assert use.allocation is not None
    names = dict.fromkeys(grant.request.name for grant in use.allocation.grants)
    mappings = [_mapping(pod, name) for name in names]
    for card_request in card_requests:
        giver = giver_of(card_request, card_requests)
        name = extended_request_name(giver.position, hami.GPU)
        if giver is not card_request and name in names:
            container = pod.all_containers[card_request.position]
            mappings.append(replace(_mapping(pod, name), container_name=container.name))
    return ExtendedResourceClaimStatus(use.key.partition("/")[2], tuple(mappings))


def _mapping(pod: Pod, request_name: str) -> RequestMapping:
    position, resource = split_extended_request_name(request_name)
    container = pod.all_containers[position]
    place = sorted(container.resources.limits | container.resources.requests).index(resource)
    return RequestMapping(container.name, resource, f"container-{position}-request-{place}")


# The allocation.


def allocation_result(
    pod: Pod,
    claim: ResourceClaim,
    allocation: Allocation,
    classes: Mapping[str, DeviceClass],
    now: float,
    new_share_id: Callable[[], str],
) -> AllocationResult:
    grants = allocation.grants
    if allocation.is_for_extended_resources:
        grants = tuple(_with_stored_name(pod, grant) for grant in grants)
    results = tuple(_result(grant, new_share_id) for grant in grants)
    devices = AllocatedDevices(results, tuple(_config(claim, grants, classes)))
    # kube-scheduler adds no pod to an allocation that lacks its time.
    return AllocationResult(devices, allocation.held.node_selector, moment(now))


def _with_stored_name(pod: Pod, grant: DeviceGrant) -> DeviceGrant:
    return grant._replace(request=replace(grant.request, name=_mapping(pod, grant.request.name).request_name))


def _result(grant: DeviceGrant, new_share_id: Callable[[], str]) -> DeviceResult:
    request, device, consumed, _ = grant
    return DeviceResult(
        request=request.name,
        driver=device.driver,
        pool=device.pool,
        device=device.name,
        admin_access=request.admin_access,
        tolerations=request.tolerations,
        binding_conditions=device.published.binding_conditions,
        binding_failure_conditions=device.published.binding_failure_conditions,
        share_id=new_share_id() if device.type.is_shareable else "",
        consumed_capacity={name: quantity.show_milli(amount) for name, amount in consumed},
    )


def _config(
    claim: ResourceClaim, grants: tuple[DeviceGrant, ...], classes: Mapping[str, DeviceClass]
) -> Iterator[DeviceConfig]:
    """A driver lets a later entry override an earlier one, so the classes' come first."""
    requests = list(dict.fromkeys(grant.request for grant in grants))
    for class_name in dict.fromkeys(request.class_name for request in requests):
        if class_name not in classes:
            raise MoorageError(f"DeviceClass {class_name} was deleted")
        names = tuple(request.name for request in requests if request.class_name == class_name)
        for config in classes[class_name].spec.config:
            yield DeviceConfig(config.opaque, names, "FromClass")
    for config in claim.wanted.config:
        if not config.requests or any(request.is_named_by(config.requests) for request in requests):
            yield DeviceConfig(config.opaque, config.requests, "FromClaim")


class ClaimStep(Enum):
    """What has to happen next to a claim, before its pod can be bound."""

    ADD_FINALIZER = auto()
    ALLOCATE = auto()
    RESERVE = auto()
    AWAIT_ALLOCATION = auto()
    """Another pod's attempt is writing it."""
    NOTHING = auto()


def next_step(
    claim: ResourceClaim, use: ClaimUse, pod: Pod, host: Host, sent: AllocationResult | None
) -> ClaimStep:
    """`sent` is the allocation that this attempt has tried to write. Raises MoorageError to give up."""
    if claim.metadata.deletion_timestamp or use.uid not in ("", claim.metadata.uid):
        raise MoorageError(f"ResourceClaim {use.key} was deleted")
    stored = claim.status.allocation
    if stored is None and use.allocation is None:
        return ClaimStep.AWAIT_ALLOCATION
    if stored is None:
        return ClaimStep.ALLOCATE if FINALIZER in claim.metadata.finalizers else ClaimStep.ADD_FINALIZER
    if use.allocation and (sent is None or _devices_in(sent) != _devices_in(stored)):
        raise MoorageError(f"ResourceClaim {use.key} was allocated by somebody else meanwhile")
    if stored.node_selector and not stored.node_selector.admits(host.name, host.labels):
        raise MoorageError(f"ResourceClaim {use.key} has devices that node {host.name} cannot reach")
    return ClaimStep.NOTHING if claim.is_reserved_for(pod) else ClaimStep.RESERVE


def _devices_in(allocation: AllocationResult) -> list[tuple[str, str, str]]:
    return [(result.pool_key, result.device, result.share_id) for result in allocation.devices.results]


def reserved_for(claim: ResourceClaim, pod: Pod) -> tuple[Consumer, ...]:
    return (*claim.status.reserved_for, Consumer("pods", pod.metadata.name, pod.metadata.uid))


def unmet_binding_condition(claim: ResourceClaim) -> str:
    """Empty once the pod may be bound. Raises MoorageError if a driver says that it never may."""
    unmet = ""
    for result in claim.results:
        device = (result.driver, result.pool, result.device, result.share_id)
        true_now = {
            condition.type
            for status in claim.status.devices
            if (status.driver, status.pool, status.device, status.share_id) == device
            for condition in status.conditions or ()
            if condition.status == "True"
        }
        where = f"device {result.device} of ResourceClaim {claim.key}"
        for failure in true_now.intersection(result.binding_failure_conditions):
            raise MoorageError(f"the driver could not make {where} ready: it says {failure}")
        for condition_type in result.binding_conditions:
            if condition_type not in true_now:
                unmet = f"{where} does not have the condition {condition_type}"
    return unmet


# Taking it back.


def released(kept: tuple[Consumer, ...]) -> dict[str, Any]:
    """The patch that leaves a claim only these consumers. With none, it keeps no device either."""
    if kept:
        return {"status": {"reservedFor": kept}}
    return {"status": {"reservedFor": None, "allocation": None, "devices": None}}
