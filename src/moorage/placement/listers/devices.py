"""DRA's classes, claims and pools, and which devices pass which selectors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple
from weakref import WeakKeyDictionary

from moorage.api.cel import Budget, DeviceFacts, SelectorError, Version, compile_selector
from moorage.api.fields import seconds
from moorage.api.k8s.devices import CLASS_RESOURCE_PREFIX, Attribute, DeviceClass, SliceDevice
from moorage.api.k8s.resource_claims import ResourceClaim
from moorage.ledger.devices import Device, DevicePool
from moorage.placement.model.columns import Recent
from moorage.placement.model.device_requests import DeviceNeeds, Selectors

_MOST_SELECTORS = 256
# One evaluation has a limit of its own. These keep a selector from costing that much on every device.
_COST_OF_THE_FLEET = 100_000
_COST_OF_EACH_DEVICE = 100


class Gate(Enum):
    """A feature gate of the API server. Only what it stores, or drops, shows whether one is on."""

    UNKNOWN = auto()
    ON = auto()
    OFF = auto()


class Match(NamedTuple):
    devices: tuple[Device, ...] = ()
    error: str = ""
    """A selector that fails does not mean "no": it keeps the pod waiting."""


@dataclass
class _Matches:
    by_pool: WeakKeyDictionary[DevicePool, Match] = field(default_factory=WeakKeyDictionary)
    budget: Budget = field(default_factory=lambda: Budget(_COST_OF_THE_FLEET))


class Devices:
    def __init__(self, claims: Mapping[str, ResourceClaim] | None = None) -> None:
        self.claims = {} if claims is None else claims
        self.classes: dict[str, DeviceClass] = {}
        self.unreadable_classes: dict[str, str] = {}
        """Why, by name."""
        self.pools: dict[str, DevicePool] = {}
        self.fleet_wide_pools: dict[str, DevicePool] = {}
        self.unusable_pools: dict[str, DevicePool] = {}
        self.users: dict[str, set[str]] = {}
        """By claim, the keys of the pods that name it and have not ended."""
        self.extended_resources = Gate.UNKNOWN
        """The gate DRAExtendedResource."""
        self._by_resource: dict[str, list[DeviceClass]] = {}
        self._matches: Recent[_Matches] = Recent(_MOST_SELECTORS)

    def set_pool(self, key: str, pool: DevicePool | None) -> None:
        for index in (self.pools, self.fleet_wide_pools, self.unusable_pools):
            index.pop(key, None)
        if pool is None:
            return
        self.pools[key] = pool
        if not pool.node:
            self.fleet_wide_pools[key] = pool
        if pool.problem:
            self.unusable_pools[key] = pool

    def set_class(self, name: str, device_class: DeviceClass | None) -> None:
        self.classes.pop(name, None)
        if device_class:
            self.classes[name] = device_class
        if device_class and device_class.spec.extended_resource_name:
            self.extended_resources = Gate.ON
        self._by_resource = {}
        for one in sorted(self.classes.values(), key=_newest_first):
            self._by_resource[CLASS_RESOURCE_PREFIX + one.key] = [one]
            if one.spec.extended_resource_name:
                self._by_resource.setdefault(one.spec.extended_resource_name, []).append(one)

    def classes_for(self, resource: str) -> list[DeviceClass]:
        """Those that serve an extended resource, with the one that Kubernetes would choose first."""
        return [] if self.extended_resources is Gate.OFF else self._by_resource.get(resource, [])

    def unusable_pool_for(self, needs: DeviceNeeds) -> str:
        """Names one that has devices for the pod and can give none out, if there is one."""
        selectors = {one.selectors for claim in needs.claims for request in claim.requests for one in request}
        for pool in self.unusable_pools.values():
            if any(self.match(one, pool).devices for one in selectors):
                return f"pool {pool.key} {pool.problem}"
        return ""

    def match(self, selectors: Selectors, pool: DevicePool) -> Match:
        matches = self._matches.get(selectors) or self._matches.put(selectors, _Matches())
        match = matches.by_pool.get(pool)
        if match is None:
            match = matches.by_pool[pool] = self._match(selectors, pool, matches.budget)
        return match

    def _match(self, selectors: Selectors, pool: DevicePool, budget: Budget) -> Match:
        if selectors.of_request:
            # Many requests share a class, whose verdicts are then worked out once.
            candidates, error = self.match(Selectors(selectors.of_class), pool)
        else:
            candidates, error = tuple(pool.devices.values()), ""
        if error:
            return Match(error=error)
        expressions = selectors.of_request or selectors.of_class
        # Selectors that have spent all they had get no more, or they would cost that much again on each pool.
        if budget.left > 0:
            budget.left += _COST_OF_EACH_DEVICE * len(candidates)
        passing = []
        for device in candidates:
            try:
                if passes(expressions, device.driver, device.published, budget):
                    passing.append(device)
            except SelectorError as failure:
                return Match(error=f"{failure}, on device {pool.key}/{device.name}")
        return Match(tuple(passing))


def passes(
    expressions: Iterable[str], driver: str, device: SliceDevice, budget: Budget | None = None
) -> bool:
    """Raises SelectorError."""
    facts = DeviceFacts(
        driver,
        {name: value for name, one in device.attributes.items() if (value := _value(one)) is not None},
        {name: capacity.value for name, capacity in device.capacity.items()},
        device.allow_multiple_allocations,
    )
    return all(compile_selector(expression).matches(facts, budget) for expression in expressions)


def _value(attribute: Attribute) -> int | bool | str | Version | None:
    if attribute.string is not None:
        return attribute.string
    if attribute.version is not None:
        return Version(attribute.version)
    return attribute.boolean if attribute.integer is None else attribute.integer


def _newest_first(device_class: DeviceClass) -> tuple[float, str]:
    return -seconds(device_class.metadata.creation_timestamp, 0), device_class.key
