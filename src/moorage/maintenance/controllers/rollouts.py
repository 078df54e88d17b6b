"""Runs the planner over all rollouts, stores their statuses, and hands the turns to the node controller."""

import asyncio
import math

from moorage import clock
from moorage.api.fields import PlainStatus, ready_condition
from moorage.api.meta import SYSTEM_NAMESPACE, ObjectMeta, with_condition
from moorage.api.v1alpha1.rollouts import POLICIES, ROLLOUTS, NodeRollout, RolloutStatus
from moorage.kube.errors import RefusedError, is_verdict
from moorage.kube.reconciler import Reconciler, Requeue, set_finalizer, write_status
from moorage.kube.together import together
from moorage.maintenance.controllers.nodes import FINALIZER
from moorage.maintenance.decisions.node_state import rollouts_on
from moorage.maintenance.decisions.node_status import ObstacleKind
from moorage.maintenance.decisions.planner import RolloutPlan, plan_all
from moorage.maintenance.decisions.revisions import REVISIONS, Revision, revision_manifest, revision_name
from moorage.maintenance.decisions.rollout_status import rollout_status
from moorage.maintenance.decisions.stage_jobs import PACKAGE_DATA, ROLLOUT_LABEL, data_name
from moorage.maintenance.state import MaintenanceState
from moorage.runtime.pacing import pace

_EVERYTHING = "all"
_COUNTS_EVERY_SECONDS = 1
_RECHECK_SECONDS = 3
_LEAST_PAUSE_SECONDS = 0.05


class RolloutController:
    def __init__(self, state: MaintenanceState) -> None:
        self._state, self._runtime, self._client = state, state.runtime, state.runtime.client
        self.plans: list[RolloutPlan] = []
        self.work = Reconciler("rollouts", self._reconcile, workers=1)
        self._written_at: dict[str, float] = {}
        self._pause_seconds = 0.0
        state.listeners.append(lambda _: self.work.queue.add(_EVERYTHING))
        self.work.queue.add(_EVERYTHING)

    async def _reconcile(self, _: str) -> Requeue | None:
        # A pass looks at every node, so the larger the fleet, the more events each pass waits to gather.
        await asyncio.sleep(self._pause_seconds)
        await self._runtime.wait_for_lease()
        await pace(self._state.catch_up())
        self._runtime.advance_ledger()
        state, began = self._state, clock.monotonic()
        self.plans = plan_all(state.by_rollout(), state.fleet())
        statuses = [rollout_status(p, state.waits.get(p.rollout.name, {}), clock.now()) for p in self.plans]
        self._pause_seconds = max(_LEAST_PAUSE_SECONDS, 50 * (clock.monotonic() - began))
        # With no `await` since the plan was made, no budget or promise that it counted on can have changed.
        for plan, status in zip(self.plans, statuses, strict=True):
            stored = plan.rollout.stored
            if FINALIZER in stored.metadata.finalizers and _batches(status) == _batches(stored.status):
                for node, turn in plan.grants.items():
                    state.grant(plan.rollout, node, turn)
        self._runtime.engine.listers.avoided_nodes = _avoided_nodes(self.plans)
        work = [self._store(plan, status) for plan, status in zip(self.plans, statuses, strict=True)]
        outcomes = await together([*work, self._keep_policies(), self._drop_old_data()])
        return Requeue(min((at for at in outcomes if at is not None), default=math.inf))

    async def _store(self, plan: RolloutPlan, status: RolloutStatus) -> float:
        """Returns when to look again, if no event will say so."""
        state, stored, now = self._state, plan.rollout.stored, clock.now()
        if plan.rollout.deleting and self._released(plan):
            await set_finalizer(self._client, ROLLOUTS, stored, FINALIZER, present=False)
            self._written_at.pop(stored.key, None)
            return math.inf
        if not plan.rollout.deleting and FINALIZER not in stored.metadata.finalizers:
            state.stored.record(await set_finalizer(self._client, ROLLOUTS, stored, FINALIZER, present=True))
            return math.inf
        if status != stored.status:
            due = self._written_at.get(stored.key, 0) + _COUNTS_EVERY_SECONDS
            if now < due and _essence(status) == _essence(stored.status):
                return due
            self._written_at[stored.key] = now
            await self._keep_revisions(stored, status)
            state.stored.record(await write_status(self._client, ROLLOUTS, stored, status))
        # Any pod's end could make room for a slot, so a blocked drain is simply looked at again.
        promised = any(obstacle.block is ObstacleKind.COMMITMENT for obstacle in plan.obstacles.values())
        return min(plan.wake_at, now + _RECHECK_SECONDS if promised else math.inf)

    async def _keep_revisions(self, stored: NodeRollout, status: RolloutStatus) -> None:
        """Store the packages that `status` is about to name, and drop those that it will no longer."""
        if status.completed_revision == stored.status.completed_revision:
            return
        try:
            await self._client.create(REVISIONS, revision_manifest(stored))
        except RefusedError as error:
            # It may exist already, or be too large even when compressed, which must not hold the status up.
            if not is_verdict(error):
                raise
        if stored.status.previous_revision not in ("", status.completed_revision):
            name = revision_name(stored, stored.status.previous_revision)
            await self._client.delete(REVISIONS, Revision(ObjectMeta(name, SYSTEM_NAMESPACE)))

    def _released(self, plan: RolloutPlan) -> bool:
        name, nodes = plan.rollout.name, self._state.nodes
        return plan.complete and not any(
            name in rollouts_on(nodes[n]) for n in plan.node_statuses if n in nodes
        )

    async def _keep_policies(self) -> None:
        """A policy that is in use cannot go: its finalizer stays until no rollout names it."""
        for policy in list(self._state.policies.items.values()):
            users = sorted(
                r.name for r in self._state.rollouts.values() if r.spec.deployment_policy == policy.key
            )
            generation = policy.metadata.generation
            if not (users and policy.metadata.deletion_timestamp):
                policy = await set_finalizer(self._client, POLICIES, policy, FINALIZER, present=bool(users))
            if users or not policy.metadata.deletion_timestamp:
                ready = ready_condition(
                    True, "InUse" if users else "Unused", ", ".join(users)[:1000], generation
                )
                conditions = with_condition(policy.status.conditions, ready, clock.now())
                await write_status(self._client, POLICIES, policy, PlainStatus(generation, conditions))

    async def _drop_old_data(self) -> None:
        """Config that is not in the spec goes once its rollout is complete, when no Job can need it."""
        state = self._state
        resting = {plan.rollout.name: plan.rollout for plan in self.plans if plan.complete}
        current = {data_name(r, p.name, p.config_hash) for r in resting.values() for p in r.packages.values()}
        for data in list(state.data.items.values()):
            rollout = resting.get(data.metadata.labels[ROLLOUT_LABEL])
            if rollout and state.rollouts.get(rollout.name) is rollout and data.metadata.name not in current:
                await self._client.delete(PACKAGE_DATA, data)


def _batches(status: RolloutStatus) -> object:
    """What must be stored before a turn is granted under it."""
    return status.round, {name: c.batch_state for name, c in status.compartment_statuses.items()}


def _essence(status: RolloutStatus) -> object:
    return _batches(status), status.status, status.observed_generation, status.listed_packages


def _avoided_nodes(plans: list[RolloutPlan]) -> frozenset[str]:
    working = (
        name for plan in plans for name, node_status in plan.node_statuses.items() if node_status.holds_turn
    )
    return frozenset((*working, *(name for plan in plans for name in plan.upcoming)))
