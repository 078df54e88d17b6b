"""The rules by which one piece of work may evict, in the order in which its plan tries them.

It takes back what its team is owed before it preempts its team's own work.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from moorage.ledger.claims import Claim
from moorage.placement.packing.table import AbovePriority, CapacityView
from moorage.placement.preemption.evictions import EvictionContext, EvictionRule, Grounds
from moorage.placement.preemption.nominations import Nomination
from moorage.placement.preemption.priority import Preemption, has_lower_work
from moorage.placement.preemption.reclaim import Debtors, QuotaReclaim, Reclaim, ShareReclaim
from moorage.placement.queue.waiting import Waiting
from moorage.placement.teams.charges import charges_by_model
from moorage.placement.teams.fair_shares import FairShares
from moorage.placement.teams.holdings import Holdings
from moorage.placement.teams.rights import QuotaRight, Right, ShareRight

_RECLAIMS = {Grounds.QUOTA: QuotaReclaim, Grounds.SHARE: ShareReclaim}


class RuleMaker(NamedTuple):
    make: Callable[[], EvictionRule]
    """A rule counts its victims, so each try needs a new one."""
    capacity_view: CapacityView | AbovePriority
    """No more than this could be freed."""


class VictimRules:
    """`nomination` is the one that the work has already, which does not count against its team."""

    def __init__(
        self, context: EvictionContext, shares: FairShares, work: Waiting, nomination: Nomination | None
    ) -> None:
        self._context = context
        self._ledger = context.ledger
        self._shares = shares
        self._work = work
        self._own_holds = nomination.holds if nomination else []
        self._team = self._ledger.teams.payer(work.owner.namespace)
        self._debtors: list[Debtors] = []

    def __iter__(self) -> Iterator[RuleMaker]:
        for grounds in self._rights:
            debtors = Debtors(self._ledger, self._right(grounds).debtors() - {self._team})
            self._debtors.append(debtors)
            if debtors.priorities:
                yield self._reclaim_maker(grounds, debtors)
        if self._may_preempt():
            yield RuleMaker(self._preemption, AbovePriority(self._work.priority))

    @property
    def could_make_room(self) -> bool:
        return self.has_a_right or self._may_preempt()

    @property
    def could_free_a_limit(self) -> bool:
        within_team = self._ledger.teams.tree.preempts_within(self._team)
        return self.has_a_right or (within_team and self._may_preempt())

    @property
    def has_a_right(self) -> bool:
        return bool(self._rights)

    @property
    def protected_until(self) -> float:
        """When the first minimum runtime ends that was in the way of a rule."""
        return min((debtors.protected_until for debtors in self._debtors), default=math.inf)

    def still_allow(self, grounds: Grounds, victims: list[Claim]) -> bool:
        """For a plan that has paused, while what the teams hold may have changed."""
        if grounds is Grounds.PRIORITY:
            return True
        debtors = Debtors(self._ledger, self._right(grounds).debtors())
        return self._reclaim(grounds, debtors).allows(self._ledger, victims)

    @cached_property
    def _charges(self) -> dict[str, int]:
        return charges_by_model(self._work.requests, self._ledger.cards.by_type)

    @cached_property
    def _rights(self) -> list[Grounds]:
        if not (self._work.reclaims and self._ledger.teams.tree.has_quotas and self._charges):
            return []
        return [grounds for grounds in _RECLAIMS if self._right(grounds).could_hold()]

    def _right(self, grounds: Grounds) -> Right:
        ledger = self._ledger
        doomed = filter(None, map(ledger.claim, self._context.doomed))
        own_holds = filter(None, (ledger.claim(hold.id) for hold in self._own_holds))
        holdings = Holdings(ledger, (*doomed, *own_holds))
        if grounds is Grounds.QUOTA:
            return QuotaRight(ledger, holdings, self._team, self._charges, self._context.minimum)
        return ShareRight(ledger, holdings, self._team, self._charges, self._shares)

    def _reclaim(self, grounds: Grounds, debtors: Debtors) -> Reclaim:
        return _RECLAIMS[grounds](self._context, debtors, self._right(grounds))

    def _reclaim_maker(self, grounds: Grounds, debtors: Debtors) -> RuleMaker:
        return RuleMaker(lambda: self._reclaim(grounds, debtors), CapacityView.EMPTY)

    def _may_preempt(self) -> bool:
        ledger = self._ledger
        work = self._work
        if not (work.preempts and min(ledger.tally.priorities, default=math.inf) < work.priority):
            return False
        if not (ledger.teams.tree.takes_part(self._team) and work.request.card_requests):
            return True
        has_own = ledger.teams.tree.preempts_within(self._team) and has_lower_work(
            ledger, self._team, work.priority
        )
        return has_own or min(ledger.tally.priorities_without_cards, default=math.inf) < work.priority

    def _preemption(self) -> Preemption:
        return Preemption(self._context, self._work.priority, self._team, self._work.gang)
