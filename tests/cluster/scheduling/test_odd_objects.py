"""No object that the API server accepts holds up a pod that it does not compete with.

Each object of a watched kind is changed at random, field by field, to values at the edges of what the server
takes. Whatever it refuses is left out.
"""

import asyncio
import contextlib
import copy
import random

import pytest

from moorage.controller.components import all_components
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from moorage.kube.errors import StatusError
from moorage.runtime.runtime import Runtime
from moorage.runtime.settings import Settings
from tests.support.builders import node, pod, quota
from tests.support.cluster import APISERVER_FLAGS, Cluster, installed_control_plane
from tests.support.dra import GATE_FLAGS
from tests.support.odd_objects import EDGES, NAMESPACE, UNSERVED, definitions, examples, sort_of

pytestmark = pytest.mark.lengthy
_OWN_NODE = {
    "nodeSelector": {"kubernetes.io/hostname": "own"},
    "tolerations": [{"key": "own", "operator": "Exists"}],
}
_TRIES = 25


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for step in value if isinstance(value, dict) else range(len(value)):
            yield from leaves(value[step], (*path, step))
    else:
        yield path, value


def mutated(dice, manifest, serial):
    manifest = copy.deepcopy(manifest)
    manifest["metadata"]["name"] += f"-{serial}"
    fixed = (("apiVersion",), ("kind",), ("metadata", "name"), ("metadata", "namespace"))
    candidates = [(path, value) for path, value in leaves(manifest) if path not in fixed]
    for (*parents, last), value in dice.sample(candidates, min(len(candidates), dice.choice((1, 1, 2)))):
        target = manifest
        for step in parents:
            target = target[step]
        target[last] = dice.choice(EDGES[sort_of(value)])
    return manifest


async def store(cluster, manifest):
    stored = await cluster.create(manifest)
    if "status" in manifest:
        with contextlib.suppress(StatusError):
            await cluster.patch(stored, {"status": manifest["status"]}, "status")


def test_there_is_an_example_of_every_kind_that_is_watched():
    runtime = Runtime(None, Settings())
    for component in all_components():
        component(runtime)

    watched = {(kind.api_version, kind.name) for kind in runtime.informers if kind not in UNSERVED}
    assert watched <= {(manifest["apiVersion"], manifest["kind"]) for manifest in examples()}


async def test_no_object_holds_up_a_pod_that_it_does_not_compete_with(odd_cluster):
    cluster = odd_cluster
    dice = random.Random(1)
    await cluster.create(
        node("own", 8, taints=[{"key": "own", "effect": "NoSchedule"}], labels={"pool": "own"})
    )
    first = await cluster.start_controller("burst.allowedProviders=[]")
    for index, example in enumerate(examples()):
        await store(cluster, example)
        for serial in range(_TRIES):
            with contextlib.suppress(StatusError):
                await store(cluster, mutated(dice, example, serial))
        await cluster.create(pod(f"probe-{index}", mib=100, **_OWN_NODE))
        await cluster.bound(f"probe-{index}")
    assert await first.metric("moorage_unreadable_objects") > 0

    first.stop(5)
    second = await cluster.start_controller("burst.allowedProviders=[]")
    await cluster.create(pod("last", mib=100, **_OWN_NODE))
    await cluster.bound("last")
    await asyncio.sleep(2)
    assert await second.metric("moorage_contained_failures_total") == 0


async def test_quantities_of_any_size_stop_nothing(cluster):
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "huge"}}
    claim["spec"] = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1e120"}}}
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "huge"}}]
    await cluster.create(node("a"), node("b"), quota(mib="1e102"), claim)
    await cluster.patch(quota(), {"status": {"hard": {}, "used": {}}}, "status")
    await cluster.create(pod("giant", on="a", memory="1e120"), pod("user", cards=1, volumes=volumes))
    await cluster.start_controller()

    await cluster.create(pod("plain", cards=1, memory="1Gi"))

    assert (await cluster.bound("plain")).spec.node_name == "b"


@pytest.fixture
async def odd_cluster(tmp_path):
    """An API server of its own, since some of these objects can never be deleted."""
    flags = (f"{APISERVER_FLAGS[0]},ResourceQuota", *GATE_FLAGS)
    with contextlib.ExitStack() as stack:
        plane = await asyncio.to_thread(
            stack.enter_context, installed_control_plane(tmp_path / "plane", flags)
        )
        async with connect(Target(plane.kubeconfig)) as client:
            cluster = Cluster(plane, client, tmp_path)
            stack.callback(cluster.stop_processes)
            await cluster.apply(*definitions())
            await cluster.namespace(NAMESPACE)
            yield cluster
    for log in tmp_path.glob("*.log"):
        text = log.read_text()
        assert "Traceback" not in text, text[text.index("Traceback") :][:6000]
