"""Carries out a preemption or a reclaim. It records the nomination on the pods that wait, and then evicts.

If any eviction would be refused, none is made, and the plan is made again without that victim.
"""

import asyncio
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from moorage import clock
from moorage.api.k8s.pods import PODS, Pod
from moorage.kube.evictor import Cause, Evictor
from moorage.kube.reconciler import Reconciler, Requeue
from moorage.kube.together import each
from moorage.ledger.teams import Teams
from moorage.placement.preemption.evictions import Grounds
from moorage.placement.preemption.nominations import Nomination
from moorage.runtime.runtime import Runtime

_SPARED_SECONDS = 15
_LOOK_SECONDS = 0.5
_PREEMPTED = "Preempted"


class _PreemptedPods(Collector):
    def __init__(self, evictor: Evictor) -> None:
        self._evictor = evictor
        self._created = clock.now()

    def collect(self) -> Iterator[Metric]:
        count = self._evictor.counts[_PREEMPTED]
        yield CounterMetricFamily(
            "moorage_preempted_pods", "Pods evicted for priority.", count, created=self._created
        )


def _cause(nomination: Nomination, teams: Teams) -> Cause:
    work = nomination.work
    who = f"{work.owner.kind} {work.owner}"
    team = teams.payer(work.owner.namespace)
    match nomination.grounds:
        case Grounds.PRIORITY:
            return Cause(_PREEMPTED, f"Preempted by {who}, which has priority {work.priority}.")
        case Grounds.QUOTA:
            why = "That team is owed the cards by quota, and this pod's team had borrowed them."
            return Cause("ReclaimedForQuota", f"Reclaimed by {who} of team {team}. {why}")
        case Grounds.SHARE:
            why = "That team is under its share of the spare cards, and this pod's team was above its own."
            return Cause("ReclaimedForShare", f"Reclaimed by {who} of team {team}. {why}")


class PreemptionController:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._cycle = runtime, runtime.cycle
        self._work = Reconciler("preemption", self._reconcile, workers=16)
        runtime.metrics.register(_PreemptedPods(runtime.evictor))

    async def run(self) -> None:
        self._cycle.nominations.listeners.append(self._work.queue.add)
        for work_id in self._cycle.nominations.by_work:
            self._work.queue.add(work_id)
        await self._work.run()

    async def _reconcile(self, work_id: str) -> Requeue | None:
        nominations = self._cycle.nominations.by_work
        nomination = nominations.get(work_id)
        victims = self._victims(nomination) if nomination else []
        if nomination is None or not victims:
            return None
        # A victim that was placed a moment ago is evicted once it is seen bound, and so are the others.
        if all(pod.spec.node_name for pod in victims):
            await each(list(nomination.hosts.items()), lambda pair: self._record(*pair))
            evictor = self._runtime.evictor
            cause = _cause(nomination, self._runtime.ledger.teams)
            refused = await evictor.evict_all(
                victims, cause, still_wanted=lambda: nominations.get(work_id) is nomination
            )
            await each(victims, lambda pod: evictor.note_cause(pod, cause))
            if refused:
                self._spare([pod.metadata.uid for pod in refused])
                self._cycle.rethink(work_id)
        return Requeue(clock.now() + _LOOK_SECONDS)

    def _victims(self, nomination: Nomination) -> list[Pod]:
        claims = filter(None, map(self._runtime.ledger.claim, nomination.preempted))
        pairs = ((claim.id, self._runtime.pods.get(claim.pod_key)) for claim in claims)
        return [pod for uid, pod in pairs if pod and pod.metadata.uid == uid and not pod.terminating]

    async def _record(self, member_id: str, host: str) -> None:
        member = self._cycle.waiting(member_id)
        pod = member and self._runtime.pods.get(str(member.owner))
        if pod and pod.status.nominated_node_name != host:
            patch = {"status": {"nominatedNodeName": host}}
            with self._runtime.recorder.standing_back():
                await self._runtime.client.patch(PODS, pod, patch, subresource="status")

    def _spare(self, uids: list[str]) -> None:
        disruptions = self._runtime.engine.listers.disruptions
        disruptions.spared.update(uids)

        def expire() -> None:
            disruptions.spared.difference_update(uids)
            self._cycle.reconsider_victims()

        asyncio.get_running_loop().call_later(_SPARED_SECONDS, expire)
