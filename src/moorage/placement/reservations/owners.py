"""A pod goes into its team's slots before any other room. In order:

1. wholly inside idle slots;
2. partly inside, and partly on free room beside them;
3. on free room anywhere, if else a borrower would have to be evicted;
4. wholly inside, once their borrowers have left;
5. partly inside, once the borrowers on the slots' own cards have left.
"""

import math
from collections.abc import Iterator

import msgspec
import numpy as np

from moorage.api.k8s.pods import BORROWER, LEAVE_BY, SLOT, Pod
from moorage.ledger.amounts import PODS, Amounts
from moorage.ledger.claims import Claim
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import LedgerView
from moorage.placement.engine.engine import Engine, most_copies
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.model.placement import Placement
from moorage.placement.model.requests import Request
from moorage.placement.model.reserved_room import NOTHING_RESERVED, ReservedRoom
from moorage.placement.packing.table import CapacityView
from moorage.placement.plugins.node_affinity import suits
from moorage.placement.plugins.slot_groups import (
    cards_needed_inside,
    has_room,
    idle_cards,
    on_slot_hosts,
    slot_group_around,
    slot_group_for,
)
from moorage.placement.preemption.candidates import Candidate, cheapest, dearest_first, leaving, make_room
from moorage.placement.preemption.evictions import gang_of
from moorage.placement.sources.pods import slot_name

# Each costs a decision for every borrower on it, and a team's hosts are much alike.
_HOSTS_COMPARED = 3
_HOSTS_SORTED = 64


def place_in_slots(
    engine: Engine,
    view: LedgerView,
    request: Request,
    nominated_node: str = "",
    reserved: ReservedRoom = NOTHING_RESERVED,
) -> Candidate | None:
    """Room in the slots of the pod's team, if they have any. `nominated_node` is the host to try first."""
    slot_group = slot_group_for(view, request)
    if not (slot_group and request.running and view.slot_group_hosts(slot_group)):
        return None
    inside = engine.cycle_state(view, msgspec.structs.replace(request, parent=slot_group))
    if candidate := _on_idle_slots(engine, inside):
        return candidate
    lent = _on_lent_slots(engine, inside, nominated_node)
    if lent and not _newly_evicted(view, lent):
        return lent
    partly = engine.cycle_state(view, msgspec.structs.replace(request, parent=slot_group, overflow=True))
    if candidate := _on_idle_slots(engine, partly):
        return candidate
    lent = lent or _on_lent_slots(engine, partly, nominated_node)
    if lent and _newly_evicted(view, lent):
        elsewhere = engine.place(view, request, reserved=reserved)
        if isinstance(elsewhere, Placement):
            return Candidate(elsewhere)
    return lent


def _on_idle_slots(engine: Engine, cycle_state: CycleState) -> Candidate | None:
    if not (idle_cards(cycle_state) >= 0).any():
        return None
    placement = engine.place(cycle_state.view, cycle_state.request)
    return Candidate(placement) if isinstance(placement, Placement) else None


def _on_lent_slots(engine: Engine, cycle_state: CycleState, nominated_node: str) -> Candidate | None:
    view = cycle_state.view
    candidates = (
        make_room(engine, view, cycle_state.request, host_state.host.name, dearest_first(host_state, found))
        for host_state, found in _lent_hosts(cycle_state, nominated_node)
    )
    return cheapest(candidates, lambda one: _newly_evicted(view, one), _HOSTS_COMPARED)


def _lent_hosts(cycle_state: CycleState, nominated_node: str) -> Iterator[tuple[HostState, list[Claim]]]:
    """Where the pod could displace borrowers: the nominated node first, and then those with the fewest."""
    view, request = cycle_state.view, cycle_state.request
    slot_group = request.parent or ""

    def lent_cards(host_state: HostState) -> float:
        holds = host_state.begun(slot_group, view.now) if host_state.has_holds else []
        if not holds or not any(host_state.borrows(claim, view.now) for claim in host_state.claims.values()):
            return -1
        return Amounts.sum(hold.amounts for hold in holds).card_count

    possible = on_slot_hosts(cycle_state, "lent", lent_cards) >= cards_needed_inside(request)
    if np.count_nonzero(possible) > _HOSTS_SORTED:
        possible &= most_copies(cycle_state, CapacityView.RECLAIMED) > 0
    rows = possible.nonzero()[0].tolist()
    if (nominated := view.host_state(nominated_node)) and possible[nominated.row]:
        rows.remove(nominated.row)
        rows.insert(0, nominated.row)
    for first in range(0, len(rows), _HOSTS_SORTED):
        host_states = map(view.at, rows[first : first + _HOSTS_SORTED])
        lent = [(one, found) for one in host_states if (found := _borrowers(view, one, request, slot_group))]
        yield from sorted(lent, key=lambda pair: _dearness(pair[0], pair[1], nominated_node))


def _dearness(host_state: HostState, borrowers: list[Claim], nominated_node: str) -> tuple[bool, bool, int]:
    return host_state.host.name != nominated_node, all(map(gang_of, borrowers)), len(borrowers)


def _borrowers(view: LedgerView, host_state: HostState, request: Request, slot_group: str) -> list[Claim]:
    """Those whom the pod may displace. A slot gives no right to evict for more than it holds."""
    now = view.now
    found = [
        claim for claim in host_state.claims.values() if claim.pod_info and host_state.borrows(claim, now)
    ]
    found = [claim for claim in found if now < claim.stuck_from]
    if request.evictable:
        found = [claim for claim in found if slot_group_around(view.teams, claim) != slot_group]
    if not found or not suits(host_state.host, request):
        return []
    holds, gone = host_state.begun(slot_group, now), {claim.id for claim in found}
    idle = host_state.unused(holds, (claim for claim in host_state.claims.values() if claim.id not in gone))
    if not has_room(idle, cards=bool(request.card_requests)):
        return []
    held = Amounts.sum(hold.amounts for hold in holds).resources
    within = all(
        value <= idle.resources.get(name, 0)
        for name, value in request.resources
        if name in held and name != PODS
    )
    if request.overflow and not host_state.host.counted:
        return [claim for claim in found if claim.amounts.meets(idle)]
    if request.overflow:
        return []
    return found if within else [claim for claim in found if claim.amounts.meets(idle)]


def _newly_evicted(view: LedgerView, candidate: Candidate) -> int:
    """A member of a gang counts as all of it, since the others may have to go too."""
    host_state = view.host_state(candidate.placement.host.name)
    newly = [victim for victim in candidate.victims if not (host_state and leaving(host_state, victim))]
    gangs = {gang_of(victim) for victim in newly} - {""}
    alone = sum(not gang_of(victim) for victim in newly)
    return alone + sum(len(view.base.tally.gangs.get(gang, ())) for gang in gangs)


def slot_annotations(pod: Pod, placement: Placement) -> dict[str, str]:
    """The annotations from which a pod's slot and preemptibility are rebuilt.

    Any that it came with are blanked.
    """
    notes = {
        SLOT: slot_name(placement.parent or ""),
        BORROWER: "true" if placement.request.evictable else "",
        LEAVE_BY: str(int(placement.leave_by)) if placement.leave_by < math.inf else "",
    }
    return {key: text for key, text in notes.items() if text or key in pod.metadata.annotations}
