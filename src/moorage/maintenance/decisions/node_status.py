"""Where one node stands in one rollout, from the Node alone."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from moorage.api.k8s.nodes import Node
from moorage.api.v1alpha1.rollouts import IGNORE, Status
from moorage.errors import InputError
from moorage.maintenance.decisions.node_state import (
    CORDON,
    UPSTREAM_PREFIXES,
    Entries,
    Turn,
    read_entries,
    read_turn,
)
from moorage.maintenance.decisions.results import tidied
from moorage.maintenance.decisions.rollout import Rollout
from moorage.maintenance.decisions.stages import (
    Needs,
    StageWait,
    disrupts,
    downgrades,
    may_interrupt,
    needs_of,
    startable,
)

IGNORE_LABELS = (IGNORE, *(f"{prefix}ignore" for prefix in UPSTREAM_PREFIXES))


class ObstacleKind(StrEnum):
    MALFORMED = "NodeStateMalformed"
    IGNORED = "NodesIgnored"
    TAINTED = "TaintNotTolerable"
    NOT_READY = "NodeNotReady"
    DOWNGRADE = "DowngradeNeedsUninstall"
    DEPENDENCY = "DependencyUninstalled"
    COMMITMENT = "CommitmentWouldBeShort"
    TOO_LARGE = "NodeExceedsFleetCap"
    TAKEN = "NodeOutOfService"


class RolloutObstacle(NamedTuple):
    block: ObstacleKind
    message: str


@dataclass(slots=True)
class NodeRolloutStatus:
    selected: bool
    cordoned: bool
    entries: Entries = field(default_factory=dict)
    turn: Turn | None = None
    needs: Needs = field(default_factory=dict)
    done: bool = False
    failure: str = ""
    workable: bool = False
    """Something is running, or could start."""
    disruptive: bool = False
    obstacle: RolloutObstacle | None = None
    status: Status = Status.UNKNOWN

    @property
    def malformed(self) -> bool:
        return self.obstacle is not None and self.obstacle.block is ObstacleKind.MALFORMED

    @property
    def holds_turn(self) -> bool:
        return self.cordoned or (self.turn is not None and self.turn.active)

    @property
    def stuck(self) -> bool:
        """Whether it is held in a turn that cannot go on until somebody acts."""
        kinds = (ObstacleKind.DOWNGRADE, ObstacleKind.TAINTED)
        is_held_up = self.holds_turn and self.obstacle is not None and self.obstacle.block in kinds
        return is_held_up and not any(entry.running and entry.rebooting for entry in self.entries.values())

    @property
    def working(self) -> bool:
        """Whether its batch has to wait for it. A node that has failed holds its turn, but not the batch."""
        return self.holds_turn and not self.malformed and (self.workable or not self.failure)


def node_status_of(rollout: Rollout, node: Node) -> NodeRolloutStatus:
    node_status = NodeRolloutStatus(rollout.selects(node), CORDON + rollout.name in node.metadata.annotations)
    try:
        node_status.turn = read_turn(node, rollout.name)
        entries = read_entries(node, rollout.name)
    except InputError as error:
        node_status.obstacle, node_status.status = (
            RolloutObstacle(ObstacleKind.MALFORMED, str(error)),
            Status.BLOCKED,
        )
        return node_status
    return assess(rollout, node, tidied(rollout, entries), node_status.turn, cordoned=node_status.cordoned)


def assess(
    rollout: Rollout, node: Node, entries: Entries, turn: Turn | None, *, cordoned: bool
) -> NodeRolloutStatus:
    needs = needs_of(rollout, entries)
    node_status = NodeRolloutStatus(rollout.selects(node), cordoned, entries, turn, needs)
    under_way = any(entry.running and entry.attempt for entry in entries.values())
    node_status.done = not under_way and all(need is StageWait.DONE for need in needs.values())
    if not node_status.done:
        gave_up = turn.failure if turn and turn.failed_at == rollout.generation else ""
        failed = [entries[key] for key in sorted(entries) if _has_failed(node_status, key)]
        node_status.failure = gave_up or ", ".join(
            f"{entry.name} failed at {entry.stage}" for entry in failed
        )
        ready = under_way or StageWait.RUNNING in needs.values() or bool(startable(rollout, entries, needs))
        node_status.workable = not gave_up and (ready or may_interrupt(entries, needs))
        node_status.disruptive = disrupts(rollout, entries, needs)
        node_status.obstacle = _obstacle(rollout, node, node_status)
    node_status.status = _status(rollout, node_status)
    return node_status


def _has_failed(node_status: NodeRolloutStatus, key: str) -> bool:
    entry = node_status.entries[key]
    return (
        node_status.needs.get(entry.name) is StageWait.FAILED
        and entry.state == "erroring"
        and not entry.superseded
    )


def _obstacle(rollout: Rollout, node: Node, node_status: NodeRolloutStatus) -> RolloutObstacle | None:
    if label := next((key for key in IGNORE_LABELS if node.metadata.labels.get(key) == "true"), None):
        return RolloutObstacle(ObstacleKind.IGNORED, f"it has the label {label}")
    for taint in node.spec.taints:
        if taint.effect != "PreferNoSchedule" and not any(t.tolerates(taint) for t in rollout.tolerations):
            return RolloutObstacle(
                ObstacleKind.TAINTED, f"spec.additionalTolerations does not cover its taint {taint}"
            )
    entries = list(node_status.entries.values())
    for package in rollout.packages.values():
        may_go_back = rollout.undoing or rollout.removes(package) or not package.spec.uninstall.enabled
        if not may_go_back and downgrades(package, entries):
            advice = f"to uninstall that from such nodes alone, run: moorage rollout undo {rollout.name}"
            return RolloutObstacle(
                ObstacleKind.DOWNGRADE, f"it has a later version of {package.name}; {advice}"
            )
    if not node_status.workable and not node_status.failure:
        return RolloutObstacle(ObstacleKind.DEPENDENCY, "a package depends on one that is uninstalled")
    return None if node.ready else RolloutObstacle(ObstacleKind.NOT_READY, "it is not Ready")


def _status(rollout: Rollout, node_status: NodeRolloutStatus) -> Status:
    if node_status.done and not node_status.holds_turn:
        return Status.COMPLETE
    if rollout.disabled or rollout.paused:
        return Status.DISABLED if rollout.disabled else Status.PAUSED
    if node_status.failure:
        return Status.ERRORING
    if node_status.holds_turn and not node_status.stuck:
        return Status.IN_PROGRESS
    return Status.BLOCKED if node_status.obstacle or rollout.halted else Status.WAITING
