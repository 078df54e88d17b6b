"""The `repair` section of the settings."""

from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta

from moorage.api.v1alpha1.faults import Action
from moorage.api.v1alpha1.rollouts import InterruptionBudget, MaintenanceWindow
from moorage.disruption.windows import check_windows
from moorage.errors import InputError
from moorage.runtime.settings import ComponentSection, Section

_Seconds = Annotated[int, Meta(ge=1, le=30 * 86400)]
_DEFAULT_BUDGET = InterruptionBudget(percent=10)


class RepairMode(StrEnum):
    REPORT = "report"
    EVICT = "evict"
    AUTO = "auto"


class RepairBudget(InterruptionBudget, forbid_unknown_fields=True):
    """A rollout's `interruptionBudget`."""


class RepairWindow(MaintenanceWindow, forbid_unknown_fields=True):
    """One of a rollout's `maintenanceWindows`."""


class BreakerSettings(Section):
    nodes: Annotated[int, Meta(ge=2)] = 8
    """It trips when this many nodes have had a fault within `seconds`."""
    seconds: _Seconds = 300
    percent: Annotated[int, Meta(ge=1, le=100)] = 50
    """It also trips when this share of the GPU nodes, and at least three, have an open fault."""


class ValidationSettings(Section):
    image: str = ""
    """With none, the command runs on the host."""
    command: tuple[str, ...] = ()
    runtime_class_name: str = ""
    privileged: bool = False


class RepairSettings(ComponentSection):
    mode: RepairMode = RepairMode.REPORT
    conditions: dict[str, Action] = {}
    """What a node condition calls for while it is True. It beats the built-in table."""
    interruption_budget: RepairBudget | None = None
    maintenance_windows: tuple[RepairWindow, ...] = ()
    breaker: BreakerSettings = msgspec.field(default_factory=BreakerSettings)
    validation: ValidationSettings = msgspec.field(default_factory=ValidationSettings)
    burn_in: bool = False
    nvidia_smi: Annotated[tuple[str, ...], Meta(min_length=1)] = ("nvidia-smi",)
    """The command that runs nvidia-smi on the host."""
    paused_labels: tuple[str, ...] = tuple(
        f"nvidia.com/gpu.deploy.{daemon}" for daemon in ("dcgm", "dcgm-exporter", "gpu-feature-discovery")
    )
    """Node labels that keep a user of NVML on the node while they are `true`. A reset changes them."""
    repeat_seconds: Annotated[int, Meta(ge=3600, le=366 * 86400)] = 7 * 86400
    """For how long a repair is remembered, and its Fault kept."""
    keep_room_seconds: Annotated[int, Meta(ge=0, le=3600)] = 120
    """For how long after its grace period an evicted gang member's replacement has room kept for it."""
    drain_seconds: _Seconds = 5400
    reset_seconds: _Seconds = 600
    reboot_seconds: _Seconds = 1800
    validation_seconds: _Seconds = 1800

    def __post_init__(self) -> None:
        budget = self.interruption_budget
        if budget and budget.count is not None and budget.percent is not None:
            raise ValueError("give interruptionBudget.count or interruptionBudget.percent, not both")
        if self.burn_in and self.mode is not RepairMode.AUTO:
            raise ValueError("burnIn needs mode: auto")
        try:
            check_windows(self.maintenance_windows, "repair")
        except InputError as error:
            raise ValueError(str(error)) from error

    @property
    def budget(self) -> InterruptionBudget:
        given = self.interruption_budget
        return given if given and (given.count, given.percent) != (None, None) else _DEFAULT_BUDGET

    @property
    def turn_seconds(self) -> int:
        """The longest that a reboot may keep a node closed."""
        return self.drain_seconds + self.reboot_seconds + self.validation_seconds
