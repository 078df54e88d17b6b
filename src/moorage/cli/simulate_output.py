"""The tables that `moorage simulate` prints."""

from typing import TYPE_CHECKING

from moorage.cli.output import print_table, say

if TYPE_CHECKING:
    from moorage.simulator.summary import Summary
    from moorage.simulator.waits import WaitReport, Waits
    from moorage.simulator.what_if import Comparison, TeamWaits

_WAIT_HEADS = ("JOBS", "STARTED", "MEAN WAIT s", "p50 s", "p99 s")


def print_summaries(summaries: "list[Summary]") -> None:
    first = summaries[0]
    figures = {
        "MEAN ALLOCATED %" if first.peak is not None else "ALLOCATED %": "allocation",
        "AT 100% LOAD": "at100",
        "AT 130% LOAD": "at130",
        "WHILE ARRIVING %": "allocation_while_arriving",
        "PEAK %": "peak",
        "MEAN WAIT s": "mean_wait_seconds",
        "BACKFILL": "backfill",
        "PREEMPTED": "preempted",
        "LOST GPU-HOURS": "lost_gpu_hours",
        "GANGS": "gangs",
        "STARTED": "gangs_started",
        "LONGEST GANG WAIT s": "longest_gang_wait_seconds",
        "IN FEWEST DOMAINS %": "gangs_in_fewest_domains",
    }
    shown = {
        head: name for head, name in figures.items() if any(getattr(s, name) is not None for s in summaries)
    }
    print_table(
        ("POLICY", "PODS", "PLACED", *shown),
        (
            (s.policy, round(s.pods), round(s.placed), *(_cell(getattr(s, n)) for n in shown.values()))
            for s in summaries
        ),
    )
    for summary in summaries:
        if summary.waits is None:
            continue
        if len(summaries) > 1:
            say()
            say(
                f"{summary.policy}, backfill {summary.backfill}:"
                if summary.backfill
                else f"{summary.policy}:"
            )
        _print_waits(summary.waits, summary.teams or {})


def print_comparison(comparison: "Comparison") -> None:
    rows = []
    for team in comparison.teams:
        rows += [(team.team, name, *_wait_cells(waits)) for name, waits in series_of(team).items()]
    print_table(("TEAM", "WAITS", *_WAIT_HEADS), rows)
    if comparison.mean_error_seconds is not None:
        say()
        say(
            f"Replayed unchanged, a job's wait is {comparison.mean_error_seconds:.1f} s from its recorded "
            f"one on average, and {comparison.largest_error_seconds:.0f} s at most."
        )


def series_of(team: "TeamWaits") -> "dict[str, Waits]":
    named = {
        "recorded": team.recorded,
        "before" if team.after else "replayed": team.before,
        "after": team.after,
    }
    return {name: waits for name, waits in named.items() if waits}


def _print_waits(report: "WaitReport", gpu_time: dict[str, float]) -> None:
    if gpu_time:
        say()
        print_table(
            ("TEAM", "% OF GPU TIME", *_WAIT_HEADS),
            ((team, _cell(gpu_time.get(team)), *_wait_cells(own)) for team, own in report.by_team.items()),
        )
    say()
    rows = report.by_gpus | {"all": report.all}
    print_table(("GPUS", *_WAIT_HEADS), ((size, *_wait_cells(own)) for size, own in rows.items()))


def _wait_cells(waits: "Waits") -> tuple[object, ...]:
    seconds = (waits.mean_seconds, waits.p50_seconds, waits.p99_seconds)
    return waits.jobs, waits.started, *("-" if value is None else round(value) for value in seconds)


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)
