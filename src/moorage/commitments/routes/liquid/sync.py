"""Makes the stored commitments match Limes's own list.

Limes may roll a change back after Moorage has accepted it, and says nothing. So the projects of each change
are read again once Limes has had time to commit it, and every project is read at an interval.
"""

import asyncio
import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec
import structlog
from prometheus_client import Gauge

from moorage import clock
from moorage.api.meta import moment
from moorage.api.v1alpha1.commitments import UUID_PATTERN, CommitmentSpec, CommitmentState
from moorage.commitments.controllers.batches import Batches, new_request_id, settle_on
from moorage.commitments.decisions.plan import DesiredSpec, plan
from moorage.commitments.decisions.vm_slots import amount_of
from moorage.commitments.openstack import LimesCommitment, OpenStack, OpenStackError, Project
from moorage.commitments.routes.liquid import changes
from moorage.commitments.routes.liquid.catalogue import Measure, Resource, resources
from moorage.commitments.routes.liquid.wire import Item
from moorage.commitments.state import CommitmentsState
from moorage.errors import InputError, MoorageError, quoted
from moorage.runtime.runtime import Runtime

log = structlog.get_logger()

_UNIT = re.compile(r"(?:([0-9]{1,12}) )?(B|KiB|MiB|GiB|TiB)")
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_LATEST = 2**35

Listed = Mapping[str, tuple[Project, LimesCommitment]]
"""By the name of the Commitment."""


class _Listing(NamedTuple):
    listed: Listed
    known: set[str]
    """The ids of the projects that Limes knows."""
    unreadable: set[str]
    """Those of them with an entry that cannot be understood."""


class LimesSync:
    def __init__(
        self, runtime: Runtime, state: CommitmentsState, batches: Batches, openstack: OpenStack | None
    ) -> None:
        self._state, self._batches, self._openstack = state, batches, openstack
        self._settings = state.settings.limes
        self._changed_at: dict[str, float] = {}
        """When Limes last changed each commitment. Its list may not show that yet."""
        self._to_check: dict[str, float] = {}
        """The same for each project, until it has been read again."""
        self._projects: dict[str, Project] = {}
        self._unreadable: set[str] = set()
        """The projects whose last listing had an entry that could not be understood."""
        self._failing = Gauge(
            "moorage_limes_sync_failing", "1 if the last sync failed.", registry=runtime.metrics
        )

    def note_change(self, names: Iterable[str], projects: Iterable[str]) -> None:
        if self._settings:
            self._changed_at |= dict.fromkeys(names, clock.monotonic())
            self._to_check |= dict.fromkeys(projects, clock.monotonic())

    async def run(self) -> None:
        settings = self._settings
        if not (settings and self._openstack):
            return
        synced_at = -math.inf
        while True:
            # The first wait covers the changes that an earlier leader accepted.
            await asyncio.sleep(settings.settle_seconds)
            began = clock.monotonic()
            is_whole = began - synced_at >= settings.interval_seconds
            if not (is_whole or self._to_check):
                continue
            try:
                await self._sync(self._openstack, began - settings.settle_seconds, is_whole=is_whole)
            except MoorageError as error:
                self._failing.set(1)
                log.warning("commitments cannot be synced from Limes", error=str(error))
            else:
                self._failing.set(1 if self._unreadable else 0)
                synced_at = began if is_whole else synced_at

    async def _sync(self, openstack: OpenStack, settled_by: float, *, is_whole: bool) -> None:
        """Changes after `settled_by` are left alone. A listing that fails in part changes nothing."""
        if is_whole or not self._to_check.keys() <= self._projects.keys():
            self._projects = {project.id: project for project in await openstack.projects()}
        projects = [p for p in self._projects.values() if is_whole or p.id in self._to_check]
        listed, known, unreadable = await self._list(openstack, projects)
        if is_whole and projects and not known:
            raise OpenStackError("Limes knows none of Keystone's projects. Check commitments.limes.url.")
        not_read_now = self._projects.keys() - {project.id for project in projects}
        self._unreadable = (self._unreadable & not_read_now) | unreadable
        # An entry that cannot be read may be a stored commitment, or its successor, so none is removed.
        understood = known - unreadable
        commitments = self._state.commitments
        stored = (name for name, item in commitments.items() if item.spec.project_id in understood)
        for name in sorted({*listed, *stored}, key=lambda name: (name in listed, name)):
            async with self._batches.exclusive():
                if self._changed_at.get(name, -math.inf) <= settled_by:
                    await self._repair(name, listed)
        self._changed_at = {name: at for name, at in self._changed_at.items() if at > settled_by}
        self._to_check = {project: at for project, at in self._to_check.items() if at > settled_by}

    async def _list(self, openstack: OpenStack, projects: list[Project]) -> _Listing:
        assert self._settings is not None
        listed: dict[str, tuple[Project, LimesCommitment]] = {}
        known = set()
        unreadable = set()
        for project in projects:
            found = await openstack.commitments(self._settings.url, project)
            if found is None:
                continue
            known.add(project.id)
            for item in found:
                try:
                    listed |= self._read_entry(project, item)
                except InputError as error:
                    unreadable.add(project.id)
                    log.warning(
                        "commitment cannot be synced from Limes", project=project.id, error=str(error)
                    )
        return _Listing(listed, known, unreadable)

    def _read_entry(self, project: Project, item: LimesCommitment) -> Listed:
        """Empty for another service's entry. Raises InputError for one that cannot be understood."""
        assert self._settings is not None
        if not item.uuid:
            raise InputError("Limes lists a commitment with no uuid")
        name = changes.commitment_name(item.uuid)
        if item.service_type == self._settings.service_type:
            entry = {name: (project, item)}
            try:
                correction(self._state, name, entry)
            except InputError as error:
                raise InputError(f"{quoted(name)}: {error}") from None
            return entry
        if name in self._state.commitments:
            raise OpenStackError(
                f"Limes lists {name} under the service type {quoted(item.service_type)}, "
                f"and commitments.limes.serviceType is {quoted(self._settings.service_type)}. Correct it."
            )
        return {}

    async def _repair(self, name: str, listed: Listed) -> None:
        try:
            desired = correction(self._state, name, listed)
            if desired:
                planned = await settle_on(lambda: plan(self._state, [desired]))
                await self._batches.commit(planned, new_request_id())
                log.warning("commitment corrected from Limes", commitment=name, removed=desired.spec is None)
        except MoorageError as error:
            log.warning("commitment cannot be synced from Limes", commitment=name, error=str(error))


def correction(state: CommitmentsState, name: str, listed: Listed) -> DesiredSpec | None:
    """What would make the commitment as Limes has it, if it is not. Limes has decided, so nothing is refused.

    Raises InputError for an entry that cannot be understood, whose commitment then stays as it is.
    """
    stored = state.commitments[name].spec if name in state.commitments else None
    if name not in listed:
        is_from_limes = stored and name == changes.commitment_name(stored.commitment_uuid)
        is_stale = stored and is_from_limes and not stored.over(state.now)
        return DesiredSpec(name, None, write=True) if is_stale else None
    project, item = listed[name]
    resource = resources(state).get(item.resource_name)
    # The service's other resources are some other system's.
    if resource is None or not resource.takes_commitments:
        return None
    spec = _spec(state, resource, project, item)
    return None if stored and _terms(stored) == _terms(spec) else DesiredSpec(name, spec, write=True)


def _spec(
    state: CommitmentsState, resource: Resource, project: Project, item: LimesCommitment
) -> CommitmentSpec:
    if not re.fullmatch(UUID_PATTERN, item.uuid):
        raise InputError(f"uuid: {quoted(item.uuid)} is not lower-case 8-4-4-4-12 hex")
    status = item.status or (CommitmentState.CONFIRMED if item.confirmed_at else CommitmentState.PLANNED)
    if status not in tuple(CommitmentState):
        raise InputError(f"status: {quoted(status)} is not known")
    expires_at = moment(min(item.expires_at, _LATEST))
    confirm_by = moment(min(item.confirm_by, _LATEST)) if item.confirm_by else None
    wire = Item(item.uuid, _amount(resource, item), expires_at, None, CommitmentState(status), confirm_by)
    spec = changes.item_spec(state, resource, project.id, item.availability_zone, wire, "commitment")
    return msgspec.structs.replace(spec, domain_id=project.domain_id, domain_name=project.domain_name)


def _amount(resource: Resource, item: LimesCommitment) -> int:
    """In the resource's own unit. Limes keeps the unit that a commitment was made in."""
    if resource.measure is not Measure.RAM or not item.unit:
        return item.amount
    match = _UNIT.fullmatch(item.unit)
    size = item.amount * int(match[1] or 1) * 1024 ** _UNITS.index(match[2]) if match else 0
    units, rest = divmod(size, resource.unit_gib * 2**30)
    if rest or not units:
        raise InputError(f"{item.amount} of {quoted(item.unit)} is no multiple of {resource.unit_gib} GiB")
    return int(units)


def _terms(spec: CommitmentSpec) -> tuple[object, ...]:
    """What Limes has a say in."""
    owner = (spec.project_id, spec.domain_id, spec.domain_name)
    what = (spec.flavor_group_name, spec.resource_type, spec.gpus, amount_of(spec))
    return (*owner, *what, spec.availability_zone, spec.state, spec.end)
