"""Days, weeks and months of the calendar, in UTC."""

from datetime import UTC, date, datetime, time, timedelta

from moorage.api.v1alpha1.teams import Period


def day_of(instant: float) -> date:
    return datetime.fromtimestamp(instant, UTC).date()


def midnight(day: date) -> float:
    """When the day starts."""
    return datetime.combine(day, time(), UTC).timestamp()


def first_day(period: Period, day: date) -> date:
    if period is Period.MONTH:
        return day.replace(day=1)
    return day - timedelta(day.weekday() if period is Period.WEEK else 0)


def next_period(period: Period, day: date) -> date:
    """The first day of the period after the one that `day` is in."""
    length = {Period.DAY: 1, Period.WEEK: 7, Period.MONTH: 31}[period]
    return first_day(period, first_day(period, day) + timedelta(length))


def period_label(period: Period | None, day: date) -> str:
    if period is None:
        return "all"
    return f"{day:%Y-%m}" if period is Period.MONTH else first_day(period, day).isoformat()
