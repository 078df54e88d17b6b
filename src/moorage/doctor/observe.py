"""Reads a cluster. What cannot be read is noted, and the rest is still looked at."""

import contextlib
from collections.abc import Iterator

import msgspec

from moorage import clock, install
from moorage.api.k8s.admission import CONFIGURATIONS
from moorage.api.k8s.config_data import CONFIG_MAPS
from moorage.api.k8s.devices import DEVICE_CLASSES, RESOURCE_SLICES
from moorage.api.k8s.nodes import NAMESPACES, NODES, Node
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.k8s.resource_claims import RESOURCE_CLAIMS, claim_keys
from moorage.api.meta import SYSTEM_NAMESPACE, Wire
from moorage.api.v1alpha1.routing import opts_in
from moorage.controller.components import sections
from moorage.doctor import trials
from moorage.doctor.observed import HAMI_PLUGIN, HAMI_SCHEDULER, Observed, StoredPod, SystemPod
from moorage.errors import InputError
from moorage.kube.client import Client
from moorage.kube.errors import NotFoundError, StatusError, UndecodableError
from moorage.kube.lease import LEASES
from moorage.placement.sources.card_requests import pod_vendors
from moorage.runtime.manifest_builders import NAME_LABEL, SETTINGS_MAP
from moorage.runtime.runtime import LEASE_NAME
from moorage.runtime.settings import Settings
from moorage.scheduling.controllers.webhook_enforcement import why_unreachable
from moorage.scheduling.webhook_manifests import PROBE_HOOK, WEBHOOK

_LIVE = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}


class _Version(Wire):
    git_version: str = ""


class _NodeInfo(Wire):
    container_runtime_version: str = ""


class _NodeStatus(Wire):
    node_info: _NodeInfo = msgspec.field(default_factory=_NodeInfo)


class _NodeRuntime(Wire):
    status: _NodeStatus = msgspec.field(default_factory=_NodeStatus)


async def observe(client: Client, settings: Settings) -> Observed:
    """Raises if the cluster cannot be reached at all."""
    sections(settings)
    version = msgspec.json.decode(await client.call("GET", "/version"), type=_Version)
    observed = Observed(clock.now(), settings, server_version=version.git_version)
    steps = {
        "the install's settings": _read_settings,
        "nodes": _read_nodes,
        "whether an autoscaler runs": _find_autoscaler,
        "namespaces": _read_namespaces,
        "pods": _read_pods,
        "DRA's objects": _read_devices,
        "HAMi's settings": _read_hami_files,
        "the leader's Lease": _read_lease,
        "the webhook": _try_webhook,
        "the install's objects": trials.find_missing_objects,
        "rights": trials.review_rights,
        "whether the install's pods are admitted": trials.try_pods,
    }
    for what, step in steps.items():
        with noting_failure(observed, what):
            await step(client, observed)
    return observed


@contextlib.contextmanager
def noting_failure(observed: Observed, what: str) -> Iterator[None]:
    try:
        yield
    except (StatusError, UndecodableError, msgspec.ValidationError) as error:
        observed.unreadable[what] = str(error)


async def _read_settings(client: Client, observed: Observed) -> None:
    stored = await client.get(CONFIG_MAPS, SETTINGS_MAP, SYSTEM_NAMESPACE)
    if stored is None:
        return
    text = stored.data.get("settings.yaml", "")
    try:
        installed = Settings().over(text, SETTINGS_MAP)
        known = install.values(installed)
    except InputError:
        observed.installed = Settings()
        observed.is_other_version = True
        return
    observed.installed = installed
    # An install stores every setting that its version has, but for those that are null.
    observed.is_other_version = any(
        value is not None and key not in installed.sections.get(name, {})
        for name, section in known.items()
        for key, value in section.items()
    )
    if not observed.settings.from_file:
        observed.settings = observed.settings.over(text, SETTINGS_MAP)


async def _read_nodes(client: Client, observed: Observed) -> None:
    async for page in client.pages(NODES):
        for raw in page.items or ():
            with noting_failure(observed, "one of the nodes"):
                node = msgspec.json.decode(raw, type=Node)
                observed.nodes.append(node)
                info = msgspec.json.decode(raw, type=_NodeRuntime).status.node_info
                observed.runtimes[node.key] = info.container_runtime_version


async def _find_autoscaler(client: Client, observed: Observed) -> None:
    """By their traces, since a cloud may run either of them out of sight."""
    by_karpenter = any("karpenter.sh/nodepool" in node.metadata.labels for node in observed.nodes)
    status = await client.get(CONFIG_MAPS, "cluster-autoscaler-status", "kube-system")
    observed.has_autoscaler = by_karpenter or status is not None


async def _read_namespaces(client: Client, observed: Observed) -> None:
    observed.namespace_labels = {item.key: item.metadata.labels for item in await client.list(NAMESPACES)}


async def _read_pods(client: Client, observed: Observed) -> None:
    async for page in client.pages(PODS, params=_LIVE):
        for raw in page.items or ():
            with noting_failure(observed, "one of the pods"):
                keep_if_relevant(raw, observed)


def keep_if_relevant(raw: bytes | msgspec.Raw, observed: Observed) -> None:
    pod = msgspec.json.decode(raw, type=Pod)
    meta = pod.metadata
    if claim_keys(pod):
        observed.device_users.append(pod)
    if meta.namespace == SYSTEM_NAMESPACE and meta.labels.get(NAME_LABEL, "").startswith("moorage-"):
        observed.own_pods.append(StoredPod(pod, msgspec.json.decode(raw)))
    elif pod_vendors(pod) or opts_in(pod) or pod.spec.scheduler_name == HAMI_SCHEDULER:
        observed.workloads.append(StoredPod(pod, msgspec.json.decode(raw)))
    else:
        other = msgspec.json.decode(raw, type=SystemPod)
        is_daemon = any(owner.kind == "DaemonSet" for owner in meta.owner_references)
        if is_daemon or other.is_device_plugin or other.component in (HAMI_SCHEDULER, HAMI_PLUGIN):
            observed.system_pods.append(other)


async def _read_devices(client: Client, observed: Observed) -> None:
    # Kubernetes before 1.34 does not have these kinds.
    with contextlib.suppress(NotFoundError):
        observed.slices = await client.list(RESOURCE_SLICES)
        observed.has_dra = True
        observed.device_classes = await client.list(DEVICE_CLASSES)
        observed.claims = {claim.key: claim for claim in await client.list(RESOURCE_CLAIMS)}


async def _read_hami_files(client: Client, observed: Observed) -> None:
    mounted = {
        (pod.metadata.namespace, volume.config_map["name"])
        for pod in observed.system_pods
        if pod.component in (HAMI_SCHEDULER, HAMI_PLUGIN)
        for volume in pod.spec.volumes
        if "name" in volume.config_map
    }
    for namespace, name in sorted(mounted):
        if found := await client.get(CONFIG_MAPS, name, namespace):
            # An old scheduler's own config.json must not hide the plugin's.
            observed.hami_files |= {
                file: text
                for file, text in found.data.items()
                if file != "config.json" or "nodeconfig" in text
            }


async def _read_lease(client: Client, observed: Observed) -> None:
    if observed.is_acting:
        observed.lease = await client.get(LEASES, LEASE_NAME, SYSTEM_NAMESPACE)


async def _try_webhook(client: Client, observed: Observed) -> None:
    observed.webhook = await client.get(CONFIGURATIONS, WEBHOOK)
    if observed.is_acting and observed.webhook and observed.webhook.hook(PROBE_HOOK):
        observed.webhook_fault = await why_unreachable(client)
