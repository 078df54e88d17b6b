"""Tells people what has become of a Fault: Events, and the metrics that count."""

from collections.abc import Iterator

from prometheus_client import Counter, Histogram

from moorage import clock
from moorage.api.k8s.nodes import NODES, Node
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.v1alpha1.faults import FAULT_CONDITION, Action, Fault, FaultPhase
from moorage.kube.events import event_write
from moorage.ledger.claims import Claim
from moorage.repair.decisions.breaker import is_failure
from moorage.repair.decisions.signals import BURN_IN
from moorage.runtime.runtime import Runtime

_REMEDIES = {FaultPhase.RESETTING: Action.RESET, FaultPhase.REBOOTING: Action.REBOOT}
_TIMED = (FaultPhase.CLOSED, FaultPhase.DRAINED, FaultPhase.NEEDS_PERSON, FaultPhase.RELEASED)
_BUCKET_SECONDS = (5, 15, 60, 300, 900, 1800, 3600, 4 * 3600, 86400, 7 * 86400)


class Notices:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._repairs = Counter("moorage_repairs", "Repairs begun.", ["remedy"], registry=runtime.metrics)
        self._seconds = Histogram(
            "moorage_fault_seconds",
            "From when a fault was stored until it reached a phase.",
            ["phase"],
            buckets=_BUCKET_SECONDS,
            registry=runtime.metrics,
        )
        for remedy in _REMEDIES.values():
            self._repairs.labels(remedy.value)

    def tell_of_new(self, fault: Fault, node: Node, hit: list[Claim]) -> None:
        """`hit` are the pods on its card. The rest of their gangs hang too, and are told as well."""
        signal = fault.spec.signal
        if signal.cause == BURN_IN:
            return
        what = f"{fault.summary} of node {node.key}" if signal.card else f"{fault.summary} on node {node.key}"
        text = f"{what}: {signal.message}."
        self._event(node, fault, FAULT_CONDITION, f"{text} See: moorage fault get {fault.key}", warning=True)
        # A pod's owner may have no right to read Faults.
        text += f" An administrator can look up fault {fault.key}."
        pods = self._with_their_gangs(hit) if is_failure(fault) else self._pods(hit)
        for pod in pods:
            self._runtime.recorder.event(PODS, pod, FAULT_CONDITION, text, warning=True)

    def tell_of_phase(self, fault: Fault, node: Node) -> None:
        phase = fault.status.phase
        if phase in (None, FaultPhase.REPORTED):
            return
        if phase in _REMEDIES:
            self._repairs.labels(_REMEDIES[phase].value).inc()
        if phase in _TIMED and is_failure(fault):
            self._seconds.labels(phase).observe(clock.now() - fault.created_at)
        text = ": ".join(filter(None, (f"Fault {fault.key} is {phase}", fault.status.message)))
        self._event(node, fault, f"Fault{phase}", text, warning=phase is FaultPhase.NEEDS_PERSON)

    def _event(self, node: Node, fault: Fault, reason: str, text: str, *, warning: bool) -> None:
        """Queued by fault, so that one fault's Event does not replace another's."""
        write = event_write(self._runtime.unguarded_client, NODES, node, reason, text, warning=warning)
        self._runtime.recorder.submit((fault.metadata.uid, reason), write)

    def _with_their_gangs(self, claims: list[Claim]) -> Iterator[Pod]:
        ledger = self._runtime.ledger
        gangs = {claim.pod_info.gang for claim in claims if claim.pod_info}
        ids = {claim.id for claim in claims}.union(*(ledger.tally.gangs.get(gang, ()) for gang in gangs))
        return self._pods([ledger.claims[claim_id] for claim_id in sorted(ids)])

    def _pods(self, claims: list[Claim]) -> Iterator[Pod]:
        return filter(None, (self._runtime.pods.get(claim.pod_key) for claim in claims))
