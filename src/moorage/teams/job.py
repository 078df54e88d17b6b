"""The job that feeds Teams to the ledger, and reports on them."""

import msgspec

from moorage.api.meta import GROUP, Condition, with_condition
from moorage.api.teams import TEAM_DEFINITION, TEAMS, Team
from moorage.errors import InputError
from moorage.kube.reconciler import Reconciler, write_status
from moorage.ledger.teams import Teams
from moorage.runtime.job import Job, Rule, reading
from moorage.runtime.runtime import Runtime


def readiness(team: Team, teams: Teams) -> Condition:
    generation = team.metadata.generation
    try:
        for namespace in team.spec.namespaces:
            teams.of(namespace)
    except InputError as error:
        return Condition("Ready", "False", "NamespaceShared", str(error), observed_generation=generation)
    return Condition("Ready", "True", "Accepted", observed_generation=generation)


class TeamsJob(Job):
    name = "teams"
    kinds = (TEAM_DEFINITION,)
    reads = reading(TEAMS)
    writes = (Rule(GROUP, ("teams/status",), ("update",)),)

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._teams = runtime.informer(TEAMS)
        self._teams.subscribe(self._on_team)

    def _on_team(self, old: Team | None, new: Team | None) -> None:
        if new:
            self.runtime.ledger.teams.put(new.key, new.spec.namespaces)
        elif old:
            self.runtime.ledger.teams.remove(old.key)

    async def lead(self) -> None:
        reconciler = Reconciler("team", self._reconcile, workers=2)
        # One team's namespaces can make another's ambiguous.
        reconciler.follow(self._teams, lambda _: self._teams.items)
        await reconciler.run()

    async def _reconcile(self, name: str) -> None:
        runtime, team = self.runtime, self._teams.get(name)
        if team is None:
            return
        ready = readiness(team, runtime.ledger.teams)
        status = msgspec.structs.replace(
            team.status,
            observed_generation=team.metadata.generation,
            conditions=with_condition(team.status.conditions, ready, runtime.clock()),
        )
        await write_status(runtime.client, TEAMS, team, status)


JOB = TeamsJob
