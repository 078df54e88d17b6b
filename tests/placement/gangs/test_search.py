"""A gang that can fit is placed. The oracle here tries everything, and shares no code with placement."""

import itertools
import random
from typing import NamedTuple

import pytest

from moorage.placement.gangs import search
from moorage.placement.model.reasons import Reason
from tests.support.builders import node
from tests.support.gangs import Floor, members

HOST = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
CARD_MIB = 12


def term(key, app):
    return {"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}}


def test_workers_that_must_be_near_a_leader_with_no_card_start_with_it_and_can_preempt_with_it(floor):
    floor.add(node("cpu", 0), node("gpu", 4))
    near = {"affinity": {"podAffinity": {REQUIRED: [term(HOST, "leader")]}}}
    for name, priority in (("job", 0), ("urgent", 1)):
        floor.gang(name, 3)
        leader = members(name, 1, labels={"app": "leader"}, cards=None, priority=priority)
        floor.run(*members(name, 2, 1, cards=2, priority=priority, **near), *leader)

    assert floor.victims() == set(floor.started) == {"job-0", "job-1", "job-2"}
    assert len(floor.end(*floor.started)) == 3


def test_a_larger_member_does_not_take_the_only_node_of_a_pinned_one(floor):
    floor.add(node("a"), node("b"))
    floor.gang("job", 2)
    floor.run(*members("job", 1, cpu=8), *members("job", 1, 1, cpu=4, nodeSelector={HOST: "a"}))

    assert [floor.host(name) for name in ("job-0", "job-1")] == ["b", "a"]


def test_the_member_that_is_in_the_way_is_named(floor):
    floor.add(node("a", 2), node("b", 2))
    floor.gang("job", 3)
    apart = {"labels": {"app": "x"}, "affinity": {"podAntiAffinity": {REQUIRED: [term(HOST, "x")]}}}

    assert floor.run(*members("job", 3, **apart)) == []
    assert "not that much room for job-2: 0/2 nodes fit: 2 PodAntiAffinityConflict" in str(
        floor.refusals["job-0"]
    )


def test_a_search_that_reaches_its_bound_says_so_and_not_that_there_is_no_room(floor, monkeypatch):
    monkeypatch.setattr(search, "_TRIES_FOR_A_SMALL_GANG", 20)
    floor.add(*(node(f"n{at}", cpu=20 + at) for at in range(4)))
    floor.gang("job", 5)

    assert floor.run(*(members("job", 1, at, cpu=1 + at)[0] for at in range(5))) == []
    assert floor.why("job-0") is Reason.GANG_SEARCH_LIMIT
    assert "given up after 20 tries" in str(floor.refusals["job-0"])


def test_a_large_gang_that_wants_to_be_together_finds_the_zone_that_holds_it(floor):
    floor.add(
        *(
            node(f"{zone}{at}", labels={"zone": zone})
            for zone, size in (("a", 19), ("b", 20))
            for at in range(size)
        )
    )
    floor.gang("job", 20)
    together = {"labels": {"app": "x"}, "affinity": {"podAffinity": {REQUIRED: [term("zone", "x")]}}}

    assert {floor.host(name)[0] for name in floor.run(*members("job", 20, **together))} == {"b"}


class Machine(NamedTuple):
    name: str
    zone: str
    cpu: int
    cards: int

    def value(self, key):
        return self.name if key == HOST else self.zone


class Member(NamedTuple):
    app: str
    cpu: int
    cards: int
    mib: int
    pinned: tuple
    """This and the three rules are a label's key and a value or an app, or empty."""
    near: tuple
    apart: tuple
    spread: tuple

    def manifest(self, index):
        options = {"cpu": self.cpu, "cards": self.cards or None, "mib": self.mib if self.cards else None}
        options["nodeSelector"] = dict([self.pinned] if self.pinned else [])
        rules = {"podAffinity": self.near, "podAntiAffinity": self.apart}
        options["affinity"] = {field: {REQUIRED: [term(*rule)]} for field, rule in rules.items() if rule}
        even = {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "nodeAffinityPolicy": "Ignore"}
        options["topologySpreadConstraints"] = [term(*self.spread) | even] if self.spread else []
        return members("job", 1, index, {"app": self.app}, **options)[0]


def allows(machines, placed, member, machine, cards, one_zone):
    """Kubernetes' rules for one more pod. `placed` has a member, its machine and its cards for each pod."""
    here = [(other, its_cards) for other, where, its_cards in placed if where == machine]
    if member.cpu + sum(other.cpu for other, _ in here) > machine.cpu:
        return False
    if any(member.mib + sum(other.mib for other, its in here if card in its) > CARD_MIB for card in cards):
        return False
    if member.pinned and machine.value(member.pinned[0]) != member.pinned[1]:
        return False
    if one_zone and any(where.zone != machine.zone for _, where, _ in placed):
        return False

    def count(key, app, beside):
        return sum(other.app == app and where.value(key) == beside.value(key) for other, where, _ in placed)

    if member.near and not count(*member.near, machine):
        is_first = member.near[1] == member.app and all(other.app != member.app for other, _, _ in placed)
        if not is_first:
            return False
    if member.apart and count(*member.apart, machine):
        return False
    for other, where, _ in placed:
        if other.apart[1:] == (member.app,) and where.value(other.apart[0]) == machine.value(other.apart[0]):
            return False
    if member.spread:
        fewest = min(count(*member.spread, one) for one in machines)
        return count(*member.spread, machine) + (member.spread[1] == member.app) - fewest <= 1
    return True


def can_all_start(machines, gang, one_zone, choices):
    """In some order, each at one of its `choices`."""
    dead_ends = set()

    def extend(state):
        if len(state) == len(gang):
            return True
        if state in dead_ends:
            return False
        placed = [(gang[index], machine, cards) for index, machine, cards in state]
        for index in set(range(len(gang))) - {index for index, _, _ in state}:
            for machine, cards in choices(index):
                if allows(machines, placed, gang[index], machine, cards, one_zone) and extend(
                    state | {(index, machine, cards)}
                ):
                    return True
        dead_ends.add(state)
        return False

    return extend(frozenset())


def random_case(dice):
    machines = [
        Machine(f"n{at}", dice.choice("ab"), dice.choice((4, 6, 8)), dice.choice((0, 1, 2, 2)))
        for at in range(dice.randint(2, 3))
    ]

    def rule(chance):
        return (dice.choice((HOST, "zone")), dice.choice("xy")) if dice.random() < chance else ()

    def member():
        places = [("zone", dice.choice(machines).zone), (HOST, dice.choice(machines).name)]
        pinned = dice.choice(places) if dice.random() < 0.2 else ()
        size = (dice.randint(1, 4), dice.choice((0, 1, 1, 1, 2)), dice.choice((3, 4, 5, 6, 7, 12)))
        return Member(dice.choice("xy"), *size, pinned, rule(0.15), rule(0.12), rule(0.15))

    sorts = [member() for _ in range(dice.randint(2, 6))]
    return machines, [dice.choice(sorts) for _ in range(dice.randint(2, 6))], dice.random() < 0.15


def check(seed):
    """Returns whether the gang fits."""
    machines, gang, one_zone = random_case(random.Random(seed))
    floor = Floor()
    floor.add(
        *(node(one.name, one.cards, CARD_MIB, cpu=one.cpu, labels={"zone": one.zone}) for one in machines)
    )
    floor.gang("job", len(gang), required_topology="zone" * one_zone)
    started = floor.run(*(member.manifest(index) for index, member in enumerate(gang)))

    def anywhere(index):
        return [
            (one, cards)
            for one in machines
            for cards in itertools.combinations(range(one.cards), gang[index].cards)
        ]

    def where_it_went(index):
        claim = floor.ledger.claim(f"job-{index}")
        (machine,) = (one for one in machines if one.name == claim.host)
        return [(machine, tuple(int(card[-1]) for card in claim.amounts.cards))]

    assert bool(started) == can_all_start(machines, gang, one_zone, anywhere), (seed, floor.refusals)
    if started:
        assert can_all_start(machines, gang, one_zone, where_it_went), seed
    else:
        assert floor.why("job-0") is not Reason.GANG_SEARCH_LIMIT, seed
    return bool(started)


@pytest.mark.slow
def test_a_gang_of_mixed_members_is_placed_exactly_when_some_assignment_exists():
    fits = [check(seed) for seed in range(400)]

    assert 100 < sum(fits) < 300
