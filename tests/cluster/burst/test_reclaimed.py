from moorage.api.k8s.pods import PODS
from tests.support.builders import node, pod
from tests.support.burst import burst_pod, pool
from tests.support.cluster import eventually
from tests.support.gangs import owed


async def test_work_that_is_reclaimed_comes_back_in_the_cloud_if_it_opted_in(cluster, burst):
    await cluster.namespace("blue")
    await cluster.create(node("a"), pool(burstAfter="1s"), owed("blue", 1), burst_pod("borrower"))
    await burst.start()
    assert (await cluster.bound("borrower")).spec.node_name == "a"

    async def is_evicted():
        return (await cluster.client.get(PODS, "borrower", "default")).terminating

    await cluster.create(pod("owner", namespace="blue", cards=1))
    await eventually(is_evicted)
    await cluster.create(burst_pod("replacement"))
    await cluster.delete(pod("borrower"))

    assert (await cluster.bound("owner", "blue")).spec.node_name == "a"
    assert (await cluster.bound("replacement")).spec.node_name == "moorage-cloud"
