import pytest

from moorage.api.k8s.pods import PREEMPTIBLE
from moorage.ledger.allowances import MICRO
from moorage.placement.model.reasons import Reason
from moorage.placement.preemption.evictions import Grounds
from tests.support.builders import node, pod
from tests.support.gangs import members, owed, pods_of, team

FIXED = {PREEMPTIBLE: "false"}


def one_by_one(floor, manifests):
    """So that each has run a second less than the one before."""
    for manifest in manifests:
        assert floor.run(manifest, after=1) == [manifest["metadata"]["name"]]


def settle(floor):
    """End the victims until there are none. Returns them all."""
    evicted = []
    while victims := sorted(floor.victims()):
        evicted += victims
        floor.end(*victims)
    return evicted


def held(floor, name):
    return sum(floor.ledger.held_by(name).values()) / MICRO


def test_a_team_gets_its_quota_back_from_the_borrower_that_loses_least_and_its_room_is_kept(floor):
    floor.add(node("a", 4))
    floor.teams(owed("red", 2), owed("blue", 2))
    one_by_one(floor, pods_of("red", 4))

    assert floor.run(*pods_of("blue", 1)) == []
    assert floor.victims() == {"red3"}
    assert floor.cycle.nominations.by_work["blue0"].grounds is Grounds.QUOTA
    floor.queue(*pods_of("red", 1, 9, priority=1000, preemptionPolicy="Never"))
    assert floor.end("red3") == ["blue0"]


def test_idle_room_is_used_before_anybody_is_evicted(floor):
    floor.add(node("a", 4), node("b"))
    floor.teams(owed("red", 1), owed("blue", 4))
    floor.run(*pods_of("red", 4))

    assert floor.run(*pods_of("blue", 1)) == ["blue0"]


def test_lost_work_is_cards_times_seconds(floor):
    floor.add(node("a", 4), node("b", 1))
    floor.teams(owed("blue", 1))
    floor.run(pod("large", namespace="red", cards=4))
    floor.run(pod("small", namespace="red", cards=1))
    floor.run(*pods_of("blue", 1), after=3600)
    assert settle(floor) == ["small"]

    floor.end("blue0", "large")
    floor.run(pod("small", namespace="red", cards=1, nodeSelector={"kubernetes.io/hostname": "b"}))
    floor.run(pod("large", namespace="red", cards=4), after=86400)
    floor.run(*pods_of("blue", 1))
    assert settle(floor) == ["large"]


def test_a_team_s_least_urgent_borrower_goes_first_however_long_it_has_run(floor):
    floor.add(node("a", 2))
    floor.teams(owed("blue", 1))
    floor.run(pod("batch", namespace="red", cards=1))
    floor.run(pod("serving", namespace="red", cards=1, priority=100), after=86400)
    floor.run(*pods_of("blue", 1))

    assert floor.victims() == {"batch"}


def test_shares_of_a_card_count_as_fractions_and_are_reclaimed(floor):
    floor.add(node("a"))
    floor.teams(owed("red", 0.5), owed("blue", 0.5))
    one_by_one(floor, pods_of("red", 4, mib=4000))
    floor.run(*pods_of("blue", 3, mib=4000))

    assert settle(floor) == ["red2", "red3"]
    assert (held(floor, "red"), held(floor, "blue")) == (0.5, 0.5)


def test_a_quota_of_one_model_reclaims_only_that_model(floor):
    floor.add(node("h", 2, model="NVIDIA H100"), node("a", 2, model="NVIDIA A100"))
    floor.teams(owed("red", models={"A100": 2}, weight=1000), owed("blue", models={"H100": 1}, weight=0.001))
    floor.run(*pods_of("red", 4))
    floor.run(*pods_of("blue", 2))

    assert [floor.host(victim) for victim in floor.victims()] == ["h"]
    assert len(settle(floor)) == 1


def test_two_teams_owed_five_each_of_eleven_with_pods_of_two_leave_each_other_alone(floor):
    floor.add(node("a", 11))
    floor.teams(owed("red", 5), owed("blue", 5))
    floor.run(*pods_of("red", 3, cards=2))
    floor.run(*pods_of("blue", 3, cards=2))
    floor.run(after=600)

    assert (floor.victims(), held(floor, "red"), held(floor, "blue")) == (set(), 6, 4)


def test_nobody_is_evicted_for_a_pod_that_would_still_not_fit(floor):
    floor.add(node("a", 4), node("b", 4))
    floor.teams(owed("red", 2), owed("blue", 4), owed("green", 2))
    for index, host in enumerate("ab"):
        there = {"nodeSelector": {"kubernetes.io/hostname": host}}
        floor.run(*pods_of("green", 1, index, **there), *pods_of("red", 3, 3 * index, **there))
    floor.run(*pods_of("blue", 1, cards=4))

    assert floor.victims() == set()


def test_a_job_inside_the_quota_does_not_go_in_place_of_a_small_borrower(floor):
    floor.add(node("a", 4), node("b", 1))
    floor.teams(owed("red", 4), owed("blue", 1))
    one_by_one(floor, [*pods_of("red", 1, cards=4), *pods_of("red", 1, 1)])

    floor.run(*pods_of("blue", 1, nodeSelector={"kubernetes.io/hostname": "a"}))
    assert floor.victims() == set()


def test_a_gang_that_lies_partly_outside_the_quota_goes_whole_with_its_launcher(floor):
    floor.add(node("a", 2), node("b", 2))
    floor.teams(owed("red", 2), owed("blue", 2))
    floor.gang("job", 5, "red")
    floor.run(*members("job", 4, namespace="red"), *members("job", 1, 4, namespace="red", cards=None))
    floor.run(*pods_of("blue", 1))

    assert floor.victims() == {f"job-{index}" for index in range(5)}


def test_a_gang_shrinks_to_its_minimum_even_in_its_minimum_runtime_and_goes_whole_only_after(floor):
    floor.add(node("a", 4))
    floor.teams(owed("red", 0, minRuntime="10m"), owed("blue", 4))
    floor.gang("job", 3, "red")
    floor.run(*members("job", 4, namespace="red"))
    floor.run(*pods_of("blue", 2))
    assert len(settle(floor)) == 1

    floor.run(after=599)
    assert floor.victims() == set()
    floor.run(after=1)
    assert len(settle(floor)) == 3
    assert held(floor, "blue") == 2


def test_a_gang_reclaims_for_all_its_members_or_for_none(floor):
    floor.add(node("a", 2), node("b", 2))
    floor.teams(owed("red", 1), owed("blue", 4))
    floor.run(*pods_of("red", 4))
    floor.gang("large", 4, "blue")
    floor.run(*members("large", 4, namespace="blue"))
    assert floor.victims() == set()

    floor.end(*(f"large-{index}" for index in range(4)))
    floor.gang("job", 3, "blue")
    floor.run(*members("job", 3, namespace="blue"))
    assert len(settle(floor)) == 3
    assert held(floor, "blue") == 3


def test_a_disruption_budget_turns_the_reclaim_to_another_borrower(floor):
    floor.add(node("a", 2))
    floor.teams(owed("blue", 2))
    one_by_one(floor, [pod("old", cards=1), pod("young", cards=1, labels={"app": "db"})])
    floor.protect({"app": "db"}, 0)
    floor.run(*pods_of("blue", 2))

    assert settle(floor) == ["old"]


def test_what_is_left_is_divided_by_weight_down_the_tree_and_taken_back(floor):
    floor.add(node("a", 8), node("b", 4))
    floor.teams(
        team("research", weight=2),
        team("red", "red", parent="research"),
        team("blue", "blue", parent="research", weight=3),
        owed("green", 0),
    )
    for name in ("green", "red", "blue"):
        floor.run(*pods_of(name, 12))
        settle(floor)

    assert [held(floor, name) for name in ("research", "red", "blue", "green")] == [8, 2, 6, 4]


def test_past_use_gives_freed_cards_to_the_other_team_but_evicts_nobody(floor):
    floor.add(node("a", 4))
    floor.teams(owed("red", 0), owed("blue", 0))
    floor.run(*pods_of("red", 4), *pods_of("blue", 4))
    floor.ledger.teams.set_past_use("red", 4 * MICRO)
    floor.run(after=60)
    assert (floor.victims(), floor.cycle.queue.fair_shares.share("red")) == (set(), 0)

    assert floor.end("red0", "red1") == ["blue2", "blue3"]


def test_a_department_inside_its_quota_keeps_what_its_teams_lend_each_other(floor):
    floor.add(node("a", 4))
    floor.teams(team("research"), owed("red", 1, parent="research"), owed("blue", 3, parent="research"))
    floor.run(*pods_of("red", 4))
    floor.teams(owed("green", 1))

    floor.run(*pods_of("green", 1))
    assert floor.victims() == set()
    floor.run(*pods_of("blue", 1))
    assert len(floor.victims()) == 1


def test_a_parent_s_limit_holds_its_teams_together_and_an_owner_reclaims_under_it(floor):
    floor.add(node("a", 8))
    floor.teams(
        team("research", limit={"gpus": 4}),
        owed("red", 2, parent="research"),
        owed("blue", 2, parent="research"),
    )
    one_by_one(floor, pods_of("red", 4))
    floor.run(*pods_of("red", 1, 4))
    assert "team research, which is above red, is limited to 4 GPUs" in str(floor.refusals["red4"])

    floor.run(*pods_of("blue", 3))
    assert settle(floor) == ["red2", "red3"]
    assert (held(floor, "red"), held(floor, "blue")) == (2, 2)
    assert len(floor.end("red0")) == 1


def test_priority_neither_takes_another_team_s_cards_nor_jumps_its_work(floor):
    floor.add(node("a", 2))
    floor.teams(owed("red", 2), owed("blue", 0))
    floor.run(*pods_of("red", 3), *pods_of("blue", 1, priority=1000))
    assert floor.victims() == set()

    assert floor.end("red0") == ["red2"]


def test_teams_with_no_quota_and_no_parent_go_on_preempting_each_other_by_priority(floor):
    floor.add(node("a"))
    floor.teams(owed("green", 0))
    floor.run(*pods_of("red", 1))
    floor.run(*pods_of("blue", 1, priority=1000))

    assert floor.victims() == {"red0"}


@pytest.mark.parametrize(
    ("spec", "victims"),
    [
        ({"limit": {"gpus": 2}, "preemptWithinTeam": True}, ["red1"]),
        ({"limit": {"gpus": 2}, "quota": {"gpus": 2}}, ["red1"]),
        ({"limit": {"gpus": 2}, "quota": {"gpus": 2}, "preemptWithinTeam": False}, []),
        ({"limit": {"gpus": 2}}, []),
    ],
)
def test_urgent_work_displaces_its_team_s_own_at_the_limit_if_the_team_wants_that(floor, spec, victims):
    floor.add(node("a", 2), node("b", 4))
    floor.teams(team("red", "red", **spec))
    one_by_one(floor, pods_of("red", 2))
    floor.run(pod("urgent", namespace="red", cards=1, priority=1000))

    assert settle(floor) == victims
    assert ("urgent" in floor.started) == bool(victims)


@pytest.mark.parametrize("how", ["a node joins", "a pod ends"])
def test_urgent_work_at_the_limit_is_tried_again_when_it_has_somewhere_to_go(floor, how):
    there = {"cards": 1, "priority": 1000, "nodeSelector": {"kubernetes.io/hostname": "b"}}
    floor.add(node("a"))
    floor.teams(team("red", "red", limit={"gpus": 1}, preemptWithinTeam=True))
    floor.run(*pods_of("red", 1))
    if how == "a pod ends":
        floor.add(node("b"))
        floor.run(pod("other", **there))
    floor.run(pod("urgent", namespace="red", **there))
    assert not floor.victims()

    floor.add(node("b"))
    floor.end("other")

    assert settle(floor) == ["red0"]
    assert floor.host("urgent") == "b"


def test_at_the_limit_of_a_full_fleet_only_those_go_whose_room_is_needed(floor):
    floor.add(node("a", 2), node("b", 1))
    floor.teams(owed("red", 3, limit={"gpus": 3}))
    on = [{"nodeSelector": {"kubernetes.io/hostname": host}} for host in "aab"]
    one_by_one(floor, [manifest for index in range(3) for manifest in pods_of("red", 1, index, **on[index])])
    floor.run(pod("urgent", namespace="red", cards=2, priority=1000))

    assert settle(floor) == ["red0", "red1"]


def test_work_that_is_not_preemptible_starts_only_inside_the_quota_and_is_never_the_victim(floor):
    floor.add(node("a", 3))
    floor.teams(owed("red", 1), owed("blue", 2))
    one_by_one(floor, [*pods_of("red", 1), *pods_of("red", 1, 1, labels=FIXED)])
    assert floor.run(*pods_of("red", 1, 2, labels=FIXED), *pods_of("other", 1, labels=FIXED)) == []
    assert {floor.why("red2"), floor.why("other0")} == {Reason.TEAM_QUOTA}

    floor.run(*pods_of("blue", 2))
    assert settle(floor) == ["red0"]
    assert floor.end("red1") == ["red2"]


def test_a_label_that_was_added_later_protects_no_borrower(floor):
    floor.add(node("a", 2))
    floor.run(*pods_of("red", 2, labels=FIXED))
    floor.teams(owed("red", 1), owed("blue", 2))
    floor.run(*pods_of("blue", 2))

    assert len(settle(floor)) == 1


def test_a_pod_that_never_preempts_reclaims_nothing(floor):
    floor.add(node("a"))
    floor.teams(owed("blue", 1))
    floor.run(*pods_of("red", 1))
    floor.run(*pods_of("blue", 1, preemptionPolicy="Never"))

    assert floor.victims() == set()


def test_work_that_comes_to_be_inside_its_quota_reclaims_without_a_new_event_of_its_own(floor):
    floor.add(node("a", 1), node("b", 2))
    floor.teams(owed("red", 0, weight=1000), owed("blue", 2, weight=0.001))
    floor.run(*pods_of("red", 1, cards=2), *pods_of("blue", 1))
    floor.run(*pods_of("blue", 1, 1, cards=2))
    assert floor.victims() == set()

    floor.end("blue0")
    floor.run(after=1)
    assert floor.victims() == {"red0"}


def test_work_inside_its_quota_is_not_kept_off_the_room_that_a_borrower_has_reserved(floor):
    floor.add(node("a", 4))
    floor.teams(owed("red", 2), owed("blue", 2))
    floor.run(*pods_of("blue", 1))
    floor.run(*pods_of("red", 1, cards=4))
    floor.run(after=30)
    assert "red0" in floor.cycle.backfill.by_work

    assert floor.run(*pods_of("blue", 2, 1)) == ["blue1"]


@pytest.mark.parametrize(
    "mistake",
    [
        [team("red", "red", parent="gone")],
        [team("red", "red", parent="x"), team("x", parent="y"), team("y", parent="x")],
        [team("red", "red", parent="t0"), *(team(f"t{n}", parent=f"t{n + 1}") for n in range(7)), team("t7")],
        [team("red", "red"), team("child", parent="red")],
    ],
    ids=["missing", "cycle", "deep", "namespaces"],
)
def test_a_team_with_a_mistake_in_its_line_runs_on_and_loses_nothing_until_it_is_mended(floor, mistake):
    floor.add(node("a", 2))
    floor.teams(*mistake, owed("blue", 2))
    assert len(floor.run(*pods_of("red", 2))) == 2
    floor.run(*pods_of("blue", 2))
    assert floor.victims() == set()

    floor.teams(team("red", "red"), team("child"))
    floor.run()
    assert len(floor.victims()) == 2


def test_children_that_are_promised_too_much_take_no_more_than_their_parent_is_owed(floor):
    floor.add(node("a", 6))
    floor.teams(
        team("research", quota={"gpus": 2}, weight=0.001),
        owed("red", 2, parent="research"),
        owed("blue", 2, parent="research"),
    )
    floor.run(*pods_of("other", 6))
    floor.run(*pods_of("red", 2), *pods_of("blue", 2))

    assert len(settle(floor)) == 2


def test_when_the_fleet_shrinks_below_the_quotas_nobody_inside_one_is_evicted(floor):
    floor.add(node("a", 4), node("b", 4))
    floor.teams(owed("red", 4), owed("blue", 4))
    floor.run(*pods_of("red", 1, cards=4), *pods_of("blue", 1, cards=4))
    floor.ledger.remove_host(floor.host("blue0"))
    floor.end("blue0")
    floor.run(*pods_of("blue", 4, 1), after=60)

    assert floor.victims() == set()
