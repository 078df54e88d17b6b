"""An indexed Job on real kubelets. Each member serves a page, and ends once it has fetched all of them."""

import asyncio

import pytest

from moorage.api.k8s.jobs import JOBS
from moorage.api.k8s.pods import PODS
from moorage.api.operators.owners import GANG
from tests.support.builders import container, pod
from tests.support.cluster import eventually
from tests.support.nvml import StubNvml, a10s
from tests.support.workloads import INDEX, job

SIZE = 3
# There is no DNS, so the test writes the members' addresses into an annotation, which the kubelet mounts.
MEMBER = f"""
mkdir /tmp/www; echo ok >/tmp/www/$JOB_COMPLETION_INDEX; httpd -p 8000 -h /tmp/www
until [ -s /about/peers ]; do sleep 0.2; done
index=0
for peer in $(cat /about/peers); do wget -q -O- http://$peer:8000/$index || exit 1; index=$((index + 1)); done
[ $index = {SIZE} ] && sleep 5
"""


@pytest.mark.timeout(600)
async def test_a_job_starts_whole_and_finishes_after_a_member_is_killed(lab, tmp_path):
    nvmls = [StubNvml(tmp_path / name, a10s(count)) for name, count in (("x", 2), ("y", 1))]
    lab.start_controller_manager("job-controller")
    nodes, _ = await asyncio.gather(
        lab.add_nodes("x", "y", lent=[nvml.folder for nvml in nvmls]),
        lab.start_with_webhook("scheduling.gangsFromOwners=true"),
    )
    await lab.start_agent(nodes[0], nvmls[0])
    peers = {"path": "peers", "fieldRef": {"fieldPath": "metadata.annotations['peers']"}}
    main = container(
        cards=1, command=["sh", "-c", MEMBER], volumeMounts=[{"name": "about", "mountPath": "/about"}]
    )
    spec = {"containers": [main], "volumes": [{"name": "about", "downwardAPI": {"items": [peers]}}]}
    await lab.create(
        job(
            "ring",
            SIZE,
            {GANG: "true"},
            schedulerName="default-scheduler",
            terminationGracePeriodSeconds=0,
            **spec,
        )
    )

    async def all_that(test):
        pods = [one for one in await lab.client.list(PODS, "default") if not (one.terminating or one.ended)]
        found = sorted(filter(test, pods), key=lambda one: one.metadata.labels[INDEX])
        return found if len(found) == SIZE else None

    for member in await eventually(lambda: all_that(lambda one: one.status.conditions)):
        await lab.waiting(member.metadata.name, saying="needs 3 members at once")
    await lab.start_agent(nodes[1], nvmls[1])
    running = await eventually(lambda: all_that(lambda one: one.status.phase == "Running"), 120)

    await lab.delete(pod(running[1].metadata.name))
    running = await eventually(
        lambda: all_that(lambda one: one.status.phase == "Running" and one.status.pod_ip), 120
    )
    notes = {"metadata": {"annotations": {"peers": " ".join(one.status.pod_ip for one in running)}}}
    await asyncio.gather(*(lab.patch(pod(one.metadata.name), notes) for one in running))

    async def has_finished():
        stored = await lab.client.get(JOBS, "ring", "default")
        return stored if stored.finished else None

    finished = await eventually(has_finished, 120)
    assert (finished.succeeded, finished.status.failed) == (True, 1)
    await lab.assert_audit_is_clean()
