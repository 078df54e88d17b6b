"""The scheduling cycle. The live scheduler and the simulator both drive this, and nothing else.

Each step catches up with the ledger, takes the first work in the queue, and settles it: inside its team's
slots, on free room, or by a plan (see `plans`).
"""

from collections import deque
from collections.abc import Callable
from functools import partial

from moorage.errors import InputError
from moorage.ledger.book import Ledger
from moorage.placement.alarms import Alarms
from moorage.placement.backfill import Backfill, Earmarks
from moorage.placement.clearing import Clearer
from moorage.placement.defrag import tightly
from moorage.placement.engine import Engine, Placement, Refusal, refusal
from moorage.placement.gangs import Lineup, minimum_of
from moorage.placement.kept import Earmark, Kept
from moorage.placement.limits import share_of
from moorage.placement.muster import Muster
from moorage.placement.nominations import Nominations, Seat
from moorage.placement.outcomes import Outcome, Placed, Planning, Refused, Started
from moorage.placement.owners import draw
from moorage.placement.planner import Planner, Running
from moorage.placement.plans import Blocked, Plan
from moorage.placement.preemption import Preemption
from moorage.placement.queue import Cohort, Queue, Waiting
from moorage.placement.reasons import ABOUT_THE_TEAM, Reason
from moorage.placement.requests import Request
from moorage.placement.seating import Seater, Seating, check_undisturbed, place
from moorage.placement.steps import Steps, finish
from moorage.placement.wakeups import Wakeups

__all__ = ["Cycle", "Placed", "Refused", "Started"]

_REST_SECONDS = 0.5


class Cycle:
    def __init__(self, ledger: Ledger, engine: Engine, backfill: Backfill = Backfill()) -> None:  # noqa: B008
        self.ledger, self.engine, self.queue = ledger, engine, Queue(partial(share_of, ledger))
        self.nominations = Nominations(ledger, self.queue)
        self.earmarks = Earmarks(self.queue, backfill)
        self.gangs = Muster(ledger, self.queue, self._drop_plan, self._forget)
        self.before_next: dict[Callable[[], None], None] = {}
        """Called once before the next decision, by those whose right to freed room comes before any pod's."""
        self._wakeups, self._clearer = (
            Wakeups(ledger, engine, self.queue, self.earmarks),
            Clearer(ledger, engine),
        )
        self._planner = Planner[Outcome](ledger)
        self._passed_over: list[Cohort] = []
        self._reports: deque[Refused] = deque()
        self._alarms = Alarms()

    def __len__(self) -> int:
        """How many pods wait."""
        unqueued = (
            sum(not self.queue.get(m) for m in g.waiting) - bool(self.queue.get(g.entry_id))
            for g in self.gangs
        )
        return len(self.queue) + sum(unqueued)

    @property
    def next_alarm(self) -> float:
        """When `step` may next have something to do although nothing changes."""
        return min(self._alarms.next, self.ledger.next_boundary)

    def waiting(self, waiting_id: str) -> Waiting | None:
        return self.gangs.member(waiting_id) or self.queue.get(waiting_id)

    def entry_of(self, waiting_id: str) -> Waiting | None:
        """What stands for a pod in the queue: itself, or its gang."""
        return self.queue.get(self.gangs.entry_id(waiting_id))

    def outlook(self, work: Waiting) -> Earmark | None:
        """The room that would be free for it soonest, behind the earmarks that there are."""
        seater = Seater(self.ledger, self.engine, self._clearer, self.earmarks.kept_from(work), None)
        plan = Plan(self.ledger, self.engine, seater, work, self.gangs.lineup(work.id) or Lineup(((work,),)))
        made = finish(plan.make(None, None, earmarks=True))
        return made.earmark if isinstance(made, Blocked) else None

    def submit(self, waiting: Waiting, *, arrival: bool = True) -> Refusal | None:
        """Queue new or changed work. If equal work is parked, that refusal is its answer too."""
        if arrival:
            self.engine.around.packer.observe(waiting.request)
        self.withdraw(waiting.id)
        if waiting.request.tenant and waiting.request.tenant.gang:
            self.gangs.join(waiting)
            return None
        self.queue.add(waiting)
        if self._wakeups.pending and self.queue.refusal(waiting.id):
            self._wakeups.apply()
        return self.queue.refusal(waiting.id)

    def withdraw(self, waiting_id: str) -> None:
        self.gangs.leave(waiting_id)
        if self.queue.get(waiting_id):
            self._forget(waiting_id)

    def retry(self, wanted: Callable[[Request], bool] = lambda _: True) -> None:
        """Wake parked work after a change that the ledger does not see."""
        self._clearer.forget()
        self.queue.wake(cohort for cohort in self.queue.parked if wanted(cohort.request))

    def reconsider_victims(self) -> None:
        """More may be evicted than before."""
        self._clearer.forget()
        self._wakeups.victims_eased()
        self.ledger.stir()

    def rethink(self, work_id: str) -> None:
        """Give up a nomination whose victims cannot be evicted after all."""
        self._drop_plan(work_id)
        self.nominations.cancel(work_id)
        self._clearer.forget()
        self._wake(work_id)
        self.ledger.stir()

    def step(self, now: float) -> Outcome | None:
        """Make one decision or a slice of a plan, or return None if there is nothing to do."""
        self.catch_up(now)
        if self._reports:
            return self._reports.popleft()
        work = self.queue.first()
        if self._planner.running and (work is None or self._planner.is_due()):
            return self._planner.advance() or Planning()
        if work is None:
            return None
        try:
            self.ledger.teams.of(work.owner.namespace)
        except InputError as error:
            return self._refuse(work, Blocked(refusal(Reason.TEAM_AMBIGUOUS, str(error))))
        if lineup := self.gangs.lineup(work.id):
            return self._plan(work, lineup)
        return self._decide(work)

    def catch_up(self, now: float) -> None:
        self.ledger.advance(now)
        while self.before_next:
            self.before_next.popitem()[0]()
        self._reports += self.gangs.call()
        self.nominations.requeue()
        for work_id in self._alarms.ringing(self.ledger.now):
            self._wake(work_id)
        while self.earmarks.eased:
            self._wakeups.earmarks_eased(set(self.earmarks.eased.pop().amounts))
        if self._wakeups.pending:
            self._wakeups.apply()

    def _decide(self, work: Waiting) -> Outcome:
        """One pod."""
        ledger, engine, kept = self.ledger, self.engine, self.earmarks.kept_from(work)
        before = self.nominations.by_work.get(work.id)
        if before and before.preempted and finish(self.nominations.stands(before)):
            free = place(engine, ledger, work.request, kept)
            return self._start(work, free) if isinstance(free, Placement) else self._keep_waiting(work)
        favourite = before.hosts[work.id] if before and self.nominations.take(work.id) else work.nominated
        if ledger.berths and (room := draw(engine, ledger, work.request, favourite)):
            return (
                self._nominate(work, [Seat(work, room)])
                if room.victims
                else self._start(work, room.placement)
            )
        outcome = self._place(work, kept, favourite)
        if outcome is None:
            self._passed_over.append(cohort := self.queue.cohort(work.id))
            self.queue.set_aside(cohort)
            return Planning()
        if isinstance(outcome, Placement):
            return self._start(work, outcome)
        hopeful = (
            outcome.reason not in ABOUT_THE_TEAM
            and outcome.screened.any()
            and self.earmarks.is_due(work, ledger.now)
        )
        if hopeful or (self._may_preempt(work) and outcome.reason not in ABOUT_THE_TEAM):
            work.nominated = favourite
            return self._plan(work, Lineup(((work,),)), outcome)
        return self._refuse(work, Blocked(outcome))

    def _place(self, work: Waiting, kept: Kept, favourite: str) -> Placement | Refusal | None:
        """None if it fits only on room that a plan may need."""
        ledger, engine, touched = self.ledger, self.engine, self._planner.touched_rows
        wary = kept._replace(rows=touched) if touched else kept
        if goal := engine.around.movers.get(work.controller):
            tight = place(engine, ledger, work.request, tightly(engine, ledger, goal, wary))
            if isinstance(tight, Placement):
                return tight
        outcome = place(engine, ledger, work.request, wary, favourite)
        if isinstance(outcome, Refusal):
            return (
                None
                if touched and isinstance(place(engine, ledger, work.request, kept), Placement)
                else outcome
            )
        ahead = (
            self.queue.standing(other) <= self.queue.standing(work)
            for other in self._planner.short_of_cards()
        )
        return None if work.request.asks and any(ahead) else outcome

    def _plan(self, work: Waiting, lineup: Lineup, known: Refusal | None = None) -> Outcome:
        self.queue.set_aside(self.queue.cohort(work.id))
        return self._planner.start(work, lambda running: self._planned(running, lineup, known)) or Planning()

    def _planned(self, running: Running[Outcome], lineup: Lineup, known: Refusal | None) -> Steps[Outcome]:
        work, ledger, changes = running.work, self.ledger, self._wakeups.changes
        before = self.nominations.by_work.get(work.id)
        still_there = before and all(self.waiting(seat.member.id) is seat.member for seat in before.seats)
        made: Seating | Blocked | None = None
        earmarks = self.earmarks.is_due(work, ledger.now)
        if not (before and still_there and before.preempted and (yield from self.nominations.stands(before))):
            running.seater = Seater(ledger, self.engine, self._clearer, self.earmarks.kept_from(work), before)
            plan = Plan(ledger, self.engine, running.seater, work, lineup)
            rule = (lambda: self._preemption(work)) if self._may_preempt(work) else None
            made = yield from plan.make(
                known, rule, earmarks=earmarks, earmarked=work.id in self.earmarks.by_work
            )
        if running.paused and isinstance(made, Seating):
            check_undisturbed(self.engine, ledger, made, running.placed_meanwhile)
        missed = running.paused and changes != self._wakeups.changes
        self._planner.done(work.id)
        self._let_others_on()
        work.nominated = ""
        if isinstance(made, Seating):
            result = self._carry_out(work, made)
        else:
            result = self._refuse(work, made, earmarks) if made else self._keep_waiting(work)
        if missed and self.queue.get(work.id):
            # It must look again, but a long plan that ran back to back would keep others waiting for ever.
            self._wake(work.id)
            self.queue.set_aside(self.queue.cohort(work.id))
            self._alarms.set(work.id, ledger.now + _REST_SECONDS)
        return result

    def _carry_out(self, work: Waiting, seating: Seating) -> Outcome:
        victims = [victim for seat in seating.seats for victim in seat.room.victims]
        self.nominations.take(work.id)
        self.nominations.displace(victims)
        if any(victim.running for victim in victims):
            return self._nominate(work, seating.seats)
        self.queue.bring_back(self.queue.cohort(work.id))
        alone = not self.gangs.lineup(work.id)
        placed = [self._start(member, room.placement) for member, room in seating.seats]
        if alone:
            return placed[0]
        self._forget(work.id)
        return Started(placed)

    def _start(self, waiting: Waiting, placement: Placement) -> Placed:
        self.withdraw(waiting.id)
        self.ledger.put(placement.claim(waiting.id, waiting.owner, waiting.priority))
        self._planner.placed(waiting)
        return Placed(waiting, placement)

    def _nominate(self, work: Waiting, seats: list[Seat]) -> Refused:
        self.earmarks.drop(work.id)
        self.queue.bring_back(self.queue.cohort(work.id))
        self.queue.add(work, alone=True)
        self.nominations.add(work, seats)
        for seat in seats:
            self._planner.placed(seat.member)
        return self._keep_waiting(work)

    def _keep_waiting(self, work: Waiting) -> Refused:
        nomination = self.nominations.by_work.get(work.id)
        self.queue.bring_back(self.queue.cohort(work.id))
        if nomination is None:
            return Refused([], refusal(Reason.PREEMPTING, "its room went to more urgent work"))
        gang = self.gangs.lineup(work.id)
        cohort = self.queue.park(work, nomination.refusal)
        self._wakeups.parked(cohort, nominated=True, gang=bool(gang))
        told = self.gangs.tell(work.id, nomination.refusal) if gang else [work]
        return Refused(told, nomination.refusal, nomination.hosts)

    def _refuse(self, work: Waiting, blocked: Blocked, earmarked: bool = False) -> Refused:
        now, gang = self.ledger.now, self.gangs.lineup(work.id)
        self.nominations.cancel(work.id)
        self.earmarks.update(work, blocked.refusal, blocked.earmark, sought=earmarked)
        if (gang or blocked.refusal.screened.any()) and (due := self.earmarks.next_look(work, now)):
            self._alarms.set(work.id, due)
        self.queue.bring_back(self.queue.cohort(work.id))
        cohort = self.queue.park(work, blocked.refusal)
        above = work.priority if work.preempts else None
        self._wakeups.parked(cohort, gang=bool(gang), above=above, behind=bool(self.earmarks.by_work))
        if gang:
            return Refused(self.gangs.tell(work.id, blocked.refusal), blocked.refusal)
        return Refused([member for _, member in cohort.members.values()], blocked.refusal)

    def _may_preempt(self, work: Waiting) -> bool:
        return work.preempts and any(priority < work.priority for priority in self.ledger.tally.priorities)

    def _preemption(self, work: Waiting) -> Preemption:
        gang = work.request.tenant.gang if work.request.tenant else ""
        disruptions, doomed = self.engine.around.disruptions, self.nominations.doomed()
        return Preemption(
            self.ledger, disruptions, work.priority, gang, doomed, lambda key: minimum_of(self.gangs.get(key))
        )

    def _wake(self, work_id: str) -> None:
        if self.queue.get(work_id) and work_id not in self._planner.running:
            self.queue.wake([cohort := self.queue.cohort(work_id)])
            self.queue.bring_back(cohort)

    def _drop_plan(self, work_id: str) -> None:
        if self._planner.cancel(work_id):
            self.queue.bring_back(self.queue.cohort(work_id))
            self._let_others_on()

    def _let_others_on(self) -> None:
        while self._passed_over:
            self.queue.bring_back(self._passed_over.pop())

    def _forget(self, work_id: str) -> None:
        """The work leaves the queue, and keeps nothing."""
        self._drop_plan(work_id)
        if self._alarms.cancel(work_id):
            # The next of its cohort has an alarm of its own to set.
            self._wake(work_id)
        self.queue.remove(work_id)
        self.nominations.cancel(work_id)
        self.earmarks.forget(work_id)
