"""Typed calls to the API server."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, TypeVar

import aiohttp
import msgspec

from moorage.api.meta import Kind, Object
from moorage.kube.credentials import Credentials, Target
from moorage.kube.errors import ConflictError, NotFoundError, UnreachableError, status_error
from moorage.kube.links import Links, NotSentError, Reply

T = TypeVar("T", bound=Object)
Params = Mapping[str, str]

JSON = "application/json"
MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
APPLY = "application/apply-patch+yaml"

PAGE_SIZE = 500
_HEADERS = {"User-Agent": "moorage", "Accept": JSON}
_IDLE_SECONDS = 15
_TOKEN_CHECK_SECONDS = 30
_MOST_THROTTLES = 8
_LONGEST_THROTTLE_SECONDS = 30


class ListMeta(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    token: str = msgspec.field(name="continue", default="")


class Page(msgspec.Struct):
    metadata: ListMeta
    items: list[msgspec.Raw] | None = None


class Client:
    def __init__(self, target: Target, credentials: Credentials, session: aiohttp.ClientSession) -> None:
        self._target, self._credentials, self._session = target, credentials, session
        self._token_checked = time.monotonic()
        self._reloading = asyncio.Lock()
        self._links = _links(credentials)

    @property
    def namespace(self) -> str:
        """The namespace of the kubeconfig's context."""
        return self._credentials.namespace

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        params: Params | None = None,
        content_type: str = JSON,
        seconds: float | None = 30,
        patient: bool = True,
        as_user: str = "",
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A successful response. `patient` waits out a 429 as its Retry-After asks, a few times over."""
        data = None if body is None else msgspec.json.encode(body)
        headers = {"Content-Type": content_type} | ({"Impersonate-User": as_user} if as_user else {})
        throttles, reloaded = 0, False
        while True:
            credentials = await self._fresh_credentials()
            try:
                async with self._session.request(
                    method,
                    credentials.server + path,
                    data=data,
                    params=params,
                    headers=headers | credentials.headers,
                    ssl=credentials.tls,
                    server_hostname=credentials.server_name,
                    proxy=credentials.proxy,
                    timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=10),
                    allow_redirects=False,
                ) as response:
                    if response.status < 300:
                        yield response
                        return
                    error = status_error(await response.read(), f"{method} {path}", response.status)
            except (aiohttp.ClientError, TimeoutError) as cause:
                raise _unreachable(credentials, cause) from cause
            if error.code == 401 and not reloaded:
                reloaded = True
                await self._reload(credentials)
            elif error.code == 429 and patient and throttles < _MOST_THROTTLES:
                throttles += 1
                asked = response.headers.get("Retry-After", "")
                await asyncio.sleep(min(int(asked) if asked.isdecimal() else 1, _LONGEST_THROTTLE_SECONDS))
            else:
                raise error

    async def call(self, method: str, path: str, body: object = None, **options: Any) -> bytes:
        """The body of a response; `options` are those of `open`."""
        async with self.open(method, path, body, **options) as response:
            return await response.read()

    async def send_once(self, method: str, target: str, body: object, seconds: float) -> bytes:
        """An impatient `call` for less CPU. `target` is not escaped: its names must be valid ones."""
        credentials = await self._fresh_credentials()
        if not credentials.proxy:
            data, headers = msgspec.json.encode(body), _HEADERS | {"Content-Type": JSON} | credentials.headers
            try:
                async with asyncio.timeout(seconds):
                    status, answer = await self._links.exchange(
                        credentials.server, method, target, headers, data, _whole
                    )
            except (aiohttp.ClientError, NotSentError, OSError) as cause:
                raise _unreachable(credentials, cause) from cause
            if status < 300:
                return answer
            if status != 401:
                raise status_error(answer, f"{method} {target.partition('?')[0]}", status)
        return await self.call(method, target, body, seconds=seconds, patient=False)

    def close(self) -> None:
        self._links.close()

    async def get(self, kind: Kind[T], name: str, namespace: str = "") -> T | None:
        try:
            return _decode(kind, await self.call("GET", kind.path(namespace, name)))
        except NotFoundError:
            return None

    async def pages(
        self, kind: Kind[T], namespace: str = "", params: Params | None = None
    ) -> AsyncIterator[Page]:
        """One consistent snapshot, a page at a time. The server makes each while the last is being used."""

        async def fetch(more: Params) -> Page:
            query = {"limit": str(PAGE_SIZE), **(params or {}), **more}
            body = await self.call("GET", kind.path(namespace), params=query, seconds=60)
            return msgspec.json.decode(body, type=Page)

        page = await fetch({})
        while page.metadata.token:
            following = asyncio.create_task(fetch({"continue": page.metadata.token}))
            try:
                # Lets the request leave before the caller takes the event loop.
                await asyncio.sleep(0)
                yield page
                page = await following
            finally:
                following.cancel()
        yield page

    async def list(self, kind: Kind[T], namespace: str = "", params: Params | None = None) -> list[T]:
        pages = self.pages(kind, namespace, params)
        return [_decode(kind, item) async for page in pages for item in page.items or ()]

    async def create(self, kind: Kind[T], item: Object | Mapping[str, Any]) -> T:
        body = _body(kind, item)
        return _decode(kind, await self.call("POST", kind.path(body["metadata"].get("namespace", "")), body))

    async def replace(self, kind: Kind[T], item: T, subresource: str = "") -> T:
        """Compare-and-swap on the item's version. Only for structs that declare every field of their kind."""
        path = kind.path(item.metadata.namespace, item.metadata.name, subresource)
        return _decode(kind, await self.call("PUT", path, _body(kind, item)))

    async def patch(
        self,
        kind: Kind[T],
        item: Object,
        patch: Mapping[str, Any],
        *,
        subresource: str = "",
        content_type: str = MERGE,
        if_unchanged: bool = False,
    ) -> T:
        """Patch this very object, not a later one of its name; with `if_unchanged`, only at this version."""
        meta = item.metadata
        guard = (
            {"resourceVersion": meta.resource_version}
            if if_unchanged
            else {"uid": meta.uid}
            if meta.uid
            else {}
        )
        body = {**patch, "metadata": {**patch.get("metadata", {}), **guard}}
        path = kind.path(meta.namespace, meta.name, subresource)
        return _decode(kind, await self.call("PATCH", path, body, content_type=content_type))

    async def delete(self, kind: Kind[T], item: Object, *, grace_seconds: int | None = None) -> None:
        """Delete this very object and what it owns. That it is gone already, or replaced, is no error."""
        meta = item.metadata
        options = {
            "preconditions": {"uid": meta.uid or None},
            "gracePeriodSeconds": grace_seconds,
            "propagationPolicy": "Background",
        }
        with suppress(NotFoundError, ConflictError):
            await self.call("DELETE", kind.path(meta.namespace, meta.name), options)

    async def _fresh_credentials(self) -> Credentials:
        if time.monotonic() - self._token_checked > _TOKEN_CHECK_SECONDS:
            self._token_checked = time.monotonic()
            await asyncio.to_thread(self._credentials.renew)
        return self._credentials

    async def _reload(self, refused: Credentials) -> None:
        async with self._reloading:
            if self._credentials is refused:
                self._credentials = await asyncio.to_thread(Credentials, self._target)
                self._links = _links(self._credentials)


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Client]:
    credentials = await asyncio.to_thread(Credentials, target)
    async with aiohttp.ClientSession(
        # Each caller bounds its own calls. A shared limit would let a burst of binds starve the lease.
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers=_HEADERS,
        skip_auto_headers=("Accept-Encoding",),
    ) as session:
        with closing(Client(target, credentials, session)) as client:
            yield client


def _links(credentials: Credentials) -> Links:
    return Links(credentials.tls, credentials.server_name, _IDLE_SECONDS)


async def _whole(reply: Reply) -> tuple[int, bytes]:
    return reply.status, await reply.content.read()


def _unreachable(credentials: Credentials, cause: Exception) -> UnreachableError:
    why = str(cause) or "no answer in time"
    return UnreachableError(f"cannot reach the cluster at {credentials.server}: {why}")


def _decode(kind: Kind[T], data: bytes | msgspec.Raw) -> T:
    return msgspec.json.decode(data, type=kind.struct)


def _body(kind: Kind[T], item: Object | Mapping[str, Any]) -> dict[str, Any]:
    return {"apiVersion": kind.api_version, "kind": kind.name, **msgspec.to_builtins(item)}
