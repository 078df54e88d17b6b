"""Work that has been refused, as a table with a row for each equivalence class.

One freed card could help any of ten thousand classes, and will help one. Arrays find those that could use it,
and the first of them in the queue's order, with no walk over the classes.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage.placement.model.columns import Mask
from moorage.placement.model.reasons import ABOUT_THE_TEAM, Reason, Refusal
from moorage.placement.model.requests import Request
from moorage.placement.model.topology import Levels
from moorage.placement.packing.shapes import shape_of
from moorage.placement.queue.numbers import Numbers
from moorage.placement.queue.shares import Shares
from moorage.placement.queue.standing_arrays import StandingArrays
from moorage.placement.queue.waiting import EquivalenceClass, Rank

_FLAGS = (
    "wants_room",
    "wants_cards",
    "on_standby",
    "is_large",
    "could_starve",
    "is_waiting_gang",
    "needs_backfill_news",
    "may_reclaim",
)
_COLUMNS = {
    # The least that one of its pods needs, and for how long.
    **dict.fromkeys(("cpu", "memory", "mib", "seconds"), np.float64),
    **dict.fromkeys(("cards", "cores"), np.int64),
    # Its place in the queue.
    **dict.fromkeys(("is_whole", "negated_priority", "since"), np.float64),
    "serial": np.int64,
    # Numbers that equal classes share.
    **dict.fromkeys(("namespace", "nodes", "size"), np.int64),
    # As in `Unschedulable`. A class that `needs_backfill_news` has yet to hear that room is reserved.
    "preempts_below": np.float64,
    **dict.fromkeys(("copies", "micro_gpus"), np.int64),
    # For `reclaim_wakeups`, which also sets `may_reclaim`.
    "rests_until": np.float64,
    "tried_at_change": np.int64,
    **dict.fromkeys(_FLAGS, np.bool_),
}


@dataclass(slots=True)
class Unschedulable:
    refusal: Refusal
    requests: tuple[Request, ...]
    """A pod's, or those of a gang's members."""
    gang: bool = False
    nominated: bool = False
    preempts_below: float = -math.inf
    """Its priority, if it may preempt."""
    behind: bool = False
    """Whether a backfill reservation may have been in its way."""
    reserves: bool = False
    """Whether it has a backfill reservation."""
    on_standby: bool = False
    """Whether it would have one, if there were not so many ahead of it."""
    is_large: bool = False
    """Large and small work each have their own places among those who reserve."""
    could_starve: bool = False
    """Whether it is small, and would reserve room once some had been freed that was too little for it."""
    micro_gpus: int = 0
    """The least that it would count as for its team, if it may reclaim."""
    protected_until: float = math.inf
    """When the first minimum runtime ends that kept it from reclaiming."""
    borrows_slots: bool = False
    """Whether it could run on others' slots while it is above its quota."""
    could_free_its_limit: bool = False
    """Whether its team's limit holds it back, but it could evict its way under that if it had room."""
    copies: int = 1
    """How many pods like the first of `requests` must fit at once. With 0, any freed room may help."""
    topology: Levels = ()
    """Down to the level of which they must all be in one domain."""
    host_generation: int = 0
    """The newest of any host's, when it was refused."""
    blocked_on_host: bool = False
    """Whether a pod may be in its way by a port, or by anti-affinity on one node."""

    @property
    def is_held_back(self) -> bool:
        """Whether it waits for its team or its quota, and not for room."""
        refusal = self.refusal
        return bool(refusal.note and refusal.reason in ABOUT_THE_TEAM) or set(refusal.reasons) == {
            Reason.QUOTA
        }

    @property
    def wants_room(self) -> bool:
        # An owner waits for its slot whatever else is free, and a nominated gang for its victims.
        waits_for_victims = self.refusal.reason is Reason.RECLAIMING or (self.gang and self.nominated)
        return not waits_for_victims and (self.could_free_its_limit or not self.is_held_back)


class UnschedulableTable:
    """Classes with the same `nodes` may use the same nodes, and those with the same `size` the same room."""

    def __init__(self, shares: Shares) -> None:
        self.columns: dict[str, NDArray[Any]] = {name: np.zeros(0, kind) for name, kind in _COLUMNS.items()}
        self.offers: dict[str, Mask] = {}
        """For each host on which room has been freed, the rows that have yet to be considered for it."""
        self.removed: list[Callable[[EquivalenceClass], None]] = []
        self.standings = StandingArrays(shares)
        self._teams = shares.teams
        self._entries: dict[EquivalenceClass, tuple[int, Unschedulable]] = {}
        self._classes: dict[int, EquivalenceClass] = {}
        self._by_namespace: dict[str, dict[EquivalenceClass, None]] = {}
        self._spare_rows: list[int] = []
        self._numbers = {name: Numbers() for name in ("namespace", "nodes", "size")}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[EquivalenceClass]:
        return iter(self._entries)

    def __contains__(self, equivalence_class: EquivalenceClass) -> bool:
        return equivalence_class in self._entries

    def __getitem__(self, equivalence_class: EquivalenceClass) -> Unschedulable:
        return self._entries[equivalence_class][1]

    def row_of(self, equivalence_class: EquivalenceClass) -> int:
        return self._entries[equivalence_class][0]

    def at(self, row: int) -> EquivalenceClass:
        return self._classes[row]

    def where(self, rows: Mask) -> list[EquivalenceClass]:
        return [self._classes[row] for row in rows.nonzero()[0].tolist()]

    def in_namespaces(self, namespaces: Iterable[str]) -> list[EquivalenceClass]:
        return [one for namespace in sorted(namespaces) for one in self._by_namespace.get(namespace, ())]

    def namespaces(self) -> Iterator[tuple[str, int]]:
        """Each with its number in the column."""
        numbers = self._numbers["namespace"].of
        return ((namespace, numbers[namespace]) for namespace in self._by_namespace)

    def is_offered(self, equivalence_class: EquivalenceClass) -> bool:
        row = self.row_of(equivalence_class)
        return any(offer[row] for offer in self.offers.values())

    def add(self, equivalence_class: EquivalenceClass, unschedulable: Unschedulable, rank: Rank) -> None:
        self.remove(equivalence_class)
        if not self._spare_rows:
            self._grow()
        row = self._spare_rows.pop()
        namespace = equivalence_class.namespace
        self._entries[equivalence_class] = (row, unschedulable)
        self._classes[row] = equivalence_class

        keys = {"namespace": namespace, **_kinds(equivalence_class, unschedulable)}
        numbers = {name: self._numbers[name].take(key) for name, key in keys.items()}
        if namespace not in self._by_namespace:
            self.standings.add(namespace, numbers["namespace"])
        self._by_namespace.setdefault(namespace, {})[equivalence_class] = None

        is_told = unschedulable.gang or equivalence_class.knows_of_backfill
        flags = {
            "wants_room": unschedulable.wants_room,
            "wants_cards": unschedulable.micro_gpus > 0,
            "on_standby": unschedulable.on_standby,
            "is_large": unschedulable.is_large,
            "could_starve": unschedulable.could_starve,
            "is_waiting_gang": unschedulable.gang and not unschedulable.nominated,
            "needs_backfill_news": not is_told,
        }
        untried = {"rests_until": -math.inf, "tried_at_change": -1}
        for name, value in (_least_need(unschedulable) | numbers | flags | untried).items():
            self.columns[name][row] = value
        self.set_rank(equivalence_class, rank)

    def remove(self, equivalence_class: EquivalenceClass) -> bool:
        """Returns whether it was here."""
        if equivalence_class not in self._entries:
            return False
        row, _ = self._entries.pop(equivalence_class)
        del self._classes[row]
        self._spare_rows.append(row)
        in_namespace = self._by_namespace[equivalence_class.namespace]
        del in_namespace[equivalence_class]
        if not in_namespace:
            del self._by_namespace[equivalence_class.namespace]
            self.standings.remove(equivalence_class.namespace)
        for name, numbers in self._numbers.items():
            numbers.give_back(int(self.columns[name][row]))
        for mask in (*(self.columns[name] for name in _FLAGS), *self.offers.values()):
            mask[row] = False
        for listener in self.removed:
            listener(equivalence_class)
        return True

    def set_rank(self, equivalence_class: EquivalenceClass, rank: Rank) -> None:
        """That of its first member."""
        row = self.row_of(equivalence_class)
        for name, value in zip(("is_whole", "negated_priority", "since", "serial"), rank, strict=True):
            self.columns[name][row] = value

    def first(self, among: Mask) -> int:
        """The row that comes first in the queue's order. There must be one."""
        rows = among.nonzero()[0]
        for key in self._order_keys():
            if len(rows) == 1:
                break
            values = key(rows)
            rows = rows[values == values.min()]
        return int(rows[0])

    def in_order(self, among: Mask) -> NDArray[np.intp]:
        rows = among.nonzero()[0]
        return rows[np.lexsort([key(rows) for key in reversed(self._order_keys())])]

    def _order_keys(self) -> list[Callable[[NDArray[np.intp]], NDArray[Any]]]:
        """As in `Shares.position`."""
        columns = self.columns

        def standing(level: int, rows: NDArray[np.intp]) -> NDArray[Any]:
            return self.standings.at_level(level, columns["namespace"].take(rows))

        def has_used_its_quota(rows: NDArray[np.intp]) -> NDArray[Any]:
            return self.standings.has_used_its_quota(columns["namespace"].take(rows))

        priority = columns["negated_priority"].take
        standings = [partial(standing, level) for level in range(self.standings.levels)]
        between_teams: list[Callable[[NDArray[np.intp]], NDArray[Any]]]
        if self._teams.tree.has_quotas:
            between_teams = [has_used_its_quota, *standings, priority]
        else:
            between_teams = [priority, *standings]
        return [columns["is_whole"].take, *between_teams, columns["since"].take, columns["serial"].take]

    def _grow(self) -> None:
        rows = len(self.columns["serial"])
        more = (0, max(rows // 2, 16))
        self.columns = {name: np.pad(column, more) for name, column in self.columns.items()}
        self.offers = {host: np.pad(offer, more) for host, offer in self.offers.items()}
        self._spare_rows += reversed(range(rows, len(self.columns["serial"])))


def size_of(request: Request) -> Hashable:
    """All that decides whether a request fits a host, but for how long it stays."""
    return request.resources, request.card_requests, request.rules, request.devices, request.evictable


def likeness_of(request: Request) -> Hashable:
    """Requests for which this is equal could use the same freed room."""
    return size_of(request), request.seconds, _nodes_of(request)


def _nodes_of(request: Request) -> Hashable:
    return request.tolerations, request.node_selector, request.node_affinity, request.within


def _kinds(equivalence_class: EquivalenceClass, unschedulable: Unschedulable) -> dict[str, Hashable]:
    requests = unschedulable.requests
    is_like_others = unschedulable.copies and not unschedulable.reserves
    return {
        "nodes": (tuple(map(_nodes_of, requests)), unschedulable.topology),
        "size": tuple(map(size_of, requests)) if is_like_others else equivalence_class,
    }


def _least_need(unschedulable: Unschedulable) -> dict[str, float]:
    """A host that lacks this could take none of its pods."""
    needs = []
    for request in unschedulable.requests:
        cpu, memory, _, (cards, _) = shape_of(request)
        is_plain = unschedulable.copies and request.running
        amounts = (cpu, memory, cards.count, cards.memory_mib, cards.cores) if is_plain else (0,) * 5
        needs.append((*amounts, request.seconds))
    least = map(min, zip(*needs, strict=True))
    names = ("cpu", "memory", "cards", "mib", "cores", "seconds")
    return dict(zip(names, least, strict=True)) | {
        "preempts_below": unschedulable.preempts_below,
        "copies": unschedulable.copies,
        "micro_gpus": unschedulable.micro_gpus,
    }
