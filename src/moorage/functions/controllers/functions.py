"""Turns a Function's spec into versions. Each distinct workload is a version, and `updates` moves
the calls to the newest.
"""

import hashlib
from typing import Any

import msgspec

from moorage import clock
from moorage.api.fields import ready_condition
from moorage.api.meta import ObjectMeta, find_condition, moment, owned_by, with_condition
from moorage.api.v1alpha1.functions import (
    FUNCTIONS,
    VERSIONS,
    Deployment,
    Function,
    FunctionSpec,
    FunctionStatus,
    FunctionVersion,
    Phase,
    Stage,
    Template,
    VersionSpec,
)
from moorage.api.v1alpha1.instances import InstanceRequest
from moorage.api.v1alpha1.lasting_ids import restoring_until
from moorage.errors import InputError
from moorage.functions.controllers.edits import change, new_deployment
from moorage.functions.controllers.updates import UPDATED, Update
from moorage.functions.decisions.model_settings import llm_for_version
from moorage.functions.decisions.pods import check_limits, check_pod
from moorage.functions.decisions.traffic import APPLIED, TrafficSplit
from moorage.functions.state import FunctionsState
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError
from moorage.kube.reconciler import Reconciler, Requeue, write_status

_RECHECK_SECONDS = 10


def version_name(function: Function, template: Template) -> str:
    text = function.id.encode() + msgspec.json.encode(template, order="sorted")
    return f"{function.metadata.name[:40].rstrip('.-')}-{hashlib.sha256(text).hexdigest()[:8]}"


def _unused(spec: FunctionSpec) -> str:
    if spec.scale.values and not spec.chart:
        return "scale.values needs a chart"
    if spec.template is None:
        plain = FunctionSpec(traffic=spec.traffic)
        # The API server used to fill this in.
        plain.scale.concurrency = min(spec.scale.concurrency, 1)
        for field in msgspec.structs.fields(spec):
            if getattr(spec, field.name) != getattr(plain, field.name):
                return f"{field.encode_name} needs an image or a chart"
    return ""


def _bad_limit(template: Template) -> str:
    try:
        check_limits(template)
    except InputError as error:
        return f"resources: {error}"
    return ""


def _bad_pod(template: Template) -> str:
    try:
        check_pod(template)
    except InputError as error:
        return str(error)
    return ""


class FunctionController:
    """Keys are functions' UIDs."""

    def __init__(self, client: Client, state: FunctionsState) -> None:
        self._client, self._state = client, state
        self.work = Reconciler("function", self._reconcile, kind=FUNCTIONS)
        self.work.follow(state.functions, lambda function: (function.metadata.uid,))
        self.work.follow(state.versions, self._function_of)
        self.work.follow(state.records, self._function_to_update)

    def _function_to_update(self, record: InstanceRequest) -> list[str]:
        """How an instance fares matters here only during an update."""
        version = self._state.version_of(record)
        function = version and self._state.function_of(version)
        updated = function and find_condition(function.status.conditions, UPDATED)
        return [function.metadata.uid] if function and updated and updated.status == "False" else []

    def _function_of(self, version: FunctionVersion) -> list[str]:
        function = self._state.function_of(version)
        return [function.metadata.uid] if function else []

    async def _reconcile(self, uid: str) -> Requeue | None:
        function = self._state.function_by_uid.one(uid)
        if function is None or function.metadata.deletion_timestamp:
            return None
        if function.id != uid:
            if self._awaits_its_version(function):
                return Requeue(restoring_until(function, function.id))
            await self._adopt_versions(function)
        return await self._keep(function)

    def _awaits_its_version(self, function: Function) -> bool:
        """Were it made anew, the restored version could not be, and its id and its kill would be lost."""
        template = function.spec.template
        if template is None or function.status.function_id:
            return False
        stored = self._state.versions.get(f"{function.metadata.namespace}/{version_name(function, template)}")
        return stored is None and clock.now() < restoring_until(function, function.id)

    async def _adopt_versions(self, function: Function) -> None:
        """A restore drops owner references, and starts the Function's generations again."""
        meta = function.metadata
        ownerless = [v for v in self._state.versions_of(function) if not v.metadata.owner_references]
        if not ownerless:
            return
        # `kubectl delete --cascade=orphan` takes the references off too.
        fresh = await self._client.get(FUNCTIONS, meta.name, meta.namespace)
        if fresh is None or fresh.metadata.uid != meta.uid or fresh.metadata.deletion_timestamp:
            raise ConflictError(409, f"the function {function.key} is going")
        for version in ownerless:
            adopted: dict[str, Any] = {"ownerReferences": [owned_by(FUNCTIONS, function)]}
            if APPLIED in version.metadata.annotations:
                adopted["annotations"] = {APPLIED: "1"}
            patched = await self._client.patch(VERSIONS, version, {"metadata": adopted}, if_unchanged=True)
            self._state.versions.record(patched)

    async def _keep(self, function: Function) -> Requeue | None:
        template = function.spec.template
        if template and function.status.observed_generation != function.metadata.generation:
            await self._spread_limits(function)
        bad_limit = _bad_limit(template) if template else ""
        bad_pod = _bad_pod(template) if template else ""
        if bad_limit or bad_pod:
            # What serves now goes on serving.
            latest = self._state.versions.get(
                f"{function.metadata.namespace}/{function.status.latest_version}"
            )
        else:
            latest = await self._apply(function, template) if template else None
        versions, generation = self._state.versions_of(function), function.metadata.generation
        phases = [version.phase for version in versions]
        order = (Phase.ACTIVE, Phase.DEGRADING, Phase.DEPLOYING, Phase.DEGRADED, Phase.ERROR)
        phase = next((candidate for candidate in order if candidate in phases), Phase.INACTIVE)
        split = TrafficSplit(function, versions, latest.metadata.name if latest else "")
        ready = ready_condition(phase in order[:2], phase.title(), "", generation)
        update = Update(self._state, function, latest, split) if latest else None
        stuck = update.stuck() if update else None
        problems = {
            "BadLimit": bad_limit,
            "BadTemplate": bad_pod,
            "UnknownVersion": "".join(
                f"traffic names {name}, which is no version, so the last good split holds"
                for name in split.unknown[:1]
            ),
            "UnusedField": _unused(function.spec),
            **({stuck.reason: stuck.message} if stuck else {}),
            "TrafficNotServed": split.complaint,
        }
        if reason := next(filter(problems.get, problems), ""):
            ready = ready_condition(False, reason, problems[reason], generation)
        elif latest and (failure := latest.status.failure):
            ready.message = failure.message
        conditions = with_condition(function.status.conditions, ready, clock.now())
        if update:
            updated = update.condition()
            if bad_limit or bad_pod:
                updated = msgspec.structs.replace(ready, type=UPDATED)
            conditions = with_condition(conditions, updated, clock.now())
        status = FunctionStatus(
            generation,
            conditions,
            function.id,
            latest.metadata.name if latest else "",
            phase,
            sum(version.status.ready_instances for version in versions),
            split.kept(),
        )
        function = await write_status(self._client, FUNCTIONS, function, status)
        if latest is None or update is None:
            return None
        for version in split.weighted:
            is_stopped = version.spec.killed or latest.spec.killed
            if APPLIED not in version.metadata.annotations or version.key == latest.key or is_stopped:
                continue
            deployment = version.deployment
            if deployment is None or deployment.ending or deployment.stage:
                await change(self._client, version, deployment=self._deployed(version, function, None))
        await update.advance(self._client)
        return Requeue(clock.now() + _RECHECK_SECONDS) if update.is_under_way else None

    async def _spread_limits(self, function: Function) -> None:
        """To every version made from the spec, since an older one has calls during an update or a canary."""
        rate_limit = function.spec.rate_limit
        for version in self._state.versions_of(function):
            if APPLIED not in version.metadata.annotations:
                continue
            llm = llm_for_version(function.spec.llm, version.spec.llm)
            if (llm, rate_limit) != (version.spec.llm, version.spec.rate_limit):
                changed = await change(self._client, version, llm=llm, rate_limit=rate_limit)
                self._state.versions.record(changed)

    def _deployed(
        self, version: FunctionVersion | None, function: Function, stage: Stage | None
    ) -> Deployment:
        old = version.spec.deployment if version else None
        scales = (function.spec.full_scale,)
        # A new id leaves the failures of the last try behind.
        deployment = old if old and old.stage is not Stage.FAILED else new_deployment(scales)
        now = moment(clock.now())
        return msgspec.structs.replace(deployment, scales=scales, updated_at=now, ending=False, stage=stage)

    def _first_stage(self, function: Function, name: str) -> Stage | None:
        """A newly declared version stands by, until the update gives it its part."""
        deployed = {
            version.metadata.name: version.deployment
            for version in self._state.versions_of(function)
            if APPLIED in version.metadata.annotations
            and version.deployment
            and not version.deployment.ending
        }
        own = deployed.pop(name, None)
        if own and not own.closing:
            return own.stage
        return Stage.STANDBY if deployed else None

    async def _apply(self, function: Function, template: Template) -> FunctionVersion:
        """Once per generation, so that `deploy` and the routes can change a version between edits."""
        meta, name = function.metadata, version_name(function, template)
        applied = {APPLIED: str(meta.generation)}
        version = self._state.versions.get(f"{meta.namespace}/{name}")
        # An edit is not a deploy: a killed function stays down, whatever a sync tool applies.
        previous = self._state.versions.get(f"{meta.namespace}/{function.status.latest_version}")
        killed = previous.spec.killed if previous else None
        if version is None:
            spec = VersionSpec(function.id, meta.name, template, rate_limit=function.spec.rate_limit)
            spec.deployment = self._deployed(None, function, self._first_stage(function, name))
            spec.llm = function.spec.llm
            spec.killed = killed
            owners = (owned_by(FUNCTIONS, function),)
            named = ObjectMeta(name, meta.namespace, annotations=applied, owner_references=owners)
            version = await self._client.create(VERSIONS, FunctionVersion(named, spec))
        elif version.metadata.annotations.get(APPLIED) != applied[APPLIED]:
            noted = msgspec.structs.replace(
                version.metadata, annotations=version.metadata.annotations | applied
            )
            version = await change(
                self._client,
                msgspec.structs.replace(version, metadata=noted),
                deployment=self._deployed(version, function, self._first_stage(function, name)),
                llm=function.spec.llm,
                rate_limit=function.spec.rate_limit,
                killed=version.spec.killed or killed,
            )
        self._state.versions.record(version)
        return version
