"""How many whole cards could be promised over time. It names nobody, so any team may ask."""

from datetime import datetime

import msgspec

from moorage.api.fields import Time
from moorage.api.meta import moment
from moorage.api.v1alpha1.bookings import BookedGpus
from moorage.api.v1alpha1.reservations import Gpus, ReservationSpec
from moorage.commitments.decisions.gpu_slots import check_model
from moorage.commitments.state import CommitmentsState
from moorage.placement.model.pausable import Steps
from moorage.placement.reservations.holds import available, outlook

_NO_END = 2**40


class Wanted(msgspec.Struct, forbid_unknown_fields=True):
    gpus: BookedGpus
    """Its count is not read."""
    start: Time | None
    end: Time | None


class Step(msgspec.Struct):
    start: datetime
    end: datetime | None
    available: int


class Availability(msgspec.Struct):
    steps: list[Step]
    throughout: int


def availability(state: CommitmentsState, team: str, wanted: Wanted) -> Steps[Availability]:
    """The pods of `team` count as room, since a commitment would adopt them."""
    gpus = Gpus(1, wanted.gpus.model, wanted.gpus.per_node)
    check_model(state, gpus)
    slot = ReservationSpec(
        commitment="any", team=team, gpus=gpus, start_time=wanted.start, end_time=wanted.end
    )
    terms = state.terms(slot)
    counts = yield from outlook(state.engine, state.ledger, terms)
    steps = [
        Step(moment(window.start), moment(window.end) if window.end < _NO_END else None, count)
        for window, count in counts
    ]
    (throughout,) = yield from available(state.engine, state.ledger, terms, [terms.window])
    return Availability(steps, throughout)
