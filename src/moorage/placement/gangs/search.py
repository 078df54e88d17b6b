"""Backtracking, for a gang whose members did not all fit when each simply took its best host.

Members that differ, or that have rules about each other, can take each other's only room. The search tries
other hosts, other cards and, where it matters, another order. It never visits one arrangement twice, and
tries one host for all that are the same. It evicts nobody, and gives up after so many tries.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from moorage.api.k8s.nodes import HOSTNAME
from moorage.ledger.claims import TermKind
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import Transaction
from moorage.placement.gangs.bounds import Anchors
from moorage.placement.gangs.gang import PodSet
from moorage.placement.gangs.groups import all_groups, groups_along
from moorage.placement.gangs.likeness import alike, hard_terms
from moorage.placement.gangs.room import Room
from moorage.placement.gangs.scopes import Scope
from moorage.placement.model.columns import Counts
from moorage.placement.model.pausable import Steps
from moorage.placement.model.placement import Placement
from moorage.placement.model.requests import Request
from moorage.placement.model.topology import kept_within, selector_of
from moorage.placement.preemption.candidates import Candidate, among, only
from moorage.placement.preemption.nominations import MemberFit
from moorage.placement.queue.equivalence import Equivalence
from moorage.placement.queue.waiting import Waiting
from moorage.placement.reservations.owners import place_in_slots

_SMALL_GANG = 8
_TRIES_FOR_A_SMALL_GANG = 20_000
_TRIES = 2_000
_TRIES_FOR_EACH_MEMBER = 4
_MOST_CARD_SETS = 256
_HOSTS_IN_A_STEP = 128


@dataclass
class SearchBudget:
    """For all the searches of one plan."""

    limit: int
    used: int = 0

    @classmethod
    def for_members(cls, count: int) -> "SearchBudget":
        return cls(
            _TRIES_FOR_A_SMALL_GANG if count <= _SMALL_GANG else _TRIES + _TRIES_FOR_EACH_MEMBER * count
        )

    @property
    def is_spent(self) -> bool:
        return self.used >= self.limit


def could_search_help(equivalence: Equivalence, pod_set: PodSet, members: Sequence[Waiting]) -> bool:
    """False if any member does as well on any host, so that no order of choices could fit more of them."""
    if len(members) < 2:
        return False
    if len(alike(equivalence, members)) > 1:
        return True
    request = members[0].request
    # The first member's host decides where all the others can go.
    has_binding_rules = bool(request.needs) or len(hard_terms(request)) > 1
    shares_several_cards = any(one.count > 1 and one.memory_mib for one in request.card_requests)
    return has_binding_rules or shares_several_cards or _has_uneven_groups(pod_set, members)


def _has_uneven_groups(pod_set: PodSet, members: Sequence[Waiting]) -> bool:
    """Whether groups that each need a domain could take each other's. Equal slices cannot."""
    if not any(group.required for child in pod_set.terms.root.children for group in all_groups(child)):
        return False
    sizes = Counter(pod_set.position(member).path for member in members)
    parents = {path[:-1] for path in sizes}
    return bool(pod_set.running) or len(parents) > 1 or len(set(sizes.values())) > 1


class Search:
    def __init__(
        self,
        room: Room,
        equivalence: Equivalence,
        pod_set: PodSet,
        members: Sequence[Waiting],
        scope: Scope,
        budget: SearchBudget,
    ) -> None:
        """The view of `room` is the transaction to fill."""
        assert isinstance(room.view, Transaction)
        self._room = room
        self._trial = room.view
        self._engine = room.engine
        self._pod_set = pod_set
        self._scope = scope
        self._budget = budget
        self._anchors = Anchors(pod_set.terms, pod_set.running)
        bound_by = {member.id: self._required_groups(member) for member in members}
        self._left = alike(equivalence, members, bound_by)
        """The members that have no place yet, in classes."""
        self._left.sort(key=lambda same: np.count_nonzero(room.most(scope.requests[same[0].id])))
        self._order_matters = any(one.request.needs or one.request.spreads for one in members)
        self._placed: list[tuple[int, Waiting, Placement]] = []
        self._host_classes = np.zeros(0, np.int64)
        """By row, a number that hosts share if no member could tell them apart."""

    def run(self) -> Steps[list[MemberFit] | None]:
        """If it finds a place for all, they are in the transaction."""
        yield from self._classify_hosts()
        # A large gang could spend all its tries behind one bad first choice, so that is varied first.
        for is_thorough in (False, True):
            if (yield from self._explore(is_thorough=is_thorough)):
                return [MemberFit(member, Candidate(placement)) for _, member, placement in self._placed]
        return None

    def _explore(self, *, is_thorough: bool) -> Steps[bool]:
        give_up_at = self._budget.limit if is_thorough else (self._budget.used + self._budget.limit) // 2
        seen: set[int] = set()
        arrangements = [0]
        stack = [self._options()]
        while stack and self._budget.used < give_up_at:
            yield
            option = next(stack[-1], None)
            if option is None:
                stack.pop()
                arrangements.pop()
                if self._placed:
                    self._take_back()
                continue
            index, placement = option
            # A sum, so that the order in which the members came does not count.
            arrangement = arrangements[-1] + hash(str((index, placement.host.name, placement.grants)))
            if arrangement in seen:
                continue
            seen.add(arrangement)
            self._put(index, placement)
            if not any(self._left):
                return True
            arrangements.append(arrangement)
            stack.append(self._options() if is_thorough else itertools.islice(self._options(), 1))
        while self._placed:
            self._take_back()
        return False

    def _put(self, index: int, placement: Placement) -> None:
        member = self._left[index].pop()
        self._placed.append((index, member, placement))
        self._trial.put(placement.claim(member.id, member.owner, member.priority))
        self._anchors.count(self._pod_set.position(member).path, placement.host, 1)
        self._engine.listers.storage.assume(member.id, member.request, placement.host)

    def _take_back(self) -> None:
        index, member, placement = self._placed.pop()
        self._left[index].append(member)
        self._trial.release(member.id)
        self._anchors.count(self._pod_set.position(member).path, placement.host, -1)
        self._engine.listers.storage.assumed.pop(member.id, None)

    def _options(self) -> Iterator[tuple[int, Placement]]:
        """The next member's class, and a place for it. Each is worked out when the search comes back here."""
        requests = {index: self._request(same[-1]) for index, same in enumerate(self._left) if same}
        self._budget.used += len(requests) // 4
        if any(
            self._room.most(request).sum() < len(self._left[index]) for index, request in requests.items()
        ):
            return
        for index in list(requests)[: None if self._order_matters else 1]:
            for placement in self._places(requests[index]):
                yield index, placement

    def _request(self, member: Waiting) -> Request:
        within = selector_of(self._scope.domain) + self._anchors.within(self._pod_set.position(member).path)
        return kept_within(self._scope.requests[member.id], within)

    def _places(self, request: Request) -> Iterator[Placement]:
        engine = self._engine
        in_slots = place_in_slots(engine, self._trial, request, reserved=self._room.reserved)
        if in_slots and not in_slots.victims:
            yield in_slots.placement
        untried = np.ones(len(self._host_classes), np.bool_)
        in_use = [self._row(placement) for _, _, placement in self._placed]
        classes = self._host_classes.copy()
        classes[in_use] = -1 - np.array(in_use, np.int64)
        while untried.any():
            self._budget.used += 1
            placement = engine.place(self._trial, request, among(engine, untried), self._room.reserved)
            if not isinstance(placement, Placement):
                return
            yield placement
            yield from self._on_other_cards(placement)
            untried &= classes != classes[self._row(placement)]

    def _on_other_cards(self, first: Placement) -> Iterator[Placement]:
        request = first.request
        host_state = self._trial.at(self._row(first))
        taken = first.amounts.cards.keys()
        if not taken or request.rules.use_ids or sum(map(len, self._left)) < 2:
            return
        states = _card_states(host_state, self._trial.now)
        tried = {tuple(sorted(states[card] for card in taken))}
        for cards in itertools.islice(itertools.combinations(states, len(taken)), _MOST_CARD_SETS):
            state = tuple(sorted(states[card] for card in cards))
            if state in tried:
                continue
            tried.add(state)
            self._budget.used += 1
            on_these = replace(request, rules=replace(request.rules, use_ids=cards))
            pipeline = only(self._engine, first.host.name)
            placement = self._engine.place(self._trial, on_these, pipeline, self._room.reserved)
            if isinstance(placement, Placement):
                yield placement._replace(request=request)

    def _row(self, placement: Placement) -> int:
        host_state = self._trial.host_state(placement.host.name)
        return host_state.row if host_state else 0

    def _required_groups(self, member: Waiting) -> Hashable:
        along = groups_along(self._pod_set.terms.root, self._pod_set.position(member).path)
        return tuple(path for path, group in along if group.required)

    def _classify_hosts(self) -> Steps[None]:
        requests = [self._request(same[0]) for same in self._left]
        copies: list[Counts] = [self._room.most(request) for request in requests]
        self._host_classes = np.arange(len(copies[0]))
        if any(one.devices or (one.pod_info and one.pod_info.volume_claims) for one in requests):
            return
        labels = self._labels_that_matter(requests)
        minds_pods = any(hard_terms(one) or (one.pod_info and one.pod_info.ports) for one in requests)
        kept = {host for one in self._room.reserved.backfill for host in one.amounts}
        first_row: dict[Hashable, int] = {}
        for count, row in enumerate(np.flatnonzero(sum(copies)).tolist(), 1):
            host_state = self._trial.at(row)
            host = host_state.host
            if not (host_state.has_holds or host.name in kept or (minds_pods and host_state.claims)):
                traits = (
                    tuple(int(one[row]) for one in copies),
                    tuple(host.labels.get(label) for label in labels),
                    str((host.resources, host_state.occupied(self._trial.now).resources, host.handover)),
                    tuple(sorted(_card_states(host_state, self._trial.now).values())),
                )
                self._host_classes[row] = first_row.setdefault(traits, row)
            if count % _HOSTS_IN_A_STEP == 0:
                yield

    def _labels_that_matter(self, requests: Sequence[Request]) -> list[str]:
        """A host's name tells it apart only by the pods on it."""
        required = [group.required for group in all_groups(self._pod_set.terms.root) if group.required]
        labels = set(self._pod_set.terms.levels if required else ())
        labels.update(term.topology_key for request in requests for term in hard_terms(request))
        namespace_labels = self._engine.listers.namespace_labels
        for pod_info in filter(None, (request.pod_info for request in requests)):
            others = self._trial.terms_about(TermKind.REPELS, pod_info, namespace_labels)
            labels.update(term.topology_key for term in others)
        return sorted(labels - {HOSTNAME})


def _card_states(host_state: HostState, now: float) -> dict[str, str]:
    """By id, all that a request can tell of each card."""
    uses = host_state.card_use(host_state.occupied(now))
    return {
        card.id: str((card.model, card.whole, card.healthy, card.cordoned, card.numa, use))
        for card, use in zip(host_state.host.cards, uses, strict=True)
    }
