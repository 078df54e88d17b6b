"""The requests of the LIQUID API."""

from datetime import datetime
from typing import Annotated

import msgspec
from msgspec import Meta, field

from moorage.api.v1alpha1.commitments import CommitmentState

Amount = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Quota = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
Short = Annotated[str, Meta(max_length=253)]
Instant = Annotated[datetime, Meta(tz=True)]


class LiquidBody(msgspec.Struct, rename="camel"):
    pass


class KeystoneDomain(LiquidBody):
    uuid: Short = ""
    name: Short = ""


class ProjectMetadata(LiquidBody):
    uuid: Short = ""
    domain: KeystoneDomain = field(default_factory=KeystoneDomain)


class ReportRequest(LiquidBody):
    zones: Annotated[list[Short], Meta(max_length=256)] | None = field(name="allAZs", default=None)


class ZoneQuota(LiquidBody):
    quota: Quota


class ResourceQuota(LiquidBody):
    quota: Quota = 0
    per_zone: dict[Short, ZoneQuota] | None = field(name="perAZ", default=None)


class QuotaRequest(LiquidBody):
    resources: dict[str, ResourceQuota] = {}
    project_metadata: ProjectMetadata | None = None


class Item(LiquidBody):
    uuid: str
    amount: Amount = 0
    expires_at: Instant | None = None
    old_status: CommitmentState | None = None
    new_status: CommitmentState | None = None
    confirm_by: Instant | None = None
    old_expires_at: Instant | None = None


class ResourceChange(LiquidBody):
    total_confirmed_before: Amount = 0
    total_confirmed_after: Amount = 0
    total_guaranteed_before: Amount = 0
    total_guaranteed_after: Amount = 0
    commitments: list[Item] | None = None

    @property
    def growth(self) -> int:
        after = self.total_confirmed_after + self.total_guaranteed_after
        return after - self.total_confirmed_before - self.total_guaranteed_before


class ProjectChange(LiquidBody):
    by_resource: dict[str, ResourceChange] = {}
    project_metadata: ProjectMetadata | None = None


class ChangeRequest(LiquidBody):
    az: Short = ""
    dry_run: bool = False
    info_version: int = 0
    by_project: dict[str, ProjectChange] = {}
