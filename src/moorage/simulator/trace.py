"""Nodes and pods in the format of Alibaba's openb trace."""

import dataclasses
import math
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from moorage.api.hami import MAX_CARDS_PER_NODE
from moorage.errors import InputError, quoted
from moorage.ledger.allowances import Allowance, GpuQuota
from moorage.ledger.amounts import CPU, MEMORY
from moorage.ledger.claims import PodInfo
from moorage.ledger.hosts import Card, Handover, Host
from moorage.ledger.team_tree import TeamTree
from moorage.placement.model.requests import CardRequest, CardRules, Models, Request
from moorage.tables import Row, read_table

MILLI = 1000
"""The trace counts a card in thousandths, so each card is given that much memory, and as many seats."""

MOST_ARRIVALS = 2_000_000

_NODE_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu", "model")
_POD_COLUMNS = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
_WORK_COLUMNS = ("team", "gang", "priority", "duration", "deadline", "preemptible")
NO_TEAM = "(none)"
# What an export writes for a pod that no card of the fleet suits.
_FITS_NO_MODEL = "(none)"

_TEAM_COLUMNS = (
    "weight",
    "gpus",
    "quota",
    "parent",
    "min_runtime",
    "quota_models",
    "gpus_models",
    "preempt_within_team",
)
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MOST_TEAM_GPUS = 10**9


class TracePod(NamedTuple):
    name: str
    request: Request
    gpu_milli: int
    """Over all its cards."""
    arrives: float = 0
    leaves: float = 0
    runs: float = math.inf
    """For how long, from when it is placed."""
    team: str = ""
    gang: str = ""
    priority: int = 0
    waited: float | None = None
    """In the cluster that the trace is from, if it started there."""


class Spellings:
    """Names that differ only in letter case or Unicode form are one, and keep their first spelling."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        self._first: dict[str, str] = {}
        for name in known:
            self.first(name)

    def first(self, name: str) -> str:
        return self._first.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)


def read_nodes(path: Path, levels: Sequence[str] = ()) -> list[Host]:
    """`levels` are columns, which become the nodes' labels."""
    hosts: dict[str, Host] = {}
    for row in read_table(path, (*_NODE_COLUMNS, *levels)):
        name = row.text("sn")
        count = row.integer("gpu", most=MAX_CARDS_PER_NODE)
        if name in hosts:
            raise row.error("sn", f"the node {quoted(name)} is listed twice")
        model = _model(row.text("model")) if count else ""
        cards = tuple(Card(str(index), index, model, MILLI, seats=MILLI) for index in range(count))
        labels = {level: row.optional(level).casefold() for level in levels if row.optional(level)}
        hosts[name] = Host(name, dict(_resources(row)), cards, labels=labels, handover=Handover.SIMULATED)
    if not any(host.cards for host in hosts.values()):
        raise InputError(f"{path}: it lists no node with a GPU")
    return list(hosts.values())


def read_pods(path: Path, *, timed: bool = False) -> list[TracePod]:
    required = (*_POD_COLUMNS, "creation_time") if timed else _POD_COLUMNS
    rows = list(read_table(path, required, ("gpu_spec", "waited", "deletion_time", *_WORK_COLUMNS)))
    if not rows:
        raise InputError(f"{path}: it lists no pod")
    if timed and not any("deletion_time" in row.cells or "duration" in row.cells for row in rows):
        raise rows[0].error("deletion_time", "the header lacks it. --timed needs it, or duration.")
    has_teams = timed and any(row.optional(column) for row in rows for column in _WORK_COLUMNS)

    spellings = Spellings()
    requests: dict[Request, Request] = {}
    pods = []
    for row in rows:
        team = spellings.first(row.optional("team") or NO_TEAM)
        gang = f"{team}/{row.optional('gang')}" if row.optional("gang") else ""
        request = _request(row, team, gang, timed=timed, has_teams=has_teams)
        # Equal requests share one object, which saves memory in a long trace.
        request = requests.setdefault(request, request)
        gpu_milli = sum(cards.count * cards.memory_mib for cards in request.card_requests)
        pod = TracePod(row.text("name"), request, gpu_milli)
        if timed:
            arrives, leaves = _times(row)
            pod = pod._replace(
                arrives=arrives,
                leaves=leaves,
                runs=min(_seconds(row, "duration"), request.seconds),
                team=team,
                gang=gang,
                priority=priority_of(row),
                waited=row.integer("waited", most=2**53) if row.optional("waited") else None,
            )
        pods.append(pod)
    return pods


def _request(row: Row, team: str, gang: str, *, timed: bool, has_teams: bool) -> Request:
    count = row.integer("num_gpu", most=MAX_CARDS_PER_NODE)
    milli = row.integer("gpu_milli", 1, MILLI) if count else 0
    if not count and row.optional("gpu_milli") and row.integer("gpu_milli"):
        raise row.error("num_gpu", "it is 0, but gpu_milli asks for a share of a card")
    models = sorted({_model(model) for model in row.optional("gpu_spec").split("|")} - {""})
    preemptible = _flag(row, "preemptible") if timed else None
    return Request(
        pod_info=PodInfo(team, gang=gang, guaranteed=preemptible is False) if has_teams else None,
        evictable=preemptible is True,
        seconds=deadline_of(row) if timed else math.inf,
        resources=_resources(row),
        card_requests=(CardRequest(count, memory_mib=milli),) if count else (),
        rules=CardRules(Models(exact=tuple(models) if count else ())),
    )


def missing_models(hosts: Sequence[Host], pods: Sequence[TracePod]) -> list[str]:
    """Those that a pod's `gpu_spec` names and no node has."""
    present = {card.model for host in hosts for card in host.cards}
    named = {model for pod in pods for model in pod.request.rules.models.exact}
    return sorted(named - present - {_FITS_NO_MODEL})


def read_teams(path: Path, in_trace: Iterable[str] = ()) -> dict[str, Allowance]:
    """A team that is `in_trace` gets the spelling that it has there."""
    spellings = Spellings(in_trace)
    teams: dict[str, Allowance] = {}
    for row in read_table(path, ("team",), _TEAM_COLUMNS):
        if len(row.cells) < 2 and not teams:
            raise row.error("team", f"the row has none of {', '.join(_TEAM_COLUMNS)}. Check the header.")
        name = spellings.first(row.text("team"))
        if name in teams:
            raise row.error("team", f"the team {quoted(name)} is listed twice")
        teams[name] = _allowance(row, parent=spellings.first(row.optional("parent")))
    for team, problem in TeamTree(teams, ()).problems.items():
        raise InputError(f"{path}: team {quoted(team)}: {problem.message}")
    return teams


def _allowance(row: Row, parent: str) -> Allowance:
    weight = float(row.number("weight")) if row.optional("weight") else 1.0
    if weight <= 0:
        raise row.error("weight", "it must be above 0")
    limit = _gpus(row, "gpus")
    quota = _gpus(row, "quota")
    owed = _by_model(row, "quota_models")
    return Allowance(
        weight,
        math.inf if limit is None else limit,
        tuple(sorted(_by_model(row, "gpus_models").items())),
        preempts_within=_flag(row, "preempt_within_team"),
        parent=parent,
        quota=None if quota is None and not owed else GpuQuota.written(quota, owed),
        min_runtime_seconds=row.integer("min_runtime", most=2**53) if row.optional("min_runtime") else None,
    )


def _gpus(row: Row, column: str) -> float | None:
    if not row.optional(column):
        return None
    gpus = float(row.number(column))
    if not 0 <= gpus <= _MOST_TEAM_GPUS:
        raise row.error(column, "it is below 0" if gpus < 0 else f"it is above {_MOST_TEAM_GPUS}")
    return gpus


def _model(written: str) -> str:
    """In one letter case, and with one kind of space."""
    return " ".join(unicodedata.normalize("NFKC", written).split()).casefold()


def _by_model(row: Row, column: str) -> dict[str, float]:
    """As `H100=16|A10=2`."""
    amounts = {}
    for part in filter(None, map(str.strip, row.optional(column).split("|"))):
        words, _, text = map(str.strip, part.rpartition("="))
        gpus = _gpus(dataclasses.replace(row, cells={column: text}), column) if words else None
        if gpus is None:
            raise row.error(column, f"{quoted(part)} is not a model and its GPUs. Write H100=16|A10=2.")
        amounts[words] = gpus
    return amounts


def _flag(row: Row, column: str) -> bool | None:
    text = row.optional(column)
    if text and text.casefold() not in _FLAGS:
        raise row.error(column, f"{quoted(text)} is neither true nor false")
    return _FLAGS.get(text.casefold())


def deadline_of(row: Row) -> float:
    return _seconds(row, "deadline")


def priority_of(row: Row) -> int:
    return row.integer("priority", -(2**31), 2**31 - 1) if row.optional("priority") else 0


def _seconds(row: Row, column: str) -> float:
    return row.integer(column, 1, 2**53) if row.optional(column) else math.inf


def _resources(row: Row) -> tuple[tuple[str, int], ...]:
    amounts = ((CPU, row.integer("cpu_milli")), (MEMORY, row.integer("memory_mib") * 2**20))
    return tuple((name, amount) for name, amount in amounts if amount)


def _times(row: Row) -> tuple[float, float]:
    arrives = row.integer("creation_time", most=2**53)
    leaves = row.integer("deletion_time", most=2**53) if row.optional("deletion_time") else float("inf")
    if leaves < arrives:
        raise row.error("deletion_time", "it is before creation_time")
    return arrives, leaves
