"""What every controller needs, written once: workers, retries, finalizers and status writes."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import msgspec
import structlog

from moorage.api.meta import Kind, Object
from moorage.errors import MoorageError
from moorage.kube.cache import Cache
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError
from moorage.kube.workqueue import WorkQueue

T = TypeVar("T", bound=Object)
log = structlog.get_logger()


class Requeue(NamedTuple):
    at: float
    """Unix seconds. Infinity is never, so a decision's time can be passed on as it is."""


class Reconciler:
    """Calls `reconcile` for each queued key. One key's failure is logged and retried, and stops no other."""

    def __init__(
        self, name: str, reconcile: Callable[[str], Awaitable[Requeue | None]], workers: int = 4
    ) -> None:
        self.name, self.queue = name, WorkQueue()
        self._reconcile, self._workers = reconcile, workers

    def follow(self, cache: Cache[T], keys: Callable[[T], Iterable[str]] = lambda item: (item.key,)) -> None:
        """Queue `keys` of each object that comes, changes or goes."""

        def changed(old: T | None, new: T | None) -> None:
            for item in filter(None, (old, new)):
                for key in keys(item):
                    self.queue.add(key)

        cache.subscribe(changed)

    async def run(self, permit: Callable[[], Awaitable[None]] | None = None) -> None:
        """`permit` is awaited before each reconcile, such as `Runtime.wait_for_lease`."""
        async with asyncio.TaskGroup() as group:
            for _ in range(self._workers):
                group.create_task(self._work(permit))

    async def _work(self, permit: Callable[[], Awaitable[None]] | None) -> None:
        while True:
            key = await self.queue.take()
            if permit:
                await permit()
            failed = True
            try:
                if (requeue := await self._reconcile(key)) and requeue.at < math.inf:
                    self.queue.add_after(key, requeue.at - time.time())
                failed = False
            except ConflictError:
                log.debug("cache was behind", controller=self.name, key=key)
            except MoorageError as error:
                log.warning("reconcile failed", controller=self.name, key=key, error=str(error))
            except Exception:
                log.exception("reconcile crashed", controller=self.name, key=key)
            self.queue.done(key, failed=failed)
            # A reconcile with nothing to do never awaits, and a long run of those would starve the lease.
            await asyncio.sleep(0)


async def set_finalizer(client: Client, kind: Kind[T], item: T, finalizer: str, *, present: bool) -> T:
    finalizers = item.metadata.finalizers
    if (finalizer in finalizers) == present:
        return item
    wanted = [*finalizers, finalizer] if present else [name for name in finalizers if name != finalizer]
    return await client.patch(kind, item, {"metadata": {"finalizers": wanted}}, if_unchanged=True)


async def write_status(client: Client, kind: Kind[T], item: T, status: Any) -> T:
    """Replace a custom object's status, if it differs, and only if the object is still as `item` shows it."""
    updated = msgspec.structs.replace(item, status=status)
    return item if updated == item else await client.replace(kind, updated, "status")
