"""What `moorage rollout create` and `set` write."""

from collections.abc import Iterable, Mapping
from typing import Any

from moorage.api.conversion import convert_all
from moorage.api.meta import Kind
from moorage.api.v1alpha1.rollouts import POLICIES, ROLLOUTS, NodeRollout
from moorage.errors import InputError, MoorageError, quoted
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError
from moorage.maintenance.commands.convert import CONVERTERS

_KINDS: dict[str, Kind[Any]] = {POLICIES.name: POLICIES, ROLLOUTS.name: ROLLOUTS}


async def create(client: Client, documents: Iterable[object], *, dry_run: bool) -> None:
    """Policies first, so that the rollout never lacks its own."""
    manifests = [part for part in convert_all(documents, CONVERTERS) if not isinstance(part, str)]
    for manifest in sorted(manifests, key=lambda manifest: manifest["kind"] == ROLLOUTS.name):
        kind = _KINDS.get(manifest["kind"])
        if kind is None:
            raise InputError(f"the file also has a {quoted(manifest['kind'])}. Use kubectl apply.")
        try:
            await client.call("POST", kind.path(), manifest, params=_params(dry_run))
        except ConflictError as error:
            name = manifest["metadata"]["name"]
            raise MoorageError(f"{kind.name} {name} exists already. Change it with kubectl apply.") from error


async def set_versions(
    client: Client, stored: NodeRollout, versions: Mapping[str, str], *, dry_run: bool
) -> NodeRollout:
    """Whatever depends on a package names its exact version, and so changes with it."""
    packages = stored.spec.packages
    changes: dict[str, dict[str, object]] = {}
    for name, version in versions.items():
        if name not in packages:
            raise InputError(
                f"rollout {stored.key} has no package {quoted(name)}. It has: {', '.join(packages)}."
            )
        if packages[name].container_sha:
            raise InputError(f"package {name} is pinned by its containerSHA. Change both with kubectl.")
        changes[name] = {"version": version}
    for name, package in packages.items():
        if needed := {other: versions[other] for other in package.depends_on if other in versions}:
            changes.setdefault(name, {})["dependsOn"] = needed
    return await client.patch(ROLLOUTS, stored, {"spec": {"packages": changes}}, params=_params(dry_run))


def _params(dry_run: bool) -> dict[str, str]:
    return {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
