"""What a user with rights in one namespace is told, and what that costs in writes."""

import asyncio
import json

import msgspec
import pytest

from moorage import clock
from moorage.api import hami
from moorage.api.v1alpha1.queries import QUERIES
from moorage.errors import InputError, MoorageError
from moorage.kube.queries import NoAnswerError, ask
from moorage.runtime.audience import Audience
from moorage.runtime.explanations import Explanation
from moorage.scheduling.controllers.pod_status import REWORDED_A_SECOND
from moorage.scheduling.reports.queue_view import QueueView
from tests.simulation.staging import kai_gang, pod, staged
from tests.simulation.store import PODS
from tests.support.builders import node
from tests.support.gangs import owed, team
from tests.support.promises import commitment, custom

pytestmark = pytest.mark.slow

SECRET = "zanzibar"


async def with_teams(stage, *manifests):
    for name in ("vision", SECRET):
        await stage.world.cluster.namespace(name)
    await stage.world.cluster.create_many(manifests)
    return await stage.start()


def asking(stage, topic, shape=object, namespace="vision", **arguments):
    return ask(stage.world.cluster.client, namespace, topic, arguments, shape)


def explain(stage, wanted):
    arguments = {"pod": wanted, "namespace": "vision"}
    return ask(stage.world.cluster.client, "vision", "explain", arguments, Explanation)


def writes_in(stage, namespace):
    """Every version of every object that is written there from now on."""
    written = []

    def note(write):
        if write.new and write.new["metadata"].get("namespace") == namespace:
            written.append(write.new)

    stage.world.store.listeners.append(note)
    return written


@staged
async def test_the_queue_gives_places_reasons_start_times_and_the_teams_figures(stage):
    running = pod("running", namespace=SECRET, cards=4, activeDeadlineSeconds=3600)
    await with_teams(stage, node("a", 4), owed(SECRET, 4), owed("vision", 0), running)
    await stage.bound("running", SECRET)
    await stage.create(pod("first", namespace="vision", cards=2))
    await asyncio.sleep(2)
    gang = kai_gang("train", 3, namespace="vision")
    gang[0]["metadata"]["namespace"] = "vision"
    await stage.create(*gang, pod("theirs", namespace=SECRET, cards=1, urgent=False))
    await asyncio.sleep(40)

    view = await asking(stage, "queue", QueueView)

    rows = {row.name: row for row in view.rows}
    assert [(row.name, row.pods, row.asked) for row in view.rows] == [
        ("first", 1, "2 whole GPUs"),
        ("train", 3, "1 whole GPU"),
    ]
    assert rows["first"].position < rows["train"].position <= view.fleet_waiting == 3
    assert rows["first"].why.startswith("The GPUs that would suit it are taken")
    assert rows["first"].room_is_kept
    assert 3500 < rows["first"].start.timestamp() - clock.now() < 3700
    assert (view.team.name, view.team.quota, view.team.held, view.fleet_gpus) == ("vision", "0", 0, 4)
    assert SECRET not in msgspec.json.encode(view).decode()
    everything = await asking(stage, "queue", QueueView, "moorage-system")
    assert sorted(row.name for row in everything.rows) == ["first", "theirs", "train"]
    explained = await explain(stage, "pod/first")
    assert (explained.position, explained.start) == (rows["first"].position, rows["first"].start)
    assert await stage.world.cluster.client.list(QUERIES) == []


@staged
async def test_neither_side_of_a_reclaim_learns_the_other_s_names(stage):
    borrower = pod("borrower", namespace=SECRET, cards=1, stops_in=20)
    await with_teams(stage, node("a", 1), owed(SECRET, 0), owed("vision", 1), borrower)
    await stage.bound("borrower", SECRET)
    ours = writes_in(stage, "vision")
    theirs = writes_in(stage, SECRET)

    await stage.create(pod("owner", namespace="vision", cards=1))
    condition = await stage.waiting("owner", "vision")
    await explain(stage, "owner")
    await asking(stage, "queue")
    await stage.bound("owner", "vision")

    assert condition["message"] == "a is being cleared of another team's work"
    assert "Reclaimed by another team's work." in json.dumps(theirs)
    assert "vision" not in json.dumps(theirs)
    assert SECRET not in json.dumps(ours) and "borrower" not in json.dumps(ours).replace("borrowers", "")


@staged
async def test_no_answer_names_a_neighbour_on_a_card_or_another_team_s_booking(stage):
    neighbour = pod("hidden", namespace=SECRET, mib=1000, annotations={hami.USE_CARDS: "GPU-a-0"})
    await with_teams(stage, node("a", 1), neighbour)
    await stage.bound("hidden", SECRET)
    await stage.create(node("b", 2), commitment(f"{SECRET}-deadline", 2, SECRET, gpus={"perNode": 2}))
    await asyncio.sleep(5)
    for guess in ("hidden", f"{SECRET}/hidden"):
        with pytest.raises(MoorageError, match="there is no pod") as refused:
            await explain(stage, guess)
        assert "Try" not in str(refused.value)
    with pytest.raises(MoorageError, match="kubectl describe job/refused -n vision"):
        await explain(stage, "job/refused")
    ours = writes_in(stage, "vision")
    await stage.create(pod("share", namespace="vision", mib=1000), pod("whole", namespace="vision", cards=1))
    await stage.waiting("whole", "vision")

    share = await explain(stage, "share")
    whole = await explain(stage, "whole")
    for topic in ("usage", "team"):
        await asking(stage, topic)

    assert any("beside another team's work" in note for note in share.notes)
    assert "The slot of another team is not lent." in whole.notes
    assert SECRET not in json.dumps(ours) and "hidden" not in json.dumps(ours)


@pytest.mark.parametrize(
    ("message", "concealed"),
    [
        ("8/8 of nvidia.com/gpu, in gpu.nvidia.com/a", "8/8 of nvidia.com/gpu, in gpu.nvidia.com/a"),
        ("beside vision/a, zanzibar/b.c, zanzibar/d.", "beside vision/a, another team's work."),
        ("Preempted by PodGroup zanzibar/job, which", "Preempted by another team's work, which"),
        ("by Pod zanzibar/x of team namespace/zanzibar.", "by another team's work."),
        ("pod zanzibar/x: its record is bad", "another team's work: its record is bad"),
        ("Team lab: quota 4. It is inside team vision.", "A parent team: quota 4. It is inside team vision."),
        ("x is in the teams vision and zanzibar. Keep", "x is in more than one team. Keep"),
        ("Reservation zanzibar-0: it cannot be read", "a Reservation: it cannot be read"),
        ("which is held for zanzibar/x. If", "which is held for another team's work. If"),
        ("Its slot has ended", "Its slot has ended"),
    ],
)
@staged
async def test_only_other_teams_names_are_concealed(stage, message, concealed):
    controller = await with_teams(stage, team("lab"), team("vision", "vision", parent="lab"))

    assert Audience.of_namespace(controller.runtime, "vision").conceal(message) == concealed
    assert Audience.everyone().conceal(message) == message


@staged
async def test_an_unknown_card_id_is_named(stage):
    typo = pod("typo", namespace="vision", cards=1, annotations={hami.USE_CARDS: "GPU-a-7"})
    await with_teams(stage, node("a", 1), typo)
    await stage.waiting("typo", "vision")

    assert (await explain(stage, "typo")).notes[0].startswith('No node has a GPU with the id "GPU-a-7"')


@staged
async def test_waiting_pods_cost_two_writes_each_and_then_a_fixed_rate_however_the_fleet_changes(stage):
    await with_teams(stage, node("a", 1))
    written = writes_in(stage, "vision")
    await stage.create(*(pod(f"p{index}", namespace="vision", cards=2) for index in range(200)))
    await asyncio.sleep(20)
    assert len(written) == 200 + 2 * 200

    written.clear()
    for cordoned in (True, False) * 5:
        await stage.patch(node("a"), {"spec": {"unschedulable": cordoned}})
        stage.world.leader.runtime.cycle.refresh()
        await asyncio.sleep(0.5)
    await stage.patch(node("a"), {"spec": {"unschedulable": True}})
    stage.world.leader.runtime.cycle.refresh()
    await asyncio.sleep(1)

    assert 0 < len(written) <= 2 * REWORDED_A_SECOND * 7
    await asyncio.sleep(200 / REWORDED_A_SECOND + 1)
    pods = stage.world.store.items(PODS).values()
    assert all("NodeCordoned" in one["status"]["conditions"][0]["message"] for one in pods)


@staged
async def test_a_flood_of_questions_delays_no_other_namespace_and_is_cleared_away(stage):
    await with_teams(stage)
    flood = [custom("Query", f"q{index}", topic="queue") for index in range(100)]
    for query in flood:
        query["metadata"]["namespace"] = SECRET
    await stage.create(*flood)
    began = clock.monotonic()

    await asking(stage, "queue")

    assert clock.monotonic() - began < 1
    await asyncio.sleep(15)
    client = stage.world.cluster.client
    assert {query.status.phase for query in await client.list(QUERIES)} == {"Answered", "Failed"}
    await asyncio.sleep(75)
    assert await client.list(QUERIES) == []


@staged
async def test_a_bad_question_or_a_missing_controller_is_named(stage):
    controller = await with_teams(stage)

    with pytest.raises(InputError, match="limit"):
        await asking(stage, "queue", limit=10**6)
    with pytest.raises(MoorageError, match='nothing about "weather"'):
        await asking(stage, "weather")
    with pytest.raises(InputError, match="the most is 8192"):
        await asking(stage, "queue", text="x" * 9000)
    controller.kill()
    with pytest.raises(NoAnswerError, match="did not answer"):
        await asking(stage, "queue")
    assert await stage.world.cluster.client.list(QUERIES) == []
