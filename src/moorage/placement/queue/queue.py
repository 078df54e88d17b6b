"""The order in which waiting work is tried: by how its team stands in `shares`, by priority, and by age.

Work with equal requests forms an equivalence class. One refusal answers the whole equivalence class, so a
thousand replicas that cannot fit cost one decision. The equivalence classes of a namespace form a namespace
queue, and only namespace queues are ordered by share.

A refused class moves to the table of unschedulable work, until `wakeups` brings it back.
"""

import heapq
import itertools
from collections.abc import Hashable, Iterable

from moorage.placement.model.reasons import Refusal
from moorage.placement.queue.equivalence import Equivalence
from moorage.placement.queue.fronts import Fronts
from moorage.placement.queue.shares import Shares
from moorage.placement.queue.unschedulable import Unschedulable, UnschedulableTable
from moorage.placement.queue.waiting import EquivalenceClass, Position, Rank, Waiting
from moorage.placement.teams.fair_shares import FairShares

_WOKEN_IN_A_STEP = 512


class Queue:
    def __init__(self, shares: Shares, fair_shares: FairShares, equivalence: Equivalence) -> None:
        self.shares = shares
        self.fair_shares = fair_shares
        self.unschedulable = UnschedulableTable(shares)
        self._equivalence = equivalence
        self._equivalence_classes: dict[Hashable, EquivalenceClass] = {}
        self._equivalence_class_of: dict[str, EquivalenceClass] = {}
        self._orders: dict[EquivalenceClass, list[tuple[Rank, Waiting]]] = {}
        self._aside: set[EquivalenceClass] = set()
        self._left_to_wake: list[EquivalenceClass] = []
        # Each active equivalence class has an entry in its namespace queue that ranks no later than its first
        # member.
        self._namespace_queues: dict[str, list[tuple[Rank, int, EquivalenceClass]]] = {}
        self._entry: dict[EquivalenceClass, tuple[Rank, int]] = {}
        # And so has each namespace queue here, once those in `_unsorted` have been put in.
        self._fronts = Fronts(shares)
        self._unsorted: set[str] = set()
        self._serial = itertools.count()

    def __len__(self) -> int:
        return len(self._equivalence_class_of)

    def get(self, waiting_id: str) -> Waiting | None:
        equivalence_class = self._equivalence_class_of.get(waiting_id)
        return equivalence_class.members[waiting_id][1] if equivalence_class else None

    def equivalence_class(self, waiting_id: str) -> EquivalenceClass:
        return self._equivalence_class_of[waiting_id]

    def head(self, equivalence_class: EquivalenceClass) -> Waiting:
        return self._head(equivalence_class)[1]

    def is_active(self, waiting_id: str) -> bool:
        """Whether it is neither unschedulable nor set aside."""
        return self._equivalence_class_of[waiting_id] in self._entry

    def refusal(self, waiting_id: str) -> Refusal | None:
        """None if a decision will be made on it."""
        equivalence_class = self._equivalence_class_of.get(waiting_id)
        if equivalence_class is None or equivalence_class not in self.unschedulable:
            return None
        if self.unschedulable.is_offered(equivalence_class):
            self.wake([equivalence_class])
            return None
        return self.unschedulable[equivalence_class].refusal

    def last_refusal(self, waiting_id: str) -> Refusal | None:
        """As `refusal`, for a query: it wakes nothing."""
        equivalence_class = self._equivalence_class_of[waiting_id]
        if equivalence_class not in self.unschedulable:
            return None
        return self.unschedulable[equivalence_class].refusal

    def position(self, waiting: Waiting) -> Position:
        """The least comes first."""
        rank = (not waiting.half_bound, -waiting.priority, waiting.since, 0)
        return self.shares.position(waiting.owner.namespace, rank)

    def in_order(self) -> list[Waiting]:
        """Everything, unschedulable or not, as the teams' shares stand now."""
        members = sorted(
            member
            for equivalence_class in self._equivalence_classes.values()
            for member in equivalence_class.members.values()
        )
        return sorted((waiting for _, waiting in members), key=self.position)

    def add(self, waiting: Waiting, *, alone: bool = False) -> EquivalenceClass:
        self.remove(waiting.id)
        rank = (not waiting.half_bound, -waiting.priority, waiting.since, next(self._serial))
        return self._join(waiting.id if alone else self._equivalence.key(waiting), rank, waiting)

    def remove(self, waiting_id: str) -> None:
        equivalence_class = self._equivalence_class_of.pop(waiting_id, None)
        if equivalence_class is None:
            return
        _, waiting = equivalence_class.members.pop(waiting_id)
        self.fair_shares.count_waiting(equivalence_class.namespace, waiting.requests, -1)
        equivalence_class.untold.pop(waiting_id, None)
        if not equivalence_class.members:
            del self._equivalence_classes[equivalence_class.key], self._orders[equivalence_class]
            self.unschedulable.remove(equivalence_class)
            self._entry.pop(equivalence_class, None)
            self._aside.discard(equivalence_class)
            return
        if len(self._orders[equivalence_class]) > 2 * len(equivalence_class.members) + 16:
            self._orders[equivalence_class] = sorted(equivalence_class.members.values())
        if equivalence_class in self.unschedulable:
            self.unschedulable.set_rank(equivalence_class, self._head(equivalence_class)[0])

    def first(self) -> Waiting | None:
        """The next to try. It stays in the queue until it is removed, unschedulable or set aside."""
        self._read_shares()
        while self._unsorted:
            self._list(self._unsorted.pop())
        while (namespace := self._fronts.first()) is not None:
            head = self._first_active(namespace)
            if head and head[0] == self._fronts.rank_of(namespace):
                return head[1]
            self._list(namespace)
        return None

    def mark_unschedulable(self, work: Waiting, unschedulable: Unschedulable) -> EquivalenceClass:
        """With it, all of its equivalence class."""
        equivalence_class = self._equivalence_class_of[work.id]
        if self._equivalence.rests_on_labels(unschedulable.refusal):
            self._keep_only_those_like(work, equivalence_class)
        self.unschedulable.add(equivalence_class, unschedulable, self._head(equivalence_class)[0])
        self._aside.discard(equivalence_class)
        self._entry.pop(equivalence_class, None)
        return equivalence_class

    def wake(self, equivalence_classes: Iterable[EquivalenceClass]) -> None:
        """Past a few hundred, the rest are left to `wake_more`."""
        waking = list(equivalence_classes)
        self._left_to_wake += waking[_WOKEN_IN_A_STEP:]
        for equivalence_class in waking[:_WOKEN_IN_A_STEP]:
            if self.unschedulable.remove(equivalence_class):
                self._activate(equivalence_class)

    def wake_more(self) -> bool:
        """Returns whether none is left. Until then `first` may pass over work that comes before."""
        waking, self._left_to_wake = self._left_to_wake, []
        self.wake(waking)
        return not self._left_to_wake

    def set_aside(self, equivalence_class: EquivalenceClass) -> None:
        """While a plan is being made for its first member."""
        self._aside.add(equivalence_class)
        self._entry.pop(equivalence_class, None)

    def bring_back(self, equivalence_class: EquivalenceClass) -> None:
        if equivalence_class in self._aside:
            self._aside.remove(equivalence_class)
            self._activate(equivalence_class)

    def _join(self, key: Hashable, rank: Rank, waiting: Waiting) -> EquivalenceClass:
        equivalence_class = self._equivalence_classes.get(key)
        if equivalence_class is None:
            equivalence_class = EquivalenceClass(key, waiting.request, waiting.owner.namespace)
            equivalence_class.labels_checked = self._equivalence.readers
            self._equivalence_classes[key] = equivalence_class
        member = (rank, waiting)
        equivalence_class.members[waiting.id] = member
        equivalence_class.untold[waiting.id] = waiting
        self.fair_shares.count_waiting(equivalence_class.namespace, waiting.requests, 1)
        self._equivalence_class_of[waiting.id] = equivalence_class
        heapq.heappush(self._orders.setdefault(equivalence_class, []), member)
        if equivalence_class in self.unschedulable:
            self.unschedulable.set_rank(equivalence_class, self._head(equivalence_class)[0])
        elif equivalence_class not in self._aside:
            self._activate(equivalence_class)
        return equivalence_class

    def _keep_only_those_like(self, work: Waiting, equivalence_class: EquivalenceClass) -> None:
        """Something may have come to read a label in which the members differ."""
        equivalence = self._equivalence
        if equivalence_class.labels_checked == equivalence.readers or equivalence_class.key == work.id:
            return
        equivalence_class.labels_checked = equivalence.readers
        key = equivalence.key(work)
        if key != equivalence_class.key:
            del self._equivalence_classes[equivalence_class.key]
            equivalence_class.key = object() if key in self._equivalence_classes else key
            self._equivalence_classes[equivalence_class.key] = equivalence_class
        labels = equivalence.labels_read(work)
        for rank, member in list(equivalence_class.members.values()):
            if member.request is not work.request and equivalence.labels_read(member) != labels:
                self.remove(member.id)
                self._join(equivalence.key(member), rank, member)

    def _read_shares(self) -> None:
        changed = self.shares.pop_changed()
        self.unschedulable.standings.update(changed)
        if changed is None:
            self._fronts = Fronts(self.shares)
            self._unsorted.update(self._namespace_queues)
            return
        self._unsorted.update(name for name in changed.namespaces if name in self._namespace_queues)
        # Listing a namespace passes its teams' standings up the tree anyway.
        line_of = self.shares.teams.line_of
        for team in changed.teams.difference(*map(line_of, self._unsorted)):
            self._fronts.restand(team)

    def _list(self, namespace: str) -> None:
        head = self._first_active(namespace)
        if head is None:
            self._namespace_queues.pop(namespace, None)
        self._fronts.put(namespace, head[0] if head else None)

    def _first_active(self, namespace: str) -> tuple[Rank, Waiting] | None:
        namespace_queue = self._namespace_queues.get(namespace)
        while namespace_queue:
            rank, serial, equivalence_class = namespace_queue[0]
            if self._entry.get(equivalence_class) == (rank, serial):
                if (head := self._head(equivalence_class))[0] == rank:
                    return head
                del self._entry[equivalence_class]
                heapq.heappop(namespace_queue)
                self._activate(equivalence_class)
            else:
                heapq.heappop(namespace_queue)
        return None

    def _head(self, equivalence_class: EquivalenceClass) -> tuple[Rank, Waiting]:
        order = self._orders[equivalence_class]
        while equivalence_class.members.get(order[0][1].id) is not order[0]:
            heapq.heappop(order)
        return order[0]

    def _activate(self, equivalence_class: EquivalenceClass) -> None:
        rank, entry = self._head(equivalence_class)[0], self._entry.get(equivalence_class)
        if entry is None or rank < entry[0]:
            entry = self._entry[equivalence_class] = (rank, next(self._serial))
            heapq.heappush(
                self._namespace_queues.setdefault(equivalence_class.namespace, []),
                (*entry, equivalence_class),
            )
            self._unsorted.add(equivalence_class.namespace)
