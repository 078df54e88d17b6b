"""What is in a pod's volumes: the files that a kubelet would write, and the storage that replaces a claim."""

import dataclasses
import json
import math
import posixpath
from collections.abc import Callable, Iterator, Mapping

from moorage.api import quantity
from moorage.api.v1alpha1.pools import PoolSpec
from moorage.api.v1alpha1.routing import WITHOUT
from moorage.burst.decisions.sources import Sources, pod_field
from moorage.burst.pod_spec import FileSource, FullPod, FullVolume, Item, Projection
from moorage.burst.workload import File, Mount, Workload
from moorage.errors import InputError


def referenced(workload: Workload, pod: FullPod) -> tuple[set[str], set[str]]:
    """The names of the Secrets, and of the ConfigMaps, that are mounted."""
    mounted = {mount.volume for mount in workload.mounts}
    projections = [p for volume in pod.spec.volumes if volume.name in mounted for p in volume.projections]
    return (
        {_name(p.secret) for p in projections if p.secret},
        {_name(p.config_map) for p in projections if p.config_map},
    )


def filled(
    workload: Workload, pod: FullPod, sources: Sources, expand: Callable[[str], str]
) -> tuple[Mount, ...]:
    """The mounts with their files. Raises InputError, which names objects and keys and never a value."""
    volumes = {volume.name: volume for volume in pod.spec.volumes}
    expressions = {
        posixpath.normpath("/" + wanted.mount_path.lstrip("/")): wanted.sub_path_expr
        for wanted in pod.spec.containers[0].volume_mounts
    }
    mounts = []
    for mount in workload.mounts:
        sub_path = mount.sub_path or expand(expressions[mount.path])
        if sub_path.startswith("/") or ".." in sub_path.split("/"):
            raise InputError(f"the subPathExpr of the volume {mount.volume} leads out of it")
        sub_path = posixpath.normpath("/" + sub_path).lstrip("/")
        # What a subPath hides is not sent to the cloud.
        files = [f for f in _files(volumes[mount.volume], pod, sources) if is_inside(f.path, sub_path)]
        mounts.append(dataclasses.replace(mount, sub_path=sub_path, files=tuple(files)))
    return tuple(mounts)


def is_inside(path: str, folder: str) -> bool:
    return not folder or path == folder or path.startswith(f"{folder}/")


def with_storage(workload: Workload, pool: PoolSpec, provider: str) -> Workload:
    """Raises InputError if the pool maps one of the pod's claims to nothing at this provider."""
    if not workload.claims:
        return workload
    mapped = {volume.claim: volume for volume in pool.volumes if volume.provider == provider}
    for mount in workload.claims:
        if mount.claim not in mapped:
            raise InputError(
                f"the claim {mount.claim} is not in the pool's spec.volumes for {provider}. "
                f'If the pod can do without, annotate it {WITHOUT}: "volumes/{mount.volume}".'
            )
    mounts = (dataclasses.replace(mount, storage=mapped.get(mount.claim)) for mount in workload.mounts)
    return dataclasses.replace(workload, mounts=tuple(mounts))


def require_unshared(workload: Workload, pool: PoolSpec) -> None:
    """Raises InputError if the storage of one of the pod's claims also holds another namespace's claim."""
    for own in (mount.storage for mount in workload.claims if mount.storage):
        for other in pool.volumes:
            is_same_source = (other.provider, other.source) == (own.provider, own.source)
            if is_same_source and _namespace(other.claim) != _namespace(own.claim):
                raise InputError(
                    f"the pool maps the claims {own.claim} and {other.claim} to {own.source}, and each pod "
                    "could write to all of it. Give each namespace its own source in spec.volumes."
                )


def _namespace(claim: str) -> str:
    return claim.partition("/")[0]


def _name(source: FileSource) -> str:
    return source.name or source.secret_name


def _files(volume: FullVolume, pod: FullPod, sources: Sources) -> list[File]:
    """Of two with one path, the later wins."""
    files = {}
    for projection in volume.projections:
        assert projection.source is not None
        default_mode = (volume.projected or projection.source).default_mode
        for item, content in _contents(volume.name, projection, pod, sources):
            path = posixpath.normpath(item.path)
            files[path] = File(path, content, default_mode if item.mode is None else item.mode)
    return list(files.values())


def _contents(
    volume: str, projection: Projection, pod: FullPod, sources: Sources
) -> Iterator[tuple[Item, bytes]]:
    source = projection.source
    assert source is not None
    if projection.downward_api:
        yield from ((item, _downward(volume, item, pod).encode()) for item in source.items)
        return
    subject = f"volume {volume}: the {'Secret' if projection.secret else 'ConfigMap'} {_name(source)}"
    data = _data(projection, sources)
    if data is None and not source.optional:
        raise InputError(f"{subject} does not exist")
    for item in source.items or [Item(key, key) for key in data or ()]:
        if data and item.key in data:
            yield item, data[item.key]
        elif not source.optional:
            raise InputError(f"{subject} has no key {item.key}")


def _data(projection: Projection, sources: Sources) -> Mapping[str, bytes] | None:
    if projection.secret:
        secret = sources.secrets.get(_name(projection.secret))
        return secret.data if secret else None
    assert projection.config_map is not None
    config_map = sources.config_maps.get(_name(projection.config_map))
    if config_map is None:
        return None
    return {key: text.encode() for key, text in config_map.data.items()} | config_map.binary_data


def _downward(volume: str, item: Item, pod: FullPod) -> str:
    if item.field_ref:
        path = item.field_ref.field_path
        maps = {"metadata.labels": pod.metadata.labels, "metadata.annotations": pod.metadata.annotations}
        if path in maps:
            pairs = sorted(maps[path].items())
            return "\n".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in pairs)
        return pod_field(pod, path) or ""
    assert item.resource_field_ref is not None
    side, _, resource = item.resource_field_ref.resource.partition(".")
    resources = pod.spec.containers[0].resources
    if side == "limits" and resource not in resources.limits:
        # A kubelet would give its node's size, and the instance's is not known yet.
        raise InputError(f"volume {volume}: {item.path} is limits.{resource}, which the container lacks")
    amounts = resources.limits if side == "limits" else resources.requests
    divisor = quantity.parse(item.resource_field_ref.divisor) or 1
    return str(math.ceil(quantity.parse(amounts.get(resource, "0")) / divisor))
