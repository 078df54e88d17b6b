"""Where in the network each group of a pod set should go, judged by arrays.

A group with a required level gets a *domain*, which binds its members. Every group of a gang that has levels
also gets a *region*: as few racks as would hold it. A member that finds no room there goes elsewhere.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from moorage.api.k8s.selectors import Selector
from moorage.placement.gangs.bounds import Anchors
from moorage.placement.gangs.gang import PodSet
from moorage.placement.gangs.groups import Group, Path, groups_along
from moorage.placement.gangs.room import Batch, Room, batches_of
from moorage.placement.model.columns import Counts, Mask, Scores
from moorage.placement.model.compact import ROUNDING, compact_region
from moorage.placement.model.requests import Request
from moorage.placement.model.topology import Domain, Levels, above_nodes, down_to
from moorage.placement.plugins.node_affinity import hosts_best_avoided
from moorage.placement.plugins.recent_failures import hosts_to_avoid
from moorage.placement.queue.waiting import Waiting


@dataclass
class Part:
    """A pod set's members in one group. Only the groups that name a level are parts of their own."""

    group: Group
    path: Path = ()
    members: list[Waiting] = field(default_factory=list)
    own: list[Waiting] = field(default_factory=list)
    """Those that are in none of its children."""
    children: dict[Path, "Part"] = field(default_factory=dict)


def as_parts(pod_set: PodSet, members: Sequence[Waiting]) -> Part:
    root = Part(pod_set.terms.root, members=list(members))
    for member in members:
        part = root
        for path, group in groups_along(root.group, pod_set.position(member).path):
            if path and (group.required or group.preferred):
                part = part.children.setdefault(path, Part(group, path))
                part.members.append(member)
        part.own.append(member)
    return root


class Layout:
    """`requests` are the members', by id. `near` are the hosts that each was nominated for."""

    def __init__(
        self, room: Room, pod_set: PodSet, requests: Mapping[str, Request], near: Mapping[str, str]
    ) -> None:
        self._room = room
        self._columns = room.engine.listers.columns
        self._pod_set = pod_set
        self._levels = pod_set.terms.levels
        self._requests = requests
        self._near = near
        self._anchors = Anchors(pod_set.terms, pod_set.running)
        self._running_rows: dict[Path, list[int]] = {}
        for member in pod_set.running:
            if host_state := room.view.host_state(member.host.name):
                for depth in range(len(member.path) + 1):
                    self._running_rows.setdefault(member.path[:depth], []).append(host_state.row)
        self._placed = np.zeros(len(room.view.generations), np.int64)

    def note_placed(self, row: int) -> None:
        """An empty fleet's arrays do not see the members that a plan has placed."""
        if self._room.capacity_view is not None and row < len(self._placed):
            self._placed[row] += 1

    def domains(
        self,
        part: Part,
        label: str,
        within: Selector = (),
        region: Mask | None = None,
        most: int | None = None,
    ) -> list[Domain]:
        """Those of a level that might hold the part, best first."""
        levels = down_to(self._levels, label)
        paths = self._columns.paths(self._room.view, levels)
        codes = np.flatnonzero(self._times_over(part, levels, within) + ROUNDING >= 1)
        if label == part.group.required and (anchor := self._anchors.domain(part.path)):
            codes = codes[codes == paths.numbers.get(anchor)]
        if len(codes) > 1:
            keys = [key[codes] for key in self._drawbacks(part, levels, region)]
            codes = codes[np.lexsort(keys[::-1])]
        return [paths.values[code] for code in codes[:most].tolist()]

    def is_running(self, part: Part) -> bool:
        return part.path in self._running_rows

    def has_room_for_children(self, part: Part) -> bool:
        """False if too few domains could hold its slices, or none one of its groups."""
        batches = self._batches(part)
        if len(batches) == 1 and not self._running_rows:
            most = self._in_whole_slices(part, self._room.most(batches[0].request))
            if most.sum() + ROUNDING < batches[0].size:
                return False
        largest = max(part.children.values(), key=lambda child: len(child.members), default=None)
        return not (largest and largest.group.required) or bool(
            self.domains(largest, largest.group.required, most=1)
        )

    def most_in_one_domain(self, part: Part, label: str) -> int:
        """How many of its members the roomiest domain has room for, about."""
        times_over = self._times_over(part, down_to(self._levels, label), ())
        return int(min(times_over.max(initial=0), 1) * len(part.members) + ROUNDING)

    def region(self, part: Part, within: Selector, outer: Mask | None) -> Mask | None:
        """None if it has no levels left to be compact in, or if there is no free room for all."""
        levels = self._levels_to_pack(part)
        batches = self._batches(part)
        lead = batches[0]
        # Nobody asked for racks here, so what the pods themselves prefer comes first.
        if not levels or (not part.group.preferred and _has_preferences(lead.request)):
            return None
        view = self._room.view
        free = self._room.free(lead.request) * self._columns.matching(view, within)
        avoided = self._avoided(lead.request)
        tries = [free * outer, free] if outer is not None else [free]
        if avoided is not None:
            tries.insert(0, tries[0] * ~avoided)
        wanted = _in_members_of(lead, batches)
        near = self._near_hosts(part)
        for room in tries:
            found = compact_region(
                self._columns, view, levels, self._in_whole_slices(part, room), wanted, near
            )
            if found is not None:
                return found
        return None

    def _drawbacks(self, part: Part, levels: Levels, region: Mask | None) -> Iterator[Mask | Scores]:
        """What domains are sorted by, the weightiest first. Each is by domain, and lower is better."""
        paths = self._columns.paths(self._room.view, levels)
        batches = self._batches(part)
        request = batches[0].request
        free = self._in_whole_slices(part, self._room.free(request))
        wanted = _in_members_of(batches[0], batches) - ROUNDING

        # It does not run there, and is not nominated there.
        yield paths.sums(self._near_hosts(part)) == 0
        # Less of it would be in its team's slots.
        if self._room.has_slots(request):
            yield -np.minimum(paths.sums(self._room.in_slots(request)), wanted)
        # It would have to leave the region, or use hosts that are best avoided.
        if region is not None:
            yield paths.sums(free * region) < wanted
        if (avoided := self._avoided(request)) is not None:
            yield paths.sums(free * ~avoided) < wanted
        # Room would have to be made, or it would span racks.
        room = paths.sums(free)
        yield room < wanted
        yield self._is_broken_up(part, levels, free, wanted)
        # It would leave more over; or, where room has to be made, there is less to begin with.
        yield np.where(room >= wanted, room, -room)

    def _levels_to_pack(self, part: Part) -> Levels:
        levels = above_nodes(self._levels)
        if part.group.preferred:
            levels = max(levels, down_to(self._levels, part.group.preferred), key=len)
        is_settled = part.group.required and len(down_to(self._levels, part.group.required)) >= len(levels)
        return () if is_settled else levels

    def _batches(self, part: Part) -> list[Batch]:
        return batches_of(self._requests[member.id] for member in part.members)

    def _times_over(self, part: Part, levels: Levels, within: Selector) -> Scores:
        """By domain, how many times it could hold the part at most."""
        paths = self._columns.paths(self._room.view, levels)
        allowed = self._columns.matching(self._room.view, within)
        batches = self._batches(part)
        each = []
        for batch in batches:
            most = self._room.most(batch.request) * allowed
            if len(batches) > 1:
                each.append(paths.sums(most) / batch.size)
                continue
            if len(most) == len(self._placed) and self._placed.any():
                most = (most - self._placed).clip(0)
            each.append(paths.sums(self._in_whole_slices(part, most)) / batch.size)
        return np.asarray(np.min(each, axis=0))

    def _in_whole_slices(self, part: Part, room: Counts | Scores) -> Scores:
        """Room that is too little for a whole slice is no room. Each host of a domain loses a like part."""
        children = list(part.children.values())
        sorts = {(child.group.required, len(child.members)) for child in children}
        if part.own or len(sorts) != 1 or not children[0].group.required or self._running_rows:
            return np.asarray(room, np.float64)
        ((label, size),) = sorts
        room = self._in_whole_slices(children[0], room)
        totals = self._columns.paths(self._room.view, down_to(self._levels, label)).totals(room)
        return np.asarray(room * ((totals + ROUNDING) // size * size) / totals.clip(ROUNDING))

    def _is_broken_up(self, part: Part, levels: Levels, free: Scores, wanted: float) -> Mask:
        """By domain of `levels`: whether no single rack in it has room for all."""
        paths = self._columns.paths(self._room.view, levels)
        narrower = self._levels_to_pack(part)
        if not narrower:
            return np.zeros(len(paths.numbers), np.bool_)
        in_roomy_rack = self._columns.paths(self._room.view, narrower).totals(free) >= wanted
        return np.asarray(paths.sums(in_roomy_rack) == 0)

    def _near_hosts(self, part: Part) -> Mask:
        view = self._room.view
        nominated = (view.host_state(self._near.get(one.id, one.nominated)) for one in part.members)
        near = np.zeros(len(view.generations), np.bool_)
        near[[*self._running_rows.get(part.path, ()), *(one.row for one in nominated if one)]] = True
        return near

    def _avoided(self, request: Request) -> Mask | None:
        cycle_state = self._room.engine.cycle_state(self._room.view, request)
        failed = hosts_to_avoid(cycle_state)
        avoided = hosts_best_avoided(cycle_state) | (False if failed is None else failed)
        return avoided if avoided.any() else None


def _in_members_of(lead: Batch, batches: Sequence[Batch]) -> float:
    """The size of all the batches, by their cards."""
    if not lead.cards_each:
        return lead.size
    return -(-sum(batch.size * batch.cards_each for batch in batches) // lead.cards_each)


def _has_preferences(request: Request) -> bool:
    likes = request.pod_info and request.pod_info.likes
    return bool(request.preferred_nodes or request.spreads or likes)
