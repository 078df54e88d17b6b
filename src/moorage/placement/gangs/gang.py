"""Gangs: which waiting pods have to start at once.

While a gang is short, the members that it lacks wait as one entry in the queue. So do those of a whole group
that it could grow by. Other members above the minimum wait as ordinary pods.
"""

import itertools
import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from moorage.ledger.claims import Claim, Owner
from moorage.ledger.hosts import Host
from moorage.ledger.ledger import Ledger
from moorage.ledger.tally import by_model
from moorage.placement.gangs.groups import ALONE, GangTerms, Group, Path, Position, size_of
from moorage.placement.gangs.member_tree import MemberTree, Shortfall
from moorage.placement.model.reasons import Reason, Refusal, refusal
from moorage.placement.model.requests import Request
from moorage.placement.packing.shapes import shape_of
from moorage.placement.queue.waiting import POD_GROUP, Waiting

ENTRY = "gang/"
"""Before a gang's key, in the id of its entry in the queue."""

_MOST_GROWTH_CHOICES = 4


class RunningMember(NamedTuple):
    path: Path
    host: Host
    model: str
    """Of its cards. Empty unless they are of one."""
    cards: int


class PodSet(NamedTuple):
    """What has to be placed at once. A pod alone is a pod set too."""

    choices: tuple[tuple[Waiting, ...], ...]
    """Any one of these sets will do. Each has its largest member first."""
    terms: GangTerms = ALONE
    positions: Mapping[str, Position] = {}
    """By the id of the member."""
    running: tuple[RunningMember, ...] = ()

    def position(self, member: Waiting) -> Position:
        return self.positions.get(member.id) or Position()


class Needs(NamedTuple):
    """What becomes of a gang's waiting members."""

    pod_set: PodSet
    """With no choices, nobody has to start with anybody else."""
    is_short: bool = False
    alone: tuple[Waiting, ...] = ()
    """Those that can join one by one."""


@dataclass(eq=False)
class Gang:
    key: str
    terms: GangTerms | Refusal | None = None
    """A refusal if its group is missing or cannot be honoured."""
    waiting: dict[str, Waiting] = field(default_factory=dict)
    positions: dict[str, Position] = field(default_factory=dict)
    """Of each member that exists, by id."""
    succeeded: set[str] = field(default_factory=set)
    stand_ins: dict[str, Waiting] = field(default_factory=dict)
    """For the members that are made only once others have started."""
    pod_set: PodSet | None = None
    told: dict[str, str] = field(default_factory=dict)
    """What each waiting member was last told."""

    @property
    def entry_id(self) -> str:
        return ENTRY + self.key

    def define(self, terms: GangTerms | Refusal | None) -> None:
        self.terms = terms
        for stand_in in self.stand_ins:
            del self.positions[stand_in]
        self.stand_ins = {}
        for group in terms.root.children if isinstance(terms, GangTerms) else ():
            if group.stand_in and group.stand_in.pod_info:
                pod_info = replace(group.stand_in.pod_info, gang=self.key)
                self._add_stand_ins(group, replace(group.stand_in, pod_info=pod_info))

    def running(self, ledger: Ledger) -> list[Claim]:
        claims = (ledger.claims[member] for member in sorted(ledger.tally.gangs.get(self.key, ())))
        return [claim for claim in claims if claim.pod_info and not claim.pod_info.terminating]

    def lacking(self, present: Iterable[str]) -> int:
        """How many members it is short of, with these and those that have succeeded."""
        if not isinstance(self.terms, GangTerms):
            return 0
        return MemberTree.of(
            self.terms.root, self.positions, {*present, *self.succeeded}, self.waiting
        ).lacking()

    def spares(self, running: Iterable[str]) -> Mapping[str, list[str]] | None:
        """The members that it can do without, each with those that would go too.

        None if it has no groups, so that any member will do for any other.
        """
        if not (isinstance(self.terms, GangTerms) and self.terms.root.children) or self.terms.goes_whole:
            return None
        in_order = sorted(running, key=lambda member: (self._rank(member), member))
        return MemberTree.of(self.terms.root, self.positions, self.succeeded, in_order).spares()

    def find_needs(self, ledger: Ledger) -> Needs | Refusal:
        terms = self.terms or refusal(Reason.GANG_MISSING, f"there is no PodGroup {self.key}")
        if isinstance(terms, Refusal):
            return terms
        running = self.running(ledger)
        present = {claim.id for claim in running} | self.succeeded
        if len(present) + len(self.waiting) < terms.root.minimum:
            return self._incomplete(Shortfall((), terms.root.minimum))

        by_rank = sorted(
            self.waiting.values(), key=lambda one: (self._rank(one.id), one.since, one.owner.name)
        )
        tree = MemberTree.of(terms.root, self.positions, present, (one.id for one in by_rank))
        is_short = tree.lacking() > 0
        alone: tuple[Waiting, ...] = ()
        if is_short:
            smallest = (one.id for one in sorted(by_rank, key=_size))
            choices = self._to_satisfy(tree, MemberTree.of(terms.root, self.positions, present, smallest))
            if isinstance(choices, Shortfall):
                return self._incomplete(choices)
        else:
            growth = list(tree.next_growth())
            alone = tuple(self.waiting[unit.members[0]] for unit in growth if not unit.opens)
            choices = list(
                itertools.islice((unit.members for unit in growth if unit.opens), _MOST_GROWTH_CHOICES)
            )

        members = self.waiting | self.stand_ins
        pod_set = PodSet(
            tuple(tuple(sorted(map(members.__getitem__, one), key=_size, reverse=True)) for one in choices),
            terms,
            {member: self.positions.get(member, Position()) for member in members},
            self.running_members(ledger, running),
        )
        return Needs(pod_set, is_short, alone)

    def running_members(self, ledger: Ledger, claims: Iterable[Claim]) -> tuple[RunningMember, ...]:
        found = []
        for claim in claims:
            if host_state := ledger.host_state(claim.host):
                models = by_model(host_state.host, claim.amounts)
                model = next(iter(models)) if len(models) == 1 else ""
                path = self.positions.get(claim.id, Position()).path
                found.append(RunningMember(path, host_state.host, model, claim.amounts.card_count))
        return tuple(found)

    def entry(self, pod_set: PodSet, *, half_bound: bool) -> Waiting:
        members = [member for member in pod_set.choices[0] if not member.is_stand_in]
        namespace = members[0].owner.namespace
        priority = min(member.priority for member in members)
        for stand_in in self.stand_ins.values():
            stand_in.priority = priority
        return Waiting(
            self.entry_id,
            Owner(POD_GROUP, namespace, self.key.removeprefix(f"{namespace}/")),
            pod_set.choices[0][0].request,
            priority,
            # Ages are in whole seconds. Within one the gang goes first, for whoever rebuilds the queue.
            math.nextafter(min(member.since for member in members), -math.inf),
            preempts=all(member.preempts for member in members),
            nominated=next((member.nominated for member in members if member.nominated), ""),
            half_bound=half_bound,
            reclaims=all(member.reclaims for member in members),
            members=tuple(member.request for member in pod_set.choices[-1]),
        )

    def members_to_come(self, running: Iterable[Claim]) -> list[Waiting]:
        """The stand-ins of the groups that have yet to start."""
        started = {
            self.positions.get(member, Position()).path[:1]
            for member in (*(claim.id for claim in running), *self.succeeded)
        }
        return [one for one in self.stand_ins.values() if self.positions[one.id].path not in started]

    def _stand_ins_of(self, groups: Container[str]) -> list[str]:
        return [member for member in self.stand_ins if self.positions[member].path[0] in groups]

    def _add_stand_ins(self, group: Group, request: Request) -> None:
        for index in range(group.minimum):
            owner = Owner("Pod", self.key.partition("/")[0], f"({group.name} {index + 1}, yet to be made)")
            member = Waiting(f"stand-in/{self.key}/{group.name}/{index}", owner, request, is_stand_in=True)
            self.stand_ins[member.id] = member
            self.positions[member.id] = Position((group.name,), (1, index))

    def _to_satisfy(self, *trees: MemberTree) -> list[list[str]] | Shortfall:
        """One choice from each tree, where they differ."""
        choices: dict[frozenset[str], list[str]] = {}
        for tree in trees:
            picked = tree.pick(with_stand_ins=True)
            if isinstance(picked, Shortfall):
                return picked
            if not picked:
                return Shortfall((), size_of(tree.group))
            picked += self._stand_ins_of(
                {name for name, child in tree.children.items() if child.awaits_stand_ins}
            )
            choices.setdefault(frozenset(picked), picked)
        return list(choices.values())

    def _incomplete(self, shortfall: Shortfall) -> Refusal:
        where = f" in its group {'/'.join(shortfall.path)}" if shortfall.path else ""
        problem = f"gang {self.key} needs {shortfall.needed} members{where}, and has fewer so far"
        return refusal(Reason.GANG_INCOMPLETE, problem)

    def _rank(self, member_id: str) -> tuple[int | str, ...]:
        return self.positions.get(member_id, Position()).rank


def minimum_of(gang: Gang | None) -> float:
    """How many running members it cannot do without. A gang of which nothing is known needs them all."""
    if gang is None or not isinstance(gang.terms, GangTerms) or gang.terms.goes_whole:
        return math.inf
    return size_of(gang.terms.root) - len(gang.succeeded)


def _size(member: Waiting) -> tuple[int, int, int, int]:
    shape = shape_of(member.request)
    return (
        shape.demand.card_request.count,
        shape.demand.card_request.memory_mib or 2**40,
        shape.cpu,
        shape.memory,
    )
