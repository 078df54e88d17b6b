"""Kills functions straight through Kubernetes, with no controller.

For each record: check that it can be evicted, store the kill on its version so that nothing replaces it,
evict, see the workload gone, mark it, delete the record, and see that gone.
"""

import asyncio
from contextlib import suppress
from typing import NamedTuple

import msgspec

from moorage import clock
from moorage.api.k8s.nodes import NAMESPACES
from moorage.api.meta import GROUP, moment
from moorage.api.v1alpha1.functions import VERSIONS, FunctionVersion, Killed
from moorage.api.v1alpha1.instances import FINALIZER, KILL_REASON, RECORDS, InstanceRequest
from moorage.api.v1alpha1.tasks import TASKS
from moorage.errors import MoorageError, quoted
from moorage.functions.commands.lookup import Found
from moorage.functions.controllers.termination import (
    KINDS,
    all_gone,
    delete_instance,
    gone,
    mark_terminated,
    release,
)
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError, ForbiddenError, NotFoundError, RefusedError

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


class KillOutcome(msgspec.Struct, rename="camel"):
    namespace: str
    name: str
    function_id: str
    function_version_id: str
    terminating: bool = False
    error: str = ""
    task: str = ""
    waiting_for: str = ""


def outcome_of(item: InstanceRequest | FunctionVersion, found: Found) -> KillOutcome:
    meta = item.metadata
    if isinstance(item, FunctionVersion):
        return KillOutcome(meta.namespace, meta.name, item.spec.function_id, item.id)
    task = found.task_of(item)
    spec, named = item.spec, task.metadata.name if task else item.spec.task_id
    version = found.version_of(item)
    version_id = version.id if version else spec.function_version_id
    return KillOutcome(meta.namespace, meta.name, spec.function_id, version_id, task=named)


class Kill:
    def __init__(self, client: Client, *, reason: str, force: bool, dry_run: bool, seconds: float) -> None:
        self._client, self._force, self._dry_run = client, force, dry_run
        self._killed = Killed(moment(clock.now()), reason[:1024])
        self._deadline = clock.monotonic() + seconds
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._versions: dict[tuple[str, str], FunctionVersion] = {}
        self._stopped: set[tuple[str, str]] = set()
        self._victims = Found([], [])

    async def run(self, victims: Found) -> list[KillOutcome]:
        self._victims = victims
        self._versions = {(v.metadata.namespace, v.metadata.uid): v for v in victims.versions}
        items: list[InstanceRequest | FunctionVersion] = [*victims.records, *victims.idle]
        outcomes = list(await asyncio.gather(*map(self._one, items)))
        # A version that was shown may have gained instances before its kill was stored.
        known, late = {record.metadata.uid for record in victims.records}, []
        for namespace in {namespace for namespace, _ in self._stopped}:
            try:
                listed = await self._client.list(RECORDS, namespace)
            except MoorageError as error:
                outcomes.append(KillOutcome(namespace, "*", "", "", error=str(error)))
                continue
            for record in listed:
                if (
                    record.metadata.uid not in known
                    and (namespace, record.spec.function_version_id) in self._stopped
                ):
                    late.append(record)
        return outcomes + list(await asyncio.gather(*map(self._one, late)))

    async def _one(self, item: InstanceRequest | FunctionVersion) -> KillOutcome:
        outcome = outcome_of(item, self._victims)
        try:
            async with self._turns:
                for instance in item.instances() if isinstance(item, InstanceRequest) else ():
                    await delete_instance(self._client, outcome.namespace, instance, dry_run=True)
                if self._dry_run:
                    return outcome
                uid = (
                    item.metadata.uid if isinstance(item, FunctionVersion) else item.spec.function_version_id
                )
                await self._keep_down((outcome.namespace, uid))
            if isinstance(item, InstanceRequest):
                await self._note_reason(item)
                outcome.waiting_for = await self._terminate(item)
                outcome.terminating = bool(outcome.waiting_for)
        except MoorageError as error:
            outcome.error = str(error)
        return outcome

    async def _keep_down(self, key: tuple[str, str]) -> None:
        if (version := self._versions.get(key)) and key not in self._stopped:
            with suppress(NotFoundError):
                await self._client.patch(VERSIONS, version, {"spec": {"killed": self._killed}})
            self._stopped.add(key)

    async def _note_reason(self, record: InstanceRequest) -> None:
        if task := self._victims.task_of(record):
            patch = {"metadata": {"annotations": {KILL_REASON: self._killed.reason}}}
            async with self._turns:
                with suppress(RefusedError):
                    await self._client.patch(TASKS, task, patch)

    async def _obstacle(self, record: InstanceRequest) -> str:
        namespace = record.metadata.namespace
        for instance in record.instances():
            if not await gone(self._client, namespace, instance):
                workload = await self._client.get(KINDS[instance.type], instance.name, namespace)
                held = ", ".join(workload.metadata.finalizers) if workload else ""
                return f"its {instance.type} to go" + (held and f", which has the finalizer {held}")
        if not await all_gone(self._client, record):
            return "the controller to delete its cloud instance"
        if foreign := [name for name in record.metadata.finalizers if name != FINALIZER]:
            return f"the record's finalizer {', '.join(foreign)}, which --force strips"
        return "the controller to clear the record's finalizer"

    async def _terminate(self, shown: InstanceRequest) -> str:
        """What it still waits for when the time is up. Empty once all is gone."""
        meta, last, lookups = shown.metadata, shown, 0
        while True:
            async with self._turns:
                record = await self._client.get(RECORDS, meta.name, meta.namespace)
                present = record is not None and record.metadata.uid == meta.uid
                last = record if record and present else last
                for instance in last.instances():
                    await delete_instance(
                        self._client, meta.namespace, instance, grace_seconds=_GRACE_SECONDS
                    )
                if await all_gone(self._client, last):
                    if not present:
                        return ""
                    with suppress(ConflictError, NotFoundError):
                        await self._remove(last)
            lookups += 1
            if clock.monotonic() >= self._deadline and lookups > 1:
                async with self._turns:
                    return await self._obstacle(last)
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
