import csv
import io
import json
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
import yaml

from moorage.cli.times import parse_past_time
from moorage.history.decisions.records import State
from tests.support.history import DAY, HOUR, new_history, sighting, store


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    url = f"sqlite:///{tmp_path_factory.mktemp('history')}/history.db"
    store(
        new_history(url),
        sighting(
            "train-0",
            0,
            90,
            90 + 2 * HOUR,
            job="train",
            gpus=4,
            model="NVIDIA H100",
            job_state=State.COMPLETED,
        ),
        sighting(
            "crash", DAY, DAY, DAY + HOUR, user="=cmd|x", model="NVIDIA L4", state=State.FAILED, exit_code=3
        ),
        sighting("notebook", 30 * DAY, 30 * DAY, gpus=0.5, model="NVIDIA L4", namespace="nlp", user=""),
        through=32 * DAY,
    )
    return url


@pytest.fixture
def run(moorage, url):
    def run(*arguments):
        code, out, err = moorage(*arguments, "--database", url)
        assert code == 0, err
        return out

    return run


def test_history_lists_the_newest_first_and_shows_an_unknown_user_as_unknown(run):
    lines = [" ".join(line.split()) for line in run("history", "-A", "--tz", "UTC").splitlines()]

    assert lines[1:] == [
        "nlp pod/notebook (unknown) NVIDIA L4 1 2027-03-31 00:00 UTC 0:00:00 24.000 0 Running -",
        "default pod/crash =cmd|x NVIDIA L4 1 2027-03-02 00:00 UTC 0:00:00 1.000 0 Failed 3",
        "default job/train ann NVIDIA H100 4 2027-03-01 00:00 UTC 0:01:30 8.000 0 Completed 0",
    ]


def test_json_yaml_and_csv_hold_the_same_records_and_no_formula(run):
    asked = ("history", "list", "--state", "failed", "--until", "2027-03-02", "--tz", "UTC", "-o")

    (record,) = json.loads(run(*asked, "json"))
    (row,) = csv.DictReader(io.StringIO(run(*asked, "csv")))

    assert yaml.safe_load(run(*asked, "yaml")) == [record]
    assert (record["user"], record["ended"], record["exitCode"]) == ("=cmd|x", "2027-03-02T01:00:00Z", 3)
    assert (row["user"], row["ended"], row["exit_code"]) == ("'=cmd|x", "2027-03-02T01:00:00Z", "3")


@pytest.mark.parametrize("name", ["train", "job/train", "jobs.batch/train"])
def test_get_shows_a_workload_with_its_pods(run, name):
    assert [pod["name"] for pod in json.loads(run("history", "get", name, "-o", "json"))["attempts"]] == [
        "train-0"
    ]
    assert "train-0" in run("history", "get", name)


@pytest.mark.slow
def test_a_long_history_is_read_page_by_page_with_none_twice(moorage, tmp_path):
    url = f"sqlite:///{tmp_path}/history.db"
    store(new_history(url), *(sighting(f"p{n}", n // 7, job="big" if n % 2 else "") for n in range(1100)))

    listed = json.loads(moorage("history", "--database", url, "-o", "json")[1])
    big = json.loads(moorage("history", "get", "big", "--database", url, "-o", "json")[1])
    _, table, hint = moorage("history", "--database", url)

    assert len({one["id"] for one in listed}) == len(listed) == 551
    assert len({one["name"] for one in big["attempts"]}) == len(big["attempts"]) == 550
    assert (len(table.splitlines()), "--limit 0" in hint) == (101, True)


def test_usage_tells_an_l4_hour_from_an_h100_hour_and_one_user_from_another(run):
    out = run("usage", "--by", "user,model", "--price", "H100=3", "--price", "l4=0.5", "-o", "csv")

    assert out.splitlines() == [
        "period,user,model,gpu_hours,cost_usd",
        "2027-03,,NVIDIA L4,12.0,6.0",
        "2027-03,'=cmd|x,NVIDIA L4,1.0,0.5",
        "2027-03,ann,NVIDIA H100,8.0,24.0",
        "2027-04,,NVIDIA L4,12.0,6.0",
    ]


def test_a_price_alone_gives_each_teams_cost(run):
    out = run(
        "usage", "--price", "H100=3", "--price", "*=1", "--period", "all", "-n", "default", "-o", "json"
    )

    assert json.loads(out) == [{"period": "all", "team": "vision", "gpuHours": 9, "costUSD": 25}]


def test_a_models_whole_name_settles_two_prices_that_fit_it(run):
    prices = ("--price", "NVIDIA=1", "--price", "H100=3", "--price", "nvidia-h100=2")

    assert run("usage", "--by", "user", *prices, "-o", "csv").count(",ann,8.0,16.0") == 1


def test_a_mistyped_price_does_not_fall_back_in_silence(moorage, url):
    _, _, err = moorage("usage", "--price", "H10=3", "--price", "L4=1", "--price", "*=1", "--database", url)

    assert ('"H10" fits no model' in err, "L4" in err) == (True, False)


@pytest.mark.parametrize(
    ("arguments", "code", "saying"),
    [
        (("usage", "--price", "H100=3"), 2, 'no --price names the model "NVIDIA L4"'),
        (("usage", "--price", "H100=2,50"), 2, "such as H100=2.50"),
        (("usage", "--price", "=1"), 2, "such as H100=2.50"),
        (("usage", "--price", "H100=.50", "--price", "*=1"), 2, "Write no $"),
        (("usage", "--price", "NVIDIA=1", "--price", "H100=3"), 2, '"NVIDIA H100" different prices'),
        (("usage", "--price", "H100=1", "--price", "h100=3", "--price", "*=1"), 2, "twice"),
        (("usage",), 2, "Add --by team"),
        (("usage", "--by", "colour"), 2, "team, namespace, user, model"),
        (("history", "--state", "done"), 2, "Completed"),
        (("history", "--since", "soon"), 2, "yesterday, monday or 3d"),
        (("history", "--user", "x" * 500), 2, "a filter cannot be used"),
        (("history", "get", "pod/train"), 1, 'no workload "pod/train"'),
    ],
)
def test_a_mistake_is_named(moorage, url, arguments, code, saying):
    result, out, err = moorage(*arguments, "--database", url)

    assert (result, out, saying in err) == (code, "", True), err


@pytest.mark.parametrize(
    ("text", "is_end", "meant"),
    [
        ("3D", False, "03-28 12:00"),
        ("now", True, "03-31 12:00"),
        ("monday", False, "03-28 22:00"),
        ("Wednesday", False, "03-30 22:00"),
        ("yesterday", True, "03-30 22:00"),
        ("2027-03-28", True, "03-28 22:00"),
        ("2027-03-28 09:00", True, "03-28 07:00"),
    ],
)
def test_times_look_back_and_a_last_day_ends_at_its_own_midnight(text, is_end, meant):
    wednesday = datetime(2027, 3, 31, 12, tzinfo=UTC)

    instant = parse_past_time(text, "--until", wednesday, ZoneInfo("Europe/Berlin"), is_end=is_end)

    assert f"{instant:%m-%d %H:%M}" == meant


def test_reading_makes_no_database(moorage, tmp_path):
    code, _, err = moorage("history", "--database", f"sqlite:///{tmp_path}/none.db")

    assert (code, "there is no history at" in err, list(tmp_path.iterdir())) == (1, True, [])
