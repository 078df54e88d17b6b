"""A cache of one kind, kept up to date by list and watch.

The watch lags behind this process's own writes. So a writer whose next decision depends on its last write
passes the answer to `record`, and the watch's older news of that object is then skipped.
"""

import asyncio
import random

import msgspec
import structlog

from moorage import clock
from moorage.api.meta import Kind, T, revision
from moorage.backoff import Backoff
from moorage.containment import Source, Subject, report
from moorage.kube.cache import OBJECTS_IN_A_STEP, Cache, ObjectIdentity, identify
from moorage.kube.client import Client
from moorage.kube.decoding import decode
from moorage.kube.errors import NOT_INSTALLED, KubeError, NotFoundError, StatusError, status_error
from moorage.kube.transport import Params

log = structlog.get_logger()

_ABSENT_KIND_SECONDS = 10
_SLICE_SECONDS = 0.02
_BACKOFF = Backoff(0.1, 3)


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
        self.is_served = True
        """False while the cluster does not have an optional kind."""
        self._client, self._namespace, self._params = client, namespace, dict(params or {})
        self._optional, self._watch_seconds = optional, watch_seconds
        self._version = ""
        self._position = 0
        """The revision up to which the cache has every write."""
        self._recorded: dict[str, int] = {}
        """The revision of each object that is cached ahead of the watch."""
        self._recorded_gone: set[str] = set()
        """The UIDs of the objects that are gone ahead of the watch."""
        self._listed: list[asyncio.Future[None]] = []
        self._watching: asyncio.Task[None] | None = None

    def record(self, item: T) -> T:
        """Cache an object that the API server has just returned, unless the cache is further already."""
        key = item.key
        known = max(self._position, self._recorded.get(key, 0))
        cached = self.items.get(key)
        if cached is not None:
            known = max(known, revision(cached))
        if revision(item) > known and item.metadata.uid not in self._recorded_gone:
            self._recorded[key] = revision(item)
            self._put(key, item)
        return item

    def record_gone(self, item: T) -> None:
        """Drop an object that the API server has just said is gone."""
        cached = self.items.get(item.key)
        if cached is not None and cached.metadata.uid == item.metadata.uid:
            self._recorded_gone.add(item.metadata.uid)
            self.forget(item.key)

    async def load(self) -> None:
        """List once, and drop whatever is no longer there."""
        self._version = ""
        recorded_before = self._recorded.copy()
        gone_before = self._recorded_gone.copy()
        listed: set[str] = set()
        version = ""
        try:
            async for page in self._client.pages(self.kind, self._namespace, self._params):
                version = page.metadata.resource_version
                # The list has whatever was recorded before it began, even if etcd has been restored since.
                while recorded_before:
                    key, recorded = recorded_before.popitem()
                    if self._recorded.get(key) == recorded:
                        del self._recorded[key]
                self._recorded_gone -= gone_before
                for count, raw in enumerate(page.items or (), 1):
                    listed.add(self._store_unless_stale(raw)[0])
                    if count % OBJECTS_IN_A_STEP == 0:
                        await asyncio.sleep(0)
        except NotFoundError as error:
            if not self._optional:
                hint = f"the cluster does not serve {self.kind.plural}.{self.kind.group}"
                raise NotFoundError(404, f"{hint}. {NOT_INSTALLED}") from error
        self.is_served = bool(version)
        self._move_to(version)
        self._recorded = {key: at for key, at in self._recorded.items() if at > self._position}
        for key in sorted((self.items.keys() | self.unreadable.keys()) - listed - self._recorded.keys()):
            self.forget(key)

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
                failures = 0
                self.failing = False
            except KubeError as error:
                # The kind was removed, the version is compacted away, or etcd was restored to before it.
                if isinstance(error, StatusError) and error.code in (404, 410, 504):
                    self._version = ""
                failures += 1
                self.failing = True
                log.warning("watch failed", kind=self.kind.plural, error=str(error))
            except Exception as error:
                self._version = ""
                failures += 1
                self.failing = True
                report(Source.WATCH, Subject(self.kind.name), error)
            if failures:
                await asyncio.sleep(_BACKOFF.jittered(failures))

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
        async with self._client.stream(self.kind.path(self._namespace), params, seconds * 1.25 + 1) as lines:
            self.failing = False
            pause_at = clock.monotonic() + _SLICE_SECONDS
            async for line in lines:
                self._apply(decode(_events, line))
                # Lines that have arrived together come with no pause in between.
                if clock.monotonic() > pause_at:
                    await asyncio.sleep(0)
                    pause_at = clock.monotonic() + _SLICE_SECONDS

    def _apply(self, event: _Event) -> None:
        if event.type == "ERROR":
            raise status_error(bytes(event.object), f"watch {self.kind.plural}")
        if event.type in ("ADDED", "MODIFIED"):
            self._move_to(self._store_unless_stale(event.object)[1])
            return
        identity = identify(event.object)
        self._move_to(identity.resource_version)
        if event.type == "DELETED":
            self._recorded_gone.discard(identity.uid)
            if not self._is_stale(identity):
                self.forget(identity.key)

    def _store_unless_stale(self, raw: msgspec.Raw) -> tuple[str, str]:
        if self._recorded or self._recorded_gone:
            identity = identify(raw)
            if self._is_stale(identity):
                return identity.key, identity.resource_version
        return self.store(raw)

    def _is_stale(self, news: ObjectIdentity) -> bool:
        """Whether the cache is ahead of this news. News that has caught up ends that."""
        if int(news.resource_version) < self._recorded.get(news.key, 0):
            return True
        self._recorded.pop(news.key, None)
        return news.uid in self._recorded_gone

    def _move_to(self, version: str) -> None:
        self._version = version
        self._position = int(version or 0)
