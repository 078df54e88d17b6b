"""Freed room wakes as much work as can use it, in the queue's order, and no less."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.placement.model.reasons import Reason
from moorage.placement.queue.backfill import BackfillOptions
from moorage.placement.queue.outcomes import Planning, Refused
from tests.support.builders import node, pod
from tests.support.gangs import Floor, members
from tests.support.randomised import HOSTNAME, NAMESPACES, REQUIRED, constraints, gpu_node, maybe, node_traits


def decisions(floor):
    return [outcome for outcome in iter(floor.step, None) if not isinstance(outcome, Planning)]


def avoiding(**labels):
    term = {"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": labels}}
    return {"affinity": {"podAntiAffinity": {REQUIRED: [term]}}}


def many_teams(_):
    return [pod(f"p{index}", cards=1, namespace=f"team-{index}") for index in range(60)]


def unique_labels(_):
    return [pod(f"p{index}", cards=1, labels={"index": str(index)}) for index in range(60)]


def many_gangs(floor):
    for index in range(30):
        floor.gang(f"g{index}", 2)
    return [*(member for index in range(30) for member in members(f"g{index}", 2)), pod("p0", cards=1)]


@pytest.mark.parametrize("waiting", [many_teams, unique_labels, many_gangs])
def test_one_freed_card_costs_at_most_two_decisions_however_much_waits(floor, waiting):
    floor.add(node("a", 2))
    floor.run(pod("old", cards=1), pod("other", cards=1))
    floor.run(*waiting(floor))

    floor.ledger.release("old")

    assert len(decisions(floor)) <= 2
    assert floor.started[2:] == ["p0"]


def test_freed_room_goes_to_the_team_that_is_furthest_below_its_share_by_then(floor):
    floor.add(node("a", 4))
    floor.run(*(pod(f"{team}-old{i}", cards=1, namespace=team) for team in "xy" for i in range(2)))
    floor.run(*(pod(f"{team}-{i}", cards=1, namespace=team) for team in "xy" for i in range(2)))

    assert floor.end("y-old0") == ["y-0"]
    assert floor.end("x-old0", "x-old1") == ["x-0", "x-1"]


def test_pods_that_differ_in_a_label_share_one_refusal_and_hear_it_once(floor):
    floor.add(node("a"))
    floor.run(pod("old", cards=1))
    floor.queue(*unique_labels(floor))
    (first,) = decisions(floor)

    floor.ledger.release("old")
    _, again = decisions(floor)

    assert (len(first.waiting), len(again.waiting)) == (60, 1)


def test_a_label_counts_from_when_another_pods_anti_affinity_reads_it(floor):
    floor.add(node("a", 2))
    floor.run(pod("old", cards=2))
    floor.run(*(pod(f"p{index}", cards=1, labels={"index": str(index)}) for index in range(2)))
    floor.run(pod("picky", **avoiding(index="0")))

    assert floor.end("old") == ["p1"]
    floor.cycle.refresh()
    floor.run()
    assert floor.why("p0") is Reason.POD_ANTI_AFFINITY
    assert floor.end("picky") == ["p0"]


def test_only_the_first_few_gangs_look_for_room_to_reserve_and_the_next_follows_when_one_starts():
    floor = Floor(backfill=BackfillOptions(30, 2))
    floor.add(*(node(f"n{index}", 2) for index in range(4)))
    floor.run(*(pod(f"old{index}", cards=2) for index in range(4)))
    for index in range(20):
        floor.gang(f"g{index}", 2)
        floor.queue(*members(f"g{index}", 2))
    floor.run(after=31)
    assert list(floor.cycle.backfill.by_work) == ["gang/default/g0", "gang/default/g1"]

    floor.ledger.advance(floor.ledger.now + 3600)
    assert sum(isinstance(outcome, Refused) for outcome in decisions(floor)) == 2

    assert floor.end("old0") == ["g0-0", "g0-1"]
    assert set(floor.cycle.backfill.by_work) == {"gang/default/g1", "gang/default/g2"}


def test_a_plan_that_needs_every_free_card_holds_up_only_pods_that_would_take_one(floor):
    floor.add(*(node(f"n{index}", 8, labels={"pool": "big"}) for index in range(12)), node("aside"))
    floor.gang("job", 96)
    floor.queue(*members("job", 96, nodeSelector={"pool": "big"}))
    while not floor.cycle.gangs.pod_set("gang/default/job") or floor.cycle.queue.first():
        floor.step()

    started = floor.run(pod("elsewhere", cards=1), pod("rival", cards=1))

    assert (started[0], floor.host("elsewhere")) == ("elsewhere", "aside")
    assert len(started) == 97
    assert "rival" not in started


def add_work(chance, floor, step):
    """Some pods that differ only in labels, which others' constraints may read."""
    options = constraints(chance) if chance.random() < 0.5 else {"namespace": chance.choice(list(NAMESPACES))}
    options |= chance.choice([{"cards": 1}, {"cards": 2}, {"mib": 7000}, {"cpu": 3}])
    options |= maybe(chance, 0.2, {"priority": 1}) | maybe(chance, 0.2, {"activeDeadlineSeconds": 9000})
    if chance.random() < 0.25:
        size = chance.choice([2, 3, 5])
        floor.gang(f"g{step}", size, options["namespace"], required_topology=chance.choice(["", "", "zone"]))
        # Whether members with constraints fit together depends on the order in which they are tried.
        plain = {
            key: options[key] for key in options.keys() & {"namespace", "cards", "mib", "cpu", "nodeSelector"}
        }
        # So it does for shares under a limit, since a share counts for more on a smaller card.
        if plain["namespace"] == "blue" and plain.pop("mib", None):
            plain["cards"] = 1
        floor.queue(*members(f"g{step}", size, **plain))
        return
    for index in range(chance.choice([1, 3])):
        labels = options.get("labels", {}) | {"job": chance.choice("123456")}
        floor.queue(pod(f"p{step}-{index}", **options | {"labels": labels}))


@pytest.mark.slow
@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_once_the_cycle_rests_no_fresh_decision_would_start_anything(seed):
    chance, floor = random.Random(seed), Floor(backfill=BackfillOptions(most=0))
    floor.fleet.engine.listers.namespace_labels.update(NAMESPACES)
    floor.team("blue", gpus=chance.choice([3, 100]))
    floor.add(*(gpu_node(chance, f"n{index}", **node_traits(chance)) for index in range(5)))
    for step in range(50):
        running = sorted(claim.id for claim in floor.ledger.claims.values() if claim.running)
        if running and chance.random() < 0.5:
            floor.ledger.release(chance.choice(running))
        else:
            add_work(chance, floor, step)
        floor.run()
        while floor.run(after=1) or floor.victims():
            floor.end(*floor.victims())

        floor.cycle.refresh()

        assert floor.run() == []


def test_a_limit_that_is_far_off_wakes_no_gang():
    floor = Floor()
    floor.team("default", gpus=1000)
    floor.add(node("a", 2))
    floor.run(pod("old", cards=1), pod("stays", cards=1))
    floor.run(*many_gangs(floor)[:-1])

    floor.ledger.release("old")

    assert decisions(floor) == []


def test_a_gang_at_its_teams_limit_starts_once_the_team_holds_less():
    floor = Floor()
    floor.team("default", gpus=2)
    floor.add(node("a", 2, labels={"pool": "a"}), node("b", 1, labels={"pool": "b"}))
    floor.run(pod("old", cards=1, nodeSelector={"pool": "b"}))
    floor.gang("g", 2)
    floor.run(*members("g", 2, nodeSelector={"pool": "a"}))
    assert "g-0" in floor.refusals

    floor.end("old")

    assert floor.host("g-0") == "a"


def test_the_end_of_a_gangs_member_wakes_no_preemptor_that_its_hosts_cannot_help():
    floor = Floor()
    floor.add(node("a", 2), node("b", 1))
    floor.gang("g", 2)
    floor.run(pod("low", cpu=1), *members("g", 3, priority=5))
    floor.run(*(pod(f"p{index}", cards=2, priority=5, namespace=f"t{index}") for index in range(50)))

    floor.ledger.release(next(f"g-{index}" for index in range(3) if floor.host(f"g-{index}") == "b"))

    assert decisions(floor) == []


def test_a_preemptor_that_its_teams_limit_held_back_preempts_once_the_team_holds_less():
    floor = Floor()
    floor.team("t", models=(("A10", 2),))
    floor.add(node("a", 2), node("x", 1), node("h", 2, model="NVIDIA H100"))
    floor.run(pod("top", cards=2, priority=100, nodeSelector={HOSTNAME: "h"}), pod("low", cards=2))
    floor.run(pod("mine", cards=1, priority=100, namespace="t"))
    floor.run(pod("urgent", cards=2, priority=10, namespace="t"))
    assert not floor.victims()

    floor.end("mine")

    assert set(floor.victims()) == {"low"}


@pytest.mark.slow
def test_much_work_is_woken_over_several_steps_and_still_in_order():
    floor = Floor()
    floor.add(node("a", 1))
    floor.run(pod("old", cards=1))
    floor.run(*(pod(f"p{index}", mib=1000 + index) for index in range(1100)))
    floor.run(pod("urgent", cards=1, priority=1, preemptionPolicy="Never"))

    floor.cycle.refresh()

    assert len(floor.cycle.queue.unschedulable) > 500
    told = decisions(floor)
    assert (len(told), told[0].waiting[0].id) == (1101, "urgent")
