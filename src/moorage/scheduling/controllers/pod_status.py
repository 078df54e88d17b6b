"""Tells a pod's owner what became of it, by Events and the PodScheduled condition.

A new reason is written at once. New words for the same reason can concern every pod that waits, over and
over, so those are written at a fixed rate. A place in the queue or a start time is never written.
"""

import asyncio
import re
from enum import StrEnum

from moorage import clock
from moorage.api.fields import seconds
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.meta import Condition, find_condition, with_condition
from moorage.containment import Subject
from moorage.kube.client import STRATEGIC
from moorage.kube.errors import ConflictError
from moorage.runtime.runtime import Runtime

SCHEDULED = "PodScheduled"


class WaitReason(StrEnum):
    """Autoscalers add nodes for `Unschedulable`, so it is kept for pods that another node could help."""

    UNSCHEDULABLE = "Unschedulable"
    RECLAIMING = "Reclaiming"
    PREEMPTING = "Preempting"
    TEAM_LIMIT = "TeamLimitReached"
    TEAM_QUOTA = "TeamQuotaReached"
    TEAM_BUDGET = "TeamBudgetSpent"
    TEAM_AMBIGUOUS = "NamespaceInTwoTeams"
    TEAM_UNREADABLE = "TeamUnreadable"
    QUOTA = "ResourceQuotaNotFit"
    GANG_MISSING = "PodGroupMissing"
    GANG_INVALID = "PodGroupInvalid"
    GANG_INCOMPLETE = "GangIncomplete"
    OWNER_UNREADABLE = "OwnerUnreadable"
    UNKNOWN_LEVEL = "UnknownTopologyLevel"
    CLAIM_NOT_READY = "ResourceClaimNotReady"
    DEVICE_SELECTOR = "DeviceSelectorFailed"
    INVALID = "InvalidRequest"
    UNSUPPORTED = "UnsupportedField"
    ERROR = "SchedulerError"


_USUAL_AT_FIRST = (WaitReason.GANG_INCOMPLETE, WaitReason.GANG_MISSING, WaitReason.OWNER_UNREADABLE)
"""A gang's pods and its owner do not all come at once, and that is not worth a warning."""
_QUIET_SECONDS = 10
_SOON_SECONDS = 5
REWORDED_A_SECOND = 10


class PodStatusWriter:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._latest: dict[str, tuple[Condition, str]] = {}
        self._to_reword: dict[str, str] = {}
        """The key of each pod by its UID, in the order in which they will be written."""
        self._reworded_this_second = 0

    def waiting(self, pod: Pod, reason: WaitReason, message: str, nominated: str = "") -> None:
        """`nominated` is the node that is being cleared for the pod."""
        uid, key = pod.metadata.uid, pod.key
        condition = Condition(SCHEDULED, "False", reason, self._runtime.concealed(pod, message))
        self._latest[uid] = (condition, nominated)
        if not _gives_the_reason(pod, condition, nominated):
            self._submit(key, uid)
        elif not _says(pod, condition, nominated):
            self._to_reword[uid] = key
            self._reword_some()

    def _reword_some(self) -> None:
        while self._to_reword and self._reworded_this_second < REWORDED_A_SECOND:
            if not self._reworded_this_second:
                asyncio.get_running_loop().call_later(1, self._begin_next_second)
            self._reworded_this_second += 1
            uid = next(iter(self._to_reword))
            self._submit(self._to_reword.pop(uid), uid)

    def _begin_next_second(self) -> None:
        self._reworded_this_second = 0
        self._reword_some()

    def _submit(self, key: str, uid: str) -> None:
        self._runtime.recorder.submit(
            (uid, SCHEDULED), lambda: self._write(key, uid), Subject(PODS.name, key)
        )

    def waiting_soon(self, pod: Pod, reason: WaitReason, message: str) -> None:
        """For a cause that most pods have for a moment. It is written only if no other news comes first."""
        uid = pod.metadata.uid
        report = (Condition(SCHEDULED, "False", reason, message), "")
        if self._latest.get(uid) == report:
            return
        self._latest[uid] = report

        def write_if_still_so() -> None:
            if self._latest.get(uid) is report:
                self.waiting(pod, reason, message)

        asyncio.get_running_loop().call_later(_SOON_SECONDS, write_if_still_so)

    def forget(self, pod: Pod) -> None:
        """Drop an unwritten report. Writing it would change the version that a Binding names."""
        self._latest.pop(pod.metadata.uid, None)
        self._to_reword.pop(pod.metadata.uid, None)

    def scheduled(self, pod: Pod) -> None:
        message = f"Successfully assigned {pod.key} to {pod.spec.node_name}"
        self._runtime.recorder.event(PODS, pod, "Scheduled", message)

    async def _write(self, key: str, uid: str) -> None:
        runtime = self._runtime
        pod = runtime.pods.get(key)
        while pod and pod.metadata.uid == uid and not pod.spec.node_name:
            report = self._latest.get(uid)
            if report is None or _says(pod, *report):
                return
            condition, nominated = report
            dated = find_condition(with_condition(pod.status.conditions, condition, clock.now()), SCHEDULED)
            patch = {"status": {"conditions": [dated], "nominatedNodeName": nominated or None}}
            try:
                await runtime.client.patch(
                    PODS, pod, patch, subresource="status", content_type=STRATEGIC, if_unchanged=True
                )
            except ConflictError:
                pod = await runtime.client.get(PODS, pod.metadata.name, pod.metadata.namespace)
            else:
                self._warn(pod, report)
                return

    def _warn(self, pod: Pod, report: tuple[Condition, str]) -> None:
        condition, _ = report
        quiet_for = seconds(pod.metadata.creation_timestamp, 0) + _QUIET_SECONDS - clock.now()
        if condition.reason in _USUAL_AT_FIRST and quiet_for > 0:
            asyncio.get_running_loop().call_later(
                min(quiet_for, _QUIET_SECONDS), self._warn_if_so, pod, report
            )
        else:
            self._runtime.recorder.event(PODS, pod, "FailedScheduling", condition.message, warning=True)

    def _warn_if_so(self, pod: Pod, report: tuple[Condition, str]) -> None:
        if self._latest.get(pod.metadata.uid) == report:
            self._runtime.recorder.event(PODS, pod, "FailedScheduling", report[0].message, warning=True)


def _gives_the_reason(pod: Pod, wanted: Condition, nominated: str) -> bool:
    stored = find_condition(pod.status.conditions, SCHEDULED)
    if stored is None or (stored.status, stored.reason) != (wanted.status, wanted.reason):
        return False
    return pod.status.nominated_node_name == nominated


def _says(pod: Pod, wanted: Condition, nominated: str) -> bool:
    """Counts of nodes, and a quota's use, drift all the time, and are not worth a write by themselves."""
    stored = find_condition(pod.status.conditions, SCHEDULED)
    if stored is None or not _gives_the_reason(pod, wanted, nominated):
        return False
    if wanted.reason not in (WaitReason.UNSCHEDULABLE, WaitReason.QUOTA):
        return stored.message == wanted.message
    return set(re.findall("[A-Za-z]+", stored.message)) == set(re.findall("[A-Za-z]+", wanted.message))
