"""Lays a sighting over what is stored of its pod. Doing it twice, or with an older one, changes nothing."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from moorage.history.decisions.records import Holding, PodRecord, Sighting, Span, State


class GangRun:
    """The latest workload of a gang's name, which people use again for the next run."""

    def __init__(self, workload: str) -> None:
        self.workload = workload
        self._owners: set[str] = set()
        self._ended = -math.inf

    def add(self, owner_uid: str, ended: float | None) -> None:
        if owner_uid:
            self._owners.add(owner_uid)
        self._ended = max(self._ended, math.inf if ended is None else ended)

    def take(self, pod: PodRecord) -> str:
        """The workload of a new member: a new one if this run was over, and had other owners."""
        if pod.submitted > self._ended and pod.owner_uid not in self._owners:
            self.workload = pod.uid
            self._owners.clear()
        self.add(pod.owner_uid, pod.ended)
        return self.workload


def merged(
    stored: PodRecord | None, spans: Sequence[Span], sighting: Sighting
) -> tuple[PodRecord, list[Span]]:
    if stored and stored.state is State.UNKNOWN:
        # It was given up for lost, and here is news of it after all.
        spans = [replace(span, ended=None) if span.ended == stored.ended else span for span in spans]
        stored = replace(stored, ended=None)
    pod = _merged_pod(stored, sighting.pod) if stored else sighting.pod
    kept = [replace(span, user=pod.user) for span in spans]
    if pod.started is not None and (stored is None or stored.ended is None):
        for holding in sighting.holdings:
            kept = _after(holding, kept, pod, pod.started)
    if pod.ended is not None:
        kept = _closed(kept, pod.ended)
    return pod, kept


def joined(earlier: Sighting, later: Sighting) -> Sighting:
    """One sighting that has the effect of both."""
    pod = _merged_pod(earlier.pod, later.pod)
    return earlier._replace(pod=pod, holdings=earlier.holdings + later.holdings)


def _merged_pod(stored: PodRecord, seen: PodRecord) -> PodRecord:
    """Each fact stays as it was first recorded."""
    is_job_over = stored.job_state not in (None, State.RUNNING)
    pod = replace(
        stored,
        user=stored.user or seen.user,
        job_state=stored.job_state if is_job_over else seen.job_state or stored.job_state,
    )
    if stored.ended is not None:
        return pod
    if stored.started is None and seen.started is not None:
        started = max(seen.started, stored.submitted)
        pod = replace(pod, started=started, node=seen.node, in_cloud=seen.in_cloud, team=seen.team)
    if seen.gpus > stored.gpus:
        pod = replace(pod, gpus=seen.gpus, cards=seen.cards, model=seen.model)
    if seen.ended is None:
        return replace(pod, state=State.PENDING if pod.started is None else State.RUNNING)
    ended = max(seen.ended, pod.started or pod.submitted)
    return replace(pod, ended=ended, state=seen.state, exit_code=seen.exit_code)


def _after(holding: Holding, spans: list[Span], pod: PodRecord, started: float) -> list[Span]:
    if not spans:
        since = started
    else:
        since = holding.since
        last_change = max(span.ended or span.started for span in spans)
        held = {(span.model, span.team): span.gpus for span in spans if span.ended is None}
        is_the_same = held == {(model, holding.team): gpus for model, gpus in holding.gpus.items()}
        if is_the_same or since <= last_change or (pod.ended is not None and since >= pod.ended):
            return spans
    begun = [
        Span(pod.uid, model, since, None, gpus, pod.namespace, holding.team, pod.user)
        for model, gpus in holding.gpus.items()
    ]
    return _closed(spans, since) + begun


def _closed(spans: Sequence[Span], at: float) -> list[Span]:
    return [replace(span, ended=max(at, span.started)) if span.ended is None else span for span in spans]
