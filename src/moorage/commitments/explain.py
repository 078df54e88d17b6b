"""What `moorage explain` says of a pod's standing with slots."""

import math
from collections.abc import Iterator

from moorage.api.meta import moment
from moorage.api.pods import Pod
from moorage.commitments.estate import Estate
from moorage.errors import InputError
from moorage.ledger.claims import Claim, Tenure
from moorage.placement.owners import draw
from moorage.placement.pods import pod_request, slot_name


def _when(instant: float) -> str:
    return f"{moment(instant):%Y-%m-%d %H:%M:%S} UTC"


def _named(estate: Estate, claim_id: str) -> str:
    slot = estate.slots.get(name := slot_name(claim_id))
    return f"slot {name}" + (f" of commitment {slot.commitment}" if slot and slot.commitment else "")


def explain(estate: Estate, pod: Pod) -> Iterator[str]:
    if claim := estate.ledger.claim(pod.metadata.uid):
        yield from _placed(estate, claim)
    elif not (pod.spec.node_name or pod.ended or pod.terminating):
        yield from _waiting(estate, pod)


def _placed(estate: Estate, claim: Claim) -> Iterator[str]:
    if parent := estate.ledger.claim(claim.parent or ""):
        yield f"It is charged to {_named(estate, parent.id)}."
        if claim.tenure is Tenure.SHELTERED and parent.window.end < math.inf:
            yield f"From {_when(parent.window.end)} it is a borrower, and may be evicted for another slot."
    elif claim.tenure is Tenure.SHELTERED:
        yield "Its slot has ended or moved, so it is a borrower, and may be evicted for another slot."


def _waiting(estate: Estate, pod: Pod) -> Iterator[str]:
    ledger = estate.ledger
    try:
        team, request = ledger.teams.of(pod.metadata.namespace), pod_request(pod)
    except InputError as error:
        if ledger.teams.find(pod.metadata.namespace) is None:
            yield f"It can draw on no slot: {error}"
        return
    slots = [claim for claim in ledger.claims_of(team) if claim.berth and claim.window.end > estate.now]
    if room := draw(estate.engine, ledger, request):
        leaving = ", ".join(sorted(str(victim.owner) for victim in room.victims))
        where = f"{_named(estate, room.placement.parent or '')} on {room.placement.host.name}"
        yield f"It goes into {where}" + (f" once {leaving} has left." if leaving else ".")
    elif any(slot.window.covers(estate.now) for slot in slots):
        yield f"The slots of team {team} are full, or do not suit it."
    if later := [slot for slot in slots if slot.window.start > estate.now]:
        first = min(later, key=lambda slot: slot.window.start)
        yield f"Its team's {_named(estate, first.id)} starts at {_when(first.window.start)}."
    others = [c for c in ledger.claims.values() if c.berth and c.team != team and c.window.end > estate.now]
    if others and not room and not request.evictable:
        held = sum(claim.amounts.card_count for claim in others)
        yield (
            f"Slots hold {held} cards for other teams. A pod may use those "
            "that have not started if its activeDeadlineSeconds ends first, or if it is preemptible."
        )
