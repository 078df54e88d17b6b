"""Arrays with one value per host, recomputed only for the hosts whose generations have changed."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from moorage.api.k8s.selectors import NodeSelector, NodeSelectorTerm, Requirement, Selector
from moorage.ledger.host_state import HostState
from moorage.ledger.hosts import Host
from moorage.ledger.ledger import Generations, LedgerView
from moorage.placement.model.topology import Levels, domain_of

Mask = NDArray[np.bool_]
Counts = NDArray[np.int64]
Scores = NDArray[np.float64]

_MOST_COLUMNS = 256
V = TypeVar("V")


class Recent(Generic[V]):
    """A cache that forgets the entry used longest ago."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: OrderedDict[Hashable, V] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> V | None:
        value = self._entries.get(key)
        if value is not None:
            self._entries.move_to_end(key)
        return value

    def put(self, key: Hashable, value: V) -> V:
        self._entries[key] = value
        if len(self._entries) > self._size:
            self._entries.popitem(last=False)
        return value

    def values(self) -> Iterable[V]:
        return self._entries.values()

    def clear(self) -> None:
        self._entries.clear()


@dataclass(slots=True)
class _Column:
    generations: Generations
    values: NDArray[Any]
    only: Mask | None = None


@dataclass(slots=True)
class Domains:
    """A node label, or a path of them. `codes` numbers its values by row, with 0 for a host without it."""

    codes: Counts
    numbers: dict[Any, int] = field(default_factory=lambda: {None: 0})
    values: list[Any] = field(default_factory=lambda: [None])
    """By number."""

    def totals(self, counts: NDArray[Any]) -> Scores:
        """For each host, the sum of `counts` over its domain; 0 for a host in none."""
        return self.sums(counts).take(self.codes)

    def sums(self, counts: NDArray[Any]) -> Scores:
        """The same, by the number of the domain."""
        # Most counts are of a few pods.
        rows = (counts != 0).nonzero()[0]
        sums = np.asarray(np.bincount(self.codes[rows], counts[rows], len(self.numbers)), np.float64)
        sums[0] = 0
        return sums


class Columns:
    """The arrays returned belong to the cache: read them, and do not keep or change them."""

    def __init__(self) -> None:
        self._columns: Recent[_Column] = Recent(_MOST_COLUMNS)
        self._labels: Recent[tuple[_Column, Domains]] = Recent(_MOST_COLUMNS)

    def get(
        self,
        view: LedgerView,
        generations: Generations,
        key: Hashable,
        read: Callable[[HostState], Any],
        dtype: type[Any],
        only: Iterable[str] | None = None,
    ) -> NDArray[Any]:
        """`read` of every host state. `key` must name everything else that `read` depends on.

        With `only`, all other hosts have 0.
        """
        column = self._columns.get(key)
        if column is None or len(column.generations) != len(generations):
            column = self._columns.put(
                key, _Column(np.zeros_like(generations), np.zeros(len(generations), dtype))
            )
            if only is not None:
                column.only = np.zeros(len(generations), np.bool_)
                column.only[[host_state.row for host_state in map(view.host_state, only) if host_state]] = (
                    True
                )
        _refresh(column, view, generations, read)
        return column.values

    def domains(self, view: LedgerView, label: str | None) -> Domains:
        """The values of a label, or with None the hosts' names."""
        return self._numbered(
            view, label, lambda host: host.name if label is None else host.labels.get(label)
        )

    def paths(self, view: LedgerView, levels: Levels) -> Domains:
        """The topology domains at the last of the levels."""
        return self._numbered(view, levels, lambda host: domain_of(host.labels, levels))

    def _numbered(self, view: LedgerView, key: Hashable, value_of: Callable[[Host], Hashable]) -> Domains:
        generations = view.host_generations
        entry = self._labels.get(key)
        # Values of hosts long gone pile up in `numbers`, so now and then it starts afresh.
        if (
            entry is None
            or len(entry[0].generations) != len(generations)
            or len(entry[1].numbers) > 2 * len(generations)
        ):
            codes = np.zeros_like(generations)
            entry = self._labels.put(key, (_Column(np.zeros_like(generations), codes), Domains(codes)))
        column, domains = entry
        numbers = domains.numbers

        def read(host_state: HostState) -> int:
            value = value_of(host_state.host)
            if value not in numbers:
                numbers[value] = len(numbers)
                domains.values.append(value)
            return numbers[value]

        _refresh(column, view, generations, read)
        return domains

    def matching(self, view: LedgerView, selector: Selector, *, fields: bool = False) -> Mask:
        """The hosts whose labels, or with `fields` whose names, satisfy `selector`."""
        mask = np.ones(len(view.host_generations), np.bool_)
        for requirement in selector:
            mask &= _meeting(self.domains(view, None if fields else requirement.key), requirement)
        return mask

    def in_term(self, view: LedgerView, term: NodeSelectorTerm) -> Mask:
        if not term.match_expressions and not term.match_fields:
            return np.zeros(len(view.host_generations), np.bool_)
        return self.matching(view, term.match_expressions) & self.matching(
            view, term.match_fields, fields=True
        )

    def selected(self, view: LedgerView, selector: NodeSelector) -> Mask:
        mask = np.zeros(len(view.host_generations), np.bool_)
        for term in selector.node_selector_terms:
            mask |= self.in_term(view, term)
        return mask


def _refresh(
    column: _Column, view: LedgerView, generations: Generations, read: Callable[[HostState], Any]
) -> None:
    changed = column.generations != generations
    if column.only is not None:
        changed &= column.only
    for row in changed.nonzero()[0].tolist():
        column.values[row] = read(view.at(row))
        column.generations[row] = generations[row]


def _meeting(domains: Domains, requirement: Requirement) -> Mask:
    numbers = domains.numbers
    if requirement.operator in ("Exists", "DoesNotExist"):
        return np.asarray((domains.codes != 0) == requirement.is_positive)
    if requirement.operator in ("In", "NotIn"):
        wanted = requirement.operator == "In"
        verdicts = np.full(len(numbers), not wanted)
        verdicts[[numbers[value] for value in requirement.values if value in numbers]] = wanted
    else:
        verdicts = np.array([requirement.admits(value) for value in numbers])
    return verdicts[domains.codes]
