"""Between records and rows. A table's columns are in the order of its record's fields."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from sqlalchemy import Table

from moorage.history.decisions.records import Asked, PodRecord, Span, State
from moorage.history.store import schema

T = TypeVar("T")

BATCH = 500
_asked = msgspec.json.Decoder(Asked)


def pod_row(pod: PodRecord) -> dict[str, Any]:
    return _row(schema.pods, pod) | {"asked": msgspec.json.encode(pod.asked).decode()}


def pod_from(row: Sequence[Any]) -> PodRecord:
    fields = dict(zip(PodRecord.__struct_fields__, row, strict=True))
    fields["asked"] = _asked.decode(fields["asked"])
    fields["state"] = State(fields["state"])
    fields["job_state"] = fields["job_state"] and State(fields["job_state"])
    return PodRecord(**fields)


def span_row(span: Span) -> dict[str, Any]:
    return _row(schema.spans, span)


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    left = iter(items)
    while batch := list(itertools.islice(left, BATCH)):
        yield batch


def _row(table: Table, record: msgspec.Struct) -> dict[str, Any]:
    return dict(zip(table.columns.keys(), msgspec.structs.astuple(record), strict=True))
