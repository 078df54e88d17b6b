"""`moorage controller`: serve, keep the caches warm, and run the components while this replica leads."""

import asyncio
import gc
from collections.abc import Callable

import structlog

from moorage import containment
from moorage.controller.components import all_components, enabled_components
from moorage.controller.metrics import FleetCollector
from moorage.controller.server import serving
from moorage.http.server import own_address
from moorage.kube.client import Client, connect
from moorage.kube.credentials import Target
from moorage.placement.engine.engine import warm_up
from moorage.runtime.runtime import Runtime
from moorage.runtime.settings import Settings
from moorage.runtime.stalls import watch_for_stalls

log = structlog.get_logger()

_MOST_LIST_TRIES = 8


async def run_controller(
    target: Target, settings: Settings, host: str, port: int, advertise: str = ""
) -> None:
    # Nearly all that importing and loading make is kept, so the collector would only walk it over and over.
    gc.disable()
    enabled_components(settings)
    async with connect(target) as client:
        replica = ControllerReplica(client, settings)
        runtime = replica.runtime
        async with serving(runtime, runtime.components, replica.loaded, host, port) as port:
            runtime.elector.identity += f"@{own_address(host, port, advertise)}"
            await asyncio.to_thread(warm_up)
            stalls = asyncio.create_task(watch_for_stalls(runtime.metrics))
            try:
                await replica.run(after_loading=_resume_collecting)
            finally:
                stalls.cancel()


def _resume_collecting() -> None:
    gc.freeze()
    gc.enable()


class ControllerReplica:
    """All of a controller but its HTTP port."""

    def __init__(self, client: Client, settings: Settings) -> None:
        self.runtime = Runtime(client, settings)
        self.loaded = asyncio.Event()
        containment.reporter.set(self.runtime.failures.on_failure)
        enabled = enabled_components(settings)
        built = [component_type(self.runtime) for component_type in all_components()]
        self.runtime.components = [component for component in built if type(component) in enabled]
        self.runtime.metrics.register(FleetCollector(self.runtime))

    async def run(self, after_loading: Callable[[], None] = lambda: None) -> None:
        """Runs until it is cancelled or deposed, and then hands the lease back."""
        runtime = self.runtime
        try:
            async with asyncio.TaskGroup() as group:
                # A replica that leads from the start lists once, after it has won, instead of twice.
                leads = await runtime.elector.try_acquire()
                if leads:
                    await self._take_over(group)
                await runtime.load(tries=_MOST_LIST_TRIES)
                after_loading()
                self._serve(group)
                if not leads:
                    await self._stand_by(group)
                await self._lead(group)
        finally:
            # The HTTP port outlives this, and must take no more requests that write.
            runtime.leading = False
            await runtime.writer.quiesce()
            await runtime.elector.release()

    def _serve(self, group: asyncio.TaskGroup) -> None:
        runtime = self.runtime
        for informer in runtime.informers.values():
            group.create_task(informer.run())
        group.create_task(runtime.recorder.run())
        group.create_task(runtime.keep_time())
        for component in runtime.components:
            group.create_task(component.serve())
        self.loaded.set()

    async def _stand_by(self, group: asyncio.TaskGroup) -> None:
        runtime = self.runtime
        log.info("standing by", leader=runtime.elector.lease.spec.holder_identity)
        await runtime.elector.acquire()
        await self._take_over(group)
        await asyncio.gather(*(informer.catch_up() for informer in runtime.informers.values()))

    async def _take_over(self, group: asyncio.TaskGroup) -> None:
        group.create_task(self.runtime.elector.keep())
        for component in self.runtime.components:
            await component.take_over()

    async def _lead(self, group: asyncio.TaskGroup) -> None:
        runtime = self.runtime
        log.info(
            "leading",
            identity=runtime.elector.identity,
            jobs=[component.name for component in runtime.components],
        )
        for component in runtime.components:
            group.create_task(component.lead())
        # Let every component reach its first wait before a request can reach the component.
        await asyncio.sleep(0)
        runtime.leading = True
