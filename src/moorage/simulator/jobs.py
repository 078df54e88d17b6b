"""A table of jobs, as a cluster's accounting gives it: when each came, how long it ran, on how many GPUs."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from moorage.errors import InputError, quoted
from moorage.ledger.amounts import CPU, MEMORY
from moorage.ledger.claims import PodInfo
from moorage.placement.gangs.groups import MOST_MEMBERS
from moorage.placement.model.requests import CardRequest, Request
from moorage.simulator.trace import (
    MILLI,
    MOST_ARRIVALS,
    NO_TEAM,
    Spellings,
    TracePod,
    deadline_of,
    priority_of,
)
from moorage.tables import Row, read_table

_REQUIRED = ("submission_time", "duration", "num_gpu")
_OPTIONAL = ("name", "team", "cluster", "priority", "deadline")
_LAST_SECOND = 2**53
_DATE_OR_TIME = re.compile(r"\d[-/:]\d")


class PodSize(NamedTuple):
    """How a job is made into pods."""

    most_gpus: int
    cpu_milli_per_gpu: int
    memory_mib_per_gpu: int

    def resources(self, gpus: int) -> tuple[tuple[str, int], ...]:
        """A pod with no GPU asks for as much as one with one."""
        amounts = ((CPU, self.cpu_milli_per_gpu), (MEMORY, self.memory_mib_per_gpu * 2**20))
        return tuple((name, amount * max(gpus, 1)) for name, amount in amounts if amount)


def read_jobs(path: Path, size: PodSize) -> list[TracePod]:
    """A job that is too large for one pod is a gang. A team keeps its first spelling."""
    requests: dict[Request, Request] = {}
    pods: list[TracePod] = []
    spellings = Spellings()
    for number, row in enumerate(read_table(path, _REQUIRED, _OPTIONAL), 1):
        if _is_total(row, pods):
            raise row.error("name", "this row is the total of those above it, and no job. Delete it.")
        team = spellings.first(row.optional("team") or row.optional("cluster") or NO_TEAM)
        pods += (
            pod._replace(request=requests.setdefault(pod.request, pod.request))
            for pod in _pods_of(row, number, team, size)
        )
        if len(pods) > MOST_ARRIVALS:
            raise row.error("num_gpu", f"the jobs up to here make more than {MOST_ARRIVALS} pods")
    if not pods:
        raise InputError(f"{path}: it lists no job")
    return pods


def _is_total(row: Row, above: list[TracePod]) -> bool:
    is_named_so = row.optional("name").casefold() == "total"
    return is_named_so and row.integer("num_gpu") * MILLI == sum(pod.gpu_milli for pod in above)


def _pods_of(row: Row, number: int, team: str, size: PodSize) -> Iterator[TracePod]:
    name = row.optional("name") or f"job-{number}"
    arrives = _submitted(row)
    deadline = deadline_of(row)
    runs = min(_seconds(row, "duration"), deadline)
    full_pods, rest = divmod(row.integer("num_gpu", most=MOST_MEMBERS * size.most_gpus), size.most_gpus)
    counts = [size.most_gpus] * full_pods
    if rest or not counts:
        counts.append(rest)
    # Jobs may share a name.
    gang = f"{team}/{number}" if len(counts) > 1 else ""
    for index, gpus in enumerate(counts):
        request = Request(
            pod_info=PodInfo(team, gang=gang),
            seconds=deadline,
            resources=size.resources(gpus),
            card_requests=(CardRequest(gpus, memory_mib=MILLI),) if gpus else (),
        )
        yield TracePod(
            f"{name}-{index}" if gang else name,
            request,
            gpus * MILLI,
            arrives,
            float("inf"),
            runs,
            team,
            gang,
            priority_of(row),
        )


def _submitted(row: Row) -> float:
    """A date with no zone is in UTC."""
    text = row.text("submission_time")
    if not _DATE_OR_TIME.search(text):
        return _seconds(row, "submission_time")
    try:
        date = datetime.fromisoformat(text)
    except ValueError:
        problem = f"{quoted(text)} is not an ISO date. Write 2024-03-01T10:00:00, or whole seconds."
        raise row.error("submission_time", problem) from None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()


def _seconds(row: Row, column: str) -> float:
    """Whole, since a fraction could not be told from a group of thousands."""
    if _DATE_OR_TIME.search(row.text(column)):
        raise row.error(column, f"{quoted(row.text(column))} is a date or a time. Write whole seconds.")
    return row.integer(column, most=_LAST_SECOND)
