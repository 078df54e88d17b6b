"""What a pool and its teams spend, and whether they may spend more.

An hourly budget only holds new instances back. A monthly one also ends running ones, early enough that they
are deleted before it is used up.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

from moorage.api.v1alpha1.node_claims import Attempt, ClaimStatus, NodeClaim
from moorage.api.v1alpha1.pools import Budget, PoolSpec, Spending
from moorage.burst.decisions.blocks import instant

# Prices are decimal, and their sums in binary are not exact.
TOLERANCE_USD = 1e-6
_DAY_SECONDS = 86400
START_SECONDS = 3600
"""An instance is rented only if the month's budget lasts this long with it."""
STOP_SECONDS = 900
"""Instances are ended once the month's budget lasts less than this, which leaves time to delete them."""


@dataclass(frozen=True)
class PoolUsage:
    """What the pool's open attempts and orphan instances amount to, and what the month has cost."""

    hourly_usd: float = 0
    by_provider: Mapping[str, int] = field(default_factory=dict)
    team_hourly_usd: Mapping[str, float] = field(default_factory=dict)
    team_month_usd: Mapping[str, float] = field(default_factory=dict)


class _Account(NamedTuple):
    whose: str
    budget: Budget
    hourly_usd: float
    month_usd: float

    def lasts(self, more_hourly_usd: float, seconds: float, now: float) -> bool:
        limit = self.budget.max_monthly_usd
        hours = min(seconds, _month_end(now) - now) / 3600
        projected = self.month_usd + (self.hourly_usd + more_hourly_usd) * hours
        return limit is None or projected <= limit + TOLERANCE_USD


def _accounts(pool: PoolSpec, usage: PoolUsage, team: str) -> Iterator[_Account]:
    if pool.budget:
        yield _Account("the pool's", pool.budget, usage.hourly_usd, sum(usage.team_month_usd.values()))
        spent = (usage.team_hourly_usd.get(team, 0), usage.team_month_usd.get(team, 0))
        yield _Account(f"the team {team}'s", pool.budget.of_team(team), *spent)


def within_budget(pool: PoolSpec, hourly_usd: float) -> bool:
    return pool.max_hourly_usd is None or hourly_usd <= pool.max_hourly_usd + TOLERANCE_USD


def why_not_rent(pool: PoolSpec, usage: PoolUsage, team: str, hourly_usd: float, now: float) -> str:
    """The budget that an instance at this price would break, if any."""
    for account in _accounts(pool, usage, team):
        limit = account.budget.max_hourly_usd
        if limit is not None and account.hourly_usd + hourly_usd > limit + TOLERANCE_USD:
            return f"${hourly_usd:.2f}/h is more than is left of {account.whose} budget"
        if not account.lasts(hourly_usd, START_SECONDS, now):
            return f"with ${hourly_usd:.2f}/h more, {account.whose} monthly budget would not last an hour"
    return ""


def why_stop(pool: PoolSpec, usage: PoolUsage, team: str, now: float) -> str:
    for account in _accounts(pool, usage, team):
        if not account.lasts(0, STOP_SECONDS, now):
            return (
                f"{account.whose} monthly budget of ${account.budget.max_monthly_usd:.2f} is about to run out"
            )
    return ""


@functools.lru_cache(maxsize=4)
def _month_of_day(day: int) -> tuple[str, float, float]:
    """Its name, start and end. Each claim's cost asks for them."""
    start = instant(day * _DAY_SECONDS).replace(day=1)
    end = (start + timedelta(days=32)).replace(day=1)
    return f"{start:%Y-%m}", start.timestamp(), end.timestamp()


def month_of(now: float) -> str:
    return _month_of_day(int(now // _DAY_SECONDS))[0]


def _month_start(now: float) -> float:
    return _month_of_day(int(now // _DAY_SECONDS))[1]


def _month_end(now: float) -> float:
    return _month_of_day(int(now // _DAY_SECONDS))[2]


def cost_this_month(attempt: Attempt, now: float) -> float:
    """An open attempt counts from its request, whether or not its instance has been seen yet."""
    if attempt.ended_at and not attempt.instance_id:
        return 0.0
    since = max(attempt.requested_at.timestamp(), _month_start(now))
    return attempt.hourly_usd * max(now - since, 0) / 3600


def closed_this_month(status: ClaimStatus, now: float) -> float:
    return status.month_cost_usd if status.month == month_of(now) else 0.0


def payer(claim: NodeClaim) -> str:
    """A claim of an earlier release names no team."""
    return claim.status.team or f"namespace/{claim.spec.pod_ref.namespace}"


def _current(stored: Spending | None, now: float) -> Spending:
    return stored if stored and stored.month == month_of(now) else Spending(month_of(now))


def month_by_team(stored: Spending | None, claims: Iterable[NodeClaim], now: float) -> dict[str, float]:
    """`claims` are all the pool's."""
    spending = _current(stored, now)
    settled, by_team = set(spending.settled_claims), defaultdict(float, spending.settled_usd)
    for claim in claims:
        status = claim.status
        if status.attempts and claim.metadata.uid not in settled:
            open_usd = cost_this_month(status.attempt, now) if status.attempt else 0
            closed_usd = status.month_cost_usd if status.month == spending.month else 0
            by_team[payer(claim)] += closed_usd + open_usd
    return by_team


def awaits_settling(claim: NodeClaim, stored: Spending | None, now: float) -> bool:
    """Whether it is about to go, with a cost that its pool has yet to take over."""
    status = claim.status
    is_leaving = claim.metadata.deletion_timestamp and status.ending and not status.attempt
    if not (is_leaving and closed_this_month(status, now)):
        return False
    return claim.metadata.uid not in _current(stored, now).settled_claims


def next_spending(stored: Spending | None, claims: list[NodeClaim], now: float) -> Spending:
    spending = _current(stored, now)
    settled_usd = defaultdict(float, spending.settled_usd)
    existing = {claim.metadata.uid for claim in claims}
    settled = [uid for uid in spending.settled_claims if uid in existing]
    for claim in claims:
        if awaits_settling(claim, stored, now):
            settled_usd[payer(claim)] += claim.status.month_cost_usd
            settled.append(claim.metadata.uid)
    by_team = month_by_team(stored, claims, now)
    return Spending(
        month=spending.month,
        total_usd=round(sum(by_team.values()), 2),
        team_usd={team: round(usd, 2) for team, usd in sorted(by_team.items())},
        settled_usd={team: round(usd, 6) for team, usd in sorted(settled_usd.items())},
        settled_claims=tuple(settled),
    )
