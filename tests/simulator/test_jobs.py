import json

import pytest

HEADER = "name,team,submission_time,duration,num_gpu,priority"
HOUR = 3600


@pytest.fixture
def simulate(moorage, tmp_path):
    """On two nodes of 8 cards."""
    (nodes := tmp_path / "nodes.csv").write_text(
        "sn,cpu_milli,memory_mib,gpu,model\na,96000,786432,8,A100\nb,96000,786432,8,A100\n"
    )

    def run(*rows, header=HEADER, flags=("--timed", "-o", "json")):
        (jobs := tmp_path / "jobs.csv").write_text("\n".join([header, *rows]))
        code, out, err = moorage("simulate", "--nodes", nodes, "--jobs", jobs, *flags)
        return err if code else json.loads(out)[0] if "json" in flags else out

    return run


def test_a_job_larger_than_a_node_is_one_gang_and_waits_are_by_team_and_size(simulate):
    summary = simulate("small,x,0,100,1,", "large,y,10,50,12,", "whole,y,20,50,16,", "never,y,30,5,24,")

    assert (summary["pods"], summary["gangs"], summary["gangsStarted"]) == (8, 3, 2)
    waits = summary["waits"]
    assert waits["byTeam"]["y"] == {
        "jobs": 3,
        "started": 2,
        "meanSeconds": 40,
        "p50Seconds": 0,
        "p99Seconds": 80,
    }
    assert {size: (own["jobs"], own["p99Seconds"]) for size, own in waits["byGpus"].items()} == {
        "1": (1, 0),
        "9 to 16": (2, 80),
        "17 to 32": (1, None),
    }


def test_preempted_work_goes_back_in_the_queue_and_starts_again_from_the_beginning(simulate):
    summary = simulate(f"long,x,0,{3 * HOUR},16,", f"urgent,y,{HOUR},{HOUR},1,5")

    assert (summary["preempted"], summary["lostGpuHours"]) == (2, 16)
    assert summary["waits"]["byTeam"]["x"]["meanSeconds"] == HOUR
    assert summary["allocation"] == pytest.approx(100 * (16 * 4 + 1) / (16 * 5))


def test_a_cluster_column_stands_for_the_team_and_the_tables_are_printed(simulate):
    out = simulate("red;0;60;8", header="Cluster;Submission Time;Duration;Num GPU", flags=["--timed"])

    rows = [line.split() for line in out.splitlines()]
    assert ["red", "100.00", "1", "1", "0", "0", "0"] in rows
    assert ["5", "to", "8", "1", "1", "0", "0", "0"] in rows


def test_a_pod_asks_for_cpus_with_each_gpu(simulate):
    flags = ("--timed", "-o", "json", "--cpus-per-gpu", 13)

    assert simulate("a,x,0,1,7,", "b,x,0,1,8,", flags=flags)["placed"] == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a,x,1/2/2026 10:00,5,1,", "line 2, column submission_time"),
        ("a,x,0,-5,1,", "line 2, column duration"),
        ("a,x,0,5,0.5,", "line 2, column num_gpu"),
        ("a,x,0,5,9999999,", "from 0 to 65536"),
        ("", "it lists no job"),
    ],
)
def test_a_bad_row_is_named(simulate, row, cause):
    assert cause in simulate(row)


def test_jobs_need_the_clock(simulate):
    assert "need --timed" in simulate("a,x,0,5,1,", flags=())


def test_a_preempted_job_that_still_waits_at_the_end_has_that_wait_counted(simulate):
    flags = ("--timed", "-o", "json", "--until", 3000)

    summary = simulate("long,x,0,9000,16,", "urgent,y,10,9000,1,5", flags=flags)

    assert summary["waits"]["byTeam"]["x"]["meanSeconds"] == 2990


def test_dates_give_the_same_result_as_seconds_or_a_message(simulate):
    rows = ("a,x,{},100,16,", "b,x,{},100,16,")

    def run(*times):
        return simulate(*(row.format(time) for row, time in zip(rows, times, strict=True)))

    assert run("2024-03-01 10:00:00", "2024-03-01T12:00:30+02:00")["waits"] == run(0, 30)["waits"]
    assert "is not an ISO date" in run("01.03.2024 10:00", 0)
    assert "Write whole seconds" in simulate("a,x,0,1-02:00:00,1,")
    assert "nothing arrives before 7000" in simulate("a,x,7000,1,1,", flags=("--timed", "--until", 3600))


def test_a_job_that_can_never_start_is_named_with_the_cause(moorage, tmp_path):
    (nodes := tmp_path / "nodes.csv").write_text("sn,cpu_milli,memory_mib,gpu,model\na,63000,786432,8,A100\n")
    (jobs := tmp_path / "jobs.csv").write_text(f"{HEADER}\nsmall,x,0,5,1,\nwide,x,0,5,8,")

    code, _, err = moorage("simulate", "--timed", "--nodes", nodes, "--jobs", jobs)

    assert code == 0
    assert all(word in err for word in ("wide", "InsufficientCpu", "--cpus-per-gpu 8"))


def test_a_team_in_another_letter_case_is_the_same_and_a_total_is_no_job(simulate):
    rows = ("a,vision,0,5,1,", "b,VISION,0,5,2,")

    assert list(simulate(*rows)["waits"]["byTeam"]) == ["vision"]
    assert "line 4, column name: this row is the total" in simulate(*rows, "Total,,0,10,3,")


def test_a_team_keeps_its_limit_and_its_parent_s_in_any_letter_case(simulate, tmp_path):
    (teams := tmp_path / "teams.csv").write_text("team,parent,gpus\nlab,,1\nvision,LAB,\n")

    summary = simulate(
        "a,Vision,0,5,1,", "b,vision,0,5,1,", flags=("--timed", "--teams", teams, "-o", "json")
    )

    assert summary["waits"]["byTeam"]["Vision"]["p99Seconds"] == 5
