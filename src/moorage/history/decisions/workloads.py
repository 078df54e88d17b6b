"""Adds a workload's pods up to its one record."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from moorage.history.decisions.questions import Workload
from moorage.history.decisions.records import PodRecord, State

_WORST_FIRST = (State.FAILED, State.TIMED_OUT, State.EVICTED, State.CANCELLED, State.UNKNOWN, State.COMPLETED)


class Heading(NamedTuple):
    """What is stored for the workload itself."""

    id: str
    namespace: str
    kind: str
    name: str
    team: str
    user: str
    submitted: float


def workload_of(heading: Heading, pods: Sequence[PodRecord], gpu_seconds: float, through: float) -> Workload:
    state = _state(pods)
    submitted = min(pod.submitted for pod in pods)
    started = min((pod.started for pod in pods if pod.started is not None), default=None)
    is_over = state not in (State.PENDING, State.RUNNING)
    ended = max(pod.ended or 0 for pod in pods) if is_over else None
    return Workload(
        id=heading.id,
        namespace=heading.namespace,
        kind=heading.kind,
        name=heading.name,
        team=heading.team,
        user=heading.user or None,
        model="+".join(sorted({model for pod in pods for model in pod.model.split("+")} - {""})),
        cards=_most_cards(pods),
        pods=len(pods),
        submitted=date_of(submitted),
        started=None if started is None else date_of(started),
        ended=None if ended is None else date_of(ended),
        wait_seconds=round(max((started or ended or through) - submitted, 0), 3),
        gpu_hours=round(gpu_seconds / 3600, 6),
        evictions=sum(pod.state is State.EVICTED for pod in pods),
        state=state,
        exit_code=_exit_code(pods, state) if is_over else None,
    )


def date_of(instant: float) -> datetime:
    return datetime.fromtimestamp(int(instant), UTC)


def _state(pods: Sequence[PodRecord]) -> State:
    states = {pod.state for pod in pods}
    if State.RUNNING in states:
        return State.RUNNING
    if State.PENDING in states:
        return State.PENDING
    # Those that were replaced say nothing of how it ended.
    last_submitted = max(pod.submitted for pod in pods)
    final = [pod for pod in pods if pod.job_state or (pod.ended or 0) >= last_submitted]
    outcomes = {pod.job_state or pod.state for pod in final}
    if State.RUNNING in outcomes:
        # Its Job is between two pods, or suspended.
        return State.PENDING
    if State.FAILED in outcomes and any(pod.state is State.TIMED_OUT for pod in final):
        # A Job whose pod reaches its own deadline says only that it has failed.
        return State.TIMED_OUT
    return min(outcomes, key=_WORST_FIRST.index)


def _exit_code(pods: Sequence[PodRecord], state: State) -> int | None:
    if state is State.COMPLETED:
        return 0
    coded = [pod for pod in pods if pod.exit_code]
    # The other pods of a Job that fails are killed, and their codes are not the cause.
    last = max(coded, key=lambda pod: (pod.state is state, pod.ended), default=None)
    return last.exit_code if last else None


def _most_cards(pods: Sequence[PodRecord]) -> int:
    times = [(pod.started, pod) for pod in pods if pod.started is not None]
    changes = []
    for start, pod in times or [(pod.submitted, pod) for pod in pods]:
        changes += [(start, pod.cards), (pod.ended or math.inf, -pod.cards)]
    most = max(pod.cards for pod in pods)
    held = 0
    for _, change in sorted(changes):
        held += change
        most = max(most, held)
    return most
