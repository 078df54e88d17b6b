"""Sends away the pods that a drain has chosen, and the Jobs that are no longer wanted."""

from collections.abc import Iterable

from moorage.api.k8s.jobs import JOBS
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.meta import SYSTEM_NAMESPACE
from moorage.disruption.drain import DrainRules, drain_of
from moorage.kube.client import Client
from moorage.kube.errors import NotFoundError, StatusError
from moorage.kube.evictor import Cause, Evictor

RETRY_SECONDS = 2
"""No event says when a refused eviction might be allowed."""


async def evict_each(evictor: Evictor, pods: Iterable[Pod], cause: Cause) -> dict[str, str]:
    """By pod, why its eviction was refused."""
    refusals = {}
    for pod in pods:
        try:
            if not await evictor.evict(pod, cause):
                refusals[pod.key] = "a PodDisruptionBudget refuses its eviction"
        except StatusError as error:
            refusals[pod.key] = str(error)
    return refusals


async def is_empty(client: Client, node: str, rules: DrainRules) -> bool:
    """Asks the API server: another scheduler may have bound a pod just before the cordon."""
    pods = await client.list(PODS, params={"fieldSelector": f"spec.nodeName={node}"})
    return drain_of(rules, pods).done


async def stop_job(client: Client, name: str) -> bool:
    """In the foreground, so that the Job lasts as long as its pod. Returns whether it was there."""
    try:
        await client.call("DELETE", JOBS.path(SYSTEM_NAMESPACE, name), {"propagationPolicy": "Foreground"})
    except NotFoundError:
        return False
    return True
