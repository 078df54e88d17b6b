"""What a rollout would do from here, if every batch succeeded and nothing else changed."""

import copy
import dataclasses
from collections.abc import Collection, Iterable, Iterator

import msgspec
from msgspec.structs import replace

from moorage.api.conversion import convert_all
from moorage.api.v1alpha1.rollouts import (
    DEFAULT_COMPARTMENT,
    DISABLE,
    PAUSE,
    POLICIES,
    ROLLOUTS,
    NodeRollout,
    Status,
)
from moorage.disruption.drain import drain_of
from moorage.disruption.windows import opens_at
from moorage.errors import InputError
from moorage.maintenance.commands.convert import CONVERTERS, checked
from moorage.maintenance.decisions.node_state import Stage, TurnOutcome
from moorage.maintenance.decisions.node_status import NodeRolloutStatus
from moorage.maintenance.decisions.planner import RolloutPlan, plan_all
from moorage.maintenance.decisions.rollout import Rollout
from moorage.maintenance.decisions.rollout_status import rollout_status
from moorage.maintenance.decisions.stages import StageWait
from moorage.maintenance.state import MaintenanceState


class NodePreview(msgspec.Struct):
    name: str
    work: list[str]
    drains: bool
    evicts: list[str]
    protected: list[str]
    commitments: list[str]


class BatchPreview(msgspec.Struct):
    compartment: str
    batch: int
    nodes: list[NodePreview]


class Preview(msgspec.Struct):
    rollout: str
    notes: list[str]
    batches: list[BatchPreview]
    blocked: dict[str, str]
    complete: int


def preview(state: MaintenanceState, stored: NodeRollout) -> Preview:
    """Runs the planner itself, marking each batch done in a copy. `state` must be one that writes nothing."""
    stored = copy.deepcopy(stored)
    notes = [
        f"It is {word}d; this is what it would do otherwise."
        for word, key in (("pause", PAUSE), ("disable", DISABLE))
        if stored.metadata.annotations.pop(key, "") == "true"
    ]
    rollout = state.adopt(stored)
    if rollout.problem or rollout.lacks_policy:
        raise InputError(rollout.problem or f"there is no DeploymentPolicy {stored.spec.deployment_policy}")
    fleet, everyone = state.fleet(), state.by_rollout()
    if waits_for := next(plan for plan in plan_all(everyone, fleet) if plan.rollout is rollout).waits_for:
        notes.append(f"At present it would wait for {waits_for}.")
    fleet = dataclasses.replace(fleet, now=opens_at(stored.spec.maintenance_windows, fleet.now))
    node_statuses = everyone[rollout]
    complete = sum(
        node_status.selected and node_status.status is Status.COMPLETE
        for node_status in node_statuses.values()
    )
    if not any(node_status.selected for node_status in node_statuses.values()):
        notes.append("spec.nodeSelectors matches no node.")
    batches: dict[tuple[str, int], BatchPreview] = {}
    while True:
        (plan,) = plan_all({rollout: node_statuses}, fleet)
        working = {
            name: turn for name, s in node_statuses.items() if s.working and not s.stuck and (turn := s.turn)
        } | plan.grants
        for name, turn in working.items():
            place = (turn.compartment, turn.batch)
            batches.setdefault(place, BatchPreview(*place, [])).nodes.append(
                _node(state, rollout, name, node_statuses[name])
            )
        status = rollout_status(plan, {}, fleet.now)
        if plan.complete or (not working and status == stored.status):
            notes += _unstoppable(plan, batches.values())
            return Preview(rollout.name, notes, list(batches.values()), dict(_blocked(plan)), complete)
        stored.status = status
        for name, turn in working.items():
            over = replace(turn, outcome=TurnOutcome.DONE, closes=False)
            node_statuses[name] = NodeRolloutStatus(
                node_statuses[name].selected, False, turn=over, done=True, status=Status.COMPLETE
            )


def _node(
    state: MaintenanceState, rollout: Rollout, name: str, node_status: NodeRolloutStatus
) -> NodePreview:
    work = [
        f"{need.value if isinstance(need, Stage) else 'finish'} {package}"
        for package, need in node_status.needs.items()
        if need is not StageWait.DONE
    ]
    drain = drain_of(rollout.drain_rules(), state.pods_on(name) if node_status.disruptive else ())
    evicts, protected = ([pod.key for pod in pods] for pods in (drain.evict, drain.protected))
    return NodePreview(
        name,
        work,
        node_status.disruptive,
        evicts,
        protected,
        state.commitments_on(name) * node_status.disruptive,
    )


def _unstoppable(plan: RolloutPlan, batches: Collection[BatchPreview]) -> Iterator[str]:
    """A warning for each compartment in which a failed batch may be followed by another."""
    for compartment in plan.compartments:
        if sum(batch.compartment == compartment.name for batch in batches) < 2:
            continue
        strategy = compartment.strategy
        where = "" if compartment.name == DEFAULT_COMPARTMENT else f" in {compartment.name}"
        if strategy is None or strategy.failure_threshold is None:
            yield f"Warning: no failure{where} stops it. For that, give it a policy with a failureThreshold."
        elif strategy.safety_limit < 100:
            yield (
                f"Warning: once {strategy.safety_limit}% of the nodes{where} have had their turn, no failure "
                "stops it. To stop at any point, set the policy's safetyLimit to 100."
            )


def _blocked(plan: RolloutPlan) -> Iterator[tuple[str, str]]:
    for name, node_status in sorted(plan.node_statuses.items()):
        if node_status.selected and node_status.status is not Status.COMPLETE:
            obstacle = plan.obstacles.get(name) or node_status.obstacle
            yield (
                name,
                obstacle.message
                if obstacle
                else node_status.failure or "failed or blocked nodes hold up its compartment",
            )


def written_rollout(state: MaintenanceState, documents: Iterable[object]) -> NodeRollout:
    """The one NodeRollout of a file, as it would be once applied. A policy in the file is used too."""
    manifests = [part for part in convert_all(documents, CONVERTERS) if not isinstance(part, str)]
    for policy in (checked(m, POLICIES) for m in manifests if m["kind"] == POLICIES.name):
        state.policies.items[policy.key] = policy
    rollouts = [checked(manifest, ROLLOUTS) for manifest in manifests if manifest["kind"] == ROLLOUTS.name]
    if len(rollouts) != 1:
        raise InputError(f"the file has {len(rollouts)} NodeRollouts. Plan one at a time.")
    (rollout,) = rollouts
    if stored := state.stored.get(rollout.key):
        rollout.status, rollout.metadata.generation = stored.status, stored.metadata.generation + 1
    return rollout
