"""Language models: cache hits and balance on a trace, and what routing and metering cost.

python -m benchmarks.models hits [--trace FILE] [--blocks 500 2000 8000]   On a virtual clock.
python -m benchmarks.models live [--router PROGRAM ...] [--speed 30]       The same through real proxies.
python -m benchmarks.models speed [--router PROGRAM ...] [--before SRC]    Calls a second, and added latency.
python -m benchmarks.models stall                                          A stream beside prompts of 1 MiB.

A PROGRAM is the path of `sglang-router` or `vllm-router`. SRC is the `src` folder of an earlier checkout.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import logging
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import uvloop
from aiohttp import web

from benchmarks.gateway import wrk
from benchmarks.prefix_trace import SimulatedEngine, blocks_in, hashed, outcome, read_trace, replay
from moorage.api.v1alpha1.api_keys import KeyScope
from moorage.api.v1alpha1.language_models import Balancing
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from moorage.sandbox.processes import ChildProcess, free_port
from tests.support.builders import node
from tests.support.cluster import Cluster, eventually, installed_control_plane
from tests.support.data import DATA
from tests.support.functions import function, open_serving
from tests.support.nginx import nginx

HOSTS = [f"127.0.0.{number}" for number in range(11, 19)]
PATH = "/v1/completions"
REPLY = {
    "id": "1",
    "object": "text_completion",
    "created": 1,
    "model": "m",
    "choices": [{"index": 0, "text": "ok", "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
}


def hits(options):
    trace = read_trace(options.trace)
    prompts = hashed(trace)
    for capacity in options.blocks:
        for method in (Balancing.PREFIX, Balancing.LEAST_BUSY, Balancing.ROUND_ROBIN):
            print(f"{capacity} blocks each, {method}: {replay(trace, method, len(HOSTS), capacity, prompts)}")


async def deploy(serving, name, port, namespace="default", **spec):
    """A function with an instance at each of HOSTS. Returns its id."""
    cluster, scale = serving.cluster, {"min": len(HOSTS), "max": len(HOSTS), "concurrency": 256}
    stored = await cluster.create(function(name, namespace, scale=scale, inference={"port": port}, **spec))

    async def pods():
        found = [
            pod for pod in await cluster.list("v1", "Pod") if pod["metadata"]["name"].startswith(f"fn-{name}")
        ]
        return found if len(found) == len(HOSTS) else None

    for pod, host in zip(await eventually(pods), HOSTS, strict=True):
        ready = {"phase": "Running", "podIP": host, "conditions": [{"type": "Ready", "status": "True"}]}
        await cluster.patch(pod, {"status": ready}, "status")
    await serving.until_status(stored["metadata"]["uid"], ["ACTIVE"])
    return stored["metadata"]["uid"]


async def caller_headers(serving, namespace="default"):
    key = await serving.key(namespace, "bench", [KeyScope.INVOKE])
    return {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}


async def serve_engines(handle, port):
    # The routers try gRPC on each engine first, which aiohttp would log.
    logging.getLogger("aiohttp.server").disabled = True
    runner = web.ServerRunner(web.Server(handle, access_log=None, handler_cancellation=True))
    await runner.setup()
    for host in HOSTS:
        await web.TCPSite(runner, host, port).start()
    return runner


def start_instant_engines(cluster):
    """nginx, with one reply for every call. Returns the port."""
    port = free_port()
    listening = " ".join(f"listen {host}:{port};" for host in HOSTS)
    answer = f"client_max_body_size 0; default_type application/json; return 200 '{json.dumps(REPLY)}';"
    cluster.run(nginx(cluster.logs, "engines", f"server {{ {listening} location / {{ {answer} }} }}"))
    return port


def post_script(folder, **fields):
    """Makes wrk send that body."""
    script = folder / "post.lua"
    body = json.dumps({"model": "m", "max_tokens": 16, **fields})
    script.write_text(f"wrk.method = 'POST'\nwrk.body = [[{body}]]\n")
    return f"--script={script}"


async def start_router(serving, program, port, flags):
    """Routing by cache, with its own defaults but for `flags`."""
    own_port, cluster = free_port(), serving.cluster
    command = [
        program,
        *(["launch"] if "sglang" in program.name else []),
        "--host=127.0.0.1",
        f"--port={own_port}",
    ]
    command += [
        "--policy=cache_aware",
        "--log-level=error",
        "--prometheus-host=127.0.0.1",
        f"--prometheus-port={free_port()}",
    ]
    command += [*flags, "--worker-urls", *(f"http://{host}:{port}" for host in HOSTS)]
    # It would look for the model's tokenizer on Hugging Face.
    offline = {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    process = cluster.run(ChildProcess(program.name, command, cluster.logs / f"{program.name}.txt", offline))
    url = f"http://127.0.0.1:{own_port}"

    async def has_all_workers():
        assert process.running, process.log.read_text()
        with contextlib.suppress(OSError):
            async with serving.session.get(f"{url}/workers") as reply:
                text = await reply.text()
                return all(host in text for host in HOSTS) and '"is_healthy":false' not in text

    await eventually(has_all_workers, 120)
    return url, process


async def live(serving, options):
    trace, engines, port = read_trace(options.trace), {}, free_port()

    async def engine(request):
        if request.path != PATH:
            return web.json_response({"model_path": "m", "served_model_name": "m", "data": [{"id": "m"}]})
        asked = json.loads(await request.content.read())
        host = request.transport.get_extra_info("sockname")[0]
        await asyncio.sleep(
            engines[host].serve(blocks_in(asked["prompt"]), asked["max_tokens"]) / options.speed
        )
        return web.json_response(REPLY)

    runner = await serve_engines(engine, port)
    await deploy(serving, "llm", port, llm={"models": ["m"]})
    headers = await caller_headers(serving)

    async def send(url, call):
        async with serving.session.post(url + PATH, data=call.body(), headers=headers) as reply:
            assert reply.status == 200, await reply.text()
            await reply.read()

    for program in (None, *options.router):
        url, process = (
            await start_router(serving, program, port, options.router_flag)
            if program
            else (serving.gateways[0].url, None)
        )
        engines.update({host: SimulatedEngine(options.blocks[0]) for host in HOSTS})
        began = time.monotonic()
        async with asyncio.TaskGroup() as group:
            for call in trace:
                await asyncio.sleep(began + call.at / options.speed - time.monotonic())
                group.create_task(send(url, call))
        found = outcome(trace, list(engines.values()), options.blocks[0])
        print(f"{program.name if program else 'gateway'}: {found}", flush=True)
        if process:
            process.stop(0)
    await runner.cleanup()


async def speed(serving, options):
    cluster, port = serving.cluster, start_instant_engines(serving.cluster)
    plain = await deploy(serving, "plain", port)
    await deploy(serving, "llm", port, llm={"models": ["m"]})
    await cluster.namespace("limited")
    await deploy(
        serving, "limited", port, "limited", llm={"models": ["m"], "tokenRateLimit": "999999999999-M"}
    )
    key = await caller_headers(serving)
    gateway = serving.gateways[0]
    paths = {
        "no proxy": (f"http://{HOSTS[0]}:{port}", key, None),
        "plain": (gateway.url, key | {"function-id": plain}, gateway),
        "routed and metered": (gateway.url, key, gateway),
        "with a token limit too": (gateway.url, await caller_headers(serving, "limited"), gateway),
    }
    for program in options.router:
        url, process = await start_router(serving, program, port, options.router_flag)
        paths[program.name] = (url, key, process)
    # The gateway takes its queues before there is another that could.
    for url, headers, _ in paths.values():
        await call_once(serving, url, headers)
    if options.before:
        before = await serving.start_gateway(env={"PYTHONPATH": str(options.before)})
        paths["plain, before"] = (
            before.url,
            key | {"function-id": await owned_by(serving, before, port)},
            before,
        )
    for size in options.prompt_bytes:
        print(f"Prompts of {size} bytes")
        compare(paths, post_script(cluster.logs, prompt="word " * (size // 5)), options)
    print("A chat of 40 messages of 250 bytes")
    chat = post_script(cluster.logs, prompt="", messages=messages(40, 250))
    compare({name: paths[name] for name in ("no proxy", "plain", "routed and metered")}, chat, options)


async def call_once(serving, url, headers):
    async with serving.session.post(url + PATH, json={"model": "m", "prompt": "a"}, headers=headers) as reply:
        assert reply.status == 200, await reply.text()


def messages(count, size):
    return [{"role": "user", "content": f"{number} ".ljust(size, ".")} for number in range(count)]


async def stall(serving, options):
    """One connection sends large prompts without a pause, while a stream should get a chunk each 5 ms."""

    async def ticking(request):
        if request.path != PATH:
            return web.Response(status=404)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        while True:
            await response.write(f"data: {json.dumps(REPLY)}\n\n".encode())
            await asyncio.sleep(0.005)

    port, url = free_port(), serving.gateways[0].url + PATH
    runner = await serve_engines(ticking, port)
    await deploy(serving, "ticking", port, llm={"models": ["ticking"]})
    await deploy(serving, "llm", start_instant_engines(serving.cluster), llm={"models": ["m"]})
    headers = await caller_headers(serving)
    for name, fields in {
        "a short prompt": {"prompt": "word"},
        "one text of 1 MiB": {"prompt": "word " * (2**20 // 5)},
        "100 messages of 10 KiB": {"messages": messages(100, 10 * 2**10)},
        "25,000 messages of 10 bytes": {"messages": messages(25_000, 10)},
    }.items():
        script, arrivals = post_script(serving.cluster.logs, **fields), []
        asked = {"model": "ticking", "prompt": "", "stream": True}
        async with serving.session.post(url, json=asked, headers=headers) as stream:
            load = asyncio.create_task(asyncio.to_thread(wrk, url, headers, options.seconds, script, "-c1"))
            while not load.done():
                await stream.content.readany()
                arrivals.append(time.monotonic())
        gaps = sorted(1000 * (after - before) for before, after in itertools.pairwise(arrivals))
        print(
            f"{name}, {load.result()[0]:.0f} a second: gaps of {statistics.median(gaps):.1f} ms, "
            f"p99 {gaps[len(gaps) * 99 // 100]:.1f}, at most {gaps[-1]:.1f}"
        )
    await runner.cleanup()


async def owned_by(serving, gateway, port):
    """The id of a plain function whose queue that gateway owns. Which takes a new queue is left to chance."""
    for number in range(20):
        function_id = await deploy(serving, f"before{number}", port)
        await serving.call(function_id)
        if await gateway.metric("moorage_gateway_queues"):
            return function_id
    raise SystemExit("the earlier gateway got no queue")


def compare(paths, script, options):
    """Calls for each second of the proxy's own CPU are given too, since other work disturbs those less."""
    rates, by_cpu, waits = ({name: [] for name in paths} for _ in range(3))
    for _ in range(options.rounds):
        for name, (url, headers, process) in paths.items():
            used = cpu_seconds(process)
            rates[name].append(wrk(url + PATH, headers, options.seconds, script)[0])
            by_cpu[name].append(
                rates[name][-1] * options.seconds / (cpu_seconds(process) - used) if process else 0
            )
            waits[name].append(wrk(url + PATH, headers, 1, script, "-c1")[1])
    for name in paths:
        ratios = ", ".join(
            f"{own / plain:.2f}" for own, plain in zip(rates[name], rates["plain"], strict=True)
        )
        added = statistics.median(waits[name]) - statistics.median(waits["no proxy"])
        print(
            f"  {name}: {statistics.median(rates[name]):.0f} calls/s, "
            f"{statistics.median(by_cpu[name]):.0f} a CPU-second, "
            f"{added:.2f} ms added; against plain: {ratios}",
            flush=True,
        )


def cpu_seconds(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2]) if process else 0


async def in_a_cluster(plane, folder, options):
    async with connect(Target(plane.kubeconfig)) as client:
        cluster = Cluster(plane, client, folder)
        try:
            async with open_serving(cluster, simulated=False) as serving:
                await cluster.create(node("a", cards=64))
                await asyncio.gather(cluster.start_controller(), serving.start_gateway())
                await {"live": live, "speed": speed, "stall": stall}[options.what](serving, options)
        finally:
            cluster.stop_processes()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("hits", "live", "speed", "stall"))
    parser.add_argument("--trace", type=Path, default=DATA / "mooncake" / "conversation_trace.jsonl")
    parser.add_argument(
        "--blocks", type=int, nargs="+", default=[2000, 500, 8000], help="Of 512 tokens, in each engine."
    )
    parser.add_argument("--router", type=Path, action="append", default=[])
    parser.add_argument("--router-flag", action="append", default=[], help="Passed on to each router.")
    parser.add_argument("--speed", type=float, default=30, help="How much faster than it was recorded.")
    parser.add_argument("--before", type=Path)
    parser.add_argument("--prompt-bytes", type=int, nargs="+", default=[1000, 48_000])
    parser.add_argument("--seconds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.what == "hits":
        hits(options)
        return
    with tempfile.TemporaryDirectory() as scratch, installed_control_plane(Path(scratch) / "plane") as plane:
        uvloop.run(in_a_cluster(plane, Path(scratch), options))


if __name__ == "__main__":
    main()
