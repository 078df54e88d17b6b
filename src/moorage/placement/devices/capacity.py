"""What a request takes of a device, by its capacities' policies."""

from functools import lru_cache

from moorage.ledger.devices import Capacity, DeviceType
from moorage.placement.model.device_requests import DeviceRequest

Consumed = tuple[tuple[str, int], ...]


@lru_cache(maxsize=4096)
def consumed_on(device_type: DeviceType, request: DeviceRequest) -> Consumed | None:
    """None if not even an idle device would do. Of one that is not shared, no capacity is counted."""
    if request.needs_shareable_devices and not device_type.is_shareable:
        return None
    wanted = {
        name if "/" in name else f"{device_type.driver}/{name}": amount for name, amount in request.capacity
    }
    consumed = []
    for capacity in device_type.capacities:
        asked = wanted.pop(capacity.qualified_name, None)
        amount = capacity.default if asked is None else _rounded_up(capacity, asked)
        if amount is None or amount > capacity.value:
            return None
        consumed.append((capacity.name, amount))
    if wanted:
        return None
    return tuple(consumed) if device_type.is_shareable else ()


def _rounded_up(capacity: Capacity, asked: int) -> int | None:
    if capacity.valid_values:
        return next((value for value in capacity.valid_values if value >= asked), None)
    amount = max(asked, capacity.least)
    if capacity.step:
        amount += -(amount - capacity.least) % capacity.step
    return None if capacity.most is not None and amount > capacity.most else amount


def is_tolerated(device_type: DeviceType, request: DeviceRequest) -> bool:
    return all(any(one.tolerates(taint) for one in request.tolerations) for taint in device_type.taints)
