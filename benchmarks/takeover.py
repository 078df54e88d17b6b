"""Seconds from the leader's end to the standby's first bind, with the default lease and the policies on.

python -m benchmarks.takeover [--rounds 3]
"""

import argparse
import asyncio
import os
import signal
import tempfile
import time
from pathlib import Path

from moorage.cli.output import print_table
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from tests.support.builders import node, pod
from tests.support.cluster import Cluster, eventually, installed_control_plane


async def measure(plane, rounds):
    results = {signal.SIGTERM: [], signal.SIGKILL: []}
    async with connect(Target(plane.kubeconfig)) as client:
        cluster = Cluster(plane, client, plane.folder)
        await cluster.create(node("a", cards=8))
        await cluster.install_policies()
        leader = await cluster.start_controller()
        for number, ending in enumerate([*results] * rounds):
            standby = await cluster.start_controller()
            began = time.monotonic()
            os.kill(leader.pid, ending)
            await eventually(lambda leader=leader: not leader.running)
            await cluster.create(pod(f"p{number}", mib=100))
            await cluster.bound(f"p{number}")
            results[ending].append(time.monotonic() - began)
            leader = standby
        cluster.stop_processes()
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder, installed_control_plane(Path(folder)) as plane:
        results = asyncio.run(measure(plane, rounds))
    rows = ((ending.name, " ".join(f"{s:.1f}" for s in times)) for ending, times in results.items())
    print_table(("LEADER GETS", "FIRST BIND s"), rows)


if __name__ == "__main__":
    main()
