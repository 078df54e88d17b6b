import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.api.operators.gangs import GROUP_LABEL
from moorage.placement.model.reasons import Reason
from tests.support.builders import node, pod, stock_node
from tests.support.fleet import typed_pod
from tests.support.gangs import Floor, members
from tests.support.promises import World, commitment, stamp


def holder(floor, name, host, card, mib, priority=0, **options):
    manifest = pod(
        name, on=host, mib=mib, holding=f"GPU-{host}-{card},NVIDIA,{mib},0:;", priority=priority, **options
    )
    floor.add(typed_pod(manifest, uid=name))


def urgent(name="urgent", priority=1000, **options):
    return pod(name, priority=priority, **(options or {"cards": 1}))


def test_one_victim_frees_a_share_and_its_room_is_kept(floor):
    floor.add(node("a"))
    floor.run(pod("one", mib=8000), pod("two", mib=8000))

    assert floor.run(urgent(mib=8000), pod("rival", mib=8000)) == []
    (victim,) = floor.victims()
    assert floor.why("urgent") is Reason.PREEMPTING
    assert floor.end(victim) == ["urgent"]


def test_low_priority_counts_before_number(floor):
    floor.add(node("a"), node("b"))
    holder(floor, "one-big", "a", 0, 16000, priority=5)
    for index in range(4):
        holder(floor, f"small{index}", "b", 0, 4000)

    floor.run(urgent(mib=8000))

    assert [name[:5] for name in floor.victims()] == ["small", "small"]


def test_a_pod_on_several_cards_is_one_victim(floor):
    floor.add(stock_node("a", 8), node("b", 8))
    for host in "ab":
        there = {"nodeSelector": {"kubernetes.io/hostname": host}}
        floor.run(
            *(pod(f"{host}{i}", cards=1, **there) for i in range(4)), pod(f"{host}-wide", cards=4, **there)
        )

    floor.run(urgent("first", cards=4), urgent("second", cards=4))

    assert floor.victims() == {"a-wide", "b-wide"}


def test_nobody_is_evicted_when_it_would_not_help(floor):
    floor.add(node("a"), node("b", taints=[{"key": "no", "effect": "NoSchedule"}]))
    holder(floor, "peer", "a", 0, 10000, priority=1000)
    holder(floor, "low", "a", 0, 6000)
    holder(floor, "elsewhere", "b", 0, 16000)

    floor.run(urgent(mib=8000), urgent("polite", 2000, mib=4000, preemptionPolicy="Never"))
    assert floor.victims() == set()

    floor.end("polite")
    holder(floor, "peer", "a", 0, 8000, priority=1000)
    floor.run()
    assert floor.victims() == {"low"}


def test_a_pod_that_is_ending_is_waited_for_in_place_of_an_eviction(floor):
    floor.add(node("a"), node("b"))
    holder(floor, "low", "a", 0, 16000)
    ending = pod("ending", on="b", cards=1, holding="GPU-b-0,NVIDIA,16000,0:;", priority=2000)
    floor.add(typed_pod(ending, uid="ending", deletionTimestamp="2027-01-01T00:00:00Z"))

    floor.run(urgent())

    assert floor.victims() == {"ending"}


def test_two_pods_share_one_victim_where_it_frees_enough_for_both(floor):
    floor.add(node("a"), node("b"))
    floor.run(pod("one", cards=1), pod("two", cards=1))

    floor.run(urgent("first", mib=8000), urgent("second", mib=8000))

    (victim,) = floor.victims()
    assert sorted(floor.end(victim)) == ["first", "second"]


def test_a_more_urgent_pod_takes_over_a_nomination(floor):
    floor.add(node("a"))
    floor.run(pod("low", cards=1))
    floor.run(urgent("middle", 10))
    floor.run(urgent())

    assert floor.end("low") == ["urgent"]


def test_a_victim_s_port_counts_as_room(floor):
    floor.add(node("a", 2))
    port = [{"containerPort": 80, "hostPort": 80}]
    floor.run(pod("web", cards=1, ports=port), pod("other"))

    floor.run(urgent(cards=1, ports=port))

    assert floor.victims() == {"web"}


def test_a_disruption_budget_is_never_overrun_even_by_two_plans(floor):
    floor.add(node("a", 3))
    floor.run(
        *(pod(f"db{i}", cards=1, labels={"app": "db"}) for i in range(2)), pod("dear", cards=1, priority=5)
    )
    floor.protect({"app": "db"}, 1)

    floor.run(*(urgent(f"urgent{index}") for index in range(3)))
    assert sorted(name[:2] for name in floor.victims()) == ["db", "de"]

    floor.protect({"app": "db"}, 2)
    floor.run()
    assert len(floor.victims()) == 3


def test_a_gang_goes_whole_and_only_when_nothing_cheaper_will_do(floor):
    floor.add(*(node(name) for name in "abcd"))
    floor.gang("job", 3)
    gang = floor.run(*members("job", 3))
    floor.run(pod("single", cards=1))

    floor.run(urgent("first"))
    assert floor.victims() == {"single"}
    floor.run(urgent("second"), urgent("third"))
    assert floor.victims() == {"single", *gang}
    assert len(floor.end("single", *gang)) == 3


def test_a_gang_gives_up_its_elastic_members_singly(floor):
    floor.add(node("a", 3))
    floor.gang("job", 2)
    floor.run(*members("job", 3))

    floor.run(urgent())

    assert len(floor.victims()) == 1


def test_a_gang_with_one_protected_member_is_not_touched(floor):
    floor.add(node("a"), node("b"))
    floor.gang("job", 2)
    floor.run(*members("job", 1), *members("job", 1, first=1, labels={"app": "db"}))
    floor.protect({"app": "db"}, 0)

    floor.run(urgent())

    assert floor.victims() == set()


def test_a_gang_preempts_for_all_of_its_members_or_for_none(floor):
    floor.add(node("a", 2), node("b", 2))
    floor.run(*(pod(f"low{index}", cards=1) for index in range(3)), pod("peer", cards=1, priority=10))
    floor.gang("four", 4)
    floor.gang("three", 3)

    floor.run(*members("four", 4, priority=10))
    assert floor.victims() == set()
    floor.run(*members("three", 3, priority=10), pod("rival", cards=1))
    assert floor.end("low0", "low1") == []
    assert sorted(floor.end("low2")) == ["three-0", "three-1", "three-2"]


def test_an_owner_inside_its_commitment_is_never_a_victim():
    world = World()
    world.add(node("a", 2))
    world.book(commitment("own", 1, team="namespace/owner", lend=True))
    floor = Floor(world)
    floor.run(pod("inside", namespace="owner", cards=1), pod("outside", namespace="owner", cards=1))

    floor.run(urgent("first"), urgent("second"), urgent("own", namespace="owner", cards=1))

    assert floor.victims() == {"outside"}


def test_a_nomination_moves_when_its_node_goes(floor):
    floor.add(node("a"), node("b"))
    floor.run(pod("one", cards=1), pod("two", cards=1))
    floor.run(urgent())
    (first,) = floor.victims()

    floor.ledger.remove_host(floor.host(first))
    floor.run()

    assert floor.victims() == {"one", "two"} - {first}


@pytest.mark.slow
@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_the_victims_are_as_low_and_as_few_as_any_that_brute_force_finds(seed):
    chance, floor, cards = random.Random(seed), Floor(), {}
    floor.add(node("a", 3), node("b", 2))
    for host, card in [("a", 0), ("a", 1), ("a", 2), ("b", 0), ("b", 1)]:
        cuts = sorted(chance.sample(range(1, 16), chance.randrange(5)))
        sizes = [1000 * (high - low) for low, high in itertools.pairwise([0, *cuts, 16])]
        cards[host, card] = [
            (f"{host}{card}-{i}", mib, chance.choice((0, 1, 2, 9))) for i, mib in enumerate(sizes)
        ]
        for name, mib, priority in cards[host, card]:
            holder(floor, name, host, card, mib, priority)
    wanted = 1000 * chance.randint(1, 16)

    floor.run(urgent(priority=5, mib=wanted))

    costs = [
        (max(priority for _, _, priority in chosen), len(chosen))
        for holders in cards.values()
        for count in range(1, len(holders) + 1)
        for chosen in itertools.combinations(holders, count)
        if sum(mib for _, mib, _ in chosen) >= wanted and all(priority < 5 for _, _, priority in chosen)
    ]
    priorities = [floor.ledger.claim(victim).priority for victim in floor.victims()]
    assert ((max(priorities), len(priorities)) if priorities else None) == min(costs, default=None)
    assert floor.end(*floor.victims()) == (["urgent"] if costs else [])


def test_a_gang_becomes_a_victim_once_its_protected_member_on_another_node_has_ended(floor):
    floor.add(node("a"), node("b", model="NVIDIA T4"))
    floor.gang("job", 2)
    on_a, on_b = (
        pod(
            name,
            cards=1,
            nodeSelector={"kubernetes.io/hostname": name[-1]},
            labels={GROUP_LABEL: "job", "at": name},
        )
        for name in ("on-a", "on-b")
    )
    floor.run(on_a, on_b)
    floor.protect({"at": "on-b"}, 0)
    floor.run(pod("urgent", cards=1, priority=9, annotations={"nvidia.com/use-gputype": "A10"}))
    assert floor.victims() == set()

    floor.end("on-b")

    assert floor.victims() == {"on-a"}


def test_a_pod_that_is_well_past_its_grace_is_not_waited_for_and_still_holds_its_card(floor):
    floor.add(node("a"), node("b"))
    stuck = pod("stuck", cards=1, on="a", holding="GPU-a-0,NVIDIA,16000,100:;")
    floor.add(typed_pod(stuck, uid="stuck", deletionTimestamp=stamp(floor.ledger.now + 2)))
    floor.run(pod("low", cards=1))
    floor.run(pod("urgent", cards=1, priority=10))
    floor.run(after=31)
    assert floor.victims() == {"stuck"}

    floor.run(pod("other", cards=1), after=1)
    assert floor.victims() == {"low"}
    assert floor.end("low") == ["urgent"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("nodes", [[node("a", 2)], [node("a"), node("b")]], ids=["one node", "two"])
def test_of_equal_victims_the_one_goes_that_can_run_elsewhere(floor, nodes, order):
    floor.add(*nodes)
    for kind in ("DaemonSet", "ReplicaSet")[::order]:
        manifest = pod(kind, cards=1)
        manifest["metadata"]["ownerReferences"] = [
            {"apiVersion": "apps/v1", "kind": kind, "name": "x", "uid": "x"}
        ]
        floor.run(manifest)
    floor.run(pod("urgent", cards=1, priority=1))

    assert floor.victims() == {"ReplicaSet"}
