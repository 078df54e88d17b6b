"""A gang loses a member to a failed card on a real API server, while other pods wait for any room."""

import time

from moorage.api.k8s.pods import PODS
from moorage.api.operators.closeness import REQUIRED
from moorage.sandbox.agent import SIMULATE_XID
from tests.support.builders import node, pod
from tests.support.cluster import eventually
from tests.support.gangs import members, pod_group

RACK_NODES = 4


async def fill_racks(cluster, racks):
    """In each rack, a gang has all nodes but one, which a plain pod has."""
    for rack in (f"r{index}" for index in range(racks)):
        await cluster.create_many(node(f"{rack}-{n}", 8, labels={"rack": rack}) for n in range(RACK_NODES))
        await cluster.create(pod_group(rack, RACK_NODES - 1, annotations={REQUIRED: "rack"}))
        here = {"cards": 8, "nodeSelector": {"rack": rack}}
        await cluster.create_many([*members(rack, RACK_NODES - 1, **here), pod(f"plain-{rack}", **here)])


async def replace_member(cluster, rack):
    """Returns the node that was freed, the replacement's, and the seconds from its creation to its bind."""
    (member,) = members(rack, 1)
    failing = (await cluster.bound(f"{rack}-0")).spec.node_name
    await cluster.patch(node(failing), {"metadata": {"annotations": {SIMULATE_XID: f"GPU-{failing}-0:95"}}})

    async def is_evicted():
        return await cluster.client.get(PODS, member["metadata"]["name"], "default") is None

    await eventually(is_evicted)
    freed = (await cluster.bound(f"plain-{rack}")).spec.node_name
    await cluster.delete(pod(f"plain-{rack}"))
    await cluster.create(pod(f"rival-{rack}", cards=8))
    await cluster.waiting(f"rival-{rack}")

    began = time.monotonic()
    await cluster.create(*members(rack, 1, first=RACK_NODES, cards=8))
    bound = await cluster.bound(f"{rack}-{RACK_NODES}")
    return freed, bound.spec.node_name, time.monotonic() - began
