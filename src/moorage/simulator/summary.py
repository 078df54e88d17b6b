"""Boils the runs of one policy down to figures and a curve."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import msgspec

from moorage.simulator.replay import Run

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


def summarise(policy: str, runs: Sequence[Run], *, timed: bool) -> tuple[Summary, Curve]:
    counts = (len(runs), fmean(len(run.arrivals) for run in runs), fmean(len(run.seats) for run in runs))
    if timed:
        (run,) = runs
        steps = [(level, later - when) for (when, level), (later, _) in itertools.pairwise(run.curve)]
        peak = max((level for _, level in run.curve), default=0)
        mean = fmean(*zip(*steps, strict=True)) if steps else peak
        wait = fmean([seat.waited for seat in run.seats.values()] or [0])
        summary = Summary(policy, *counts, mean, peak=peak, mean_wait_seconds=wait, teams=_team_shares(run))
        summary.preempted = run.preempted or None
        if gangs := {
            pod.gang for pod in run.arrivals if pod.gang and run.curve and pod.arrives <= run.curve[-1][0]
        }:
            waits = {run.arrivals[position].gang: seat.waited for position, seat in run.seats.items()}
            waits.pop("", None)
            summary.gangs, summary.gangs_started = len(gangs), len(waits)
            summary.longest_gang_wait_seconds = max(waits.values(), default=None)
        return summary, run.curve
    by_load = [run.by_load() for run in runs]
    reached = sorted({percent for levels in by_load for percent in levels})
    curve = {
        percent: fmean(levels[percent] for levels in by_load if percent in levels) for percent in reached
    }
    final = fmean(run.curve[-1][1] if run.curve else 0 for run in runs)
    return Summary(policy, *counts, final, curve.get(100), curve.get(130)), list(curve.items())


def _team_shares(run: Run) -> dict[str, float] | None:
    given: dict[str, float] = defaultdict(float)
    for ((when, _), (later, _)), levels in zip(itertools.pairwise(run.curve), run.team_curve, strict=False):
        for team, level in levels.items():
            given[team] += level * (later - when)
    total = sum(given.values())
    return {team: 100 * part / total for team, part in sorted(given.items())} if total else None
