"""The table that Moorage's CEL is tested with, put to the real kube-scheduler."""

import re

from moorage.api.k8s.pods import PODS
from moorage.api.meta import find_condition
from tests.support import dra
from tests.support.builders import node
from tests.support.cluster import eventually
from tests.support.selector_cases import ATTRIBUTES, CAPACITY, CASES, DRIVER

# The field needs a gate, and Kubernetes 1.34 can put no bound on the cost of the function.
NOT_ADMITTED = re.compile(r"allowMultipleAllocations|\.join\(")


def verdict(pod):
    if pod.spec.node_name:
        return True
    condition = find_condition(pod.status.conditions, "PodScheduled")
    if condition is None:
        return None
    return "error" if "CEL runtime error" in condition.message else False


async def test_kube_scheduler_gives_each_selector_the_result_in_the_table(cluster):
    cases = {text: result for text, result in CASES.items() if not NOT_ADMITTED.search(text)}
    names = {f"case-{index}": text for index, text in enumerate(cases)}
    await cluster.namespace("selectors", dra.ADMIN_LABELS)
    await cluster.create(
        node("node", 0, allocatable={"pods": "500"}),
        dra.resource_slice("one", DRIVER, [dra.device("gpu", ATTRIBUTES, CAPACITY)], nodeName="node"),
        dra.device_class("any"),
    )
    # With admin access, all the claims can have the one device.
    await cluster.create_many(
        dra.claim(name, dra.request("gpu", "any", text, adminAccess=True), namespace="selectors")
        for name, text in names.items()
    )
    await cluster.create_many(
        dra.pod_with_claims(name, name, namespace="selectors", schedulerName="default-scheduler")
        for name in names
    )
    cluster.start_kube_scheduler()

    async def verdicts():
        found = {names[pod.metadata.name]: verdict(pod) for pod in await cluster.client.list(PODS)}
        return None if None in found.values() else found

    expected = {text: result if isinstance(result, bool) else "error" for text, result in cases.items()}
    assert await eventually(verdicts) == expected
