"""Passes a server's reply on to a caller, as it comes and as it was, a break in it included."""

import contextlib
import socket
import struct

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from moorage.http.connection_pool import Reply
from moorage.http.tunnel import tunnel

_LINE_BREAKS = str.maketrans("\r\n", "  ")
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class _VerbatimResponse(web.StreamResponse):
    """aiohttp's own makes up a type for a body that has none, and drops bytes that are not UTF-8."""

    def __init__(self, request: web.BaseRequest, reply: Reply, headers: CIMultiDict[str]) -> None:
        super().__init__(status=reply.status, headers=headers)
        self._request = request
        self._reply = reply

    async def _write_headers(self) -> None:
        if "Content-Type" not in self._reply.headers:
            self.headers.popall("Content-Type", None)
        version, transport = self._request.version, self._request.transport
        lines = [f"HTTP/{version.major}.{version.minor} {self.status} {self._reply.reason}"]
        lines += [f"{name}: {value}" for name, value in self.headers.items()]
        if transport is None or transport.is_closing():
            raise ConnectionResetError
        head = "".join(line.translate(_LINE_BREAKS) + "\r\n" for line in (*lines, ""))
        transport.write(head.encode(errors="surrogateescape"))


async def relay_reply(
    request: web.BaseRequest, reply: Reply, headers: CIMultiDict[str], idle_seconds: float
) -> tuple[web.StreamResponse, bool]:
    """Returns the response, and whether the reply was whole. `idle_seconds` is for a WebSocket."""
    content = reply.content
    text = reply.reason + "".join(headers.values())
    is_usual = "Content-Type" in headers and text.isascii() and text.isprintable()
    if reply.status == 101:
        headers.update({"Connection": "Upgrade", "Upgrade": reply.headers.get("Upgrade", "websocket")})
    elif is_usual and content.is_eof() and not content.exception():
        body = content.read_nowait()
        return web.Response(status=reply.status, reason=reply.reason, headers=headers, body=body), True
    response = _VerbatimResponse(request, reply, headers)
    try:
        await response.prepare(request)
        if reply.status == 101 and reply.connection is not None:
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
