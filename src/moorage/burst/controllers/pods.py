"""The controller of pods that opt in: it opens their claims, and does for them what a kubelet would."""

import contextlib
from collections.abc import Collection, Iterable

from moorage import clock
from moorage.api.durations import seconds
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.meta import ObjectMeta, find_condition
from moorage.api.v1alpha1.node_claims import NODE_CLAIMS, TERMINATE_INSTANCE, ClaimSpec, NodeClaim, PodRef
from moorage.api.v1alpha1.pools import NodePool, PoolSpec
from moorage.api.v1alpha1.routing import CLOUD, wanted_pool
from moorage.burst.controllers import handoff
from moorage.burst.decisions.pod_status import Patch, pod_patch
from moorage.burst.decisions.routing import is_taken, is_the_clouds, refused_since, why_never
from moorage.burst.decisions.transitions import Why
from moorage.burst.identity import virtual_node_name
from moorage.burst.state import BurstState
from moorage.kube.client import STRATEGIC
from moorage.kube.errors import ConflictError, NotFoundError
from moorage.kube.reconciler import Reconciler, Requeue


def due_at(pod: Pod, pool: NodePool | None) -> float | None:
    """When the pod gets a claim. None while the fleet has not turned it down."""
    if is_the_clouds(pod):
        return 0
    since = refused_since(pod)
    return None if since is None else since + seconds((pool.spec if pool else PoolSpec(())).burst_after)


class PodController:
    def __init__(self, state: BurstState, scheduler_names: Collection[str]) -> None:
        self._state, self._runtime, self._scheduler_names = state, state.runtime, scheduler_names
        self._last_patch: dict[str, tuple[Patch, str]] = {}
        """By pod, with the version that it led to. The cache has too little of a pod to tell a no-op by."""
        self._unclaimed: set[str] = set()
        self.work = Reconciler("burst pod", self._reconcile, workers=8, kind=PODS)
        self.work.follow(self._runtime.pods, self._concerned)
        self.work.follow(self._runtime.informer(NODE_CLAIMS), lambda claim: (claim.spec.pod_ref.key,))
        self.work.follow(state.pools, lambda _: list(self._unclaimed))

    def _concerned(self, pod: Pod) -> Iterable[str]:
        ours = wanted_pool(pod) is not None or is_taken(pod) or pod.metadata.uid in self._state.by_pod
        return (pod.key,) if ours or self._on_virtual_node(pod) else ()

    def _on_virtual_node(self, pod: Pod) -> bool:
        node = self._runtime.nodes.get(pod.spec.node_name)
        return node is not None and node.virtual

    async def _reconcile(self, key: str) -> Requeue | None:
        self._unclaimed.discard(key)
        pod = self._runtime.pods.get(key)
        claim = self._state.claim_for(pod) if pod else None
        if pod is None or claim is None:
            self._last_patch.pop(key, None)
        if pod is None:
            return None
        with contextlib.suppress(NotFoundError):
            if claim and pod.spec.node_name in ("", virtual_node_name(claim.spec.pool_ref)):
                await self._follow(claim, pod)
            elif self._on_virtual_node(pod):
                await self._without_claim(pod)
            elif pod.spec.node_name:
                await self._clear_report(pod)
            elif not (pod.ended or pod.terminating or pod.spec.scheduling_gates):
                return await self._open_claim(pod)
        return None

    async def _open_claim(self, pod: Pod) -> Requeue | None:
        meta, name = pod.metadata, wanted_pool(pod)
        if name is None:
            await handoff.give_back(self._runtime, pod)
            await self._clear_report(pod)
            return None
        if message := why_never(pod, self._scheduler_names, self._runtime.gang_of(pod)):
            await self._report(pod, _notice(Why.UNSUPPORTED, message))
            return None
        self._unclaimed.add(pod.key)
        pool = self._state.pools.get(name)
        due = due_at(pod, pool)
        if due is None:
            return None
        if due > clock.now():
            if pool is None:
                # Its claim will say so too, but a typing mistake should not have to wait for that.
                await self._report(pod, _notice(Why.NO_POOL, f"there is no NodePool {name}"))
            else:
                await self._clear_report(pod)
            return Requeue(due)
        claim = NodeClaim(
            ObjectMeta(name=self._state.installation.claim_name(meta.uid), finalizers=(TERMINATE_INSTANCE,)),
            ClaimSpec(PodRef(meta.namespace, meta.name, meta.uid), name),
        )
        with contextlib.suppress(ConflictError):
            await self._runtime.client.create(NODE_CLAIMS, claim)
        return None

    async def _follow(self, claim: NodeClaim, pod: Pod) -> None:
        status = claim.status
        if not status.reason or (status.ending and status.ending.reason == Why.WITHDRAWN):
            return
        if status.bound_at and pod.unbound:
            await handoff.bind(self._runtime, pod, status.node_name)
        elif pod.terminating and pod.spec.node_name and status.ending and not status.attempt:
            if not pod.ended:
                await self._report(pod, pod_patch(claim, pod))
            await self._runtime.client.delete(PODS, pod, grace_seconds=0)
        elif not pod.ended:
            await self._report(pod, pod_patch(claim, pod))

    async def _without_claim(self, pod: Pod) -> None:
        """Its claim was removed by force, or somebody else put the pod there."""
        client = self._runtime.client
        if await client.get(NODE_CLAIMS, self._state.installation.claim_name(pod.metadata.uid)):
            return
        if pod.terminating:
            await client.delete(PODS, pod, grace_seconds=0)
        elif not pod.ended and is_taken(pod):
            words = {"reason": Why.TERMINATED, "message": "its NodeClaim was removed"}
            await self._report(pod, {"status": {"phase": "Failed", **words}})
        elif not pod.ended:
            message = "A virtual node runs only pods that Moorage put there. Remove spec.nodeName."
            await self._report(pod, _notice(Why.UNSUPPORTED, message))

    async def _clear_report(self, pod: Pod) -> None:
        if find_condition(pod.status.conditions, CLOUD):
            words = {} if pod.ended else {"reason": None, "message": None}
            await self._report(
                pod, {"status": {"conditions": [{"type": CLOUD, "$patch": "delete"}], **words}}
            )

    async def _report(self, pod: Pod, patch: Patch) -> None:
        if self._last_patch.get(pod.key) == (patch, pod.metadata.resource_version):
            return
        written = await self._runtime.client.patch(
            PODS, pod, patch, subresource="status", content_type=STRATEGIC, if_unchanged=True
        )
        self._last_patch[pod.key] = (patch, written.metadata.resource_version)


def _notice(reason: Why, message: str) -> Patch:
    return {
        "status": {"conditions": [{"type": CLOUD, "status": "False", "reason": reason, "message": message}]}
    }
