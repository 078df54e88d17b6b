"""A claim stays for as long as any of its pods does, so a booking can count on none of them alone."""

import asyncio

import pytest

from moorage import clock
from moorage.api.k8s.pods import PREEMPTIBLE
from tests.simulation.devices import GPU, dra_node, start_with, user
from tests.simulation.staging import staged
from tests.support import dra
from tests.support.gangs import team
from tests.support.promises import commitment

LEAVERS = {
    "borrower": {"labels": {PREEMPTIBLE: "true"}},
    "brief": {"activeDeadlineSeconds": 100},
    "brief and urgent": {"activeDeadlineSeconds": 100, "urgent": True},
}


async def start(stage):
    await stage.world.cluster.namespace("vision")
    shared = dra.claim("shared", dra.request("main", GPU))
    return await start_with(stage, dra_node("a", "nvidia=1"), shared, team("vision", "vision"))


async def is_booked(stage, in_seconds):
    begins = clock.now() + in_seconds
    booking = commitment("booked", 1, team="vision", gpus={"model": "A100"}, start=begins, end=begins + 900)
    await stage.create(booking)
    await asyncio.sleep(2)
    return "acceptedSpec" in (await stage.world.cluster.get(booking))["status"]


@pytest.mark.parametrize("leaver", LEAVERS)
@staged
async def test_a_card_cannot_be_booked_if_one_pod_of_its_claim_will_stay(stage, leaver):
    await start(stage)
    await stage.create(user("leaves", claims=["shared"], **LEAVERS[leaver]))
    await stage.bound("leaves")
    await asyncio.sleep(2)
    await stage.create(user("stays", claims=["shared"]))
    await stage.bound("stays")

    assert not await is_booked(stage, in_seconds=600)


@staged
async def test_a_card_cannot_be_booked_until_a_pod_that_is_no_borrower_has_stopped(stage):
    await start(stage)
    await stage.create(user("leaves", claims=["shared"], **LEAVERS["borrower"]))
    await stage.create(user("slow", claims=["shared"], stops_in=30))
    await stage.bound("leaves")
    await stage.bound("slow")
    await stage.delete(stage.pod("slow"), grace=None)

    assert not await is_booked(stage, in_seconds=0)


@pytest.mark.xfail(strict=True, reason="Placement does not look at the cards of a claim that is allocated.")
@pytest.mark.parametrize("leaver", LEAVERS)
@staged
async def test_a_pod_that_will_stay_does_not_join_a_claim_on_a_booked_card(stage, leaver):
    await start(stage)
    await stage.create(user("leaves", claims=["shared"], **LEAVERS[leaver]))
    await stage.bound("leaves")
    assert await is_booked(stage, in_seconds=600)

    await stage.create(user("stays", claims=["shared"]), user("alike", claims=["shared"], **LEAVERS[leaver]))

    assert await stage.waiting("stays")
    assert await stage.bound("alike")
