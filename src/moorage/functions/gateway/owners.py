"""Which replica owns each queue, and what an owner tells the autoscaler.

An owner that cannot reach the API server keeps serving. A replica takes over another's queues only while
it sees its own renewals come back, so an outage of the API server moves nothing.
"""

import asyncio
import contextlib
import random
import secrets

import msgspec
import structlog

from moorage import clock
from moorage.api.durations import seconds
from moorage.api.meta import SYSTEM_NAMESPACE, ObjectMeta
from moorage.api.v1alpha1.functions import Function, FunctionVersion
from moorage.api.v1alpha1.instances import InstancePod, InstanceRequest
from moorage.functions.decisions.balancing import Balancer
from moorage.functions.decisions.pods import address, identity
from moorage.functions.decisions.scaling import Load
from moorage.functions.gateway.queue import CallQueue, Worker
from moorage.functions.settings import FunctionSettings
from moorage.functions.state import GATEWAY, QUEUE, REPLICA, FunctionsState, GatewayReplica, note
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError, KubeError, NotFoundError
from moorage.kube.lease import LEASES, Lease, LeaseSpec, micro_time
from moorage.kube.reconciler import Reconciler, Requeue

log = structlog.get_logger()
_LOOK_SECONDS = 0.5


class Owners:
    def __init__(self, client: Client, state: FunctionsState, settings: FunctionSettings) -> None:
        self._client, self._state, self._settings = client, state, settings
        self.name = secrets.token_hex(4)
        self.me = GatewayReplica(token=secrets.token_hex(16))
        self.queues: dict[str, CallQueue] = {}
        """The queues that this replica owns."""
        self._given_up: list[CallQueue] = []
        self._lease: Lease | None = None
        self._announcing = asyncio.Lock()
        self._announced_at = self._in_touch_since = 0.0
        self.work = Reconciler("queue", self._reconcile, workers=8)

    def follow(self) -> None:
        state = self._state

        def on_record(old: InstanceRequest | None, new: InstanceRequest | None) -> None:
            if (record := new or old) and record.spec.function_version_id in self.queues:
                self._refresh_one(record, is_gone=new is None)

        def on_pod(old: InstancePod | None, new: InstancePod | None) -> None:
            if pod := new or old:
                on_record(None, state.records.get(pod.instance_key))

        def on_lease(old: Lease | None, new: Lease | None) -> None:
            name = next(lease for lease in (new, old) if lease).metadata.name
            if name.startswith(QUEUE):
                is_same = bool(old and new and old.spec.holder_identity == new.spec.holder_identity)
                self._refresh_unless(name.removeprefix(QUEUE), is_same=is_same)
            elif old is None or new is None or old.metadata.annotations != new.metadata.annotations:
                self._look_at_all()

        def on_version(old: FunctionVersion | None, new: FunctionVersion | None) -> None:
            is_same = bool(old and new and (old.spec, old.deployment) == (new.spec, new.deployment))
            self._refresh_unless(next(one for one in (new, old) if one).metadata.uid, is_same=is_same)
            if new and not (
                is_same
                and old
                and old.phase is new.phase
                and old.status.ready_instances == new.status.ready_instances
            ):
                on_function(None, state.function_of(new))

        def on_function(_: Function | None, new: Function | None) -> None:
            """Calls that wait where no instance is ready may now have another version to go to."""
            versions = state.versions_of(new) if new else []
            for version in versions if len(versions) > 1 else ():
                queue = self.queues.get(version.metadata.uid)
                if queue and not version.status.ready_instances:
                    queue.dismiss()

        state.functions.subscribe(on_function)
        state.records.subscribe(on_record)
        state.pods.subscribe(on_pod)
        state.leases.subscribe(on_lease)
        state.versions.subscribe(on_version)

    def owner(self, version_id: str) -> GatewayReplica | None:
        """Another replica that owns the queue."""
        replica = self._state.replicas.get(self._state.holder(version_id))
        # A restarted container has the address of the one that crashed, and would forward to itself for ever.
        return replica if replica and replica.url != self.me.url else None

    def _look_at_all(self) -> None:
        for version in self._state.versions.items.values():
            self._refresh(version.metadata.uid)

    @property
    def _handing_over(self) -> bool:
        others = (name for name, replica in self._state.replicas.items() if not replica.leaving)
        return self.me.leaving and any(name != self.name and self._state.alive(name) for name in others)

    def _refresh_unless(self, version_id: str, *, is_same: bool) -> None:
        """A status or a report of load changes all the time, and says nothing new of any worker."""
        queue = self.queues.get(version_id)
        if is_same and queue and not queue.carried and not self.me.leaving:
            self.work.queue.add(version_id)
        else:
            self._refresh(version_id)

    def _refresh(self, version_id: str) -> None:
        """Runs in the watch's handler, so no call is sent on a view older than the caches."""
        state, queue = self._state, self.queues.get(version_id)
        version = state.version_by_uid.one(version_id)
        self.work.queue.add(version_id)
        if (
            not (version and version.deployment and state.holder(version_id) == self.name)
            or self._handing_over
        ):
            if queue:
                self._given_up.append(self.queues.pop(version_id))
                queue.dismiss()
            return
        if queue is None:
            queue = self.queues[version_id] = CallQueue(clock.monotonic())
        if version.spec.llm:
            queue.balancer = queue.balancer or Balancer()
            queue.balancer.method = version.spec.llm.balancing
        else:
            queue.balancer = None
        kept = [record for record in state.records_of(version) if self._update_worker(queue, version, record)]
        queue.close_all_but(record.metadata.uid for record in kept)
        queue.carried = sum(queue.workers[record.metadata.uid].carried for record in kept)
        queue.dispatch()

    def _refresh_one(self, record: InstanceRequest, *, is_gone: bool) -> None:
        """As `_refresh`, for a change to one of what may be thousands of instances."""
        version_id = record.spec.function_version_id
        queue = self.queues[version_id]
        version = self._state.version_of(record)
        if version is None or queue.carried or self._carried(record.metadata.uid):
            self._refresh(version_id)
            return
        self.work.queue.add(version_id)
        if is_gone or not self._update_worker(queue, version, record):
            queue.close(record.metadata.uid)
        queue.dispatch()

    def _update_worker(self, queue: CallQueue, version: FunctionVersion, record: InstanceRequest) -> bool:
        """Returns whether the record stands for a worker."""
        meta, spec = record.metadata, record.spec
        scales = version.deployment.scales if version.deployment else ()
        if record.deleted or record.failed or not 0 <= spec.scale_index < len(scales):
            return False
        worker = queue.workers.setdefault(meta.uid, Worker(meta.name))
        worker.is_closed = False
        scale = scales[spec.scale_index]
        pods = self._state.pods_of.all(record.key)
        restarts = sum(container.restart_count for pod in pods for container in pod.status.container_statuses)
        if restarts != worker.restarts:
            worker.restarts = restarts
            worker.forget_engine()
        urls = sorted(filter(None, (address(pod, version) for pod in pods)))
        fit = record.running or not version.spec.template.checked
        worker.url = urls[0] if urls and fit and not spec.draining else ""
        worker.draining_at = meta.generation if spec.draining else 0
        worker.carried = self._carried(meta.uid)
        worker.places = scale.concurrency - worker.carried
        told = identity(version, scale, "", self._settings.region)
        worker.headers = {
            name.replace("_", "-"): value for name, value in told.items() if name != "NVCF_NCA_ID"
        }
        worker.headers["NVCF-INVOCATION-REGION"] = self._settings.region
        return True

    def _carried(self, record_id: str) -> int:
        own = sum(queue.workers[record_id].busy for queue in self._given_up if record_id in queue.workers)
        return own + self._state.carried(record_id, but=self.name)

    async def _reconcile(self, version_id: str) -> Requeue | None:
        state, now = self._state, clock.monotonic()
        version, lease = state.version_by_uid.one(version_id), state.queue_lease(version_id)
        holder, queue = state.holder(version_id), self.queues.get(version_id)
        deployment = version.deployment if version else None
        if version is None or deployment is None:
            if lease and (holder == self.name or not state.alive(holder)):
                await self._client.delete(LEASES, lease)
        elif queue and lease:
            idle_after = max(seconds(scale.idle_timeout) for scale in deployment.scales)
            delay = min(idle_after, max(seconds(scale.scale_down_delay) for scale in deployment.scales))
            if deployment.closing or state.draining:
                delay = 0
            demand = queue.peak(now, delay)
            workers = queue.workers.values()
            load = Load(
                version.metadata.generation,
                demand,
                not demand and now >= queue.last_active + idle_after,
                tuple(sorted(worker.name for worker in workers if worker.busy or worker.carried)),
                {
                    worker.name: worker.draining_at
                    for worker in workers
                    if worker.draining_at and not worker.busy
                },
                queue.peak_of_engines(now, delay),
            )
            queue.reported = demand
            if load != note(lease, Load):
                await self._write(version_id, lease, self.name, load)
            return Requeue(clock.now() + _LOOK_SECONDS) if queue.workers or not load.idle else None
        elif holder == self.name:
            # The next owner must know of the calls that still run here before it sends any.
            await self._announce()
            await self._write(version_id, lease, "", None)
        elif not self.me.leaving and (not holder or self._is_dead(holder)):
            # Spreads the queues over the replicas.
            await asyncio.sleep(random.random() * 0.05)
            if state.queue_lease(version_id) is lease:
                await self._write(version_id, lease, self.name, None)
        return None

    def _is_dead(self, name: str) -> bool:
        now, span = clock.monotonic(), self._settings.lease_seconds
        in_touch = now < self._state.heard.get(self.name, 0) + span / 2 and now > self._in_touch_since + span
        return name not in self._state.replicas or (in_touch and not self._state.alive(name))

    async def _write(self, version_id: str, old: Lease | None, holder: str, load: Load | None) -> None:
        lease = _lease(QUEUE + version_id, old, LeaseSpec(holder), load)
        with contextlib.suppress(NotFoundError):
            self._state.leases.record(
                await (self._client.replace if old else self._client.create)(LEASES, lease),
            )

    async def _announce(self) -> None:
        async with self._announcing:
            self.me.carried = self._running_elsewhere()
            spec = LeaseSpec(self.name, self._settings.lease_seconds, renew_time=micro_time())
            write = self._client.replace if self._lease else self._client.create
            try:
                self._lease = await write(LEASES, _lease(REPLICA + self.name, self._lease, spec, self.me))
            except (ConflictError, NotFoundError):
                self._lease = await self._client.get(LEASES, REPLICA + self.name, SYSTEM_NAMESPACE)
                raise
            self._announced_at = clock.monotonic()

    def _running_elsewhere(self) -> dict[str, int]:
        self._given_up = [queue for queue in self._given_up if queue.running]
        counts: dict[str, int] = {}
        for record_id, worker in (item for queue in self._given_up for item in queue.workers.items()):
            if worker.busy:
                counts[record_id] = counts.get(record_id, 0) + worker.busy
        return counts

    async def join(self, url: str) -> None:
        self.me.url = url
        await self._announce()
        self.follow()

    async def keep(self) -> None:
        state, span = self._state, self._settings.lease_seconds
        while True:
            await asyncio.sleep(0.1)
            now = clock.monotonic()
            if now > state.heard.get(self.name, 0) + span / 2:
                self._in_touch_since = now
            if now < self._announced_at + span / 5 and self.me.carried == self._running_elsewhere():
                continue
            for queue in self.queues.values():
                queue.meter.forget_before(now)
                queue.token_meter.forget_before(now)
            try:
                async with asyncio.timeout(span):
                    await self._announce()
                    for name in [
                        name for name in state.replicas if name != self.name and self._is_dead(name)
                    ]:
                        if lease := state.leases.get(f"{SYSTEM_NAMESPACE}/{REPLICA}{name}"):
                            await self._client.delete(LEASES, lease)
            except (KubeError, TimeoutError) as error:
                log.warning("lease cannot be renewed", error=str(error) or "no answer in time")
                await asyncio.sleep(0.5)

    def begin_leaving(self) -> None:
        self.me.leaving, self._announced_at = True, 0
        self._look_at_all()

    async def leave(self) -> None:
        """Call it once `keep` and `work` have stopped. If it fails, the Leases run out by themselves."""
        with contextlib.suppress(KubeError, TimeoutError):
            async with asyncio.timeout(5):
                for lease in await self._client.list(LEASES, SYSTEM_NAMESPACE, {"labelSelector": GATEWAY}):
                    if lease.spec.holder_identity == self.name:
                        await self._client.delete(LEASES, lease)


def _lease(name: str, old: Lease | None, spec: LeaseSpec, content: msgspec.Struct | None) -> Lease:
    notes = {GATEWAY: msgspec.json.encode(content).decode()} if content else {}
    meta = ObjectMeta(name, SYSTEM_NAMESPACE, labels={GATEWAY: "true"}, annotations=notes)
    if old:
        meta.uid, meta.resource_version = old.metadata.uid, old.metadata.resource_version
    return Lease(meta, spec)
