from collections import Counter

import pytest

from moorage.api.operators.closeness import KUEUE_UNCONSTRAINED, MIX_MODELS, TOPOLOGY_WAIT
from moorage.api.v1alpha1.defrag import Goal
from moorage.commitments.decisions.draft import RejectionError
from moorage.placement.model.requests import Models
from moorage.placement.preemption.defrag import Defrag
from moorage.placement.sources.pods import pod_request
from tests.support.builders import node, pod
from tests.support.fleet import typed_pod
from tests.support.gangs import Floor, members
from tests.support.promises import World, commitment, failing
from tests.support.workloads import INDEX, racks


def laid_out(floor, sizes, cards=1):
    floor.topology("block", "rack")
    # Nodes do not join in the network's order.
    floor.add(*sorted(racks(sizes, cards), key=lambda one: one["metadata"]["name"][::-1]))


def spanned(floor, names):
    return Counter(floor.host(name).rpartition(".")[0] for name in names)


def on(path):
    block, rack = path.split(".")
    return {"nodeSelector": {"block": block, "rack": rack}}


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (2, {"a.r3": 2}),
        (4, {"b.r1": 4}),
        (5, {"b.r1": 4, "b.r2": 1}),
        (7, {"a.r1": 3, "a.r2": 3, "a.r4": 1}),
        (10, {"a.r1": 3, "a.r2": 3, "a.r3": 2, "a.r4": 1, "b.r2": 1}),
    ],
)
def test_a_gang_takes_the_narrowest_domain_that_holds_it_and_the_fewest_racks_there(floor, size, expected):
    laid_out(floor, {"a.r1": 3, "a.r2": 3, "a.r3": 2, "a.r4": 1, "b.r1": 4, "b.r2": 1})
    floor.gang("job", size)

    assert spanned(floor, floor.run(*members("job", size))) == expected


def test_a_gang_s_own_preferences_and_its_spread_come_before_racks_that_nobody_asked_for(floor):
    laid_out(floor, {"a.r1": 4, "b.r1": 4})
    spread = {"topologyKey": "block", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    spread["labelSelector"] = {"matchLabels": {"app": "x"}}
    floor.gang("job", 4, preferred_topology="rack")
    floor.gang("free", 2, annotations={KUEUE_UNCONSTRAINED: "true"})

    started = floor.run(*members("job", 4, labels={"app": "x"}, topologySpreadConstraints=[spread]))

    assert spanned(floor, started) == {"a.r1": 2, "b.r1": 2}
    assert floor.cycle.gangs.get("default/free").terms.levels == ()


def test_ranks_follow_the_path_and_neighbours_share_a_node(floor):
    laid_out(floor, {"a.r1": 2, "a.r2": 2}, cards=3)
    floor.gang("job", 12)
    floor.run(*(members("job", 1, at, {INDEX: str(at)})[0] for at in reversed(range(12))))

    hosts = [floor.host(f"job-{at}") for at in range(12)]
    assert hosts == sorted(hosts)
    assert all(dict(floor.ledger.claim(f"job-{at}").pod_info.labels)[INDEX] == str(at) for at in range(12))


def test_a_node_without_the_label_is_not_used_and_the_message_names_the_level(floor):
    laid_out(floor, {"a.r1": 2})
    floor.add(node("bare", 8))
    floor.run(pod("old", cards=1, **on("a.r1")))
    floor.gang("job", 2, required_topology="rack")

    assert floor.run(*members("job", 2)) == []
    assert "in one rack, and there is not that much room: the roomiest rack has room for 1" in str(
        floor.refusals["job-0"]
    )


def test_a_replacement_waits_for_its_gang_s_rack_or_prefers_it(floor):
    laid_out(floor, {"a.r1": 2, "a.r2": 3, "b.r1": 1})
    floor.gang("must", 2, required_topology="rack")
    floor.gang("near", 2, preferred_topology="rack")
    floor.run(*members("must", 2), *members("near", 2))
    floor.end("must-0", "near-0")
    floor.run(pod("rival", cards=1, **on("a.r1")))

    assert spanned(floor, floor.run(*members("must", 1, 2), *members("near", 1, 2))) == {"a.r2": 1}
    assert "the rack that it runs in is too full" in str(floor.refusals["must-2"])


def test_small_pods_fill_one_rack_before_they_spoil_the_next(floor):
    laid_out(floor, {"a.r1": 3, "a.r2": 3, "b.r1": 3}, cards=2)

    assert sorted(spanned(floor, floor.run(*(pod(f"p{at}", cards=1) for at in range(8)))).values()) == [2, 6]


@pytest.mark.parametrize("level", ["required_topology", "preferred_topology"])
def test_victims_and_earmarks_are_all_in_one_rack(floor, level):
    laid_out(floor, {"a.r1": 2, "b.r1": 2, "b.r2": 2})
    floor.run(*(pod(f"p{at}", cards=1) for at in range(6)))
    for name in ("patient", "urgent"):
        floor.gang(name, 2, **{level: "rack"})
    floor.run(*members("patient", 2))
    floor.run(after=31)

    ((_, reservation),) = floor.cycle.backfill.by_work.values()
    assert len({host.rpartition(".")[0] for host in reservation.amounts}) == 1
    floor.run(*members("urgent", 2, priority=1))
    assert list(spanned(floor, floor.victims()).values()) == [2]


def test_equal_members_get_one_model_and_so_do_those_that_join_unless_the_gang_allows_a_mix(floor):
    floor.add(node("l4", 5, model="NVIDIA L4"), node("h100", 4, 80000, "NVIDIA H100"))
    floor.gang("wide", 6)
    floor.gang("job", 4)
    floor.gang("any", 4, annotations={MIX_MODELS: "true"})

    assert floor.run(*members("wide", 6)) == []
    assert MIX_MODELS in str(floor.refusals["wide-0"])
    assert len(set(map(floor.host, floor.run(*members("job", 9))))) == 1
    floor.end(*(f"job-{at}" for at in range(9)))
    assert set(map(floor.host, floor.run(*members("any", 9)))) == {"l4", "h100"}


def test_members_that_select_different_nodes_may_have_different_models(floor):
    floor.add(node("l4", 2, model="NVIDIA L4"), node("h100", 2, 80000, "NVIDIA H100"))
    floor.gang("job", 4)
    pinned = (
        members("job", 2, at, nodeSelector={"kubernetes.io/hostname": host})
        for at, host in ((0, "l4"), (2, "h100"))
    )

    assert len(floor.run(*(one for pair in pinned for one in pair))) == 4


def booked_racks(world, name):
    return Counter(slot.target_host.rpartition(".")[0] for slot in world.state.slots_of(name).values())


def test_a_booking_is_compact_and_its_team_s_gang_goes_into_its_rack():
    world = World()
    floor = Floor(world)
    laid_out(floor, dict.fromkeys(("a.r1", "a.r2", "b.r1", "b.r2"), 4), cards=8)
    world.run("old", "other", cards=1, **on("a.r1"))
    world.book(commitment("launch", 32, team="namespace/default"))
    floor.gang("job", 4, required_topology="rack")

    assert list(booked_racks(world, "launch").values()) == [4]
    assert spanned(floor, floor.run(*members("job", 4, cards=8))) == booked_racks(world, "launch")


def test_a_booking_that_requires_a_rack_is_refused_by_it_and_its_slots_move_only_inside_it():
    world = World()
    laid_out(Floor(world), {"a.r1": 3, "b.r1": 2})
    one_rack = {"topology": {"required": "rack"}}

    with pytest.raises(RejectionError, match="3 of 4 GPU can be promised for that window in one rack"):
        world.book(commitment("large", 4, **one_rack))
    world.book(commitment("pair", 2, **one_rack))
    assert booked_racks(world, "pair") == {"b.r1": 2}
    world.add(failing(next(racks({"b.r1": 1})), 0))
    world.keep("pair")
    assert world.short("pair")[0] == 1
    world.add(*list(racks({"b.r1": 3}))[2:])
    world.keep("pair")
    assert (world.short("pair")[0], booked_racks(world, "pair")) == (0, {"b.r1": 2})


def test_defrag_frees_the_cheapest_rack_and_spoils_no_idle_one(floor):
    laid_out(floor, {"a.r1": 2, "a.r2": 3, "b.r1": 2}, cards=2)
    floor.run(pod("lone", cards=2, **on("a.r1")), *(pod(name, cards=2, **on("a.r2")) for name in "xy"))
    request = pod_request(typed_pod(pod("lone", cards=2)))
    defrag = Defrag(
        floor.fleet.engine, floor.ledger, Goal.NODES, Models(), lambda _: request, levels=("block", "rack")
    )

    targets, obstacles = defrag.propose(2, 20)

    assert {(target.node, target.domain) for target in targets} == {("a.r1.0", "a/r1"), ("a.r1.1", "a/r1")}
    assert [(move.pod, move.to_node[:4]) for target in targets for move in target.moves] == [
        ("default/lone", "a.r2")
    ]
    assert (defrag.idle(), sum(obstacles.values())) == (1, 0)


@pytest.mark.parametrize(("ending", "expected"), [("in-a", {"a.r1": 2}), ("", {"a.r1": 1, "b.r1": 1})])
def test_a_patient_gang_waits_for_one_rack_and_then_takes_any_room(floor, ending, expected):
    laid_out(floor, {"a.r1": 2, "b.r1": 2})
    floor.run(pod("in-a", cards=1, **on("a.r1")), pod("in-b", cards=1, **on("b.r1")))
    floor.gang("job", 2, annotations={TOPOLOGY_WAIT: "1h"}, preferred_topology="rack")

    assert floor.run(*members("job", 2)) == floor.run(after=3590) == []
    assert floor.cycle.next_timer <= floor.ledger.now + 10
    assert spanned(floor, floor.end(ending) + floor.run(after=10)) == expected


def test_a_patient_gang_that_no_rack_could_hold_does_not_wait(floor):
    laid_out(floor, {"a.r1": 2, "b.r1": 2})
    floor.gang("job", 3, annotations={TOPOLOGY_WAIT: "1h"}, preferred_topology="rack")

    assert len(floor.run(*members("job", 3))) == 3


def test_mixing_models_is_not_advised_when_the_racks_are_full(floor):
    laid_out(floor, {"a.r1": 2})
    floor.run(*(pod(name, cards=1) for name in "xy"))
    floor.add(node("l4", model="NVIDIA L4"), node("h100", model="NVIDIA H100"))
    floor.gang("job", 2, required_topology="rack")
    floor.run(*members("job", 2))

    assert str(floor.refusals["job-0"]).endswith("the roomiest rack has room for 0")
