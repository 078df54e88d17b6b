"""What DRA drivers and administrators publish: ResourceSlices, DeviceClasses and DeviceTaintRules."""

from typing import Any

import msgspec

from moorage.api.k8s.nodes import Taint
from moorage.api.k8s.selectors import NodeSelector
from moorage.api.meta import FrozenWire, Kind, Object, Wire

GROUP = "resource.k8s.io"
API = f"{GROUP}/v1"
CLASS_RESOURCE_PREFIX = "deviceclass.resource.kubernetes.io/"
"""With a class's name after it, an extended resource that the class always serves."""


class Attribute(FrozenWire, frozen=True):
    """One of these is set, unless the value is of a type that is not known here."""

    integer: int | None = msgspec.field(name="int", default=None)
    boolean: bool | None = msgspec.field(name="bool", default=None)
    string: str | None = None
    version: str | None = None


class ValidRange(FrozenWire, frozen=True):
    min: str = "0"
    max: str | None = None
    step: str | None = None


class RequestPolicy(FrozenWire, frozen=True):
    default: str | None = None
    valid_values: tuple[str, ...] = ()
    valid_range: ValidRange | None = None


class SliceCapacity(FrozenWire, frozen=True):
    value: str
    request_policy: RequestPolicy | None = None


class Counter(Wire):
    value: str


class CounterSet(Wire):
    name: str
    counters: dict[str, Counter] = {}


class CounterUse(Wire):
    counter_set: str
    counters: dict[str, Counter] = {}


class SliceDevice(Wire):
    name: str
    attributes: dict[str, Attribute] = {}
    capacity: dict[str, SliceCapacity] = {}
    consumes_counters: tuple[CounterUse, ...] = ()
    taints: tuple[Taint, ...] = ()
    allow_multiple_allocations: bool = False
    binds_to_node: bool = False
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()
    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False


class PoolReference(Wire):
    name: str
    generation: int = 0
    resource_slice_count: int = 1


class ResourceSliceSpec(Wire):
    driver: str
    pool: PoolReference
    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False
    per_device_node_selection: bool = False
    devices: tuple[SliceDevice, ...] = ()
    shared_counters: tuple[CounterSet, ...] = ()


class ResourceSlice(Object):
    spec: ResourceSliceSpec

    @property
    def pool_key(self) -> str:
        return pool_key(self.spec.driver, self.spec.pool.name)


def pool_key(driver: str, pool: str) -> str:
    return f"{driver}/{pool}"


class CelSelector(FrozenWire, frozen=True):
    expression: str


class DeviceSelector(FrozenWire, frozen=True, forbid_unknown_fields=True):
    cel: CelSelector


class DeviceConfig(Wire):
    """Parameters for a driver, which the scheduler copies into the allocation."""

    opaque: dict[str, Any] | None = None
    requests: tuple[str, ...] = ()
    source: str = ""


class DeviceClassSpec(Wire):
    selectors: tuple[DeviceSelector, ...] = ()
    config: tuple[DeviceConfig, ...] = ()
    extended_resource_name: str = ""


class DeviceClass(Object):
    spec: DeviceClassSpec = msgspec.field(default_factory=DeviceClassSpec)

    @property
    def expressions(self) -> tuple[str, ...]:
        return tuple(selector.cel.expression for selector in self.spec.selectors)


class TaintedDevices(Wire):
    """An empty field matches every device. Only Kubernetes 1.34 has the last two."""

    driver: str = ""
    pool: str = ""
    device: str = ""
    device_class_name: str = ""
    selectors: tuple[DeviceSelector, ...] = ()


class DeviceTaintRuleSpec(Wire):
    taint: Taint
    device_selector: TaintedDevices | None = None


class DeviceTaintRule(Object):
    spec: DeviceTaintRuleSpec


RESOURCE_SLICES = Kind(API, "ResourceSlice", "resourceslices", ResourceSlice)
DEVICE_CLASSES = Kind(API, "DeviceClass", "deviceclasses", DeviceClass)
TAINT_RULE_KINDS = tuple(
    Kind(f"{GROUP}/{version}", "DeviceTaintRule", "devicetaintrules", DeviceTaintRule)
    for version in ("v1", "v1beta2", "v1alpha3")
)
"""Each release of Kubernetes serves the rules in another version."""
