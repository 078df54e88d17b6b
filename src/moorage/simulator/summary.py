"""Boils the runs of one policy down to figures and a curve."""

import itertools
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


def summarise(policy: str, runs: Sequence[Run], *, timed: bool) -> tuple[Summary, Curve]:
    counts = (len(runs), fmean(len(run.arrivals) for run in runs), fmean(len(run.seats) for run in runs))
    if timed:
        (run,) = runs
        steps = [(level, later - when) for (when, level), (later, _) in itertools.pairwise(run.curve)]
        mean = fmean(*zip(*steps, strict=True)) if steps else run.curve[-1][1]
        wait = fmean([seat.waited for seat in run.seats.values()] or [0])
        peak = max(level for _, level in run.curve)
        return Summary(policy, *counts, mean, peak=peak, mean_wait_seconds=wait), run.curve
    by_load = [run.by_load() for run in runs]
    reached = sorted({percent for levels in by_load for percent in levels})
    curve = {
        percent: fmean(levels[percent] for levels in by_load if percent in levels) for percent in reached
    }
    final = fmean(run.curve[-1][1] if run.curve else 0 for run in runs)
    return Summary(policy, *counts, final, curve.get(100), curve.get(130)), list(curve.items())
