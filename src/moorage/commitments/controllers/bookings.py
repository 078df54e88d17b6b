"""Keeps one Commitment for each Booking, and tells the Booking what became of it.

It uses no finalizer, so a namespace can be deleted while Moorage is down. The Commitment names its Booking,
and is deleted once a leader finds that gone.
"""

import asyncio

import msgspec

from moorage import clock
from moorage.api.meta import ObjectMeta
from moorage.api.v1alpha1.bookings import BOOKINGS, commitment_name
from moorage.api.v1alpha1.commitments import COMMITMENTS, Commitment, CommitmentSpec
from moorage.api.v1alpha1.teams import TEAMS
from moorage.commitments.controllers.store import Store
from moorage.commitments.decisions.bookings import (
    DeleteCommitment,
    Observed,
    Report,
    StoreCommitment,
    next_step,
)
from moorage.kube.informer import Informer
from moorage.kube.reconciler import Reconciler, write_status
from moorage.runtime.audience import Audience
from moorage.runtime.runtime import Runtime


class BookingController:
    def __init__(self, runtime: Runtime, store: Store) -> None:
        self._runtime = runtime
        self._commitments = store.commitments
        # A Booking holds nothing itself, so only the leader reads them.
        self._bookings = Informer(runtime.client, BOOKINGS, optional=True)
        self._work = Reconciler("booking", self._reconcile, workers=1, kind=BOOKINGS)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._bookings.run())
            # Until they are listed, every Commitment would seem to have lost its Booking.
            await self._bookings.catch_up()
            self._work.follow(self._bookings)
            self._work.follow(self._commitments, lambda item: filter(None, [item.spec.booking]))
            self._runtime.ledger.teams.listeners.append(self._look_at_all)
            await self._work.run()

    def _look_at_all(self) -> None:
        for key in self._bookings.items:
            self._work.queue.add(key)

    async def _reconcile(self, key: str) -> None:
        if key in self._bookings.unreadable or commitment_name(key) in self._commitments.unreadable:
            return
        client = self._runtime.client
        seen = self._observe(key)
        match next_step(seen, clock.now()):
            case StoreCommitment(spec):
                self._commitments.record(await self._store(spec))
            case DeleteCommitment(commitment):
                await client.delete(COMMITMENTS, commitment)
            case Report(status) if seen.booking:
                self._bookings.record(await write_status(client, BOOKINGS, seen.booking, status))

    def _observe(self, key: str) -> Observed:
        namespace = key.partition("/")[0]
        audience = Audience.of_namespace(self._runtime, namespace)
        team = self._runtime.informer(TEAMS).get(audience.team)
        return Observed(key, self._bookings.get(key), self._commitments.items, team, audience.conceal)

    async def _store(self, spec: CommitmentSpec) -> Commitment:
        client = self._runtime.client
        name = commitment_name(spec.booking)
        if stored := self._commitments.get(name):
            return await client.replace(COMMITMENTS, msgspec.structs.replace(stored, spec=spec))
        return await client.create(COMMITMENTS, {"metadata": ObjectMeta(name=name), "spec": spec})
