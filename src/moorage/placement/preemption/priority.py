"""Whom a pod may preempt by its priority.

On a fleet with no quotas, that is any pod of lower priority that is outside its team's slots. With quotas,
priority takes no cards from another team, unless neither has a quota or a parent. `preemptWithinTeam` lets a
team's own lower work go even from inside its slots, and to stay under its limit.
"""

import math
from collections.abc import Hashable, Iterable

from msgspec.structs import replace

from moorage.ledger.claims import Claim
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import Ledger
from moorage.placement.engine.engine import most_copies
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.model.columns import Mask
from moorage.placement.preemption.evictions import (
    TIED_TO_NODE,
    EvictionContext,
    EvictionRule,
    Grounds,
    gang_of,
    inside_commitment,
    is_guaranteed,
)


def has_lower_work(ledger: Ledger, team: str, priority: int) -> bool:
    """Whether a pod of the team that holds cards has a lower priority."""
    by_namespace = ledger.tally.gpu_priorities
    return any(
        min(by_namespace.get(name, ()), default=math.inf) < priority for name in ledger.teams.namespaces(team)
    )


class Preemption(EvictionRule):
    """With no `team`, nothing is known of who asks, and every team's pods may go."""

    grounds = Grounds.PRIORITY

    def __init__(self, context: EvictionContext, priority: float, team: str = "", own_gang: str = "") -> None:
        super().__init__(context)
        self._priority = priority
        self._team = team
        self._own_gang = own_gang
        self._tree = context.ledger.teams.tree
        self._within_team = bool(team) and self._tree.preempts_within(team)
        self._minds_teams = bool(team) and self._tree.has_quotas
        self.highest_level = priority - 1 + TIED_TO_NODE
        self.frees_limits = self._within_team
        self.reaches_into_slots = self._within_team

    @property
    def key(self) -> Hashable:
        is_like_any = not (self._within_team or self._tree.takes_part(self._team))
        return self._priority, "" if is_like_any else self._team, self._tree

    def widest(self) -> "Preemption":
        return Preemption(self._context, math.inf)

    def hosts(self, cycle_state: CycleState) -> Mask | None:
        """A team with a quota gets cards only from its own pods, and from those that are ending."""
        request = cycle_state.request
        if not (self._tree.takes_part(self._team) and request.card_requests):
            return None
        ledger = self._ledger
        cards_alone = CycleState(cycle_state.view, replace(request, resources=()), cycle_state.listers)
        hosts = most_copies(cards_alone, None) > 0
        own = ledger.pods_in(ledger.teams.namespaces(self._team))
        lower = (claim.id for claim in own if claim.priority < self._priority)
        hosts[self._rows((*lower, *ledger.tally.terminating_pods))] = True
        return hosts

    def _rows(self, claim_ids: Iterable[str]) -> list[int]:
        return [self._ledger.pods.rows[claim_id] for claim_id in claim_ids]

    def _may_go(self, host_state: HostState, claim: Claim) -> bool:
        if claim.priority >= self._priority or (self._own_gang and gang_of(claim) == self._own_gang):
            return False
        ledger = self._ledger
        is_in_slot = inside_commitment(host_state, claim, ledger.now)
        if not (is_in_slot or (self._minds_teams and claim.amounts.card_count)):
            return True
        team = ledger.teams.payer(claim.owner.namespace)
        if is_guaranteed(ledger, claim):
            return False
        if team == self._team and self._within_team:
            return True
        return not (is_in_slot or self._tree.takes_part(team) or self._tree.takes_part(self._team))

    def _level(self, claim: Claim) -> float:
        is_tied = claim.pod_info is not None and claim.pod_info.tied_to_node
        return claim.priority + TIED_TO_NODE * is_tied

    def _price(self, claim: Claim) -> int:
        return 1
