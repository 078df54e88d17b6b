"""The parts of a pod that say what to run. The shared cache leaves them out, so they are fetched per pod."""

from typing import Any

import msgspec

from moorage.api.k8s.pods import Named, Resources
from moorage.api.meta import Kind, Object, Wire

_DEFAULT_MODE = 0o644


class KeyRef(Wire):
    name: str = ""
    key: str = ""
    optional: bool = False


class FieldRef(Wire):
    field_path: str


class ValueSource(Wire):
    secret_key_ref: KeyRef | None = None
    config_map_key_ref: KeyRef | None = None
    field_ref: FieldRef | None = None


class EnvVar(Wire):
    name: str
    value: str = ""
    value_from: ValueSource | None = None


class EnvSource(Wire):
    prefix: str = ""
    secret_ref: KeyRef | None = None
    config_map_ref: KeyRef | None = None


class DeclaredPort(Wire):
    container_port: int
    name: str = ""
    host_port: int = 0


class ProbeTarget(Wire):
    port: int | str = 0
    command: tuple[str, ...] = ()


class Probe(Wire):
    exec: ProbeTarget | None = None
    tcp_socket: ProbeTarget | None = None
    http_get: ProbeTarget | None = None
    grpc: ProbeTarget | None = None


class ResourceRef(Wire):
    resource: str
    divisor: str = "1"


class Item(Wire):
    """One file of a volume: a key of a ConfigMap or a Secret, or a field of the pod."""

    path: str
    key: str = ""
    mode: int | None = None
    field_ref: FieldRef | None = None
    resource_field_ref: ResourceRef | None = None


class FileSource(Wire):
    name: str = ""
    secret_name: str = ""
    optional: bool = False
    items: tuple[Item, ...] = ()
    default_mode: int = _DEFAULT_MODE


class Projection(Wire):
    config_map: FileSource | None = None
    secret: FileSource | None = None
    downward_api: FileSource | None = msgspec.field(name="downwardAPI", default=None)

    @property
    def source(self) -> FileSource | None:
        """None for what only a kubelet can supply, such as a service account's token."""
        return self.config_map or self.secret or self.downward_api


class Projected(Wire):
    sources: tuple[Projection, ...] | None = None
    default_mode: int = _DEFAULT_MODE


class EmptyDir(Wire):
    medium: str = ""


class ClaimRef(Wire):
    claim_name: str
    read_only: bool = False


class FullVolume(Projection, kw_only=True):
    name: str
    projected: Projected | None = None
    empty_dir: EmptyDir | None = None
    persistent_volume_claim: ClaimRef | None = None

    @property
    def projections(self) -> tuple[Projection, ...]:
        if self.projected:
            return self.projected.sources or ()
        return (self,) if self.source else ()


class VolumeMount(Wire):
    name: str
    mount_path: str
    sub_path: str = ""
    sub_path_expr: str = ""
    read_only: bool = False


class FullContainer(Wire):
    name: str
    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    working_dir: str = ""
    env: tuple[EnvVar, ...] = ()
    env_from: tuple[EnvSource, ...] = ()
    ports: tuple[DeclaredPort, ...] = ()
    volume_mounts: tuple[VolumeMount, ...] = ()
    volume_devices: tuple[Named, ...] = ()
    resources: Resources = msgspec.field(default_factory=Resources)
    readiness_probe: Probe | None = None
    liveness_probe: Any = None
    startup_probe: Any = None
    lifecycle: Any = None
    security_context: Any = None
    restart_policy: str = ""


class FullSpec(Wire):
    containers: tuple[FullContainer, ...]
    init_containers: tuple[Named, ...] = ()
    volumes: tuple[FullVolume, ...] = ()
    node_name: str = ""
    restart_policy: str = "Always"
    active_deadline_seconds: int | None = None
    service_account_name: str = ""
    image_pull_secrets: tuple[Named, ...] = ()
    tolerations: tuple[dict[str, Any], ...] = ()
    security_context: Any = None
    host_aliases: Any = None
    dns_config: Any = None
    resource_claims: Any = None
    host_network: bool = False
    host_pid: bool = msgspec.field(name="hostPID", default=False)
    host_ipc: bool = msgspec.field(name="hostIPC", default=False)


class FullPod(Object):
    spec: FullSpec


FULL_PODS = Kind("v1", "Pod", "pods", FullPod, namespaced=True)
