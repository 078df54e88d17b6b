"""What each team has used, day by day."""

import contextlib
from collections.abc import Iterable, Mapping
from datetime import date, timedelta

import msgspec

from moorage.api.periods import day_of, midnight, period_label
from moorage.api.v1alpha1.teams import Period, UsageRecord, Used

MOST_TEAMS_A_DAY = 2000
OTHERS = "(others)"
_NOTHING = Used()


class UsageRow(msgspec.Struct, rename="camel"):
    period: str
    team: str
    gpu_hours: float
    idle_committed_hours: float
    cloud_usd: float = msgspec.field(name="cloudUSD")


class Usage:
    def __init__(self, records: Iterable[UsageRecord] = ()) -> None:
        self.days: dict[date, dict[str, Used]] = {}
        self.through: float | None = None
        """Everything before this is counted. None if nothing ever was."""
        self.unsaved: set[date] = set()
        for record in records:
            with contextlib.suppress(ValueError):
                self.days[date.fromisoformat(record.key)] = dict(record.spec.teams)
                self.through = max(self.through or 0, record.spec.through.timestamp())

    def add(self, team: str, amount: Used, start: float, end: float) -> None:
        """Spread `amount` evenly from `start` to `end`."""
        if amount == _NOTHING:
            return
        day, length = day_of(start), end - start
        while midnight(day) < end or not length:
            following = day + timedelta(1)
            part = (min(end, midnight(following)) - max(start, midnight(day))) / length if length else 1.0
            teams = self.days.setdefault(day, {})
            # Only namespaces in no Team can be so many, and a Team's own figure decides its budget.
            full = len(teams) >= MOST_TEAMS_A_DAY and team not in teams and team.startswith("namespace/")
            name = OTHERS if full else team
            teams[name] = teams.get(name, _NOTHING).plus(amount, part)
            self.unsaved.add(day)
            if not length:
                return
            day = following

    def gpu_hours(self, team: str, since: date) -> float:
        days = (since + timedelta(offset) for offset in range(31))
        return sum(self.days.get(day, {}).get(team, _NOTHING).gpu_hours for day in days)

    def rows(self, period: Period | None, since: date = date.min, until: date = date.max) -> list[UsageRow]:
        """With no period, one row for each team."""
        totals: dict[tuple[str, str], Used] = {}
        for day, teams in self.days.items():
            if since <= day <= until:
                _merge(totals, period_label(period, day), teams)
        return [
            UsageRow(*key, *(round(value, 6) for value in msgspec.structs.astuple(used)))
            for key, used in sorted(totals.items())
        ]


def _merge(totals: dict[tuple[str, str], Used], label: str, teams: Mapping[str, Used]) -> None:
    for team, used in teams.items():
        totals[label, team] = totals.get((label, team), _NOTHING).plus(used)
