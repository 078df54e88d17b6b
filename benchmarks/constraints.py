"""Binds per second on a fleet that has pods already, for each sort of pod: Moorage beside kube-scheduler.

    python -m benchmarks.constraints binds [--nodes 1200] [--pods 1500] [--rounds 3] [--case C]...
    python -m benchmarks.constraints teams [--nodes 1200] [--pods 1500] [--rounds 3]
    python -m benchmarks.constraints preemption [--nodes 1200] [--pods 200] [--rounds 3]

Each node has 8 cards and 10 pods. The method is that of `benchmarks.binds`, and the cases are those of
`benchmarks.workloads`. For `teams` all pods are spread over a tree of 500 Teams with quotas and limits.
For `preemption` every card is taken, and a victim ends as soon as it is asked to.
Exits 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import itertools
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

import uvloop

from benchmarks import workloads
from benchmarks.binds import BOUND, Result, bind_bare, measure, start_kube_scheduler, start_moorage
from benchmarks.probes import longest_stall_ms, watching
from moorage.api.k8s.nodes import NODES
from moorage.cli.output import print_table
from moorage.kube.client import STRATEGIC, connect
from moorage.kube.credentials import Target
from moorage.kube.informer import Informer
from moorage.kube.lease import LEASES
from tests.support.cluster import Cluster, eventually, in_parallel, installed_control_plane

OURS, THEIRS, BARE = "moorage", "default-scheduler", "nobody"
STARTS = {OURS: start_moorage, THEIRS: start_kube_scheduler, BARE: bind_bare}
HEARTBEATS, PREEMPTORS = "heartbeats", "preemptors"
HEARTBEAT_SECONDS = 10
TARGETS = {"plain": 4, PREEMPTORS: 2}
USUAL_TARGET, OF_BARE_CALLS = 3, 0.9


@contextlib.asynccontextmanager
async def heartbeats(cluster, nodes):
    """Each node writes its status every 10 s, however slow the answers."""

    def beat(index):
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        status = {"status": {"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": now}]}}
        path = NODES.path("", f"node-{index % nodes}", "status")
        return cluster.client.call("PATCH", path, status, content_type=STRATEGIC)

    async def send(group):
        began = time.monotonic()
        for index in itertools.count():
            await asyncio.sleep(began + index * HEARTBEAT_SECONDS / nodes - time.monotonic())
            group.create_task(beat(index))

    async with asyncio.TaskGroup() as group:
        sender = group.create_task(send(group))
        yield
        sender.cancel()


async def one_side(cluster, case, side, options):
    nodes = options.nodes
    pods = workloads.waiting("plain" if case == HEARTBEATS else case, options.pods, nodes, schedulerName=side)
    await cluster.create_many(workloads.running(case, nodes))
    return await measure(
        cluster,
        pods,
        STARTS[side],
        then=longest_stall_ms if side == OURS else None,
        beside=(lambda: heartbeats(cluster, nodes)) if case == HEARTBEATS else contextlib.nullcontext,
    )


async def binds(cluster, options):
    await cluster.create_many(workloads.fleet(options.nodes))
    await cluster.create_many(workloads.residents(0, options.nodes))
    for case in options.case or [*workloads.CASES, HEARTBEATS]:
        sides = [OURS, THEIRS, BARE] if case == "plain" else [OURS, THEIRS]
        rounds = [
            [await one_side(cluster, case, side, options) for side in sides] for _ in range(options.rounds)
        ]
        yield case, dict(zip(sides, zip(*rounds, strict=True), strict=True))


async def teams(cluster, options):
    await in_parallel(cluster.namespace(name) for name in workloads.GROUPS)
    await cluster.create_many([*workloads.fleet(options.nodes), *workloads.team_tree()])
    await cluster.create_many(workloads.dealt_to_groups(workloads.residents(0, options.nodes)))
    results = {OURS: [], THEIRS: []}
    for _ in range(options.rounds):
        for side, rounds in results.items():
            pods = workloads.waiting("plain", options.pods, options.nodes, schedulerName=side)
            then = longest_stall_ms if side == OURS else None
            rounds.append(await measure(cluster, workloads.dealt_to_groups(pods), STARTS[side], then=then))
    yield "500 teams", results


async def preempt(cluster, side, options):
    """Fills the fleet again, and times the preemptors from the first victim's end to the last bind."""
    client = cluster.client
    left = {pod.key for pod in await client.list(BOUND)}
    residents = workloads.full_fleet(options.nodes)
    await cluster.create_many(
        pod for pod in residents if "{namespace}/{name}".format(**pod["metadata"]) not in left
    )
    pods = workloads.preemptors(options.pods, schedulerName=side, priorityClassName="urgent")
    await cluster.create_many(pods)

    bound, ended, started = Informer(client, BOUND, params={"fieldSelector": "spec.nodeName!="}), [], []
    async with watching(bound):
        bound.subscribe(lambda old, new: new or ended.append(time.monotonic()))
        bound.subscribe(lambda old, new: old or (ended and started.append(time.monotonic())))
        process = await STARTS[side](cluster, pods)
        await eventually(lambda: len(started) >= len(pods), 900)
    result = Result(len(pods) / (started[-1] - ended[0]))
    result.then = await longest_stall_ms(process) if side == OURS else None
    print(f"{side}: {len(ended)} victims", file=sys.stderr)
    process.stop(0)
    await in_parallel(cluster.delete(pod) for pod in pods)
    await client.call("DELETE", LEASES.path("moorage-system"))
    return result


async def preemption(cluster, options):
    head = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}}
    await cluster.apply(head | {"value": 1000})
    await cluster.create_many(workloads.fleet(options.nodes, stock=True))
    sides = [OURS, THEIRS]
    rounds = [[await preempt(cluster, side, options) for side in sides] for _ in range(options.rounds)]
    yield PREEMPTORS, dict(zip(sides, zip(*rounds, strict=True), strict=True))


MODES = {"binds": binds, "teams": teams, "preemption": preemption}


def judged(case, results):
    """A row of the table, and whether the target is met."""
    rates = {side: median(result.rate for result in rounds) for side, rounds in results.items()}
    ratio, target = rates[OURS] / rates[THEIRS], TARGETS.get(case, USUAL_TARGET)
    met = ratio >= target or (BARE in rates and rates[OURS] >= OF_BARE_CALLS * rates[BARE])
    each = (" ".join(f"{result.rate:.0f}" for result in results.get(side, ())) for side in STARTS)
    cpu_ms = median(result.cpu_ms for result in results[OURS])
    stall = median(result.then for result in results[OURS])
    return (case, *each, f"{ratio:.2f}", target, f"{cpu_ms:.2f}" if cpu_ms else "-", f"{stall:.0f}"), met


async def compare(plane, options):
    found = []
    async with connect(Target(plane.kubeconfig)) as client:
        cluster = Cluster(plane, client, plane.folder)
        try:
            for namespace in workloads.NAMESPACES:
                await cluster.namespace(namespace)
            async for case, results in MODES[options.mode](cluster, options):
                found.append(judged(case, results))
                print(*found[-1][0], sep=" | ", file=sys.stderr)
        finally:
            cluster.stop_processes()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("--nodes", type=int, default=1200)
    parser.add_argument("--pods", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--case", action="append", choices=[*workloads.CASES, HEARTBEATS])
    options = parser.parse_args()
    options.pods = options.pods or (200 if options.mode == "preemption" else 1500)
    with tempfile.TemporaryDirectory() as folder, installed_control_plane(Path(folder)) as plane:
        found = uvloop.run(compare(plane, options))
    heads = ("MOORAGE", "KUBE-SCHEDULER", "BARE CALLS", "RATIO", "TARGET", "CPU ms/POD", "STALL ms")
    print_table(("BINDS/s", *heads), (row for row, _ in found))
    return int(not all(met for _, met in found))


if __name__ == "__main__":
    sys.exit(main())
