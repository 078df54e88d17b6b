from datetime import UTC, date, datetime

import msgspec
import pytest

from moorage.api.periods import midnight, next_period
from moorage.api.v1alpha1.node_claims import NodeClaim
from moorage.api.v1alpha1.teams import Period, Team, UsageRecord, Used
from moorage.placement.model.pausable import finish
from moorage.teams.commands.overview import overviews
from moorage.teams.decisions.meter import Meter
from moorage.teams.decisions.status import allowance, team_status
from moorage.teams.decisions.usage import MOST_TEAMS_A_DAY, OTHERS, Usage
from tests.support.builders import node, pod
from tests.support.fleet import typed_pod
from tests.support.gangs import team
from tests.support.offline import Offline
from tests.support.promises import HOUR, World, commitment, custom, stamp

NEW_YEAR = midnight(date(2027, 1, 1))


def totals(usage, period=None):
    return {
        (r.period, r.team): (r.gpu_hours, r.idle_committed_hours, r.cloud_usd) for r in usage.rows(period)
    }


def stored(day, through, **teams):
    record = custom("UsageRecord", day, through=stamp(through), teams=teams)
    return Usage([msgspec.convert(record, UsageRecord)])


def rental(since, hourly):
    times = dict.fromkeys(("requestedAt", "settleAt", "startBy"), stamp(since))
    attempt = {
        "offer": {"provider": "p"},
        "hourlyUSD": hourly,
        "instanceName": "i",
        "instanceID": "i",
        **times,
    }
    claim = custom(
        "NodeClaim", "c", podRef={"namespace": "default", "name": "p", "uid": "u"}, poolRef="cloud"
    )
    return msgspec.convert(claim | {"status": {"attempt": attempt}}, NodeClaim)


def test_shares_idle_slots_and_rentals_are_counted_and_split_at_midnight():
    world = World()
    world.add(node("a", 4))
    world.ledger.teams.put("vision", ["default"])
    world.book(commitment("vision", 2))
    world.run("quarter", mib=4000)
    world.ledger.advance(NEW_YEAR - HOUR)
    rentals = {"c": rental(NEW_YEAR - HOUR, 2.0)}
    meter = Meter(world.ledger, usage := Usage(), rentals, NEW_YEAR - HOUR)

    meter.read(NEW_YEAR + HOUR)
    meter.rental_gone(rentals.pop("c"), NEW_YEAR + 2 * HOUR)
    meter.read(NEW_YEAR + 3 * HOUR)

    assert totals(usage, Period.MONTH) == {
        ("2026-12", "vision"): (0.25, 1.75, 0),
        ("2027-01", "vision"): (0.75, 5.25, 6),
    }
    assert totals(usage, Period.WEEK) == {("2026-12-28", "vision"): (1, 7, 6)}


def test_after_an_outage_what_still_runs_is_counted_once_from_where_the_record_stops(fleet):
    fleet.add(node("a", 4))
    pods = {}
    for name, card, since in (("before", 0, NEW_YEAR - HOUR), ("during", 1, NEW_YEAR + 2 * HOUR)):
        manifest = pod(name, on="a", cards=1, holding=f"GPU-a-{card},NVIDIA,16000,0:;")
        pods[f"default/{name}"] = typed_pod(manifest, creationTimestamp=stamp(since))
    fleet.add(*pods.values())
    usage = stored("2027-01-01", NEW_YEAR + HOUR, **{"namespace/default": {"gpuHours": 1, "cloudUSD": 5}})

    meter = Meter(fleet.ledger, usage, {"c": rental(NEW_YEAR, 5.0)}, NEW_YEAR + 3 * HOUR)
    finish(meter.fill_gap(pods))
    meter.read(NEW_YEAR + 4 * HOUR)

    assert totals(usage) == {("all", "namespace/default"): (6, 0, 20)}


def test_a_pod_that_a_new_leader_has_just_placed_is_not_billed_for_its_wait(fleet):
    fleet.add(node("a", 1), pod("waited", on="a", cards=1, holding="GPU-a-0,NVIDIA,16000,0:;"))
    as_last_watched = typed_pod(pod("waited", cards=1), creationTimestamp=stamp(NEW_YEAR))
    usage = stored("2027-01-01", NEW_YEAR + HOUR)

    meter = Meter(fleet.ledger, usage, {}, NEW_YEAR + 3 * HOUR)
    finish(meter.fill_gap({"default/waited": as_last_watched}))
    meter.read(NEW_YEAR + 4 * HOUR)

    assert totals(usage) == {("all", "namespace/default"): (1, 0, 0)}


def test_a_day_holds_a_bounded_number_of_namespaces_and_loses_no_hours():
    usage = Usage()
    for index in range(MOST_TEAMS_A_DAY + 50):
        usage.add(f"namespace/n{index}", Used(1), NEW_YEAR, NEW_YEAR + 1)
    usage.add("vision", Used(1), NEW_YEAR, NEW_YEAR + 1)

    (teams,) = usage.days.values()
    assert (len(teams), teams[OTHERS], teams["vision"]) == (MOST_TEAMS_A_DAY + 2, Used(50), Used(1))


@pytest.mark.parametrize(
    ("period", "day", "following"),
    [
        (Period.MONTH, date(2027, 1, 31), date(2027, 2, 1)),
        (Period.MONTH, date(2028, 2, 29), date(2028, 3, 1)),
        (Period.WEEK, date(2027, 1, 3), date(2027, 1, 4)),
        (Period.DAY, date(2026, 12, 31), date(2027, 1, 1)),
    ],
)
def test_periods_follow_the_calendar(period, day, following):
    assert next_period(period, day) == following


def test_a_budget_is_spent_until_its_period_ends(fleet):
    usage = stored("2027-01-01", NEW_YEAR + HOUR, vision={"gpuHours": 10})
    vision = msgspec.convert(team("vision", "default", budget={"gpuHours": 10, "period": "week"}), Team)

    def spent_until(now):
        vision.status = team_status(vision, fleet.ledger, usage, now)
        return allowance(vision).spent_until

    monday = datetime(2027, 1, 4, tzinfo=UTC).timestamp()
    assert spent_until(monday - 1) == monday
    assert spent_until(monday) < 0


def test_a_team_s_waiting_pods_are_those_that_wait_for_moorage():
    fleet = Offline()
    fleet.add(team("vision", "default"), pod("ours", cards=1), pod("theirs", schedulerName="other"))

    assert [(row.name, row.waiting_pods) for row in overviews(fleet.runtime)] == [("vision", 1)]
