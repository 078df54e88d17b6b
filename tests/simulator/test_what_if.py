import json
from xml.etree import ElementTree

import pytest

NODES = "sn,cpu_milli,memory_mib,gpu,model\nbig,64000,512000,2,NVIDIA H100\nsmall,64000,512000,1,NVIDIA A10\n"
PODS = """name,team,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,duration,waited
a,vision,0,0,2,1000,NVIDIA H100,0,1000,0
b,<speech>,0,0,2,1000,NVIDIA\xa0H100,100,500,904
"""


@pytest.fixture
def simulate(moorage, tmp_path):
    (tmp_path / "nodes.csv").write_text(NODES)
    (tmp_path / "pods.csv").write_text(PODS, encoding="utf-8")
    return lambda *arguments: moorage("simulate", "--history", tmp_path, *arguments)


def mean_waits(out, series):
    return {team["team"]: team[series]["meanSeconds"] for team in json.loads(out)["teams"]}


def test_an_unchanged_replay_says_how_far_it_is_from_the_record(simulate):
    _, out, _ = simulate()

    assert "2.0 s from its recorded one on average, and 4 s at most" in out


@pytest.mark.parametrize(("like", "wait"), [("h100", 0), ("big", 0), ("A10", 900)])
def test_only_nodes_that_the_jobs_can_use_shorten_their_waits(simulate, like, wait):
    _, out, _ = simulate("--add-nodes", f"{like}=1", "-o", "json")

    assert mean_waits(out, "before")["<speech>"] == 900
    assert mean_waits(out, "after")["<speech>"] == wait


@pytest.mark.parametrize("teams", ["", "team,quota_models\n<speech>,H100=2|A10=1\n"])
def test_a_quota_moves_the_wait_to_the_borrower(simulate, tmp_path, teams):
    if teams:
        (tmp_path / "teams.csv").write_text(teams)

    _, out, _ = simulate("-o", "json", *(() if teams else ("--quota", "<speech>=2")))

    assert mean_waits(out, "before" if teams else "after") == {"<speech>": 0, "vision": 500, "(all)": 250}


def test_the_chart_has_a_bar_for_each_team_before_and_after_and_names_stay_text(simulate, tmp_path):
    simulate("--add-nodes", "H100=1", "--svg", tmp_path / "waits.svg")

    texts = [element.text for element in ElementTree.parse(tmp_path / "waits.svg").iter()]
    start = texts.index("<speech>")
    assert list(filter(None, texts[start:]))[:4] == ["<speech>", "15.1", "15.0", "0.0"]
    assert {"recorded", "before", "after", "Mean wait, minutes"} <= set(texts)


def test_a_team_typed_in_capitals_is_the_same_team(simulate, tmp_path):
    (tmp_path / "pods.csv").write_text(PODS.replace("<speech>", "VISION"), encoding="utf-8")

    assert mean_waits(simulate("-o", "json")[1], "before") == {"vision": 450, "(all)": 450}


def test_a_model_that_no_node_has_is_named(simulate, tmp_path):
    assert "no node has" not in simulate()[2]

    (tmp_path / "nodes.csv").write_text(NODES.replace("H100", "H200"))

    assert '"nvidia h100", which no node has' in simulate()[2]


def test_an_export_of_one_namespace_asks_for_nodes(simulate, tmp_path):
    (tmp_path / "nodes.csv").unlink()

    assert "Give --nodes" in simulate()[2]


@pytest.mark.parametrize(
    ("arguments", "saying"),
    [
        (("--add-nodes", "L4=1"), "neither a node nor a model"),
        (("--add-nodes", "nvidia=1"), "Name a node"),
        (("--add-nodes", "H100=-1"), "is not a count"),
        (("--quota", "nobody=1"), "there is no team"),
        (("--quota", "vision=nan"), "is not a number of GPUs"),
        (("--quota", "vision=1", "--policy", "all"), "Give one --policy"),
    ],
)
def test_a_mistake_is_named(simulate, arguments, saying):
    code, _, err = simulate(*arguments)

    assert (code, saying in err) == (2, True), err
