"""Drives the scheduling cycle with a trace: filling an empty fleet, or by the trace's own clock."""

import heapq
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import msgspec

from moorage.errors import InputError, quoted
from moorage.ledger.allowances import MICRO, Allowance
from moorage.ledger.claims import Owner
from moorage.ledger.hosts import Host
from moorage.ledger.ledger import Ledger
from moorage.placement.cycle.cycle import Cycle
from moorage.placement.engine.engine import Engine
from moorage.placement.framework.cycle_state import Listers
from moorage.placement.gangs.groups import GangTerms, Group
from moorage.placement.model.requests import CardPolicy, NodePolicy, Request
from moorage.placement.model.topology import Levels
from moorage.placement.packing.mix import fgd_weights
from moorage.placement.packing.packer import Packer
from moorage.placement.packing.shapes import shape_of
from moorage.placement.queue.backfill import BackfillOptions
from moorage.placement.queue.outcomes import Placed, Refused, Started
from moorage.placement.queue.waiting import Waiting
from moorage.placement.teams import past_use
from moorage.placement.teams.holdings import Holdings
from moorage.simulator.trace import MILLI, MOST_ARRIVALS, NO_TEAM, TracePod

# The order of events within one second.
_FINISHES, _LEAVES, _ARRIVES, _LEAVES_AT_ONCE = range(4)
# A plan that has to be made again waits less than this.
_LAST_TIMER_SECONDS = 1


class Network(NamedTuple):
    """The default Topology, and the level that every gang requires, if any. Gangs prefer the last level."""

    levels: Levels = ()
    required: str = ""
    patience_seconds: float = 0

    def terms(self, size: int) -> GangTerms:
        root = Group(minimum=size, required=self.required, preferred="".join(self.levels[-1:]))
        return GangTerms(root, self.levels, patience_seconds=self.patience_seconds)


class PlacedPod(NamedTuple):
    node: str
    cards: tuple[str, ...]
    waited: float = 0
    """In all, if it was preempted and placed again."""


@dataclass
class Run:
    arrivals: Sequence[TracePod]
    seats: dict[int, PlacedPod] = field(default_factory=dict)
    """Where each arrival went, by its position, if anywhere."""
    curve: list[tuple[float, float]] = field(default_factory=list)
    """Percent of all GPU allocated, against percent arrived or, in a timed run, against seconds."""
    gpu_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """In a timed run, what each team was given."""
    preempted: int = 0
    lost_gpu_seconds: float = 0
    """What preempted pods had run for. They start again from the beginning, or from their last save."""
    first_refused: str = ""
    """In a timed run to the end, the first pod that could never start, and why."""

    def by_load(self) -> dict[int, float]:
        """The published measure: mean allocation over the moments when the load rounds to each percent."""
        moments = defaultdict(list)
        for arrived, allocated in self.curve:
            moments[round(arrived)].append(allocated)
        return {percent: fmean(values) for percent, values in moments.items()}


def capacity_milli(hosts: Sequence[Host]) -> int:
    return MILLI * sum(len(host.cards) for host in hosts)


def sample(
    hosts: Sequence[Host], pods: Sequence[TracePod], load: float, seed: int
) -> tuple[list[Host], list[TracePod]]:
    """The published protocol: shuffle, then draw or delete pods until demand is `load` times capacity."""
    chance = random.Random(seed)
    arrivals = list(pods)
    target = load * capacity_milli(hosts)
    demand = sum(pod.gpu_milli for pod in pods)
    if not demand:
        raise InputError("no pod asks for a GPU, so no load can be reached. Leave --load out.")
    if target / demand * len(pods) > MOST_ARRIVALS:
        raise InputError(f"that load would take more than {MOST_ARRIVALS} pods. Lower --load.")
    chance.shuffle(arrivals)
    if demand > target:
        # The order is random already, so the last pod is a random one.
        while demand > target:
            demand -= arrivals.pop().gpu_milli
    else:
        while demand + (drawn := chance.choice(pods)).gpu_milli <= target:
            arrivals.append(drawn)
            demand += drawn.gpu_milli
    return chance.sample(hosts, len(hosts)), arrivals


def packer_for(policy: NodePolicy, trace: Sequence[TracePod]) -> Packer:
    """Only the FGD baseline is told the trace in advance."""
    told = fgd_weights(shape_of(pod.request) for pod in trace) if policy is NodePolicy.FGD else None
    return Packer(policy, told)


class Replay:
    """One run on a fresh ledger. `tick` is called once per arrival. Pods save their work every so often."""

    def __init__(
        self,
        hosts: Sequence[Host],
        arrivals: Sequence[TracePod],
        packer: Packer,
        tick: Callable[[], None] = lambda: None,
        teams: Mapping[str, Allowance] | None = None,
        backfill: BackfillOptions | None = None,
        save_seconds: float = math.inf,
        network: Network | None = None,
    ) -> None:
        self._network = network or Network()
        self._ledger = Ledger(-math.inf)
        for host in hosts:
            self._ledger.put_host(host)
        self._teams = teams or {}
        parents = {allowance.parent for allowance in self._teams.values()}
        for team, allowance in self._teams.items():
            self._ledger.teams.put(team, () if team in parents else (team,), allowance)
        self._sampled_at = -math.inf
        self._save_seconds = save_seconds
        self._saved: dict[int, float] = {}
        """The seconds of work that each preempted pod need not do again."""
        self._cycle = Cycle(
            self._ledger,
            Engine(Listers(packer, topologies=[self._network.levels])),
            backfill or BackfillOptions(),
        )
        self._events: list[tuple[float, int, int]] = []
        self._started_at: dict[int, float] = {}
        """The pods that run."""
        self._requeued_at: dict[int, float] = {}
        self._restarts = Counter[int]()
        self._policy = packer.policy
        self._tick = tick
        self._run = Run(arrivals)
        self._percent = 100 / capacity_milli(hosts)
        """What a thousandth of a card is of the fleet."""
        self._allocated = 0
        """In thousandths of a card."""

    def fill(self) -> Run:
        """One pod at a time, with no departures. A pod that fits nowhere is dropped."""
        arrived = 0
        for position, pod in enumerate(self._run.arrivals):
            self._arrive(position)
            self._decide(0)
            self._cycle.withdraw(self._id_of(position))
            arrived += pod.gpu_milli
            self._run.curve.append((arrived * self._percent, self._allocated * self._percent))
        return self._run

    def timed(self, until: float = math.inf) -> Run:
        """Each pod waits from its creation until it fits. It goes at its deletion, or once it has run."""
        run = self._run
        pods = run.arrivals
        for key, size in Counter(pod.gang for pod in pods if pod.gang).items():
            self._cycle.gangs.define(key, self._network.terms(size))
        self._events = [(pod.arrives, _ARRIVES, position) for position, pod in enumerate(pods)]
        self._events += [
            (pod.leaves, _LEAVES if pod.arrives < pod.leaves else _LEAVES_AT_ONCE, position)
            for position, pod in enumerate(pods)
            if pod.leaves < math.inf
        ]
        heapq.heapify(self._events)
        while (now := self._next_moment()) <= until and now < math.inf:
            self._ledger.advance(now)
            self._sample_past_use(now)
            self._take_events(now, _ARRIVES)
            self._decide(now)
            if self._take_events(now, _LEAVES_AT_ONCE):
                self._decide(now)
            run.curve.append((now, self._allocated * self._percent))
        if until < math.inf and run.curve and run.curve[-1][0] < until:
            run.curve.append((until, run.curve[-1][1]))
        for position in list(self._started_at):
            self._stop(position, run.curve[-1][0])
        for position in list(self._requeued_at):
            self._end_wait(position, run.curve[-1][0])
        if until == math.inf:
            run.first_refused = self._first_refused()
        return run

    def _sample_past_use(self, now: float) -> None:
        teams = self._ledger.teams
        half_life = past_use.HALF_LIFE_HOURS * 3600
        if not teams.tree.has_quotas or now < self._sampled_at + past_use.sample_seconds(half_life):
            return
        holdings = Holdings(self._ledger)
        for team in self._teams:
            before = teams.past_use(team) / MICRO
            gpus = past_use.averaged(
                before, holdings.borrowed(team) / MICRO, now - self._sampled_at, half_life
            )
            teams.set_past_use(team, round(gpus * MICRO))
        self._sampled_at = now

    def _id_of(self, position: int) -> str:
        """A pod that is made again has a new id, as on a cluster. Plans may still name the one before."""
        return str(position + self._restarts[position] * len(self._run.arrivals))

    def _position_of(self, pod_id: str) -> int:
        return int(pod_id) % len(self._run.arrivals)

    def _seconds_to_run(self, position: int) -> float:
        return self._run.arrivals[position].runs - self._saved.get(position, 0)

    def _first_refused(self) -> str:
        # A refusal may date from when the fleet was full.
        self._cycle.refresh()
        while self._cycle.step():
            pass
        for position, pod in enumerate(self._run.arrivals):
            entry = None if position in self._run.seats else self._cycle.entry_of(self._id_of(position))
            if entry and (refusal := self._cycle.queue.refusal(entry.id)):
                return f"{quoted(pod.name)}: {refusal}"
        return ""

    def _next_moment(self) -> float:
        while self._events and self._is_void(self._events[0]):
            heapq.heappop(self._events)
        now = self._ledger.now
        timer = self._cycle.next_timer
        # Work that can never start sets timers for ever.
        horizon = self._events[0][0] if self._events else now + _LAST_TIMER_SECONDS
        if now < timer < horizon:
            return timer
        return horizon if self._events else math.inf

    def _take_events(self, now: float, last: int) -> bool:
        """Returns whether there were any."""
        events = self._events
        found = False
        while events and events[0][:2] <= (now, last):
            _, what, position = event = heapq.heappop(events)
            found = True
            if what == _ARRIVES:
                self._arrive(position)
            elif not self._is_void(event):
                self._cycle.withdraw(self._id_of(position))
                self._stop(position, now)
                self._end_wait(position, now)
        return found

    def _is_void(self, event: tuple[float, int, int]) -> bool:
        """Whether it is the end of a run that was cut short."""
        when, what, position = event
        if what != _FINISHES:
            return False
        return self._started_at.get(position, math.inf) + self._seconds_to_run(position) != when

    def _arrive(self, position: int) -> None:
        self._submit(position, arrival=True)
        self._tick()

    def _submit(self, position: int, *, arrival: bool) -> None:
        if not arrival:
            self._restarts[position] += 1
        self._cycle.submit(self._waiting(position), arrival=arrival)

    def _waiting(self, position: int) -> Waiting:
        pod = self._run.arrivals[position]
        owner = Owner("Pod", pod.team or NO_TEAM, pod.name)
        return Waiting(self._id_of(position), owner, self._request(pod), pod.priority, pod.arrives)

    def _request(self, pod: TracePod) -> Request:
        if self._policy is not NodePolicy.BINPACK:
            return pod.request
        # HAMi's tightest setting: binpack for cards as well as for nodes.
        rules = msgspec.structs.replace(pod.request.rules, policies=(CardPolicy.BINPACK,))
        return msgspec.structs.replace(pod.request, rules=rules)

    def _decide(self, now: float) -> None:
        self._ledger.advance(now)
        while outcome := self._cycle.step():
            match outcome:
                case Placed():
                    self._start(outcome, now)
                case Started(members):
                    for placed in members:
                        self._start(placed, now)
                case Refused(nominated=nominated) if nominated:
                    self._preempt(now)

    def _preempt(self, now: float) -> None:
        """Each victim ends at once, and goes back to its place in the queue."""
        victims = {
            self._position_of(victim)
            for victim in self._cycle.nominations.doomed()
            if self._ledger.claim(victim)
        }
        for position in sorted(victims):
            self._run.preempted += 1
            ran = now - self._started_at[position]
            unsaved = ran % self._save_seconds
            self._saved[position] = self._saved.get(position, 0) + ran - unsaved
            self._run.lost_gpu_seconds += unsaved * self._run.arrivals[position].gpu_milli / MILLI
            self._stop(position, now)
            self._requeued_at[position] = now
            self._submit(position, arrival=False)

    def _start(self, placed: Placed, now: float) -> None:
        position = self._position_of(placed.waiting.id)
        pod = self._run.arrivals[position]
        earlier = self._run.seats.get(position)
        waited = now - self._requeued_at.pop(position, pod.arrives) + (earlier.waited if earlier else 0)
        cards = tuple(grant.card for grants in placed.placement.grants for grant in grants)
        self._run.seats[position] = PlacedPod(placed.placement.host.name, cards, waited)
        self._started_at[position] = now
        self._allocated += pod.gpu_milli
        if pod.runs < math.inf:
            heapq.heappush(self._events, (now + self._seconds_to_run(position), _FINISHES, position))

    def _end_wait(self, position: int, now: float) -> None:
        """For a pod that was preempted, and will not start again."""
        if position in self._requeued_at:
            seat = self._run.seats[position]
            waited = seat.waited + now - self._requeued_at.pop(position)
            self._run.seats[position] = seat._replace(waited=waited)

    def _stop(self, position: int, now: float) -> None:
        if position not in self._started_at:
            return
        pod = self._run.arrivals[position]
        self._ledger.release(self._id_of(position))
        self._allocated -= pod.gpu_milli
        self._run.gpu_seconds[pod.team] += (now - self._started_at.pop(position)) * pod.gpu_milli / MILLI
