"""What `moorage defrag` does: a plan from a snapshot, and then one target at a time, each planned afresh."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from moorage import clock
from moorage.api.k8s.jobs import RETRIED_JOBS, RetriedJob
from moorage.api.k8s.nodes import NODES
from moorage.api.k8s.pods import Pod
from moorage.api.v1alpha1.defrag import DEFRAG_REQUEST, DEFRAG_SEEN, DefragRequest, Goal
from moorage.api.v1alpha1.instances import INSTANCE
from moorage.errors import InputError, MoorageError, quoted
from moorage.kube.client import Client
from moorage.kube.errors import ForbiddenError
from moorage.kube.evictor import Cause, Evictor
from moorage.ledger.claims import Claim
from moorage.placement.model.requests import Models, Request
from moorage.placement.model.topology import Levels, down_to, levels_with
from moorage.placement.preemption.defrag import Defrag, DefragTarget, Proposal, pods_on
from moorage.placement.preemption.evictions import inside_commitment
from moorage.placement.sources.pods import is_tied_to_node
from moorage.runtime.runtime import Runtime
from moorage.scheduling.decisions.intake import controller_of
from moorage.scheduling.settings import SchedulingSettings

_STAY = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "moorage.dev/movable": "false"}
_ANSWER_SECONDS = 15
_EVENT_SECONDS = 2


class Wanted(NamedTuple):
    goal: Goal
    model: str = ""
    unmanaged: bool = False
    """Whether pods that nothing would make again may be evicted."""
    level: str = ""
    """A node label. The nodes of one of its domains are freed together."""


async def list_jobs(client: Client) -> dict[str, RetriedJob]:
    """By UID. Without the right to list them, every Job is taken to have no retry left."""
    try:
        return {job.metadata.uid: job for job in await client.list(RETRIED_JOBS)}
    except ForbiddenError:
        return {}


def _levels(runtime: Runtime, label: str) -> Levels:
    listers = runtime.engine.listers
    if not listers.columns.domains(runtime.ledger, label).codes.any():
        raise InputError(f"--level: no node has the label {quoted(label)}")
    return down_to(levels_with([label], listers.topologies), label)


class Defragger:
    def __init__(self, runtime: Runtime, wanted: Wanted, jobs: Mapping[str, RetriedJob]) -> None:
        self._jobs = jobs
        self._runtime, self._wanted = runtime, wanted
        self._evictor = Evictor(runtime.unguarded_client, runtime.recorder)
        self._settings = runtime.settings.section("scheduling", SchedulingSettings)
        models = Models(named=wanted.model)
        if wanted.model and not any(
            models.accepts(c) for a in runtime.ledger.host_states() for c in a.host.cards
        ):
            raise InputError(f"--model: no card's model has the words {quoted(wanted.model)}")
        levels = _levels(runtime, wanted.level) if wanted.level else ()
        self._defrag = Defrag(
            runtime.engine, runtime.ledger, wanted.goal, models, self._again, self._retries, levels
        )
        for pod in runtime.pods.items.values():
            with contextlib.suppress(InputError):
                runtime.engine.listers.packer.observe(self._request_like(pod))

    def propose(self, count: int, most_evictions: int) -> Proposal:
        return self._defrag.propose(count, most_evictions)

    def _request_like(self, pod: Pod) -> Request:
        return self._runtime.devices.reader.request(pod, self._settings.gpu_defaults, as_new=True)

    def _again(self, claim: Claim) -> Request | str:
        ledger, pod = self._runtime.ledger, self._runtime.pods.get(claim.pod_key)
        host_state = ledger.host_state(claim.host)
        if pod is None or host_state is None or pod.spec.scheduler_name not in self._settings.scheduler_names:
            return "another scheduler would place a pod"
        meta = pod.metadata
        for applies, why in (
            (pod.terminating, "a pod is ending already"),
            (claim.pod_info and claim.pod_info.gang, "a pod is in a gang"),
            (inside_commitment(host_state, claim, ledger.now), "it is promised to a team"),
            (
                any(meta.annotations.get(k) == v for k, v in _STAY.items()),
                "a pod is annotated not to be moved",
            ),
            (is_tied_to_node(pod), "a pod belongs to its node"),
            (
                INSTANCE in meta.labels and not self._wanted.unmanaged,
                "a pod serves a function or runs a task (see --force)",
            ),
            (
                not (controller_of(pod) or self._wanted.unmanaged),
                "nothing would make a pod again (see --force)",
            ),
        ):
            if applies:
                return why
        try:
            return self._request_like(pod)
        except InputError:
            return "a pod's request could not be placed again"

    def _retries(self, claim: Claim) -> tuple[str, float]:
        pod = self._runtime.pods.get(claim.pod_key)
        owners = pod.metadata.owner_references if pod else ()
        uid = next((one.uid for one in owners if (one.api_version, one.kind) == ("batch/v1", "Job")), "")
        if pod is None or not uid or self._wanted.unmanaged:
            return "", math.inf
        job = self._jobs.get(uid)
        return uid, job.evictions_to_spare(pod) if job else 0

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Keeps the snapshot up to date."""
        tasks = [asyncio.create_task(informer.run()) for informer in self._runtime.informers.values()]
        tasks.append(asyncio.create_task(self._runtime.keep_time()))
        tasks.append(asyncio.create_task(self._runtime.recorder.run()))
        try:
            yield
        finally:
            # Events only inform, so the command neither waits long for them nor needs the right to write
            # them.
            with contextlib.suppress(MoorageError):
                await _until(lambda: not self._runtime.recorder, _EVENT_SECONDS, "Events are not written")
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def free(self, targets: Sequence[DefragTarget], seconds: float) -> None:
        """Return once they are all seen idle and their pods placed again. Raises MoorageError otherwise."""
        runtime = self._runtime
        shown = {move.pod for target in targets for move in target.moves}
        pods = [pod for key in shown if (pod := runtime.pods.get(key))]
        controllers = tuple(sorted({uid for pod in pods if (uid := controller_of(pod))}))
        until = clock.now() + seconds + _ANSWER_SECONDS
        requests = {
            one.node: DefragRequest(self._wanted.goal, tuple(one.cards), controllers, until)
            for one in targets
        }
        notes = {node: msgspec.json.encode(request).decode() for node, request in requests.items()}
        before = {uid: len(self._placed(uid)) for uid in controllers}
        try:
            for node, note in notes.items():
                await self._annotate(node, note)
            await _until(
                lambda: all(self._is_seen(node, note) for node, note in notes.items()),
                _ANSWER_SECONDS,
                "no controller with the teams component answered, so nothing there was evicted",
            )
            await self._evict(self._still_provable(targets, shown))
            await _until(
                lambda: not any(map(self._pods_on, targets)),
                seconds,
                f"pods still run there after {seconds:g} s",
            )
            await _until(
                lambda: all(len(self._placed(uid)) >= count for uid, count in before.items()),
                until - clock.now(),
                "it is idle, but not every evicted pod has been placed again",
            )
        finally:
            for node in notes:
                await self._annotate(node, None)

    def idle(self) -> int:
        return self._defrag.idle()

    def _is_seen(self, name: str, note: str) -> bool:
        node = self._runtime.nodes.get(name)
        return node is not None and node.metadata.annotations.get(DEFRAG_SEEN) == note

    def _still_provable(self, targets: Sequence[DefragTarget], shown: set[str]) -> list[Pod]:
        proven = self._defrag.prove([(target.node, tuple(target.cards)) for target in targets])
        if isinstance(proven, str):
            raise MoorageError(f"the fleet has changed, so nothing there was evicted: {proven}")
        if not {move.pod for move in proven} <= shown:
            raise MoorageError("a pod has arrived that the plan did not show, so nothing there was evicted")
        return [self._runtime.pods.items[move.pod] for move in proven]

    async def _evict(self, pods: list[Pod]) -> None:
        cause = Cause("Defragmented", f"Evicted by moorage defrag, to free whole {self._wanted.goal}.")
        refused = await self._evictor.evict_all(pods, cause)
        if refused:
            raise MoorageError(f"a PodDisruptionBudget refuses the eviction of {refused[0].key}")

    def _pods_on(self, target: DefragTarget) -> list[Claim]:
        host_state = self._runtime.ledger.host_state(target.node)
        return pods_on(host_state, tuple(target.cards)) if host_state else []

    def _placed(self, controller: str) -> list[Pod]:
        """A pod that has finished its work needs no place any more."""
        pods = (pod for pod in self._runtime.pods.items.values() if controller_of(pod) == controller)
        return [p for p in pods if p.spec.node_name and not (p.terminating or p.status.phase == "Failed")]

    async def _annotate(self, name: str, note: str | None) -> None:
        if node := self._runtime.nodes.get(name):
            notes = {DEFRAG_REQUEST: note, DEFRAG_SEEN: None}
            await self._runtime.unguarded_client.patch(NODES, node, {"metadata": {"annotations": notes}})


async def _until(reached: Callable[[], object], seconds: float, otherwise: str) -> None:
    deadline = clock.monotonic() + seconds
    while not reached():
        if clock.monotonic() > deadline:
            raise MoorageError(otherwise)
        await asyncio.sleep(0.1)
