"""What `moorage function` does for a function's author, straight through Kubernetes."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import aiohttp
import msgspec

from moorage import clock
from moorage.api.fields import seconds
from moorage.api.k8s.nodes import NODES
from moorage.api.k8s.pods import PODS
from moorage.api.meta import ObjectMeta, moment, owned_by, revision
from moorage.api.v1alpha1.functions import (
    FUNCTIONS,
    VERSIONS,
    Function,
    FunctionVersion,
    Phase,
    Scale,
    Stage,
    Template,
    VersionSpec,
    default_concurrency,
)
from moorage.api.v1alpha1.instances import INSTANCE, INSTANCE_PODS
from moorage.errors import InputError, MoorageError, quoted
from moorage.functions.commands.listing import trouble
from moorage.functions.commands.lookup import Found, find
from moorage.functions.controllers.edits import edit, new_deployment
from moorage.functions.controllers.functions import version_name
from moorage.functions.decisions.pods import check_limits
from moorage.functions.decisions.traffic import APPLIED, TrafficSplit
from moorage.kube.client import Client
from moorage.kube.errors import ForbiddenError, RefusedError, StatusError


@contextmanager
def writing_versions() -> Iterator[None]:
    """Kubernetes' role edit may write a Function, and not its versions."""
    try:
        yield
    except ForbiddenError as error:
        advice = "If you have only the role edit, put this in a Function's manifest, for kubectl apply."
        raise MoorageError(f"{error}. {advice}") from None


async def create_version(client: Client, namespace: str, name: str, template: Template) -> FunctionVersion:
    """Makes the function too, if it is new."""
    check_limits(template)
    existing = await client.get(FUNCTIONS, name, namespace)
    try:
        function = existing or await client.create(FUNCTIONS, {"metadata": ObjectMeta(name, namespace)})
        meta = ObjectMeta(
            version_name(function, template), namespace, owner_references=(owned_by(FUNCTIONS, function),)
        )
        try:
            return await client.create(
                VERSIONS, FunctionVersion(meta, VersionSpec(function.id, name, template))
            )
        except RefusedError:
            if not existing:
                await client.delete(FUNCTIONS, function)
            raise
    except RefusedError as error:
        raise InputError(str(error)) if error.code in (409, 422) else error from None


async def left_behind(client: Client, made: FunctionVersion) -> list[str]:
    """The fields that the version before set, and that this one leaves at their defaults."""
    found = await find(client, made.metadata.namespace, made.spec.function_id)
    if not (others := [version for version in found.versions if version.key != made.key]):
        return []
    before = max(others, key=age_order)
    return sorted(_set_fields(before.spec.template) - _set_fields(made.spec.template) - {"image", "chart"})


def age_order(version: FunctionVersion) -> tuple[float, int]:
    """Creation times are whole seconds, so the one written last breaks a tie."""
    return seconds(version.metadata.creation_timestamp, 0), revision(version)


def _set_fields(template: Template) -> set[str]:
    def changed(item: msgspec.Struct) -> set[str]:
        plain, fields = type(item)(), msgspec.structs.fields(item)
        return {f.encode_name for f in fields if getattr(item, f.name) != getattr(plain, f.name)}

    inner = {f"inference.{name}" for name in changed(template.inference)}
    inner |= {f"resources.{name}" for name in template.resources}
    return inner | (changed(template) - {"inference", "resources"})


async def survey(
    client: Client, namespace: str, function: str, version: str
) -> tuple[list[FunctionVersion], list[FunctionVersion], Function]:
    """The versions that were named, all of the function's, and the Function."""
    found = await find(client, namespace, function, version)
    if not found.versions:
        raise MoorageError(f"no function found for {quoted(function)}: {found.hint}")
    home, function_id = found.versions[0].metadata.namespace, found.versions[0].spec.function_id
    every = (await find(client, home, function_id)).versions if version else found.versions
    for owner in await client.list(FUNCTIONS, home):
        if owner.id == function_id:
            return found.versions, every, owner
    raise MoorageError(f"the Function of {found.versions[0].key} was deleted")


async def deploy(
    client: Client,
    namespace: str,
    function: str,
    version_id: str,
    changes: Mapping[str, Any],
    *,
    dry_run: bool = False,
) -> tuple[list[FunctionVersion], list[str]]:
    """Deploys the version named, or else those with a weight and, last, the newest. It lifts their kills.

    Bounds that are not given stay. Returns the versions, and what their author should know.
    """
    named, every, owner = await survey(client, namespace, function, version_id)
    latest, split = owner.status.latest_version, TrafficSplit(owner, every)
    newest = max(named, key=lambda v: (v.metadata.name == latest, age_order(v)))
    chosen = [*(v for v in split.weighted if not version_id and v.key != newest.key), newest]
    for version in chosen:
        check_limits(version.spec.template)
    deployed = chosen
    if not dry_run:
        with writing_versions():
            deployed = [await edit(client, one, lambda fresh: _deployed(fresh, changes)) for one in chosen]
    notes, keys = [], {version.key for version in chosen}
    if changes and any(APPLIED in version.metadata.annotations for version in chosen):
        notes.append(_bounds_are_restored(owner))
    if any(split.weights.values()) and newest.key not in {version.key for version in split.weighted}:
        notes.append(f"The Function's traffic gives {newest.metadata.name} no weight.")
    for other in every if not split.weights else ():
        if other.invocable and other.key not in keys:
            command = f"undeploy {owner.metadata.namespace}/{other.spec.name} {other.metadata.name}"
            notes.append(f"Another version shares the calls. To end it: moorage function {command}")
    return deployed, notes


def _bounds_are_restored(owner: Function) -> str:
    return f"The next edit of the Function {owner.key} restores its spec.scale. Set the bounds there."


async def set_bounds(
    client: Client, namespace: str, function: str, version: str, changes: Mapping[str, Any], *, dry_run: bool
) -> tuple[list[FunctionVersion], list[str]]:
    """Returns the deployed versions that were named, and what their author should know."""
    named, _, owner = await survey(client, namespace, function, version)
    deployed = [one for one in named if one.deployment and not one.deployment.ending]
    if not deployed:
        raise MoorageError(f"{quoted(function)} is not deployed. Give the bounds to: moorage function deploy")

    def bounded(fresh: FunctionVersion) -> dict[str, Any]:
        if not fresh.deployment:
            raise MoorageError(f"{fresh.key} was stopped meanwhile, and stays so")
        scales = tuple(msgspec.structs.replace(scale, **changes) for scale in fresh.deployment.scales)
        return {
            "deployment": msgspec.structs.replace(
                fresh.deployment, scales=scales, updated_at=moment(clock.now())
            )
        }

    if not dry_run:
        with writing_versions():
            deployed = [await edit(client, one, bounded) for one in deployed]
    is_applied = any(APPLIED in one.metadata.annotations for one in deployed)
    return deployed, [_bounds_are_restored(owner)] if is_applied else []


def _deployed(version: FunctionVersion, changes: Mapping[str, Any]) -> dict[str, Any]:
    old = version.spec.deployment
    before = old.scales if old else (Scale(concurrency=default_concurrency(version.spec.llm)),)
    deployment = new_deployment([msgspec.structs.replace(scale, **changes) for scale in before])
    if old and version.deployment and old.stage is Stage.FAILED:
        # Another try, which must prove itself as the first had to.
        deployment.stage = Stage.TRIAL
    elif old and version.deployment:
        deployment.id, deployment.created_at = old.id, old.created_at
        deployment.stage = None if old.closing else old.stage
    return {"deployment": deployment, "killed": None}


async def to_undeploy(client: Client, namespace: str, function: str, version: str) -> list[FunctionVersion]:
    named, every, owner = await survey(client, namespace, function, version)
    deployed = [one for one in named if one.deployment]
    if not deployed:
        raise MoorageError(f"no scheduled function found for {quoted(function)}: it is not deployed")
    weights = TrafficSplit(owner, every).weights
    for one in deployed:
        if weights.get(one.metadata.name):
            raise InputError(
                f"the Function's traffic gives {one.metadata.name} a weight. Take that away first."
            )
    return deployed


async def undeploy(client: Client, version: FunctionVersion) -> FunctionVersion:
    """It takes no new call from now on. The controller removes each instance once its calls have ended."""

    def ending(fresh: FunctionVersion) -> dict[str, Any]:
        deployment = fresh.spec.deployment
        return {"deployment": deployment and msgspec.structs.replace(deployment, ending=True)}

    return await edit(client, version, ending)


async def wait_until_active(client: Client, version: FunctionVersion, seconds: float) -> FunctionVersion:
    deadline, meta = clock.monotonic() + seconds, version.metadata
    while version.phase is not Phase.ACTIVE:
        if version.phase in (Phase.ERROR, Phase.INACTIVE) or clock.monotonic() > deadline:
            records = (await find(client, meta.namespace, version.spec.function_id, meta.uid)).records
            failure = version.status.failure
            cause = failure.message if failure else next(filter(None, map(trouble, records)), "")
            raise MoorageError(f"{version.key} is deployed, but {version.phase}{cause and ': '}{cause}")
        await asyncio.sleep(0.2)
        version = await client.get(VERSIONS, meta.name, meta.namespace) or version
    return version


async def _simulated(client: Client, name: str) -> bool:
    with suppress(RefusedError):
        node = await client.get(NODES, name)
        return node is not None and node.simulated
    return False


async def logs(client: Client, found: Found, tail: int) -> AsyncIterator[tuple[str, str]]:
    """Each line, with its pod's name."""
    for record in found.records:
        namespace, own = record.metadata.namespace, {"labelSelector": f"{INSTANCE}={record.metadata.name}"}
        for pod in await client.list(PODS, namespace, own):
            for container in pod.spec.containers if pod.status.phase != "Pending" else ():
                path, query = (
                    INSTANCE_PODS.path(namespace, pod.metadata.name, "log"),
                    {"container": container.name},
                )
                try:
                    text = await client.call("GET", path, params=query | {"tailLines": str(tail)})
                except StatusError as error:
                    if error.code < 500 or not await _simulated(client, pod.spec.node_name):
                        raise
                    text = (
                        f"simulated: no container runs on {pod.spec.node_name}, so there is no log".encode()
                    )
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
