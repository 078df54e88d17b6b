"""Writes that only inform people, such as Events. They wait behind binds, in a bounded queue."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

import structlog

from moorage.api.meta import Kind, Object
from moorage.kube.backoff import backoff_seconds
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError, KubeError, NotFoundError, RefusedError
from moorage.kube.events import event_write

log = structlog.get_logger()
Write = Callable[[], Awaitable[object]]

MOST_QUEUED = 50_000
_WORKERS = 8
_MOST_TRIES = 8
_BUSY_FROM = 8
_BUSY_LOOKS, _BUSY_LOOK_SECONDS = 10, 0.1


class Background:
    def __init__(self, client: Client) -> None:
        self.urgent = 0
        """How many writes that matter more are in flight. While many are, this queue only trickles."""
        self.dropped = 0
        self._client = client
        self._queued: OrderedDict[Hashable, Write] = OrderedDict()
        self._filled = asyncio.Event()
        self._writing = 0

    def __len__(self) -> int:
        return len(self._queued) + self._writing

    def submit(self, key: Hashable, write: Write) -> None:
        """Queue `write`, in place of any that is still queued under `key`."""
        if len(self._queued) >= MOST_QUEUED and key not in self._queued:
            self.dropped += 1
            return
        self._queued[key] = write
        self._filled.set()

    def event(
        self, kind: Kind[Any], item: Object, reason: str, message: str, *, warning: bool = False
    ) -> None:
        write = event_write(self._client, kind, item, reason, message, warning=warning)
        self.submit((item.metadata.uid, reason), write)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(_WORKERS):
                group.create_task(self._work())

    async def _work(self) -> None:
        while True:
            await self._filled.wait()
            for _ in range(_BUSY_LOOKS):
                if self.urgent >= _BUSY_FROM:
                    await asyncio.sleep(_BUSY_LOOK_SECONDS)
            if not self._queued:
                self._filled.clear()
                continue
            self._writing += 1
            try:
                await self._write(self._queued.popitem(last=False)[1])
            finally:
                self._writing -= 1
            await asyncio.sleep(0)

    async def _write(self, write: Write) -> None:
        for tries in range(1, _MOST_TRIES + 1):
            try:
                await write()
            except (ConflictError, NotFoundError):
                # The object has moved on, or an earlier try did land.
                return
            except KubeError as error:
                if isinstance(error, RefusedError) or tries == _MOST_TRIES:
                    self.dropped += 1
                    log.warning("report dropped", error=str(error))
                    return
                await asyncio.sleep(backoff_seconds(tries, first=0.5, longest=10))
            else:
                return
