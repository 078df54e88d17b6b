"""What maintenance knows of the cluster, and the claims that it keeps in the ledger.

A budget must hold even while the watches lag. So each write is recorded in its informer, and
a turn counts from the moment it is granted.
"""

import asyncio
import copy
import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from moorage import clock
from moorage.api.k8s.nodes import NODES, Node
from moorage.api.k8s.pods import Pod
from moorage.api.meta import SYSTEM_NAMESPACE, Object
from moorage.api.v1alpha1.rollouts import POLICIES, ROLLOUTS, NodeRollout, Status
from moorage.containment import Listeners, Source, Subject, report
from moorage.disruption.closing import block_claim, card_count, commitments_on, pods_on
from moorage.disruption.settings import MaintenanceSettings
from moorage.disruption.turns import changed_turn, set_turn, turns
from moorage.ledger.claims import ALWAYS, HostBlock, Owner, Window
from moorage.ledger.ledger import Change
from moorage.maintenance.decisions.node_patch import unprepared_for
from moorage.maintenance.decisions.node_state import Turn, rollouts_on
from moorage.maintenance.decisions.node_status import NodeRolloutStatus, node_status_of
from moorage.maintenance.decisions.planner import Fleet
from moorage.maintenance.decisions.rollout import Rollout
from moorage.maintenance.decisions.stage_jobs import PACKAGE_DATA, ROLLOUT_LABEL, STAGE_JOBS, StageJob
from moorage.placement.model.pausable import Steps, finish
from moorage.placement.reservations.moves import left_short
from moorage.runtime.pacing import pace
from moorage.runtime.runtime import Runtime

_ASSESSED_AT_ONCE = 200


def _all_but_heartbeat(node: Node) -> tuple[object, ...]:
    """All that a status depends on. Most changes to a node are heartbeats, which change none of it."""
    meta = node.metadata
    return meta.uid, meta.labels, meta.annotations, node.spec, node.ready, node.boot_id


def _all_but_status(stored: NodeRollout) -> tuple[object, ...]:
    """Changes whenever more than its status has."""
    meta = stored.metadata
    return meta.generation, meta.annotations, meta.finalizers


class MaintenanceState:
    def __init__(self, runtime: Runtime, settings: MaintenanceSettings) -> None:
        self.runtime, self.settings = runtime, settings
        self.nodes = runtime.nodes.items
        self.rollouts: dict[str, Rollout] = {}
        self.node_statuses: dict[str, dict[Rollout, NodeRolloutStatus]] = {}
        self.grants: dict[str, dict[str, Turn]] = {}
        """By node and rollout: granted, and not yet seen stored."""
        self.waits: dict[str, dict[str, str]] = {}
        """By rollout and node: what a turn is waiting for."""
        self.jobs: dict[str, dict[str, StageJob]] = {}
        self.listeners = Listeners[[str | None]]()
        """Called with a node that needs another look, or with None if only the plan does."""
        self._unassessed: dict[str, None] = {}
        self._has_unassessed = asyncio.Event()

        own = {"namespace": SYSTEM_NAMESPACE, "params": {"labelSelector": ROLLOUT_LABEL}}
        self.stored = runtime.informer(ROLLOUTS)
        self.policies = runtime.informer(POLICIES)
        self.data = runtime.informer(PACKAGE_DATA, **own)
        self.stored.subscribe(self._on_rollout)
        self.policies.subscribe(self._on_policy)
        runtime.informer(STAGE_JOBS, **own).subscribe(self._on_job)
        runtime.nodes.subscribe(self._on_node)
        runtime.ledger.listeners.append(self._on_ledger)

    def adopt(self, stored: NodeRollout) -> Rollout:
        """Also used for a rollout that is not stored yet, to see what it would do."""
        policy = self.policies.get(stored.spec.deployment_policy)
        self.rollouts[stored.key] = Rollout(stored, policy, self.settings.taint)
        self._assess_all()
        return self.rollouts[stored.key]

    def catch_up(self) -> Steps[None]:
        """Assess the nodes that have not been since a rollout last changed."""
        while self._unassessed:
            name, _ = self._unassessed.popitem()
            try:
                if name in self.nodes:
                    self._assess(name)
            except Exception as error:
                report(Source.HANDLER, Subject(NODES.name, name), error)
            yield

    async def keep_assessed(self) -> None:
        while True:
            await self._has_unassessed.wait()
            self._has_unassessed.clear()
            await pace(self.catch_up())

    def statuses_on(self, node: str) -> dict[Rollout, NodeRolloutStatus]:
        if node in self._unassessed and node in self.nodes:
            self._assess(node)
        return dict(self.node_statuses.get(node, {}))

    def grant(self, rollout: Rollout, node: str, turn: Turn) -> None:
        self.grants.setdefault(node, {})[rollout.name] = turn
        self.claim(node)
        self._notify(node)

    def replan(self) -> None:
        self._notify(None)

    def by_rollout(self) -> dict[Rollout, dict[str, NodeRolloutStatus]]:
        """Every status that matters to a rollout, as it will be once its grant is stored."""
        finish(self.catch_up())
        found: dict[Rollout, dict[str, NodeRolloutStatus]] = {
            rollout: {} for rollout in self.rollouts.values()
        }
        for node, node_statuses in self.node_statuses.items():
            for rollout, node_status in node_statuses.items():
                if grant := self.grants.get(node, {}).get(rollout.name):
                    node_status = copy.copy(node_status)
                    node_status.turn, node_status.status = grant, Status.IN_PROGRESS
                found[rollout][node] = node_status
        return found

    def fleet(self) -> Fleet:
        ledger, settings = self.runtime.ledger, self.settings

        def load(name: str) -> tuple[float, ...]:
            host_state = ledger.host_state(name)
            return (
                (host_state.occupied(ledger.now).card_count, len(host_state.claims)) if host_state else (0, 0)
            )

        def short(names: list[str]) -> Mapping[str, int]:
            if not self.commitments_on(names[-1]):
                return {}
            promised = [name for name in names if self.commitments_on(name)]
            return finish(left_short(self.runtime.engine, ledger, promised, self._horizon()))

        taken = {turn.host: turn.owner for turn in turns(ledger) if turn.owner.kind != ROLLOUTS.name}
        cards = partial(card_count, ledger)
        return Fleet(self.nodes, cards, load, short, ledger.now, settings.max_nodes, settings.max_gpus, taken)

    def commitments_on(self, node: str) -> list[str]:
        """Those with a slot on the node within the time that a turn is expected to take."""
        closed = self.runtime.ledger.claim(_claim_id(node))
        return commitments_on(self.runtime.ledger, node, closed.window if closed else self._horizon())

    def closed_until(self, node: str) -> float | None:
        claim = self.runtime.ledger.claim(_claim_id(node))
        return claim.window.end if claim else None

    def pods_on(self, node: str) -> Iterator[Pod]:
        return pods_on(self.runtime.ledger, self.runtime.pods.items, node)

    def claim(self, name: str) -> None:
        """Close the node in the ledger, or open it. A turn's claim is extended for as long as it lasts."""
        ledger, node_statuses = self.runtime.ledger, self.node_statuses.get(name, {})
        holders = (rollout.name for rollout, node_status in node_statuses.items() if node_status.holds_turn)
        set_turn(ledger, ROLLOUTS.name, name, min((*holders, *self.grants.get(name, ())), default=""))
        own_turns = {r.name: s.turn for r, s in node_statuses.items()} | self.grants.get(name, {})
        draining = [rollout for rollout, turn in own_turns.items() if turn and turn.active and turn.closes]
        draining += [rollout.name for rollout, node_status in node_statuses.items() if node_status.cordoned]
        if node_statuses and (
            required := unprepared_for(self.nodes[name], node_statuses, self.settings.taint)
        ):
            owner, window, why = (
                required.name,
                ALWAYS,
                f"it lacks the required packages of rollout {required.name}",
            )
        elif draining:
            held, horizon = ledger.claim(_claim_id(name)), self._horizon()
            fresh = held and horizon.end - self.settings.turn_seconds / 4 < held.window.end <= horizon.end
            owner, window = draining[0], held.window if held and fresh else horizon
            why = f"it is under maintenance by rollout {owner}"
        else:
            ledger.release(_claim_id(name))
            return
        holder = Owner(ROLLOUTS.name, "", owner)
        ledger.put(block_claim(_claim_id(name), holder, name, HostBlock(why), window))

    def _horizon(self) -> Window:
        return Window(end=clock.now() + self.settings.turn_seconds)

    def _assess(self, name: str) -> None:
        self._unassessed.pop(name, None)
        node = self.nodes[name]
        marked = rollouts_on(node)
        granted = self.grants.get(name, {})
        relevant = (
            r for r in self.rollouts.values() if r.name in marked or r.name in granted or r.selects(node)
        )
        node_statuses = {rollout: node_status_of(rollout, node) for rollout in relevant}
        for rollout_name, grant in list(granted.items()):
            node_status = (
                node_statuses.get(self.rollouts[rollout_name]) if rollout_name in self.rollouts else None
            )
            if (
                node_status is None
                or node_status.malformed
                or (node_status.turn and node_status.turn.ticket == grant.ticket)
            ):
                del granted[rollout_name]
        if not granted:
            self.grants.pop(name, None)
        if node_statuses or marked or name in self.node_statuses:
            self.node_statuses[name] = node_statuses
            self.claim(name)
            self._notify(name)

    def _assess_all(self) -> None:
        """A few hundred at once. `catch_up` does the rest."""
        self._unassessed = dict.fromkeys(reversed(list(self.nodes)))
        for _ in itertools.islice(self.catch_up(), _ASSESSED_AT_ONCE):
            pass
        if self._unassessed:
            self._has_unassessed.set()
        self._notify(None)

    def _notify(self, node: str | None) -> None:
        self.listeners.notify(node)

    def _on_ledger(self, change: Change) -> None:
        turn = changed_turn(change)
        if turn and turn.owner.kind != ROLLOUTS.name:
            self.replan()

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if new:
            if old is None or _all_but_heartbeat(old) != _all_but_heartbeat(new):
                self._assess(new.key)
        elif old:
            by_node: list[dict[str, Any]] = [self.node_statuses, self.grants, *self.waits.values()]
            for known in by_node:
                known.pop(old.key, None)
            self.claim(old.key)
            self._notify(old.key)

    def _on_rollout(self, old: NodeRollout | None, new: NodeRollout | None) -> None:
        if old and new and new.key in self.rollouts and _all_but_status(old) == _all_but_status(new):
            self.rollouts[new.key].stored = new
            self._notify(None)
        elif new:
            self.adopt(new)
        elif old:
            self.rollouts.pop(old.key, None)
            self.waits.pop(old.key, None)
            self._assess_all()

    def _on_policy(self, old: Object | None, new: Object | None) -> None:
        if old and new and old.metadata.generation == new.metadata.generation:
            return
        for rollout in list(self.rollouts.values()):
            if rollout.spec.deployment_policy in {policy.key for policy in (old, new) if policy}:
                self.adopt(rollout.stored)
        self._notify(None)

    def _on_job(self, old: StageJob | None, new: StageJob | None) -> None:
        job = new or old
        assert job is not None
        jobs = self.jobs.setdefault(job.node, {})
        if new:
            jobs[job.metadata.name] = new
        else:
            jobs.pop(job.metadata.name, None)
        if not jobs:
            del self.jobs[job.node]
        self._notify(job.node)


def _claim_id(node: str) -> str:
    return f"maintenance/{node}"
