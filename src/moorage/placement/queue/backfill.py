"""Work that has waited a while reserves the room that will be free soonest.

Large work always does. One card, or none, is usually the next thing to be freed, so small work reserves only
once there has been free room that was too little for it.

A backfill reservation binds only work that comes after its owner in the queue, so it overrules neither
priority nor fair share, and the first in the queue always gets its room. Work that will end in time may use
it meanwhile, and work inside its quota is not bound by another team's borrower.

Only the first few large, and the first few small, may reserve. The others are *on standby*: they cost nothing
until a place is free or the order of the queue has changed.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import Ledger
from moorage.placement.model.columns import Mask
from moorage.placement.model.reasons import Reason, Refusal
from moorage.placement.model.reserved_room import NOTHING_RESERVED, BackfillReservation, ReservedRoom
from moorage.placement.queue.queue import Queue
from moorage.placement.queue.timers import Timers
from moorage.placement.queue.waiting import POD_GROUP, Waiting
from moorage.placement.teams.charges import charges_by_model
from moorage.placement.teams.holdings import Holdings
from moorage.placement.teams.rights import is_inside_quota

_HOPELESS = (
    Reason.GANG_TOO_LARGE,
    Reason.TEAM_QUOTA,
    Reason.TEAM_AMBIGUOUS,
    Reason.TEAM_UNREADABLE,
    Reason.TEAM_BUDGET,
)
_PAUSE_GROWTH = 4
_LONGEST_PAUSE = 64
"""In units of `after_seconds`."""


class BackfillOptions(NamedTuple):
    after_seconds: float = 30
    """How long work waits before it reserves, and then at least between choices of room."""
    most: int = 4
    """Backfill reservations at one time. With 0, small pods can keep a large one waiting for ever."""
    lends: bool = True
    """Whether work that will end in time may use reserved room."""


class _Look(NamedTuple):
    not_before: float
    """When it may choose its room again."""
    pause: float
    """How long after the last choice it will, if nothing happens that makes it worth while sooner."""


def is_large(work: Waiting) -> bool:
    return (
        work.owner.kind == POD_GROUP
        or sum(card_request.count for card_request in work.request.card_requests) > 1
    )


class BackfillReservations:
    def __init__(self, ledger: Ledger, queue: Queue, timers: Timers, settings: BackfillOptions) -> None:
        self.settings = settings
        self.by_work: dict[str, tuple[Waiting, BackfillReservation]] = {}
        self.by_gang: dict[str, tuple[Waiting, BackfillReservation]] = {}
        """Room for replacements that do not exist yet. These do not count towards `most`."""
        self.eased: list[BackfillReservation] = []
        """Those that have gone or changed, so that room that was kept may be free again."""
        self._ledger = ledger
        self._queue = queue
        self._timers = timers
        self._seeking: dict[str, Waiting] = {}
        """Work whose plan in progress may end in a reservation."""
        self._outbid: dict[str, Waiting] = {}
        """Work that found no room to reserve beside the reservations of others."""
        self._looks: dict[str, _Look] = {}
        self._has_vacancy = False
        self._reviewed_at = -math.inf
        self._shares_at_review = 0
        self._inside_quota: dict[Waiting, bool] = {}
        self._judged_at = 0

    @property
    def has_any(self) -> bool:
        return bool(self.by_work or self.by_gang)

    @property
    def reservations(self) -> list[BackfillReservation]:
        return [reservation for _, reservation in (*self.by_work.values(), *self.by_gang.values())]

    def reserved_from(self, work: Waiting, *, is_replacement: bool = False) -> ReservedRoom:
        if not (self.by_work or self.by_gang):
            return NOTHING_RESERVED
        place = self._place(work)
        if own := self.by_gang.get(work.gang):
            # A replacement is young. In its own place, it and older work could wait for each other's room.
            place = min(place, self._place(own[0]))
            is_replacement = True
        ahead = [
            pair for pair in self.by_work.values() if pair[0].id != work.id and self._place(pair[0]) < place
        ]
        ahead += [
            pair
            for gang, pair in self.by_gang.items()
            if gang != work.gang and (is_replacement or self._place(pair[0]) < place)
        ]
        if ahead and self.is_inside_quota(work):
            team = self._ledger.teams.find(work.owner.namespace)
            ahead = [
                (other, kept) for other, kept in ahead if kept.team == team or self.is_inside_quota(other)
            ]
        return ReservedRoom(tuple(reservation for _, reservation in ahead)) if ahead else NOTHING_RESERVED

    def keep_for_gang(self, gang: str, kept: tuple[Waiting, BackfillReservation] | None) -> None:
        """The work says where the gang stands in the queue's order. With None, its room is free again."""
        old = self.by_gang.pop(gang, None)
        if old and kept and vars(old[1]) == vars(kept[1]) and old[0].half_bound == kept[0].half_bound:
            kept = old
        elif old:
            self.eased.append(old[1])
        if kept:
            self.by_gang[gang] = kept

    def is_due(self, work: Waiting, now: float) -> bool:
        """Whether its next plan should choose room to reserve."""
        return (
            self._needs_to_reserve(work) and self._not_before(work) <= now and self._is_among_the_first(work)
        )

    def begin_seeking(self, work: Waiting) -> None:
        self._seeking[work.id] = work

    def end_seeking(self, work_id: str) -> None:
        if self._seeking.pop(work_id, None) and work_id not in self.by_work:
            self._has_vacancy = True

    def plan_next_look(self, work: Waiting, now: float) -> bool:
        """For work that has just been refused. Returns whether it is on standby, and so has no timer."""
        if not (self._needs_to_reserve(work) and self.settings.most):
            return False
        not_before = self._not_before(work)
        if not_before > now:
            if work.id not in self.by_work:
                self._timers.set(work.id, not_before)
            return False
        if not self._is_among_the_first(work):
            return True
        patience = max(self.settings.after_seconds, 1)
        last = self._looks.get(work.id)
        _, reservation = self.by_work.get(work.id, (None, None))
        if reservation is None and self.by_work:
            self._outbid[work.id] = work
        # While nobody can say when room will be free, time alone changes nothing.
        is_timed = reservation is not None and reservation.starts < math.inf
        longer = min(_PAUSE_GROWTH * (last.pause if last else patience), _LONGEST_PAUSE * patience)
        pause = patience if is_timed else longer
        self._looks[work.id] = _Look(now + patience, pause)
        self._timers.cancel(work.id)
        self._timers.set(work.id, now + pause)
        return False

    def reconsider_for(self, work: Waiting, host: str, now: float) -> bool:
        """One of a gang's members fits on `host`. Returns whether the gang should choose again now."""
        if work.id not in self.by_work or host in self.by_work[work.id][1].amounts:
            return False
        self._timers.set(work.id, self._not_before(work))
        return self._not_before(work) <= now

    def reconsider_all(self) -> None:
        for work, _ in self.by_work.values():
            self._timers.set(work.id, self._not_before(work))

    def note_too_little(self, rows: Mask) -> None:
        """Room has been freed that these rows of the unschedulable table cannot use, and smaller work can."""
        table = self._queue.unschedulable
        starving = rows & table.columns["could_starve"]
        if not starving.any():
            return
        for equivalence_class in table.where(starving):
            equivalence_class.is_starving = True
        table.columns["could_starve"][starving] = False
        table.columns["on_standby"][starving] = True
        self._has_vacancy = True

    def note_freed(self, host_state: HostState) -> None:
        """If all that is left on a host has an end, a reservation there could tell when it starts."""
        running = [claim for claim in host_state.claims.values() if claim.running]
        if any(claim.window.end < math.inf for claim in running):
            self.reconsider_all()

    @property
    def next_review(self) -> float:
        """When work on standby may next have come to be among the first."""
        if not self._queue.unschedulable.columns["on_standby"].any():
            return math.inf
        if self._has_vacancy:
            return -math.inf
        has_new_order = self._shares_at_review != self._queue.shares.changes
        return self._reviewed_at + max(self.settings.after_seconds, 1) if has_new_order else math.inf

    def call_up_standby(self, now: float) -> None:
        """Wake the first work on standby if it may now reserve, unless active work comes before it."""
        if not self._queue.unschedulable or self.next_review > now:
            return
        queue = self._queue
        active = queue.first()
        table = queue.unschedulable
        on_standby, large = table.columns["on_standby"], table.columns["is_large"]
        firsts = [
            table.at(table.first(rows)) for rows in (on_standby & large, on_standby & ~large) if rows.any()
        ]
        due = [first for first in firsts if self._is_among_the_first(queue.head(first))]
        if not due:
            self._has_vacancy = False
            self._reviewed_at = now
            self._shares_at_review = queue.shares.changes
        for first in due:
            if active is None or queue.position(queue.head(first)) <= queue.position(active):
                queue.wake([first])

    def update(
        self, work: Waiting, refusal: Refusal, reservation: BackfillReservation | None, *, sought: bool
    ) -> None:
        """Between two choices the backfill reservation stays as it is, unless it has become pointless."""
        if reservation:
            self._put(work, reservation)
        elif sought or refusal.reason in _HOPELESS:
            self.drop(work.id)

    def forget(self, work_id: str) -> None:
        self._outbid.pop(work_id, None)
        self.drop(work_id)
        self._looks.pop(work_id, None)

    def _put(self, work: Waiting, reservation: BackfillReservation) -> None:
        old = self.by_work.get(work.id)
        if not self.settings.lends:
            reservation = replace(reservation, starts=math.inf)
        if old and vars(old[1]) == vars(reservation):
            reservation = old[1]
        elif old:
            self.eased.append(old[1])
        self.by_work[work.id] = (work, reservation)
        alike = [other for other, _ in self.by_work.values() if is_large(other) == is_large(work)]
        if len(alike) > self.settings.most:
            last = max(alike, key=self._place)
            self.drop(last.id)
            self._timers.set(last.id, self._not_before(last))

    def drop(self, work_id: str) -> None:
        if old := self.by_work.pop(work_id, None):
            self.eased.append(old[1])
            self._has_vacancy = True
            while self._outbid:
                _, work = self._outbid.popitem()
                self._timers.set(work.id, self._not_before(work))

    def _not_before(self, work: Waiting) -> float:
        look = self._looks.get(work.id)
        return look.not_before if look else work.since + self.settings.after_seconds

    def _needs_to_reserve(self, work: Waiting) -> bool:
        if is_large(work) or work.id in self.by_work:
            return True
        return self._queue.get(work.id) is not None and self._queue.equivalence_class(work.id).is_starving

    def is_inside_quota(self, work: Waiting) -> bool:
        ledger = self._ledger
        team = ledger.teams.payer(work.owner.namespace)
        if not ledger.teams.tree.quota(team).total:
            return False
        if self._judged_at != self._queue.fair_shares.changes:
            self._judged_at = self._queue.fair_shares.changes
            self._inside_quota.clear()
        if work not in self._inside_quota:
            charges = charges_by_model(work.requests, ledger.cards.by_type)
            self._inside_quota[work] = is_inside_quota(ledger, Holdings(ledger), team, charges)
        return self._inside_quota[work]

    def _is_among_the_first(self, work: Waiting) -> bool:
        others = {other.id: other for other, _ in self.by_work.values()} | self._seeking
        others.pop(work.id, None)
        alike = [other for other in others.values() if is_large(other) == is_large(work)]
        if len(alike) < self.settings.most:
            return True
        place = self._place(work)
        return sum(self._place(other) < place for other in alike) < self.settings.most

    def _place(self, work: Waiting) -> tuple[object, ...]:
        # Times are in whole seconds. Within one, work that has a reservation goes first.
        return (*self._queue.position(work), work.id not in self.by_work, work.id)
