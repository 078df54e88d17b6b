"""What a pod asks of DRA drivers, and what it is given.

A claim that has no devices and no other pod is known here by its place in the pod, and not by its own name.
So replicas have equal requests, and wait together.
"""

from typing import NamedTuple

import msgspec

from moorage.api.k8s.resource_claims import DeviceToleration
from moorage.ledger.amounts import Share
from moorage.ledger.devices import Device, HeldDevices

ALL = 0
"""The count of a request for all the devices that match."""
EXTENDED_RESOURCES = ""
"""The name of the claim that the scheduler makes. No entry of a pod can have it."""


class Selectors(NamedTuple):
    """CEL expressions, in the order in which they run."""

    of_class: tuple[str, ...]
    of_request: tuple[str, ...] = ()


class DeviceRequest(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """A claim's request, or one of its alternatives."""

    name: str
    """`request`, or `request/alternative`."""
    class_name: str
    selectors: Selectors
    count: int = 1
    capacity: tuple[tuple[str, int], ...] = ()
    """In thousandths."""
    tolerations: tuple[DeviceToleration, ...] = ()
    admin_access: bool = False
    needs_shareable_devices: bool = False
    """For a container's share of a card, which must not be given a whole one."""

    @property
    def wants_all(self) -> bool:
        return self.count == ALL

    @property
    def least_count(self) -> int:
        return 1 if self.wants_all else self.count

    def is_named_by(self, names: tuple[str, ...]) -> bool:
        """As a constraint or a configuration lists its requests."""
        return not names or self.name in names or self.name.partition("/")[0] in names


Alternatives = tuple[DeviceRequest, ...]
"""The first that can be met is taken."""


class AttributeConstraint(NamedTuple):
    attribute: str
    requests: tuple[str, ...]
    must_differ: bool


class ClaimRequest(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    name: str
    """Of its entry in the pod's `spec.resourceClaims`."""
    requests: tuple[Alternatives, ...] = ()
    """Empty once it is allocated."""
    constraints: tuple[AttributeConstraint, ...] = ()
    key: str = ""
    """The ResourceClaim's, if it is allocated or if other pods may use it."""
    is_shared: bool = False
    """Other pods name it too, so this one may need no device of its own."""


class ExtendedResource(NamedTuple):
    """One that a class serves, on nodes whose kubelet does not."""

    name: str
    amount: int
    """What the whole pod takes of a device plugin."""
    requests: tuple[DeviceRequest, ...]
    """One for each container that asks for it."""


class DeviceNeeds(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    claims: tuple[ClaimRequest, ...] = ()
    extended: tuple[ExtendedResource, ...] = ()


def extended_request_name(position: int, resource: str) -> str:
    """Stands for the name in the stored claim, which depends on the container's other resources."""
    return f"{position} {resource}"


def split_extended_request_name(name: str) -> tuple[int, str]:
    position, _, resource = name.partition(" ")
    return int(position), resource


class DeviceGrant(NamedTuple):
    request: DeviceRequest
    device: Device
    consumed: tuple[tuple[str, int], ...] = ()
    """Of each capacity of a device that is shared."""
    share: Share | None = None
    """Of the device's card, if it has one."""


class Allocation(NamedTuple):
    """The devices that were chosen for one claim."""

    name: str
    grants: tuple[DeviceGrant, ...]
    held: HeldDevices

    @property
    def is_for_extended_resources(self) -> bool:
        return self.name == EXTENDED_RESOURCES
