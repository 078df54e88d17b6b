"""The kernel's bounds, against the exact search on every host."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.placement.model.pausable import finish
from moorage.placement.model.reserved_room import NOTHING_RESERVED, ReservedRoom
from moorage.placement.preemption import victim_search
from moorage.placement.preemption.cost_bounds import CostBounds
from moorage.placement.preemption.endings import Endings
from moorage.placement.preemption.evictions import EvictionContext
from moorage.placement.preemption.host_victims import cheapest_on
from moorage.placement.preemption.priority import Preemption
from moorage.placement.queue.backfill import BackfillOptions
from moorage.placement.sources.pods import pod_request
from tests.support.builders import node, pod
from tests.support.fleet import typed_pod
from tests.support.gangs import Floor, members
from tests.support.randomised import gpu_node, gpu_pod, maybe


def add_work(chance, floor, name):
    options = {"priority": chance.randrange(3)}
    options |= maybe(chance, 0.3, {"activeDeadlineSeconds": chance.choice([500, 900])})
    if chance.random() < 0.2:
        floor.gang(name, chance.choice([2, 3]))
        floor.run(*members(name, 3, cpu=1, **options), after=10)
    else:
        floor.run(gpu_pod(chance, name, **options), after=10)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(0, 2**32))
def test_no_host_costs_less_than_its_bound_and_none_that_could_help_is_screened_out(seed):
    chance, floor = random.Random(seed), Floor(backfill=BackfillOptions(5, 2))
    ledger, engine = floor.ledger, floor.fleet.engine
    floor.add(*(gpu_node(chance, f"n{index}") for index in range(5)))
    bounds = CostBounds(ledger, engine.listers.packer)
    requests = [pod_request(typed_pod(gpu_pod(chance, "asker"))) for _ in range(6)]
    for step in range(40):
        add_work(chance, floor, f"w{step}")
        if floor.started and chance.random() < 0.2:
            floor.end(chance.choice(floor.started))
        doomed = floor.cycle.nominations.doomed()
        context = EvictionContext(ledger, engine.listers.disruptions, doomed, lambda _: 2)
        preemption = Preemption(context, chance.randrange(4))
        rule, request = chance.choice([preemption, Endings([])]), chance.choice(requests)
        kept = tuple(reservation for _, reservation in floor.cycle.backfill.by_work.values())
        cycle_state = engine.cycle_state(
            ledger, request, reserved=chance.choice([NOTHING_RESERVED, ReservedRoom(kept)])
        )

        finish(bounds.catch_up(ledger, request, rule))
        least, _ = bounds.of(cycle_state, rule)

        for host_state in ledger.host_states():
            if exact := cheapest_on(cycle_state, host_state, rule):
                assert least.prices[host_state.row] < math.inf
                assert (least.levels[host_state.row], least.prices[host_state.row]) <= exact[:2]


def test_a_preemptor_looks_exactly_at_one_host_of_many_and_finds_the_cheapest(floor, monkeypatch):
    floor.add(*(node(f"n{index}", 2) for index in range(40)))
    floor.gang("job", 78)
    floor.run(*members("job", 78))
    floor.run(pod("lone", cards=2))
    looked_at = []

    def counted(cycle_state, host_state, rule):
        looked_at.append(host_state.host.name)
        return cheapest_on(cycle_state, host_state, rule)

    monkeypatch.setattr(victim_search, "cheapest_on", counted)
    floor.run(pod("urgent", cards=1, priority=9))

    assert floor.victims() == {"lone"}
    assert looked_at == [floor.host("lone")]
