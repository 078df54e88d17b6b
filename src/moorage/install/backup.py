"""Saves Moorage's objects in one file, and makes them again in another cluster.

What stands for something that runs is left out, since a new cluster has none of it: NodeClaims, function
instances, Faults, and the Sandboxes of a set. The controllers make those again as they are needed.
"""

import json
from collections.abc import AsyncIterator, Iterator, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import msgspec

from moorage.api.crd import Manifest
from moorage.api.k8s.config_data import CONFIG_MAPS, SECRETS
from moorage.api.k8s.nodes import NAMESPACES
from moorage.api.meta import SYSTEM_NAMESPACE, Kind, Object
from moorage.api.v1alpha1.faults import FAULTS
from moorage.api.v1alpha1.functions import FUNCTIONS, VERSIONS
from moorage.api.v1alpha1.instances import MINI_SERVICES, RECORDS
from moorage.api.v1alpha1.lasting_ids import id_note, noted_id
from moorage.api.v1alpha1.node_claims import NODE_CLAIMS
from moorage.api.v1alpha1.queries import QUERIES
from moorage.api.v1alpha1.registry_logins import REGISTRY_LOGINS, login_secret
from moorage.api.v1alpha1.sandboxes import SANDBOXES
from moorage.api.v1alpha1.tasks import TASKS, TaskPhase
from moorage.commitments.routes.liquid.routes import VERSION_MAP
from moorage.controller.components import all_components
from moorage.errors import InputError, MoorageError, quoted
from moorage.functions.decisions.pods import managed_secret
from moorage.functions.mode import MODE_MAP
from moorage.kube.client import MERGE, Client
from moorage.kube.errors import NotFoundError, RefusedError
from moorage.kube.lease import LEASES
from moorage.runtime.manifest_builders import CONTROLLER
from moorage.runtime.runtime import LEASE_NAME

LARGEST_BACKUP_MIB = 512

_LEFT_OUT = (NODE_CLAIMS, RECORDS, MINI_SERVICES, FAULTS, QUERIES)
_WITH_IDS = (FUNCTIONS.name, VERSIONS.name, TASKS.name)
_KEPT_METADATA = ("name", "namespace", "labels", "annotations", "finalizers")


class Result(StrEnum):
    CREATED = "created"
    EXISTS = "exists"
    FAILED = "failed"


class Restored(NamedTuple):
    kind: str
    key: str
    result: Result
    error: str = ""


class _Backup(msgspec.Struct):
    items: list[Manifest]


class _Item(Object):
    """What every entry of a backup must have."""

    api_version: str
    kind: str
    status: dict[str, Any] = {}


def _saved_kinds() -> list[Kind[Any]]:
    kinds = (custom.kind for component in all_components() for custom in component.kinds)
    return [kind for kind in kinds if kind not in _LEFT_OUT]


def _kinds_in_order() -> dict[tuple[str, str], Kind[Any]]:
    """A namespace comes before what is in it, and a Secret after its owner."""
    kinds: list[Kind[Any]] = [NAMESPACES, CONFIG_MAPS, *_saved_kinds(), SECRETS]
    return {(kind.api_version, kind.name): kind for kind in kinds}


async def take_backup(client: Client, *, secrets: bool) -> list[Manifest]:
    """`secrets` adds those that the gateway has stored for versions, tasks and registry logins."""
    own = [item for kind in _saved_kinds() async for item in _stored(client, kind) if _is_worth_saving(item)]
    for item in own:
        if item["kind"] in _WITH_IDS:
            _note_id(item)
        if item["kind"] == TASKS.name:
            # A task with no phase would start after a restore, and it is about to start here.
            item.setdefault("status", {}).setdefault("phase", TaskPhase.QUEUED)
    namespaces = sorted({item["metadata"].get("namespace", "") for item in own} - {""})
    named: list[tuple[Kind[Any], str, str]] = [(NAMESPACES, "", name) for name in namespaces]
    named += [(CONFIG_MAPS, SYSTEM_NAMESPACE, name) for name in (MODE_MAP, VERSION_MAP)]
    if secrets:
        owners = (item["metadata"] for item in own if item["kind"] in (VERSIONS.name, TASKS.name))
        named += [(SECRETS, meta["namespace"], managed_secret(meta["name"])) for meta in owners]
        logins = (item["metadata"] for item in own if item["kind"] == REGISTRY_LOGINS.name)
        named += [(SECRETS, meta["namespace"], login_secret(meta["name"])) for meta in logins]
    others = [await _get(client, kind, namespace, name) for kind, namespace, name in named]
    items = [*filter(None, others), *own]
    for item in items:
        item["metadata"].pop("managedFields", None)
    return items


def lacks_secrets(items: Sequence[Manifest]) -> bool:
    """Whether any object was given secrets through the gateway, and the backup has no Secret."""
    return any(map(_has_stored_secrets, items)) and all(item["kind"] != SECRETS.name for item in items)


def _has_stored_secrets(item: Manifest) -> bool:
    if item["kind"] == TASKS.name:
        return bool(item["spec"]["work"].get("secretName") == managed_secret(item["metadata"]["name"]))
    if item["kind"] == REGISTRY_LOGINS.name:
        return bool(item["spec"]["secretName"] == login_secret(item["metadata"]["name"]))
    return item["kind"] == VERSIONS.name and bool(item["spec"].get("secretNames"))


def encode_backup(items: Sequence[Manifest]) -> bytes:
    listed = {"apiVersion": "v1", "kind": "List", "items": items}
    return msgspec.json.format(msgspec.json.encode(listed), indent=1) + b"\n"


def decode_backup(data: bytes, source: str) -> list[Manifest]:
    """In the order in which to restore them. Nothing is restored from a file with anything else in it."""
    order = list(_kinds_in_order())
    try:
        # Unlike msgspec, json reads the UTF-16 and the byte order mark that a Windows shell's `>` writes.
        items = msgspec.convert(json.loads(data), _Backup).items
        heads = msgspec.convert(items, list[_Item])
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"{source} is not a file that `moorage backup` wrote: {error}") from error
    for head in heads:
        if (head.api_version, head.kind) not in order:
            raise InputError(
                f"{source} holds a {quoted(head.kind)} of {quoted(head.api_version)}, as no backup does"
            )
        if not head.metadata.name:
            raise InputError(f"{source} holds a {head.kind} with no name")
    return sorted(items, key=lambda item: order.index((item["apiVersion"], item["kind"])))


async def require_install(client: Client) -> None:
    try:
        await client.call("GET", FUNCTIONS.path(), params={"limit": "1"})
    except NotFoundError:
        raise MoorageError(
            "Moorage is not installed there. Install it first, with install.replicas=0."
        ) from None


async def require_no_leader(client: Client) -> None:
    """A controller would act on an object before its status, or the objects that it refers to, had come."""
    lease = await client.get(LEASES, LEASE_NAME, SYSTEM_NAMESPACE)
    if lease and lease.spec.holder_identity:
        raise MoorageError(
            f"the controller {quoted(lease.spec.holder_identity)} leads. Stop the controllers first: "
            f"kubectl --namespace {SYSTEM_NAMESPACE} scale deployment {CONTROLLER} --replicas=0. "
            f"If none runs, delete the Lease {LEASE_NAME}."
        )


async def restore(client: Client, items: Sequence[Manifest], *, dry_run: bool) -> list[Restored]:
    """An object that exists is left as it is, so a restore that was cut short can be run again."""
    kinds = _kinds_in_order()
    new_uids: dict[str, str] = {}
    outcomes = []
    for item in items:
        kind = kinds[item["apiVersion"], item["kind"]]
        head = msgspec.convert(item, _Item)
        try:
            stored = await _get(client, kind, head.metadata.namespace, head.metadata.name)
            result = Result.EXISTS if stored else Result.CREATED
            if not dry_run:
                stored = stored or await _create(client, kind, item, new_uids)
                new_uids[head.metadata.uid] = stored["metadata"]["uid"]
                # What was promised for the saved spec does not hold for another.
                if result is Result.CREATED or stored.get("spec") == item.get("spec"):
                    await _restore_status(client, kind, head, stored)
            outcomes.append(Restored(kind.name, head.key, result))
        except RefusedError as error:
            outcomes.append(Restored(kind.name, head.key, Result.FAILED, str(error)))
    return outcomes


async def _stored(client: Client, kind: Kind[Any]) -> AsyncIterator[Manifest]:
    async for page in client.pages(kind):
        for raw in page.items or ():
            yield msgspec.json.decode(raw)


async def _get(client: Client, kind: Kind[Any], namespace: str, name: str) -> Manifest | None:
    try:
        return msgspec.json.decode(await client.call("GET", kind.path(namespace, name)), type=Manifest)
    except NotFoundError:
        return None


def _is_worth_saving(item: Manifest) -> bool:
    meta = item["metadata"]
    of_a_set = item["kind"] == SANDBOXES.name and "ownerReferences" in meta
    return not of_a_set and "deletionTimestamp" not in meta


def _note_id(item: Manifest) -> None:
    """The first release's controller noted none."""
    head = msgspec.convert(item, _Item)
    item_id = noted_id(head) or head.status.get("functionId") or head.metadata.uid
    item["metadata"]["annotations"] = head.metadata.annotations | id_note(head, item_id)


async def _create(client: Client, kind: Kind[Any], item: Manifest, new_uids: dict[str, str]) -> Manifest:
    saved = item["metadata"]
    meta = {field: saved[field] for field in _KEPT_METADATA if field in saved}
    # The garbage collector would delete an object whose owner's UID is gone. The controller adopts versions.
    if kind is SECRETS:
        owners = (owner for owner in saved.get("ownerReferences", ()) if owner["uid"] in new_uids)
        meta["ownerReferences"] = [owner | {"uid": new_uids[owner["uid"]]} for owner in owners]
    body = {name: value for name, value in item.items() if name != "status"} | {"metadata": meta}
    created = await client.call("POST", kind.path(meta.get("namespace", "")), body)
    return msgspec.json.decode(created, type=Manifest)


async def _restore_status(client: Client, kind: Kind[Any], saved: _Item, stored: Manifest) -> None:
    """A status holds what was promised, and what has ended. A version's only tells of its instances."""
    if not saved.status or stored.get("status") or kind is VERSIONS:
        return
    for part in _with_generations(saved.status):
        was_current = part["observedGeneration"] == saved.metadata.generation
        part["observedGeneration"] = stored["metadata"]["generation"] if was_current else 0
    path = kind.path(saved.metadata.namespace, saved.metadata.name, "status")
    await client.call("PATCH", path, {"status": saved.status}, content_type=MERGE)


def _with_generations(status: Manifest) -> Iterator[Manifest]:
    for part in (status, *status.get("conditions", ())):
        if "observedGeneration" in part:
            yield part
