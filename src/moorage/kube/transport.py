"""Carries one request to the API server. `Client` builds the requests, and reads the answers."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import NamedTuple, Protocol
from urllib.parse import urlencode

import aiohttp
import msgspec

from moorage import clock
from moorage.errors import InputError
from moorage.http.connection_pool import ConnectionPool, NotSentError, Reply
from moorage.kube.credentials import Credentials, Target
from moorage.kube.errors import StatusError, ThrottledError, UnreachableError, status_error

Params = Mapping[str, str]
WebSocket = aiohttp.ClientWebSocketResponse

JSON = "application/json"

_HEADERS = {"User-Agent": "moorage", "Accept": JSON}
_IDLE_SECONDS = 15
_TOKEN_CHECK_SECONDS = 30
_PING_SECONDS = 30


class ApiRequest(NamedTuple):
    method: str
    path: str
    body: object = None
    params: Params | None = None
    content_type: str = JSON
    seconds: float | None = 30
    as_user: str = ""
    lean: bool = False
    """For calls by the thousand: it costs less CPU. `path` is not escaped, so its names must be valid."""


class Transport(Protocol):
    """Both calls raise KubeError for anything but success."""

    @property
    def namespace(self) -> str:
        """The namespace of the kubeconfig's context."""

    async def send(self, request: ApiRequest) -> bytes:
        """The body of the answer."""

    def stream(self, request: ApiRequest) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
        """The lines of the answer, as they come."""


class HttpTransport:
    def __init__(self, target: Target, credentials: Credentials, session: aiohttp.ClientSession) -> None:
        self._target = target
        self._credentials = credentials
        self._session = session
        self._token_checked = clock.monotonic()
        self._reloading = asyncio.Lock()
        self._pool = _pool(credentials)

    @property
    def namespace(self) -> str:
        return self._credentials.namespace

    async def send(self, request: ApiRequest) -> bytes:
        if request.lean and not self._credentials.proxy:
            try:
                return await self._send_lean(request)
            except StatusError as error:
                # The usual way reloads the credentials.
                if error.code != 401:
                    raise
        async with self._open(request) as response:
            return await response.read()

    @asynccontextmanager
    async def stream(self, request: ApiRequest) -> AsyncIterator[AsyncIterator[bytes]]:
        async with self._open(request) as response:
            yield _lines(response)

    @asynccontextmanager
    async def websocket(self, request: ApiRequest, protocol: str) -> AsyncIterator[WebSocket]:
        credentials = await self._fresh_credentials()
        try:
            async with self._session.ws_connect(
                credentials.server + request.path,
                params=request.params,
                protocols=[protocol],
                headers=credentials.headers(),
                ssl=credentials.tls,
                server_hostname=credentials.server_name,
                proxy=credentials.proxy,
                # A load balancer closes a connection that has been quiet for a minute.
                heartbeat=_PING_SECONDS,
            ) as socket:
                yield socket
        except aiohttp.WSServerHandshakeError as cause:
            raise _error(request, cause.status, {}, b"the WebSocket was refused") from cause
        except (aiohttp.ClientError, TimeoutError) as cause:
            raise _unreachable(credentials, cause) from cause

    def close(self) -> None:
        self._pool.close()

    @asynccontextmanager
    async def _open(self, request: ApiRequest) -> AsyncIterator[aiohttp.ClientResponse]:
        data = None if request.body is None else msgspec.json.encode(request.body)
        headers = {"Content-Type": request.content_type}
        for is_last_try in (False, True):
            credentials = await self._fresh_credentials()
            try:
                async with self._session.request(
                    request.method,
                    credentials.server + request.path,
                    data=data,
                    params=request.params,
                    headers=credentials.headers(headers, request.as_user),
                    ssl=credentials.tls,
                    server_hostname=credentials.server_name,
                    proxy=credentials.proxy,
                    timeout=aiohttp.ClientTimeout(total=request.seconds, sock_connect=10),
                    allow_redirects=False,
                ) as response:
                    if response.status < 300:
                        yield response
                        return
                    error = _error(request, response.status, response.headers, await response.read())
            except (aiohttp.ClientError, TimeoutError) as cause:
                raise _unreachable(credentials, cause) from cause
            if error.code != 401 or is_last_try:
                raise error
            await self._reload(credentials)

    async def _send_lean(self, request: ApiRequest) -> bytes:
        credentials = await self._fresh_credentials()
        data = msgspec.json.encode(request.body)
        headers = credentials.headers(_HEADERS | {"Content-Type": request.content_type})
        target = f"{request.path}?{urlencode(request.params)}" if request.params else request.path
        try:
            async with asyncio.timeout(request.seconds):
                reply, answer = await self._pool.exchange(
                    credentials.server, request.method, target, headers, data, _read_whole
                )
        except (aiohttp.ClientError, NotSentError, OSError) as cause:
            raise _unreachable(credentials, cause) from cause
        if reply.status >= 300:
            raise _error(request, reply.status, reply.headers, answer)
        return answer

    async def _fresh_credentials(self) -> Credentials:
        if clock.monotonic() - self._token_checked > _TOKEN_CHECK_SECONDS:
            self._token_checked = clock.monotonic()
            try:
                await asyncio.to_thread(self._credentials.renew)
            except Exception as cause:
                # The loader lets out whatever a credential plugin or a token file raises.
                raise UnreachableError(f"the credentials cannot be renewed: {cause}") from cause
        return self._credentials

    async def _reload(self, refused: Credentials) -> None:
        async with self._reloading:
            if self._credentials is not refused:
                return
            try:
                self._credentials = await asyncio.to_thread(Credentials, self._target)
            except InputError as cause:
                raise UnreachableError(f"the credentials cannot be reloaded: {cause}") from cause
            self._pool = _pool(self._credentials)


@asynccontextmanager
async def http_transport(target: Target) -> AsyncIterator[HttpTransport]:
    credentials = await asyncio.to_thread(Credentials, target)
    async with aiohttp.ClientSession(
        # Each caller bounds its own calls. A shared limit would let a burst of binds starve the lease.
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers=_HEADERS,
        skip_auto_headers=("Accept-Encoding",),
    ) as session:
        transport = HttpTransport(target, credentials, session)
        try:
            yield transport
        finally:
            transport.close()


def _pool(credentials: Credentials) -> ConnectionPool:
    return ConnectionPool(credentials.tls, credentials.server_name, _IDLE_SECONDS)


async def _read_whole(reply: Reply) -> tuple[Reply, bytes]:
    return reply, await reply.content.read()


async def _lines(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """aiohttp's own reader refuses a long line, and an event of a watch is one."""
    rest = b""
    async for chunk in response.content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield line
    if rest:
        yield rest


def _error(request: ApiRequest, status: int, headers: Mapping[str, str], body: bytes) -> StatusError:
    error = status_error(body, f"{request.method} {request.path}", status)
    asked = headers.get("Retry-After", "")
    if isinstance(error, ThrottledError) and asked.isdecimal():
        error.retry_after_seconds = int(asked)
    return error


def _unreachable(credentials: Credentials, cause: Exception) -> UnreachableError:
    why = str(cause) or "no answer in time"
    return UnreachableError(f"cannot reach the cluster at {credentials.server}: {why}")
