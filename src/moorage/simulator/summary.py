"""Boils the runs of one policy down to figures and a curve."""

import itertools
from collections.abc import Sequence
from statistics import fmean

import msgspec

from moorage.simulator.replay import Run
from moorage.simulator.trace import NO_TEAM
from moorage.simulator.waits import WaitReport, report_waits

Curve = list[tuple[float, float]]


class Summary(msgspec.Struct, rename="camel", omit_defaults=True):
    """Allocation is in percent of all GPU. Every figure is a mean over the runs."""

    policy: str
    runs: int
    pods: float
    placed: float
    allocation: float
    """At the end of a fill; over time in a timed run."""
    at100: float | None = None
    at130: float | None = None
    peak: float | None = None
    mean_wait_seconds: float | None = None
    backfill: str | None = None
    preempted: int | None = None
    teams: dict[str, float] | None = None
    """Each team's percent of all the GPU time that the teams were given."""
    gangs: int | None = None
    gangs_started: int | None = None
    longest_gang_wait_seconds: float | None = None
    gangs_in_fewest_domains: float | None = None
    """In percent, at the last level of the topology."""
    allocation_while_arriving: float | None = None
    """Up to the last arrival, after which the fleet only drains."""
    lost_gpu_hours: float | None = None
    waits: WaitReport | None = None


def summarise(policy: str, runs: Sequence[Run], *, timed: bool) -> tuple[Summary, Curve]:
    counts = (len(runs), fmean(len(run.arrivals) for run in runs), fmean(len(run.seats) for run in runs))
    if timed:
        (run,) = runs
        return _timed(Summary(policy, *counts, _mean_level(run.curve)), run), run.curve
    by_load = [run.by_load() for run in runs]
    reached = sorted({percent for levels in by_load for percent in levels})
    curve = {
        percent: fmean(levels[percent] for levels in by_load if percent in levels) for percent in reached
    }
    final = fmean(run.curve[-1][1] if run.curve else 0 for run in runs)
    return Summary(policy, *counts, final, curve.get(100), curve.get(130)), list(curve.items())


def _timed(summary: Summary, run: Run) -> Summary:
    last_arrival = max(pod.arrives for pod in run.arrivals)
    summary.allocation_while_arriving = _mean_level([one for one in run.curve if one[0] <= last_arrival])
    summary.peak = max((level for _, level in run.curve), default=0)
    summary.mean_wait_seconds = fmean([seat.waited for seat in run.seats.values()] or [0])
    summary.waits = report_waits(run)
    summary.teams = _team_shares(run)
    summary.preempted = run.preempted or None
    summary.lost_gpu_hours = run.lost_gpu_seconds / 3600
    if gangs := {
        pod.gang for pod in run.arrivals if pod.gang and run.curve and pod.arrives <= run.curve[-1][0]
    }:
        waits = {run.arrivals[position].gang: seat.waited for position, seat in run.seats.items()}
        waits.pop("", None)
        summary.gangs = len(gangs)
        summary.gangs_started = len(waits)
        summary.longest_gang_wait_seconds = max(waits.values(), default=None)
    return summary


def _mean_level(curve: Curve) -> float:
    if not curve or curve[0][0] == curve[-1][0]:
        return max((level for _, level in curve), default=0)
    steps = [(level, later - when) for (when, level), (later, _) in itertools.pairwise(curve)]
    return fmean(*zip(*steps, strict=True))


def _team_shares(run: Run) -> dict[str, float] | None:
    given = {team: seconds for team, seconds in run.gpu_seconds.items() if team not in ("", NO_TEAM)}
    total = sum(given.values())
    return {team: 100 * part / total for team, part in sorted(given.items())} if total else None
