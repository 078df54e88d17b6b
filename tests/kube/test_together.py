import asyncio

import pytest

from moorage.errors import MoorageError
from moorage.kube.together import each


async def test_results_come_in_order_with_only_a_few_calls_in_flight():
    flying, most = set(), 0

    async def double(number):
        nonlocal most
        flying.add(number)
        most = max(most, len(flying))
        for _ in range(number % 5 + 1):
            await asyncio.sleep(0)
        flying.remove(number)
        return 2 * number

    assert await each(range(100), double) == list(range(0, 200, 2))
    assert most == 16


async def test_a_failure_is_raised_only_once_the_other_calls_have_ended():
    ended = []

    async def write(number):
        if number == 0:
            raise MoorageError("refused")
        await asyncio.sleep(0)
        ended.append(number)

    with pytest.raises(MoorageError, match="refused"):
        await each(range(40), write)
    assert sorted(ended) == list(range(1, 40))
