"""What is in use of the devices that one host reaches, as the allocator tries some and takes them back."""

from collections import Counter
from collections.abc import Callable, Mapping

from moorage.ledger.amounts import NO_SHARE, Amounts, Share
from moorage.ledger.devices import CounterName, Device, DevicePool, capacity_resource
from moorage.ledger.hosts import Card
from moorage.placement.model.device_requests import DeviceGrant
from moorage.placement.model.reasons import Reason
from moorage.placement.sources.held_devices import device_amounts

CardCheck = Callable[[Card, Share, DeviceGrant], Reason | None]
"""Why a card cannot take a grant beside the share that is in use, if it cannot."""


class DeviceUsage:
    def __init__(
        self,
        cards: Mapping[str, Card],
        used: Amounts,
        fleet_wide_use: Callable[[str], int],
        check_card: CardCheck,
    ) -> None:
        self.cards = cards
        self._used = used
        self._fleet_wide_use = fleet_wide_use
        self._check_card = check_card
        self._taken = Amounts()
        self._counters: dict[DevicePool, Counter[CounterName]] = {}

    def on_card(self, card_id: str) -> Share:
        return self._used.cards.get(card_id, NO_SHARE).plus(self._taken.cards.get(card_id, NO_SHARE))

    def refusal(self, pool: DevicePool, grant: DeviceGrant) -> Reason | None:
        device = grant.device
        holders = self._in_use(pool, device.resource)
        if holders >= device.type.most_holders:
            return Reason.DEVICES_IN_USE
        if grant.consumed and not self._has_capacity(pool, grant):
            return Reason.DEVICE_CAPACITY
        if device.counters and not holders and not self._has_counters(pool, device):
            return Reason.DEVICES_IN_USE
        if grant.share:
            return self._check_card(self.cards[device.card], self.on_card(device.card), grant)
        return None

    def take(self, pool: DevicePool, grant: DeviceGrant) -> None:
        self._count(pool, grant, 1)

    def give_back(self, pool: DevicePool, grant: DeviceGrant) -> None:
        self._count(pool, grant, -1)

    def _count(self, pool: DevicePool, grant: DeviceGrant, sign: int) -> None:
        device = grant.device
        was_held = bool(self._in_use(pool, device.resource))
        counters = self._counters_in_use(pool) if device.counters else None
        self._taken.add(device_amounts(device, grant.consumed, grant.share), sign)
        # A device that is shared takes its counters once.
        if counters is not None and was_held != bool(self._in_use(pool, device.resource)):
            for name, amount in device.counters.items():
                counters[name] += sign * amount

    def _in_use(self, pool: DevicePool, resource: str) -> int:
        before = self._used.resources.get(resource, 0) if pool.node else self._fleet_wide_use(resource)
        return before + self._taken.resources.get(resource, 0)

    def _has_capacity(self, pool: DevicePool, grant: DeviceGrant) -> bool:
        device = grant.device
        return all(
            self._in_use(pool, capacity_resource(device.resource, name)) + amount <= capacity.value
            for capacity, (name, amount) in zip(device.type.capacities, grant.consumed, strict=True)
        )

    def _has_counters(self, pool: DevicePool, device: Device) -> bool:
        in_use = self._counters_in_use(pool)
        return all(in_use[name] + amount <= pool.counters[name] for name, amount in device.counters.items())

    def _counters_in_use(self, pool: DevicePool) -> Counter[CounterName]:
        if pool not in self._counters:
            in_use = self._counters[pool] = Counter()
            for device in pool.devices.values():
                if self._in_use(pool, device.resource):
                    in_use.update(device.counters)
        return self._counters[pool]
