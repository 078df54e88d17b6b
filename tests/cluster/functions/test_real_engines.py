"""Two real models on llama.cpp behind one base URL, called with OpenAI's own client."""

import asyncio
import json
import re

import numpy as np
import openai
import pytest

from moorage.errors import MoorageError
from tests.support.cluster import eventually
from tests.support.functions import function
from tests.support.llama import CHAT, EMBEDDING, LlamaPods, model_file

SECRET = "The harbour master keeps a ledger of every berth."


@pytest.fixture(scope="module")
def weights():
    try:
        chat = model_file(CHAT)
    except MoorageError as error:
        if not re.search(r"\b40[134]\b", str(error)):
            raise
        pytest.skip(f"the hub does not serve {CHAT} here: {error}")
    return chat, model_file(EMBEDDING)


async def test_two_models_wake_from_zero_reuse_their_caches_and_are_metered_as_they_count(weights, serving):
    cluster = serving.cluster
    pods = serving.kubelet.echo = LlamaPods(cluster)
    await asyncio.gather(cluster.start_controller(), serving.start_gateway(), serving.start_gateway())
    common = ["--threads", "1", "--metrics", "--no-warmup"]
    chat_args = [
        "--model",
        str(weights[0]),
        "--alias",
        CHAT,
        "--ctx-size",
        "2048",
        "--parallel",
        "2",
        *common,
    ]
    chat = function("chat", args=chat_args, llm={"models": [CHAT]}, scale={"max": 2})
    chat_id = await serving.declare(chat)
    embed_args = ["--model", str(weights[1]), "--alias", "minilm", "--embeddings", *common]
    await serving.declare(function("embed", args=embed_args, llm={"models": ["minilm"]}))
    key = await serving.key("default", "app")
    clients = [openai.AsyncOpenAI(base_url=f"{one.url}/v1", api_key=key) for one in serving.gateways]
    client = clients[0]

    assert [model.id async for model in client.models.list()] == [CHAT, "minilm"]
    assert await serving.pods() == []
    question = [{"role": "user", "content": "What is the capital of France?"}]
    brief = {"max_tokens": 8, "temperature": 0}
    answer, vectors = await asyncio.gather(
        client.chat.completions.create(model=CHAT, messages=question, **brief),
        clients[1].embeddings.create(model="minilm", input=["a small cat", "a kitten", SECRET]),
    )
    cat, kitten, other = (np.array(item.embedding) for item in vectors.data)
    assert "Paris" in answer.choices[0].message.content
    assert cat @ kitten > cat @ other + 0.3

    stream = await clients[1].chat.completions.create(
        model=f"{chat_id}/{CHAT}", messages=question, stream=True, **brief
    )
    chunks = [chunk async for chunk in stream]
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert not any(chunk.usage for chunk in chunks)
    stream = await client.completions.create(
        model=CHAT, prompt="One, two,", stream=True, stream_options={"include_usage": True}, **brief
    )
    *pieces, total = [chunk async for chunk in stream]
    assert "three" in "".join(piece.choices[0].text for piece in pieces)
    assert (any(piece.usage for piece in pieces), total.usage.completion_tokens) == (False, 8)
    events = await client.responses.create(model=CHAT, input="Say hello.", max_output_tokens=4, stream=True)
    assert [event.type async for event in events][-1] in ("response.completed", "response.incomplete")

    await cluster.patch(chat, {"spec": {"scale": {"min": 2}}})
    await serving.until_pods(3, ready=True)
    await eventually(lambda: all_instances_run(serving))

    async def converse(topic, via):
        messages, cached = [], []
        for text in (f"{topic}. {SECRET}", "Go on.", "And then?"):
            messages.append({"role": "user", "content": text})
            reply = await via.chat.completions.create(model=CHAT, messages=messages, max_tokens=3)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            cached.append((reply.usage.prompt_tokens_details.cached_tokens, reply.usage.prompt_tokens))
        return cached

    for turns in await asyncio.gather(converse("Boats", clients[0]), converse("Tides", clients[1])):
        # All of the turn before is found in the cache, and not just the system prompt that everyone shares.
        assert turns[1][0] >= turns[0][1] - 1 and turns[2][0] >= turns[1][1] - 1, turns

    async def by_engines(name):
        urls = [url for pod, (url, _) in pods.servers.items() if "chat" in pod]
        texts = [await (await serving.session.get(f"{url}/metrics")).text() for url in urls]
        return [int(float(re.search(rf"^llamacpp:{name} (\S+)", text, re.M)[1])) for text in texts]

    async def stored(calls):
        async def rows():
            records = await cluster.list("moorage.dev/v1alpha1", "TokenRecord")
            return sum(count["calls"] for record in records for count in record["spec"]["counts"]) == calls

        await eventually(rows)
        code, out, err = await cluster.moorage("usage", "--tokens", "--period=all", "-o", "json")
        assert code == 0, err
        return {row["model"]: row for row in json.loads(out)}

    computed, generated = await by_engines("prompt_tokens_total"), await by_engines("tokens_predicted_total")
    assert min(generated) > 0
    rows = await stored(11)
    metered = rows[CHAT]
    assert (metered["team"], metered["key"], metered["estimatedCalls"]) == (
        "namespace/default",
        "default/app",
        0,
    )
    assert metered["inputTokens"] - metered["cachedTokens"] == sum(computed)
    assert metered["outputTokens"] == sum(generated)
    assert rows["minilm"]["inputTokens"] == vectors.usage.prompt_tokens

    # A caller who hangs up stops the engine, and does not go free.
    endless = {"max_tokens": 900, "extra_body": {"ignore_eos": True}}
    async with await client.chat.completions.create(
        model=CHAT, messages=question, stream=True, **endless
    ) as stream:
        for _ in range(5):
            await anext(stream)

    async def stopped():
        outputs = [
            await one.metric("moorage_gateway_tokens_total", kind="output") for one in serving.gateways
        ]
        return sum(await by_engines("requests_processing")) == 0 and sum(outputs) - sum(generated)

    assert 5 <= await eventually(stopped) < 100
    for path in ("/metrics", "/slots"):
        assert (await serving.request("GET", path, {"function-id": chat_id}, key=key)).status == 404
    await asyncio.gather(*(one.close() for one in clients))
    assert not any("harbour" in log.read_text() for log in cluster.logs.glob("*.log"))


async def all_instances_run(serving):
    """As every gateway sees it."""
    replies = [
        await serving.request("GET", "/v2/nvcf/functions", via=i) for i in range(len(serving.gateways))
    ]
    return all(reply.body.count(b'"instanceStatus":"ACTIVE"') == 3 for reply in replies)
