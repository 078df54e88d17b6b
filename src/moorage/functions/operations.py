"""What `moorage function` does for a function's author, straight through Kubernetes."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

import aiohttp
import msgspec

from moorage.api.functions import FUNCTIONS, VERSIONS, FunctionVersion, Phase, Scale, Template, VersionSpec
from moorage.api.instances import INSTANCE, INSTANCE_PODS, InstanceRequest, owned_by
from moorage.api.meta import ObjectMeta
from moorage.api.pods import PODS
from moorage.errors import InputError, MoorageError, quoted
from moorage.functions.declared import change, new_deployment, version_name
from moorage.functions.kill import Victims, find
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError, RefusedError


class Row(msgspec.Struct, rename="camel"):
    """A version, or records whose version is gone."""

    function_id: str
    function_version_id: str
    namespace: str
    name: str
    action: str
    request_status: str
    phase: str
    status: str
    instance_count: int
    instances: list[dict[str, str]]
    errors: list[str]


def rows(found: Victims) -> list[Row]:
    versions = {(v.metadata.namespace, v.metadata.uid): v for v in found.versions}
    groups: dict[tuple[str, str], list[InstanceRequest]] = {key: [] for key in versions}
    for record in found.records:
        groups.setdefault((record.metadata.namespace, record.spec.function_version_id), []).append(record)
    return [_row(key, versions.get(key), records) for key, records in groups.items()]


def _row(key: tuple[str, str], version: FunctionVersion | None, records: list[InstanceRequest]) -> Row:
    order = ("ACTIVE", "DEPLOYING", "DRAINING", "FAILED")
    best = min(records, key=lambda record: order.index(record.phase), default=None)
    instances = [
        {
            "id": one.name,
            "instanceType": one.type.value,
            "status": one.status,
            "lastReportedStatus": one.reported,
        }
        for record in records
        if not record.problem
        for one in record.instances()
    ]
    errors = [
        f"{r.metadata.name}: {text}" for r in records if (text := r.problem or r.status.last_reconcile_error)
    ]
    if version and version.status.failure:
        errors.append(version.status.failure.message)
    return Row(
        version.spec.function_id if version else records[0].spec.function_id,
        key[1],
        key[0],
        version.spec.name if version else "",
        best.spec.action if best else "",
        best.status.request_status if best else "",
        best.phase if best else "IDLE" if version and version.invocable else "INACTIVE",
        "" if version is None else "KILLED" if version.spec.killed else version.phase,
        len(instances),
        instances,
        errors,
    )


async def create_version(client: Client, namespace: str, name: str, template: Template) -> FunctionVersion:
    """Makes the function too, if it is new."""
    existing = await client.get(FUNCTIONS, name, namespace)
    try:
        function = existing or await client.create(FUNCTIONS, {"metadata": ObjectMeta(name, namespace)})
        meta = ObjectMeta(
            version_name(function, template), namespace, owner_references=(owned_by(FUNCTIONS, function),)
        )
        try:
            return await client.create(
                VERSIONS, FunctionVersion(meta, VersionSpec(function.metadata.uid, name, template))
            )
        except RefusedError:
            if not existing:
                await client.delete(FUNCTIONS, function)
            raise
    except RefusedError as error:
        raise InputError(str(error)) if error.code in (409, 422) else error from None


async def deploy(
    client: Client, namespace: str, function: str, version_id: str, changes: Mapping[str, Any]
) -> FunctionVersion:
    """Deploys the newest version unless one is named, and lifts a kill. Bounds that are not given stay."""
    while True:
        versions = (await find(client, namespace, function, version_id)).versions
        if not versions:
            raise MoorageError(f"there is no function {quoted(function)} with such a version")
        owners = await client.list(FUNCTIONS, versions[0].metadata.namespace)
        latest = {f.status.latest_version for f in owners if f.metadata.uid == versions[0].spec.function_id}
        version = max(versions, key=lambda v: (v.metadata.name in latest, v.metadata.creation_timestamp))
        old = version.spec.deployment
        scales = [msgspec.structs.replace(scale, **changes) for scale in (old.scales if old else (Scale(),))]
        deployment = new_deployment(scales)
        if old and version.deployment:
            deployment.id, deployment.created_at = old.id, old.created_at
        try:
            return await change(client, version, deployment=deployment, killed=None)
        except ConflictError:
            continue
        except RefusedError as error:
            raise InputError(str(error)) if error.code == 422 else error from None


async def wait_until_active(client: Client, version: FunctionVersion, seconds: float) -> FunctionVersion:
    deadline, meta = time.monotonic() + seconds, version.metadata
    while version.phase is not Phase.ACTIVE:
        if version.phase in (Phase.ERROR, Phase.INACTIVE) or time.monotonic() > deadline:
            cause = f": {version.status.failure.message}" if version.status.failure else ""
            raise MoorageError(f"{version.key} is deployed, but {version.phase}{cause}")
        await asyncio.sleep(0.2)
        version = await client.get(VERSIONS, meta.name, meta.namespace) or version
    return version


async def logs(client: Client, found: Victims, tail: int) -> AsyncIterator[tuple[str, str]]:
    """Each line, with its pod's name."""
    for record in found.records:
        namespace, own = record.metadata.namespace, {"labelSelector": f"{INSTANCE}={record.metadata.name}"}
        for pod in await client.list(PODS, namespace, own):
            for container in pod.spec.containers if pod.status.phase != "Pending" else ():
                path, query = (
                    INSTANCE_PODS.path(namespace, pod.metadata.name, "log"),
                    {"container": container.name},
                )
                text = await client.call("GET", path, params=query | {"tailLines": str(tail)})
                for line in text.decode(errors="replace").splitlines():
                    yield pod.metadata.name, line


async def invoke(
    gateway: str, key: str, function_id: str, version_id: str, body: bytes, *, stream: bool, seconds: float
) -> AsyncIterator[bytes]:
    """Calls in the polling form, and yields the reply as it comes."""
    root = f"{gateway.rstrip('/')}/v2/nvcf/pexec"
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    headers |= {"Accept": "text/event-stream"} if stream else {}
    url = f"{root}/functions/{function_id}" + (f"/versions/{version_id}" if version_id else "")
    try:
        async with (
            asyncio.timeout(seconds),
            aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout()) as session,
        ):
            reply = await session.post(url, data=body, allow_redirects=False)
            while reply.status == 202 and not stream:
                reply.release()
                reply = await session.get(
                    f"{root}/status/{reply.headers['NVCF-REQID']}", allow_redirects=False
                )
            async with reply:
                if reply.status >= 400:
                    raise MoorageError(f"HTTP {reply.status}: {(await reply.text(errors='replace'))[:1000]}")
                async for chunk in reply.content.iter_any():
                    yield chunk
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise MoorageError(f"the call to {gateway} failed: {str(error) or 'no reply in time'}") from error
