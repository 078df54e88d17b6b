"""Helm charts: rendered by helm, checked here, and created by an account that can do little else.

Exactly what was checked is what gets created. A second rendering could differ, since templates can be random.
"""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from moorage.api.crd import Manifest
from moorage.api.k8s.pods import SCHEDULER_NAME
from moorage.api.meta import Kind, Object, owned_by
from moorage.api.v1alpha1.functions import Chart
from moorage.api.v1alpha1.instances import (
    INSTANCE,
    MINI_SERVICES,
    SERVES_IF,
    SERVES_ON,
    UNJUDGED,
    MiniService,
)
from moorage.api.v1alpha1.routing import BURST, NEBULA_ENABLED
from moorage.documents import parse_document, parse_documents
from moorage.errors import InputError, MoorageError, quoted
from moorage.functions import tenant
from moorage.functions.decisions.pods import SECRETS_MOUNT, PodAdditions
from moorage.functions.settings import FunctionSettings
from moorage.functions.tenant import RBAC
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError

READABLE = ("configmaps", "pods", "services")
"""All that a chart's own Roles may grant, and only to read."""
ALLOWED = {
    name: Kind(api_version, name, f"{name.lower()}s", Object, namespaced=True)
    for api_version, names in (
        ("v1", "ServiceAccount Secret ConfigMap PersistentVolumeClaim Service"),
        (f"{RBAC}/v1", "Role RoleBinding"),
        ("v1", "Pod"),
        ("apps/v1", "Deployment ReplicaSet StatefulSet"),
        ("batch/v1", "Job CronJob"),
    )
    for name in names.split()
}
"""In the order of creation."""

_MOST_OBJECTS, _MOST_BYTES, _RENDER_SECONDS = 300, 4 * 2**20, 60
_VOLUMES = {"name", "configMap", "secret", "projected", "persistentVolumeClaim", "emptyDir"}
_WORKLOAD_CONFIG = ("ConfigMap", "nvcf-workload-config")
_LABELS_BY_KIND = {
    "StatefulSet": ("apps.kubernetes.io/pod-index", "statefulset.kubernetes.io/pod-name"),
    "Job": ("batch.kubernetes.io/job-completion-index", "batch.kubernetes.io/job-name", "job-name"),
}
"""What Kubernetes adds to each pod, so that a Service may select by it although no template has it."""
_HOST_FIELDS = ("hostNetwork", "hostPID", "hostIPC", "nodeName", "priorityClassName")


async def render(
    settings: FunctionSettings, chart: Chart, values: Mapping[str, Any], release: str, namespace: str
) -> list[Manifest]:
    """Raises InputError for a chart that is at fault."""
    prefixes = tuple(source.rstrip("/") + "/" for source in settings.chart_sources)
    if not chart.url.startswith(prefixes) or ".." in chart.url or "%" in chart.url:
        raise InputError(f"the chart {quoted(chart.url, 200)} is not under any of functions.chartSources")
    with tempfile.TemporaryDirectory() as folder:
        command = ["template", release, chart.url, f"--namespace={namespace}", "--no-hooks", "--skip-tests"]
        for number, layer in enumerate((chart.values, values)):
            (file := Path(folder, f"{number}.json")).write_bytes(msgspec.json.encode(layer))
            command.append(f"--values={file}")
        kept = {
            k: v
            for k, v in os.environ.items()
            if k.upper().endswith("_PROXY") or k.startswith(("HELM_", "SSL_"))
        }
        env = {"PATH": os.environ.get("PATH", ""), "HOME": folder, "KUBECONFIG": os.devnull, **kept}
        text = await _run(settings.helm, command, env, Path(folder, "errors"))
    # Charts often give a label twice, and Helm takes the last.
    documents = await asyncio.to_thread(parse_documents, text, "the chart's output", keys_may_repeat=True)
    return [document for document in documents if document]


async def _run(helm: str, arguments: list[str], env: Mapping[str, str], errors: Path) -> bytes:
    pipes = asyncio.subprocess
    try:
        with errors.open("wb") as log:
            child = await asyncio.create_subprocess_exec(
                helm, *arguments, env=env, stdin=pipes.DEVNULL, stdout=pipes.PIPE, stderr=log
            )
    except OSError as error:
        raise MoorageError(f"cannot run {helm}: {error.strerror}. Set functions.helm.") from error
    assert child.stdout is not None
    text = bytearray()
    try:
        async with asyncio.timeout(_RENDER_SECONDS):
            while chunk := await child.stdout.read(2**16):
                text += chunk
                if len(text) > _MOST_BYTES:
                    raise InputError("the chart renders to more than 4 MiB")
            if await child.wait():
                raise InputError(f"helm: {' '.join(errors.read_text(errors='replace').split())[:500]}")
    except TimeoutError:
        raise InputError(f"helm did not render the chart in {_RENDER_SECONDS} s") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
    return bytes(text)


def prepare(
    objects: list[Manifest], chart: Chart, port: int, release: str, namespace: str, given: PodAdditions
) -> list[Manifest]:
    """Check a rendering, label its pods as the instance's, and mark those behind the Service. Pure."""
    if len(objects) > _MOST_OBJECTS:
        raise InputError(f"the chart has {len(objects)} objects, and may have {_MOST_OBJECTS}")
    try:
        own = {(item["kind"], item["metadata"]["name"]) for item in objects}
        for item in objects:
            for fault in _faults(item, own, namespace):
                raise InputError(f"the chart's {item['kind']} {quoted(item['metadata']['name'])} {fault}")
        # It is read and not created: its name is fixed, and instances share the namespace.
        configs = [item for item in objects if (item["kind"], item["metadata"]["name"]) == _WORKLOAD_CONFIG]
        objects = [item for item in objects if item not in configs]
        _mark_pods(objects, chart, port, release, by_workers=any(map(_judged_by_workers, configs)))
        for pod in filter(None, map(_pod_of, objects)):
            _fit(pod, given)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"the chart has a malformed object: {error!r}") from error
    return sorted(objects, key=lambda item: list(ALLOWED).index(item["kind"]))


def _pod_of(item: Manifest) -> Manifest | None:
    if item["kind"] == "Pod":
        return item
    spec = item["spec"]["jobTemplate"]["spec"] if item["kind"] == "CronJob" else item.get("spec") or {}
    return spec.get("template")


def _faults(item: Manifest, own: set[tuple[str, str]], namespace: str) -> Iterator[str]:
    kind, spec = item["kind"], item.get("spec") or {}
    if kind not in ALLOWED or item["apiVersion"] != ALLOWED[kind].api_version:
        yield "is of a kind that a function may not have"
    if (item["metadata"].get("namespace") or namespace) != namespace:
        yield "is in another namespace"
    if kind == "Service" and ((spec.get("type") or "ClusterIP") != "ClusterIP" or spec.get("externalIPs")):
        yield "must be a plain ClusterIP Service"
    if kind == "Secret" and item.get("type") == "kubernetes.io/service-account-token":
        yield "asks for an account's token"
    for granted in item.get("rules") or () if kind == "Role" else ():
        if set(granted["verbs"]) - {"get", "list", "watch"} or set(granted["resources"]) - set(READABLE):
            yield f"may only grant reading {', '.join(READABLE)}"
    if kind == "RoleBinding":
        for party in (item["roleRef"], *(item.get("subjects") or ())):
            if (party["kind"], party["name"]) not in own or (
                party.get("namespace") or namespace
            ) != namespace:
                yield "may only bind the chart's own Roles to its own ServiceAccounts"
    if pod := _pod_of(item):
        yield from _pod_faults(pod, own)


def _pod_faults(pod: Manifest, own: set[tuple[str, str]]) -> Iterator[str]:
    spec = pod["spec"]
    yield from (f"may not set {field}" for field in _HOST_FIELDS if spec.get(field))
    if {BURST, NEBULA_ENABLED} & set((pod.get("metadata") or {}).get("labels") or ()):
        yield "may not burst"
    for account in (spec.get("serviceAccountName"), spec.get("serviceAccount")):
        if account and account != "default" and ("ServiceAccount", account) not in own:
            yield "may only run as a ServiceAccount of the chart"
    for volume in spec.get("volumes") or ():
        yield from (f"may not have a volume of type {source}" for source in volume.keys() - _VOLUMES)
    for container in (*spec["containers"], *(spec.get("initContainers") or ())):
        security = container.get("securityContext") or {}
        if security.get("privileged") or (security.get("capabilities") or {}).get("add"):
            yield "may not be privileged or add capabilities"
        if any(port.get("hostPort") for port in container.get("ports") or ()):
            yield "may not set hostPort"


class _Flags(msgspec.Struct, rename="pascal", forbid_unknown_fields=True):
    status_by_worker_readiness: bool = False


class _WorkloadConfig(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    feature_flags: _Flags | None = None


def _judged_by_workers(config: Manifest) -> bool:
    source = f"the chart's {_WORKLOAD_CONFIG[1]}"
    written = parse_document(config["data"]["config.yaml"], source) or {}
    try:
        flags = msgspec.convert(written, _WorkloadConfig).feature_flags
    except msgspec.ValidationError as error:
        raise InputError(f"{source}: {str(error)[:300]}") from error
    return bool(flags and flags.status_by_worker_readiness)


def _fit(pod: Manifest, given: PodAdditions) -> None:
    spec = pod["spec"]
    pod["metadata"]["labels"] |= given.labels
    pod["metadata"]["annotations"] |= given.annotations
    if given.secret:
        volume = {"name": SECRETS_MOUNT["name"], "secret": {"secretName": given.secret, "optional": True}}
        spec["volumes"] = [*(spec.get("volumes") or ()), volume]
    for container in (*spec["containers"], *(spec.get("initContainers") or ())):
        own = [variable for variable in container.get("env") or () if variable["name"] not in given.env]
        container["env"] = [*({"name": name, "value": value} for name, value in given.env.items()), *own]
        mounts = container.get("volumeMounts") or ()
        # A chart that mounts something there itself keeps that.
        if given.secret and all(
            mount["mountPath"].rstrip("/") != SECRETS_MOUNT["mountPath"] for mount in mounts
        ):
            container["volumeMounts"] = [*mounts, SECRETS_MOUNT]


def _mark_pods(objects: list[Manifest], chart: Chart, port: int, release: str, *, by_workers: bool) -> None:
    names = (chart.service_name, f"{release}-{chart.service_name}")
    services = [
        item["spec"] for item in objects if item["kind"] == "Service" and item["metadata"]["name"] in names
    ]
    ports = [entry for spec in services[:1] for entry in spec["ports"] if entry["port"] == port]
    if not ports or not services[0].get("selector"):
        raise InputError(f"the chart has no Service {chart.service_name} with a selector and the port {port}")
    target, serving = ports[0].get("targetPort") or port, False
    for item in objects:
        pod = _pod_of(item)
        if not pod:
            continue
        meta = pod["metadata"] = pod.get("metadata") or {}
        meta["labels"] = (meta.get("labels") or {}) | {INSTANCE: release}
        written = meta.get("annotations") or {}
        notes = meta["annotations"] = {
            k: v for k, v in written.items() if k not in (SERVES_ON, SERVES_IF, UNJUDGED)
        }
        pod["spec"]["schedulerName"] = SCHEDULER_NAME
        selector = dict(services[0]["selector"])
        later = [f"{n}={selector.pop(n)}" for n in _LABELS_BY_KIND.get(item["kind"], ()) if n in selector]
        if selector.items() <= meta["labels"].items():
            if later:
                notes[SERVES_IF] = " ".join(later)
            listed = [
                entry for container in pod["spec"]["containers"] for entry in container.get("ports") or ()
            ]
            named = {entry.get("name"): entry["containerPort"] for entry in listed}
            notes[SERVES_ON], serving = str(named[target] if isinstance(target, str) else target), True
        elif by_workers:
            notes[UNJUDGED] = "true"
    if not serving:
        raise InputError(f"the Service {chart.service_name} selects none of the chart's pods")


async def install(client: Client, owner: MiniService, objects: list[Manifest]) -> None:
    """Can be run again after a crash: what this instance already owns is left as it is."""
    namespace = owner.metadata.namespace
    await tenant.bind(client, namespace)
    reference = msgspec.to_builtins(owned_by(MINI_SERVICES, owner)) | {"blockOwnerDeletion": True}
    for item in objects:
        kind, meta = ALLOWED[item["kind"]], item["metadata"]
        meta |= {"namespace": namespace, "ownerReferences": [reference], "finalizers": []}
        try:
            await tenant.call(client, "POST", kind.path(namespace), item)
        except ConflictError:
            stored = await tenant.call(client, "GET", kind.path(namespace, meta["name"]))
            owners = msgspec.json.decode(stored, type=Object).metadata.owner_references
            if all(other.uid != owner.metadata.uid for other in owners):
                raise InputError(
                    f"{kind.name} {quoted(meta['name'])} exists already. Use .Release.Name in its name."
                ) from None
