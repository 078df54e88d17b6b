"""Writes the status of PodGroups, and rolls back the gangs that cannot be completed."""

from moorage import clock
from moorage.api.fields import seconds
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.meta import Condition, Kind, moment
from moorage.api.operators.gangs import KUBERNETES_GROUPS, POD_GROUPS, VOLCANO_GROUPS, AnyGroup
from moorage.kube.client import STRATEGIC
from moorage.kube.errors import NotFoundError
from moorage.kube.evictor import Cause
from moorage.kube.reconciler import Reconciler, Requeue
from moorage.kube.together import each
from moorage.placement.gangs.gang import ENTRY
from moorage.placement.gangs.groups import GangTerms
from moorage.runtime.runtime import Runtime
from moorage.scheduling.decisions.gangs import (
    RECHECK_SECONDS,
    SHORT,
    Mark,
    MemberCounts,
    RollBack,
    Unmark,
    WaitUntil,
    count_members,
    group_status,
    is_live,
    members_needed,
    rollback_step,
    scheduled_condition,
)
from moorage.scheduling.settings import SchedulingSettings
from moorage.scheduling.state import SchedulingState

_GATHER_SECONDS = 0.2
# Volcano's own scheduler, where there is one, has written to a new group by then.
_VOLCANO_SECONDS = 3


class GangController:
    def __init__(self, runtime: Runtime, settings: SchedulingSettings, state: SchedulingState) -> None:
        self._runtime, self._settings, self._state = runtime, settings, state
        self._work = Reconciler("gang", self._reconcile, kind=POD_GROUPS)

    async def run(self) -> None:
        self._state.listeners.append(lambda key: self._work.queue.add_after(key, _GATHER_SECONDS))
        for key in (*self._state.members, *self._state.informers[VOLCANO_GROUPS].items):
            self._work.queue.add(key)
        await self._work.run()

    async def _reconcile(self, key: str) -> Requeue | None:
        members = self._state.current_members(key)
        if not members:
            return await self._enqueue(key)
        gang = self._runtime.cycle.gangs.get(key)
        is_ours = all(pod.spec.scheduler_name in self._settings.scheduler_names for pod in members)
        if not is_ours or gang is None or not isinstance(gang.terms, GangTerms):
            return None
        counts = count_members(members)
        kind, group = self._state.group(key) or (None, None)
        minimum = self._runtime.cycle.gangs.size(key)
        lacking = gang.lacking(pod.metadata.uid for pod in members if is_live(pod))
        again = await self._roll_back_if_due(key, members, members_needed(counts, minimum, lacking), group)
        if group and kind in (POD_GROUPS, VOLCANO_GROUPS):
            await self._report(kind, group, counts, minimum)
        elif group and kind in KUBERNETES_GROUPS:
            await self._report_condition(kind, group, is_scheduled=not lacking)
        return again

    async def _roll_back_if_due(
        self, key: str, members: list[Pod], minimum: int, group: AnyGroup | None
    ) -> Requeue | None:
        runtime = self._runtime
        now = clock.now()
        patience = (group and group.spec.schedule_timeout_seconds) or self._settings.gang_timeout_seconds
        match rollback_step(members, minimum, patience, now, is_being_completed=self._has_room_held(key)):
            case Mark(pods):
                message = f"Gang {key} has fewer than its {minimum} members."
                condition = Condition(SHORT, "True", "MembersWaiting", message, moment(now))
                await each(pods, lambda pod: self._patch_condition(pod, condition))
            case Unmark(pods):
                await each(pods, lambda pod: self._patch_condition(pod, {"type": SHORT, "$patch": "delete"}))
            case WaitUntil(until):
                return Requeue(until)
            case RollBack(pods):
                cause = Cause(
                    "GangRolledBack",
                    f"Gang {key} has had fewer than its {minimum} members for {patience:g} s.",
                )
                for pod in pods:
                    if not self._has_room_held(key):
                        await runtime.evictor.evict(pod, cause)
                return Requeue(now + RECHECK_SECONDS)
        return None

    def _has_room_held(self, key: str) -> bool:
        """Whether a member that waits is being bound, or is preempting."""
        runtime = self._runtime
        members = self._state.members.get(key, {})
        binding = any(not pod.spec.node_name and uid in runtime.ledger.claims for uid, pod in members.items())
        return binding or ENTRY + key in runtime.cycle.nominations.by_work

    async def _patch_condition(self, pod: Pod, condition: object) -> None:
        patch = {"status": {"conditions": [condition]}}
        await self._runtime.client.patch(PODS, pod, patch, subresource="status", content_type=STRATEGIC)

    async def _enqueue(self, key: str) -> Requeue | None:
        """A Volcano group that has no pods yet."""
        group = self._state.informers[VOLCANO_GROUPS].get(key)
        if group is None or group.status.phase not in ("", "Pending"):
            return None
        if "volcano" not in self._settings.scheduler_names:
            if group.status.conditions:
                return None
            due = seconds(group.metadata.creation_timestamp, 0) + _VOLCANO_SECONDS
            if clock.now() < due:
                return Requeue(due)
        await self._report(VOLCANO_GROUPS, group, MemberCounts(), max(group.spec.min_member, 1))
        return None

    async def _report(
        self, kind: Kind[AnyGroup], group: AnyGroup, counts: MemberCounts, minimum: int
    ) -> None:
        status = group_status(counts, minimum, group.status.phase, volcano=kind is VOLCANO_GROUPS)
        if any(getattr(group.status, field) != value for field, value in status.items()):
            try:
                await self._runtime.client.patch(kind, group, {"status": status}, subresource="status")
            except NotFoundError:
                # Volcano's older definitions have no status subresource.
                await self._runtime.client.patch(kind, group, {"status": status})

    async def _report_condition(self, kind: Kind[AnyGroup], group: AnyGroup, *, is_scheduled: bool) -> None:
        condition = scheduled_condition(kind, group, clock.now(), is_scheduled=is_scheduled)
        if condition:
            patch = {"status": {"conditions": [condition]}}
            await self._runtime.client.patch(kind, group, patch, subresource="status", content_type=STRATEGIC)
