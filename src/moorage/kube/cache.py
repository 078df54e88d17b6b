"""Objects of one kind by key, and the handlers that follow them.

Handlers get `(old, new)`, with None for an object that came or went. An object replaced by another of the
same name is reported as one going and one coming, even if only a later list shows it.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec
import structlog

from moorage.api.meta import Kind, Object

T = TypeVar("T", bound=Object)
S = TypeVar("S", bound=Object)
Handler = Callable[[T | None, T | None], None]
log = structlog.get_logger()


class _Identity(msgspec.Struct, rename="camel"):
    name: str = ""
    namespace: str = ""
    resource_version: str = ""


class _Envelope(msgspec.Struct):
    metadata: _Identity


class Cache(Generic[T]):
    def __init__(self, kind: Kind[T]) -> None:
        self.kind = kind
        self.items: dict[str, T] = {}
        self.unreadable: dict[str, str] = {}
        """Why an object could not be decoded, by key. `items` keeps its last readable version."""
        self._decoder = msgspec.json.Decoder(kind.struct)
        self._handlers: list[Handler[T]] = []
        self._subsets: list[tuple[str, Cache[Any]]] = []

    def get(self, key: str) -> T | None:
        return self.items.get(key)

    def subscribe(self, handler: Handler[T]) -> None:
        """Handlers run in the order subscribed. A new one is first told of what is already cached."""
        self._handlers.append(handler)
        for item in list(self.items.values()):
            handler(None, item)

    def labelled(self, label: str, kind: Kind[S]) -> "Cache[S]":
        """The objects that have a label, read as `kind`. Ask for it before anything is stored.

        A list by label would have the API server read every object of the kind a second time.
        """
        assert not self.items
        self._subsets.append((label, subset := Cache(kind)))
        return subset

    def store(self, raw: msgspec.Raw) -> tuple[str, str]:
        """Returns the object's key and version."""
        try:
            item = self._decoder.decode(raw)
        except msgspec.ValidationError as error:
            key, version = identify(raw)
            self.unreadable[key] = str(error)
            log.error("object cannot be read", kind=self.kind.name, key=key, error=str(error))
            return key, version
        key, meta = item.key, item.metadata
        old = self.items.get(key)
        if old and old.metadata.uid != meta.uid:
            self.forget(key)
            old = None
        self.unreadable.pop(key, None)
        if old is None or old.metadata.resource_version != meta.resource_version:
            self.items[key] = item
            for handler in self._handlers:
                handler(old, item)
            for label, subset in self._subsets:
                if label in meta.labels:
                    subset.store(raw)
                elif old:
                    subset.forget(key)
        return key, meta.resource_version

    def forget(self, key: str) -> None:
        self.unreadable.pop(key, None)
        if old := self.items.pop(key, None):
            for handler in self._handlers:
                handler(old, None)
            for _, subset in self._subsets:
                subset.forget(key)


def identify(raw: msgspec.Raw) -> tuple[str, str]:
    """The key and version of any object, readable or not."""
    meta = msgspec.json.decode(raw, type=_Envelope).metadata
    return f"{meta.namespace}/{meta.name}" if meta.namespace else meta.name, meta.resource_version
