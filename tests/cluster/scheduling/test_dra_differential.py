"""Moorage and the real kube-scheduler, each with its twin of the same random worlds.

MOORAGE_DRA_SEEDS=N runs N batches of worlds. MOORAGE_DRA_STAND_IN=1 tests the test: a second profile of
kube-scheduler then takes Moorage's place.
"""

import asyncio
import os
import time
from collections import Counter

import pytest

from moorage.kube.client import connect
from moorage.kube.credentials import Target
from tests.cluster.conftest import check_logs
from tests.support import dra
from tests.support.cluster import APISERVER_FLAGS, Cluster, eventually, in_parallel, installed_control_plane
from tests.support.dra_checker import find_faults
from tests.support.dra_inventory import of_kind, results_of
from tests.support.dra_upstream import ADMITS, REFUSES, excuses
from tests.support.dra_worlds import NAMESPACE, World

BATCHES = range(int(os.environ.get("MOORAGE_DRA_SEEDS", "1")))
STAND_IN = bool(os.environ.get("MOORAGE_DRA_STAND_IN"))
WORLDS = 70
# How long a pod that should fit may still take, once every pod has had a first answer.
PATIENCE_SECONDS = 10


@pytest.fixture
def plane(tmp_path, gates):
    """An API server of the test's own, since starting one is quicker than emptying this one."""
    flags = dra.GATED_APISERVER_FLAGS if gates else APISERVER_FLAGS
    with installed_control_plane(tmp_path / "plane", flags) as started:
        yield started


@pytest.fixture
async def cluster(plane, tmp_path):
    async with connect(Target(plane.kubeconfig)) as client:
        hands = Cluster(plane, client, tmp_path)
        yield hands
        hands.stop_processes()
    check_logs(tmp_path)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("gates", [True, False], ids=["gates-on", "gates-off"])
async def test_both_place_the_same_pods_and_the_checker_accepts_every_allocation(cluster, gates, batch):
    seeds = range(batch * WORLDS, (batch + 1) * WORLDS)
    theirs = [World(seed, f"k{seed}k", "default-scheduler", gates=gates) for seed in seeds]
    ours = [World(seed, f"m{seed}m", "moorage", gates=gates) for seed in seeds]
    await cluster.namespace(NAMESPACE, dra.ADMIN_LABELS)
    await in_parallel(build(cluster, world) for world in theirs + ours)

    # Both start on a finished cluster, so no answer rests on a cache that is behind.
    profiles = [{"schedulerName": name} for name in ("default-scheduler", "moorage")[: 1 + STAND_IN]]
    cluster.start_kube_scheduler(dra.GATE_FLAGS if gates else (), profiles=profiles)
    if not STAND_IN:
        await cluster.start_controller()
    await settle(cluster, theirs + ours)

    outcome = Outcome(await everything(cluster, gates), theirs + ours)
    problems = [outcome.problems(world) for world in theirs + ours]
    excused = [world.seed for world in theirs if outcome.is_placed(world) != bool(world.placements)]
    verdicts = Counter(outcome.is_placed(world) for world in ours)
    print(f"placed {verdicts[True]} of {WORLDS}; kube-scheduler differs from the search on seeds {excused}")
    report = [
        outcome.describe(world, found) for world, found in zip(theirs + ours, problems, strict=True) if found
    ]
    assert not report, "\n".join(report)
    assert min(verdicts[True], verdicts[False]) >= WORLDS // 4
    assert len(excused) <= WORLDS // 4


async def build(cluster, world):
    holders = {}
    for manifest in world.objects:
        if manifest["kind"] == "Pod":
            meta = (await cluster.create(manifest))["metadata"]
            holders[meta["name"]] = [{"resource": "pods", "name": meta["name"], "uid": meta["uid"]}]
    for manifest in world.objects:
        if results_of(manifest):
            status = manifest["status"] | {"reservedFor": holders.get(manifest["metadata"]["name"], [])}
            await dra.create_allocated(cluster, manifest | {"status": status})
        elif manifest["kind"] != "Pod":
            await cluster.create(manifest)
    await cluster.create(world.pod)


async def settle(cluster, worlds):
    """Until each pod is bound or refused."""
    names = {world.pod["metadata"]["name"] for world in worlds}
    awaited = {
        world.pod["metadata"]["name"]
        for world in worlds
        if world.placements and not (is_kube_scheduler(world) and REFUSES in excuses(world))
    }

    async def unbound():
        stopped = [process for process in cluster.processes if not process.running]
        assert not stopped, stopped[0].log.read_text()[-4000:]
        await attach_devices(cluster)
        pods = await cluster.list("v1", "Pod", fieldSelector="spec.nodeName=")
        await asyncio.sleep(0.3)
        return {pod["metadata"]["name"]: pod for pod in pods if pod["metadata"]["name"] in names}

    async def all_answered():
        return all(refusal(pod) for pod in (await unbound()).values())

    await eventually(all_answered, 90)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while awaited & (await unbound()).keys() and time.monotonic() < deadline:
        pass


async def attach_devices(cluster):
    """What a driver's controller does for devices with binding conditions."""
    for claim in await cluster.list(dra.API, "ResourceClaim"):
        waiting = [result for result in results_of(claim) if result.get("bindingConditions")]
        if not waiting or claim["status"].get("devices"):
            continue
        holder = claim["status"].get("reservedFor", [{}])[0].get("name", "none")
        pod = await cluster.get(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": holder, "namespace": NAMESPACE}}
        )
        if pod and pod["spec"].get("nodeName"):
            # It was bound too soon, which is left for the checker to see.
            continue
        met = {"status": "True", "reason": "Attached", "lastTransitionTime": "2030-01-01T00:00:00Z"}
        devices = [
            {field: result[field] for field in ("driver", "pool", "device")}
            | {"conditions": [{"type": name, **met} for name in result["bindingConditions"]]}
            for result in waiting
        ]
        await cluster.patch(claim, {"status": {"devices": devices}}, "status")


async def everything(cluster, gates):
    kinds = [("v1", "Node"), ("v1", "Pod")]
    kinds += [(dra.API, kind) for kind in ("ResourceSlice", "DeviceClass", "ResourceClaim")]
    if gates:
        kinds.append((dra.RULES_API, "DeviceTaintRule"))
    return [item for kind in kinds for item in await cluster.list(*kind)]


def refusal(pod):
    conditions = pod["status"].get("conditions", [])
    return next((each.get("message") for each in conditions if each["type"] == "PodScheduled"), None)


def is_kube_scheduler(world):
    return STAND_IN or world.scheduler != "moorage"


class Outcome:
    def __init__(self, objects, worlds):
        self.pods = {each["metadata"]["name"]: each for each in of_kind(objects, "Pod")}
        self.claims = {each["metadata"]["name"]: each for each in of_kind(objects, "ResourceClaim")}
        predicates = {text: test for world in worlds for text, test in world.predicates.items()}
        self.faults = find_faults(objects, predicates, {name for world in worlds for name in world.given})

    def is_placed(self, world):
        return "nodeName" in self._pod(world)["spec"]

    def problems(self, world):
        """Both must agree with the search, and so with each other, except for kube-scheduler's bugs."""
        excused = excuses(world) if is_kube_scheduler(world) else set()
        faults = [fault for fault in self.faults if world.tag in fault.subject]
        found = [str(fault) for fault in faults if fault.kind not in excused]
        if ADMITS in excused or any(fault.kind in excused - {"copied-tolerations"} for fault in faults):
            # It broke a rule, so it may have placed what does not fit.
            return found
        placements = world.placements
        node = self._pod(world)["spec"].get("nodeName")
        if node and node not in placements:
            return [*found, f"it fits {sorted(placements)}, and was bound to {node}"]
        if REFUSES in excused or not placements:
            return found
        if node is None:
            return [*found, f"it fits {sorted(placements)}, and waits: {refusal(self._pod(world))}"]
        return found + self._skipped_alternative(world, placements[node])

    def _skipped_alternative(self, world, solution):
        """Only the first request is judged. What is left for later ones depends on the devices chosen."""
        best = solution[0][0]["request"] if solution else ""
        if "/" not in best:
            return []
        results = results_of(self.claims[world.new_claims()[0]["metadata"]["name"]])
        chosen = {result["request"] for result in results}
        return [] if best in chosen else [f"{best} fits that node, and {sorted(chosen)} were chosen"]

    def describe(self, world, problems):
        head = f"World({world.seed}, {world.tag!r}, {world.scheduler!r}, gates={world.gates})"
        return "\n  ".join([f"{head} with {sorted(world.features)}", *problems])

    def _pod(self, world):
        return self.pods[world.pod["metadata"]["name"]]
