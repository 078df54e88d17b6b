"""The room that will be free soonest if nobody is evicted, for backfill to reserve."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence

from moorage.ledger.amounts import Amounts
from moorage.ledger.claims import Claim
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import LedgerView
from moorage.ledger.tally import micro_gpus
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.model.reserved_room import BackfillReservation
from moorage.placement.preemption.host_victims import PossibleVictim, VictimSet
from moorage.placement.preemption.nominations import MemberFit
from moorage.placement.queue.waiting import Waiting
from moorage.placement.sources.pods import NOMINATION


def _end(claim: Claim, now: float) -> float:
    if claim.stuck_from <= now:
        return math.inf
    return now if claim.pod_info and claim.pod_info.terminating else claim.lasts(now).end


class Endings:
    """The rule that nobody is evicted: every pod ends in its own time, and so does a booking with an end."""

    key: Hashable = "endings"
    highest_level = math.inf

    def __init__(self, members: Iterable[Waiting]) -> None:
        self._own = {member.id for member in members}

    def widest(self) -> "Endings":
        return self

    def namespace_states(self) -> Mapping[str, Hashable]:
        return {}

    def hosts(self, cycle_state: CycleState) -> None:
        return None

    def possible_victims(self, view: LedgerView, host_state: HostState) -> list[PossibleVictim]:
        return [
            PossibleVictim(claim, _end(claim, view.now), 1, claim.id)
            for claim in host_state.claims.values()
            if (claim.running or claim.owner.kind == NOMINATION or claim.window.end < math.inf)
            and claim.id not in self._own
        ]

    def widen(self, view: LedgerView, chosen: Sequence[PossibleVictim]) -> VictimSet | Claim:
        return VictimSet(max(c.level for c in chosen), len(chosen), tuple(c.claim for c in chosen))

    def count(self, victims: Iterable[Claim]) -> None:
        pass


def reservation_for(
    member_fits: Sequence[MemberFit], team: str, now: float, not_before: float = -math.inf
) -> BackfillReservation:
    amounts: dict[str, Amounts] = {}
    starts, gpus = max(now, not_before), 0
    for _, (placement, awaited) in member_fits:
        starts = max([starts, *(_end(claim, now) for claim in awaited)])
        gpus += sum(micro for _, micro in micro_gpus(placement.host, placement.amounts))
        # Nobody else can take what is inside the team's own slots.
        if not placement.parent:
            amounts.setdefault(placement.host.name, Amounts()).add(placement.amounts)
    return BackfillReservation(amounts, starts, team, gpus)
