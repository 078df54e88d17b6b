"""History's recorder in a simulated world, with a real SQLite file."""

import asyncio
import contextlib
import functools
import json
import random
from datetime import timedelta

import pytest

from moorage import clock
from moorage.api.periods import day_of, midnight
from moorage.api.v1alpha1.teams import Period
from moorage.errors import MoorageError
from moorage.history.commands.export import export
from moorage.history.commands.sources import controller_source
from moorage.history.decisions.questions import Dimension, PodQuestion, UsageQuestion, WorkloadQuestion
from moorage.history.settings import URL_VARIABLE
from moorage.history.store.answers import answer
from moorage.history.store.database import Database, DatabaseError
from moorage.kube.queries import ask
from moorage.runtime.settings import Settings
from moorage.sandbox.kubelet import EXIT_CODE, RUN_SECONDS
from moorage.teams.decisions.usage import UsageRow
from tests.simulation.staging import SETTINGS, pod, run_staged
from tests.support.builders import node
from tests.support.gangs import members, owed, pod_group, team

pytestmark = pytest.mark.slow


@pytest.fixture
def database(tmp_path, monkeypatch):
    monkeypatch.setenv(URL_VARIABLE, f"sqlite:///{tmp_path}/history.db")
    return Database(f"sqlite:///{tmp_path}/history.db")


async def start(stage, *settings):
    stage.world.settings = Settings(overrides=[*SETTINGS, "history.enabled=true", *settings])
    return await stage.start()


def running_for(seconds, name, exit_code=0, **options):
    return pod(name, annotations={RUN_SECONDS: str(seconds), EXIT_CODE: str(exit_code)}, **options)


def job(name, seconds, exit_code=0, **options):
    template = running_for(seconds, name, exit_code, **options)
    template["metadata"] = {"annotations": template["metadata"]["annotations"]}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name},
        "spec": {"template": template},
    }


def records(database):
    found = answer(database, WorkloadQuestion()).items
    assert len({one.name for one in found}) == len(found)
    return {one.name: one for one in found}


@contextlib.contextmanager
def outage(monkeypatch, *, after_committing=False):
    usual = Database.writing

    @contextlib.contextmanager
    def failing(self):
        if after_committing:
            with usual(self) as connection:
                yield connection
        raise DatabaseError("no answer")

    with monkeypatch.context() as patched:
        patched.setattr(Database, "writing", failing)
        patched.setattr(Database, "migrate", lambda _: None)
        yield


def test_each_workload_has_one_record_that_says_how_it_ended(database):
    async def scenario(stage):
        await stage.create(node("a", cards=8), node("b", cards=1, model="T4"))
        await start(stage)
        on_b = {"cards": 1, "nodeSelector": {"kubernetes.io/hostname": "b"}}
        await stage.create(pod("victim", **on_b), pod("no-card", schedulerName="default-scheduler"))
        await stage.bound("victim")
        await stage.create(
            running_for(5, "urgent", urgent=True, **on_b),
            running_for(5, "crash", 3, mib=4000),
            pod("slow", cards=1, activeDeadlineSeconds=4),
            pod("dropped", cards=1),
            pod("huge", cards=9),
            job("good", 5, cards=1),
            job("bad", 5, 7, cards=1),
            pod_group("ring", 2),
            *members("ring", 2, cards=1),
        )
        await asyncio.sleep(10)
        await stage.delete(stage.pod("dropped"), grace=30)
        await asyncio.sleep(10)

    run_staged(scenario)

    found = {
        name: (r.kind, r.state, r.exit_code, r.cards, r.evictions) for name, r in records(database).items()
    }
    assert found == {
        "victim": ("Pod", "Evicted", None, 1, 1),
        "urgent": ("Pod", "Completed", 0, 1, 0),
        "crash": ("Pod", "Failed", 3, 1, 0),
        "slow": ("Pod", "TimedOut", 137, 1, 0),
        "dropped": ("Pod", "Cancelled", None, 1, 0),
        "huge": ("Pod", "Pending", None, 9, 0),
        "good": ("Job", "Completed", 0, 1, 0),
        "bad": ("Job", "Failed", 7, 1, 0),
        "ring": ("PodGroup", "Running", None, 2, 0),
    }
    assert {(one.user, one.team) for one in records(database).values()} == {(None, "namespace/default")}


def test_gpu_hours_agree_with_usage_over_midnight_a_new_leader_and_a_change_of_team(database):
    async def scenario(stage):
        loop = asyncio.get_running_loop()
        loop.elapsed += midnight(day_of(clock.now()) + timedelta(1)) - clock.now() - 400
        await stage.world.cluster.namespace("nlp")
        await stage.create(node("a", cards=8), node("b", cards=4, model="T4"), team("vision", "default"))
        await start(stage, "history.saveSeconds=1")
        await stage.create(pod("forever", cards=2), pod("shared", mib=4000, namespace="nlp"))
        dice = random.Random(0)
        for number in range(24):
            size = dice.choice([{"cards": 1}, {"cards": 2}, {"mib": 8000}])
            namespace = dice.choice(["default", "nlp"])
            await stage.create(
                running_for(dice.randrange(20, 120), f"p{number}", namespace=namespace, **size)
            )
            await asyncio.sleep(dice.uniform(20, 45))
            if number == 5:
                await stage.create(team("speech", "nlp"))
            if number == 17:
                # `usage` itself loses what ends between its last save and a new leader.
                await asyncio.sleep(140)
                await stage.restart()
        client = stage.world.cluster.client
        metered = await ask(client, "moorage-system", "usage", {"period": "day"}, list[UsageRow])
        totals = await controller_source(client)(UsageQuestion(by=(Dimension.TEAM,), period=Period.DAY))
        return {(row.period, row.team): row.gpu_hours for row in metered}, totals.items

    metered, recorded = run_staged(scenario)

    assert len(metered) == 5
    assert {(day, name): hours for day, (name,), hours in recorded} == pytest.approx(metered, rel=0.01)
    assert len(records(database)) == 26


@pytest.mark.parametrize("after_committing", [False, True])
def test_an_outage_holds_up_no_bind_and_loses_nothing(database, monkeypatch, after_committing):
    async def scenario(stage):
        await stage.create(node("a", cards=2))
        await start(stage)
        await asyncio.sleep(3)
        with outage(monkeypatch, after_committing=after_committing):
            await stage.create(running_for(36, "brief", cards=1))
            await asyncio.sleep(1)
            assert stage.pod("brief")["spec"]["nodeName"] == "a"
            await asyncio.sleep(40)
            await stage.delete(stage.pod("brief"))
            await asyncio.sleep(5)
        await asyncio.sleep(15)

    run_staged(scenario)

    brief = records(database)["brief"]
    assert (brief.state, brief.pods, brief.gpu_hours) == ("Completed", 1, pytest.approx(0.01, abs=0.0003))


def test_a_full_buffer_drops_only_pods_that_have_ended_and_counts_them(database, monkeypatch):
    async def scenario(stage):
        await stage.create(node("a", cards=8))
        leader = await start(stage, "history.bufferPods=1")
        await stage.create(running_for(20, "begun", cards=1))
        await asyncio.sleep(5)
        with outage(monkeypatch):
            await stage.create(pod("kept", cards=1), pod("waits-its-turn", cards=1))
            await asyncio.sleep(30)
        await asyncio.sleep(20)
        return leader.runtime.metrics.get_sample_value("moorage_history_dropped_total")

    assert run_staged(scenario) == 1
    states = {name: one.state for name, one in records(database).items()}
    assert states == {"begun": "Unknown", "kept": "Running", "waits-its-turn": "Running"}


def test_a_new_leader_records_what_ended_meanwhile_and_gives_up_what_vanished(database):
    async def scenario(stage):
        await stage.create(node("a", cards=8))
        leader = await start(stage)
        await stage.create(job("ended", 18, cards=2), job("vanished", 999, cards=1), pod("stays", cards=1))
        began = clock.now()
        await asyncio.sleep(9)
        leader.kill()
        await stage.delete(job("vanished", 0))
        await asyncio.sleep(60)
        await start(stage)
        await asyncio.sleep(5)
        return clock.now() - began

    elapsed = run_staged(scenario)

    found = {name: (one.state, one.gpu_hours * 3600) for name, one in records(database).items()}
    seconds = functools.partial(pytest.approx, abs=3)
    assert found == {
        "ended": ("Completed", seconds(36)),
        "vanished": ("Unknown", seconds(8)),
        "stays": ("Running", seconds(elapsed)),
    }


def test_an_export_replayed_unchanged_gives_the_waits_back(database, moorage, tmp_path):
    async def scenario(stage):
        await stage.world.cluster.namespace("nlp")
        await stage.create(node("a", cards=4), node("b", cards=2, model="T4"))
        await stage.create(team("vision", "default"), owed("nlp", 2))
        leader = await start(stage)
        on_t4 = {"nodeSelector": {"kubernetes.io/hostname": "b"}}
        on_a10 = {"nodeSelector": {"kubernetes.io/hostname": "a"}}
        gang = members("ring", 2, cards=2, annotations={RUN_SECONDS: "30"}, **on_a10)
        for pause, manifests in (
            (5, [running_for(40, "first", cards=3, **on_a10), job("borrower", 50, cards=2, **on_t4)]),
            (5, [pod_group("ring", 2), *gang]),
            (5, [running_for(20, "owed", cards=2, namespace="nlp", **on_t4), pod("never", mib=90000)]),
            (110, [running_for(15, f"half-{n}", mib=8000, **on_a10) for n in range(3)]),
        ):
            await stage.create(*manifests)
            await asyncio.sleep(pause)
        ledger = leader.runtime.ledger
        hosts = [one.host for one in ledger.host_states()]
        teams = {name: ledger.teams.allowance(name) for name in ("vision", "nlp")}
        await export(controller_source(stage.world.cluster.client), PodQuestion(), hosts, teams, tmp_path)

    run_staged(scenario)
    replay = json.loads(moorage("simulate", "--history", tmp_path, "-o", "json")[1])

    everyone = replay["teams"][-1]
    assert records(database)["borrower"].evictions == 1
    assert everyone["recorded"]["p99Seconds"] > 25
    assert (everyone["before"]["jobs"], everyone["before"]["started"]) == (8, 7)
    assert replay["largestErrorSeconds"] <= 2, (tmp_path / "pods.csv").read_text()


@pytest.mark.parametrize(("url", "saying"), [("", "has no database"), ("mysql://db/x", "neither PostgreSQL")])
def test_without_a_usable_url_pods_are_bound_and_an_asker_is_told_why(monkeypatch, url, saying):
    monkeypatch.setenv(URL_VARIABLE, url)

    async def scenario(stage):
        await stage.create(node("a"), pod("p", cards=1))
        await start(stage)
        await stage.bound("p")
        with pytest.raises(MoorageError, match=saying):
            await controller_source(stage.world.cluster.client)(WorkloadQuestion())

    run_staged(scenario)
