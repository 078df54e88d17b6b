"""What `moorage explain` says of a pod's standing with slots."""

import math
from collections.abc import Iterator

from moorage.api.k8s.pods import Pod
from moorage.api.meta import moment
from moorage.commitments.state import CommitmentsState
from moorage.errors import InputError
from moorage.ledger.claims import Claim, Preemptibility
from moorage.placement.devices.reader import DeviceReader
from moorage.placement.model.placement import Placement
from moorage.placement.model.requests import Request
from moorage.placement.reservations.owners import place_in_slots
from moorage.placement.sources.card_requests import GpuDefaults
from moorage.placement.sources.pods import slot_name

_SHOWN_SLOTS = 3


def _when(instant: float) -> str:
    return f"{moment(instant):%Y-%m-%d %H:%M:%S} UTC"


def _named(state: CommitmentsState, claim_id: str) -> str:
    slot = state.slots.get(name := slot_name(claim_id))
    return f"slot {name}" + (f" of commitment {slot.commitment}" if slot and slot.commitment else "")


def explain(state: CommitmentsState, pod: Pod) -> Iterator[str]:
    if claim := state.ledger.claim(pod.metadata.uid):
        yield from _placed(state, claim)
    elif pod.unbound:
        yield from _waiting(state, pod)


def _placed(state: CommitmentsState, claim: Claim) -> Iterator[str]:
    if parent := state.ledger.claim(claim.parent or ""):
        yield f"It is charged to {_named(state, parent.id)}."
        if claim.preemptibility is Preemptibility.PROTECTED and parent.window.end < math.inf:
            yield f"From {_when(parent.window.end)} it is a borrower, and may be evicted for another slot."
    elif claim.preemptibility is Preemptibility.PROTECTED:
        yield "Its slot has ended or moved, so it is a borrower, and may be evicted for another slot."


def _waiting(state: CommitmentsState, pod: Pod) -> Iterator[str]:
    ledger = state.ledger
    listers = state.engine.listers
    try:
        team = ledger.teams.of(pod.metadata.namespace)
        request = DeviceReader(ledger, listers.columns, listers.devices).request(pod, GpuDefaults())
    except InputError as error:
        if ledger.teams.find(pod.metadata.namespace) is None:
            yield f"It can draw on no slot: {error}"
        return
    if place_in_slots(state.engine, ledger, request):
        return
    slots = [claim for claim in ledger.claims_of(team) if claim.slot_group and claim.window.end > state.now]
    if any(slot.window.covers(state.now) for slot in slots):
        yield f"The slots of team {team} are full, or do not suit it."
    if later := [slot for slot in slots if slot.window.start > state.now]:
        first = min(later, key=lambda slot: slot.window.start)
        yield f"Its team's {_named(state, first.id)} starts at {_when(first.window.start)}."
    yield from _kept_out(state, team, request)


def _kept_out(state: CommitmentsState, team: str, request: Request) -> Iterator[str]:
    """Says something only if other teams' slots are all that is in the pod's way."""
    ledger, now = state.ledger, state.now
    others = [c for c in ledger.claims.values() if c.slot_group and c.team != team and c.window.end > now]
    if not others or isinstance(state.engine.place(ledger, request), Placement):
        return
    without = ledger.transaction()
    for slot in others:
        without.release(slot.id)
    if not isinstance(placement := state.engine.place(without, request), Placement):
        return
    there = sorted((c for c in others if c.host == placement.host.name), key=lambda c: (c.window.start, c.id))
    yield f"It would fit on {placement.host.name}, but for other teams' slots there."
    for slot in there[:_SHOWN_SLOTS]:
        if slot.window.start > now:
            terms = (
                f"starts at {_when(slot.window.start)}. Until then it takes preemptible pods, "
                "and those whose activeDeadlineSeconds and grace period end first"
            )
        else:
            terms = "lends idle cards to preemptible pods only" if slot.lent else "is not lent"
        yield f"The {_named(state, slot.id)} {terms}."
