"""The `scheduling` section of the settings."""

from typing import Annotated

from msgspec import Meta

from moorage.api.pods import SCHEDULER_NAME
from moorage.placement.gpu_requests import GpuDefaults
from moorage.runtime.settings import JobSection


class SchedulingSettings(JobSection):
    scheduler_names: Annotated[tuple[str, ...], Meta(min_length=1)] = (SCHEDULER_NAME,)
    binds_in_flight: Annotated[int, Meta(ge=1, le=1024)] = 32
    volume_timeout_seconds: Annotated[float, Meta(gt=0)] = 600
    default_gpu_count: Annotated[int, Meta(ge=0, le=64)] = 1
    default_memory_mib: Annotated[int, Meta(ge=0, lt=2**20)] = 0
    default_cores: Annotated[int, Meta(ge=0, le=100)] = 0
    memory_factor: Annotated[int, Meta(ge=1, le=1024)] = 1

    @property
    def gpu_defaults(self) -> GpuDefaults:
        return GpuDefaults(
            self.default_gpu_count, self.default_memory_mib, self.default_cores, self.memory_factor
        )
