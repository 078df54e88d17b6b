"""The real RunPod provider and the simulated RunPod in a simulated world. Their HTTP goes through memory."""

import asyncio
import contextlib
import functools
import math
from unittest import mock

import aiohttp
from aiohttp import web

from moorage.burst.provider import Setup
from moorage.burst.providers.runpod.provider import RunPod
from moorage.sandbox.cloud import SimulatedCloud, problem
from moorage.sandbox.cloud_model import Readings
from tests.simulation.api_server import resources
from tests.simulation.loop import run_virtually
from tests.simulation.staging import Stage
from tests.simulation.store import PODS
from tests.simulation.world import open_world
from tests.support.burst import INSTALLATION

KEY = "dummy-key"
SWITCHES = Readings.__struct_fields__
HARDEST = Readings(*[True] * len(SWITCHES))
_LATENCY_SECONDS = 0.05


class _End(asyncio.Transport):
    """One end of a connection. What is written arrives in order, a little later."""

    def __init__(self, protocol):
        super().__init__()
        self.protocol, self.peer, self._closing, self._outbox = protocol, None, False, []

    def write(self, data):
        self._send(bytes(data))

    def close(self):
        if not self._closing:
            self._send(None)
            self._closing = True
            asyncio.get_running_loop().call_soon(self.protocol.connection_lost, None)

    abort = close

    def is_closing(self):
        return self._closing

    def pause_reading(self):
        pass

    resume_reading = pause_reading

    def _send(self, piece):
        if not self._outbox:
            asyncio.get_running_loop().call_later(_LATENCY_SECONDS, self._deliver)
        self._outbox += [] if self._closing else [piece]

    def _deliver(self):
        pieces, self._outbox = self._outbox, []
        if (data := b"".join(filter(None, pieces))) and not self.peer.is_closing():
            self.peer.protocol.data_received(data)
        if None in pieces:
            self.peer.close()


class _Connector(aiohttp.BaseConnector):
    def __init__(self, server, **options):
        super().__init__(**options)
        self._server = server

    async def _create_connection(self, *_):
        near, far = _End(self._factory()), _End(self._server())
        near.peer, far.peer = far, near
        for end in (near, far):
            end.protocol.connection_made(end)
        return near.protocol


class PullingCloud(SimulatedCloud):
    """By image: `pull_seconds` is its time to start, or None for never; `runs` is what its container does;
    and `answers` replies to its create.
    """

    def __init__(self, readings):
        super().__init__(KEY)
        self.account.readings = readings
        self.log_poll_seconds = 3
        self.pull_seconds, self.runs, self.answers = {}, {}, {}
        self.unanswered = set()
        """The names in the creates that got a 5xx, or no reply."""

    @web.middleware
    async def _gate(self, request, handler):
        is_create = (request.method, request.path) == ("POST", "/v2/pods")
        name = (await request.json())["name"] if is_create else None
        response = await super()._gate(request, handler)
        is_cut = request.transport is None or request.transport.is_closing()
        if is_create and (is_cut or response.status >= 500):
            self.unanswered.add(name.removesuffix("-once"))
        return response

    def run_unseen(self, image):
        """Its next create gets a 502. The instance starts, and is taken away before any listing has it."""

        async def answer(body):
            del self.answers[image]
            rental = self.rent(body)
            rental.starts_at, rental.visible_at = rental.created_at + 1, math.inf
            rental.deleted_at = rental.starts_at + 1
            return problem(502, "bad gateway")

        self.answers[image] = answer

    async def _create(self, request):
        body = await request.json()
        answer = self.answers.get(body["image"])
        return await (answer(body) if answer else super()._create(request))

    def rent(self, body):
        rental = super().rent(body)
        seconds = self.pull_seconds.get(body["image"], 1)
        rental.starts_at = None if seconds is None else rental.created_at + seconds
        rental.run = self.runs.get(body["image"], rental.run)
        return rental

    def named(self, image):
        return [rental for rental in self.account.rentals.values() if rental.body["image"] == image]

    def creates(self):
        return [at for at, method, path in self.calls if (method, path) == ("POST", "/v2/pods")]


class CloudStage(Stage):
    def __init__(self, world, cloud):
        super().__init__(world)
        self.cloud = cloud
        self.until = self._until

    async def _until(self, condition, seconds=1200):
        async with asyncio.timeout(seconds):
            while not (result := condition()):
                await asyncio.sleep(1)
        return result

    def stored(self, plural):
        (resource,) = (r for r in resources().values() if r.plural == plural)
        return list(self.world.store.items(resource).values())

    def claim(self, name):
        found = (c for c in self.stored("nodeclaims") if c["spec"]["podRef"]["name"] == name)
        return next(found, {}).get("status", {})

    async def status(self, name, namespace="default", seconds=1200, **fields):
        """The pod's status, once it has these fields."""

        def current():
            return self.world.store.items(PODS)[f"{namespace}/{name}"]["status"]

        try:
            await self.until(lambda: fields.items() <= current().items(), seconds)
        except TimeoutError:
            raise AssertionError(f"pod {name} never had {fields}: {current()}") from None
        return current()


@contextlib.asynccontextmanager
async def cloud_in_memory(readings):
    """Whatever provider is loaded meanwhile is a RunPod that calls it."""
    # Otherwise a wait of less than the date can show would never end.
    asyncio.get_running_loop().reading_seconds = 1e-6
    cloud = PullingCloud(readings)
    runner = web.AppRunner(cloud.app, access_log=None, shutdown_timeout=1)
    await runner.setup()

    def load(name, installation, _):
        return RunPod(Setup(installation, {"RUNPOD_API_KEY": KEY}, {"url": "http://runpod.invalid/v2"}))

    with (
        mock.patch("moorage.burst.clouds.load_provider", load),
        mock.patch("aiohttp.TCPConnector", functools.partial(_Connector, runner.server)),
    ):
        yield cloud
    await runner.cleanup()


@contextlib.asynccontextmanager
async def cloud_stage(readings, seed=0, settings=()):
    usual = (f"burst.installationId={INSTALLATION.id}", "leader.leaseSeconds=30")
    # Most of what these tests cost is idle time, which slower rounds make cheaper.
    with mock.patch("tests.simulation.kube_controllers._PERIOD_SECONDS", 5):
        async with open_world(seed, (*usual, *settings)) as world, cloud_in_memory(readings) as cloud:
            yield CloudStage(world, cloud)
    assert not world.crashes, world.crashes[0]
    for failure in world.failures:
        raise failure.error


def on_runpod(readings=HARDEST, settings=()):
    """Makes a plain test of an async one that takes a CloudStage."""

    def decorate(test):
        async def main():
            async with cloud_stage(readings, settings=settings) as stage:
                await test(stage)

        def run():
            run_virtually(main)

        run.__name__ = test.__name__
        return run

    return decorate
