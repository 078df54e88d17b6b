"""What `moorage queue` shows. The leader reads it from its own queue, only when it is asked."""

import math
from collections.abc import Iterable
from datetime import datetime

import msgspec

from moorage.api.k8s.pods import Pod
from moorage.api.meta import moment
from moorage.ledger.allowances import MICRO
from moorage.placement.cycle.team_figures import figures
from moorage.placement.engine.plain_words import advice, asked_for
from moorage.placement.model.pausable import Steps
from moorage.placement.queue.waiting import Waiting
from moorage.runtime.audience import Audience
from moorage.runtime.runtime import Runtime
from moorage.runtime.unbound import why_waiting
from moorage.scheduling.reports.forecast import Forecast, with_start
from moorage.scheduling.reports.queue_view import QueueRow, QueueView, TeamSummary

_MOST_ESTIMATES = 8
"""Each is a search of the fleet. Room that is reserved already has its start time for nothing."""
_PODS_IN_A_STEP = 256


class _Workload(msgspec.Struct):
    """A pod, or the members of one gang."""

    name: str
    pods: list[Pod]
    entry: Waiting | None
    position: float
    """Infinite, and with no `entry`, for what is not in the queue."""


def queue_view(runtime: Runtime, audience: Audience, limit: int) -> Steps[QueueView]:
    order = runtime.cycle.queue.in_order()
    positions = {work.id: position for position, work in enumerate(order, 1)}
    yield
    pods = [pod for pod in runtime.unbound.values() if audience.sees(pod.metadata.namespace)]
    workloads = yield from _workloads(runtime, pods, positions)
    workloads.sort(key=lambda one: (one.position, one.name))
    rows = []
    estimated: set[object] = set()
    for workload in workloads[:limit]:
        row = _row(runtime, audience, workload)
        if workload.entry:
            row.start, row.room_is_kept = _start(runtime, workload.entry, estimated)
        rows.append(row)
        yield
    team = None if audience.is_everyone else _team_summary(runtime, audience.team)
    return QueueView(rows, len(workloads), len(order), runtime.ledger.cards.micro // MICRO, team)


def _workloads(runtime: Runtime, pods: Iterable[Pod], positions: dict[str, int]) -> Steps[list[_Workload]]:
    found: dict[str, _Workload] = {}
    for count, pod in enumerate(pods, 1):
        entry = runtime.cycle.entry_of(pod.metadata.uid)
        # A member that can join its running gang alone has a place of its own.
        is_alone = entry is not None and entry.id == pod.metadata.uid
        gang = "" if is_alone else runtime.gang_of(pod)
        key = gang or pod.metadata.uid
        if key not in found:
            position = positions.get(entry.id, math.inf) if entry else math.inf
            found[key] = _Workload(gang or pod.key, [], entry, position)
        found[key].pods.append(pod)
        if count % _PODS_IN_A_STEP == 0:
            yield
    return list(found.values())


def _row(runtime: Runtime, audience: Audience, workload: _Workload) -> QueueRow:
    pod = min(workload.pods, key=lambda one: one.key)
    reason, why = why_waiting(pod)
    waiting = runtime.cycle.waiting(pod.metadata.uid)
    queue = runtime.cycle.queue
    entry = workload.entry and queue.get(workload.entry.id)
    if entry and (refusal := queue.last_refusal(entry.id)):
        why = refusal.note or advice(runtime.ledger, entry.request, refusal) or str(refusal)
    return QueueRow(
        namespace=pod.metadata.namespace,
        name=workload.name.partition("/")[2],
        pod=pod.metadata.name,
        pods=len(workload.pods),
        position=int(workload.position) if workload.position < math.inf else None,
        asked=asked_for(waiting.request) if waiting else "",
        reason=reason,
        why=audience.conceal(why),
        since=pod.metadata.creation_timestamp,
    )


def _start(runtime: Runtime, entry: Waiting, estimated: set[object]) -> tuple[datetime | None, bool]:
    """When it starts, if that is known, and whether room is kept for it.

    Of equal pods only the first gets an estimate. `estimated` gathers the equivalence classes that have one.
    """
    cycle = runtime.cycle
    if cycle.queue.get(entry.id) is not entry or cycle.queue.last_refusal(entry.id) is None:
        return None, False
    alike = cycle.queue.equivalence_class(entry.id)
    is_kept = entry.id in cycle.backfill.by_work
    if not is_kept and (alike in estimated or len(estimated) >= _MOST_ESTIMATES):
        return None, False
    estimated.add(alike)
    starts = with_start(cycle, entry, Forecast()).starts
    if starts == math.inf:
        return None, is_kept
    return moment(math.ceil(max(starts, runtime.ledger.now))), is_kept


def _team_summary(runtime: Runtime, team: str) -> TeamSummary:
    teams = runtime.ledger.teams
    own = figures(runtime.cycle, team)
    limit = teams.allowance(team).gpus
    summary = TeamSummary(team, own.held, limit=limit if limit < math.inf else None)
    if teams.tree.has_quotas:
        summary.quota = str(teams.tree.quota(team))
        summary.share = own.share
        summary.borrowed = own.borrowed
    return summary
