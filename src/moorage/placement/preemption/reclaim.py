"""Whose borrowed cards a team may take back, by one of the rights in `teams.rights`.

A team's least urgent pods go before its others. Among those, the victims are the ones whose going loses the
least work, in GPU-seconds since they started.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Self

from moorage.ledger.allowances import MICRO, summed
from moorage.ledger.claims import Claim
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import Ledger, LedgerView
from moorage.placement.preemption.evictions import (
    TIED_TO_NODE,
    EvictionContext,
    EvictionRule,
    Grounds,
    gang_of,
    inside_commitment,
    is_guaranteed,
)
from moorage.placement.preemption.host_victims import PossibleVictim
from moorage.placement.teams.holdings import gpus_of
from moorage.placement.teams.rights import Right

# Lost work is counted up to a moment that moves only this often, so that the hosts' prices can be kept. That
# moment is ahead of the clock, which stands for the time that a pod needs to start again.
_PRICE_SECONDS = 600
_NOT_PREEMPTIBLE = 1_000_000
"""Added to the level of a pod that is labelled so, and borrows all the same."""


class Debtors:
    """The teams that a right could hold against, and what the prices of their pods depend on."""

    def __init__(self, ledger: Ledger, teams: Iterable[str]) -> None:
        self.priced_at = (ledger.now // _PRICE_SECONDS + 1.5) * _PRICE_SECONDS
        self.priorities: dict[str, tuple[int, ...]] = {}
        """By namespace, the priorities at which its team holds cards, lowest first."""
        self.protected_until = math.inf
        """The soonest end of a minimum runtime that has kept a pod from being chosen."""
        for team in teams:
            namespaces = ledger.teams.namespaces(team)
            own = {one for name in namespaces for one in ledger.tally.gpu_priorities.get(name, ())}
            self.priorities |= dict.fromkeys(namespaces, tuple(sorted(own)))


class Reclaim(EvictionRule):
    """With no `right`, every pod of the debtors may go."""

    frees_limits = True

    def __init__(self, context: EvictionContext, debtors: Debtors, right: Right | None) -> None:
        super().__init__(context)
        self._debtors = debtors
        self._right = right

    @property
    def key(self) -> Hashable:
        return self._debtors

    def widest(self) -> Self:
        return type(self)(self._context, self._debtors, None)

    def namespace_states(self) -> Mapping[str, Hashable]:
        debtors = self._debtors
        return {name: (debtors.priced_at, priorities) for name, priorities in debtors.priorities.items()}

    def possible_victims(self, view: LedgerView, host_state: HostState) -> list[PossibleVictim]:
        found = super().possible_victims(view, host_state)
        if self._right is None:
            return found
        return [
            one
            for one in found
            if not one.price or not self._first_to_spare(view, [self._unit_of(view, one.claim)[1]])
        ]

    def count(self, victims: Iterable[Claim]) -> None:
        victims = list(victims)
        super().count(victims)
        if self._right:
            self._right.holdings.leave_out(victims)

    def allows(self, view: LedgerView, victims: Iterable[Claim]) -> bool:
        """Whether those that another try has chosen could all go as things are now."""
        chosen = []
        for claim in filter(None, (view.claim(victim.id) for victim in victims)):
            if (
                not claim.amounts.card_count
                or (claim.pod_info and claim.pod_info.terminating)
                or self._going(claim)
            ):
                continue
            host_state = view.host_state(claim.host)
            if not (host_state and self._may_go(host_state, claim)):
                return False
            chosen.append(self._possible(view, claim))
        return not isinstance(self.widen(view, chosen), Claim)

    def _may_count_on(self, host_state: HostState, claim: Claim) -> bool:
        # Pods have been evicted for a nomination, so it keeps its room.
        return claim.running

    def _may_go(self, host_state: HostState, claim: Claim) -> bool:
        ledger = self._ledger
        if claim.owner.namespace not in self._debtors.priorities or not claim.running:
            return False
        if not claim.amounts.card_count or inside_commitment(host_state, claim, ledger.now):
            return False
        if self._right is None:
            return True
        team = ledger.teams.payer(claim.owner.namespace)
        return not is_guaranteed(ledger, claim) and self._right.holds_against(team, gpus_of(ledger, claim))

    def _may_go_with_gang(self, view: LedgerView, member: Claim) -> bool:
        host_state = view.host_state(member.host)
        if host_state is None or inside_commitment(host_state, member, view.now):
            return False
        return not is_guaranteed(self._ledger, member)

    def _first_to_spare(self, view: LedgerView, units: list[list[Claim]]) -> Claim | None:
        if self._right is None:
            return None
        teams = self._ledger.teams
        losses = [
            (teams.payer(unit[0].owner.namespace), summed(gpus_of(self._ledger, claim) for claim in unit))
            for unit in units
        ]
        if short := self._right.team_that_cannot_spare(losses):
            its_own = [unit for unit in units if short in teams.line_of(unit[0].owner.namespace)]
            return max(its_own, key=self.cost)[0]
        for unit in units:
            until = self._protected_until(view, unit)
            if view.now < until:
                self._debtors.protected_until = min(self._debtors.protected_until, until)
                return unit[0]
        return None

    def _protected_until(self, view: LedgerView, unit: list[Claim]) -> float:
        """A gang may shrink to its minimum at any time."""
        gang = gang_of(unit[0])
        if gang and len(unit) < len(self._staying(view, gang)):
            return -math.inf
        teams = self._ledger.teams
        seconds = teams.tree.min_runtime_seconds(teams.payer(unit[0].owner.namespace))
        return min(claim.started for claim in unit) + seconds if seconds else -math.inf

    def _level(self, claim: Claim) -> float:
        if claim.pod_info is None:
            return 0
        priorities = self._debtors.priorities.get(claim.owner.namespace, ())
        lower = sum(priority < claim.priority for priority in priorities)
        return (
            lower + TIED_TO_NODE * claim.pod_info.tied_to_node + _NOT_PREEMPTIBLE * claim.pod_info.guaranteed
        )

    def _price(self, claim: Claim) -> int:
        """In hundredths of a GPU, times seconds."""
        hundredths = 100 * sum(gpus_of(self._ledger, claim).values()) / MICRO
        return max(round(hundredths * (self._debtors.priced_at - claim.started)), 1)


class QuotaReclaim(Reclaim):
    grounds = Grounds.QUOTA


class ShareReclaim(Reclaim):
    grounds = Grounds.SHARE
