"""Functions for tests: their manifests, gateways, and containers whose every call is seen."""

import asyncio
import contextlib
import json
from collections import Counter
from typing import NamedTuple

import aiohttp
from aiohttp import web

from moorage.api.meta import API
from moorage.api.v1alpha1.api_keys import API_KEYS, KeyScope
from moorage.api.v1alpha1.functions import FUNCTIONS, VERSIONS
from moorage.api.v1alpha1.instances import INSTANCE, INSTANCE_PODS, RECORDS, SERVES_ON
from moorage.functions.component import ACCOUNT
from moorage.functions.keys import mint
from moorage.sandbox.echo import EchoServers
from moorage.sandbox.kubelet import SimulatedKubelet
from moorage.sandbox.setup import account_kubeconfig
from tests.support.cluster import Server, eventually

PORT = 18766
SHARE = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 1000}


def function(name, namespace="default", *, scale=None, **spec):
    workload = {} if "chart" in spec else {"image": "example/image:1", "resources": SHARE}
    spec = {**workload, "inference": {"port": PORT, "path": "/run"}, "scale": scale or {}, **spec}
    return {
        "apiVersion": API,
        "kind": "Function",
        "metadata": {"name": name, "namespace": namespace},
        "spec": spec,
    }


class Reply(NamedTuple):
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Containers:
    """Serves for every function pod. A call with the header `Hold: x` waits for `gate("x").set()`."""

    def __init__(self):
        self.runs, self.running, self.most = Counter(), Counter(), Counter()
        self.cancelled, self.handler, self._gates = [], None, {}
        self.health = 200

    def gate(self, name):
        return self._gates.setdefault(name, asyncio.Event())

    async def handle(self, request):
        if request.path == "/v2/health/ready":
            return web.Response(status=self.health)
        where, body = request.host, await request.content.read()
        self.runs[body] += 1
        self.running[where] += 1
        self.most[where] = max(self.most[where], self.running[where])
        try:
            if "Hold" in request.headers:
                await self.gate(request.headers["Hold"]).wait()
            if self.handler:
                return await self.handler(request, body)
            seen = {"body": body.decode(), "path": request.raw_path, "method": request.method, "host": where}
            return web.json_response(seen | {"headers": list(request.headers.items())})
        except asyncio.CancelledError:
            self.cancelled.append(body)
            raise
        finally:
            self.running[where] -= 1


class Serving:
    def __init__(self, cluster, session):
        self.cluster, self.client, self.session = cluster, cluster.client, session
        self.containers, self.gateways, self.token = Containers(), [], cluster.plane.token
        self.kubelet = SimulatedKubelet(cluster.client)
        self.leave_ports = set()
        """Ports on which a test starts a container of its own."""

    async def start_gateway(self, *settings, env=None):
        cluster = self.cluster
        kubeconfig = await account_kubeconfig(self.client, cluster.plane, ACCOUNT)
        log = cluster.logs / f"gateway-{len(cluster.processes)}.log"
        gateway = cluster.run(
            Server("gateway", kubeconfig, log, [f"--set=functions.{s}" for s in settings], env)
        )
        self.gateways.append(gateway)
        return await gateway.ready()

    async def request(self, method, path, headers=None, *, via=0, key=None, **options):
        headers = {"Authorization": f"Bearer {key or self.token}", **(headers or {})}
        async with self.session.request(
            method, self.gateways[via].url + path, headers=headers, **options
        ) as reply:
            return Reply(reply.status, reply.headers, await reply.read())

    async def call(self, function_id, body="", headers=None, **options):
        return await self.request(
            "POST", "/run", {"function-id": function_id, **(headers or {})}, data=body, **options
        )

    async def key(self, namespace, name, scopes=tuple(KeyScope), seconds=3600, functions=()):
        """A key, once every gateway knows it."""
        token, stored = mint(namespace, name, scopes, seconds, functions)
        await self.client.create(API_KEYS, stored)

        async def known():
            replies = [
                await self.request("GET", "/v2/nvcf/functions", key=token, via=i)
                for i in range(len(self.gateways))
            ]
            return all(b"not valid" not in reply.body for reply in replies)

        await eventually(known)
        return token

    async def declare(self, manifest):
        """The function's id, once every gateway would take a call."""
        function_id = (await self.cluster.create(manifest))["metadata"]["uid"]
        await self.until_status(function_id, ["ACTIVE"])
        return function_id

    async def until_status(self, function_id, wanted):
        async def reached():
            path = f"/v2/nvcf/functions/{function_id}/versions"
            replies = [await self.request("GET", path, via=i) for i in range(len(self.gateways))]
            return all(sorted(f["status"] for f in r.json.get("functions", ())) == wanted for r in replies)

        await eventually(reached, 90)

    async def pods(self):
        return await self.client.list(INSTANCE_PODS, params={"labelSelector": INSTANCE})

    async def until_pods(self, count, *, ready=False):
        async def reached():
            pods = await self.pods()
            return [pods] if len(pods) == count and (not ready or all(pod.ready for pod in pods)) else None

        return (await eventually(reached, 90))[0]

    async def until_empty(self, *kinds):
        async def empty():
            return not any([await self.client.list(kind) for kind in kinds or (RECORDS,)])

        await eventually(empty, 90)

    async def versions(self):
        return await self.client.list(VERSIONS)

    async def functions(self):
        return await self.client.list(FUNCTIONS)


class _Echo(EchoServers):
    def __init__(self, serving):
        super().__init__(serving.containers.handle)
        self._serving = serving

    async def match(self, key, pod):
        if pod is None or int(pod.metadata.annotations.get(SERVES_ON, 0)) not in self._serving.leave_ports:
            await super().match(key, pod)


@contextlib.asynccontextmanager
async def open_serving(cluster, *, simulated=True):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        serving = Serving(cluster, session)
        kubelet = serving.kubelet
        echo = kubelet.echo = _Echo(serving)
        task = asyncio.create_task(kubelet.run() if simulated else asyncio.Event().wait())
        try:
            yield serving
        finally:
            task.cancel()
            await asyncio.wait([task])
            for key in list(echo._running):
                await echo.match(key, None)
