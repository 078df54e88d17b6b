"""`moorage status`, on caches that are filled by hand."""

import asyncio
import json

import pytest
import yaml

from moorage.cli.commands import status
from moorage.dashboard.pages import ViewQuery
from tests.support.builders import node, pod
from tests.support.lively import custom
from tests.support.offline import Offline, holding, refused, slot


@pytest.fixture(scope="module")
def large():
    """Of 68 nodes, 36 are booked and lend, 28 are booked and do not, one is cordoned and one is in use."""
    fleet = Offline()
    fleet.add(*(node(f"h-{i:02}", 8, model="NVIDIA H100", unschedulable=i == 64) for i in range(66)))
    fleet.add(node("l-0", 8, model="NVIDIA L4"), node("l-1", 8, model="NVIDIA L4"))
    fleet.add(custom("Team", "research"), custom("Team", "vision", namespaces=["cv"], parent="research"))
    fleet.add(custom("Team", "speech"))
    for i in range(64):
        fleet.runtime.ledger.put(slot("launch", f"h-{i:02}", range(8), "speech", lent=i < 36))
    fleet.add(pod("train", namespace="cv", on="l-0", cards=1, holding=holding("l-0", 0, 4000)))
    fleet.add(*(refused(pod(f"w-{i}", cards=9), "no room") for i in range(30)))
    fleet.add(pod("next", namespace="cv", cards=1))
    return fleet


@pytest.fixture
def run(moorage, monkeypatch, large):
    monkeypatch.setattr(status, "with_cluster", lambda *_: (large.runtime, []))
    return lambda *flags: moorage("status", *flags)


def test_a_large_fleet_takes_one_screen_with_the_sums_first(run):
    lines = run()[1].splitlines()

    assert lines[:2] == [
        "Nodes: 68. Cards: 544, 23.75 free (23 whole). Pods waiting: 31.",
        "Booked, idle and lendable: 288 more. Preemptible pods can use them now.",
    ]
    assert lines[4].split() == ["NVIDIA", "H100", "528", "0", "512", "288", "0", "8", "0", "8"]
    assert len(lines) <= 40
    assert lines[-1] == "And 23 more: 23 Unschedulable. -o wide lists all."


def test_wide_lists_every_card_and_pod_and_a_cordoned_nodes_cards_are_not_free(run):
    lines = run("-o", "wide")[1].splitlines()

    assert sum(line.startswith(("h-", "l-")) for line in lines) == 544
    assert sum(line.startswith(("default/", "cv/")) for line in lines) == 31
    assert {line.split()[-2] for line in lines if line.startswith("h-64")} == {"draining"}


def test_it_has_the_dashboards_figures_in_json_and_in_yaml(run, large):
    shown = json.loads(run("-o", "json")[1])
    view = asyncio.run(large.viewer.view(ViewQuery()))

    total = shown["summary"]["total"]
    assert {state: round(100 * total[state]) for state in view.cards._fields} == view.cards._asdict()
    one = ("--node", "l-0", "-o")
    assert yaml.safe_load(run(*one, "yaml")[1]) == json.loads(run(*one, "json")[1])


@pytest.mark.parametrize(
    ("flags", "nodes", "cards", "waiting"),
    [
        (["--node", "h-0*", "--node", "l-1"], 11, 88, 31),
        (["--model", "l4"], 2, 16, 31),
        (["--state", "Lendable"], 36, 288, 31),
        (["--state", "free", "--model", "H100"], 1, 8, 31),
        (["--team", "research"], 1, 1, 1),
        (["--team", "speech"], 64, 512, 0),
        (["-n", "cv"], 1, 1, 1),
        (["-n", "cv", "-A"], 68, 544, 31),
    ],
)
def test_filters_narrow_the_lists_and_the_sums(run, flags, nodes, cards, waiting):
    shown = json.loads(run(*flags, "-o", "json")[1])

    assert (len(shown["nodes"]), len(shown["waiting"])) == (nodes, waiting)
    assert sum(len(one["cards"]) for one in shown["nodes"]) == shown["summary"]["total"]["cards"] == cards


@pytest.mark.parametrize("flag", ["--node", "--model", "--state", "--team"])
def test_a_mistyped_filter_is_refused_by_name(run, flag):
    code, out, err = run(flag, "nonsense")

    assert (code, out) == (2, "")
    assert err.startswith(f"error: {flag}: ")
