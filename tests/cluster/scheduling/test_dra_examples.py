"""The guide's examples, through the real webhook, policies and kube-controller-manager."""

from pathlib import Path

import msgspec
import yaml

from moorage.api.k8s.nodes import Node
from moorage.sandbox.dra_drivers import SIMULATE_DRA, driver_manifests
from tests.support import dra
from tests.support.builders import node, pod, stock_node
from tests.support.cluster import eventually

EXAMPLES = Path(__file__).parents[3] / "examples/dra"
NODES_OF_PODS = {
    "trainer": "dra-h200",
    "embedder": "dra-mig",
    "notebook": "dra-hami",
    "worker": "dra-nvlink",
    "plain": "dra-h200",
    "plain-share": "dra-hami",
}


def example(name):
    manifests = list(yaml.safe_load_all((EXAMPLES / f"{name}.yaml").read_text()))
    for manifest in manifests if name != "nodes" else ():
        manifest["metadata"]["namespace"] = "default"
    return manifests


async def test_every_example_runs_on_the_simulated_drivers(gated_cluster):
    cluster = gated_cluster
    cluster.start_controller_manager("resourceclaim-controller", flags=dra.GATE_FLAGS)
    cluster.start_simulated_kubelet()
    await cluster.create(*example("nodes"))
    await cluster.start_with_webhook()

    for name in ("gpus", "mig", "share", "channel", "limits"):
        await cluster.create(*example(name))

    assert {name: (await cluster.bound(name)).spec.node_name for name in NODES_OF_PODS} == NODES_OF_PODS
    _, status, _ = await cluster.moorage("status")
    assert "Cards: 11, 3.37 free (2 whole)" in status
    await cluster.assert_audit_is_clean()


async def test_with_the_gate_off_a_pod_is_told_so_and_runs_on_a_node_with_a_plugin(cluster):
    stored = await cluster.create(node("driver", 0, annotations={SIMULATE_DRA: "hami=1"}))
    await cluster.create(*driver_manifests(msgspec.convert(stored, Node)))
    await cluster.start_controller()

    async def is_told():
        return "DRAExtendedResource is off" in str(await cluster.events("plain"))

    async def no_claim_is_left():
        return not await cluster.list(dra.API, "ResourceClaim")

    await cluster.create(pod("plain", cards=1))
    await eventually(is_told)
    await cluster.waiting("plain", saying="HandoverMismatch")
    await eventually(no_claim_is_left)
    await cluster.create(stock_node("plugin"))

    assert (await cluster.bound("plain")).spec.node_name == "plugin"
