"""The tables of `moorage team`."""

from typing import TYPE_CHECKING

from moorage.cli.output import print_table, say
from moorage.errors import some

if TYPE_CHECKING:
    from moorage.teams.commands.overview import Overview

_QUOTA_HEADERS = ("QUOTA", "SHARE", "HELD", "BORROWED", "WAITING", "LIMIT", "GPU-HOURS")
_PLAIN_HEADERS = ("GPUS", "LIMIT", "GPU-HOURS", "WAITING")


def print_teams(teams: "list[Overview]") -> None:
    """They come in the order of the tree. With quotas, WAITING is in GPUs, as its neighbours are."""
    headers = _QUOTA_HEADERS if any(team.standing for team in teams) else _PLAIN_HEADERS
    rows = (
        (name, f"{team.weight:g}", *_figures(team), ",".join(team.namespaces))
        for name, team in zip(_drawn_names(teams), teams, strict=True)
    )
    print_table(("TEAM", "WEIGHT", *headers, "NAMESPACES"), rows)
    by_problem: dict[str, list[str]] = {}
    for team in teams:
        if team.problem:
            by_problem.setdefault(team.problem, []).append(team.name)
    for problem, names in by_problem.items():
        say(f"Team{'s' * (len(names) > 1)} {some(names)}: {problem}")


def _drawn_names(teams: "list[Overview]") -> list[str]:
    """Drawn from the bottom up, where it is known at which levels another sibling follows."""
    names = []
    more_follow: set[int] = set()
    for team in reversed(teams):
        stems = "".join("│ " if level in more_follow else "  " for level in range(1, team.level))
        branch = ("├─" if team.level in more_follow else "└─") if team.level else ""
        names.append(stems + branch + team.name)
        more_follow = {level for level in more_follow if level < team.level} | {team.level}
    return names[::-1]


def _figures(team: "Overview") -> tuple[object, ...]:
    own = team.standing
    if own is None:
        return f"{team.gpus:g}", _limit(team), _budget(team), team.waiting_pods
    amounts = (f"{gpus:g}" for gpus in (own.share, own.held, own.borrowed, own.waiting))
    return own.quota, *amounts, _limit(team), _budget(team)


def _limit(team: "Overview") -> str:
    if (limit := team.limit) is None:
        return "-"
    total = [] if limit.gpus is None else [f"{limit.gpus:g}"]
    return ",".join([*total, *(f"{model}={gpus:g}" for model, gpus in limit.models.items())]) or "-"


def _budget(team: "Overview") -> str:
    used = team.budget_use.used_gpu_hours if team.budget_use else 0
    return f"{used:.2f} of {team.budget.gpu_hours:g} a {team.budget.period}" if team.budget else "-"
