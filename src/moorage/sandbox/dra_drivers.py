"""What NVIDIA's and HAMi's DRA drivers would publish for a simulated node. Its annotation names them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from moorage.api import hami
from moorage.api.crd import Manifest
from moorage.api.k8s.devices import API
from moorage.api.k8s.nodes import Node
from moorage.errors import InputError, quoted
from moorage.placement.sources.gpu_drivers import HAMI_DRIVER, NVIDIA_DRIVER

SIMULATE_DRA = "moorage.dev/simulate-dra"
"""Such as `nvidia=8,compute-domain`: each driver, and how many cards it has."""
GATES = (
    "DRAConsumableCapacity",
    "DRADeviceBindingConditions",
    "DRADeviceTaints",
    "DRAExtendedResource",
    "DRAPartitionableDevices",
)
"""Those that Kubernetes 1.34 has off, and 1.36 on."""

_COMPUTE_DOMAIN_DRIVER = "compute-domain.nvidia.com"
_MOST_CARDS = 16
_SLICES_OF_A_CARD = 8
_MULTIPROCESSORS_OF_A_SLICE = 14


class _Cards(NamedTuple):
    node: str
    number: int
    model: str
    memory_mib: int

    def uuid(self, index: int) -> str:
        return f"GPU-{self.node}-{index}"


class _Profile(NamedTuple):
    compute_slices: int
    memory_slices: int
    starts: tuple[int, ...]


# As on an A100 or an H100.
_MIG_PROFILES = (
    _Profile(1, 1, (0, 1, 2, 3, 4, 5, 6)),
    _Profile(2, 2, (0, 2, 4)),
    _Profile(3, 4, (0, 4)),
    _Profile(4, 4, (0,)),
    _Profile(7, 8, (0,)),
)


def driver_manifests(node: Node) -> list[Manifest]:
    """The classes and the slices. Raises InputError if the node's annotation cannot be read."""
    labels = node.metadata.labels
    memory = labels.get("nvidia.com/gpu.memory", "81920")
    if not (memory.isascii() and memory.isdigit() and 0 < int(memory[:9]) < 2**20):
        raise InputError(f"nvidia.com/gpu.memory is {quoted(memory)}. Write a card's size in MiB.")
    model = labels.get("nvidia.com/gpu.product", "NVIDIA-H100-80GB-HBM3").replace("-", " ")
    manifests: list[Manifest] = []
    for entry in hami.comma_list(node.metadata.annotations.get(SIMULATE_DRA, "")):
        name, _, number = entry.partition("=")
        if name not in _DRIVERS or number not in ("", *map(str, range(1, _MOST_CARDS + 1))):
            raise InputError(
                f"{SIMULATE_DRA} has {quoted(entry)}. Write DRIVER=CARDS, with up to {_MOST_CARDS} cards "
                f"and one of: {', '.join(_DRIVERS)}."
            )
        manifests += _DRIVERS[name](node, _Cards(node.key, int(number or 1), model, int(memory)))
    return manifests


def _nvidia(node: Node, cards: _Cards) -> Iterator[Manifest]:
    yield _device_class(NVIDIA_DRIVER, NVIDIA_DRIVER, "gpu", extendedResourceName=hami.GPU)
    yield from _slices(node, NVIDIA_DRIVER, [{"devices": [_gpu(cards, i) for i in range(cards.number)]}])


def _nvidia_with_dynamic_mig(node: Node, cards: _Cards) -> Iterator[Manifest]:
    yield _device_class(NVIDIA_DRIVER, NVIDIA_DRIVER, "gpu", extendedResourceName=hami.GPU)
    yield _device_class("mig.nvidia.com", NVIDIA_DRIVER, "mig")
    yield from _slices(node, NVIDIA_DRIVER, [_partitioned_card(cards, i) for i in range(cards.number)])


def _hami(node: Node, cards: _Cards) -> Iterator[Manifest]:
    def consumable(value: str, least: str, step: str) -> Manifest:
        policy = {"default": value, "validRange": {"min": least, "max": value, "step": step}}
        return {"value": value, "requestPolicy": policy}

    capacity = {
        "cores": consumable("100", "0", "1"),
        "memory": consumable(f"{cards.memory_mib}Mi", "1Mi", "1Mi"),
    }
    shared = {"allowMultipleAllocations": True, "capacity": capacity}
    devices = [_gpu(cards, i, "hami-gpu") | shared | {"name": f"hami-gpu-{i}"} for i in range(cards.number)]
    yield _device_class(HAMI_DRIVER, HAMI_DRIVER, "hami-gpu")
    yield from _slices(node, HAMI_DRIVER, [{"devices": devices}])


def _compute_domain(node: Node, _: _Cards) -> Iterator[Manifest]:
    yield _device_class("compute-domain-default-channel.nvidia.com", _COMPUTE_DOMAIN_DRIVER, "channel")
    yield _device_class("compute-domain-daemon.nvidia.com", _COMPUTE_DOMAIN_DRIVER, "daemon")
    devices = [
        {"name": f"{kind}-0", "attributes": {"type": {"string": kind}, "id": {"int": 0}}}
        for kind in ("channel", "daemon")
    ]
    yield from _slices(node, _COMPUTE_DOMAIN_DRIVER, [{"devices": devices}])


_DRIVERS: dict[str, Callable[[Node, _Cards], Iterator[Manifest]]] = {
    "nvidia": _nvidia,
    "nvidia-mig": _nvidia_with_dynamic_mig,
    "hami": _hami,
    "compute-domain": _compute_domain,
}


def _gpu(cards: _Cards, index: int, device_type: str = "gpu") -> Manifest:
    half = 2 * index // cards.number
    attributes = {
        "type": {"string": device_type},
        "uuid": {"string": cards.uuid(index)},
        "productName": {"string": cards.model},
        "brand": {"string": "Nvidia"},
        "driverVersion": {"version": "580.82.7"},
        "resource.kubernetes.io/pcieRoot": {"string": f"pci0000:{half}0"},
        "resource.kubernetes.io/numaNode": {"int": half},
    }
    capacity = {"memory": {"value": f"{cards.memory_mib}Mi"}}
    return {"name": f"gpu-{index}", "attributes": attributes, "capacity": capacity}


def _partitioned_card(cards: _Cards, index: int) -> Manifest:
    """Every placement of every profile is a device, and counters keep those that overlap apart."""
    counter_set = f"gpu-{index}-counter-set"

    def counters(profile: _Profile, start: int) -> dict[str, Manifest]:
        amounts = {
            "memory": f"{cards.memory_mib * profile.memory_slices // _SLICES_OF_A_CARD}Mi",
            "multiprocessors": str(profile.compute_slices * _MULTIPROCESSORS_OF_A_SLICE),
            **{f"memory-slice-{number}": "1" for number in range(start, start + profile.memory_slices)},
        }
        return {name: {"value": value} for name, value in amounts.items()}

    def consuming(amounts: dict[str, Manifest]) -> Manifest:
        return {"consumesCounters": [{"counterSet": counter_set, "counters": amounts}]}

    everything = counters(_MIG_PROFILES[-1], 0)
    devices = [_gpu(cards, index) | consuming(everything)]
    for profile in _MIG_PROFILES:
        gigabytes = round(cards.memory_mib * profile.memory_slices / _SLICES_OF_A_CARD / 1024)
        name = f"{profile.compute_slices}g.{gigabytes}gb"
        words = {"type": "mig", "profile": name, "parentUUID": cards.uuid(index), "productName": cards.model}
        for start in profile.starts:
            own = counters(profile, start)
            device = {
                "name": f"gpu-{index}-mig-{name.replace('.', '')}-{start}",
                "attributes": {key: {"string": word} for key, word in words.items()},
                "capacity": {key: own[key] for key in ("memory", "multiprocessors")},
            }
            devices.append(device | consuming(own))
    return {"devices": devices, "sharedCounters": [{"name": counter_set, "counters": everything}]}


def _device_class(name: str, driver: str, device_type: str, **spec: Any) -> Manifest:
    expression = f"device.driver == '{driver}' && device.attributes['{driver}'].type == '{device_type}'"
    selectors = [{"cel": {"expression": expression}}]
    return {
        "apiVersion": API,
        "kind": "DeviceClass",
        "metadata": {"name": name},
        "spec": {"selectors": selectors, **spec},
    }


def _slices(node: Node, driver: str, contents: list[Manifest]) -> Iterator[Manifest]:
    owner = {
        "apiVersion": "v1",
        "kind": "Node",
        "name": node.key,
        "uid": node.metadata.uid,
        "controller": True,
    }
    pool = {"name": node.key, "generation": 1, "resourceSliceCount": len(contents)}
    for number, content in enumerate(contents):
        yield {
            "apiVersion": API,
            "kind": "ResourceSlice",
            "metadata": {"name": f"{node.key}-{driver}-{number}", "ownerReferences": [owner]},
            "spec": {"driver": driver, "nodeName": node.key, "pool": pool, **content},
        }
