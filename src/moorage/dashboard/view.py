"""All that the page shows at one moment.

Answers are built one at a time, and a view in slices of 2 ms. However many people look, they get about a
fifth of the event loop's time: an answer is not begun until those before it have been paid for with rest.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import msgspec

from moorage import clock
from moorage.dashboard.boards import boards
from moorage.dashboard.cards import NodeView
from moorage.dashboard.nodes import NodeList
from moorage.dashboard.pages import Page, PodQuery, ViewQuery
from moorage.dashboard.racks import Racks, RacksView
from moorage.dashboard.samples import Point, Samples
from moorage.dashboard.scope import FLEET, Scope
from moorage.dashboard.teams import TeamsView, teams_view
from moorage.dashboard.waiting import WaitingList, WaitingView
from moorage.dashboard.waiting_index import WaitingIndex
from moorage.ledger.card_states import StateSplit
from moorage.placement.model.pausable import Steps
from moorage.runtime.dashboard_rows import DashboardRow
from moorage.runtime.explanations import Explanation, explain_now
from moorage.runtime.pacing import pace
from moorage.runtime.runtime import Runtime

_SLICE_SECONDS = 0.002
_REST_PER_WORK = 4
_LONGEST_REST_SECONDS = 2
_MOST_GROUPS = 5
_MOST_NODES_IN_A_GROUP = 4


class View(msgspec.Struct, rename="camel"):
    now: float
    team: str
    """Empty for the whole fleet."""
    is_administrator: bool
    components: list[str]
    stale: list[str]
    """The kinds that cannot be watched at present."""
    hosts: int
    cards: StateSplit
    lendable: int
    whole_free: int
    overbooked: int
    models: list[tuple[str, StateSplit]]
    nodes: Page[NodeView]
    racks: RacksView
    teams: TeamsView
    waiting: WaitingView
    past: list[Point]
    boards: dict[str, Page[DashboardRow]]


class ExplanationView(msgspec.Struct, rename="camel"):
    explanation: Explanation
    """With its first groups of nodes, and the first nodes of each."""
    group_sizes: list[int]
    """How many nodes each group has, also those that are left out."""


class Viewer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._racks = Racks(runtime)
        self._nodes = NodeList(runtime, self._racks)
        self._waiting = WaitingIndex(runtime)
        self._waiting_list = WaitingList(runtime, self._waiting)
        self.samples = Samples(runtime, self._waiting)
        self._lock = asyncio.Lock()
        self._rested_at = 0.0

    async def view(self, query: ViewQuery, scope: Scope = FLEET) -> View:
        async with self._turn():
            return await pace(self._build(query, scope), _SLICE_SECONDS)

    async def explanation(self, query: PodQuery, scope: Scope = FLEET) -> ExplanationView | None:
        """None alike for a pod that does not exist, and for another team's."""
        async with self._turn():
            pod = self._runtime.pods.get(query.pod)
            if pod is None or not scope.audience.sees(pod.metadata.namespace):
                return None
            explanation = await explain_now(self._runtime, pod, scope.audience)
        first = [
            msgspec.structs.replace(group, nodes=group.nodes[:_MOST_NODES_IN_A_GROUP])
            for group in explanation.refused[:_MOST_GROUPS]
        ]
        sizes = [len(group.nodes) for group in explanation.refused]
        return ExplanationView(msgspec.structs.replace(explanation, refused=first), sizes)

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._lock:
            await asyncio.sleep(max(self._rested_at - clock.monotonic(), 0))
            began = time.thread_time()
            yield
            # This counts what ran between the slices too, so a busy controller rests longer.
            rest = _REST_PER_WORK * (time.thread_time() - began)
            self._rested_at = clock.monotonic() + min(rest, _LONGEST_REST_SECONDS)

    def _build(self, query: ViewQuery, scope: Scope) -> Steps[View]:
        runtime = self._runtime
        card_statistics = runtime.card_statistics
        waiting = yield from self._waiting_list.view(query, scope)
        rows = yield from boards(runtime, query, scope)
        teams = yield from teams_view(runtime, self._waiting, query, scope)
        yield from card_statistics.refresh()
        fleet = card_statistics.fleet()
        return View(
            now=runtime.ledger.now,
            team=scope.team,
            is_administrator=scope.is_administrator,
            components=[component.name for component in runtime.components],
            stale=sorted(kind.plural for kind, informer in runtime.informers.items() if informer.failing),
            hosts=len(card_statistics.hosts),
            cards=fleet.split,
            lendable=fleet.lendable,
            whole_free=fleet.whole_free,
            overbooked=card_statistics.overbooked,
            models=[(model, count.split) for model, count in card_statistics.models()],
            past=self.samples.points(scope.team, query.past),
            racks=(yield from self._racks.view(query)),
            nodes=(yield from self._nodes.page(query, scope)),
            teams=teams,
            waiting=waiting,
            boards=rows,
        )
