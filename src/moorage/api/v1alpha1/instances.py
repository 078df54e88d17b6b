"""The record of a running instance, the owner of a chart's objects, and instances' pods."""

from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple

import msgspec

from moorage.api.crd import Column, CustomKind
from moorage.api.fields import PlainStatus
from moorage.api.meta import API, GROUP, Condition, Kind, Object, Wire, find_condition
from moorage.errors import MoorageError, quoted

FINALIZER = f"{GROUP}/instance"
INSTANCE = f"{GROUP}/instance"
"""Label on every pod of an instance: the name of its workload."""
SERVES_ON = f"{GROUP}/serves-on"
"""Annotation on the pods that take a function's calls: the port."""
SERVES_IF = f"{GROUP}/serves-if"
"""Annotation on a chart's pods: only one to which Kubernetes adds these labels takes calls."""
FUNCTION_ID, VERSION_ID = f"{GROUP}/function-id", f"{GROUP}/function-version-id"
"""Labels on a function's pods, by which a kill finds those whose record is gone."""
UNJUDGED = f"{GROUP}/unjudged"
"""Annotation on a chart's pods whose health says nothing of the instance's."""
TASK_PREFIX = "task-"
"""Before a task's id, in the name of its record and its pod."""
KILL_REASON = f"{GROUP}/kill-reason"
"""Annotation that a kill leaves on a Task."""
TERMINATED = "terminated"


class WorkloadType(StrEnum):
    POD = "Pod"
    MINI_SERVICE = "MiniService"


class RequestStatus(StrEnum):
    PENDING = "RequestPending"
    IN_PROGRESS = "RequestInProgress"
    COMPLETED = "RequestCompleted"
    FAILED = "RequestFailed"


class RequestSpec(Wire):
    """It has no rule that could come to refuse the removal of a stored record's finalizer."""

    function_id: str = ""
    """The function that it is an instance of."""
    function_version_id: str = ""
    """The UID of that function's version."""
    task_id: str = ""
    """The Task that it runs, in place of a function."""
    nca_id: str = ""
    """The account, in NVCF's words."""
    action: str = "RequestICMSInstances"
    """What is asked for, in NVCF's words."""
    deployment_id: str = ""
    """The deployment that it was made for."""
    scale_index: int = 0
    """Which of that deployment's scales it belongs to."""
    draining: bool = False
    """It takes no new call, and goes when its calls end."""
    may_burst: bool = False
    """Whether it may run in a cloud."""


class RecordStatus(Wire):
    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    conditions: tuple[Condition, ...] = ()
    """The latest observations of its state."""
    request_status: str = ""
    """How far the request has got, in NVCF's words."""
    instances: Any = None
    """Its workloads and their states. Untyped, so that a damaged record is still listed."""
    last_reconcile_error: str = ""
    """Why the controller's last try failed."""


class FunctionInstance(NamedTuple):
    name: str
    type: WorkloadType
    status: str
    reported: str


class MalformedRecordError(MoorageError):
    pass


class InstanceRequest(Object):
    """The record of one instance of a function or a task. The controller writes it."""

    spec: RequestSpec
    """What the instance is for."""
    status: RecordStatus = msgspec.field(default_factory=RecordStatus)

    @property
    def deleted(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    @property
    def failed(self) -> bool:
        return self.status.request_status in (RequestStatus.FAILED, "RequestFailureAcknowledged")

    def instances(self) -> list[FunctionInstance]:
        """The one reader of `status.instances`. It raises rather than skip or guess."""
        listed, found = self.status.instances, []
        if listed is not None and not isinstance(listed, dict):
            raise MalformedRecordError(f"status.instances is a {type(listed).__name__}, not a map")
        for name, entry in (listed or {}).items():
            if not isinstance(entry, dict):
                raise MalformedRecordError(f"instance {quoted(name)} is a {type(entry).__name__}, not a map")
            if not name or name[0] == "." or name.strip("abcdefghijklmnopqrstuvwxyz0123456789-."):
                raise MalformedRecordError(f"instance {quoted(name)} does not have a workload's name")
            kind = entry.get("instanceType") or entry.get("type")
            if kind not in list(WorkloadType):
                raise MalformedRecordError(
                    f"instance {quoted(name)} has the unknown type {quoted(str(kind))}"
                )
            state, reported = entry.get("status", ""), entry.get("lastReportedStatus", "")
            found.append(FunctionInstance(name, WorkloadType(str(kind)), str(state), str(reported)))
        return found

    @property
    def problem(self) -> str:
        try:
            self.instances()
        except MalformedRecordError as error:
            return str(error)
        return ""

    @property
    def running(self) -> bool:
        return not (self.deleted or self.problem) and [one.status for one in self.instances()] == ["running"]

    @property
    def phase(self) -> str:
        """The first that matches wins."""
        if self.failed or self.problem:
            return "FAILED"
        states = {state for instance in self.instances() for state in (instance.status, instance.reported)}
        ending = self.deleted or self.spec.draining or self.spec.action == "TerminateInstances"
        if ending or states & {"shutting-down", TERMINATED}:
            return "DRAINING"
        done = self.status.request_status in (RequestStatus.COMPLETED, "RequestCompletionAcknowledged")
        return "ACTIVE" if done else "DEPLOYING"


class MiniServiceSpec(Wire):
    chart: str = ""
    """The chart that its objects came from."""


class MiniService(Object):
    """Owns a chart's objects, so Kubernetes itself removes them when it is deleted."""

    spec: MiniServiceSpec
    status: PlainStatus = msgspec.field(default_factory=PlainStatus)


class StateDetail(Wire):
    reason: str = ""
    message: str = ""
    exit_code: int = 0


class InstanceContainerState(Wire):
    waiting: StateDetail | None = None
    terminated: StateDetail | None = None


class ContainerReport(Wire):
    restart_count: int = 0
    state: InstanceContainerState = msgspec.field(default_factory=InstanceContainerState)
    last_state: InstanceContainerState = msgspec.field(default_factory=InstanceContainerState)
    name: str = ""


class PodReport(Wire):
    phase: str = ""
    reason: str = ""
    message: str = ""
    start_time: datetime | None = None
    pod_ip: str = msgspec.field(name="podIP", default="")
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerReport, ...] = ()
    init_container_statuses: tuple[ContainerReport, ...] = ()


class InstancePodSpec(Wire):
    node_name: str = ""


class InstancePod(Object):
    status: PodReport = msgspec.field(default_factory=PodReport)
    spec: InstancePodSpec = msgspec.field(default_factory=InstancePodSpec)

    @property
    def instance_key(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.labels.get(INSTANCE, '')}"

    @property
    def ready(self) -> bool:
        ready = find_condition(self.status.conditions, "Ready")
        return bool(ready and ready.status == "True") and self.metadata.deletion_timestamp is None


RECORDS = Kind(API, "InstanceRequest", "instancerequests", InstanceRequest, namespaced=True)
MINI_SERVICES = Kind(API, "MiniService", "miniservices", MiniService, namespaced=True)
INSTANCE_PODS = Kind("v1", "Pod", "pods", InstancePod, namespaced=True)
DEFINITIONS = (
    CustomKind(
        RECORDS,
        (
            Column("Status", ".status.requestStatus"),
            Column("Draining", ".spec.draining", "boolean"),
            Column("Version", ".spec.functionVersionId"),
        ),
    ),
    CustomKind(MINI_SERVICES, (Column("Chart", ".spec.chart"),)),
)
