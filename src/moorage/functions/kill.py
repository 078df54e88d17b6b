"""Kills functions straight through Kubernetes, with no controller.

For each record: check that it can be evicted, store the kill on its version so that nothing replaces it,
evict, see the workload gone, mark it, delete the record, and see that gone.
"""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

import msgspec

from moorage.api.functions import VERSIONS, FunctionVersion, Killed
from moorage.api.instances import (
    FUNCTION_ID,
    INSTANCE,
    INSTANCE_PODS,
    RECORDS,
    VERSION_ID,
    InstanceRequest,
    RecordStatus,
    RequestSpec,
    WorkloadType,
)
from moorage.api.meta import GROUP, ObjectMeta, moment
from moorage.api.nodes import NAMESPACES
from moorage.api.routing import BURST
from moorage.errors import InputError, MoorageError, quoted
from moorage.functions.termination import all_gone, evict, mark_terminated, release
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError, ForbiddenError, NotFoundError

CLUSTER_NAME = f"{GROUP}/cluster-name"
_GRACE_SECONDS = 10
_AT_ONCE = 16


class ClusterIdentity(NamedTuple):
    id: str
    name: str


async def cluster_identity(client: Client, expected: str | None = None) -> ClusterIdentity:
    found = ClusterIdentity("", "")
    # Whoever may not read it can still kill by name: only the checks that need it fail.
    with suppress(ForbiddenError):
        if system := await client.get(NAMESPACES, "kube-system"):
            found = ClusterIdentity(system.metadata.uid, system.metadata.labels.get(CLUSTER_NAME, ""))
    if expected is not None and (not expected or expected not in found):
        raise MoorageError(f"this cluster is {found.name or found.id or 'unknown'}, not {quoted(expected)}")
    return found


class Victims(NamedTuple):
    versions: list[FunctionVersion]
    records: list[InstanceRequest]

    @property
    def idle(self) -> list[FunctionVersion]:
        """Versions with no instance, which the next call would wake."""
        running = {record.spec.function_version_id for record in self.records}
        return [v for v in self.versions if v.deployment and v.metadata.uid not in running]


class Outcome(msgspec.Struct, rename="camel"):
    namespace: str
    name: str
    function_id: str
    function_version_id: str
    terminating: bool = False
    error: str = ""


async def _strays(client: Client, namespace: str, records: list[InstanceRequest]) -> list[InstanceRequest]:
    """Stand-ins for records that were removed by force while their pods stayed."""
    recorded, found = {record.key for record in records}, {}
    for pod in await client.list(INSTANCE_PODS, namespace, {"labelSelector": f"{INSTANCE},{FUNCTION_ID}"}):
        meta, name = pod.metadata, pod.metadata.labels[INSTANCE]
        if pod.instance_key not in recorded:
            kind = WorkloadType.POD if meta.name == name else WorkloadType.MINI_SERVICE
            found[pod.instance_key] = InstanceRequest(
                ObjectMeta(name, meta.namespace),
                RequestSpec(
                    meta.labels[FUNCTION_ID], meta.labels.get(VERSION_ID, ""), may_burst=BURST in meta.labels
                ),
                RecordStatus(instances={name: {"instanceType": kind.value}}),
            )
    return list(found.values())


async def find(
    client: Client, namespace: str = "", function: str = "", version: str = "", *, strays: bool = False
) -> Victims:
    """A function is named by its id or its name, and so is a version."""
    versions, records = await client.list(VERSIONS, namespace), await client.list(RECORDS, namespace)
    if strays:
        records += await _strays(client, namespace, records)
    if not function:
        return Victims(versions, records)
    ids = {v.spec.function_id for v in versions if function in (v.spec.function_id, v.spec.name)}
    if len(ids) > 1:
        raise InputError(f"{len(ids)} functions are called {quoted(function)}. Give an id, or --namespace.")
    wanted = ids.pop() if ids else function
    versions = [v for v in versions if v.spec.function_id == wanted]
    versions = [v for v in versions if version in ("", v.metadata.uid, v.metadata.name)]
    version_ids = {version, *(v.metadata.uid for v in versions)}
    records = [r for r in records if r.spec.function_id == wanted]
    return Victims(versions, [r for r in records if not version or r.spec.function_version_id in version_ids])


def outcome_of(item: InstanceRequest | FunctionVersion) -> Outcome:
    meta = item.metadata
    version_id = item.spec.function_version_id if isinstance(item, InstanceRequest) else meta.uid
    return Outcome(meta.namespace, meta.name, item.spec.function_id, version_id)


class Kill:
    def __init__(self, client: Client, *, reason: str, force: bool, dry_run: bool, seconds: float) -> None:
        self._client, self._force, self._dry_run = client, force, dry_run
        self._killed = Killed(moment(time.time()), reason[:1024])
        self._deadline = time.monotonic() + seconds
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._versions: dict[tuple[str, str], FunctionVersion] = {}
        self._stopped: set[tuple[str, str]] = set()

    async def run(self, victims: Victims) -> list[Outcome]:
        self._versions = {(v.metadata.namespace, v.metadata.uid): v for v in victims.versions}
        items: list[InstanceRequest | FunctionVersion] = [*victims.records, *victims.idle]
        outcomes = list(await asyncio.gather(*map(self._one, items)))
        # A version that was shown may have gained instances before its kill was stored.
        known, late = {record.metadata.uid for record in victims.records}, []
        for namespace in {namespace for namespace, _ in self._stopped}:
            try:
                listed = await self._client.list(RECORDS, namespace)
            except MoorageError as error:
                outcomes.append(Outcome(namespace, "*", "", "", error=str(error)))
                continue
            for record in listed:
                if (
                    record.metadata.uid not in known
                    and (namespace, record.spec.function_version_id) in self._stopped
                ):
                    late.append(record)
        return outcomes + list(await asyncio.gather(*map(self._one, late)))

    async def _one(self, item: InstanceRequest | FunctionVersion) -> Outcome:
        outcome = outcome_of(item)
        try:
            async with self._turns:
                for instance in item.instances() if isinstance(item, InstanceRequest) else ():
                    await evict(self._client, outcome.namespace, instance, dry_run=True)
                if self._dry_run:
                    return outcome
                await self._keep_down((outcome.namespace, outcome.function_version_id))
            if isinstance(item, InstanceRequest):
                outcome.terminating = not await self._terminate(item)
        except MoorageError as error:
            outcome.error = str(error)
        return outcome

    async def _keep_down(self, key: tuple[str, str]) -> None:
        if (version := self._versions.get(key)) and key not in self._stopped:
            with suppress(NotFoundError):
                await self._client.patch(VERSIONS, version, {"spec": {"killed": self._killed}})
            self._stopped.add(key)

    async def _terminate(self, shown: InstanceRequest) -> bool:
        meta, last, lookups = shown.metadata, shown, 0
        while True:
            async with self._turns:
                record = await self._client.get(RECORDS, meta.name, meta.namespace)
                present = record is not None and record.metadata.uid == meta.uid
                last = record if record and present else last
                for instance in last.instances():
                    await evict(self._client, meta.namespace, instance, grace=_GRACE_SECONDS)
                if await all_gone(self._client, last):
                    if not present:
                        return True
                    with suppress(ConflictError, NotFoundError):
                        await self._remove(last)
            lookups += 1
            if time.monotonic() >= self._deadline and lookups > 1:
                return False
            await asyncio.sleep(min(0.05 * lookups, 1))

    async def _remove(self, record: InstanceRequest) -> None:
        record = await mark_terminated(self._client, record)
        if not record.deleted:
            await self._client.delete(RECORDS, record)
            record = (
                await self._client.get(RECORDS, record.metadata.name, record.metadata.namespace) or record
            )
        try:
            await release(self._client, record, force=self._force)
        except ForbiddenError:
            # Without the right to patch records, the finalizer is the controller's to clear.
            if self._force:
                raise
