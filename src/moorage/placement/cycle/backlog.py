"""All the work that waits, and the ways in which a decision settles it.

The cycle decides. Whatever it decides ends in one call here, which keeps the ledger, the queue, the
nominations, the backfill reservations and the timers in step with each other.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence

from moorage.containment import Source, Subject, describe, report
from moorage.ledger.ledger import Ledger
from moorage.placement.cycle.plan import Blocked
from moorage.placement.cycle.planner import Planner
from moorage.placement.engine.engine import Engine
from moorage.placement.gangs.gang import PodSet
from moorage.placement.gangs.greedy import as_borrower
from moorage.placement.gangs.replacements import Replacements
from moorage.placement.gangs.tracker import GangTracker
from moorage.placement.model.placement import Placement
from moorage.placement.model.reasons import Reason, Refusal, refusal
from moorage.placement.model.topology import down_to
from moorage.placement.plugins.slot_groups import slot_group_for
from moorage.placement.plugins.team_limits import must_stay_in_quota
from moorage.placement.preemption.evictions import Grounds
from moorage.placement.preemption.nominations import MemberFit, Nominations
from moorage.placement.queue.backfill import BackfillOptions, BackfillReservations, is_large
from moorage.placement.queue.equivalence import Equivalence
from moorage.placement.queue.outcomes import Outcome, Placed, Refused, Started
from moorage.placement.queue.queue import Queue
from moorage.placement.queue.reclaim_wakeups import ReclaimWakeups
from moorage.placement.queue.shares import Shares
from moorage.placement.queue.timers import Timers
from moorage.placement.queue.unschedulable import Unschedulable, likeness_of
from moorage.placement.queue.waiting import EquivalenceClass, Waiting
from moorage.placement.queue.wakeups import Wakeups
from moorage.placement.teams.charges import charges_by_model
from moorage.placement.teams.fair_shares import FairShares

_REST_SECONDS = 0.5
_FAILURE_RETRY_SECONDS = 30
_MOST_SORTS_OF_MEMBER = 16


class Backlog:
    def __init__(self, ledger: Ledger, engine: Engine, backfill: BackfillOptions) -> None:
        self._ledger = ledger
        self.queue = Queue(Shares(ledger), FairShares(ledger), Equivalence(ledger, engine))
        self.timers = Timers()
        self.nominations = Nominations(ledger, self.queue)
        self.backfill = BackfillReservations(ledger, self.queue, self.timers, backfill)
        self.gangs = GangTracker(ledger, self.queue, self.drop_plan, self.forget)
        self.replacements = Replacements(ledger, engine, self.gangs, self.backfill)
        self.wakeups = Wakeups(ledger, engine, self.queue, self.backfill)
        self.reclaim_wakeups = ReclaimWakeups(ledger, self.queue)
        self.planner = Planner[Outcome](ledger)
        self._passed_over: list[EquivalenceClass] = []
        self._gang_news: deque[Refused] = deque()

    def catch_up(self) -> None:
        """Put back in the queue whatever the latest changes, or the time, could help."""
        self._gang_news += self.gangs.requeue_changed()
        self.nominations.requeue()
        self.replacements.catch_up()
        while self.backfill.eased:
            self.wakeups.backfill_eased(self.backfill.eased.pop())
        if self.wakeups.pending:
            self.wakeups.apply()
        for work_id in self.timers.pop_due(self._ledger.now):
            self.wake(work_id)

    def wake_next(self) -> bool:
        """Wake work whose turn has come to use freed room, reserve or reclaim. False if that takes longer."""
        if not self.queue.wake_more():
            return False
        try:
            is_done = self.wakeups.freed_room.wake_next()
            self.backfill.call_up_standby(self._ledger.now)
            self.reclaim_wakeups.wake_next()
        except Exception as error:
            report(Source.DECISION, Subject(), error)
            # Each decision then fails, or not, by itself.
            self.queue.wake(self.queue.unschedulable)
            self.wakeups.freed_room.withdraw_offers()
            return True
        return is_done

    def next_gang_news(self) -> Refused | None:
        """Why a gang cannot be queued, for those of its members that still wait."""
        while self._gang_news:
            news = self._gang_news.popleft()
            members = [member for member in news.waiting if self.gangs.member(member.id) is member]
            if members:
                return news._replace(waiting=members)
        return None

    def withdraw(self, waiting_id: str) -> None:
        self.gangs.leave(waiting_id)
        if self.queue.get(waiting_id):
            self.forget(waiting_id)

    def start(self, waiting: Waiting, placement: Placement) -> Placed:
        claim = placement.claim(waiting.id, waiting.owner, waiting.priority)
        self.withdraw(waiting.id)
        self._ledger.put(claim)
        self.planner.placed(waiting)
        return Placed(waiting, placement)

    def carry_out(self, work: Waiting, member_fits: Sequence[MemberFit], grounds: Grounds) -> Outcome:
        """Start the work, or nominate it if running pods must end first."""
        victims = [victim for member_fit in member_fits for victim in member_fit.candidate.victims]
        self.nominations.take(work.id)
        self.nominations.displace(victims)
        if any(victim.running for victim in victims):
            return self.nominate(work, member_fits, grounds)
        self.queue.bring_back(self.queue.equivalence_class(work.id))
        is_gang = self.gangs.pod_set(work.id) is not None
        real = (member_fit for member_fit in member_fits if not member_fit.member.is_stand_in)
        placed = [self.start(member, candidate.placement) for member, candidate in real]
        if not is_gang:
            return placed[0]
        self.forget(work.id)
        return Started(placed)

    def nominate(
        self, work: Waiting, member_fits: Sequence[MemberFit], grounds: Grounds = Grounds.PRIORITY
    ) -> Refused:
        self.hold_room(work, member_fits, grounds)
        return self.keep_nominated(work)

    def hold_room(self, work: Waiting, member_fits: Sequence[MemberFit], grounds: Grounds) -> None:
        """Make the nomination, and leave the work in the queue."""
        self.backfill.drop(work.id)
        self.queue.bring_back(self.queue.equivalence_class(work.id))
        self.queue.add(work, alone=True)
        self.nominations.add(work, member_fits, grounds)
        for member_fit in member_fits:
            self.planner.placed(member_fit.member)

    def keep_nominated(self, work: Waiting) -> Refused:
        nomination = self.nominations.by_work.get(work.id)
        if nomination is None:
            self.queue.bring_back(self.queue.equivalence_class(work.id))
            return Refused([], refusal(Reason.PREEMPTING, "its room went to more urgent work"))
        unschedulable = Unschedulable(nomination.refusal, (work.request,), nominated=True)
        return Refused(self._mark_unschedulable(work, unschedulable), nomination.refusal, nomination.hosts)

    def refuse(self, work: Waiting, blocked: Blocked, *, reservation_sought: bool = False) -> Refused:
        self.nominations.cancel(work.id)
        self.backfill.update(work, blocked.refusal, blocked.reservation, sought=reservation_sought)
        could_reserve = self.gangs.pod_set(work.id) is not None or bool(blocked.refusal.filtered.any())
        is_starving = self.queue.equivalence_class(work.id).is_starving
        unschedulable = Unschedulable(
            blocked.refusal,
            (work.request,),
            preempts_below=work.priority if work.preempts else -math.inf,
            behind=self.backfill.has_any,
            reserves=work.id in self.backfill.by_work,
            on_standby=could_reserve and self.backfill.plan_next_look(work, self._ledger.now),
            is_large=is_large(work),
            could_starve=could_reserve
            and not (is_large(work) or is_starving)
            and self.backfill.settings.most > 0,
            micro_gpus=self._least_to_reclaim(work),
            borrows_slots=self._could_borrow_slots(work),
            could_free_its_limit=blocked.could_free_its_limit,
        )
        if blocked.insists_until < math.inf:
            self.timers.set(work.id, blocked.insists_until)
        return Refused(self._mark_unschedulable(work, unschedulable), blocked.refusal)

    def reclaimed_in_vain(self, work: Waiting, protected_until: float) -> None:
        """For work that has just been refused. A minimum runtime that was in its way ends at that time."""
        equivalence_class = self.queue.equivalence_class(work.id)
        self.queue.unschedulable[equivalence_class].protected_until = protected_until
        self.reclaim_wakeups.tried_in_vain(equivalence_class)
        self.timers.set(work.id, protected_until)

    def may_borrow_slots(self, work: Waiting) -> bool:
        """With quotas, work that borrows needs no label to run on cards that are booked and idle."""
        return self._could_borrow_slots(work) and not self.backfill.is_inside_quota(work)

    def _could_borrow_slots(self, work: Waiting) -> bool:
        teams = self._ledger.teams
        if not (teams.tree.has_quotas and self._ledger.has_slots and work.request.card_requests):
            return False
        return not (work.request.evictable or any(must_stay_in_quota(teams, one) for one in work.requests))

    def _least_to_reclaim(self, work: Waiting) -> int:
        if not (work.reclaims and self._ledger.teams.tree.has_quotas):
            return 0
        return min(charges_by_model(work.requests, self._ledger.cards.by_type).values(), default=0)

    def fail(self, work: Waiting, error: Exception) -> Refused:
        """Its decision has raised. It waits by itself to be tried again, and keeps any room that it holds."""
        report(Source.DECISION, Subject(work.owner.kind, str(work.owner)), error)
        why: Refusal = refusal(Reason.INTERNAL_ERROR, describe(error))
        self.drop_plan(work.id)
        if self.queue.get(work.id) is None:
            return Refused([], why)
        self.queue.bring_back(self.queue.equivalence_class(work.id))
        self.queue.add(work, alone=True)
        self.timers.set(work.id, self._ledger.now + _FAILURE_RETRY_SECONDS)
        nomination = self.nominations.by_work.get(work.id)
        told = self._mark_unschedulable(
            work, Unschedulable(why, (work.request,), nominated=nomination is not None)
        )
        return Refused(told, why, nomination.hosts if nomination else {})

    def pass_over(self, work: Waiting) -> None:
        """It fits only on room that a plan in progress may need, so it waits for the end of that plan."""
        equivalence_class = self.queue.equivalence_class(work.id)
        self._passed_over.append(equivalence_class)
        self.queue.set_aside(equivalence_class)

    def rest(self, work: Waiting) -> None:
        """It must look again, but a long plan that ran back to back would keep others waiting for ever."""
        if self.queue.get(work.id):
            self.wake(work.id)
            self.queue.set_aside(self.queue.equivalence_class(work.id))
            self.timers.set(work.id, self._ledger.now + _REST_SECONDS)

    def wake(self, work_id: str) -> None:
        if self.queue.get(work_id) and work_id not in self.planner.running:
            equivalence_class = self.queue.equivalence_class(work_id)
            self.queue.wake([equivalence_class])
            self.queue.bring_back(equivalence_class)

    def end_plan(self, work: Waiting) -> None:
        """For a plan to call before it acts on its result."""
        self.planner.done(work.id)
        self.backfill.end_seeking(work.id)
        self._let_others_on()
        work.nominated = ""

    def drop_plan(self, work_id: str) -> None:
        if self.planner.cancel(work_id):
            self.backfill.end_seeking(work_id)
            self.queue.bring_back(self.queue.equivalence_class(work_id))
            self._let_others_on()

    def forget(self, work_id: str) -> None:
        """The work leaves the queue, and keeps nothing."""
        self.drop_plan(work_id)
        if self.timers.cancel(work_id):
            # The next of its equivalence class has a timer of its own to set.
            self.wake(work_id)
        self.queue.remove(work_id)
        self.nominations.cancel(work_id)
        self.backfill.forget(work_id)

    def _mark_unschedulable(self, work: Waiting, unschedulable: Unschedulable) -> list[Waiting]:
        """Returns the pods to tell."""
        if not unschedulable.behind:
            self.queue.equivalence_class(work.id).knows_of_backfill = False
        pod_set = self.gangs.pod_set(work.id)
        if pod_set is None:
            if unschedulable.borrows_slots:
                unschedulable.requests += (as_borrower(work.request),)
            equivalence_class = self.queue.mark_unschedulable(work, unschedulable)
            self.wakeups.watch(equivalence_class, [work.request])
            return equivalence_class.tell(work, unschedulable.refusal)
        self._describe_gang(pod_set, unschedulable)
        equivalence_class = self.queue.mark_unschedulable(work, unschedulable)
        self.wakeups.watch(equivalence_class, [member.request for one in pod_set.choices for member in one])
        return self.gangs.tell(work.id, unschedulable.refusal)

    def _describe_gang(self, pod_set: PodSet, unschedulable: Unschedulable) -> None:
        """Say what freed room must be like to help it."""
        samples = {likeness_of(member.request): member.request for one in pod_set.choices for member in one}
        first, *others = (Counter(likeness_of(member.request) for member in one) for one in pod_set.choices)
        for counts in others:
            first &= counts
        commonest, copies = first.most_common(1)[0] if first else (next(iter(samples)), 1)
        unschedulable.gang = True
        unschedulable.requests = (samples.pop(commonest), *samples.values())
        terms = pod_set.terms
        unschedulable.topology = down_to(terms.levels, terms.root.required) if terms.root.required else ()
        slot_groups = (slot_group_for(self._ledger, request) for request in unschedulable.requests)
        has_slots = any(slot_group in self._ledger.slot_groups for slot_group in slot_groups)
        has_slots = has_slots or unschedulable.borrows_slots
        is_plain = not (has_slots or pod_set.terms.resources) and len(samples) < _MOST_SORTS_OF_MEMBER
        unschedulable.copies = copies if is_plain else 0

    def _let_others_on(self) -> None:
        while self._passed_over:
            self.queue.bring_back(self._passed_over.pop())
