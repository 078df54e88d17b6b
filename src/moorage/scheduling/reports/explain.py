"""What `moorage explain` shows, worked out by the code that the scheduler runs."""

import math
from collections.abc import Sequence

from moorage.api import hami
from moorage.api.k8s.pods import PLACEMENT, Pod
from moorage.api.k8s.resource_claims import claim_keys
from moorage.api.meta import find_condition, moment
from moorage.api.v1alpha1.routing import left_to_another_component
from moorage.errors import InputError, quoted, some
from moorage.ledger.amounts import CARDS_WITHOUT_IDS
from moorage.placement.devices.reader import ClaimNotReadyError
from moorage.placement.engine.explain import explain_refusals_in_steps
from moorage.placement.engine.plain_words import advice, asked_for
from moorage.placement.model.pausable import Steps, finish
from moorage.placement.model.placement import Placement
from moorage.placement.model.reasons import Reason, Refusal
from moorage.placement.model.requests import Request
from moorage.placement.model.topology import kept_within
from moorage.placement.reservations.owners import place_in_slots
from moorage.placement.sources.pods import slot_name
from moorage.runtime.component import Component
from moorage.runtime.explanations import Explanation
from moorage.runtime.runtime import Runtime
from moorage.scheduling.controllers.pod_status import WaitReason
from moorage.scheduling.decisions.binding import needs_lock
from moorage.scheduling.decisions.intake import as_waiting, is_ours
from moorage.scheduling.reports.forecast import (
    Forecast,
    forecast,
    leaders_forecast,
    queue_waiting_pods,
    why_not_preempting,
)
from moorage.scheduling.settings import SchedulingSettings

_POLICIES = {
    "default": "packing favours the node and cards where the pod strands the least GPU",
    "binpack": "packing favours the fullest node",
    "spread": "packing favours the emptiest node",
}


def explain_on_snapshot(runtime: Runtime, components: Sequence[Component], pod: Pod) -> Explanation:
    """It schedules the snapshot's waiting pods, so a snapshot answers only once."""
    return finish(_explain(runtime, components, pod, on_snapshot=True))


def explain_on_leader(runtime: Runtime, pod: Pod) -> Steps[Explanation]:
    """It changes nothing, and the scheduler may run between its steps."""
    return _explain(runtime, runtime.components, pod, on_snapshot=False)


def _explain(
    runtime: Runtime, components: Sequence[Component], pod: Pod, *, on_snapshot: bool
) -> Steps[Explanation]:
    explanation = _placed(runtime, pod) if pod.spec.node_name else (yield from _unplaced(runtime, pod))
    settings = runtime.settings.section("scheduling", SchedulingSettings)
    is_queued = explanation.state == "Waiting" and is_ours(pod, settings)
    if is_queued and on_snapshot:
        queue_waiting_pods(runtime)
    notes = [note for component in components for note in component.explain(pod)]
    if is_queued:
        unhelpful = yield from why_not_preempting(runtime, settings, pod)
        ahead = forecast(runtime, pod) if on_snapshot else (yield from leaders_forecast(runtime, pod))
        _add_forecast(explanation, runtime.gang_of(pod), ahead, runtime.ledger.now)
        refusal = ahead.refusal
        if unhelpful and refusal and (not refusal.note or refusal.reason is Reason.GANG_NO_ROOM):
            explanation.notes.append(unhelpful)
    explanation.notes += notes
    for obstacle in (obstacle for group in explanation.refused for obstacle in group.obstacles):
        for component in components:
            obstacle.fix = component.reword_fix(pod, obstacle.fix)
    return explanation


def _add_forecast(explanation: Explanation, gang: str, ahead: Forecast, now: float) -> None:
    refusal = ahead.refusal
    if refusal and (refusal.note or explanation.summary.startswith("It fits now")):
        if refusal.reason is not Reason.RECLAIMING or gang:
            explanation.summary, explanation.notes = f"{str(refusal).removesuffix('.')}.", []
        if refusal.reason not in (Reason.GANG_NO_ROOM, Reason.KEPT):
            explanation.refused = []
    elif ahead.host and gang:
        explanation.summary = f"Its gang {gang} fits now, with this member on {ahead.host}."
    if ahead.position:
        explanation.position = ahead.position
        explanation.notes.append(
            f"{'Its gang' if gang else 'It'} is number {ahead.position} of {ahead.queued} in the queue."
        )
    if ahead.protected_until < math.inf:
        until = f"{moment(math.ceil(ahead.protected_until)):%Y-%m-%d %H:%M:%S} UTC"
        explanation.notes.append(f"Borrowers in its way have a minRuntime. The first can go at {until}.")
    if ahead.reserved_on:
        explanation.notes.append(f"Room that frees up on {some(ahead.reserved_on)} is kept for it.")
    if ahead.starts < math.inf:
        explanation.start = start = moment(math.ceil(max(ahead.starts, now)))
        unless = "more urgent work comes" if ahead.reserved_on else "work that is ahead of it takes the room"
        explanation.notes.append(f"It starts by {start:%Y-%m-%d %H:%M:%S} UTC, unless {unless}.")
    elif ahead.reserved_on:
        explanation.notes.append(
            "There is no start time: pods in its way have no spec.activeDeadlineSeconds."
        )


def _placed(runtime: Runtime, pod: Pod) -> Explanation:
    node, claim = pod.spec.node_name, runtime.ledger.claim(pod.metadata.uid)
    if claim is None and not pod.ended:
        return Explanation(pod.key, "Placed", f"It is on {node}, and holds nothing of the fleet.", node)
    if claim and pod.ended:
        summary = f"It ran on {node}. {claim.owner.kind} {claim.owner} has yet to release its devices."
        return Explanation(pod.key, "Ended", summary, node)
    if claim is None:
        return Explanation(
            pod.key, "Ended", f"It ran on {node}, has {pod.status.phase}, and holds nothing.", node
        )
    if why := pod.metadata.annotations.get(PLACEMENT):
        notes = [f"When it was placed, that node was the {why}."]
        notes += [f"Under that policy, {text}." for name, text in _POLICIES.items() if f" {name}:" in why]
    else:
        notes = ["Moorage did not choose that node, and counts what the pod holds there."]
    host_state = runtime.ledger.host_state(node)
    on_host = list(host_state.claims.values()) if host_state else []
    cards = host_state.host.cards if host_state else ()
    for card, share in claim.amounts.cards.items():
        others = sorted(str(one.owner) for one in on_host if card in one.amounts.cards and one is not claim)
        beside = f"beside {', '.join(others)}" if others else "alone"
        notes.append(f"It holds {share.memory_mib} MiB and {share.cores} cores of {card}, {beside}.")
    for held in cards:
        if held.id in claim.amounts.cards and not held.healthy:
            notes.append(
                f"{held.id} has failed, and takes no new pod. Delete this one to have it run elsewhere."
            )
    for used in filter(None, map(runtime.devices.claims.get, claim_keys(pod))):
        devices = some([f"{result.pool_key}/{result.device}" for result in used.results], 8)
        notes.append(f"Its ResourceClaim {used.metadata.name} has {devices or 'no device'}.")
    if count := claim.amounts.resources.get(CARDS_WITHOUT_IDS):
        notes.append(f"Whole cards that it holds, chosen by the kubelet: {count}.")
    if claim.block:
        notes.append(f"It closes the node to new GPU pods: {claim.block.message}")
    return Explanation(pod.key, "Placed", f"It is on {node}.", node, notes)


def _unplaced(runtime: Runtime, pod: Pod) -> Steps[Explanation]:
    settings, spec = runtime.settings.section("scheduling", SchedulingSettings), pod.spec
    if pod.terminating or pod.ended:
        return Explanation(pod.key, "Ended", "It ended, or is being deleted, without having been placed.")
    if spec.scheduler_name not in settings.scheduler_names:
        summary = (
            f"It waits for {spec.scheduler_name}. Set spec.schedulerName: {settings.scheduler_names[0]}."
        )
        return Explanation(pod.key, "NotOurs", summary)
    if spec.scheduling_gates:
        gates = ", ".join(gate.name for gate in spec.scheduling_gates)
        return Explanation(pod.key, "Gated", f"It waits until its scheduling gates are removed: {gates}.")
    if left_to_another_component(pod):
        return Explanation(pod.key, "Waiting", "It is not in the fleet's queue.")
    try:
        request = as_waiting(pod, settings, runtime.devices.reader).request
    except ClaimNotReadyError as error:
        return Explanation(pod.key, "Waiting", f"It is not in the queue: {str(error).removesuffix('.')}.")
    except InputError as error:
        return Explanation(pod.key, "Invalid", str(error))
    request = kept_within(request, runtime.cycle.gangs.within(runtime.gang_of(pod), pod.metadata.uid))
    explanation = yield from _queued(runtime, pod, request)
    explanation.asked = asked_for(request)
    return explanation


def _queued(runtime: Runtime, pod: Pod, request: Request) -> Steps[Explanation]:
    if candidate := place_in_slots(runtime.engine, runtime.ledger, request):
        slot = slot_name(candidate.placement.parent or "")
        where = f"its team's slot {slot} on {candidate.placement.host.name}"
        if not slot:
            where = f"idle room on {candidate.placement.host.name}, which spares its slots' borrowers"
        if leaving := sorted(str(victim.owner) for victim in candidate.victims):
            summary = f"It goes into {where}, once that is cleared of {', '.join(leaving)}."
            return Explanation(pod.key, "Waiting", summary)
        why = _why_still_pending(runtime, pod, candidate.placement)
        return Explanation(pod.key, "Waiting", f"It fits now, in {where}.", notes=[why])
    refused = yield from explain_refusals_in_steps(runtime.engine, runtime.ledger, request)
    outcome = runtime.engine.place(runtime.ledger, request)
    if isinstance(outcome, Refusal):
        to_change = _unknown_card_ids(runtime, request) or advice(runtime.ledger, request, outcome)
        notes = [to_change] if to_change else []
        return Explanation(pod.key, "Waiting", f"{outcome}.", notes=notes, refused=refused)
    summary, why = f"It fits now, on {outcome.host.name}.", _why_still_pending(runtime, pod, outcome)
    return Explanation(pod.key, "Waiting", summary, notes=[why], refused=refused)


def _unknown_card_ids(runtime: Runtime, request: Request) -> str:
    if not request.rules.use_ids:
        return ""
    known = {card.id for host_state in runtime.ledger.host_states() for card in host_state.host.cards}
    unknown = [quoted(one) for one in request.rules.use_ids if one not in known]
    return f"No node has a GPU with the id {some(unknown)}: correct {hami.USE_CARDS}." if unknown else ""


def _why_still_pending(runtime: Runtime, pod: Pod, placement: Placement) -> str:
    condition = find_condition(pod.status.conditions, "PodScheduled")
    if condition and condition.reason not in ("", WaitReason.UNSCHEDULABLE):
        return f"The scheduler last said {condition.reason}: {condition.message}"
    node = runtime.nodes.get(placement.host.name)
    if node and needs_lock(placement) and hami.LOCK in node.metadata.annotations:
        holder = hami.lock_holder(node.metadata.annotations)
        held_for = f", which is held for {holder}" if holder else ""
        return (
            f"Pods there wait for HAMi's plugin to release the node's annotation {hami.LOCK}{held_for}. "
            "If that does not change, check the plugin on that node."
        )
    return "If it stays Pending, check that the controller is running."
