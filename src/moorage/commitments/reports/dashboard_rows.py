"""What the dashboard shows of commitments."""

from collections.abc import Iterable, Iterator

from moorage.api.v1alpha1.commitments import Commitment, CommitmentReason, CommitmentSpec
from moorage.commitments.claims import team_of
from moorage.ledger.teams import Teams
from moorage.runtime.dashboard_rows import TimelineRow, TimelineSpan, Tone


def booking_lanes(commitments: Iterable[Commitment], teams: Teams, now: float) -> Iterator[TimelineRow]:
    """What is promised; or, for one that was never accepted, what is asked for."""
    for commitment in commitments:
        spec = commitment.status.accepted_spec or commitment.spec
        if not spec.over(now):
            yield _lane(commitment, spec, teams, now)


def _lane(commitment: Commitment, spec: CommitmentSpec, teams: Teams, now: float) -> TimelineRow:
    status = commitment.status
    verdict = commitment.verdict
    reason = verdict.reason if verdict else "Pending"
    message = verdict.message if verdict else ""
    is_promised = status.accepted_spec is not None and spec.holds(now)
    is_rejected = reason == CommitmentReason.REJECTED

    start, end = spec.window
    if status.short:
        state, tone = f"Short by {status.short}", Tone.BAD
    elif reason == CommitmentReason.ACCEPTED or (is_promised and is_rejected):
        state, tone = "Active" if start <= now else "Booked", Tone.GOOD
    else:
        state, tone = reason, Tone.BAD if is_rejected else Tone.BUSY

    since = status.accepted_at or commitment.metadata.creation_timestamp
    if since:
        start = max(start, since.timestamp())
    return TimelineRow(
        commitment.key,
        state,
        tone,
        f"{spec.owner}: {message}" if message else spec.owner,
        [TimelineSpan(start, end, "booked" if is_promised else "planned", _amount(spec))],
        warning="Change refused" if is_promised and is_rejected else "",
        teams=(team_of(teams, spec.team),) if spec.team else (),
    )


def _amount(spec: CommitmentSpec) -> str:
    if spec.gpus is None:
        return f"{spec.amount} {spec.resource_type} of {spec.flavor_group_name}"
    size = f" shares of {spec.gpus.memory_mib} MiB" if spec.gpus.memory_mib else ""
    return f"{spec.gpus.count} {spec.gpus.model or 'GPU'}{size}" + ", lends" * spec.lend
