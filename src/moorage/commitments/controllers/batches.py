"""Carries plans out, one at a time.

A batch is stored as one CommitmentChange. Before that write nothing of it exists; after it, whoever leads
rolls it forward and then deletes it. So a crash leaves all of a batch or none. A batch that the API server
will not let be applied keeps its room, and holds up only the commitments that it names.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Collection
from typing import NamedTuple, TypeVar

import structlog

from moorage import clock
from moorage.api.k8s.pods import EPOCH
from moorage.api.meta import ObjectMeta
from moorage.api.v1alpha1.commitments import CHANGES, COMMITMENTS, ChangeEntry, ChangeSpec, CommitmentChange
from moorage.backoff import Backoff
from moorage.commitments.controllers.store import Store, slots_in
from moorage.commitments.decisions.plan import ChangePlan
from moorage.commitments.decisions.status import commitment_status
from moorage.errors import MoorageError
from moorage.kube.errors import ConflictError, KubeError, NotFoundError
from moorage.kube.reconciler import write_status
from moorage.kube.together import each
from moorage.ledger.ledger import StalePlanError
from moorage.placement.model.pausable import Steps, finish
from moorage.runtime.pacing import pace
from moorage.runtime.runtime import Runtime

R = TypeVar("R")
log = structlog.get_logger()

_PAUSING_TRIES = 2
_STATUS_SECONDS = 2
_STUCK_BACKOFF = Backoff(1, 30)


def new_request_id() -> str:
    return f"req-{secrets.token_hex(12)}"


async def settle_on(attempt: Callable[[], Steps[R]]) -> R:
    """A plan that holds as it is returned. If the ledger keeps overtaking it, it runs without a pause."""
    for _ in range(_PAUSING_TRIES):
        with contextlib.suppress(StalePlanError):
            return await pace(attempt())
    return finish(attempt())


class _Stuck(NamedTuple):
    """A stored change that could not be applied."""

    failures: int
    retry_at: float
    why: str


class Batches:
    def __init__(self, runtime: Runtime, store: Store) -> None:
        self._runtime, self._store = runtime, store
        self._lock = asyncio.Lock()
        self._stuck: dict[str, _Stuck] = {}

    @contextlib.asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        """The right to decide about slots. Every earlier decision is stored and in the ledger by then."""
        async with self._lock:
            await self._apply_pending()
            self._runtime.advance_ledger()
            yield

    def require_applied(self, commitments: Collection[str]) -> None:
        """Inside `exclusive`: raise MoorageError if a change that is stuck names any of these."""
        for change in self._store.pending():
            for entry in change.spec.entries:
                if entry.name in commitments:
                    why = (
                        self._stuck[change.key].why if change.key in self._stuck else "it has just been seen"
                    )
                    raise MoorageError(f"an earlier change to {entry.name} has not been applied yet: {why}")

    async def _apply_pending(self) -> None:
        pending = self._store.pending()
        self._stuck = {change.key: self._stuck[change.key] for change in pending if change.key in self._stuck}
        held_up: set[str] = set()
        for change in pending:
            names = {entry.name for entry in change.spec.entries}
            stuck = self._stuck.get(change.key)
            is_due = stuck is None or stuck.retry_at <= clock.monotonic()
            if is_due and held_up.isdisjoint(names):
                with contextlib.suppress(KubeError):
                    await self._apply(change)
                    continue
            held_up |= names

    async def _apply(self, change: CommitmentChange) -> None:
        try:
            await self._roll_forward(change)
        except KubeError as error:
            failures = self._stuck[change.key].failures + 1 if change.key in self._stuck else 1
            retry_at = clock.monotonic() + _STUCK_BACKOFF.jittered(failures)
            self._stuck[change.key] = _Stuck(failures, retry_at, str(error))
            log.warning("change cannot be applied yet", change=change.key, error=str(error))
            raise

    async def commit(self, plan: ChangePlan, request_id: str) -> None:
        """Call this inside `exclusive`, with no `await` since the plan was made."""
        store = self._store
        self.require_applied({entry.name for entry in plan.entries})
        store.decisions |= {name: d for name, d in plan.draft.decisions.items() if plan.draft.exists(name)}
        if not plan.entries:
            return
        name = f"change-{secrets.token_hex(8)}"
        meta = ObjectMeta(name=name, annotations={EPOCH: self._runtime.epoch})
        change = CommitmentChange(meta, ChangeSpec(request_id, plan.entries))
        with store.assuming(slots_in(plan.entries)):
            await self._create(change)
        await self._apply(change)

    async def _create(self, change: CommitmentChange) -> None:
        """Return if it is stored, and raise KubeError only once it is sure not to be."""
        store = self._store
        try:
            store.changes.record(await store.persist(lambda: self._runtime.client.create(CHANGES, change)))
        except KubeError as error:
            # A conflict means that an earlier try has stored it.
            lands_by = clock.monotonic() if isinstance(error, ConflictError) else error.lands_by
            if await store.read_back(store.changes, change.key, after=lands_by) is None:
                raise

    async def _roll_forward(self, change: CommitmentChange) -> None:
        store, request_id, entries = self._store, change.spec.request_id, change.spec.entries
        slots = slots_in(entries)
        with structlog.contextvars.bound_contextvars(request_id=request_id):
            for entry in entries:
                if entry.write:
                    await store.write(store.commitments, entry.name, entry.spec, request_id, uid=entry.uid)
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

    async def _accept(self, entry: ChangeEntry) -> None:
        store, client = self._store, self._runtime.client
        stored = store.commitments.get(entry.name)
        while stored and entry.spec and stored.status.accepted_spec != entry.spec:
            status = commitment_status(store.state, stored, entry.spec)
            try:
                store.commitments.record(await write_status(client, COMMITMENTS, stored, status))
                return
            except (ConflictError, NotFoundError):
                stored = await store.read_back(store.commitments, entry.name)
