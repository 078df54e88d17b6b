"""What an allocation holds, whether it is stored on its ResourceClaim or has just been chosen."""

from collections.abc import Callable, Mapping

from moorage.api import quantity
from moorage.api.k8s.resource_claims import AllocationResult, DeviceResult
from moorage.ledger.amounts import Amounts, Share
from moorage.ledger.devices import Device, DevicePool, HeldDevices, capacity_resource, device_resource
from moorage.ledger.hosts import Host
from moorage.placement.sources.gpu_drivers import share_of


def device_amounts(device: Device, consumed: tuple[tuple[str, int], ...], share: Share | None) -> Amounts:
    """Of one allocation of a device."""
    resources = {capacity_resource(device.resource, name): amount for name, amount in consumed if amount}
    return Amounts(resources | {device.resource: 1}, {device.card: share} if share else {})


def stored_devices(
    key: str, allocation: AllocationResult, pools: Mapping[str, DevicePool], host_of: Callable[[str], Host]
) -> tuple[str, HeldDevices]:
    """With the node whose devices they are. That is empty if none is one node's alone."""
    node = ""
    on_the_node = Amounts()
    fleet_wide = Amounts()
    for result in allocation.devices.results:
        if result.admin_access:
            continue
        pool = pools.get(result.pool_key)
        device = pool.devices.get(result.device) if pool else None
        if pool is None or device is None:
            # It is charged in full once its driver publishes it again.
            fleet_wide.add(Amounts({device_resource(result.pool_key, result.device): 1}))
        elif pool.node:
            node = pool.node
            on_the_node.add(_stored_amounts(result, device, host_of(node)))
        else:
            fleet_wide.add(_stored_amounts(result, device, Host("")))
    return node, HeldDevices(key, on_the_node, fleet_wide.resources, allocation.node_selector)


def _stored_amounts(result: DeviceResult, device: Device, host: Host) -> Amounts:
    is_share = device.type.is_shareable and bool(result.share_id)
    capacities = result.consumed_capacity if is_share else {}
    consumed = tuple((name, quantity.milli(text)) for name, text in capacities.items())
    card = next((card for card in host.cards if card.id == device.card), None)
    amounts = device_amounts(device, consumed, share_of(card, device.type, consumed) if card else None)
    if not is_share:
        # It may have been allocated before the device could be shared.
        amounts.resources[device.resource] = device.type.most_holders
    return amounts
