"""The answer to Nova, and the hold that keeps its first host until the VM is there."""

import random
from typing import NamedTuple

from moorage.api.meta import moment
from moorage.api.v1alpha1.pipelines import Decision
from moorage.api.v1alpha1.reservations import Flight, ReservationSpec, SlotType, written_resources
from moorage.commitments.decisions.draft import Draft
from moorage.commitments.decisions.nova.cases import INTERNAL, Case, Intent, flight_name
from moorage.commitments.decisions.nova.ranking import rank_hosts
from moorage.commitments.decisions.nova.wire import Question
from moorage.commitments.state import CommitmentsState
from moorage.errors import MoorageError, some

_SHUFFLED = 3


class Answer(NamedTuple):
    hosts: list[str]
    holds: dict[str, ReservationSpec]
    decisions: dict[str, Decision]


def answer(state: CommitmentsState, question: Question, dice: random.Random) -> Answer:
    """Raises InputError for a bad request, and StepError if the pipeline is unknown or fails.

    Nova trusts an empty list, and on an error uses its own order. So not knowing its hosts is an error.
    """
    ledger, vm, offered, options = (
        state.ledger,
        question.vm(),
        question.offered(),
        question.checked_options(),
    )
    pipeline = question.pipeline_name()
    if offered and state.hypervisors.keys().isdisjoint(offered):
        raise MoorageError(f"there is no Hypervisor for any of the hosts {some(sorted(offered))}")
    ranked = rank_hosts(Draft(state), vm, pipeline, options, offered=offered)
    host_states = [a for row in ranked.order() if (a := ledger.at(row)).host.bare_name in offered]
    host_states = host_states[: options.max_candidates or None]
    if vm.intent is Intent.EVACUATE:
        # The VMs of a failed host all ask at once, and should not all be sent to one other.
        host_states[:_SHUFFLED] = dice.sample(host_states[:_SHUFFLED], len(host_states[:_SHUFFLED]))
    hosts = [host_state.host.bare_name for host_state in host_states]
    if not vm.id or options.skip_inflight or vm.intent in INTERNAL or vm.intent is Intent.REBUILD:
        return Answer(hosts, {}, {})
    case, name, target = Case.of(ranked.cycle_state), flight_name(vm.id), next(iter(hosts), "")
    known = state.slots[name].in_flight_reservation if name in state.slots else None
    is_on_its_way = known and not known.arrived_at and state.slots[name].target_host
    if vm.is_of_batch and vm.intent is Intent.CREATE and is_on_its_way and not vm.ignore_hosts:
        # After a batch, Nova asks about its last VM again, only to find hosts to fall back on.
        return Answer(hosts, {}, {})
    home = next(iter(state.hosts_listing(vm.id)), "")
    flight = Flight(
        vm.id,
        vm.flavor,
        vm.project,
        slot=case.best_slot(host_states[0])
        if host_states and not options.skip_committed_resource_tracking
        else "",
        host=(known and known.host) or home,
        arrived_at=(known and known.arrived_at) or (moment(state.now) if home else None),
    )
    hold = ReservationSpec(
        type=SlotType.IN_FLIGHT,
        availability_zone=vm.zone,
        resources=written_resources(case.amounts),
        end_time=moment(state.now + state.settings.nova.hold_seconds + 1),
        target_host=target,
        in_flight_reservation=flight,
    )
    return Answer(hosts, {name: hold}, {} if options.skip_history else {name: ranked.decision(target)})
