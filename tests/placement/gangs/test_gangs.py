import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.api.operators.gangs import ROLE
from moorage.ledger.amounts import Amounts
from moorage.placement.gangs.groups import Position
from moorage.placement.model.reasons import Reason
from moorage.placement.queue.backfill import BackfillOptions
from moorage.placement.queue.outcomes import Planning
from tests.support.builders import node, pod
from tests.support.gangs import Floor, members
from tests.support.promises import PREEMPTIBLE, World, commitment


def racked(floor, *sizes):
    """Racks r0, r1 and so on, with that many nodes of two cards."""
    for rack, size in enumerate(sizes):
        floor.add(*(node(f"r{rack}-{index}", 2, labels={"rack": f"r{rack}"}) for index in range(size)))


def racks(floor, names):
    return {floor.host(name).partition("-")[0] for name in names}


def test_a_gang_starts_once_its_minimum_has_arrived_and_not_before(floor):
    floor.add(node("a", 4))
    floor.gang("job", 3)

    assert floor.run(*members("job", 2)) == []
    assert floor.why("job-0") is Reason.GANG_INCOMPLETE
    assert len(floor.run(*members("job", 1, first=2))) == 3


def test_a_gang_with_no_room_for_all_holds_nothing_and_starts_when_there_is(floor):
    floor.add(node("a", 3))
    floor.gang("job", 3)
    floor.run(pod("old", cards=1))

    assert floor.run(*members("job", 3)) == []
    assert floor.why("job-2") is Reason.GANG_NO_ROOM
    assert floor.run(pod("small", cards=2)) == ["small"]
    assert floor.end("old") == []
    assert len(floor.end("small")) == 3


def test_a_gang_that_can_never_start_is_named_and_never_holds_room(floor):
    floor.add(node("a", 2))
    floor.gang("big", 3)
    floor.run(*members("big", 3), *members("lost", 1))

    assert floor.run(pod("plain", cards=2), after=3600) == ["plain"]
    assert (floor.why("big-0"), floor.why("lost-0")) == (Reason.GANG_TOO_LARGE, Reason.GANG_MISSING)
    assert not floor.cycle.backfill.by_work


@pytest.mark.parametrize(
    ("terms", "selector", "cause"),
    [
        ({}, {"rack": "none"}, "default/job-1 fits no node"),
        ({"minResources": {"nvidia.com/gpu": 500}}, {}, "more nvidia.com/gpu than the fleet has"),
    ],
)
def test_a_minimum_that_can_never_be_met_names_its_cause(floor, terms, selector, cause):
    racked(floor, 2)
    floor.gang("job", 2, **terms)

    assert floor.run(*members("job", 1), *members("job", 1, first=1, nodeSelector=selector), after=60) == []
    assert floor.why("job-0") is Reason.GANG_TOO_LARGE
    assert cause in str(floor.refusals["job-0"])


def test_members_above_the_minimum_are_elastic_and_those_that_ran_count(floor):
    floor.add(node("a", 3))
    floor.gang("job", 2)

    assert len(floor.run(*members("job", 5))) == 3
    floor.cycle.gangs.settle("default/job", "job-0", Position(), succeeded=True)
    floor.cycle.gangs.settle("default/job", "job-1", Position(), succeeded=True)
    assert floor.end("job-0") == ["job-3"]


def test_a_smaller_choice_of_members_is_found_when_the_oldest_do_not_fit(floor):
    floor.add(node("a", 2))
    floor.gang("job", 2)

    assert sorted(floor.run(*members("job", 1, cards=2), *members("job", 2, first=1))) == ["job-1", "job-2"]


def test_each_role_must_have_its_minimum(floor):
    floor.add(node("a", 2))
    floor.gang("job", 2, minTaskMember={"master": 1})

    assert floor.run(*members("job", 2, annotations={ROLE: "worker"})) == []
    assert "group master" in str(floor.refusals["job-0"])
    assert sorted(floor.run(*members("job", 1, first=2, annotations={ROLE: "master"}))) == ["job-0", "job-2"]


def test_members_see_each_other_s_anti_affinity(floor):
    floor.add(node("a", 4), node("b", 4))
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "x"}}}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    floor.gang("job", 3)

    assert floor.run(*members("job", 3, labels={"app": "x"}, affinity=apart)) == []
    floor.add(node("c", 4))
    assert {floor.host(name) for name in floor.run()} == {"a", "b", "c"}


def test_a_required_topology_takes_the_tightest_domain_and_binds_later_members_too(floor):
    racked(floor, 1, 3, 2)
    floor.gang("job", 3, required_topology="rack")
    floor.gang("wide", 7, required_topology="rack")

    assert racks(floor, started := floor.run(*members("job", 5), *members("wide", 7))) == {"r2"}
    assert len(started) == 4
    assert floor.why("wide-0") is Reason.GANG_TOO_LARGE


def test_a_preferred_topology_gives_way_when_no_domain_has_room(floor):
    racked(floor, 1, 2, 1)
    floor.gang("near", 3, preferred_topology="rack")
    floor.gang("wide", 5, preferred_topology="rack")

    assert racks(floor, floor.run(*members("near", 3))) == {"r1"}
    assert racks(floor, floor.run(*members("wide", 5))) == {"r0", "r1", "r2"}


def test_min_resources_beyond_the_members_own_must_be_free(floor):
    floor.add(node("a", 4))
    floor.run(pod("old", cards=1))
    floor.gang("job", 2, minResources={"nvidia.com/gpu": 4})

    assert floor.run(*members("job", 2)) == []
    assert "minResources" in str(floor.refusals["job-0"])
    assert len(floor.end("old")) == 2


def test_the_rest_of_a_half_bound_gang_goes_before_more_urgent_pods(floor):
    floor.add(node("a", 2), *members("job", 1, on="a", holding="GPU-a-0,NVIDIA,16000,0:;"))
    floor.gang("job", 2)

    urgent = pod("urgent", cards=1, priority=9, preemptionPolicy="Never")
    assert floor.run(urgent, *members("job", 1, first=1)) == ["job-1"]


def test_other_pods_are_placed_while_a_large_gang_is_planned(floor):
    floor.add(*(node(f"n{index}", 8) for index in range(80)))
    floor.gang("job", 256)
    floor.queue(*members("job", 256))

    assert floor.step() == Planning()
    started = floor.run(*(pod(f"p{index}", cards=1) for index in range(64)))

    assert len(started) == 320
    assert started[0] == "p0"
    assert all(a.excess(a.occupied(floor.ledger.now)) == Amounts() for a in floor.ledger.host_states())


def test_later_pods_do_not_take_the_cards_of_a_gang_that_needs_most_of_them(floor):
    floor.add(*(node(f"n{index}", 8) for index in range(16)))
    floor.gang("job", 128)

    started = floor.run(*members("job", 128), pod("card", cards=1), pod("cpu"))

    assert (started[0], len(started)) == ("cpu", 129)
    assert floor.why("card") is Reason.CARD_INSUFFICIENT_MEMORY


def test_a_gang_takes_its_team_s_slots_back_from_borrowers_all_at_once():
    world = World()
    world.add(node("a", 2), node("b", 2))
    world.book(commitment("launch", 4, team="namespace/default", lend=True))
    floor = Floor(world)
    guests = floor.run(*(pod(f"guest{i}", namespace="other", cards=1, labels=PREEMPTIBLE) for i in range(4)))
    floor.gang("job", 4)

    assert floor.run(*members("job", 4)) == []
    assert world.due() == sorted(guests)
    assert floor.end(*guests[:3]) == []
    assert floor.run(pod("late", namespace="other", cards=1, labels=PREEMPTIBLE)) == []
    assert sorted(floor.end(guests[3])) == [f"job-{index}" for index in range(4)]


def test_a_gang_that_has_waited_keeps_the_room_that_frees_up(floor):
    floor.add(node("a", 3))
    floor.gang("job", 3)
    floor.run(*(pod(f"old{index}", cards=1) for index in range(3)), *members("job", 3))
    floor.run(pod("next", cards=1), after=31)

    assert floor.end("old0") + floor.end("old1") == []
    assert floor.why("next") is Reason.KEPT
    assert len(floor.end("old2")) == 3


def test_only_work_that_ends_in_time_or_comes_first_may_use_earmarked_room(floor):
    def timed(name, seconds):
        return pod(name, cards=1, activeDeadlineSeconds=seconds, terminationGracePeriodSeconds=0)

    floor.add(node("a", 4))
    floor.gang("job", 4)
    floor.run(timed("old", 1000), *members("job", 4))
    floor.run(after=100)

    assert floor.cycle.backfill.by_work["gang/default/job"][1].starts == 2000
    later = (
        timed("long", 901),
        timed("short", 900),
        pod("endless", cards=1),
        pod("urgent", cards=1, priority=1),
    )
    assert sorted(floor.run(*later)) == ["short", "urgent"]


def test_earmarked_room_is_let_go_when_the_gang_is_deleted(floor):
    floor.add(node("a", 2))
    floor.gang("job", 2)
    floor.run(pod("old", cards=1), *members("job", 2))

    assert floor.run(pod("next", cards=1), after=31) == []
    assert floor.end("job-0") == ["next"]


def test_an_earmark_keeps_nothing_from_a_team_that_is_further_below_its_share(floor):
    floor.add(node("a", 3))
    floor.gang("job", 3)
    floor.run(pod("old", cards=1), *members("job", 3))

    assert floor.run(pod("own", cards=1), pod("poor", namespace="other", cards=1), after=31) == ["poor"]


def test_a_start_time_allows_for_a_booking_that_the_gang_would_run_into():
    world = World()
    world.add(node("a", 2))
    world.book(commitment("other", 2, start=600, end=5000))
    floor, timed = Floor(world), {"terminationGracePeriodSeconds": 0}
    floor.gang("job", 2)
    floor.run(pod("old", cards=1, activeDeadlineSeconds=500, **timed))
    floor.run(*members("job", 2, activeDeadlineSeconds=300, **timed))

    assert floor.cycle.outlook(floor.cycle.entry_of("job-0")).starts == 5000


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(0, 2**32))
def test_under_any_events_no_gang_starts_in_part_and_nothing_is_overbooked_and_all_work_starts_in_the_end(
    seed,
):
    chance, floor, sizes = random.Random(seed), Floor(backfill=BackfillOptions(5, 2)), {}
    racked(floor, 12, 10)
    for name in "ab":
        floor.team(name, weight=chance.choice((1, 3)), gpus=chance.choice((40, 100)))

    def end_something(victims):
        claim = floor.ledger.claims[chance.choice(sorted(victims))]
        gang = claim.pod_info.gang
        for name in list(floor.ledger.tally.gangs[gang] if gang else [claim.id]):
            floor.ledger.release(name)

    def running():
        return [claim.id for claim in floor.ledger.claims.values() if claim.running]

    def check():
        ledger = floor.ledger
        assert {key: len(ids) for key, ids in ledger.tally.gangs.items()}.items() <= sizes.items()
        for host_state in ledger.host_states():
            assert (
                host_state.excess(Amounts.sum(c.amounts for c in host_state.claims.values() if c.running))
                == Amounts()
            )
        assert all(
            ledger.tally.running.get(name, 0) <= ledger.teams.allowance(name).gpus * 1e6 for name in "ab"
        )

    for step in range(60):
        options = {"namespace": chance.choice("ab"), "priority": chance.choice((0, 0, 1, 2))}
        options |= chance.choice(({}, {"activeDeadlineSeconds": 100})) | chance.choice(
            ({"cards": 1}, {"mib": 6000})
        )
        if (dice := chance.random()) < 0.25:
            size = sizes[f"{options['namespace']}/g{step}"] = chance.choice((2, 5, 20, 36))
            floor.gang(
                f"g{step}", size, options["namespace"], required_topology="rack" * (size < 21 and dice < 0.1)
            )
            floor.queue(*members(f"g{step}", size, **options))
        elif dice < 0.65:
            floor.queue(pod(f"p{step}", **options))
        elif running():
            end_something(floor.victims() or running())
        floor.ledger.advance(floor.ledger.now + chance.choice((0, 3)))
        for _ in range(chance.randrange(4)):
            floor.step()
            check()
    while floor.run(after=2) or running():
        check()
        end_something(floor.victims() or running())

    assert len(floor.cycle) == 0
    assert (floor.ledger.claims, floor.cycle.backfill.by_work, floor.ledger.tally.held.by_holder) == (
        {},
        {},
        {},
    )
