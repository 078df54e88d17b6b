"""Routing by model, limits and scaling, with an engine that the test plays after vLLM's documented API."""

import asyncio
import json
import signal

import openai
import pytest
from aiohttp import web

from tests.support.cluster import eventually
from tests.support.functions import function

HELLO = [{"role": "user", "content": "a private matter"}]
CHAT = "/v1/chat/completions"


class Engine:
    def __init__(self):
        self.asked, self.adapters, self.waiting = [], {}, 0
        self.go_on = asyncio.Event()

    async def handle(self, request, body):
        if request.path == "/metrics":
            return web.Response(
                text=f'vllm:num_requests_waiting{{engine="0",model_name="m"}} {self.waiting}.0\n'
            )
        asked = json.loads(body)
        if request.path == "/v1/load_lora_adapter":
            self.adapters[asked["lora_name"]] = asked["lora_path"]
            return web.Response(text="Success")
        self.asked.append(asked)
        if asked["model"] not in ("llama", "org/small", *self.adapters):
            return web.json_response({"error": {"message": "The model does not exist."}}, status=404)
        head = {"id": "1", "created": 1, "model": asked["model"]}
        if not asked.get("stream"):
            usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
            message = {"role": "assistant", "content": "hi"}
            return web.json_response(head | {"choices": [{"index": 0, "message": message}], "usage": usage})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for count in (3, 7):
            usage = {"prompt_tokens": 10, "completion_tokens": count, "total_tokens": 10 + count}
            chunk = head | {"choices": [{"index": 0, "delta": {"content": "some words"}}]}
            if asked["stream_options"].get("continuous_usage_stats"):
                chunk["usage"] = usage
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
            await self.go_on.wait()
        await response.write(
            f"data: {json.dumps(head | {'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n".encode()
        )
        return response


async def test_one_base_url_routes_limits_meters_and_scales(serving, moorage):
    cluster, engine = serving.cluster, Engine()
    serving.containers.handler = engine.handle
    await asyncio.gather(
        cluster.start_controller(),
        *(serving.start_gateway("bodyMib=2") for _ in range(2)),
        cluster.namespace("other"),
    )
    llm = {"models": ["llama"], "adapters": [{"name": "sql", "path": "/config/models/sql"}]}
    manifest = function("chat", llm=llm, scale={"max": 4})
    fn = await serving.declare(manifest)
    limited = {"models": ["org/small"], "paths": [CHAT], "perKeyTokenRate": "100-H"}
    small = await serving.declare(function("small", llm=limited))
    await serving.declare(function("theirs", "other", llm={"models": ["secret", "llama"]}))
    key, narrow = (
        await serving.key("default", "app"),
        await serving.key("default", "narrow", functions=[small]),
    )
    clients = [
        openai.AsyncOpenAI(base_url=f"{one.url}/v1", api_key=key, max_retries=0) for one in serving.gateways
    ]

    async def listed(token):
        return [model["id"] for model in (await serving.request("GET", "/v1/models", key=token)).json["data"]]

    assert (await listed(key), await listed(narrow)) == (["llama", "org/small", "sql"], ["org/small"])
    assert (await clients[0].models.retrieve("org/small")).owned_by == "namespace/default"

    for via, client in enumerate(clients):
        for name, arrives_as in (("llama", "llama"), (f"{fn}/llama", "llama"), ("sql", "sql")):
            reply = await client.chat.completions.create(model=name, messages=HELLO, extra_body={"top_k": 3})
            assert (reply.model, engine.asked[-1]["top_k"]) == (arrives_as, 3)
        with pytest.raises(openai.NotFoundError, match='there is no model "secret"') as refusal:
            await client.chat.completions.create(model="secret", messages=HELLO)
        assert refusal.value.code == "model_not_found"
        for status, body in (
            (400, b"not JSON"),
            (400, b'{"messages": []}'),
            (400, b'{"model": "llama", "stream": "yes"}'),
            (400, b'{"model": "llama", "messages": ' + b"[" * 100_000),
            (404, b'{"model": "llama", "model": "secret"}'),
            (413, b" " * (2**21 + 1)),
        ):
            for headers in ({}, {"function-id": fn}):
                refused = await serving.request("POST", CHAT, headers, data=body, key=key, via=via)
                assert (refused.status, bool(refused.json["error"]["message"])) == (status, True), body[:40]
        for method, path in (
            ("GET", "/metrics"),
            ("POST", "/v1/load_lora_adapter"),
            ("POST", f"{CHAT}/../../../slots"),
        ):
            sent = {"json": {"model": "llama"}, "key": key, "via": via}
            assert (await serving.request(method, path, {"function-id": fn}, **sent)).status == 404
    assert (engine.adapters, len(engine.asked)) == ({"sql": "/config/models/sql"}, 6)
    assert (
        await serving.request("POST", "/v1/embeddings", json={"model": "org/small"}, key=key)
    ).status == 404
    assert (await serving.request("POST", CHAT, json={"model": "llama"}, key=narrow)).status == 404

    # Naming the function is no way round the meter. Each call reserves 49 of the 100 tokens, and uses 15.
    def limited_call(via, headers=None, token=key, most=36):
        asked = {"model": "org/small", "messages": HELLO, "max_tokens": most}
        return serving.request("POST", CHAT, headers, json=asked, key=token, via=via)

    at_once = [asyncio.create_task(limited_call(i % 2, {"Hold": "limit"})) for i in range(2)]
    await eventually(lambda: sum(serving.containers.running.values()) >= 2)
    over = await limited_call(0, {"function-id": small})
    assert (over.status, over.json["error"]["code"], "Retry-After" in over.headers) == (
        429,
        "rate_limit_exceeded",
        True,
    )
    serving.containers.gate("limit").set()
    assert [reply.status for reply in await asyncio.gather(*at_once)] == [200, 200]
    third = await limited_call(1, {"function-id": small})
    assert (third.status, int(third.headers["x-ratelimit-remaining-tokens"]) == 100 - 2 * 15 - 49) == (
        200,
        True,
    )
    assert "lower max_tokens" in (await limited_call(0, token=narrow, most=500)).json["detail"]

    # Eight streams fit one engine by their count, and its own queue says that they do not.
    streams = [
        await clients[i % 2].chat.completions.create(model="llama", messages=HELLO, stream=True)
        for i in range(8)
    ]
    assert [(await anext(stream)).usage for stream in streams] == [None] * 8
    large = await clients[0].chat.completions.create(
        model="llama", messages=[{"role": "user", "content": "x" * 2**20}]
    )
    assert large.usage.total_tokens == 15
    assert len(await serving.pods()) == 2
    engine.waiting = 6
    await serving.until_pods(3)
    await streams.pop().close()
    await eventually(lambda: serving.containers.cancelled)
    engine.go_on.set()
    for stream in streams:
        assert [len(chunk.choices) async for chunk in stream] == [1]
    await asyncio.gather(*(client.close() for client in clients))

    async def total(name, **labels):
        return sum(
            [await gateway.metric(f"moorage_gateway_{name}", **labels) for gateway in serving.gateways]
        )

    (version,) = (one.metadata.name for one in await serving.versions() if one.spec.name == "chat")
    assert await total("first_token_seconds_count", function="chat", version=version) == 15
    assert await total("calls_total", function="chat", version=version, status="200") == 14
    assert await total("calls_total", function="chat", status="499") == 1
    assert await total("call_seconds_count", function="small") == 5
    assert await total("held_bytes") == 0

    # A gateway stores what it has counted as it stops.
    for gateway in serving.gateways:
        gateway._child.send_signal(signal.SIGTERM)
    await eventually(lambda: not any(gateway.running for gateway in serving.gateways))
    flags = ("--period=all", f"--kubeconfig={cluster.plane.kubeconfig}")
    _, out, _ = await asyncio.to_thread(moorage, "usage", "--tokens", "-o", "csv", *flags)
    assert out.splitlines() == [
        "period,team,key,model,calls,input_tokens,cached_tokens,output_tokens,estimated_calls",
        f"all,namespace/default,default/app,llama,13,130,0,{5 * 5 + 7 * 7 + 3},0",
        "all,namespace/default,default/app,org/small,3,30,0,15,0",
        "all,namespace/default,default/app,sql,2,20,0,10,0",
    ]
    assert "OUTPUT TOKENS" in (await asyncio.to_thread(moorage, "usage", *flags))[1]
    logs = "".join(log.read_text() for log in cluster.logs.glob("gateway-*.log"))
    lines = [json.loads(line) for line in logs.splitlines()]
    assert sum(line["event"] == "tokens" for line in lines) == 18
    assert {line["key"] for line in lines if line.get("version") == version} == {"default/app"}
    assert "private" not in logs
