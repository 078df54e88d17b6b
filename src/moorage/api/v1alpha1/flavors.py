"""The FlavorGroup and ProjectQuota kinds: what the LIQUID API offers, and how much a project may use."""

from typing import Annotated

import msgspec
from msgspec import Meta

from moorage.api.crd import Column, CustomKind, rule
from moorage.api.fields import READY_COLUMNS, PlainStatus, Text
from moorage.api.meta import API, Kind, Object, Wire

GROUP_SPEC = "quota:hw_version"
"""The extra spec whose value names a flavor's group."""
MIB = 2**20


class Flavor(Wire):
    name: Annotated[str, Meta(min_length=1, max_length=255)]
    """Its name in Nova."""
    vcpus: Annotated[int, Meta(ge=1, le=100_000)]
    """Its virtual CPUs."""
    memory_mib: Annotated[int, Meta(ge=1, le=2**30)] = msgspec.field(name="memoryMB")
    """Its memory, in MiB."""
    disk_gib: Annotated[int, Meta(ge=0, le=2**30)] = msgspec.field(name="diskGB", default=0)
    """Its disk, in GiB."""
    extra_specs: dict[str, str] = {}
    """Its extra specs in Nova."""

    @property
    def group(self) -> str:
        return self.extra_specs.get(GROUP_SPEC, "")

    @property
    def amounts(self) -> dict[str, int]:
        """In the ledger's units."""
        return {"cpu": 1000 * self.vcpus, "memory": MIB * self.memory_mib}


class GroupGpus(Wire):
    model: Annotated[str, Meta(min_length=1, max_length=128)]
    """Whole words of the card's name, such as H100."""
    per_node: Annotated[int, Meta(ge=1, le=64)] | None = None
    """Cards that stay together on a node."""


class FlavorGroupSpec(Wire):
    hw_version: Annotated[
        str, Meta(pattern="^[A-Za-z0-9][-A-Za-z0-9_.]{0,62}$", description="Default: the object's name.")
    ] = ""
    flavors: Annotated[tuple[Flavor, ...], Meta(max_length=512)] = ()
    """The VM flavors of the group."""
    gpus: Annotated[GroupGpus, Meta(description="Offer the fleet's whole cards of this model.")] | None = None


class FlavorGroup(Object):
    """VM flavors, or GPUs of one model, that the LIQUID API offers as resources."""

    spec: Annotated[
        FlavorGroupSpec,
        rule("has(self.gpus) || (has(self.flavors) && size(self.flavors) > 0)", "give flavors, gpus or both"),
    ]
    status: PlainStatus = msgspec.field(default_factory=PlainStatus)

    @property
    def name(self) -> str:
        return self.spec.hw_version or self.key

    @property
    def flavors(self) -> list[Flavor]:
        """Largest first, each with its group among its extra specs."""
        ordered = sorted(self.spec.flavors, key=lambda f: (-f.memory_mib, -f.vcpus, f.name))
        return [
            msgspec.structs.replace(f, extra_specs=f.extra_specs | {GROUP_SPEC: self.name}) for f in ordered
        ]


class ProjectQuotaSpec(Wire):
    project_id: Text = msgspec.field(name="projectID")
    """The OpenStack project."""
    domain_id: Text = msgspec.field(name="domainID", default="")
    """That project's domain."""
    quota: Annotated[
        dict[str, dict[str, int]], Meta(description="By LIQUID resource, then zone, in the resource's unit.")
    ] = {}


class ProjectQuota(Object):
    """How much an OpenStack project may use, as the LIQUID API set it."""

    spec: ProjectQuotaSpec
    status: PlainStatus = msgspec.field(default_factory=PlainStatus)


FLAVOR_GROUPS = Kind(API, "FlavorGroup", "flavorgroups", FlavorGroup)
FLAVOR_GROUP_DEFINITION = CustomKind(FLAVOR_GROUPS, (Column("GPU", ".spec.gpus.model"), *READY_COLUMNS))
PROJECT_QUOTAS = Kind(API, "ProjectQuota", "projectquotas", ProjectQuota)
PROJECT_QUOTA_DEFINITION = CustomKind(PROJECT_QUOTAS, (Column("Project", ".spec.projectID"), *READY_COLUMNS))
