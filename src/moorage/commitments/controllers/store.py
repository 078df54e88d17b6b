"""Keeps the state in step with what is stored, and stores what has been decided.

A slot is, in order of precedence, what this process has decided and not yet seen stored, what a pending
CommitmentChange says, or what its Reservation says. So room is held from the decision on, without a gap.
Room is not given up that early: until the write is known to have landed, a fence keeps new pods off its node.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import msgspec
import structlog

from moorage import clock
from moorage.api.k8s.pods import EPOCH, Pod
from moorage.api.meta import Object, ObjectMeta, Wire, revision
from moorage.api.operators.hypervisors import HYPERVISORS, Hypervisor
from moorage.api.v1alpha1.commitments import CHANGES, COMMITMENTS, ChangeEntry, CommitmentChange
from moorage.api.v1alpha1.flavors import FLAVOR_GROUPS, PROJECT_QUOTAS
from moorage.api.v1alpha1.pipelines import Decision
from moorage.api.v1alpha1.reservations import REQUEST_ID, RESERVATIONS, Reservation, ReservationSpec
from moorage.backoff import Backoff
from moorage.commitments.claims import hypervisor_host
from moorage.commitments.decisions.status import slot_status
from moorage.commitments.state import CommitmentsState
from moorage.errors import MoorageError
from moorage.kube.cache import Unreadable
from moorage.kube.errors import (
    ConflictError,
    KubeError,
    NotFoundError,
    UndecodableError,
)
from moorage.kube.informer import Informer
from moorage.kube.reconciler import write_status
from moorage.kube.retries import retry
from moorage.ledger.amounts import Amounts
from moorage.ledger.claims import Claim, HostBlock
from moorage.placement.reservations.settling import settle
from moorage.placement.sources.pods import slot_id
from moorage.runtime.ledger_feed import close_host, reopen_host
from moorage.runtime.runtime import Runtime

T = TypeVar("T", bound=Object)
R = TypeVar("R")
log = structlog.get_logger()

_BACKOFF = Backoff(0.1, 5)
_MOST_TRIES = 4
_FENCE = HostBlock("a change to its slots is being stored")


class _Target(Wire):
    target_host: str = ""


class _SlotWhereabouts(Wire):
    """What can still be read of a Reservation that cannot be decoded."""

    spec: _Target = msgspec.field(default_factory=_Target)


def slots_in(entries: Iterable[ChangeEntry]) -> dict[str, ReservationSpec | None]:
    slots: dict[str, ReservationSpec | None] = {}
    for entry in entries:
        slots |= dict.fromkeys(entry.released)
        slots |= entry.slots
    return slots


def request_id_of(item: Object | None) -> str:
    return item.metadata.annotations.get(REQUEST_ID, "") if item else ""


def _is_undecodable(error: KubeError) -> bool:
    return isinstance(error, UndecodableError)


class Store:
    def __init__(self, runtime: Runtime, state: CommitmentsState) -> None:
        self._runtime, self._client, self.state = runtime, runtime.client, state
        self.commitments, self.reservations = runtime.informer(COMMITMENTS), runtime.informer(RESERVATIONS)
        self.changes, self.quotas = runtime.informer(CHANGES), runtime.informer(PROJECT_QUOTAS)
        self.groups = runtime.informer(FLAVOR_GROUPS)
        self.hypervisors = runtime.informer(HYPERVISORS, optional=True)
        self.decisions: dict[str, Decision] = {}
        """By slot, until its status has them."""
        self.acknowledged: dict[str, float] = {}
        """When each failover slot last passed its trial evacuations."""
        self._assumed: dict[str, ReservationSpec | None] = {}
        self._pending: dict[str, ReservationSpec | None] = {}
        state.commitments, state.flavor_groups = self.commitments.items, self.groups.items
        state.quotas = self.quotas.items
        self.reservations.subscribe(self._on_reservation, self._on_unreadable_reservation)
        self.changes.subscribe(self._on_change)
        self.hypervisors.subscribe(self._on_hypervisor, self._on_unreadable_hypervisor)
        runtime.pods.subscribe(self._on_pod)

    def pending(self) -> list[CommitmentChange]:
        """Oldest first. One that only somebody's finalizer keeps has been applied."""
        alive = (change for change in self.changes.items.values() if not change.metadata.deletion_timestamp)
        return sorted(alive, key=revision)

    def unsettled(self, slot: str) -> bool:
        """Whether the Reservation is yet to be written."""
        return slot in self._assumed or slot in self._pending

    def fenced(self, host: str) -> bool:
        """Whether a slot there is changed by a write that may yet fail."""
        host_state = self.state.ledger.host_state(host)
        return host_state is not None and any(claim.block is _FENCE for claim in host_state.claims.values())

    def _refresh(self, names: Iterable[str]) -> None:
        for name in names:
            stored = self.reservations.get(name)
            spec = self._assumed.get(name, self._pending.get(name, stored.spec if stored else None))
            self.state.put_slot(name, spec)
            if spec is None and stored is None:
                self.decisions.pop(name, None)
                self.acknowledged.pop(name, None)

    def _on_reservation(self, old: Reservation | None, new: Reservation | None) -> None:
        self._refresh(item.key for item in (old, new) if item)

    def _on_unreadable_reservation(self, name: str, unreadable: Unreadable | None) -> None:
        ledger = self.state.ledger
        host = unreadable.part(_SlotWhereabouts).spec.target_host if unreadable else ""
        if unreadable and host:
            is_hypervisor = host in self.state.hypervisors and host not in self._runtime.nodes.items
            close_host(
                ledger, hypervisor_host(host) if is_hypervisor else host, RESERVATIONS.name, unreadable
            )
        else:
            reopen_host(ledger, RESERVATIONS.name, name)

    def _on_unreadable_hypervisor(self, name: str, unreadable: Unreadable | None) -> None:
        if unreadable:
            close_host(self.state.ledger, hypervisor_host(name), HYPERVISORS.name, unreadable)
        else:
            reopen_host(self.state.ledger, HYPERVISORS.name, name)

    def _on_change(self, *_: CommitmentChange | None) -> None:
        before = self._pending
        self._pending = slots_in(entry for change in self.pending() for entry in change.spec.entries)
        self._refresh([*before, *self._pending])

    def _on_hypervisor(self, old: Hypervisor | None, new: Hypervisor | None) -> None:
        if item := new or old:
            self.state.put_hypervisor(item.key, new)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        ledger, pod = self.state.ledger, new or old
        if pod and (host_state := ledger.host_state(pod.spec.node_name)):
            claim = ledger.claim(pod.metadata.uid)
            if (claim and claim.parent) or (
                host_state.has_holds and self._owns_slots(host_state.claims.values(), pod)
            ):
                settle(ledger, pod.spec.node_name)

    def _owns_slots(self, claims: Iterable[Claim], pod: Pod) -> bool:
        team = self.state.ledger.teams.find(pod.metadata.namespace)
        return any(claim.team == team for claim in claims)

    @contextlib.contextmanager
    def assuming(self, slots: Mapping[str, ReservationSpec | None]) -> Iterator[None]:
        """Hold these from now on. Leave the block only once it is known what is stored."""
        ledger = self.state.ledger
        before = (ledger.claim(slot_id(name)) for name in slots if slots[name] != self.state.slots.get(name))
        fences = [
            Claim(f"fence/{slot.id}", slot.owner, slot.host, Amounts(), running=False, block=_FENCE)
            for slot in before
            if slot and slot.slot_group
        ]
        for fence in fences:
            ledger.put(fence)
        self._assumed |= slots
        self._refresh(slots)
        try:
            yield
        finally:
            for name in slots:
                del self._assumed[name]
            self._refresh(slots)
            for fence in fences:
                ledger.release(fence.id)
            for name in slots:
                self.state.listeners.notify(name)

    async def put_slot(self, name: str, spec: ReservationSpec | None, request_id: str = "") -> None:
        """Write one slot, unless somebody else has just done so: that raises ConflictError."""
        if self.unsettled(name):
            raise MoorageError(f"an earlier change to slot {name} has not been applied yet")
        with self.assuming({name: spec}):
            try:
                await self.write(self.reservations, name, spec, request_id, overwrite=False)
            except KubeError as error:
                if error.lands_by:
                    await self.read_back(self.reservations, name, after=error.lands_by)
                raise

    async def write(
        self,
        informer: Informer[T],
        name: str,
        spec: object,
        request_id: str,
        *,
        overwrite: bool = True,
        uid: str = "",
    ) -> None:
        """Give an object a spec, or with None delete it, and return once the cache shows that.

        With `uid`, only that very object is written: if it has been deleted, it stays so.
        """
        stored: Any = informer.get(name)
        while (stored.spec if stored else None) != spec:
            if uid and not (stored and stored.metadata.uid == uid):
                return
            try:
                written = await self.persist(partial(self._send, informer, name, stored, spec, request_id))
            except (ConflictError, NotFoundError) as error:
                # The version has moved on, so no earlier try can land any more. One may be what moved it.
                stored = await self.read_back(informer, name, after=min(error.lands_by, clock.monotonic()))
                if not overwrite and (stored.spec if stored else None) != spec:
                    raise
            else:
                if written is None:
                    informer.record_gone(stored)
                else:
                    informer.record(written)
                return

    async def _send(
        self, informer: Informer[T], name: str, stored: T | None, spec: Any, request_id: str
    ) -> T | None:
        kind, notes = informer.kind, {REQUEST_ID: request_id} if request_id else {}
        if stored is None:
            notes |= {EPOCH: self._runtime.epoch} if isinstance(spec, ReservationSpec) else {}
            body = {"metadata": ObjectMeta(name=name, annotations=notes), "spec": spec}
            return await self._client.create(kind, body)
        if spec is None:
            await self._client.delete(kind, stored)
            # Somebody's finalizer may keep it for a while.
            return await self._client.get(kind, name) if stored.metadata.finalizers else None
        meta = msgspec.structs.replace(stored.metadata, annotations=stored.metadata.annotations | notes)
        return await self._client.replace(kind, msgspec.structs.replace(stored, metadata=meta, spec=spec))

    async def persist(self, write: Callable[[], Awaitable[R]]) -> R:
        """Try a write that is safe to repeat a few times. An error's `lands_by` covers all the tries."""
        lands_by = 0.0

        async def try_once() -> R:
            nonlocal lands_by
            try:
                return await write()
            except KubeError as error:
                lands_by = max(lands_by, error.lands_by)
                error.lands_by = lands_by
                raise

        return await retry(try_once, _BACKOFF, tries=_MOST_TRIES)

    async def read_back(self, informer: Informer[T], name: str, *, after: float = 0.0) -> T | None:
        """What is stored under a name. The cache gets it too.

        `after` is the `lands_by` of a write that is in doubt. Its room must stay held until the answer is
        known, so the read then waits for that time, and does not give up.
        """
        await asyncio.sleep(max(after - clock.monotonic(), 0))
        cached = informer.get(name)
        read = partial(self._client.get, informer.kind, name)
        if after:
            stored = await retry(read, _BACKOFF, is_final=_is_undecodable)
        else:
            stored = await retry(read, _BACKOFF, tries=_MOST_TRIES)
        if stored is not None:
            informer.record(stored)
        elif cached is not None:
            informer.record_gone(cached)
        return stored

    async def report_slot(self, name: str) -> None:
        """Bring a Reservation's status up to date."""
        if stored := self.reservations.get(name):
            decision = self.decisions.get(name)
            status = slot_status(self.state, stored, decision, self.acknowledged.get(name))
            written = await write_status(self._client, RESERVATIONS, stored, status)
            if self.decisions.get(name) is decision:
                self.decisions.pop(name, None)
            self.reservations.record(written)
