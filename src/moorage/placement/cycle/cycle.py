"""The scheduling cycle. The live scheduler and the simulator both drive this, and nothing else."""

from collections.abc import Callable, Iterable

from moorage.containment import Source, Subject, report
from moorage.ledger.ledger import Ledger
from moorage.placement.cycle.backlog import Backlog
from moorage.placement.cycle.decisions import Decider
from moorage.placement.engine.engine import Engine
from moorage.placement.model.reasons import Refusal
from moorage.placement.model.requests import Request
from moorage.placement.model.reserved_room import BackfillReservation
from moorage.placement.packing.table import CapacityView
from moorage.placement.plugins.slot_groups import slot_group_for
from moorage.placement.queue.backfill import BackfillOptions
from moorage.placement.queue.outcomes import Outcome, Planning
from moorage.placement.queue.waiting import Waiting


class Cycle:
    def __init__(self, ledger: Ledger, engine: Engine, backfill: BackfillOptions | None = None) -> None:
        self.ledger = ledger
        self.engine = engine
        self._backlog = Backlog(ledger, engine, backfill or BackfillOptions())
        self._decider = Decider(ledger, engine, self._backlog)
        self.queue = self._backlog.queue
        self.gangs = self._backlog.gangs
        self.nominations = self._backlog.nominations
        self.backfill = self._backlog.backfill
        self.replacements = self._backlog.replacements
        engine.listers.gang_size = self.gangs.size
        self.before_next: dict[Callable[[], None], None] = {}
        """Called once before the next decision, by those whose right to freed room comes before any pod's."""
        self._nominees: set[str] = set()
        """Pods that have arrived with a nominated node."""
        self._to_restore: list[Waiting] = []

    def step(self) -> Outcome | None:
        """Make one decision or a slice of a plan, at the ledger's time. None if there is nothing to do."""
        backlog = self._backlog
        # 1. Requeue whatever the latest changes could help.
        self.catch_up()
        # 2. Tell the members of a gang why it cannot be queued.
        if news := backlog.next_gang_news():
            return news
        # 3. Wake the first work that can use freed room, and read the hosts that have changed.
        if not backlog.wake_next():
            return Planning()
        work = self.nominations.first_woken() or self.queue.first()
        if work and not self._has_read_hosts_for(work):
            return Planning()
        # 4. Go on with a long plan, if it is its turn.
        if backlog.planner.running and (work is None or backlog.planner.is_due()):
            return self._contained(backlog.planner.current().work, self._advance_plan)
        # 5. Restore an earlier leader's nominations, before anybody else can take their room.
        if nominee := self._next_to_restore():
            return self._contained(nominee, self._decider.restore)
        # 6. Decide on the first in the queue.
        return self._contained(work, self._decider.decide) if work else None

    def catch_up(self) -> None:
        while self.before_next:
            callback, _ = self.before_next.popitem()
            try:
                callback()
            except Exception as error:
                report(Source.LISTENER, Subject(), error)
        self._backlog.catch_up()

    def submit(self, waiting: Waiting, *, arrival: bool = True) -> Refusal | None:
        """Queue new or changed work. If equal work is unschedulable, that refusal is its answer too."""
        if arrival:
            self.engine.listers.packer.observe(waiting.request)
        self.withdraw(waiting.id)
        if arrival and waiting.nominated:
            self._nominees.add(waiting.id)
        if waiting.gang:
            self.gangs.join(waiting)
            return None
        self.queue.add(waiting, alone=bool(waiting.nominated))
        if self._backlog.wakeups.pending and self.queue.refusal(waiting.id):
            self._backlog.wakeups.apply()
        return self.queue.refusal(waiting.id)

    def withdraw(self, waiting_id: str) -> None:
        self._backlog.withdraw(waiting_id)

    def retry(
        self, wanted: Callable[[Request], bool] = lambda _: True, namespaces: Iterable[str] | None = None
    ) -> None:
        """Wake unschedulable work after a change that the ledger does not see."""
        self._decider.victim_search.forget()
        table = self.queue.unschedulable
        among = list(table) if namespaces is None else table.in_namespaces(namespaces)
        self.queue.wake(one for one in among if any(map(wanted, table[one].requests)))

    def refresh(self) -> None:
        """Decide on all unschedulable work again, and tell every pod the result."""
        for equivalence_class in self.queue.unschedulable:
            equivalence_class.told = None
        self.retry()

    def reconsider_victims(self) -> None:
        """More may be evicted than before."""
        self._decider.victim_search.forget()
        self._backlog.wakeups.victims_eased()
        self.ledger.notify()

    def rethink(self, work_id: str) -> None:
        """Give up a nomination whose victims cannot be evicted after all."""
        self._backlog.drop_plan(work_id)
        self.nominations.cancel(work_id)
        self._decider.victim_search.forget()
        self._backlog.wake(work_id)
        self.ledger.notify()

    def __len__(self) -> int:
        """How many pods wait."""
        count = len(self.queue)
        for gang in self.gangs:
            count += sum(self.queue.get(member) is None for member in gang.waiting)
            count -= self.queue.get(gang.entry_id) is not None
        return count

    @property
    def next_timer(self) -> float:
        """When `step` may next have something to do although nothing changes."""
        reviews = (self.backfill.next_review, self._backlog.reclaim_wakeups.next_review)
        return min(
            self._backlog.timers.next, self.ledger.next_boundary, self.replacements.next_expiry, *reviews
        )

    def waiting(self, waiting_id: str) -> Waiting | None:
        return self.gangs.member(waiting_id) or self.queue.get(waiting_id)

    def entry_of(self, waiting_id: str) -> Waiting | None:
        """What stands for a pod in the queue: itself, or its gang."""
        return self.queue.get(self.gangs.entry_id(waiting_id))

    def outlook(self, work: Waiting) -> BackfillReservation | None:
        return self._decider.outlook(work)

    def _has_read_hosts_for(self, work: Waiting) -> bool:
        """A decision would read them too, but all at once."""
        ledger = self.ledger
        try:
            capacity_views = [CapacityView.of(work.request, ledger.now)]
            if ledger.slot_groups and slot_group_for(ledger, work.request) in ledger.slot_groups:
                capacity_views += (CapacityView.EMPTY, CapacityView.RECLAIMED)
            return all(self.engine.listers.packer.catch_up(ledger, one) for one in capacity_views)
        except Exception:
            # Its decision meets the same failure, and reports it.
            return True

    def _advance_plan(self, _: Waiting) -> Outcome:
        return self._backlog.planner.advance() or Planning()

    def _next_to_restore(self) -> Waiting | None:
        if self._nominees:
            entries = {entry.id: entry for pod in self._nominees if (entry := self.entry_of(pod))}
            self._nominees.clear()
            self._to_restore += entries.values()
            self._to_restore.sort(key=lambda work: (self.queue.position(work), work.id), reverse=True)
        while self._to_restore:
            work = self.queue.get(self._to_restore.pop().id)
            if (
                work
                and work.id not in self.nominations.by_work
                and work.id not in self._backlog.planner.running
            ):
                return work
        return None

    def _contained(self, work: Waiting, decide: Callable[[Waiting], Outcome]) -> Outcome:
        try:
            return decide(work)
        except Exception as error:
            return self._backlog.fail(work, error)
