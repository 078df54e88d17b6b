import pytest

from tests.support.builders import node
from tests.support.functions import open_serving


@pytest.fixture
async def serving(cluster):
    await cluster.create(node("a", cards=2))
    async with open_serving(cluster) as opened:
        yield opened
