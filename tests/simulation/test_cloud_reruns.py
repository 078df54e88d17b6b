"""A command is not started twice behind its owner's back, whatever happens to the reply to a create."""

import asyncio

import pytest
from aiohttp import web

from moorage import clock
from moorage.api.v1alpha1.routing import RESTARTABLE
from moorage.sandbox.cloud import problem
from tests.simulation.runpod import on_runpod
from tests.soak.stored import condition
from tests.support.burst import burst_pod, job_pod, pool

pytestmark = pytest.mark.slow

NEAR, FAR = "US-KS-2", "EU-RO-1"


def runs(stage, name):
    return sum(rental.runs(clock.now(), stage.cloud.readings) for rental in stage.cloud.named(name))


def warned(stage):
    found = (event for event in stage.stored("events") if event["reason"] == "OutcomeUnknown")
    return {event["involvedObject"]["name"] for event in found}


@on_runpod()
async def test_after_an_instance_that_ran_unseen_only_a_pod_that_allows_it_is_started_again(stage):
    names = ("once", "on-failure", "restartable", "server")
    for name in names:
        stage.cloud.run_unseen(name)
    await stage.create(
        pool(),
        job_pod("once", "true", gpu="l4"),
        job_pod("on-failure", "true", gpu="l4", restartPolicy="OnFailure"),
        job_pod("restartable", "true", gpu="l4", annotations={RESTARTABLE: "true"}),
        burst_pod("server", gpu="l4"),
    )
    await stage.start()

    for name in ("on-failure", "restartable"):
        (container,) = (await stage.status(name, phase="Succeeded"))["containerStatuses"]
        assert [runs(stage, name) for name in ("once", name)] == [1, 2]
        assert container["restartCount"] == 1
        assert container["lastState"]["terminated"]["reason"] == "OutcomeUnknown"
    await stage.status("server", phase="Running")
    assert "the command may have run" in (await stage.status("once", phase="Failed"))["message"]
    assert condition(stage.pod("once"), "DisruptionTarget")["reason"] == "OutcomeUnknown"
    assert warned(stage) == set(names)


@on_runpod()
async def test_after_three_pods_of_a_job_go_unanswered_the_next_tries_another_offer(stage):
    async def out_of_order_nearby(body):
        if body["dataCenterIds"] == [NEAR]:
            return problem(503, "try later")
        return web.json_response(stage.cloud.rent(body).shown(clock.now()), status=201)

    await stage.create(pool(providers=[{"name": "runpod", "regions": [NEAR, FAR]}]))
    await stage.start()
    for number, phase in enumerate(("Failed", "Failed", "Failed", "Succeeded")):
        name = f"try-{number}"
        stage.cloud.answers[name] = out_of_order_nearby
        await stage.create(job_pod(name, "true", gpu="l4"))
        await stage.status(name, phase=phase)
        await asyncio.sleep(10 * 2**number)  # As a Job waits.


@on_runpod()
async def test_a_job_that_is_found_running_in_the_wrong_region_is_not_started_again(stage):
    async def astray_and_unanswered(body):
        del stage.cloud.answers["job"]
        stage.cloud.rent(body).centre = FAR
        return problem(502, "bad gateway")

    stage.cloud.answers["job"] = astray_and_unanswered
    await stage.create(pool(providers=[{"name": "runpod", "regions": [NEAR]}]))
    await stage.create(job_pod("job", "sleep 100", gpu="l4"))
    await stage.start()

    assert "WrongRegion" in (await stage.status("job", phase="Failed"))["message"]
    assert (runs(stage, "job"), stage.cloud.live) == (1, [])
