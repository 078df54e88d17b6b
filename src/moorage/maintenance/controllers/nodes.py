"""Carries out the next step on one node, for every rollout. It is the only writer of a node's state."""

import contextlib
import json
import math

from moorage import clock
from moorage.api.crd import Manifest
from moorage.api.k8s.nodes import NODES, Node
from moorage.api.k8s.pods import EPOCH
from moorage.api.meta import GROUP, SYSTEM_NAMESPACE
from moorage.disruption.evictions import RETRY_SECONDS, evict_each, is_empty, stop_job
from moorage.disruption.host_jobs import RunnerOptions
from moorage.kube.client import STRATEGIC
from moorage.kube.errors import ConflictError, NotFoundError, RefusedError
from moorage.kube.evictor import Cause
from moorage.kube.reconciler import Reconciler, Requeue
from moorage.maintenance.decisions import node_state
from moorage.maintenance.decisions.node_patch import NodePatch, wants_taint
from moorage.maintenance.decisions.node_state import Entry
from moorage.maintenance.decisions.node_status import NodeRolloutStatus, assess
from moorage.maintenance.decisions.results import Seen
from moorage.maintenance.decisions.rollout import Rollout
from moorage.maintenance.decisions.stage_jobs import (
    PACKAGE_DATA,
    RECORDED_LABEL,
    ROLLOUT_LABEL,
    STAGE_JOBS,
    StageJob,
    data_manifest,
    job_manifest,
    job_name,
)
from moorage.maintenance.decisions.stages import StageWait
from moorage.maintenance.decisions.turns import ObservedNode, TurnStep, next_step
from moorage.maintenance.state import MaintenanceState

FINALIZER = f"{GROUP}/rollout"
_KEEP_SUCCEEDED_SECONDS, _KEEP_FAILED_SECONDS = 3600, 86400


class NodeController:
    def __init__(self, state: MaintenanceState, agent: RunnerOptions) -> None:
        self._state, self._agent, self._runtime, self._client = (
            state,
            agent,
            state.runtime,
            state.runtime.client,
        )
        self.work = Reconciler("node maintenance", self._reconcile, workers=8, kind=NODES)
        self._unseen: dict[str, dict[str, str]] = {}
        """By node: Jobs that were asked for and that the watch has not shown yet, with their rollout."""
        self._refusals: dict[str, dict[str, str]] = {}
        state.listeners.append(lambda node: self.work.queue.add(node) if node else None)
        state.runtime.ledger.listeners.append(lambda change: self._notify(change.host))
        for node in (*state.node_statuses, *state.jobs):
            self.work.queue.add(node)

    def _notify(self, node: str) -> None:
        if any(node_status.holds_turn for node_status in self._state.node_statuses.get(node, {}).values()):
            self.work.queue.add(node)

    async def _reconcile(self, name: str) -> Requeue | None:
        state = self._state
        node_statuses = state.statuses_on(name)
        node = state.nodes.get(name)
        state.claim(name)
        if any(FINALIZER not in r.stored.metadata.finalizers and not r.deleting for r in node_statuses):
            # Without the finalizer, a rollout could go and leave its packages behind. It is on its way.
            return None
        steps = {
            r: next_step(r, s, self._observed(r, s, node))
            for r, s in node_statuses.items()
            if node and not s.malformed
        }
        if node and await self._store(node, node_statuses, steps):
            self.work.queue.add(name)
            return None
        await self._clear_jobs(name, node, node_statuses)
        wake_at = math.inf
        for rollout, step in steps.items():
            assert node is not None
            wake_at = min(wake_at, step.wake_at, await self._act(rollout, node, step))
        if not any(node_status.holds_turn for node_status in node_statuses.values()):
            self._refusals.pop(name, None)
        else:
            wake_at = min(wake_at, clock.now() + state.settings.turn_seconds / 4)
        return Requeue(wake_at)

    def _observed(self, rollout: Rollout, node_status: NodeRolloutStatus, node: Node) -> ObservedNode:
        state, jobs = self._state, self._state.jobs.get(node.key, {})

        def job_of(entry: Entry) -> StageJob | None:
            job = jobs.get(job_name(rollout, node, entry))
            return job if job and (job.finished or not job.metadata.deletion_timestamp) else None

        seen = Seen(node, job_of, clock.now(), state.settings.reboot_grace_seconds)
        grant = state.grants.get(node.key, {}).get(rollout.name)
        if not (grant or node_status.holds_turn):
            return ObservedNode(seen)
        pods, wanted = list(state.pods_on(node.key)), _wanted_jobs(rollout, node_status, node)
        current = {
            job.metadata.uid
            for name, job in jobs.items()
            if name in wanted and not job.metadata.deletion_timestamp
        }
        own_jobs = (job for job in jobs.values() if job.metadata.labels[ROLLOUT_LABEL] == rollout.name)
        own_pods = (
            p
            for p in pods
            if p.metadata.namespace == SYSTEM_NAMESPACE
            and p.metadata.labels.get(ROLLOUT_LABEL) == rollout.name
        )
        leftovers = (
            any(not job.finished and job.metadata.uid not in current for job in own_jobs)
            or any(not current.intersection(o.uid for o in pod.metadata.owner_references) for pod in own_pods)
            or any(
                r == rollout.name and n not in wanted and n not in jobs
                for n, r in self._unseen.get(node.key, {}).items()
            )
        )
        return ObservedNode(
            seen, grant, pods, state.commitments_on(node.key), self._refusals.get(node.key, {}), leftovers
        )

    async def _store(
        self, node: Node, node_statuses: dict[Rollout, NodeRolloutStatus], steps: dict[Rollout, TurnStep]
    ) -> bool:
        """Write what has changed on the node, and return whether anything had."""
        state, node_patch, after = self._state, NodePatch(node), dict(node_statuses)
        rebooted = self._rebooted_by_another(node, node_statuses, node_patch)
        for rollout, step in steps.items():
            after[rollout] = assess(
                rollout, node, {} if rebooted else step.entries, step.turn, cordoned=step.cordoned
            )
        for rollout, node_status in after.items():
            node_patch.record(rollout.name, node_status)
            finished = (node_status.done or not node_status.selected) and not node_status.holds_turn
            if rollout.deleting and finished and rollout.name not in state.grants.get(node.key, {}):
                node_patch.forget(rollout.name)
        for gone in node_state.rollouts_on(node) - state.rollouts.keys() - state.stored.unreadable.keys():
            node_patch.forget(gone)
        # Conditions go first: once a rollout's marks are gone, nothing would come back for them.
        if conditions := node_patch.conditions(clock.now()):
            patch = {"status": {"conditions": conditions}}
            node = await self._client.patch(
                NODES, node, patch, subresource="status", content_type=STRATEGIC, if_unchanged=True
            )
            self._runtime.nodes.record(node)
        taint = state.settings.taint
        tainted = wants_taint(node, after, taint)
        if tainted and taint not in node.spec.taints:
            node_patch.notes[node_state.AUTO_TAINTED + taint.key.rpartition("/")[2][:53]] = "true"
        changes = node_patch.patch(cordon=any(step.cordoned for step in steps.values()))
        if tainted != (taint in node.spec.taints):
            changes.setdefault("spec", {})["taints"] = await self._taints(node, tainted=tainted)
        if changes:
            self._runtime.nodes.record(await self._client.patch(NODES, node, changes, if_unchanged=True))
        return bool(changes)

    def _rebooted_by_another(
        self, node: Node, node_statuses: dict[Rollout, NodeRolloutStatus], node_patch: NodePatch
    ) -> bool:
        if not (self._state.settings.reapply_on_reboot and node_statuses and node.boot_id):
            return False
        node_patch.notes[node_state.BOOT_ID] = node.boot_id
        ours = any(
            entry.rebooting
            for node_status in node_statuses.values()
            for entry in node_status.entries.values()
        )
        return node.metadata.annotations.get(node_state.BOOT_ID, node.boot_id) != node.boot_id and not ours

    async def _taints(self, node: Node, *, tainted: bool) -> list[Manifest]:
        """The list is replaced whole, so it is read whole: the cache drops some of each taint's fields."""
        taint = self._state.settings.taint
        stored = json.loads(await self._client.call("GET", NODES.path(name=node.key)))["spec"].get(
            "taints", []
        )
        others = [t for t in stored if (t["key"], t["effect"]) != (taint.key, taint.effect)]
        return others + [{"key": taint.key, "value": taint.value, "effect": taint.effect}] * tainted

    async def _clear_jobs(
        self, name: str, node: Node | None, node_statuses: dict[Rollout, NodeRolloutStatus]
    ) -> None:
        """A Job that no stored run names is stopped or, if it has finished, left to expire."""
        jobs, unseen = self._state.jobs.get(name, {}), self._unseen.get(name, {})
        wanted = {job for r, s in node_statuses.items() if node for job in _wanted_jobs(r, s, node)}
        unknown = {
            r.name for r, s in node_statuses.items() if s.malformed
        } | self._state.stored.unreadable.keys()
        for job in list(jobs.values()):
            meta = job.metadata
            unseen.pop(meta.name, None)
            if meta.name in wanted or meta.labels[ROLLOUT_LABEL] in unknown or meta.deletion_timestamp:
                continue
            if not job.finished:
                await stop_job(self._client, meta.name)
            elif RECORDED_LABEL not in meta.labels:
                keep = _KEEP_SUCCEEDED_SECONDS if job.succeeded else _KEEP_FAILED_SECONDS
                patch = {
                    "metadata": {"labels": {RECORDED_LABEL: "true"}},
                    "spec": {"ttlSecondsAfterFinished": keep},
                }
                with contextlib.suppress(NotFoundError):
                    self._runtime.informer(STAGE_JOBS).record(
                        await self._client.patch(STAGE_JOBS, job, patch)
                    )
        for missing in unseen.keys() - wanted:
            if not await stop_job(self._client, missing):
                del unseen[missing]
                self.work.queue.add(name)
        if not unseen:
            self._unseen.pop(name, None)

    async def _act(self, rollout: Rollout, node: Node, step: TurnStep) -> float:
        """Returns when to look again, if no event will say so."""
        soon, waits_for = clock.now() + RETRY_SECONDS, step.waits_for
        evictor = self._runtime.evictor
        if step.evict:
            cause = Cause("Drained", f"Evicted from {node.key} for the rollout {rollout.name}.")
            self._refusals[node.key] = await evict_each(evictor, step.evict, cause)
        again = not all(map(evictor.has_sent_away, step.evict))
        if step.launch and step.needs_empty_node:
            assert step.turn is not None
            if not await is_empty(self._client, node.key, rollout.drain_rules(step.turn.cordoned_at)):
                return soon
        for entry in step.launch:
            assert step.turn is not None
            try:
                await self._launch(rollout, node, entry, step.turn.order)
            except RefusedError as error:
                waits_for, again = f"its Job to be accepted: {error}", True
        waits = self._state.waits.setdefault(rollout.name, {})
        if waits.get(node.key, "") != waits_for:
            waits[node.key] = waits_for
            if not waits_for:
                del waits[node.key]
            self._state.replan()
        return soon if again else math.inf

    async def _launch(self, rollout: Rollout, node: Node, entry: Entry, order: int) -> None:
        package = rollout.packages.get(entry.name)
        if package and package.spec.config_map and not entry.attempt:
            data = data_manifest(rollout, package)
            if f"{SYSTEM_NAMESPACE}/{data['metadata']['name']}" not in self._state.data.items:
                with contextlib.suppress(ConflictError):
                    await self._client.create(PACKAGE_DATA, data)
        job = job_manifest(rollout, node, entry, order, self._agent)
        # A deposed leader's Job could arrive when the node is back in service. The fence refuses it.
        job["metadata"]["annotations"][EPOCH] = self._runtime.epoch
        self._unseen.setdefault(node.key, {})[job["metadata"]["name"]] = rollout.name
        with contextlib.suppress(ConflictError):
            await self._client.create(STAGE_JOBS, job)


def _wanted_jobs(rollout: Rollout, node_status: NodeRolloutStatus, node: Node) -> set[str]:
    """The Jobs of the stored runs, but for packages that the rollout no longer has any use for."""
    return {
        job_name(rollout, node, entry)
        for entry in node_status.entries.values()
        if entry.running
        and (entry.attempt or node_status.needs.get(entry.name, StageWait.DONE) is not StageWait.DONE)
    }
