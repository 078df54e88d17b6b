"""Carries out the next step for each Fault of one node. A write ends the pass, and brings on the next."""

import contextlib
import math
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from moorage import clock
from moorage.api.k8s.nodes import NODES, Node
from moorage.api.k8s.pods import EPOCH, Pod
from moorage.api.v1alpha1.faults import (
    FAULTS,
    REPAIR_NOTE,
    Fault,
    FaultPhase,
    FaultStatus,
    encode_note,
    repair_note_of,
)
from moorage.disruption.closing import pods_on
from moorage.disruption.drain import DrainRules
from moorage.disruption.evictions import RETRY_SECONDS, evict_each, is_empty, stop_job
from moorage.disruption.host_jobs import RunnerOptions
from moorage.disruption.turns import changed_turn
from moorage.kube.client import STRATEGIC
from moorage.kube.errors import ConflictError, RefusedError
from moorage.kube.evictor import Cause
from moorage.kube.reconciler import Reconciler, Requeue, write_status
from moorage.ledger.claims import Claim
from moorage.ledger.hosts import Host
from moorage.ledger.ledger import Change
from moorage.repair.controllers.notices import Notices
from moorage.repair.decisions.jobs import REPAIR_JOBS, RepairJob, job_manifest, job_name
from moorage.repair.decisions.lost_members import still_noted, with_evicted
from moorage.repair.decisions.node_marks import fault_condition, holds_turn, node_patch, repair_note
from moorage.repair.decisions.phases import FaultStep, Observed, next_step, released
from moorage.repair.decisions.signals import NodeSignals, new_faults
from moorage.repair.state import NO_NODE, RepairState


class NodeRepairController:
    def __init__(self, state: RepairState, runner: RunnerOptions) -> None:
        self._state = state
        self._runner = runner
        self._runtime = state.runtime
        self._client = state.runtime.client
        self._notices = Notices(state.runtime)
        self._refusals: dict[str, dict[str, str]] = {}
        """By fault and pod: why its last eviction was refused."""
        self.work = Reconciler("node repair", self._reconcile, workers=8, kind=NODES)
        state.listeners.append(self._on_change)
        state.runtime.ledger.listeners.append(self._on_ledger)
        for name in sorted({*state.runtime.nodes.items, *state.nodes_with_faults, *state.jobs}):
            self.work.queue.add(name)

    def _on_change(self, node: str) -> None:
        for name in sorted(self._state.open_nodes) if node == NO_NODE else [node]:
            self.work.queue.add(name)

    def _on_ledger(self, change: Change) -> None:
        if change.new is None and changed_turn(change):
            self._on_change(NO_NODE)
        elif change.host in self._state.open_nodes:
            self.work.queue.add(change.host)

    async def _reconcile(self, name: str) -> Requeue | None:
        state = self._state
        node = self._runtime.nodes.get(name)
        if name in self._runtime.nodes.unreadable or (node and node.virtual):
            return None
        if node is None:
            return await self._after_the_node(name)
        state.claim(name)
        host = state.registered_host(node)
        signals = state.signals_of(node, host)
        faults = state.faults_on(name)
        if await self._store_new(signals, faults) or await self._mark(node, faults, signals):
            return Requeue(clock.now())
        await self._stop_old_jobs(name)

        ends = (member.until for member in repair_note_of(node).lost_members)
        wake_at: float = min((end for end in ends if end > clock.now()), default=math.inf)
        for fault in faults:
            if not self._is_current(node, faults):
                return Requeue(clock.now())
            if fault.is_open:
                step = next_step(fault, self._observed(fault, node, host, signals, faults))
                wake_at = min(wake_at, await self._act(fault, node, step))
            elif fault.spec.signal.id not in signals.present:
                wake_at = min(wake_at, await self._expire(fault))
        return Requeue(wake_at)

    def _is_current(self, node: Node, faults: list[Fault]) -> bool:
        """Whether nothing that was observed has changed during an `await`."""
        return self._runtime.nodes.get(node.key) is node and self._state.faults_on(node.key) == faults

    async def _after_the_node(self, name: str) -> Requeue:
        await self._stop_old_jobs(name)
        wake_at = math.inf
        for fault in self._state.faults_on(name):
            if fault.is_open:
                status = released(fault, "the node is gone", clock.now())
                await self._write(fault, replace(status, node_deleted=True))
            else:
                wake_at = min(wake_at, await self._expire(fault))
        return Requeue(wake_at)

    async def _store_new(self, signals: NodeSignals, faults: list[Fault]) -> bool:
        new = [
            fault for fault in new_faults(signals, faults) if fault.key not in self._state.faults.unreadable
        ]
        for fault in new:
            self._state.faults.record(await self._client.create(FAULTS, fault))
        return bool(new)

    async def _mark(self, node: Node, faults: list[Fault], signals: NodeSignals) -> bool:
        """Write what has changed on the node, and return whether anything had."""
        state = self._state
        now = clock.now()
        has_jobs = any(not job.finished for job in state.jobs.get(node.key, {}).values())
        has_slots = bool(state.slots_on(node.key))
        note, cordoned = repair_note(node, faults, signals, now, has_slots=has_slots, has_jobs=has_jobs)
        if note.lost_members:
            pods = state.pod_claims(node.key) if node.key in state.open_nodes else []
            evictable = {claim.id for claim in pods}
            note = replace(note, lost_members=still_noted(note.lost_members, evictable, now))
        if patch := node_patch(node, note, faults, state.settings.paused_labels, cordoned=cordoned):
            written = await self._client.patch(NODES, node, patch, if_unchanged=True)
        elif condition := fault_condition(node, faults, now):
            patch = {"status": {"conditions": [condition]}}
            written = await self._client.patch(
                NODES, node, patch, subresource="status", content_type=STRATEGIC
            )
        else:
            return False
        self._runtime.nodes.record(written)
        return True

    def _old_jobs(self, node: str) -> list[RepairJob]:
        """Those that may still act, and that no fault's present phase names."""
        faults = self._state.faults_on(node)
        wanted = {job_name(fault) for fault in faults if not (fault.spec.cleared and _is_validating(fault))}
        jobs = self._state.jobs.get(node, {})
        return [job for name, job in jobs.items() if name not in wanted and not job.finished]

    async def _stop_old_jobs(self, node: str) -> None:
        for job in self._old_jobs(node):
            if not job.metadata.deletion_timestamp:
                await stop_job(self._client, job.metadata.name)

    def _claims_hit(self, fault: Fault) -> list[Claim]:
        devices = fault.spec.signal.devices
        claims = self._state.pod_claims(fault.spec.node)
        return [claim for claim in claims if not claim.amounts.cards.keys().isdisjoint(devices)]

    def _observed(
        self, fault: Fault, node: Node, host: Host, signals: NodeSignals, faults: list[Fault]
    ) -> Observed:
        state = self._state
        pods = list(pods_on(self._runtime.ledger, self._runtime.pods.items, node.key))
        hit = {claim.id for claim in self._claims_hit(fault)}
        return Observed(
            node=node,
            host=host,
            signals=signals,
            faults=faults,
            settings=state.settings,
            now=clock.now(),
            remedy=state.remedy_for(fault, signals),
            turn_wait=partial(state.turn_wait, fault),
            pods=pods,
            pods_on_card=[pod for pod in pods if pod.metadata.uid in hit],
            refusals=self._refusals.get(fault.key, {}),
            slots=state.slots_on(node.key),
            job=state.jobs.get(node.key, {}).get(job_name(fault)),
            has_old_jobs=bool(self._old_jobs(node.key)),
            breaker=state.breaker(),
            breaker_reset_at=state.breaker_reset_at,
            reboot_grace_seconds=state.maintenance.reboot_grace_seconds,
        )

    async def _act(self, fault: Fault, node: Node, step: FaultStep) -> float:
        """Returns when to look again, if no event will say so."""
        soon = clock.now() + RETRY_SECONDS
        if step.status.phase is not fault.status.phase:
            return math.inf if await self._change_phase(fault, node, step.status) else soon
        status = step.status
        wake_at = step.wake_at
        if step.evict and await self._note_lost_members(node, step.evict):
            return clock.now()
        if step.evict:
            cause = Cause(
                "EvictedForFault", f"Evicted from {node.key} for {fault.summary}: fault {fault.key}."
            )
            self._refusals[fault.key] = await evict_each(self._runtime.evictor, step.evict, cause)
            wake_at = min(wake_at, soon)
        if step.needs_job and (refusal := await self._launch(fault)):
            status = replace(status, message=f"waiting for its Job to be accepted: {refusal}")
            wake_at = min(wake_at, soon)
        await self._write(fault, status)
        return wake_at

    async def _note_lost_members(self, node: Node, evicted: Sequence[Pod]) -> bool:
        """Have room kept for gangs before their members go. Returns whether there was anything to write."""
        keep_seconds = self._state.settings.keep_room_seconds
        note = repair_note_of(node)
        size_of = self._runtime.cycle.gangs.full_size
        lost = with_evicted(
            note.lost_members, evicted, self._runtime.gang_of, size_of, clock.now() + keep_seconds
        )
        if not keep_seconds or lost == note.lost_members:
            return False
        patch = {"metadata": {"annotations": {REPAIR_NOTE: encode_note(replace(note, lost_members=lost))}}}
        self._runtime.nodes.record(await self._client.patch(NODES, node, patch, if_unchanged=True))
        return True

    async def _change_phase(self, fault: Fault, node: Node, status: FaultStatus) -> bool:
        # With no `await` since the decision, no budget that it counted on can have changed.
        if holds_turn(replace(fault, status=status)) and not holds_turn(fault):
            self._state.grant(fault)
        if status.phase is FaultPhase.REBOOTING:
            rules = DrainRules(cordoned_at=repair_note_of(node).cordoned_at)
            if not await is_empty(self._client, node.key, rules):
                return False
        if fault.status.phase is None:
            on_node = [claim for claim in self._state.pod_claims(node.key) if claim.amounts.card_count]
            hit = self._claims_hit(fault) if fault.spec.signal.card else on_node
            self._notices.tell_of_new(fault, node, hit)
        self._refusals.pop(fault.key, None)
        self._notices.tell_of_phase(await self._write(fault, status), node)
        return True

    async def _write(self, fault: Fault, status: FaultStatus) -> Fault:
        return self._state.faults.record(await write_status(self._client, FAULTS, fault, status))

    async def _launch(self, fault: Fault) -> str:
        """Why the API server refuses its Job, if it does."""
        if job_name(fault) in self._state.jobs.get(fault.spec.node, {}):
            return ""
        job = job_manifest(fault, self._state.settings, self._runner)
        # A deposed leader's Job could arrive when the node is back in service. The fence refuses it.
        job["metadata"]["annotations"][EPOCH] = self._runtime.epoch
        try:
            with contextlib.suppress(ConflictError):
                self._runtime.informer(REPAIR_JOBS).record(await self._client.create(REPAIR_JOBS, job))
        except RefusedError as error:
            return str(error)
        return ""

    async def _expire(self, fault: Fault) -> float:
        """A released fault is kept for as long as its repairs count. Returns when that ends."""
        ends_at = fault.phase_began_at + self._state.settings.repeat_seconds
        if clock.now() < ends_at:
            return ends_at
        await self._client.delete(FAULTS, fault)
        return math.inf


def _is_validating(fault: Fault) -> bool:
    return fault.status.phase is FaultPhase.VALIDATING
