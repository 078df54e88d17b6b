"""Whose turn is next, across all rollouts.

A batch's members are the nodes whose stored turn names it, so a restart finds every batch as it was. When a
batch ends, its score must be stored before the next one is filled.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from moorage.api.meta import moment
from moorage.api.nodes import Node
from moorage.api.rollouts import RESET_BATCHES, BatchState, Status
from moorage.maintenance.batches import Compartment, compartments_of
from moorage.maintenance.rollout import Rollout
from moorage.maintenance.standing import Block, Obstacle, Standing
from moorage.maintenance.state import Outcome, Turn
from moorage.maintenance.windows import opens_at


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


@dataclass
class Plan:
    rollout: Rollout
    standings: Mapping[str, Standing]
    """Of every node that the rollout selects or has left its mark on, with turns already granted."""
    round: int = 0
    compartments: list[Compartment] = field(default_factory=list)
    states: dict[str, BatchState] = field(default_factory=dict)
    members: dict[str, list[str]] = field(default_factory=dict)
    grants: dict[str, Turn] = field(default_factory=dict)
    obstacles: dict[str, Obstacle] = field(default_factory=dict)
    upcoming: list[str] = field(default_factory=list)
    """The nodes that are likely to be drained in the next batch."""
    waits_for: str = ""
    wake_at: float = math.inf

    @property
    def complete(self) -> bool:
        return all(
            s.status is Status.COMPLETE or not (s.selected or s.holds_turn) for s in self.standings.values()
        )


def package_list(rollout: Rollout) -> str:
    return ",".join(f"{name}:{package.spec.version}" for name, package in rollout.packages.items())


def plan_all(standings: Mapping[Rollout, Mapping[str, Standing]], fleet: Fleet) -> list[Plan]:
    plans = [Plan(r, standings[r]) for r in sorted(standings, key=lambda r: (r.spec.priority, r.name))]
    planner = _Planner(plans, fleet)
    for index, plan in enumerate(plans):
        planner.plan(plan, [earlier for earlier in plans[:index] if not earlier.rollout.disabled])
    return plans


class _Planner:
    def __init__(self, plans: list[Plan], fleet: Fleet) -> None:
        self._fleet = fleet
        everyone = [item for plan in plans for item in plan.standings.items() if item[1].holds_turn]
        self._held = {name for name, _ in everyone}
        self._held_cards = sum(map(fleet.cards, self._held))
        self._working = {name for name, standing in everyone if standing.working}
        self._closing = [name for name, standing in everyone if standing.turn and standing.turn.closes]

    def plan(self, plan: Plan, earlier: list[Plan]) -> None:
        rollout, fleet = plan.rollout, self._fleet
        selected = {name: fleet.nodes[name] for name, standing in plan.standings.items() if standing.selected}
        plan.compartments = compartments_of(rollout, selected)
        _choose_round(plan)
        turns = [s.turn for s in plan.standings.values() if s.turn and s.turn.round == plan.round]
        orders = itertools.count(max((turn.order + 1 for turn in turns), default=0))
        allowed = self._may_start(plan, earlier)

        def free(name: str) -> bool:
            standing = plan.standings[name]
            idle = standing.workable and not (
                standing.holds_turn or standing.obstacle or name in self._working
            )
            if allowed and idle and (first := next((p for p in earlier if _unfinished(p, name)), None)):
                plan.waits_for = plan.waits_for or f"rollout {first.rollout.name} on some nodes"
                return False
            return allowed and idle

        for compartment in plan.compartments:
            self._fill(plan, compartment, list(filter(free, compartment.nodes)), orders)
        for name, standing in plan.standings.items():
            # An edit has added an interrupt to a turn that began without one.
            turn = standing.turn
            late = turn and turn.active and standing.disruptive and standing.workable and not turn.closes
            if turn and late and allowed and self._may_drain(plan, name):
                self._grant(plan, name, turn.compartment, turn.batch, turn.order)

    def _may_start(self, plan: Plan, earlier: list[Plan]) -> bool:
        if plan.rollout.halted or plan.complete:
            return False
        gate = next((p for p in earlier if p.rollout.spec.sequencing == "all" and not p.complete), None)
        opens = opens_at(plan.rollout.spec.maintenance_windows, self._fleet.now)
        if gate:
            plan.waits_for = f"rollout {gate.rollout.name} to finish on all its nodes"
        elif opens > self._fleet.now:
            plan.waits_for, plan.wake_at = (
                f"its maintenance window, at {moment(opens):%Y-%m-%d %H:%M} UTC",
                opens,
            )
        return not plan.waits_for

    def _fill(self, plan: Plan, compartment: Compartment, free: list[str], orders: Iterator[int]) -> None:
        name, standings, own = compartment.name, plan.standings, set(compartment.nodes)
        state = plan.states[name]
        place, size = (plan.round, name, state.current_batch), compartment.size(state)
        members = plan.members[name] = [
            node
            for node, s in standings.items()
            if s.turn
            and s.turn.outcome is not Outcome.LEFT
            and (s.turn.round, s.turn.compartment, s.turn.batch) == place
        ]
        holders = [
            n
            for n, s in standings.items()
            if s.holds_turn and (n in own or (s.turn and s.turn.compartment == name))
        ]
        working, joined = [node for node in holders if standings[node].working], set(members)
        vacancies = size - len(joined.union(working))
        free.sort(key=lambda n: (bool(standings[n].failure), self._fleet.load(n), n))
        newcomers = [node for node in free if node not in joined]
        if not state.should_stop:
            # Members may go again while their batch lasts, so a slow node holds up no edit for the others.
            again = [node for node in free if node in joined and working]
            room = compartment.ceiling - len(holders)
            for node in itertools.islice(self._admitted(plan, again), max(room, 0)):
                self._grant(plan, node, name, state.current_batch, _order(plan, node, orders))
                room -= 1
            for node in itertools.islice(self._admitted(plan, newcomers), max(min(room, vacancies), 0)):
                self._grant(plan, node, name, state.current_batch, _order(plan, node, orders))
                members.append(node)
            if newcomers and len(holders) >= compartment.ceiling and not working:
                plan.waits_for = f"failed nodes, which fill the budget of compartment {name}"
            following = (n for n in newcomers if n not in plan.grants and standings[n].disruptive)
            plan.upcoming += itertools.islice(following, size)
        if members and not working and not any(node in plan.grants for node in members):
            outcomes = Counter(standings[node].status for node in compartment.nodes)
            successes = sum(
                turn.outcome is Outcome.DONE for node in members if (turn := standings[node].turn)
            )
            counts = outcomes[Status.COMPLETE], outcomes[Status.ERRORING]
            plan.states[name], plan.members[name] = (
                compartment.scored(state, len(members), successes, *counts),
                [],
            )

    def _admitted(self, plan: Plan, nodes: Iterable[str]) -> Iterator[str]:
        """Those that the fleet's cap and its promises allow, each judged after the last was granted."""
        fleet = self._fleet
        for name in nodes:
            cards = fleet.cards(name)
            if fleet.max_gpus and cards > fleet.max_gpus:
                message = f"it has {cards} GPUs, and maintenance.maxGpus is {fleet.max_gpus}"
                plan.obstacles[name] = Obstacle(Block.TOO_LARGE, message)
            elif name not in self._held and (
                0 < fleet.max_nodes <= len(self._held) or 0 < fleet.max_gpus < self._held_cards + cards
            ):
                plan.waits_for = "room under the fleet's cap on nodes in maintenance"
            elif not plan.standings[name].disruptive or self._may_drain(plan, name):
                yield name

    def _may_drain(self, plan: Plan, name: str) -> bool:
        if short := self._fleet.left_short([*self._closing, name]):
            listed = ", ".join(f"{commitment} by {units}" for commitment, units in sorted(short.items()))
            plan.obstacles[name] = Obstacle(
                Block.COMMITMENT, f"its drain would leave commitments short: {listed}"
            )
        return not short

    def _grant(self, plan: Plan, name: str, compartment: str, batch: int, order: int) -> None:
        standing, node = plan.standings[name], self._fleet.nodes[name]
        once = bool(standing.turn and standing.turn.completed_once)
        ticket = node.metadata.resource_version
        plan.grants[name] = Turn(
            ticket, plan.round, compartment, batch, order, standing.disruptive, completed_once=once
        )
        self._held_cards += self._fleet.cards(name) * (name not in self._held)
        self._held.add(name)
        self._working.add(name)
        self._closing += [name] * standing.disruptive


def _unfinished(plan: Plan, node: str) -> bool:
    standing = plan.standings.get(node)
    return standing is not None and standing.selected and standing.status is not Status.COMPLETE


def _order(plan: Plan, node: str, orders: Iterator[int]) -> int:
    turn = plan.standings[node].turn
    return turn.order if turn and turn.round == plan.round else next(orders)


def _choose_round(plan: Plan) -> None:
    """Batches and node order start afresh when asked to and, by default, on completion or a new version."""
    rollout, status = plan.rollout, plan.rollout.stored.status
    option = rollout.spec.deployment_policy_options.reset_batch_state_on_completion
    if option is None:
        option = rollout.policy is None or rollout.policy.spec.reset_batch_state_on_completion
    begun = any(s.turn and s.turn.round == status.round for s in plan.standings.values())
    asked = rollout.stored.metadata.annotations.get(RESET_BATCHES, "") != status.last_reset
    new_version = status.package_list not in ("", package_list(rollout))
    afresh = asked or (option and (new_version or (begun and plan.complete)))
    plan.round = status.round + afresh
    stored = {} if afresh else status.compartment_statuses
    plan.states = {
        c.name: stored[c.name].batch_state if c.name in stored else BatchState() for c in plan.compartments
    }
