"""What the controller relies on, of every provider."""

import random

import pytest

from moorage.burst.identity import Installation
from moorage.burst.provider import CloudError, Fault, State
from moorage.burst.workload import File, Login, Mount
from tests.support.burst import AWKWARD_ARGS, AWKWARD_VALUE

pytestmark = pytest.mark.slow


async def test_an_instance_is_found_by_name_after_a_restart_by_its_installation_alone_until_it_is_deleted(
    bench,
):
    order, other = bench.order(), Installation("other")
    made = await bench.provider.create(order)
    foreign = await bench.load(other).create(bench.order(other))
    assert made.name == order.name and made.state in (State.PENDING, State.RUNNING)

    restarted = bench.load()
    (found,) = (await bench.listed(restarted)).values()
    assert (found.id, found.name, found.state) == (made.id, order.name, State.RUNNING)
    assert found.hourly_usd > 0
    assert (await restarted.get(made.id, bench.region)).state is State.RUNNING

    assert await restarted.delete(made.id, bench.region)
    await restarted.delete(made.id, bench.region)
    left = await restarted.get(made.id, bench.region)
    assert left is None or left.state is State.GONE
    still_listed = [(found.name, found.state) for found in (await bench.listed(restarted)).values()]
    assert still_listed == ([(order.name, State.GONE)] if restarted.capabilities.lists_gone_seconds else [])
    await restarted.tidy()
    assert (await bench.listed(bench.load(other)))[foreign.id].state is State.RUNNING

    never = made.id[:-4] + ("0000" if made.id[-4:] != "0000" else "1111")
    assert await restarted.get(never, bench.region) is None
    assert not await restarted.delete(never, bench.region) and not await restarted.delete("", bench.region)


async def test_argv_env_and_login_arrive_byte_for_byte_and_no_port_is_opened_unasked(bench, tmp_path):
    env, login = {"ODD": AWKWARD_VALUE, "EMPTY": ""}, Login("registry.example", "me", "p'a\"s$s\\")
    await bench.create(command=("sh", "-c"), args=AWKWARD_ARGS, env=env, login=login, first_port=8000)

    assert bench.received(tmp_path) == (["sh", "-c", *AWKWARD_ARGS], env, ("me", login.password), [])


async def test_a_refusal_means_that_nothing_was_made_and_a_lost_reply_that_nothing_is_known(bench):
    for what, faults in (("auth", [Fault.AUTH]), ("shortage", [Fault.NO_CAPACITY, Fault.QUOTA])):
        bench.stage(what)
        with pytest.raises(CloudError) as refusal:
            await bench.create()
        assert refusal.value.fault in faults and not refusal.value.unsettled
    assert await bench.listed() == {}

    bench.stage("lost")
    order = bench.order()
    with pytest.raises(CloudError) as refusal:
        await bench.provider.create(order)
    assert refusal.value.unsettled
    assert [instance.name for instance in (await bench.listed()).values()] == [order.name]


async def test_files_past_the_providers_limit_are_refused_by_name(bench):
    def objection(size):
        files = (File("weights", random.Random(0).randbytes(size), 0o644),)
        return bench.provider.objection(bench.order(mounts=(Mount("model", "/model", files=files),)).workload)

    fits, too_large = {"runpod": (72_000, 76_000), "modal": (86_000, 90_000), "aws": (14_000, 16_000)}[
        bench.name
    ]
    assert objection(fits) == ""
    assert f"weights of the volume model ({too_large} bytes)" in objection(too_large)
