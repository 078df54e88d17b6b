import csv
import json
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import packing
from moorage.simulator.replay import capacity_milli, sample
from moorage.simulator.trace import read_nodes, read_pods
from tests.support.data import data_file

TRACE = Path(__file__).parents[2] / "examples" / "trace"
EXAMPLE = ("simulate", "--nodes", TRACE / "nodes.csv", "--pods", TRACE / "pods.csv")


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_pods_are_placed_in_file_order_and_those_that_fit_nowhere_have_no_node(moorage, tmp_path):
    code, out, _ = moorage(*EXAMPLE, "--policy", "bestfit", "--placements", tmp_path / "p.csv", "-o", "json")

    seats = {row["pod"]: (row["node"], row["cards"]) for row in rows(tmp_path / "p.csv")}
    assert list(seats) == [row["name"] for row in rows(TRACE / "pods.csv")]
    assert seats["notebook-1"] == seats["notebook-2"] == ("small-1", "0")
    assert (seats["trainer-1"], seats["trainer-2"]) == (("large-1", "0|1|2|3|4|5|6|7"), ("", ""))
    assert (code, json.loads(out)[0]["allocation"]) == (0, pytest.approx(100 * 10.25 / 12))


def test_a_timed_replay_lets_a_pod_wait_for_a_departure(moorage):
    (summary,) = json.loads(moorage(*EXAMPLE, "--policy", "bestfit", "--timed", "-o", "json")[1])

    assert summary["placed"] == 7
    assert summary["meanWaitSeconds"] == pytest.approx((43200 - 1200) / 7)


def test_policies_are_compared_in_one_table_and_one_drawing(moorage, tmp_path):
    arguments = (*EXAMPLE, "--policy", "all", "--load", "130%", "--seeds", 3, "--svg", tmp_path / "c.svg")

    code, out, _ = moorage(*arguments)

    assert [line.split()[0] for line in out.splitlines()[1:]] == [
        "default",
        "fgd",
        "bestfit",
        "binpack",
        "spread",
    ]
    assert len(ElementTree.parse(tmp_path / "c.svg").findall("{*}polyline")) == 5
    assert moorage(*arguments)[:2] == (code, out)


@pytest.mark.parametrize("load", [0.5, 3])
def test_sampling_stops_within_one_pod_of_the_load(load):
    hosts, arrivals = sample(read_nodes(TRACE / "nodes.csv"), read_pods(TRACE / "pods.csv"), load, seed=1)

    assert 0 <= load * capacity_milli(hosts) - sum(pod.gpu_milli for pod in arrivals) < 8000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--pods", "missing.csv"), "missing.csv: No such file"),
        (("--pods", TRACE / "nodes.csv"), "nodes.csv, line 1, column name"),
        (("--policy", "best"), '--policy "best" is not known'),
        (("--load", "130"), "Write 1.3 or 130%"),
        (("--load", "nan"), "--load"),
        (("--load", "1", "--timed"), "cannot be combined"),
        (("--placements", TRACE / "pods.csv"), "would be overwritten"),
        (("--svg", "/no/such/folder/c.svg"), "cannot be written"),
    ],
)
def test_bad_input_exits_2_with_one_line(moorage, arguments, message):
    code, out, err = moorage(*EXAMPLE, *arguments)

    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.slow
def test_placements_on_the_real_trace_overbook_nothing_and_drop_no_pod_that_fitted(moorage, tmp_path):
    nodes, pods = (
        data_file("openb/openb_node_list_gpu_node.csv"),
        data_file("openb/openb_pod_list_gpuspec33.csv"),
    )
    moorage("simulate", "--nodes", nodes, "--pods", pods, "--placements", tmp_path / "p.csv")
    hosts, used, dropped = {row["sn"]: row for row in rows(nodes)}, Counter(), 0

    def cards_with_room(pod, host):
        name, needed = host["sn"], int(pod["gpu_milli"])
        if any(
            used[name, column] + int(pod[column]) > int(host[column])
            for column in ("cpu_milli", "memory_mib")
        ):
            return None
        if pod["gpu_spec"] and host["model"] not in pod["gpu_spec"].split("|"):
            return None
        cards = {str(card) for card in range(int(host["gpu"])) if used[name, str(card)] + needed <= 1000}
        return cards if len(cards) >= int(pod["num_gpu"]) else None

    for pod, seat in zip(rows(pods), rows(tmp_path / "p.csv"), strict=True):
        if not seat["node"]:
            dropped += 1
            assert all(cards_with_room(pod, host) is None for host in hosts.values())
            continue
        cards = set(filter(None, seat["cards"].split("|")))
        assert len(cards) == int(pod["num_gpu"])
        assert cards <= cards_with_room(pod, hosts[seat["node"]])
        used.update({(seat["node"], card): int(pod["gpu_milli"]) for card in cards})
        used.update({(seat["node"], column): int(pod[column]) for column in ("cpu_milli", "memory_mib")})
    assert dropped > 0


@pytest.mark.slow
def test_one_seed_lands_near_the_published_baselines_and_the_default_beats_fgd():
    data_file("openb/published.csv")
    ours = {policy: packing.one_run("default", policy, 0)[1] for policy in packing.BASELINES}

    for policy in ("fgd", "bestfit"):
        assert ours[policy] == pytest.approx(
            packing.published()["default", packing.BASELINES[policy]][1], abs=0.5
        )
    assert ours["default"] > ours["fgd"] + 0.3
