"""The one write per pod. The API server copies a Binding's annotations onto the pod as it binds it."""

from typing import Any

from moorage.api import hami
from moorage.api.pods import PLACEMENT, Pod
from moorage.placement.engine import Placement


def binding(pod: Pod, placement: Placement, now: float) -> dict[str, Any]:
    """With the UID and version in it, the Binding can land only on the pod exactly as it was placed."""
    meta = pod.metadata
    return {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {
            "name": meta.name,
            "uid": meta.uid,
            "resourceVersion": meta.resource_version,
            "annotations": {PLACEMENT: _why(placement), **_allocation(pod, placement, now)},
        },
        "target": {"kind": "Node", "name": placement.host.name},
    }


def _allocation(pod: Pod, placement: Placement, now: float) -> dict[str, str]:
    if not placement.grants:
        return {}
    if placement.host.counted:
        # A manifest copied from a running pod brings that pod's allocation along, which must not count here.
        return {hami.ASSIGNED_NODE: ""} if hami.ASSIGNED_NODE in pod.metadata.annotations else {}
    containers, seconds = len(pod.all_containers), str(int(now))
    return {
        hami.ASSIGNED_NODE: placement.host.name,
        hami.ASSIGNED_TIME: seconds,
        hami.ALLOCATED: hami.encode_allocation(placement.allocation(containers)),
        hami.TO_ALLOCATE: ";" * containers,
        hami.BIND_TIME: seconds,
        hami.BIND_PHASE: "success",
    }


def _why(placement: Placement) -> str:
    scores = ", ".join(f"{name} {score:.3f}" for name, score in placement.scores.items())
    return f"best of {placement.candidates} under policy {placement.request.policy or 'default'}: {scores}"
