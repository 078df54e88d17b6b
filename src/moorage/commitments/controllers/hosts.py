"""Watches each host that has slots: evicts the borrowers that are due, and has faults looked into."""

import math
from collections.abc import Callable

import structlog
from prometheus_client import Counter

from moorage import clock
from moorage.api.k8s.nodes import NODES
from moorage.api.k8s.pods import BORROWER, DISRUPTION_TARGET, PODS, Pod
from moorage.api.meta import Condition, find_condition, moment
from moorage.api.operators.hypervisors import HYPERVISORS
from moorage.commitments.controllers.batches import Batches
from moorage.commitments.controllers.store import Store
from moorage.commitments.decisions.lifecycle import to_unplace
from moorage.commitments.decisions.reclaim import (
    Notice,
    grace_seconds,
    lingers,
    next_look,
    notices,
    overrules_budget,
)
from moorage.kube.client import STRATEGIC
from moorage.kube.errors import ConflictError, KubeError, NotFoundError
from moorage.kube.evictor import Cause
from moorage.kube.reconciler import Reconciler, Requeue
from moorage.kube.together import each
from moorage.ledger.claims import Claim, Preemptibility
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import Change
from moorage.placement.preemption.evictions import gang_of
from moorage.placement.reservations.from_quota import give_way
from moorage.placement.reservations.settling import settle
from moorage.runtime.runtime import Runtime

log = structlog.get_logger()

RECLAIMED = "ReclaimedByReservation"
_GATHER_SECONDS = 0.05
_RETRY_SECONDS = 2


class HostController:
    def __init__(
        self, runtime: Runtime, store: Store, batches: Batches, look_at: Callable[[str], None]
    ) -> None:
        """`look_at` is given each slot on a host that has changed."""
        self._runtime, self._store, self._batches, self._look_at = runtime, store, batches, look_at
        self._ledger, self._settings = runtime.ledger, store.state.settings
        self._work = Reconciler("host", self._reconcile, workers=8, kind=NODES)
        self._over_since: dict[str, float] = {}
        self._reclaimed = Counter(
            "moorage_reclaimed_pods", "Borrowers sent away.", ["how"], registry=runtime.metrics
        )
        for how in ("evicted", "deleted"):
            self._reclaimed.labels(how)

    async def run(self) -> None:
        self._ledger.listeners.append(self._on_change)
        for host in {claim.host for claim in self._ledger.claims.values() if not claim.running}:
            self._work.queue.add(host)
        await self._work.run()

    def _on_change(self, change: Change) -> None:
        host_state = self._ledger.host_state(change.host)
        if host_state and host_state.has_holds and not self._harmless(change.old, change.new):
            self._work.queue.add_after(change.host, _GATHER_SECONDS)

    def _harmless(self, old: Claim | None, new: Claim | None) -> bool:
        """Whether it is a stranger's pod that our own scheduler has just fitted beside the slots."""
        if (
            new is None
            or not new.pod_info
            or new.parent
            or new.block
            or new.preemptibility is not Preemptibility.FIXED
        ):
            return False
        if new.window.end < math.inf:
            return False
        if old:
            return (old.amounts, old.parent, old.preemptibility) == (new.amounts, None, new.preemptibility)
        pod = self._runtime.pods.get(new.pod_key)
        return pod is not None and not pod.spec.node_name

    async def _reconcile(self, host: str) -> Requeue | None:
        ledger = self._ledger
        self._runtime.advance_ledger()
        settle(ledger, host)
        give_way(ledger, host, self._store.state.gang_minimum)
        # Lifting a fence is a change to the host, which brings it here again.
        if (host_state := ledger.host_state(host)) is None or self._store.fenced(host):
            return None
        for claim in host_state.claims.values():
            if claim.preemptibility is Preemptibility.MOVABLE:
                self._look_at(claim.owner.name)
        if host_state.host.kind == HYPERVISORS.name:
            return await self._relieve(host_state.host.bare_name)
        due, again_at = notices(host_state, ledger.now), next_look(host_state, ledger.now)
        failures = []
        for notice in due:
            try:
                await self._reclaim(notice)
                await self._evict_rest_of_gang(notice)
            except KubeError as error:
                failures.append(error)
        await self._mark_borrowers(host_state)
        for failure in failures:
            if not isinstance(failure, ConflictError | NotFoundError):
                log.warning("borrower cannot be reclaimed", node=host, error=str(failure))
        if due:
            again_at = min(again_at, ledger.now + (_RETRY_SECONDS / 4 if failures else _RETRY_SECONDS))
        return Requeue(again_at)

    def _bound_pod(self, claim: Claim) -> Pod | None:
        pod = self._runtime.pods.get(claim.pod_key) if claim.pod_info else None
        return pod if pod and (pod.metadata.uid, pod.spec.node_name) == (claim.id, claim.host) else None

    async def _reclaim(self, notice: Notice) -> None:
        client = self._runtime.client
        evictor = self._runtime.evictor
        cap = self._settings.reclaim_grace_seconds
        now = clock.now()
        pod = self._bound_pod(notice.borrower)
        if pod is None:
            return
        grace = grace_seconds(pod, notice, cap, now)
        if pod.terminating:
            if lingers(pod, notice, cap, now):
                await client.delete(PODS, pod, grace_seconds=grace)
            return
        if evictor.has_sent_away(pod):
            return
        message = "The team that booked this pod's room needs it."
        marked = find_condition(pod.status.conditions, DISRUPTION_TARGET)
        if not (marked and marked.status == "True"):
            patch = {
                "status": {
                    "conditions": [Condition(DISRUPTION_TARGET, "True", RECLAIMED, message, moment(now))]
                }
            }
            await client.patch(
                PODS, pod, patch, subresource="status", content_type=STRATEGIC, if_unchanged=True
            )
        cause = Cause(RECLAIMED, message)
        if await evictor.evict(pod, cause, grace):
            self._reclaimed.labels("evicted").inc()
            await evictor.note_cause(pod, cause)
        elif overrules_budget(notice, cap, now):
            await evictor.delete(pod, cause, min(grace, cap))
            self._reclaimed.labels("deleted").inc()

    async def _evict_rest_of_gang(self, notice: Notice) -> None:
        """A gang that has fallen under its minimum would hold its other cards for nothing."""
        evictor = self._runtime.evictor
        gang = gang_of(notice.borrower)
        evicted = self._bound_pod(notice.borrower)
        if not (gang and evicted and evictor.has_sent_away(evicted)):
            return
        claims = (self._ledger.claims[member] for member in sorted(self._ledger.tally.gangs.get(gang, ())))
        pods = filter(None, map(self._bound_pod, claims))
        staying = [pod for pod in pods if not (pod.terminating or evictor.has_sent_away(pod))]
        if len(staying) >= self._store.state.gang_minimum(gang):
            return
        cause = Cause(RECLAIMED, "The team that booked the room of part of this pod's gang needs it.")

        async def evict(pod: Pod) -> None:
            await evictor.evict(pod, cause)
            await evictor.note_cause(pod, cause)

        await each(staying, evict)

    async def _mark_borrowers(self, host_state: HostState) -> None:
        """A slot now counts on these pods being evictable, so removing their label must change nothing."""
        if not any(claim.slot_group for claim in host_state.claims.values()):
            return
        for claim in list(host_state.claims.values()):
            pod = self._bound_pod(claim) if claim.preemptibility is Preemptibility.EVICTABLE else None
            if pod and not pod.terminating and pod.metadata.annotations.get(BORROWER) != "true":
                await self._runtime.client.patch(PODS, pod, {"metadata": {"annotations": {BORROWER: "true"}}})

    async def _relieve(self, hypervisor: str) -> Requeue | None:
        """Take one slot off a host that has been over-subscribed for a while."""
        state, patience = self._store.state, self._settings.nova.oversubscription_seconds
        if not to_unplace(state, hypervisor):
            self._over_since.pop(hypervisor, None)
            return None
        due = self._over_since.setdefault(hypervisor, state.now) + patience
        if state.now < due:
            return Requeue(due)
        async with self._batches.exclusive():
            for name, spec in to_unplace(state, hypervisor).items():
                await self._store.put_slot(name, spec)
                log.warning("slot taken off an over-subscribed host", slot=name, host=hypervisor)
        return Requeue(state.now)
