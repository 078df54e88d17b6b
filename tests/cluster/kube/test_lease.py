import asyncio

import pytest

from moorage.kube.client import connect
from moorage.kube.credentials import Target
from moorage.kube.errors import UnreachableError
from moorage.kube.lease import Elector, LeadershipLostError
from tests.support.cluster import eventually


def elector(client, identity, seconds=60):
    return Elector(client, "moorage-system", "test", identity, seconds)


async def test_one_of_many_wins_and_a_release_hands_over_at_once(cluster):
    electors = [elector(cluster.client, f"replica-{i}") for i in range(8)]

    won = await asyncio.gather(*(one.try_acquire() for one in electors))

    assert sum(won) == 1
    assert [one.holds() for one in electors] == won
    await electors[won.index(True)].release()
    assert await electors[won.index(False)].try_acquire()


async def test_a_leader_that_is_cut_off_pauses_resumes_if_unchallenged_and_otherwise_gives_up(
    cluster, proxy, tmp_path
):
    async def cut(request, body):
        return proxy.hang_up(request)

    path = cluster.plane.write_kubeconfig(tmp_path / "kubeconfig", cluster.plane.token, proxy.url)
    async with connect(Target(path)) as client:
        leader, challenger = elector(client, "leader", 2), elector(cluster.client, "challenger")
        await leader.acquire()
        keeping = asyncio.create_task(leader.keep())

        proxy.intercept = cut
        await eventually(lambda: not leader.holds())
        proxy.intercept = None
        await leader.wait_until_held(0)

        proxy.intercept = cut
        await challenger.acquire()
        assert not leader.holds()
        proxy.intercept = None
        with pytest.raises(LeadershipLostError, match="challenger"):
            await keeping


async def test_after_an_outage_the_leader_is_given_time_to_renew_but_only_once(cluster, proxy, tmp_path):
    async def cut(request, body):
        return proxy.hang_up(request)

    async def outage(seconds):
        proxy.intercept = cut
        await asyncio.sleep(seconds)
        with pytest.raises(UnreachableError):
            await standby.try_acquire()
        proxy.intercept = None

    path = cluster.plane.write_kubeconfig(tmp_path / "kubeconfig", cluster.plane.token, proxy.url)
    async with connect(Target(path)) as client:
        standby = elector(client, "standby")
        await elector(cluster.client, "leader", 1).acquire()
        assert not await standby.try_acquire()

        await outage(1.1)
        assert not await standby.try_acquire()
        await outage(0.6)
        assert await standby.try_acquire()
