"""What placement does about faults: room for a gang's replacement, and nodes that failed lately."""

import random

import pytest
from msgspec.structs import replace

from moorage.api.meta import moment
from moorage.api.v1alpha1.faults import LAST_FAILURE
from moorage.placement.gangs.replacements import Loss
from moorage.placement.model.reasons import Reason
from moorage.scheduling.decisions.intake import as_waiting
from moorage.scheduling.settings import SchedulingSettings
from tests.support.builders import node, pod
from tests.support.fleet import typed_pod
from tests.support.gangs import members

DAY = 86400


def rack(name, size, cards=1):
    return [node(f"{name}{index}", cards, labels={"rack": name}) for index in range(size)]


def fail(floor, name, gang="job", size=2):
    """The member's node loses its cards, and room is kept for 100 s."""
    host = floor.ledger.host_state(floor.host(name)).host
    floor.ledger.put_host(replace(host, cards=tuple(replace(card, healthy=False) for card in host.cards)))
    leaving = as_waiting(typed_pod(members(gang, 1)[0], uid=name), SchedulingSettings())
    floor.cycle.replacements.expect(f"default/{gang}", Loss(size, (leaving,), floor.ledger.now + 100))


@pytest.fixture
def running(floor):
    """A gang of two in the rack r, which has one node to spare."""
    floor.add(*rack("r", 3))
    floor.gang("job", 2, required_topology="rack")
    floor.run(*members("job", 2))
    return floor


def test_the_spare_node_in_its_rack_is_kept_for_the_replacement_and_no_other_is(running):
    running.add(*rack("s", 1))
    fail(running, "job-0")

    assert running.run(pod("first", cards=1), pod("second", cards=1)) == ["first"]
    assert running.host("first") == "s0"
    assert Reason.KEPT in running.refusals["second"].reasons
    assert running.end("job-0") == []
    assert running.run(*members("job", 1, first=2)) == ["job-2"]
    assert not running.cycle.backfill.has_any


def test_a_replacement_may_come_while_the_member_is_still_there(running):
    running.add(*rack("r", 4)[3:])
    fail(running, "job-0")

    assert running.run(pod("first", cards=1), *members("job", 1, first=2), pod("second", cards=1)) == [
        "first",
        "job-2",
    ]


def test_room_that_is_freed_in_a_full_rack_goes_to_the_replacement_before_the_queue(running):
    running.run(pod("old", cards=1), pod("queued", cards=1))
    fail(running, "job-0")

    assert running.end("job-0") == running.end("old") == []
    assert running.run(*members("job", 1, first=2)) == ["job-2"]


def test_kept_room_goes_back_to_the_queue_if_no_replacement_comes(running):
    fail(running, "job-0")
    running.run(pod("queued", cards=1))
    running.end("job-0")

    assert running.cycle.next_timer <= running.ledger.now + 100
    assert running.run(after=99) == []
    assert running.run(after=1) == ["queued"]


def test_other_room_is_found_when_the_kept_node_fails_too(running):
    fail(running, "job-0")
    running.run()
    (kept,) = running.cycle.backfill.reservations[0].amounts
    running.add(*rack("r", 4)[3:])
    running.ledger.remove_host(kept)

    assert running.run(pod("queued", cards=1)) == []


def test_a_gang_that_restarts_whole_gets_its_room_back_although_an_older_one_waits_for_it(running):
    running.gang("rival", 2)
    running.run(*members("rival", 2))
    running.run(after=60)
    fail(running, "job-0")

    assert running.end("job-0") == running.end("job-1") == []
    assert running.run(*members("job", 2, first=2), after=40) == ["job-2", "job-3"]


def test_more_urgent_work_takes_the_room_only_of_a_gang_that_has_stopped_whole(running):
    fail(running, "job-0")

    assert running.run(pod("urgent", cards=1, priority=9, preemptionPolicy="Never")) == []
    assert running.end("job-0", "job-1") == ["urgent"]


def test_two_gangs_are_kept_different_room(running):
    running.add(*rack("s", 2))
    running.gang("solo", 1)
    running.run(*members("solo", 1, nodeSelector={"rack": "s"}))
    fail(running, "job-0")
    fail(running, "solo-0", "solo", 1)

    assert running.run(pod("queued", cards=1)) == running.end("job-0", "solo-0") == []
    assert running.run(*members("solo", 1, first=1)) == ["solo-1"]
    assert running.run(*members("job", 1, first=2)) == ["job-2"]


def failed(floor, name, days_ago, **options):
    when = f"{moment(floor.ledger.now - days_ago * DAY):%Y-%m-%dT%H:%M:%SZ}"
    return node(name, 8, annotations={LAST_FAILURE: when}, **options)


@pytest.mark.parametrize(
    ("cards", "days_ago", "others", "uses_it"),
    [(8, 1, 2, False), (8, 8, 2, True), (8, 1, 1, True), (4, 1, 2, True)],
    ids=["lately", "long ago", "no other room", "a small gang"],
)
def test_a_large_gang_avoids_a_node_that_failed_lately(floor, cards, days_ago, others, uses_it):
    floor.add(failed(floor, "a", days_ago), *(node(f"b{index}", 8) for index in range(others)))
    floor.gang("job", 2)

    started = floor.run(*members("job", 2, cards=cards))

    assert len(started) == 2
    assert ("a" in map(floor.host, started)) == uses_it


def test_it_takes_a_roomier_rack_to_avoid_one(floor):
    floor.add(failed(floor, "a", 1, labels={"rack": "r"}), *rack("r", 1, 8), *rack("s", 3, 8))
    floor.gang("job", 2, required_topology="rack")

    assert [floor.host(name)[0] for name in floor.run(*members("job", 2, cards=8))] == ["s", "s"]


@pytest.mark.parametrize("text", ["", "yesterday", "0001-01-01T00:00:00", "2026-13-01T00:00:00Z"])
def test_a_time_of_failure_that_cannot_be_read_costs_the_node_nothing(floor, text):
    floor.add(node("a", 16, annotations={LAST_FAILURE: text}))
    floor.gang("job", 2)

    assert len(floor.run(*members("job", 2, cards=8))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_under_any_losses_kept_room_strands_no_pod_and_is_all_given_back(floor, seed):
    dice = random.Random(seed)
    floor.add(*rack("r", 4, 2), *rack("s", 4, 2))
    for gang in "xy":
        floor.gang(gang, 3, required_topology="rack")
        floor.run(*members(gang, 3))
    for serial in range(3, 43):
        name = dice.choice(sorted(floor.ledger.claims))
        gang = name.partition("-")[0]
        if gang in "xy":
            leaving = as_waiting(typed_pod(members(gang, 1)[0], uid=name), SchedulingSettings())
            floor.cycle.replacements.expect(f"default/{gang}", Loss(3, (leaving,), floor.ledger.now + 100))
        floor.end(name)
        arrivals = [pod(f"p-{serial}", cards=dice.choice((1, 2))), *members(dice.choice("xy"), 1, serial)]
        floor.run(*arrivals, after=dice.choice((0, 10, 60)))
        floor.cycle.retry()
        assert floor.run() == []

    floor.run(after=100)
    assert not floor.cycle.backfill.by_gang
