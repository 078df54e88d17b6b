"""Whether a pod is the fleet's to place, or the cloud's."""

from collections.abc import Collection

from moorage.api.k8s.pods import Pod
from moorage.api.meta import find_condition
from moorage.api.v1alpha1.routing import TAKEN_BY, cloud_at_once

TAKER = "burst/"


def is_taken(pod: Pod) -> bool:
    return pod.metadata.annotations.get(TAKEN_BY, "").startswith(TAKER)


def refused_since(pod: Pod) -> float | None:
    """Since when the fleet has had no room for the pod. While room is being made for it, it has."""
    if pod.status.nominated_node_name:
        return None
    condition = find_condition(pod.status.conditions, "PodScheduled")
    if condition is None or (condition.status, condition.reason) != ("False", "Unschedulable"):
        return None
    since = condition.last_transition_time or pod.metadata.creation_timestamp
    return since.timestamp() if since else 0


def is_the_clouds(pod: Pod) -> bool:
    return is_taken(pod) or cloud_at_once(pod)


def why_never(pod: Pod, scheduler_names: Collection[str], gang: str) -> str:
    """Why a pod that opts in will not burst, however long it waits."""
    if pod.spec.scheduler_name not in scheduler_names:
        return f"{pod.spec.scheduler_name} could place it at any time. Set spec.schedulerName: moorage."
    if gang:
        return (
            f"It is in the gang {gang}, and gangs do not burst: one starts whole on the fleet or not at all."
        )
    return ""
