"""ResourceClaims: what a pod asks of DRA drivers, and what it was given."""

from datetime import datetime
from functools import lru_cache
from typing import Literal

import msgspec

from moorage.api.k8s.devices import API, DeviceConfig, DeviceSelector, pool_key
from moorage.api.k8s.pods import Pod, Toleration
from moorage.api.k8s.selectors import NodeSelector
from moorage.api.meta import Condition, Kind, Object, Wire
from moorage.errors import InputError

FINALIZER = "resource.kubernetes.io/delete-protection"
EXTENDED_RESOURCE_CLAIM = "resource.kubernetes.io/extended-resource-claim"
"""Annotation on a claim that a scheduler made for a pod's extended resources."""
FIELD_MANAGER_PREFIX = "moorage-leader-"
MOST_DEVICES = 32
MOST_CONSUMERS = 256


class _Strict(msgspec.Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """A field of a later Kubernetes may narrow what is asked for, so none can be passed over."""


class DeviceToleration(Toleration, frozen=True):
    toleration_seconds: int | None = None


class CapacityRequests(_Strict):
    requests: dict[str, str] = {}


class ExactRequest(_Strict):
    """A request's `exactly`, or with a name one of its `firstAvailable`."""

    device_class_name: str
    name: str = ""
    selectors: tuple[DeviceSelector, ...] = ()
    allocation_mode: Literal["ExactCount", "All"] = "ExactCount"
    count: int = 1
    admin_access: bool = False
    tolerations: tuple[DeviceToleration, ...] = ()
    capacity: CapacityRequests | None = None


class NamedRequest(_Strict):
    name: str
    exactly: ExactRequest | None = None
    first_available: tuple[ExactRequest, ...] = ()


class Constraint(_Strict):
    requests: tuple[str, ...] = ()
    match_attribute: str = ""
    distinct_attribute: str = ""


class DeviceClaim(_Strict):
    requests: tuple[NamedRequest, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    config: tuple[DeviceConfig, ...] = ()


class ResourceClaimSpec(_Strict):
    devices: DeviceClaim = msgspec.field(default_factory=DeviceClaim)


class DeviceResult(Wire):
    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool = False
    tolerations: tuple[DeviceToleration, ...] = ()
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()
    share_id: str = msgspec.field(name="shareID", default="")
    consumed_capacity: dict[str, str] = {}

    @property
    def pool_key(self) -> str:
        return pool_key(self.driver, self.pool)


class AllocatedDevices(Wire):
    results: tuple[DeviceResult, ...] = ()
    config: tuple[DeviceConfig, ...] = ()


class AllocationResult(Wire):
    devices: AllocatedDevices = msgspec.field(default_factory=AllocatedDevices)
    node_selector: NodeSelector | None = None
    allocation_timestamp: datetime | None = None


class Consumer(Wire):
    resource: str
    name: str
    uid: str
    api_group: str = ""


class DeviceStatus(Wire):
    driver: str
    pool: str
    device: str
    share_id: str = msgspec.field(name="shareID", default="")
    conditions: tuple[Condition, ...] | None = None


class ResourceClaimStatus(Wire):
    allocation: AllocationResult | None = None
    reserved_for: tuple[Consumer, ...] = ()
    devices: tuple[DeviceStatus, ...] = ()


class ResourceClaim(Object):
    spec: msgspec.Raw = msgspec.Raw(b"{}")
    """Read by `wanted`, so that a spec that is not understood does not hide the claim's allocation."""
    status: ResourceClaimStatus = msgspec.field(default_factory=ResourceClaimStatus)

    def __post_init__(self) -> None:
        # Otherwise it would keep alive the whole page of the list that it came in.
        self.spec = self.spec.copy()

    @property
    def wanted(self) -> DeviceClaim:
        """Raises InputError, naming the field, for a spec that is not understood. Do not change it."""
        return read_spec(bytes(self.spec))

    @property
    def results(self) -> tuple[DeviceResult, ...]:
        return self.status.allocation.devices.results if self.status.allocation else ()

    @property
    def is_for_extended_resources(self) -> bool:
        return self.metadata.annotations.get(EXTENDED_RESOURCE_CLAIM) == "true"

    def is_reserved_for(self, pod: Pod) -> bool:
        return any(consumer.uid == pod.metadata.uid for consumer in self.status.reserved_for)

    def is_owned_by(self, pod: Pod) -> bool:
        return any(owner.uid == pod.metadata.uid for owner in self.metadata.owner_references)


RESOURCE_CLAIMS = Kind(API, "ResourceClaim", "resourceclaims", ResourceClaim, namespaced=True)


@lru_cache(maxsize=1024)
def read_spec(text: bytes) -> DeviceClaim:
    try:
        return msgspec.json.decode(text, type=ResourceClaimSpec).devices
    except msgspec.ValidationError as error:
        raise InputError(str(error).replace("`$", "`spec")) from error


def claim_names(pod: Pod) -> dict[str, str | None]:
    """The name of the claim for each entry of `spec.resourceClaims`. None for one that is yet to be made.

    An entry for which kube-controller-manager says that no claim is needed is left out.
    """
    made = {status.name: status.resource_claim_name for status in pod.status.resource_claim_statuses}
    names = {
        entry.name: entry.resource_claim_name or made.get(entry.name) for entry in pod.spec.resource_claims
    }
    return {entry: name for entry, name in names.items() if name != ""}


def claim_keys(pod: Pod) -> tuple[str, ...]:
    """Of all the claims that the pod is known to use."""
    extended = pod.status.extended_resource_claim_status
    if not (pod.spec.resource_claims or extended):
        return ()
    names = [*claim_names(pod).values(), extended.resource_claim_name if extended else None]
    return tuple(dict.fromkeys(f"{pod.metadata.namespace}/{name}" for name in names if name))


def field_manager(epoch: str) -> dict[str, str]:
    """The query by which a write to a claim's status tells the fence whose it is.

    The API server drops annotations from such a write before any policy sees it.
    """
    return {"fieldManager": f"{FIELD_MANAGER_PREFIX}{epoch}"}
