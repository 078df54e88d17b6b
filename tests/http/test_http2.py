"""HTTP/2 streams, against a real gRPC server."""

import asyncio

import grpc

from moorage.http.http2 import Frame, open_stream

MESSAGE = b"\0\0\0\0\2hi"


async def test_a_call_finishes_while_its_server_stops_gracefully():
    async def echo(requests, context):
        async for request in requests:
            yield request

    server = grpc.aio.server()
    methods = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    fields = [
        (":method", "POST"),
        (":path", "/test/Echo"),
        ("te", "trailers"),
        ("content-type", "application/grpc"),
    ]
    stream = await open_stream(f"http://127.0.0.1:{port}", fields, is_last=False)

    async def echoed():
        await stream.send(Frame(data=MESSAGE))
        return (await stream.receive()).data

    try:
        await stream.send(Frame(data=MESSAGE))
        await stream.receive()
        assert (await stream.receive()).data == MESSAGE
        stopping = asyncio.create_task(server.stop(grace=30))
        # The server's GOAWAY goes out among these.
        assert [await echoed() for _ in range(20)] == [MESSAGE] * 20
        await stream.send(Frame(is_last=True))
        assert ("grpc-status", "0") in (await stream.receive()).fields
    finally:
        stream.connection.transport.close()
        await server.stop(None)
    await stopping
