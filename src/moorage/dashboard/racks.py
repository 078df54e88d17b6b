"""Cards summed by each level of the default Topology. A *rack* here is a domain of any of its levels."""

from collections import Counter

import msgspec

from moorage.dashboard.pages import Page, ViewQuery, natural_order, page
from moorage.ledger.card_states import StateSplit
from moorage.placement.model.pausable import Steps
from moorage.placement.model.topology import Levels, above_nodes
from moorage.runtime.card_statistics import CardCount, HostCards, total
from moorage.runtime.runtime import Runtime

_PAGE = 12
_NO_LABEL = "-"
"""No label can have this value."""


class RackRow(msgspec.Struct, rename="camel"):
    name: str
    """Its values from the widest level down, with slashes between."""
    cards: StateSplit
    whole_free: int
    nodes: int
    idle_nodes: int
    """Those whose cards are all free."""


class RacksView(msgspec.Struct):
    levels: Levels
    level: str
    page: Page[RackRow]


class _Rack:
    def __init__(self, name: str) -> None:
        self.name = name
        self.order = natural_order(name)
        self.cards = CardCount()
        self.nodes = Counter[bool]()
        """By whether they are idle."""

    def row(self) -> RackRow:
        return RackRow(
            self.name, self.cards.split, self.cards.whole_free, self.nodes.total(), self.nodes[True]
        )


class Racks:
    """The sums follow each host as it is counted again."""

    def __init__(self, runtime: Runtime) -> None:
        self._listers = runtime.engine.listers
        self._card_statistics = runtime.card_statistics
        self._levels: Levels = ()
        self._racks: dict[str, dict[str, _Rack]] = {}
        """By level and name."""
        self._counted: dict[str, HostCards] = {}
        """By name: the hosts that are in the sums."""
        self._card_statistics.listeners.append(self._on_host)

    def view(self, query: ViewQuery) -> Steps[RacksView]:
        levels = above_nodes(self._listers.default_topology)
        if levels != self._levels:
            yield from self._count_afresh(levels)
        if not levels:
            return RacksView((), "", Page(0, 0, _PAGE, []))
        level = query.level if query.level in levels else levels[-1]
        racks = sorted(self._racks[level].values(), key=lambda rack: rack.order)
        return RacksView(levels, level, page(racks, query.racks, _PAGE, _Rack.row))

    def contains(self, rack: str, host: HostCards) -> bool:
        return rack in self._names(host)

    def _names(self, host: HostCards) -> list[str]:
        """Of its rack at each level."""
        values = [host.labels.get(label) or _NO_LABEL for label in self._levels]
        return ["/".join(values[: depth + 1]) for depth in range(len(values))]

    def _count_afresh(self, levels: Levels) -> Steps[None]:
        self._levels = levels
        self._racks = {level: {} for level in levels}
        self._counted = {}
        hosts = self._card_statistics.hosts
        for row in list(hosts):
            if row in hosts and hosts[row].name not in self._counted:
                self._count(hosts[row], 1)
            yield

    def _on_host(self, old: HostCards | None, new: HostCards | None) -> None:
        if old and self._counted.get(old.name) is old:
            self._count(old, -1)
        if new and self._levels:
            # A node that has left and come back may have another row, which can be counted first.
            if new.name in self._counted:
                self._count(self._counted[new.name], -1)
            self._count(new, 1)

    def _count(self, host: HostCards, sign: int) -> None:
        if sign > 0:
            self._counted[host.name] = host
        else:
            del self._counted[host.name]
        cards = total(host.by_model.values())
        is_idle = 0 < cards.whole_free == cards.cards
        for level, name in zip(self._levels, self._names(host), strict=True):
            racks = self._racks[level]
            if name not in racks:
                racks[name] = _Rack(name)
            racks[name].cards = racks[name].cards.plus(cards, sign)
            racks[name].nodes[is_idle] += sign
            if not racks[name].nodes.total():
                del racks[name]
