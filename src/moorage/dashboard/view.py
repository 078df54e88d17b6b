"""All that the page shows at one moment.

Views are built one at a time, in slices of 2 ms. However many people look, they get about a fifth of the
event loop's time: a view is not begun until those before it have been paid for with rest.
"""

import asyncio
import time
from collections import Counter, defaultdict
from typing import Any

import msgspec

from moorage import clock
from moorage.api.fields import seconds
from moorage.api.k8s.pods import Pod
from moorage.dashboard.nodes import NodeList, NodeView
from moorage.dashboard.pages import Page, Query, mentions, page
from moorage.ledger.card_states import StateSplit
from moorage.placement.model.pausable import Steps
from moorage.runtime.dashboard_rows import (
    DashboardRow,
    FaultRow,
    FunctionRow,
    PoolRow,
    RentalRow,
    RolloutRow,
    TimelineRow,
)
from moorage.runtime.pacing import pace
from moorage.runtime.runtime import Runtime
from moorage.runtime.unbound import why_waiting

_SLICE_SECONDS = 0.002
_REST_PER_WORK = 4
_LONGEST_TEXT = 1000
_BOARDS: dict[str, tuple[type[DashboardRow], int]] = {
    "timeline": (TimelineRow, 10),
    "pools": (PoolRow, 4),
    "rentals": (RentalRow, 4),
    "faults": (FaultRow, 5),
    "rollouts": (RolloutRow, 5),
    "functions": (FunctionRow, 5),
}
"""The kind of row in each list that the components fill, and how many are on a page."""
_WAITING_PAGE = 5


class WaitingRow(msgspec.Struct):
    """A pod, or the members of one gang, for which the oldest speaks."""

    name: str
    members: int
    """0 for a pod that is in no gang."""
    reason: str
    message: str
    since: float


class View(msgspec.Struct):
    now: float
    jobs: list[str]
    stale: list[str]
    """The kinds that cannot be watched at present."""
    hosts: int
    cards: StateSplit
    overbooked: int
    models: list[tuple[str, StateSplit]]
    nodes: Page[NodeView]
    reasons: list[tuple[str, int]]
    """How many pods wait for each reason."""
    waiting: Page[WaitingRow]
    boards: dict[str, Page[DashboardRow]]


class Viewer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._nodes = runtime, NodeList(runtime.ledger, runtime.card_statistics)
        self._turn = asyncio.Lock()
        self._rested_at = 0.0

    async def view(self, query: Query) -> View:
        async with self._turn:
            await asyncio.sleep(max(self._rested_at - clock.monotonic(), 0))
            began = time.thread_time()
            view = await pace(self._build(query), _SLICE_SECONDS)
            # This counts what ran between the slices too, so a busy controller rests longer.
            self._rested_at = clock.monotonic() + min(_REST_PER_WORK * (time.thread_time() - began), 2)
            return view

    def _build(self, query: Query) -> Steps[View]:
        runtime, card_statistics = self._runtime, self._runtime.card_statistics
        reasons, waiting = yield from self._waiting(query)
        boards = yield from self._boards(query)
        yield from card_statistics.refresh()
        models, hosts = [(m, c.split) for m, c in card_statistics.models()], len(card_statistics.hosts)
        return View(
            now=runtime.ledger.now,
            jobs=[component.name for component in runtime.components],
            stale=sorted(kind.plural for kind, informer in runtime.informers.items() if informer.failing),
            hosts=hosts,
            cards=card_statistics.fleet().split,
            overbooked=card_statistics.overbooked,
            models=models,
            nodes=(yield from self._nodes.page(query)),
            reasons=reasons,
            waiting=waiting,
            boards=boards,
        )

    def _waiting(self, query: Query) -> Steps[tuple[list[tuple[str, int]], Page[WaitingRow]]]:
        """Longest wait first. Pods are put in a list for each second, which leaves little to sort."""
        reasons, by_second, words = Counter[str](), defaultdict[float, list[Pod]](list), query.words
        for pod in list(self._runtime.unbound.values()):
            reason, message = why_waiting(pod)
            gang = self._runtime.gang_of(pod)
            if not words or mentions(f"{pod.key} {gang} {reason} {message}".casefold(), words):
                reasons[reason] += 1
                by_second[seconds(pod.metadata.creation_timestamp)].append(pod)
            yield
        oldest, members = list[Pod](), Counter[str]()
        for pod in (pod for second in sorted(by_second) for pod in by_second[second]):
            gang = self._runtime.gang_of(pod)
            members[gang] += 1
            if not gang or members[gang] == 1:
                oldest.append(pod)
            yield
        return reasons.most_common(), page(
            oldest,
            query.waiting,
            _WAITING_PAGE,
            lambda pod: _waiting_row(pod, self._runtime.gang_of(pod), members),
        )

    def _boards(self, query: Query) -> Steps[dict[str, Page[DashboardRow]]]:
        found, words = defaultdict[type[DashboardRow], list[tuple[Any, DashboardRow]]](list), query.words
        for component in self._runtime.components:
            for row in component.dashboard_rows():
                if not words or mentions(f"{row.name} {row.state} {row.detail}".casefold(), words):
                    found[type(row)].append(((*row.rank, row.name), row))
                yield
        boards = {}
        for name, (kind, size) in _BOARDS.items():
            ranked = sorted(found[kind], key=lambda pair: pair[0])
            boards[name] = page(ranked, getattr(query, name), size, lambda pair: _shortened(pair[1]))
            yield
        return boards


def _waiting_row(pod: Pod, gang: str, members: Counter[str]) -> WaitingRow:
    reason, message = why_waiting(pod)
    since = seconds(pod.metadata.creation_timestamp)
    return WaitingRow(gang or pod.key, members[gang] if gang else 0, reason, message[:_LONGEST_TEXT], since)


def _shortened(row: DashboardRow) -> DashboardRow:
    return msgspec.structs.replace(row, detail=row.detail[:_LONGEST_TEXT])
