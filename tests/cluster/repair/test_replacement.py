from moorage.api.operators.gangs import pod_group_definition
from moorage.sandbox.kubelet import SimulatedKubelet
from tests.soak.run import running
from tests.support.replacements import RACK_NODES, fill_racks, replace_member


async def test_a_gangs_replacement_gets_the_node_that_is_freed_in_its_rack(cluster):
    await cluster.apply(pod_group_definition())
    await fill_racks(cluster, 2)
    await cluster.start_controller("repair.mode=evict")
    await cluster.bound_count(2 * RACK_NODES)

    async with running(SimulatedKubelet(cluster.client).run()):
        freed, taken, _ = await replace_member(cluster, "r1")

    assert taken == freed
    await cluster.waiting("rival-r1")
