"""What every rule that evicts has in common. `priority` and `reclaim` say who may go, and at what cost.

A pod that is going anyway costs nothing. A gang gives up the members above its minimum before their equals
lose anything; after that it goes whole, or not at all. So do the pods that share a ResourceClaim's devices.
No plan asks for an eviction that a disruption budget would refuse.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from moorage.ledger.claims import Claim
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import Ledger, LedgerView
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.listers.disruptions import Disruptions
from moorage.placement.model.columns import Mask
from moorage.placement.preemption.host_victims import PossibleVictim, VictimSet
from moorage.placement.sources.pods import NOMINATION
from moorage.placement.teams.borrowers import GangMinimum

TIED_TO_NODE = 0.5
"""Added to the level of a pod that could run nowhere else, so that its equals go first."""
_SPARE = 0.25
"""Taken off the level of members that their gang can do without, so that they go before their equals."""
_SHARERS_OF = "sharers of "

GangSpares = Callable[[str, Iterable[str]], Mapping[str, list[str]] | None]
"""As `Gang.spares`, by the gang's key."""


class Grounds(Enum):
    """Why victims must go."""

    PRIORITY = auto()
    QUOTA = auto()
    SHARE = auto()


class EvictionContext(NamedTuple):
    ledger: Ledger
    disruptions: Disruptions
    doomed: Collection[str]
    """The pods that other plans evict."""
    minimum: GangMinimum
    spares: GangSpares = lambda *_: None


def inside_commitment(host_state: HostState, claim: Claim, now: float) -> bool:
    slot = host_state.claims.get(claim.parent or "")
    return slot is not None and slot.window.covers(now)


def is_guaranteed(ledger: Ledger, claim: Claim) -> bool:
    """Whether it is labelled not preemptible, and its team's quotas have room for all that are.

    The label can be added to a pod that borrows, so by itself it protects nothing.
    """
    if not (claim.pod_info and claim.pod_info.guaranteed):
        return False
    tree = ledger.teams.tree
    with_quota = [team for team in ledger.teams.line_of(claim.owner.namespace) if tree.quota(team).total]
    return bool(with_quota) and not any(
        tree.quota(team).borrowed(ledger.tally.guaranteed.of(team)) for team in with_quota
    )


def gang_of(claim: Claim) -> str:
    return claim.pod_info.gang if claim.pod_info else ""


class EvictionRule(ABC):
    """A VictimRule for one try of one plan."""

    grounds: Grounds
    highest_level = math.inf
    frees_limits = False
    """Whether it may evict to stay under a limit, and not only to make room."""
    reaches_into_slots = False

    def __init__(self, context: EvictionContext) -> None:
        self._context = context
        self._ledger = context.ledger
        self._members: dict[str, list[Claim]] = {}
        self._whole: dict[str, tuple[float, int]] = {}
        self._spares: dict[str, Mapping[str, list[str]] | None] = {}
        self._spent: Counter[str] | None = None

    @property
    @abstractmethod
    def key(self) -> Hashable: ...

    @abstractmethod
    def widest(self) -> "EvictionRule": ...

    def namespace_states(self) -> Mapping[str, Hashable]:
        return {}

    def hosts(self, cycle_state: CycleState) -> Mask | None:
        return None

    def possible_victims(self, view: LedgerView, host_state: HostState) -> list[PossibleVictim]:
        found = []
        for claim in host_state.claims.values():
            if claim.pod_info is None or claim.stuck_from <= view.now:
                continue
            if claim.pod_info.terminating or (self._going(claim) and self._may_count_on(host_state, claim)):
                found.append(PossibleVictim(claim, -math.inf, 0, claim.id))
            elif self._may_go(host_state, claim):
                found.append(self._possible(view, claim))
        return found

    def widen(self, view: LedgerView, chosen: Sequence[PossibleVictim]) -> VictimSet | Claim:
        causes = {one.claim.id: one.claim for one in chosen if one.price}
        units: dict[str, list[Claim]] = {}
        going_too: set[str] = set()
        lost = Counter(map(gang_of, causes.values()))
        found = [(claim, *self._unit_of(view, claim, lost[gang_of(claim)])) for claim in causes.values()]
        # Larger units first, since they take the smaller ones of their gang with them.
        for claim, name, unit in sorted(found, key=lambda one: -len(one[2])):
            if claim.id in going_too:
                continue
            if len(unit) > 1 and not all(self._may_go_with_gang(view, member) for member in unit):
                return claim
            units[name] = unit
            going_too.update(member.id for member in unit)
            causes = {member.id: claim for member in unit} | causes
        victims = [victim for unit in units.values() for victim in unit]
        refused = self._first_to_spare(view, list(units.values()))
        refused = refused or self._context.disruptions.refused(victims, self._budgets_spent().copy())
        if refused:
            return causes[refused.id]
        going = (one.claim for one in chosen if not one.price)
        level = max((self._cost_of(name, unit)[0] for name, unit in units.items()), default=-math.inf)
        return VictimSet(level, sum(map(self._price, victims)), (*victims, *going))

    def count(self, victims: Iterable[Claim]) -> None:
        newly = (victim for victim in victims if not self._going(victim))
        self._context.disruptions.refused(newly, self._budgets_spent())
        self._members.clear()
        self._whole.clear()
        self._spares.clear()

    def cost(self, victims: Collection[Claim]) -> tuple[float, int]:
        """The level and the price of evicting them all."""
        return max(map(self._level, victims), default=-math.inf), sum(map(self._price, victims))

    def could_run_on(self, view: LedgerView, pods: Sequence[Claim]) -> bool:
        """For one pod, or some of one gang: whether the view has all that they cannot do without."""
        gang = gang_of(pods[0])
        members = self._ledger.tally.gangs.get(gang, ())
        present = [member for member in members if view.claim(member) and member not in self._context.doomed]
        return len(present) >= min(self._context.minimum(gang), len(members))

    @abstractmethod
    def _may_go(self, host_state: HostState, claim: Claim) -> bool: ...

    @abstractmethod
    def _level(self, claim: Claim) -> float: ...

    @abstractmethod
    def _price(self, claim: Claim) -> int: ...

    def _may_count_on(self, host_state: HostState, claim: Claim) -> bool:
        """For a nomination, or the victim of another plan."""
        return self._may_go(host_state, claim)

    def _may_go_with_gang(self, view: LedgerView, member: Claim) -> bool:
        host_state = view.host_state(member.host)
        return host_state is not None and self._may_go(host_state, member)

    def _first_to_spare(self, view: LedgerView, units: list[list[Claim]]) -> Claim | None:
        """A victim that could go alone, but not with the others. Each unit is a pod or a whole gang."""
        return None

    def _possible(self, view: LedgerView, claim: Claim) -> PossibleVictim:
        name, unit = self._unit_of(view, claim)
        return PossibleVictim(claim, *self._cost_of(name, unit), name)

    def _unit_of(self, view: LedgerView, claim: Claim, lost: int = 1) -> tuple[str, list[Claim]]:
        """All that goes if the claim does, and a name for that. `lost` counts its gang's members that go."""
        if not claim.sharers:
            return self._with_its_gang(view, claim, lost)
        sharers = [one for one in map(view.claim, claim.sharers) if one and not self._is_leaving(one)]
        pods = (claim, *sharers)
        units = (self._with_its_gang(view, pod, lost + len(sharers))[1] for pod in pods)
        return _SHARERS_OF + claim.id, list({one.id: one for unit in units for one in unit}.values())

    def _with_its_gang(self, view: LedgerView, claim: Claim, lost: int) -> tuple[str, list[Claim]]:
        gang = gang_of(claim)
        members = self._staying(view, gang) if gang else []
        if not members:
            return claim.id, [claim]
        if len(members) - lost < self._context.minimum(gang):
            return gang, members
        if gang not in self._spares:
            self._spares[gang] = self._context.spares(gang, (member.id for member in members))
        spares = self._spares[gang]
        if spares is None or spares.get(claim.id) == [claim.id]:
            return claim.id, [claim]
        if claim.id not in spares:
            return gang, members
        return f"{gang} from {spares[claim.id][0]}", list(filter(None, map(view.claim, spares[claim.id])))

    def _cost_of(self, name: str, unit: list[Claim]) -> tuple[float, int]:
        if name.startswith(_SHARERS_OF):
            return self.cost(unit)
        gang = gang_of(unit[0])
        if not gang:
            return self._level(unit[0]), self._price(unit[0])
        if name != gang:
            level, price = self.cost(unit)
            return level - _SPARE, price
        if gang not in self._whole:
            self._whole[gang] = self.cost(unit)
        return self._whole[gang]

    def _budgets_spent(self) -> Counter[str]:
        if self._spent is None:
            self._spent = Counter()
            disruptions = self._context.disruptions
            if disruptions.has_budgets:
                disruptions.refused(filter(None, map(self._ledger.claim, self._context.doomed)), self._spent)
        return self._spent

    def _going(self, claim: Claim) -> bool:
        # A less urgent pod's nomination gives way at no cost: that pod has not started.
        return claim.id in self._context.doomed or claim.owner.kind == NOMINATION

    def _is_leaving(self, claim: Claim) -> bool:
        return claim.pod_info is None or claim.pod_info.terminating or self._going(claim)

    def _staying(self, view: LedgerView, gang: str) -> list[Claim]:
        if gang not in self._members:
            claims = filter(None, map(view.claim, sorted(self._ledger.tally.gangs.get(gang, ()))))
            self._members[gang] = [claim for claim in claims if not self._is_leaving(claim)]
        return self._members[gang]
