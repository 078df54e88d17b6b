"""Reads the metrics of the engines whose queues this replica owns, while they have calls."""

import asyncio

import aiohttp

from moorage.api.v1alpha1.language_models import EngineMetrics
from moorage.functions.decisions.engine_load import engines_wanted, saturation
from moorage.functions.gateway.owners import Owners
from moorage.functions.gateway.queue import CallQueue, Worker
from moorage.functions.state import FunctionsState
from moorage.http.connection_pool import ConnectionPool, NotSentError, Reply

_EVERY_SECONDS = 1
_ANSWER_SECONDS = 2
_MOST_BYTES = 4 * 2**20


async def watch_engines(state: FunctionsState, owners: Owners, pool: ConnectionPool) -> None:
    while True:
        await asyncio.sleep(_EVERY_SECONDS)
        async with asyncio.TaskGroup() as group:
            for version_id, queue in owners.queues.items():
                version = state.version_by_uid.one(version_id)
                if version and version.spec.llm:
                    group.create_task(_look_at(queue, version.spec.llm.metrics, pool))


async def _look_at(queue: CallQueue, names: EngineMetrics, pool: ConnectionPool) -> None:
    workers = [worker for worker in queue.workers.values() if worker.url]
    found = await asyncio.gather(*(_saturation(worker, names, pool) for worker in workers))
    for worker, value in zip(workers, found, strict=True):
        worker.saturation = value
    queue.engines_wanted = engines_wanted(found, queue.demand)


async def _saturation(worker: Worker, names: EngineMetrics, pool: ConnectionPool) -> float:
    """0 for an engine that does not say, which leaves balancing and scaling to the count of calls."""
    if not worker.busy:
        return 0
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            return saturation(await pool.exchange(worker.url, "GET", names.path, {}, b"", _text), names)
    except (NotSentError, aiohttp.ClientError, OSError):
        return 0


async def _text(reply: Reply) -> str:
    body = bytearray()
    while reply.status == 200 and len(body) < _MOST_BYTES and (chunk := await reply.content.readany()):
        body += chunk
    return body.decode(errors="replace")
