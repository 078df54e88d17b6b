"""`moorage gateway`: one port for calls, management, peers and health. It uses aiohttp's low-level server,
since a direct call may have any path and should pass no router."""

import asyncio
import contextlib
import gc
import re
import resource
from collections import Counter
from collections.abc import Iterator
from typing import Any

import structlog
from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moorage import clock
from moorage.errors import InputError, MoorageError
from moorage.functions.gateway.auth import Authenticator
from moorage.functions.gateway.call_log import CallLog
from moorage.functions.gateway.calls import Calls
from moorage.functions.gateway.engines import watch_engines
from moorage.functions.gateway.envelopes import EnvelopeRoutes
from moorage.functions.gateway.grpc_calls import GrpcCalls
from moorage.functions.gateway.headers import MISDIRECTED, PEER
from moorage.functions.gateway.management import Management
from moorage.functions.gateway.models import PATHS
from moorage.functions.gateway.openai_routes import MODELS, OpenAiRoutes
from moorage.functions.gateway.owners import Owners
from moorage.functions.gateway.polling import Polling
from moorage.functions.gateway.problems import ProblemError
from moorage.functions.gateway.registry_routes import RegistryRoutes
from moorage.functions.gateway.task_routes import TaskRoutes
from moorage.functions.gateway.token_usage import TokenUsage
from moorage.functions.settings import FunctionSettings
from moorage.functions.state import FunctionsState
from moorage.http.guarded_server import ConnectionLimits, GuardedServer
from moorage.http.http2 import Frame, Stream
from moorage.http.server import json_response, metrics_response, own_address, start_listening
from moorage.kube.client import Client, connect
from moorage.kube.credentials import Target
from moorage.kube.errors import RefusedError
from moorage.kube.informer import Informer

log = structlog.get_logger()
_HOST = re.compile(r"(?:([-0-9a-f]{36})\.)?([-0-9a-f]{36})\.invocation\.")
_QUIET_SECONDS = 0.5
_SPARE_CONNECTIONS = 100
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
"""Calls leave no cycles, and with Python's own number a few dozen open calls set off a collection."""


class Gateway(Collector):
    def __init__(self, client: Client, settings: FunctionSettings) -> None:
        self.state = state = FunctionsState(client)
        self.authenticator, self.owners = Authenticator(client, state), Owners(client, state, settings)
        self.call_log = CallLog(state, writes_lines=settings.access_log)
        self.usage = TokenUsage(
            client, self.authenticator, self.call_log, self.owners.name, settings.usage_days
        )
        self.calls = Calls(state, self.authenticator, self.owners, self.usage, self.call_log, settings)
        self.polling = Polling(state, self.authenticator, self.owners, self.calls, settings)
        self._openai = OpenAiRoutes(state, self.authenticator, self.calls)
        self._grpc = GrpcCalls(self.authenticator, self.calls, self.call_log, settings)
        parts = (client, state, self.authenticator, self.calls, self.polling, settings)
        groups = (Management(*parts), TaskRoutes(*parts), EnvelopeRoutes(*parts), RegistryRoutes(*parts))
        routes = [route for group in groups for route in group.routes()]
        self._routes = [(re.compile(route.path.replace("{}", "([^/]+)")), route) for route in routes]
        self._settings, self._active = settings, 0
        self._replies: Counter[int] = Counter()
        self._metrics = CollectorRegistry()
        self._metrics.register(self)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._active += 1
        try:
            response = await self._answer(request)
        except MoorageError as error:
            response = self._problem(request, error)
        finally:
            self._active -= 1
        self._replies[response.status] += 1
        if self.owners.me.leaving:
            response.force_close()
        return response

    async def handle_stream(self, stream: Stream, head: Frame) -> None:
        self._active += 1
        try:
            await self._grpc.handle(stream, head)
        finally:
            self._active -= 1
        if self.owners.me.leaving and len(stream.connection.streams) == 1:
            # The client then connects again, and reaches another replica.
            stream.connection.transport.close()

    def _problem(self, request: web.BaseRequest, error: MoorageError) -> web.Response:
        if isinstance(error, ProblemError):
            problem = error
        elif isinstance(error, InputError) or (
            isinstance(error, RefusedError) and error.code in (400, 404, 413, 422)
        ):
            problem = ProblemError(400, str(error))
        else:
            log.warning("request failed", error=str(error))
            problem = ProblemError(503, str(error), 1)
        if not (self.calls.from_peer(request.headers) and "function-id" in request.headers):
            if request.path != "/readyz":
                self.call_log.refused(request.method, request.path, problem.status, problem.function)
            return problem.response()
        # The other replica knew this key and function, so the caches differ, and soon will not.
        if problem.status in (401, 403, 404):
            problem.status = MISDIRECTED
        response = problem.response()
        response.headers[PEER] = "problem"
        return response

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        headers = request.headers
        authorization = headers.get("Authorization", "")
        function, version = headers.get("function-id"), headers.get("function-version-id", "")
        if not function and (named := _HOST.match(headers.get("Host", "").lower())):
            function, version = named[2], version or named[1] or ""
        if function:
            caller = await self.authenticator.caller(authorization)
            if request.raw_path.startswith(MODELS) and request.method == "GET":
                only = self.authenticator.function(caller, function)
                if any(one.spec.llm and one.deployment for one in self.state.versions_of(only)):
                    return self._openai.models(request, caller, only)
            return await self.calls.direct(request, caller, function, version)
        path = request.raw_path if request.raw_path in PATHS else request.path
        if path in PATHS and request.method == "POST":
            return await self._openai.infer(request, await self.authenticator.caller(authorization), path)
        if f"{path}/".startswith(f"{MODELS}/") and request.method == "GET":
            return self._openai.models(request, await self.authenticator.caller(authorization))
        known = path in PATHS or path == MODELS
        for pattern, route in self._routes:
            if found := pattern.fullmatch(path):
                known = True
                if route.method == request.method:
                    caller = await self.authenticator.caller(authorization)
                    if route.scopes:
                        caller.need(*route.scopes)
                    answer = await route.handler(request, caller, *found.groups())
                    if isinstance(answer, web.StreamResponse):
                        return answer
                    return web.Response(status=204) if answer is None else json_response(answer)
        if path == "/peer/queue" and self.calls.from_peer(headers):
            queue = self.owners.queues.get(request.query.get("version", ""))
            return json_response(
                (len(queue.waiting), queue.position(request.query.get("call", ""))) if queue else (0, 0)
            )
        if path == "/metrics":
            return await metrics_response(self._metrics)
        if path == "/readyz" and (self.owners.me.leaving or not self.owners.me.url):
            raise ProblemError(503, "this gateway is starting or shutting down")
        if path in ("/healthz", "/readyz"):
            return web.Response(text="ok\n")
        if known:
            raise ProblemError(405, f"the route does not take {request.method}")
        raise ProblemError(404, "there is no such route. To call a function, give the header function-id.")

    def collect(self) -> Iterator[Metric]:
        replies = CounterMetricFamily("moorage_gateway_replies", "Replies, by status.", labels=["status"])
        for status, count in self._replies.items():
            replies.add_metric([str(status)], count)
        yield replies
        yield from self.call_log.collect()
        calls, queues = self.calls, self.owners.queues.values()
        for name, meaning, value in (
            ("queues", "Queues that this replica owns.", len(queues)),
            ("queued_calls", "Calls that wait in them.", sum(len(queue.waiting) for queue in queues)),
            ("running_calls", "Calls that run from them.", sum(queue.running for queue in queues)),
            ("held_bytes", "Bodies of calls that have not ended.", calls.held_bytes.total),
            ("stored_bytes", "Results kept for polls.", self.polling.stored_bytes.total),
        ):
            yield GaugeMetricFamily(f"moorage_gateway_{name}", meaning, value)

    async def drain(self) -> None:
        """Hand the queues over, and wait until every accepted call has ended and been collected."""
        self.owners.begin_leaving()
        log.info("draining")
        busy_at = began = clock.monotonic()
        while (now := clock.monotonic()) < busy_at + _QUIET_SECONDS:
            if now > began + self._settings.shutdown_seconds:
                log.warning("calls are cut off", open=self._active, uncollected=self.polling.undelivered)
                return
            if self._active or self.polling.undelivered:
                busy_at = now
            await asyncio.sleep(0.05)


def _connection_limits(settings: FunctionSettings) -> ConnectionLimits:
    """Takes all the files that it may open, and leaves half of them for connections to instances."""
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = min(2 * settings.open_calls + _SPARE_CONNECTIONS, files // 2)
    return ConnectionLimits(most, settings.idle_seconds, settings.stall_seconds)


async def run_gateway(
    target: Target, settings: FunctionSettings, host: str, port: int, advertise: str = ""
) -> None:
    """Runs until cancelled, and then drains."""
    async with connect(target) as client, contextlib.AsyncExitStack() as stack:
        gateway = Gateway(client, settings)
        stack.push_async_callback(gateway.polling.session.close)
        informers: list[Informer[Any]] = [
            gateway.authenticator.teams,
            gateway.authenticator.keys,
            *gateway.state.informers,
        ]
        for informer in informers:
            await informer.load()
        server = GuardedServer(gateway.handle, gateway.handle_stream, _connection_limits(settings))
        runner = web.ServerRunner(server, shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        port = await start_listening(runner, host, port, backlog=1024)
        await gateway.owners.join(f"http://{own_address(host, port, advertise)}")
        stack.push_async_callback(gateway.owners.leave)
        log.info("serving", url=gateway.owners.me.url, replica=gateway.owners.name)
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        work = (
            *(informer.run() for informer in informers),
            gateway.owners.work.run(),
            gateway.owners.keep(),
            gateway.usage.keep_saving(),
            gateway.call_log.keep_writing(),
            watch_engines(gateway.state, gateway.owners, gateway.calls.pool),
            server.sweep(),
        )
        tasks = [asyncio.create_task(part) for part in work]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
        except asyncio.CancelledError:
            await gateway.drain()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
