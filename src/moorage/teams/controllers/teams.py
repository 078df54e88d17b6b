"""Reads the meter, stores it, and writes each Team's status."""

import asyncio
from functools import partial

import structlog

from moorage import clock
from moorage.api.v1alpha1.node_claims import NODE_CLAIMS, NodeClaim
from moorage.api.v1alpha1.teams import TEAMS, USAGE_RECORDS, Team
from moorage.containment import Subject
from moorage.kube.errors import KubeError
from moorage.kube.reconciler import Reconciler, write_status
from moorage.placement.model.pausable import Steps
from moorage.runtime.runtime import Runtime
from moorage.teams.controllers.records import Records
from moorage.teams.decisions.meter import Meter
from moorage.teams.decisions.status import beyond_the_fleet, budget_use, is_spent, past_use, team_status
from moorage.teams.decisions.usage import Usage
from moorage.teams.settings import TeamSettings

log = structlog.get_logger()

_READ_SECONDS = 1


def open_meter(runtime: Runtime) -> Steps[Meter]:
    """The stored usage, brought up to now."""
    usage = Usage(runtime.informer(USAGE_RECORDS).items.values())
    meter = Meter(runtime.ledger, usage, runtime.informer(NODE_CLAIMS).items, clock.now())
    yield from meter.fill_gap(runtime.pods.items)
    return meter


class TeamController:
    def __init__(self, runtime: Runtime, settings: TeamSettings, meter: Meter) -> None:
        self._runtime, self._settings, self._teams = runtime, settings, runtime.informer(TEAMS)
        self._meter = meter
        self._half_life_seconds = settings.past_use_half_life_hours * 3600
        self._work = Reconciler("team", self._reconcile, workers=2, kind=TEAMS)
        self._used = asyncio.Event()

    async def run(self) -> None:
        self._runtime.informer(NODE_CLAIMS).subscribe(self._on_rental)
        # One team's namespaces can make another's ambiguous.
        self._runtime.ledger.teams.listeners.append(self._look_at_all)
        self._teams.subscribe(lambda old, new: self._on_team(new.key) if new else None)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._work.run())
            group.create_task(self._save_forever())
            await self._read_forever()

    def _on_team(self, name: str) -> None:
        # The figures move all the time, so the write of a status must not call for the next.
        team = self._teams.items[name]
        if team.status.observed_generation != team.metadata.generation:
            self._work.queue.add(name)

    def _look_at_all(self) -> None:
        for name in self._teams.items:
            self._work.queue.add(name)

    def _refresh_figures(self) -> None:
        """They only inform, and hundreds change together, so their writes wait behind binds."""
        for name in self._teams.items:
            self._runtime.recorder.submit(
                (TEAMS.name, name), partial(self._reconcile, name), Subject(TEAMS.name, name)
            )

    def _on_rental(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        if old and new is None:
            self._meter.rental_gone(old, clock.now())

    async def _read_forever(self) -> None:
        runtime, usage = self._runtime, self._meter.usage
        beyond_before = beyond_the_fleet(runtime.ledger)
        self._refresh_figures()
        while True:
            await asyncio.sleep(_READ_SECONDS)
            runtime.advance_ledger()
            now = runtime.ledger.now
            self._meter.read(now)
            if usage.unsaved:
                self._used.set()
            beyond = beyond_the_fleet(runtime.ledger)
            if beyond != beyond_before:
                beyond_before = beyond
                self._look_at_all()
            for team in self._teams.items.values():
                if self._has_news(team, now):
                    self._work.queue.add(team.key)

    def _has_news(self, team: Team, now: float) -> bool:
        """Whether a figure that decisions rest on is due to be stored."""
        ledger = self._runtime.ledger
        if past_use(team, ledger, now, self._half_life_seconds) != team.status.past_use:
            return True
        use = budget_use(team, ledger.teams, self._meter.usage, now)
        stored = team.status.budget
        if use is None or stored is None:
            return use is not None
        return is_spent(team, use) != is_spent(team, stored) or use.period_end != stored.period_end

    async def _save_forever(self) -> None:
        records = Records(self._runtime, self._meter.usage, self._settings.keep_usage_days)
        while True:
            # After a quiet time the first use is stored at once, so that no gap can reach back over it.
            await self._used.wait()
            self._used.clear()
            self._refresh_figures()
            try:
                await records.save()
            except KubeError as error:
                log.warning("usage cannot be stored yet", error=str(error))
            await asyncio.sleep(self._settings.save_usage_seconds)
            self._refresh_figures()

    async def _reconcile(self, name: str) -> None:
        runtime = self._runtime
        if team := self._teams.get(name):
            status = team_status(
                team, runtime.ledger, self._meter.usage, clock.now(), self._half_life_seconds
            )
            await write_status(runtime.client, TEAMS, team, status)
