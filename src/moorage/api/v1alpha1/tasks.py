"""The Task kind: a container that runs once, with the same workload fields as a function."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from moorage.api.crd import Column, CustomKind, rule
from moorage.api.durations import Duration
from moorage.api.meta import API, Condition, Kind, Object, Wire
from moorage.api.v1alpha1.functions import (
    DisplayName,
    FunctionWorkload,
    InstanceType,
    Model,
    Tags,
)
from moorage.api.v1alpha1.lasting_ids import noted_id


class TaskPhase(StrEnum):
    QUEUED = "QUEUED"
    LAUNCHED = "LAUNCHED"
    RUNNING = "RUNNING"
    COMPLETED = "COMPLETED"
    ERRORED = "ERRORED"
    CANCELED = "CANCELED"
    OUT_OF_TIME = "EXCEEDED_MAX_RUNTIME_DURATION"
    QUEUED_TOO_LONG = "EXCEEDED_MAX_QUEUED_DURATION"


class TaskWork(FunctionWorkload):
    name: DisplayName | None = None
    """A name for people."""
    gpu: Model | None = None
    """The model of card, such as H100. Default: any."""
    instance_type: InstanceType | None = None
    """NVCF's instance type, such as GPU.H100_2x. It gives the number of cards."""
    max_runtime: Duration | None = None
    """The longest that it may run. Default: no limit."""
    max_queued: Duration = "72h"
    """The longest that it may wait."""
    grace_period: Duration = "1h"
    """How long it has to end, once it is told to."""


class TaskSpec(Wire):
    work: Annotated[
        TaskWork, rule("self == oldSelf", "a task cannot be changed", ("has(self.image)", "give an image"))
    ]
    """What it runs."""
    canceled: bool = False
    """Set it to stop the task."""
    description: Annotated[str, Meta(max_length=256)] = ""
    """For people."""
    tags: Tags = ()
    """Free words, kept for NVCF's clients."""


class TaskEvent(Wire):
    at: datetime
    """When it happened."""
    message: str
    """What happened."""


class TaskResult(Wire):
    name: str
    """The result's name."""
    metadata: dict[str, Any] = {}
    """What the task said about it."""


class TaskStatus(Wire):
    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    conditions: tuple[Condition, ...] = ()
    """The latest observations of its state."""
    phase: TaskPhase | None = None
    """How far it has got, or how it ended."""
    exit_code: int | None = None
    """Its container's, once that has ended."""
    result: str = ""
    """The text that its container left when it ended."""
    events: tuple[TaskEvent, ...] = ()
    """What has happened to it."""
    percent_complete: int | None = None
    """The progress that it last reported."""
    results: tuple[TaskResult, ...] = ()
    """The results that it has reported."""
    lacks_shell: Annotated[bool, Meta(description="Its image has no sh, so its progress is not live.")] = (
        False
    )


class Task(Object):
    """A container that runs once, to its end."""

    spec: TaskSpec
    status: TaskStatus = msgspec.field(default_factory=TaskStatus)

    @property
    def id(self) -> str:
        return noted_id(self) or self.metadata.uid

    @property
    def ended(self) -> bool:
        return self.status.phase not in (None, TaskPhase.QUEUED, TaskPhase.LAUNCHED, TaskPhase.RUNNING)


TASKS = Kind(API, "Task", "tasks", Task, namespaced=True)
TASK_DEFINITION = CustomKind(
    TASKS,
    (
        Column("Status", ".status.phase"),
        Column("Exit", ".status.exitCode", "integer"),
        Column("Percent", ".status.percentComplete", "integer"),
    ),
)
