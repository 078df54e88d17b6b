"""A claim stays for as long as any of its pods does, so nobody can count on one of them alone."""

import asyncio

import pytest

from moorage import clock
from moorage.api.k8s.pods import PREEMPTIBLE
from tests.simulation.devices import GPU, dra_node, start_with, template, user
from tests.simulation.staging import staged
from tests.soak.stored import node_of
from tests.support import dra
from tests.support.gangs import disruption_budget, team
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


SHARED = dra.claim("shared", dra.request("main", GPU))


@staged
async def test_the_replacement_of_a_victim_does_not_keep_its_claim_alive(stage):
    await start_with(stage, dra_node("a", "nvidia=1"), template("gpu"), SHARED)
    await stage.create(user("victim", claims=["shared"], stops_in=5))
    await stage.bound("victim")

    await stage.create(user("urgent", "gpu", urgent=True))
    await stage.until(lambda: stage.evicted)
    await stage.create(user("replacement", claims=["shared"]))

    assert await stage.bound("urgent")
    assert stage.evicted == {"victim"}
    await stage.delete(stage.pod("urgent"))
    await stage.until(lambda: node_of(stage.pod("replacement")), seconds=10)


@staged
async def test_urgent_pods_that_share_a_claim_evict_for_it_once(stage):
    await start_with(stage, *(dra_node(name, "nvidia=1") for name in "abc"), template("gpu"), SHARED)
    await stage.create(*(user(f"low-{index}", "gpu", stops_in=10) for index in range(3)))
    await stage.bound("low-2")

    await stage.create(*(user(name, claims=["shared"], urgent=True) for name in "pqr"))

    await stage.until(lambda: all(node_of(stage.pod(name)) for name in "pqr"), seconds=30)
    assert len(stage.evicted) == 1


@staged
async def test_no_pod_of_a_claim_is_evicted_if_another_of_them_cannot_be(stage):
    await start_with(stage, dra_node("a", "nvidia=1"), template("gpu"), SHARED)
    await stage.create(user("older", claims=["shared"]))
    await stage.bound("older")
    await asyncio.sleep(3)
    budget = disruption_budget("guard", {"app": "guarded"})
    budget["spec"] = {"minAvailable": 1, "selector": budget["spec"]["selector"]}
    await stage.create(user("guarded", claims=["shared"], labels={"app": "guarded"}), budget)
    await asyncio.sleep(3)

    await stage.create(user("urgent", "gpu", urgent=True))

    assert await stage.waiting("urgent")
    assert stage.evicted == set()


@staged
async def test_a_preemptor_does_not_count_on_the_devices_of_a_claim_that_it_uses_itself(stage):
    await start_with(stage, dra_node("a", "nvidia=1"), template("gpu"), SHARED)
    await stage.create(user("low", claims=["shared"]))
    await stage.bound("low")

    await stage.create(user("urgent", "gpu", claims=["shared"], urgent=True))

    assert await stage.waiting("urgent")
    assert stage.evicted == set()


@staged
async def test_a_pod_that_is_not_preemptible_joins_a_claim_only_inside_its_quota(stage):
    guaranteed = {"labels": {PREEMPTIBLE: "false"}}
    own = team("own", "default", quota={"gpus": 1})
    await start_with(stage, dra_node("a", "nvidia=2"), template("gpu"), SHARED, own)
    await stage.create(user("inside", "gpu", **guaranteed), user("borrower", claims=["shared"]))
    await stage.bound("borrower")
    await stage.bound("inside")

    await stage.create(user("joiner", claims=["shared"], **guaranteed))

    assert (await stage.waiting("joiner"))["reason"] == "TeamQuotaReached"


@staged
async def test_a_teams_next_pod_joins_a_claim_that_is_inside_its_booking(stage):
    leader = await start_with(stage, dra_node("a", "nvidia=1"), SHARED, team("own", "default"))
    await stage.create(commitment("booked", 1, team="own", gpus={"model": "A100"}))
    await stage.until(lambda: leader.runtime.ledger.slot_groups)
    await stage.create(user("old", claims=["shared"]))
    await stage.bound("old")

    await stage.create(user("new", claims=["shared"]))

    assert await stage.bound("new")
