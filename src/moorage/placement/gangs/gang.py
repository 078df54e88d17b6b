"""Gangs: which waiting pods have to start at once.

Members that run or have succeeded count towards the minimum. While a gang is short, the members that it lacks
wait as one entry in the queue. Members above the minimum wait as ordinary pods.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from moorage.api.k8s.selectors import Requirement
from moorage.ledger.claims import Claim, Owner
from moorage.ledger.ledger import Ledger
from moorage.placement.model.reasons import Reason, Refusal, refusal
from moorage.placement.model.requests import Request
from moorage.placement.packing.shapes import shape_of
from moorage.placement.queue.waiting import POD_GROUP, Waiting

MOST_MEMBERS = 8192
ENTRY = "gang/"
"""Before a gang's key, in the id of its entry in the queue."""


class GangTerms(NamedTuple):
    """What a group asks for."""

    minimum: int
    roles: tuple[tuple[str, int], ...] = ()
    required_topology: str = ""
    preferred_topology: str = ""
    resources: tuple[tuple[str, int], ...] = ()
    """What the fleet must have free for the gang to start, its members' own requests included."""


class PodSet(NamedTuple):
    """What has to be placed at once. A pod alone is a pod set too."""

    choices: tuple[tuple[Waiting, ...], ...]
    """Any one of these sets will do. Each has its largest member first."""
    terms: GangTerms = GangTerms(1)
    domain: str | None = None
    """The value of the topology label where the gang's running members are."""


@dataclass(eq=False)
class Gang:
    key: str
    terms: GangTerms | Refusal | None = None
    """A refusal if its group is missing or cannot be honoured."""
    waiting: dict[str, Waiting] = field(default_factory=dict)
    settled: dict[str, str] = field(default_factory=dict)
    """The role of each member that is bound or has succeeded, by id."""
    succeeded: set[str] = field(default_factory=set)
    pod_set: PodSet | None = None
    told: dict[str, str] = field(default_factory=dict)
    """What each waiting member was last told."""

    @property
    def entry_id(self) -> str:
        return ENTRY + self.key

    def running(self, ledger: Ledger) -> list[Claim]:
        claims = (ledger.claims[member] for member in ledger.tally.gangs.get(self.key, ()))
        return [claim for claim in claims if claim.pod_info and not claim.pod_info.terminating]

    def find_pod_set(self, ledger: Ledger) -> PodSet | Refusal:
        """A pod set with no choices means that the gang lacks nobody."""
        terms = self.terms or refusal(Reason.GANG_MISSING, f"there is no PodGroup {self.key}")
        if isinstance(terms, Refusal):
            return terms
        running = self.running(ledger)
        present = {claim.id for claim in running} | self.succeeded
        by_role = Counter(dict(terms.roles)) - Counter(self.settled.get(member, "") for member in present)
        lacking = max(terms.minimum - len(present), by_role.total())
        domain = domain_of(ledger, terms, running)
        if lacking <= 0:
            return PodSet((), terms, domain)
        oldest = sorted(self.waiting.values(), key=lambda member: (member.since, member.owner.name))
        for role in by_role - Counter(member.role for member in oldest):
            wanted = f"{dict(terms.roles)[role]} members in the role {role}"
            return refusal(Reason.GANG_INCOMPLETE, f"gang {self.key} needs {wanted}, and has fewer so far")
        if len(oldest) < lacking:
            problem = f"gang {self.key} needs {terms.minimum} members, and has fewer so far"
            return refusal(Reason.GANG_INCOMPLETE, problem)
        orders = (oldest, sorted(oldest, key=_size))
        choices = {frozenset(picked := _pick(order, by_role, lacking)): picked for order in orders}
        return PodSet(tuple(choices.values()), terms, domain)

    def entry(self, pod_set: PodSet, *, half_bound: bool) -> Waiting:
        members = pod_set.choices[0]
        namespace = members[0].owner.namespace
        return Waiting(
            self.entry_id,
            Owner(POD_GROUP, namespace, self.key.removeprefix(f"{namespace}/")),
            members[0].request,
            min(member.priority for member in members),
            # Ages are in whole seconds. Within one the gang goes first, for whoever rebuilds the queue.
            math.nextafter(min(member.since for member in members), -math.inf),
            preempts=all(member.preempts for member in members),
            nominated=next((member.nominated for member in members if member.nominated), ""),
            half_bound=half_bound,
            reclaims=all(member.reclaims for member in members),
            members=tuple(member.request for member in pod_set.choices[-1]),
        )


def minimum_of(gang: Gang | None) -> float:
    """How many running members it cannot do without. A gang of which nothing is known needs them all."""
    if gang is None or not isinstance(gang.terms, GangTerms) or gang.terms.roles:
        return math.inf
    return gang.terms.minimum - len(gang.succeeded)


def in_domain(request: Request, label: str, value: str | None) -> Request:
    """With no value, any node that has the label will do."""
    within = Requirement(label, "Exists") if value is None else Requirement(label, "In", (value,))
    return msgspec.structs.replace(request, node_selector=(*request.node_selector, within))


def _size(member: Waiting) -> tuple[int, int, int, int]:
    shape = shape_of(member.request)
    return (
        shape.demand.card_request.count,
        shape.demand.card_request.memory_mib or 2**40,
        shape.cpu,
        shape.memory,
    )


def _pick(order: list[Waiting], by_role: Counter[str], count: int) -> tuple[Waiting, ...]:
    left, for_roles, others = by_role.copy(), list[Waiting](), list[Waiting]()
    for member in order:
        left[member.role] -= 1
        (for_roles if left[member.role] >= 0 else others).append(member)
    return tuple(sorted([*for_roles, *others][:count], key=_size, reverse=True))


def domain_of(ledger: Ledger, terms: GangTerms, running: list[Claim]) -> str | None:
    label = terms.required_topology or terms.preferred_topology
    hosts = (host_state.host for claim in running if label and (host_state := ledger.host_state(claim.host)))
    values = Counter(host.labels[label] for host in hosts if label in host.labels)
    return min(values, key=lambda value: (-values[value], value), default=None)
