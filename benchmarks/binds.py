"""Binds per second: Moorage, kube-scheduler and bare Binding calls, in turn on one API server.

    python -m benchmarks.binds [--nodes 1200] [--pods 3000] [--rounds 3] [--hopeless 0] [--stock] [--history]

The pods wait before each scheduler starts. The rate runs from the first bind to the last, as seen by a watch.
kube-scheduler cannot share a card, so it gets the same pods and nodes but has only `nvidia.com/gpu` to count.
Exits 1 if the target is missed.
"""

import argparse
import asyncio
import contextlib
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil
import uvloop

from benchmarks.workloads import fleet, waiting
from moorage import install
from moorage.api import hami
from moorage.api.k8s.pods import PODS
from moorage.api.meta import Kind, Object
from moorage.cli.output import print_table
from moorage.history.settings import URL_VARIABLE
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from moorage.kube.informer import Informer
from moorage.kube.lease import LEASES
from moorage.runtime.settings import Settings
from tests.support.builders import pod
from tests.support.cluster import Cluster, eventually, in_parallel, installed_control_plane

TARGET = 2.5
POLICIES = ", policies on"
HISTORY = "history.enabled=true"
EVENTS = Kind("v1", "Event", "events", Object, namespaced=True)
BOUND = Kind("v1", "Pod", "pods", Object, namespaced=True)


@dataclass
class Result:
    rate: float
    cpu_ms: float = 0
    """The scheduler's CPU per pod, from the first bind until the last Event."""
    events_seconds: float = 0
    """From the first bind."""
    first_seconds: float = 0
    """From starting the scheduler to its first bind."""
    then: object = None


def workload(count, scheduler, *, stock=False):
    return waiting("plain", count, 0, schedulerName=scheduler, **({"mib": None} if stock else {}))


def hopeless(count):
    """Pods that fit nowhere, no two alike."""
    return [pod(f"hopeless-{i}", mib=30000 + i) for i in range(count)]


async def start_moorage(cluster, pods):
    return await cluster.start_controller(wait=False)


async def start_moorage_with_history(cluster, pods):
    await cluster.apply(
        *(
            m
            for m in install.manifests(Settings(overrides=[HISTORY]))
            if m["metadata"]["name"] == "moorage-history"
        )
    )
    url = f"sqlite:///{tempfile.mkdtemp(dir=cluster.logs)}/history.db"
    return await cluster.start_controller(HISTORY, env={URL_VARIABLE: url}, wait=False)


async def start_kube_scheduler(cluster, pods):
    fit = {"name": "NodeResourcesFit", "args": {"ignoredResources": [hami.GPU_MEMORY]}}
    return cluster.start_kube_scheduler(
        profiles=[{"schedulerName": "default-scheduler", "pluginConfig": [fit]}]
    )


async def bind_bare(cluster, pods):
    nodes = [item["metadata"]["name"] for item in await cluster.list("v1", "Node")]

    def bind(index, name):
        body = {"metadata": {"name": name}, "target": {"name": nodes[index % len(nodes)]}}
        return cluster.client.call("POST", PODS.path("default", name, "binding"), body)

    await in_parallel((bind(i, manifest["metadata"]["name"]) for i, manifest in enumerate(pods)), 48)


def arrivals(cluster, kind, selector, namespace="default"):
    """The times at which objects come to match the selector, and the informer that has to run for that."""
    informer = Informer(cluster.client, kind, namespace=namespace, params={"fieldSelector": selector})
    times = []
    informer.subscribe(lambda old, new: old or times.append(time.monotonic()))
    return informer, times


async def measure(cluster, pods, start, *, others=(), then=None, beside=contextlib.nullcontext):
    """`start` begins the binding, and returns the scheduler's process if there is one.

    `then` is awaited with that process once all is bound, and its result is kept. `beside` is a context
    for what goes on meanwhile.
    """
    await cluster.create_many([*others, *pods])
    in_default = all(manifest["metadata"]["namespace"] == "default" for manifest in pods)
    watched = "default" if in_default else ""
    bound, binds = arrivals(cluster, BOUND, "spec.nodeName!=", watched)
    written, events = arrivals(cluster, EVENTS, "reason=Scheduled", watched)
    await bound.load()
    await written.load()
    # The pods that run already are no binds.
    binds.clear()
    events.clear()
    watches = [asyncio.create_task(informer.run()) for informer in (bound, written)]
    await asyncio.sleep(2)
    began = time.monotonic()
    process = await start(cluster, pods)

    def cpu_seconds():
        return sum(psutil.Process(process.pid).cpu_times()[:2]) if process else 0

    async with beside():
        await eventually(lambda: binds, 120)
        cpu_before = cpu_seconds()
        await eventually(lambda: len(binds) >= len(pods), 600)
    result = Result((len(pods) - 1) / (binds[-1] - binds[0]))
    if process:
        await eventually(lambda: len(events) >= len(pods), 600)
        result.cpu_ms, result.events_seconds = (
            1000 * (cpu_seconds() - cpu_before) / len(pods),
            events[-1] - binds[0],
        )
        result.first_seconds = binds[0] - began
    for watch in watches:
        watch.cancel()
    if process:
        result.then = await then(process) if then else None
        process.stop(0)
    if start is start_moorage:
        await cluster.assert_audit_is_clean()
    if not in_default:
        await in_parallel(cluster.delete(manifest) for manifest in pods)
    for kind, namespace in ((PODS, "default"), (EVENTS, "default"), (LEASES, "moorage-system")):
        await cluster.client.call("DELETE", kind.path(namespace), {"gracePeriodSeconds": 0}, seconds=300)
    return result


def report(results):
    print_table(
        ("", "BINDS/s", "EACH ROUND", "CPU ms/POD", "LAST EVENT s"),
        (
            (
                name,
                f"{median(r.rate for r in rounds):.0f}",
                " ".join(f"{r.rate:.0f}" for r in rounds),
                f"{median(r.cpu_ms for r in rounds):.2f}" if rounds[0].cpu_ms else "-",
                f"{median(r.events_seconds for r in rounds):.1f}" if rounds[0].cpu_ms else "-",
            )
            for name, rounds in results.items()
        ),
    )


async def compare(plane, options):
    results, stock = {}, options.stock
    sides = [
        ("moorage", "moorage", start_moorage, ()),
        ("kube-scheduler", "default-scheduler", start_kube_scheduler, ()),
    ]
    sides.append(("bare Bindings", "nobody", bind_bare, ()))
    sides.append((f"moorage{POLICIES}", "moorage", start_moorage, ()))
    sides.append((f"bare Bindings{POLICIES}", "nobody", bind_bare, ()))
    if options.history:
        sides.append(("moorage, history on", "moorage", start_moorage_with_history, ()))
    if options.hopeless:
        sides.append(
            (
                f"moorage behind {options.hopeless} hopeless",
                "moorage",
                start_moorage,
                hopeless(options.hopeless),
            )
        )
    async with connect(Target(plane.kubeconfig)) as client:
        cluster = Cluster(plane, client, plane.folder)
        await cluster.create_many(fleet(options.nodes, stock=stock))
        for _ in range(options.rounds):
            for name, scheduler, start, others in sides:
                await (cluster.install_policies() if name.endswith(POLICIES) else cluster.remove_admission())
                result = await measure(
                    cluster, workload(options.pods, scheduler, stock=stock), start, others=others
                )
                results.setdefault(name, []).append(result)
                print(f"{name}: {result.rate:.0f} binds/s", file=sys.stderr)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1200)
    parser.add_argument("--pods", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--hopeless", type=int, default=0, help="also run behind this many pods that cannot fit"
    )
    parser.add_argument(
        "--stock", action="store_true", help="whole cards on nodes with NVIDIA's stock plugin"
    )
    parser.add_argument("--history", action="store_true", help="also run with history on, in SQLite")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, installed_control_plane(Path(folder)) as plane:
        results = uvloop.run(compare(plane, options))
    report(results)
    ratio = median(r.rate for r in results["moorage"]) / median(r.rate for r in results["kube-scheduler"])
    print(f"moorage / kube-scheduler: {ratio:.2f} (target {TARGET})")
    return int(ratio < TARGET)


if __name__ == "__main__":
    sys.exit(main())
