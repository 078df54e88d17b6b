"""Unschedulable work that may have come to have a right to reclaim.

Any team's pods can change every team's share, so no single change says whom to wake. Instead there is a
review, at most once a second, of the work that is small enough for what its team could reclaim. That work is
woken one class at a time, in the queue's order. Work that has tried in vain rests for a while.
"""

import math

import numpy as np

from moorage.ledger.ledger import Ledger
from moorage.placement.queue.queue import Queue
from moorage.placement.queue.waiting import EquivalenceClass
from moorage.placement.teams.rights import most_to_reclaim

_REVIEW_SECONDS = 1
_REST_SECONDS = 30


class ReclaimWakeups:
    def __init__(self, ledger: Ledger, queue: Queue) -> None:
        self._ledger = ledger
        self._queue = queue
        self._table = queue.unschedulable
        self._shares = queue.fair_shares
        self._reviewed_at = -math.inf
        self._changes_at_review = 0
        self._rested_at = math.inf
        """When work that the last review passed over will have had its rest."""

    @property
    def next_review(self) -> float:
        if not (self._ledger.teams.tree.has_quotas and self._table):
            return math.inf
        if self._changes_at_review != self._shares.changes:
            return self._reviewed_at + _REVIEW_SECONDS
        return self._rested_at

    def tried_in_vain(self, equivalence_class: EquivalenceClass) -> None:
        """For work that has just been marked unschedulable. Its team's work that is no smaller rests too."""
        columns = self._table.columns
        row = self._table.row_of(equivalence_class)
        alike = columns["copies"] >= columns["copies"][row]
        for name in ("namespace", "nodes", "size"):
            alike &= columns[name] == columns[name][row]
        columns["rests_until"][alike] = self._ledger.now + _REST_SECONDS
        columns["tried_at_change"][alike] = self._shares.changes
        columns["may_reclaim"][alike] = False

    def wake_next(self) -> None:
        """Wake the first work that may reclaim, unless active work comes before it."""
        if self.next_review <= self._ledger.now:
            self._review()
        table = self._table
        if not (table and self._ledger.teams.tree.has_quotas):
            return
        may_reclaim = table.columns["may_reclaim"]
        while may_reclaim.any():
            active = self._queue.first()
            row = table.first(may_reclaim)
            work = self._queue.head(table.at(row))
            if active and self._queue.position(active) < self._queue.position(work):
                return
            most = self._most(work.owner.namespace)
            if table.columns["micro_gpus"][row] <= most:
                self._queue.wake([table.at(row)])
                return
            same_namespace = table.columns["namespace"] == table.columns["namespace"][row]
            may_reclaim &= ~(same_namespace & (table.columns["micro_gpus"] > most))

    def _review(self) -> None:
        now = self._ledger.now
        table = self._table
        columns = table.columns
        self._reviewed_at = now
        self._changes_at_review = self._shares.changes
        most = np.zeros(len(columns["namespace"]))
        for namespace, number in table.namespaces():
            most[number] = self._most(namespace)
        small_enough = columns["wants_cards"] & (columns["micro_gpus"] <= most.take(columns["namespace"]))
        worth_a_try = small_enough & (columns["tried_at_change"] != self._shares.changes)
        resting = worth_a_try & (columns["rests_until"] > now)
        columns["may_reclaim"][:] = worth_a_try & ~resting
        self._rested_at = float(columns["rests_until"][resting].min(initial=math.inf))

    def _most(self, namespace: str) -> int:
        team = self._ledger.teams.find(namespace)
        return most_to_reclaim(self._ledger, self._shares, team) if team else 0
