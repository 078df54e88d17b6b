"""What a viewer asks for, and lists cut into pages."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Generic, Literal, TypeVar

import msgspec
from msgspec import Meta

from moorage.dashboard.scope import Scope
from moorage.ledger.card_states import CardState
from moorage.ledger.teams import Teams

T = TypeVar("T")
U = TypeVar("U")
Number = Annotated[int, Meta(ge=0, le=1_000_000)]
Words = Annotated[str, Meta(max_length=512)]

LONGEST_TEXT = 1000
_NUMBERS = re.compile("[0-9]+")


class ScopeQuery(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Whose view is asked for: see `sign_in`."""

    team: Words = ""
    namespace: Words = ""


class ViewQuery(ScopeQuery, frozen=True):
    """Each number is a page of that list, from 0."""

    q: Words = ""
    state: CardState | None = None
    model: Words = ""
    level: Words = ""
    """The node label by which cards are summed into racks."""
    rack: Words = ""
    """Its values from the widest level down, with slashes between."""
    past: Literal["hour", "all"] = "all"
    nodes: Number = 0
    racks: Number = 0
    teams: Number = 0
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


class PodQuery(ScopeQuery, frozen=True):
    pod: Words = ""


class Page(msgspec.Struct, Generic[T]):
    total: int
    number: int
    size: int
    rows: list[T]


def page(items: Sequence[T], number: int, size: int, row: Callable[[T], U]) -> Page[U]:
    number = page_number(len(items), number, size)
    return Page(len(items), number, size, [row(item) for item in items[number * size : (number + 1) * size]])


def page_number(total: int, asked: int, size: int) -> int:
    """A page past the end is the last, since a list can shrink under its viewer."""
    return min(asked, max(total - 1, 0) // size)


def mentions(text: str, words: list[str]) -> bool:
    """`text` is case-folded already."""
    return all(word in text for word in words)


def natural_order(name: str) -> str:
    """A key that sorts node-2 before node-10."""
    return _NUMBERS.sub(lambda digits: digits[0].zfill(12), name)


def team_words(teams: Teams, team: str, scope: Scope) -> str:
    """What a search finds a team's work by: its name, and the names of the teams above it."""
    line = filter(scope.audience.sees_team, teams.tree.line(team))
    return " ".join(name.removeprefix("namespace/") for name in line)
