"""Times as people type them, and as they are printed: always with the zone."""

import re
from datetime import UTC, datetime, time, timedelta, tzinfo
from zoneinfo import ZoneInfo

from moorage.api import durations
from moorage.errors import InputError, quoted

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_NAMED_DAY = re.compile(r"([a-z]{3,9})(?: (\d{1,2}):(\d\d))?", re.ASCII)
_DATED = re.compile(
    r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[ T](\d\d?):(\d\d)(?::(\d\d)(?:\.\d+)?)?)? ?(.*)", re.ASCII | re.I
)
_OFFSET = re.compile(r"(?:UTC|GMT)?([+-]\d\d)(?::?(\d\d))?", re.ASCII)
_EXAMPLES = '"2027-01-07 09:00", 2027-01-07T09:00+01:00, "thursday 09:00", +3d or now'
_PAST_EXAMPLES = '2027-01-07, "2027-01-07 09:00", yesterday, monday or 3d'
_SPAN_AGO = re.compile(r"-?\d[\d.]*[a-z][\da-z.]*", re.ASCII)
_WHOLE_DAY = re.compile(r"[-/\d]+|(?!now$)[a-z]+", re.ASCII)
_DAYS_FROM_TODAY = {"yesterday": -1, "today": 0, "tomorrow": 1}


def zone_named(name: str | None, field: str = "--tz") -> tzinfo | None:
    """None stands for this machine's zone."""
    if not name:
        return None
    if name.upper() in ("Z", "UTC", "GMT"):
        return UTC
    try:
        if offset := _OFFSET.fullmatch(name):
            return datetime.strptime(f"{offset[1]}{offset[2] or '00'}", "%z").tzinfo
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError) as error:
        raise InputError(
            f"{field}: {quoted(name)} is not a zone such as UTC, +01:00 or Europe/Berlin"
        ) from error


def parse_span(text: str, field: str) -> timedelta:
    try:
        seconds = durations.exact_seconds(text)
    except InputError as error:
        raise InputError(f"{field}: {error}") from error
    if not 1 <= seconds <= durations.LONGEST_SECONDS:
        raise InputError(f"{field}: {quoted(text)} is not from a second to a hundred years")
    return timedelta(seconds=round(seconds))


def parse_time(
    text: str,
    field: str,
    now: datetime,
    zone: tzinfo | None,
    after: datetime | None = None,
    examples: str = _EXAMPLES,
) -> datetime:
    """In UTC. `+3d` counts from `now`; a weekday is the next such after `after`, or after `now`."""
    words = " ".join(text.split())
    if words.lower() == "now":
        return now
    if words.startswith("+"):
        return now + parse_span(words, field)
    try:
        if dated := _DATED.fullmatch(words):
            year, month, day, hour, minute, second = (int(part or 0) for part in dated.groups()[:6])
            if 1970 < year < 2999:
                wall = datetime(year, month, day, hour, minute, second)  # noqa: DTZ001
                return _in_zone(wall, zone_named(dated[7], field) or zone, field)
        elif (named := _NAMED_DAY.fullmatch(words.lower())) and (
            found := _named_day(named, now, after or now, zone)
        ):
            return _in_zone(found, zone, field)
    except ValueError as error:
        raise InputError(f"{field}: {quoted(text)}: {error}") from error
    raise InputError(f"{field}: {quoted(text)} is not a time such as {examples}")


def parse_past_time(text: str, field: str, now: datetime, zone: tzinfo | None, *, is_end: bool) -> datetime:
    """`3d` counts back from `now`, and a weekday is the last such. A day that `is_end` counts whole."""
    words = text.strip().lower()
    if _SPAN_AGO.fullmatch(words):
        return now - parse_span(words.removeprefix("-"), field)
    instant = parse_time(text, field, now, zone, now - timedelta(weeks=1), _PAST_EXAMPLES)
    if is_end and _WHOLE_DAY.fullmatch(words):
        # On the wall clock, since a day on which the clocks change does not have 24 hours.
        next_day = instant.astimezone(zone).replace(tzinfo=None) + timedelta(days=1)
        return next_day.replace(tzinfo=zone).astimezone(UTC)
    return instant


def _named_day(named: re.Match[str], now: datetime, after: datetime, zone: tzinfo | None) -> datetime | None:
    def wall(instant: datetime) -> datetime:
        return instant.astimezone(zone).replace(tzinfo=None)

    clock = time(int(named[2] or 0), int(named[3] or 0))
    if named[1] in _DAYS_FROM_TODAY:
        return datetime.combine(wall(now), clock) + timedelta(_DAYS_FROM_TODAY[named[1]])
    days = (datetime.combine(wall(after), clock) + timedelta(ahead) for ahead in range(8))
    return next(
        (day for day in days if day > wall(after) and _DAYS[day.weekday()].startswith(named[1])), None
    )


def _in_zone(wall: datetime, zone: tzinfo | None, field: str) -> datetime:
    first, second = (wall.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1))
    if first != second:
        raise InputError(
            f"{field}: the clocks change then, so {wall:%Y-%m-%d %H:%M} is not one time. Add an offset."
        )
    return first


def show_time(instant: datetime | None, zone: tzinfo | None, absent: str = "-") -> str:
    if instant is None:
        return absent
    local = instant.astimezone(zone)
    return f"{local:%Y-%m-%d %H:%M:%S %Z}" if local.second else f"{local:%Y-%m-%d %H:%M %Z}"
