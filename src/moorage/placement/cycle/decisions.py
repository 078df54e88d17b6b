"""The decision on one pod or gang. Each ends in one call to the backlog.

A pod goes, in this order: into its team's slots; on to free room; into a plan, which may evict or reserve
room. A gang always takes a plan.
"""

from collections.abc import Callable, Collection

from moorage.ledger.ledger import Ledger, StalePlanError
from moorage.placement.cycle.backlog import Backlog
from moorage.placement.cycle.plan import Blocked, Plan
from moorage.placement.cycle.planner import Running
from moorage.placement.cycle.victim_rules import VictimRules
from moorage.placement.engine.engine import Engine
from moorage.placement.gangs.assignment import Assigner, Assignment, check_undisturbed
from moorage.placement.gangs.gang import PodSet
from moorage.placement.gangs.greedy import place
from moorage.placement.model.pausable import Steps, finish
from moorage.placement.model.placement import Placement
from moorage.placement.model.reasons import NOT_ABOUT_ROOM, Reason, Refusal, refusal
from moorage.placement.model.reserved_room import NOTHING_RESERVED, BackfillReservation, ReservedRoom
from moorage.placement.plugins.team_limits import unknown_team
from moorage.placement.preemption.defrag import tightly
from moorage.placement.preemption.evictions import EvictionContext
from moorage.placement.preemption.nominations import MemberFit, Nomination
from moorage.placement.preemption.victim_search import VictimSearch
from moorage.placement.queue.backfill import is_large
from moorage.placement.queue.outcomes import Outcome, Planning
from moorage.placement.queue.starvation import has_too_little_room
from moorage.placement.queue.waiting import Waiting
from moorage.placement.reservations.owners import place_in_slots


class Decider:
    def __init__(self, ledger: Ledger, engine: Engine, backlog: Backlog) -> None:
        self._ledger = ledger
        self._engine = engine
        self._backlog = backlog
        self.victim_search = VictimSearch(ledger, engine)
        self._eviction_context = EvictionContext(
            ledger,
            engine.listers.disruptions,
            backlog.nominations.doomed(),
            backlog.gangs.minimum,
            backlog.gangs.spares,
        )
        backlog.gangs.redefined.append(self.victim_search.gang_changed)

    def decide(self, work: Waiting) -> Outcome:
        if rejection := unknown_team(self._ledger.teams, work.owner.namespace):
            return self._backlog.refuse(work, Blocked(refusal(rejection.reason, rejection.problem)))
        if self._backlog.gangs.pod_set(work.id):
            return self._begin(work, lambda running: self._plan(running, None))
        return self._decide_pod(work)

    def restore(self, work: Waiting) -> Outcome:
        """Hold the room again that an earlier leader had nominated the work for. Its turn comes as usual."""
        return self._begin(work, self._restore)

    def outlook(self, work: Waiting) -> BackfillReservation | None:
        """The room that would be free for it soonest, behind the backfill reservations that there are.

        Nothing changes.
        """
        assigner = self._assigner(work, self._backlog.backfill.reserved_from(work), None)
        plan = Plan(self._ledger, self._engine, assigner, work)
        made = finish(plan.make(None, None, may_reserve=True))
        return made.reservation if isinstance(made, Blocked) else None

    def _decide_pod(self, work: Waiting) -> Outcome:
        backlog = self._backlog
        reserved = backlog.backfill.reserved_from(work)
        nominated_node = work.nominated
        if nomination := backlog.nominations.by_work.get(work.id):
            if finish(self._still_stands(nomination)):
                return self._start_elsewhere_or_wait(work, reserved)
            backlog.nominations.take(work.id)
            nominated_node = nomination.hosts[work.id]

        if self._ledger.slot_groups and (
            candidate := place_in_slots(self._engine, self._ledger, work.request, nominated_node, reserved)
        ):
            if candidate.victims:
                return backlog.nominate(work, [MemberFit(work, candidate)])
            return backlog.start(work, candidate.placement)

        outcome = self._place_beside_plans(work, reserved, nominated_node)
        if outcome is None:
            backlog.pass_over(work)
            return Planning()
        if isinstance(outcome, Placement):
            return backlog.start(work, outcome)

        self._note_if_starving(work, outcome)
        if self._could_a_plan_help(work, outcome):
            work.nominated = nominated_node
            return self._begin(work, lambda running: self._plan(running, outcome))
        return backlog.refuse(work, Blocked(outcome))

    def _start_elsewhere_or_wait(self, work: Waiting, reserved: ReservedRoom) -> Outcome:
        """For a pod whose victims have yet to end."""
        outcome = place(self._engine, self._ledger, work.request, reserved)
        if isinstance(outcome, Placement):
            return self._backlog.start(work, outcome)
        return self._backlog.keep_nominated(work)

    def _place_beside_plans(
        self, work: Waiting, reserved: ReservedRoom, nominated_node: str
    ) -> Placement | Refusal | None:
        """None if it fits only on room that a plan in progress may need."""
        ledger = self._ledger
        engine = self._engine
        touched = self._rows_of_plans(work)
        off_plans = reserved._replace(rows=touched) if touched else reserved
        if goal := engine.listers.movers.get(work.controller):
            tight = place(engine, ledger, work.request, tightly(engine, ledger, goal, off_plans))
            if isinstance(tight, Placement):
                return tight
        outcome = place(engine, ledger, work.request, off_plans, nominated_node)
        if isinstance(outcome, Placement):
            return outcome
        if touched and isinstance(place(engine, ledger, work.request, reserved), Placement):
            return None
        return outcome

    def _rows_of_plans(self, work: Waiting) -> Collection[int]:
        """The hosts that a plan has touched, and those that an earlier plan cannot spare a card of."""
        planner = self._backlog.planner
        if not planner.running or not work.request.card_requests:
            return planner.touched_rows
        position = self._backlog.queue.position
        rows = set(planner.touched_rows)
        for other, assigner in planner.short_of_cards():
            if position(other) <= position(work):
                rows.update(assigner.usable_rows())
        return rows

    def _note_if_starving(self, work: Waiting, why: Refusal) -> None:
        """Freed room tells a leader so as it happens. This tells a new one, and `explain`."""
        backlog = self._backlog
        equivalence_class = backlog.queue.equivalence_class(work.id)
        has_waited = work.since + backlog.backfill.settings.after_seconds <= self._ledger.now
        if has_waited and not (is_large(work) or equivalence_class.is_starving):
            equivalence_class.is_starving = has_too_little_room(self._engine, self._ledger, work.request, why)

    def _could_a_plan_help(self, work: Waiting, why: Refusal) -> bool:
        if why.reason in NOT_ABOUT_ROOM:
            return why.reason is Reason.TEAM_LIMIT and self._rules(work).could_free_a_limit
        may_reserve = why.filtered.any() and self._backlog.backfill.is_due(work, self._ledger.now)
        return bool(may_reserve) or self._rules(work).could_make_room or self._backlog.may_borrow_slots(work)

    def _begin(self, work: Waiting, plan: Callable[[Running[Outcome]], Steps[Outcome]]) -> Outcome:
        queue = self._backlog.queue
        queue.set_aside(queue.equivalence_class(work.id))
        return self._backlog.planner.start(work, plan) or Planning()

    def _plan(self, running: Running[Outcome], known: Refusal | None) -> Steps[Outcome]:
        """`known` is why a pod does not fit as things are."""
        backlog = self._backlog
        work = running.work
        changes_before = backlog.wakeups.changes
        may_reserve = backlog.backfill.is_due(work, self._ledger.now)
        if may_reserve:
            backlog.backfill.begin_seeking(work)
        nomination = backlog.nominations.by_work.get(work.id)
        rules = self._rules(work, nomination)

        if nomination and (yield from self._still_stands(nomination)):
            made = None
        else:
            running.assigner = self._assigner(work, backlog.backfill.reserved_from(work), nomination)
            plan = Plan(self._ledger, self._engine, running.assigner, work)
            made = yield from plan.make(
                known,
                rules,
                may_reserve=may_reserve,
                has_reservation=work.id in backlog.backfill.by_work,
                may_borrow_slots=backlog.may_borrow_slots(work),
            )
        if running.paused and isinstance(made, Assignment):
            check_undisturbed(self._engine, self._ledger, made, running.placed_meanwhile)
            if not rules.still_allow(made.grounds, made.victims):
                raise StalePlanError("a team that the plan takes from has less to spare by now")
        missed_a_change = running.paused and changes_before != backlog.wakeups.changes

        backlog.end_plan(work)
        outcome: Outcome
        if made is None:
            outcome = backlog.keep_nominated(work)
        elif isinstance(made, Assignment):
            outcome = backlog.carry_out(work, made.member_fits, made.grounds)
        else:
            outcome = backlog.refuse(work, made, reservation_sought=may_reserve)
            if rules.has_a_right:
                backlog.reclaimed_in_vain(work, rules.protected_until)
        if missed_a_change:
            backlog.rest(work)
        return outcome

    def _still_stands(self, nomination: Nomination) -> Steps[bool]:
        backlog = self._backlog
        for member, _ in nomination.member_fits:
            current = backlog.gangs.member(member.id) or backlog.queue.get(member.id)
            if current is not member and not member.is_stand_in:
                return False
        return bool(nomination.preempted) and (yield from backlog.nominations.stands(nomination))

    def _restore(self, running: Running[Outcome]) -> Steps[Outcome]:
        work = running.work
        assignment = yield from self._assign_as_nominated(work)
        if assignment and running.paused:
            assignment.trial.check()
        self._backlog.end_plan(work)
        if assignment:
            self._backlog.nominations.displace(assignment.victims)
            self._backlog.hold_room(work, assignment.member_fits, assignment.grounds)
        else:
            self._backlog.wake(work.id)
        return Planning()

    def _assign_as_nominated(self, work: Waiting) -> Steps[Assignment | None]:
        choices = self._pod_set(work).choices
        members = next((one for one in choices if all(m.nominated or m.is_stand_in for m in one)), None)
        if members is None:
            return None
        assigner = self._assigner(work, NOTHING_RESERVED, None)
        assignment = yield from assigner.assign(members, None, pinned=True)
        for maker in self._rules(work):
            if isinstance(assignment, Assignment):
                break
            assignment = yield from assigner.assign(members, None, maker.make(), pinned=True)
        if isinstance(assignment, Refusal):
            return None
        for member, candidate in assignment.member_fits:
            if member.nominated not in ("", candidate.placement.host.name):
                return None
        victims = (victim.pod_info for victim in assignment.victims)
        if len(members) == 1 and any(victim and not victim.terminating for victim in victims):
            # The nomination may be stale. Nobody more is evicted for a pod that fits elsewhere.
            elsewhere = yield from assigner.assign(members, None)
            return elsewhere if isinstance(elsewhere, Assignment) else assignment
        return assignment

    def _pod_set(self, work: Waiting) -> PodSet:
        return self._backlog.gangs.pod_set(work.id) or PodSet(((work,),))

    def _assigner(self, work: Waiting, reserved: ReservedRoom, nomination: Nomination | None) -> Assigner:
        pod_set = self._pod_set(work)
        return Assigner(self._ledger, self._engine, self.victim_search, pod_set, reserved, nomination)

    def _rules(self, work: Waiting, nomination: Nomination | None = None) -> VictimRules:
        return VictimRules(self._eviction_context, self._backlog.queue.fair_shares, work, nomination)
