"""What the scheduler will do next with a waiting pod.

The leader reads that from its queue. A command runs the scheduler's own cycle on a snapshot of the cluster.
"""

import contextlib
import math
from collections import Counter
from typing import NamedTuple

from moorage.api.k8s.pods import Pod
from moorage.errors import InputError
from moorage.placement.cycle.cycle import Cycle
from moorage.placement.model.pausable import Steps
from moorage.placement.model.reasons import Reason, Refusal, refusal
from moorage.placement.preemption.evictions import inside_commitment, is_guaranteed
from moorage.placement.queue.outcomes import Placed, Refused, Started
from moorage.placement.queue.waiting import Waiting
from moorage.runtime.runtime import Runtime
from moorage.runtime.unbound import why_waiting
from moorage.scheduling.decisions.intake import as_waiting, is_ours
from moorage.scheduling.settings import SchedulingSettings

_CLAIMS_IN_A_STEP = 256


class Forecast(NamedTuple):
    position: int = 0
    """From 1. A gang counts once, and one that lacks members is not in the queue: 0."""
    queued: int = 0
    host: str = ""
    """Where it would be placed now."""
    refusal: Refusal | None = None
    starts: float = math.inf
    """When there is sure to be room, by the deadlines of pods and the ends of bookings."""
    reserved_on: tuple[str, ...] = ()
    """The hosts on which that room is kept for it."""
    protected_until: float = math.inf
    """When the first minimum runtime ends that keeps it from reclaiming."""


def why_not_preempting(runtime: Runtime, settings: SchedulingSettings, pod: Pod) -> Steps[str]:
    """For a pod that is refused although less urgent ones hold cards. Empty if none do."""
    ledger, kept = runtime.ledger, Counter[str]()
    lower = [
        c
        for c in ledger.claims.values()
        if c.running and c.priority < pod.spec.priority and c.amounts.card_count
    ]
    if not lower:
        return ""
    if not settings.preemption or pod.spec.preemption_policy == "Never":
        cause = "its preemptionPolicy is Never" if settings.preemption else "scheduling.preemption is off"
        return f"It preempts nobody: {cause}."
    tree = ledger.teams.tree
    own = ledger.teams.payer(pod.metadata.namespace)
    for count, claim in enumerate(lower, 1):
        if count % _CLAIMS_IN_A_STEP == 0:
            yield
        team = ledger.teams.payer(claim.owner.namespace)
        if team != own and (tree.takes_part(team) or tree.takes_part(own)):
            kept["in other teams, where priority counts for nothing"] += 1
        elif team == own and tree.takes_part(own) and not tree.preempts_within(own):
            kept["in its own team, which does not have preemptWithinTeam"] += 1
        elif is_guaranteed(ledger, claim):
            kept["labelled not preemptible"] += 1
        elif (host_state := ledger.host_state(claim.host)) and inside_commitment(
            host_state, claim, ledger.now
        ):
            kept["inside commitments"] += 1
        elif runtime.engine.listers.disruptions.refused([claim], Counter()):
            kept["protected by a PodDisruptionBudget"] += 1
    counts = "".join(f"; {why}: {count}" for why, count in kept.items())
    return f"Preemption would not make room. GPU pods of lower priority: {len(lower)}{counts}."


def queue_waiting_pods(runtime: Runtime) -> None:
    """Give a snapshot the queue that the leader has."""
    settings = runtime.settings.section("scheduling", SchedulingSettings)
    for pod in runtime.pods.items.values():
        if is_ours(pod, settings):
            with contextlib.suppress(InputError):
                runtime.cycle.submit(as_waiting(pod, settings, runtime.devices.reader))
    runtime.cycle.catch_up()


def forecast(runtime: Runtime, pod: Pod) -> Forecast:
    """It fills the runtime's ledger with the pods of its queue, so give it a snapshot, and only once."""
    cycle = runtime.cycle
    uid = pod.metadata.uid
    own, order = cycle.entry_of(uid), cycle.queue.in_order()
    found = Forecast(order.index(own) + 1 if own else 0, len(order))
    while outcome := cycle.step():
        match outcome:
            case Refused(waiting, why) if any(one.id == uid for one in waiting):
                found = found._replace(refusal=why)
            case Placed() | Started():
                for waiting_one, placement in outcome.members if isinstance(outcome, Started) else [outcome]:
                    if waiting_one.id == uid:
                        return found._replace(host=placement.host.name, refusal=None)
    own = cycle.entry_of(uid)
    return with_start(cycle, own, found) if own else found


def leaders_forecast(runtime: Runtime, pod: Pod) -> Steps[Forecast]:
    """Read from the live queue, which it does not change. The queue may move on at each `yield`."""
    cycle = runtime.cycle
    yield
    own = cycle.entry_of(pod.metadata.uid)
    if own is None:
        # Its gang lacks members, or an attempt to bind it has failed. Its condition says which.
        return Forecast(refusal=refusal(Reason.FILTERED, why_waiting(pod)[1]))
    order = cycle.queue.in_order()
    found = Forecast(order.index(own) + 1, len(order), refusal=cycle.queue.last_refusal(own.id))
    yield
    is_still_queued = cycle.queue.get(own.id) is own
    return with_start(cycle, own, found) if found.refusal and is_still_queued else found


def with_start(cycle: Cycle, work: Waiting, found: Forecast) -> Forecast:
    """`found` with the times at which there will be room, for work that is in the queue."""
    if work.id in cycle.nominations.by_work:
        return found
    equivalence_class = cycle.queue.equivalence_class(work.id)
    if equivalence_class in cycle.queue.unschedulable:
        found = found._replace(protected_until=cycle.queue.unschedulable[equivalence_class].protected_until)
    if work.id in cycle.backfill.by_work:
        _, kept = cycle.backfill.by_work[work.id]
        return found._replace(starts=kept.starts, reserved_on=tuple(sorted(kept.amounts)))
    reservation = cycle.outlook(work)
    return found._replace(starts=reservation.starts) if reservation else found
