"""The `commitments` section of the settings."""

from typing import Annotated

from msgspec import Meta, field

from moorage.runtime.settings import ComponentSection, Section

Seconds = Annotated[float, Meta(gt=0, le=7 * 86400)]
Name = Annotated[str, Meta(min_length=1)]
Url = Annotated[str, Meta(pattern=r"^https?://[^\s/]+(/\S*)?$")]


class ResourceSettings(Section):
    handles_commitments: bool = True
    handles_dry_run: bool = True
    has_capacity: bool = True
    has_quota: bool = True


class GroupSettings(Section):
    ram: ResourceSettings = field(default_factory=ResourceSettings)
    cores: ResourceSettings = field(default_factory=ResourceSettings)
    instances: ResourceSettings = field(default_factory=ResourceSettings)
    gpus: ResourceSettings = field(default_factory=ResourceSettings)
    ram_unit_gib: Annotated[int, Meta(ge=1, le=2**20)] = field(name="ramUnitGiB", default=1)


class LiquidSettings(Section):
    change_commitments: bool = True
    report_capacity: bool = True
    report_usage: bool = True
    quota: bool = True
    groups: dict[str, GroupSettings] = {}

    def of(self, group: str) -> GroupSettings:
        return self.groups.get(group) or self.groups.get("*") or GroupSettings()


class KeystoneSettings(Section):
    url: Url
    secret_ref: Name
    roles: Annotated[tuple[Name, ...], Meta(min_length=1)] = ("admin", "service")


class NovaSettings(Section):
    url: Url | None = None
    authenticate: bool = True
    secret_ref: str = ""
    """A Secret whose `password` Nova puts in the route's URL, since it can send no token."""
    answer_seconds: Annotated[float, Meta(gt=0, le=25)] = 5
    """Nova gives up after 10 s, and then ignores every commitment."""
    discover_flavors: bool = False
    external_domain_prefixes: tuple[Name, ...] = ()
    """For `filter_external_customer` where a pipeline gives it none, as the built-in ones do not."""
    hold_seconds: Seconds = 300
    allocation_grace_seconds: Seconds = 900
    oversubscription_seconds: Seconds = 180
    inventory_seconds: Seconds = 60


class LimesSettings(Section):
    url: Url
    service_type: Name = "compute"
    interval_seconds: Seconds = 3600
    settle_seconds: Seconds = 60
    """How long Limes may take to commit a change that Moorage has accepted."""


class FailoverSettings(Section):
    enabled: bool = False
    flavor_failover_requirements: dict[str, Annotated[int, Meta(ge=0, le=8)]] = field(
        default_factory=lambda: {"*": 2}
    )
    interval_seconds: Seconds = 30
    vms_per_pass: Annotated[int, Meta(ge=1)] = 30
    revalidation_seconds: Seconds = 1800
    use_largest_flavor: bool = False


class CommitmentSettings(ComponentSection):
    retry_seconds: Seconds = 60
    reclaim_lead_seconds: Annotated[float, Meta(ge=0, le=86400)] = 120
    reclaim_grace_seconds: Annotated[int, Meta(ge=1, le=3600)] = 30
    max_slots_per_commitment: Annotated[int, Meta(ge=0)] = 0
    keep_booked_nodes: bool = True
    """Whether a node with slots is marked, so that autoscalers do not remove it."""
    enable_payg_pre_allocation: bool = False
    pod_pipeline: Name = "pods"
    gpu_pipelines: dict[str, Name] = {}
    gpu_pipeline_default: Name = "gpu-slots"
    flavor_group_pipelines: dict[str, Name] = {}
    pipeline_default: Name = "kvm-general-purpose-load-balancing"
    liquid: LiquidSettings = field(default_factory=LiquidSettings)
    nova: NovaSettings = field(default_factory=NovaSettings)
    failover: FailoverSettings = field(default_factory=FailoverSettings)
    keystone: KeystoneSettings | None = None
    limes: LimesSettings | None = None

    def __post_init__(self) -> None:
        if self.nova.url and not self.keystone:
            raise ValueError("nova.url needs keystone.url and keystone.secretRef")
        if self.limes and not self.keystone:
            raise ValueError("limes.url needs keystone.url and keystone.secretRef")
        if self.nova.discover_flavors and not self.nova.url:
            raise ValueError("nova.discoverFlavors needs nova.url")

    def vm_pipeline(self, group: str) -> str:
        named = self.flavor_group_pipelines
        return named.get(group) or named.get("*") or self.pipeline_default

    def gpu_pipeline(self, model: str) -> str:
        return self.gpu_pipelines.get(model) or self.gpu_pipelines.get("*") or self.gpu_pipeline_default
