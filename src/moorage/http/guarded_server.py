"""A server for callers that may be slow: HTTP/1.1 and HTTP/2 on one port, with limits on time.

Nothing here sets a timer for a request. One sweep looks at all connections, so a call costs two dict updates.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, cast

from aiohttp import web

from moorage import clock
from moorage.http.http2 import PREFACE, Frame, Http2Connection, Stream, StreamHandler

_SWEEP_SECONDS = 0.5


class ConnectionLimits(NamedTuple):
    connections: int
    """Past this, a new connection takes the place of the one that has been idle the longest."""
    idle_seconds: float
    """Between two requests."""
    stall_seconds: float
    """For a new connection to send a request's head, and for a caller to take any of what was sent to it."""


class GuardedServer(web.Server):
    def __init__(
        self,
        handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        handle_stream: StreamHandler,
        limits: ConnectionLimits,
    ) -> None:
        super().__init__(self._on_request, handler_cancellation=True, access_log=None, auto_decompress=False)
        self._handle = handle
        self._handle_stream = handle_stream
        self._limits = limits
        self.open: set[_Connection] = set()
        self.idle: dict[_Connection, float] = {}
        """Those with no request, each with the time at which it is closed. The longest idle is first."""

    def __call__(self) -> Any:
        return _Connection(self)

    def protocol_for(self, first_bytes: bytes) -> asyncio.Protocol:
        return Http2Connection(self._on_stream) if first_bytes.startswith(PREFACE) else super().__call__()

    def admit(self, connection: "_Connection") -> None:
        self.open.add(connection)
        self.idle[connection] = clock.monotonic() + self._limits.stall_seconds
        if len(self.open) > self._limits.connections:
            next(iter(self.idle)).abort()

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = clock.monotonic()
            for connection in list(self.open):
                unsent = connection.transport.get_write_buffer_size()
                if not connection.unsent or unsent < connection.unsent:
                    connection.progressed_at = now
                connection.unsent = unsent
                if unsent:
                    is_overdue = now > connection.progressed_at + self._limits.stall_seconds
                else:
                    is_overdue = now > self.idle.get(connection, now)
                if is_overdue:
                    connection.abort()

    async def _on_request(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = self._begin(request.transport)
        try:
            return await self._handle(request)
        finally:
            self._end(connection)

    async def _on_stream(self, stream: Stream, head: Frame) -> None:
        connection = self._begin(stream.connection.transport)
        try:
            await self._handle_stream(stream, head)
        finally:
            self._end(connection)

    def _begin(self, transport: asyncio.Transport | None) -> "_Connection":
        connection = transport.get_protocol() if transport else None
        if not isinstance(connection, _Connection):
            # The caller has gone already.
            raise asyncio.CancelledError
        connection.requests += 1
        self.idle.pop(connection, None)
        return connection

    def _end(self, connection: "_Connection") -> None:
        connection.requests -= 1
        if not connection.requests and connection in self.open:
            self.idle[connection] = clock.monotonic() + self._limits.idle_seconds


class _Connection(asyncio.Protocol):
    """Hands everything to the protocol that the first bytes call for."""

    def __init__(self, server: GuardedServer) -> None:
        self._server = server
        self._inner: asyncio.Protocol | None = None
        self._first_bytes = b""
        self.requests = 0
        self.unsent = 0
        self.progressed_at = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._server.admit(self)

    def data_received(self, data: bytes) -> None:
        if self._inner is None:
            data = self._first_bytes = self._first_bytes + data
            if len(data) < len(PREFACE):
                return
            self._first_bytes = b""
            self._inner = self._server.protocol_for(data)
            self._inner.connection_made(self.transport)
        self._inner.data_received(data)

    def pause_writing(self) -> None:
        if self._inner:
            self._inner.pause_writing()

    def resume_writing(self) -> None:
        # The buffer may fill again before the next sweep, which would then see no progress.
        self.unsent = 0
        if self._inner:
            self._inner.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        if self._inner:
            self._inner.connection_lost(exc)

    def abort(self) -> None:
        self._forget()
        self.transport.abort()

    def _forget(self) -> None:
        self._server.open.discard(self)
        self._server.idle.pop(self, None)
