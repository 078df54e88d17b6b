"""Compartments, their ceilings, and how one batch's result sizes the next."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from moorage.api.k8s.nodes import Node
from moorage.api.k8s.selectors import matches
from moorage.api.v1alpha1.rollouts import (
    DEFAULT_COMPARTMENT,
    BatchState,
    Exponential,
    Fixed,
    Linear,
    Pace,
)
from moorage.disruption.turns import ceiling_of
from moorage.maintenance.decisions.rollout import Rollout, selector_of

_SAFEST_FIRST = (Fixed, Linear, Exponential, type(None))


@dataclass
class Compartment:
    name: str
    strategy: Fixed | None
    nodes: list[str]
    ceiling: int

    @property
    def strategy_name(self) -> str:
        return type(self.strategy).__name__.lower() if self.strategy else "none"

    def size(self, state: BatchState) -> int:
        if self.strategy is None:
            return self.ceiling
        grown = state.batch_size if type(self.strategy) is not Fixed else 0
        return min(grown or self.strategy.initial_batch, self.ceiling)

    def scored(self, state: BatchState, size: int, successes: int, completed: int, failed: int) -> BatchState:
        """The state after a batch of `size` nodes. `completed` and `failed` count the whole compartment."""
        strategy = self.strategy or Fixed()
        batch_failed = 100 * successes // size < strategy.batch_threshold
        early = 100 * (completed + failed) // max(len(self.nodes), 1) < strategy.safety_limit
        failures = state.consecutive_failures + 1 if batch_failed else 0
        too_many = strategy.failure_threshold is not None and failures >= strategy.failure_threshold
        shrink = batch_failed and early
        if isinstance(strategy, Linear):
            following = size - strategy.delta if shrink else size + strategy.delta
        elif isinstance(strategy, Exponential):
            following = size // strategy.growth_factor if shrink else size * strategy.growth_factor
        else:
            following = size
        return replace(
            state,
            current_batch=state.current_batch + 1,
            batch_size=max(1, min(following, self.ceiling)),
            consecutive_failures=failures,
            completed_nodes=completed,
            failed_nodes=failed,
            should_stop=state.should_stop or (shrink and too_many),
            last_batch_size=size,
            last_batch_failed=batch_failed,
        )


def _strategy(pace: Pace) -> Fixed | None:
    given = pace.strategy
    return (given.fixed or given.linear or given.exponential) if given else None


def compartments_of(rollout: Rollout, nodes: Mapping[str, Node]) -> list[Compartment]:
    """Each node goes to the safest compartment that matches it: by strategy, then ceiling, then name."""
    if rollout.policy is None:
        ceiling = ceiling_of(rollout.spec.interruption_budget, len(nodes))
        return [Compartment(DEFAULT_COMPARTMENT, None, list(nodes), ceiling)]
    policy, ranked = rollout.policy.spec, []
    for spec in policy.compartments:
        selector = selector_of(spec.selector)
        matched = [name for name, node in nodes.items() if matches(selector, node.metadata.labels)]
        rank = (_SAFEST_FIRST.index(type(_strategy(spec))), ceiling_of(spec.budget, len(matched)), spec.name)
        ranked.append((rank, spec, matched))
    candidates: list[tuple[str, Pace, list[str]]] = [
        (s.name, s, m) for _, s, m in sorted(ranked, key=lambda r: r[0])
    ]
    found, taken = [], set[str]()
    for name, pace, matched in (*candidates, (DEFAULT_COMPARTMENT, policy.default, list(nodes))):
        own = [node for node in matched if node not in taken]
        taken.update(own)
        found.append(Compartment(name, _strategy(pace), own, ceiling_of(pace.budget, len(own))))
    return found
