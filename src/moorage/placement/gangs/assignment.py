"""Places all of a pod set in one transaction, or none of it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from moorage.ledger.allowances import summed
from moorage.ledger.claims import Claim
from moorage.ledger.hosts import Host
from moorage.ledger.ledger import Ledger, StalePlanError, Transaction
from moorage.ledger.tally import by_model
from moorage.placement.engine.engine import Engine, most_copies
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.gangs.gang import PodSet, in_domain
from moorage.placement.model.columns import Counts, Mask, Scores
from moorage.placement.model.pausable import Steps
from moorage.placement.model.placement import Placement
from moorage.placement.model.reasons import NOT_ABOUT_ROOM, Reason, Refusal
from moorage.placement.model.requests import Request
from moorage.placement.model.reserved_room import ReservedRoom
from moorage.placement.packing.shapes import shape_of
from moorage.placement.packing.table import AbovePriority, CapacityView
from moorage.placement.plugins.pod_affinity import concerns
from moorage.placement.plugins.recent_failures import hosts_to_avoid
from moorage.placement.plugins.slot_groups import slot_group_for
from moorage.placement.plugins.team_limits import must_stay_in_quota
from moorage.placement.preemption import limit_victims
from moorage.placement.preemption.candidates import Candidate, only
from moorage.placement.preemption.evictions import EvictionRule, Grounds
from moorage.placement.preemption.host_victims import VictimRule
from moorage.placement.preemption.nominations import MemberFit, Nomination
from moorage.placement.preemption.victim_search import VictimSearch
from moorage.placement.queue.waiting import Waiting
from moorage.placement.reservations.owners import place_in_slots
from moorage.placement.teams.charges import charges_by_model

TopologyDomain = tuple[str, str] | None
"""A node label and its value."""


class Assignment(NamedTuple):
    trial: Transaction
    """Has the members put, and their victims released."""
    member_fits: list[MemberFit]
    grounds: Grounds = Grounds.PRIORITY

    @property
    def victims(self) -> list[Claim]:
        return [victim for member_fit in self.member_fits for victim in member_fit.candidate.victims]


class _Batch(NamedTuple):
    """Members that are alike."""

    members: list[Waiting]
    copies: Counts
    """How many of them each host could take at most."""


class Assigner:
    """Serves one plan. `before` is the nomination that the work has already, whose room it may use."""

    def __init__(
        self,
        ledger: Ledger,
        engine: Engine,
        victim_search: VictimSearch,
        reserved: ReservedRoom,
        before: Nomination | None,
    ) -> None:
        self._ledger = ledger
        self._engine = engine
        self._victim_search = victim_search
        self._before = before
        self.reserved = reserved
        self.nominated_nodes: Mapping[str, str] = before.hosts if before else {}
        self.trial: Transaction | None = None
        """The one being filled now."""
        self.scarce = False
        """Whether pods behind it in the queue could take so many cards that it would not fit."""
        self.borrows_slots = False
        """Whether a member that fits nowhere else may go on to others' lent or future slots."""
        self._usable_rows: list[int] | None = None

    def usable_rows(self, members: Sequence[Waiting]) -> list[int]:
        """The hosts that a member could use if they were empty. Pods elsewhere do not compete with it."""
        if self._usable_rows is None:
            copies = sum(batch.copies for batch in self._batches(members, CapacityView.EMPTY))
            self._usable_rows = np.flatnonzero(copies).tolist()
        return self._usable_rows

    def domains(
        self, pod_set: PodSet, members: Sequence[Waiting], capacity_view: CapacityView | AbovePriority | None
    ) -> list[TopologyDomain]:
        """Where the members might all fit, judged by arrays alone, in the order to try.

        With no capacity view the fleet is taken as it is, and the tightest domain comes first. With one, room
        has to be made, and the domain that has the most already does.
        """
        terms = pod_set.terms
        # Room that is held for this very work looks taken.
        has_own_room = self._has_own_room(members)
        batches = list(self._batches(members, CapacityView.EMPTY if has_own_room else capacity_view))
        if capacity_view is None:
            is_tight = any(batch.copies.sum() < 2 * len(batch.members) for batch in batches)
            self.scarce = (is_tight or bool(terms.required_topology)) and not has_own_room
        if any(batch.copies.sum() < len(batch.members) for batch in batches):
            return []
        # A preference is not worth more victims, or a longer wait.
        if not terms.required_topology and (capacity_view or not terms.preferred_topology):
            return [None]
        ordered = self._ordered_domains(
            pod_set, members, batches, roomiest_first=bool(capacity_view) or has_own_room
        )
        return ordered if terms.required_topology else [*ordered, None]

    def assign(
        self,
        members: Sequence[Waiting],
        domain: TopologyDomain,
        rule: VictimRule | None = None,
        start: float = -math.inf,
        *,
        pinned: bool = False,
    ) -> Steps[Assignment | Refusal]:
        """`rule` says who may be displaced. With `pinned`, each member may go only to its nominated host."""
        trial = self._ledger.transaction()
        self.trial = trial
        if self._before:
            for hold in self._before.holds:
                trial.release(hold.id)
        eviction = rule if isinstance(rule, EvictionRule) else None
        for_limits = self._release_for_limits(trial, members, eviction) if eviction else []
        member_fits = []
        try:
            for member in members:
                request = in_domain(member.request, *domain) if domain else member.request
                if start > -math.inf:
                    request = msgspec.structs.replace(request, start=start)
                candidate = yield from self._candidate_for(trial, member, request, rule, pinned=pinned)
                if isinstance(candidate, Refusal):
                    return candidate
                if rule:
                    rule.count(candidate.victims)
                for victim in candidate.victims:
                    trial.release(victim.id)
                trial.put(candidate.placement.claim(member.id, member.owner, member.priority))
                member_fits.append(MemberFit(member, candidate))
                self._assume_volumes(member, candidate.placement.host)
                yield
        finally:
            self.trial = None
            for member_fit in member_fits:
                self._engine.listers.storage.assumed.pop(member_fit.member.id, None)
        if eviction is None:
            return Assignment(trial, member_fits)
        if for_limits:
            self._add_victims_of_limits(trial, member_fits, eviction, for_limits)
        return Assignment(trial, member_fits, eviction.grounds)

    def misfit(self, members: Sequence[Waiting]) -> Waiting | None:
        """A member that no host could take."""
        batches = self._batches(members, CapacityView.EMPTY)
        return next((batch.members[0] for batch in batches if not batch.copies.any()), None)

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

    def _has_own_room(self, members: Sequence[Waiting]) -> bool:
        ledger = self._ledger
        in_slots = (slot_group_for(ledger, member.request) in ledger.slot_groups for member in members)
        return self._before is not None or any(in_slots)

    def _nominated_node(self, member: Waiting) -> str:
        return self.nominated_nodes.get(member.id, member.nominated)

    def _ordered_domains(
        self, pod_set: PodSet, members: Sequence[Waiting], batches: list[_Batch], *, roomiest_first: bool
    ) -> list[TopologyDomain]:
        label = pod_set.terms.required_topology or pod_set.terms.preferred_topology
        domains = self._engine.listers.columns.domains(self._ledger, label)

        def by_domain(copies: Counts) -> Scores:
            return np.bincount(domains.codes, copies, len(domains.numbers)).astype(np.float64)

        def times_over_on(hosts: Mask | bool) -> Scores:
            each = [by_domain(batch.copies * hosts) / len(batch.members) for batch in batches]
            return np.asarray(np.min(each, axis=0))

        times_over = times_over_on(True)
        avoided = hosts_to_avoid(self._engine.cycle_state(self._ledger, members[0].request))
        needs_avoided = (times_over if avoided is None else times_over_on(~avoided)) < 1
        order = -by_domain(next(self._batches(members, None)).copies) if roomiest_first else times_over
        values = [
            value for value, code in domains.numbers.items() if value is not None and times_over[code] >= 1
        ]
        if pod_set.terms.required_topology and pod_set.domain is not None:
            values = [value for value in values if value == pod_set.domain]
        first = pod_set.domain or self._nominated_domain(members, label)

        def rank(value: str) -> tuple[bool, bool, float, str]:
            code = domains.numbers[value]
            return value != first, needs_avoided[code], order[code], value

        return [(label, value) for value in sorted(values, key=rank)]

    def _nominated_domain(self, members: Sequence[Waiting], label: str) -> str | None:
        for member in members:
            if host_state := self._ledger.host_state(self._nominated_node(member)):
                return host_state.host.labels.get(label)
        return None

    def _candidate_for(
        self, trial: Transaction, member: Waiting, request: Request, rule: VictimRule | None, *, pinned: bool
    ) -> Steps[Candidate | Refusal]:
        engine = self._engine
        nominated_node = self._nominated_node(member)
        has_slots = bool(self._ledger.slot_groups)
        if has_slots and (candidate := place_in_slots(engine, trial, request, nominated_node, self.reserved)):
            return candidate
        if pinned:
            outcome = engine.place(trial, request, only(engine, nominated_node), self.reserved)
        else:
            outcome = place(engine, trial, request, self.reserved, nominated_node)
        if isinstance(outcome, Refusal) and self.borrows_slots:
            outcome = place(engine, trial, as_borrower(request), self.reserved)
        if isinstance(outcome, Placement):
            return Candidate(outcome)
        if rule is None or Reason.QUOTA in outcome.reasons:
            return outcome
        search = self._victim_search
        candidate = None
        if has_slots and isinstance(rule, EvictionRule) and rule.reaches_into_slots:
            candidate = yield from search.find_in_slots(trial, request, rule)
        if candidate is None and outcome.reason not in NOT_ABOUT_ROOM:
            candidate = yield from search.find(trial, request, outcome, rule, self.reserved, nominated_node)
        return candidate or outcome

    def _assume_volumes(self, member: Waiting, host: Host) -> None:
        """Two members must not count on one volume.

        The scheduler assumes them for good once they are placed.
        """
        storage = self._engine.listers.storage
        if member.request.pod_info and member.request.pod_info.volume_claims:
            choices = storage.choose(storage.needs(member.request), host)
            storage.assumed[member.id] = (host.name, [] if isinstance(choices, str) else choices)

    def _batches(
        self, members: Sequence[Waiting], capacity_view: CapacityView | AbovePriority | None
    ) -> Iterator[_Batch]:
        ledger = self._ledger
        alike: dict[object, list[Waiting]] = {}
        for member in members:
            request = member.request
            rules = (request.tolerations, request.node_selector, request.node_affinity)
            alike.setdefault((shape_of(request), CapacityView.of(request, ledger.now), rules), []).append(
                member
            )
        for batch in alike.values():
            request = as_borrower(batch[0].request) if self.borrows_slots else batch[0].request
            cycle_state = self._engine.cycle_state(ledger, request, reserved=self.reserved)
            yield _Batch(batch, most_copies(cycle_state, capacity_view))


def as_borrower(request: Request) -> Request:
    """As if it were labelled preemptible."""
    return msgspec.structs.replace(request, evictable=True)


def place(
    engine: Engine,
    view: Ledger | Transaction,
    request: Request,
    reserved: ReservedRoom,
    nominated_node: str = "",
) -> Placement | Refusal:
    """On `nominated_node` if it fits there: that host was cleared for it, whoever has reserved it since."""
    if nominated_node:
        there = engine.place(view, request, only(engine, nominated_node), reserved._replace(backfill=()))
        if isinstance(there, Placement):
            return there
    return engine.place(view, request, reserved=reserved)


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
