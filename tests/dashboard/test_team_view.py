"""One team's view. Every name of the other team has SECRET in it, and whole replies are searched for that."""

import contextlib
import json

import aiohttp
import pytest

from moorage.api import hami
from moorage.api.meta import moment
from moorage.dashboard.scope import Scope
from moorage.runtime.component import Component
from moorage.runtime.dashboard_rows import FunctionRow, Tone
from tests.support.builders import node, pod
from tests.support.lively import custom
from tests.support.offline import TOKEN, Offline, holding, node_claim, refused, slot

SECRET = "secret"
OWN = "account:cv"


class Functions(Component):
    name = "two-functions"

    def dashboard_rows(self):
        for namespace, name in (("cv", "detect"), ("secret-ns", "secret-fn")):
            yield FunctionRow(
                f"{namespace}/{name}", "Active", Tone.GOOD, name, 1, 1, 1, 0, namespace=namespace
            )


def _running(name, namespace, on, card):
    return pod(name, namespace=namespace, on=on, cards=1, mib=4000, holding=holding(on, card, 4000))


def _rented(key):
    times = dict.fromkeys(("requestedAt", "settleAt", "startBy"), moment(0))
    attempt = {"offer": {"provider": "runpod"}, "hourlyUSD": 1, "instanceName": "i", **times}
    return node_claim(key, "shared", reason="Running", attempt=attempt)


@pytest.fixture
def offline():
    fleet = Offline()
    fleet.runtime.components.append(Functions(fleet.runtime))
    fleet.add(*({"kind": "Namespace", "metadata": {"name": name}} for name in ("cv", "cv-2", "secret-ns")))
    terms = {"gpus": {"count": 1}}
    providers = [{"name": "runpod"}]
    signal = {"id": "x", "cause": "XID 79", "action": "reset", "message": "pid 7, name secret-app"}
    draining = {"status": {"message": "waiting for pod secret-ns/secret-pod"}}
    fleet.add(
        custom("Team", "secret-parent", quota={"gpus": 1}),
        custom("Team", "vision", namespaces=["cv", "cv-2"], parent="secret-parent", quota={"gpus": 2}),
        custom("Team", "secret-team", namespaces=["secret-ns"], parent="secret-parent", quota={"gpus": 2}),
        *(node(name, 3) for name in ("both", "theirs", "closed")),
        _running("train", "cv", "both", 0),
        _running("tune", "cv-2", "closed", 0),
        _running("secret-pod", "secret-ns", "both", 0),
        _running("secret-other", "secret-ns", "theirs", 0),
        pod("secret-bad", namespace="secret-ns", on="closed", cards=1, annotations={hami.ALLOCATED: "?"}),
        refused(pod("next", namespace="cv", cards=3), "room is kept for secret-ns/secret-waiter"),
        refused(pod("secret-waiter", namespace="secret-ns", cards=9), "no room", "SecretReason"),
        custom("Commitment", "launch", team="vision", **terms),
        custom("Commitment", "secret-booking", team="secret-team", **terms),
        custom("NodePool", "shared", providers=providers, teams=["vision", "secret-team"]),
        custom("NodePool", "secret-pool", providers=providers, teams=["secret-team"]),
        _rented("cv/remote"),
        _rented("secret-ns/secret-remote"),
        node_claim("secret-ns/secret-dear", "shared", reason="OverBudget", message="secret-team's budget"),
        node_claim("secret-ns/secret-typo", "secret-typo", reason="NoPool"),
        custom("Fault", "both-xid", source="agent", node="both", signal=signal) | draining,
        custom("NodeRollout", "driver") | draining,
    )
    fleet.runtime.ledger.put(slot("secret-booking", "both", [1], "secret-team"))
    fleet.runtime.ledger.put(slot("launch", "both", [2], "vision"))
    return fleet


@contextlib.asynccontextmanager
async def asking(offline):
    async with offline.serving() as url, aiohttp.ClientSession() as session:

        async def ask(token, route="view", **query):
            headers = {"Authorization": f"Bearer {token}"}
            async with session.get(url + route, params=query, headers=headers) as reply:
                return reply.status, await reply.text()

        yield ask


def names(view):
    pages = {"nodes": view["nodes"], "waiting": view["waiting"]["page"], "teams": view["teams"]["page"]}
    return {name: [row["name"] for row in page["rows"]] for name, page in (pages | view["boards"]).items()}


async def test_a_team_sees_its_own_work_and_others_only_as_totals(offline):
    async with asking(offline) as ask:
        _, text = await ask(OWN)
        _, everything = await ask(TOKEN)

    view = json.loads(text)
    assert SECRET not in text.lower()
    assert names(view) == {
        "nodes": ["both", "closed"],
        "waiting": ["cv/next"],
        "teams": ["vision"],
        "timeline": ["launch"],
        "pools": ["shared"],
        "rentals": ["cv/remote"],
        "faults": ["both-xid"],
        "rollouts": ["driver"],
        "functions": ["cv/detect"],
    }
    cards = view["nodes"]["rows"][0]["cards"]
    assert [[(one["role"], one["percent"]) for one in card["holders"]] for card in cards] == [
        [("pod", 25), ("others", 25)],
        [("others", 100)],
        [("slot", 100)],
    ]
    assert (view["waiting"]["others"], view["cards"]) == (1, json.loads(everything)["cards"])
    for planted in (
        "parent",
        "team",
        "pod",
        "bad",
        "waiter",
        "booking",
        "pool",
        "remote",
        "dear",
        "typo",
        "app",
    ):
        assert f"secret-{planted}" in everything


async def test_a_search_cannot_tell_another_teams_name_from_one_that_nobody_has(offline):
    async with asking(offline) as ask:
        assert await ask(OWN, q=SECRET) == await ask(OWN, q="nobody")
        assert await ask(OWN, team="secret-team") == await ask(OWN, team="nobody") == await ask(OWN)
        assert any(names(json.loads((await ask(TOKEN, q=SECRET))[1])).values())


@pytest.mark.slow
async def test_a_team_gets_explanations_of_its_own_pods_alone(offline):
    offline.queue_waiting_pods()
    async with asking(offline) as ask:
        status, text = await ask(OWN, "explanation", pod="cv/next")
        theirs = await ask(OWN, "explanation", pod="secret-ns/secret-waiter")
        nobodys = await ask(OWN, "explanation", pod="secret-ns/nobody")
        _, in_full = await ask(TOKEN, "explanation", pod="cv/next")

    assert (status, json.loads(text)["explanation"]["state"]) == (200, "Waiting")
    assert json.loads(text)["explanation"]["refused"]
    assert SECRET in in_full
    assert SECRET not in text.lower()
    assert theirs == nobodys == (404, "there is no such pod in this view\n")


@pytest.mark.parametrize(
    ("token", "query", "team"),
    [
        (TOKEN, {}, ""),
        (TOKEN, {"team": "vision"}, "vision"),
        (TOKEN, {"namespace": "cv"}, "vision"),
        (TOKEN, {"team": "nobody"}, ""),
        ("account:cv-2", {}, "vision"),
        ("person:cv", {"namespace": "cv"}, "vision"),
        ("account:alone", {}, "namespace/alone"),
        ("account:moorage-system", {}, "namespace/moorage-system"),
        ("person:cv", {}, None),
        (OWN, {"namespace": "secret-ns"}, None),
    ],
)
async def test_the_api_server_decides_whose_view_a_token_opens_in_two_reviews(offline, token, query, team):
    async with asking(offline) as ask:
        status, text = await ask(token, **query)

    assert (status, json.loads(text)["team"] if status == 200 else None) == (
        403 if team is None else 200,
        team,
    )
    assert len(offline.tokens.reviews) <= 2


async def test_an_administrator_sees_what_the_team_does_and_a_parent_takes_in_its_children(offline):
    async with asking(offline) as ask:
        own, chosen, parent = [
            json.loads((await ask(token, team=team))[1])
            for token, team in ((OWN, ""), (TOKEN, "vision"), (TOKEN, "secret-parent"))
        ]

    assert chosen == own | {"isAdministrator": True}
    assert names(parent)["teams"] == ["secret-parent", "secret-team", "vision"]
    assert len(names(parent)["waiting"]) == 2


async def test_a_namespace_in_two_teams_sees_only_itself(offline):
    offline.add(custom("Team", "secret-claimant", namespaces=["cv"]))
    offline.add(
        refused(pod("next", namespace="cv"), "namespace cv is in the teams secret-claimant and vision.")
    )

    async with asking(offline) as ask:
        _, text = await ask(OWN)

    assert SECRET not in text.lower()
    assert (names(json.loads(text))["nodes"], "cv/train" in text, "cv-2" in text) == (["both"], True, False)


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Team secret-parent: quota 1", "A parent team: quota 1"),
        ("inside the quota of team vision, so", "inside the quota of team vision, so"),
        ("only from other teams under secret-parent.", "only from other teams under a parent team."),
        ("the children of team secret-team add up", "the children of another team add up"),
        ("its parents go round: vision > secret-parent > vision.", "its parents go round."),
        ("the team may not", "the team may not"),
    ],
)
def test_a_message_about_a_teams_own_pod_names_no_other_team_in_its_tree(offline, message, shown):
    assert Scope.of_namespace(offline.runtime, "cv").audience.conceal(message) == shown
