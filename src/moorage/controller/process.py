"""`moorage controller`: serve, keep the caches warm, and run the jobs while this replica leads."""

import asyncio
import gc

import structlog

from moorage.controller.jobs import all_jobs, enabled_jobs
from moorage.controller.metrics import FleetCollector
from moorage.controller.server import serving
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from moorage.placement.engine import warm_up
from moorage.runtime.http import own_address
from moorage.runtime.job import Job
from moorage.runtime.runtime import Runtime
from moorage.runtime.settings import Settings

log = structlog.get_logger()


async def run_controller(
    target: Target, settings: Settings, host: str, port: int, advertise: str = ""
) -> None:
    """Runs until cancelled, and then hands the lease back."""
    enabled = enabled_jobs(settings)
    async with connect(target) as client:
        runtime = Runtime(client, settings)
        runtime.jobs = jobs = [job for job in (kind(runtime) for kind in all_jobs()) if type(job) in enabled]
        runtime.metrics.register(FleetCollector(runtime))
        loaded = asyncio.Event()
        async with serving(runtime, jobs, loaded, host, port) as port:
            runtime.elector.identity += f"@{own_address(host, port, advertise)}"
            await asyncio.to_thread(warm_up)
            try:
                await _run(runtime, jobs, loaded)
            finally:
                await runtime.elector.release()


async def _run(runtime: Runtime, jobs: list[Job], loaded: asyncio.Event) -> None:
    elector = runtime.elector
    async with asyncio.TaskGroup() as group:

        async def take_over() -> None:
            group.create_task(elector.keep())
            for job in jobs:
                await job.take_over()

        # A replica that leads from the start lists once, after it has won, instead of twice.
        if leads := await elector.try_acquire():
            await take_over()
        # Nearly all that loading makes is kept, so the collector would only walk it over and over.
        gc.disable()
        await runtime.load()
        gc.freeze()
        gc.enable()
        for informer in runtime.informers.values():
            group.create_task(informer.run())
        group.create_task(runtime.background.run())
        for job in jobs:
            group.create_task(job.serve())
        loaded.set()
        if not leads:
            log.info("standing by", leader=elector.lease.spec.holder_identity)
            await elector.acquire()
            await take_over()
            await asyncio.gather(*(informer.catch_up() for informer in runtime.informers.values()))
        log.info("leading", identity=elector.identity, jobs=[job.name for job in jobs])
        for job in jobs:
            group.create_task(job.lead())
        # Let every job reach its first wait before a request can reach the job.
        await asyncio.sleep(0)
        runtime.leading = True
