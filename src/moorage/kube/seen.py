"""Waits until a cache shows a write, so that the next decision does not repeat it."""

import asyncio
import time
from collections.abc import Callable

from moorage.api.meta import T, revision
from moorage.kube.informer import Informer

WATCH_PATIENCE_SECONDS = 5
_LOOK_SECONDS = 0.002


async def seen(informer: Informer[T], *written: T) -> None:
    """Return once the cache has these versions or later ones. A watch that is too slow is replaced."""
    if not await seen_soon(informer, *written):
        await informer.catch_up()


async def seen_soon(informer: Informer[T], *written: T) -> bool:
    """Whether the watch brought them in time. For a caller that must not wait for the API server."""
    waiting = list(written)

    def all_shown() -> bool:
        while (
            waiting
            and (cached := informer.get(waiting[-1].key))
            and revision(cached) >= revision(waiting[-1])
        ):
            waiting.pop()
        return not waiting

    return await _soon(all_shown)


async def seen_gone(informer: Informer[T], key: str) -> None:
    """Return once the object that is cached under `key` has gone, or has been replaced."""
    before = informer.get(key)

    def gone() -> bool:
        cached = informer.get(key)
        return cached is None or before is None or cached.metadata.uid != before.metadata.uid

    if not await _soon(gone):
        await informer.catch_up()


async def _soon(reached: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + WATCH_PATIENCE_SECONDS
    while not reached():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(_LOOK_SECONDS)
    return True
