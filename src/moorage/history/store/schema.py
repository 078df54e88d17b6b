"""The tables, as the last migration leaves them. `decisions.records` says what the columns mean."""

from sqlalchemy import Boolean, Column, Double, Index, Integer, MetaData, Table, Text, text

VERSION_TABLE = "moorage_version"

metadata = MetaData()


def _partial(name: str, column: str, condition: str) -> Index:
    return Index(name, column, sqlite_where=text(condition), postgresql_where=text(condition))


workloads = Table(
    "moorage_workloads",
    metadata,
    Column("id", Text, primary_key=True),
    Column("namespace", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("team", Text, nullable=False),
    Column("user_name", Text, nullable=False),
    Column("submitted", Double, nullable=False),
    Column("gang", Text),
    Index("moorage_workloads_by_time", "submitted", "id"),
    Index("moorage_workloads_by_namespace", "namespace", "submitted", "id"),
    _partial("moorage_workloads_by_gang", "gang", "gang IS NOT NULL"),
)

pods = Table(
    "moorage_pods",
    metadata,
    Column("uid", Text, primary_key=True),
    Column("workload", Text, nullable=False),
    Column("namespace", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("owner_uid", Text, nullable=False),
    Column("team", Text, nullable=False),
    Column("user_name", Text, nullable=False),
    Column("node", Text, nullable=False),
    Column("in_cloud", Boolean, nullable=False),
    Column("model", Text, nullable=False),
    Column("cards", Integer, nullable=False),
    Column("gpus", Double, nullable=False),
    Column("asked", Text, nullable=False),
    Column("submitted", Double, nullable=False),
    Column("started", Double),
    Column("ended", Double),
    Column("state", Text, nullable=False),
    Column("exit_code", Integer),
    Column("job_state", Text),
    Index("moorage_pods_by_workload", "workload"),
    Index("moorage_pods_by_time", "submitted", "uid"),
    _partial("moorage_pods_not_ended", "uid", "ended IS NULL"),
    _partial("moorage_pods_of_running_jobs", "owner_uid", "job_state = 'Running'"),
)

spans = Table(
    "moorage_spans",
    metadata,
    Column("pod", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("started", Double, primary_key=True),
    Column("ended", Double),
    Column("gpus", Double, nullable=False),
    Column("namespace", Text, nullable=False),
    Column("team", Text, nullable=False),
    Column("user_name", Text, nullable=False),
    Index("moorage_spans_by_end", "ended"),
)

progress = Table(
    "moorage_progress",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("through", Double, nullable=False),
)
"""One row. Every writer locks it first, so that two leaders never write at once."""
