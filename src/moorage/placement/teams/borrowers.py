"""Which of a team's pods lie inside its quota, and which borrow.

The quota is filled with whole pods, and with the minimum of a gang as one. Those in slots come first, then
those that are not preemptible, then the more urgent, and then those that started earlier.
"""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from moorage.ledger.allowances import summed
from moorage.ledger.claims import Claim, Preemptibility
from moorage.ledger.ledger import Ledger
from moorage.placement.teams.holdings import gpus_of

GangMinimum = Callable[[str], float]
"""How many running members a gang cannot do without, by its key."""


class QuotaFill(NamedTuple):
    inside: int
    """In millionths of a GPU. It is less than the quota if the next pod is too large for what is left."""
    borrowers: set[str]
    """The ids of the others."""


def fill_quota(ledger: Ledger, team: str, minimum: GangMinimum, going: Collection[str] = ()) -> QuotaFill:
    """With the pods of the teams below it."""
    quota = ledger.teams.tree.quota(team)
    pods = [
        claim
        for claim in ledger.pods_in(ledger.teams.namespaces_under(team))
        if claim.pod_info and not (claim.pod_info.terminating or claim.id in going)
    ]
    pods.sort(key=_precedence)
    inside = dict(ledger.bookings.idle(team))
    borrowers: set[str] = set()
    for unit in _units(pods, minimum):
        gpus = summed(gpus_of(ledger, claim) for claim in unit)
        if quota.has_room(inside, gpus):
            inside = summed((inside, gpus))
        else:
            borrowers.update(claim.id for claim in unit)
    return QuotaFill(quota.covered(inside), borrowers)


def _precedence(claim: Claim) -> tuple[object, ...]:
    is_guaranteed = bool(claim.pod_info and claim.pod_info.guaranteed)
    is_evictable = claim.preemptibility is Preemptibility.EVICTABLE
    # Starts are stored in whole seconds.
    return not claim.parent, not is_guaranteed, is_evictable, -claim.priority, claim.started // 1, claim.id


def _units(pods: list[Claim], minimum: GangMinimum) -> Iterator[list[Claim]]:
    """What stays or goes together, in the order of the first of each."""
    units: list[list[Claim]] = []
    cores: dict[str, list[Claim]] = {}
    for claim in pods:
        gang = claim.pod_info.gang if claim.pod_info else ""
        if gang in cores and len(cores[gang]) < minimum(gang):
            cores[gang].append(claim)
            continue
        units.append([claim])
        if gang:
            cores.setdefault(gang, units[-1])
    return iter(units)
