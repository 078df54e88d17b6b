"""A loopback proxy in front of the real API server, to lose, delay or refuse chosen calls."""

import asyncio
import contextlib
import ssl

import aiohttp
from aiohttp import web


class FaultProxy:
    """`intercept` is an async function of a request and its body: a response, or None to pass it on."""

    def __init__(self, plane, session):
        self._plane, self._session = plane, session
        self._tls = ssl.create_default_context(cafile=plane.pki / "ca.crt")
        self.url = ""
        self.intercept = None
        self.calls = []
        self.watches_flow = asyncio.Event()
        """Clear it to stall every watch with its connection open."""
        self.watches_flow.set()
        self._watches = []

    def _upstream(self, request, body):
        headers = {
            name: request.headers[name]
            for name in ("Authorization", "Content-Type")
            if name in request.headers
        }
        return self._session.request(
            request.method,
            self._plane.url + request.path_qs,
            data=body or None,
            headers=headers,
            ssl=self._tls,
        )

    async def forward(self, request, body):
        async with self._upstream(request, body) as reply:
            return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)

    def hang_up(self, request):
        if request.transport:
            request.transport.abort()
        return web.Response()

    def drop_watches(self):
        while self._watches:
            if transport := self._watches.pop().transport:
                transport.abort()

    async def handle(self, request):
        body = await request.read()
        self.calls.append((request.method, request.path, dict(request.query)))
        try:
            if self.intercept and (response := await self.intercept(request, body)) is not None:
                return response
            if "watch" not in request.query:
                return await self.forward(request, body)
            self._watches.append(request)
            async with self._upstream(request, body) as reply:
                stream = web.StreamResponse(status=reply.status)
                await stream.prepare(request)
                async for chunk in reply.content.iter_any():
                    await self.watches_flow.wait()
                    await stream.write(chunk)
                await self.watches_flow.wait()
                return stream
        except (aiohttp.ClientError, ConnectionError):
            return self.hang_up(request)


@contextlib.asynccontextmanager
async def fault_proxy(plane):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        proxy = FaultProxy(plane, session)
        runner = web.ServerRunner(web.Server(proxy.handle, access_log=None), shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        proxy.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield proxy
        finally:
            await runner.cleanup()
