"""The usual way to place a pod set: group by group, and each member on its best host."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace as with_fields
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from moorage.api.k8s.selectors import Selector
from moorage.ledger.ledger import LedgerView
from moorage.placement.engine.engine import Engine
from moorage.placement.framework.pipeline import Pipeline
from moorage.placement.gangs.gang import PodSet
from moorage.placement.gangs.layout import Layout, Part, as_parts
from moorage.placement.gangs.room import Room, batch_key, batches_of
from moorage.placement.gangs.scopes import Scope
from moorage.placement.model.columns import Mask
from moorage.placement.model.pausable import Steps
from moorage.placement.model.placement import Placement
from moorage.placement.model.reasons import NOT_ABOUT_ROOM, Reason, Refusal, refusal
from moorage.placement.model.requests import Request
from moorage.placement.model.reserved_room import ReservedRoom
from moorage.placement.model.topology import kept_within, selector_of
from moorage.placement.packing.table import CapacityView
from moorage.placement.preemption.candidates import Candidate, among, only
from moorage.placement.preemption.evictions import EvictionRule
from moorage.placement.preemption.host_victims import VictimRule
from moorage.placement.preemption.nominations import MemberFit
from moorage.placement.preemption.victim_search import VictimSearch
from moorage.placement.queue.waiting import Waiting
from moorage.placement.reservations.owners import place_in_slots

_MAY_NEED_OTHER_MEMBERS = frozenset({Reason.POD_AFFINITY, Reason.TOPOLOGY_SPREAD})
_MOST_PUT_OFF = 256


class MemberPlacer(NamedTuple):
    """Finds one member's room, in the view of `room`."""

    room: Room
    victim_search: VictimSearch
    rule: VictimRule | None
    nominated_nodes: Mapping[str, str]
    pinned: bool
    borrows_slots: bool

    def find(
        self, member: Waiting, request: Request, regions: Sequence[Pipeline]
    ) -> Steps[Candidate | Refusal]:
        """In order: its team's slots, its nominated host, the regions, free room, and room that is made."""
        engine, view, reserved, _ = self.room
        nominated = self.nominated_nodes.get(member.id, member.nominated)
        own = replace(request, evictable=member.request.evictable) if self.borrows_slots else request
        has_slots = bool(view.base.slot_groups)
        if has_slots and (candidate := place_in_slots(engine, view, own, nominated, reserved)):
            return candidate
        if self.pinned and nominated:
            outcome = engine.place(view, own, only(engine, nominated), reserved)
        else:
            outcome = place(engine, view, own, reserved, nominated, regions)
        if isinstance(outcome, Refusal) and self.borrows_slots:
            outcome = place(engine, view, request, reserved, regions=regions)
        if isinstance(outcome, Placement):
            return Candidate(outcome)

        rule = self.rule
        if rule is None or Reason.QUOTA in outcome.reasons:
            return outcome
        candidate = None
        if has_slots and isinstance(rule, EvictionRule) and rule.reaches_into_slots:
            candidate = yield from self.victim_search.find_in_slots(view, own, rule)
        if candidate is None and outcome.reason not in NOT_ABOUT_ROOM:
            candidate = yield from self.victim_search.find(view, own, outcome, rule, reserved, nominated)
        return candidate or outcome


class Greedy:
    """Without a layout, nothing is asked of the network."""

    def __init__(self, placer: MemberPlacer, pod_set: PodSet, scope: Scope, layout: Layout | None) -> None:
        self.member_fits: list[MemberFit] = []
        self._placer = placer
        self._room = placer.room
        self._pod_set = pod_set
        self._scope = scope
        self._layout = layout
        self._put_off: deque[tuple[Waiting, Selector, Sequence[Pipeline]]] = deque()
        """Members that may have to wait for others to be placed."""
        self._members: Sequence[Waiting] = ()

    def place_all(self, members: Sequence[Waiting]) -> Steps[Refusal | None]:
        self._members = members
        root = as_parts(self._pod_set, members) if self._layout else None
        root = root or Part(self._pod_set.terms.root, (), list(members), list(members))
        why = yield from self._place_part(root, selector_of(self._scope.domain), None, ())
        fruitless = 0
        while self._put_off and not why:
            turn = self._put_off.popleft()
            refused = yield from self._place(*turn)
            fruitless = fruitless + 1 if refused else 0
            if refused and fruitless > len(self._put_off):
                return refused
            if refused:
                self._put_off.append(turn)
        return why

    def _place_part(
        self, part: Part, within: Selector, region: Mask | None, regions: Sequence[Pipeline]
    ) -> Steps[Refusal | None]:
        layout = self._layout
        if layout and part.path and part.group.required:
            domains = layout.domains(part, part.group.required, within, region, most=1)
            if not domains:
                group = f"its group {'/'.join(part.path)} needs {len(part.members)} members"
                return refusal(Reason.OUTSIDE_DOMAIN, f"{group} in one {part.group.required}")
            within = tuple(dict.fromkeys(within + selector_of(domains[0])))
        if layout and (own_region := layout.region(part, within, region)) is not None:
            region = own_region
            regions = (among(self._room.engine, region), *regions)

        for child in sorted(part.children.values(), key=self._urgency):
            if why := (yield from self._place_part(child, within, region, regions)):
                return why
        for member in self._most_constrained_first(part.own):
            why = yield from self._place(member, within, (*self._near_followers(member), *regions))
            may_fit_later = (
                why and len(self._members) > 1 and not _MAY_NEED_OTHER_MEMBERS.isdisjoint(why.reasons)
            )
            if may_fit_later and len(self._put_off) < _MOST_PUT_OFF:
                self._put_off.append((member, within, regions))
            elif why:
                return why
        return None

    def _place(self, member: Waiting, within: Selector, regions: Sequence[Pipeline]) -> Steps[Refusal | None]:
        request = kept_within(self._scope.requests[member.id], within)
        candidate = yield from self._placer.find(member, request, regions)
        if isinstance(candidate, Refusal):
            if candidate.note or len(self._members) < 2:
                return candidate
            return with_fields(candidate, member=member.owner.name)
        trial = self._room.view
        if self._placer.rule:
            self._placer.rule.count(candidate.victims)
        for victim in candidate.victims:
            trial.release(victim.id)
        host = candidate.placement.host
        trial.put(candidate.placement.claim(member.id, member.owner, member.priority))
        self.member_fits.append(MemberFit(member, candidate))
        self._room.engine.listers.storage.assume(member.id, member.request, host)
        if self._layout and (host_state := trial.host_state(host.name)):
            self._layout.note_placed(host_state.row)
        yield
        return None

    def _urgency(self, part: Part) -> tuple[bool, int, tuple[int | str, ...]]:
        """A group that runs in part has no choice of domain, and a large one has little."""
        assert self._layout is not None
        return (
            not self._layout.is_running(part),
            -len(part.members),
            self._pod_set.position(part.members[0]).rank,
        )

    def _most_constrained_first(self, members: Sequence[Waiting]) -> Sequence[Waiting]:
        """A member that few nodes would take goes before those that could take its room. Ties go by size."""
        requests = self._scope.requests
        batches = batches_of(requests[member.id] for member in members) if len(members) > 1 else ()
        if len(batches) < 2:
            return members
        empty_fleet = self._room._replace(capacity_view=CapacityView.EMPTY)
        hosts = {batch_key(one.request): np.count_nonzero(empty_fleet.most(one.request)) for one in batches}
        return sorted(members, key=lambda member: hosts[batch_key(requests[member.id])])

    def _near_followers(self, member: Waiting) -> Sequence[Pipeline]:
        """A launcher that others must be near goes where there is most room for them."""
        pod_info = member.request.pod_info
        if member.request.card_requests or pod_info is None or len(self._members) > _MOST_PUT_OFF:
            return ()
        labels = self._room.engine.listers.namespace_labels
        for other in self._members:
            if other is not member and any(term.selects(pod_info, labels) for term in other.request.needs):
                copies = self._room.most(self._scope.requests[other.id])
                return (among(self._room.engine, copies == copies.max()),)
        return ()


def as_borrower(request: Request) -> Request:
    """As if it were labelled preemptible."""
    return replace(request, evictable=True)


def place(
    engine: Engine,
    view: LedgerView,
    request: Request,
    reserved: ReservedRoom,
    nominated_node: str = "",
    regions: Sequence[Pipeline] = (),
) -> Placement | Refusal:
    """On `nominated_node` if it fits there: that host was cleared for it, whoever has reserved it since.

    Otherwise in the first of the regions that has room, or else anywhere.
    """
    if nominated_node:
        there = engine.place(view, request, only(engine, nominated_node), reserved._replace(backfill=()))
        if isinstance(there, Placement):
            return there
    for region in regions:
        there = engine.place(view, request, region, reserved)
        if isinstance(there, Placement):
            return there
    return engine.place(view, request, reserved=reserved)
