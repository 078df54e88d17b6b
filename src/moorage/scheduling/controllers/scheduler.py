"""Feeds waiting pods to the scheduling cycle, and its placements to the binder.

A pod of ours is in one place at a time: the cycle's queue, an attempt, a pause after a failed attempt, or
set aside as invalid or for its claims. Choosing and holding are one step, with no `await` between them.
"""

import asyncio
import contextlib
import itertools
import secrets
from collections import deque
from collections.abc import Sized

from moorage import clock
from moorage.api.k8s.nodes import NAMESPACES
from moorage.api.k8s.pods import Pod
from moorage.api.k8s.quotas import QUOTAS, Quota
from moorage.api.meta import Object
from moorage.backoff import Backoff
from moorage.containment import Source, Subject, describe, report
from moorage.errors import InputError
from moorage.kube.cache import Unreadable
from moorage.ledger.ledger import Change
from moorage.placement.devices.reader import ClaimNotReadyError, ClaimOnItsWayError
from moorage.placement.engine.plain_words import in_plain_words
from moorage.placement.model.placement import Placement
from moorage.placement.model.reasons import Reason, Refusal
from moorage.placement.model.requests import Request
from moorage.placement.queue.outcomes import Placed, Refused, Started
from moorage.placement.queue.waiting import Waiting
from moorage.placement.sources.pods import UnsupportedError
from moorage.runtime.ledger_feed import PodWhereabouts
from moorage.runtime.pacing import pace
from moorage.runtime.runtime import STORAGE_KINDS, Runtime
from moorage.scheduling.controllers.attempt import BindAttempt
from moorage.scheduling.controllers.binder import Binder
from moorage.scheduling.controllers.claim_releaser import ClaimReleaser
from moorage.scheduling.controllers.device_watch import DeviceWatch
from moorage.scheduling.controllers.metrics import SchedulerMetrics
from moorage.scheduling.controllers.pod_status import PodStatusWriter, WaitReason
from moorage.scheduling.decisions.intake import as_waiting, is_ours
from moorage.scheduling.decisions.resource_claims import claim_uses
from moorage.scheduling.settings import SchedulingSettings

_SLICE_SECONDS = 0.01
_REPORTS_IN_A_STEP = 64
_BIND_BACKOFF = Backoff(0.5, 10)
# Changes wake the pods that they can help. This only keeps the messages of the others from going stale.
_REFRESH_SECONDS = 120
_SET_ASIDE_FOR = {
    ClaimNotReadyError: WaitReason.CLAIM_NOT_READY,
    UnsupportedError: WaitReason.UNSUPPORTED,
    InputError: WaitReason.INVALID,
}
_NOT_FOR_LACK_OF_NODES: dict[str, WaitReason] = {reason: reason for reason in WaitReason}
_NOT_FOR_LACK_OF_NODES[Reason.PIPELINE_FAILED] = WaitReason.ERROR
_NOT_FOR_LACK_OF_NODES[Reason.CLAIM_NOMINATED] = WaitReason.CLAIM_NOT_READY


class Scheduler:
    def __init__(self, runtime: Runtime, settings: SchedulingSettings) -> None:
        self._runtime, self._settings = runtime, settings
        self._cycle, self._storage = runtime.cycle, runtime.engine.listers.storage
        self._metrics, self._pod_status = SchedulerMetrics(runtime.metrics), PodStatusWriter(runtime)
        self._binder = Binder(runtime, settings, self._metrics, self._give_up)
        self._attempts: dict[str, BindAttempt] = {}
        self._unsent: deque[BindAttempt] = deque()
        self._untold: dict[str, Refused] = {}
        """By UID, the pods that have yet to be told of a refusal. One may be about thousands."""
        self._paused: set[str] = set()
        self._invalid: set[str] = set()
        self._lacking_claims: set[str] = set()
        self._failures: dict[str, int] = {}
        self._notified = asyncio.Event()
        self._releaser = ClaimReleaser(runtime, self._attempts.get)
        self._device_watch = DeviceWatch(runtime, self._read_again, self._notified.set)
        self._storage_changed = False
        self._quotas_eased: set[str] = set()
        self._binds = asyncio.TaskGroup()
        states: dict[str, Sized] = {"queued": self._cycle, "binding": self._attempts}
        states |= {"paused": self._paused, "invalid": self._invalid, "locking": self._binder.locks}
        states |= {"claims": self._lacking_claims}
        for state, pods in states.items():
            self._metrics.pods.labels(state).set_function(pods.__len__)

    async def run(self) -> None:
        runtime = self._runtime
        runtime.ledger.listeners.append(self._on_change)
        runtime.ledger.teams.listeners.append(self._notified.set)
        self._cycle.gangs.listeners.append(self._notified.set)
        runtime.informer(QUOTAS).subscribe(self._on_quota, self._on_unreadable_quota)
        runtime.informer(NAMESPACES).subscribe(self._on_namespace)
        for kind in STORAGE_KINDS:
            runtime.informer(kind).subscribe(self._on_storage)
        self._device_watch.subscribe()
        async with self._binds as binds:
            binds.create_task(self._releaser.run())
            await pace(runtime.pods.subscribe_in_steps(self._on_pod, self._on_unreadable_pod))
            await self._decide_forever(binds)

    def bind(self, pod: Pod, placement: Placement) -> BindAttempt:
        """Bind another scheduler's pod, as cached, whose room is already held under its UID."""
        attempt = self._attempts[pod.metadata.uid] = BindAttempt(pod, placement)
        self._binder.start(self._binds, attempt)
        return attempt

    async def _decide_forever(self, binds: asyncio.TaskGroup) -> None:
        runtime, refresh_at = self._runtime, clock.monotonic() + _REFRESH_SECONDS
        while True:
            await self._binder.wait_for_room()
            await runtime.wait_for_lease()
            if clock.monotonic() > refresh_at:
                refresh_at = clock.monotonic() + _REFRESH_SECONDS
                self._cycle.refresh()
            if self._storage_changed:
                self._storage_changed = False
                self._cycle.retry(_uses_volumes)
            self._device_watch.catch_up()
            if self._quotas_eased:
                self._cycle.retry(lambda request: request.may_take_cards, self._quotas_eased)
                self._quotas_eased.clear()
            if self._decide_for_a_slice(binds):
                await asyncio.sleep(0)
                continue
            self._notified.clear()
            idle = min(self._cycle.next_timer - clock.now(), refresh_at - clock.monotonic())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(idle, 0.001)):
                    await self._notified.wait()

    def _decide_for_a_slice(self, binds: asyncio.TaskGroup) -> bool:
        """Returns whether there may be more to decide."""
        self._runtime.advance_ledger()
        began = clock.monotonic()
        deadline = began + _SLICE_SECONDS
        while began < deadline and not self._binder.full:
            # A large gang's binds take turns with other pods'.
            if self._unsent:
                self._binder.start(binds, self._unsent.popleft())
            self._report_some()
            match self._cycle.step():
                case None if self._unsent or self._untold:
                    continue
                case None:
                    return False
                case Placed() as placed:
                    for attempt in self._attempt_all([placed]):
                        self._binder.start(binds, attempt)
                case Started(members):
                    self._unsent += self._attempt_all(members)
                case Refused() as refused:
                    self._untold |= {waiting.id: refused for waiting in refused.waiting}
                    self._report_some()
            ended = clock.monotonic()
            self._metrics.decisions.observe(ended - began)
            began = ended
        return True

    def _report_some(self) -> None:
        for uid in list(itertools.islice(self._untold, _REPORTS_IN_A_STEP)):
            refused = self._untold.pop(uid)
            waiting = self._cycle.waiting(uid)
            if waiting is None:
                continue
            try:
                nominated = refused.nominated.get(uid, "")
                self._on_refusal(self._pod(waiting), waiting.request, refused.refusal, nominated)
            except Exception as error:
                report(Source.DECISION, Subject(waiting.owner.kind, str(waiting.owner)), error)

    def _attempt_all(self, members: list[Placed]) -> list[BindAttempt]:
        """Empty if a volume has been taken while their plan was being made."""
        attempts = [BindAttempt(self._pod(waiting), placement) for waiting, placement in members]
        problem = ""
        for attempt in attempts:
            self._attempts[attempt.pod.metadata.uid] = attempt
            self._pod_status.forget(attempt.pod)
            self._assume_devices(attempt)
            problem = self._assume_volumes(attempt) or problem
        if not problem:
            return attempts
        for attempt in attempts:
            self._binder.claims.forget(attempt)
            self._give_up(attempt, problem)
        return []

    def _assume_devices(self, attempt: BindAttempt) -> None:
        placement = attempt.placement
        if not (placement.allocations or placement.request.devices):
            return
        self._device_watch.untrack(attempt.pod.key)
        attempt.claims = claim_uses(
            attempt.pod, placement, self._runtime.devices.claims.items, secrets.token_hex(3)
        )
        self._runtime.devices.charges.assume(
            attempt.pod.metadata.uid,
            tuple(use.key for use in attempt.claims),
            [use.allocation.held for use in attempt.claims if use.allocation],
        )

    def _assume_volumes(self, attempt: BindAttempt) -> str:
        """Returns what is wrong, if anything."""
        placement = attempt.placement
        if not _uses_volumes(placement.request):
            return ""
        try:
            choices = self._storage.choose(self._storage.needs(placement.request), placement.host)
        except Exception as error:
            report(Source.DECISION, Subject("Pod", attempt.pod.key), error)
            return describe(error)
        if isinstance(choices, str):
            return choices
        attempt.volumes = choices
        self._storage.assumed[attempt.pod.metadata.uid] = (placement.host.name, choices)
        return ""

    def _pod(self, waiting: Waiting) -> Pod:
        return self._runtime.pods.items[str(waiting.owner)]

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        assert pod is not None
        uid = pod.metadata.uid
        attempt = self._attempts.get(uid)
        if attempt and attempt.pod is new:
            # The extender began to bind it while the pods that were cached were still being gone through.
            return
        if attempt and new and attempt.outlasts(new):
            attempt.pod = new
            return
        if attempt:
            # Any news of the pod means that the version in the Binding is past, so none can land any more.
            self._settle(attempt, bound=bool(new and new.spec.node_name))
            if new and new.spec.node_name == attempt.placement.host.name:
                self._pod_status.scheduled(new)
        if new and is_ours(new, self._settings):
            if uid not in self._paused:
                self._submit(new, arrival=not (old and is_ours(old, self._settings)))
        else:
            if self._cycle.waiting(uid):
                self._cycle.withdraw(uid)
                self._notified.set()
            self._pod_status.forget(pod)
            self._device_watch.untrack(pod.key)
            self._invalid.discard(uid)
            self._lacking_claims.discard(uid)
            self._failures.pop(uid, None)

    def _on_unreadable_pod(self, key: str, unreadable: Unreadable | None) -> None:
        if unreadable is None:
            return
        uid = unreadable.identity.uid
        if attempt := self._attempts.get(uid):
            self._settle(attempt, bound=bool(unreadable.part(PodWhereabouts).spec.node_name))
        self._cycle.withdraw(uid)
        self._device_watch.untrack(key)
        self._notified.set()
        pod = self._runtime.pods.get(key)
        if pod and key not in self._runtime.pods.unreadable and is_ours(pod, self._settings):
            self._pod_status.waiting(pod, WaitReason.ERROR, unreadable.why)

    def _submit(self, pod: Pod, *, arrival: bool) -> None:
        meta = pod.metadata
        try:
            waiting = as_waiting(pod, self._settings, self._runtime.devices.reader)
        except InputError as error:
            self._set_aside(pod, error)
            return
        self._device_watch.track(pod, waiting.request)
        if meta.uid in self._invalid or meta.uid in self._lacking_claims:
            self._invalid.discard(meta.uid)
            self._lacking_claims.discard(meta.uid)
            self._pod_status.forget(pod)
            arrival = True
        queued = self._cycle.waiting(meta.uid)
        if queued and queued.request == waiting.request:
            return
        self._untold.pop(meta.uid, None)
        if refusal := self._cycle.submit(waiting, arrival=arrival):
            self._on_refusal(pod, waiting.request, refusal)
        self._notified.set()

    def _set_aside(self, pod: Pod, error: InputError) -> None:
        uid = pod.metadata.uid
        self._cycle.withdraw(uid)
        self._device_watch.track(pod, None)
        self._releaser.clear_stale_status(pod)
        self._invalid.discard(uid)
        self._lacking_claims.discard(uid)
        (self._lacking_claims if isinstance(error, ClaimNotReadyError) else self._invalid).add(uid)
        reason = next(reason for kind, reason in _SET_ASIDE_FOR.items() if isinstance(error, kind))
        if isinstance(error, ClaimOnItsWayError):
            self._pod_status.waiting_soon(pod, reason, str(error))
        else:
            self._pod_status.waiting(pod, reason, str(error))

    def _on_refusal(self, pod: Pod, request: Request, refusal: Refusal, nominated: str = "") -> None:
        if request.devices and refusal.reason not in _NOT_FOR_LACK_OF_NODES:
            self._releaser.drop_unused_allocations(pod)
        self._report(pod, request, refusal, nominated)

    def _report(self, pod: Pod, request: Request, refusal: Refusal, nominated: str) -> None:
        # A quota that refuses the only nodes with room would refuse a new node too.
        cause = Reason.QUOTA if Reason.QUOTA in refusal.reasons else refusal.reason
        if reason := _NOT_FOR_LACK_OF_NODES.get(cause):
            self._pod_status.waiting(pod, reason, str(refusal), nominated)
            return
        problem = self._storage.needs(request).problem if _uses_volumes(request) else ""
        if request.devices:
            problem = problem or self._runtime.devices.lister.unusable_pool_for(request.devices)
        message = in_plain_words(self._runtime.ledger, request, refusal)
        self._pod_status.waiting(
            pod, WaitReason.UNSCHEDULABLE, f"{message} ({problem})" if problem else message
        )

    def _settle(self, attempt: BindAttempt, *, bound: bool) -> None:
        uid = attempt.pod.metadata.uid
        del self._attempts[uid]
        attempt.settled.set()
        if self._storage.assumed.pop(uid, None):
            self._on_storage()
        if not bound:
            self._runtime.devices.charges.withdraw_pod(uid)
            self._releaser.undo(attempt)

    def _give_up(self, attempt: BindAttempt, message: str) -> None:
        """No Binding of this attempt has landed, and none can."""
        pod, uid = attempt.pod, attempt.pod.metadata.uid
        self._settle(attempt, bound=False)
        self._pod_status.waiting(pod, WaitReason.ERROR, message)
        self._failures[uid] = self._failures.get(uid, 0) + 1
        self._paused.add(uid)
        pause = _BIND_BACKOFF.jittered(self._failures[uid])
        asyncio.get_running_loop().call_later(pause, self._resume, pod.key, uid)

    def _resume(self, key: str, uid: str) -> None:
        self._paused.discard(uid)
        self._read_again(key)

    def _read_again(self, key: str) -> None:
        pod = self._runtime.pods.get(key)
        if pod is None or key in self._runtime.pods.unreadable or not is_ours(pod, self._settings):
            return
        if pod.metadata.uid not in self._paused and pod.metadata.uid not in self._attempts:
            self._submit(pod, arrival=False)

    def _on_change(self, change: Change) -> None:
        self._notified.set()
        # Quota that is freed on one host can be used on any.
        _, old, new = change
        limited = old and old.owner.namespace in self._runtime.engine.listers.quotas.by_namespace
        if old and limited and (new is None or new.amounts != old.amounts):
            self._quotas_eased.add(old.owner.namespace)

    def _on_quota(self, old: Quota | None, new: Quota | None) -> None:
        if old and (new is None or new.spec != old.spec):
            self._quotas_eased.add(old.metadata.namespace)
            self._notified.set()

    def _on_unreadable_quota(self, key: str, _: Unreadable | None) -> None:
        self._quotas_eased.add(key.partition("/")[0])
        self._notified.set()

    def _on_storage(self, *_: Object | None) -> None:
        self._storage_changed = True
        self._notified.set()

    def _on_namespace(self, old: Object | None, new: Object | None) -> None:
        if old and new and old.metadata.labels != new.metadata.labels:
            self._cycle.retry()
            self._notified.set()


def _uses_volumes(request: Request) -> bool:
    return bool(request.pod_info and request.pod_info.volume_claims)
