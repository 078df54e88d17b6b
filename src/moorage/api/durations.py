"""Durations as Kubernetes writes them, such as 30s or 1h30m."""

import re
from typing import Annotated

from msgspec import Meta

from moorage.errors import InputError, quoted

_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|s|m|h)"
_PATTERN = f"^(0|({_PART}){{1,4}})$"
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
# Longer than anything waits, and short enough to add to a date.
_LONGEST_SECONDS = 100 * 365 * 86400

Duration = Annotated[str, Meta(pattern=_PATTERN, max_length=64)]


def seconds(duration: str) -> float:
    if not re.fullmatch(_PATTERN, duration):
        days = re.fullmatch("([0-9]{1,6})d", duration)
        hint = f". There is no unit for days: write {int(days[1]) * 24}h." if days else ""
        raise InputError(f"{quoted(duration)} is not a duration such as 30s, 5m or 1h30m{hint}")
    total = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(_PART, duration))
    return min(total, _LONGEST_SECONDS)
