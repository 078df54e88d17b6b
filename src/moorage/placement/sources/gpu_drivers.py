"""The cards that DRA devices are, as NVIDIA's driver and HAMi's describe them."""

from collections.abc import Mapping
from typing import NamedTuple

from moorage.api import quantity
from moorage.api.k8s.devices import SliceDevice
from moorage.ledger.amounts import Share
from moorage.ledger.devices import CounterName, Device, DevicePool, DeviceType, Partition
from moorage.ledger.hosts import PARTITIONED, WHOLE_ONLY, Card

NVIDIA_DRIVER = "gpu.nvidia.com"
HAMI_DRIVER = "hami-core-gpu.project-hami.io"
GPU_DRIVERS = (NVIDIA_DRIVER, HAMI_DRIVER)
MEMORY_CAPACITY = "memory"
CORES_CAPACITY = "cores"
"""HAMi's capacity, in percent of a card."""
MILLIBYTES_PER_MIB = 2**20 * 1000

_MULTIPROCESSORS = "multiprocessors"
_NUMA_NODE = "resource.kubernetes.io/numaNode"
# A DRA driver has no limit on a card's holders but its capacities.
_SEATS = 1000


class CardPart(NamedTuple):
    card: str = ""
    partition: Partition | None = None


def card_part(pool: str, device: SliceDevice, counters: Mapping[CounterName, int]) -> CardPart:
    """A MIG device that is made on demand is a part of its card. One that exists is a card of its own."""
    if not (_text(device, "type") == "mig" and device.consumes_counters):
        return CardPart(_text(device, "uuid") or f"{pool}/{device.name}")
    use = device.consumes_counters[0]

    def part_of(counter: str) -> float:
        whole = counters.get((use.counter_set, counter), 0)
        return quantity.milli(use.counters[counter].value) / whole if whole and counter in use.counters else 0

    card = _text(device, "parentUUID") or f"{pool}/{use.counter_set}"
    return CardPart(card, Partition(part_of(MEMORY_CAPACITY), part_of(_MULTIPROCESSORS)))


def pool_cards(pools: tuple[DevicePool, ...]) -> list[Card]:
    """One for each GPU of a node, however many devices stand for it."""
    by_card: dict[str, list[Device]] = {}
    for pool in pools:
        for device in pool.devices.values():
            if device.card:
                by_card.setdefault(device.card, []).append(device)
    return [_card(card_id, index, devices) for index, (card_id, devices) in enumerate(by_card.items())]


def share_of(card: Card, device_type: DeviceType, consumed: tuple[tuple[str, int], ...]) -> Share:
    """It goes by proportion, since a device plugin that lists the card too may give it another size."""
    if partition := device_type.partition:
        return Share(max(int(card.memory_mib * partition.memory), 1), int(card.cores * partition.cores), 1)
    taken = dict(consumed)

    def part_of(name: str, whole: int, otherwise: int) -> int:
        for capacity in device_type.capacities:
            if capacity.name == name and capacity.value and name in taken:
                return whole * taken[name] // capacity.value
        return otherwise

    all_cores = min(card.cores, 100)
    if not taken:
        return Share(card.memory_mib, all_cores, 1)
    memory_mib = max(part_of(MEMORY_CAPACITY, card.memory_mib, card.memory_mib), 1)
    return Share(memory_mib, part_of(CORES_CAPACITY, all_cores, 0), 1)


def _card(card_id: str, index: int, devices: list[Device]) -> Card:
    described = max(devices, key=lambda device: (device.type.partition is None, _memory_mib(device)))
    published = described.published
    model = _text(published, "productName") or _text(published, "model") or "NVIDIA"
    if described.type.partition is None and _text(published, "type") == "mig":
        model += f"-MIG-{_text(published, 'profile')}"
    if any(device.type.is_shareable for device in devices):
        mode = "hami-core"
    elif any(device.type.partition for device in devices):
        mode = PARTITIONED
    else:
        mode = WHOLE_ONLY
    is_tainted = all(device.type.taints for device in devices)
    numa = described.attribute(_NUMA_NODE)
    return Card(
        id=card_id,
        index=index,
        model=model,
        memory_mib=_memory_mib(described),
        seats=1 if mode == WHOLE_ONLY else _SEATS,
        numa=(numa.integer or 0) if numa else 0,
        mode=mode,
        cordoned=is_tainted,
        is_only_tainted=is_tainted,
    )


def _memory_mib(device: Device) -> int:
    """Of its whole card. One of unknown size is only given whole, so any size will do."""
    own = next((capacity.value for capacity in device.type.capacities if capacity.name == MEMORY_CAPACITY), 0)
    part = device.type.partition.memory if device.type.partition else 1
    return min(max(round(own / MILLIBYTES_PER_MIB / (part or 1)), 1), 2**24)


def _text(device: SliceDevice, name: str) -> str:
    attribute = device.attributes.get(name)
    return (attribute.string or "") if attribute else ""
