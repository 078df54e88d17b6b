"""A rollout's status: counts, the batch and conditions. It does not grow with the number of nodes."""

from collections import Counter
from collections.abc import Iterator, Mapping

from moorage.api.fields import ready_condition
from moorage.api.meta import Condition, with_condition
from moorage.api.v1alpha1.rollouts import RESET_BATCHES, CompartmentStatus, RolloutStatus, Status
from moorage.maintenance.decisions.node_state import Stage, StageState
from moorage.maintenance.decisions.node_status import NodeRolloutStatus, ObstacleKind, RolloutObstacle
from moorage.maintenance.decisions.planner import RolloutPlan, package_list

_MOST_NAMED = 5
_MOST_IN_BATCH = 20
_OWN_CONDITION = (ObstacleKind.MALFORMED, ObstacleKind.IGNORED, ObstacleKind.TAINTED)


def _listed(reasons: Mapping[str, str]) -> str:
    named = "; ".join(f"{node}: {reasons[node][:300]}" for node in sorted(reasons)[:_MOST_NAMED])
    return named + (f"; and {len(reasons) - _MOST_NAMED} more" if len(reasons) > _MOST_NAMED else "")


def status_name(plan: RolloutPlan, name: str) -> Status:
    node_status = plan.node_statuses[name]
    return Status.BLOCKED if name in plan.obstacles and not node_status.holds_turn else node_status.status


def rollout_status(plan: RolloutPlan, waits: Mapping[str, str], now: float) -> RolloutStatus:
    """`waits` says what each node in its turn is waiting for."""
    rollout, old = plan.rollout, plan.rollout.stored.status
    nodes = {name: s for name, s in plan.node_statuses.items() if s.selected or s.holds_turn}
    counts = Counter(status_name(plan, name) for name in nodes)
    obstacles = {name: s.obstacle for name, s in nodes.items() if s.obstacle} | plan.obstacles
    status, reason, message = _summary(plan, nodes, counts, obstacles, waits)
    wanted = [ready_condition(status is Status.COMPLETE, reason, message)]
    wanted += [Condition(kind, "True", why, text) for kind, why, text in _troubles(plan, nodes, obstacles)]
    conditions = tuple(c for c in old.conditions if c.type in {new.type for new in wanted})
    for condition in wanted:
        condition.observed_generation = rollout.generation
        conditions = with_condition(conditions, condition, now)
    listed = {entry.name for node_status in nodes.values() for entry in node_status.entries.values()}
    revisions = (old.completed_revision, old.previous_revision)
    if status is Status.COMPLETE and nodes and not rollout.deleting and rollout.revision != revisions[0]:
        revisions = (rollout.revision, revisions[0])
    return RolloutStatus(
        status=status,
        message=message,
        observed_generation=rollout.generation,
        complete_nodes=f"{counts[Status.COMPLETE]}/{len(nodes)}",
        nodes_in_progress=counts[Status.IN_PROGRESS] + counts[Status.ERRORING],
        node_counts={key.value: count for key, count in sorted(counts.items())},
        package_list=package_list(rollout),
        listed_packages=tuple(sorted(listed & rollout.packages.keys())),
        compartment_statuses=dict(_compartments(plan)),
        round=plan.round,
        last_reset=rollout.stored.metadata.annotations.get(RESET_BATCHES, ""),
        completed_revision=revisions[0],
        previous_revision=revisions[1],
        conditions=conditions,
    )


def _compartments(plan: RolloutPlan) -> Iterator[tuple[str, CompartmentStatus]]:
    for compartment in plan.compartments:
        node_statuses = [plan.node_statuses[name] for name in compartment.nodes]
        completed = sum(node_status.status is Status.COMPLETE for node_status in node_statuses)
        yield (
            compartment.name,
            CompartmentStatus(
                matched=len(node_statuses),
                ceiling=compartment.ceiling,
                in_progress=sum(node_status.holds_turn for node_status in node_statuses),
                completed=completed,
                progress_percent=100 * completed // len(node_statuses) if node_statuses else 0,
                batch=tuple(sorted(plan.members[compartment.name])[:_MOST_IN_BATCH]),
                batch_state=plan.states[compartment.name],
            ),
        )


def _summary(
    plan: RolloutPlan,
    nodes: Mapping[str, NodeRolloutStatus],
    counts: Counter[Status],
    obstacles: Mapping[str, RolloutObstacle],
    waits: Mapping[str, str],
) -> tuple[Status, str, str]:
    rollout = plan.rollout
    failures = _listed(
        {name: node_status.failure for name, node_status in nodes.items() if node_status.failure}
    )
    if rollout.problem:
        return Status.BLOCKED, "Invalid", rollout.problem
    if rollout.lacks_policy:
        return (
            Status.BLOCKED,
            "DeploymentPolicyNotFound",
            f"there is no policy {rollout.spec.deployment_policy}",
        )
    if plan.complete:
        return Status.COMPLETE, "Complete", "" if nodes else "it selects no node"
    if rollout.disabled or rollout.paused:
        status = Status.DISABLED if rollout.disabled else Status.PAUSED
        return status, status.capitalize(), ""
    if plan.grants or any(s.working and not s.stuck for s in nodes.values()):
        waiting = _listed({name: f"waiting for {what}" for name, what in waits.items() if name in nodes})
        return Status.IN_PROGRESS, "InProgress", "; ".join(filter(None, (waiting, failures)))
    if any(state.should_stop for state in plan.states.values()):
        resume = f"once that is fixed, run: moorage rollout reset {rollout.name} --batches-only"
        return (
            Status.ERRORING,
            "Stopped",
            f"too many batches failed ({failures or 'since repaired'}); {resume}",
        )
    if failures:
        return Status.ERRORING, "Erroring", failures
    stored = rollout.stored.status.compartment_statuses
    if counts[Status.WAITING] and any(
        plan.states[name] != stored[name].batch_state for name in stored.keys() & plan.states
    ):
        # A batch has just been scored, and the next is filled once that is stored.
        return Status.IN_PROGRESS, "InProgress", ""
    if counts[Status.WAITING] and not any(node_status.stuck for node_status in nodes.values()):
        return Status.WAITING, "Waiting", f"it waits for {plan.waits_for}" if plan.waits_for else ""
    return (
        Status.BLOCKED,
        "Blocked",
        _listed({name: obstacle.message for name, obstacle in obstacles.items()}),
    )


def _troubles(
    plan: RolloutPlan, nodes: Mapping[str, NodeRolloutStatus], obstacles: Mapping[str, RolloutObstacle]
) -> Iterator[tuple[str, str, str]]:
    """The type, reason and message of each condition that holds."""
    rollout = plan.rollout
    for block in _OWN_CONDITION:
        if found := {name: o.message for name, o in obstacles.items() if o.block is block}:
            yield block.value, block.value, _listed(found)
    others = {
        n: o
        for n, o in obstacles.items()
        if o.block not in _OWN_CONDITION
        and (n in plan.obstacles or nodes[n].stuck or not nodes[n].holds_turn)
    }
    if others:
        yield "Blocked", others[min(others)].block.value, _listed({n: o.message for n, o in others.items()})
    if rollout.lacks_policy:
        yield "DeploymentPolicyNotFound", "DeploymentPolicyNotFound", rollout.spec.deployment_policy
    going = {name for name, package in rollout.packages.items() if rollout.removes(package)}
    left = (
        [(node, e) for node, s in nodes.items() for e in s.entries.values() if e.name in going]
        if going
        else []
    )
    if left:
        yield (
            "UninstallInProgress",
            "UninstallInProgress",
            _listed({node: entry.name for node, entry in left}),
        )
    removing = (Stage.UNINSTALL, Stage.UNINSTALL_INTERRUPT)
    if failed := {node: e.name for node, e in left if e.stage in removing and e.state is StageState.ERRORING}:
        yield "UninstallFailed", "UninstallFailed", _listed(failed)
    if rollout.deleting:
        if any(node_status.malformed for node_status in nodes.values()):
            yield "DeletionBlocked", "MalformedNodeState", "repair or reset the state of the nodes named"
        elif left and (rollout.disabled or rollout.paused):
            reason, verb = ("Disabled", "enable") if rollout.disabled else ("Paused", "resume")
            yield (
                "DeletionBlocked",
                f"{reason}WithPendingUninstall",
                f"run: moorage rollout {verb} {rollout.name}",
            )
