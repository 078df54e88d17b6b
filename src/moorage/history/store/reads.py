"""Pages of workloads and of pods. Whatever a user typed reaches the database only as a parameter."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Table, case, exists, func, or_, select, tuple_

from moorage.api.models import is_model
from moorage.history.decisions.questions import (
    PAGE_SIZE,
    UNKNOWN_USER,
    PodQuestion,
    Pods,
    Question,
    Workload,
    WorkloadQuestion,
    Workloads,
)
from moorage.history.decisions.records import PodRecord, State
from moorage.history.decisions.workloads import Heading, workload_of
from moorage.history.store.rows import pod_from
from moorage.history.store.schema import pods, progress, spans, workloads

# A Query's answer may have 900 kB, and is stored as a string, with each quote escaped.
_PAGE_BYTES = 600_000


def read_workloads(connection: Connection, question: WorkloadQuestion) -> Workloads:
    """A page may hold fewer than were asked for, or none, and still be followed by more."""
    through = read_through(connection)
    columns = list(workloads.columns)[: len(Heading._fields)]
    query = select(*columns).where(*whose(workloads, question), *_candidates(connection, question))
    query = query.order_by(workloads.c.submitted.desc(), workloads.c.id.desc()).limit(question.limit)
    headings = [Heading(*row) for row in connection.execute(query)]
    found = _added_up(connection, headings, through)
    last = headings[-1] if len(headings) == question.limit else None
    return Workloads(
        items=[one for one in found if not question.states or one.state in question.states],
        through=through,
        more=(last.submitted, last.id) if last else None,
    )


def read_pods(connection: Connection, question: PodQuestion) -> Pods:
    query = select(pods).where(*whose(pods, question))
    if question.workload:
        query = query.where(pods.c.workload == question.workload)
    if question.since is not None:
        query = query.where(_lasted_until(question.since))
    if question.until is not None:
        query = query.where(pods.c.submitted < question.until)
    if question.after:
        query = query.where(tuple_(pods.c.submitted, pods.c.uid) > question.after)
    rows = connection.execute(query.order_by(pods.c.submitted, pods.c.uid).limit(PAGE_SIZE + 1)).all()
    items: list[PodRecord] = []
    size = 0
    for pod in map(pod_from, rows[:PAGE_SIZE]):
        size += len(msgspec.json.encode(pod))
        if items and size > _PAGE_BYTES:
            break
        items.append(pod)
    more = (items[-1].submitted, items[-1].uid) if len(items) < len(rows) else None
    return Pods(items=items, through=read_through(connection), more=more)


def read_through(connection: Connection) -> float:
    through: float = connection.execute(select(progress.c.through)).scalar_one()
    return through


def whose(table: Table, question: Question) -> list[ColumnElement[bool]]:
    conditions = []
    if question.namespace:
        conditions.append(table.c.namespace == question.namespace)
    if question.team:
        conditions.append(table.c.team.in_((question.team, f"namespace/{question.team}")))
    if question.user:
        conditions.append(table.c.user_name == ("" if question.user == UNKNOWN_USER else question.user))
    return conditions


def _lasted_until(instant: float) -> ColumnElement[bool]:
    return or_(pods.c.ended.is_(None), pods.c.ended >= instant)


def _candidates(connection: Connection, question: WorkloadQuestion) -> list[ColumnElement[bool]]:
    """A workload's state is known only once it is added up, so this lets some others through."""

    def has_a_pod(condition: ColumnElement[bool]) -> ColumnElement[bool]:
        return exists().where(pods.c.workload == workloads.c.id, condition)

    conditions = []
    if question.name:
        conditions.append(or_(workloads.c.name == question.name, workloads.c.id == question.name))
    if question.kind:
        conditions.append(func.lower(workloads.c.kind) == question.kind.lower())
    if question.model:
        known = connection.scalars(select(pods.c.model).where(*whose(pods, question)).distinct())
        conditions.append(
            has_a_pod(pods.c.model.in_([one for one in known if is_model(one, question.model)]))
        )
    if question.states:
        of_jobs = list(question.states)
        if State.PENDING in of_jobs:
            # A Job that has not ended is stored as running, also while it is between two pods.
            of_jobs.append(State.RUNNING)
        conditions.append(has_a_pod(or_(pods.c.state.in_(question.states), pods.c.job_state.in_(of_jobs))))
    if question.since is not None:
        conditions.append(has_a_pod(_lasted_until(question.since)))
    if question.until is not None:
        conditions.append(workloads.c.submitted < question.until)
    if question.after:
        conditions.append(tuple_(workloads.c.submitted, workloads.c.id) < question.after)
    return conditions


def _added_up(connection: Connection, headings: Sequence[Heading], through: float) -> list[Workload]:
    are_theirs = pods.c.workload.in_([heading.id for heading in headings])
    own_pods: dict[str, list[PodRecord]] = defaultdict(list)
    for row in connection.execute(select(pods).where(are_theirs)):
        own_pods[row.workload].append(pod_from(row))
    end = func.coalesce(spans.c.ended, through)
    length: ColumnElement[Any] = case((end > spans.c.started, end - spans.c.started), else_=0.0)
    totals = select(pods.c.workload, func.sum(spans.c.gpus * length)).join(spans, spans.c.pod == pods.c.uid)
    seconds = {
        row[0]: row[1] for row in connection.execute(totals.where(are_theirs).group_by(pods.c.workload))
    }
    return [workload_of(one, own_pods[one.id], seconds.get(one.id, 0), through) for one in headings]
