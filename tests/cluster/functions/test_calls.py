"""Calls through real gateways, to containers that the test plays."""

import asyncio
import json
import signal
import uuid

import aiohttp
import openai
import pytest
from aiohttp import web
from yarl import URL

from moorage.api.meta import SYSTEM_NAMESPACE
from moorage.api.v1alpha1.api_keys import API_KEYS, KeyScope
from moorage.api.v1alpha1.instances import RECORDS
from moorage.kube.lease import LEASES
from tests.support.builders import node
from tests.support.cluster import eventually, in_parallel
from tests.support.functions import function

BRIEFLY = {"NVCF-POLL-SECONDS": "1"}
PEXEC = "/v2/nvcf/pexec"


async def start(serving, *settings, gateways=2):
    controller, *_ = await asyncio.gather(
        serving.cluster.start_controller(), *(serving.start_gateway(*settings) for _ in range(gateways))
    )
    return controller


async def owner_first(serving):
    async def owned():
        return [g for g in serving.gateways if await g.metric("moorage_gateway_queues")]

    (owner,) = await eventually(owned)
    serving.gateways.sort(key=lambda gateway: gateway is not owner)


async def test_both_forms_through_either_replica_with_their_guards_and_limits(serving):
    await start(serving, "bodyMib=1", "queuedMib=2", "resultMib=1", "storedMib=1", "queuedCalls=3")
    containers = serving.containers
    fn = await serving.declare(function("echo"))
    await owner_first(serving)
    await serving.cluster.namespace("other")
    key, foreign = await serving.key("default", "own"), await serving.key("other", "foreign")
    assert await serving.pods() == []

    for via in (0, 1):
        forged = {
            "NVCF-SUB": "root",
            "NVCF_NCAID": "x",
            "NVCF-REQID": "1",
            "Moorage-Peer": "guess",
            "Mine": "kept",
        }
        url = URL(f"{serving.gateways[via].url}//127.0.0.9:1/a/../%2e?q=%20", encoded=True)
        headers = {"Authorization": f"Bearer {key}", "Host": f"{fn}.invocation.test", **forged}
        async with serving.session.put(url, data=b"hi", headers=headers) as reply:
            seen = await reply.json()
        told = {name.lower(): value for name, value in seen["headers"]}
        assert (seen["method"], seen["path"], seen["body"]) == ("PUT", "//127.0.0.9:1/a/../%2e?q=%20", "hi")
        assert (told["nvcf-sub"], told["nvcf-function-id"], told["mine"]) == ("default/own", fn, "kept")
        assert told["nvcf-reqid"] == str(uuid.UUID(reply.headers["NVCF-REQID"]))
        assert len(told) == len(seen["headers"])
        assert not {"authorization", "nvcf_ncaid", "moorage-peer"} & set(told)

    for status, token in (
        (401, key[:-1] + "x"),
        (401, "nonsense"),
        (401, await serving.key("default", "old", seconds=-5)),
        (403, await serving.key("default", "lister", [KeyScope.LIST])),
        (403, await serving.key("default", "narrow", functions=[str(uuid.uuid4())])),
        (404, foreign),
    ):
        refused = await serving.call(fn, "refused", key=token)
        assert (refused.status, refused.headers["Content-Type"]) == (status, "application/problem+json")
    assert (await serving.call(fn, "refused", {"NVCF-POLL-SECONDS": "-1"})).status == 400
    assert (await serving.call(fn, b"x" * (2**20 + 1))).status == 413
    assert containers.runs[b"refused"] == 0

    # One call runs and three wait. Each poll goes to the replica that did not take the call.
    async def submit(body, via, gate="go"):
        return await serving.request(
            "POST", f"{PEXEC}/functions/{fn}", BRIEFLY | {"Hold": gate}, data=body, via=via
        )

    accepted = [await submit(f"held{i}", i % 2) for i in range(4)]
    assert {(reply.status, reply.headers["NVCF-STATUS"]) for reply in accepted} == {(202, "in-progress")}
    ids = [reply.headers["NVCF-REQID"] for reply in accepted]
    for via in (0, 1):
        full = await submit("over", via)
        assert (full.status, full.headers["Retry-After"]) == (429, "1")
        queues = await serving.request("GET", f"/v2/nvcf/queues/functions/{fn}", via=via)
        places = [await serving.request("GET", f"/v2/nvcf/queues/{one}/position", via=via) for one in ids]
        assert (queues.json["queues"][0]["queueDepth"], [p.json["positionInQueue"] for p in places]) == (
            3,
            [0, 1, 2, 3],
        )
    assert (await serving.request("GET", f"{PEXEC}/status/{ids[0]}", BRIEFLY, key=foreign)).status == 404
    containers.gate("go").set()
    for i, one in enumerate(ids * 2):
        result = await serving.request("GET", f"{PEXEC}/status/{one}", via=1 - i % 2)
        assert (result.json["body"], result.headers["NVCF-STATUS"]) == (f"held{i % 4}", "fulfilled")
    assert (await serving.request("GET", f"{PEXEC}/status/{uuid.uuid4()}")).status == 404

    # A caller who leaves cancels the call, and one who waits is cut off at the window and no sooner.
    leaving = asyncio.create_task(serving.call(fn, "left", {"Hold": "never"}, via=1))
    await eventually(lambda: containers.runs[b"left"])
    big = [asyncio.create_task(serving.call(fn, b"x" * 2**20)) for _ in range(3)]
    # The running call's bytes count too, so two may be refused, and in the same instant.
    refused, _ = await asyncio.wait(big, return_when=asyncio.FIRST_COMPLETED)
    assert {(one.result().status, "MiB" in one.result().json["detail"]) for one in refused} == {(429, True)}
    leaving.cancel()
    await asyncio.wait(big)
    await eventually(lambda: b"left" in containers.cancelled)
    began = asyncio.get_running_loop().time()
    assert (await serving.call(fn, "late", BRIEFLY | {"Hold": "never"}, via=1)).status == 504
    assert asyncio.get_running_loop().time() - began >= 0.99

    async def misbehave(request, body):
        if body == b"error":
            return web.json_response({"error": "no such model"}, status=422)
        if body.startswith(b"size"):
            return web.Response(body=bytes(int(body[4:])))
        if body == b"half":
            await (response := web.StreamResponse()).prepare(request)
            await response.write(b"half")
        request.transport.close()
        return web.Response()

    containers.handler = misbehave
    problem = await serving.request("POST", f"{PEXEC}/functions/{fn}", data="error", via=1)
    assert (problem.status, problem.json["detail"]) == (422, "no such model")
    assert problem.json["type"] == "urn:inference-service:problem-details:unprocessable-entity"
    assert (await serving.call(fn, "error")).json == {"error": "no such model"}
    assert (await serving.request("POST", f"{PEXEC}/functions/{fn}", data=f"size{2**20 + 1}")).status == 413
    assert (await serving.request("PUT", "/", {"function-id": fn}, data="crash", via=1)).status == 502
    assert containers.runs[b"crash"] == 1
    with pytest.raises(aiohttp.ClientPayloadError):
        await serving.call(fn, "half", via=1)

    # Two results of 600 KiB wait for their polls, and the gateway may store 1 MiB.
    stored = await asyncio.gather(*(submit(f"size{600 * 1024}", 0, "store") for _ in range(2)))
    containers.gate("store").set()

    async def both_ended():
        return await serving.gateways[0].metric("moorage_gateway_held_bytes") == 0

    await eventually(both_ended)
    results = [await serving.request("GET", f"{PEXEC}/status/{one.headers['NVCF-REQID']}") for one in stored]
    assert sorted((r.status, len(r.body) == 600 * 1024) for r in results) == [(200, True), (507, False)]

    await serving.client.delete(API_KEYS, await serving.client.get(API_KEYS, "own", "default"))

    async def revoked():
        return (await serving.call(fn, "error", key=key)).status == 401

    await eventually(revoked)
    assert set(containers.most.values()) == {1}
    assert [await gateway.metric("moorage_gateway_held_bytes") for gateway in serving.gateways] == [0, 0]


async def test_openai_and_ngcsdk_work_unchanged_and_a_stream_is_not_held_back(serving, monkeypatch, tmp_path):
    monkeypatch.setenv("NGC_CLI_HOME", str(tmp_path))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    import ngcsdk  # noqa: F401  Its other modules can only be imported after it.
    from nvcf.api.invocation_handler import HTTPSInvocationHandler

    await start(serving)
    fn, key = await serving.declare(function("chat")), await serving.key("default", "chat")
    await owner_first(serving)
    received, url = asyncio.Event(), serving.gateways[1].url

    def told_to_poll():
        return serving.gateways[1].metric("moorage_gateway_replies_total", status="202")

    async def model(request, body):
        asked = json.loads(body)
        head = {"id": "1", "created": 1, "model": "m"}
        if asked.get("slow"):
            await eventually(told_to_poll)
        if not asked.get("stream"):
            message = {"role": "assistant", "content": request.path}
            return web.json_response(head | {"choices": [{"index": 0, "message": message}]})
        await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
        for word in ("one", "two"):
            chunk = head | {"choices": [{"index": 0, "delta": {"content": word}}]}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
            await received.wait()
        await response.write(b"data: [DONE]\n\n")
        return response

    serving.containers.handler = model
    options = {"default_headers": {"function-id": fn}, "max_retries": 0, "timeout": 60}
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, **options) as client:
        asked, words = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}, []
        assert (await client.chat.completions.create(**asked)).choices[
            0
        ].message.content == "/v1/chat/completions"
        async for chunk in await client.chat.completions.create(**asked, stream=True):
            words.append(chunk.choices[0].delta.content)
            received.set()
        assert words == ["one", "two"]

    def with_ngcsdk():
        with HTTPSInvocationHandler(key, url) as handler:
            polled = handler.make_invocation_request(
                fn, {"slow": True}, polling_request_timeout=1, pending_request_interval=0.5
            )
            return polled, [
                line for line in handler.make_streaming_invocation_request(fn, {"stream": True}) if line
            ]

    polled, lines = await asyncio.to_thread(with_ngcsdk)
    assert (polled["choices"][0]["message"]["content"], len(lines)) == ("/run", 3)
    assert await told_to_poll() >= 1


async def test_one_step_up_idle_ones_go_first_and_a_busy_one_outlasts_a_drain_and_its_gateway(serving):
    await start(serving)
    cluster, containers = serving.cluster, serving.containers
    fn = await serving.declare(function("busy", scale={"max": 10, "idleTimeout": "1s"}))
    await owner_first(serving)
    long = asyncio.create_task(serving.call(fn, "long", {"Hold": "long", "NVCF-POLL-SECONDS": "200"}))
    await eventually(lambda: containers.runs[b"long"])
    (holder,) = await serving.pods()
    short = [asyncio.create_task(serving.call(fn, "short", {"Hold": "short"}, via=i % 2)) for i in range(9)]
    await eventually(lambda: containers.runs[b"short"] == 9)
    containers.gate("short").set()
    assert {reply.status for reply in await asyncio.gather(*short)} == {200}
    assert [pod.key for pod in await serving.until_pods(1)] == [holder.key]

    # The owner leaves with the call still running. Its successor must not put a second call beside it.
    serving.gateways[0]._child.send_signal(signal.SIGTERM)
    await eventually(lambda: serving.gateways[1].metric("moorage_gateway_queues"))
    assert (await serving.call(fn, "next", via=1)).status == 200
    code, out, _ = await cluster.moorage("function", "drain", "--yes", "--json")
    assert (code, json.loads(out)["rolloutComplete"]) == (0, True)
    try:
        assert [pod.key for pod in await serving.until_pods(1, ready=True)] == [holder.key]
        assert (await serving.call(fn, "refused", via=1)).status == 503
        containers.gate("long").set()
        assert (await long).status == 200
        await serving.until_empty()
    finally:
        assert (await cluster.moorage("function", "undrain", "--yes"))[0] == 0
    await eventually(lambda: not serving.gateways[0].running)
    assert serving.gateways[0]._child.returncode == 0

    async def taken():
        reply = await serving.call(fn, "wake", via=1)
        return None if b"functions are drained" in reply.body else reply

    # One call alone wakes it, even one that lands as the last instance is being removed.
    assert (await eventually(taken)).status == 200

    async def going():
        return all(record.spec.draining for record in await serving.client.list(RECORDS))

    await eventually(going)
    assert (await serving.call(fn, "race", via=1)).status == 200
    assert (containers.runs[b"race"], set(containers.most.values())) == (1, {1})


async def test_a_cold_start_has_the_whole_window_and_no_shorter_limit(serving):
    await start(serving)
    slow, never = [await serving.declare(function(m.lower(), scale={"gpu": m})) for m in ("L4", "H100")]
    clock = asyncio.get_running_loop().time

    async def timed(fn, via):
        began = clock()
        return (await serving.call(fn, "", {"NVCF-POLL-SECONDS": "30"}, via=via)).status, clock() - began

    calls = asyncio.gather(*(timed(fn, via) for fn in (slow, never) for via in (0, 1)))
    await asyncio.sleep(21)
    await serving.cluster.create(node("late", model="NVIDIA L4"))
    statuses, seconds = zip(*await calls, strict=True)
    assert (statuses, min(seconds[2:]) > 29.9) == ((200, 200, 504, 504), True)


async def test_missing_reports_hold_the_count_and_one_call_wakes_what_nobody_remembers(serving):
    await start(serving, "leaseSeconds=2", gateways=1)
    fn = await serving.declare(function("quiet", scale={"max": 4, "idleTimeout": "1s"}))
    held = [asyncio.create_task(serving.call(fn, "held", {"Hold": "go"})) for _ in range(4)]
    await eventually(lambda: serving.containers.runs[b"held"] == 4)
    before = {pod.key for pod in await serving.pods()}

    serving.gateways.pop().stop(0)
    await asyncio.gather(*held, return_exceptions=True)
    # Past the lease and the idle timeout. The edit makes the autoscaler look.
    await asyncio.sleep(3.5)
    await serving.cluster.patch(function("quiet"), {"spec": {"scale": {"max": 5}}})
    await asyncio.sleep(0.5)
    assert [record.spec.draining for record in await serving.client.list(RECORDS)] == [False] * 4
    assert {pod.key for pod in await serving.pods()} == before

    await serving.start_gateway("leaseSeconds=2", "storedCalls=2")
    await serving.until_empty()
    assert (await serving.call(fn, "alone")).status == 200

    async def submit():
        return (await serving.request("POST", f"{PEXEC}/functions/{fn}", BRIEFLY | {"Hold": "never"})).status

    assert sorted(await asyncio.gather(submit(), submit(), submit())) == [202, 202, 429]


async def test_a_crashed_gateway_loses_its_calls_loudly_and_the_other_takes_over(serving):
    controller = await start(serving, "leaseSeconds=3")
    fn = await serving.declare(function("steady", scale={"min": 1, "concurrency": 2}))
    await owner_first(serving)
    controller.stop(0)
    through = asyncio.create_task(serving.call(fn, "through", {"Hold": "never"}, via=1))
    polled = await serving.request(
        "POST", f"{PEXEC}/functions/{fn}", BRIEFLY | {"Hold": "never"}, data="polled"
    )
    await eventually(lambda: len(serving.containers.runs) == 2)

    serving.gateways[0].stop(0)

    assert (await through).status == 502
    assert (await serving.request("GET", f"{PEXEC}/status/{polled.headers['NVCF-REQID']}", via=1)).status in (
        404,
        504,
    )
    assert (await serving.call(fn, "after", via=1)).status == 200
    assert set(serving.containers.runs.values()) == {1}


async def test_a_gateway_that_restarts_at_its_old_address_does_not_forward_calls_to_itself(serving):
    await start(serving, "leaseSeconds=2", gateways=1)
    fn = await serving.declare(function("steady", scale={"min": 1}))
    assert (await serving.call(fn, "before")).status == 200
    gateway = serving.gateways[0]

    gateway.stop(0)
    await gateway.start().ready()
    probes = await gateway.metric("moorage_gateway_replies_total", status="200")

    assert (await serving.call(fn, "after")).status == 200
    # One reply for the first scrape, and one for the call.
    assert await gateway.metric("moorage_gateway_replies_total", status="200") == probes + 2


async def test_ten_thousand_calls_each_run_once_through_scaling_a_switch_and_a_controller_kill(serving):
    controller = await start(serving)
    cluster, containers, key = serving.cluster, serving.containers, await serving.key("default", "load")
    manifest = function("load", scale={"max": 6, "concurrency": 4, "scaleDownDelay": "500ms"})
    fn, served, hosts = await serving.declare(manifest), [], {}

    async def one(number):
        path, headers = (f"{PEXEC}/functions/{fn}", {}) if number % 3 else ("/run", {"function-id": fn})
        reply = await serving.request("POST", path, headers, data=str(number), via=number % 2, key=key)
        assert (reply.status, reply.json.get("body")) == (200, str(number)), reply
        served.append(number)
        hosts.setdefault(dict(reply.json["headers"])["NVCF-FUNCTION-VERSION-ID"], set()).add(
            reply.json["host"]
        )

    async def load_during(event, width):
        """Calls flow for as long as the event takes."""
        task = asyncio.ensure_future(event)
        await in_parallel((one(next(numbers)) for _ in iter(task.done, True)), width)
        await task

    async def restart_controller():
        controller.stop(0)
        at = len(served)
        await eventually(lambda: len(served) > at + 500)
        await cluster.client.delete(
            LEASES, await cluster.client.get(LEASES, "moorage-controller", SYSTEM_NAMESPACE)
        )
        await cluster.start_controller()

    async def switch():
        await cluster.patch(manifest, {"spec": {"image": "example/image:2"}})
        await serving.until_status(fn, ["ACTIVE", "INACTIVE"])
        await eventually(lambda: len(hosts) == 2)

    numbers = iter(range(10**9))
    await load_during(serving.until_pods(6, ready=True), 40)
    await load_during(serving.until_pods(1), 3)
    await load_during(switch(), 40)
    await load_during(restart_controller(), 20)
    await load_during(eventually(lambda: len(served) >= 10_000, 200), 40)

    assert containers.runs == {str(number).encode(): 1 for number in served}
    assert max(containers.most.values()) <= 4

    async def the_old_version_is_undeployed():
        return [version.spec.deployment is None for version in await serving.versions()].count(True) == 1

    await eventually(the_old_version_is_undeployed)
    await cluster.assert_audit_is_clean()
