"""Feeds waiting pods to the scheduling cycle, and its placements to the binder.

A pod of ours is in one place at a time: the cycle's queue, an attempt, a pause after a failed attempt, or
set aside as invalid. Choosing and holding are one step, with no `await` between them.
"""

import asyncio
import contextlib
import time
from collections.abc import Sized

from moorage.api.meta import Object
from moorage.api.nodes import NAMESPACES
from moorage.api.pods import Pod
from moorage.api.quotas import QUOTAS, Quota
from moorage.api.routing import left_to_another_job
from moorage.errors import InputError
from moorage.kube.backoff import backoff_seconds
from moorage.ledger.book import Change
from moorage.placement.cycle import Placed, Refused
from moorage.placement.engine import Placement, Refusal
from moorage.placement.pods import UnsupportedError, pod_owner, pod_request
from moorage.placement.queue import Waiting
from moorage.placement.reasons import Reason
from moorage.placement.requests import Request
from moorage.runtime.runtime import STORAGE_KINDS, Runtime
from moorage.scheduling.binder import Attempt, Binder
from moorage.scheduling.metrics import SchedulerMetrics
from moorage.scheduling.reports import Reports, WaitReason
from moorage.scheduling.settings import SchedulingSettings

_SLICE_SECONDS = 0.01
# Changes wake the pods that they can help. This only keeps the messages of the others from going stale.
_REFRESH_SECONDS = 120
_NOT_FOR_LACK_OF_NODES = {Reason.RECLAIMING: WaitReason.RECLAIMING, Reason.PIPELINE_FAILED: WaitReason.ERROR}


def is_ours(pod: Pod, settings: SchedulingSettings) -> bool:
    """Whether the pod waits for this scheduler now."""
    spec = pod.spec
    idle = not (spec.node_name or spec.scheduling_gates or pod.terminating or pod.ended)
    return idle and spec.scheduler_name in settings.scheduler_names and not left_to_another_job(pod)


class Scheduler:
    def __init__(self, runtime: Runtime, settings: SchedulingSettings) -> None:
        self._runtime, self._settings, self._defaults = runtime, settings, settings.gpu_defaults
        self._cycle, self._storage = runtime.cycle, runtime.engine.around.storage
        self._metrics, self._reports = SchedulerMetrics(runtime.metrics), Reports(runtime)
        self._binder = Binder(runtime, settings, self._metrics, self._give_up)
        self._attempts: dict[str, Attempt] = {}
        self._paused: set[str] = set()
        self._invalid: set[str] = set()
        self._failures: dict[str, int] = {}
        self._stirred = asyncio.Event()
        self._storage_changed = False
        self._quotas_eased: set[str] = set()
        self._binds = asyncio.TaskGroup()
        states: dict[str, Sized] = {"queued": self._cycle.queue, "binding": self._attempts}
        states |= {"paused": self._paused, "invalid": self._invalid, "locking": self._binder.locks}
        for state, pods in states.items():
            self._metrics.pods.labels(state).set_function(pods.__len__)

    async def run(self) -> None:
        runtime = self._runtime
        runtime.ledger.listeners.append(self._on_change)
        runtime.informer(QUOTAS).subscribe(self._on_quota)
        runtime.informer(NAMESPACES).subscribe(self._on_namespace)
        for kind in STORAGE_KINDS:
            runtime.informer(kind).subscribe(self._on_storage)
        runtime.pods.subscribe(self._on_pod)
        try:
            async with self._binds as binds:
                await self._decide_forever(binds)
        finally:
            await self._binder.quiesce()

    def bind(self, pod: Pod, placement: Placement) -> Attempt:
        """Bind another scheduler's pod, as cached, whose room is already held under its UID."""
        attempt = self._attempts[pod.metadata.uid] = Attempt(pod, placement, [])
        self._binder.start(self._binds, attempt)
        return attempt

    async def _decide_forever(self, binds: asyncio.TaskGroup) -> None:
        runtime, refresh_at = self._runtime, time.monotonic() + _REFRESH_SECONDS
        while True:
            await self._binder.wait_for_room()
            await runtime.elector.wait_until_held(runtime.leader.write_seconds)
            if time.monotonic() > refresh_at:
                refresh_at = time.monotonic() + _REFRESH_SECONDS
                self._cycle.retry()
            if self._storage_changed:
                self._storage_changed = False
                self._cycle.retry(_uses_volumes)
            if self._quotas_eased:
                self._cycle.retry(
                    lambda r: bool(r.asks and r.tenant and r.tenant.namespace in self._quotas_eased)
                )
                self._quotas_eased.clear()
            if self._decide_for_a_slice(binds):
                await asyncio.sleep(0)
                continue
            self._stirred.clear()
            idle = min(runtime.ledger.next_boundary - runtime.clock(), refresh_at - time.monotonic())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(idle, 0.001)):
                    await self._stirred.wait()

    def _decide_for_a_slice(self, binds: asyncio.TaskGroup) -> bool:
        """Returns whether there may be more to decide."""
        began = time.monotonic()
        deadline = began + _SLICE_SECONDS
        while began < deadline and not self._binder.full:
            match self._cycle.step(self._runtime.clock()):
                case None:
                    return False
                case Placed() as placed:
                    self._binder.start(binds, self._attempt(placed))
                case Refused(cohort, refusal):
                    for waiting in cohort:
                        self._report(self._pod(waiting), waiting.request, refusal)
            self._metrics.decisions.observe((ended := time.monotonic()) - began)
            began = ended
        return True

    def _attempt(self, placed: Placed) -> Attempt:
        waiting, placement = placed
        attempt = self._attempts[waiting.id] = Attempt(self._pod(waiting), placement, [])
        self._reports.forget(attempt.pod)
        if _uses_volumes(waiting.request):
            choices = self._storage.choose(self._storage.needs(waiting.request), placement.host)
            assert not isinstance(choices, str), "the volume filter has just passed this host"
            attempt.volumes = choices
            self._storage.assumed[waiting.id] = (placement.host.name, choices)
        return attempt

    def _pod(self, waiting: Waiting) -> Pod:
        return self._runtime.pods.items[str(waiting.owner)]

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        assert pod is not None
        uid = pod.metadata.uid
        if attempt := self._attempts.get(uid):
            # Any news of the pod means that the version in the Binding is past, so none can land any more.
            self._settle(attempt, bound=bool(new and new.spec.node_name))
            if new and new.spec.node_name == attempt.placement.host.name:
                self._reports.scheduled(new)
        if new and is_ours(new, self._settings):
            if uid not in self._paused:
                self._submit(new, arrival=not (old and is_ours(old, self._settings)))
        else:
            self._cycle.withdraw(uid)
            self._reports.forget(pod)
            self._invalid.discard(uid)
            self._failures.pop(uid, None)

    def _submit(self, pod: Pod, *, arrival: bool) -> None:
        meta = pod.metadata
        try:
            request = pod_request(pod, self._defaults)
        except InputError as error:
            self._cycle.withdraw(meta.uid)
            self._invalid.add(meta.uid)
            reason = WaitReason.UNSUPPORTED if isinstance(error, UnsupportedError) else WaitReason.INVALID
            self._reports.waiting(pod, reason, str(error))
            return
        self._invalid.discard(meta.uid)
        queued = self._cycle.queue.get(meta.uid)
        if queued and queued.request == request:
            return
        since = meta.creation_timestamp.timestamp() if meta.creation_timestamp else 0.0
        waiting = Waiting(meta.uid, pod_owner(pod), request, pod.spec.priority, since)
        if refusal := self._cycle.submit(waiting, arrival=arrival):
            self._report(pod, request, refusal)
        self._stirred.set()

    def _report(self, pod: Pod, request: Request, refusal: Refusal) -> None:
        if reason := _NOT_FOR_LACK_OF_NODES.get(refusal.reason):
            self._reports.waiting(pod, reason, str(refusal))
            return
        problem = self._storage.needs(request).problem if _uses_volumes(request) else ""
        self._reports.waiting(
            pod, WaitReason.UNSCHEDULABLE, f"{refusal} ({problem})" if problem else str(refusal)
        )

    def _settle(self, attempt: Attempt, *, bound: bool) -> None:
        uid = attempt.pod.metadata.uid
        del self._attempts[uid]
        attempt.settled.set()
        if self._storage.assumed.pop(uid, None):
            self._on_storage()
        if not bound:
            self._runtime.ledger.release(uid)

    def _give_up(self, attempt: Attempt, message: str) -> None:
        """No Binding of this attempt has landed, and none can."""
        pod, uid = attempt.pod, attempt.pod.metadata.uid
        self._settle(attempt, bound=False)
        self._reports.waiting(pod, WaitReason.ERROR, message)
        self._failures[uid] = self._failures.get(uid, 0) + 1
        self._paused.add(uid)
        pause = backoff_seconds(self._failures[uid], first=0.5, longest=10)
        asyncio.get_running_loop().call_later(pause, self._resume, pod.key, uid)

    def _resume(self, key: str, uid: str) -> None:
        self._paused.discard(uid)
        pod = self._runtime.pods.get(key)
        if pod and pod.metadata.uid == uid and is_ours(pod, self._settings):
            self._submit(pod, arrival=False)

    def _on_change(self, change: Change) -> None:
        self._stirred.set()
        # Quota that is freed on one host can be used on any.
        _, old, new = change
        limited = old and old.owner.namespace in self._runtime.engine.around.quotas.by_namespace
        if old and limited and (new is None or new.amounts != old.amounts):
            self._quotas_eased.add(old.owner.namespace)

    def _on_quota(self, old: Quota | None, new: Quota | None) -> None:
        if old and (new is None or new.spec != old.spec):
            self._quotas_eased.add(old.metadata.namespace)
            self._stirred.set()

    def _on_storage(self, *_: Object | None) -> None:
        self._storage_changed = True
        self._stirred.set()

    def _on_namespace(self, old: Object | None, new: Object | None) -> None:
        if old and new and old.metadata.labels != new.metadata.labels:
            self._cycle.retry()
            self._stirred.set()


def _uses_volumes(request: Request) -> bool:
    return bool(request.tenant and request.tenant.volume_claims)
