import pytest

from tests.support.rollouts import open_yard


@pytest.fixture
async def yard(cluster):
    async with open_yard(cluster) as opened:
        yield opened
