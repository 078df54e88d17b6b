"""Carries out each InstanceRequest: starts its workload once, reports on it, and ends it on deletion."""

import functools
from collections.abc import Callable
from contextlib import suppress

import msgspec

from moorage import clock
from moorage.api.crd import Manifest
from moorage.api.fields import ready_condition
from moorage.api.meta import ObjectMeta, owned_by, with_condition
from moorage.api.v1alpha1.functions import FunctionVersion, FunctionWorkload, Scale
from moorage.api.v1alpha1.instances import (
    FINALIZER,
    INSTANCE_PODS,
    MINI_SERVICES,
    RECORDS,
    SERVES_ON,
    TERMINATED,
    UNJUDGED,
    FunctionInstance,
    InstancePod,
    InstanceRequest,
    MiniService,
    MiniServiceSpec,
    RequestSpec,
    RequestStatus,
    WorkloadType,
)
from moorage.errors import MoorageError
from moorage.functions import charts, tenant
from moorage.functions.controllers.health_probes import HealthProbes
from moorage.functions.controllers.termination import all_gone, delete_instance, mark_terminated, release
from moorage.functions.decisions.downloads import PodSources, cache_entries
from moorage.functions.decisions.health import NEVER_READY_SECONDS, Trouble, troubles, unhealthy
from moorage.functions.decisions.pods import address, check_limits, function_pod, pod_additions, task_pod
from moorage.functions.settings import FunctionSettings
from moorage.functions.state import FunctionsState
from moorage.kube.client import Client
from moorage.kube.errors import (
    ConflictError,
    ForbiddenError,
    KubeError,
    NotFoundError,
    RefusedError,
    ThrottledError,
)
from moorage.kube.reconciler import Reconciler, Requeue, write_status

_MOST_WARM_NODES = 32


async def create_record(client: Client, namespace: str, name: str, spec: RequestSpec) -> InstanceRequest:
    return await client.create(
        RECORDS, InstanceRequest(ObjectMeta(name, namespace, finalizers=(FINALIZER,)), spec)
    )


class InstanceController:
    def __init__(
        self, client: Client, state: FunctionsState, settings: FunctionSettings, own_image: str
    ) -> None:
        self._client, self._state, self._settings = client, state, settings
        self._own_image = own_image
        self.work = Reconciler("instance", self._reconcile, workers=16, kind=RECORDS)
        self._health_probes = HealthProbes(self.work.queue.add)
        self.work.follow(state.records)
        self.work.follow(state.pods, lambda pod: (pod.instance_key,))

    async def _reconcile(self, key: str) -> Requeue | None:
        record = self._state.records.get(key)
        if record is None:
            self._health_probes.forget(key)
            await self._remove_orphans(key)
        elif record.problem:
            if record.status.last_reconcile_error != record.problem:
                patch = {"status": {"lastReconcileError": record.problem}}
                await self._client.patch(RECORDS, record, patch, subresource="status", if_unchanged=True)
        elif record.deleted:
            with suppress(NotFoundError):
                return await self._terminate(record)
        elif record.failed or any(one.reported == TERMINATED for one in record.instances()):
            return None
        elif record.status.request_status in ("", RequestStatus.PENDING):
            await self._launch(record)
        elif not record.spec.task_id and (version := self._state.version_of(record)):
            return await self._observe(record, version)
        return None

    async def _remove_orphans(self, key: str) -> None:
        namespace, _, name = key.partition("/")
        for pod in self._state.pods_of.all(key):
            owned = any(owner.kind == RECORDS.name for owner in pod.metadata.owner_references)
            if owned and not await self._client.get(RECORDS, name, namespace):
                await self._client.delete(INSTANCE_PODS, pod)

    async def _terminate(self, record: InstanceRequest) -> Requeue | None:
        for instance in record.instances():
            await delete_instance(self._client, record.metadata.namespace, instance)
        if not await all_gone(self._client, record):
            await self._report(record, "shutting-down")
            return Requeue(clock.now() + 1)
        await release(self._client, await mark_terminated(self._client, record))
        return None

    async def _launch(self, record: InstanceRequest) -> None:
        client, meta, spec = self._client, record.metadata, record.spec
        version, task = self._state.version_of(record), self._state.task_by_uid.one(spec.task_id)
        scales = version.deployment.scales if version and version.deployment else ()
        work: FunctionWorkload
        if task and task.metadata.namespace == meta.namespace and not task.ended:
            work = task.spec.work
            pod_from = functools.partial(task_pod, record, task)
        elif version and 0 <= spec.scale_index < len(scales):
            work = version.spec.template
            pod_from = functools.partial(
                function_pod, record, version, scales[spec.scale_index], self._settings
            )
        else:
            return
        # The record names the workload before it exists, so nothing can run unrecorded.
        kind = WorkloadType.POD if work.image else WorkloadType.MINI_SERVICE
        entry = {"id": meta.name, "instanceType": kind.value, "status": "starting"}
        status = msgspec.structs.replace(
            record.status, request_status=RequestStatus.PENDING.value, instances={meta.name: entry}
        )
        record = await write_status(client, RECORDS, record, status)
        try:
            check_limits(work)
            if work.image:
                with suppress(ConflictError):
                    await self._create_pod(meta.namespace, work, pod_from)
            elif version:
                await self._install(record, version, scales[spec.scale_index])
        except MoorageError as error:
            if isinstance(error, ThrottledError) or (
                isinstance(error, KubeError) and not isinstance(error, RefusedError)
            ):
                raise
            await self._report(record, "failed", RequestStatus.FAILED, str(error))
            return
        try:
            await self._report(record, "starting", RequestStatus.IN_PROGRESS)
        except NotFoundError:
            await delete_instance(client, meta.namespace, FunctionInstance(meta.name, kind, "", ""))

    async def _create_pod(
        self, namespace: str, work: FunctionWorkload, pod_from: Callable[[PodSources], Manifest]
    ) -> None:
        sources = self._sources(namespace, work)
        if work.pod_template is None and work.downloads is None:
            await self._client.create(INSTANCE_PODS, pod_from(sources))
            return
        await tenant.bind(self._client, namespace)
        path = INSTANCE_PODS.path(namespace)
        try:
            await tenant.call(self._client, "POST", path, pod_from(sources), strict=True)
        except ForbiddenError:
            if not (sources.node_cache and work.downloads):
                raise
            # The namespace's Pod Security level may forbid a folder of the node.
            await tenant.call(
                self._client, "POST", path, pod_from(sources._replace(node_cache="")), strict=True
            )

    def _sources(self, namespace: str, work: FunctionWorkload) -> PodSources:
        wanted = cache_entries(work)
        warm: list[str] = []
        for version in self._state.versions_in.all(namespace) if wanted else ():
            if wanted & cache_entries(version.spec.template):
                warm += version.status.cached_on
        return PodSources(
            self._state.logins_in.all(namespace),
            self._own_image,
            self._settings.node_cache,
            list(dict.fromkeys(warm))[:_MOST_WARM_NODES],
        )

    async def _install(self, record: InstanceRequest, version: FunctionVersion, scale: Scale) -> None:
        name, namespace, template = record.metadata.name, record.metadata.namespace, version.spec.template
        assert template.chart is not None
        objects = await charts.render(self._settings, template.chart, scale.values, name, namespace)
        given = pod_additions(record, version, scale, self._settings)
        objects = charts.prepare(objects, template.chart, template.inference.port, name, namespace, given)
        # Rendering takes a while, and a kill may have come meanwhile.
        fresh = await self._client.get(RECORDS, name, namespace)
        if fresh is None or fresh.metadata.resource_version != record.metadata.resource_version:
            raise KubeError(f"{record.key} changed while its chart was rendered")
        meta = ObjectMeta(name, namespace, owner_references=(owned_by(RECORDS, record),))
        owner = await self._client.get(MINI_SERVICES, name, namespace) or await self._client.create(
            MINI_SERVICES, MiniService(meta, MiniServiceSpec(template.chart.url))
        )
        await charts.install(self._client, owner, objects)

    async def _observe(self, record: InstanceRequest, version: FunctionVersion) -> Requeue | None:
        now, pods = clock.now(), self._state.pods_of.all(record.key)
        was_ready = record.status.request_status == RequestStatus.COMPLETED
        of_chart = any(one.type is WorkloadType.MINI_SERVICE for one in record.instances())
        if of_chart:
            pods = [
                pod
                for pod in pods
                if pod.status.phase != "Succeeded" and UNJUDGED not in pod.metadata.annotations
            ]
        found = [trouble for pod in pods for trouble in troubles(pod, was_ready=was_ready)]
        if not of_chart and any(pod.metadata.deletion_timestamp for pod in pods):
            found.append(Trouble(0, "shutting-down", "its pod was deleted"))
        if not pods:
            if await all_gone(self._client, record):
                found.append(Trouble(0, "instance-not-found", "its workload is gone"))
            elif created := record.metadata.creation_timestamp:
                found.append(
                    Trouble(created.timestamp() + NEVER_READY_SECONDS, "failed", "it has no pod yet")
                )
        if found or record.running:
            self._health_probes.forget(record.key)
        elif complaint := self._complaint(record, version, pods):
            found.append(unhealthy(record, complaint, was_ready=was_ready))
        first = min(found, default=None)
        if first and first.at <= now:
            await self._report(record, first.cause, RequestStatus.FAILED, f"{first.cause}: {first.detail}")
        elif not found and any(SERVES_ON in pod.metadata.annotations for pod in pods):
            await self._report(record, "running", RequestStatus.COMPLETED)
        else:
            await self._report(
                record, "degraded-worker" if was_ready else "starting", message=first.detail if first else ""
            )
        return Requeue(min(first.at, now + 30)) if first and first.at > now else None

    def _complaint(self, record: InstanceRequest, version: FunctionVersion, pods: list[InstancePod]) -> str:
        template = version.spec.template
        if not (template.checked and (health := template.health)):
            return ""
        port = None if health.port == template.inference.port else health.port
        base = min(filter(None, (address(pod, version, port) for pod in pods)), default="")
        return self._health_probes.complaint(record.key, base, health) if base else "it has no address yet"

    async def _report(
        self, record: InstanceRequest, state: str, request: RequestStatus | None = None, message: str = ""
    ) -> None:
        old, generation = record.status, record.metadata.generation
        reason = state.title().replace("-", "")
        ready = ready_condition(state == "running", reason, message[:1024], generation)
        status = msgspec.structs.replace(
            old,
            observed_generation=generation,
            conditions=with_condition(old.conditions, ready, clock.now()),
            request_status=request.value if request else old.request_status,
            instances={name: entry | {"status": state} for name, entry in (old.instances or {}).items()},
            last_reconcile_error=message[:1024]
            if request is RequestStatus.FAILED
            else old.last_reconcile_error,
        )
        written = await write_status(self._client, RECORDS, record, status)
        if record.status.request_status == RequestStatus.PENDING:
            # A cache that still said so would have the workload started a second time.
            self._state.records.record(written)
