"""Carries a placement out.

The room stays held until the pod is seen bound, gone or past the version that the Binding names, or until
the API server has refused every Binding sent. A Binding with no answer is simply sent again: at most one can
land, since each names the same version.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

import structlog

from moorage import clock
from moorage.api.k8s.pods import PODS, Pod
from moorage.backoff import Backoff
from moorage.containment import Source, Subject, describe, report
from moorage.errors import MoorageError
from moorage.kube.errors import ConflictError, KubeError, NotFoundError, RefusedError
from moorage.placement.model.placement import Placement
from moorage.runtime.runtime import Runtime
from moorage.scheduling.controllers.attempt import BindAttempt
from moorage.scheduling.controllers.claim_binder import ClaimBinder
from moorage.scheduling.controllers.metrics import SchedulerMetrics
from moorage.scheduling.controllers.node_lock import NodeLocks
from moorage.scheduling.controllers.volume_binder import VolumeBinder
from moorage.scheduling.decisions.binding import binding, needs_lock
from moorage.scheduling.settings import SchedulingSettings

log = structlog.get_logger()

_BACKOFF = Backoff(0.1, 5)


class Binder:
    def __init__(
        self,
        runtime: Runtime,
        settings: SchedulingSettings,
        metrics: SchedulerMetrics,
        give_up: Callable[[BindAttempt, str], None],
    ) -> None:
        self._runtime, self._metrics, self._give_up = runtime, metrics, give_up
        self._volumes = VolumeBinder(runtime, settings.volume_timeout_seconds)
        self.claims = ClaimBinder(runtime, settings.device_timeout_seconds, self._in_flight)
        self.locks = NodeLocks(runtime, lambda pod: pod.spec.scheduler_name in settings.scheduler_names)
        self._most = settings.binds_in_flight
        self._starting = 0
        self._sending = 0
        self._eased = asyncio.Event()

    @property
    def full(self) -> bool:
        return self._starting + self._sending >= self._most

    async def wait_for_room(self) -> None:
        """Holding back keeps pods in the queue, where a later one of higher priority can pass them.

        It waits for room for several, since decisions made in a run cost much less than one at a time.
        """
        limit = self._most - self._most // 3 if self.full else self._most
        while self._starting + self._sending >= limit:
            self._eased.clear()
            await self._eased.wait()

    def start(self, group: asyncio.TaskGroup, attempt: BindAttempt) -> None:
        self._starting += 1
        group.create_task(self._bind(attempt))

    async def _bind(self, attempt: BindAttempt) -> None:
        self._starting -= 1
        self._eased.set()
        try:
            if attempt.claims:
                await self.claims.bind(attempt)
            if attempt.volumes:
                await self._volumes.bind(attempt.volumes, attempt.placement.host.name, attempt.settled)
            if needs_lock(attempt.placement):
                await self._send_under_lock(attempt)
            else:
                await self._send_until_answered(attempt)
        except MoorageError as error:
            self._fail(attempt, str(error))
        except Exception as error:
            report(Source.WRITE, Subject(PODS.name, attempt.pod.key), error)
            self._fail(attempt, describe(error))

    def _fail(self, attempt: BindAttempt, message: str) -> None:
        self._metrics.binds.labels("refused").inc()
        attempt.failure = message
        if not attempt.settled.is_set() and not attempt.may_land:
            self._give_up(attempt, message)

    async def _send_under_lock(self, attempt: BindAttempt) -> None:
        async with self.locks.held(attempt.placement.host.name, attempt.pod, attempt.settled):
            await self._send_until_answered(attempt)
            await attempt.settled.wait()

    async def _send_until_answered(self, attempt: BindAttempt) -> None:
        runtime, unanswered = self._runtime, 0
        while True:
            await runtime.wait_for_lease()
            if attempt.settled.is_set():
                return
            if not unanswered:
                self._check_node(attempt.placement)
            gang_minimum = runtime.cycle.gangs.size(runtime.gang_of(attempt.pod))
            body = binding(attempt.pod, attempt.placement, clock.now(), runtime.epoch, gang_minimum)
            attempt.may_land = True
            try:
                await self._send(attempt.pod, body)
            except (ConflictError, NotFoundError):
                # The pod has changed or gone, perhaps by an earlier try of ours. The watch will say which.
                self._metrics.binds.labels("overtaken").inc()
                return
            except KubeError as error:
                if isinstance(error, RefusedError) and not unanswered:
                    attempt.may_land = False
                    raise
                unanswered += 1
                self._metrics.binds.labels("unknown").inc()
                log.warning("outcome of a bind is unknown", pod=attempt.pod.key, error=str(error))
                if unanswered == 3:
                    message = f"The bind has no clear outcome yet, and keeps its room: {error}"
                    runtime.recorder.event(PODS, attempt.pod, "FailedScheduling", message, warning=True)
                await asyncio.sleep(_BACKOFF.jittered(unanswered))
            else:
                self._metrics.bound.inc()
                return

    def _check_node(self, placement: Placement) -> None:
        """A wait for volumes or for the lock can be long, and a pod that meets no plugin fails for good."""
        name = placement.host.name
        host_state = self._runtime.ledger.host_state(name)
        if not (host_state and host_state.known):
            raise MoorageError(f"node {name} was removed")
        host = host_state.host
        if placement.grants and (host.card_fault or host.handover is not placement.host.handover):
            raise MoorageError(f"node {name}: {host.card_fault or 'its device plugin was replaced'}")

    async def _send(self, pod: Pod, body: object) -> None:
        path = PODS.path(pod.metadata.namespace, pod.metadata.name, "binding")
        with self._in_flight():
            await self._runtime.client.send_once("POST", path, body)

    @contextlib.contextmanager
    def _in_flight(self) -> Iterator[None]:
        self._sending += 1
        try:
            with self._runtime.recorder.standing_back():
                yield
        finally:
            self._sending -= 1
            self._eased.set()
