"""What a pod asks a cloud to run. Whatever no cloud can honour is refused here, by name."""

import math
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from moorage.api import hami, quantity
from moorage.api.models import GPU_MODEL
from moorage.api.v1alpha1.pools import CloudVolume
from moorage.api.v1alpha1.routing import MIN_CUDA, NEBULA, NEBULA_ENABLED, PUBLISH_PORTS, WITHOUT
from moorage.burst.pod_spec import FullContainer, FullPod, FullVolume
from moorage.errors import InputError, quoted

ACCELERATOR_LABELS = ("moorage.dev/accelerator-type", f"{NEBULA}/accelerator-type")

_WAIVABLE = (
    *("volumes", "securityContext", "lifecycle", "hostAliases", "dnsConfig"),
    *("readinessProbe", "livenessProbe", "startupProbe", "readOnly"),
)
_ONE_VOLUME = "volumes/"
_MOST_PORTS = 10
_MOST_GPUS = 64
_STANDARD_RESOURCES = frozenset({"cpu", "memory", "ephemeral-storage"})


class Port(NamedTuple):
    number: int
    protocol: str = "http"


class Readiness(NamedTuple):
    """A command that must succeed, or else a port that must accept."""

    command: tuple[str, ...] = ()
    port: int = 0


@dataclass(frozen=True)
class Login:
    server: str
    username: str
    password: str = field(repr=False)


@dataclass(frozen=True)
class File:
    path: str
    """Inside its volume."""
    content: bytes = field(repr=False)
    mode: int


@dataclass(frozen=True)
class Mount:
    """A volume in the container. It is a claim if it has `claim`, and otherwise a folder with `files`."""

    volume: str
    path: str
    sub_path: str = ""
    read_only: bool = False
    files: tuple[File, ...] = ()
    is_empty_dir: bool = False
    in_memory: bool = False
    claim: str = ""
    """NAMESPACE/NAME of a PersistentVolumeClaim."""
    storage: CloudVolume | None = None
    """What the pool maps the claim to, at the provider in question."""

    @property
    def storage_path(self) -> str:
        """The folder of the storage that is mounted; empty for all of it."""
        base = self.storage.path if self.storage else ""
        return posixpath.normpath(posixpath.join("/", base, self.sub_path)).lstrip("/")


@dataclass(frozen=True)
class Workload:
    image: str
    command: tuple[str, ...] = field(default=(), repr=False)
    args: tuple[str, ...] = field(default=(), repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    login: Login | None = None
    working_dir: str = ""
    gpus: int = 0
    accelerator: str = ""
    """Empty: any card will do that has the memory and passes the two lists of parts of model names."""
    gpu_memory_mib: int = 0
    model: str = ""
    use_models: tuple[str, ...] = ()
    avoid_models: tuple[str, ...] = ()
    vcpus: float = 0
    ram_mib: int = 0
    disk_gib: int = 0
    restart_policy: str = "Always"
    deadline_seconds: int | None = None
    first_port: int = 0
    published: tuple[Port, ...] = ()
    readiness: Readiness | None = None
    mounts: tuple[Mount, ...] = ()
    """Outer ones first."""
    waived_volumes: tuple[str, ...] = ()
    min_cuda_version: str = ""

    @property
    def claims(self) -> list[Mount]:
        return [mount for mount in self.mounts if mount.claim]

    @property
    def finite(self) -> bool:
        """Whether it matters that the command exits, and how."""
        return self.restart_policy != "Always"


def read_workload(pod: FullPod) -> Workload:
    """All but the environment, the login and the files, which are added just before something is rented."""
    meta, spec, main = pod.metadata, pod.spec, pod.spec.containers[0]
    waived = _waivers(pod)
    _refuse_unsupported(pod, waived)
    if not re.fullmatch(r"[A-Za-z0-9][\w.:/@+-]{0,1023}", main.image, re.ASCII):
        raise InputError(f"spec.containers[0].image, {quoted(main.image)}, is not an image reference.")
    asked = main.resources.limits | main.resources.requests

    def amount(resource: str) -> int:
        return quantity.amount(resource, asked.get(resource, "0"))

    accelerator = next(filter(None, map(meta.labels.get, ACCELERATOR_LABELS)), "")
    return Workload(
        image=main.image,
        command=main.command,
        args=main.args,
        working_dir=main.working_dir,
        gpus=_gpus(pod, accelerator),
        accelerator=accelerator,
        gpu_memory_mib=amount(hami.GPU_MEMORY),
        model=meta.annotations.get(GPU_MODEL, ""),
        use_models=hami.comma_list(meta.annotations.get(hami.USE_MODELS, "")),
        avoid_models=hami.comma_list(meta.annotations.get(hami.AVOID_MODELS, "")),
        vcpus=amount("cpu") / 1000,
        ram_mib=math.ceil(amount("memory") / 2**20),
        disk_gib=math.ceil(amount("ephemeral-storage") / 2**30),
        restart_policy=spec.restart_policy,
        deadline_seconds=spec.active_deadline_seconds,
        first_port=main.ports[0].container_port if main.ports else 0,
        published=_published(meta.annotations.get(PUBLISH_PORTS, "")),
        readiness=None if "readinessProbe" in waived else _readiness(main),
        mounts=_mounts(pod, waived),
        waived_volumes=tuple(v.name for v in _own_volumes(pod) if _ONE_VOLUME + v.name in waived),
        min_cuda_version=_min_cuda_version(meta.annotations.get(MIN_CUDA, "")),
    )


def _waivers(pod: FullPod) -> tuple[str, ...]:
    """What the pod can do without. `volumes` stands for each of them."""
    waived = hami.comma_list(pod.metadata.annotations.get(WITHOUT, ""))
    volumes = [_ONE_VOLUME + volume.name for volume in _own_volumes(pod)]
    for name in waived:
        if name not in (*_WAIVABLE, *volumes):
            known = ", ".join((*_WAIVABLE, *volumes))
            raise InputError(f"{WITHOUT} has the unknown value {quoted(name)}. Use: {known}.")
    return (*waived, *volumes) if "volumes" in waived else waived


def _own_volumes(pod: FullPod) -> list[FullVolume]:
    """Less the service account's, which Kubernetes adds to every pod."""
    return [v for v in pod.spec.volumes if not (v.name.startswith("kube-api-access-") and v.projected)]


def _is_deliverable(volume: FullVolume) -> bool:
    if volume.projected:
        return all(projection.source for projection in volume.projections)
    if volume.empty_dir:
        return volume.empty_dir.medium in ("", "Memory")
    return bool(volume.source or volume.persistent_volume_claim)


def _mounts(pod: FullPod, waived: tuple[str, ...]) -> tuple[Mount, ...]:
    volumes = {v.name: v for v in _own_volumes(pod) if _ONE_VOLUME + v.name not in waived}
    mounts = []
    for wanted in pod.spec.containers[0].volume_mounts:
        volume = volumes.get(wanted.name)
        if volume is None:
            continue
        path = posixpath.normpath("/" + wanted.mount_path.lstrip("/"))
        if path == "/" or ":" in path:
            raise InputError(f"the volume {volume.name} cannot be mounted at {quoted(wanted.mount_path)}.")
        claim = volume.persistent_volume_claim
        read_only = wanted.read_only or bool(claim and claim.read_only)
        mount = Mount(
            volume.name,
            path,
            sub_path=wanted.sub_path,
            read_only=bool(volume.projections) or (read_only and "readOnly" not in waived),
            is_empty_dir=volume.empty_dir is not None,
            in_memory=volume.empty_dir is not None and volume.empty_dir.medium == "Memory",
            claim=f"{pod.metadata.namespace}/{claim.claim_name}" if claim else "",
        )
        mounts.append(mount)
    return tuple(sorted(mounts, key=lambda mount: mount.path))


def _min_cuda_version(text: str) -> str:
    if text and not re.fullmatch(r"[0-9]{1,2}\.[0-9]{1,2}", text):
        raise InputError(f"{MIN_CUDA} is {quoted(text)}. Write a version such as 12.8.")
    return text


def _gpus(pod: FullPod, accelerator: str) -> int:
    resources = pod.spec.containers[0].resources
    asked = resources.requests | resources.limits
    if hami.GPU in asked:
        count = quantity.amount(hami.GPU, asked[hami.GPU])
    else:
        count = int(bool(accelerator) or not hami.RESOURCES.isdisjoint(asked))
    if count > _MOST_GPUS:
        raise InputError(f"{hami.GPU} is {count}, and one instance has at most {_MOST_GPUS} cards.")
    if count and not accelerator and pod.metadata.labels.get(NEBULA_ENABLED) == "true":
        raise InputError(f"the pod asks for {hami.GPU} without the label {ACCELERATOR_LABELS[1]}. Add it.")
    return count or int(bool(accelerator))


def _refuse_unsupported(pod: FullPod, waived: tuple[str, ...]) -> None:
    refused = [(path, name) for path, name in _unsupported(pod) if name not in waived]
    if not refused:
        return
    names = dict.fromkeys(name for _, name in refused)
    fix = f'If the pod can do without, annotate it {WITHOUT}: "{",".join(names)}".'
    raise InputError(
        f"a cloud cannot honour {', '.join(path for path, _ in refused[:8])}. "
        + (fix if all(names) else "It runs one container, apart from any node.")
    )


def _unsupported(pod: FullPod) -> Iterator[tuple[str, str]]:
    """Each field's path, and the word that waives it if one does."""
    spec, main = pod.spec, pod.spec.containers[0]
    for index, container in enumerate(spec.containers[1:], 1):
        yield f"spec.containers[{index}] ({container.name})", ""
    for index, init in enumerate(spec.init_containers):
        yield f"spec.initContainers[{index}] ({init.name})", ""
    devices = {device.name for device in main.volume_devices}
    for volume in _own_volumes(pod):
        if volume.name in devices or not _is_deliverable(volume):
            yield f"spec.volumes[{spec.volumes.index(volume)}] ({volume.name})", _ONE_VOLUME + volume.name
    fields: dict[str, Any] = {
        "hostNetwork": spec.host_network,
        "hostPID": spec.host_pid,
        "hostIPC": spec.host_ipc,
        "resourceClaims": spec.resource_claims,
        "securityContext": spec.security_context,
        "hostAliases": spec.host_aliases,
        "dnsConfig": spec.dns_config,
        "containers[0].securityContext": main.security_context,
        "containers[0].lifecycle": main.lifecycle,
        "containers[0].livenessProbe": main.liveness_probe,
        "containers[0].startupProbe": main.startup_probe,
        "containers[0].restartPolicy": main.restart_policy,
        "containers[0].ports[].hostPort": any(port.host_port for port in main.ports),
    }
    for path, value in fields.items():
        if value:
            name = path.rpartition(".")[2]
            yield f"spec.{path}", name if name in _WAIVABLE else ""
    for resource in sorted({*main.resources.requests, *main.resources.limits} - _STANDARD_RESOURCES):
        if resource not in hami.RESOURCES:
            yield f"the resource {resource}", ""


def _published(text: str) -> tuple[Port, ...]:
    ports = {}
    for item in hami.comma_list(text):
        match = re.fullmatch(r"([1-9][0-9]{0,4})(?:/(http|tcp))?", item.lower())
        if not match or int(match[1]) > 65535:
            raise InputError(f"{PUBLISH_PORTS} has {quoted(item)}. Write ports as 8000/http or 22/tcp.")
        ports[match[1]] = Port(int(match[1]), match[2] or "http")
    if len(ports) > _MOST_PORTS:
        raise InputError(f"{PUBLISH_PORTS} may name at most {_MOST_PORTS} ports.")
    return tuple(ports.values())


def _readiness(main: FullContainer) -> Readiness | None:
    probe = main.readiness_probe
    if probe is None:
        return None
    if probe.exec:
        return Readiness(command=probe.exec.command)
    target = probe.tcp_socket or probe.http_get or probe.grpc
    port = target.port if target else 0
    if isinstance(port, str):
        port = next((declared.container_port for declared in main.ports if declared.name == port), 0)
    if not port:
        raise InputError("spec.containers[0].readinessProbe names a port that the container lacks.")
    return Readiness(port=port)
