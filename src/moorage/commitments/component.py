"""The component that makes and keeps commitments."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence

from aiohttp import web
from prometheus_client import Gauge

from moorage import clock
from moorage.api.k8s.devices import RESOURCE_SLICES
from moorage.api.k8s.nodes import NODES
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.k8s.resource_claims import RESOURCE_CLAIMS
from moorage.api.meta import GROUP
from moorage.api.operators.hypervisors import HYPERVISORS
from moorage.api.v1alpha1 import commitments, flavors, pipelines, reservations
from moorage.api.v1alpha1.bookings import BOOKING_DEFINITION, BOOKINGS
from moorage.api.v1alpha1.teams import TEAMS
from moorage.commitments.commands.convert import CONVERTERS
from moorage.commitments.commands.topics import BookingTopics
from moorage.commitments.controllers.batches import Batches
from moorage.commitments.controllers.bookings import BookingController
from moorage.commitments.controllers.commitments import CommitmentController
from moorage.commitments.controllers.definitions import Definitions
from moorage.commitments.controllers.flavor_discovery import FlavorDiscovery
from moorage.commitments.controllers.hosts import HostController
from moorage.commitments.controllers.scale_down import ScaleDownGuard
from moorage.commitments.controllers.slots import SlotController
from moorage.commitments.controllers.store import Store
from moorage.commitments.openstack import OpenStack
from moorage.commitments.reports.audit import audit_promises
from moorage.commitments.reports.dashboard_rows import booking_lanes
from moorage.commitments.reports.explain import explain
from moorage.commitments.reports.listed_cards import ListedCards
from moorage.commitments.routes.authentication import OpenStackAuthenticator
from moorage.commitments.routes.liquid.routes import VERSION_MAP, Liquid
from moorage.commitments.routes.liquid.sync import LimesSync
from moorage.commitments.routes.nova import NovaService
from moorage.commitments.settings import CommitmentSettings
from moorage.commitments.state import CommitmentsState
from moorage.kube.authentication import REVIEWS, Access
from moorage.kube.client import Client
from moorage.kube.errors import NotFoundError
from moorage.runtime.component import Component, Finding, Rule, Topic, reading
from moorage.runtime.dashboard_rows import DashboardRow
from moorage.runtime.runtime import Runtime

_DEFINITIONS = (
    commitments.COMMITMENT_DEFINITION,
    reservations.RESERVATION_DEFINITION,
    commitments.CHANGE_DEFINITION,
    pipelines.PIPELINE_DEFINITION,
    flavors.FLAVOR_GROUP_DEFINITION,
    flavors.PROJECT_QUOTA_DEFINITION,
)


class CommitmentsComponent(Component):
    name = "commitments"
    section = CommitmentSettings
    kinds = (*_DEFINITIONS, BOOKING_DEFINITION)
    for_viewers = (BOOKINGS,)
    for_editors = (BOOKINGS,)
    converters = CONVERTERS
    reads = reading(*(definition.kind for definition in _DEFINITIONS), HYPERVISORS)
    writes = (
        Rule(GROUP, ("commitments", "reservations", "flavorgroups"), ("create", "update", "delete")),
        *reading(BOOKINGS),
        Rule(GROUP, (f"{BOOKINGS.plural}/status",), ("update",)),
        Rule(GROUP, ("commitmentchanges",), ("create", "delete")),
        Rule(GROUP, ("projectquotas",), ("create", "update")),
        Rule(GROUP, tuple(f"{definition.kind.plural}/status" for definition in _DEFINITIONS), ("update",)),
        Rule("", ("pods/eviction",), ("create",)),
        Rule("", ("pods",), ("delete", "patch")),
        Rule("", ("pods/status", "nodes"), ("patch",)),
        Rule("", ("configmaps",), ("create",), own_namespace=True),
        Rule("", ("configmaps",), ("get", "update"), (VERSION_MAP,), own_namespace=True),
        Rule("", ("secrets",), ("get",), own_namespace=True),
        *(Rule(group, (resource,), ("create",)) for group, resource in REVIEWS),
    )

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        settings = runtime.settings.section(self.name, CommitmentSettings)
        self.state = CommitmentsState(runtime.ledger, runtime.engine, settings, runtime.cycle.gangs.minimum)
        self._store = store = Store(runtime, self.state)
        self._definitions, self._batches = Definitions(runtime, store), Batches(runtime, store)
        self._openstack = OpenStack(runtime.client, settings.keystone) if settings.keystone else None
        self._nova = NovaService(runtime, store, self._batches, self._openstack)
        self._discovery = FlavorDiscovery(store, self._batches, self._openstack)
        self._sync = LimesSync(runtime, self.state, self._batches, self._openstack)

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        authenticator = OpenStackAuthenticator(Access(self.runtime.client), self._openstack)
        liquid = Liquid(
            self.runtime,
            self._store,
            self._batches,
            self._nova.require_inventory,
            self._discovery,
            self._sync,
        )
        return [*liquid.routes(authenticator), *self._nova.routes(authenticator)]

    async def serve(self) -> None:
        if self._openstack:
            await self._openstack.credentials()
        if self._nova.password:
            await self._nova.password.read()

    async def lead(self) -> None:
        parts = (self.runtime, self._store, self._batches)
        promises, slots = CommitmentController(*parts), SlotController(*parts)

        def look_at(slot: str) -> None:
            slots.work.queue.add(slot)
            if (spec := self.state.slots.get(slot)) and spec.commitment:
                promises.work.queue.add(spec.commitment)

        short = Gauge(
            "moorage_commitments_short", "Commitments that are short.", registry=self.runtime.metrics
        )
        short.set_function(lambda: sum(bool(item.status.short) for item in self.state.commitments.values()))
        async with asyncio.TaskGroup() as group:
            for part in (promises, slots, HostController(*parts, look_at), self._definitions, self._nova):
                group.create_task(part.run())
            group.create_task(BookingController(self.runtime, self._store).run())
            group.create_task(self._discovery.run())
            group.create_task(self._sync.run())
            group.create_task(ScaleDownGuard(self.runtime, self.state.settings).work.run())

    def topics(self) -> Mapping[str, Topic]:
        topics = BookingTopics(self.runtime, self.state)
        return {"availability": topics.availability, "booking": topics.dry_run}

    def dashboard_rows(self) -> Iterable[DashboardRow]:
        return booking_lanes(list(self.state.commitments.values()), self.runtime.ledger.teams, clock.now())

    def explain(self, pod: Pod) -> list[str]:
        return list(explain(self.state, pod))

    @classmethod
    async def audit(cls, client: Client) -> list[Finding]:
        findings: list[Finding] = []
        # The lists are not one snapshot, so a batch that lands between them looks like a fault, once.
        for attempt in range(2):
            found = audit_promises(
                clock.now(),
                await client.list(commitments.COMMITMENTS),
                slots := await client.list(reservations.RESERVATIONS),
                await client.list(commitments.CHANGES),
                await client.list(NODES) if slots else [],
                await client.list(PODS) if slots else [],
                await client.list(TEAMS),
                await _list_cards(client),
            )
            before = {finding.subject for finding in findings}
            findings = [finding for finding in found if not attempt or finding.subject in before]
            if not findings:
                break
        return findings


async def _list_cards(client: Client) -> ListedCards:
    try:
        return ListedCards(await client.list(RESOURCE_SLICES), await client.list(RESOURCE_CLAIMS))
    except NotFoundError:
        # Kubernetes before 1.34 does not have these kinds.
        return ListedCards((), ())


COMPONENT = CommitmentsComponent
