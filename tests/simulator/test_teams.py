import json
import runpy
from pathlib import Path

import pytest

HOUR = 3600


@pytest.fixture
def simulate(moorage, tmp_path):
    """Replays the example's traces, with a seed of their own."""
    runpy.run_path(Path(__file__).parents[2] / "examples" / "teams" / "traces.py")["main"](tmp_path, 7)

    def run(pods, *arguments):
        files = ("--nodes", tmp_path / "nodes.csv", "--pods", tmp_path / f"{pods}.csv")
        code, out, err = moorage("simulate", *files, "--timed", "-o", "json", *arguments)
        return json.loads(out) if code == 0 else err

    return run


@pytest.mark.slow
def test_a_64_gpu_gang_under_an_endless_stream_starts_within_the_longest_run_and_backfill_fills_the_gap(
    simulate,
):
    on, hold, off = simulate("deadlines", "--backfill", "all", "--until", 2 * HOUR + 60)

    assert (on["gangsStarted"], hold["gangsStarted"], off["gangsStarted"]) == (1, 1, 0)
    assert on["longestGangWaitSeconds"] <= hold["longestGangWaitSeconds"] <= HOUR + 30
    assert on["allocation"] > hold["allocation"] + 5


@pytest.mark.slow
def test_saturated_teams_converge_on_their_weights(simulate, tmp_path):
    (summary,) = simulate("rivals", "--teams", tmp_path / "weights.csv", "--until", 3 * HOUR)

    assert summary["teams"] == pytest.approx({"one": 100 / 6, "two": 200 / 6, "three": 300 / 6}, rel=0.05)


def test_priority_preempts_and_a_limit_holds_and_a_bad_weight_is_named(simulate, tmp_path):
    rows = [f"low-{n},1,1,8,1000,0,100,{'big' if n else 'small'}," for n in range(13)]
    header = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,duration,team,priority"
    (tmp_path / "mixed.csv").write_text("\n".join([header, *rows, "urgent,1,1,8,1000,5,10,other,9"]))
    (teams := tmp_path / "teams.csv").write_text("team,weight,gpus\nsmall,,4\n")

    (summary,) = simulate("mixed", "--teams", teams)
    assert (summary["placed"], summary["preempted"], sorted(summary["teams"])) == (13, 1, ["big", "other"])

    teams.write_text("team,weight\nsmall,0\n")
    assert "line 2, column weight: it must be above 0" in simulate("mixed", "--teams", teams)
