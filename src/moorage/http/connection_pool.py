"""Kept-alive connections for calls by the thousand, with aiohttp's parser but not its ClientSession.

A session costs more than the rest of a call, and sends a GET, PUT or DELETE again when a connection breaks.
"""

import asyncio
import functools
import ssl
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError
from yarl import URL

from moorage import clock
from moorage.errors import InputError

R = TypeVar("R")

# Shorter than servers keep an idle connection, so that none closes one just as it is used again.
_IDLE_SECONDS = 1
CONNECT_SECONDS = 5


class NotSentError(Exception):
    """No connection could be made, so nobody has seen the request."""


class Content(Protocol):
    """What is used of aiohttp's StreamReader."""

    def is_eof(self) -> bool: ...
    def exception(self) -> BaseException | None: ...
    def read_nowait(self) -> bytes: ...
    async def readany(self) -> bytes: ...
    async def read(self) -> bytes: ...


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    content: Content
    reason: str = ""
    connection: ResponseHandler | None = None
    """After a 101, it carries the other protocol."""


class _StrictHandler(ResponseHandler):
    """aiohttp's takes a reset for the end of a reply with no length, and hides a bad chunk."""

    def connection_lost(self, exc: BaseException | None) -> None:
        if exc is not None:
            self._break_reply(exc)
        super().connection_lost(exc)

    def set_exception(self, exc: Any, *cause: Any) -> None:
        self._break_reply(exc)
        super().set_exception(exc, *cause)

    def _break_reply(self, cause: BaseException) -> None:
        if self._payload is not None and not self._payload.is_eof() and not self._upgraded:
            self._payload.set_exception(aiohttp.ClientPayloadError(str(cause)))


Reader = Callable[[Reply], Awaitable[R]]


class ConnectionPool:
    def __init__(
        self,
        tls: ssl.SSLContext | None = None,
        server_name: str | None = None,
        idle_seconds: float = _IDLE_SECONDS,
    ) -> None:
        """Without `tls`, the system's authorities are trusted."""
        self._tls, self._server_name, self._idle_seconds = tls, server_name, idle_seconds
        self._idle: dict[str, list[tuple[float, ResponseHandler]]] = {}
        self._sweep: asyncio.TimerHandle | None = None

    async def exchange(
        self, base: str, method: str, target: str, headers: Mapping[str, str], body: bytes, read: Reader[R]
    ) -> R:
        """`base` is a URL, and alone says which host gets the request."""
        head = _head(base, method, target, headers, len(body))
        if (link := self._reuse(base)) is None:
            link = await self._connect(base)
        transport, reusable = link.transport, False
        if transport is None:
            raise NotSentError
        try:
            link.set_response_params(
                skip_payload=method == "HEAD", read_until_eof=True, auto_decompress=False
            )
            transport.writelines((head, body))
            message, content = await link.read()
            while message.code < 200 and message.code != 101:
                message, content = await link.read()
            result = await read(Reply(message.code, message.headers, content, message.reason, link))
            reusable = content.at_eof() and not link.should_close and not transport.get_write_buffer_size()
            return result
        except (HttpProcessingError, aiohttp.EofStream, ConnectionError) as error:
            raise aiohttp.ClientPayloadError(str(error)) from error
        finally:
            if reusable:
                self._idle.setdefault(base, []).append((clock.monotonic(), link))
                self._sweep = self._sweep or asyncio.get_running_loop().call_later(
                    self._idle_seconds, self._close_idle
                )
            else:
                link.abort()

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop()[1].abort()

    async def _connect(self, base: str) -> ResponseHandler:
        loop = asyncio.get_running_loop()
        try:
            url = URL(base)
            secure = url.scheme == "https"
            async with asyncio.timeout(CONNECT_SECONDS):
                _, link = await loop.create_connection(
                    lambda: _StrictHandler(loop),
                    url.raw_host or "",
                    url.port or 0,
                    ssl=(self._tls or _trust()) if secure else None,
                    server_hostname=self._server_name if secure else None,
                )
        except (OSError, ValueError) as error:
            raise NotSentError(str(error)) from error
        return link

    def _reuse(self, base: str) -> ResponseHandler | None:
        idle = self._idle.get(base)
        while idle:
            since, link = idle.pop()
            if (
                link.is_connected()
                and not link.should_close
                and clock.monotonic() < since + self._idle_seconds
            ):
                return link
            link.abort()
        return None

    def _close_idle(self) -> None:
        oldest = clock.monotonic() - self._idle_seconds
        for base, idle in list(self._idle.items()):
            while idle and idle[0][0] <= oldest:
                idle.pop(0)[1].close()
            if not idle:
                del self._idle[base]
        loop = asyncio.get_running_loop()
        self._sweep = loop.call_later(self._idle_seconds, self._close_idle) if self._idle else None


def _head(base: str, method: str, target: str, headers: Mapping[str, str], length: int) -> bytes:
    """Raises InputError for a line break, with which a text could pass for another header or request."""
    host, slash, prefix = base.partition("//")[2].partition("/")
    lines = [f"{method} {slash}{prefix}{target} HTTP/1.1", f"Host: {host}"]
    lines += map(": ".join, headers.items())
    if length or method not in ("GET", "HEAD"):
        lines.append(f"Content-Length: {length}")
    text = "".join(lines)
    if "\r" in text or "\n" in text:
        raise InputError("a request's path or header holds a line break")
    return "\r\n".join([*lines, "", ""]).encode(errors="surrogateescape")


@functools.cache
def _trust() -> ssl.SSLContext:
    """Reading the system's authorities for each connection would stall every call."""
    return ssl.create_default_context()
