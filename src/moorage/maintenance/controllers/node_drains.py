"""Carries out `moorage drain`, on each node that has its annotation."""

import msgspec

from moorage import clock
from moorage.api.k8s.nodes import NODES, Node
from moorage.api.v1alpha1.drains import DRAIN_PROGRESS, DRAIN_REQUEST, drain_progress_of, drain_request_of
from moorage.disruption.closing import DRAIN, block_claim, commitments_on, pods_on
from moorage.disruption.drain import DrainRules
from moorage.disruption.evictions import RETRY_SECONDS, evict_each, is_empty
from moorage.disruption.turns import set_turn
from moorage.kube.evictor import Cause
from moorage.kube.reconciler import Reconciler, Requeue
from moorage.ledger.claims import ALWAYS, HostBlock, Owner
from moorage.ledger.ledger import Change, Ledger
from moorage.maintenance.decisions.node_drain import NodeDrainStep, next_step
from moorage.runtime.runtime import Runtime


def feed_ledger(ledger: Ledger, old: Node | None, new: Node | None) -> None:
    """Nobody knows when the node will be back, so it is closed to every booking."""
    node = new or old
    assert node is not None
    claim_id = f"drain/{node.key}"
    if new and drain_request_of(new):
        block = HostBlock("it is drained until `moorage undrain`")
        ledger.put(block_claim(claim_id, Owner(DRAIN, "", node.key), node.key, block, ALWAYS))
        set_turn(ledger, DRAIN, node.key, node.key)
    elif ledger.claim(claim_id):
        ledger.release(claim_id)
        set_turn(ledger, DRAIN, node.key, "")


def _is_concerned(node: Node | None) -> bool:
    return node is not None and not node.metadata.annotations.keys().isdisjoint(
        (DRAIN_REQUEST, DRAIN_PROGRESS)
    )


class NodeDrainController:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._refusals: dict[str, dict[str, str]] = {}
        """By node, for each that is being drained."""
        self.work = Reconciler("node drain", self._reconcile, kind=NODES)
        self.work.follow(runtime.nodes, lambda node: [node.key] if _is_concerned(node) else [])
        runtime.ledger.listeners.append(self._on_ledger)

    def _on_ledger(self, change: Change) -> None:
        if change.host in self._refusals:
            self.work.queue.add(change.host)

    async def _reconcile(self, name: str) -> Requeue | None:
        runtime = self._runtime
        node = runtime.nodes.get(name)
        if node is None or not _is_concerned(node):
            self._refusals.pop(name, None)
            return None
        slots = commitments_on(runtime.ledger, name, ALWAYS)
        pods = list(pods_on(runtime.ledger, runtime.pods.items, name))
        step = next_step(node, slots, pods, self._refusals.setdefault(name, {}), clock.now())
        soon = Requeue(clock.now() + RETRY_SECONDS)

        is_marked = DRAIN_PROGRESS in node.metadata.annotations
        if step.progress != drain_progress_of(node) or (is_marked and step.progress is None):
            if step.progress and step.progress.done:
                rules = DrainRules(cordoned_at=step.progress.cordoned_at)
                if not await is_empty(runtime.client, name, rules):
                    return soon
            await self._store(node, step)
        if step.evict:
            cause = Cause("Drained", f"Evicted from {name} by `moorage drain`.")
            self._refusals[name] = await evict_each(runtime.evictor, step.evict, cause)
            return soon
        return Requeue(step.wake_at)

    async def _store(self, node: Node, step: NodeDrainStep) -> None:
        text = msgspec.json.encode(step.progress).decode() if step.progress else None
        patch = {
            "metadata": {"annotations": {DRAIN_PROGRESS: text}},
            "spec": {"unschedulable": step.cordoned},
        }
        self._runtime.nodes.record(await self._runtime.client.patch(NODES, node, patch, if_unchanged=True))
