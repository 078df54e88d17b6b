"""Pods per second with ResourceClaims: Moorage and kube-scheduler, in turn on one API server.

    python -m benchmarks.claims [--nodes 1200] [--pods 2000] [--rounds 3] [--full] [--selective] [--shares]

Each node has 8 devices, shaped like those of NVIDIA's driver, and each pod its own claim for one of them.
The claims and the pods wait before each scheduler starts. The rate runs from the first bind to the last.
Exits 1 if the target is missed.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

import msgspec
import uvloop

from benchmarks.binds import POLICIES, measure, report, start_moorage
from moorage.api.k8s.nodes import Node
from moorage.api.k8s.resource_claims import RESOURCE_CLAIMS
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from moorage.placement.sources.gpu_drivers import HAMI_DRIVER, NVIDIA_DRIVER
from moorage.sandbox.dra_drivers import SIMULATE_DRA, driver_manifests
from tests.support import dra
from tests.support.builders import node
from tests.support.cluster import Cluster, in_parallel, installed_control_plane

TARGET = 2
DEVICES = 8
MODELS = ("NVIDIA-A100", "NVIDIA-H100", "NVIDIA-L40S")


async def add_fleet(cluster, count, driver):
    """Returns the slices."""

    def one(index):
        labels = {"nvidia.com/gpu.product": MODELS[index % len(MODELS)]}
        return node(f"node-{index:04}", 0, labels=labels, annotations={SIMULATE_DRA: f"{driver}={DEVICES}"})

    await cluster.create_many(map(one, range(count)))
    stored = (msgspec.convert(item, Node) for item in await cluster.list("v1", "Node"))
    published = {m["metadata"]["name"]: m for item in stored for m in driver_manifests(item)}
    await cluster.create_many(published.values())
    return [manifest for manifest in published.values() if manifest["kind"] == "ResourceSlice"]


async def fill(cluster, slices, left_free):
    """Allocate all but some devices, which are spread evenly, to claims that no pod uses."""
    everything = [(one["spec"], device) for one in slices for device in one["spec"]["devices"]]
    every = len(everything) / left_free
    free = {int(index * every) for index in range(left_free)}

    def held(index, spec, device):
        result = {
            "request": "main",
            "driver": spec["driver"],
            "pool": spec["nodeName"],
            "device": device["name"],
        }
        allocation = {"devices": {"results": [result]}, "nodeSelector": dra.only_node(spec["nodeName"])}
        claim = dra.claim(f"held-{index}", dra.request("main", spec["driver"]), namespace="kube-public")
        return dra.create_allocated(cluster, claim | {"status": {"allocation": allocation}})

    await in_parallel(held(index, *pair) for index, pair in enumerate(everything) if index not in free)


def claim_of(index, options):
    driver = HAMI_DRIVER if options.shares else NVIDIA_DRIVER
    fields = {"capacity": {"memory": f"{1 + index % 40}Gi", "cores": 10}} if options.shares else {}
    if not options.selective:
        return dra.claim(f"claim-{index}", dra.request("main", driver, **fields))
    model = MODELS[index % len(MODELS)].replace("-", " ")
    selector = f"device.attributes['{driver}'].productName == '{model}'"
    constraints = [{"matchAttribute": "resource.kubernetes.io/pcieRoot"}]
    wanted = dra.request("main", driver, selector, count=2, **fields)
    return dra.claim(f"claim-{index}", wanted, constraints=constraints)


async def start_kube_scheduler(cluster, _):
    return cluster.start_kube_scheduler(dra.GATE_FLAGS)


async def remove_claims(cluster):
    claims = [
        one
        for one in await cluster.list(dra.API, "ResourceClaim")
        if one["metadata"]["namespace"] == "default"
    ]
    await in_parallel(cluster.patch(one, {"metadata": {"finalizers": None}}) for one in claims)
    await cluster.client.call("DELETE", RESOURCE_CLAIMS.path("default"), seconds=300)


async def compare(plane, options):
    sides = [
        ("moorage", "moorage", start_moorage),
        ("kube-scheduler", "default-scheduler", start_kube_scheduler),
        (f"moorage{POLICIES}", "moorage", start_moorage),
    ]
    results = {}
    async with connect(Target(plane.kubeconfig)) as client:
        cluster = Cluster(plane, client, plane.folder)
        slices = await add_fleet(cluster, options.nodes, "hami" if options.shares else "nvidia")
        if options.full:
            await fill(cluster, slices, options.pods)
        claims = [claim_of(index, options) for index in range(options.pods)]
        for _ in range(options.rounds):
            for name, scheduler, start in sides:
                await (cluster.install_policies() if name.endswith(POLICIES) else cluster.remove_admission())
                pods = [
                    dra.pod_with_claims(
                        f"pod-{index}", f"claim-{index}", cpu="1", memory="1Gi", schedulerName=scheduler
                    )
                    for index in range(options.pods)
                ]
                result = await measure(cluster, pods, start, others=claims)
                results.setdefault(name, []).append(result)
                print(f"{name}: {result.rate:.0f} binds/s", file=sys.stderr)
                await remove_claims(cluster)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1200)
    parser.add_argument("--pods", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--full", action="store_true", help="just enough devices are free for the pods")
    parser.add_argument(
        "--selective", action="store_true", help="two devices of one model, under one PCIe root"
    )
    parser.add_argument("--shares", action="store_true", help="consumable capacity, as with HAMi's driver")
    options = parser.parse_args()
    if options.full and (options.selective or options.shares):
        parser.error("--full leaves room only for claims of one whole device")
    with (
        tempfile.TemporaryDirectory() as folder,
        installed_control_plane(Path(folder), dra.GATED_APISERVER_FLAGS) as plane,
    ):
        results = uvloop.run(compare(plane, options))
    report(results)
    rates = {name: median(one.rate for one in rounds) for name, rounds in results.items()}
    for name in ("moorage", f"moorage{POLICIES}"):
        print(f"{name} / kube-scheduler: {rates[name] / rates['kube-scheduler']:.2f} (target {TARGET})")
    return int(rates["moorage"] < TARGET * rates["kube-scheduler"])


if __name__ == "__main__":
    sys.exit(main())
