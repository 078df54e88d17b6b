"""The Query about usage. Each asker gets its own team's totals."""

from datetime import date
from typing import Any

import msgspec

from moorage.api.v1alpha1.teams import Period
from moorage.errors import MoorageError
from moorage.runtime.audience import Audience
from moorage.teams.decisions.meter import Meter
from moorage.teams.decisions.usage import UsageRow


class _UsageArguments(msgspec.Struct, forbid_unknown_fields=True):
    period: Period | None = None
    """None gives one row for all of the time."""
    since: date = date.min
    until: date = date.max


def usage_rows(meter: Meter | None, audience: Audience, arguments: dict[str, Any]) -> list[UsageRow]:
    asked = msgspec.convert(arguments, _UsageArguments)
    if meter is None:
        raise MoorageError("the controller is still reading the stored usage. Try again.")
    rows = meter.usage.rows(asked.period, asked.since, asked.until)
    # What a namespace used before it joined its team is its own too.
    own = {audience.team, *(f"namespace/{name}" for name in audience.namespaces)}
    return [row for row in rows if audience.is_everyone or row.team in own]
