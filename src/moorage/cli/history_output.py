"""The tables of `moorage history`."""

import sys
from collections.abc import Sequence
from datetime import datetime, tzinfo

import msgspec

from moorage.cli.output import Format, print_columns, print_table, say
from moorage.cli.times import show_time
from moorage.history.decisions.questions import UNKNOWN_USER, Workload
from moorage.history.decisions.records import PodRecord
from moorage.history.decisions.workloads import date_of
from moorage.tables import write_table

_HEADERS = (
    *("NAMESPACE", "NAME", "TEAM", "USER", "MODEL", "CARDS", "PODS", "SUBMITTED", "STARTED", "ENDED"),
    *("WAITED", "GPU-HOURS", "EVICTIONS", "STATE", "EXIT", "ID"),
)
_WIDE = ("TEAM", "PODS", "STARTED", "ENDED", "ID")


class Attempt(msgspec.Struct, rename="camel"):
    """One pod of a workload."""

    name: str
    user: str | None
    node: str
    model: str
    cards: int
    gpus: float
    submitted: datetime
    started: datetime | None
    ended: datetime | None
    state: str
    exit_code: int | None


def attempt_of(pod: PodRecord) -> Attempt:
    started, ended = (None if instant is None else date_of(instant) for instant in (pod.started, pod.ended))
    place = (pod.node, pod.model, pod.cards, pod.gpus)
    return Attempt(
        pod.name, pod.user or None, *place, date_of(pod.submitted), started, ended, pod.state, pod.exit_code
    )


def print_workloads(
    workloads: Sequence[Workload], output: Format, zone: tzinfo | None, *, all_namespaces: bool
) -> None:
    wide = _WIDE if all_namespaces else (*_WIDE, "NAMESPACE")
    print_columns(output, _HEADERS, (_cells(one, zone) for one in workloads), wide=wide)


def print_workload(workload: Workload, attempts: Sequence[Attempt], zone: tzinfo | None) -> None:
    for header, cell in zip(_HEADERS, _cells(workload, zone), strict=True):
        label = header.capitalize().replace("Gpu", "GPU").replace("Id", "ID")
        say(f"{label + ':':<12}{cell}")
    say()
    rows = (
        (
            *(one.name, one.node or "-", one.cards, f"{one.gpus:.3g}"),
            *(show_time(instant, zone) for instant in (one.submitted, one.started, one.ended)),
            *(one.state, _code(one.exit_code)),
        )
        for one in attempts
    )
    print_table(("POD", "NODE", "CARDS", "GPUS", "SUBMITTED", "STARTED", "ENDED", "STATE", "EXIT"), rows)


def write_csv(shape: type[msgspec.Struct], records: Sequence[msgspec.Struct]) -> None:
    rows = (msgspec.to_builtins(msgspec.structs.astuple(record)) for record in records)
    write_table(sys.stdout, shape.__struct_fields__, rows)


def _cells(workload: Workload, zone: tzinfo | None) -> tuple[object, ...]:
    minutes, seconds = divmod(round(workload.wait_seconds), 60)
    return (
        workload.namespace,
        f"{workload.kind.lower()}/{workload.name}",
        workload.team,
        workload.user or UNKNOWN_USER,
        workload.model or "-",
        workload.cards,
        workload.pods,
        *(show_time(instant, zone) for instant in (workload.submitted, workload.started, workload.ended)),
        f"{minutes // 60}:{minutes % 60:02}:{seconds:02}",
        f"{workload.gpu_hours:.3f}",
        workload.evictions,
        workload.state,
        _code(workload.exit_code),
        workload.id,
    )


def _code(exit_code: int | None) -> str:
    return "-" if exit_code is None else str(exit_code)
