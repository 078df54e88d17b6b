"""Calls to RunPod, and the parts of its replies that are read."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec
from aiohttp.http_exceptions import HttpProcessingError

from moorage import clock
from moorage.api.meta import Wire
from moorage.burst.provider import CloudError, Fault
from moorage.burst.providers.runpod.errors import classify, problem_text
from moorage.burst.providers.runpod.limits import RateLimits

R = TypeVar("R")

JOB_SUFFIX = "-once"
"""Ends the name of a pod that runs to completion."""
_CALL_SECONDS = 60
_LARGEST_ERROR = 64 * 1024


class RuntimePort(Wire):
    type: str = ""
    ip: str | None = None
    private: int = 0
    public: int | None = None


class PodRuntime(Wire):
    uptime: int | None = None
    ports: tuple[RuntimePort, ...] | None = None

    @property
    def public_ports(self) -> dict[int, str]:
        """RunPod gives each TCP port a public one at random."""
        mapped = (port for port in self.ports or () if port.type == "tcp" and port.ip and port.public)
        return {port.private: f"{port.ip}:{port.public}" for port in mapped}


class RunPodPod(Wire):
    id: str
    name: str = ""
    status: str = ""
    ports: tuple[str, ...] | None = None
    registry: str | None = None
    data_center_id: str | None = None
    cost: float | None = None
    runtime: PodRuntime | None = None

    @property
    def instance_name(self) -> str:
        return self.name.removesuffix(JOB_SUFFIX)

    @property
    def runs_to_completion(self) -> bool:
        return self.name.endswith(JOB_SUFFIX)

    @property
    def has_tcp_port(self) -> bool:
        return any(port.endswith("/tcp") for port in self.ports or ())


class _LogEvent(Wire):
    line: str = ""
    source: str = "container"


class Pagination(Wire):
    has_next_page: bool = False
    next_cursor: str | None = None


class Pods(Wire):
    pods: tuple[RunPodPod, ...]
    pagination: Pagination | None = None


class RunPodError(CloudError):
    def __init__(self, action: str, status: int, text: str, retry_seconds: float) -> None:
        message = f"{action}: {text or 'no reason given'} (HTTP {status})"
        super().__init__(classify(status, text), message, retry_seconds=retry_seconds)
        self.status = status
        # A gateway's own 404 page says nothing about the thing that was asked for.
        self.from_runpod = bool(text)
        self.not_found = status == 404 and self.from_runpod


def pod_path(pod_id: str) -> str:
    return f"/pods/{quote(pod_id, safe='')}"


class Api:
    def __init__(self, url: str, key: str) -> None:
        self.limits = RateLimits()
        self._url, self._key = url.rstrip("/"), key
        self._session: aiohttp.ClientSession | None = None

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        params: Mapping[str, str] | None = None,
        urgent: bool = False,
        seconds: float | None = _CALL_SECONDS,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        action = f"{method} {path}"
        if wait := self.limits.take(clock.monotonic(), urgent=urgent):
            raise CloudError(Fault.THROTTLED, "waiting for RunPod's rate limit", retry_seconds=wait)
        # On a reused connection that the server has dropped, a create would have an unknown outcome.
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True), cookie_jar=aiohttp.DummyCookieJar()
        )
        try:
            async with self._session.request(
                method,
                self._url + path,
                json=body,
                params=params,
                headers={"Authorization": f"Bearer {self._key}", "User-Agent": "moorage"},
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=10),
                allow_redirects=False,
                read_bufsize=2**20,
            ) as response:
                self.limits.learn(response.status, response.headers, clock.monotonic())
                if response.status < 300:
                    yield response
                    return
                text = problem_text((await response.read())[:_LARGEST_ERROR])
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise CloudError(Fault.UNAVAILABLE, f"{action}: {error}") from None
        except (aiohttp.ClientError, HttpProcessingError, TimeoutError) as error:
            raise CloudError(Fault.UNKNOWN, f"{action}: {str(error) or 'no answer in time'}") from None
        raise RunPodError(
            action, response.status, text, self.limits.wait_seconds(clock.monotonic(), urgent=True)
        )

    async def call(self, method: str, path: str, shape: type[R], body: object = None, **options: Any) -> R:
        async with self.open(method, path, body, **options) as response:
            data = await response.read()
        try:
            return msgspec.json.decode(data, type=shape)
        except (msgspec.DecodeError, ValueError) as error:
            raise CloudError(Fault.UNKNOWN, f"{method} {path}: the reply cannot be read: {error}") from None

    async def pod(self, pod_id: str, seconds: float = _CALL_SECONDS) -> RunPodPod:
        return await self.call("GET", pod_path(pod_id), RunPodPod, urgent=True, seconds=seconds)

    async def log_lines(
        self, pod_id: str, tail: int, *, urgent: bool = False
    ) -> AsyncGenerator[str | None, None]:
        """None comes first, once RunPod has answered."""
        path, params = f"{pod_path(pod_id)}/logs", {"source": "container", "tail": str(tail)}
        async with self.open("GET", path, params=params, urgent=urgent, seconds=None) as response:
            yield None
            async for raw in response.content:
                if raw.startswith(b"data:"):
                    try:
                        event = msgspec.json.decode(raw[5:], type=_LogEvent)
                    except (msgspec.DecodeError, ValueError):
                        continue
                    if event.source == "container":
                        yield event.line.removesuffix("\n")

    async def delete(self, path: str, *, urgent: bool = False) -> bool:
        try:
            async with self.open("DELETE", path, urgent=urgent):
                return True
        except RunPodError as error:
            if error.not_found:
                return False
            raise

    async def close(self) -> None:
        if self._session:
            await self._session.close()
