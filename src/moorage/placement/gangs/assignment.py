"""Places all of a pod set in one transaction, or none of it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from moorage.ledger.allowances import summed
from moorage.ledger.claims import Claim
from moorage.ledger.ledger import Ledger, StalePlanError, Transaction
from moorage.ledger.tally import by_model
from moorage.placement.engine.engine import Engine
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.gangs.gang import PodSet
from moorage.placement.gangs.greedy import Greedy, MemberPlacer, as_borrower
from moorage.placement.gangs.groups import all_groups
from moorage.placement.gangs.layout import Layout, as_parts
from moorage.placement.gangs.ranks import in_rank_order
from moorage.placement.gangs.room import AnyView, Room, batches_of
from moorage.placement.gangs.scopes import Scope, as_written, model_choices
from moorage.placement.gangs.search import Search, SearchBudget, could_search_help
from moorage.placement.model.pausable import Steps
from moorage.placement.model.reasons import Refusal
from moorage.placement.model.requests import Request
from moorage.placement.model.reserved_room import ReservedRoom
from moorage.placement.model.topology import above_nodes
from moorage.placement.packing.table import CapacityView
from moorage.placement.plugins.pod_affinity import concerns
from moorage.placement.plugins.team_limits import must_stay_in_quota
from moorage.placement.preemption import limit_victims
from moorage.placement.preemption.evictions import EvictionRule, Grounds
from moorage.placement.preemption.host_victims import VictimRule
from moorage.placement.preemption.nominations import MemberFit, Nomination
from moorage.placement.preemption.victim_search import VictimSearch
from moorage.placement.queue.equivalence import Equivalence
from moorage.placement.queue.waiting import Waiting
from moorage.placement.teams.charges import charges_by_model

_PREFERRED_DOMAINS_TRIED = 3


class Assignment(NamedTuple):
    trial: Transaction
    """Has the members' room taken, and their victims released."""
    member_fits: list[MemberFit]
    grounds: Grounds = Grounds.PRIORITY

    @property
    def victims(self) -> list[Claim]:
        return [victim for member_fit in self.member_fits for victim in member_fit.candidate.victims]


class Assigner:
    """Serves one plan. `before` is the nomination that the work has already, whose room it may use."""

    def __init__(
        self,
        ledger: Ledger,
        engine: Engine,
        victim_search: VictimSearch,
        pod_set: PodSet,
        reserved: ReservedRoom,
        before: Nomination | None,
    ) -> None:
        self._ledger = ledger
        self._engine = engine
        self._victim_search = victim_search
        self._equivalence = Equivalence(ledger, engine)
        self._before = before
        self.pod_set = pod_set
        self.reserved = reserved
        self.nominated_nodes: Mapping[str, str] = before.hosts if before else {}
        self.trial: Transaction | None = None
        """The one being filled now."""
        self.scarce = False
        """Whether pods behind it in the queue could take so many cards that it would not fit."""
        self.borrows_slots = False
        """Whether a member that fits nowhere else may go on to others' lent or future slots."""
        self.insists = False
        """Whether the gang's preferred level counts as required."""
        self.budget = SearchBudget.for_members(len(pod_set.choices[0]))
        self._usable_rows: list[int] | None = None

    def usable_rows(self) -> list[int]:
        """The hosts that a member could use if they were empty. Pods elsewhere do not compete with it."""
        if self._usable_rows is None:
            room = self.room(CapacityView.EMPTY)
            batches = batches_of(member.request for choice in self.pod_set.choices for member in choice)
            self._usable_rows = np.flatnonzero(sum(room.most(batch.request) for batch in batches)).tolist()
        return self._usable_rows

    def room(self, capacity_view: AnyView) -> Room:
        return Room(
            self._engine, self._new_trial() if self._before else self._ledger, self.reserved, capacity_view
        )

    def layout(self, room: Room, scope: Scope) -> Layout:
        return Layout(room, self.pod_set, scope.requests, self.nominated_nodes)

    def scopes(self, members: Sequence[Waiting], capacity_view: AnyView) -> Iterator[Scope]:
        """Where the members might all fit, judged by arrays alone, in the order to try.

        With no capacity view the fleet is taken as it is. With one, room has to be made.
        """
        room = self.room(capacity_view)
        whole = self._as_written(members)
        times_over = min(
            room.most(one.request).sum() / one.size for one in batches_of(whole.requests.values())
        )
        root = self.pod_set.terms.root
        if capacity_view is None:
            needs_a_domain = any(group.required for group in all_groups(root))
            has_own_room = self._before is not None or room.has_slots(members[0].request)
            self.scarce = (times_over < 2 or needs_a_domain) and not has_own_room
        if times_over < 1:
            return
        for scope in model_choices(room, self.pod_set, whole):
            yield from self._in_domains(room, members, scope)

    def assign(
        self,
        members: Sequence[Waiting],
        scope: Scope | None = None,
        rule: VictimRule | None = None,
        capacity_view: AnyView = None,
        start: float = -math.inf,
        *,
        pinned: bool = False,
    ) -> Steps[Assignment | Refusal]:
        """Each member takes its best host in turn. `rule` says who may be displaced, within `capacity_view`.

        With `pinned`, each member may go only to its nominated host.
        """
        scope = scope or self._as_written(members)
        if start > -math.inf:
            scope = scope._replace(
                requests={id_: replace(one, start=start) for id_, one in scope.requests.items()}
            )
        trial = self.trial = self._new_trial()
        eviction = rule if isinstance(rule, EvictionRule) else None
        for_limits = self._release_for_limits(trial, members, eviction) if eviction else []
        room = Room(self._engine, trial, self.reserved, capacity_view)
        placer = MemberPlacer(
            room, self._victim_search, rule, self.nominated_nodes, pinned, self.borrows_slots
        )
        layout = self.layout(room, scope) if self.pod_set.terms.levels and not pinned else None
        greedy = Greedy(placer, self.pod_set, scope, layout)
        try:
            refusal = yield from greedy.place_all(members)
        finally:
            self._end_trial(members)
        if refusal:
            return refusal
        if eviction and for_limits:
            self._add_victims_of_limits(trial, greedy.member_fits, eviction, for_limits)
        member_fits = greedy.member_fits if pinned else self._ranked(greedy.member_fits)
        return Assignment(trial, member_fits, eviction.grounds if eviction else Grounds.PRIORITY)

    def could_search_help(self, members: Sequence[Waiting]) -> bool:
        return not self.budget.is_spent and could_search_help(self._equivalence, self.pod_set, members)

    def search(self, members: Sequence[Waiting], scope: Scope) -> Steps[Assignment | None]:
        """For members that `assign` could not fit on free room."""
        trial = self.trial = self._new_trial()
        room = Room(self._engine, trial, self.reserved)
        try:
            found = yield from Search(
                room, self._equivalence, self.pod_set, members, scope, self.budget
            ).run()
        finally:
            self._end_trial(members)
        return Assignment(trial, self._ranked(found)) if found else None

    def _as_written(self, members: Sequence[Waiting]) -> Scope:
        if self.borrows_slots:
            return Scope({member.id: as_borrower(member.request) for member in members})
        return as_written(members)

    def _in_domains(self, room: Room, members: Sequence[Waiting], scope: Scope) -> Iterator[Scope]:
        terms = self.pod_set.terms
        if not terms.levels:
            yield scope
            return
        layout = self.layout(room, scope)
        root = as_parts(self.pod_set, members)
        if level := terms.root.preferred if self.insists else terms.root.required:
            yield from (scope._replace(domain=domain) for domain in layout.domains(root, level))
            return
        if not layout.has_room_for_children(root):
            return
        # On free room the layout finds the fewest racks. Room that has to be made is compared rack by rack.
        preferred = terms.root.preferred or "".join(above_nodes(terms.levels)[-1:])
        if room.capacity_view is not None and preferred:
            domains = layout.domains(root, preferred, most=_PREFERRED_DOMAINS_TRIED)
            yield from (scope._replace(domain=domain) for domain in domains)
        yield scope

    def _ranked(self, member_fits: list[MemberFit]) -> list[MemberFit]:
        return (
            in_rank_order(self._equivalence, self.pod_set, member_fits)
            if len(member_fits) > 1
            else member_fits
        )

    def _new_trial(self) -> Transaction:
        trial = self._ledger.transaction()
        for hold in self._before.holds if self._before else ():
            trial.release(hold.id)
        return trial

    def _end_trial(self, members: Sequence[Waiting]) -> None:
        """The scheduler assumes the members' volumes for good once they are placed."""
        self.trial = None
        for member in members:
            self._engine.listers.storage.assumed.pop(member.id, None)

    def _release_for_limits(
        self, trial: Transaction, members: Sequence[Waiting], rule: EvictionRule
    ) -> list[Sequence[Claim]]:
        ledger = self._ledger
        team = ledger.teams.payer(members[0].owner.namespace)
        if not (rule.frees_limits and ledger.teams.restricts(team, ledger.now)):
            return []
        charges = charges_by_model((member.request for member in members), ledger.cards.by_type)
        return limit_victims.release_for_limits(self._cycle_state(trial, members[0]), team, charges, rule)

    def _add_victims_of_limits(
        self,
        trial: Transaction,
        member_fits: list[MemberFit],
        rule: EvictionRule,
        released: list[Sequence[Claim]],
    ) -> None:
        """Those that are needed become the first member's."""
        first, candidate = member_fits[0]
        placements = [member_fit.candidate.placement for member_fit in member_fits]
        outside = [one for one in placements if not one.parent or one.request.overflow]
        taken = summed(by_model(one.host, one.amounts) for one in outside)
        team = self._ledger.teams.payer(first.owner.namespace)
        needed = limit_victims.reprieve(self._cycle_state(trial, first), team, rule, released, taken)
        member_fits[0] = MemberFit(first, candidate._replace(victims=(*candidate.victims, *needed)))

    def _cycle_state(self, trial: Transaction, member: Waiting) -> CycleState:
        return self._engine.cycle_state(trial, member.request, reserved=self.reserved)


def check_undisturbed(
    engine: Engine, ledger: Ledger, assignment: Assignment, others: Sequence[Waiting]
) -> None:
    """Raise StalePlanError unless the assignment holds now. `others` were placed while it was being made.

    The transaction checks the hosts that it touched. Limits, quotas and affinity reach further.
    """
    assignment.trial.check()
    teams = ledger.teams
    namespace = assignment.member_fits[0].member.owner.namespace
    requests = {member_fit.member.request for member_fit in assignment.member_fits}
    line = teams.line_of(namespace)
    is_capped = (
        teams.restricts(teams.payer(namespace), ledger.now)
        or any(must_stay_in_quota(teams, request) for request in requests)
        or namespace in engine.listers.quotas.by_namespace
    )
    minding_others = {request for request in requests if _minds_other_pods(request)}
    for pod_info in {other.request.pod_info for other in others if other.request.pod_info}:
        shares_the_cap = is_capped and teams.line_of(pod_info.namespace)[-1:] == line[-1:]
        affected = requests if pod_info.repels else minding_others
        if shares_the_cap or any(
            concerns(pod_info, one, engine.listers.namespace_labels) for one in affected
        ):
            raise StalePlanError("a pod that matters to the plan was placed meanwhile")


def _minds_other_pods(request: Request) -> bool:
    pod_info = request.pod_info
    return bool(
        request.needs or request.spreads or (pod_info and (pod_info.repels or pod_info.volume_claims))
    )
