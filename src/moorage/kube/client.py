"""Typed calls to the API server."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import msgspec

from moorage.api.meta import Kind, Object
from moorage.kube.credentials import Target
from moorage.kube.decoding import decode
from moorage.kube.errors import (
    ConflictError,
    NotFoundError,
    ThrottledError,
    UndecodableError,
)
from moorage.kube.transport import (
    JSON,
    ApiRequest,
    HttpTransport,
    Params,
    Transport,
    WebSocket,
    http_transport,
)

T = TypeVar("T", bound=Object)
S = TypeVar("S")

MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
APPLY = "application/apply-patch+yaml"

PAGE_SIZE = 500
_MOST_THROTTLES = 8
_LONGEST_THROTTLE_SECONDS = 30


class ListMeta(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    token: str = msgspec.field(name="continue", default="")


class ListPage(msgspec.Struct):
    metadata: ListMeta
    items: list[msgspec.Raw] | None = None


class Client:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport

    @property
    def namespace(self) -> str:
        """The namespace of the kubeconfig's context."""
        return self.transport.namespace

    async def call(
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
        lean: bool = False,
    ) -> bytes:
        """The body of the answer. `patient` waits out a 429 as its Retry-After asks, a few times over."""
        request = ApiRequest(method, path, body, params, content_type, seconds, as_user, lean)
        for _ in range(_MOST_THROTTLES if patient else 0):
            try:
                return await self.transport.send(request)
            except ThrottledError as error:
                await asyncio.sleep(min(error.retry_after_seconds, _LONGEST_THROTTLE_SECONDS))
        return await self.transport.send(request)

    async def send_once(self, method: str, path: str, body: object) -> bytes:
        """An impatient `call` for less CPU. `path` is not escaped: its names must be valid ones."""
        return await self.transport.send(ApiRequest(method, path, body, lean=True))

    def stream(
        self, path: str, params: Params, seconds: float | None
    ) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
        """The lines of a watch or a log."""
        return self.transport.stream(ApiRequest("GET", path, params=params, seconds=seconds))

    def websocket(self, path: str, params: Params, protocol: str) -> AbstractAsyncContextManager[WebSocket]:
        """For commands only: a leader's writer could not hold what it carries to the lease."""
        assert isinstance(self.transport, HttpTransport)
        return self.transport.websocket(ApiRequest("GET", path, params=params), protocol)

    async def get(self, kind: Kind[T], name: str, namespace: str = "") -> T | None:
        try:
            return _decode(kind, await self.call("GET", kind.path(namespace, name)))
        except NotFoundError:
            return None

    async def pages(
        self, kind: Kind[T], namespace: str = "", params: Params | None = None
    ) -> AsyncIterator[ListPage]:
        """One consistent snapshot, a page at a time. The server makes each while the last is being used."""

        async def fetch(more: Params) -> ListPage:
            query = {"limit": str(PAGE_SIZE), **(params or {}), **more}
            body = await self.call("GET", kind.path(namespace), params=query, seconds=60)
            return _read(ListPage, f"the list of {kind.plural}", body)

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
        params: Params | None = None,
        lean: bool = False,
    ) -> T:
        """Patch this very object, not a later one of its name; with `if_unchanged`, only at this version.

        The API server does not check the UID for the status of a custom kind.
        """
        meta = item.metadata
        guard = {"uid": meta.uid} if meta.uid else {}
        if if_unchanged:
            guard = {"resourceVersion": meta.resource_version}
        body = {**patch, "metadata": {**patch.get("metadata", {}), **guard}}
        path = kind.path(meta.namespace, meta.name, subresource)
        answer = await self.call("PATCH", path, body, params=params, content_type=content_type, lean=lean)
        return _decode(kind, answer)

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


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Client]:
    async with http_transport(target) as transport:
        yield Client(transport)


_decoder: Callable[[type], msgspec.json.Decoder[Any]] = cache(msgspec.json.Decoder)


def _read(shape: type[S], what: str, data: bytes | msgspec.Raw) -> S:
    try:
        found: S = decode(_decoder(shape), data)
    except msgspec.DecodeError as error:
        raise UndecodableError(f"{what} cannot be read: {error}") from error
    return found


def _decode(kind: Kind[T], data: bytes | msgspec.Raw) -> T:
    return _read(kind.struct, f"a {kind.name}", data)


def _body(kind: Kind[T], item: Object | Mapping[str, Any]) -> dict[str, Any]:
    return {"apiVersion": kind.api_version, "kind": kind.name, **msgspec.to_builtins(item)}
