"""The rows that components offer the dashboard, through `Component.dashboard_rows`. Times are Unix seconds.

Rows of a kind are shown worst first, and a search looks through all of their text.
"""

from enum import IntEnum

import msgspec

DAYS_AHEAD = 30


class Tone(IntEnum):
    BAD = 0
    BUSY = 1
    GOOD = 2
    IDLE = 3


class _Readers(msgspec.Struct, rename="camel", gc=False, kw_only=True, omit_defaults=True):
    """Which teams' views have a row. With none of these, only the fleet's view has it."""

    namespace: str = ""
    """The row is of an object in this namespace."""
    teams: tuple[str, ...] = ()
    """The row is these teams' alone."""
    detail_for_teams: str | None = None
    """What a team reads in place of a detail that may name others. Alone, it shows the row to every team."""


class DashboardRow(_Readers):
    name: str
    state: str
    tone: Tone
    detail: str

    @property
    def rank(self) -> tuple[float, ...]:
        return (self.tone,)


class TimelineSpan(msgspec.Struct, gc=False):
    """An infinite time is open, and is sent as null."""

    start: float
    end: float
    kind: str
    """booked, planned, window or turn."""
    label: str = ""


class TimelineRow(DashboardRow):
    """One line of the timeline."""

    spans: list[TimelineSpan]
    warning: str = ""
    """A few words beside a state that still holds."""

    @property
    def rank(self) -> tuple[float, ...]:
        return self.tone is not Tone.BAD, min((span.start for span in self.spans), default=0)


class PoolRow(DashboardRow):
    hourly_usd: float | None
    """None for a name that no pool has."""
    budget_usd: float | None


class RentalRow(DashboardRow):
    hourly_usd: float
    cost_usd: float


class RolloutRow(DashboardRow):
    nodes: dict[str, int]
    """By a node's status."""


class FaultRow(DashboardRow):
    since: float
    node: str = ""


class FunctionRow(DashboardRow):
    ready: int
    instances: int
    most: int
    calls: int | None
    """Queued and running, at their recent peak. None if no gateway reports."""
