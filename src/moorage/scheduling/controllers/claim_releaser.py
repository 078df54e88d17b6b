"""Takes back what was written for a pod that was not bound after all, by this leader or an earlier one.

It goes by what is stored: a claim that is reserved for a waiting pod of ours, which no attempt is binding.
kube-controller-manager sees to the claims of pods that have ended or gone, with one exception. In 1.34 it
leaves the claim for a pod's extended resources alone until the pod is deleted, which a Job's may never be.
"""

import asyncio
from collections.abc import Callable, Iterable

from moorage.api.k8s.pods import PODS, Pod
from moorage.api.k8s.resource_claims import FINALIZER, RESOURCE_CLAIMS, ResourceClaim, claim_keys
from moorage.kube.errors import NotFoundError
from moorage.kube.reconciler import Reconciler, set_finalizer
from moorage.runtime.runtime import Runtime
from moorage.scheduling.controllers.attempt import BindAttempt
from moorage.scheduling.controllers.claim_binder import patch_claim
from moorage.scheduling.decisions.resource_claims import released


class ClaimReleaser:
    """`attempt_of` gives the attempt that is binding a pod, by the pod's UID."""

    def __init__(self, runtime: Runtime, attempt_of: Callable[[str], BindAttempt | None]) -> None:
        self._runtime = runtime
        self._claims = runtime.devices.claims
        self._attempt_of = attempt_of
        self._in_the_way: dict[str, str] = {}
        """The version of each claim whose allocation keeps its pod off the nodes that have room."""
        self._claim_work = Reconciler("resource-claims", self._reconcile_claim, 16, RESOURCE_CLAIMS)
        self._pod_work = Reconciler("extended-resources", self._reconcile_pod, kind=PODS)

    async def run(self) -> None:
        self._claim_work.follow(self._claims, self._if_left_over)
        self._runtime.pods.subscribe(self._on_pod)
        await asyncio.gather(self._claim_work.run(), self._pod_work.run())

    def undo(self, attempt: BindAttempt) -> None:
        """For one that has ended without a Binding."""
        for use in attempt.claims:
            self._claim_work.queue.add(use.key)
        self.clear_stale_status(attempt.pod)

    def clear_stale_status(self, pod: Pod) -> None:
        """For a waiting pod whose status may name the claim that a failed attempt made for it."""
        if pod.status.extended_resource_claim_status:
            self._pod_work.queue.add(pod.key)

    def drop_unused_allocations(self, pod: Pod) -> None:
        """For a pod that fits nowhere. An allocation that nobody uses is dropped, to be chosen anew."""
        for claim in filter(None, map(self._claims.get, claim_keys(pod))):
            if claim.status.allocation and not claim.status.reserved_for:
                self._in_the_way[claim.key] = claim.metadata.resource_version
                self._claim_work.queue.add(claim.key)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old and new and new.ended and not old.ended and new.status.extended_resource_claim_status:
            for key in claim_keys(new):
                self._claim_work.queue.add(key)

    def _if_left_over(self, claim: ResourceClaim) -> Iterable[str]:
        return (claim.key,) if self._left_over(claim) or self._is_abandoned(claim) else ()

    async def _reconcile_claim(self, key: str) -> None:
        claim = self._claims.get(key)
        if claim is None:
            self._in_the_way.pop(key, None)
            return
        left_over = self._left_over(claim)
        is_in_the_way = self._in_the_way.get(key) == claim.metadata.resource_version
        try:
            if left_over or (is_in_the_way and not self._is_being_bound(claim)):
                kept = tuple(one for one in claim.status.reserved_for if one.uid not in left_over)
                claim = self._claims.record(await patch_claim(self._runtime, claim, released(kept)))
            if self._is_abandoned(claim):
                claim = await set_finalizer(
                    self._runtime.client, RESOURCE_CLAIMS, claim, FINALIZER, present=False
                )
                await self._runtime.client.delete(RESOURCE_CLAIMS, claim)
        except NotFoundError:
            self._claims.record_gone(claim)
        self._in_the_way.pop(key, None)

    async def _reconcile_pod(self, key: str) -> None:
        """The kubelet would wait for the claim that the status names, even on a node with a device plugin."""
        pod = self._runtime.pods.get(key)
        if pod and pod.status.extended_resource_claim_status and self._waits(pod):
            patch = {"status": {"extendedResourceClaimStatus": None}}
            client = self._runtime.client
            self._runtime.pods.record(
                await client.patch(PODS, pod, patch, subresource="status", if_unchanged=True)
            )

    def _left_over(self, claim: ResourceClaim) -> set[str]:
        """The UIDs of the pods that it should no longer be reserved for."""
        pods = filter(None, (self._own_pod(claim, one.name, one.uid) for one in claim.status.reserved_for))
        is_ours_to_end = claim.is_for_extended_resources
        return {pod.metadata.uid for pod in pods if self._waits(pod) or (pod.ended and is_ours_to_end)}

    def _is_abandoned(self, claim: ResourceClaim) -> bool:
        """Whether it was made for the extended resources of a pod of ours, which no longer needs it."""
        if not claim.is_for_extended_resources or claim.status.reserved_for:
            return False
        for owner in claim.metadata.owner_references:
            if pod := self._own_pod(claim, owner.name, owner.uid):
                attempt = self._attempt_of(owner.uid)
                if attempt:
                    return all(use.key != claim.key for use in attempt.claims)
                return pod.ended or not (pod.spec.node_name and claim.key in claim_keys(pod))
        return False

    def _is_being_bound(self, claim: ResourceClaim) -> bool:
        pods = map(self._runtime.pods.get, self._runtime.devices.lister.users.get(claim.key, ()))
        return any(pod and self._attempt_of(pod.metadata.uid) for pod in pods)

    def _own_pod(self, claim: ResourceClaim, name: str, uid: str) -> Pod | None:
        key = f"{claim.metadata.namespace}/{name}"
        pod = self._runtime.pods.get(key)
        # What is cached of a pod that cannot be read may be from before its Binding.
        if pod is None or pod.metadata.uid != uid or key in self._runtime.pods.unreadable:
            return None
        return pod if pod.spec.scheduler_name in self._runtime.scheduler_names else None

    def _waits(self, pod: Pod) -> bool:
        return not pod.spec.node_name and self._attempt_of(pod.metadata.uid) is None
