"""Jobs, as far as it matters how one ended, and whether it would survive the eviction of its pods."""

import math

import msgspec

from moorage.api.k8s.pods import DISRUPTION_TARGET, Pod
from moorage.api.meta import Condition, Kind, Object, Wire

_FAILURES_OF_INDEX = "batch.kubernetes.io/job-index-failure-count"


class JobStatus(Wire):
    conditions: tuple[Condition, ...] = ()
    failed: int = 0


class Job(Object):
    status: JobStatus = msgspec.field(default_factory=JobStatus)

    @property
    def succeeded(self) -> bool:
        return any(c.type == "Complete" and c.status == "True" for c in self.status.conditions)

    @property
    def failed_at(self) -> float:
        """0 unless it has failed for good."""
        failures = (c for c in self.status.conditions if c.type == "Failed" and c.status == "True")
        return next(
            (c.last_transition_time.timestamp() if c.last_transition_time else 1 for c in failures), 0
        )

    @property
    def finished(self) -> bool:
        return self.succeeded or bool(self.failed_at)


class ConditionPattern(Wire):
    type: str = ""
    status: str = "True"


class FailureRule(Wire):
    action: str = ""
    on_pod_conditions: tuple[ConditionPattern, ...] = ()


class FailurePolicy(Wire):
    rules: tuple[FailureRule, ...] = ()


class JobRetrySpec(Wire):
    backoff_limit: int = 6
    backoff_limit_per_index: int | None = None
    pod_failure_policy: FailurePolicy | None = None


class RetriedJob(Object):
    spec: JobRetrySpec = msgspec.field(default_factory=JobRetrySpec)
    status: JobStatus = msgspec.field(default_factory=JobStatus)

    def evictions_to_spare(self, pod: Pod) -> float:
        """How many of its pods, this one among them, could be evicted before the Job fails."""
        action = self._action_on_eviction()
        if action == "Ignore":
            return math.inf
        if action in ("FailJob", "FailIndex"):
            return 0
        per_index = self.spec.backoff_limit_per_index
        failures = pod.metadata.annotations.get(_FAILURES_OF_INDEX, "0")
        if per_index is not None and not (
            failures.isdecimal() and len(failures) < 10 and int(failures) < per_index
        ):
            return 0
        return self.spec.backoff_limit - self.status.failed

    def _action_on_eviction(self) -> str:
        rules = self.spec.pod_failure_policy.rules if self.spec.pod_failure_policy else ()
        evicted = ConditionPattern(DISRUPTION_TARGET)
        return next((rule.action for rule in rules if evicted in rule.on_pod_conditions), "Count")


JOBS = Kind("batch/v1", "Job", "jobs", Job, namespaced=True)
RETRIED_JOBS = Kind("batch/v1", "Job", "jobs", RetriedJob, namespaced=True)
