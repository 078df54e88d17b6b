import random
from collections import Counter
from datetime import date

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from moorage.api.periods import day_of, period_label
from moorage.api.v1alpha1.teams import Period
from moorage.errors import InputError
from moorage.history.decisions.questions import Dimension, PodQuestion, UsageQuestion, WorkloadQuestion
from moorage.history.decisions.records import Holding, State
from moorage.history.store import schema, writes
from moorage.history.store.answers import answer
from moorage.history.store.database import Database, DatabaseError
from tests.support.history import DAY, HOUR, MARCH, new_history, sighting, store
from tests.support.postgres import running_postgres


@pytest.fixture(scope="module")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database(request, tmp_path):
    is_sqlite = request.param == "sqlite"
    url = (
        f"sqlite:///{tmp_path}/history.db"
        if is_sqlite
        else request.getfixturevalue("postgres").new_database()
    )
    database = new_history(url)
    yield database
    database.close()


def workloads(database, **filters):
    return answer(database, WorkloadQuestion(**filters)).items


def hours(database, *by, **options):
    totals = answer(database, UsageQuestion(by=tuple(map(Dimension, by)), **options))
    return {(period, *names): total for period, names, total in totals.items}


def test_the_migrations_make_the_schema_once_and_a_later_one_is_refused(database):
    database.migrate()
    with database.writing() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
        connection.execute(text(f"UPDATE {schema.VERSION_TABLE} SET version_num = '99'"))

    with pytest.raises(DatabaseError, match="later version"):
        database.migrate()


def test_news_that_comes_twice_or_late_doubles_nothing(database):
    waiting, running, ended = sighting("a"), sighting("a", 0, 60), sighting("a", 0, 60, 60 + HOUR)
    # A new leader knows the start only in whole seconds.
    again = sighting("a", 0, 59)._replace(holdings=(Holding(MARCH + 900, "vision", {"A10": 1}),))

    for news in (waiting, running, running, again, waiting, ended, ended, running, again):
        store(database, news, through=2 * HOUR)

    (record,) = workloads(database)
    assert (record.pods, record.wait_seconds, record.gpu_hours, record.state) == (1, 60, 1, State.COMPLETED)
    assert hours(database, "user") == {("all", "ann"): 1}


def test_a_pod_whose_cards_or_team_change_is_charged_for_each_stretch(database):
    changes = (
        Holding(MARCH, "vision", {"A10": 2}),
        Holding(MARCH + HOUR, "vision", {"A10": 1, "T4": 0.5}),
        Holding(MARCH + 2 * HOUR, "speech", {"A10": 1}),
    )

    for _ in range(2):
        store(database, sighting("a", 0, 0)._replace(holdings=changes), through=5 * HOUR)

    assert hours(database, "team", "model") == {
        ("all", "speech", "A10"): 3,
        ("all", "vision", "A10"): 3,
        ("all", "vision", "T4"): 0.5,
    }


def test_a_pod_that_went_unseen_ends_when_it_was_last_seen_unless_its_news_comes_after_all(database):
    store(database, sighting("lost", 0, 0), sighting("late", 0, 0), through=HOUR)

    writes.give_up(database, writes.unfinished(database).pods)
    store(database, sighting("late", 0, 0, 2 * HOUR), through=9 * HOUR)

    found = {one.name: (one.state, one.gpu_hours) for one in workloads(database)}
    assert found == {"lost": (State.UNKNOWN, 1), "late": (State.COMPLETED, 2)}


@pytest.mark.parametrize("period", [None, *Period])
def test_usage_is_what_counting_hour_by_hour_gives(database, period):
    dice = random.Random(1)
    through = 70 * 24
    runs = []
    for number in range(40):
        start = dice.randrange(through)
        end = dice.choice([None, min(start + dice.choice([0, 1, 24, 30, 900]), through)])
        runs.append((f"pod-{number}", dice.choice("ab"), dice.choice([0.25, 8]), start, end))
    seen = (
        sighting(name, start * HOUR, start * HOUR, end and end * HOUR, user=user, gpus=gpus)
        for name, user, gpus, start, end in runs
    )
    store(database, *seen, through=through * HOUR)
    since, until = date(2027, 3, 10), date(2027, 5, 5)

    expected = Counter()
    for _, user, gpus, start, end in runs:
        for day in (day_of(MARCH + hour * HOUR) for hour in range(start, through if end is None else end)):
            if since <= day <= until:
                expected[period_label(period, day), user] += gpus
    assert hours(database, "user", period=period, since=since, until=until) == pytest.approx(expected)


def test_a_job_is_one_record_that_ends_as_the_job_does(database):
    of_the_job = {"job": "train", "job_state": State.RUNNING, "gpus": 2}
    store(
        database,
        sighting("first", 0, 10, 20, state=State.EVICTED, exit_code=143, **of_the_job),
        sighting("second", 21, 30, 40, state=State.FAILED, exit_code=3, **of_the_job),
        sighting("third", 22, 35, 50, exit_code=0, **of_the_job),
    )
    assert [(one.state, one.ended) for one in workloads(database, states=(State.PENDING,))] == [
        ("Pending", None)
    ]

    store(database, jobs={"train": State.FAILED})

    (job,) = workloads(database)
    assert (job.state, job.exit_code, job.evictions, job.pods, job.cards) == (State.FAILED, 3, 1, 3, 4)
    assert workloads(database, states=(State.COMPLETED,)) == []


def test_a_gangs_name_that_is_used_again_is_another_record(database):
    store(database, sighting("a", 0, 1, 50, gang="g"), sighting("c", 100, 101, gang="g"))
    store(database, sighting("d", 100, 101, gang="g"))

    assert [(one.name, one.pods, one.state) for one in workloads(database)] == [
        ("g", 2, State.RUNNING),
        ("g", 1, State.COMPLETED),
    ]


def test_each_filter_leaves_the_others_out(database):
    store(
        database,
        sighting("old", 0, 0, HOUR),
        sighting("theirs", DAY, DAY, namespace="nlp", team="namespace/nlp", user="", model="NVIDIA A100"),
        sighting("new", 3 * DAY),
    )

    def names(**filters):
        return [one.name for one in workloads(database, **filters)]

    assert names() == ["new", "theirs", "old"]
    assert names(namespace="nlp") == names(team="nlp") == names(user="(unknown)") == ["theirs"]
    assert names(model="a10") == ["old"]
    assert names(since=MARCH + 2 * DAY) == ["new", "theirs"]
    assert names(until=MARCH + DAY) == ["old"]
    assert [pod.name for pod in answer(database, PodQuestion(namespace="nlp")).items] == ["theirs"]


def test_names_stay_text_in_sql(database):
    name = "x'); DROP TABLE moorage_pods; -- %s :a \\ é"
    store(
        database, sighting(name, 0, 0, HOUR, user=name, model=name), sighting("b", 0, 0, HOUR), through=HOUR
    )

    assert [one.user for one in workloads(database, user=name, name=name)] == [name]
    assert workloads(database, user="%") == workloads(database, user="' OR ''='") == []
    assert hours(database, "user", "model", user=name) == {("all", name, name): 1}


@pytest.mark.parametrize(
    "url",
    [
        "hunter2",
        "mysql://u:hunter2@db/x",
        "sqlite://",
        "postgresql://u:hunter2@db:port/x",
        "postgres://u:a@hunter2@db/x",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(InputError) as refusal:
        Database(url)

    assert "hunter2" not in str(refusal.value)
