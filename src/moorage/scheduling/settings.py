"""The `scheduling` section of the settings."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from moorage.api.k8s.pods import SCHEDULER_NAME
from moorage.api.v1alpha1.handover import HandoverChoice
from moorage.placement.queue.backfill import BackfillOptions
from moorage.placement.sources.card_requests import GpuDefaults
from moorage.runtime.settings import ComponentSection, Section


class WebhookSettings(Section):
    enabled: bool = True
    listen: str = ""
    """HOST:PORT. Without it this process serves no webhook."""
    url: Annotated[str, Meta(pattern="^(https://[^/]+/webhook)?$")] = ""
    """Where the API server calls, if not at the install's Service."""
    all_namespaces: bool = True
    take_over: tuple[str, ...] = ("default-scheduler", "hami-scheduler")
    take_over_claims: bool = True
    """Whether a pod is taken over for its ResourceClaims alone, so that one scheduler allocates each pool."""
    scheduler_name: str = ""
    """Given to the pods that are taken over. Default: the first of `schedulerNames`."""
    runtime_class_name: str = ""
    overwrite_env: bool = False
    gpu_core_policy: Literal["default", "force", "disable"] = "default"
    handover: HandoverChoice = HandoverChoice.AUTO
    certificate_days: Annotated[float, Meta(gt=0, le=3650)] = 365


class BackfillSettings(Section):
    after_seconds: Annotated[float, Meta(ge=0)] = BackfillOptions().after_seconds
    earmarks: Annotated[int, Meta(ge=0, le=64)] = BackfillOptions().most


class SchedulingSettings(ComponentSection):
    scheduler_names: Annotated[tuple[str, ...], Meta(min_length=1)] = (SCHEDULER_NAME,)
    binds_in_flight: Annotated[int, Meta(ge=1, le=1024)] = 48
    volume_timeout_seconds: Annotated[float, Meta(gt=0)] = 600
    device_timeout_seconds: Annotated[float, Meta(gt=0)] = 600
    """How long a DRA driver may take to meet a device's binding conditions."""
    default_gpu_count: Annotated[int, Meta(ge=0, le=64)] = 1
    default_memory_mib: Annotated[int, Meta(ge=0, lt=2**20)] = 0
    default_cores: Annotated[int, Meta(ge=0, le=100)] = 0
    memory_factor: Annotated[int, Meta(ge=1, le=1024)] = 1
    preemption: bool = True
    gang_timeout_seconds: Annotated[float, Meta(gt=0)] = 60
    """How long part of a gang may run without the rest, unless its PodGroup says."""
    gangs_from_owners: bool = False
    """Whether the pods of a Job that opts in, a JobSet and their kin are a gang with no PodGroup."""
    pod_group_definition: bool = False
    """Whether the install defines the PodGroup of scheduler-plugins."""
    backfill: BackfillSettings = msgspec.field(default_factory=BackfillSettings)
    policies: bool = True
    """Whether the install has the guard and the fence."""
    trusted_users: tuple[str, ...] = ()
    """Others whom the guard lets write allocations, such as HAMi's scheduler during a migration."""
    webhook: WebhookSettings = msgspec.field(default_factory=WebhookSettings)

    @property
    def gpu_defaults(self) -> GpuDefaults:
        return GpuDefaults(
            self.default_gpu_count, self.default_memory_mib, self.default_cores, self.memory_factor
        )
