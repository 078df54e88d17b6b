"""The first tables."""

from alembic import op
from sqlalchemy import Boolean, Column, Double, Index, Integer, Text, text

revision = "1"
down_revision = None


def _partial(name: str, column: str, condition: str) -> Index:
    return Index(name, column, sqlite_where=text(condition), postgresql_where=text(condition))


def upgrade() -> None:
    op.create_table(
        "moorage_workloads",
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
    op.create_table(
        "moorage_pods",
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
    op.create_table(
        "moorage_spans",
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
    progress = op.create_table(
        "moorage_progress",
        Column("id", Integer, primary_key=True, autoincrement=False),
        Column("through", Double, nullable=False),
    )
    op.bulk_insert(progress, [{"id": 1, "through": 0}])
