"""What it costs to keep the owners of many waiting pods informed: writes, answers and binds.

    python -m benchmarks.waiting [--nodes 1200] [--waiting 10000] [--pods 1500] [--rounds 3]

First the waiting pods are refused, and the API server's own counters give the writes. Then other pods are
bound while those go on waiting, and while one of their namespaces asks for its queue every second.
kube-scheduler binds the same pods, with no waiting pods of its own and nobody asking.
Exits 1 if the target is missed.
"""

import argparse
import asyncio
import contextlib
import itertools
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.binds import measure, report, start_kube_scheduler, start_moorage, workload
from benchmarks.workloads import fleet
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from moorage.kube.queries import ask
from moorage.runtime.explanations import Explanation
from moorage.scheduling.reports.queue_view import QueueView
from tests.support.builders import pod
from tests.support.cluster import Cluster, eventually, installed_control_plane

TARGET = 3
NAMESPACES = [f"team-{index}" for index in range(20)]
QUIET_SECONDS = 130
"""Longer than the scheduler's refresh of all that waits."""


def backlog(count):
    """Of 500 shapes, in 20 namespaces. No card is large enough."""
    return [
        pod(f"waiting-{index}", namespace=NAMESPACES[index % 20], mib=100_000 + index % 500)
        for index in range(count)
    ]


async def writes(cluster):
    """Of pods' status, Events and Queries, since the API server started."""
    text = (await cluster.client.call("GET", "/metrics")).decode()
    lines = "\n".join(line for line in text.splitlines() if line.startswith("apiserver_request_total"))
    samples = (sample for family in text_string_to_metric_families(lines) for sample in family.samples)
    counted = (("pods", "status"), ("events", ""), ("queries", ""), ("queries", "status"))
    return sum(
        int(sample.value)
        for sample in samples
        if sample.labels["verb"] in ("POST", "PUT", "PATCH", "DELETE")
        and (sample.labels["resource"], sample.labels["subresource"]) in counted
    )


async def timed(call):
    began = time.monotonic()
    await call
    return time.monotonic() - began


async def count_writes(cluster, count):
    before = await writes(cluster)
    controller = await cluster.start_controller()

    async def all_are_told():
        return (
            await controller.metric("moorage_reports_queued") == 0 and await writes(cluster) > before + count
        )

    await eventually(all_are_told, 900)
    await asyncio.sleep(5)
    told = await writes(cluster)
    print(f"writes to tell {count} pods why they wait: {told - before}")
    await asyncio.sleep(QUIET_SECONDS)
    quiet = await writes(cluster)
    print(f"writes in the next {QUIET_SECONDS} s: {quiet - told}")

    client = cluster.client
    queues = [await timed(ask(client, name, "queue", {"limit": 100}, QueueView)) for name in NAMESPACES]
    explanations = [
        await timed(ask(client, name, "explain", {"pod": f"waiting-{index}", "namespace": name}, Explanation))
        for index, name in enumerate(NAMESPACES)
    ]
    print(f"writes for each question: {(await writes(cluster) - quiet) / (2 * len(NAMESPACES)):g}")
    print(f"median seconds to an answer: queue {median(queues):.2f}, explain {median(explanations):.2f}")
    print(f"longest stall: {await controller.metric('moorage_longest_stall_seconds'):.2f} s")
    controller.stop()


@contextlib.asynccontextmanager
async def researchers_asking(cluster):
    async def keep_asking():
        async with asyncio.TaskGroup() as group:
            for namespace in itertools.cycle(NAMESPACES):
                group.create_task(
                    ask(cluster.client, namespace, "queue", {"limit": 100}, QueueView, seconds=60)
                )
                await asyncio.sleep(1)

    task = asyncio.create_task(keep_asking())
    yield
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def compare(plane, options):
    results = {"moorage": [], "kube-scheduler": []}
    async with connect(Target(plane.kubeconfig)) as client:
        cluster = Cluster(plane, client, plane.folder)
        for name in NAMESPACES:
            await cluster.namespace(name)
        await cluster.create_many([*fleet(options.nodes), *backlog(options.waiting)])
        await count_writes(cluster, options.waiting)
        for _ in range(options.rounds):
            ours = workload(options.pods, "moorage")
            result = await measure(cluster, ours, start_moorage, beside=lambda: researchers_asking(cluster))
            results["moorage"].append(result)
            theirs = workload(options.pods, "default-scheduler")
            results["kube-scheduler"].append(await measure(cluster, theirs, start_kube_scheduler))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1200)
    parser.add_argument("--waiting", type=int, default=10_000)
    parser.add_argument("--pods", type=int, default=1500)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, installed_control_plane(Path(folder)) as plane:
        results = uvloop.run(compare(plane, options))
    report(results)
    ratio = median(r.rate for r in results["moorage"]) / median(r.rate for r in results["kube-scheduler"])
    print(f"moorage / kube-scheduler: {ratio:.2f} (target {TARGET})")
    return int(ratio < TARGET)


if __name__ == "__main__":
    sys.exit(main())
