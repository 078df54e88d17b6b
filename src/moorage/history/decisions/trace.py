"""History and today's fleet, as the three tables that `moorage simulate` reads."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from moorage.api.k8s.selectors import equal_to
from moorage.history.decisions.records import PodRecord, State
from moorage.ledger.allowances import MICRO, Allowance
from moorage.ledger.amounts import CPU, MEMORY, Share
from moorage.ledger.hosts import Card, Host
from moorage.placement.model.requests import CardRequest, Models, Request
from moorage.placement.plugins.node_affinity import suits

_MILLI = 1000
_NO_MODEL = "(none)"
_USUAL_GRACE_SECONDS = 30


class NodeRow(NamedTuple):
    sn: str
    cpu_milli: int
    memory_mib: int
    gpu: int
    model: str


class TeamRow(NamedTuple):
    team: str
    weight: float
    parent: str
    quota: float | None
    quota_models: str
    gpus: float | None
    gpus_models: str
    min_runtime: int | None
    preempt_within_team: bool | None


class PodRow(NamedTuple):
    name: str
    team: str
    gang: str
    cpu_milli: int
    memory_mib: int
    num_gpu: int
    gpu_milli: int
    gpu_spec: str
    priority: int
    preemptible: bool | None
    creation_time: int
    duration: int | None
    deletion_time: int | None
    deadline: int | None
    waited: int | None
    """As it was recorded, for a pod that started."""


def node_rows(hosts: Sequence[Host]) -> Iterator[NodeRow]:
    for host in hosts:
        cards = _working_cards(host)
        memory_mib = host.resources.get(MEMORY, 0) // 2**20
        yield NodeRow(host.name, host.resources.get(CPU, 0), memory_mib, len(cards), _model_of(host))


def team_rows(teams: Mapping[str, Allowance]) -> Iterator[TeamRow]:
    for name, team in sorted(teams.items()):
        quota = team.quota
        owed = [(words, micro / MICRO) for words, micro in quota.models] if quota else []
        yield TeamRow(
            team=name,
            weight=team.weight,
            parent=team.parent,
            quota=quota.total / MICRO if quota and (quota.others or not owed) else None,
            quota_models=_by_model(owed),
            gpus=None if team.gpus == math.inf else team.gpus,
            gpus_models=_by_model(team.models),
            min_runtime=None if team.min_runtime_seconds is None else round(team.min_runtime_seconds),
            preempt_within_team=team.preempts_within,
        )


class PodTrace:
    """The pods from `since` to `until`, on a clock that starts with the first of them.

    An evicted pod and the pod that replaced it are one row, since a replay does its own evicting.
    """

    def __init__(self, pods: Sequence[PodRecord], hosts: Sequence[Host], since: float, until: float) -> None:
        self._pods = sorted((pod for pod in pods if not pod.in_cloud), key=lambda pod: pod.submitted)
        self._hosts = [host for host in hosts if _working_cards(host)]
        self._all_models = {_model_of(host) for host in self._hosts}
        self._since = max(since, self._pods[0].submitted) if self._pods else since
        self._until = until
        self._cards: dict[str, list[Card]] = {}

    def rows(self) -> list[PodRow]:
        by_workload: dict[str, list[PodRecord]] = defaultdict(list)
        for pod in self._pods:
            by_workload[pod.workload].append(pod)
        numbers = itertools.count(1)
        rows = []
        for pods in by_workload.values():
            for wave in _waves(_attempts(pods)):
                gang = f"gang-{next(numbers)}" if len(wave) > 1 and pods[0].asked.in_gang else ""
                rows += [(_arrival_order(chain[0], self._since), self._row(chain, gang)) for chain in wave]
        return [row for _, row in sorted(rows, key=lambda pair: pair[0])]

    def _row(self, attempts: Sequence[PodRecord], gang: str) -> PodRow:
        first = attempts[0]
        last = attempts[-1]
        asked = last.asked
        started = [pod for pod in attempts if pod.started is not None and pod.started < self._until]
        has_run_out = last in started and self._ended_by_itself(last)
        end = self._clock(last.ended)
        waits = (self._clock(pod.started or pod.ended) - self._clock(pod.submitted) for pod in attempts)
        cards = self._cards_for(last)
        return PodRow(
            name=f"{first.namespace}/{first.name}",
            # The scheduler takes `namespace/NAME` for a team that can have no quota.
            team=first.team.replace("namespace/", "namespace:", 1),
            gang=gang,
            cpu_milli=asked.cpu_milli,
            memory_mib=asked.memory_mib,
            num_gpu=last.cards,
            gpu_milli=_milli_of_each_card(started[-1] if started else last, cards),
            gpu_spec=self._gpu_spec(last, cards),
            priority=asked.priority,
            preemptible=asked.preemptible,
            creation_time=round(self._clock(first.submitted)),
            # Each end is rounded by itself, so that errors do not add up along a queue.
            duration=max(round(end) - round(self._clock(last.started)), 1) if has_run_out else None,
            deletion_time=None if has_run_out else round(end),
            deadline=asked.deadline_seconds,
            waited=round(sum(waits)) if started else None,
        )

    def _ended_by_itself(self, pod: PodRecord) -> bool:
        """Only then is it known how long its work takes. Any other leaves the replay when it left."""
        return pod.state is not State.EVICTED and pod.ended is not None and pod.ended <= self._until

    def _gpu_spec(self, pod: PodRecord, cards: Sequence[Card]) -> str:
        """Empty for a pod that takes any model."""
        models = {card.model for card in cards}
        if models == self._all_models or not pod.cards:
            return ""
        return "|".join(sorted(models)) or pod.model or _NO_MODEL

    def _clock(self, instant: float | None) -> float:
        """What has not happened by the end is put at the end."""
        return max(min(self._until if instant is None else instant, self._until) - self._since, 0)

    def _cards_for(self, pod: PodRecord) -> list[Card]:
        """One of each model that the pod could be given in today's fleet."""
        asked = pod.asked
        models = Models(use=asked.use_models, avoid=asked.avoid_models, named=asked.model)
        request = Request(
            tolerations=asked.tolerations,
            node_selector=equal_to(asked.node_selector or {}),
            node_affinity=asked.node_affinity,
        )
        key = repr(
            (models, asked.card_memory_mib, asked.tolerations, asked.node_selector, asked.node_affinity)
        )
        if key not in self._cards:
            cards = (_working_cards(host)[0] for host in self._hosts if suits(_uncordoned(host), request))
            suitable = (
                card
                for card in cards
                if card.memory_mib >= asked.card_memory_mib
                and models.accepts(replace(card, vendor=models.vendor))
            )
            self._cards[key] = list({card.model: card for card in suitable}.values())
        return self._cards[key]


def _attempts(pods: Sequence[PodRecord]) -> list[list[PodRecord]]:
    """Each pod of a workload that replaces no other, with those that replaced it after evictions."""
    evicted = sorted((pod for pod in pods if pod.state is State.EVICTED), key=lambda pod: pod.ended or 0)
    # What is left in this at the end replaced no other pod.
    free = list(pods)
    replacements: dict[str, PodRecord] = {}
    for pod in evicted:
        # A Job may make the next pod while the last is still stopping.
        earliest = max((pod.ended or 0) - _USUAL_GRACE_SECONDS, pod.started or pod.submitted)
        index = bisect.bisect_right(free, earliest, key=lambda one: one.submitted)
        if index < len(free):
            replacements[pod.uid] = free.pop(index)
    chains = []
    for pod in free:
        chain = [pod]
        while chain[-1].uid in replacements:
            chain.append(replacements[chain[-1].uid])
        chains.append(chain)
    return chains


def _waves(chains: Sequence[list[PodRecord]]) -> Iterator[list[list[PodRecord]]]:
    """A gang's members that came once it had started are a gang of their own, or it would wait for them."""
    wave: list[list[PodRecord]] = []
    started = math.inf
    for chain in chains:
        if chain[0].submitted > started + 1:
            yield wave
            wave = []
            started = math.inf
        wave.append(chain)
        started = min(started, chain[0].started or chain[0].ended or math.inf)
    yield wave


def _arrival_order(pod: PodRecord, since: float) -> tuple[bool, float]:
    """What ran at the start comes first, so that it gets its room again."""
    return (pod.started is None or pod.started >= since, pod.submitted)


def _milli_of_each_card(pod: PodRecord, cards: Sequence[Card]) -> int:
    if not pod.cards:
        return 0
    asked = pod.asked
    wanted = CardRequest(1, asked.card_memory_mib, asked.card_percent, asked.card_cores)
    shares = (card.fraction(Share(wanted.memory_on(card), wanted.cores)) for card in cards)
    part = pod.gpus / pod.cards or min(shares, default=1.0)
    return min(max(int(part * _MILLI), 1), _MILLI)


def _working_cards(host: Host) -> list[Card]:
    return [] if host.card_fault else [card for card in host.cards if card.healthy and not card.cordoned]


def _model_of(host: Host) -> str:
    """The simulator gives a node one model."""
    return next((card.model for card in _working_cards(host)), "")


def _uncordoned(host: Host) -> Host:
    taints = tuple(taint for taint in host.taints if not taint.key.startswith("node.kubernetes.io/"))
    return replace(host, taints=taints)


def _by_model(amounts: Sequence[tuple[str, float]]) -> str:
    return "|".join(f"{words}={gpus:g}" for words, gpus in amounts)
