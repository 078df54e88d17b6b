"""What the soak runs on: a control plane, two controllers, a gateway, and simulated nodes and cloud."""

import asyncio
import contextlib
import sys
from pathlib import Path

from aiohttp import web

from moorage import install
from moorage.functions import component as functions
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from moorage.runtime.settings import Settings
from moorage.sandbox.cloud import SimulatedCloud
from moorage.sandbox.cloud_setup import cloud_settings
from moorage.sandbox.processes import free_port
from moorage.sandbox.setup import account_kubeconfig, admission_is_on, until
from tests.soak.history import STORE_AS_JSON
from tests.soak.stored import LEADER
from tests.support.cluster import APISERVER_FLAGS, Cluster, Controller, Server, installed_control_plane
from tests.support.dra import GATE_FLAGS
from tests.support.proxy import fault_proxy

LEASE_SECONDS = 6
_CLOUD_KEY = "soak"
# An API server that is killed in the middle of deleting a pod leaves the rest to the pod garbage collector.
_KUBE_CONTROLLERS = [
    f"{name}-controller"
    for name in ("job", "garbage-collector", "pod-garbage-collector", "disruption", "resourceclaim")
]
# Bookings last for seconds here, so every wait is short.
SETTINGS = (
    f"leader.leaseSeconds={LEASE_SECONDS}",
    "scheduling.podGroupDefinition=true",
    "commitments.retrySeconds=10",
    "commitments.reclaimLeadSeconds=4",
    "commitments.reclaimGraceSeconds=2",
    "burst.createSeconds=5",
    "burst.graceSeconds=4",
    "burst.blockJitterSeconds=1",
)


def control_plane(folder):
    return installed_control_plane(folder / "plane", (*APISERVER_FLAGS, *GATE_FLAGS, STORE_AS_JSON))


class Rig:
    def __init__(self, cluster, proxy, cloud):
        self.cluster, self.plane, self.proxy, self.cloud = cluster, cluster.plane, proxy, cloud
        self.controllers, self.gateway, self.controller_manager, self.frozen = [], None, None, None
        self.trap = self.unreliable = None
        """The first sees every call to the API server or the cloud. The second may answer for the former."""
        self._webhook_ports = {}
        proxy.intercept = self._before_apiserver
        cloud.app.middlewares.append(self._before_cloud)

    async def _before_apiserver(self, request, body):
        if self.trap:
            await self.trap(request)
        return await self.unreliable(request, body) if self.unreliable else None

    @web.middleware
    async def _before_cloud(self, request, handler):
        if self.trap:
            await request.read()
            await self.trap(request)
        return await handler(request)

    async def start(self, webhook_port):
        """Moorage's processes reach the API server through the proxy, under their own accounts."""
        cluster, logs, url = self.cluster, self.cluster.logs, self.proxy.url
        settings = [f"scheduling.webhook.url=https://127.0.0.1:{webhook_port}/webhook", *self._settings()]
        await cluster.apply(*install.manifests(Settings(overrides=settings)))
        self.controller_manager = cluster.start_controller_manager(*_KUBE_CONTROLLERS, flags=GATE_FLAGS)
        cluster.start_simulated_kubelet()
        kubeconfig = await account_kubeconfig(cluster.client, self.plane, install.CONTROLLER_ACCOUNT, url)
        for name in "ab":
            port = free_port()
            flags = [f"--set={s}" for s in (*settings, f"scheduling.webhook.listen=127.0.0.1:{port}")]
            env = {"RUNPOD_API_KEY": _CLOUD_KEY}
            self.controllers.append(Controller(kubeconfig, logs / f"controller-{name}.log", flags, env))
            self._webhook_ports[self.controllers[-1]] = port
        kubeconfig = await account_kubeconfig(cluster.client, self.plane, functions.ACCOUNT, url)
        flags = ["--set=functions.leaseSeconds=4"]
        self.gateway = cluster.run(Server("gateway", kubeconfig, logs / "gateway.log", flags))
        cluster.processes += self.controllers

    def _settings(self):
        return ("install.replicas=0", "functions.gateways=0", *cloud_settings(self.cloud.url), *SETTINGS)

    async def start_controllers(self, without=()):
        """`without` names the checks whose guards they lack."""
        launcher = (
            ["-P", str(Path(__file__).with_name("unguarded.py")), ",".join(without)]
            if without
            else ["-m", "moorage"]
        )
        for controller in self.controllers:
            controller.stop(0)
            arguments = controller.command[controller.command.index("controller") :]
            controller.command = [sys.executable, *launcher, *arguments]
            controller.start()
        for server in (*self.controllers, self.gateway):
            await server.ready()
        await until("its webhook", lambda: admission_is_on(self.cluster.client))

    def leader(self, world):
        """The running controller that the Lease names, if any. An identity is HOST_PID_RANDOM@ADDRESS."""
        lease = world["leases"].get(LEADER, {"spec": {}})
        holder = lease["spec"].get("holderIdentity", "")
        return next((c for c in self.controllers if c.running and f"_{c.pid}_" in holder), None)

    def rentals(self):
        return [rental.recorded() for rental in self.cloud.account.rentals.values()]

    async def serve_webhook(self, reader, writer):
        """Plays the webhook's Service: a connection goes to a replica that is up."""

        async def pour(source, sink):
            with contextlib.closing(sink), contextlib.suppress(ConnectionError):
                while data := await source.read(2**16):
                    sink.write(data)

        with contextlib.closing(writer), contextlib.suppress(asyncio.CancelledError):
            for controller in (c for c in self.controllers if c is not self.frozen):
                with contextlib.suppress(ConnectionError):
                    answers, asks = await asyncio.open_connection(
                        "127.0.0.1", self._webhook_ports[controller]
                    )
                    await asyncio.gather(pour(reader, asks), pour(answers, writer))
                    return


@contextlib.asynccontextmanager
async def open_rig(plane, logs):
    async with connect(Target(plane.kubeconfig)) as client, fault_proxy(plane) as proxy:
        rig, port = Rig(Cluster(plane, client, logs), proxy, SimulatedCloud(_CLOUD_KEY)), free_port()
        async with rig.cloud.serving(), await asyncio.start_server(rig.serve_webhook, "127.0.0.1", port):
            try:
                await rig.start(port)
                yield rig
            finally:
                rig.cluster.stop_processes()
