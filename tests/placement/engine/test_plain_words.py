import pytest

from moorage.api import hami
from moorage.placement.engine.plain_words import advice, asked_for
from moorage.placement.model.reasons import Reason
from moorage.placement.sources.pods import pod_request
from tests.support.builders import node, pod
from tests.support.fleet import typed_pod
from tests.support.promises import World, commitment


def request(**options):
    return pod_request(typed_pod(pod("p", **options)))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cards": 1}, "1 whole GPU"),
        ({"cards": 8, "cpu": "16", "memory": "64Gi"}, "8 whole GPUs, 16 CPUs and 64Gi of memory"),
        ({"mib": 4000, "cores": 25}, "4000 MiB and 25% of the cores of 1 GPU"),
        ({"cards": 2, "percent": 50}, "50% of the memory of each of 2 GPUs"),
        ({"cards": 1, "annotations": {hami.USE_MODELS: "H100"}}, "1 whole GPU (model h100)"),
        ({"cpu": "500m"}, "0.5 CPU"),
        ({}, "no GPU, CPU or memory"),
    ],
)
def test_a_request_is_told_in_words(options, words):
    assert asked_for(request(**options)) == words


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cards": 2}, "The GPUs that would suit it are taken"),
        ({"cards": 3}, "No node that it may use has that many GPUs"),
        ({"mib": 20000}, "No GPU that it allows is that large: ask for nvidia.com/gpumem: 16000 or less."),
        ({"cards": 1, "annotations": {hami.USE_MODELS: "H200"}}, "allows: choose from NVIDIA A10."),
        ({"cards": 1, "annotations": {hami.USE_CARDS: "GPU-typo"}}, "No node has a GPU with an id"),
        ({"cards": 1, "cpu": "9000"}, "that much CPU free"),
        ({"cards": 1, "nodeSelector": {"disk": "ssd"}}, "change its nodeSelector"),
    ],
)
def test_the_advice_is_about_the_nodes_that_came_closest_and_not_the_commonest(fleet, options, words):
    fleet.add(node("gpu", 2), *(node(f"cpu-{index}", 0) for index in range(3)))
    fleet.place(pod("running", cards=1))

    refusal = fleet.place(pod("p", **options))

    assert words in advice(fleet.ledger, request(**options), refusal)


def test_an_idle_booked_node_is_said_to_be_booked_and_not_short_of_cpu():
    world = World()
    world.add(node("a", 2))
    world.book(commitment("vision", 2))

    (group,) = world.explain(pod("p", cards=1, cpu="1"))

    assert [obstacle.reason for obstacle in group.obstacles] == [Reason.BOOKED]
    (group,) = world.explain(pod("p", cards=1, cpu="9000"))
    assert Reason.INSUFFICIENT_CPU in [obstacle.reason for obstacle in group.obstacles]


def test_every_node_of_a_large_fleet_is_explained_once(fleet):
    names = [f"n{index:03}" for index in range(300)]
    fleet.add(*(node(name, 1) for name in names))

    assert [group.nodes for group in fleet.explain(pod("p", cards=2))] == [names]


def test_waiting_alone_is_not_advised_for_a_share_that_is_larger_than_the_card(fleet):
    fleet.add(node("a", 1))
    fleet.place(pod("running", cards=1))

    (group,) = fleet.explain(pod("p", mib=20000))

    assert group.obstacles[0].fix.startswith("ask for nvidia.com/gpumem: 16000 or less, and wait")
