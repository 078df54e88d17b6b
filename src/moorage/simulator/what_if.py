"""Changes the fleet or the quotas of a replay, and sets its waits beside those from before."""

import itertools
from collections.abc import Mapping, Sequence
from statistics import fmean

import msgspec
from msgspec.structs import replace

from moorage.api.models import is_model
from moorage.errors import InputError, quoted, some
from moorage.ledger.allowances import UNLIMITED, Allowance, GpuQuota
from moorage.ledger.hosts import Host
from moorage.ledger.team_tree import TeamTree
from moorage.simulator.replay import Run
from moorage.simulator.trace import TracePod
from moorage.simulator.waits import WaitReport, Waits, job_waits, recorded_waits, report_waits

ALL_TEAMS = "(all)"
_MOST_ADDED_NODES = 10_000
_MOST_GPUS = 10**9


class TeamWaits(msgspec.Struct, rename="camel", omit_defaults=True):
    team: str
    before: Waits
    recorded: Waits | None = None
    after: Waits | None = None


class Comparison(msgspec.Struct, rename="camel", omit_defaults=True):
    teams: list[TeamWaits]
    """The last is for all of them."""
    mean_error_seconds: float | None = None
    """With the next: how far a job's wait in the unchanged replay is from its recorded one."""
    largest_error_seconds: float | None = None


def with_nodes(hosts: Sequence[Host], wanted: Mapping[str, str]) -> list[Host]:
    """`wanted` gives a count for a node's name or for a model. The new nodes are copies of that one."""
    names = {host.name for host in hosts}
    fresh_names = (name for number in itertools.count(1) if (name := f"added-{number}") not in names)
    added = []
    for like, count in wanted.items():
        if not (count.isascii() and count.isdecimal() and len(count) < 9 and int(count) <= _MOST_ADDED_NODES):
            raise InputError(f"--add-nodes: {quoted(count)} is not a count from 0 to {_MOST_ADDED_NODES}")
        original = _node_like(hosts, like)
        added += [replace(original, name=next(fresh_names)) for _ in range(int(count))]
    return [*hosts, *added]


def _node_like(hosts: Sequence[Host], like: str) -> Host:
    for host in hosts:
        if host.name == like:
            return host
    with_cards = [host for host in hosts if host.cards]
    has_words = any(c.isascii() and c.isalnum() for c in like)
    suitable = [host for host in with_cards if has_words and is_model(host.cards[0].model, like)]
    if not suitable:
        models = some(sorted({host.cards[0].model for host in with_cards}), 8)
        raise InputError(
            f"--add-nodes: {quoted(like)} is neither a node nor a model. The fleet has: {models}."
        )
    models_meant = sorted({host.cards[0].model for host in suitable})
    if len(models_meant) > 1:
        raise InputError(f"--add-nodes: {quoted(like)} could be {some(models_meant)}. Name a node.")
    return max(suitable, key=lambda host: len(host.cards))


def with_quotas(
    teams: Mapping[str, Allowance], wanted: Mapping[str, str], trace: Sequence[TracePod]
) -> dict[str, Allowance]:
    """`wanted` gives each team's new quota, of any model, in place of all that it had."""
    changed = dict(teams)
    known = sorted({*teams, *(pod.team for pod in trace)})
    for team, text in wanted.items():
        if team not in known:
            raise InputError(f"--quota: there is no team {quoted(team)}. There are: {some(known, 8)}.")
        try:
            gpus = float(text)
        except ValueError:
            gpus = -1
        if not 0 <= gpus <= _MOST_GPUS:
            raise InputError(f"--quota: {quoted(text)} is not a number of GPUs")
        changed[team] = changed.get(team, UNLIMITED)._replace(quota=GpuQuota.written(gpus, {}))
    for team, problem in TeamTree(changed, ()).problems.items():
        raise InputError(f"--quota: team {quoted(team)}: {problem.message}")
    return changed


def compare(before: Run, after: Run | None) -> Comparison:
    recorded = recorded_waits(before)
    has_records = any(wait is not None for wait in job_waits(recorded))
    columns = [
        _by_team(report_waits(run)) if run else {}
        for run in (before, recorded if has_records else None, after)
    ]
    comparison = Comparison(
        [
            TeamWaits(team, waits, columns[1].get(team), columns[2].get(team))
            for team, waits in columns[0].items()
        ]
    )
    pairs = zip(job_waits(before), job_waits(recorded), strict=True)
    errors = [abs(replayed - real) for replayed, real in pairs if replayed is not None and real is not None]
    if errors:
        comparison.mean_error_seconds = fmean(errors)
        comparison.largest_error_seconds = max(errors)
    return comparison


def _by_team(report: WaitReport) -> dict[str, Waits]:
    return report.by_team | {ALL_TEAMS: report.all}
