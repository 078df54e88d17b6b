"""Carries plans out, one at a time.

A batch is stored as one CommitmentChange. Before that write nothing of it exists; after it, whoever leads
rolls it forward and then deletes it. So a crash leaves all of a batch or none.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import structlog

from moorage.api.commitments import CHANGES, COMMITMENTS, ChangeSpec, CommitmentChange, Entry
from moorage.api.meta import ObjectMeta
from moorage.api.pods import EPOCH
from moorage.commitments.plan import Plan
from moorage.commitments.status import commitment_status
from moorage.commitments.store import Store, slots_in
from moorage.kube.errors import ConflictError, KubeError, NotFoundError
from moorage.kube.reconciler import write_status
from moorage.kube.together import each
from moorage.ledger.book import StalePlanError
from moorage.placement.steps import Steps, finish
from moorage.runtime.pacing import pace
from moorage.runtime.runtime import Runtime

R = TypeVar("R")
log = structlog.get_logger()

_PAUSING_TRIES = 2
_STATUS_SECONDS = 2


def new_request_id() -> str:
    return f"req-{secrets.token_hex(12)}"


async def settle_on(attempt: Callable[[], Steps[R]]) -> R:
    """A plan that holds as it is returned. If the ledger keeps overtaking it, it runs without a pause."""
    for _ in range(_PAUSING_TRIES):
        with contextlib.suppress(StalePlanError):
            return await pace(attempt())
    return finish(attempt())


class Batches:
    def __init__(self, runtime: Runtime, store: Store) -> None:
        self._runtime, self._store = runtime, store
        self._lock = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        """The right to decide about slots. Every earlier decision is stored and in the caches by then."""
        async with self._lock:
            while pending := self._store.pending():
                await self._roll_forward(pending[0])
            self._runtime.ledger.advance(self._runtime.clock())
            yield

    async def commit(self, plan: Plan, request_id: str) -> None:
        """Call this inside `exclusive`, with no `await` since the plan was made."""
        store = self._store
        store.decisions |= {name: d for name, d in plan.draft.decisions.items() if plan.draft.exists(name)}
        if not plan.entries:
            return
        name = f"change-{secrets.token_hex(8)}"
        meta = ObjectMeta(name=name, annotations={EPOCH: self._runtime.epoch})
        change = CommitmentChange(meta, ChangeSpec(request_id, plan.entries))
        with store.assuming(slots_in(plan.entries)):
            try:
                await store.until_answered(lambda: self._create(change))
            except ConflictError:
                log.info("an earlier try had stored the change", change=name)
            stored = await store.until_answered(lambda: self._runtime.client.get(CHANGES, name))
            await store.seen(store.changes, name, stored)
        await self._roll_forward(change)

    async def _create(self, change: CommitmentChange) -> None:
        body = {"apiVersion": CHANGES.api_version, "kind": CHANGES.name}
        await self._runtime.write_in_time(
            "POST", CHANGES.path(), body | {"metadata": change.metadata, "spec": change.spec}
        )

    async def _roll_forward(self, change: CommitmentChange) -> None:
        store, request_id, entries = self._store, change.spec.request_id, change.spec.entries
        slots = slots_in(entries)
        with structlog.contextvars.bound_contextvars(request_id=request_id):
            for entry in entries:
                if entry.write:
                    await store.write(store.commitments, entry.name, entry.spec, request_id)
            await each(slots, lambda name: store.write(store.reservations, name, slots[name], request_id))
            # The slots' own controller would get to this, but a moment after their commitment says Accepted.
            with contextlib.suppress(KubeError, TimeoutError):
                async with asyncio.timeout(_STATUS_SECONDS):
                    await each(slots, store.report_slot)
            for entry in entries:
                await self._accept(entry)
                log.info(
                    "commitment changed",
                    commitment=entry.name,
                    wrote=len(entry.slots),
                    released=len(entry.released),
                )
            await store.write(store.changes, change.key, None, request_id)

    async def _accept(self, entry: Entry) -> None:
        store, client = self._store, self._runtime.client
        stored = store.commitments.get(entry.name)
        while stored and entry.spec and stored.status.accepted_spec != entry.spec:
            status = commitment_status(store.estate, stored, entry.spec)
            try:
                stored = await write_status(client, COMMITMENTS, stored, status)
                break
            except (ConflictError, NotFoundError):
                stored = await client.get(COMMITMENTS, entry.name)
        await store.seen(store.commitments, entry.name, stored)
