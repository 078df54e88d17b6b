"""A cache of one kind, kept up to date by list and watch."""

import asyncio
import random

import msgspec
import structlog

from moorage.api.meta import Kind, T
from moorage.kube.backoff import backoff_seconds
from moorage.kube.cache import Cache, identify
from moorage.kube.client import Client, Params
from moorage.kube.errors import NOT_INSTALLED, KubeError, NotFoundError, StatusError, status_error

log = structlog.get_logger()

_ABSENT_KIND_SECONDS = 10


class _Event(msgspec.Struct, gc=False):
    type: str
    object: msgspec.Raw


_events = msgspec.json.Decoder(_Event)


class Informer(Cache[T]):
    """With `optional`, a kind that the cluster does not serve counts as empty until it does."""

    def __init__(
        self,
        client: Client,
        kind: Kind[T],
        *,
        namespace: str = "",
        params: Params | None = None,
        optional: bool = False,
        watch_seconds: int = 30,
    ) -> None:
        super().__init__(kind)
        self.failing = False
        """From a failed list or watch until the next watch opens. Meanwhile `items` may be out of date."""
        self._client, self._namespace, self._params = client, namespace, dict(params or {})
        self._optional, self._watch_seconds = optional, watch_seconds
        self._version = ""
        self._listed: list[asyncio.Future[None]] = []
        self._watching: asyncio.Task[None] | None = None

    async def load(self) -> None:
        """List once, and drop whatever is no longer there."""
        self._version = version = ""
        seen: set[str] = set()
        try:
            async for page in self._client.pages(self.kind, self._namespace, self._params):
                seen.update(self.store(raw)[0] for raw in page.items or ())
                version = page.metadata.resource_version
        except NotFoundError as error:
            if not self._optional:
                hint = f"the cluster does not serve {self.kind.plural}.{self.kind.group}"
                raise NotFoundError(404, f"{hint}. {NOT_INSTALLED}") from error
        for key in (self.items.keys() | self.unreadable.keys()) - seen:
            self.forget(key)
        self._version = version

    async def catch_up(self) -> None:
        """While `run` runs: return once the cache holds every write that was made before this call."""
        listed = asyncio.get_running_loop().create_future()
        self._listed.append(listed)
        if self._watching:
            self._watching.cancel()
        await listed

    async def run(self) -> None:
        failures = 0
        while True:
            try:
                if self._listed or not self._version:
                    await self._load_for_waiters()
                if not self._listed:
                    await self._watch_until_interrupted()
                failures, self.failing = 0, False
            except KubeError as error:
                # The kind was removed, the version is compacted away, or etcd was restored to before it.
                if isinstance(error, StatusError) and error.code in (404, 410, 504):
                    self._version = ""
                failures, self.failing = failures + 1, True
                log.warning("watch failed", kind=self.kind.plural, error=str(error))
                await asyncio.sleep(backoff_seconds(failures, longest=3))

    async def _load_for_waiters(self) -> None:
        waiting = len(self._listed)
        await self.load()
        for listed in self._listed[:waiting]:
            if not listed.done():
                listed.set_result(None)
        del self._listed[:waiting]

    async def _watch_until_interrupted(self) -> None:
        watch = self._watch() if self._version else asyncio.sleep(_ABSENT_KIND_SECONDS)
        self._watching = task = asyncio.create_task(watch)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if not task.cancelled():
            task.result()

    async def _watch(self) -> None:
        # The server ends the watch on time, so one that outlasts that has stalled.
        seconds = self._watch_seconds + random.randrange(self._watch_seconds // 2 + 1)
        params = self._params | {
            "watch": "1",
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
        }
        path, rest = self.kind.path(self._namespace), b""
        async with self._client.open("GET", path, params=params, seconds=seconds * 1.25 + 1) as response:
            self.failing = False
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    self._handle(_events.decode(line))

    def _handle(self, event: _Event) -> None:
        if event.type == "ERROR":
            raise status_error(bytes(event.object), f"watch {self.kind.plural}")
        if event.type in ("ADDED", "MODIFIED"):
            self._version = self.store(event.object)[1]
            return
        key, self._version = identify(event.object)
        if event.type == "DELETED":
            self.forget(key)
