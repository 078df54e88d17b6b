"""Turns the ResourceSlices of one pool into its devices."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from moorage.api import quantity
from moorage.api.k8s.devices import (
    RequestPolicy,
    ResourceSlice,
    ResourceSliceSpec,
    SliceCapacity,
    SliceDevice,
    ValidRange,
    pool_key,
)
from moorage.api.k8s.nodes import Taint
from moorage.api.k8s.selectors import NodeSelector
from moorage.ledger.devices import Capacity, CounterName, Device, DevicePool, DeviceType, device_resource
from moorage.placement.sources.gpu_drivers import GPU_DRIVERS, CardPart, card_part

_BLOCKING_EFFECTS = ("NoSchedule", "NoExecute")
_SELECTS_NO_NODE = NodeSelector()


class ClusterRules(NamedTuple):
    """What other objects say of a device."""

    taints: Callable[[ResourceSliceSpec, SliceDevice], Iterable[Taint]] = lambda *_: ()
    """Those of DeviceTaintRules."""
    is_gpu: Callable[[str, SliceDevice], bool] = lambda *_: False
    """For a driver that is not known: whether a class offers the device as `nvidia.com/gpu`."""


_NO_RULES = ClusterRules()


def device_pool(slices: Collection[ResourceSlice], rules: ClusterRules = _NO_RULES) -> DevicePool:
    """A pool that cannot be allocated from still has its devices, so that their holders are still charged."""
    newest = max(one.spec.pool.generation for one in slices)
    in_order = sorted(slices, key=lambda one: one.key)
    specs = [one.spec for one in in_order if one.spec.pool.generation == newest]
    counters = {
        (counter_set.name, name): quantity.milli(counter.value)
        for spec in specs
        for counter_set in spec.shared_counters
        for name, counter in counter_set.counters.items()
    }
    nodes = {spec.node_name for spec in specs}
    node = nodes.pop() if len(nodes) == 1 else ""
    devices = [
        _device(spec, published, counters, rules, is_local=bool(node))
        for spec in specs
        for published in spec.devices
    ]
    by_name = {device.name: device for device in devices}
    return DevicePool(in_order[0].pool_key, by_name, counters, node, _problem(specs, devices, counters))


def _problem(
    specs: list[ResourceSliceSpec], devices: list[Device], counters: Mapping[CounterName, int]
) -> str:
    expected = specs[0].pool.resource_slice_count
    if len(specs) != expected:
        return f"is incomplete: it has {len(specs)} of its {expected} ResourceSlices"
    names = set()
    for device in devices:
        if device.name in names:
            return f"has the device {device.name} twice"
        names.add(device.name)
        for counter_set, counter in device.counters.keys() - counters.keys():
            return f"lacks the counter {counter_set}/{counter}, which its device {device.name} consumes"
    return ""


def _device(
    spec: ResourceSliceSpec,
    published: SliceDevice,
    counters: Mapping[CounterName, int],
    rules: ClusterRules,
    *,
    is_local: bool,
) -> Device:
    driver = spec.driver
    key = pool_key(driver, spec.pool.name)
    is_card = is_local and (driver in GPU_DRIVERS or rules.is_gpu(driver, published))
    card, partition = card_part(key, published, counters) if is_card else CardPart()
    taints = dict.fromkeys((*published.taints, *rules.taints(spec, published)))
    device_type = DeviceType(
        driver,
        published.allow_multiple_allocations,
        tuple(_capacity(driver, name, capacity) for name, capacity in published.capacity.items()),
        tuple(taint for taint in taints if taint.effect in _BLOCKING_EFFECTS),
        partition,
    )
    where = published if spec.per_device_node_selection else spec
    says_where = where.node_name or where.node_selector or where.all_nodes
    return Device(
        driver=driver,
        pool=spec.pool.name,
        published=published,
        type=_interned(device_type),
        resource=device_resource(key, published.name),
        counters={
            (use.counter_set, name): quantity.milli(counter.value)
            for use in published.consumes_counters
            for name, counter in use.counters.items()
        },
        node_name=where.node_name,
        node_selector=where.node_selector if says_where else _SELECTS_NO_NODE,
        card=card,
    )


@lru_cache(maxsize=1024)
def _interned(device_type: DeviceType) -> DeviceType:
    return device_type


@lru_cache(maxsize=1024)
def _capacity(driver: str, name: str, published: SliceCapacity) -> Capacity:
    policy = published.request_policy or RequestPolicy()
    valid_range = policy.valid_range or ValidRange()
    return Capacity(
        name=name,
        qualified_name=name if "/" in name else f"{driver}/{name}",
        value=quantity.milli(published.value),
        default=quantity.milli(policy.default or published.value),
        valid_values=tuple(sorted(map(quantity.milli, policy.valid_values))),
        least=quantity.milli(valid_range.min),
        most=None if valid_range.max is None else quantity.milli(valid_range.max),
        step=None if valid_range.step is None else quantity.milli(valid_range.step),
    )
