"""Many calls at once. None is left in flight when a failure is raised, so a retry cannot overlap it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_IN_FLIGHT = 16


async def together(calls: Iterable[Awaitable[R]]) -> list[R]:
    """The results in order, or the first failure once all have ended."""
    results = []
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results


async def each(items: Iterable[T], call: Callable[[T], Awaitable[R]]) -> list[R]:
    """The same, a few at a time. Each failure leaves one fewer at a time, so an outage ends it early."""
    left, results = enumerate(items), dict[int, R]()

    async def work() -> None:
        for index, item in left:
            results[index] = await call(item)

    await together(work() for _ in range(_IN_FLIGHT))
    return [results[index] for index in range(len(results))]
