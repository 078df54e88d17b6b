"""Which instances must leave where they are.

The ledger tells, so no other component need know of functions.
"""

from collections.abc import Iterator

from moorage.api.k8s.nodes import CORDON
from moorage.api.v1alpha1.instances import VERSION_ID, InstancePod
from moorage.api.v1alpha1.routing import ASKED_TO_LEAVE
from moorage.disruption.closing import is_being_drained
from moorage.functions.state import FunctionsState
from moorage.ledger.ledger import Change, Ledger


def must_leave(ledger: Ledger, pod: InstancePod) -> bool:
    """Whether its card has failed, or its node is being drained.

    Moorage cordons a node only after its slots have moved, so a replacement never takes their room.
    """
    claim = ledger.claim(pod.metadata.uid)
    host_state = ledger.host_state(claim.host) if claim else None
    if claim is None or host_state is None:
        return False
    if any(not card.healthy and card.id in claim.amounts.cards for card in host_state.host.cards):
        return True
    is_asked = ASKED_TO_LEAVE in pod.metadata.annotations and CORDON in host_state.host.taints
    return is_asked or is_being_drained(host_state)


def versions_affected(ledger: Ledger, state: FunctionsState, change: Change) -> Iterator[str]:
    """The ids of the versions for which `must_leave` may now answer otherwise."""
    claim = change.new or change.old
    if (claim is None or claim.block) and (host_state := ledger.host_state(change.host)):
        for held in host_state.claims.values():
            if (pod := state.pods.get(held.pod_key)) and VERSION_ID in pod.metadata.labels:
                yield pod.metadata.labels[VERSION_ID]


def versions_asked_to_leave(pod: InstancePod) -> list[str]:
    is_asked = ASKED_TO_LEAVE in pod.metadata.annotations and VERSION_ID in pod.metadata.labels
    return [pod.metadata.labels[VERSION_ID]] if is_asked else []
