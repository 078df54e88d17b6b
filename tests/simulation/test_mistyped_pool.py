import asyncio

import pytest

from moorage.runtime.unbound import why_waiting
from tests.simulation.staging import pod, staged
from tests.support.builders import node
from tests.support.lively import custom


@pytest.mark.slow
@staged
async def test_a_pod_is_told_of_a_mistyped_pool_before_it_would_burst_and_no_longer_once_the_pool_exists(
    stage,
):
    await stage.create(node("a"), pod("big", cards=2, labels={"moorage.dev/burst": "clod"}))
    controller = await stage.start()

    async def reason():
        await asyncio.sleep(5)
        return why_waiting(controller.runtime.pods.get("default/big"))[0]

    assert await reason() == "NoPool"
    await stage.create(custom("NodePool", "clod", providers=[{"name": "runpod"}], burstAfter="1h"))
    assert await reason() == "Unschedulable"
