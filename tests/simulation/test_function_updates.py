"""Edits to a Function, through the real controllers. An image called `bad...` can never be pulled."""

import asyncio
import functools
import random

import msgspec
import pytest

from moorage.api.meta import find_condition
from moorage.api.v1alpha1.functions import FUNCTIONS, VERSIONS, Function, FunctionVersion
from moorage.functions.commands import history
from moorage.functions.decisions.traffic import call_shares
from moorage.sandbox.kubelet import WAITING
from tests.simulation.staging import run_staged, staged
from tests.support.builders import node
from tests.support.functions import function

WHOLE_CARD = {"nvidia.com/gpu": 1}


class Author:
    def __init__(self, stage):
        self.stage, self.client = stage, stage.world.cluster.client
        stage.world.traps.append(self._spoil)

    async def _spoil(self, _, request):
        body = request.body
        if (
            isinstance(body, dict)
            and body.get("kind") == "Pod"
            and "bad" in body["spec"]["containers"][0]["image"]
        ):
            body["metadata"]["annotations"][WAITING] = "ImagePullBackOff"

    async def begin(self, cards, **spec):
        await self.stage.create(node("a", cards=cards))
        await self.stage.start()
        await self.stage.create(function("f", image="good-0", resources=WHOLE_CARD, **spec))
        await asyncio.sleep(5)

    async def edit(self, seconds, **spec):
        await self.stage.patch(function("f"), {"spec": spec})
        await asyncio.sleep(seconds)

    async def takers(self):
        """The image of each version that gets calls, and how many ready instances it has."""
        (owner,) = await self.client.list(FUNCTIONS)
        versions, _ = call_shares(owner, await self.client.list(VERSIONS))
        return [(one.spec.template.image, one.status.ready_instances) for one in versions]

    async def condition(self, name):
        (owner,) = await self.client.list(FUNCTIONS)
        return find_condition(owner.status.conditions, name)


@staged
async def test_an_image_that_never_starts_leaves_the_warm_instance_serving_and_says_so(stage):
    author = Author(stage)
    await author.begin(2, scale={"min": 1})
    await author.edit(5, scale={"min": 0})
    await author.edit(5, image="bad")
    for _ in range(2):
        updated, ready = await author.condition("Updated"), await author.condition("Ready")
        assert (updated.reason, ready.status, "ImagePullBackOff" in updated.message) == (
            "UpdateStuck",
            "False",
            True,
        )
        assert await author.takers() == [("good-0", 1)]
        await asyncio.sleep(100)

    await author.edit(10, image="good-1")
    assert (await author.takers(), (await author.condition("Updated")).status) == ([("good-1", 1)], "True")
    assert len(await stage.world.cluster.list("v1", "Pod")) == 1


@staged
async def test_with_one_card_it_asks_for_a_spare_and_recreate_replaces_in_place_and_falls_back(stage):
    author = Author(stage)
    await author.begin(1, scale={"min": 1})
    await author.edit(10, image="good-1")
    updated = await author.condition("Updated")
    assert (updated.reason, "update.strategy: Recreate" in updated.message) == ("NeedsSpareCard", True)
    assert await author.takers() == [("good-0", 1)]

    await author.edit(20, update={"strategy": "Recreate"})
    assert await author.takers() == [("good-1", 1)]
    await author.edit(90, image="bad")
    assert (await author.takers(), (await author.condition("Updated")).reason) == (
        [("good-1", 1)],
        "UpdateFailed",
    )


@staged
async def test_a_first_version_that_never_started_gives_its_only_card_to_the_fix(stage):
    author = Author(stage)
    await stage.create(node("a"), function("f", image="bad", resources=WHOLE_CARD, scale={"min": 1}))
    await stage.start()
    await asyncio.sleep(5)
    await author.edit(20, image="good")
    assert await author.takers() == [("good", 1)]


@staged
async def test_new_limits_reach_the_version_that_has_the_calls_and_outlast_a_rollback(stage):
    author = Author(stage)
    await author.begin(2, scale={"min": 1}, llm={"models": ["old"]})
    limits = {"tokenRateLimit": "100-M", "paths": ["/v1/completions"]}
    await author.edit(5, image="bad", llm={"models": ["new"], **limits}, rateLimit={"rateLimit": "5-S"})
    (owner,) = await author.client.list(FUNCTIONS)
    (serving,), _ = call_shares(owner, await author.client.list(VERSIONS))
    assert serving.spec.llm == msgspec.structs.replace(owner.spec.llm, models=("old",))
    assert serving.spec.rate_limit == owner.spec.rate_limit

    serving.spec.llm.token_rate_limit = None
    await history.roll_back(author.client, history.Rollback(owner, serving, []), 0)
    (owner,) = await author.client.list(FUNCTIONS)
    assert (owner.spec.llm.models, owner.spec.llm.token_rate_limit) == (("old",), "100-M")


@staged
async def test_a_cloud_version_that_is_not_ready_in_time_loses_its_instance(stage):
    author = Author(stage)
    await author.begin(1, scale={"min": 1}, update={"deadline": "1m"})
    await author.edit(30, image="bad", burst={"pool": "cloud", "publicEndpoint": True})
    assert len(await stage.world.cluster.list("v1", "Pod")) == 2
    await asyncio.sleep(90)
    assert (await author.condition("Updated")).reason == "UpdateFailed"
    assert len(await stage.world.cluster.list("v1", "Pod")) == 1


async def edited_by_chance(stage, seed):
    chance, author = random.Random(seed), Author(stage)
    strategy = chance.choice(["Surge", "Recreate"])
    await author.begin(2 if strategy == "Surge" else 1, scale={"min": 1}, update={"strategy": strategy})
    store, last_good, gaps = stage.world.store, "good-0", []

    def look_for_a_gap(write):
        if write.new and write.new["kind"] in ("Function", "FunctionVersion"):
            seen[write.new["metadata"]["name"]] = write.new
            versions = [msgspec.convert(item, FunctionVersion) for name, item in seen.items() if name != "f"]
            takers, _ = call_shares(msgspec.convert(seen["f"], Function), versions)
            if not takers or (strategy == "Surge" and not all(one.status.has_run for one in takers)):
                gaps.append([(one.spec.template.image, one.spec.deployment, one.status) for one in versions])

    kinds = ("Function", "FunctionVersion")
    stored = [item for kind in kinds for item in await stage.world.cluster.list("moorage.dev/v1alpha1", kind)]
    seen = {item["metadata"]["name"]: item for item in stored}
    store.listeners.append(look_for_a_gap)
    for _ in range(5):
        image = chance.choice(["good-0", "good-1", "good-2", "bad-0", "bad-1"])
        last_good = image if "good" in image else last_good
        await author.edit(chance.choice([0.2, 1, 3, 70]), image=image)
        if chance.random() < 0.15:
            await stage.restart()
    await asyncio.sleep(200)
    assert (await author.takers(), gaps[:1]) == ([(last_good, 1)], [])
    assert (await author.condition("Updated")).status == str(image == last_good)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_edits_ends_on_the_last_that_can_start_and_some_version_always_takes_calls(seed):
    run_staged(functools.partial(edited_by_chance, seed=seed), seed)
