"""Commitments on a fleet with quotas."""

import pytest

from moorage.commitments.decisions.draft import RejectionError
from moorage.ledger.allowances import Allowance, GpuQuota
from moorage.ledger.claims import Preemptibility
from tests.support.builders import node, stock_node
from tests.support.promises import HOUR, PREEMPTIBLE, commitment

both_plugins = pytest.mark.parametrize("make", [node, stock_node])
WEEK = 7 * 24 * HOUR


def owe(world, **quotas):
    for team, gpus in quotas.items():
        world.ledger.teams.put(team, [team], Allowance(quota=GpuQuota.written(gpus, {})))


def fill(world, team, count):
    for index in range(count):
        world.ledger.advance(world.ledger.now + 1)
        assert world.run(f"p{index}", team, cards=1)


@both_plugins
def test_a_team_books_out_of_its_quota_on_a_full_fleet_and_only_borrowers_leave_when_it_starts(world, make):
    world.add(make("a", 4))
    owe(world, red=2, blue=2)
    fill(world, "red", 4)

    with pytest.raises(RejectionError):
        world.book(commitment("more", 3, "blue", start=WEEK, end=2 * WEEK))
    assert world.book(commitment("x", 2, "blue", start=WEEK, end=2 * WEEK)) == [("a", 2)]
    assert (world.short("x")[0], world.due()) == (0, [])
    world.settle(WEEK)
    assert world.evicted == ["red/p2", "red/p3"]


def test_bookings_that_overlap_share_the_quota_and_a_team_with_none_books_only_free_cards(world):
    world.add(node("a", 4))
    owe(world, blue=2)
    fill(world, "red", 4)
    world.book(commitment("first", 2, "blue", start=HOUR, end=3 * HOUR))

    for refused in (
        commitment("y", 1, "blue", start=2 * HOUR, end=4 * HOUR),
        commitment("green", 1, start=HOUR),
    ):
        with pytest.raises(RejectionError):
            world.book(refused)
    assert world.book(commitment("later", 2, "blue", start=3 * HOUR, end=4 * HOUR))


def test_idle_booked_cards_count_towards_the_quota(world):
    world.add(node("a", 2, model="NVIDIA H100"), node("b", 2))
    owe(world, red=2, blue=2)
    world.book(commitment("x", 2, "red", gpus={"model": "H100"}))
    for name in ("p0", "p1"):
        assert world.run(name, "red", cards=1, nodeSelector={"kubernetes.io/hostname": "b"})

    world.run("owner", "blue", cards=1)
    assert len(world.cycle.nominations.doomed()) == 1


@both_plugins
def test_work_above_its_quota_borrows_lent_cards_with_no_label_and_work_inside_it_does_not(world, make):
    world.add(make("a", 2))
    owe(world, red=0, green=1)
    world.book(commitment("blue", 2, lend=True))

    assert not world.run("safe", "green", cards=1)
    assert world.run("borrower", "red", cards=1).preemptibility is Preemptibility.EVICTABLE
    world.run("owner", "blue", cards=2)
    assert world.due() == ["red/borrower"]


@both_plugins
def test_the_owner_of_a_lent_slot_takes_an_idle_card_before_it_evicts(world, make):
    world.add(make("a", 2))
    world.book(commitment("blue", 2, lend=True))
    world.run("borrower", "red", cards=2, labels=PREEMPTIBLE)
    world.add(make("b"))

    assert world.run("first", "blue", cards=1).host == "b"
    assert not world.run("second", "blue", cards=1)
    assert world.due() == ["red/borrower"]
