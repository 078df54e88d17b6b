"""Keeps the lister's pools and classes in step with ResourceSlices, DeviceClasses and DeviceTaintRules."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from moorage import clock
from moorage.api import hami
from moorage.api.cel import SelectorError
from moorage.api.k8s.devices import (
    DeviceClass,
    DeviceTaintRule,
    ResourceSlice,
    ResourceSliceSpec,
    SliceDevice,
    TaintedDevices,
)
from moorage.api.k8s.nodes import Taint
from moorage.containment import Listeners
from moorage.kube.cache import Cache, Unreadable
from moorage.ledger.devices import DevicePool
from moorage.placement.listers.devices import Devices, passes
from moorage.placement.sources.device_pools import ClusterRules, device_pool
from moorage.placement.sources.gpu_drivers import GPU_DRIVERS

_RESTART_SECONDS = 600


class DeviceFeed:
    def __init__(
        self,
        devices: Devices,
        slices: Cache[ResourceSlice],
        classes: Cache[DeviceClass],
        rules: Sequence[Cache[DeviceTaintRule]],
    ) -> None:
        self.pool_listeners = Listeners[[DevicePool | None, DevicePool | None]]()
        """Told of a pool as it was and as it is."""
        self.class_listeners = Listeners[[]]()
        self._devices = devices
        self._rules = rules
        self._slices: dict[str, dict[str, ResourceSlice]] = {}
        """By pool and name."""
        self._pool_of: dict[str, str] = {}
        self._on_node: dict[str, dict[str, DevicePool]] = {}
        self._closed_by: dict[str, set[str]] = {}
        """By ResourceClaim that cannot be read, the pools that it may hold devices of."""
        self._withdrawn: dict[str, float] = {}
        """Until when each pool is kept that has lost all its slices."""
        slices.subscribe(self._on_slice, self._on_unreadable_slice)
        classes.subscribe(self._on_class, self._on_unreadable_class)
        for cache in rules:
            cache.subscribe(self._on_rule)

    def pools_on(self, node: str) -> tuple[DevicePool, ...]:
        pools = self._on_node.get(node)
        return tuple(pools[key] for key in sorted(pools)) if pools else ()

    def advance(self, now: float) -> None:
        """Forget the pools whose drivers have not come back."""
        for key in [key for key, until in self._withdrawn.items() if until <= now]:
            del self._withdrawn[key]
            self._set_pool(key, self._devices.pools[key], None)

    def close_pools(self, claim: str, pools: set[str]) -> None:
        """In place of any that were closed for this claim before."""
        before = self._closed_by.pop(claim, set())
        if pools:
            self._closed_by[claim] = pools
        for key in sorted(before ^ pools):
            self._rebuild(key)

    def _on_slice(self, old: ResourceSlice | None, new: ResourceSlice | None) -> None:
        if new is None:
            assert old is not None
            self._drop_slice(old.key)
        elif old is None or old.spec != new.spec or new.key not in self._pool_of:
            # The API server does not let a slice move to another pool.
            self._pool_of[new.key] = new.pool_key
            self._slices.setdefault(new.pool_key, {})[new.key] = new
            self._rebuild(new.pool_key)

    def _on_unreadable_slice(self, key: str, unreadable: Unreadable | None) -> None:
        """Without it its pool is incomplete, and so gives nothing out."""
        if unreadable:
            self._drop_slice(key)

    def _drop_slice(self, key: str) -> None:
        if pool_key := self._pool_of.pop(key, None):
            del self._slices[pool_key][key]
            if not self._slices[pool_key]:
                del self._slices[pool_key]
            self._rebuild(pool_key)

    def _rebuild(self, key: str) -> None:
        old = self._devices.pools.get(key)
        slices = self._slices.get(key)
        new = (
            device_pool(slices.values(), ClusterRules(self._taints_by_rule, self._is_gpu)) if slices else None
        )
        for claim, closed in self._closed_by.items():
            if new and key in closed:
                new = replace(new, problem=f"is named by ResourceClaim {claim}, which cannot be read")
        if new:
            self._withdrawn.pop(key, None)
        elif old and old.has_cards:
            # Its cards would otherwise look lost, and their bookings would move.
            self._withdrawn.setdefault(key, clock.now() + _RESTART_SECONDS)
            new = replace(old, problem="has no ResourceSlice just now: its driver may be restarting")
        self._set_pool(key, old, new)

    def _set_pool(self, key: str, old: DevicePool | None, new: DevicePool | None) -> None:
        self._devices.set_pool(key, new)
        if old and old.node:
            del self._on_node[old.node][key]
            if not self._on_node[old.node]:
                del self._on_node[old.node]
        if new and new.node:
            self._on_node.setdefault(new.node, {})[key] = new
        self.pool_listeners.notify(old, new)

    def _on_class(self, old: DeviceClass | None, new: DeviceClass | None) -> None:
        device_class = new or old
        assert device_class is not None
        self._devices.set_class(device_class.key, new)
        if any(one and one.spec.extended_resource_name == hami.GPU for one in (old, new)):
            for key in [key for key in self._slices if key.partition("/")[0] not in GPU_DRIVERS]:
                self._rebuild(key)
        for rule in self._all_rules():
            selector = rule.spec.device_selector
            if selector and selector.device_class_name == device_class.key:
                self._rebuild_for(selector)
        self.class_listeners.notify()

    def _on_unreadable_class(self, name: str, unreadable: Unreadable | None) -> None:
        if unreadable:
            self._devices.unreadable_classes[name] = unreadable.why
            self._devices.set_class(name, None)
        else:
            del self._devices.unreadable_classes[name]
        self.class_listeners.notify()

    def _on_rule(self, old: DeviceTaintRule | None, new: DeviceTaintRule | None) -> None:
        if old and new and old.spec == new.spec:
            return
        for rule in filter(None, (old, new)):
            if rule.spec.device_selector:
                self._rebuild_for(rule.spec.device_selector)

    def _rebuild_for(self, selector: TaintedDevices) -> None:
        for key, slices in list(self._slices.items()):
            if any(_covers_pool(selector, one.spec) for one in slices.values()):
                self._rebuild(key)

    def _all_rules(self) -> Iterator[DeviceTaintRule]:
        return (rule for cache in self._rules for rule in cache.items.values())

    def _taints_by_rule(self, spec: ResourceSliceSpec, device: SliceDevice) -> Iterator[Taint]:
        for rule in self._all_rules():
            selector = rule.spec.device_selector
            if selector and _covers_pool(selector, spec) and self._covers(selector, spec.driver, device):
                yield rule.spec.taint

    def _covers(self, selector: TaintedDevices, driver: str, device: SliceDevice) -> bool:
        if selector.device not in ("", device.name):
            return False
        expressions = [one.cel.expression for one in selector.selectors]
        if selector.device_class_name:
            device_class = self._devices.classes.get(selector.device_class_name)
            if device_class is None:
                return False
            expressions += device_class.expressions
        return _surely_passes(expressions, driver, device)

    def _is_gpu(self, driver: str, device: SliceDevice) -> bool:
        classes = (
            one for one in self._devices.classes.values() if one.spec.extended_resource_name == hami.GPU
        )
        return any(_surely_passes(one.expressions, driver, device) for one in classes)


def _surely_passes(expressions: Iterable[str], driver: str, device: SliceDevice) -> bool:
    """As in kube-scheduler, a rule does not apply to a device that its selector fails on."""
    try:
        return passes(expressions, driver, device)
    except SelectorError:
        return False


def _covers_pool(selector: TaintedDevices, spec: ResourceSliceSpec) -> bool:
    return selector.driver in ("", spec.driver) and selector.pool in ("", spec.pool.name)
