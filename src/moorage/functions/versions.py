"""The autoscaler: keeps each version's records in line with its deployment and its queue."""

import asyncio
import re
import secrets
import time
from collections.abc import Iterable

import msgspec

from moorage.api.fields import ready_condition
from moorage.api.functions import FUNCTIONS, VERSIONS, Failure, FunctionVersion, Phase, VersionStatus
from moorage.api.instances import RECORDS, InstanceRequest, RequestSpec
from moorage.api.meta import moment, with_condition
from moorage.functions import scaling
from moorage.functions.catalog import QUEUE, Catalog
from moorage.functions.departures import must_leave, versions_affected
from moorage.functions.instances import create_record
from moorage.functions.scaling import Load, Member
from moorage.functions.settings import FunctionSettings
from moorage.kube.client import Client
from moorage.kube.reconciler import Reconciler, Requeue, write_status
from moorage.kube.seen import seen
from moorage.ledger.book import Change, Ledger

_MOST_STARTS = 50


class _Spells:
    """How long each of a version's records has been in some state. A new leader counts afresh."""

    def __init__(self) -> None:
        self._since: dict[str, dict[str, float]] = {}

    def seconds(self, version_id: str, records: Iterable[InstanceRequest]) -> dict[str, float]:
        """Give all that are in that state now."""
        now, before = time.monotonic(), self._since.pop(version_id, {})
        if since := {record.key: before.get(record.key, now) for record in records}:
            self._since[version_id] = since
        return {key: now - began for key, began in since.items()}


class Versions:
    """Keys are version ids."""

    def __init__(self, client: Client, catalog: Catalog, ledger: Ledger, settings: FunctionSettings) -> None:
        self._client, self._catalog, self._ledger, self._settings = client, catalog, ledger, settings
        self._draining, self._leaving = _Spells(), _Spells()
        self.work = work = Reconciler("function version", self._reconcile, workers=8)
        work.follow(catalog.versions, lambda version: (version.metadata.uid,))
        work.follow(catalog.records, lambda record: filter(None, (record.spec.function_version_id,)))
        work.follow(
            catalog.functions, lambda function: (v.metadata.uid for v in catalog.versions_of(function))
        )
        work.follow(catalog.modes, lambda _: (v.metadata.uid for v in catalog.versions.items.values()))
        work.follow(catalog.leases, lambda lease: lease.metadata.name.split(QUEUE)[1:])
        ledger.listeners.append(self._on_change)

    def _on_change(self, change: Change) -> None:
        for version_id in versions_affected(self._ledger, self._catalog, change):
            self.work.queue.add(version_id)

    async def _reconcile(self, version_id: str) -> Requeue | None:
        catalog = self._catalog
        version = catalog.version_by_id.one(version_id)
        if version is None:
            self._draining.seconds(version_id, ())
            self._leaving.seconds(version_id, ())
            # A version that cannot be read is unknown, not gone.
            if not catalog.versions.unreadable:
                every = catalog.records.items.values()
                await self._delete(
                    [r for r in every if r.spec.function_version_id == version_id and r.spec.deployment_id]
                )
            return None
        records = [record for record in catalog.records_of(version) if not record.problem]
        function = catalog.function_of(version)
        if function is None and catalog.functions.unreadable:
            return Requeue(time.time() + 5)
        deployment = version.deployment if function else None
        if deployment is None:
            await self._delete(records)
            await self._report(version, Phase.INACTIVE, records, None)
            if function is None and not records:
                await self._delete_if_orphaned(version)
            return None

        now, before = time.time(), version.status
        same = before.deployment_id == deployment.id
        current = [r for r in records if r.spec.deployment_id == deployment.id and not r.deleted]
        live = [record for record in current if not record.failed]
        failure = before.failure if same else None
        if failed := [record for record in current if record.failed]:
            last, count = failed[0], failure.in_a_row if failure else 0
            if failure is None or failure.request_id != last.metadata.uid:
                failure = Failure(moment(now), last.metadata.uid, last.status.last_reconcile_error, count + 1)
        elif failure and any(
            r.running and (r.metadata.creation_timestamp or failure.at) >= failure.at for r in live
        ):
            failure = None
        ready = sum(record.running and not record.spec.draining for record in live)
        minimum = sum(scale.min for scale in deployment.scales)
        phase = scaling.phase(minimum, ready, before.phase if same else None, failure, now)
        version = await self._report(
            version, Phase.INACTIVE if deployment.ending else phase, records, failure
        )
        await self._delete([record for record in records if record not in live])

        load, closing = catalog.load(version_id), deployment.ending or catalog.draining
        owned = bool(catalog.holder(version_id))
        informed = load.generation >= version.metadata.generation if load else not owned
        if deployment.ending and informed and not records and not (load and load.demand):
            await self._client.patch(VERSIONS, version, {"spec": {"deployment": None}}, if_unchanged=True)
            return None
        members = self._members(version_id, live)
        plan = scaling.plan(deployment, members, load, closing=closing)
        waits = now < scaling.retry_at(failure)
        start = [] if waits or catalog.draining else plan.start[:_MOST_STARTS]
        await self._carry_out(version, live, plan._replace(start=start))
        draining = [r for r in live if r.spec.draining and r.metadata.name not in plan.revive]
        await self._delete(self._drained(version_id, draining, load, owned=owned))
        unsettled = waits or draining or deployment.ending or any(member.leaving for member in members)
        return Requeue(now + 1) if unsettled else None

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

    def _members(self, version_id: str, live: list[InstanceRequest]) -> list[Member]:
        pods_of, patience = self._catalog.pods_of.all, self._settings.handover_seconds
        leaving = (r for r in live if any(must_leave(self._ledger, pod) for pod in pods_of(r.key)))
        waited = self._leaving.seconds(version_id, leaving)
        return [
            Member(
                r.metadata.name,
                r.spec.scale_index,
                r.running,
                r.spec.draining,
                r.key in waited,
                waited.get(r.key, 0) > patience,
            )
            for r in live
        ]

    async def _carry_out(
        self, version: FunctionVersion, live: list[InstanceRequest], plan: scaling.Plan
    ) -> None:
        meta, deployment = version.metadata, version.spec.deployment
        assert deployment is not None
        base = RequestSpec(version.spec.function_id, meta.uid, deployment_id=deployment.id)
        base.nca_id = self._ledger.teams.payer(meta.namespace)
        base.may_burst = version.spec.template.burst is not None
        # Short, since a chart builds its own names on it.
        stem = re.sub("[^a-z0-9]+", "-", version.spec.name.lower())[:24].strip("-")
        writes = [
            create_record(
                self._client,
                meta.namespace,
                f"fn-{stem}-{secrets.token_hex(4)}",
                msgspec.structs.replace(base, scale_index=index),
            )
            for index in plan.start
        ]
        for record in live:
            if (name := record.metadata.name) in plan.drain or name in plan.revive:
                writes.append(self._client.patch(RECORDS, record, {"spec": {"draining": name in plan.drain}}))
        done = await asyncio.gather(*writes, return_exceptions=True)
        await seen(self._catalog.records, *(item for item in done if isinstance(item, InstanceRequest)))
        for error in (item for item in done if isinstance(item, BaseException)):
            raise error

    def _drained(
        self, version_id: str, draining: list[InstanceRequest], load: Load | None, *, owned: bool
    ) -> list[InstanceRequest]:
        """Those that the queue's owner has let go, or that have had all the time that there is."""
        waited = self._draining.seconds(version_id, draining)

        def let_go(record: InstanceRequest) -> bool:
            meta = record.metadata
            released = load.released.get(meta.name) == meta.generation if load else not owned
            return released and not self._catalog.carried(meta.uid)

        return [r for r in draining if let_go(r) or waited[r.key] > self._settings.drain_seconds]

    async def _delete(self, records: list[InstanceRequest]) -> None:
        doomed = [record for record in records if not record.deleted and not record.problem]
        await asyncio.gather(*(self._client.delete(RECORDS, record) for record in doomed))

    async def _report(
        self, version: FunctionVersion, phase: Phase, records: list[InstanceRequest], failure: Failure | None
    ) -> FunctionVersion:
        generation, killed, deployment = version.metadata.generation, version.spec.killed, version.deployment
        message = killed.reason if killed else failure.message if failure else ""
        serving = phase in (Phase.ACTIVE, Phase.DEGRADING)
        ready = ready_condition(serving, "Killed" if killed else phase.title(), message, generation)
        status = VersionStatus(
            generation,
            with_condition(version.status.conditions, ready, time.time()),
            phase,
            deployment.id if deployment else "",
            len(records),
            sum(record.running for record in records),
            failure,
        )
        return await write_status(self._client, VERSIONS, version, status)
