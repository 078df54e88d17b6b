"""Joins a caller's connection to a server's, once that has answered 101. The bytes are not looked into."""

import asyncio
from collections.abc import Callable
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.base_protocol import BaseProtocol
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import StreamWriter

_BUFFER_BYTES = 2**16


class _Unparsed:
    """Stands where aiohttp expects a parser of WebSocket frames."""

    def __init__(self, protocol: BaseProtocol) -> None:
        self.reader = aiohttp.StreamReader(protocol, _BUFFER_BYTES, loop=asyncio.get_running_loop())

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.reader.feed_data(data)
        return False, b""

    def feed_eof(self) -> None:
        self.reader.feed_eof()


async def tunnel(request: web.BaseRequest, server: ResponseHandler, idle_seconds: float) -> None:
    """Returns when either side has closed, or neither has sent anything for `idle_seconds`."""
    loop = asyncio.get_running_loop()
    from_caller: Any = _Unparsed(request.protocol)
    from_server = _Unparsed(server)
    request.protocol.set_parser(from_caller)
    server.set_parser(from_server, from_server.reader)
    if not server.is_connected():
        from_server.feed_eof()
    idle = asyncio.timeout(idle_seconds)

    def on_traffic() -> None:
        if not idle.expired():
            idle.reschedule(loop.time() + idle_seconds)

    copies = [
        asyncio.create_task(_copy(from_caller.reader, StreamWriter(server, loop), on_traffic)),
        asyncio.create_task(_copy(from_server.reader, request.writer, on_traffic)),
    ]
    try:
        async with idle:
            await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
    except TimeoutError:
        pass
    finally:
        for copy in copies:
            copy.cancel()


async def _copy(
    source: aiohttp.StreamReader, sink: AbstractStreamWriter, on_traffic: Callable[[], None]
) -> None:
    try:
        while chunk := await source.readany():
            on_traffic()
            await sink.write(chunk)
    except (aiohttp.ClientError, ConnectionError):
        return
