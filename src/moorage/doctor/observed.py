"""What the checks know of a cluster."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from moorage.agent.settings import AgentSettings
from moorage.api.crd import Manifest
from moorage.api.k8s.admission import Configuration
from moorage.api.k8s.devices import DeviceClass, ResourceSlice
from moorage.api.k8s.nodes import Node
from moorage.api.k8s.pods import Pod
from moorage.api.k8s.resource_claims import ResourceClaim
from moorage.api.meta import Object, Wire
from moorage.kube.authentication import Action
from moorage.kube.lease import Lease
from moorage.ledger.devices import DevicePool
from moorage.ledger.hosts import Host
from moorage.placement.sources.device_pools import device_pool
from moorage.placement.sources.nodes import node_host
from moorage.runtime.manifest_builders import InstallSettings
from moorage.runtime.settings import Settings
from moorage.scheduling.settings import SchedulingSettings

COMPONENT_LABEL = "app.kubernetes.io/component"
HAMI_SCHEDULER = "hami-scheduler"
HAMI_PLUGIN = "hami-device-plugin"


class _Variable(Wire):
    name: str
    value: str = ""


class _Container(Wire):
    name: str
    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[_Variable, ...] = ()


class _Volume(Wire):
    name: str
    host_path: dict[str, str] = {}
    config_map: dict[str, Any] = {}


class _Spec(Wire):
    node_name: str = ""
    containers: tuple[_Container, ...] = ()
    volumes: tuple[_Volume, ...] = ()


class SystemPod(Object):
    """A device plugin, a scheduler or a network plugin, with the fields that say how it is set up."""

    spec: _Spec = msgspec.field(default_factory=_Spec)

    @property
    def component(self) -> str:
        return self.metadata.labels.get(COMPONENT_LABEL, "")

    @property
    def is_device_plugin(self) -> bool:
        paths = (volume.host_path.get("path", "").rstrip("/") for volume in self.spec.volumes)
        return any(path.endswith("/device-plugins") for path in paths)


class StoredPod(NamedTuple):
    pod: Pod
    manifest: Manifest


class RefusedPod(NamedTuple):
    """A dry run of one of the install's pods, and what the API server said to it."""

    workload: str
    message: str


@dataclass
class Observed:
    now: float
    settings: Settings
    """What is to be judged: the file that was given, or else the install's."""
    installed: Settings | None = None
    is_other_version: bool = False
    """Whether the install's settings are those of an older or a newer Moorage."""
    server_version: str = ""
    unreadable: dict[str, str] = field(default_factory=dict)
    """What could not be read, and why."""

    nodes: list[Node] = field(default_factory=list)
    runtimes: dict[str, str] = field(default_factory=dict)
    """By node, such as containerd://2.0.4."""
    has_autoscaler: bool = False
    namespace_labels: dict[str, dict[str, str]] = field(default_factory=dict)
    workloads: list[StoredPod] = field(default_factory=list)
    """The live pods that ask for cards, opt in, or name HAMi's scheduler."""
    own_pods: list[StoredPod] = field(default_factory=list)
    system_pods: list[SystemPod] = field(default_factory=list)
    hami_files: dict[str, str] = field(default_factory=dict)
    """The files of the ConfigMaps that HAMi's pods mount, by name."""

    has_dra: bool = False
    slices: list[ResourceSlice] = field(default_factory=list)
    device_classes: list[DeviceClass] = field(default_factory=list)
    claims: dict[str, ResourceClaim] = field(default_factory=dict)
    device_users: list[Pod] = field(default_factory=list)
    """The live pods that have ResourceClaims."""

    denied: dict[str, list[Action]] = field(default_factory=dict)
    """By user. The empty name is the caller."""
    missing_objects: list[str] = field(default_factory=list)
    unserved_kinds: list[str] = field(default_factory=list)
    refused_pods: list[RefusedPod] = field(default_factory=list)
    lease: Lease | None = None
    webhook: Configuration | None = None
    webhook_fault: str = ""

    @property
    def install(self) -> InstallSettings:
        return self.settings.section("install", InstallSettings)

    @cached_property
    def scheduling(self) -> SchedulingSettings:
        return self.settings.section("scheduling", SchedulingSettings)

    @cached_property
    def agent(self) -> AgentSettings:
        return self.settings.section("agent", AgentSettings)

    @property
    def is_acting(self) -> bool:
        """Whether Moorage is installed, and not only as a shadow."""
        return self.installed is not None and not self.installed.section("install", InstallSettings).shadow

    @cached_property
    def hosts(self) -> dict[str, Host]:
        on_node: dict[str, tuple[DevicePool, ...]] = {}
        for pool in self.pools.values():
            on_node[pool.node] = (*on_node.get(pool.node, ()), pool)
        return {
            node.key: node_host(node, on_node.get(node.key, ())) for node in self.nodes if not node.virtual
        }

    @cached_property
    def pools(self) -> dict[str, DevicePool]:
        by_pool: dict[str, list[ResourceSlice]] = {}
        for one in self.slices:
            by_pool.setdefault(one.pool_key, []).append(one)
        return {key: device_pool(slices) for key, slices in sorted(by_pool.items())}


def version_in(text: str) -> tuple[int, int] | None:
    """The first MAJOR.MINOR of a text such as v1.34.3-gke.100."""
    match = re.search(r"(\d{1,4})\.(\d{1,4})", text)
    return (int(match[1]), int(match[2])) if match else None
