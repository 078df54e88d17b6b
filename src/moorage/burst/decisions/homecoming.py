"""Which rented pods the fleet has room for again, and which of them may be sent back to it."""

from collections.abc import Iterable

from moorage.api.k8s.pods import Pod
from moorage.api.v1alpha1.routing import RESTARTABLE
from moorage.errors import InputError
from moorage.ledger.claims import Owner
from moorage.ledger.ledger import LedgerView
from moorage.placement.engine.engine import Engine
from moorage.placement.model.pausable import Steps
from moorage.placement.model.placement import Placement
from moorage.placement.model.reserved_room import ReservedRoom
from moorage.placement.reservations.owners import place_in_slots
from moorage.placement.sources.card_requests import GpuDefaults
from moorage.placement.sources.pods import pod_request


def with_room(
    engine: Engine, ledger: LedgerView, pods: Iterable[Pod], defaults: GpuDefaults, reserved: ReservedRoom
) -> Steps[list[Pod]]:
    """Each takes its room before the next is tried, so that one free card is not promised to ten."""
    view, found = ledger.transaction(), []
    for pod in pods:
        try:
            request = pod_request(pod, defaults)
        except InputError:
            continue
        slot = place_in_slots(engine, view, request)
        outcome = slot.placement if slot and not slot.victims else engine.place(view, request, None, reserved)
        if isinstance(outcome, Placement):
            meta = pod.metadata
            view.put(outcome.claim(f"home/{meta.uid}", Owner("Pod", meta.namespace, meta.name)))
            found.append(pod)
        yield
    return found


def is_restartable(pod: Pod) -> bool:
    """Something must make its replacement. A job would lose its progress, so it has to say that it may."""
    if not any(owner.controller for owner in pod.metadata.owner_references):
        return False
    said = pod.metadata.annotations.get(RESTARTABLE)
    return pod.spec.restart_policy == "Always" if said is None else said == "true"
