"""Recomputes what every DRA device holds from a fresh listing. Like `audit`, it does not use the ledger."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction

from moorage.api import hami, quantity
from moorage.api.k8s.devices import ResourceSlice, ResourceSliceSpec, SliceDevice
from moorage.api.k8s.pods import Pod
from moorage.api.k8s.resource_claims import DeviceResult, ResourceClaim
from moorage.errors import InputError, some
from moorage.runtime.component import Finding

Holders = list[tuple[str, DeviceResult]]
"""The claims that list one device."""


@dataclass
class _CardUse:
    part: Fraction = Fraction(0)
    """Of its memory."""
    holders: list[str] = field(default_factory=list)
    devices: set[str] = field(default_factory=set)


def audit_devices(
    slices: Iterable[ResourceSlice], claims: Iterable[ResourceClaim], pods: Iterable[Pod]
) -> Iterator[Finding]:
    by_pool: dict[str, list[ResourceSliceSpec]] = defaultdict(list)
    for one in slices:
        by_pool[one.pool_key].append(one.spec)
    held: dict[str, dict[str, Holders]] = defaultdict(lambda: defaultdict(list))
    for claim in claims:
        for result in claim.results:
            if not result.admin_access:
                held[result.pool_key][result.device].append((claim.key, result))

    cards: dict[str, dict[str, _CardUse]] = defaultdict(lambda: defaultdict(_CardUse))
    for pool, holders in sorted(held.items()):
        newest = max((spec.pool.generation for spec in by_pool[pool]), default=0)
        specs = [spec for spec in by_pool[pool] if spec.pool.generation == newest]
        yield from _audit_pool(pool, specs, holders)
        for spec in specs:
            _count_cards(pool, spec, holders, cards[spec.node_name])
    yield from _audit_cards(cards, [pod for pod in pods if pod.spec.node_name and not pod.ended])


def _audit_pool(pool: str, specs: list[ResourceSliceSpec], held: dict[str, Holders]) -> Iterator[Finding]:
    devices = {device.name: device for spec in specs for device in spec.devices}
    consumed = Counter[tuple[str, str]]()
    consumers: dict[tuple[str, str], Holders] = defaultdict(list)
    for name, holders in sorted(held.items()):
        device = devices.get(name)
        if problem := _over_booking(device, holders):
            yield Finding(f"device {pool}/{name}", f"over-booked: {problem}, held by {_names(holders)}")
        for use in device.consumes_counters if device else ():
            for counter, amount in use.counters.items():
                consumed[use.counter_set, counter] += quantity.milli(amount.value)
                consumers[use.counter_set, counter] += holders
    for counter_set in (one for spec in specs for one in spec.shared_counters):
        for counter, limit in counter_set.counters.items():
            key = (counter_set.name, counter)
            if consumed[key] > quantity.milli(limit.value):
                problem = f"{quantity.show_milli(consumed[key])} {counter} of {limit.value}"
                subject = f"counter set {pool}/{counter_set.name}"
                yield Finding(subject, f"over-booked: {problem}, held by {_names(consumers[key])}")


def _over_booking(device: SliceDevice | None, holders: Holders) -> str:
    """A device that is not published just now is judged by its allocations alone."""
    is_shared = all(result.share_id for _, result in holders)
    if len(holders) > 1 and not (is_shared and (device is None or device.allow_multiple_allocations)):
        return f"it is allocated {len(holders)} times"
    for name, capacity in device.capacity.items() if device else ():
        total = sum(quantity.milli(result.consumed_capacity.get(name, "0")) for _, result in holders)
        if total > quantity.milli(capacity.value):
            return f"{quantity.show_milli(total)} {name} of {capacity.value}"
    return ""


def _count_cards(
    pool: str, spec: ResourceSliceSpec, held: dict[str, Holders], cards: dict[str, _CardUse]
) -> None:
    for device in spec.devices:
        uuid = device.attributes.get("uuid")
        if not (uuid and uuid.string and uuid.string.startswith("GPU-") and device.name in held):
            continue
        memory = quantity.parse(device.capacity["memory"].value) if "memory" in device.capacity else 0
        use = cards[uuid.string]
        use.devices.add(f"{pool}/{device.name}")
        for claim, result in held[device.name]:
            taken = result.consumed_capacity.get("memory")
            use.part += quantity.parse(taken) / memory if taken and memory else 1
            use.holders.append(claim)


def _audit_cards(by_node: dict[str, dict[str, _CardUse]], pods: list[Pod]) -> Iterator[Finding]:
    """For GPUs that two drivers publish, or a driver and a device plugin."""
    for node, cards in by_node.items():
        for card_id, use in cards.items():
            if len(use.devices) > 1 and use.part > 1:
                problem = f"it is allocated as {some(sorted(use.devices))}, by {some(sorted(use.holders))}"
                yield Finding(f"card {card_id} of node {node}", f"over-booked: {problem}")
    for pod in pods:
        cards = by_node.get(pod.spec.node_name, {})
        if not cards or hami.GPU in pod.resources_by_claim:
            continue
        named = _named_cards(pod)
        for card_id in sorted(named & cards.keys()):
            if cards[card_id].part >= 1:
                problem = (
                    f"{some(sorted(cards[card_id].holders))} holds all of it, and pod {pod.key} is on it"
                )
                yield Finding(f"card {card_id} of node {pod.spec.node_name}", f"over-booked: {problem}")
        asks = any(quantity.parse(one.resources.limits.get(hami.GPU, "0")) for one in pod.all_containers)
        if asks and not named:
            holders = sorted({claim for use in cards.values() for claim in use.holders})
            problem = f"the kubelet may have given pod {pod.key} the cards of {some(holders)}"
            yield Finding(f"node {pod.spec.node_name}", problem)


def _named_cards(pod: Pod) -> set[str]:
    notes = pod.metadata.annotations
    if notes.get(hami.ASSIGNED_NODE) == pod.spec.node_name:
        # `audit` reports an allocation that cannot be read.
        with contextlib.suppress(InputError):
            return {
                grant.card
                for entry in hami.decode_allocation(notes.get(hami.ALLOCATED, ""))
                for grant in entry
            }
    return set()


def _names(holders: Holders) -> str:
    return some(sorted({claim for claim, _ in holders}), 5)
