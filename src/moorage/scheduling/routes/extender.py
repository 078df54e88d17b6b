"""Chooses cards and binds for pods that kube-scheduler schedules.

`filter` picks one node and holds the room in the ledger. It writes nothing: the allocation travels with the
Binding, as for any other pod. A `bind` that finds no hold, as after a change of leader, places afresh.
"""

import asyncio
import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from moorage import clock
from moorage.api.k8s.nodes import Node
from moorage.api.k8s.pods import PODS, Pod
from moorage.errors import MoorageError
from moorage.ledger.host_state import HostState
from moorage.ledger.hosts import Handover
from moorage.ledger.ledger import Ledger
from moorage.placement.engine.engine import Engine, barred_everywhere
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.framework.pipeline import Pipeline
from moorage.placement.framework.steps import Filter, FilterMask, filter_mask
from moorage.placement.model.placement import Placement
from moorage.placement.model.reasons import Reason, Rejection
from moorage.placement.model.requests import Request
from moorage.placement.plugins.default_pipeline import DEFAULT
from moorage.placement.plugins.host_fit import fit
from moorage.placement.sources.nodes import node_host
from moorage.placement.sources.pods import nomination_id, pod_owner, pod_request
from moorage.runtime.audience import Audience
from moorage.runtime.runtime import Runtime
from moorage.scheduling.controllers.scheduler import Scheduler
from moorage.scheduling.decisions.intake import is_ours
from moorage.scheduling.settings import SchedulingSettings

_HOLD_SECONDS = 60
# kube-scheduler is told to wait 30 s.
_BIND_SECONDS = 25
_CACHE_SECONDS = 3


class FilterVerdict(NamedTuple):
    fitting: list[str]
    failed: dict[str, str]


class _Hold(NamedTuple):
    placement: Placement
    expiry: asyncio.TimerHandle


class Extender:
    def __init__(self, runtime: Runtime, settings: SchedulingSettings, scheduler: Scheduler) -> None:
        self._runtime, self._settings, self._scheduler = runtime, settings, scheduler
        self._holds: dict[str, _Hold] = {}
        runtime.pods.subscribe(self._on_pod)

    def filter(self, pod: Pod, names: Sequence[str]) -> FilterVerdict:
        runtime, uid = self._runtime, pod.metadata.uid
        request = self._request(pod)
        if not request.card_requests:
            return FilterVerdict(list(names), {})
        self._start_over(pod)
        runtime.engine.listers.packer.observe(request)
        placement = self._hold(pod, request, names)
        if placement is None:
            # kube-scheduler copies these into the pod's condition.
            conceal = Audience.of_namespace(runtime, pod.metadata.namespace).conceal
            in_full = _failures(runtime.engine, runtime.ledger, request, names)
            concealed = {why: conceal(why) for why in set(in_full.values())}
            failed = {name: concealed[why] for name, why in in_full.items()}
            message = f"no available node, {len(failed)} nodes do not meet"
            runtime.recorder.event(PODS, pod, "FilteringFailed", message, warning=True)
            return FilterVerdict([], failed)
        expiry = asyncio.get_running_loop().call_later(_HOLD_SECONDS, self._release, uid)
        self._holds[uid] = _Hold(placement, expiry)
        runtime.recorder.event(PODS, pod, "FilteringSucceed", f"cards are held on {placement.host.name}")
        return FilterVerdict([placement.host.name], {})

    def simulate(self, pod: Pod, nodes: Sequence[Node]) -> FilterVerdict:
        """For an autoscaler, which asks about nodes that may not exist: they count as empty."""
        request, names = self._request(pod), [node.key for node in nodes]
        if not request.card_requests:
            return FilterVerdict(names, {})
        ledger, engine = Ledger(clock.now()), Engine()
        for node in nodes:
            ledger.put_host(node_host(node))
        outcome = engine.place(ledger, request, _among(names))
        if isinstance(outcome, Placement):
            return FilterVerdict([outcome.host.name], {})
        return FilterVerdict([], _failures(engine, ledger, request, names))

    async def bind(self, key: str, uid: str, node: str) -> None:
        """Return once the pod is seen bound. Raises MoorageError otherwise."""
        runtime = self._runtime
        pod = await self._cached(key, uid)
        if pod.spec.node_name == node:
            return
        try:
            request, hold = self._request(pod), self._holds.get(uid)
            if hold and (hold.placement.request, hold.placement.host.name) == (request, node):
                self._forget(uid)
                placement: Placement | None = hold.placement
            else:
                self._start_over(pod)
                placement = self._hold(pod, request, [node])
            if placement is None:
                reasons = _failures(runtime.engine, runtime.ledger, request, [node])
                why = runtime.concealed(pod, reasons[node])
                raise MoorageError(f"the pod does not fit node {node}: {why}")
            attempt = self._scheduler.bind(pod, placement)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(attempt.settled.wait(), _BIND_SECONDS)
            latest = runtime.pods.get(key)
            if not (latest and latest.metadata.uid == uid and latest.spec.node_name == node):
                cause = (
                    "the pod changed or went" if attempt.settled.is_set() else "the node's lock is still held"
                )
                raise MoorageError(attempt.failure or cause)
        except MoorageError as error:
            runtime.recorder.event(PODS, pod, "BindingFailed", str(error), warning=True)
            raise
        runtime.recorder.event(PODS, pod, "BindingSucceed", f"bound to {node}")

    async def _cached(self, key: str, uid: str) -> Pod:
        """The caller's watch may be ahead of ours."""
        for _ in range(_CACHE_SECONDS * 50):
            pod = self._runtime.pods.get(key)
            if pod and pod.metadata.uid == uid:
                return pod
            await asyncio.sleep(0.02)
        self._release(uid)
        raise MoorageError(f"there is no pod {key} with that UID")

    def _start_over(self, pod: Pod) -> None:
        self._release(pod.metadata.uid)
        cached = self._runtime.pods.get(pod.key)
        if is_ours(cached if cached and cached.metadata.uid == pod.metadata.uid else pod, self._settings):
            raise MoorageError(f"pod {pod.key} names Moorage's own scheduler, which will place it")
        if self._runtime.ledger.claim(pod.metadata.uid):
            raise MoorageError(f"pod {pod.key} is bound, or is being bound")
        # The room that kube-scheduler has cleared for the pod must not be in its own way.
        self._runtime.ledger.release(nomination_id(pod.metadata.uid))

    def _hold(self, pod: Pod, request: Request, names: Collection[str]) -> Placement | None:
        ledger = self._runtime.ledger
        self._runtime.advance_ledger()
        outcome = self._runtime.engine.place(ledger, request, _among(names))
        if not isinstance(outcome, Placement):
            return None
        ledger.put(outcome.claim(pod.metadata.uid, pod_owner(pod), pod.spec.priority))
        return outcome

    def _forget(self, uid: str) -> bool:
        hold = self._holds.pop(uid, None)
        if hold:
            hold.expiry.cancel()
        return hold is not None

    def _request(self, pod: Pod) -> Request:
        """kube-scheduler allocates its own pods' ResourceClaims."""
        return pod_request(pod, self._settings.gpu_defaults, claims_apart=True)

    def _release(self, uid: str) -> None:
        if self._forget(uid):
            self._runtime.ledger.release(uid)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        # The runtime has already put the bound pod's claim in the hold's place, or released it.
        if self._holds and (pod := new or old) and (new is None or new.spec.node_name or new.ended):
            self._forget(pod.metadata.uid)


def _among(names: Collection[str]) -> Pipeline:
    """kube-scheduler has applied the pod's hard constraints. Its preferences are ours to weigh."""

    def offered(cycle_state: CycleState) -> Iterator[FilterMask]:
        allowed = cycle_state.everywhere(False)
        allowed[
            [one.row for one in map(cycle_state.view.host_state, names) if one and not _is_dra_only(one)]
        ] = True
        yield filter_mask(
            allowed, Reason.NODE_AFFINITY, "kube-scheduler did not offer it", "see the pod's events"
        )

    return Pipeline("extender", (Filter("offered", offered),), DEFAULT.weighers)


def _is_dra_only(host_state: HostState) -> bool:
    return host_state.host.handover is Handover.DRA


def _failures(engine: Engine, ledger: Ledger, request: Request, names: Collection[str]) -> dict[str, str]:
    cycle_state = engine.cycle_state(ledger, request)

    def why(name: str) -> str:
        host_state = ledger.host_state(name)
        if not (host_state and host_state.known and (host_state.host.cards or host_state.host.card_fault)):
            return "node unregistered"
        if _is_dra_only(host_state):
            return "only a DRA driver has its cards, and an extender cannot allocate those"
        found = barred_everywhere(cycle_state) or fit(cycle_state, host_state)
        if not isinstance(found, Rejection):
            return "the node has changed"
        return found.problem if found.reason in found.problem else f"{found.reason}: {found.problem}"

    return {name: why(name) for name in names}
