"""The one write per pod. The API server copies a Binding's annotations onto the pod as it binds it."""

from typing import Any

from moorage.api.hami.vendors import BY_WORD
from moorage.api.k8s.pods import EPOCH, GANG_MINIMUM, PLACEMENT, Pod
from moorage.api.operators.gangs import convention_of
from moorage.placement.model.placement import Placement
from moorage.placement.model.requests import InjectionMode
from moorage.placement.reservations.owners import slot_annotations
from moorage.placement.sources.node_kinds import kind_of


def needs_lock(placement: Placement) -> bool:
    injected = placement.request.rules.injection_mode is InjectionMode.ENV
    return bool(placement.grants) and kind_of(placement.host).takes_node_lock(injected=injected)


def binding(pod: Pod, placement: Placement, now: float, epoch: str, gang_minimum: int = 0) -> dict[str, Any]:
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
            | slot_annotations(pod, placement)
            | gang_annotations(pod, gang_minimum),
        },
        "target": {"kind": "Node", "name": placement.host.name},
    }


def gang_annotations(pod: Pod, minimum: int) -> dict[str, str]:
    """An owner's size can be raised, and only this tells the new members from replacements."""
    return {GANG_MINIMUM: str(minimum)} if minimum and not convention_of(pod) else {}


def _allocation(pod: Pod, placement: Placement, now: float) -> dict[str, str]:
    if not placement.grants:
        return {}
    host = placement.host
    allocation = placement.allocation(len(pod.all_containers))
    vendor = BY_WORD[placement.request.rules.models.vendor]
    return kind_of(host).binding_annotations(pod, host.name, allocation, vendor, now)


def _why(placement: Placement) -> str:
    scores = ", ".join(f"{name} {score:.3f}" for name, score in placement.scores.items())
    return f"best of {placement.candidates} under policy {placement.request.policy or 'default'}: {scores}"
