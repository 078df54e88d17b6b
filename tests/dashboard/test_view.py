import asyncio
import time

import aiohttp
import pytest

from moorage.api import hami
from moorage.api.meta import moment
from moorage.api.v1alpha1.routing import CLOUD
from moorage.dashboard.pages import ViewQuery
from moorage.dashboard.routes import MOST_AT_ONCE
from moorage.kube.errors import KubeError
from moorage.ledger.card_states import CardState
from moorage.runtime.dashboard_rows import Tone
from tests.support.builders import node, pod
from tests.support.gangs import members
from tests.support.lively import custom
from tests.support.offline import TOKEN, Offline, Tokens, holding, node_claim, refused, slot


@pytest.fixture
def offline():
    fleet = Offline()
    fleet.add(*(node(f"n-{i}", 2, model="NVIDIA T4" if i == 30 else "NVIDIA A10") for i in range(40)))
    fleet.add(node("cpu-only", 0), pod("Train", on="n-21", cards=1, holding=holding("n-21", 1, 8000)))
    return fleet


@pytest.mark.parametrize(
    ("query", "total", "first"),
    [
        ({}, 40, ["n-0", "n-1", "n-2"]),
        ({"nodes": 1}, 40, ["n-16", "n-17", "n-18"]),
        ({"nodes": 99}, 40, ["n-32", "n-33", "n-34"]),
        ({"q": "default/train a10"}, 1, ["n-21"]),
        ({"state": "used"}, 1, ["n-21"]),
        ({"model": "NVIDIA T4"}, 1, ["n-30"]),
        ({"model": "NVIDIA T4", "state": "used"}, 0, []),
    ],
)
async def test_nodes_are_searched_filtered_and_paged_in_natural_order(offline, query, total, first):
    view = await offline.viewer.view(ViewQuery(**query))

    assert (view.nodes.total, [row.name for row in view.nodes.rows[:3]]) == (total, first)
    assert sum(view.cards) == 80 * 100


async def test_a_node_whose_cards_cannot_be_read_is_listed_as_broken_and_says_why(offline):
    offline.add(node("garbled", annotations={hami.REGISTRATION: "["}))

    (row,) = (await offline.viewer.view(ViewQuery(state=CardState.BROKEN))).nodes.rows

    assert (row.name, row.cards, hami.REGISTRATION in row.note) == ("garbled", [], True)


async def test_a_search_forgets_a_pod_that_has_gone(offline):
    assert (await offline.viewer.view(ViewQuery(q="train"))).nodes.total == 1
    offline.remove("Pod", "default/Train")

    assert (await offline.viewer.view(ViewQuery(q="train"))).nodes.total == 0


async def test_the_longest_wait_comes_first_and_other_schedulers_pods_are_left_out(offline):
    old = refused(pod("old", cards=9), "x" * 5000)
    old["metadata"]["creationTimestamp"] = moment(time.time() - 600)
    offline.add(pod("new", cards=1), old, pod("theirs", schedulerName="other"), pod("bound", cards=1))
    offline.add(pod("bound", on="n-0", cards=1, holding=holding("n-0", 0, 1)))

    rows = (await offline.viewer.view(ViewQuery())).waiting.page.rows

    assert [(row.name, row.reason) for row in rows] == [
        ("default/old", "Unschedulable"),
        ("default/new", "Queued"),
    ]
    assert len(rows[0].message) == 1000


async def test_only_a_namespace_whose_waiting_pods_have_changed_is_listed_again(offline, monkeypatch):
    def waits(name, namespace, seconds, reason="Unschedulable"):
        manifest = refused(pod(name, namespace=namespace, cards=9), "no room", reason)
        manifest["metadata"]["creationTimestamp"] = moment(time.time() - seconds)
        return manifest

    offline.add(*(waits(f"a-{i}", "a", 100 - 10 * i) for i in range(7)), waits("b-0", "b", 45))
    await offline.viewer.view(ViewQuery())
    offline.add(waits("b-0", "b", 45, "Preempting"))
    listed = []
    monkeypatch.setattr(offline.runtime, "gang_of", lambda one: listed.append(one.key) or "")

    waiting = (await offline.viewer.view(ViewQuery(waiting=9))).waiting

    assert listed == ["b/b-0"]
    assert [row.name for row in waiting.page.rows] == ["a/a-5", "b/b-0", "a/a-6"]
    assert waiting.reasons == [("Unschedulable", 7), ("Preempting", 1)]


async def test_the_members_of_a_gang_share_one_row(offline):
    offline.add(*members("train", 30), pod("train", cards=1))

    view = await offline.viewer.view(ViewQuery())

    assert [(row.name, row.members) for row in view.waiting.page.rows] == [
        ("default/train", 30),
        ("default/train", 0),
    ]
    assert view.waiting.reasons == [("Queued", 31)]


async def test_trouble_is_listed_first_and_what_has_ended_is_not_listed(offline):
    terms = {"team": "vision", "gpus": {"count": 2}}
    pool = {"providers": [{"name": "runpod"}], "budget": {"maxHourlyUSD": 5}}
    offline.add(
        custom("Commitment", "a-new", **terms),
        custom("Commitment", "ended", **terms, end="2001-01-01T00:00:00Z"),
        custom("Commitment", "z-short", **terms) | {"status": {"acceptedSpec": terms, "short": 1}},
        custom("NodePool", "a-calm", **pool),
        custom("NodePool", "z-dear", **pool) | {"status": {"hourlyUSD": 6}},
        custom(
            "NodeRollout", "odd", maintenanceWindows=[{"start": "01:00", "duration": "1h", "timeZone": "No"}]
        ),
    )

    boards = (await offline.viewer.view(ViewQuery())).boards

    assert [(row.name, row.state) for row in boards["timeline"].rows] == [
        ("z-short", "Short by 1"),
        ("a-new", "Pending"),
    ]
    assert [(row.name, row.tone) for row in boards["pools"].rows] == [
        ("z-dear", Tone.BAD),
        ("a-calm", Tone.IDLE),
    ]
    assert boards["rollouts"].total == 1


async def test_a_search_for_a_team_finds_its_pods_bookings_and_totals_whatever_its_namespace_is_called(
    offline,
):
    offline.add(pod("fit", namespace="cv", on="n-3", cards=1, holding=holding("n-3", 1, 8000)))
    assert (await offline.viewer.view(ViewQuery(q="vision"))).nodes.total == 0
    offline.add(
        custom("Team", "vision", namespaces=["cv"]),
        custom("Team", "speech"),
        custom("Commitment", "launch", team="vision", gpus={"count": 1}),
        pod("next", namespace="cv", cards=1),
        pod("other", cards=1),
    )
    offline.runtime.ledger.put(slot("launch", "n-9", [0], "vision"))

    view = await offline.viewer.view(ViewQuery(q="Vision"))

    marked = {row.name: [card.found for card in row.cards] for row in view.nodes.rows}
    assert marked == {"n-3": [False, True], "n-9": [True, False]}
    assert [row.name for row in (*view.waiting.page.rows, *view.boards["timeline"].rows)] == [
        "cv/next",
        "launch",
    ]
    assert [(row.name, row.held, row.waiting_pods) for row in view.teams.page.rows] == [("vision", 150, 1)]


@pytest.mark.parametrize(("words", "marked"), [("gpu-n-39-1", [False, True]), ("n-39", [False, False])])
async def test_a_search_for_a_cards_id_marks_that_card(offline, words, marked):
    (row,) = (await offline.viewer.view(ViewQuery(q=words))).nodes.rows

    assert [card.found for card in row.cards] == marked


async def test_the_quota_tree_lists_each_team_under_its_parent_with_what_it_borrows(offline):
    offline.add(
        custom("Team", "research"),
        custom("Team", "a-idle", parent="research", quota={"models": {"T4": 2}}),
        custom("Team", "b-busy", parent="research", namespaces=["default"], quota={"gpus": 0.25}),
        custom("Team", "lost", parent="nobody"),
    )

    rows = (await offline.viewer.view(ViewQuery())).teams.page.rows

    assert [(row.name, row.level, row.quota, row.held, row.borrowed) for row in rows] == [
        ("lost", 0, 0, 0, 0),
        ("research", 0, 225, 50, 25),
        ("a-idle", 1, 200, 0, 0),
        ("b-busy", 1, 25, 50, 25),
    ]
    assert "there is no such Team" in rows[0].problem


async def test_racks_sum_their_nodes_at_each_level_follow_changes_and_filter_the_nodes(offline):
    async def racks(**query):
        rows = (await offline.viewer.view(ViewQuery(**query))).racks.page.rows
        return [(row.name, row.nodes, row.idle_nodes, row.cards.free) for row in rows]

    for name, block, rack in (("n-20", "a", "1"), ("n-21", "a", "1"), ("n-22", "b", "1")):
        offline.add(node(name, 2, labels={"block": block, "rack": rack}))
    assert await racks() == []
    levels = [{"nodeLabel": label} for label in ("block", "rack", "kubernetes.io/hostname")]
    offline.add(custom("Topology", "default", levels=levels))
    assert await racks() == [("-/-", 37, 37, 7400), ("a/1", 2, 1, 350), ("b/1", 1, 1, 200)]

    offline.remove("Node", "n-22")
    offline.add(node("n-20", 2, labels={"block": "a", "rack": "2"}))

    assert (await racks())[1:] == [("a/1", 1, 0, 150), ("a/2", 1, 1, 200)]
    assert (await racks(level="block"))[1:] == [("a", 2, 1, 350)]
    assert [row.name for row in (await offline.viewer.view(ViewQuery(rack="a"))).nodes.rows] == [
        "n-20",
        "n-21",
    ]


async def test_a_booking_whose_edit_was_refused_is_still_booked_and_says_so(offline):
    terms = {"team": "vision", "gpus": {"count": 2}, "start": moment(time.time() + 3600)}
    verdict = {"type": "Ready", "status": "False", "reason": "Rejected", "message": "no room for 99"}
    status = {"conditions": [verdict | {"observedGeneration": 0}]}
    larger = terms | {"gpus": {"count": 99}}
    offline.add(
        custom("Commitment", "edited", **larger) | {"status": status | {"acceptedSpec": terms}},
        custom("Commitment", "never", **larger) | {"status": status},
    )

    never, edited = (await offline.viewer.view(ViewQuery())).boards["timeline"].rows

    assert (edited.state, edited.tone, edited.warning) == ("Booked", Tone.GOOD, "Change refused")
    assert (edited.spans[0].label, edited.detail) == ("2 GPU", "vision: no room for 99")
    assert (never.state, never.tone, never.warning) == ("Rejected", Tone.BAD, "")


@pytest.mark.parametrize(
    ("pool", "reason", "message", "state"),
    [
        ("cloud", "OverBudget", "$9.18/h is more than is left of the pool's budget", "1 pod over budget"),
        ("cloud", "UnsupportedField", "spec.volumes[0] is a hostPath", "1 pod refused"),
        ("cloud", "NoCandidate", "runpod: it mounts no volumes", "1 pod refused"),
        ("clod", "NoPool", "there is no NodePool clod", "No such pool"),
    ],
)
async def test_a_pod_that_a_cloud_refuses_shows_that_cause_and_its_pool_is_not_green(
    offline, pool, reason, message, state
):
    waiting = refused(pod("big", cards=9), "0/40 nodes fit")
    waiting["status"]["conditions"] += [
        {"type": CLOUD, "status": "False", "reason": reason, "message": message}
    ]
    ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    offline.add(
        waiting,
        custom("NodePool", "cloud", providers=[{"name": "runpod"}]) | ready,
        node_claim("default/big", pool, reason=reason, message=message),
    )

    view = await offline.viewer.view(ViewQuery())

    (row,) = view.waiting.page.rows
    assert (row.reason, row.message) == (reason, f"In the cloud: {message}. On the fleet: 0/40 nodes fit")
    worst = view.boards["pools"].rows[0]
    assert (worst.name, worst.state, worst.tone) == (pool, state, Tone.BAD)


async def test_data_needs_the_token_bad_queries_are_refused_by_name_and_nothing_can_be_written(offline):
    async with offline.serving() as url, aiohttp.ClientSession() as session:

        async def ask(path, method="GET", token=TOKEN):
            async with session.request(
                method, url + path, headers={"Authorization": f"Bearer {token}"}
            ) as reply:
                return reply.status, await reply.text(), reply.headers

        assert (await ask("view", token="guess"))[:2] == (401, "the token is not valid\n")
        for query, field in (
            ("nodes=-1", "nodes"),
            ("state=odd", "state"),
            ("x=1", "x"),
            (f"q={'q' * 600}", "q"),
        ):
            status, text, _ = await ask(f"view?{query}")
            assert (status, f"{field}`" in text) == (400, True)
        assert {(await ask("view", method))[0] for method in ("POST", "PUT", "PATCH", "DELETE")} == {405}
        assert (await ask("%2e%2e%2fjob.py"))[0] == 404
        for path in ("", "app.js", "view"):
            status, _, headers = await ask(path)
            assert (status, headers["Referrer-Policy"]) == (200, "no-referrer")
            assert headers["Content-Security-Policy"].startswith("default-src 'none'")
            assert "unsafe" not in headers["Content-Security-Policy"]


async def test_requests_past_the_limit_are_refused_at_once_and_a_token_that_cannot_be_checked_opens_nothing(
    offline, monkeypatch
):
    broken = asyncio.Event()

    async def no_verdict(*_):
        await broken.wait()
        raise KubeError("the API server is down")

    monkeypatch.setattr(Tokens, "authenticate", no_verdict)
    async with offline.serving() as url, aiohttp.ClientSession() as session:
        asked = [asyncio.ensure_future(session.get(f"{url}view")) for _ in range(MOST_AT_ONCE + 1)]
        assert (await next(asyncio.as_completed(asked))).status == 429
        broken.set()
        assert sorted(reply.status for reply in await asyncio.gather(*asked)) == [429] + [503] * MOST_AT_ONCE
