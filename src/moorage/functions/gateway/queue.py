"""One version's queue: calls in order of arrival, and each instance's free places."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from moorage.functions.decisions.balancing import Balancer, Engine, SeenBlocks
from moorage.functions.gateway.rates import RateMeter, TokenMeter


@dataclass(slots=True, eq=False)
class Worker(Engine):
    """An instance, as its queue sees it."""

    name: str
    url: str = ""
    """Empty while it takes no call."""
    places: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    draining_at: int = 0
    """The generation of its record, while that says that it drains."""
    carried: int = 0
    """Calls that the queue's last owner still runs on it."""
    resting: bool = False
    is_closed: bool = False
    adapters: dict[str, str] = field(default_factory=dict)
    """Those that its engine has loaded, with their paths."""

    restarts: int = 0

    def forget_engine(self) -> None:
        """For a container that has restarted."""
        self.seen = SeenBlocks()
        self.adapters = {}


class _Peaks:
    """The highest of the values of a sliding span of time."""

    def __init__(self) -> None:
        self._peaks: deque[tuple[float, int]] = deque()

    def add(self, now: float, value: int, seconds: float) -> int:
        while self._peaks and self._peaks[-1][1] <= value:
            self._peaks.pop()
        self._peaks.append((now, value))
        while self._peaks[0][0] < now - seconds:
            self._peaks.popleft()
        return self._peaks[0][1]


class CallQueue:
    def __init__(self, now: float) -> None:
        self.workers: dict[str, Worker] = {}
        """By the UID of their records."""
        self.waiting: OrderedDict[str, tuple[asyncio.Future[Worker | None], Sequence[int]]] = OrderedDict()
        """By id: each call's turn, and the blocks of its prompt."""
        self.running = self.carried = 0
        self.meter = RateMeter()
        self.token_meter = TokenMeter()
        self.balancer: Balancer | None = None
        """For a language model."""
        self.engines_wanted = 0
        self.last_active = now
        self.reported = 0
        self._peak = 0
        self._demands = _Peaks()
        self._engine_counts = _Peaks()

    @property
    def demand(self) -> int:
        return len(self.waiting) + self.running + self.carried

    def take(self, blocks: Sequence[int] = ()) -> Worker | None:
        """A place at once, unless others wait for one."""
        worker = None if self.waiting else self._occupy(blocks)
        self._peak = max(self._peak, self.demand)
        return worker

    def join(
        self, call_id: str, blocks: Sequence[int] = (), *, first: bool = False
    ) -> asyncio.Future[Worker | None]:
        """Resolves to a place, or to None if the call must be routed afresh. To give up, call `leave`."""
        turn: asyncio.Future[Worker | None] = asyncio.get_running_loop().create_future()
        self.waiting[call_id] = (turn, blocks)
        if first:
            self.waiting.move_to_end(call_id, last=False)
        self._peak = max(self._peak, self.demand)
        return turn

    def leave(self, call_id: str, turn: asyncio.Future[Worker | None]) -> None:
        self.waiting.pop(call_id, None)
        if turn.done() and not turn.cancelled() and (worker := turn.result()):
            self.release(worker)

    def release(self, worker: Worker) -> None:
        worker.busy -= 1
        self.running -= 1
        if worker.is_closed and not worker.busy:
            self.workers = {name: other for name, other in self.workers.items() if other is not worker}
        self.dispatch()

    def rest(self, worker: Worker, seconds: float) -> None:
        """Pass over an instance that refuses connections, since its pod's status lags."""

        def wake() -> None:
            worker.resting = False
            self.dispatch()

        if not worker.resting:
            worker.resting = True
            asyncio.get_running_loop().call_later(seconds, wake)

    def dispatch(self) -> None:
        while self.waiting:
            call_id, (turn, blocks) = next(iter(self.waiting.items()))
            if not turn.done():
                if (worker := self._occupy(blocks)) is None:
                    return
                turn.set_result(worker)
            del self.waiting[call_id]

    def dismiss(self) -> None:
        while self.waiting:
            _, (turn, _) = self.waiting.popitem(last=False)
            if not turn.done():
                turn.set_result(None)

    def position(self, call_id: str) -> int:
        """1 for the next call, and 0 for one that does not wait."""
        return next((place for place, other in enumerate(self.waiting, 1) if other == call_id), 0)

    def close_all_but(self, kept: Iterable[str]) -> None:
        for record_id in self.workers.keys() - kept:
            self.close(record_id)

    def close(self, record_id: str) -> None:
        """It is forgotten once its calls have ended."""
        if worker := self.workers.get(record_id):
            worker.url = ""
            worker.is_closed = True
            if not worker.busy:
                del self.workers[record_id]

    def peak(self, now: float, seconds: float) -> int:
        """The highest demand of the last `seconds`. A call that came and went between two looks counts."""
        latest, self._peak = max(self._peak, self.demand), self.demand
        if latest:
            self.last_active = now
        return self._demands.add(now, latest, seconds)

    def peak_of_engines(self, now: float, seconds: float) -> int:
        return self._engine_counts.add(now, min(self.engines_wanted, self.demand), seconds)

    def _occupy(self, blocks: Sequence[int]) -> Worker | None:
        chosen = self._balanced(self.balancer, blocks) if self.balancer else self._least_busy()
        if chosen:
            chosen.busy += 1
            self.running += 1
        return chosen

    def _least_busy(self) -> Worker | None:
        best = None
        for worker in self.workers.values():
            if best and best.busy <= worker.busy:
                continue
            if worker.url and not worker.resting and worker.busy < worker.places:
                best = worker
        return best

    def _balanced(self, balancer: Balancer, blocks: Sequence[int]) -> Worker | None:
        ready = [worker for worker in self.workers.values() if worker.url and not worker.resting]
        free = [worker for worker in ready if worker.busy < worker.places]
        return balancer.choose(free, ready, blocks) if free else None
