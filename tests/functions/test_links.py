import aiohttp
import pytest
from aiohttp import web

from moorage.functions.gateway.links import Links
from moorage.runtime.http import listening


async def test_a_connection_is_used_again_and_a_request_is_never_sent_twice():
    ports, links = [], Links()

    async def handle(request):
        ports.append(request.transport.get_extra_info("peername")[1])
        if request.path == "/crash":
            request.transport.close()
        return web.Response(text="done")

    async def read(reply):
        return await reply.content.read()

    app = web.Application()
    app.router.add_route("*", "/{tail}", handle)
    async with listening(app, "127.0.0.1", 0) as port:
        base = f"http://127.0.0.1:{port}"
        assert [await links.exchange(base, m, "/a", {}, b"", read) for m in ("HEAD", "GET")] == [b"", b"done"]
        with pytest.raises(aiohttp.ClientError):
            await links.exchange(base, "GET", "/crash", {}, b"", read)
    assert (len(ports), len(set(ports)) < 3) == (3, True)
