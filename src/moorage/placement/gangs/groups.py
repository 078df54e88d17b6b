"""The one model of a gang: a tree of groups, each with a minimum, a required level and a preferred level.

A group is *satisfied* when it has its minimum of members, and enough of its children are satisfied. Members
that run or have succeeded count. A gang whose root is not satisfied is *short*.
"""

from collections.abc import Iterator
from typing import NamedTuple

from moorage.placement.model.requests import Request
from moorage.placement.model.topology import Levels

MOST_MEMBERS = 8192
MOST_DEPTH = 8
EACH = "*"
"""The name of a child that stands for many alike, such as slices: one for each name that members give."""

Path = tuple[str, ...]
"""The names of the groups below the root, down to one."""


class Position(NamedTuple):
    """Where a member is in its gang."""

    path: Path = ()
    rank: tuple[int | str, ...] = ()
    """Sorts the members in the order in which they talk to each other."""


class Group(NamedTuple):
    name: str = ""
    minimum: int = 0
    """Of the members in it, or in any group below it."""
    required: str = ""
    """A level. All of its members are in one domain of that."""
    preferred: str = ""
    children: tuple["Group", ...] = ()
    least_children: int | None = None
    """How many of them it needs. Default: all that have names of their own."""
    late: bool = False
    """Its pods are made after others have started, so it is needed only once it has begun."""
    stand_in: Request | None = None
    """Its pods are made once others have started, and will be like this. Those start only if these fit."""


class GangTerms(NamedTuple):
    """What a gang asks for."""

    root: Group
    levels: Levels = ()
    """Has every level that a group names."""
    topology: str = ""
    """The Topology that it names, if any."""
    is_unconstrained: bool = False
    """Whether it would fill gaps, and not be packed by the default Topology."""
    patience_seconds: float = 0
    """How long it waits for one domain of its preferred level, before it takes any room."""
    mixes_models: bool = False
    goes_whole: bool = False
    """Whether it cannot lose a member, even above its minimum."""
    resources: tuple[tuple[str, int], ...] = ()
    """What the fleet must have free for the gang to start, its members' own requests included."""


ALONE = GangTerms(Group(minimum=1), mixes_models=True)
"""Those of a pod that is in no gang."""


def child_named(group: Group, name: str) -> Group | None:
    each = None
    for child in group.children:
        if child.name == name:
            return child
        if child.name == EACH:
            each = child
    return each


def groups_along(root: Group, path: Path) -> Iterator[tuple[Path, Group]]:
    """From the root down, as far as the tree has groups for the path."""
    group: Group | None = root
    for depth in range(len(path) + 1):
        if group is None:
            return
        yield path[:depth], group
        group = child_named(group, path[depth]) if depth < len(path) else None


def all_groups(group: Group) -> Iterator[Group]:
    yield group
    for child in group.children:
        yield from all_groups(child)


def size_of(group: Group) -> int:
    """The fewest members that satisfy it, with all its stages begun."""
    named = sorted(size_of(child) for child in group.children if child.name != EACH)
    if group.least_children is None:
        return max(group.minimum, sum(named))
    each = sum(size_of(child) for child in group.children if child.name == EACH)
    return max(group.minimum, sum(named[: group.least_children]) + each * group.least_children)
