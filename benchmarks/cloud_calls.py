"""Calls to RunPod per poll, at 20 and at 200 running instances.

    python -m benchmarks.cloud_calls [--page-size 100] [--polls 24]

A real controller rents the instances from the simulated RunPod; half run to completion, and so are watched
for an exit. Polls are sped up, and the cloud's own log of calls is scaled to the usual poll of 10 s. Exits 1
if the calls grow by more than the pages do, or would pass a documented limit.
"""

import argparse
import asyncio
import math
import sys
import tempfile
from collections import Counter
from pathlib import Path

from moorage.burst.providers.runpod.limits import DOCUMENTED
from moorage.burst.providers.runpod.provider import RunPod
from moorage.cli.output import print_table
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from moorage.sandbox.cloud import SimulatedCloud
from tests.support.burst import Burst, burst_pod, job_pod, pool
from tests.support.cluster import Cluster, eventually, installed_control_plane
from tests.support.runpod import KEY

SIZES = (20, 200)


async def calls_per_poll(burst, size, polls):
    """A poll is counted from one listing's first page to the next one's."""
    cloud, have = burst.cloud, len(burst.cloud.live)
    await burst.cluster.create_many(
        job_pod(f"p{n}", "sleep infinity", gpu="l4") if n % 2 else burst_pod(f"p{n}", gpu="l4")
        for n in range(have, size)
    )

    async def all_running():
        return sum(claim.status.reason == "Running" for claim in (await burst.claims()).values()) == size

    await eventually(all_running, 120)
    cloud.first_pages.clear()
    await eventually(lambda: len(cloud.first_pages) > polls, 120)
    calls = list(cloud.calls)[cloud.first_pages[0] : cloud.first_pages[polls]]
    kinds = Counter("pages" if call[1:] == ("GET", "/v2/pods") else "other" for call in calls)
    return kinds["pages"] / polls, kinds["other"] / polls


class CountingCloud(SimulatedCloud):
    first_pages = []

    async def _list(self, request):
        if "cursor" not in request.query:
            self.first_pages.append(len(self.calls) - 1)
        return await super()._list(request)


async def measure(plane, logs, page_size, polls):
    cloud = CountingCloud(KEY)
    cloud.page_size, cloud.start_seconds = page_size, 0
    async with connect(Target(plane.kubeconfig)) as client, cloud.serving():
        burst = Burst(Cluster(plane, client, logs), cloud)
        try:
            await burst.cluster.create(pool())
            await burst.start()
            return [await calls_per_poll(burst, size, polls) for size in SIZES]
        finally:
            burst.cluster.stop_processes()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--page-size", type=int, default=100)
    parser.add_argument("--polls", type=int, default=24)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, installed_control_plane(Path(folder)) as plane:
        results = asyncio.run(measure(plane, Path(folder), options.page_size, options.polls))
    rows, met = [], True
    for size, (pages, other) in zip(SIZES, results, strict=True):
        rates = {window: (pages + other) * window / RunPod.capabilities.poll_seconds for window in DOCUMENTED}
        met &= pages == math.ceil(size / options.page_size) and other < 1
        met &= all(rates[window] <= quota for window, quota in DOCUMENTED.items())
        rows.append(
            (size, f"{pages:.2f}", f"{other:.2f}", *(f"{rates[w]:.0f} of {q}" for w, q in DOCUMENTED.items()))
        )
    print_table(("INSTANCES", "PAGES/POLL", "OTHER/POLL", "PER MINUTE", "PER HOUR", "PER DAY"), rows)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
