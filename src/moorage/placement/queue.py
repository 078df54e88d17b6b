"""The order in which waiting work is tried: by priority, then by age.

Work with equal requests forms a cohort. One refusal parks the whole cohort, so a thousand replicas that
cannot fit cost one decision.
"""

import heapq
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from moorage.ledger.claims import Owner
from moorage.placement.engine import Refusal
from moorage.placement.requests import Request
from moorage.placement.shapes import Shape, shape_of

Rank = tuple[int, float, int]


@dataclass(slots=True, eq=False)
class Waiting:
    id: str
    owner: Owner
    request: Request
    priority: int = 0
    since: float = 0.0


@dataclass(slots=True, eq=False)
class Cohort:
    request: Request
    members: dict[str, tuple[Rank, Waiting]] = field(default_factory=dict)


@dataclass(slots=True)
class Parked:
    refusal: Refusal
    shape: Shape


class Queue:
    def __init__(self) -> None:
        self.parked: dict[Cohort, Parked] = {}
        self._cohorts: dict[Request, Cohort] = {}
        self._cohort_of: dict[str, Cohort] = {}
        self._orders: dict[Cohort, list[tuple[Rank, Waiting]]] = {}
        # Each active cohort has an entry here that ranks no later than its first member.
        self._heads: list[tuple[Rank, int, Cohort]] = []
        self._entry: dict[Cohort, tuple[Rank, int]] = {}
        self._serial = itertools.count()

    def __len__(self) -> int:
        return len(self._cohort_of)

    def get(self, waiting_id: str) -> Waiting | None:
        cohort = self._cohort_of.get(waiting_id)
        return cohort.members[waiting_id][1] if cohort else None

    def cohort(self, waiting_id: str) -> Cohort:
        return self._cohort_of[waiting_id]

    def refusal(self, waiting_id: str) -> Refusal | None:
        cohort = self._cohort_of.get(waiting_id)
        return self.parked[cohort].refusal if cohort in self.parked else None

    def add(self, waiting: Waiting) -> Cohort:
        self.remove(waiting.id)
        cohort = self._cohorts.get(waiting.request)
        if cohort is None:
            cohort = self._cohorts[waiting.request] = Cohort(waiting.request)
        member = ((-waiting.priority, waiting.since, next(self._serial)), waiting)
        cohort.members[waiting.id] = member
        self._cohort_of[waiting.id] = cohort
        heapq.heappush(self._orders.setdefault(cohort, []), member)
        if cohort not in self.parked:
            self._activate(cohort)
        return cohort

    def remove(self, waiting_id: str) -> None:
        cohort = self._cohort_of.pop(waiting_id, None)
        if cohort is None:
            return
        del cohort.members[waiting_id]
        if not cohort.members:
            del self._cohorts[cohort.request], self._orders[cohort]
            self.parked.pop(cohort, None)
            self._entry.pop(cohort, None)
        elif len(self._orders[cohort]) > 2 * len(cohort.members) + 16:
            self._orders[cohort] = sorted(cohort.members.values())

    def first(self) -> Waiting | None:
        """The next to try. It stays in the queue until it is removed or parked."""
        while self._heads:
            rank, serial, cohort = self._heads[0]
            if self._entry.get(cohort) == (rank, serial):
                head_rank, head = self._head(cohort)
                if head_rank == rank:
                    return head
                del self._entry[cohort]
                heapq.heappop(self._heads)
                self._activate(cohort)
            else:
                heapq.heappop(self._heads)
        return None

    def park(self, waiting: Waiting, refusal: Refusal) -> Cohort:
        cohort = self._cohort_of[waiting.id]
        self.parked[cohort] = Parked(refusal, shape_of(cohort.request))
        self._entry.pop(cohort, None)
        return cohort

    def wake(self, cohorts: Iterable[Cohort]) -> None:
        for cohort in list(cohorts):
            if self.parked.pop(cohort, None):
                self._activate(cohort)

    def _head(self, cohort: Cohort) -> tuple[Rank, Waiting]:
        order = self._orders[cohort]
        while cohort.members.get(order[0][1].id) is not order[0]:
            heapq.heappop(order)
        return order[0]

    def _activate(self, cohort: Cohort) -> None:
        rank, entry = self._head(cohort)[0], self._entry.get(cohort)
        if entry is None or rank < entry[0]:
            entry = self._entry[cohort] = (rank, next(self._serial))
            heapq.heappush(self._heads, (*entry, cohort))
