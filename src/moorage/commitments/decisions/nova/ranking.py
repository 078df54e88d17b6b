"""Runs a Nova pipeline over the Hypervisors."""

import math
from collections.abc import Mapping

import numpy as np

from moorage.api.operators.hypervisors import HYPERVISORS
from moorage.api.v1alpha1.flavors import FlavorGroup
from moorage.api.v1alpha1.pipelines import Domain
from moorage.api.v1alpha1.reservations import SlotType
from moorage.commitments.claims import hypervisor_host
from moorage.commitments.decisions.draft import Draft
from moorage.commitments.decisions.nova.cases import Case, Intent, Options, Vm
from moorage.commitments.state import CommitmentsState
from moorage.ledger.host_state import HostState
from moorage.placement.framework.ranking import Ranked, rank
from moorage.placement.model.requests import Request


def rank_hosts(
    draft: Draft,
    vm: Vm,
    pipeline_name: str,
    options: Options,
    *,
    offered: Mapping[str, float] | None = None,
    amounts: dict[str, int] | None = None,
) -> Ranked:
    """`offered` are the hosts to choose from, with their weights so far. Raises StepError."""
    state, view = draft.state, draft.view
    pipeline = state.engine.named(pipeline_name, Domain.NOVA)
    if amounts is None:
        amounts = vm.flavor.amounts
    request = Request(tuple(sorted(amounts.items())), host_kind=HYPERVISORS.name)
    cycle_state = state.engine.cycle_state(view, request, Case(state, vm, options, amounts, draft.changed))
    if offered is None or pipeline.ignore_preselection:
        return rank(cycle_state, pipeline)
    among, start = cycle_state.everywhere(False), np.zeros(len(cycle_state.generations))
    for name, weight in offered.items():
        if host_state := view.host_state(hypervisor_host(name)):
            # With no weighers to add to them, the weights need no common scale.
            among[host_state.row], start[host_state.row] = (
                True,
                math.tanh(weight) if pipeline.weighers else weight,
            )
    return rank(cycle_state, pipeline, among, start)


def group_hosts(state: CommitmentsState, group: FlavorGroup, zone: str) -> list[HostState]:
    """The hosts that could run the group's smallest flavor if they were empty."""
    vm = Vm(group.flavors[-1], zone=zone, intent=Intent.PROBE)
    options = Options(assume_empty_hosts=True, ignored_reservation_types=tuple(SlotType))
    ranked = rank_hosts(Draft(state), vm, state.settings.vm_pipeline(group.name), options)
    return [state.ledger.at(row) for row in ranked.allowed.nonzero()[0].tolist()]
