"""The gateway as a reverse proxy: beside nginx, with WebSocket and gRPC, and with slow callers."""

import asyncio
import contextlib
import gzip
import socket
import struct

import aiohttp
import grpc
import h11
import pytest
import websocket
from aiohttp import web
from yarl import URL

from moorage.sandbox.echo import pod_address
from moorage.sandbox.processes import free_port
from tests.support.cluster import eventually
from tests.support.functions import function
from tests.support.nginx import nginx

USUAL_PROXY = """server {{ listen 127.0.0.1:{port}; underscores_in_headers on; location / {{
proxy_pass http://{backend}; proxy_http_version 1.1; proxy_buffering off;
proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for; proxy_set_header X-Forwarded-Host $http_host;
proxy_set_header X-Forwarded-Proto $scheme; proxy_redirect http://{backend}/ http://$http_host/;
proxy_set_header Authorization ""; proxy_set_header function-id ""; }} }}"""
REQUESTS = [
    (b"GET /a/../b%2Fc//d?x=%20&y=+&z HTTP/1.1", b"", b""),
    (
        b"GET /? HTTP/1.1",
        b"Cookie: a=1\r\nCookie: b=2\r\nX-Empty:\r\nx_under: 1\r\nX-Twice: 1\r\nX-Twice: 2\r\n",
        b"",
    ),
    (b"GET / HTTP/1.1", b"X-Utf8: caf\xc3\xa9\r\nX-Latin: caf\xe9\r\nX-Long: " + b"a" * 7000 + b"\r\n", b""),
    (b"GET / HTTP/1.1", b"X-Forwarded-For: 192.0.2.1\r\nRange: bytes=0-1\r\nAccept-Encoding: br\r\n", b""),
    (b"GET / HTTP/1.1", b"Keep-Alive: timeout=5\r\nTE: trailers\r\nConnection: keep-alive\r\n", b""),
    (b"GET / HTTP/1.1", b"Content-Length: 4\r\n", b"body"),
    (b"GET /old HTTP/1.0", b"", b""),
    (b"GET http://front.test/absolute?q HTTP/1.1", b"", b""),
    (b"HEAD / HTTP/1.1", b"", b""),
    (b"DELETE /x HTTP/1.1", b"", b""),
    (b"OPTIONS / HTTP/1.1", b"Origin: http://a.test\r\n", b""),
    (b"PROPFIND / HTTP/1.1", b"Depth: 1\r\n", b""),
    (b"POST / HTTP/1.1", b"Content-Length: 0\r\n", b""),
    (b"POST / HTTP/1.1", b"Transfer-Encoding: chunked\r\n", b"3;x=y\r\nabc\r\n2\r\nde\r\n0\r\n\r\n"),
    (b"PUT / HTTP/1.1", b"Content-Length: 300000\r\nExpect: 100-continue\r\n", bytes(range(250)) * 1200),
    (b"PATCH / HTTP/1.1", b"Content-Encoding: gzip\r\nContent-Length: 22\r\n", gzip.compress(b"hi", mtime=0)),
]
OK = b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\n"
WHOLE = OK + b"Content-Length: 2\r\n\r\nhi"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n"
RESET = object()
REPLIES = [
    [b"HTTP/1.1 299 Quite All Right\r\nContent-Length: 2\r\n\r\nhi"],
    [
        OK
        + b"Set-Cookie: a=1\r\nSet-Cookie: b=2\r\nKeep-Alive: max=1\r\nX-Empty:\r\nContent-Length: 0\r\n\r\n"
    ],
    [OK + b"X-Utf8: caf\xc3\xa9\r\nContent-Length: 0\r\n\r\n"],
    [OK + b"X-Latin: caf\xe9\r\nContent-Length: 0\r\n\r\n"],
    [OK + b"Content-Encoding: gzip\r\nContent-Length: 22\r\n\r\n" + gzip.compress(b"hi", mtime=0)],
    [b"HTTP/1.1 204 No Content\r\n\r\n"],
    [b'HTTP/1.1 304 Not Modified\r\nETag: "1"\r\n\r\n'],
    [b"HTTP/1.1 206 Partial Content\r\nContent-Range: bytes 0-1/9\r\nContent-Length: 2\r\n\r\nhi"],
    [b"HTTP/1.1 302 Found\r\nLocation: http://BACKEND/next?a\r\nContent-Length: 0\r\n\r\n"],
    [b"HTTP/1.1 301 Moved Permanently\r\nLocation: https://elsewhere.test/\r\nContent-Length: 0\r\n\r\n"],
    [b"HTTP/1.1 401 Unauthorized\r\nWWW-Authenticate: Basic\r\nContent-Length: 2\r\n\r\nno"],
    [b"HTTP/1.1 421 Misdirected Request\r\nContent-Length: 2\r\n\r\nno"],
    [b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 7\r\nContent-Length: 0\r\n\r\n"],
    [b"HTTP/1.0 200 OK\r\n\r\nuntil ", b"the end"],
    [CHUNKED, b"4\r\nrest\r\n0\r\n\r\n"],
    [OK + b"Content-Length: 1000000\r\n\r\n" + b"x" * 1_000_000],
    [OK + b"Content-Length: 9\r\n\r\nhalf"],
    [CHUNKED],
    [CHUNKED, b"zz\r\nbad\r\n", None],
    [OK + b"\r\nhalf", RESET],
    [OK + b"Content-Length: many\r\n\r\n"],
    [RESET],
]
"""The parts of each are sent with a pause between. None keeps the connection open."""
FRAMING = (b"connection", b"content-length", b"transfer-encoding")
OWN = (b"nvcf-", b"moorage-", b"server", b"date")


def comparable(headers, *, dropped=FRAMING):
    """Only the order of one name's values has a meaning."""
    kept = [(name, value) for name, value in headers if name not in dropped and not name.startswith(OWN)]
    return sorted(kept, key=lambda pair: pair[0])


async def next_event(parser, reader):
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await reader.read(2**16))
    return event


class RawContainer:
    def __init__(self):
        self.reply, self.saw, self.address = [WHOLE], None, ""

    async def serve(self, reader, writer):
        parser, body = h11.Connection(h11.SERVER), b""
        head = await next_event(parser, reader)
        while isinstance(event := await next_event(parser, reader), h11.Data):
            body += event.data
        self.saw = (head.method, head.target, comparable(head.headers), body)
        for index, part in enumerate(self.reply):
            await asyncio.sleep(0.05 if index else 0)
            if part is RESET:
                linger = struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            elif part is None:
                await reader.read()
            else:
                # It serves one request on a connection, and says so.
                part = part if index else part.replace(b"\r\n", b"\r\nConnection: close\r\n", 1)
                part = part.removesuffix(b"hi") if head.method == b"HEAD" else part
                writer.write(part.replace(b"BACKEND", self.address.encode()))
        writer.close()


async def raw_call(url, own_headers, line, headers, body):
    """What a caller sees, by a parser that neither proxy uses."""
    reader, writer = await asyncio.open_connection("127.0.0.1", URL(url).port)
    writer.write(line + b"\r\nHost: front.test\r\n" + own_headers + headers + b"\r\n" + body)
    parser, received = h11.Connection(h11.CLIENT), b""
    parser.send(h11.Request(method=line.split()[0], target="/", headers=[("Host", "h")]))
    with contextlib.closing(writer):
        while isinstance(head := await next_event(parser, reader), h11.InformationalResponse):
            pass
        try:
            while isinstance(event := await next_event(parser, reader), h11.Data):
                received += event.data
        except (h11.RemoteProtocolError, ConnectionError):
            return head.status_code, "broken off"
    if head.status_code == 502:
        return 502
    dropped = (b"connection",) if line.startswith(b"HEAD") else FRAMING
    return head.status_code, head.reason, comparable(head.headers, dropped=dropped), received


async def ready_address(serving, name, port):
    """Where a function's one pod listens, for a container that the test starts itself."""

    async def found():
        return [pod for pod in await serving.pods() if pod.metadata.name.startswith(f"fn-{name}-")]

    return f"{pod_address((await eventually(found))[0])}:{port}"


async def beside_nginx(serving, fn, port):
    container = RawContainer()
    container.address = await ready_address(serving, "raw", port)
    proxy_port = free_port()
    config = USUAL_PROXY.format(backend=container.address, port=proxy_port)
    proxy = serving.cluster.run(nginx(serving.cluster.logs, "nginx", config))
    own = f"Authorization: Bearer {serving.token}\r\nfunction-id: {fn}\r\n".encode()

    async def seen_through(url, request):
        return await raw_call(url, own, *request), container.saw

    async with await asyncio.start_server(container.serve, *container.address.split(":")):
        await asyncio.to_thread(proxy.wait_until_serving, f"http://127.0.0.1:{proxy_port}/")
        cases = [*((request, [WHOLE]) for request in REQUESTS), *((REQUESTS[0], reply) for reply in REPLIES)]
        differences = []
        for request, container.reply in cases:
            expected = await seen_through(f"http://127.0.0.1:{proxy_port}", request)
            for gateway in serving.gateways:
                if (found := await seen_through(gateway.url, request)) != expected:
                    differences.append(f"{str(found)[:700]}\n  nginx: {str(expected)[:700]}")
        assert not differences, "\n".join(differences)


async def with_websockets(serving, fn):
    closed = []

    async def echo(request, _):
        if request.path == "/refused":
            return web.Response(status=403, text="not you")
        server = web.WebSocketResponse(protocols=("v2",), max_msg_size=0)
        await server.prepare(request)
        await server.send_str(f"hello {request.query['name']} {'Authorization' in request.headers}")
        try:
            async for message in server:
                if message.data == "leave":
                    await server.close(code=4000, message=b"as asked")
                else:
                    await server.send_bytes(message.data)
        finally:
            closed.append(server.close_code)
        return server

    def talk(url):
        headers = {"Authorization": f"Bearer {serving.token}", "function-id": fn}
        options = {"header": headers, "timeout": 30, "http_no_proxy": ["*"]}
        client = websocket.create_connection(f"{url}/talk?name=you", subprotocols=["v1", "v2"], **options)
        assert (client.subprotocol, client.recv()) == ("v2", "hello you False")
        for data in (b"\x00\xff", bytes(range(256)) * 8192):
            client.send_binary(data)
            assert client.recv() == data
        client.send("leave")
        assert client.recv_data(control_frame=True)[1] == struct.pack("!H", 4000) + b"as asked"
        client.shutdown()
        with pytest.raises(websocket.WebSocketBadStatusException, match="403"):
            websocket.create_connection(f"{url}/refused", **options)

    serving.containers.handler = echo
    for gateway in serving.gateways:
        await asyncio.to_thread(talk, gateway.url.replace("http", "ws"))
    await eventually(lambda: len(closed) == 2)

    headers = {"Authorization": f"Bearer {serving.token}", "function-id": fn}
    async with serving.session.ws_connect(f"{serving.gateways[0].url}/?name=idle", headers=headers) as idle:
        assert [message.data async for message in idle] == ["hello idle False"]


async def with_grpc(serving, fn, port):
    cancelled = asyncio.Event()

    async def unary(request, context):
        told = dict(context.invocation_metadata())
        assert "authorization" not in told and told["nvcf-function-id"] == fn
        await context.send_initial_metadata([("first", told["mine-bin"].hex())])
        context.set_trailing_metadata([("last-bin", b"\x01\x02")])
        if request == b"fail":
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, "trop élevé")
        return request[::-1]

    async def both_ways(requests, _):
        async for request in requests:
            yield request.upper()
        yield b"done"

    async def endless(_, __):
        try:
            while True:
                yield bytes(2**16)
        finally:
            cancelled.set()

    large = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    server = grpc.aio.server(options=large)
    methods = {
        "Unary": grpc.unary_unary_rpc_method_handler(unary),
        "Both": grpc.stream_stream_rpc_method_handler(both_ways),
        "Endless": grpc.unary_stream_rpc_method_handler(endless),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t.T", methods)])
    server.add_insecure_port(await ready_address(serving, "grpc", port))
    await server.start()
    metadata = [("authorization", f"Bearer {serving.token}"), ("function-id", fn), ("mine-bin", b"\xff")]

    async def refusal(call):
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await call
        return caught.value.code(), caught.value.details()

    try:
        for gateway in serving.gateways:
            async with grpc.aio.insecure_channel(gateway.url.removeprefix("http://"), large) as channel:
                ask = channel.unary_unary("/t.T/Unary")
                call = ask(b"abc", metadata=metadata, compression=grpc.Compression.Gzip)
                assert await call == b"cba"
                assert (
                    (await call.initial_metadata())["first"],
                    (await call.trailing_metadata())["last-bin"],
                ) == ("ff", b"\x01\x02")
                # Larger than the limit on a body, and more calls at once than the instance has places.
                data = bytes(range(256)) * 8192
                assert (
                    await asyncio.gather(*(ask(data, metadata=metadata) for _ in range(3)))
                    == [data[::-1]] * 3
                )
                assert await refusal(ask(b"fail", metadata=metadata)) == (
                    grpc.StatusCode.OUT_OF_RANGE,
                    "trop élevé",
                )
                assert (await refusal(ask(data, metadata=metadata[1:])))[0] == grpc.StatusCode.UNAUTHENTICATED
                missing = channel.unary_unary("/t.T/Missing")(b"", metadata=metadata)
                assert (await refusal(missing))[0] == grpc.StatusCode.UNIMPLEMENTED

                talk = channel.stream_stream("/t.T/Both")(metadata=metadata)
                for word in (b"one", b"two"):
                    await talk.write(word)
                    assert await talk.read() == word.upper()
                await talk.done_writing()
                assert (await talk.read(), await talk.code()) == (b"done", grpc.StatusCode.OK)

                cancelled.clear()
                flood = channel.unary_stream("/t.T/Endless")(b"", metadata=metadata)
                await flood.read()
                flood.cancel()
                await cancelled.wait()

        # It has one place, which a caller that says nothing does not keep.
        async with grpc.aio.insecure_channel(gateway.url.removeprefix("http://"), large) as channel:
            silent = channel.stream_stream("/t.T/Both")(metadata=metadata)
            assert await silent.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            assert await channel.unary_unary("/t.T/Unary")(b"ab", metadata=metadata) == b"ba"
    finally:
        await server.stop(0)


async def test_a_container_and_its_caller_see_what_they_would_through_nginx_in_each_protocol(serving):
    settings = ("idleSeconds=2", "bodyMib=1")
    await asyncio.gather(
        serving.cluster.start_controller(), *(serving.start_gateway(*settings) for _ in range(2))
    )
    raw_port, grpc_port = free_port(), free_port()
    serving.leave_ports = {raw_port, grpc_port}
    raw, rpc, sockets = await asyncio.gather(
        serving.declare(function("raw", inference={"port": raw_port}, scale={"min": 1})),
        serving.declare(function("grpc", inference={"port": grpc_port}, scale={"min": 1})),
        serving.declare(function("sockets")),
    )
    await asyncio.gather(
        beside_nginx(serving, raw, raw_port),
        with_websockets(serving, sockets),
        with_grpc(serving, rpc, grpc_port),
    )


async def test_slow_callers_and_busy_teams_take_no_one_elses_room(serving):
    cluster, containers = serving.cluster, serving.containers
    settings = ("stallSeconds=2", "idleSeconds=2", "queuedMib=4", "bodyMib=1", "openCalls=16")
    _, gateway, _ = await asyncio.gather(
        cluster.start_controller(), serving.start_gateway(*settings), cluster.namespace("other")
    )
    ours, theirs = await asyncio.gather(
        serving.declare(function("ours", scale={"min": 1, "concurrency": 4})),
        serving.declare(function("theirs", "other", scale={"min": 1})),
    )
    key, their_key = await serving.key("default", "own"), await serving.key("other", "own")

    for body, count in ((b"x" * 2**20, 4), (b"", 16)):
        hold = f"fill{count}"
        filling = [
            asyncio.create_task(serving.call(ours, body, {"Hold": hold}, key=key)) for _ in range(count)
        ]

        async def is_full(count=count):
            return (
                sum([await gateway.metric(f"moorage_gateway_{n}_calls") for n in ("queued", "running")])
                == count
            )

        await eventually(is_full)
        assert (await serving.call(ours, "1", key=key)).status == 429
        assert (await serving.call(theirs, "1", key=their_key)).status == 200
        containers.gate(hold).set()
        assert {reply.status for reply in await asyncio.gather(*filling)} == {200}

    async def flood(request, body):
        if body != b"flood":
            return web.Response(text="fine")
        response = web.StreamResponse()
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            while True:
                await response.write(bytes(2**16))
        return response

    containers.handler = flood
    headers = {"Authorization": f"Bearer {key}", "function-id": ours}
    unread = [await serving.session.post(gateway.url, data="flood", headers=headers) for _ in range(4)]
    # More than the 132 connections that these settings allow. Every other one sends half a head.
    silent = [await asyncio.open_connection("127.0.0.1", URL(gateway.url).port) for _ in range(200)]
    for _, writer in silent[::2]:
        writer.write(b"GET / HTTP/1.1\r\nHost:")
    async with aiohttp.request("POST", gateway.url, headers=headers) as reply:
        assert await reply.text() == "fine"
    for reader, writer in silent:
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            assert await asyncio.wait_for(reader.read(), 20) == b""
    for reply in unread:
        with pytest.raises(aiohttp.ClientError):
            await reply.read()
