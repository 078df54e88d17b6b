"""Carries a preemption out: it records the nomination on the pods that wait, and only then evicts.

If any eviction would be refused, none is made, and the plan is made again without that victim.
"""

import asyncio

import structlog
from prometheus_client import Counter

from moorage.api.pods import PODS, Pod
from moorage.kube.eviction import evict
from moorage.kube.reconciler import Reconciler, Requeue
from moorage.kube.together import each
from moorage.placement.nominations import Nomination
from moorage.runtime.runtime import Runtime

log = structlog.get_logger()

_SPARED_SECONDS = 15
_LOOK_SECONDS = 0.5


class Evictor:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._cycle = runtime, runtime.cycle
        self._work = Reconciler("preemption", self._reconcile, workers=8)
        self._evicted = Counter(
            "moorage_preempted_pods", "Pods evicted for priority.", registry=runtime.metrics
        )

    async def run(self) -> None:
        self._cycle.nominations.listeners.append(self._work.queue.add)
        for work_id in self._cycle.nominations.by_work:
            self._work.queue.add(work_id)
        await self._work.run()

    async def _reconcile(self, work_id: str) -> Requeue | None:
        runtime, nomination = self._runtime, self._cycle.nominations.by_work.get(work_id)
        if nomination is None or not (victims := self._victims(nomination)):
            return None
        # A victim that was placed a moment ago is evicted once it is seen bound, and so are the others.
        if all(pod.spec.node_name for pod in victims):
            await each(list(nomination.hosts.items()), lambda pair: self._record(*pair))
            allowed = await each(victims, lambda pod: evict(runtime.client, pod, dry_run=True))
            if all(allowed) and self._cycle.nominations.by_work.get(work_id) is nomination:
                allowed = await each(victims, lambda pod: self._evict(pod, nomination))
            if refused := [pod.metadata.uid for pod, done in zip(victims, allowed, strict=True) if not done]:
                self._spare(refused)
                self._cycle.rethink(work_id)
        return Requeue(runtime.clock() + _LOOK_SECONDS)

    def _victims(self, nomination: Nomination) -> list[Pod]:
        claims = filter(None, map(self._runtime.ledger.claim, nomination.preempted))
        pairs = ((claim.id, self._runtime.pods.get(str(claim.owner))) for claim in claims)
        return [pod for uid, pod in pairs if pod and pod.metadata.uid == uid and not pod.terminating]

    async def _record(self, member_id: str, host: str) -> None:
        member = self._cycle.waiting(member_id)
        pod = member and self._runtime.pods.get(str(member.owner))
        if pod and pod.status.nominated_node_name != host:
            patch = {"status": {"nominatedNodeName": host}}
            await self._runtime.client.patch(PODS, pod, patch, subresource="status")

    async def _evict(self, pod: Pod, nomination: Nomination) -> bool:
        runtime, by = self._runtime, nomination.work.owner
        await runtime.wait_for_lease()
        if not await evict(runtime.client, pod):
            return False
        self._evicted.inc()
        message = f"Preempted by {by.kind} {by}, which has priority {nomination.work.priority}."
        runtime.background.event(PODS, pod, "Preempted", message, warning=True)
        log.info("pod preempted", pod=pod.key, by=str(by))
        return True

    def _spare(self, uids: list[str]) -> None:
        disruptions = self._runtime.engine.around.disruptions
        disruptions.spared.update(uids)

        def expire() -> None:
            disruptions.spared.difference_update(uids)
            self._cycle.reconsider_victims()

        asyncio.get_running_loop().call_later(_SPARED_SECONDS, expire)
