"""What the leader writes. Each function is one transaction, which may be run again if its answer is lost."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import Connection, Table, bindparam, case, delete, insert, select, text, update

from moorage.history.decisions.merge import GangRun, merged
from moorage.history.decisions.records import Sighting, Span, State
from moorage.history.store.database import Database
from moorage.history.store.rows import batches, pod_from, pod_row, span_row
from moorage.history.store.schema import pods, progress, spans, workloads

# As a parameter it would hide the partial index from the planner.
_OF_A_RUNNING_JOB = text("job_state = 'Running'")


class Unfinished(NamedTuple):
    """The UIDs of what the database has not been told the end of."""

    pods: set[str]
    jobs: set[str]


def store_pods(database: Database, sightings: Sequence[Sighting]) -> None:
    """At most one sighting for each pod, and no more than a batch."""
    uids = [sighting.pod.uid for sighting in sightings]
    with database.writing() as connection:
        _lock(connection)
        found = connection.execute(select(pods).where(pods.c.uid.in_(uids)))
        stored = {row.uid: pod_from(row) for row in found}
        stored_spans: dict[str, list[Span]] = defaultdict(list)
        for row in connection.execute(select(spans).where(spans.c.pod.in_(list(stored)))):
            stored_spans[row.pod].append(Span(*row))

        changed: list[tuple[Sighting, list[Span]]] = []
        runs = {
            gang: _last_run(connection, gang)
            for gang in {one.gang for one in sightings if one.gang and one.pod.uid not in stored}
        }
        for sighting in sorted(sightings, key=lambda one: one.pod.submitted):
            before = stored.get(sighting.pod.uid)
            pod, own_spans = merged(before, stored_spans[sighting.pod.uid], sighting)
            if before is None and sighting.gang:
                pod = replace(pod, workload=runs[sighting.gang].take(pod))
            if pod != before or own_spans != stored_spans[pod.uid]:
                changed.append((sighting._replace(pod=pod), own_spans))

        outdated = [sighting.pod.uid for sighting, _ in changed if sighting.pod.uid in stored]
        connection.execute(delete(pods).where(pods.c.uid.in_(outdated)))
        connection.execute(delete(spans).where(spans.c.pod.in_(outdated)))
        _insert(connection, pods, [pod_row(sighting.pod) for sighting, _ in changed])
        _insert(connection, spans, [span_row(span) for _, own_spans in changed for span in own_spans])
        _store_workloads(connection, [sighting for sighting, _ in changed])


def store_progress(database: Database, jobs: Mapping[str, State | None], through: float) -> None:
    """How Jobs have ended, by UID, and the moment up to which everything is now stored."""
    with database.writing() as connection:
        before = _lock(connection)
        if jobs:
            ending = update(pods).where(pods.c.owner_uid == bindparam("job"), _OF_A_RUNNING_JOB)
            outcomes = [{"job": uid, "outcome": state} for uid, state in jobs.items()]
            connection.execute(ending.values(job_state=bindparam("outcome")), outcomes)
        if through > before:
            connection.execute(update(progress).values(through=through))


def unfinished(database: Database) -> Unfinished:
    with database.reading() as connection:
        return Unfinished(
            set(connection.scalars(select(pods.c.uid).where(pods.c.ended.is_(None)))),
            set(connection.scalars(select(pods.c.owner_uid).where(_OF_A_RUNNING_JOB).distinct())),
        )


def give_up(database: Database, uids: Collection[str]) -> None:
    """For pods that went unseen. They end when they were last known to be there."""
    with database.writing() as connection:
        through = _lock(connection)
        for batch in batches(uids):
            began = case((pods.c.started.is_(None), pods.c.submitted), else_=pods.c.started)
            connection.execute(
                update(pods)
                .where(pods.c.uid.in_(batch), pods.c.ended.is_(None))
                .values(state=State.UNKNOWN, ended=case((began > through, began), else_=through))
            )
            connection.execute(
                update(spans)
                .where(spans.c.pod.in_(batch), spans.c.ended.is_(None))
                .values(ended=case((spans.c.started > through, spans.c.started), else_=through))
            )


def _lock(connection: Connection) -> float:
    """Returns the moment up to which everything is stored."""
    through: float = connection.execute(select(progress.c.through).with_for_update()).scalar_one()
    return through


def _insert(connection: Connection, table: Table, rows: list[dict[str, Any]]) -> None:
    if rows:
        connection.execute(insert(table), rows)


def _last_run(connection: Connection, gang: str) -> GangRun:
    latest = select(workloads.c.id).where(workloads.c.gang == gang).order_by(workloads.c.submitted.desc())
    run = GangRun(connection.scalar(latest.limit(1)) or "")
    members = select(pods.c.owner_uid, pods.c.ended).where(pods.c.workload == run.workload).distinct()
    for owner_uid, ended in connection.execute(members):
        run.add(owner_uid, ended)
    return run


def _store_workloads(connection: Connection, sightings: Sequence[Sighting]) -> None:
    """A workload has the team of its first pod, and the first user that is known."""
    first: dict[str, Sighting] = {}
    for sighting in sorted(sightings, key=lambda one: (not one.pod.user, one.pod.submitted)):
        first.setdefault(sighting.pod.workload, sighting)
    found = select(workloads.c.id, workloads.c.user_name).where(workloads.c.id.in_(list(first)))
    users = {row.id: row.user_name for row in connection.execute(found)}
    _insert(connection, workloads, [_workload_row(one) for key, one in first.items() if key not in users])
    for key, user in users.items():
        if not user and first[key].pod.user:
            connection.execute(
                update(workloads).where(workloads.c.id == key).values(user_name=first[key].pod.user)
            )


def _workload_row(sighting: Sighting) -> dict[str, Any]:
    pod = sighting.pod
    return {
        "id": pod.workload,
        "namespace": pod.namespace,
        "kind": sighting.kind,
        "name": sighting.name,
        "team": pod.team,
        "user_name": pod.user,
        "submitted": pod.submitted,
        "gang": sighting.gang or None,
    }
