"""Runs long work on the event loop without holding up scheduling or the lease."""

import asyncio
import math
from typing import TypeVar

from moorage import clock
from moorage.placement.model.pausable import Steps

R = TypeVar("R")

_SLICE_SECONDS = 0.01
_REST_PER_SECOND_WORKED = 4


async def pace(steps: Steps[R], slice_seconds: float = _SLICE_SECONDS) -> R:
    """Run the steps to their end, and let everything else run after each slice of time."""
    deadline = clock.monotonic() + slice_seconds
    try:
        while True:
            next(steps)
            if clock.monotonic() > deadline:
                await asyncio.sleep(0)
                deadline = clock.monotonic() + slice_seconds
    except StopIteration as stop:
        result: R = stop.value
        return result


class Background:
    """Runs what people ask for, one thing at a time, in about a fifth of the event loop's time."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._rested_at = -math.inf
        """When the next slice may begin."""

    async def run(self, steps: Steps[R]) -> R:
        async with self._turn:
            while True:
                await asyncio.sleep(max(self._rested_at - clock.monotonic(), 0))
                began = clock.monotonic()
                try:
                    while clock.monotonic() < began + _SLICE_SECONDS:
                        next(steps)
                except StopIteration as stop:
                    result: R = stop.value
                    return result
                finally:
                    ended = clock.monotonic()
                    self._rested_at = ended + _REST_PER_SECOND_WORKED * (ended - began)
