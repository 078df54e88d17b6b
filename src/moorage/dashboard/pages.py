"""What a viewer asks for, and lists cut into pages."""

from collections.abc import Callable, Sequence
from typing import Annotated, Generic, TypeVar

import msgspec
from msgspec import Meta

from moorage.ledger.card_states import CardState

T = TypeVar("T")
U = TypeVar("U")
Number = Annotated[int, Meta(ge=0, le=1_000_000)]
Words = Annotated[str, Meta(max_length=512)]


class Query(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Each number is a page of that list, from 0."""

    q: Words = ""
    state: CardState | None = None
    model: Words = ""
    nodes: Number = 0
    waiting: Number = 0
    timeline: Number = 0
    pools: Number = 0
    rentals: Number = 0
    faults: Number = 0
    rollouts: Number = 0
    functions: Number = 0

    @property
    def words(self) -> list[str]:
        return self.q.casefold().split()


class Page(msgspec.Struct, Generic[T]):
    total: int
    number: int
    size: int
    rows: list[T]


def page(items: Sequence[T], number: int, size: int, row: Callable[[T], U]) -> Page[U]:
    """A page past the end is the last, since a list can shrink under its viewer."""
    number = min(number, max(len(items) - 1, 0) // size)
    return Page(len(items), number, size, [row(item) for item in items[number * size : (number + 1) * size]])


def mentions(text: str, words: list[str]) -> bool:
    """`text` is case-folded already."""
    return all(word in text for word in words)
