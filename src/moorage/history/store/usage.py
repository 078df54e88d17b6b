"""GPU-hours by period and by name, in one pass over the spans however many periods there are."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, case, func, literal_column, or_, select

from moorage.api.periods import day_of, midnight, next_period, period_label
from moorage.history.decisions.questions import Dimension, Totals, UsageQuestion
from moorage.history.decisions.usage import Sums, hours_by_period
from moorage.history.store.reads import read_through, whose
from moorage.history.store.schema import spans, workloads

_COLUMNS = {
    Dimension.TEAM: spans.c.team,
    Dimension.NAMESPACE: spans.c.namespace,
    Dimension.USER: spans.c.user_name,
    Dimension.MODEL: spans.c.model,
}
# Less than this is what rounding leaves in a period that a span only touches.
_LEAST_HOURS = 1e-7


def read_usage(connection: Connection, question: UsageQuestion) -> Totals:
    through = read_through(connection)
    earliest = connection.scalar(select(func.min(workloads.c.submitted)))
    if earliest is None:
        return Totals(items=[], through=through)
    # A workload's later pod may have been stored first.
    first = day_of(earliest) - timedelta(1)
    last = day_of(max(through, earliest))
    first = max(first, question.since or first)
    last = min(last, question.until or last)
    if last < first:
        return Totals(items=[], through=through)

    days = [first]
    while question.period and (following := next_period(question.period, days[-1])) <= last:
        days.append(following)
    edges = [midnight(day) for day in days]
    sums = _sums(connection, question, edges, midnight(last + timedelta(1)), through)
    hours = hours_by_period(sums, [edge - edges[0] for edge in edges])
    items = [
        (period_label(question.period, days[period]), names, total)
        for (period, names), total in sorted(hours.items())
        if total > _LEAST_HOURS
    ]
    return Totals(items=items, through=through)


def _sums(
    connection: Connection, question: UsageQuestion, edges: Sequence[float], until: float, through: float
) -> list[Sums]:
    since = edges[0]
    is_sqlite = connection.dialect.name == "sqlite"
    later = func.max if is_sqlite else func.greatest
    earlier = func.min if is_sqlite else func.least
    start = later(spans.c.started, since)
    end = earlier(func.coalesce(spans.c.ended, later(spans.c.started, through)), until)
    names = [_COLUMNS[dimension] for dimension in dict.fromkeys(question.by)]
    figures: list[ColumnElement[Any]] = [func.sum(spans.c.gpus * (end - start))]
    periods = []
    if len(edges) > 1:
        stored_end = func.coalesce(spans.c.ended, literal_column(repr(through)))
        periods = [_period_of(instant, edges, 0, len(edges)) for instant in (spans.c.started, stored_end)]
        figures += [func.sum(spans.c.gpus), func.sum(spans.c.gpus * (start - since))]
    query = (
        select(*names, *periods, *figures)
        .where(or_(spans.c.ended > since, spans.c.ended.is_(None)), spans.c.started < until)
        .where(*whose(spans, question))
        .group_by(*names, *periods)
    )
    found = []
    for row in connection.execute(query):
        own_names = tuple(row[: len(names)])
        rest = row[len(names) :]
        if periods:
            first, last, gpu_seconds, gpus, gpu_starts = rest
            found.append(Sums(own_names, first, max(first, last), gpus, gpu_seconds, gpu_starts))
        else:
            found.append(Sums(own_names, 0, 0, gpus=0, gpu_seconds=rest[0] or 0, gpu_starts=0))
    return found


def _period_of(
    instant: ColumnElement[Any], edges: Sequence[float], low: int, high: int
) -> ColumnElement[Any]:
    """A binary search. Its numbers are in the SQL, since PostgreSQL groups by no parameter."""
    if high - low == 1:
        return literal_column(str(low))
    middle = (low + high) // 2
    is_before = instant < literal_column(repr(edges[middle]))
    return case(
        (is_before, _period_of(instant, edges, low, middle)), else_=_period_of(instant, edges, middle, high)
    )
