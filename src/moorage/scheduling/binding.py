"""The one write per pod. The API server copies a Binding's annotations onto the pod as it binds it."""

from typing import Any

from moorage.api import hami, handover, mig
from moorage.api.pods import EPOCH, PLACEMENT, Pod
from moorage.api.vendors import BY_WORD
from moorage.ledger.hosts import Handover
from moorage.placement.engine import Placement
from moorage.placement.owners import standing


def needs_lock(placement: Placement) -> bool:
    return bool(placement.grants) and placement.host.handover is Handover.HAMI


def binding(pod: Pod, placement: Placement, now: float, epoch: str) -> dict[str, Any]:
    """With the UID and version in it, the Binding can land only on the pod exactly as it was placed."""
    meta = pod.metadata
    return {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {
            "name": meta.name,
            "uid": meta.uid,
            "resourceVersion": meta.resource_version,
            "annotations": {EPOCH: epoch, PLACEMENT: _why(placement), **_allocation(pod, placement, now)}
            | standing(pod, placement),
        },
        "target": {"kind": "Node", "name": placement.host.name},
    }


def _allocation(pod: Pod, placement: Placement, now: float) -> dict[str, str]:
    if not placement.grants:
        return {}
    if placement.host.counted:
        # A manifest copied from a running pod brings that pod's allocation along, which must not count here.
        return {hami.ASSIGNED_NODE: ""} if hami.ASSIGNED_NODE in pod.metadata.annotations else {}
    containers, seconds, for_plugin = pod.all_containers, str(int(now)), needs_lock(placement)
    allocation, vendor = placement.allocation(len(containers)), BY_WORD[placement.request.rules.models.vendor]
    record = hami.encode_allocation(allocation, vendor)
    notes = {
        hami.ASSIGNED_NODE: placement.host.name,
        hami.ASSIGNED_TIME: seconds,
        vendor.allocated: record,
        vendor.to_allocate: record if for_plugin else ";" * len(containers),
        hami.BIND_TIME: seconds,
        hami.BIND_PHASE: "allocating" if for_plugin else "success",
    }
    if (instances := hami.instances_in(allocation)) or mig.ALLOCATIONS in pod.metadata.annotations:
        notes[mig.ALLOCATIONS] = mig.encode_instances(instances)
    if handover.INJECTED in pod.metadata.annotations:
        for container, grants in zip(containers, allocation, strict=True):
            notes |= handover.container_annotations(container.name, grants)
    return notes


def _why(placement: Placement) -> str:
    scores = ", ".join(f"{name} {score:.3f}" for name, score in placement.scores.items())
    return f"best of {placement.candidates} under policy {placement.request.policy or 'default'}: {scores}"
