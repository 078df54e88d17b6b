"""Makes requests for devices of the limits with which containers ask for cards, on a node with no plugin."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from moorage.api import hami
from moorage.api.k8s.devices import DeviceClass
from moorage.ledger.devices import DeviceType
from moorage.ledger.hosts import Card, Host
from moorage.placement.listers.devices import Devices, Gate
from moorage.placement.model.device_requests import (
    Alternatives,
    DeviceRequest,
    Selectors,
    extended_request_name,
)
from moorage.placement.model.reasons import Reason, Rejection
from moorage.placement.model.requests import CardRequest, Role
from moorage.placement.sources.gpu_drivers import (
    CORES_CAPACITY,
    HAMI_DRIVER,
    MEMORY_CAPACITY,
    MILLIBYTES_PER_MIB,
)

_NO_CLASS = Rejection(
    Reason.HANDOVER,
    f"only a DRA driver has its cards, and no DeviceClass of theirs serves {hami.GPU}",
    f"switch on the gate DRAExtendedResource and give the class extendedResourceName: {hami.GPU}, "
    "or ask by a ResourceClaim",
)
_NO_CORES = Rejection(
    Reason.WHOLE_CARDS_ONLY,
    "its DRA driver cannot limit a container's cores",
    f"leave out {hami.GPU_CORES}, or use a node with HAMi's driver",
)


def giver_of(card_request: CardRequest, of_the_pod: Sequence[CardRequest]) -> CardRequest:
    """Whose devices a container gets. As with a plugin, an init container uses those of a later container."""
    if card_request.role is Role.INIT:
        for other in of_the_pod:
            is_same_share = (
                replace(card_request, count=other.count, position=other.position, role=other.role) == other
            )
            if other.role is Role.APP and is_same_share and other.count >= card_request.count:
                return other
    return card_request


def card_alternatives(devices: Devices, host: Host, card_request: CardRequest) -> Alternatives | Rejection:
    """One for each class and size of card that could serve the container."""
    cards = {card.id: card for card in host.cards}
    found: dict[DeviceRequest, None] = {}
    rejection = _NO_CLASS
    for device_class in _card_classes(devices):
        selectors = Selectors(device_class.expressions)
        for pool in host.pools:
            matching = devices.match(selectors, pool).devices
            for device in (device for device in matching if device.card in cards):
                capacity = _capacity(card_request, device.type, cards[device.card])
                if capacity is None:
                    rejection = _NO_CORES if device.type.is_shareable else rejection
                    continue
                request = DeviceRequest(
                    name=extended_request_name(card_request.position, hami.GPU),
                    class_name=device_class.key,
                    selectors=selectors,
                    count=card_request.count,
                    capacity=capacity,
                    needs_shareable_devices=not card_request.whole,
                )
                found[request] = None
    return tuple(found) or rejection


def _card_classes(devices: Devices) -> Iterator[DeviceClass]:
    """Kubernetes would use only the first. But a fleet may have NVIDIA's driver on some nodes only."""
    yield from devices.classes_for(hami.GPU)
    # HAMi's class names no resource, since HAMi has a webhook of its own for these limits.
    if devices.extended_resources is not Gate.OFF and HAMI_DRIVER in devices.classes:
        yield devices.classes[HAMI_DRIVER]


def _capacity(
    card_request: CardRequest, device_type: DeviceType, card: Card
) -> tuple[tuple[str, int], ...] | None:
    """None if such a device cannot give what the container asks for."""
    if not device_type.is_shareable:
        return () if card_request.whole else None
    sizes = {capacity.name: capacity.value for capacity in device_type.capacities}
    if card_request.whole:
        return tuple((name, sizes[name]) for name in (CORES_CAPACITY, MEMORY_CAPACITY) if name in sizes)
    if MEMORY_CAPACITY not in sizes or (card_request.cores and CORES_CAPACITY not in sizes):
        return None
    memory = (MEMORY_CAPACITY, card_request.memory_on(card) * MILLIBYTES_PER_MIB)
    return ((CORES_CAPACITY, card_request.cores * 1000), memory) if CORES_CAPACITY in sizes else (memory,)
