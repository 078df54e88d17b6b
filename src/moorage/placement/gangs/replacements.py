"""Keeps room for a gang from when it loses a member until the replacement is placed.

Workers that are made only once their leader runs are kept room in the same way. A replacement exists only
once the gang's controller has made it, and by then the queue would have taken the
room. So a stand-in is placed in the gang's domain, and its room is a backfill reservation. Many controllers
restart the whole gang, so the room that its other members leave meanwhile is kept as well.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from moorage.containment import Source, Subject, report
from moorage.ledger.amounts import Amounts
from moorage.ledger.claims import ALWAYS, Claim, Owner
from moorage.ledger.ledger import Change, Ledger, Transaction
from moorage.ledger.tally import micro_gpus
from moorage.placement.engine.engine import Engine
from moorage.placement.framework.pipeline import Pipeline
from moorage.placement.gangs.bounds import Anchors, to_join
from moorage.placement.gangs.gang import RunningMember
from moorage.placement.gangs.greedy import place
from moorage.placement.gangs.groups import ALONE, GangTerms, Path
from moorage.placement.gangs.tracker import GangTracker
from moorage.placement.model.placement import Placement
from moorage.placement.model.reserved_room import BackfillReservation, ReservedRoom
from moorage.placement.preemption.candidates import among, only
from moorage.placement.queue.backfill import BackfillReservations
from moorage.placement.queue.waiting import POD_GROUP, Waiting
from moorage.placement.reservations.owners import place_in_slots

# They are placed in one go, between two decisions.
_MOST_STAND_INS = 64


class Loss(NamedTuple):
    """The members that one gang lacks."""

    size: int
    """How many members it had, running or succeeded."""
    leaving: tuple[Waiting, ...]
    """The members that are sent away. Their replacements will be like them."""
    until: float
    outlasts_members: bool = True
    """Whether room is kept even when no member runs any more. A gang that is being deleted needs none."""


@dataclass
class _Kept:
    loss: Loss
    terms: GangTerms = ALONE
    members: tuple[RunningMember, ...] = ()
    paths: dict[str, Path] = field(default_factory=dict)
    """Of those that leave. These three are remembered, since they go with the gang's last member."""
    vacated: list[Claim] = field(default_factory=list)
    """The claims that its other members had."""
    stand_ins: list[Claim] = field(default_factory=list)
    is_short: bool = False
    """Whether a stand-in has found no room."""


class Replacements:
    def __init__(
        self, ledger: Ledger, engine: Engine, gangs: GangTracker, backfill: BackfillReservations
    ) -> None:
        self._ledger = ledger
        self._engine = engine
        self._gangs = gangs
        self._backfill = backfill
        self._kept: dict[str, _Kept] = {}
        self._changed: set[str] = set()

    @property
    def next_expiry(self) -> float:
        return min((kept.loss.until for kept in self._kept.values()), default=math.inf)

    def expect(self, key: str, loss: Loss | None) -> None:
        """Keep room for the gang, or with no loss stop doing so."""
        had_any = bool(self._kept)
        if loss is None:
            self._kept.pop(key, None)
            self._changed.discard(key)
            self._backfill.keep_for_gang(key, None)
        else:
            self._kept.setdefault(key, _Kept(loss)).loss = loss
            self._changed.add(key)
        # A fleet without faults pays for no listener.
        if self._kept and not had_any:
            self._ledger.listeners.append(self._note)
        elif had_any and not self._kept:
            self._ledger.listeners.remove(self._note)

    def catch_up(self) -> None:
        if not self._kept:
            return
        for key in [key for key, kept in self._kept.items() if kept.loss.until <= self._ledger.now]:
            self.expect(key, None)
        for key in sorted(self._changed):
            try:
                self._choose_room(key, self._kept[key])
            except Exception as error:
                report(Source.DECISION, Subject(POD_GROUP, key), error)
                self.expect(key, None)
        self._changed.clear()

    def _choose_room(self, key: str, kept: _Kept) -> None:
        ledger = self._ledger
        gang = self._gangs.get(key)
        members = {member: ledger.claims[member] for member in ledger.tally.gangs.get(key, ())}
        if gang and isinstance(gang.terms, GangTerms):
            kept.terms = gang.terms
            kept.members = gang.running_members(ledger, members.values()) or kept.members
            kept.paths |= {
                one.id: gang.positions[one.id].path for one in kept.loss.leaving if one.id in gang.positions
            }
        staying = members.keys() - {member.id for member in kept.loss.leaving}
        lacking = kept.loss.size - len(staying | (gang.succeeded if gang else set()))
        if lacking <= 0 or not (staying or kept.loss.outlasts_members):
            kept.vacated = []
            kept.stand_ins = []
            kept.is_short = False
            self._backfill.keep_for_gang(key, None)
            return

        like = kept.loss.leaving[0]
        holder = Waiting(
            f"replacement/{key}",
            Owner(POD_GROUP, like.owner.namespace, key.removeprefix(f"{like.owner.namespace}/")),
            like.request,
            like.priority,
            since=-math.inf,
            half_bound=bool(staying),
            members=(like.request,) * lacking,
        )
        kept.vacated = [claim for claim in kept.vacated if self._is_open(claim.host)][:lacking]
        # From here on it stands in the queue's order, and its stand-ins are bound as its members will be.
        reserved = self._backfill.reserved_from(holder, is_replacement=True)
        wanted = min(lacking - len(kept.vacated), _MOST_STAND_INS)
        kept.stand_ins = self._place_stand_ins(kept, wanted, reserved)
        kept.is_short = len(kept.stand_ins) < wanted
        self._backfill.keep_for_gang(key, (holder, self._reservation(holder, kept)))

    def _place_stand_ins(self, kept: _Kept, count: int, reserved: ReservedRoom) -> list[Claim]:
        """As many as fit, once the members that are leaving have gone."""
        trial = self._ledger.transaction()
        for member in kept.loss.leaving:
            trial.release(member.id)
        for claim in kept.vacated:
            trial.put(claim)
        earlier_hosts = [claim.host for claim in kept.stand_ins]
        claims = []
        for index, member in zip(range(count), itertools.cycle(kept.loss.leaving)):
            earlier_host = earlier_hosts[index] if index < len(earlier_hosts) else ""
            placement = self._place(trial, member, kept, reserved, earlier_host)
            if placement is None:
                break
            claims.append(placement.claim(f"stand-in/{index}", member.owner, member.priority))
            trial.put(claims[-1])
        return claims

    def _place(
        self, trial: Transaction, member: Waiting, kept: _Kept, reserved: ReservedRoom, earlier_host: str
    ) -> Placement | None:
        engine = self._engine
        anchors = Anchors(kept.terms, kept.members)
        request = to_join(member.request, kept.paths.get(member.id, ()), kept.terms, anchors, kept.members)
        in_slots = place_in_slots(engine, trial, request, reserved=reserved)
        if in_slots and not in_slots.victims:
            return in_slots.placement
        regions = [only(engine, earlier_host)] if earlier_host else []
        outcome = place(engine, trial, request, reserved, regions=[*regions, *self._regions(kept)])
        return outcome if isinstance(outcome, Placement) else None

    def _regions(self, kept: _Kept) -> Iterator[Pipeline]:
        """The domains that the gang is in, narrowest first."""
        rows = [
            host_state.row for one in kept.members if (host_state := self._ledger.host_state(one.host.name))
        ]
        levels = kept.terms.levels
        for depth in reversed(range(len(levels))):
            codes = self._engine.listers.columns.paths(self._ledger, levels[: depth + 1]).codes
            yield among(self._engine, np.isin(codes, codes[rows]) & (codes != 0))

    def _reservation(self, holder: Waiting, kept: _Kept) -> BackfillReservation:
        amounts: dict[str, Amounts] = {}
        gpus = 0
        for claim in (*kept.vacated, *kept.stand_ins):
            host_state = self._ledger.host_state(claim.host)
            # Nobody else can take what is inside the team's own slots.
            if host_state and not claim.parent:
                amounts.setdefault(claim.host, Amounts()).add(claim.amounts)
                gpus += sum(micro for _, micro in micro_gpus(host_state.host, claim.amounts))
        team = self._ledger.teams.find(holder.owner.namespace) or ""
        return BackfillReservation(amounts, math.inf, team, gpus)

    def _is_open(self, host: str) -> bool:
        host_state = self._ledger.host_state(host)
        return host_state is not None and not host_state.block(ALWAYS, self._ledger.now, wants_cards=True)

    def _note(self, change: Change) -> None:
        if not change.host:
            return
        claim = change.new or change.old
        own_gang = claim.pod_info.gang if claim and claim.running and claim.pod_info else ""
        for key, kept in self._kept.items():
            if key == own_gang and not (change.old and change.new):
                _follow_member(kept, change)
            elif not _could_alter(kept, change):
                continue
            self._changed.add(key)


def _follow_member(kept: _Kept, change: Change) -> None:
    if change.old is None:
        # A new member has taken its pick of the room, and stand-ins find what is left.
        kept.vacated = []
    elif all(member.id != change.old.id for member in kept.loss.leaving):
        kept.vacated.append(change.old)


def _could_alter(kept: _Kept, change: Change) -> bool:
    could_free_room = change.new is None
    return (kept.is_short and could_free_room) or any(claim.host == change.host for claim in kept.stand_ins)
