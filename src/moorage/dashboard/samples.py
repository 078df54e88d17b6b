"""What the charts show: samples of allocation and waits, which only the leader's memory holds.

The fleet gets a sample each time. A team gets one only if something of its own has changed, and its last
sample stands until then.
"""

import bisect
import itertools
from array import array
from collections import Counter
from typing import NamedTuple

import msgspec

from moorage.api.k8s.pods import Pod
from moorage.dashboard.waiting_index import WaitingIndex, created_at
from moorage.ledger.allowances import MICRO
from moorage.ledger.card_states import WHOLE, StateSplit
from moorage.ledger.ledger import Change
from moorage.placement.model.pausable import Steps
from moorage.runtime.runtime import Runtime

MOST_SAMPLES = 1440
_MOST_POINTS = 120
_HOUR_SECONDS = 3600
_FLEET = ""


class Sample(NamedTuple):
    at: float
    quota: float
    waiting: float
    oldest: float
    """When the pod that had waited longest was created."""
    started: float
    """How many pods have started so far."""
    waited_seconds: float
    """What those have waited, together."""
    cards: tuple[float, ...]
    """As a StateSplit. A team has only what its pods use, and what it has booked and leaves idle."""


class Point(msgspec.Struct, rename="camel"):
    """Cards and the quota are in hundredths."""

    at: float
    cards: list[int]
    quota: int
    waiting: int
    longest_wait: float
    """Of the pods that were waiting then, in seconds."""
    mean_wait: float | None
    """Of the pods that started since the point before."""


class Ring:
    """The latest samples, as bare numbers, since there may be a ring for each of a thousand teams."""

    _FIGURES = len(Sample._fields) - 1
    _WIDTH = _FIGURES + len(StateSplit._fields)

    def __init__(self) -> None:
        self._numbers = array("d")

    def __len__(self) -> int:
        return len(self._numbers) // self._WIDTH

    def append(self, sample: Sample) -> None:
        self._numbers.extend((*sample[:-1], *sample.cards))
        if len(self) > MOST_SAMPLES:
            del self._numbers[: self._WIDTH]

    def times(self) -> list[float]:
        return self._numbers[:: self._WIDTH].tolist()

    def sample(self, index: int) -> Sample:
        numbers = self._numbers[index * self._WIDTH : (index + 1) * self._WIDTH]
        return Sample._make((*numbers[: self._FIGURES], tuple(numbers[self._FIGURES :])))


class Samples:
    def __init__(self, runtime: Runtime, waiting: WaitingIndex) -> None:
        self._runtime = runtime
        self._ledger = runtime.ledger
        self._waiting = waiting
        self.rings: dict[str, Ring] = {}
        """By team. The fleet's has the empty name."""
        self._started = Counter[str]()
        self._waited_seconds: dict[str, float] = {}
        self._changed_namespaces: set[str] = set()
        self._changed_teams: set[str] = set()
        self._all_have_changed = True
        self._rounds = 0
        self._ledger.listeners.append(self._on_claim)
        self._ledger.teams.listeners.append(self._on_teams)
        waiting.listeners.append(self._on_waiting_pod)

    def take(self) -> Steps[None]:
        yield from self._runtime.card_statistics.refresh()
        now = self._ledger.now
        if _FLEET in self.rings and now < self.rings[_FLEET].times()[-1]:
            # The clock was set back.
            self.rings.clear()
            self._all_have_changed = True
        for team in (_FLEET, *self._pop_changed()):
            self.rings.setdefault(team, Ring()).append(self._sample(team, now))
            yield
        self._rounds += 1
        if self._rounds % MOST_SAMPLES == 0:
            self._forget_teams_that_have_gone()

    def points(self, team: str, past: str) -> list[Point]:
        """Oldest first. The last is of this moment."""
        now = self._ledger.now
        times = self.rings[_FLEET].times() if _FLEET in self.rings else []
        since = now - _HOUR_SECONDS if past == "hour" else 0
        times = [at for at in times if since <= at < now]
        ring = self.rings.get(team) or Ring()
        own_times = ring.times()

        samples = []
        for at in times[:: len(times) // _MOST_POINTS + 1]:
            index = bisect.bisect_right(own_times, at) - 1
            if index >= 0:
                samples.append(ring.sample(index)._replace(at=at))
        samples.append(self._sample(team, now))
        return [_point(before, sample) for before, sample in itertools.pairwise([samples[0], *samples])]

    def _sample(self, team: str, now: float) -> Sample:
        ledger = self._ledger
        if team == _FLEET:
            namespaces = self._waiting.namespaces
            cards = self._runtime.card_statistics.fleet().split
        else:
            namespaces = ledger.teams.namespaces_under(team)
            used = sum(ledger.tally.running.get(name, 0) for name in namespaces)
            idle = sum(ledger.bookings.idle(team).values())
            cards = StateSplit(used=hundredths(used), committed=hundredths(idle))
        return Sample(
            at=now,
            quota=hundredths(ledger.teams.tree.quota(team).total),
            waiting=self._waiting.count(namespaces),
            oldest=self._waiting.oldest(namespaces),
            started=self._started[team],
            waited_seconds=self._waited_seconds.get(team, 0),
            cards=cards,
        )

    def _pop_changed(self) -> set[str]:
        """With the teams above them."""
        teams = self._ledger.teams
        if self._all_have_changed:
            self._changed_teams.update(self.rings.keys() - {_FLEET}, self._teams_with_anything())
        changed = self._changed_teams | set(map(teams.payer, self._changed_namespaces))
        self._all_have_changed = False
        self._changed_teams = set()
        self._changed_namespaces = set()
        return {above for team in changed for above in teams.tree.line(team)}

    def _teams_with_anything(self) -> set[str]:
        ledger = self._ledger
        namespaces = (*ledger.tally.running, *self._waiting.namespaces)
        return {
            *ledger.teams.tree.teams,
            *map(ledger.teams.payer, namespaces),
            *ledger.bookings.idle_by_team(),
        }

    def _forget_teams_that_have_gone(self) -> None:
        """Namespaces come and go, and each that is in no Team has a ring."""
        charted_since = self.rings[_FLEET].times()[0]
        for team in self.rings.keys() - {_FLEET} - self._teams_with_anything():
            if self.rings[team].times()[-1] < charted_since:
                del self.rings[team]
                self._started.pop(team, None)
                self._waited_seconds.pop(team, None)

    def _on_claim(self, change: Change) -> None:
        claim = change.new or change.old
        if claim and claim.team:
            self._changed_teams.add(claim.team)
        elif claim and claim.owner.namespace and claim.amounts.card_count:
            self._changed_namespaces.add(claim.owner.namespace)

    def _on_teams(self) -> None:
        self._all_have_changed = True

    def _on_waiting_pod(self, pod: Pod) -> None:
        namespace = pod.metadata.namespace
        self._changed_namespaces.add(namespace)
        if pod.spec.node_name:
            waited = max(self._ledger.now - created_at(pod), 0)
            for team in (_FLEET, *self._ledger.teams.line_of(namespace)):
                self._started[team] += 1
                self._waited_seconds[team] = self._waited_seconds.get(team, 0) + waited


def hundredths(micro_gpus: float) -> int:
    return round(micro_gpus * WHOLE / MICRO)


def _point(before: Sample, sample: Sample) -> Point:
    started = sample.started - before.started
    waited = sample.waited_seconds - before.waited_seconds
    return Point(
        at=round(sample.at, 1),
        cards=list(map(round, sample.cards)),
        quota=round(sample.quota),
        waiting=round(sample.waiting),
        longest_wait=round(max(sample.at - sample.oldest, 0), 1),
        mean_wait=round(waited / started, 1) if started else None,
    )
