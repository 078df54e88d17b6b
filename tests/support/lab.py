"""A cluster with real nodes, in a network namespace that has no route out.

The calling thread moves into that namespace, and the threads and processes that it starts follow. So the
control plane, the controller and the test itself reach nodes and pods, and the machine's network is left be.
"""

import asyncio
import contextlib
import ctypes
import os
import shutil
import sys
from pathlib import Path

from moorage.agent.component import ACCOUNT
from moorage.api import hami
from moorage.api.k8s.pods import PODS
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from moorage.sandbox.processes import ChildProcess
from moorage.sandbox.setup import account_kubeconfig
from tests.support.cluster import APISERVER_FLAGS, Cluster, Server, eventually, installed_control_plane
from tests.support.images import BUSYBOX
from tests.support.real_node import API_ADDRESS, CONTAINERD_WITH_CDI, RealNode, ip

_API_SERVICE = "10.96.0.1"
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def what_is_missing():
    if os.geteuid():
        return "root"
    programs = ("containerd", "ctr", "runc", "ip", "unshare", "nsenter", "gcc", "podman", "buildah")
    programs += (BUSYBOX, "/usr/lib/cni/ptp", CONTAINERD_WITH_CDI / "containerd")
    missing = [str(program) for program in programs if not shutil.which(program)]
    return f"{', '.join(missing)}: run scripts/install-system" if missing else ""


@contextlib.contextmanager
def _own_network():
    with Path("/proc/thread-self/ns/net").open() as outside:
        if _libc.unshare(_CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        try:
            ip("link", "set", "lo", "up")
            ip("address", "add", f"{API_ADDRESS}/32", "dev", "lo")
            Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
            yield
        finally:
            assert _libc.setns(outside.fileno(), _CLONE_NEWNET) == 0


@contextlib.contextmanager
def lab_control_plane(folder, flags=APISERVER_FLAGS):
    # There is no kube-proxy, so the API server goes straight to a Service's pods.
    flags = (
        *flags,
        "--enable-aggregator-routing",
        "--bind-address=0.0.0.0",
        "--kubelet-preferred-address-types=InternalIP",
    )
    with _own_network(), installed_control_plane(folder, flags, [API_ADDRESS, _API_SERVICE]) as plane:
        yield plane


class Lab(Cluster):
    def __init__(self, plane, client, logs):
        super().__init__(plane, client, logs)
        self.nodes = []

    async def add_nodes(self, *names, labels=None, lent=(), cdi=None, gates=()):
        """Real nodes, once they are Ready. They can read the machine's folders in `lent`.

        They run the machine's containerd. If `cdi` is given they run 1.7, with CDI switched on or off.
        `gates` are the kubelet's feature gates to switch on.
        """
        added = [
            RealNode(self, name, len(self.nodes) + i, labels or {}, lent, cdi, gates)
            for i, name in enumerate(names, 1)
        ]
        self.nodes += added
        await self.create(*(node.manifest for node in added))
        return await asyncio.gather(*(node.start() for node in added))

    @contextlib.asynccontextmanager
    async def api_service(self):
        """Pods reach the API server at its Service's address, as kube-proxy would have it."""

        async def pipe(reader, writer):
            with contextlib.suppress(OSError), contextlib.closing(writer):
                while data := await reader.read(2**16):
                    writer.write(data)
                    await writer.drain()

        async def relay(reader, writer):
            far_reader, far_writer = await asyncio.open_connection(API_ADDRESS, self.plane.port)
            await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

        ip("address", "add", f"{_API_SERVICE}/32", "dev", "lo")
        with contextlib.closing(await asyncio.start_server(relay, _API_SERVICE, 443)):
            yield

    async def start_agent(self, node, nvml, *settings, given=True, wait=True):
        """`moorage agent` for a node, under the install's account, once the node offers its cards.

        `given` is whether it has NVML from the start, as under NVIDIA's runtime.
        """
        kubeconfig = await account_kubeconfig(self.client, self.plane, ACCOUNT, node=node.name)
        flags = [f"--node={node.name}", f"--host-root={node.root}", f"--set=agent.library={nvml.library}"]
        log = self.logs / f"agent-{len(self.processes)}.log"
        env = nvml.env if given else {"NVML_STUB": str(nvml.folder)}
        agent = self.run(Server("agent", kubeconfig, log, [*flags, *(f"--set={s}" for s in settings)], env))
        if wait:
            await agent.ready()
            await self.offers_cards(node)
        return agent

    async def start_hami_plugin(self, node, cards):
        """A stand-in that speaks the protocol of HAMi's plugin to the real kubelet."""
        registration = hami.encode_registration(cards)
        await self.patch(node.manifest, {"metadata": {"annotations": {hami.REGISTRATION: registration}}})
        command = [
            sys.executable,
            "-m",
            "tests.support.hami_plugin",
            await self.hami_account(),
            node.name,
            node.root,
        ]
        plugin = self.run(ChildProcess("plugin", command, self.logs / f"plugin-{len(self.processes)}.log"))
        await self.offers_cards(node)
        return plugin

    async def offers_cards(self, node, offers=True):
        async def check():
            return (
                (await self.get(node.manifest))["status"]["allocatable"].get(hami.GPU, "0") != "0"
            ) == offers

        await eventually(check)

    async def running(self, *names, seconds=120):
        """The pods, typed, once all of them run."""

        async def check():
            pods = {pod.metadata.name: pod for pod in await self.client.list(PODS, "default")}
            assert not [name for name in names if pods[name].ended]
            if all(pods[name].status.phase == "Running" for name in names):
                return [pods[name] for name in names]
            return await asyncio.sleep(0.2)

        return await eventually(check, seconds)

    async def has_ended(self, name):
        """Whether its containers have stopped for good. The kubelet deletes the object later."""
        stored = await self.client.get(PODS, name, "default")
        return stored is None or stored.ended

    async def output(self, name, container="main", namespace="default"):
        """What a container has printed, once it has."""
        path = PODS.path(namespace, name, "log")
        return (
            await eventually(lambda: self.client.call("GET", path, params={"container": container}))
        ).decode()


@contextlib.asynccontextmanager
async def open_lab(plane, logs):
    async with connect(Target(plane.kubeconfig)) as client:
        lab = Lab(plane, client, logs)
        try:
            yield lab
        finally:
            lab.stop_processes()
            for node in lab.nodes:
                node.stop()
                for folder in ("root/var/lib", "root/var/images"):
                    shutil.rmtree(node.folder / folder, ignore_errors=True)
