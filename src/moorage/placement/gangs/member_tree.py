"""A gang's members, sorted into its groups: which of those that wait are needed, and who can be spared."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from moorage.placement.gangs.groups import EACH, Group, Path, Position, child_named, size_of


class Shortfall(NamedTuple):
    """A group that has too few members, even with those that wait."""

    path: Path
    needed: int


class Growth(NamedTuple):
    """Waiting members that can join a satisfied group only together."""

    members: list[str]
    opens: "MemberTree | None" = None
    """The group that they satisfy. None for a member that can join alone."""


class MemberTree:
    """One group. Members go by id, and those that wait are kept in the order in which they are wanted."""

    def __init__(self, group: Group, path: Path = ()) -> None:
        self.group = group
        self.path = path
        self.present: list[str] = []
        """Those that run or have succeeded, in it or below it."""
        self.waiting: list[str] = []
        self.children = {
            child.name: MemberTree(child, (*path, child.name))
            for child in group.children
            if child.name != EACH
        }
        self._own_waiting: list[str] = []
        """Those that are in none of its children."""

    @classmethod
    def of(
        cls, root: Group, positions: Mapping[str, Position], present: Iterable[str], waiting: Iterable[str]
    ) -> "MemberTree":
        tree = cls(root)
        for member in present:
            for node in tree._along(positions.get(member, Position()).path):
                node.present.append(member)
        for member in waiting:
            for node in tree._along(positions.get(member, Position()).path):
                node.waiting.append(member)
            node._own_waiting.append(member)
        return tree

    def _along(self, path: Path) -> Iterator["MemberTree"]:
        node = self
        yield node
        for name in path:
            if name not in node.children:
                group = child_named(node.group, name)
                if group is None:
                    return
                node.children[name] = MemberTree(group, (*node.path, name))
            node = node.children[name]
            yield node

    def lacking(self) -> int:
        """How many more members it needs at least."""
        needed, optional, count = self._wanted_children()
        fewest = sorted(child.lacking() for child in optional)[:count]
        in_groups_not_seen_yet = (count - len(fewest)) * sum(
            size_of(one) for one in self.group.children if one.name == EACH
        )
        in_children = sum(child.lacking() for child in needed) + sum(fewest) + in_groups_not_seen_yet
        return max(self.group.minimum - len(self.present), in_children)

    @property
    def awaits_stand_ins(self) -> bool:
        return self.group.stand_in is not None and not (self.present or self.waiting)

    def pick(self, *, with_stand_ins: bool = False) -> list[str] | Shortfall:
        """The waiting members that would satisfy it. `with_stand_ins` skips children that await some."""
        needed, optional, count = self._wanted_children()
        picked: dict[str, None] = {}
        for child in needed:
            found = [] if with_stand_ins and child.awaits_stand_ins else child.pick()
            if isinstance(found, Shortfall):
                return found
            picked |= dict.fromkeys(found)
        for child in optional:
            if count and not isinstance(found := child.pick(), Shortfall):
                picked |= dict.fromkeys(found)
                count -= 1
        if count:
            return Shortfall(self.path, size_of(self.group))

        wanted = self.group.minimum - len(self.present)
        growth = self._all_growth()
        while len(picked) < wanted:
            unit = next(growth, None)
            if unit is None:
                return Shortfall(self.path, self.group.minimum)
            picked |= dict.fromkeys(unit.members)
        return list(picked)

    def next_growth(self) -> Iterator[Growth]:
        """For a satisfied group: the waiting members that could join it now."""
        yield from (Growth([member]) for member in self._own_waiting)
        for child in self._most_advanced_first(self.children.values()):
            found = child.pick() if child.waiting else None
            if found == []:
                yield from child.next_growth()
            elif isinstance(found, list):
                yield Growth(found, child)

    def spares(self) -> dict[str, list[str]]:
        """For a tree that was given its running members as if they waited.

        Returns those that the gang can do without, each with all the members that would go with it.
        """
        picked = self.pick()
        if isinstance(picked, Shortfall):
            return {}
        units = {member: [member] for member in self.waiting}
        needed = set(picked)
        for members, opened in self._all_growth():
            if opened and opened.group.late:
                needed.update(members)
            elif opened:
                units |= dict.fromkeys(members, opened.waiting)
        return {member: unit for member, unit in units.items() if member not in needed}

    def _all_growth(self) -> Iterator[Growth]:
        """Each comes after those that it depends on."""
        yield from (Growth([member]) for member in self._own_waiting)
        for child in self._most_advanced_first(self.children.values()):
            found = child.pick() if child.waiting else None
            if isinstance(found, list):
                yield Growth(found, child)
                yield from child._all_growth()

    def _wanted_children(self) -> tuple[list["MemberTree"], list["MemberTree"], int]:
        """Those that it needs; and those of which it needs some, with how many."""
        children = list(self.children.values())
        if self.group.least_children is not None:
            return [], self._most_advanced_first(children), self.group.least_children
        # The pods of a stage that has finished may have been deleted.
        is_past_first_stage = any(child.group.late and child._has_members for child in children)

        def is_needed(child: "MemberTree") -> bool:
            if child.group.late:
                return bool(child.present)
            return child.group.name != EACH and (child._has_members or not is_past_first_stage)

        return list(filter(is_needed, children)), [], 0

    @property
    def _has_members(self) -> bool:
        return bool(self.present or self.waiting)

    @staticmethod
    def _most_advanced_first(children: Iterable["MemberTree"]) -> list["MemberTree"]:
        return sorted(
            children, key=lambda child: (not child.present, bool(child.present and child.lacking()))
        )
