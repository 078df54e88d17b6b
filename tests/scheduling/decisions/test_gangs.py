import pytest

from moorage.scheduling.decisions.gangs import MemberCounts, group_status


@pytest.mark.parametrize(
    ("roll", "stuck"),
    [
        (MemberCounts(running=2, waiting=1), True),
        (MemberCounts(running=2), False),
        (MemberCounts(running=2, leaving=1, waiting=1), False),
        (MemberCounts(running=1, succeeded=2, waiting=1), False),
        (MemberCounts(waiting=3), False),
    ],
)
def test_only_a_gang_that_holds_room_while_it_is_short_is_rolled_back(roll, stuck):
    assert roll.is_stuck(3) is stuck


@pytest.mark.parametrize(
    ("roll", "before", "phases"),
    [
        (MemberCounts(waiting=2), "", ("Pending", "Inqueue")),
        (MemberCounts(starting=2), "Pending", ("Scheduling", "Running")),
        (MemberCounts(running=1, succeeded=1), "Scheduling", ("Running", "Running")),
        (MemberCounts(running=1), "Running", ("Running", "Running")),
        (MemberCounts(succeeded=2), "Running", ("Finished", "Completed")),
        (MemberCounts(failed=2), "Running", ("Failed", "Inqueue")),
    ],
)
def test_each_kind_of_group_gets_its_own_phases(roll, before, phases):
    assert tuple(group_status(roll, 2, before, volcano=v)["phase"] for v in (False, True)) == phases
