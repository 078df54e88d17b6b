"""Whose turn is next, across all rollouts.

A batch's members are the nodes whose stored turn names it, so a restart finds every batch as it was. When a
batch ends, its score must be stored before the next one is filled.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from moorage.api.k8s.nodes import Node
from moorage.api.meta import moment
from moorage.api.v1alpha1.rollouts import RESET_BATCHES, BatchState, Status
from moorage.disruption.closing import DRAIN, describe_shortage
from moorage.disruption.turns import FleetCap
from moorage.disruption.windows import opens_at
from moorage.ledger.claims import Owner
from moorage.maintenance.decisions.batches import Compartment, compartments_of
from moorage.maintenance.decisions.node_state import Turn, TurnOutcome
from moorage.maintenance.decisions.node_status import NodeRolloutStatus, ObstacleKind, RolloutObstacle
from moorage.maintenance.decisions.rollout import Rollout


@dataclass
class Fleet:
    nodes: Mapping[str, Node]
    cards: Callable[[str], int]
    load: Callable[[str], tuple[float, ...]]
    """Sorts the emptiest node first."""
    left_short: Callable[[list[str]], Mapping[str, int]]
    """The commitments that would be short, and by how much, if these nodes were drained as well."""
    now: float
    max_nodes: int = 0
    max_gpus: int = 0
    taken: Mapping[str, Owner] = field(default_factory=dict)
    """The nodes whose turn a repair or `moorage drain` has."""


@dataclass
class RolloutPlan:
    rollout: Rollout
    node_statuses: Mapping[str, NodeRolloutStatus]
    """Of every node that the rollout selects or has left its mark on, with turns already granted."""
    round: int = 0
    compartments: list[Compartment] = field(default_factory=list)
    states: dict[str, BatchState] = field(default_factory=dict)
    members: dict[str, list[str]] = field(default_factory=dict)
    grants: dict[str, Turn] = field(default_factory=dict)
    obstacles: dict[str, RolloutObstacle] = field(default_factory=dict)
    upcoming: list[str] = field(default_factory=list)
    """The nodes that are likely to be drained in the next batch."""
    waits_for: str = ""
    wake_at: float = math.inf

    @property
    def complete(self) -> bool:
        return all(
            s.status is Status.COMPLETE or not (s.selected or s.holds_turn)
            for s in self.node_statuses.values()
        )


def package_list(rollout: Rollout) -> str:
    return ",".join(f"{name}:{package.spec.version}" for name, package in rollout.packages.items())


def plan_all(
    node_statuses: Mapping[Rollout, Mapping[str, NodeRolloutStatus]], fleet: Fleet
) -> list[RolloutPlan]:
    plans = [
        RolloutPlan(r, node_statuses[r])
        for r in sorted(node_statuses, key=lambda r: (r.spec.priority, r.name))
    ]
    planner = _Planner(plans, fleet)
    for index, plan in enumerate(plans):
        planner.plan(plan, [earlier for earlier in plans[:index] if not earlier.rollout.disabled])
    return plans


class _Planner:
    def __init__(self, plans: list[RolloutPlan], fleet: Fleet) -> None:
        self._fleet = fleet
        self._held = {name: fleet.cards(name) for name in fleet.taken}
        """The cards of each node that counts against the fleet's cap."""
        self._working: set[str] = set()
        self._closing: list[str] = []
        """The nodes that are, or will be, drained."""
        for plan in plans:
            for name, node_status in plan.node_statuses.items():
                if node_status.holds_turn:
                    self._count(
                        name,
                        working=node_status.working,
                        closes=bool(node_status.turn and node_status.turn.closes),
                    )

    def plan(self, plan: RolloutPlan, earlier: list[RolloutPlan]) -> None:
        selected = {name: self._fleet.nodes[name] for name, s in plan.node_statuses.items() if s.selected}
        plan.compartments = compartments_of(plan.rollout, selected)
        _choose_round(plan)
        turns = [s.turn for s in plan.node_statuses.values() if s.turn and s.turn.round == plan.round]
        orders = itertools.count(max((turn.order + 1 for turn in turns), default=0))
        may_start = self._may_start(plan, earlier)
        for compartment in plan.compartments:
            free = [name for name in compartment.nodes if may_start and self._is_free(plan, name, earlier)]
            self._advance(plan, compartment, free, orders)
        if may_start:
            self._grant_late_drains(plan)

    def _is_free(self, plan: RolloutPlan, name: str, earlier: list[RolloutPlan]) -> bool:
        node_status = plan.node_statuses[name]
        if (
            not node_status.workable
            or node_status.holds_turn
            or node_status.obstacle
            or name in self._working
        ):
            return False
        for other in earlier:
            if _unfinished(other, name):
                plan.waits_for = plan.waits_for or f"rollout {other.rollout.name} on some nodes"
                return False
        return True

    def _grant_late_drains(self, plan: RolloutPlan) -> None:
        """An edit may add an interrupt to a turn that began without one."""
        for name, node_status in plan.node_statuses.items():
            turn = node_status.turn
            if turn is None or not turn.active or turn.closes:
                continue
            if node_status.disruptive and node_status.workable and self._may_drain(plan, name):
                self._grant(plan, name, turn.compartment, turn.batch, turn.order)

    def _may_start(self, plan: RolloutPlan, earlier: list[RolloutPlan]) -> bool:
        if plan.rollout.halted or plan.complete:
            return False
        gate = next((p for p in earlier if p.rollout.spec.sequencing == "all" and not p.complete), None)
        opens = opens_at(plan.rollout.spec.maintenance_windows, self._fleet.now)
        if gate:
            plan.waits_for = f"rollout {gate.rollout.name} to finish on all its nodes"
        elif opens > self._fleet.now:
            plan.waits_for = f"its maintenance window, at {moment(opens):%Y-%m-%d %H:%M} UTC"
            plan.wake_at = opens
        return not plan.waits_for

    def _advance(
        self, plan: RolloutPlan, compartment: Compartment, free: list[str], orders: Iterator[int]
    ) -> None:
        """Fill the compartment's batch from the `free` nodes, and score it once it has ended."""
        name = compartment.name
        members = _batch_members(plan, name)
        holders = _turn_holders(plan, compartment)
        working = [node for node in holders if plan.node_statuses[node].working]
        plan.members[name] = members
        if not plan.states[name].should_stop:
            # The emptiest go first, and those that have failed last.
            free.sort(key=lambda node: (bool(plan.node_statuses[node].failure), self._fleet.load(node), node))
            self._fill(plan, compartment, free, orders, holders=len(holders), working=working)
        if members and not working and not any(node in plan.grants for node in members):
            _score_batch(plan, compartment)

    def _fill(
        self,
        plan: RolloutPlan,
        compartment: Compartment,
        free: list[str],
        orders: Iterator[int],
        *,
        holders: int,
        working: list[str],
    ) -> None:
        name = compartment.name
        state = plan.states[name]
        size = compartment.size(state)
        joined = set(plan.members[name])
        budget = compartment.ceiling - holders

        def grant(nodes: list[str], most: int) -> list[str]:
            granted = []
            for node in itertools.islice(self._admitted(plan, nodes), max(most, 0)):
                self._grant(plan, node, name, state.current_batch, _order(plan, node, orders))
                granted.append(node)
            return granted

        # Members may go again while their batch lasts, so a slow node holds up no edit for the others.
        if working:
            budget -= len(grant([node for node in free if node in joined], budget))
        newcomers = [node for node in free if node not in joined]
        vacancies = size - len(joined.union(working))
        plan.members[name].extend(grant(newcomers, min(budget, vacancies)))

        if newcomers and holders >= compartment.ceiling and not working:
            plan.waits_for = f"failed nodes, which fill the budget of compartment {name}"
        following = (
            node for node in newcomers if node not in plan.grants and plan.node_statuses[node].disruptive
        )
        plan.upcoming += itertools.islice(following, size)

    def _admitted(self, plan: RolloutPlan, nodes: Iterable[str]) -> Iterator[str]:
        """Those that the fleet's cap and its promises allow, each judged after the last was granted."""
        fleet = self._fleet
        for name in nodes:
            cards = fleet.cards(name)
            if holder := fleet.taken.get(name):
                message = "`moorage drain` has it" if holder.kind == DRAIN else f"fault {holder.name} has it"
                plan.obstacles[name] = RolloutObstacle(ObstacleKind.TAKEN, message)
            elif fleet.max_gpus and cards > fleet.max_gpus:
                message = f"it has {cards} GPUs, and maintenance.maxGpus is {fleet.max_gpus}"
                plan.obstacles[name] = RolloutObstacle(ObstacleKind.TOO_LARGE, message)
            elif name not in self._held and self._would_exceed_the_cap(cards):
                plan.waits_for = "room under the fleet's cap on nodes in maintenance"
            elif not plan.node_statuses[name].disruptive or self._may_drain(plan, name):
                yield name

    def _would_exceed_the_cap(self, cards: int) -> bool:
        cap = FleetCap(self._fleet.max_nodes, self._fleet.max_gpus)
        return any(cap) and cap.is_exceeded_by([*self._held.values(), cards])

    def _may_drain(self, plan: RolloutPlan, name: str) -> bool:
        short = self._fleet.left_short([*self._closing, name])
        if short:
            plan.obstacles[name] = RolloutObstacle(ObstacleKind.COMMITMENT, describe_shortage(short))
        return not short

    def _grant(self, plan: RolloutPlan, name: str, compartment: str, batch: int, order: int) -> None:
        node_status = plan.node_statuses[name]
        once = bool(node_status.turn and node_status.turn.completed_once)
        ticket = self._fleet.nodes[name].metadata.resource_version
        plan.grants[name] = Turn(
            ticket, plan.round, compartment, batch, order, node_status.disruptive, completed_once=once
        )
        self._count(name, working=True, closes=node_status.disruptive)

    def _count(self, name: str, *, working: bool, closes: bool) -> None:
        if name not in self._held:
            self._held[name] = self._fleet.cards(name)
        if working:
            self._working.add(name)
        if closes:
            self._closing.append(name)


def _batch_members(plan: RolloutPlan, compartment: str) -> list[str]:
    batch = (plan.round, compartment, plan.states[compartment].current_batch)
    members = []
    for node, node_status in plan.node_statuses.items():
        turn = node_status.turn
        if (
            turn
            and turn.outcome is not TurnOutcome.LEFT
            and (turn.round, turn.compartment, turn.batch) == batch
        ):
            members.append(node)
    return members


def _turn_holders(plan: RolloutPlan, compartment: Compartment) -> list[str]:
    """A node that was relabelled during its turn counts against both its compartments."""
    own = set(compartment.nodes)
    holders = []
    for node, node_status in plan.node_statuses.items():
        began_here = node_status.turn is not None and node_status.turn.compartment == compartment.name
        if node_status.holds_turn and (node in own or began_here):
            holders.append(node)
    return holders


def _score_batch(plan: RolloutPlan, compartment: Compartment) -> None:
    name = compartment.name
    turns = [plan.node_statuses[node].turn for node in plan.members[name]]
    successes = sum(turn is not None and turn.outcome is TurnOutcome.DONE for turn in turns)
    statuses = Counter(plan.node_statuses[node].status for node in compartment.nodes)
    plan.states[name] = compartment.scored(
        plan.states[name], len(turns), successes, statuses[Status.COMPLETE], statuses[Status.ERRORING]
    )
    plan.members[name] = []


def _unfinished(plan: RolloutPlan, node: str) -> bool:
    node_status = plan.node_statuses.get(node)
    return node_status is not None and node_status.selected and node_status.status is not Status.COMPLETE


def _order(plan: RolloutPlan, node: str, orders: Iterator[int]) -> int:
    turn = plan.node_statuses[node].turn
    return turn.order if turn and turn.round == plan.round else next(orders)


def _choose_round(plan: RolloutPlan) -> None:
    """Batches and node order start afresh when asked to and, by default, on completion or a new version."""
    rollout = plan.rollout
    status = rollout.stored.status
    resets = rollout.spec.deployment_policy_options.reset_batch_state_on_completion
    if resets is None:
        resets = rollout.policy is None or rollout.policy.spec.reset_batch_state_on_completion
    has_begun = any(s.turn and s.turn.round == status.round for s in plan.node_statuses.values())
    has_finished = has_begun and plan.complete
    is_asked = rollout.stored.metadata.annotations.get(RESET_BATCHES, "") != status.last_reset
    has_new_version = status.package_list not in ("", package_list(rollout))
    afresh = is_asked or (resets and (has_new_version or has_finished))
    plan.round = status.round + 1 if afresh else status.round
    stored = {} if afresh else status.compartment_statuses
    plan.states = {
        c.name: stored[c.name].batch_state if c.name in stored else BatchState() for c in plan.compartments
    }
