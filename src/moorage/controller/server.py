"""The controller's HTTP port: health, metrics and the jobs' routes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, ProcessCollector, generate_latest

from moorage.errors import MoorageError
from moorage.runtime.job import Job
from moorage.runtime.runtime import Runtime

log = structlog.get_logger()

LARGEST_BODY = 3 * 2**20


@asynccontextmanager
async def serving(
    runtime: Runtime, jobs: list[Job], loaded: asyncio.Event, host: str, port: int
) -> AsyncIterator[None]:
    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        if not loaded.is_set():
            return web.Response(status=503, text="loading\n")
        return web.Response(text="leading\n" if runtime.elector.holds() else "standing by\n")

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(runtime.metrics), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    ProcessCollector(registry=runtime.metrics)
    app = web.Application(client_max_size=LARGEST_BODY)
    app.add_routes([web.get("/healthz", health), web.get("/readyz", ready), web.get("/metrics", metrics)])
    for job in jobs:
        app.add_routes(job.routes())
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise MoorageError(
                f"cannot listen on {host}:{port}: {error.strerror}. Change --listen."
            ) from error
        log.info("listening", address=f"{host}:{runner.addresses[0][1]}")
        yield
    finally:
        await runner.cleanup()
