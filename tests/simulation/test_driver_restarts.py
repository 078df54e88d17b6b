"""A DRA driver's slices go while it restarts, and the claims on its devices stay."""

import asyncio

import pytest

from moorage.api import hami
from tests.simulation.devices import allocated_claims, dra_node, start_with, template, user
from tests.simulation.staging import pod, staged
from tests.simulation.store import SLICES
from tests.support.gangs import team


async def unpublish(stage, node, how_many=None):
    """Returns the slices that were deleted."""
    own = [one for one in stage.world.store.items(SLICES).values() if one["spec"]["nodeName"] == node]
    for one in own[:how_many]:
        await stage.delete(one)
    await asyncio.sleep(1)
    return own[:how_many]


@pytest.mark.parametrize("new_leader", [False, True])
@pytest.mark.parametrize("slices_gone", [1, 2])
@staged
async def test_cards_that_are_not_published_still_count_for_their_team(stage, slices_gone, new_leader):
    limited = team("own", "default", limit={"gpus": 2})
    await start_with(stage, dra_node("a", "nvidia-mig=2"), template("two", count=2), limited)
    await stage.create(user("first", "two"))
    await stage.bound("first")
    await unpublish(stage, "a", slices_gone)
    if new_leader:
        await stage.restart()

    await stage.create(dra_node("b", "nvidia=1"), pod("second", cards=1))

    assert (await stage.waiting("second"))["reason"] == "TeamLimitReached"
    await stage.delete(stage.pod("first"))
    assert await stage.bound("second") == "b"


@pytest.mark.parametrize("new_leader", [False, True])
@pytest.mark.parametrize("plugin", [{"cards": 1}, {"allocatable": {hami.GPU: "1"}}], ids=["hami", "stock"])
@staged
async def test_a_plugin_does_not_give_out_a_card_that_a_claim_holds(stage, plugin, new_leader):
    await start_with(stage, dra_node("a", "nvidia=1", **plugin), template("gpu"))
    await stage.create(user("claim", "gpu"))
    await stage.bound("claim")
    await unpublish(stage, "a")
    if new_leader:
        await stage.restart()

    await stage.create(pod("plain", cards=1), pod("no-card"))

    assert await stage.waiting("plain")
    assert await stage.bound("no-card")
    await stage.delete(stage.pod("claim"))
    assert await stage.bound("plain")
    assert allocated_claims(stage) == []


@pytest.mark.slow
@staged
async def test_a_plugins_other_cards_are_given_out_again_once_the_driver_is_back(stage):
    await start_with(stage, dra_node("a", "nvidia=2", cards=2), template("gpu"))
    await stage.create(user("claim", "gpu"))
    await stage.bound("claim")
    slices = await unpublish(stage, "a")
    await stage.restart()
    await stage.create(pod("plain", cards=1))
    assert await stage.waiting("plain")

    await stage.create(*slices)

    assert await stage.bound("plain")
