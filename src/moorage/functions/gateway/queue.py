"""One version's queue: calls in order of arrival, and each instance's free places."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from moorage.functions.gateway.rates import Meter


@dataclass(slots=True)
class Berth:
    """An instance, as its queue sees it."""

    name: str
    url: str = ""
    """Empty while it takes no call."""
    places: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    draining_at: int = 0
    """The generation of its record, while that says that it drains."""
    busy: int = 0
    carried: int = 0
    """Calls that the queue's last owner still runs on it."""
    resting: bool = False


class Queue:
    def __init__(self, now: float) -> None:
        self.berths: dict[str, Berth] = {}
        """By the UID of their records."""
        self.waiting: OrderedDict[str, asyncio.Future[Berth | None]] = OrderedDict()
        self.running = self.carried = 0
        self.meter = Meter()
        self.last_active = now
        self.reported = 0
        self._peak = 0
        self._peaks: deque[tuple[float, int]] = deque()

    @property
    def demand(self) -> int:
        return len(self.waiting) + self.running + self.carried

    def take(self) -> Berth | None:
        """A place at once, unless others wait for one."""
        berth = None if self.waiting else self._occupy()
        self._peak = max(self._peak, self.demand)
        return berth

    def join(self, call_id: str, *, first: bool = False) -> asyncio.Future[Berth | None]:
        """Resolves to a place, or to None if the call must be routed afresh. To give up, call `leave`."""
        turn = self.waiting[call_id] = asyncio.get_running_loop().create_future()
        if first:
            self.waiting.move_to_end(call_id, last=False)
        self._peak = max(self._peak, self.demand)
        return turn

    def leave(self, call_id: str, turn: asyncio.Future[Berth | None]) -> None:
        self.waiting.pop(call_id, None)
        if turn.done() and not turn.cancelled() and (berth := turn.result()):
            self.release(berth)

    def release(self, berth: Berth) -> None:
        berth.busy -= 1
        self.running -= 1
        self.dispatch()

    def rest(self, berth: Berth, seconds: float) -> None:
        """Pass over an instance that refuses connections, since its pod's status lags."""

        def wake() -> None:
            berth.resting = False
            self.dispatch()

        if not berth.resting:
            berth.resting = True
            asyncio.get_running_loop().call_later(seconds, wake)

    def dispatch(self) -> None:
        while self.waiting:
            call_id, turn = next(iter(self.waiting.items()))
            if not turn.done():
                if (berth := self._occupy()) is None:
                    return
                turn.set_result(berth)
            del self.waiting[call_id]

    def dismiss(self) -> None:
        while self.waiting:
            _, turn = self.waiting.popitem(last=False)
            if not turn.done():
                turn.set_result(None)

    def position(self, call_id: str) -> int:
        """1 for the next call, and 0 for one that does not wait."""
        return next((place for place, other in enumerate(self.waiting, 1) if other == call_id), 0)

    def close_all_but(self, kept: Iterable[str]) -> None:
        for record_id in self.berths.keys() - kept:
            self.berths[record_id].url = ""
            if not self.berths[record_id].busy:
                del self.berths[record_id]

    def peak(self, now: float, seconds: float) -> int:
        """The highest demand of the last `seconds`. A call that came and went between two looks counts."""
        latest, self._peak = max(self._peak, self.demand), self.demand
        if latest:
            self.last_active = now
        while self._peaks and self._peaks[-1][1] <= latest:
            self._peaks.pop()
        self._peaks.append((now, latest))
        while self._peaks[0][0] < now - seconds:
            self._peaks.popleft()
        return self._peaks[0][1]

    def _occupy(self) -> Berth | None:
        best = None
        for berth in self.berths.values():
            if (
                berth.url
                and berth.busy < berth.places
                and not berth.resting
                and not (best and best.busy <= berth.busy)
            ):
                best = berth
        if best:
            best.busy += 1
            self.running += 1
        return best
