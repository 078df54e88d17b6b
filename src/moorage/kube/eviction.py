"""Asking a pod to leave, within its disruption budget."""

import contextlib

from moorage.api.pods import PODS, Pod
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError, NotFoundError, StatusError


async def evict(client: Client, pod: Pod, grace_seconds: int | None = None, *, dry_run: bool = False) -> bool:
    """False if a budget refuses. That this very pod is gone already is no error."""
    meta = pod.metadata
    options: dict[str, object] = {"gracePeriodSeconds": grace_seconds, "preconditions": {"uid": meta.uid}}
    options |= {"dryRun": ["All"]} if dry_run else {}
    body = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": meta.name},
        "deleteOptions": options,
    }
    try:
        with contextlib.suppress(NotFoundError, ConflictError):
            await client.call("POST", PODS.path(meta.namespace, meta.name, "eviction"), body, patient=False)
    except StatusError as error:
        # The answer is 429 for a budget that is used up, and 500 for a pod that is under two.
        if error.code == 429 or (error.code == 500 and "PodDisruptionBudget" in str(error)):
            return False
        raise
    return True
