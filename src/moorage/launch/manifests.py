"""The Job for a command, and the Service by which a gang's members find each other."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from moorage.api import hami, quantity
from moorage.api.crd import Manifest
from moorage.api.k8s.pods import DISRUPTION_TARGET, GPU_TOLERATION, SCHEDULER_NAME
from moorage.api.models import GPU_MODEL
from moorage.errors import InputError, quoted

CONTAINER = "main"
RANK = "batch.kubernetes.io/job-completion-index"

_JOB_NAME = "batch.kubernetes.io/job-name"
# This convention needs no PodGroup and no setting, so it makes a gang on every install.
_GANG_NAME = "pod-group.scheduling.sigs.k8s.io/name"
_GANG_MINIMUM = "pod-group.scheduling.sigs.k8s.io/min-available"
_RENDEZVOUS_PORT = 29500
_KEPT_SECONDS = 7 * 86400
_SHARED_MEMORY = "/dev/shm"
_SHELL = ("sh", "-c", "command -v bash >/dev/null && exec bash || exec sh")
_LONGEST_NAME = 52
"""It leaves room for a rank and a random suffix in a pod's name and host name."""


@dataclass(frozen=True)
class Launch:
    """What to run. Amounts are for each node, and 0 or "" leaves one unsaid."""

    name: str
    image: str
    command: Sequence[str] = ()
    nodes: int = 1
    gpus: int = 1
    gpu_memory_mib: int = 0
    model: str = ""
    millicores: int = 0
    memory_mib: int = 0
    time_limit_seconds: int = 0
    priority_class: str = ""
    workdir: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    claims_by_path: Mapping[str, str] = field(default_factory=dict)
    stdin: bool = False
    tty: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch("[a-z]([-a-z0-9]*[a-z0-9])?", self.name) or len(self.name) > _LONGEST_NAME:
            raise InputError(
                f"--name: {quoted(self.name)} is not a name. Use up to {_LONGEST_NAME} small letters, "
                "digits and hyphens, and begin with a letter."
            )
        if not re.fullmatch(r"\S+", self.image):
            raise InputError(f"{quoted(self.image)} is not an image. Write: moorage run IMAGE -- COMMAND")
        if not self.gpus and (self.gpu_memory_mib or self.model):
            raise InputError("--gpu-memory and --model need a card, and --gpus is 0")
        if "," in self.model:
            raise InputError(
                f"--model takes one model. For any of several: --annotation {hami.USE_MODELS}=A,B"
            )
        if self.tty and not self.stdin:
            raise InputError("-t needs -i. For a time limit, write --time.")
        if self.stdin and self.is_gang:
            raise InputError("-i is for one node. To enter a member of a gang, use kubectl exec.")

    @property
    def is_gang(self) -> bool:
        return self.nodes > 1


def name_for(image: str, suffix: str) -> str:
    """`pytorch-SUFFIX` for `nvcr.io/nvidia/pytorch:25.01`."""
    repository = re.split("[:@]", image.partition("@")[0].rpartition("/")[2])[0]
    stem = re.sub("[^a-z0-9]+", "-", repository.lower()).lstrip("0123456789-")[:30].rstrip("-")
    return f"{stem or 'run'}-{suffix}"


def claims_by_path(volumes: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in volumes:
        match = re.fullmatch("([a-z0-9][-a-z0-9.]*):(/[^:]*)", text)
        if match is None:
            raise InputError(
                f"--volume: {quoted(text)} is not CLAIM:/PATH, where CLAIM names a PersistentVolumeClaim"
            )
        claim, path = match.groups()
        if path in found:
            raise InputError(f"--volume: {quoted(path)} is given twice")
        found[path] = claim
    return found


def manifests(launch: Launch, namespace: str | None) -> list[Manifest]:
    """The Job comes first."""
    metadata = _given({"name": launch.name, "namespace": namespace})
    job = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": _given({**metadata, "labels": launch.labels}),
        "spec": _job_spec(launch),
    }
    if not launch.is_gang:
        return [job]
    spec = {"clusterIP": "None", "selector": {_JOB_NAME: launch.name}, "publishNotReadyAddresses": True}
    return [job, {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}]


def _job_spec(launch: Launch) -> Manifest:
    spec: Manifest = {"backoffLimit": 0}
    if launch.is_gang:
        spec = {
            "completionMode": "Indexed",
            "completions": launch.nodes,
            "parallelism": launch.nodes,
            # Counted by index, one member's eviction does not lengthen the others' delay.
            "backoffLimitPerIndex": 0,
            "maxFailedIndexes": 0,
        }
    if not launch.stdin:
        # An evicted command runs again. One that reads its input could not be given that twice.
        rule = {"action": "Ignore", "onPodConditions": [{"type": DISRUPTION_TARGET}]}
        spec["podFailurePolicy"] = {"rules": [rule]}
    template = _given({"metadata": _pod_metadata(launch), "spec": _pod_spec(launch)})
    return spec | {"ttlSecondsAfterFinished": _KEPT_SECONDS, "template": template}


def _pod_metadata(launch: Launch) -> Manifest:
    labels = dict(launch.labels)
    annotations = dict(launch.annotations)
    if launch.is_gang:
        labels |= {_GANG_NAME: launch.name, _GANG_MINIMUM: str(launch.nodes)}
    if launch.model:
        annotations[GPU_MODEL] = launch.model
    return _given({"labels": labels, "annotations": annotations})


def _pod_spec(launch: Launch) -> Manifest:
    volumes, mounts = _volumes(launch)
    spec: Manifest = {
        "schedulerName": SCHEDULER_NAME,
        "restartPolicy": "Never",
        # The pod's deadline runs from its start, and backfill reads it. The Job's would count the wait.
        "activeDeadlineSeconds": launch.time_limit_seconds,
        "priorityClassName": launch.priority_class,
        "containers": [_container(launch) | {"volumeMounts": mounts}],
        "volumes": volumes,
    }
    if launch.gpus:
        spec["tolerations"] = [{"key": GPU_TOLERATION.key, "operator": GPU_TOLERATION.operator}]
    if launch.is_gang:
        members = {"matchLabels": {_JOB_NAME: launch.name}}
        apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": members}
        spec["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
        spec["subdomain"] = launch.name
    return _given(spec)


def _container(launch: Launch) -> Manifest:
    command = launch.command or (_SHELL if launch.stdin else ())
    limits = {
        hami.GPU: launch.gpus,
        hami.GPU_MEMORY: launch.gpu_memory_mib,
        "cpu": launch.millicores and quantity.show("cpu", launch.millicores),
        "memory": launch.memory_mib and quantity.show("memory", launch.memory_mib * 2**20),
    }
    return _given(
        {
            "name": CONTAINER,
            "image": launch.image,
            "command": [_literal(word) for word in command],
            "workingDir": launch.workdir,
            "env": _env(launch),
            "resources": _given({"limits": _given(limits)}),
            "stdin": launch.stdin,
            "stdinOnce": launch.stdin,
            "tty": launch.tty,
        }
    )


def _env(launch: Launch) -> list[Manifest]:
    """torchrun takes the default of each of its flags from PET_<FLAG>. Other launchers read bare names."""
    sources: dict[str, Manifest] = {}
    if launch.gpus:
        sources["PET_NPROC_PER_NODE"] = {"value": str(launch.gpus)}
    if launch.is_gang:
        rendezvous: dict[str, Manifest] = {
            "MASTER_ADDR": {"value": f"{launch.name}-0.{launch.name}"},
            "MASTER_PORT": {"value": str(_RENDEZVOUS_PORT)},
            "NNODES": {"value": str(launch.nodes)},
            "NODE_RANK": {"valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{RANK}']"}}},
        }
        for name, source in rendezvous.items():
            sources[name] = {"value": _literal(launch.env[name])} if name in launch.env else source
            sources[f"PET_{name}"] = sources[name]
    sources |= {name: {"value": _literal(value)} for name, value in launch.env.items()}
    return [{"name": name, **source} for name, source in sources.items()]


def _volumes(launch: Launch) -> tuple[list[Manifest], list[Manifest]]:
    """The pod's volumes, and the container's mounts."""
    claims = dict.fromkeys(launch.claims_by_path.values())
    names = {claim: f"claim-{number}" for number, claim in enumerate(claims)}
    volumes = [{"name": name, "persistentVolumeClaim": {"claimName": claim}} for claim, name in names.items()]
    mounts = [{"name": names[claim], "mountPath": path} for path, claim in launch.claims_by_path.items()]
    if _SHARED_MEMORY not in launch.claims_by_path:
        # A container's own is 64 MiB, which PyTorch's data loaders and NCCL soon fill.
        volumes.append({"name": "shm", "emptyDir": {"medium": "Memory"}})
        mounts.append({"name": "shm", "mountPath": _SHARED_MEMORY})
    return volumes, mounts


def _literal(text: str) -> str:
    """The kubelet would expand `$(NAME)`, and halve `$$`."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def _given(fields: Manifest) -> Manifest:
    return {name: value for name, value in fields.items() if value}
