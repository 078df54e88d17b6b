"""Passes a server's reply on to a caller, as it comes and as it was, a break in it included."""

import contextlib
import socket
import struct

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from moorage.http.connection_pool import Reply
from moorage.http.tunnel import tunnel

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class _UntypedResponse(web.StreamResponse):
    """aiohttp would call a body with no type application/octet-stream, which a browser then saves."""

    async def _prepare_headers(self) -> None:
        await super()._prepare_headers()
        self.headers.popall("Content-Type", None)


async def relay_reply(
    request: web.BaseRequest, reply: Reply, headers: CIMultiDict[str], idle_seconds: float
) -> tuple[web.StreamResponse, bool]:
    """Returns the response, and whether the reply was whole. `idle_seconds` is for a WebSocket."""
    content = reply.content
    is_typed = "Content-Type" in headers
    reason = reply.reason if reply.reason.isascii() and reply.reason.isprintable() else None
    if reply.status == 101:
        headers.update({"Connection": "Upgrade", "Upgrade": reply.headers.get("Upgrade", "websocket")})
    elif is_typed and content.is_eof() and not content.exception():
        return web.Response(
            status=reply.status, reason=reason, headers=headers, body=content.read_nowait()
        ), True
    response = (web.StreamResponse if is_typed else _UntypedResponse)(
        status=reply.status, reason=reason, headers=headers
    )
    try:
        await response.prepare(request)
        if reply.status == 101 and reply.connection:
            response.force_close()
            await tunnel(request, reply.connection, idle_seconds)
        while chunk := await content.readany():
            await response.write(chunk)
    except (aiohttp.ClientError, ConnectionError):
        _break_off(request)
        return response, False
    return response, True


def _break_off(request: web.BaseRequest) -> None:
    """Ending the reply in good order would pass half of it off as the whole."""
    transport = request.transport
    if transport is None:
        return
    # In HTTP/1.0 a reply ends when its connection closes, so only a reset shows a break.
    if request.version < aiohttp.HttpVersion11:
        with contextlib.suppress(OSError):
            transport.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE
            )
    transport.close()
