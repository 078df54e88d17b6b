"""Stores usage, one UsageRecord a day. A record carries the moment that it counts through, so nothing is
counted twice whenever a leader is lost.
"""

from datetime import UTC, date, datetime, timedelta

from moorage import clock
from moorage.api.meta import ObjectMeta
from moorage.api.periods import day_of, midnight
from moorage.api.v1alpha1.teams import USAGE_RECORDS, UsageRecord, UsageSpec
from moorage.runtime.runtime import Runtime
from moorage.teams.decisions.usage import Usage


class Records:
    def __init__(self, runtime: Runtime, usage: Usage, keep_days: int) -> None:
        self._runtime, self._usage, self._keep_days = runtime, usage, keep_days

    async def save(self) -> None:
        """Oldest first, since the latest `through` stands for all the days before it."""
        usage, runtime = self._usage, self._runtime
        oldest = day_of(clock.now()) - timedelta(self._keep_days - 1)
        for day in sorted(usage.unsaved):
            stored = await runtime.client.get(USAGE_RECORDS, day.isoformat())
            usage.unsaved.discard(day)
            try:
                if day >= oldest:
                    await self._write(day, stored)
            except BaseException:
                usage.unsaved.add(day)
                raise
        for day in [day for day in usage.days if day < oldest]:
            await runtime.client.delete(
                USAGE_RECORDS, UsageRecord(ObjectMeta(name=day.isoformat()), self._spec(day))
            )
            del usage.days[day]

    async def _write(self, day: date, stored: UsageRecord | None) -> None:
        client, record = self._runtime.client, UsageRecord(ObjectMeta(name=day.isoformat()), self._spec(day))
        if stored is None:
            await client.create(USAGE_RECORDS, record)
        else:
            await client.replace(USAGE_RECORDS, UsageRecord(stored.metadata, record.spec))

    def _spec(self, day: date) -> UsageSpec:
        through = min(self._usage.through or 0, midnight(day + timedelta(1)))
        return UsageSpec(datetime.fromtimestamp(through, UTC), dict(self._usage.days[day]))
