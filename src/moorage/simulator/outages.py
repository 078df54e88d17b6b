"""A timed replay in which cards and nodes fail.

An outage closes a card or a node. A job that it hits stops whole, and goes back to its place in the queue
with what it had left at its last checkpoint.
"""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from moorage.ledger.amounts import Amounts
from moorage.ledger.claims import Claim, HostBlock, Owner
from moorage.ledger.hosts import Host
from moorage.placement.gangs.replacements import Loss
from moorage.placement.packing.packer import Packer
from moorage.placement.queue.outcomes import Placed
from moorage.simulator.replay import Replay
from moorage.simulator.trace import MILLI, TracePod


class Outage(NamedTuple):
    node: str
    card: str
    """Empty for the whole node."""
    start: float
    end: float
    hangs_seconds: float = 0
    """For how long the jobs that it hits keep their cards, and do no work."""
    keeps_room_seconds: float = 0
    """For how long after that a gang has room kept for it."""


@dataclass
class Losses:
    """All but `restarts` are GPU-seconds."""

    closed: float = 0
    hung: float = 0
    redone: float = 0
    jobs_hit: int = 0
    restarts: list[float] = field(default_factory=list)
    """For each gang that was hit, the seconds from the outage until all of it ran again."""


class OutageReplay(Replay):
    def __init__(
        self,
        hosts: Sequence[Host],
        arrivals: Sequence[TracePod],
        packer: Packer,
        outages: Sequence[Outage],
        checkpoint_seconds: float,
    ) -> None:
        self._pods = list(arrivals)
        super().__init__(hosts, self._pods, packer)
        self._hosts = {host.name: host for host in hosts}
        self._checkpoint_seconds = checkpoint_seconds
        self.losses = Losses(closed=closed_card_seconds(hosts, outages))
        self._members: dict[str, list[int]] = defaultdict(list)
        for position, pod in enumerate(arrivals):
            self._members[pod.gang or str(position)].append(position)
        self._open: dict[str, Counter[str]] = defaultdict(Counter)
        """By node and card: how many outages are under way."""
        self._hit_at: dict[str, float] = {}
        """By job: when it was hit, until it runs again."""
        self._serial = itertools.count()
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        for outage in outages:
            self._at(outage.start, partial(self._begin, outage))
            self._at(outage.end, partial(self._count, outage, -1))

    def _at(self, when: float, act: Callable[[], None]) -> None:
        heapq.heappush(self._due, (when, next(self._serial), act))

    def _next_moment(self) -> float:
        return min(super()._next_moment(), self._due[0][0] if self._due else math.inf)

    def _take_events(self, now: float, last: int) -> bool:
        found = super()._take_events(now, last)
        while self._due and self._due[0][0] <= now:
            heapq.heappop(self._due)[2]()
            found = True
        return found

    def _count(self, outage: Outage, sign: int) -> None:
        host = self._hosts[outage.node]
        under_way = self._open[host.name]
        under_way[outage.card] += sign
        cards = tuple(replace(card, healthy=not under_way[card.id]) for card in host.cards)
        self._hosts[host.name] = host = replace(host, failed_at=max(host.failed_at, outage.start))
        self._ledger.put_host(replace(host, cards=cards))
        claim_id = f"outage/{host.name}"
        if under_way[""]:
            owner = Owner(host.kind, "", host.name)
            block = HostBlock("it is out of service")
            self._ledger.put(Claim(claim_id, owner, host.name, Amounts(), running=False, block=block))
        else:
            self._ledger.release(claim_id)

    def _begin(self, outage: Outage) -> None:
        self._count(outage, 1)
        hit: dict[str, list[int]] = defaultdict(list)
        for position in sorted(self._started_at):
            seat = self._run.seats[position]
            if seat.node == outage.node and outage.card in ("", *seat.cards):
                hit[self._job_of(position)].append(position)
        for job, positions in hit.items():
            if job not in self._hit_at:
                self._hit(job, outage)
            if outage.keeps_room_seconds and self._pods[positions[0]].gang:
                leaving = tuple(map(self._waiting, positions))
                until = outage.start + outage.hangs_seconds + outage.keeps_room_seconds
                self._cycle.replacements.expect(job, Loss(len(self._members[job]), leaving, until))

    def _job_of(self, position: int) -> str:
        return self._pods[position].gang or str(position)

    def _hit(self, job: str, outage: Outage) -> None:
        self.losses.jobs_hit += 1
        self._hit_at[job] = outage.start
        for position in self._members[job]:
            pod = self._pods[position]
            saved, unsaved = divmod(outage.start - self._started_at[position], self._checkpoint_seconds)
            self.losses.redone += unsaved * pod.gpu_milli / MILLI
            self.losses.hung += outage.hangs_seconds * pod.gpu_milli / MILLI
            left = pod.runs - saved * self._checkpoint_seconds
            # A run with no end makes the event that would have finished it void.
            self._pods[position] = pod._replace(runs=math.inf)
            self._at(outage.start + outage.hangs_seconds, partial(self._requeue, position, left))

    def _requeue(self, position: int, left_seconds: float) -> None:
        now = self._ledger.now
        self._stop(position, now)
        self._pods[position] = self._pods[position]._replace(runs=left_seconds)
        self._requeued_at[position] = now
        self._submit(position, arrival=False)

    def _start(self, placed: Placed, now: float) -> None:
        super()._start(placed, now)
        position = self._position_of(placed.waiting.id)
        hit_at = self._hit_at.pop(self._job_of(position), None)
        if hit_at is not None and self._pods[position].gang:
            self.losses.restarts.append(now - hit_at)
            self._cycle.replacements.expect(self._pods[position].gang, None)


def closed_card_seconds(hosts: Sequence[Host], outages: Sequence[Outage]) -> float:
    """Where outages overlap, a card counts once."""
    cards_of = {host.name: [card.id for card in host.cards] for host in hosts}
    counted_until: dict[tuple[str, str], float] = {}
    total = 0.0
    for outage in sorted(outages, key=lambda outage: outage.start):
        for card in [outage.card] if outage.card else cards_of[outage.node]:
            start = max(outage.start, counted_until.get((outage.node, card), -math.inf))
            if start < outage.end:
                total += outage.end - start
                counted_until[outage.node, card] = outage.end
    return total
