"""Drives the scheduling cycle with a trace: filling an empty fleet, or by the trace's own clock."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import msgspec

from moorage.errors import InputError
from moorage.ledger.book import Ledger
from moorage.ledger.claims import Owner
from moorage.ledger.hosts import Host
from moorage.placement.cycle import Cycle, Placed
from moorage.placement.engine import Engine
from moorage.placement.mix import fgd_weights
from moorage.placement.packer import Packer
from moorage.placement.queue import Waiting
from moorage.placement.requests import CardPolicy, Policy, Request
from moorage.placement.scene import Surroundings
from moorage.placement.shapes import shape_of
from moorage.simulator.trace import MILLI, TracePod

MOST_ARRIVALS = 2_000_000


class Seat(NamedTuple):
    node: str
    cards: tuple[str, ...]
    waited: float = 0


@dataclass
class Run:
    arrivals: Sequence[TracePod]
    seats: dict[int, Seat] = field(default_factory=dict)
    """Where each arrival went, by its position, if anywhere."""
    curve: list[tuple[float, float]] = field(default_factory=list)
    """Percent of all GPU allocated, against percent arrived or, in a timed run, against seconds."""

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
    chance, arrivals = random.Random(seed), list(pods)
    target, demand = load * capacity_milli(hosts), sum(pod.gpu_milli for pod in pods)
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


def packer_for(policy: Policy, trace: Sequence[TracePod]) -> Packer:
    """Only the FGD baseline is told the trace in advance."""
    told = fgd_weights(shape_of(pod.request) for pod in trace) if policy is Policy.FGD else None
    return Packer(policy, told)


class Replay:
    """One run on a fresh ledger. `tick` is called once per arrival."""

    def __init__(
        self,
        hosts: Sequence[Host],
        arrivals: Sequence[TracePod],
        packer: Packer,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        self._ledger = Ledger(-math.inf)
        for host in hosts:
            self._ledger.put_host(host)
        self._cycle = Cycle(self._ledger, Engine(Surroundings(packer)))
        self._policy, self._tick = packer.policy, tick
        self._run, self._percent, self._allocated = Run(arrivals), 100 / capacity_milli(hosts), 0

    def fill(self) -> Run:
        """One pod at a time, with no departures. A pod that fits nowhere is dropped."""
        arrived = 0
        for position, pod in enumerate(self._run.arrivals):
            self._arrive(position, 0)
            self._decide(0)
            self._cycle.withdraw(str(position))
            arrived += pod.gpu_milli
            self._run.curve.append((arrived * self._percent, self._allocated * self._percent))
        return self._run

    def timed(self) -> Run:
        """Each pod waits from its creation until it fits, and is deleted at its time, placed or not."""
        coming, going = defaultdict(list), defaultdict(list)
        for position, pod in enumerate(self._run.arrivals):
            coming[pod.arrives].append(position)
            going[pod.leaves].append(position)
        for now in sorted((coming.keys() | going.keys()) - {math.inf}):
            fleeting = set(going[now]).intersection(coming[now])
            self._leave([position for position in going[now] if position not in fleeting])
            for position in coming[now]:
                self._arrive(position, now)
            self._decide(now)
            self._leave(sorted(fleeting))
            self._decide(now)
            self._run.curve.append((now, self._allocated * self._percent))
        return self._run

    def _arrive(self, position: int, now: float) -> None:
        pod = self._run.arrivals[position]
        self._cycle.submit(
            Waiting(str(position), Owner("Pod", "trace", pod.name), self._request(pod), since=now)
        )
        self._tick()

    def _request(self, pod: TracePod) -> Request:
        if self._policy is not Policy.BINPACK:
            return pod.request
        # HAMi's tightest setting: binpack for cards as well as for nodes.
        rules = msgspec.structs.replace(pod.request.rules, policies=(CardPolicy.BINPACK,))
        return msgspec.structs.replace(pod.request, rules=rules)

    def _decide(self, now: float) -> None:
        while outcome := self._cycle.step(now):
            if isinstance(outcome, Placed):
                waiting, placement = outcome
                cards = tuple(grant.card for grants in placement.grants for grant in grants)
                self._run.seats[int(waiting.id)] = Seat(placement.host.name, cards, now - waiting.since)
                self._allocated += self._run.arrivals[int(waiting.id)].gpu_milli

    def _leave(self, positions: list[int]) -> None:
        for position in positions:
            self._cycle.withdraw(str(position))
            self._ledger.release(str(position))
            self._allocated -= self._run.arrivals[position].gpu_milli * (position in self._run.seats)
