"""Allocation on Alibaba's traces when every share is a ResourceClaim for consumable capacity.

    python -m benchmarks.claim_packing [--seeds 3] [--trace T]...

Beside it are the same arrivals asking by annotations, and the same claims given the first node and the first
devices that fit. Exits 1 if the target is missed.
"""

import argparse
import functools
import sys
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean

import msgspec
from msgspec.structs import replace

from benchmarks.packing import OPENB, inputs
from moorage.api.k8s.devices import DeviceClass, ResourceSlice
from moorage.api.k8s.nodes import Node
from moorage.api.k8s.pods import Pod
from moorage.api.k8s.resource_claims import ResourceClaim
from moorage.api.meta import ObjectMeta
from moorage.cli.output import print_table
from moorage.ledger.claims import Owner
from moorage.ledger.ledger import Ledger
from moorage.placement.devices.reader import DeviceReader
from moorage.placement.engine.engine import Engine
from moorage.placement.framework.cycle_state import Listers
from moorage.placement.listers.devices import Devices
from moorage.placement.model.placement import Placement
from moorage.placement.sources.card_requests import GpuDefaults
from moorage.placement.sources.device_pools import device_pool
from moorage.placement.sources.gpu_drivers import HAMI_DRIVER
from moorage.placement.sources.nodes import node_host
from moorage.simulator.replay import Run, capacity_milli, sample
from moorage.simulator.trace import MILLI
from tests.support import dra

MOST_POINTS_LOST = 0.3
LOADS = (100, 130)


def with_driver(host):
    """The trace counts a card in thousandths, so each has that many MiB."""
    memory = {"value": f"{MILLI}Mi", "requestPolicy": {"validRange": {"min": "1Mi", "step": "1Mi"}}}
    devices = [
        dra.device(
            f"gpu-{card.index}",
            {"uuid": f"GPU-{host.name}-{card.index}", "productName": card.model},
            {"memory": memory},
            allowMultipleAllocations=True,
        )
        for card in host.cards
    ]
    published = dra.resource_slice(host.name, HAMI_DRIVER, devices, nodeName=host.name)
    pool = device_pool([msgspec.convert(published, ResourceSlice)])
    made = node_host(Node(ObjectMeta(host.name)), (pool,))
    return replace(made, resources=made.resources | host.resources)


def as_claim(request, reader, claims):
    """The request of a pod whose claim asks for the same, as the scheduler reads it."""
    if not request.card_requests:
        return request
    (wanted,) = request.card_requests
    models = list(request.rules.models.exact)
    selectors = [f"device.attributes['{HAMI_DRIVER}'].productName in {models}"] if models else []
    capacity = {"memory": f"{wanted.memory_mib}Mi"}
    claim = dra.claim("own", dra.request("gpu", "gpu", *selectors, count=wanted.count, capacity=capacity))
    claim["metadata"]["ownerReferences"] = [{"apiVersion": "v1", "kind": "Pod", "name": "pod", "uid": ""}]
    claims["default/own"] = msgspec.json.decode(msgspec.json.encode(claim), type=ResourceClaim)
    status = {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "own"}]}
    pod = msgspec.convert(dra.pod_with_claims("pod", templates=["gpu"]) | {"status": status}, Pod)
    return replace(reader.request(pod, GpuDefaults()), resources=request.resources, pod_info=None)


def by_moorage(hosts, arrivals, *, by_claims):
    """Whether each arrival is placed."""
    claims = {}
    ledger, engine = Ledger(), Engine(Listers(devices=Devices(claims)))
    devices = engine.listers.devices
    devices.set_class(
        "gpu", msgspec.convert(dra.device_class("gpu", f"device.driver == '{HAMI_DRIVER}'"), DeviceClass)
    )
    for host in hosts:
        ledger.put_host(with_driver(host) if by_claims else host)
    reader = DeviceReader(ledger, engine.listers.columns, devices)
    read = functools.cache(lambda request: as_claim(request, reader, claims))
    for index, arrival in enumerate(arrivals):
        request = read(arrival.request) if by_claims else arrival.request
        engine.listers.packer.observe(request)
        outcome = engine.place(ledger, request)
        if isinstance(outcome, Placement):
            ledger.put(outcome.claim(str(index), Owner("Pod", "", arrival.name)))
        yield isinstance(outcome, Placement)


def by_first_fit(hosts, arrivals):
    """kube-scheduler takes the first devices that fit a node. Its choice among nodes is not imitated."""
    free = [(dict(host.resources), [MILLI] * len(host.cards), host.cards[0].model) for host in hosts]
    for arrival in arrivals:
        yield any(take(arrival.request, *room) for room in free)


def take(request, resources, cards, model):
    if any(resources.get(name, 0) < amount for name, amount in request.resources):
        return False
    for wanted in request.card_requests:
        roomy = [index for index, left in enumerate(cards) if left >= wanted.memory_mib]
        if len(roomy) < wanted.count or model not in (request.rules.models.exact or (model,)):
            return False
        for index in roomy[: wanted.count]:
            cards[index] -= wanted.memory_mib
    for name, amount in request.resources:
        resources[name] -= amount
    return True


WAYS = {
    "annotations": functools.partial(by_moorage, by_claims=False),
    "claims": functools.partial(by_moorage, by_claims=True),
    "first fit": by_first_fit,
}


def one_run(trace, way, seed):
    hosts, arrivals = sample(*inputs(trace), max(LOADS) / 100, seed)
    capacity = capacity_milli(hosts)
    run = Run(arrivals)
    arrived = allocated = 0
    for arrival, is_placed in zip(arrivals, WAYS[way](hosts, arrivals), strict=True):
        arrived += arrival.gpu_milli
        allocated += arrival.gpu_milli * is_placed
        run.curve.append((100 * arrived / capacity, 100 * allocated / capacity))
    levels = run.by_load()
    return [levels[load] for load in LOADS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trace", action="append")
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    if not OPENB.is_dir():
        print(f"Skipped: {OPENB} does not exist. Set MOORAGE_DATA.")
        return 0
    traces = options.trace or sorted(
        path.stem.rpartition("_")[2] for path in OPENB.glob("openb_pod_list_*.csv")
    )
    rows, gaps = [], []
    with ProcessPoolExecutor(options.workers) as pool:
        for trace in traces:
            print(trace, file=sys.stderr)
            means = {}
            for way in WAYS:
                runs = pool.map(functools.partial(one_run, trace, way), range(options.seeds))
                means[way] = [fmean(values) for values in zip(*runs, strict=True)]
            gaps += [
                ours - theirs for ours, theirs in zip(means["claims"], means["annotations"], strict=True)
            ]
            rows.append((trace, *(" / ".join(f"{level:.2f}" for level in means[way]) for way in WAYS)))
    print_table(("TRACE", *(f"{way.upper()} AT 100% / 130%" for way in WAYS)), rows)
    print(f"claims against annotations: {min(gaps):+.2f} at worst (target -{MOST_POINTS_LOST} or more)")
    return int(min(gaps) < -MOST_POINTS_LOST)


if __name__ == "__main__":
    sys.exit(main())
