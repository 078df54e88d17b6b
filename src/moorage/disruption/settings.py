"""The `maintenance` section of the settings. Repairs keep to its caps, and use its image and folders."""

from typing import Annotated

from msgspec import Meta

from moorage.api.k8s.nodes import Taint
from moorage.disruption.turns import FleetCap
from moorage.runtime.settings import ComponentSection

COPY_DIR_ROOT = "/var/lib/skyhook"
LOG_DIR_ROOT = "/var/log/skyhook"

_Folder = Annotated[str, Meta(pattern=r"^(/[-\w][-.\w]*)+$")]


class MaintenanceSettings(ComponentSection):
    max_nodes: Annotated[int, Meta(ge=0)] = 0
    max_gpus: Annotated[int, Meta(ge=0)] = 0
    turn_seconds: Annotated[float, Meta(ge=60)] = 7200
    agent_image: str = ""
    copy_dir_root: _Folder = COPY_DIR_ROOT
    """On the host. Steps run from here, so it must be writable and allow programs."""
    log_dir_root: _Folder = LOG_DIR_ROOT
    backoff_limit: Annotated[int, Meta(ge=0, le=100)] = 3
    reboot_grace_seconds: Annotated[float, Meta(ge=0)] = 180
    reapply_on_reboot: bool = False
    required_taint: Annotated[str, Meta(pattern="^[^=:]+=[^=:]*:(NoSchedule|NoExecute)$")] = (
        "skyhook.nvidia.com=runtime-required:NoSchedule"
    )

    @property
    def cap(self) -> FleetCap:
        return FleetCap(self.max_nodes, self.max_gpus)

    @property
    def taint(self) -> Taint:
        pair, _, effect = self.required_taint.partition(":")
        key, _, value = pair.partition("=")
        return Taint(key, effect, value)
