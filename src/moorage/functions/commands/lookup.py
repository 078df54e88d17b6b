"""Finds the versions and records that a command names."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from moorage.api.meta import GROUP, ObjectMeta
from moorage.api.v1alpha1.functions import FUNCTIONS, VERSIONS, FunctionVersion
from moorage.api.v1alpha1.instances import (
    FUNCTION_ID,
    INSTANCE,
    INSTANCE_PODS,
    RECORDS,
    TASK_PREFIX,
    VERSION_ID,
    InstanceRequest,
    RecordStatus,
    RequestSpec,
    WorkloadType,
)
from moorage.api.v1alpha1.routing import BURST
from moorage.api.v1alpha1.tasks import TASKS, Task
from moorage.errors import InputError, MoorageError, quoted
from moorage.functions.decisions.traffic import call_shares
from moorage.kube.client import Client
from moorage.kube.errors import ForbiddenError


class Found(NamedTuple):
    versions: list[FunctionVersion]
    records: list[InstanceRequest]
    tasks: Sequence[Task] = ()
    hint: str = ""
    """Why nothing matched."""

    @property
    def idle(self) -> list[FunctionVersion]:
        """Versions with no instance, which the next call would wake."""
        running = {record.spec.function_version_id for record in self.records}
        return [v for v in self.versions if v.deployment and v.metadata.uid not in running]

    def version_of(self, record: InstanceRequest) -> FunctionVersion | None:
        wanted = (record.metadata.namespace, record.spec.function_version_id)
        return next((v for v in self.versions if (v.metadata.namespace, v.metadata.uid) == wanted), None)

    def task_of(self, record: InstanceRequest) -> Task | None:
        wanted = (record.metadata.namespace, record.spec.task_id)
        return next((t for t in self.tasks if (t.metadata.namespace, t.metadata.uid) == wanted), None)

    def require_scheduled(self, function: str) -> None:
        if self.records or self.idle:
            return
        note = self.hint or "it is not deployed"
        for killed in (version.spec.killed for version in self.versions if version.spec.killed):
            note = f"it was killed at {killed.at} ({killed.reason or 'no reason given'})"
        raise MoorageError(f"no scheduled function found for {quoted(function)}: {note}")


async def _orphans(client: Client, namespace: str, records: list[InstanceRequest]) -> list[InstanceRequest]:
    """Stand-ins for records that were removed by force while their pods stayed."""
    recorded, found = {record.key for record in records}, {}
    for pod in await client.list(INSTANCE_PODS, namespace, {"labelSelector": INSTANCE}):
        meta, name = pod.metadata, pod.metadata.labels[INSTANCE]
        of_task = meta.name == name and name.startswith(TASK_PREFIX)
        if pod.instance_key not in recorded and (of_task or FUNCTION_ID in meta.labels):
            kind = WorkloadType.POD if meta.name == name else WorkloadType.MINI_SERVICE
            found[pod.instance_key] = InstanceRequest(
                ObjectMeta(name, meta.namespace),
                RequestSpec(
                    meta.labels.get(FUNCTION_ID, ""),
                    meta.labels.get(VERSION_ID, ""),
                    name.removeprefix(TASK_PREFIX) if of_task else "",
                    may_burst=BURST in meta.labels,
                ),
                RecordStatus(instances={name: {"instanceType": kind.value}}),
            )
    return list(found.values())


async def everything(client: Client, namespace: str = "", *, orphans: bool = False) -> Found:
    versions, records = await client.list(VERSIONS, namespace), await client.list(RECORDS, namespace)
    if orphans:
        records += await _orphans(client, namespace, records)
    tasks: list[Task] = []
    if any(record.spec.task_id for record in records):
        # They only give their names and take a reason, so nothing about them may stop a kill.
        with suppress(MoorageError):
            tasks = await client.list(TASKS, namespace)
    return Found(versions, records, tasks)


async def visible(client: Client, namespace: str = "", *, orphans: bool = False) -> Found:
    """As `everything`, but a user who may not list all namespaces gets the context's."""
    try:
        return await everything(client, namespace, orphans=orphans)
    except ForbiddenError:
        if namespace:
            raise
    return await everything(client, client.namespace, orphans=orphans)


async def traffic_percents(client: Client, found: Found) -> dict[str, float]:
    """By a version's key. Empty for a user who may list versions and not Functions."""
    namespaces = {version.metadata.namespace for version in found.versions}
    namespace = namespaces.pop() if len(namespaces) == 1 else ""
    try:
        functions = await client.list(FUNCTIONS, namespace)
        siblings: dict[tuple[str, str], list[FunctionVersion]] = {}
        for version in await client.list(VERSIONS, namespace):
            siblings.setdefault((version.metadata.namespace, version.spec.function_id), []).append(version)
    except ForbiddenError:
        return {}
    percents: dict[str, float] = {}
    for function in functions:
        versions = siblings.get((function.metadata.namespace, function.id), [])
        takers, weights = call_shares(function, versions)
        weights = weights or [1] * len(takers)
        percents |= {version.key: 0.0 for version in versions}
        percents |= {
            one.key: round(100 * n / sum(weights), 1) for one, n in zip(takers, weights, strict=True)
        }
    return percents


async def _without_kind(client: Client, text: str) -> str:
    """NAMESPACE/NAME came first, so a namespace that is called "function" wins over the kind."""
    prefix, slash, name = text.partition("/")
    if not slash or prefix not in ("function", f"function.{GROUP}"):
        return text
    with suppress(ForbiddenError):
        if prefix == "function" and await client.list(VERSIONS, prefix):
            return text
    return name


async def find(
    client: Client,
    namespace: str,
    function: str,
    version: str = "",
    *,
    orphans: bool = False,
    reading: bool = False,
) -> Found:
    """`function` is an id, a name NAMESPACE/NAME or function/NAME. A name is in the context's namespace."""
    function = await _without_kind(client, function)
    if "/" in function:
        written, _, function = function.partition("/")
        if not written or written.strip("abcdefghijklmnopqrstuvwxyz0123456789-"):
            raise InputError(f"{quoted(written)} is not a namespace")
        if namespace not in ("", written):
            raise InputError(f"the function is named in {quoted(written)}, but --namespace is {namespace}")
        namespace = written
    if not function:
        raise InputError("name a function")
    listed = await visible(client, namespace, orphans=orphans)
    return select(listed, namespace or client.namespace, function, version, reading=reading)


def select(listed: Found, home: str, function: str, version: str = "", *, reading: bool = False) -> Found:
    """Only a command that changes nothing (`reading`) looks for a name outside `home`."""
    named = [v for v in listed.versions if v.spec.name == function]
    meant = [v for v in named if v.metadata.namespace == home] or (named if reading else [])
    ids = {v.spec.function_id for v in meant}
    places = ", ".join(sorted({f"{v.metadata.namespace}/{function}" for v in meant or named}))
    if len(ids) > 1:
        raise InputError(
            f"{len(ids)} functions are called {quoted(function)}: {places}. Give NAMESPACE/NAME, or an id."
        )
    wanted = ids.pop() if ids else function
    every = [v for v in listed.versions if v.spec.function_id == wanted]
    versions = [v for v in every if version in ("", v.id, v.metadata.uid, v.metadata.name)]
    version_ids = {version, *(v.metadata.uid for v in versions)}
    records = [r for r in listed.records if r.spec.function_id == wanted]
    hint = ""
    if not every:
        hint = f"the namespace {home} has none of that name" + (places and f". Did you mean {places}?")
    elif not versions:
        hint = f"it has no version {quoted(version)}, only {', '.join(v.metadata.name for v in every)}"
    records = [r for r in records if not version or r.spec.function_version_id in version_ids]
    return Found(versions, records, hint=hint)
