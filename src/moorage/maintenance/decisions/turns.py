"""One step of a node's turn: move its slots off, cordon, drain, run the stages, and let it go.

Each step is decided from what is already stored. So a cordon is stored before any eviction, and a run before
its Job, simply because the next step is not reached until it is.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from moorage.api import durations
from moorage.api.k8s.pods import Pod
from moorage.disruption.drain import drain_of
from moorage.maintenance.decisions.node_state import Entries, Entry, Turn, TurnOutcome
from moorage.maintenance.decisions.node_status import NodeRolloutStatus, ObstacleKind, assess
from moorage.maintenance.decisions.results import Seen, reboot_deadline, record
from moorage.maintenance.decisions.rollout import Rollout
from moorage.maintenance.decisions.stages import StageWait, begin, begin_interrupt, may_interrupt, startable


@dataclass
class ObservedNode:
    """What is known of a node besides its own record."""

    seen: Seen
    grant: Turn | None = None
    pods: Sequence[Pod] = ()
    slots: Sequence[str] = ()
    """The commitments that still have a slot on it."""
    refusals: Mapping[str, str] = field(default_factory=dict)
    """Why a pod's last eviction was refused."""
    leftovers: bool = False
    """Whether a Job or pod of an earlier run is still there."""


@dataclass
class TurnStep:
    entries: Entries
    turn: Turn | None
    cordoned: bool
    evict: Sequence[Pod] = ()
    launch: Sequence[Entry] = ()
    """Stored runs that need a Job."""
    needs_empty_node: bool = False
    waits_for: str = ""
    wake_at: float = math.inf


def next_step(rollout: Rollout, stored: NodeRolloutStatus, observed: ObservedNode) -> TurnStep:
    seen, node = observed.seen, observed.seen.node
    step = TurnStep(
        record(rollout, stored.entries, seen), _granted(stored.turn, observed.grant), stored.cordoned
    )
    reboots = [entry for entry in step.entries.values() if entry.running and entry.rebooting]
    step.wake_at = min((reboot_deadline(rollout, entry, seen) for entry in reboots), default=math.inf)
    turn = step.turn
    if turn is None or not turn.active:
        step.cordoned = False
        return step
    node_status = assess(rollout, node, step.entries, turn, cordoned=stored.cordoned)
    running = [entry for entry in step.entries.values() if entry.running]
    busy = observed.leftovers or any(entry.rebooting or seen.job_of(entry) for entry in running)
    if outcome := _ending(rollout, node_status, turn):
        if not busy:
            once = turn.completed_once or outcome is TurnOutcome.DONE
            step.turn, step.cordoned = (
                replace(turn, outcome=outcome, closes=False, completed_once=once),
                False,
            )
    elif rollout.halted or not node_status.workable or (node_status.obstacle and not reboots):
        step.waits_for = node_status.obstacle.message if node_status.obstacle else ""
    elif not node_status.disruptive or _empty(rollout, stored, observed, step, turn):
        _run_stages(rollout, stored, node_status, observed, step)
    return step


def _granted(turn: Turn | None, grant: Turn | None) -> Turn | None:
    if grant is None or (turn and turn.ticket == grant.ticket):
        return turn
    return replace(turn, ticket=grant.ticket, closes=grant.closes) if turn and turn.active else grant


def _ending(rollout: Rollout, node_status: NodeRolloutStatus, turn: Turn) -> TurnOutcome | None:
    """A node that was drained and then changed stays out of service until it is done, or is told to leave."""
    block, touched = node_status.obstacle and node_status.obstacle.block, node_status.cordoned and turn.began
    if node_status.done:
        return TurnOutcome.DONE
    stranded = block is ObstacleKind.DEPENDENCY and not rollout.problem
    if rollout.disabled or not node_status.selected or block is ObstacleKind.IGNORED or stranded:
        return TurnOutcome.LEFT
    if touched:
        return None
    if node_status.failure and not node_status.workable:
        return TurnOutcome.FAILED
    return TurnOutcome.LEFT if block or (rollout.halted and not turn.began) else None


def _empty(
    rollout: Rollout, stored: NodeRolloutStatus, observed: ObservedNode, step: TurnStep, turn: Turn
) -> bool:
    """Whether the node is cordoned and drained. If not, `step` gets what brings that closer."""
    node, now = observed.seen.node, observed.seen.now
    since = turn.draining_since or math.ceil(now)
    if not (stored.turn and stored.turn.closes):
        step.waits_for = "leave to drain"
    elif observed.slots:
        step.waits_for = f"the slots of {', '.join(observed.slots)} to move off it"
    elif not (stored.cordoned and node.spec.unschedulable):
        step.cordoned = True
        step.turn = replace(turn, cordoned_at=int(now))
    elif (drain := drain_of(rollout.drain_rules(turn.cordoned_at), observed.pods, max(now - since, 0))).done:
        step.turn, step.needs_empty_node = replace(turn, draining_since=0), True
        return True
    elif drain.protected:
        step.turn = replace(turn, draining_since=0)
        step.waits_for = drain.remaining({})
    else:
        timeout = rollout.spec.drain.timeout
        deadline = since + ((durations.seconds(timeout) if timeout else 0) or math.inf)
        step.waits_for = drain.remaining(observed.refusals)
        if now < deadline:
            step.turn, step.evict = replace(turn, draining_since=since), drain.evict
            step.wake_at = min(step.wake_at, deadline, since + drain.next_handover)
        else:
            failure = f"its drain timed out after {timeout}, waiting for {step.waits_for}"
            step.turn = replace(turn, draining_since=0, failure=failure, failed_at=rollout.generation)
    return False


def _run_stages(
    rollout: Rollout,
    stored: NodeRolloutStatus,
    node_status: NodeRolloutStatus,
    observed: ObservedNode,
    step: TurnStep,
) -> None:
    node, entries, needs = observed.seen.node, step.entries, node_status.needs
    assert step.turn is not None
    # The node's version is new at every write, so it tells this run from every other.
    run = node.metadata.resource_version
    if stages := startable(rollout, entries, needs):
        step.entries = begin(rollout, entries, stages, run)
    elif may_interrupt(entries, needs) and not observed.leftovers:
        step.entries = begin_interrupt(rollout, entries, needs, run, node.boot_id, observed.seen.now)
        if not node.boot_id and any(entry.rebooting for entry in step.entries.values()):
            step.entries, step.waits_for = (
                entries,
                "its kubelet to report a boot ID, which will prove the reboot",
            )
    if step.entries is not entries:
        step.turn = replace(step.turn, began=True)
    if observed.leftovers:
        step.waits_for = "an earlier run to stop"
        return
    step.launch = [
        entry
        for key, entry in step.entries.items()
        if entry.running
        and stored.entries.get(key) == entry
        and (entry.attempt or needs.get(entry.name) is StageWait.RUNNING)
        and observed.seen.job_of(entry) is None
    ]
