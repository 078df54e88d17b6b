"""The component that feeds Teams to the ledger, meters their usage and reports on them."""

import asyncio
from collections.abc import Mapping
from typing import Any

import msgspec

from moorage.api.k8s.pods import Pod
from moorage.api.meta import GROUP, Wire
from moorage.api.v1alpha1.node_claims import NODE_CLAIMS
from moorage.api.v1alpha1.teams import TEAM_DEFINITION, TEAMS, USAGE_DEFINITION, USAGE_RECORDS, Team
from moorage.kube.cache import Unreadable
from moorage.ledger.allowances import MICRO
from moorage.runtime.audience import Audience
from moorage.runtime.component import Component, Rule, Topic, reading
from moorage.runtime.pacing import pace
from moorage.runtime.runtime import Runtime
from moorage.teams.commands.convert import CONVERTERS
from moorage.teams.commands.overview import Overview, overviews, own_overview
from moorage.teams.controllers.defrag import DefragController
from moorage.teams.controllers.teams import TeamController, open_meter
from moorage.teams.decisions.meter import Meter
from moorage.teams.decisions.status import allowance
from moorage.teams.decisions.usage import UsageRow
from moorage.teams.reports.explain import explain_running, explain_waiting
from moorage.teams.reports.metrics import TeamCollector
from moorage.teams.reports.usage import usage_rows
from moorage.teams.settings import TeamSettings


class _Spec(Wire):
    namespaces: tuple[str, ...] = ()


class _Membership(Wire):
    """What can still be read of a Team that cannot be decoded."""

    spec: _Spec = msgspec.field(default_factory=_Spec)


class TeamsComponent(Component):
    name = "teams"
    section = TeamSettings
    kinds = (TEAM_DEFINITION, USAGE_DEFINITION)
    converters = CONVERTERS
    reads = reading(TEAMS, USAGE_RECORDS, NODE_CLAIMS)
    writes = (
        Rule(GROUP, ("teams/status",), ("update",)),
        Rule(GROUP, (USAGE_RECORDS.plural,), ("create", "update", "delete")),
        Rule("", ("nodes",), ("patch",)),
    )

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._settings = runtime.settings.section(self.name, TeamSettings)
        self._defrags = DefragController(runtime)
        self._meter: Meter | None = None
        runtime.informer(TEAMS).subscribe(self._on_team, self._on_unreadable_team)
        runtime.informer(USAGE_RECORDS)
        runtime.informer(NODE_CLAIMS)

    def _on_team(self, old: Team | None, new: Team | None) -> None:
        teams = self.runtime.ledger.teams
        if new:
            teams.put(new.key, new.spec.namespaces, allowance(new))
            teams.set_past_use(new.key, round(new.status.past_use.gpus * MICRO) if new.status.past_use else 0)
        elif old:
            teams.remove(old.key)

    def _on_unreadable_team(self, name: str, unreadable: Unreadable | None) -> None:
        teams = self.runtime.ledger.teams
        if unreadable:
            namespaces = unreadable.part(_Membership).spec.namespaces or teams.namespaces(name)
            teams.put(name, namespaces, teams.allowance(name)._replace(unreadable=unreadable.why))
        elif name not in self.runtime.informer(TEAMS).items:
            teams.remove(name)

    def topics(self) -> Mapping[str, Topic]:
        return {"usage": self._answer_usage, "team": self._answer_team}

    async def _answer_usage(self, audience: Audience, arguments: dict[str, Any]) -> list[UsageRow]:
        return usage_rows(self._meter, audience, arguments)

    async def _answer_team(self, audience: Audience, _: dict[str, Any]) -> list[Overview]:
        return overviews(self.runtime) if audience.is_everyone else [own_overview(self.runtime, audience)]

    def explain(self, pod: Pod) -> list[str]:
        ledger = self.runtime.ledger
        if not ledger.teams.tree.has_quotas:
            return []
        if work := self.runtime.cycle.entry_of(pod.metadata.uid):
            return explain_waiting(self.runtime.cycle, work)
        claim = ledger.claim(pod.metadata.uid)
        return explain_running(ledger, claim) if claim and not pod.terminating else []

    async def lead(self) -> None:
        self.runtime.metrics.register(TeamCollector(self.runtime.cycle))
        async with asyncio.TaskGroup() as group:
            group.create_task(self._defrags.run())
            self._meter = await pace(open_meter(self.runtime))
            await TeamController(self.runtime, self._settings, self._meter).run()


COMPONENT = TeamsComponent
