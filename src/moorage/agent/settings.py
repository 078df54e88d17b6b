"""The `agent` section of the settings."""

from enum import StrEnum
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from moorage.agent.causes import APPLICATION_XIDS, FATAL_NVLINK_ERROR, Check, is_cause
from moorage.api.meta import Object
from moorage.api.v1alpha1.faults import Action
from moorage.api.v1alpha1.handover import LIBRARY_FOLDER
from moorage.errors import quoted
from moorage.runtime.settings import ComponentSection, Port, Section

PLUGIN_DIR = "/var/lib/kubelet/device-plugins"

_Scale = Annotated[float, Meta(gt=0, le=100)]
_SplitCount = Annotated[int, Meta(ge=1, le=100)]
_LogLevel = Annotated[int, Meta(ge=0, le=4)]
_MemoryMib = Annotated[int, Meta(ge=0, le=2**24)]
_HostPath = Annotated[str, Meta(pattern="^/.")]
_CdiName = Annotated[str, Meta(pattern=r"^[-\w.]+/[-\w.]+=[-\w.:]+$")]


class WantedHandover(StrEnum):
    AUTO = "auto"
    CDI = "cdi"
    ENV = "env"


class NodeSettings(Section, omit_defaults=True):
    """Settings for the nodes that have this name, if it is given, and these labels."""

    name: str = ""
    labels: dict[str, str] = {}
    device_split_count: _SplitCount | None = None
    device_memory_scaling: _Scale | None = None
    device_core_scaling: _Scale | None = None
    pre_configured_device_memory: _MemoryMib | None = None
    exclude_cards: tuple[int | str, ...] | None = None
    library_log_level: _LogLevel | None = None
    handover: WantedHandover | None = None
    container_env: dict[str, str] | None = None
    cdi_devices: tuple[_CdiName, ...] | None = None

    def selects(self, node: Object) -> bool:
        return self.name in ("", node.metadata.name) and self.labels.items() <= node.metadata.labels.items()

    @property
    def changes(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self)
        del fields["name"], fields["labels"]
        return {name: value for name, value in fields.items() if value is not None}


class AgentSettings(ComponentSection):
    device_split_count: _SplitCount = 10
    device_memory_scaling: _Scale = 1
    device_core_scaling: _Scale = 1
    pre_configured_device_memory: _MemoryMib = 0
    """The size in MiB of a card that does not tell its own, such as a GB10."""
    exclude_cards: tuple[int | str, ...] = ()
    """Cards that are not offered, by UUID or by NVML's index."""
    ignored_xids: tuple[int, ...] = APPLICATION_XIDS
    """An application causes these, and the card is as good as before."""
    fault_actions: dict[str, Action] = {}
    """What a cause calls for, such as `Xid74: person`. It beats `ignoredXids` and the built-in table."""
    hang_seconds: Annotated[float, Meta(ge=1, le=3600)] = 60
    """A card has hung once a call about it has taken this long."""
    library: str = "/opt/hami/libvgpu.so"
    """HAMi-core's library, where the agent's image has it."""
    library_log_level: _LogLevel = 1
    handover: WantedHandover = WantedHandover.AUTO
    container_env: dict[str, str] = {}
    """For every GPU container, such as NVIDIA_MOFED=enabled."""
    cdi_devices: tuple[_CdiName, ...] = ()
    """For every GPU container that gets its cards by CDI, such as nvidia.com/mofed=all."""
    nodes: tuple[NodeSettings, ...] = ()

    plugin_dir: _HostPath = PLUGIN_DIR
    lib_path: _HostPath = LIBRARY_FOLDER
    """Where the node keeps the library. It must be writable, and not mounted noexec."""
    lock_dir: _HostPath = "/tmp/vgpulock"
    cdi_dir: _HostPath = "/run/cdi"
    driver_dir: _HostPath = "/home/kubernetes/bin/nvidia"
    """A driver that is one folder with `lib64` and `bin`, as on GKE."""
    runtime_socket: Annotated[str, Meta(pattern="^(/.*)?$")] = ""
    """containerd's socket, if it is in none of the usual places."""

    privileged: bool = False
    """Lets the agent open the cards where NVIDIA's runtime does not give them to its pod."""
    mig: bool = False
    """Gives the agent's pod SYS_ADMIN, without which NVIDIA's runtime hides MIG instances."""
    gpu_operator: bool = False
    """Has the GPU Operator, from 26.7, wait for the agent to leave before it unloads the driver."""
    runtime_class_name: str = ""
    port: Port = 9394
    priority_class_name: str = "system-node-critical"
    resources: dict[str, Any] = msgspec.field(
        default_factory=lambda: {"requests": {"cpu": "50m", "memory": "128Mi"}}
    )

    def __post_init__(self) -> None:
        for cause in self.fault_actions:
            if not is_cause(cause):
                named = ", ".join((*Check, FATAL_NVLINK_ERROR))
                raise ValueError(
                    f"faultActions has {quoted(cause)}. Write an Xid as Xid74, or one of: {named}"
                )

    def for_node(self, node: Object) -> "AgentSettings":
        """With each entry of `nodes` that selects the node. A later entry beats an earlier one."""
        settings = self
        for entry in self.nodes:
            if entry.selects(node):
                settings = msgspec.structs.replace(settings, **entry.changes)
        return settings
