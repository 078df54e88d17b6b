"""The scheduling cycle. The live scheduler and the simulator both drive this, and nothing else."""

from collections.abc import Callable
from typing import NamedTuple

from moorage.ledger.book import Ledger
from moorage.placement.engine import Engine, Placement, Refusal
from moorage.placement.nominations import Nominations
from moorage.placement.owners import draw
from moorage.placement.queue import Queue, Waiting
from moorage.placement.requests import Request
from moorage.placement.wakeups import Wakeups


class Placed(NamedTuple):
    """The room is already held, under the id of `waiting`."""

    waiting: Waiting
    placement: Placement


class Refused(NamedTuple):
    """These stay in the queue, and are tried again after a change that could help them."""

    waiting: list[Waiting]
    refusal: Refusal


class Cycle:
    def __init__(self, ledger: Ledger, engine: Engine) -> None:
        self.ledger, self.engine, self.queue = ledger, engine, Queue()
        self._wakeups = Wakeups(ledger, engine, self.queue)
        self._nominations = Nominations(ledger, self.queue)
        self.before_next: dict[Callable[[], None], None] = {}
        """Called once before the next decision, by those whose right to freed room comes before any pod's."""

    def submit(self, waiting: Waiting, *, arrival: bool = True) -> Refusal | None:
        """Queue new or changed work. If equal work is parked, that refusal is its answer too."""
        if arrival:
            self.engine.around.packer.observe(waiting.request)
        self._nominations.forget_waiting(waiting.id)
        self.queue.add(waiting)
        if self._nominations.holds(waiting.id):
            self.queue.wake([self.queue.cohort(waiting.id)])
        if self._wakeups.pending and self.queue.refusal(waiting.id):
            self._wakeups.apply()
        return self.queue.refusal(waiting.id)

    def withdraw(self, waiting_id: str) -> None:
        self.queue.remove(waiting_id)
        self._nominations.cancel(waiting_id)

    def retry(self, wanted: Callable[[Request], bool] = lambda _: True) -> None:
        """Wake parked work after a change that the ledger does not see."""
        self.queue.wake(cohort for cohort in self.queue.parked if wanted(cohort.request))

    def step(self, now: float) -> Placed | Refused | None:
        """Make one decision, or return None if there is none to make."""
        self.ledger.advance(now)
        while self.before_next:
            self.before_next.popitem()[0]()
        if self._nominations.pending:
            self._nominations.requeue()
        if self._wakeups.pending:
            self._wakeups.apply()
        waiting = self.queue.first()
        if waiting is None:
            return None
        before = self._nominations.take(waiting.id)
        room = draw(self.engine, self.ledger, waiting.request, before) if self.ledger.berths else None
        if room and room.victims:
            self.queue.remove(waiting.id)
            return Refused([waiting], self._nominations.add(waiting, room))
        outcome = room.placement if room else self.engine.place(self.ledger, waiting.request)
        if isinstance(outcome, Refusal):
            cohort = self.queue.park(waiting, outcome)
            self._wakeups.parked(cohort)
            for member in cohort.members if self._nominations.any else ():
                self._nominations.cancel(member)
            return Refused([member for _, member in cohort.members.values()], outcome)
        self.queue.remove(waiting.id)
        self.ledger.put(outcome.claim(waiting.id, waiting.owner, waiting.priority))
        return Placed(waiting, outcome)
