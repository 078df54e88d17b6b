"""Repairs keep their promises when the controller dies at every write, and under seeded mishaps."""

import asyncio
import itertools

import pytest

from tests.simulation.mishaps import Mishaps
from tests.simulation.repairs import Workshop
from tests.simulation.staging import pod, run_staged
from tests.soak.run import running
from tests.support.builders import node

pytestmark = pytest.mark.slow

BUDGET = 2
SETTINGS = ("repair.mode=auto", f"repair.interruptionBudget.count={BUDGET}", "repair.breaker.percent=100")
FIRST = [("a", 0, 79), ("a", 1, 79), ("b", 0, 79), ("c", 0, 95), ("d", 0, 95)]


async def repair_a_fleet(stage, shop):
    """Four nodes fail. Pods come back to them, and then one of the rebooted cards fails again."""
    await stage.create(*(node(name, 2) for name in "abcde"))

    async def move_in(round_name):
        for name in "abcd":
            holding = f"GPU-{name}-0,NVIDIA,1000,0:;"
            await stage.create(pod(f"{round_name}-{name}", mib=1000, on=name, holding=holding))

    await move_in("first")
    for fault in FIRST:
        await shop.xid(*fault)
    await shop.reaches("Released", len(FIRST), seconds=1200)
    await shop.settled(1200)
    await move_in("second")
    await shop.xid("b", 0, 79)
    await shop.reaches("NeedsPerson", on="b", seconds=1200)


def assert_promises_were_kept(stage, shop):
    stored = sorted((f["spec"]["node"], int(f["spec"]["signal"]["card"][-1])) for f in shop.faults())
    assert stored == sorted([(name, card) for name, card, _ in FIRST] + [("b", 0)])
    assert shop.reboots == {"a": 1, "b": 1}
    assert [shop.jobs[name] for name in "cd"] == [["reset", "validate"]] * 2
    assert (shop.most_in_turn, shop.breaches) == (BUDGET, [])
    assert stage.evicted == {"first-a", "first-b", "first-c", "first-d", "second-b"}
    assert not any(shop.node(name)["spec"].get("unschedulable") for name in "abcde")


def test_a_crash_at_every_write_loses_no_fault_and_repeats_no_reboot():
    """Each life ends at its first write: one just before it is sent, and the next just after."""
    moment = itertools.cycle(["before", "after"])

    async def scenario(stage):
        shop = Workshop(stage, *SETTINGS)
        killed = set()

        async def crash(controller, request):
            is_step = request.method != "GET" and any(
                kind in request.path for kind in ("faults", "nodes", "jobs", "eviction")
            )
            if is_step and controller not in killed:
                killed.add(controller)
                if next(moment) == "before":
                    controller.kill()
                else:
                    asyncio.get_running_loop().call_soon(controller.kill)

        stage.world.traps.append(crash)
        async with running(stage.world.keep_controllers(1)):
            await repair_a_fleet(stage, shop)
        assert len(killed) > 80
        assert_promises_were_kept(stage, shop)

    run_staged(scenario)


@pytest.mark.parametrize("seed", range(4))
def test_lost_replies_freezes_and_partitions_do_neither(seed):
    async def scenario(stage):
        shop = Workshop(stage, *SETTINGS)
        stage.world.faults.rate = 0.2
        async with running(stage.world.keep_controllers(2), Mishaps(stage.world, 3).run()):
            await repair_a_fleet(stage, shop)
        assert_promises_were_kept(stage, shop)

    run_staged(scenario, seed)
