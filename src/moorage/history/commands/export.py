"""Writes a folder that `moorage simulate --history` reads."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from moorage.errors import InputError
from moorage.history.commands.sources import Source, pod_pages
from moorage.history.decisions.questions import PodQuestion
from moorage.history.decisions.records import PodRecord
from moorage.history.decisions.trace import NodeRow, PodRow, PodTrace, TeamRow, node_rows, team_rows
from moorage.ledger.allowances import Allowance
from moorage.ledger.hosts import Host
from moorage.tables import write_table

FILES = ("nodes.csv", "teams.csv", "pods.csv")


def check_folder(folder: Path) -> None:
    """Before the reading, which can take long."""
    for name in FILES:
        if (folder / name).exists():
            raise InputError(f"{folder / name} exists, and may have been edited. Name another folder.")


async def export(
    source: Source, question: PodQuestion, hosts: Sequence[Host], teams: dict[str, Allowance], folder: Path
) -> int:
    """Returns how many pods it wrote. With no hosts, it writes only the pods."""
    pods: list[PodRecord] = []
    until = 0.0
    async for page in pod_pages(source, question):
        pods += page.items
        until = min(page.through, question.until or page.through)
    rows = PodTrace(pods, hosts, question.since or 0, until).rows()
    if not rows:
        raise InputError("history has no pod for that time, so there is nothing to export")
    nodes_file, teams_file, pods_file = (folder / name for name in FILES)
    if hosts:
        _write(nodes_file, NodeRow._fields, node_rows(hosts))
        _write(teams_file, TeamRow._fields, team_rows(teams))
    _write(pods_file, PodRow._fields, rows)
    return len(rows)


def _write(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8", newline="") as stream:
            write_table(stream, header, rows)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
