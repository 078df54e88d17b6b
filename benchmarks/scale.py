"""Moorage, with every job on, beside kube-scheduler on one API server, as the fleet grows.

    python -m benchmarks.scale [--sizes 500,1200,5000] [--pods 3000] [--policies-from 1200]

Each node has 8 cards and 10 bound pods, and sends no heartbeats. At each size each scheduler starts cold with
the pods of `benchmarks.binds` waiting, binds them, rests, and then takes 100 new pods a second.
Exits 1 if a target is missed.
"""

import argparse
import asyncio
import re
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import uvloop

from benchmarks.binds import SHARES, bind_bare, fleet, measure, start_kube_scheduler, start_moorage, workload
from benchmarks.probes import Noticed, lease_watch, probing
from moorage.cli.output import print_table
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from tests.support.builders import pod
from tests.support.cluster import Cluster, installed_control_plane

REST_SECONDS = STREAM_SECONDS = 10
SCHEDULERS = {"moorage": start_moorage, "default-scheduler": start_kube_scheduler}


@dataclass
class Afterwards:
    idle_percent: float
    p50_ms: float
    p99_ms: float
    peak_mib: float


def residents(first, last):
    """Ten shares to a node, two on each of five cards."""
    for index in range(first, last):
        for seat in range(10):
            host, labels = f"node-{index}", {"app": f"app-{index % 200}", "instance": f"{index}-{seat}"}
            holding = f"GPU-{host}-{seat // 2},NVIDIA,8000,0:;"
            options = {"mib": 8000, "cpu": 1, "memory": "4Gi", "labels": labels}
            yield pod(f"{host}-{seat}", namespace=f"team-{index % 12}", on=host, holding=holding, **options)


async def rest_and_stream(cluster, process, scheduler):
    await asyncio.sleep(2)
    usage = psutil.Process(process.pid)
    before = sum(usage.cpu_times()[:2])
    await asyncio.sleep(REST_SECONDS)
    idle = 100 * (sum(usage.cpu_times()[:2]) - before) / REST_SECONDS

    def make(name):
        return pod(
            name, cards=1, mib=SHARES[int(name.rpartition("-")[2]) % 5], cpu=1, schedulerName=scheduler
        )

    async with probing(cluster, make, 100) as noticed:
        await asyncio.sleep(STREAM_SECONDS)
    peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
    return Afterwards(idle, noticed.percentile_ms(50), noticed.percentile_ms(99), peak_kib / 1024)


async def at_one_size(cluster, options, *, policies):
    results = {}
    for scheduler, start in SCHEDULERS.items():
        async with lease_watch(cluster, lease := Noticed()):
            results[scheduler] = await measure(
                cluster,
                workload(options.pods, scheduler),
                start,
                then=lambda process, name=scheduler: rest_and_stream(cluster, process, name),
            )
        results[scheduler].lease = lease
    if policies:
        await cluster.install_policies()
        results["moorage, policies"] = await measure(
            cluster, workload(options.pods, "moorage"), start_moorage
        )
        results["bare, policies"] = await measure(cluster, workload(options.pods, "nobody"), bind_bare)
        await cluster.remove_admission()
    return results


async def grow(plane, options):
    found, built = {}, 0
    async with connect(Target(plane.kubeconfig)) as client:
        cluster = Cluster(plane, client, plane.folder)
        for team in range(12):
            await cluster.namespace(f"team-{team}")
        try:
            for size in options.sizes:
                began = time.monotonic()
                await cluster.create_many(fleet(size)[built:])
                await cluster.create_many(residents(built, size))
                built = size
                found[size] = await at_one_size(cluster, options, policies=size >= options.policies_from)
                print(f"{size} nodes: {time.monotonic() - began:.0f} s", file=sys.stderr)
                report({size: found[size]})
        finally:
            cluster.stop_processes()
    return found


def report(found):
    def cells(result):
        after, lease = result.then, result.lease
        if after is None:
            return (f"{result.rate:.0f}", *"-" * 7)
        figures = (result.first_seconds, result.cpu_ms, after.idle_percent)
        whole = (after.p50_ms, after.p99_ms, after.peak_mib)
        gap = f"{lease.longest_lease_gap:.1f}" if lease.holders else "-"
        return (f"{result.rate:.0f}", *(f"{x:.2f}" for x in figures), *(f"{x:.0f}" for x in whole), gap)

    print_table(
        (
            "NODES",
            "",
            "BINDS/s",
            "COLD s",
            "CPU ms/POD",
            "IDLE %",
            "p50 ms",
            "p99 ms",
            "PEAK MiB",
            "LEASE GAP s",
        ),
        ((size, name, *cells(result)) for size, results in found.items() for name, result in results.items()),
    )
    sys.stdout.flush()


def verdicts(found):
    """What was compared, the ratio, and whether it meets its target."""
    for size, results in found.items():
        ours, theirs = results["moorage"], results["default-scheduler"]
        yield f"{size}: lease holders (target 1)", len(ours.lease.holders), len(ours.lease.holders) == 1
        if "bare, policies" in results:
            ratio = ours.rate / theirs.rate
            yield f"{size}: binds / kube-scheduler's (target 3)", ratio, ratio >= 3
            ratio = results["moorage, policies"].rate / results["bare, policies"].rate
            yield f"{size}: binds / bare calls, policies on (target 0.7)", ratio, ratio >= 0.7
    small, large = found[min(found)], found[max(found)]
    ratio = large["moorage"].cpu_ms / small["moorage"].cpu_ms
    yield f"CPU per pod at {max(found)} / at {min(found)} (target 2 or less)", ratio, ratio <= 2
    ratio = large["moorage"].then.peak_mib / large["default-scheduler"].then.peak_mib
    yield f"{max(found)}: peak memory / kube-scheduler's (target 1 or less)", ratio, ratio <= 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes", type=lambda text: sorted(map(int, text.split(","))), default=[500, 1200, 5000]
    )
    parser.add_argument("--pods", type=int, default=3000)
    parser.add_argument("--policies-from", type=int, default=1200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, installed_control_plane(Path(folder)) as plane:
        found = uvloop.run(grow(plane, options))
    results = list(verdicts(found))
    for what, ratio, met in results:
        print(f"{what}: {ratio:.2f}{'' if met else ', missed'}")
    return int(not all(met for _, _, met in results))


if __name__ == "__main__":
    sys.exit(main())
