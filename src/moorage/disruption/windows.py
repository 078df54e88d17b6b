"""Maintenance windows: the times of the week at which a node's turn may begin."""

import math
from collections.abc import Iterator, Sequence
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

from moorage.api import durations
from moorage.api.v1alpha1.rollouts import MaintenanceWindow
from moorage.errors import InputError, quoted

_DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_WEEK_SECONDS = 7 * 86400


def check_windows(windows: Sequence[MaintenanceWindow], parent: str = "spec") -> None:
    for index, window in enumerate(windows):
        field = f"{parent}.maintenanceWindows[{index}]"
        if not 0 < durations.seconds(window.duration) <= _WEEK_SECONDS:
            raise InputError(f"{field}.duration must be above 0 and at most 168h")
        try:
            ZoneInfo(window.time_zone)
        except (LookupError, ValueError, OSError) as error:
            raise InputError(
                f"{field}.timeZone {quoted(window.time_zone)} is not a zone such as Europe/Berlin"
            ) from error


def opens_at(windows: Sequence[MaintenanceWindow], now: float) -> float:
    """`now` if a window is open or there are none, and otherwise when the next one opens."""
    starts = (max(start, now) for start, _ in openings(windows, now, 7))
    return min(starts, default=math.inf if windows else now)


def openings(
    windows: Sequence[MaintenanceWindow], now: float, days_ahead: int
) -> Iterator[tuple[float, float]]:
    """The start and end of each that is open now, or opens within that many days."""
    for window in windows:
        zone, length = ZoneInfo(window.time_zone), durations.seconds(window.duration)
        today = datetime.fromtimestamp(now, zone).date()
        for day in (today + timedelta(days) for days in range(-7, days_ahead + 1)):
            if not window.days or _DAYS[day.weekday()] in window.days:
                start = datetime.combine(day, time.fromisoformat(window.start), zone).timestamp()
                if now < start + length:
                    yield start, start + length
