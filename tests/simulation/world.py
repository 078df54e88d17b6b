"""A whole cluster in one process: the store, its controllers, simulated kubelets, a cloud and Moorage's
replicas.
"""

import asyncio
import contextlib
import functools
import itertools
import random
import traceback
from unittest import mock

from moorage import containment, install
from moorage.burst.controllers.virtual_node import Address
from moorage.burst.routes.kubelet.server import Kubelet
from moorage.controller.process import ControllerReplica
from moorage.kube.client import Client
from moorage.kube.errors import KubeError
from moorage.kube.lease import LeadershipLostError
from moorage.runtime.settings import Settings
from moorage.sandbox.kubelet import SimulatedKubelet
from tests.simulation.api_server import ApiServer
from tests.simulation.cloud import MemoryCloud
from tests.simulation.kube_controllers import KubeControllers
from tests.simulation.loop import Process
from tests.simulation.network import Faults, Link
from tests.support.cluster import Cluster


@functools.cache
def fence_manifests():
    return [m for m in install.manifests(Settings()) if m["metadata"]["name"] == "moorage-fence"]


class Controller:
    """One life of one replica."""

    def __init__(self, world, name):
        self.process = Process(name)
        self.link = Link(
            world.server, world.faults, self.process, lambda request: world.before_send(self, request)
        )
        self.runtime = None
        self._world = world
        self.task = asyncio.get_running_loop().spawn(self.process, self._run())

    @property
    def leads(self):
        return bool(self.runtime and self.runtime.leading) and not (self.task.done() or self.process.dead)

    def kill(self):
        """Nothing more that it does gets out."""
        self.process.dead = True
        asyncio.get_running_loop().thaw(self.process)
        self.task.cancel()

    async def _run(self):
        replica = ControllerReplica(Client(self.link), self._world.settings)
        self.runtime = replica.runtime
        self.runtime.elector.identity = self.process.name
        count_and_tell = containment.reporter.get()

        def on_failure(failure):
            count_and_tell(failure)
            self._world.failures.append(failure)

        containment.reporter.set(on_failure)
        try:
            await replica.run()
        except* LeadershipLostError:
            pass
        except* KubeError:
            # A process that cannot load its caches exits, and is started again.
            if replica.loaded.is_set():
                self._world.crashes.append(traceback.format_exc())
        except* Exception:
            self._world.crashes.append(traceback.format_exc())


class World:
    def __init__(self, seed, settings):
        self.settings = Settings(overrides=settings)
        self.server = ApiServer()
        self.store = self.server.store
        self.kube_controllers = KubeControllers(self.store)
        self.faults = Faults(random.Random(f"{seed} faults"))
        self.cloud = MemoryCloud(self.faults)
        self.cluster = Cluster(None, Client(self.server), None)
        self.controllers = []
        self.failures = []
        """Those that Moorage contained."""
        self.crashes = []
        """The traceback of each exception that ended a replica."""
        self.traps = []
        """Each is awaited with a controller and a request that it is about to send."""
        self._serial = itertools.count(1)

    @property
    def leader(self):
        return next((controller for controller in self.controllers if controller.leads), None)

    async def before_send(self, controller, request):
        for trap in list(self.traps):
            await trap(controller, request)

    def start_controller(self):
        self.controllers = [controller for controller in self.controllers if not controller.task.done()]
        self.controllers.append(Controller(self, f"replica-{next(self._serial)}"))
        return self.controllers[-1]

    async def keep_controllers(self, count):
        """As a Deployment would."""
        while True:
            running = sum(not (c.task.done() or c.process.dead) for c in self.controllers)
            if running < count:
                self.start_controller()
            await asyncio.sleep(0.5)

    async def until(self, condition, seconds=120):
        async with asyncio.timeout(seconds):
            while not (result := condition()):
                await asyncio.sleep(0.05)
        return result


@contextlib.asynccontextmanager
async def _no_port(_):
    yield Address("127.0.0.1", 1)


async def _nothing(*_):
    pass


@contextlib.asynccontextmanager
async def open_world(seed=0, settings=(), on_write=lambda _: None):
    """Without a controller yet. What needs a socket is left out: every HTTP port, and the webhook."""
    world = World(seed, settings)
    world.store.listeners.append(on_write)
    kubelet = SimulatedKubelet(world.cluster.client)
    kubelet.echo.match = _nothing
    with (
        mock.patch("moorage.burst.clouds.load_provider", lambda *_: world.cloud),
        mock.patch.multiple(Kubelet, __init__=lambda *_: None, serving=_no_port, trust_clients=_nothing),
    ):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(part.run()) for part in (world.kube_controllers, kubelet)]
            for namespace in ("default", "kube-system", "moorage-system"):
                await world.cluster.namespace(namespace)
            await world.cluster.create(*fence_manifests())
            try:
                yield world
            finally:
                for controller in world.controllers:
                    controller.kill()
                for task in tasks:
                    task.cancel()
        await asyncio.gather(*(controller.task for controller in world.controllers), return_exceptions=True)
