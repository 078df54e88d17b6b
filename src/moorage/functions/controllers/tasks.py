"""Tasks: one pod, run once, and judged by its exit code. A task has ended only when nothing of it runs."""

from contextlib import suppress
from typing import NamedTuple

import msgspec

from moorage import clock
from moorage.api.durations import seconds
from moorage.api.meta import Condition, find_condition, moment, with_condition
from moorage.api.v1alpha1.instances import (
    INSTANCE_PODS,
    KILL_REASON,
    RECORDS,
    TASK_PREFIX,
    InstancePod,
    InstanceRequest,
    RequestSpec,
    RequestStatus,
)
from moorage.api.v1alpha1.lasting_ids import RESTORED_BY_VELERO, restoring_until
from moorage.api.v1alpha1.tasks import TASKS, Task, TaskEvent, TaskPhase
from moorage.functions.controllers.instances import create_record
from moorage.functions.decisions import progress
from moorage.functions.decisions.health import IMAGE_PULL, troubles
from moorage.functions.decisions.pod_templates import MAIN
from moorage.functions.state import FunctionsState
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError, KubeError
from moorage.kube.reconciler import Reconciler, Requeue, write_status
from moorage.ledger.teams import Teams

_PROGRESS_SECONDS = 5
_RESTORED = (
    "it was restored without its status, so it may have run already. "
    f"To run it, create it again without the label {RESTORED_BY_VELERO}."
)


class TaskVerdict(NamedTuple):
    phase: TaskPhase
    detail: str = ""
    exit_code: int | None = None
    result: str = ""


def judge(pod: InstancePod, now: float) -> TaskVerdict:
    status = pod.status
    if status.phase in ("Succeeded", "Failed"):
        main_first = sorted(status.container_statuses, key=lambda container: container.name != MAIN)
        ends = [container.state.terminated for container in main_first if container.state.terminated]
        code, result = (ends[0].exit_code, ends[0].message) if ends else (None, "")
        sidecar = progress.sidecar_report(pod)
        if sidecar and sidecar.state.terminated:
            result = sidecar.state.terminated.message or result
        if status.reason == "DeadlineExceeded":
            return TaskVerdict(TaskPhase.OUT_OF_TIME, "", code, result)
        phase = TaskPhase.COMPLETED if status.phase == "Succeeded" else TaskPhase.ERRORED
        return TaskVerdict(phase, f"exit code {code}" if ends else status.message, code, result)
    for trouble in troubles(pod, was_ready=False):
        if trouble.cause == IMAGE_PULL and trouble.at <= now:
            return TaskVerdict(TaskPhase.ERRORED, trouble.detail)
    if status.phase == "Running":
        return TaskVerdict(TaskPhase.RUNNING)
    if status.start_time:
        return TaskVerdict(TaskPhase.LAUNCHED)
    scheduled = find_condition(status.conditions, "PodScheduled")
    return TaskVerdict(TaskPhase.QUEUED, scheduled.message if scheduled else "")


class TaskController:
    """Keys are tasks' UIDs."""

    def __init__(self, client: Client, state: FunctionsState, teams: Teams) -> None:
        self._client, self._state, self._teams = client, state, teams
        self.work = work = Reconciler("task", self._reconcile, kind=TASKS)
        work.follow(state.tasks, lambda task: (task.metadata.uid,))
        work.follow(state.records, lambda record: filter(None, (record.spec.task_id,)))
        work.follow(state.pods, lambda pod: pod.metadata.name.split(TASK_PREFIX, 1)[1:])
        self.progress = Reconciler("task progress", self._read_progress, workers=8, kind=TASKS)
        self.progress.follow(state.tasks, lambda task: (task.metadata.uid,))

    async def _read_progress(self, task_id: str) -> Requeue | None:
        task = self._state.task_by_uid.one(task_id)
        if task is None or task.status.phase is not TaskPhase.RUNNING or task.status.lacks_shell:
            return None
        path = INSTANCE_PODS.path(task.metadata.namespace, TASK_PREFIX + task_id, "log")
        query = {"container": progress.SIDECAR, "tailLines": "20", "limitBytes": str(2**17)}
        try:
            log = await self._client.call("GET", path, params=query, seconds=_PROGRESS_SECONDS)
        except KubeError:
            # The node does not answer, or the pod has just gone. The task's end does not depend on it.
            log = b""
        status = progress.with_progress(task.status, log.decode(errors="replace").splitlines())
        self._state.tasks.record(await write_status(self._client, TASKS, task, status))
        return Requeue(clock.now() + _PROGRESS_SECONDS)

    async def _reconcile(self, task_id: str) -> Requeue | None:
        task, now = self._state.task_by_uid.one(task_id), clock.now()
        if task is None or task.ended:
            if task or not self._state.tasks.unreadable:
                for left in list(self._state.records.items.values()):
                    if left.spec.task_id == task_id and not left.deleted:
                        await self._client.delete(RECORDS, left)
            return None
        namespace, name = task.metadata.namespace, TASK_PREFIX + task_id
        record = await self._client.get(RECORDS, name, namespace)
        pod = await self._client.get(INSTANCE_PODS, name, namespace)
        queued = task.status.phase in (None, TaskPhase.QUEUED)
        created = task.metadata.creation_timestamp or moment(now)
        give_up = created.timestamp() + seconds(task.spec.work.max_queued)
        verdict = judge(pod, now) if pod and not pod.metadata.deletion_timestamp else None
        if verdict and verdict.phase not in (TaskPhase.QUEUED, TaskPhase.LAUNCHED, TaskPhase.RUNNING):
            await self._report(task, verdict)
        elif task.spec.canceled or (queued and now >= give_up):
            if record:
                await self._client.delete(RECORDS, record)
            elif not pod:
                await self._report(
                    task, TaskVerdict(TaskPhase.CANCELED if task.spec.canceled else TaskPhase.QUEUED_TOO_LONG)
                )
        elif pod and progress.lacks_shell(pod):
            await self._start_again_without_sidecar(task, record)
        elif task.status.lacks_shell and task.status.phase is None and record and record.deleted:
            return None
        elif verdict:
            await self._report(task, verdict)
        elif RESTORED_BY_VELERO in task.metadata.labels and task.status.phase is None:
            if now >= restoring_until(task, task.id):
                await self._report(task, TaskVerdict(TaskPhase.ERRORED, _RESTORED))
        elif record is None and task.status.phase is None:
            await self._start(task, name)
        elif not pod and (record is None or record.status.request_status not in ("", RequestStatus.PENDING)):
            await self._report(task, TaskVerdict(TaskPhase.ERRORED, _cause(task, record)))
        return (
            Requeue(min(max(give_up, now + 1), now + 15)) if task.status.phase != TaskPhase.RUNNING else None
        )

    async def _start_again_without_sidecar(self, task: Task, record: InstanceRequest | None) -> None:
        """The task's own container has not run, so it still runs only once."""
        status = msgspec.structs.replace(task.status, lacks_shell=True, phase=None)
        self._state.tasks.record(await write_status(self._client, TASKS, task, status))
        if record:
            await self._client.delete(RECORDS, record)

    async def _start(self, task: Task, name: str) -> None:
        if self._state.draining:
            return
        meta = task.metadata
        account = self._teams.payer(meta.namespace)
        spec = RequestSpec(task_id=meta.uid, nca_id=account, action="RequestICMSInstancesForTask")
        with suppress(ConflictError):
            await create_record(self._client, meta.namespace, name, spec)
        await self._report(task, TaskVerdict(TaskPhase.QUEUED))

    async def _report(self, task: Task, verdict: TaskVerdict) -> None:
        old, now, generation = task.status, clock.now(), task.metadata.generation
        before = find_condition(old.conditions, "Complete")
        if verdict.phase == old.phase and verdict.detail == (before.message if before else ""):
            return
        reason = verdict.phase.title().replace("_", "")
        done = Condition(
            "Complete", str(verdict.phase is TaskPhase.COMPLETED), reason, verdict.detail, None, generation
        )
        event = TaskEvent(moment(now), ": ".join(filter(None, (verdict.phase, verdict.detail))))
        status = msgspec.structs.replace(
            progress.with_progress(old, [verdict.result]),
            observed_generation=generation,
            conditions=with_condition(old.conditions, done, now),
            phase=verdict.phase,
            exit_code=verdict.exit_code,
            result=verdict.result,
            events=old.events if verdict.phase == old.phase else (*old.events, event),
        )
        self._state.tasks.record(await write_status(self._client, TASKS, task, status))


def _cause(task: Task, record: InstanceRequest | None) -> str:
    if (reason := task.metadata.annotations.get(KILL_REASON)) is not None:
        return f"it was killed ({reason[:1024] or 'no reason given'})"
    return (record.status.last_reconcile_error if record else "") or "its pod was deleted or killed"
