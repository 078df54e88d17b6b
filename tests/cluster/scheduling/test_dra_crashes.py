"""A leader that is killed or frozen at each write for a claim, with the real fence and controllers."""

import asyncio
import itertools
import os
import re
import signal

import msgspec
import pytest

from moorage.api.k8s.nodes import Node
from moorage.api.k8s.pods import PODS
from moorage.sandbox.dra_drivers import SIMULATE_DRA, driver_manifests
from tests.support import dra
from tests.support.builders import node, pod
from tests.support.cluster import eventually
from tests.support.dra_checker import find_faults
from tests.support.proxy import fault_proxy

GPU = "gpu.nvidia.com"
SHORT = "leader.leaseSeconds=3"
WRITES = {
    "finalizer": ("PATCH", r"/resourceclaims/[^/]+$"),
    "create": ("POST", r"/resourceclaims$"),
    "naming": ("PATCH", r"/pods/[^/]+/status$"),
    "allocation": ("PATCH", r"/resourceclaims/[^/]+/status$"),
    "binding": ("POST", r"/binding$"),
}
STEPS = [
    *(("template", write) for write in ("finalizer", "allocation", "binding")),
    *(("limits", write) for write in ("create", "naming", "allocation", "binding")),
]
# A write has either landed with no answer, or is still on its way and arrives after the takeover.
NAMES = [f"{sort}-{write}-{fate}" for (sort, write), fate in itertools.product(STEPS, ("landed", "late"))]
KINDS = (
    ("v1", "Node"),
    ("v1", "Pod"),
    *((dra.API, kind) for kind in ("ResourceSlice", "DeviceClass", "ResourceClaim")),
)


class Trap:
    """Stops each pod at the write that its name says."""

    def __init__(self, proxy):
        self.caught = set()
        self.late_answers = {}
        self.let_go = asyncio.Event()
        self._proxy = proxy

    async def __call__(self, request, body):
        name = next((name for name in NAMES if name in request.path or name.encode() in body), None)
        if name is None or self.let_go.is_set():
            return None
        _, write, fate = name.split("-")
        method, path = WRITES[write]
        if request.method != method or not re.search(path, request.path):
            return None
        if fate == "landed":
            await self._proxy.forward(request, body)
        self.caught.add(name)
        await self.let_go.wait()
        if fate == "late":
            self.late_answers[name] = await self._proxy.forward(request, body)
        return self._proxy.hang_up(request)


async def add_node(cluster):
    stored = await cluster.create(node("a", 0, annotations={SIMULATE_DRA: f"nvidia={len(NAMES)}"}))
    device_class, published = driver_manifests(msgspec.convert(stored, Node))
    await cluster.create(device_class, published, dra.claim_template("gpu", dra.request("main", GPU)))
    return {device_class["spec"]["selectors"][0]["cel"]["expression"]: lambda _: True}


async def faults(cluster, predicates):
    objects = [one for api_version, kind in KINDS for one in await cluster.list(api_version, kind)]
    return find_faults(objects, predicates)


async def until_sound(cluster, predicates):
    """A late create is cleared away a moment after it lands. No device may be held twice even then."""

    async def is_sound():
        found = await faults(cluster, predicates)
        assert not [fault for fault in found if fault.subject.startswith(GPU)]
        return not found

    await eventually(is_sound)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_no_device_is_allocated_twice_and_no_claim_is_left_held(gated_cluster, stop):
    cluster = gated_cluster
    first_in_line = {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": "first"},
    }
    await cluster.apply(first_in_line | {"value": 1000, "preemptionPolicy": "Never"})
    cluster.start_controller_manager(
        "resourceclaim-controller", "garbage-collector-controller", flags=dra.GATE_FLAGS
    )
    predicates = await add_node(cluster)
    await cluster.install_policies()
    pods = [
        dra.pod_with_claims(name, templates=["gpu"]) if name.startswith("template") else pod(name, cards=1)
        for name in NAMES
    ]
    rivals = [
        dra.pod_with_claims(f"rival-{index}", templates=["gpu"], priorityClassName="first")
        for index in range(len(NAMES))
    ]

    async def has_claims(count):
        return len(await cluster.list(dra.API, "ResourceClaim")) >= count

    async with fault_proxy(cluster.plane) as proxy:
        proxy.intercept = trap = Trap(proxy)
        await cluster.create(*pods)
        await eventually(lambda: has_claims(sum(name.startswith("template") for name in NAMES)))
        leader = await cluster.start_controller(SHORT, server=proxy.url)
        await eventually(lambda: trap.caught == set(NAMES))
        os.kill(leader.pid, stop)

        # The next leader gives every device that it takes to be free to another pod.
        await cluster.create(*rivals)
        await cluster.start_controller(SHORT)
        bound = {one.metadata.name for one in await cluster.bound_count(len(NAMES))}
        assert bound & set(NAMES) == {"template-binding-landed", "limits-binding-landed"}

        trap.let_go.set()
        await eventually(lambda: len(trap.late_answers) == len(STEPS))
        if stop is signal.SIGSTOP:
            os.kill(leader.pid, signal.SIGCONT)
        await eventually(lambda: not leader.running)

    # Its claim had not changed meanwhile, so nothing but the fence could stop this one.
    assert b"current leader" in trap.late_answers["template-allocation-late"].body
    await until_sound(cluster, predicates)

    for rival in rivals:
        await cluster.delete(rival)
    for name in NAMES:
        await cluster.bound(name)
    await until_sound(cluster, predicates)
    await cluster.assert_audit_is_clean()

    async def no_claim_is_left():
        return not await cluster.list(dra.API, "ResourceClaim")

    await cluster.client.call("DELETE", PODS.path("default"), {"gracePeriodSeconds": 0})
    await eventually(no_claim_is_left)
