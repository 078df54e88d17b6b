"""How long jobs waited in a timed run. A gang is one job, and so is any other pod."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import NamedTuple

import msgspec

from moorage.simulator.replay import PlacedPod, Run
from moorage.simulator.trace import MILLI, NO_TEAM


class Waits(msgspec.Struct, rename="camel"):
    """The seconds are of the jobs that started, and None if none did."""

    jobs: int
    started: int
    mean_seconds: float | None = None
    p50_seconds: float | None = None
    p99_seconds: float | None = None


class WaitReport(msgspec.Struct, rename="camel"):
    all: Waits
    by_team: dict[str, Waits]
    by_gpus: dict[str, Waits]
    """Sizes are grouped by powers of two."""


class _Job(NamedTuple):
    team: str
    gpu_milli: int
    waited: float | None


def report_waits(run: Run) -> WaitReport:
    jobs = _jobs(run)
    by_team: dict[str, list[_Job]] = defaultdict(list)
    by_size: dict[str, list[_Job]] = defaultdict(list)
    for job in sorted(jobs, key=lambda job: job.gpu_milli):
        by_team[job.team].append(job)
        by_size[_size_group(job.gpu_milli)].append(job)
    return WaitReport(
        _waits(jobs),
        {team: _waits(own) for team, own in sorted(by_team.items())},
        {size: _waits(own) for size, own in by_size.items()},
    )


def job_waits(run: Run) -> list[float | None]:
    """In the order of the trace. None for a job that never started."""
    return [job.waited for job in _jobs(run)]


def recorded_waits(run: Run) -> Run:
    """The same jobs, with the waits that the trace says they had."""
    waited = ((position, pod.waited) for position, pod in enumerate(run.arrivals))
    seats = {position: PlacedPod("", (), seconds) for position, seconds in waited if seconds is not None}
    return Run(run.arrivals, seats, run.curve)


def _jobs(run: Run) -> list[_Job]:
    end = run.curve[-1][0] if run.curve else -math.inf
    positions: dict[Hashable, list[int]] = defaultdict(list)
    for position, pod in enumerate(run.arrivals):
        if pod.arrives <= end:
            positions[pod.gang or position].append(position)
    jobs = []
    for own in positions.values():
        pods = [run.arrivals[position] for position in own]
        waits = [run.seats[position].waited for position in own if position in run.seats]
        gpu_milli = sum(pod.gpu_milli for pod in pods)
        jobs.append(_Job(pods[0].team or NO_TEAM, gpu_milli, max(waits, default=None)))
    return jobs


def _size_group(gpu_milli: int) -> str:
    if gpu_milli < MILLI:
        return "under 1" if gpu_milli else "0"
    most = 1 << (math.ceil(gpu_milli / MILLI) - 1).bit_length()
    return str(most) if most <= 2 else f"{most // 2 + 1} to {most}"


def _waits(jobs: Sequence[_Job]) -> Waits:
    seconds = sorted(job.waited for job in jobs if job.waited is not None)
    if not seconds:
        return Waits(len(jobs), 0)

    def percentile(percent: int) -> float:
        """By nearest rank."""
        return seconds[math.ceil(len(seconds) * percent / 100) - 1]

    return Waits(len(jobs), len(seconds), fmean(seconds), percentile(50), percentile(99))
