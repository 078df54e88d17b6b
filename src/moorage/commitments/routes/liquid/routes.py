"""The five routes of the LIQUID API."""

import asyncio
import hashlib
from collections.abc import Callable

import msgspec
import structlog
from aiohttp import web

from moorage import clock
from moorage.api.k8s.config_data import CONFIG_MAPS, ConfigMap
from moorage.api.meta import GROUP, SYSTEM_NAMESPACE, ObjectMeta
from moorage.api.operators.hypervisors import ZONE
from moorage.api.v1alpha1.commitments import CHANGES, COMMITMENTS
from moorage.api.v1alpha1.flavors import PROJECT_QUOTAS, ProjectQuotaSpec
from moorage.commitments.controllers.batches import Batches, settle_on
from moorage.commitments.controllers.flavor_discovery import FlavorDiscovery
from moorage.commitments.controllers.store import Store
from moorage.commitments.decisions.draft import RejectionError
from moorage.commitments.decisions.nova.quota import quota_name
from moorage.commitments.decisions.plan import plan
from moorage.commitments.routes.authentication import OpenStackAuthenticator
from moorage.commitments.routes.liquid import changes, reports
from moorage.commitments.routes.liquid.catalogue import Resource, describe, resources
from moorage.commitments.routes.liquid.sync import LimesSync
from moorage.commitments.routes.liquid.wire import ChangeRequest, QuotaRequest, ReportRequest
from moorage.errors import InputError, MoorageError, quoted
from moorage.http.server import json_response
from moorage.kube.authentication import Action
from moorage.runtime.pacing import pace
from moorage.runtime.runtime import Runtime

log = structlog.get_logger()

PREFIX = "/commitments/v1"
VERSION_MAP = "moorage-liquid"
"""The ConfigMap that keeps the catalogue's version, so that it outlives a leader."""


class Liquid:
    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        batches: Batches,
        require_inventory: Callable[[], None],
        discovery: FlavorDiscovery,
        sync: LimesSync,
    ) -> None:
        self._runtime, self._store, self._batches, self._state = runtime, store, batches, store.state
        self._require_inventory = require_inventory
        self._discovery, self._sync = discovery, sync
        self._known = ("", -1)
        self._versioning = asyncio.Lock()

    def routes(self, authenticator: OpenStackAuthenticator) -> list[web.RouteDef]:
        on, read = self._state.settings.liquid, Action("list", GROUP, COMMITMENTS.plural)
        change, limit = (
            Action("create", GROUP, CHANGES.plural),
            Action("update", GROUP, PROJECT_QUOTAS.plural),
        )
        switched = (
            ("POST", "/report-capacity", self._capacity, read, "reportCapacity", on.report_capacity),
            ("POST", "/projects/{id}/report-usage", self._usage, read, "reportUsage", on.report_usage),
            ("PUT", "/projects/{id}/quota", self._quota, limit, "quota", on.quota),
            ("POST", "/change-commitments", self._change, change, "changeCommitments", on.change_commitments),
        )
        return [web.get(f"{PREFIX}/info", authenticator.guard(self._info, read))] + [
            web.route(
                method,
                PREFIX + path,
                authenticator.guard(route, action, setting=f"commitments.liquid.{name}", on=on),
            )
            for method, path, route, action, name, on in switched
        ]

    async def _version(self, catalogue: dict[str, Resource]) -> int:
        """It rises exactly when the description changes."""
        client = self._runtime.client
        digest = hashlib.sha256(msgspec.json.encode(describe(catalogue))).hexdigest()
        async with self._versioning:
            if self._known[0] != digest:
                stored = await client.get(CONFIG_MAPS, VERSION_MAP, SYSTEM_NAMESPACE)
                data = stored.data if stored else {}
                version = int(data["version"]) if data.get("version", "").isdecimal() else -1
                if data.get("digest") != digest or version < 0:
                    version = max(int(clock.now()), version + 1)
                    meta = (
                        stored.metadata
                        if stored
                        else ObjectMeta(name=VERSION_MAP, namespace=SYSTEM_NAMESPACE)
                    )
                    write = client.replace if stored else client.create
                    await write(CONFIG_MAPS, ConfigMap(meta, {"digest": digest, "version": str(version)}))
                self._known = (digest, version)
            return self._known[1]

    def _catalogue(self) -> dict[str, Resource]:
        """Never empty: Limes would store that, and delete every resource."""
        self._discovery.require_done()
        if catalogue := resources(self._state):
            return catalogue
        raise MoorageError("no flavors are loaded. Create a FlavorGroup.")

    async def _info(self, *_: object) -> web.Response:
        catalogue = self._catalogue()
        return json_response({"version": await self._version(catalogue), **describe(catalogue)})

    async def _zones(self, request: web.Request) -> list[str]:
        zones = msgspec.json.decode((await request.read()).strip() or b"{}", type=ReportRequest).zones
        self._require_inventory()
        return list(dict.fromkeys(zones or ()))

    async def _capacity(self, request: web.Request, _: str) -> web.Response:
        zones, catalogue = await self._zones(request), self._catalogue()
        report = await pace(reports.capacity(self._state, catalogue, zones))
        return json_response({"infoVersion": await self._version(catalogue), "resources": report})

    async def _usage(self, request: web.Request, _: str) -> web.Response:
        project = changes.checked_project(request.match_info["id"], "the path")
        zones, catalogue = await self._zones(request), self._catalogue()
        report = reports.usage(self._state, catalogue, project, zones)
        return json_response({"infoVersion": await self._version(catalogue), "resources": report})

    async def _quota(self, request: web.Request, request_id: str) -> web.Response:
        project = changes.checked_project(request.match_info["id"], "the path")
        body, catalogue = msgspec.json.decode(await request.read(), type=QuotaRequest), self._catalogue()
        meta = body.project_metadata
        if meta and meta.uuid != project:
            raise InputError(f"projectMetadata.uuid: {quoted(meta.uuid)} is not the project in the path")
        for name in sorted(body.resources.keys() - catalogue.keys()):
            raise InputError(f"resources: there is no resource {quoted(name)}")
        served = {host_state.host.labels.get(ZONE) for host_state in self._state.ledger.host_states()}
        quota = {
            name: by_zone
            for name, given in body.resources.items()
            if (by_zone := {zone: q.quota for zone, q in (given.per_zone or {}).items() if zone in served})
        }
        spec = ProjectQuotaSpec(project, meta.domain.uuid if meta else "", quota)
        async with self._batches.exclusive():
            await self._store.write(self._store.quotas, quota_name(project), spec, request_id)
        return web.Response(status=204)

    async def _change(self, request: web.Request, request_id: str) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=ChangeRequest)
        if not body.az:
            raise InputError("az is required")
        async with self._batches.exclusive():
            catalogue = self._catalogue()
            if body.info_version != (version := await self._version(catalogue)):
                return web.Response(
                    status=409, text=f"infoVersion is {body.info_version}, and should be {version}\n"
                )
            desired_specs = changes.desired_specs(self._state, body, catalogue)
            if body.dry_run:
                desired_specs = changes.probes(body, catalogue)
            try:
                planned = await settle_on(lambda: plan(self._state, desired_specs))
            except RejectionError as error:
                log.info("change rejected", commitment=error.commitment, why=str(error), dry_run=body.dry_run)
                return json_response({"rejectionReason": str(error)})
            if not body.dry_run:
                try:
                    await self._batches.commit(planned, request_id)
                finally:
                    self._sync.note_change((desired.name for desired in desired_specs), body.by_project)
        return json_response({})
