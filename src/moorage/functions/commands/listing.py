"""The rows of `moorage function list` and `get`. Pure."""

from collections.abc import Mapping

import msgspec

from moorage.api.fields import READY
from moorage.api.meta import find_condition
from moorage.api.v1alpha1.functions import FunctionVersion, Phase
from moorage.api.v1alpha1.instances import InstanceRequest
from moorage.functions.commands.lookup import Found


class FunctionListing(msgspec.Struct, rename="camel"):
    """A version, or records whose version is gone."""

    function_id: str
    function_version_id: str
    namespace: str
    name: str
    action: str
    request_status: str
    phase: str
    status: str
    instance_count: int
    instances: list[dict[str, str]]
    errors: list[str]
    version_name: str
    traffic_percent: float | None = None
    """Of the calls that name no version."""


def rows(
    found: Found, *, draining: bool = False, traffic: Mapping[str, float] | None = None
) -> list[FunctionListing]:
    versions = {(v.metadata.namespace, v.metadata.uid): v for v in found.versions}
    groups: dict[tuple[str, str], list[InstanceRequest]] = {key: [] for key in versions}
    for record in found.records:
        groups.setdefault((record.metadata.namespace, record.spec.function_version_id), []).append(record)
    listed = [_row(key, versions.get(key), records, draining=draining) for key, records in groups.items()]
    for row in listed:
        row.traffic_percent = (traffic or {}).get(f"{row.namespace}/{row.version_name}")
    return listed


def _row(
    key: tuple[str, str], version: FunctionVersion | None, records: list[InstanceRequest], *, draining: bool
) -> FunctionListing:
    order = ("ACTIVE", "DEPLOYING", "DRAINING", "FAILED")
    best = min(records, key=lambda record: order.index(record.phase), default=None)
    instances = [
        {
            "id": one.name,
            "instanceType": one.type.value,
            "status": one.status,
            "lastReportedStatus": one.reported,
        }
        for record in records
        if not record.problem
        for one in record.instances()
    ]
    errors = [f"{r.metadata.name}: {text}" for r in records if (text := trouble(r))]
    if version and version.status.failure:
        errors.append(version.status.failure.message)
    return FunctionListing(
        version.spec.function_id if version else records[0].spec.function_id,
        version.id if version else key[1],
        key[0],
        version.spec.name if version else "",
        best.spec.action if best else "",
        best.status.request_status if best else "",
        _phase(version, best, draining=draining),
        "" if version is None else "KILLED" if version.spec.killed else version.phase,
        len(instances),
        instances,
        errors,
        version.metadata.name if version else "",
    )


def trouble(record: InstanceRequest) -> str:
    """Why it failed, or why it is not ready yet."""
    ready = find_condition(record.status.conditions, READY)
    return record.problem or record.status.last_reconcile_error or (ready.message if ready else "")


def _phase(version: FunctionVersion | None, best: InstanceRequest | None, *, draining: bool) -> str:
    if (version and version.phase is Phase.ERROR) or (best and best.phase == "FAILED"):
        return "FAILED"
    deployment = version.deployment if version else None
    if draining and (best or deployment):
        return "DRAINING"
    if best:
        return best.phase
    if version and version.phase is not Phase.INACTIVE:
        return "IDLE" if version.invocable else "DEPLOYING"
    return "INACTIVE"
