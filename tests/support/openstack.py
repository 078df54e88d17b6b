"""Keystone, Nova and Limes on loopback, written from their APIs and sources. It imports nothing of Moorage's.

`NovaScheduler` and `Limes` call Moorage as the real ones do. `serving` answers the calls that Moorage makes.
"""

import asyncio
import contextlib
import uuid
from dataclasses import dataclass, field

import requests
from aiohttp import web

PASSWORD = "dummy"
ZONE = "az-a"
_TOKEN_ROLES = {"own": "service", "limes": "service", "member": "member"}
_FAR_AWAY = "2099-01-01T00:00:00Z"
_FAR_AWAY_SECONDS = 4_070_908_800


def flavor(name, gib, **extra_specs):
    return {
        "id": name,
        "name": name,
        "vcpus": gib // 4,
        "ram": gib * 1024,
        "disk": 0,
        "extra_specs": extra_specs,
    }


@dataclass
class Vm:
    flavor: dict
    project: str
    num_instances: int = 1
    host: str = ""
    id: str = field(default_factory=lambda: str(uuid.uuid4()))


class Region:
    """What the three services know."""

    def __init__(self):
        self.url, self.flavors, self.vms, self.commitments = "", [], [], []
        self.host_gib = {}
        self.domains = {"p1": "research", "p2": "research"}
        """Each project's."""

    def vms_on(self, host):
        return [vm for vm in self.vms if vm.host == host]

    def free_mib(self, host):
        return self.host_gib[host] * 1024 - sum(vm.flavor["ram"] for vm in self.vms_on(host))


async def _call(method, url, **options):
    with requests.Session() as session:
        session.trust_env = False
        return await asyncio.to_thread(session.request, method, url, timeout=10, **options)


def _object(kind, **data):
    return {"nova_object.name": kind, "nova_object.namespace": "nova", "nova_object.data": data}


class NovaScheduler:
    """It sends no token, trusts an empty list, and after any error or 10 s keeps its own order."""

    def __init__(self, region, url):
        self._region, self._url = region, url
        self.errors = []

    async def boot(self, size, project, count=1):
        """One call for each VM, all with the batch's size, and one more for hosts to fall back on."""
        batch = [Vm(size, project, count) for _ in range(count)]
        for vm in batch:
            vm.host = next(iter(await self._sorted_hosts(vm)), "")
            self._region.vms += [vm] if vm.host else []
        if count > 1:
            await self._sorted_hosts(batch[-1])
        return batch

    async def live_migrate(self, vm):
        hints = {"_nova_check_type": ["live_migrate"], "source_host": [vm.host]}
        vm.host = (await self._sorted_hosts(vm, hints, ignored=[vm.host]))[0]

    async def _sorted_hosts(self, vm, hints=None, ignored=None):
        region, size = self._region, vm.flavor
        hosts = [h for h in region.host_gib if region.free_mib(h) >= size["ram"] and h not in (ignored or ())]
        spec = _object(
            "RequestSpec",
            instance_uuid=vm.id,
            project_id=vm.project,
            num_instances=vm.num_instances,
            availability_zone=ZONE,
            ignore_hosts=ignored,
            scheduler_hints={"domain_name": [region.domains[vm.project]], **(hints or {})},
            flavor=_object(
                "Flavor",
                name=size["name"],
                vcpus=size["vcpus"],
                memory_mb=size["ram"],
                extra_specs=size["extra_specs"],
            ),
        )
        body = {"spec": spec, "context": {"project_id": vm.project}, "rebuild": False, "live": bool(hints)}
        body["hosts"] = [{"host": host, "hypervisor_hostname": host} for host in hosts]
        body["weights"] = dict.fromkeys(hosts, 0.0)
        try:
            reply = await _call("POST", self._url, json=body)
            reply.raise_for_status()
        except requests.RequestException as error:
            self.errors.append("timeout" if error.response is None else error.response.status_code)
            return hosts
        assert reply.json().keys() == {"hosts"}
        return reply.json()["hosts"]


class Limes:
    """It asks inside a database transaction, and tells nobody if that is then rolled back."""

    def __init__(self, region, url):
        self._region, self._url, self.info = region, url, None

    async def _call(self, method, path, body=None):
        return await _call(method, self._url + path, json=body, headers={"X-Auth-Token": "limes"})

    async def scan(self):
        """It saves whatever comes with a 200, and deletes the resources that are not in it."""
        reply = await self._call("GET", "/info")
        self.info = reply.json() if reply.status_code == 200 else self.info
        return reply.status_code

    async def usage(self, project):
        reply = await self._call("POST", f"/projects/{project}/report-usage", {"allAZs": [ZONE]})
        return {name: part["perAZ"][ZONE]["usage"] for name, part in reply.json()["resources"].items()}

    async def commit(self, project, resource, amount, *, roll_back=False):
        """The commitment's UUID, which is new each time, or None if it was rejected."""
        key = str(uuid.uuid4())
        held = sum(c["amount"] for owner, c in self._region.commitments if owner == project)
        item = {"uuid": key, "oldStatus": None, "newStatus": "confirmed", "amount": amount}
        change = {"totalConfirmedBefore": held, "totalConfirmedAfter": held + amount}
        change["commitments"] = [item | {"expiresAt": _FAR_AWAY}]
        domain = self._region.domains[project]
        metadata = {"uuid": project, "name": project, "domain": {"uuid": f"id-{domain}", "name": domain}}
        by_project = {project: {"projectMetadata": metadata, "byResource": {resource: change}}}
        body = {"az": ZONE, "dryRun": False, "infoVersion": self.info["version"], "byProject": by_project}
        reply = await self._call("POST", "/change-commitments", body)
        reply.raise_for_status()
        if "rejectionReason" in reply.json():
            return None
        if not roll_back:
            store_commitment(self._region, project, resource, amount, key)
        return key


def store_commitment(region, project, resource, amount, key):
    stored = {"id": len(region.commitments) + 1, "uuid": key, "service_type": "compute", "unit": "GiB"}
    stored |= {"resource_name": resource, "availability_zone": ZONE, "amount": amount, "status": "confirmed"}
    region.commitments.append((project, stored | {"confirmed_at": 1, "expires_at": _FAR_AWAY_SECONDS}))


def _routes(region):
    routes = web.RouteTableDef()

    def version(name, path, **fields):
        links = [{"rel": "self", "href": f"{region.url}{path}/"}]
        return web.json_response({"version": {"id": name, "status": "CURRENT", "links": links, **fields}})

    @routes.post("/v3/auth/tokens")
    async def log_in(request):
        password = (await request.json())["auth"]["identity"]["password"]["user"]["password"]
        token = {"methods": ["password"], "expires_at": _FAR_AWAY, "catalog": [], "project": {"id": "svc"}}
        status = 201 if password == PASSWORD else 401
        return web.json_response({"token": token}, status=status, headers={"X-Subject-Token": "own"})

    @routes.get("/v3/auth/tokens")
    async def validate(request):
        role = _TOKEN_ROLES.get(request.headers["X-Subject-Token"])
        return web.json_response({"token": {"roles": [{"name": role}]}}, status=200 if role else 404)

    @routes.get("/v3{slash:/?}")
    async def identity_version(_):
        return version("v3.14", "/v3")

    @routes.get("/v3/domains")
    async def domains(_):
        return web.json_response(
            {"domains": [{"id": f"id-{n}", "name": n} for n in {*region.domains.values()}]}
        )

    @routes.get("/v3/projects")
    async def projects(_):
        found = [{"id": key, "name": key, "domain_id": f"id-{name}"} for key, name in region.domains.items()]
        return web.json_response({"projects": found})

    @routes.get("/compute/v2.1{slash:/?}")
    async def compute_version(_):
        return version("v2.1", "/compute/v2.1", min_version="2.1", version="2.96")

    @routes.get("/compute/v2.1/flavors/detail")
    async def flavors(_):
        return web.json_response({"flavors": region.flavors})

    @routes.get("/compute/v2.1/flavors/{id}/os-extra_specs")
    async def extra_specs(request):
        (found,) = (size for size in region.flavors if size["id"] == request.match_info["id"])
        return web.json_response({"extra_specs": found["extra_specs"]})

    @routes.get("/compute/v2.1/servers/detail")
    async def servers(request):
        """Its pages have five."""
        ids = [vm.id for vm in region.vms]
        start = ids.index(request.query["marker"]) + 1 if "marker" in request.query else 0
        page = [
            {"id": vm.id, "tenant_id": vm.project, "status": "ACTIVE", "created": "2026-01-01T00:00:00Z"}
            | {"OS-EXT-SRV-ATTR:host": vm.host, "OS-EXT-AZ:availability_zone": ZONE}
            | {"flavor": vm.flavor | {"original_name": vm.flavor["name"]}}
            for vm in region.vms[start : start + 5]
        ]
        return web.json_response({"servers": page, "servers_links": [{"rel": "next"}] * (len(page) == 5)})

    @routes.get("/limes/v1/domains/{domain}/projects/{project}/commitments")
    async def commitments(request):
        project = request.match_info["project"]
        return web.json_response({"commitments": [c for owner, c in region.commitments if owner == project]})

    return routes


@web.middleware
async def _needs_token(request, handler):
    if request.method == "GET" and request.headers.get("X-Auth-Token") != "own":
        return web.json_response({}, status=401)
    return await handler(request)


@contextlib.asynccontextmanager
async def serving():
    region, app = Region(), web.Application(middlewares=[_needs_token])
    app.add_routes(_routes(region))
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    region.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield region
    finally:
        await runner.cleanup()
