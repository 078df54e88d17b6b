"""The gateway beside a bare aiohttp pass-through and nginx, to one backend, and its memory while it streams.

python -m benchmarks.gateway [--seconds 2] [--rounds 3]
"""

import argparse
import asyncio
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import aiohttp
import psutil
import uvloop
from aiohttp import web

from moorage.kube.client import connect
from moorage.kube.credentials import Target
from moorage.sandbox.processes import ChildProcess, free_port
from tests.support.builders import node
from tests.support.cluster import Cluster, eventually, installed_control_plane
from tests.support.functions import function, open_serving
from tests.support.nginx import nginx, programs

UNITS = {"us": 0.001, "ms": 1, "s": 1000}


async def bare(port, backend):
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def handle(request):
        async with session.request(
            request.method, backend + request.raw_path, data=await request.read() or None
        ) as reply:
            return web.Response(status=reply.status, body=await reply.read())

    runner = web.ServerRunner(web.Server(handle, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    await asyncio.Event().wait()


def wrk(url, headers, seconds, *more):
    flags = [f"-H{name}: {value}" for name, value in headers.items()]
    text = subprocess.check_output(
        [programs() / "wrk", "-t1", "-c32", f"-d{seconds}s", "--latency", *flags, *more, url], text=True
    )
    assert "Non-2xx" not in text and "Socket errors" not in text, text
    quantiles = [
        float(n) * UNITS[unit] for n, unit in re.findall(r"^ +(?:50|99)% +([\d.]+)(\w+)", text, re.M)
    ]
    return float(re.search(r"Requests/sec: +([\d.]+)", text)[1]), *quantiles


async def stream(serving, gateway, headers):
    process, size = psutil.Process(gateway.pid), 0
    before = most = process.memory_info().rss
    async with serving.session.get(f"{gateway.url}/large", headers=headers) as reply:
        await asyncio.sleep(2)
        while chunk := await reply.content.readany():
            if (size := size + len(chunk)) % 2**22 < len(chunk):
                most = max(most, process.memory_info().rss)
                await asyncio.sleep(0.01)
    assert size == 2**30
    print(f"1 GiB to a slow reader: RSS {before / 2**20:.1f} MiB before, {most / 2**20:.1f} MiB at most")


async def measure(plane, folder, seconds, rounds):
    async with connect(Target(plane.kubeconfig)) as client:
        cluster = Cluster(plane, client, folder)
        try:
            async with open_serving(cluster, simulated=False) as serving:
                await compare(cluster, serving, folder, seconds, rounds)
        finally:
            cluster.stop_processes()


async def compare(cluster, serving, folder, seconds, rounds):
    backend, proxy, passing = free_port(), free_port(), free_port()
    with (folder / "large").open("wb") as large:
        large.truncate(2**30)
    for name, body in (
        ("backend", f"server {{ listen 127.0.0.1:{backend}; location = /run {{ return 200 '{{}}'; }} }}"),
        (
            "proxy",
            f"upstream b {{ server 127.0.0.1:{backend}; keepalive 64; }} server {{ listen 127.0.0.1:{proxy};"
            " location / { proxy_pass http://b; proxy_http_version 1.1; proxy_set_header Connection ''; } }",
        ),
    ):
        cluster.run(nginx(folder, name, body))
    command = [sys.executable, "-m", "benchmarks.gateway", "--bare", passing, backend]
    cluster.run(ChildProcess("bare", command, folder / "bare.log"))
    await cluster.create(node("a"))
    await asyncio.gather(cluster.start_controller(), serving.start_gateway(), serving.start_gateway())
    limits = {"rateLimit": "900000-S,90000000-H", "perUserRate": "900000-S"}
    manifest = function(
        "fast", scale={"min": 1, "concurrency": 64}, inference={"port": backend}, rateLimit=limits
    )
    function_id = (await cluster.create(manifest))["metadata"]["uid"]
    (pod,) = await eventually(lambda: cluster.list("v1", "Pod"))
    ready = {"phase": "Running", "podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
    await cluster.patch(pod, {"status": ready}, "status")
    await serving.until_status(function_id, ["ACTIVE"])
    headers = {"Authorization": f"Bearer {await serving.key('default', 'bench')}", "function-id": function_id}
    await serving.call(function_id)
    owner, other = serving.gateways[
        :: 1 if await serving.gateways[0].metric("moorage_gateway_queues") else -1
    ]
    urls = {"nginx": f"http://127.0.0.1:{proxy}", "bare aiohttp": f"http://127.0.0.1:{passing}"}
    urls |= {"gateway": owner.url, "second replica": other.url}
    runs = [{name: wrk(f"{url}/run", headers, seconds) for name, url in urls.items()} for _ in range(rounds)]
    for name in urls:
        rate, p50, p99 = (
            statistics.median(column) for column in zip(*(run[name] for run in runs), strict=True)
        )
        ratios = ", ".join(f"{run[name][0] / run['bare aiohttp'][0]:.2f}" for run in runs)
        print(
            f"{name}: {rate:.0f} calls/s, p50 {p50:.1f} ms, p99 {p99:.1f} ms; against bare: {ratios}",
            flush=True,
        )
    await stream(serving, owner, headers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bare", type=int, nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.bare:
        uvloop.run(bare(options.bare[0], f"http://127.0.0.1:{options.bare[1]}"))
    with (
        tempfile.TemporaryDirectory() as scratch,
        installed_control_plane(Path(scratch) / "plane") as started,
    ):
        asyncio.run(measure(started, Path(scratch), options.seconds, options.rounds))
