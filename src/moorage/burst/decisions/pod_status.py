"""What a claim makes of its pod's status. It depends on no clock, so writing it twice changes nothing."""

import ipaddress
from datetime import datetime
from typing import Any

from moorage.api.k8s.pods import Pod
from moorage.api.meta import find_condition, moment
from moorage.api.v1alpha1.node_claims import ClaimStatus, Ending, NodeClaim
from moorage.api.v1alpha1.routing import CLOUD, ENDPOINT, NEBULA, PUBLIC_PORTS
from moorage.burst.decisions.routing import is_the_clouds
from moorage.burst.decisions.transitions import Why

_KILLED = 137

Patch = dict[str, Any]


def pod_patch(claim: NodeClaim, pod: Pod) -> Patch:
    """A strategic merge patch for the pod's status."""
    status, attempt = claim.status, claim.status.attempt
    reason, message = status.reason or Why.PROVISIONING, status.message
    # Until its instance is known to be gone the pod has not ended, so that no replacement overlaps it.
    ending = None if attempt else status.ending
    ready = bool(attempt and attempt.started_at and not attempt.outcome and not status.ending)
    since = status.conditions[0].last_transition_time if status.conditions else None

    def condition(kind: str, holds: bool, *, explained: bool = False) -> Patch:
        old = find_condition(pod.status.conditions, kind)
        changed = old.last_transition_time if old and old.status == str(holds) else since
        words = {"reason": reason, "message": message} if explained else {}
        return {"type": kind, "status": str(holds), "lastTransitionTime": changed, **words}

    conditions = [condition(CLOUD, ready, explained=True)]
    if ending and ending.disruption:
        # A Job's podFailurePolicy tells an interruption from a failure by this.
        conditions.append(
            condition("DisruptionTarget", True) | {"reason": ending.disruption, "message": ending.message}
        )
    if not pod.spec.node_name and not (ending or is_the_clouds(pod)):
        return {"status": {"conditions": conditions, "reason": None, "message": None}}
    if not pod.spec.node_name:
        conditions.append(condition("PodScheduled", False, explained=True))
        phase = "Failed" if ending else "Pending"
        return {"status": {"phase": phase, "reason": reason, "message": message, "conditions": conditions}}

    conditions += [
        condition("Initialized", True),
        condition("ContainersReady", ready),
        condition("Ready", ready),
    ]
    started = bool(status.restarts or (attempt and attempt.started_at))
    if ending:
        reason, message = ending.reason, ending.message
    main = pod.spec.containers[0]
    container = {"name": main.name, "image": main.image, "imageID": "", "restartCount": status.restarts}
    container |= {"ready": ready, "started": ready, "state": _state(status, ending)}
    if status.last_exit:
        container["lastState"] = _terminated(status.last_exit)
    where = attempt or (status.history[-1] if status.history else None)
    notes = {
        "instance-id": status.instance_id,
        "endpoint": status.endpoint,
        "capacity-type": where and where.offer.capacity_type,
        "region": where and (where.region or where.offer.region),
    }
    host = status.endpoint if _is_address(status.endpoint) else status.endpoint.rpartition(":")[0]
    address = {"podIP": host, "podIPs": [{"ip": host}, {"$patch": "replace"}]}
    ports = ",".join(f"{port}={at}" for port, at in sorted(status.public_ports.items()))
    annotations = {f"{NEBULA}/{key}": value for key, value in notes.items() if value}
    return {
        "metadata": {
            "annotations": {**annotations, ENDPOINT: status.endpoint or None, PUBLIC_PORTS: ports or None}
        },
        "status": {
            "phase": ("Succeeded" if ending.exit_code == 0 else "Failed")
            if ending
            else "Running"
            if started
            else "Pending",
            "reason": reason,
            "message": message,
            "startTime": _whole(status.bound_at),
            "conditions": conditions,
            "containerStatuses": [container],
            **(address if _is_address(host) else {}),
        },
    }


def _state(status: ClaimStatus, ending: Ending | None) -> Patch:
    attempt = status.attempt
    if ending:
        return _terminated(ending)
    if attempt and attempt.started_at and not attempt.outcome:
        return {"running": {"startedAt": _whole(attempt.started_at)}}
    return {"waiting": {"reason": status.reason, "message": status.message}}


def _terminated(ending: Ending) -> Patch:
    code = _KILLED if ending.exit_code is None else ending.exit_code
    reason = "Error" if ending.reason == Why.FAILED and ending.exit_code else ending.reason
    times = {"startedAt": _whole(ending.started_at), "finishedAt": _whole(ending.at)}
    return {"terminated": {"exitCode": code, "reason": reason, "message": ending.message, **times}}


def _whole(time: datetime | None) -> datetime | None:
    return moment(time.timestamp()) if time else None


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
