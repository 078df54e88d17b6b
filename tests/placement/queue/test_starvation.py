import pytest

from tests.support.builders import node, pod


@pytest.mark.parametrize(
    ("small", "large"),
    [({"mib": 4000}, {"cards": 1}), ({"mib": 4000}, {"mib": 12000}), ({"cpu": 16}, {"cpu": 64})],
)
def test_a_stream_of_smaller_pods_does_not_starve_a_pod_of_any_size(floor, small, large):
    floor.add(node("a", allocatable={"cpu": "64"}))
    began, started_at = floor.ledger.now, {}
    for second in range(60):
        floor.ledger.advance(began + second)
        arrivals = [pod(f"s{second}", **small)] if second % 2 == 0 else []
        started = floor.run(*arrivals, *([pod("large", **large)] if second == 5 else []))
        started += floor.end(
            *(name for name, at in started_at.items() if at + 6 == second and name != "large")
        )
        started_at |= dict.fromkeys(started, second)

    assert started_at["large"] <= 5 + 30 + 6


def test_small_pods_that_wait_for_ever_leave_large_work_its_places(floor):
    floor.add(node("a", 8))
    floor.run(*(pod(f"stays{index}", mib=9000) for index in range(8)), pod("ends", mib=10))
    floor.run(*(pod(f"small{index}", mib=10000 + index) for index in range(6)), pod("large", cards=2))
    floor.end("ends")
    floor.run(after=30)

    assert sorted(floor.cycle.backfill.by_work) == ["large", "small0", "small1", "small2", "small3"]
