"""NVCF's management routes, over Function and FunctionVersion objects. They need no controller."""

import asyncio
from collections.abc import Iterable
from typing import Any

import msgspec
from aiohttp.web import BaseRequest

from moorage import clock
from moorage.api.meta import ObjectMeta, moment, owned_by
from moorage.api.v1alpha1.api_keys import KeyScope
from moorage.api.v1alpha1.functions import (
    FUNCTIONS,
    VERSIONS,
    Deployment,
    Function,
    FunctionVersion,
    Scale,
    Template,
)
from moorage.errors import InputError, MoorageError, quoted
from moorage.functions import charts
from moorage.functions.controllers.edits import BusyError, Edit, GoneError, edit, new_deployment
from moorage.functions.decisions.pods import PodAdditions, check_limits, check_pod
from moorage.functions.decisions.traffic import APPLIED
from moorage.functions.gateway import rates, views, wire
from moorage.functions.gateway.auth import Caller
from moorage.functions.gateway.context import Route, RouteContext, object_name
from moorage.functions.gateway.problems import ProblemError
from moorage.functions.gateway.wire import Json

_LIST = (KeyScope.LIST, KeyScope.LIST_DETAILS)
_CHARTS_AT_ONCE = 2


class Management(RouteContext):
    def routes(self) -> list[Route]:
        self._rendering = asyncio.Semaphore(_CHARTS_AT_ONCE)
        f, v, deploy, polling = "functions/{}", "functions/{}/versions/{}", (KeyScope.DEPLOY,), self.polling
        listed = [
            Route("POST", f"pexec/{f}", polling.pexec),
            Route("POST", f"pexec/{v}", polling.pexec),
            Route("GET", "pexec/status/{}", polling.status),
            Route("GET", f"queues/{f}", self._queues, (KeyScope.QUEUES,)),
            Route("GET", f"queues/{v}", self._queues, (KeyScope.QUEUES,)),
            Route("GET", "queues/{}/position", polling.position),
            Route("POST", "functions", self._create, (KeyScope.REGISTER,)),
            Route("POST", f"{f}/versions", self._create, (KeyScope.REGISTER,)),
            Route("GET", "functions", self._list, _LIST),
            Route("GET", "functions/ids", self._ids, _LIST),
            Route("GET", f"{f}/versions", self._list, _LIST),
            Route("GET", v, self._get, _LIST),
            Route("PUT", v, self._update, (KeyScope.UPDATE,)),
            Route("PUT", f"metadata/{v}", self._update, (KeyScope.UPDATE,)),
            Route("DELETE", v, self._delete, (KeyScope.DELETE,)),
            Route("POST", f"deployments/{v}", self._deploy, deploy),
            Route("GET", f"deployments/{v}", self._deployment, deploy),
            Route("PUT", f"deployments/{v}", self._redeploy, deploy),
            Route("DELETE", f"deployments/{v}", self._undeploy, deploy),
            Route("GET", "deployments/{}", self._deployment_by_id, deploy),
            Route("PATCH", "deployments/{}/gpu-specifications/{}", self._resize, deploy),
            Route("PUT", f"secrets/{v}", self._secrets, (KeyScope.SECRETS,)),
            Route("PUT", f"ratelimit/{v}", self._rate, (KeyScope.UPDATE,)),
            Route("DELETE", f"ratelimit/{v}", self._rate, (KeyScope.UPDATE,)),
        ]
        return [route._replace(path=f"/v2/nvcf/{route.path}") for route in listed]

    def _find(self, caller: Caller, function_id: str, version_id: str) -> FunctionVersion:
        return self.authenticator.version(self.authenticator.function(caller, function_id), version_id)

    def _visible(self, caller: Caller, function_id: str = "") -> list[FunctionVersion]:
        functions = (
            [self.authenticator.function(caller, function_id)]
            if function_id
            else self.state.functions.items.values()
        )
        return [v for f in functions if self.authenticator.sees(caller, f) for v in self.state.versions_of(f)]

    def _view(self, version: FunctionVersion) -> Json:
        account = self.authenticator.account(version.metadata.namespace)
        return views.function_view(version, account, self.state.records_of(version))

    async def _edit(self, version: FunctionVersion, fields: Edit) -> FunctionVersion:
        try:
            written = await edit(self.client, version, fields)
        except (GoneError, BusyError) as error:
            raise ProblemError(404 if isinstance(error, GoneError) else 409, str(error)) from error
        self.state.versions.record(written)
        return written

    async def _check_chart(self, template: Template, namespace: str, values: Iterable[Json]) -> None:
        if template.chart:
            async with self._rendering:
                for layer in values:
                    objects = await charts.render(self.settings, template.chart, layer, "fn-check", namespace)
                    charts.prepare(
                        objects,
                        template.chart,
                        template.inference.port,
                        "fn-check",
                        namespace,
                        PodAdditions(),
                    )

    async def _create(self, request: BaseRequest, caller: Caller, function_id: str = "") -> Json:
        function = self.authenticator.function(caller, function_id) if function_id else None
        namespace = function.metadata.namespace if function else self.home(request, caller)
        body = await self.body(request, caller, wire.CreateBody)
        spec = body.version("")
        check_limits(spec.template)
        check_pod(spec.template)
        wire.secrets_file(body.secrets)
        if body.rate_limit:
            rates.check(body.rate_limit)
        await self._check_chart(spec.template, namespace, [{}])
        if function is None:
            function = await self.client.create(
                FUNCTIONS, Function(ObjectMeta(object_name(body.name), namespace))
            )
        spec.function_id, version = function.id, None
        meta = ObjectMeta(
            object_name(body.name), namespace, owner_references=(owned_by(FUNCTIONS, function),)
        )
        try:
            version = await self.client.create(VERSIONS, FunctionVersion(meta, spec))
            if body.secrets:
                await self.store_secrets(VERSIONS, version, body.secrets)
        except MoorageError:
            if version:
                await self.client.delete(VERSIONS, version)
            if not function_id:
                await self.client.delete(FUNCTIONS, function)
            raise
        self.state.functions.record(function)
        self.state.versions.record(version)
        return {"function": self._view(version)}

    async def _list(self, _: BaseRequest, caller: Caller, function_id: str = "") -> Json:
        return {"functions": [self._view(version) for version in self._visible(caller, function_id)]}

    async def _ids(self, _: BaseRequest, caller: Caller) -> Json:
        return {"functionIds": sorted({version.spec.function_id for version in self._visible(caller)})}

    async def _get(self, _: BaseRequest, caller: Caller, *ids: str) -> Json:
        return {"function": self._view(self._find(caller, *ids))}

    async def _update(self, request: BaseRequest, caller: Caller, *ids: str) -> Json:
        version, body = self._find(caller, *ids), await self.body(request, caller, wire.UpdateBody)
        if body.rate_limit:
            rates.check(body.rate_limit)
        return {"function": self._view(await self._edit(version, body.changes))}

    async def _rate(self, request: BaseRequest, caller: Caller, *ids: str) -> None:
        version, limit = self._find(caller, *ids), None
        if request.method == "PUT":
            rates.check(limit := (await self.body(request, caller, wire.RateUpdateBody)).rate_limit)
        await self._edit(version, lambda _: {"rate_limit": limit})

    async def _secrets(self, request: BaseRequest, caller: Caller, *ids: str) -> None:
        version, body = self._find(caller, *ids), await self.body(request, caller, wire.SecretsBody)
        if version.spec.template.burst or version.spec.template.secret_name:
            raise InputError("the version bursts or names a Secret of its own, so it takes no secrets here")
        await self.store_secrets(VERSIONS, version, body.secrets)
        await self._edit(version, lambda _: {"secret_names": tuple(secret.name for secret in body.secrets)})

    async def _delete(self, _: BaseRequest, caller: Caller, function_id: str, version_id: str) -> None:
        function = self.authenticator.function(caller, function_id)
        version = self.authenticator.version(function, version_id)
        last = len(self.state.versions_of(function)) == 1
        if (
            not last
            and APPLIED in version.metadata.annotations
            and function.status.latest_version == version.metadata.name
        ):
            raise InputError(f"the Function {function.key} declares this version. Change its spec first.")
        if last:
            await self.client.delete(FUNCTIONS, function)
        await self.client.delete(VERSIONS, version)
        for _look in range(200):
            if self.state.version_by_uid.one(version.metadata.uid):
                await asyncio.sleep(0.01)

    async def _deploy(self, request: BaseRequest, caller: Caller, *ids: str) -> Json:
        version = self._find(caller, *ids)
        scales = await self._scales(request, caller, version)

        def deployed(fresh: FunctionVersion) -> dict[str, Any]:
            if fresh.deployment:
                raise InputError(
                    "the version is still undeploying"
                    if fresh.deployment.ending
                    else "the version is deployed already"
                )
            return {"deployment": new_deployment(scales), "killed": None}

        return self._deployment_view(await self._edit(version, deployed))

    async def _redeploy(self, request: BaseRequest, caller: Caller, *ids: str) -> Json:
        version = self._find(caller, *ids)
        scales = tuple(await self._scales(request, caller, version))

        def resized(fresh: FunctionVersion) -> dict[str, Any]:
            deployment = _deployment_of(fresh)
            # An instance knows its specification by its place in the list.
            for old, new in zip(deployment.scales, scales, strict=False):
                if (old.gpu, old.instance_type, old.values) != (new.gpu, new.instance_type, new.values):
                    raise InputError(
                        "the gpu, instanceType, configuration and order of a running specification cannot "
                        "change. Deploy a new version."
                    )
            return {
                "deployment": msgspec.structs.replace(
                    deployment, scales=scales, updated_at=moment(clock.now())
                )
            }

        return self._deployment_view(await self._edit(version, resized))

    async def _scales(self, request: BaseRequest, caller: Caller, version: FunctionVersion) -> list[Scale]:
        body = await self.body(request, caller, wire.DeployBody)
        scales = [_bounded(scale) for scale in body.scales(version, self.settings.region)]
        if not version.spec.template.chart and any(scale.values for scale in scales):
            raise InputError("configuration is only for a function with a helmChart")
        await self._check_chart(version.spec.template, version.metadata.namespace, (s.values for s in scales))
        return scales

    def _deployment_view(self, version: FunctionVersion) -> Json:
        account = self.authenticator.account(version.metadata.namespace)
        return {"deployment": views.deployment_view(version, _deployment_of(version), account)}

    async def _deployment(self, _: BaseRequest, caller: Caller, *ids: str) -> Json:
        return self._deployment_view(self._find(caller, *ids))

    def _deployed_as(self, caller: Caller, deployment_id: str) -> FunctionVersion:
        for version in self._visible(caller):
            if version.deployment and version.deployment.id == deployment_id:
                return version
        raise ProblemError(404, f"there is no deployment {quoted(deployment_id)}")

    async def _deployment_by_id(self, _: BaseRequest, caller: Caller, deployment_id: str) -> Json:
        return self._deployment_view(self._deployed_as(caller, deployment_id))

    async def _resize(self, request: BaseRequest, caller: Caller, deployment_id: str, scale_id: str) -> Json:
        version, body = (
            self._deployed_as(caller, deployment_id),
            await self.body(request, caller, wire.ResizeBody),
        )
        if body == wire.ResizeBody():
            raise InputError("give minInstances, maxInstances or autoscalingConfigurationPolicy")

        def index_in(deployment: Deployment) -> int:
            for index in range(len(deployment.scales)):
                if views.scale_id(deployment, index) == scale_id:
                    return index
            raise ProblemError(404, f"the deployment has no GPU specification {quoted(scale_id)}")

        def resized(fresh: FunctionVersion) -> dict[str, Any]:
            deployment = _deployment_of(fresh)
            scale = deployment.scales[index_in(deployment)]
            scale.min = scale.min if body.min_instances is None else body.min_instances
            scale.max = body.max_instances or scale.max
            _bounded(scale)
            deployment.updated_at = moment(clock.now())
            return {"deployment": deployment}

        deployment = _deployment_of(version := await self._edit(version, resized))
        return {"gpuSpecification": views.scale_view(version, deployment, index_in(deployment))}

    async def _undeploy(self, request: BaseRequest, caller: Caller, *ids: str) -> Json:
        graceful = request.query.get("graceful", "false").lower()
        if graceful not in ("true", "false"):
            raise InputError("graceful must be true or false")

        def undeployed(fresh: FunctionVersion) -> dict[str, Any]:
            ending = msgspec.structs.replace(_deployment_of(fresh), ending=True)
            return {"deployment": ending if graceful == "true" else None}

        return {"function": self._view(await self._edit(self._find(caller, *ids), undeployed))}

    async def _queues(self, _: BaseRequest, caller: Caller, function_id: str, version_id: str = "") -> Json:
        versions = (
            [self._find(caller, function_id, version_id)]
            if version_id
            else self._visible(caller, function_id)
        )
        queues = [
            {
                "functionVersionId": version.id,
                "functionName": version.spec.name,
                "functionStatus": version.phase,
                "queueDepth": (await self.polling.queue_state(version.metadata.uid))[0],
            }
            for version in versions
        ]
        return {"functionId": function_id, "queues": queues}


def _bounded(scale: Scale) -> Scale:
    if scale.min > scale.max:
        raise InputError("minInstances may not exceed maxInstances")
    return scale


def _deployment_of(version: FunctionVersion) -> Deployment:
    if version.deployment is None:
        raise ProblemError(404, "the version is not deployed")
    return version.deployment
