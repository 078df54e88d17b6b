"""Devices that DRA drivers publish, and what a ResourceClaim holds of them.

Each device, and each of its consumable capacities, is a resource. Those of a pool that belongs to one node
are that host's resources, so the ledger keeps their holders apart with no rule of its own. Those of any other
pool can be reached from several hosts, and are summed over the whole fleet.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from moorage.api.k8s.devices import Attribute, SliceDevice
from moorage.api.k8s.nodes import Taint
from moorage.api.k8s.selectors import NodeSelector
from moorage.ledger.amounts import Amounts

MOST_HOLDERS = 2**20
"""Of a device that allows multiple allocations."""

CounterName = tuple[str, str]
"""A counter set, and a counter in it."""


class Capacity(NamedTuple):
    """One capacity of a device, with its request policy. Amounts are in thousandths."""

    name: str
    """As its slice spells it, with or without the driver's domain."""
    qualified_name: str
    value: int
    default: int
    valid_values: tuple[int, ...] = ()
    least: int = 0
    most: int | None = None
    step: int | None = None


class Partition(NamedTuple):
    """How much of its card a MIG device is, as parts of one."""

    memory: float
    cores: float


class DeviceType(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """All that decides what a request would take of a device, once its selectors have passed."""

    driver: str
    is_shareable: bool = False
    capacities: tuple[Capacity, ...] = ()
    taints: tuple[Taint, ...] = ()
    """Only those that keep a claim off."""
    partition: Partition | None = None

    @property
    def most_holders(self) -> int:
        return MOST_HOLDERS if self.is_shareable else 1


@dataclass(frozen=True, eq=False, slots=True)
class Device:
    driver: str
    pool: str
    published: SliceDevice
    type: DeviceType
    resource: str
    """Counts its holders."""
    counters: Mapping[CounterName, int]
    """What it takes of its pool's counters while anybody holds it."""
    node_name: str = ""
    node_selector: NodeSelector | None = None
    """With neither this nor a name, every node reaches it."""
    card: str = ""
    """The id of the card that it is, or is a part of."""

    @property
    def name(self) -> str:
        return self.published.name

    def attribute(self, qualified_name: str) -> Attribute | None:
        attributes = self.published.attributes
        return attributes.get(qualified_name) or attributes.get(
            qualified_name.removeprefix(f"{self.driver}/")
        )

    def is_reached_from(self, node: str, labels: Mapping[str, str]) -> bool:
        if self.node_name:
            return self.node_name == node
        return self.node_selector is None or self.node_selector.admits(node, labels)


def device_resource(pool_key: str, device: str) -> str:
    return f"device {pool_key}/{device}"


def capacity_resource(device_resource: str, capacity: str) -> str:
    return f"{device_resource} {capacity}"


@dataclass(frozen=True, eq=False)
class DevicePool:
    """The newest generation of a driver's pool. Any change to its slices makes a new object."""

    key: str
    devices: Mapping[str, Device]
    counters: Mapping[CounterName, int] = field(default_factory=dict)
    node: str = ""
    """Set if all of it belongs to one node."""
    problem: str = ""
    """Why nothing can be allocated from it, if so."""

    @property
    def has_cards(self) -> bool:
        return any(device.card for device in self.devices.values())

    def offered(self) -> dict[str, int]:
        offered = {}
        for device in self.devices.values():
            offered[device.resource] = device.type.most_holders
            if device.type.is_shareable:
                for capacity in device.type.capacities:
                    offered[capacity_resource(device.resource, capacity.name)] = capacity.value
        return offered


class HeldDevices(msgspec.Struct, frozen=True, gc=False):
    """What one ResourceClaim holds."""

    key: str
    """The ResourceClaim's. It is empty while a claim that is one pod's own is only being decided on."""
    amounts: Amounts
    """On one host. The ledger's claim that lists this record has them among its own amounts."""
    fleet_wide: dict[str, int] = {}
    node_selector: NodeSelector | None = None
    """Where its pods can run."""


class DeviceTotals:
    """The part of all ResourceClaims' devices that no one host can answer for."""

    def __init__(self) -> None:
        self.fleet_wide: Counter[str] = Counter()
        self.changes = 0
        """Counts the changes to `fleet_wide`."""
        self.nominations: Counter[str] = Counter()
        """By ResourceClaim, how many nominations keep devices for it."""
        self._by_key: dict[str, dict[str, HeldDevices]] = {}

    def held_by(self, key: str) -> HeldDevices | None:
        """None unless that ResourceClaim is allocated, or about to be."""
        return next(iter(self._by_key.get(key, {}).values()), None)

    def count(self, claim_id: str, held: HeldDevices, sign: int, *, is_running: bool) -> None:
        for name, amount in held.fleet_wide.items():
            self.changes += 1
            self.fleet_wide[name] += sign * amount
            if not self.fleet_wide[name]:
                del self.fleet_wide[name]
        if not held.key:
            return
        if not is_running:
            self.nominations[held.key] += sign
            if not self.nominations[held.key]:
                del self.nominations[held.key]
            return
        listed_by = self._by_key.setdefault(held.key, {})
        if sign > 0:
            listed_by[claim_id] = held
        else:
            listed_by.pop(claim_id, None)
        if not listed_by:
            del self._by_key[held.key]
