"""Moves a Function's versions through an update. `decisions.updates` decides. This observes, and acts."""

from collections.abc import Sequence

import msgspec

from moorage import clock
from moorage.api.durations import seconds
from moorage.api.meta import Condition
from moorage.api.v1alpha1.functions import Function, FunctionVersion, Stage, UpdateStrategy
from moorage.functions.controllers.edits import change
from moorage.functions.decisions import updates
from moorage.functions.decisions.health import IMAGE_PULL, RESTART_LOOP, UNSCHEDULABLE, troubles
from moorage.functions.decisions.traffic import TrafficSplit, applied_generation
from moorage.functions.decisions.updates import Candidate
from moorage.functions.state import FunctionsState
from moorage.kube.client import Client

UPDATED = "Updated"


class Update:
    """One look at the versions that were made from a Function's spec, apart from those with a weight."""

    def __init__(
        self, state: FunctionsState, function: Function, latest: FunctionVersion, split: TrafficSplit
    ) -> None:
        self._state = state
        self._function = function
        self._latest = latest
        self._split = split
        older = [
            version
            for version in state.versions_of(function)
            if applied_generation(version) and version.key != latest.key and version not in split.weighted
        ]
        older.sort(key=applied_generation, reverse=True)
        deployed = [one for one in (latest, *older) if one.deployment and not one.deployment.ending]
        self._versions = {version.metadata.name: version for version in deployed}
        self._candidates = [self._observe(version) for version in deployed]

    @property
    def is_under_way(self) -> bool:
        return any(one.stage in (Stage.TRIAL, Stage.PROBATION) for one in self._candidates)

    def stuck(self) -> updates.Stuck | None:
        if self._latest.metadata.name not in self._versions:
            return None
        return updates.why_stuck(self._candidates[0], self._candidates[1:])

    def condition(self) -> Condition:
        generation = self._function.metadata.generation
        deployment = self._latest.deployment
        if stuck := self.stuck():
            return Condition(UPDATED, "False", stuck.reason, stuck.message, None, generation)
        if deployment and deployment.stage:
            message = f"{self._latest.metadata.name} has not run yet"
            return Condition(UPDATED, "False", "Updating", message, None, generation)
        return Condition(UPDATED, "True", UPDATED, "", None, generation)

    async def advance(self, client: Client) -> None:
        if self._latest.metadata.name not in self._versions:
            # Somebody stopped the latest version, and nothing that it replaced may come back for that.
            await self._end(client, [one.name for one in self._candidates if one.stage])
            return
        recreate = self._function.spec.update.strategy is UpdateStrategy.RECREATE
        others = [one for one in self._split.weighted if one.key != self._latest.key and one.deployment]
        step = updates.next_step(
            self._candidates,
            recreate=recreate,
            others_serve=bool(others or (self._split.unknown and len(self._candidates) > 1)),
            others_are_warm=any(one.status.ready_instances for one in others),
        )
        for name, stage in step.stages.items():
            version = self._versions[name]
            if version.deployment and version.deployment.stage is not stage:
                await self._change(client, version, stage=stage)
        if step.end and self._versions[step.serving].invocable and not self._split.unknown:
            await self._end(client, step.end)

    async def _end(self, client: Client, names: Sequence[str]) -> None:
        for name in names:
            await self._change(client, self._versions[name], ending=True)

    async def _change(self, client: Client, version: FunctionVersion, **fields: object) -> None:
        assert version.deployment is not None
        deployment = msgspec.structs.replace(version.deployment, **fields)
        changed = await change(client, version, deployment=deployment)
        self._versions[changed.metadata.name] = changed
        self._state.versions.record(changed)

    def _observe(self, version: FunctionVersion) -> Candidate:
        deployment, status = version.deployment, version.status
        assert deployment is not None
        records = [r for r in self._state.records_of(version) if r.spec.deployment_id == deployment.id]
        ready = sum(record.running and not record.spec.draining for record in records)
        pods = [
            pod for record in records if not record.deleted for pod in self._state.pods_of.all(record.key)
        ]
        found = {trouble.cause: trouble.detail for pod in pods for trouble in troubles(pod, was_ready=False)}

        failure = status.failure.message if status.failure and status.deployment_id == deployment.id else ""
        no_room = found.get(UNSCHEDULABLE, "")
        if failure.startswith(UNSCHEDULABLE):
            no_room = no_room or ("" if pods else failure.partition(": ")[2])
            failure = ""
        deadline = self._function.spec.update.deadline
        is_rented = version.spec.template.burst is not None
        # A cloud may charge for a machine on which the pod never starts.
        from_creation = is_rented and deployment.stage is Stage.TRIAL
        began = [
            pod.metadata.creation_timestamp if from_creation else pod.status.start_time
            for pod in pods
            if not pod.ready
        ]
        if deployment.stage and any(at and at.timestamp() + seconds(deadline) < clock.now() for at in began):
            failure = failure or f"it was not ready within update.deadline, {deadline}"
        return Candidate(
            version.metadata.name,
            deployment.stage,
            has_run=status.has_run,
            is_up=ready >= max(sum(scale.min for scale in deployment.scales), 1),
            ready=ready,
            fault=failure or found.get(RESTART_LOOP, ""),
            warning=found.get(IMAGE_PULL, ""),
            no_room=no_room,
            is_rented=is_rented,
        )
