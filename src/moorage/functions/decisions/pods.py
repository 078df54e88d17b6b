"""The pod of an instance or a task. Pure."""

import math
import re
from typing import NamedTuple

import msgspec

from moorage.api import hami, quantity
from moorage.api.crd import Manifest
from moorage.api.durations import seconds
from moorage.api.k8s.pods import SCHEDULER_NAME, Pod
from moorage.api.meta import ObjectMeta, owned_by
from moorage.api.models import GPU_MODEL
from moorage.api.v1alpha1.functions import FunctionVersion, FunctionWorkload, Scale, Template, VersionSpec
from moorage.api.v1alpha1.instances import (
    FUNCTION_ID,
    INSTANCE,
    RECORDS,
    SERVES_IF,
    SERVES_ON,
    VERSION_ID,
    InstancePod,
    InstanceRequest,
    RequestSpec,
)
from moorage.api.v1alpha1.routing import (
    BURST,
    ENDPOINT,
    HANDOVER,
    PUBLISH_PORTS,
    SHARED_MEMORY_VOLUME,
    WITHOUT,
)
from moorage.api.v1alpha1.tasks import Task
from moorage.errors import InputError, quoted
from moorage.functions.decisions import progress
from moorage.functions.decisions.downloads import PodSources, add_downloads, add_pull_secrets, literal
from moorage.functions.decisions.pod_templates import MAIN, with_template
from moorage.functions.settings import FunctionSettings
from moorage.placement.sources.card_requests import GpuDefaults, read_card_requests

BACKEND = "moorage"
RESULT_FILE = "/var/task/result"
_RESULTS_MOUNT = {"name": "results", "mountPath": "/var/task/results"}
_SHARED_MEMORY = {"name": SHARED_MEMORY_VOLUME, "mountPath": "/dev/shm"}
_NO_SOURCES = PodSources()
SECRETS_MOUNT = {"name": "moorage-secrets", "mountPath": "/var/secrets", "readOnly": True}


def check_limits(work: FunctionWorkload) -> None:
    """Refuses limits with which no pod could be made or placed."""
    limits = {name: str(amount) for name, amount in work.resources.items()}
    for name, text in limits.items():
        try:
            negative = quantity.parse(text) < 0
        except InputError as error:
            hint = (
                f"{quoted(text)} is not a number of MiB, such as 8000" if name == hami.GPU_MEMORY else error
            )
            raise InputError(f"the limit {quoted(name)}: {hint}") from None
        if negative:
            raise InputError(f"the limit {quoted(name)}: {quoted(text)} is below zero")
    pod = {"metadata": {}, "spec": {"containers": [{"name": "main", "resources": {"limits": limits}}]}}
    read_card_requests(msgspec.convert(pod, Pod), GpuDefaults())


def check_pod(work: Template) -> None:
    """Refuses a template or downloads from which no pod could be made. The API server judges the rest."""
    record = InstanceRequest(ObjectMeta(), RequestSpec())
    version = FunctionVersion(ObjectMeta(), VersionSpec("", "", work))
    function_pod(record, version, Scale(), FunctionSettings())


def managed_secret(owner_name: str) -> str:
    """The Secret that the management routes write for a version or a task."""
    return f"moorage-secrets-{owner_name}"


def identity(version: FunctionVersion, scale: Scale, account: str, region: str) -> dict[str, str]:
    """What a container is told about itself."""
    return {
        "NVCF_FUNCTION_ID": version.spec.function_id,
        "NVCF_FUNCTION_VERSION_ID": version.id,
        "NVCF_FUNCTION_NAME": version.spec.name,
        "NVCF_NCA_ID": account,
        "NVCF_BACKEND": BACKEND,
        "NVCF_INSTANCETYPE": scale.instance_type or "",
        "NVCF_REGION": region,
        "NVCF_ENV": "prod",
    }


def address(pod: InstancePod, version: FunctionVersion, port: int | None = None) -> str:
    """Where a ready pod takes calls. Only a kubelet or the burst component says where a pod is."""
    notes = pod.metadata.annotations
    served = notes.get(SERVES_ON, "")
    if not (pod.ready and re.fullmatch("[1-9][0-9]{0,4}", served) and int(served) < 65536):
        return ""
    for label, _, value in (pair.partition("=") for pair in notes.get(SERVES_IF, "").split()):
        if pod.metadata.labels.get(label) != value:
            return ""
    public = notes.get(ENDPOINT, "") if version.spec.template.burst else ""
    if "://" in public:
        return public.rstrip("/") if re.fullmatch("https?://[!-~]+", public) else ""
    host = pod.status.pod_ip or public
    return host and f"http://{f'[{host}]' if ':' in host else host}:{port or served}"


class PodAdditions(NamedTuple):
    """What every pod of an instance gets, a chart's too."""

    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    env: dict[str, str] = {}
    secret: str | None = None


def pod_additions(
    record: InstanceRequest, version: FunctionVersion, scale: Scale, settings: FunctionSettings
) -> PodAdditions:
    template = version.spec.template
    return PodAdditions(
        {FUNCTION_ID: version.spec.function_id, VERSION_ID: version.metadata.uid},
        _model(scale.gpu, scale.instance_type)
        | {HANDOVER: str(settings.handover_seconds + settings.drain_seconds)},
        identity(version, scale, record.spec.nca_id, settings.region),
        None if template.burst else template.secret_name or managed_secret(version.metadata.name),
    )


def _model(gpu: str | None, instance_type: str | None) -> dict[str, str]:
    model = gpu or (instance_type or "").rpartition("GPU.")[2].rpartition("_")[0]
    return {GPU_MODEL: model} if model else {}


def function_pod(
    record: InstanceRequest,
    version: FunctionVersion,
    scale: Scale,
    settings: FunctionSettings,
    sources: PodSources = _NO_SOURCES,
) -> Manifest:
    template = version.spec.template
    pod = _pod(
        record, template, scale.instance_type, pod_additions(record, version, scale, settings), sources
    )
    port, (main,) = template.inference.port, pod["spec"]["containers"]
    probe: Manifest = {"tcpSocket": {"port": port}}
    if health := template.health:
        probe = {"timeoutSeconds": max(math.ceil(min(seconds(health.timeout), 3600)), 1)}
        if health.grpc:
            probe["grpc"] = {"port": health.port or port}
        else:
            probe["httpGet"] = {"path": health.path, "port": health.port or port}
    main |= {"ports": [{"containerPort": port}], "readinessProbe": probe | {"periodSeconds": 1}}
    pod["metadata"]["annotations"][SERVES_ON] = str(port)
    if template.burst:
        pod["metadata"]["labels"][BURST] = template.burst.pool
        # The controller asks the health route in a kubelet's place.
        waived = "readinessProbe" if template.run_as_user else "readinessProbe,securityContext"
        pod["metadata"]["annotations"] |= {PUBLISH_PORTS: f"{port}/http", WITHOUT: waived}
    else:
        _add_shared_memory(pod)
    return with_template(pod, template.pod_template)


def task_pod(record: InstanceRequest, task: Task, sources: PodSources = _NO_SOURCES) -> Manifest:
    work, meta = task.spec.work, task.metadata
    results = _RESULTS_MOUNT["mountPath"]
    progress_file = RESULT_FILE if task.status.lacks_shell else f"{results}/progress"
    env = {
        "NVCT_TASK_ID": task.id,
        "NVCT_TASK_NAME": work.name or meta.name,
        "NVCT_NCA_ID": record.spec.nca_id,
        "NVCT_RESULTS_DIR": results,
        "NVCT_PROGRESS_FILE_PATH": progress_file,
    }
    given = PodAdditions(
        {}, _model(work.gpu, work.instance_type), env, work.secret_name or managed_secret(meta.name)
    )
    pod = _pod(record, work, work.instance_type, given, sources)
    _add_shared_memory(pod)
    spec = pod["spec"]
    (main,) = spec["containers"]
    main["terminationMessagePath"] = RESULT_FILE
    main["volumeMounts"].append(_RESULTS_MOUNT)
    spec["volumes"].append({"name": _RESULTS_MOUNT["name"], "emptyDir": {}})
    if not task.status.lacks_shell:
        spec.setdefault("initContainers", []).append(progress.sidecar(main, progress_file, _RESULTS_MOUNT))
    spec |= {"restartPolicy": "Never", "terminationGracePeriodSeconds": _whole(work.grace_period)}
    if work.max_runtime:
        spec["activeDeadlineSeconds"] = max(_whole(work.max_runtime), 1)
    return with_template(pod, work.pod_template)


def _add_shared_memory(pod: Manifest) -> None:
    """A runtime's own /dev/shm has 64 MiB, which NCCL and PyTorch's data loaders overflow."""
    pod["spec"]["containers"][0]["volumeMounts"].append(_SHARED_MEMORY)
    pod["spec"]["volumes"].append({"name": SHARED_MEMORY_VOLUME, "emptyDir": {"medium": "Memory"}})


def _whole(duration: str) -> int:
    return min(math.ceil(seconds(duration)), 2**31 - 1)


def _pod(
    record: InstanceRequest,
    work: FunctionWorkload,
    instance_type: str | None,
    given: PodAdditions,
    sources: PodSources,
) -> Manifest:
    limits = {name: str(amount) for name, amount in work.resources.items()}
    if instance_type:
        limits[hami.GPU] = instance_type.rpartition("_")[2].removesuffix("x")
    variables = {variable.name: variable.value for variable in work.env} | given.env
    main: Manifest = {
        "name": MAIN,
        "image": work.image,
        "command": [literal(word) for word in work.command],
        "args": [literal(word) for word in work.args],
        "env": [{"name": name, "value": literal(value)} for name, value in variables.items()],
        "resources": {"limits": limits},
        "volumeMounts": [],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
            **({"runAsUser": work.run_as_user, "runAsNonRoot": True} if work.run_as_user else {}),
        },
    }
    spec: Manifest = {
        "schedulerName": SCHEDULER_NAME,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "containers": [main],
        "volumes": [],
    }
    if given.secret:
        main["volumeMounts"] = [SECRETS_MOUNT]
        source = {"secretName": given.secret, "optional": given.secret != work.secret_name}
        spec["volumes"] = [{"name": SECRETS_MOUNT["name"], "secret": source}]
    meta = {
        "name": record.metadata.name,
        "namespace": record.metadata.namespace,
        "labels": {INSTANCE: record.metadata.name, **given.labels},
        "annotations": dict(given.annotations),
        "ownerReferences": [msgspec.to_builtins(owned_by(RECORDS, record, controller=True))],
    }
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec}
    add_pull_secrets(pod, work.image or "", sources.logins)
    add_downloads(pod, work, sources)
    return pod
