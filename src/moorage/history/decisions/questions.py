"""What can be asked of history, and the answers. Both travel in a Query, so each answer is one page."""

from datetime import date, datetime
from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta

from moorage.api.v1alpha1.teams import Period
from moorage.history.decisions.records import PodRecord, State

PAGE_SIZE = 500
UNKNOWN_USER = "(unknown)"

_Text = Annotated[str, Meta(max_length=400, pattern="^[^\0]*$")]
_Time = Annotated[float, Meta(ge=-1e11, le=1e12)]
Cursor = tuple[_Time, _Text]
"""When the last item of a page was submitted, and its id."""


class Question(msgspec.Struct, rename="camel", kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """An empty field lets everything through."""

    namespace: _Text = ""
    team: _Text = ""
    user: _Text = ""


class WorkloadQuestion(Question, kw_only=True):
    name: _Text = ""
    """Or its id."""
    kind: _Text = ""
    model: _Text = ""
    states: tuple[State, ...] = ()
    since: _Time | None = None
    until: _Time | None = None
    limit: Annotated[int, Meta(ge=1, le=PAGE_SIZE)] = PAGE_SIZE
    after: Cursor | None = None


class PodQuestion(Question, kw_only=True):
    workload: _Text = ""
    since: _Time | None = None
    until: _Time | None = None
    after: Cursor | None = None


class Dimension(StrEnum):
    TEAM = "team"
    NAMESPACE = "namespace"
    USER = "user"
    MODEL = "model"


class UsageQuestion(Question, kw_only=True):
    by: tuple[Dimension, ...]
    period: Period | None = None
    since: date | None = None
    until: date | None = None


class Workload(msgspec.Struct, rename="camel", kw_only=True):
    id: str
    namespace: str
    kind: str
    name: str
    team: str
    user: str | None
    model: str
    cards: int
    """The most that it held at once or, if it never started, asked for."""
    pods: int
    submitted: datetime
    started: datetime | None
    ended: datetime | None
    wait_seconds: float
    """Until its first pod started."""
    gpu_hours: float
    evictions: int
    """Of its pods."""
    state: State
    exit_code: int | None


class Answer(msgspec.Struct, rename="camel", kw_only=True):
    through: float
    """When the leader last stored all that it had seen. What still runs is counted up to then."""
    more: Cursor | None = None


class Workloads(Answer, kw_only=True):
    """Newest first."""

    items: list[Workload]


class Pods(Answer, kw_only=True):
    """Oldest first."""

    items: list[PodRecord]


class Totals(Answer, kw_only=True):
    items: list[tuple[str, tuple[str, ...], float]]
    """A period, a value for each dimension, and the GPU-hours."""


TOPICS: dict[type[Question], tuple[str, type[Answer]]] = {
    WorkloadQuestion: ("history", Workloads),
    PodQuestion: ("history-pods", Pods),
    UsageQuestion: ("history-usage", Totals),
}
"""For each sort of question, the topic of its Query and the shape of its answer."""
