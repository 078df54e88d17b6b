"""The webhook's answer to somebody else's eviction, as `kubectl drain` sends.

A function's instance on a cordoned node is given notice, and its eviction is put off until the function has
replaced it. To the caller that looks like a disruption budget, so it tries again.
"""

import re

from moorage import clock
from moorage.api.k8s.nodes import NODES
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.v1alpha1.instances import VERSION_ID
from moorage.api.v1alpha1.routing import ASKED_TO_LEAVE
from moorage.disruption.drain import handover_seconds
from moorage.runtime.runtime import Runtime


async def why_eviction_waits(runtime: Runtime, key: str, *, dry_run: bool) -> str:
    """Empty if it need not."""
    pod = runtime.pods.get(key)
    if pod is None or pod.ended or pod.terminating or VERSION_ID not in pod.metadata.labels:
        return ""
    # The cordon comes just before the eviction, and the cache may not have it yet.
    node = await runtime.unguarded_client.get(NODES, pod.spec.node_name) if pod.spec.node_name else None
    if node is None or not node.spec.unschedulable:
        return ""
    allowed = handover_seconds(pod)
    waited = clock.now() - _asked_at(pod)
    # A notice that ran out long ago was that of another drain.
    if waited > 2 * allowed:
        waited = 0
        if not dry_run:
            notes = {ASKED_TO_LEAVE: str(int(clock.now()))}
            await runtime.unguarded_client.patch(PODS, pod, {"metadata": {"annotations": notes}})
    return f"pod {key} serves a function, which is replacing it first" if waited < allowed else ""


def _asked_at(pod: Pod) -> int:
    text = pod.metadata.annotations.get(ASKED_TO_LEAVE, "")
    return int(text) if re.fullmatch("[0-9]{1,10}", text) else 0
