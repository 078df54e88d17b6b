"""What becomes of work that one decision cannot settle: a gang, or a pod that does not fit as things are.

In order: it starts; it borrows a slot; it evicts; it reserves room; it waits. Making a plan changes nothing.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from moorage.ledger.claims import Claim
from moorage.ledger.ledger import Ledger
from moorage.placement.cycle.gang_refusals import GangRefusals
from moorage.placement.cycle.victim_rules import VictimRules
from moorage.placement.engine.engine import Engine
from moorage.placement.gangs.assignment import Assigner, Assignment
from moorage.placement.gangs.min_resources import beyond_the_fleet, short_of
from moorage.placement.gangs.scopes import Scope
from moorage.placement.model.pausable import Steps
from moorage.placement.model.reasons import NOT_ABOUT_ROOM, Reason, Refusal, refusal
from moorage.placement.model.reserved_room import BackfillReservation
from moorage.placement.packing.table import AbovePriority, CapacityView
from moorage.placement.plugins import team_limits
from moorage.placement.plugins.slot_groups import slot_group_for
from moorage.placement.preemption.endings import Endings, reservation_for
from moorage.placement.preemption.host_victims import VictimRule
from moorage.placement.queue.waiting import POD_GROUP, Waiting
from moorage.placement.teams.charges import charges_by_model

# Each domain costs a whole plan, and those with the most free room come first.
_DOMAINS_COMPARED = 4
_MOST_POSTPONEMENTS = 4


class Blocked(NamedTuple):
    refusal: Refusal
    reservation: BackfillReservation | None = None
    """Only if one was asked for."""
    could_free_its_limit: bool = False
    insists_until: float = math.inf
    """When a gang that waits for one domain of its preferred level will take any room."""


class Plan:
    def __init__(self, ledger: Ledger, engine: Engine, assigner: Assigner, work: Waiting) -> None:
        self._ledger = ledger
        self._engine = engine
        self._assigner = assigner
        self._work = work
        self._pod_set = assigner.pod_set
        self._refusals = GangRefusals(ledger, engine, assigner, work)
        self._team = ledger.teams.find(work.owner.namespace) or ""

    def make(
        self,
        known: Refusal | None,
        rules: VictimRules | None,
        *,
        may_reserve: bool,
        has_reservation: bool = False,
        may_borrow_slots: bool = False,
    ) -> Steps[Assignment | Blocked]:
        """`known` is why a pod does not fit as things are. A gang has not been tried yet."""
        if blocked := self._over_the_limit():
            return (
                yield from self._past_the_limit(blocked if may_reserve else Blocked(blocked.refusal), rules)
            )
        insists_until = yield from self._insist_on_one_domain()
        outcome = known or (yield from self._first_that_fits())
        if isinstance(outcome, Assignment):
            return outcome
        if outcome and outcome.reason in NOT_ABOUT_ROOM:
            return (yield from self._past_the_limit(Blocked(outcome), rules))
        if may_borrow_slots and (assignment := (yield from self._on_others_slots())):
            return assignment
        self._assigner.scarce = False
        yield from self._catch_up(CapacityView.EMPTY)
        fits_empty_fleet = next(self._assigner.scopes(self._pod_set.choices[-1], CapacityView.EMPTY), None)
        if not fits_empty_fleet or beyond_the_fleet(self._ledger, self._pod_set):
            return Blocked(known or self._refusals.too_large())
        if rules and (assignment := (yield from self._by_evicting(rules))):
            return assignment
        # After a change of leader, the room that it had gathered has nothing else to protect it.
        self._assigner.scarce = not has_reservation
        reservation = (yield from self._reserve()) if may_reserve else None
        return Blocked(known or self._refusals.no_room(outcome), reservation, insists_until=insists_until)

    def _insist_on_one_domain(self) -> Steps[float]:
        """If the gang is still patient, and some domain could hold it. Returns until when."""
        terms = self._pod_set.terms
        until = self._work.since + terms.patience_seconds
        if (
            not (terms.patience_seconds and terms.root.preferred)
            or self._pod_set.running
            or until <= self._ledger.now
        ):
            return math.inf
        yield from self._catch_up(CapacityView.EMPTY)
        self._assigner.insists = True
        self._assigner.insists = any(self._assigner.scopes(self._pod_set.choices[-1], CapacityView.EMPTY))
        return until if self._assigner.insists else math.inf

    def _past_the_limit(self, blocked: Blocked, rules: VictimRules | None) -> Steps[Assignment | Blocked]:
        if blocked.refusal.reason is Reason.TEAM_LIMIT and rules and rules.could_free_a_limit:
            return (yield from self._by_evicting(rules)) or blocked._replace(could_free_its_limit=True)
        return blocked

    def _on_others_slots(self) -> Steps[Assignment | None]:
        self._assigner.borrows_slots = True
        outcome = yield from self._first_that_fits()
        self._assigner.borrows_slots = False
        return outcome if isinstance(outcome, Assignment) else None

    def _by_evicting(self, rules: VictimRules) -> Steps[Assignment | None]:
        for maker in rules:
            harm = partial(_harm, maker.make().cost)
            if assignment := (yield from self._cheapest(maker.make, maker.capacity_view, harm)):
                return assignment
        return None

    def _catch_up(self, capacity_view: CapacityView | AbovePriority) -> Steps[None]:
        while not self._engine.listers.packer.catch_up(self._ledger, capacity_view):
            yield

    def _first_that_fits(self) -> Steps[Assignment | Refusal | None]:
        outcome: Assignment | Refusal | None = None
        failed: list[tuple[tuple[Waiting, ...], Scope]] = []
        for members in self._pod_set.choices:
            for scope in self._assigner.scopes(members, None):
                outcome = yield from self._assigner.assign(members, scope)
                if isinstance(outcome, Assignment):
                    return short_of(self._ledger, self._pod_set, outcome) or outcome
                if outcome.reason not in NOT_ABOUT_ROOM:
                    failed.append((members, scope))
        for members, scope in failed:
            if self._assigner.could_search_help(members) and (
                found := (yield from self._assigner.search(members, scope))
            ):
                return short_of(self._ledger, self._pod_set, found) or found
        return outcome

    def _cheapest(
        self,
        rule: Callable[[], VictimRule],
        capacity_view: CapacityView | AbovePriority,
        cost: Callable[[Assignment], tuple[float, int]],
        start: float = -math.inf,
    ) -> Steps[Assignment | None]:
        found = []
        members = self._pod_set.choices[-1]
        scopes: Iterable[Scope | None] = [None]
        # The search for victims screens hosts itself, which is all that one pod needs.
        if self._work.owner.kind == POD_GROUP:
            yield from self._catch_up(capacity_view)
            scopes = self._assigner.scopes(members, capacity_view)
        for scope in scopes:
            outcome = yield from self._assigner.assign(members, scope, rule(), capacity_view, start)
            if isinstance(outcome, Assignment) and not short_of(self._ledger, self._pod_set, outcome):
                found.append(outcome)
            if len(found) == _DOMAINS_COMPARED:
                break
        return min(found, key=cost, default=None)

    def _reserve(self) -> Steps[BackfillReservation | None]:
        now, start = self._ledger.now, -math.inf

        def wait(assignment: Assignment) -> tuple[float, int]:
            return reservation_for(assignment.member_fits, self._team, now).starts, len(_evicted(assignment))

        for _ in range(_MOST_POSTPONEMENTS):
            assignment = yield from self._cheapest(
                lambda: Endings(self._pod_set.choices[-1]), CapacityView.EMPTY, wait, start
            )
            if assignment is None:
                return None
            reservation = reservation_for(assignment.member_fits, self._team, now, start)
            # Work with a deadline that starts later also ends later, perhaps inside a booking.
            ends = any(member.request.seconds < math.inf for member, _ in assignment.member_fits)
            booked = any((a := self._ledger.host_state(host)) and a.has_holds for host in reservation.amounts)
            if not (ends and booked and start < reservation.starts < math.inf):
                return reservation
            start = reservation.starts
        return BackfillReservation(reservation.amounts, math.inf, reservation.team, reservation.micro_gpus)

    def _over_the_limit(self) -> Blocked | None:
        """Judged for the whole pod set. Members that could lie inside slots are judged one by one instead."""
        ledger, members, reserved = self._ledger, self._pod_set.choices[-1], self._assigner.reserved
        cycle_state = self._engine.cycle_state(ledger, members[0].request, reserved=reserved)
        if (
            not team_limits.restricted_team(cycle_state)
            or slot_group_for(ledger, cycle_state.request) in ledger.slot_groups
        ):
            return None
        charges = charges_by_model((member.request for member in members), ledger.cards.by_type)
        wanted = min(charges.values(), default=0)
        # Its own nomination counts as the team's already.
        if self._assigner.nominated_nodes:
            return None
        # A limit of one model is left to each member, which may find another.
        rejection = team_limits.over_on_any_model(cycle_state, self._team, charges)
        if rejection is None:
            return None
        possible = rejection.reason is Reason.TEAM_LIMIT and team_limits.within_limit(
            ledger.teams, self._team, wanted
        )
        reservation = BackfillReservation({}, math.inf, self._team, wanted) if possible else None
        return Blocked(refusal(rejection.reason, rejection.problem), reservation)


def _harm(cost: Callable[[list[Claim]], tuple[float, int]], assignment: Assignment) -> tuple[float, int]:
    return cost(_evicted(assignment))


def _evicted(assignment: Assignment) -> list[Claim]:
    return [
        victim
        for victim in assignment.victims
        if victim.running and not (victim.pod_info and victim.pod_info.terminating)
    ]
