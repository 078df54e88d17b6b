"""How soon a gang's replacement is bound, on a real API server with a full fleet and a queue.

    python -m benchmarks.replacement [--racks 40] [--queued 500] [--faults 7]

It exits 1 if a replacement does not get the node that was freed in its rack, or takes over 5 s.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

import uvloop

from moorage.api.operators.gangs import pod_group_definition
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from moorage.sandbox.kubelet import SimulatedKubelet
from tests.soak.run import running
from tests.support.builders import pod
from tests.support.cluster import Cluster, installed_control_plane
from tests.support.replacements import RACK_NODES, fill_racks, replace_member

TARGET_SECONDS = 5


async def measure(plane, logs, options):
    async with connect(Target(plane.kubeconfig)) as client:
        cluster = Cluster(plane, client, logs)
        await cluster.apply(pod_group_definition())
        await fill_racks(cluster, options.racks)
        try:
            await cluster.start_controller("repair.mode=evict", f"repair.breaker.nodes={options.faults + 2}")
            await cluster.bound_count(options.racks * RACK_NODES)
            await cluster.create_many(pod(f"queued-{index}", cards=8) for index in range(options.queued))
            async with running(SimulatedKubelet(client).run()):
                results = [await replace_member(cluster, f"r{index}") for index in range(options.faults)]
        finally:
            cluster.stop_processes()
    seconds = [took for _, _, took in results]
    kept = sum(freed == taken for freed, taken, _ in results)
    print(
        f"{kept} of {len(results)} got the freed node: p50 {median(seconds):.2f} s, max {max(seconds):.2f} s"
    )
    return int(kept < len(results) or max(seconds) > TARGET_SECONDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--racks", type=int, default=40)
    parser.add_argument("--queued", type=int, default=500)
    parser.add_argument("--faults", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, installed_control_plane(Path(folder)) as plane:
        return uvloop.run(measure(plane, Path(folder), options))


if __name__ == "__main__":
    sys.exit(main())
