"""The autoscaler: keeps each version's records in line with its deployment and its queue.

`version_steps` decides. This observes, and acts.
"""

import re
import secrets
from collections.abc import Iterable

from moorage import clock
from moorage.api.fields import ready_condition
from moorage.api.meta import with_condition
from moorage.api.v1alpha1.functions import (
    FUNCTIONS,
    NO_FUNCTION,
    VERSIONS,
    FunctionVersion,
    InstanceFailure,
    Phase,
    VersionStatus,
)
from moorage.api.v1alpha1.instances import RECORDS, InstanceRequest, RequestSpec
from moorage.functions.controllers.drain_notices import must_leave, versions_affected, versions_asked_to_leave
from moorage.functions.controllers.instances import create_record
from moorage.functions.decisions.version_steps import ObservedVersion, VersionStep, next_step
from moorage.functions.settings import FunctionSettings
from moorage.functions.state import QUEUE, FunctionsState
from moorage.kube.client import Client
from moorage.kube.reconciler import Reconciler, Requeue, write_status
from moorage.kube.together import together
from moorage.ledger.ledger import Change, Ledger

_RECHECK_SECONDS = 1
_UNREADABLE_SECONDS = 5
_MOST_CACHED_NODES = 32


class _TimeInState:
    """How long each of a version's records has been in some state. A new leader counts afresh."""

    def __init__(self) -> None:
        self._since: dict[str, dict[str, float]] = {}

    def seconds(self, version_id: str, records: Iterable[InstanceRequest]) -> dict[str, float]:
        """Give all that are in that state now."""
        now = clock.monotonic()
        before = self._since.pop(version_id, {})
        since = {record.key: before.get(record.key, now) for record in records}
        if since:
            self._since[version_id] = since
        return {key: now - began for key, began in since.items()}


class VersionController:
    """Keys are versions' UIDs."""

    def __init__(
        self, client: Client, state: FunctionsState, ledger: Ledger, settings: FunctionSettings
    ) -> None:
        self._client = client
        self._state = state
        self._ledger = ledger
        self._settings = settings
        self._draining = _TimeInState()
        self._leaving = _TimeInState()
        self.work = work = Reconciler("function version", self._reconcile, workers=8)
        work.follow(state.versions, lambda version: (version.metadata.uid,))
        work.follow(state.records, lambda record: filter(None, (record.spec.function_version_id,)))
        work.follow(state.functions, lambda function: (v.metadata.uid for v in state.versions_of(function)))
        work.follow(state.modes, lambda _: (v.metadata.uid for v in state.versions.items.values()))
        work.follow(state.leases, lambda lease: lease.metadata.name.split(QUEUE)[1:])
        work.follow(state.pods, versions_asked_to_leave)
        ledger.listeners.append(self._on_change)

    def _on_change(self, change: Change) -> None:
        for version_id in versions_affected(self._ledger, self._state, change):
            self.work.queue.add(version_id)

    async def _reconcile(self, version_id: str) -> Requeue | None:
        version = self._state.version_by_uid.one(version_id)
        if version is None:
            await self._clear_up_after(version_id)
            return None
        seen = self._observe(version)
        if not seen.has_function and self._state.functions.unreadable:
            return Requeue(seen.now + _UNREADABLE_SECONDS)
        step = next_step(seen, self._settings)
        await self._act(seen, step)
        return None if step.is_settled else Requeue(seen.now + _RECHECK_SECONDS)

    def _observe(self, version: FunctionVersion) -> ObservedVersion:
        state = self._state
        version_id = version.metadata.uid
        records = [record for record in state.records_of(version) if not record.problem]
        return ObservedVersion(
            version=version,
            has_function=state.function_of(version) is not None,
            records=records,
            now=clock.now(),
            load=state.load(version_id),
            has_queue_owner=bool(state.holder(version_id)),
            cluster_is_draining=state.draining,
            leaving_seconds=self._leaving.seconds(version_id, filter(self._must_leave, records)),
            draining_seconds=self._draining.seconds(version_id, (r for r in records if r.spec.draining)),
            carried=frozenset(record.key for record in records if state.carried(record.metadata.uid)),
        )

    def _must_leave(self, record: InstanceRequest) -> bool:
        return any(must_leave(self._ledger, pod) for pod in self._state.pods_of.all(record.key))

    async def _act(self, seen: ObservedVersion, step: VersionStep) -> None:
        # The status goes first: it counts a failure before the record that failed is deleted.
        version = await self._report(seen, step.phase, step.failure)
        await self._delete(step.delete)
        writes = [self._start(version, index) for index in step.start]
        writes += [self._set_draining(record, draining=True) for record in step.drain]
        writes += [self._set_draining(record, draining=False) for record in step.revive]
        await together(writes)
        if step.remove_deployment:
            await self._client.patch(VERSIONS, version, {"spec": {"deployment": None}}, if_unchanged=True)
        if not seen.has_function and not seen.records:
            await self._delete_if_orphaned(version)

    async def _clear_up_after(self, version_id: str) -> None:
        self._draining.seconds(version_id, ())
        self._leaving.seconds(version_id, ())
        # A version that cannot be read is unknown, not gone.
        if not self._state.versions.unreadable:
            records = self._state.records.items.values()
            await self._delete(
                [r for r in records if r.spec.function_version_id == version_id and r.spec.deployment_id]
            )

    async def _delete_if_orphaned(self, version: FunctionVersion) -> None:
        """The garbage collector can miss a Function that is deleted and made again while it has no watch."""
        for owner in version.metadata.owner_references:
            if owner.kind == FUNCTIONS.name:
                stored = await self._client.get(FUNCTIONS, owner.name, version.metadata.namespace)
                # With --cascade=orphan the reference goes before the Function, so this read comes second.
                latest = await self._client.get(VERSIONS, version.metadata.name, version.metadata.namespace)
                gone = stored is None or stored.metadata.uid != owner.uid
                if gone and latest and owner in latest.metadata.owner_references:
                    await self._client.delete(VERSIONS, version)

    async def _start(self, version: FunctionVersion, scale_index: int) -> None:
        meta = version.metadata
        assert version.spec.deployment is not None
        spec = RequestSpec(
            function_id=version.spec.function_id,
            function_version_id=meta.uid,
            nca_id=self._ledger.teams.payer(meta.namespace),
            deployment_id=version.spec.deployment.id,
            scale_index=scale_index,
            may_burst=version.spec.template.burst is not None,
        )
        # Short, since a chart builds its own names on it.
        stem = re.sub("[^a-z0-9]+", "-", version.spec.name.lower())[:24].strip("-")
        name = f"fn-{stem}-{secrets.token_hex(4)}"
        self._state.records.record(await create_record(self._client, meta.namespace, name, spec))

    async def _set_draining(self, record: InstanceRequest, *, draining: bool) -> None:
        self._state.records.record(
            await self._client.patch(RECORDS, record, {"spec": {"draining": draining}})
        )

    async def _delete(self, records: list[InstanceRequest]) -> None:
        doomed = [record for record in records if not record.deleted and not record.problem]
        await together(self._client.delete(RECORDS, record) for record in doomed)

    async def _report(
        self, seen: ObservedVersion, phase: Phase, failure: InstanceFailure | None
    ) -> FunctionVersion:
        version = seen.version
        records = seen.records
        generation = version.metadata.generation
        killed = version.spec.killed
        deployment = version.deployment
        message = failure.message if failure else ""
        if killed:
            message = killed.reason
        serving = phase in (Phase.ACTIVE, Phase.DEGRADING)
        ready = ready_condition(serving, "Killed" if killed else phase.title(), message, generation)
        if not seen.has_function:
            message = f"no Function of this namespace has the id {version.spec.function_id}"
            ready = ready_condition(False, NO_FUNCTION, message, generation)
        status = VersionStatus(
            generation,
            with_condition(version.status.conditions, ready, clock.now()),
            phase,
            deployment.id if deployment else "",
            len(records),
            sum(record.running for record in records),
            failure,
            version.id,
            has_run=version.status.has_run or any(record.running for record in records),
            cached_on=self._cached_on(seen),
        )
        return await write_status(self._client, VERSIONS, version, status)

    def _cached_on(self, seen: ObservedVersion) -> tuple[str, ...]:
        known = seen.version.status.cached_on
        if not (seen.version.spec.template.downloads and self._settings.node_cache):
            return known
        pods = (
            pod for record in seen.records if record.running for pod in self._state.pods_of.all(record.key)
        )
        in_use = sorted({pod.spec.node_name for pod in pods})
        return (*in_use, *(node for node in known if node not in in_use))[:_MOST_CACHED_NODES]
