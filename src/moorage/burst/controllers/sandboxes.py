"""Sandboxes and SandboxSets. A box is one cloud pod that sleeps; it is never restarted or replaced."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence

import msgspec

from moorage import clock
from moorage.api.crd import Manifest
from moorage.api.durations import seconds
from moorage.api.fields import ready_condition
from moorage.api.k8s.pods import PODS, SCHEDULER_NAME, Pod
from moorage.api.meta import (
    Object,
    ObjectMeta,
    find_condition,
    moment,
    owned_by,
    with_condition,
)
from moorage.api.v1alpha1.routing import CLOUD, NEBULA_ENABLED, NEBULA_POOL
from moorage.api.v1alpha1.sandboxes import (
    SANDBOX_SET,
    SANDBOX_SETS,
    SANDBOXES,
    BoxPhase,
    BoxStatus,
    Sandbox,
    SandboxSet,
    SetStatus,
)
from moorage.burst.workload import ACCELERATOR_LABELS
from moorage.kube.errors import ConflictError, RefusedError
from moorage.kube.reconciler import Reconciler, Requeue, write_status
from moorage.runtime.runtime import Runtime

_RETRY_SECONDS = 15


def sandbox_pod(sandbox: Sandbox, scheduler_name: str = SCHEDULER_NAME) -> Manifest:
    meta, spec = sandbox.metadata, sandbox.spec
    labels = meta.labels | {NEBULA_ENABLED: "true", NEBULA_POOL: spec.node_pool_ref}
    labels |= {ACCELERATOR_LABELS[1]: spec.accelerator_type} if spec.accelerator_type else {}
    notes = {
        key: text for key, text in meta.annotations.items() if not key.startswith("kubectl.kubernetes.io/")
    }
    main = {"name": "sandbox", "image": spec.image, "command": ["sleep", "infinity"], "env": spec.env}
    return {
        "metadata": {"name": meta.name, "namespace": meta.namespace, "labels": labels, "annotations": notes}
        | {"ownerReferences": [owned_by(SANDBOXES, sandbox, controller=True)]},
        "spec": {
            "schedulerName": scheduler_name,
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "containers": [main | {"resources": spec.resources or {}}],
        },
    }


def sandbox_status(sandbox: Sandbox, pod: Pod | None, now: float, problem: str = "") -> BoxStatus:
    old, cloud = sandbox.status, find_condition(pod.status.conditions, CLOUD) if pod else None
    reason, message = (cloud.reason, cloud.message) if cloud else ("PodRefused" if problem else "", problem)
    if sandbox.ended:
        return msgspec.structs.replace(old, observed_generation=sandbox.metadata.generation)
    if now >= expires_at(sandbox):
        phase, reason, message = BoxPhase.EXPIRED, "", f"its ttl of {sandbox.spec.ttl} is over"
    elif (pod is None and old.pod_name) or (pod and pod.terminating):
        phase, reason, message = BoxPhase.FAILED, "PodDeleted", "its pod was deleted"
    elif pod is None:
        phase = BoxPhase.PENDING
    elif pod.ended:
        phase = BoxPhase.FAILED
    elif pod.spec.node_name:
        phase = BoxPhase.READY if cloud and cloud.status == "True" else BoxPhase.INITIALIZING
    else:
        phase = BoxPhase.PROVISIONING if reason in ("Provisioning", "OutcomeUnknown") else BoxPhase.PENDING
    ready = ready_condition(phase is BoxPhase.READY, reason or phase, message, sandbox.metadata.generation)
    return BoxStatus(
        observed_generation=sandbox.metadata.generation,
        conditions=with_condition(old.conditions, ready, now),
        phase=phase,
        pod_name=pod.metadata.name if pod else old.pod_name,
        ready_at=old.ready_at or (moment(now) if phase is BoxPhase.READY else None),
    )


def expires_at(sandbox: Sandbox) -> float:
    ready_at, ttl = sandbox.status.ready_at, seconds(sandbox.spec.ttl or "0")
    return ready_at.timestamp() + ttl if ready_at and ttl else float("inf")


def surplus(sandboxes: Sequence[Sandbox], replicas: int) -> list[Sandbox]:
    """Those to remove: the ended, then the unready, then the ready, and of each the youngest first."""

    def worth(sandbox: Sandbox) -> tuple[int, float, str]:
        born = sandbox.metadata.creation_timestamp
        return (
            0 if sandbox.ended else 2 if sandbox.status.phase is BoxPhase.READY else 1,
            -born.timestamp() if born else 0,
            sandbox.key,
        )

    return sorted(sandboxes, key=worth)[: max(len(sandboxes) - replicas, 0)]


class SandboxController:
    def __init__(self, runtime: Runtime, scheduler_name: str) -> None:
        self._runtime, self._client, self._scheduler_name = runtime, runtime.client, scheduler_name
        self._sandboxes, self._sets = runtime.informer(SANDBOXES), runtime.informer(SANDBOX_SETS)
        self.work = Reconciler("sandbox", self._reconcile_sandbox, kind=SANDBOXES)
        self.work.follow(self._sandboxes)
        self.work.follow(runtime.pods, lambda pod: _owners(pod, SANDBOXES.name))
        self.set_work = Reconciler("sandbox set", self._reconcile_set, kind=SANDBOX_SETS)
        self.set_work.follow(self._sets)
        self.set_work.follow(self._sandboxes, lambda sandbox: _owners(sandbox, SANDBOX_SETS.name))

    async def _reconcile_sandbox(self, key: str) -> Requeue | None:
        sandbox, now, problem = self._sandboxes.get(key), clock.now(), ""
        if sandbox is None or sandbox.metadata.deletion_timestamp:
            return None
        meta, pod = sandbox.metadata, self._runtime.pods.get(key)
        if pod is None and not sandbox.ended:
            pod = await self._client.get(PODS, meta.name, meta.namespace)
        if pod and not _belongs_to(pod, sandbox):
            pod, problem = None, f"another pod is named {meta.name}"
        elif pod is None and not (sandbox.ended or sandbox.status.pod_name):
            try:
                pod = await self._client.create(PODS, sandbox_pod(sandbox, self._scheduler_name))
            except RefusedError as error:
                problem = str(error)
        sandbox = await write_status(
            self._client, SANDBOXES, sandbox, sandbox_status(sandbox, pod, now, problem)
        )
        if sandbox.status.phase is BoxPhase.EXPIRED and pod and not pod.terminating:
            await self._client.delete(PODS, pod)
        wake = now + _RETRY_SECONDS if problem else expires_at(sandbox)
        return None if sandbox.ended else Requeue(wake)

    async def _reconcile_set(self, key: str) -> None:
        group = self._sets.get(key)
        if group is None or group.metadata.deletion_timestamp:
            return
        meta, wanted, selector = group.metadata, group.spec.replicas, f"{SANDBOX_SET}={group.metadata.uid}"
        sandboxes = _members(self._sandboxes.items.values(), group)
        if len(sandboxes) != wanted:
            # Each box is rented, so the count that decides is a fresh one.
            sandboxes = _members(
                await self._client.list(SANDBOXES, meta.namespace, {"labelSelector": selector}), group
            )
        for sandbox in surplus(sandboxes, wanted):
            await self._client.delete(SANDBOXES, sandbox)
        taken = {sandbox.metadata.name for sandbox in sandboxes} | {
            other.metadata.name
            for other in self._sandboxes.items.values()
            if other.metadata.namespace == meta.namespace
        }
        names = (
            name for n in itertools.count() if (name := f"{meta.name[:240].rstrip('.-')}-{n}") not in taken
        )
        problem = ""
        for name in itertools.islice(names, max(wanted - len(sandboxes), 0)):
            try:
                with contextlib.suppress(ConflictError):
                    await self._client.create(SANDBOXES, _member(group, name))
            except RefusedError as error:
                problem = str(error)
                self.set_work.queue.add_after(key, _RETRY_SECONDS)
                break
        ready = sum(sandbox.status.phase is BoxPhase.READY for sandbox in sandboxes)
        reason = (
            "BoxRefused" if problem else "AllReady" if ready == len(sandboxes) == wanted else "NotAllReady"
        )
        message = (
            problem
            or f"{ready} of {wanted} are ready, and {sum(sandbox.ended for sandbox in sandboxes)} have ended"
        )
        condition = ready_condition(reason == "AllReady", reason, message, meta.generation)
        conditions = with_condition(group.status.conditions, condition, clock.now())
        status = SetStatus(meta.generation, conditions, len(sandboxes), ready, selector)
        await write_status(self._client, SANDBOX_SETS, group, status)


def _member(group: SandboxSet, name: str) -> Sandbox:
    template, meta = group.spec.template, group.metadata
    own = ObjectMeta(
        name=name,
        namespace=meta.namespace,
        owner_references=(owned_by(SANDBOX_SETS, group, controller=True),),
    )
    own.labels, own.annotations = (
        template.metadata.labels | {SANDBOX_SET: meta.uid},
        template.metadata.annotations,
    )
    return Sandbox(own, template.spec)


def _members(sandboxes: Iterable[Sandbox], group: SandboxSet) -> list[Sandbox]:
    return [
        sandbox
        for sandbox in sandboxes
        if _belongs_to(sandbox, group) and not sandbox.metadata.deletion_timestamp
    ]


def _belongs_to(item: Object, owner: Object) -> bool:
    return any(reference.uid == owner.metadata.uid for reference in item.metadata.owner_references)


def _owners(item: Object, kind: str) -> list[str]:
    return [f"{item.metadata.namespace}/{o.name}" for o in item.metadata.owner_references if o.kind == kind]
