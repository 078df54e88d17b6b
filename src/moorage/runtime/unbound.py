"""The pods that wait for Moorage, kept apart so that nothing has to walk all pods to find them."""

from collections.abc import Container

from moorage.api.k8s.pods import Pod
from moorage.api.meta import find_condition
from moorage.api.v1alpha1.routing import CLOUD
from moorage.kube.informer import Informer


def unbound_pods(pods: Informer[Pod], scheduler_names: Container[str]) -> dict[str, Pod]:
    """By UID, and kept up to date."""
    found: dict[str, Pod] = {}

    def changed(old: Pod | None, new: Pod | None) -> None:
        if old:
            found.pop(old.metadata.uid, None)
        if new and new.unbound and new.spec.scheduler_name in scheduler_names:
            found[new.metadata.uid] = new

    pods.subscribe(changed)
    return found


def why_waiting(pod: Pod) -> tuple[str, str]:
    """A reason and a message."""
    condition = find_condition(pod.status.conditions, "PodScheduled")
    if condition is None:
        return "Queued", "no decision has been reported yet"
    cloud = find_condition(pod.status.conditions, CLOUD)
    if cloud and cloud.status == "False" and condition.reason == "Unschedulable":
        # A pod that has turned to a cloud waits for that, and no longer for the fleet alone.
        return (
            cloud.reason,
            f"In the cloud: {cloud.message.removesuffix('.')}. On the fleet: {condition.message}",
        )
    return condition.reason, condition.message
