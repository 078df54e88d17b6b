import pytest

from tests.support.burst import Burst
from tests.support.runpod import checked_cloud


@pytest.fixture
async def burst(cluster):
    async with checked_cloud(check_every=10) as cloud:
        yield Burst(cluster, cloud)
        cluster.stop_processes()
