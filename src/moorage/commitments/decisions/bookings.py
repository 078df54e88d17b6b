"""What to do about a Booking. The Commitment that is made for it is decided as any other is."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from moorage.api import durations
from moorage.api.fields import READY, ready_condition, seconds
from moorage.api.meta import Condition, find_condition, moment, with_condition
from moorage.api.v1alpha1.bookings import Booking, BookingSpec, BookingStatus, commitment_name
from moorage.api.v1alpha1.commitments import Commitment, CommitmentReason, CommitmentSpec
from moorage.api.v1alpha1.teams import Team

MOST_IN_A_NAMESPACE = 64
CANCELLED = "Cancelled"
TEAM_CHANGED = "TeamChanged"
_FOR_ANOTHER_TEAM = "it was made for the team that this namespace was in before. Delete it, and book again."


class StoreCommitment(NamedTuple):
    spec: CommitmentSpec


class DeleteCommitment(NamedTuple):
    commitment: Commitment


class Report(NamedTuple):
    status: BookingStatus


class Observed(NamedTuple):
    key: str
    booking: Booking | None
    commitments: Mapping[str, Commitment]
    """All of them, by name."""
    team: Team | None
    conceal: Callable[[str], str]


def next_step(seen: Observed, now: float) -> StoreCommitment | DeleteCommitment | Report | None:
    booking = seen.booking
    own = own_commitment(seen.key, seen.commitments)
    if booking is None or booking.metadata.deletion_timestamp:
        return DeleteCommitment(own) if own else None
    if booking.verdict:
        return Report(_status(seen, booking, own, _latest_answer(booking, own, seen.team), now))

    # What was booked stands when the Team changes, so only a new spec is judged.
    if own and BookingSpec.of(own.spec) == booking.spec:
        return Report(_status(seen, booking, own, own.verdict, now)) if own.verdict else None
    problem = why_not_allowed(seen.key, booking.spec, seen.team, seen.commitments, now)
    if problem or seen.team is None:
        rejected = ready_condition(False, CommitmentReason.REJECTED, problem)
        return Report(_status(seen, booking, own, rejected, now))
    return StoreCommitment(booking.spec.as_commitment(seen.team.key, seen.key))


def own_commitment(key: str, commitments: Mapping[str, Commitment]) -> Commitment | None:
    """The one that was made for a Booking. An administrator's may have the same name."""
    named = commitments.get(commitment_name(key))
    return named if named and named.spec.booking == key else None


def why_not_allowed(
    key: str, spec: BookingSpec, team: Team | None, commitments: Mapping[str, Commitment], now: float
) -> str:
    """Empty if the team may ask. Whether it fits the quota and the fleet is the planner's to say."""
    if team is None:
        return "this namespace is in no Team, or in two, so it has no quota to book out of"
    if team.spec.self_booking is None or team.spec.quota is None:
        return (
            f"team {team.key} may not book for itself. An administrator can allow it: "
            f"moorage team set {team.key} --quota GPUS --self-booking 14d"
        )
    horizon = team.spec.self_booking.horizon
    latest = now + durations.seconds(horizon)
    if seconds(spec.end) > latest:
        return (
            f"spec.end: team {team.key} may book {horizon} ahead, up to {moment(latest):%Y-%m-%d %H:%M} UTC"
        )
    if seconds(spec.end) <= now:
        return "spec.end is in the past"
    own = own_commitment(key, commitments)
    if own is None:
        return _why_no_new_commitment(key, commitments)
    if own.spec.team != team.key:
        # The change would hand one team's cards to another, and a smaller amount is not held to the quota.
        return _FOR_ANOTHER_TEAM
    return ""


def _why_no_new_commitment(key: str, commitments: Mapping[str, Commitment]) -> str:
    if commitment_name(key) in commitments:
        return "an administrator's Commitment has the name that it would get. Choose another name."
    namespace = key.partition("/")[0]
    booked = sum(one.spec.booking.startswith(f"{namespace}/") for one in commitments.values())
    if booked >= MOST_IN_A_NAMESPACE:
        return f"a namespace may have {MOST_IN_A_NAMESPACE} Bookings. Delete those that have ended."
    return ""


def _latest_answer(booking: Booking, own: Commitment | None, team: Team | None) -> Condition | None:
    """For a spec that has been answered. A rejection is final, and the rest follows the Commitment."""
    answer = booking.verdict
    if answer and answer.reason == CommitmentReason.REJECTED:
        return answer
    if own is None:
        return ready_condition(False, CANCELLED, "an administrator has deleted or taken over its Commitment")
    if team is None or team.key != own.spec.team:
        return ready_condition(False, TEAM_CHANGED, _FOR_ANOTHER_TEAM)
    return find_condition(own.status.conditions, READY) or answer


def _status(
    seen: Observed, booking: Booking, own: Commitment | None, answer: Condition | None, now: float
) -> BookingStatus:
    generation = booking.metadata.generation
    status = BookingStatus(generation, booking.status.conditions, seen.team.key if seen.team else "")
    if answer:
        ready = Condition(READY, answer.status, answer.reason, seen.conceal(answer.message), None, generation)
        status.conditions = with_condition(status.conditions, ready, now)
    if own:
        accepted = own.status.accepted_spec
        status.accepted_spec = BookingSpec.of(accepted) if accepted else None
        status.short = own.status.short
        status.used_gpus = own.status.used_resources.get("gpus", "")
        status.alternatives = own.status.alternatives
    return status
