"""The cards that a bound pod holds, read from its allocation annotations."""

import contextlib

from moorage.api import hami
from moorage.api.hami import mig
from moorage.api.hami.vendors import NVIDIA, Vendor
from moorage.api.k8s.pods import Pod
from moorage.errors import InputError
from moorage.ledger.amounts import CARDS_WITHOUT_IDS, Amounts
from moorage.placement.model.requests import Role
from moorage.placement.sources.card_requests import card_count, pod_vendors
from moorage.placement.sources.effective_requests import granted, peak, roles


def held_cards(pod: Pod) -> Amounts:
    """Raises InputError if an allocation that counts cannot be read."""
    vendors = pod_vendors(pod)
    return _held(pod, vendors[0]) if len(vendors) == 1 else Amounts.sum(_held(pod, v) for v in vendors)


def pod_allocation(pod: Pod, vendor: Vendor) -> hami.Allocation | None:
    """None if no scheduler chose cards for the pod on its node. Raises InputError if it cannot be read."""
    notes = pod.metadata.annotations
    if vendor.allocated not in notes or notes.get(hami.ASSIGNED_NODE) != pod.spec.node_name:
        return None
    allocation = hami.decode_allocation(notes[vendor.allocated], vendor)
    if not any(allocation) and any(card_count(c, vendor) for c in pod.all_containers):
        raise InputError(f"{vendor.allocated} names no card, though the pod asks for one")
    if vendor is NVIDIA and mig.ALLOCATIONS in notes:
        # Without its record the pod holds no slices, which makes a MIG card unusable until the pod ends.
        with contextlib.suppress(InputError):
            return hami.with_instances(allocation, notes[mig.ALLOCATIONS])
    return allocation


def _held(pod: Pod, vendor: Vendor) -> Amounts:
    if vendor.count in pod.resources_by_claim:
        return Amounts()
    allocation, order = pod_allocation(pod, vendor), roles(pod)
    if allocation is None:
        counts = (card_count(container, vendor) for container in pod.all_containers)
        # The kubelet keeps an init container's devices for the pod's whole life.
        return peak(zip(order, (Amounts({CARDS_WITHOUT_IDS: n} if n else {}) for n in counts), strict=True))
    held = [granted(grants) for grants in allocation]
    if len(held) != len(order):
        # HAMi sometimes drops empty entries. With positions lost, charge every entry at once.
        return Amounts.sum(held)
    started = Role.INIT in order and pod.initialized
    return peak(pair for pair in zip(order, held, strict=True) if not (started and pair[0] is Role.INIT))
