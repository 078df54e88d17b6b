"""Each rule of the soak's checker, on a history that keeps it and on one that breaks it."""

import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.soak.checker import Checker
from tests.soak.history import Event, GapError
from tests.soak.memory import Memory
from tests.soak.promises import MOST_RENEWALS_WAITED
from tests.soak.stored import LEADER, ROLE, name_of
from tests.soak.tally import SIGNS_OF_LIFE, Tally
from tests.support.builders import node, pod

NOW = 1000
CARD = "GPU-a-0"
IN_SLOT = {"moorage.dev/slot": "launch-0"}


def stamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def named(name, **fields):
    return {"metadata": {"name": name}, **fields}


def running(name, mib=16000, *, given=None, phase="Running", status=None, **options):
    made = pod(name, mib=mib, on="a", holding=f"{CARD},NVIDIA,{given or mib},0:;", **options)
    made["metadata"]["uid"] = name
    made["metadata"]["annotations"]["hami.io/bind-time"] = str(NOW)
    return made | {"status": {"phase": phase, **(status or {})}}


def slot(start=NOW - 10, end=NOW + 100, team="vision"):
    cards = [{"id": CARD, "memoryMiB": 16000}]
    times = {"startTime": stamp(start), "endTime": stamp(end)}
    return {"commitment": "launch", "team": team, "targetHost": "a", "cards": cards, **times}


PROMISE = {"team": "vision", "gpus": {"count": 1}, "end": stamp(NOW + 100)}


class Story:
    def __init__(self):
        self.checker, self.now = Checker(), NOW
        self.put("nodes", node("a"))

    def write(self, kind, key, item=None):
        self.checker.take(Event(self.checker.world.revision + 1, self.now, kind, key, item))

    def put(self, kind, *items):
        for item in items:
            self.write(kind, name_of(item), item)

    def book(self, **window):
        self.put("reservations", named("launch-0", spec=slot(**window)))

    def renew(self, times, seconds=1):
        for _ in range(times):
            self.now += seconds
            self.write("leases", LEADER, {"spec": {"holderIdentity": "x", "renewTime": stamp(self.now)}})

    @property
    def failed(self):
        return {check: list(found) for check, found in self.checker.breaches.items() if found}


@pytest.fixture
def story():
    return Story()


def test_the_checker_loads_none_of_the_product():
    code = "import sys, tests.soak.checker; print([m for m in sys.modules if m.startswith('moorage')])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2]) == b"[]\n"


def test_a_missing_write_is_a_gap(story):
    with pytest.raises(GapError, match="revision 4 follows 2"):
        story.checker.take(Event(4, NOW, "", "", None))


def test_a_card_that_is_overbooked_for_one_write_is_seen(story):
    story.put("pods", running("done", phase="Succeeded"), running("one", 8000), running("two", 8000))
    assert story.failed == {}
    story.put("pods", running("three", 1))
    story.write("pods", "default/three")
    assert story.failed == {"cards": [CARD]}


def test_a_pod_cannot_hide_behind_a_small_allocation(story):
    story.put("pods", running("large", 9000, given=100))
    assert story.failed == {"cards": ["default/large"]}


def test_a_team_stays_within_its_limit(story):
    story.put("teams", named("small", spec={"namespaces": ["default"], "limit": {"gpus": 0.5}}))
    story.put("pods", running("one", 8000), running("other", 4000, namespace="elsewhere"))
    assert story.failed == {}
    story.put("pods", running("two", 2000))
    assert story.failed == {"budget": ["team small"]}


@pytest.mark.parametrize(("read_at", "failed"), [(NOW, {"promises": ["launch"]}), (NOW + 100, {})])
def test_a_promise_needs_its_slots_until_it_ends(story, read_at, failed):
    story.book()
    story.put("commitments", named("launch", status={"acceptedSpec": PROMISE}))
    assert story.failed == {}
    story.now = read_at
    story.write("reservations", "launch-0")
    assert story.failed == failed


def test_a_stored_change_holds_the_slots_that_it_is_yet_to_write(story):
    entry = {"name": "launch", "spec": PROMISE, "slots": {"launch-0": slot()}}
    story.put("commitmentchanges", named("change", spec={"entries": [entry]}))
    story.put("commitments", named("launch", status={"acceptedSpec": PROMISE}))
    assert story.failed == {}
    story.write("commitmentchanges", "change")
    assert story.failed == {"promises": ["launch"]}


@pytest.mark.parametrize(("start", "broken"), [(NOW + 100, False), (NOW + 99, True)])
def test_a_card_is_promised_to_one_team_at_a_time(story, start, broken):
    story.book()
    story.put("reservations", named("next-0", spec=slot(start, NOW + 200, "speech")))
    assert story.failed == ({"promises": ["next-0"]} if broken else {})


@pytest.mark.parametrize("booked_first", [True, False])
@pytest.mark.parametrize(
    ("options", "broken"),
    [
        ({}, True),
        ({"activeDeadlineSeconds": 51}, True),
        ({"activeDeadlineSeconds": 50}, False),
        ({"labels": {"moorage.dev/preemptible": "true"}}, False),
        ({"namespace": "vision"}, False),
    ],
)
def test_only_those_who_will_leave_may_run_on_a_promised_card(story, options, broken, booked_first):
    steps = [lambda: story.book(start=NOW + 50), lambda: story.put("pods", running("p", **options))]
    for step in steps if booked_first else reversed(steps):
        step()
    assert story.failed == ({"promises": ["launch-0"]} if broken else {})


@pytest.mark.parametrize("cancelled", [True, False])
def test_an_owner_is_not_evicted_from_its_slot(story, cancelled):
    owner = {"namespace": "vision", "labels": {ROLE: "owner"}, "annotations": IN_SLOT}
    story.book()
    story.put("pods", running("p", **owner))
    if cancelled:
        story.write("reservations", "launch-0")
    conditions = [{"type": "DisruptionTarget", "reason": "Evicted"}]
    story.put("pods", running("p", status={"conditions": conditions}, **owner))
    assert story.failed == ({} if cancelled else {"promises": ["vision/p"]})


def test_a_node_is_not_rebooted_under_a_slot(story):
    template = {"metadata": {"annotations": {"moorage.dev/interrupt": "reboot 1"}}, "spec": {"nodeName": "a"}}
    story.put("jobs", named("first", spec={"template": template}))
    assert story.failed == {}
    story.book()
    story.put("jobs", named("second", spec={"template": template}))
    assert story.failed == {"promises": ["a"]}


def test_an_owner_is_kept_waiting_only_by_a_leader_that_is_at_work(story):
    story.book(end=NOW + 10_000)
    story.put("pods", pod("p", namespace="vision", labels={ROLE: "owner"}, cards=1) | {"status": {}})
    story.renew(100, seconds=5)
    story.renew(MOST_RENEWALS_WAITED)
    assert story.failed == {}
    story.renew(1)
    assert story.failed == {"promises": ["vision/p"]}


def rental(claim, end, attempt=1, start=NOW - 50):
    name = f"moorage-x-{claim}-{attempt}"
    return {"name": name, "createdAt": start, "deletedAt": end, "hourlyUSD": 1}


def claim(name, attempt=None):
    status = {"attempt": {"instanceName": f"moorage-x-{name}-{attempt}"}} if attempt else {}
    return named(name, spec={"podRef": {"uid": name}}, status=status)


def test_the_bill_is_held_against_the_pools_budget(story):
    story.put("nodepools", named("cloud", spec={"budget": {"maxHourlyUSD": 1}}))
    story.checker.read_bill([rental("a", NOW), rental("b", None, start=NOW)])
    assert story.failed == {}
    story.checker.read_bill([rental("a", NOW), rental("b", None, start=NOW - 1)])
    assert story.failed == {"budget": ["the pool"]}


@pytest.mark.parametrize(
    ("claims", "end", "leaked"),
    [
        ([claim("a", 1), claim("a")], NOW - 1, []),
        ([claim("a", 1), claim("a")], NOW + 1, ["moorage-x-a-1"]),
        ([claim("a", 1)], None, ["a"]),
        ([], NOW - 1, ["moorage-x-a-1"]),
    ],
)
def test_an_instance_is_on_record_for_its_whole_life_and_ends(story, claims, end, leaked):
    story.put("nodeclaims", *claims)
    story.checker.read_bill([rental("a", end)], final=True)
    assert story.failed == ({"leaks": leaked} if leaked else {})


def test_a_job_that_did_nothing_or_fell_silent_fails_the_run(monkeypatch):
    tally, began = Tally(None), time.time()
    for job, sign in SIGNS_OF_LIFE.items():
        if job != "burst":
            tally.count(sign)
    assert list(tally.idle_jobs()) == ["burst: no pods bound to the cloud"]
    monkeypatch.setattr(time, "time", lambda: began + 400)
    assert len(list(tally.idle_jobs())) == len(SIGNS_OF_LIFE)


@pytest.mark.parametrize(("mib_per_minute", "growing"), [(0, False), (1, True)])
def test_short_lives_do_not_hide_a_leak(mib_per_minute, growing):
    memory = Memory()
    for second in range(1800):
        pid, age = (0, second) if second < 900 else (second // 60, second % 60)
        memory.note("leader", pid, second, 200 + mib_per_minute * age / 60)
    assert bool(list(memory.growing())) == growing
