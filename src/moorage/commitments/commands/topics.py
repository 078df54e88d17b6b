"""The Queries behind `moorage commit` for a team that books for itself: `availability` and a dry run."""

from typing import Any

import msgspec

from moorage.api.v1alpha1.bookings import BookingSpec, commitment_name
from moorage.api.v1alpha1.commitments import CommitmentReason
from moorage.api.v1alpha1.teams import TEAMS
from moorage.commitments.commands.bookings import CommitmentView, dry_run
from moorage.commitments.controllers.batches import settle_on
from moorage.commitments.decisions.bookings import why_not_allowed
from moorage.commitments.reports.availability import Availability, Wanted, availability
from moorage.commitments.state import CommitmentsState
from moorage.errors import InputError
from moorage.runtime.audience import Audience
from moorage.runtime.runtime import Runtime


class _Trial(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    spec: BookingSpec


class BookingTopics:
    def __init__(self, runtime: Runtime, state: CommitmentsState) -> None:
        self._runtime = runtime
        self._state = state

    async def availability(self, audience: Audience, arguments: dict[str, Any]) -> Availability:
        wanted = msgspec.convert(arguments, Wanted)
        return await settle_on(lambda: availability(self._state, audience.team, wanted))

    async def dry_run(self, audience: Audience, arguments: dict[str, Any]) -> CommitmentView:
        trial = msgspec.convert(arguments, _Trial)
        if audience.is_everyone:
            raise InputError("Moorage's own namespace is in no team")
        (namespace,) = audience.namespaces
        key = f"{namespace}/{trial.name}"
        spec = trial.spec.as_commitment(audience.team, key)
        team = self._runtime.informer(TEAMS).get(audience.team)
        if problem := why_not_allowed(key, trial.spec, team, self._state.commitments, self._state.now):
            return CommitmentView(trial.name, spec, CommitmentReason.REJECTED, problem, dry_run=True)
        view = await settle_on(lambda: dry_run(self._state, commitment_name(key), spec))
        return msgspec.structs.replace(
            view, name=trial.name, message=audience.conceal(view.message), slots=[]
        )
