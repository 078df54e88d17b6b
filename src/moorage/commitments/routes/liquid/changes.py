"""Turns a change-commitments request into a batch of wishes."""

import re
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec

from moorage.api.meta import moment
from moorage.api.v1alpha1.commitments import UUID_PATTERN, CommitmentSpec, CommitmentState, ResourceType
from moorage.api.v1alpha1.reservations import MOST_GPUS, Gpus
from moorage.commitments.decisions.plan import DesiredSpec, current_spec
from moorage.commitments.routes.liquid.catalogue import Measure, Resource
from moorage.commitments.routes.liquid.wire import ChangeRequest, Item, ProjectChange, ResourceChange
from moorage.commitments.state import CommitmentsState
from moorage.errors import InputError, quoted

MOST_COMMITMENTS = 500
_MOST_CORES_OR_GIB = 10**8
_PROJECT = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,126}[A-Za-z0-9])?")
_BINDING = (CommitmentState.CONFIRMED, CommitmentState.GUARANTEED)
_YEARS = (datetime(1970, 1, 1, tzinfo=UTC), datetime(2999, 1, 1, tzinfo=UTC))


def commitment_name(uuid: str) -> str:
    return f"commitment-{uuid}"


def checked_project(project: str, field: str) -> str:
    if not _PROJECT.fullmatch(project):
        raise InputError(f"{field}: {quoted(project)} is not a project id")
    return project


def needs_confirmation(change: ResourceChange) -> bool:
    """Whether Limes is asking. Otherwise it has decided, and is only telling."""
    items = change.commitments or []
    if any(item.new_status in _BINDING and item.old_expires_at for item in items):
        return True
    before = (change.total_confirmed_before, change.total_guaranteed_before)
    if before == (change.total_confirmed_after, change.total_guaranteed_after):
        return False

    def total(old: CommitmentState, *new: CommitmentState | None) -> int:
        return sum(item.amount for item in items if item.old_status is old and item.new_status in new)

    promoted = total(CommitmentState.GUARANTEED, CommitmentState.CONFIRMED)
    confirmed = (
        change.total_confirmed_after
        + total(CommitmentState.CONFIRMED, CommitmentState.EXPIRED, None)
        - promoted
    )
    guaranteed = (
        change.total_guaranteed_after
        + total(CommitmentState.GUARANTEED, CommitmentState.EXPIRED, None)
        + promoted
    )
    return before != (confirmed, guaranteed)


def _parts(
    request: ChangeRequest, catalogue: dict[str, Resource]
) -> Iterator[tuple[str, str, ProjectChange, Resource, ResourceChange]]:
    for project, changes in sorted(request.by_project.items()):
        checked_project(project, "byProject")
        for name, change in sorted(changes.by_resource.items()):
            resource, field = catalogue.get(name), f"byProject.{project}.byResource"
            if resource is None or not resource.takes_commitments:
                raise InputError(f"{field}: {quoted(name)} is not a resource that takes commitments")
            yield f"{field}.{name}", project, changes, resource, change


def _spec(resource: Resource, project: str, zone: str, amount: int, field: str) -> CommitmentSpec:
    spec = CommitmentSpec(flavor_group_name=resource.group.name, project_id=project, availability_zone=zone)
    gpus = resource.group.spec.gpus if resource.measure is Measure.GPUS else None
    scale = resource.unit_gib if resource.measure is Measure.RAM else 1
    most = MOST_GPUS if gpus else _MOST_CORES_OR_GIB // scale
    if not 1 <= amount <= most:
        raise InputError(f"{field}: it is {amount}, and must be from 1 to {most}")
    if gpus:
        if amount % (gpus.per_node or 1):
            raise InputError(f"{field}: it must be a multiple of {gpus.per_node}")
        return msgspec.structs.replace(spec, team=project, gpus=Gpus(amount, gpus.model, gpus.per_node))
    if resource.measure is Measure.RAM:
        return msgspec.structs.replace(spec, resource_type=ResourceType.MEMORY, amount=f"{amount * scale}Gi")
    return msgspec.structs.replace(spec, resource_type=ResourceType.CORES, amount=amount)


def _times(state: CommitmentsState, item: Item, field: str) -> tuple[datetime | None, datetime]:
    for name, time in (("expiresAt", item.expires_at), ("confirmBy", item.confirm_by)):
        if time and not _YEARS[0] <= time < _YEARS[1]:
            raise InputError(f"{field}.{name}: it must be from 1970 to 2998")
    if item.expires_at is None:
        raise InputError(f"{field}.expiresAt is required")
    end = moment(item.expires_at.timestamp())
    if item.confirm_by:
        if end <= (confirm_by := moment(item.confirm_by.timestamp())):
            raise InputError(f"{field}.expiresAt: it must be after confirmBy")
        return confirm_by, end
    known = current_spec(state, commitment_name(item.uuid)).spec
    start = (known and known.start) or moment(state.now)
    return start if start < end else None, end


def item_spec(
    state: CommitmentsState, resource: Resource, project: str, zone: str, item: Item, field: str
) -> CommitmentSpec:
    assert item.new_status is not None
    start, end = _times(state, item, field)
    return msgspec.structs.replace(
        _spec(resource, project, zone, item.amount, f"{field}.amount"),
        commitment_uuid=item.uuid,
        start=start,
        end=end,
        state=item.new_status,
        allow_rejection=False,
    )


def _in_domain(spec: CommitmentSpec, changes: ProjectChange) -> CommitmentSpec:
    if changes.project_metadata is None:
        return spec
    domain = changes.project_metadata.domain
    return msgspec.structs.replace(spec, domain_id=domain.uuid, domain_name=domain.name)


def desired_specs(
    state: CommitmentsState, request: ChangeRequest, catalogue: dict[str, Resource]
) -> list[DesiredSpec]:
    """An id that is deleted in one project and created in another is a move. Raises InputError."""
    parts = list(_parts(request, catalogue))
    if sum(len(change.commitments or ()) for *_, change in parts) > MOST_COMMITMENTS:
        raise InputError(f"byProject: a request may change at most {MOST_COMMITMENTS} commitments")
    firm = any(needs_confirmation(change) for *_, change in parts)
    found: dict[str, DesiredSpec] = {}
    for path, project, changes, resource, change in parts:
        for index, item in enumerate(change.commitments or ()):
            field, name = f"{path}.commitments[{index}]", commitment_name(item.uuid)
            if not re.fullmatch(UUID_PATTERN, item.uuid):
                raise InputError(f"{field}.uuid: {quoted(item.uuid)} is not lower-case 8-4-4-4-12 hex")
            if item.new_status is None:
                found.setdefault(name, DesiredSpec(name, None, write=True))
                continue
            if name in found and found[name].spec:
                raise InputError(f"{field}.uuid: {item.uuid} is given a new status twice")
            spec = item_spec(state, resource, project, request.az, item, field)
            spec = msgspec.structs.replace(_in_domain(spec, changes), allow_rejection=firm)
            found[name] = DesiredSpec(name, spec, firm, write=True)
    return list(found.values())


def probes(request: ChangeRequest, catalogue: dict[str, Resource]) -> list[DesiredSpec]:
    """For a dry run: each resource's net growth, as one commitment of the first project."""
    growth: Counter[str] = Counter()
    for *_, resource, change in _parts(request, catalogue):
        growth[resource.name] += change.growth
    first = min(request.by_project, default="")
    return [
        DesiredSpec(
            f"dry-run.{name}",
            _in_domain(_spec(catalogue[name], first, request.az, amount, name), request.by_project[first]),
            firm=True,
        )
        for name, amount in sorted(growth.items())
        if amount > 0 and catalogue[name].settings.handles_dry_run
    ]
