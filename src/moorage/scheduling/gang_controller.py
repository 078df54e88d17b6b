"""Writes the status of PodGroups, and rolls back the gangs that cannot be completed."""

import structlog

from moorage.api.fields import seconds
from moorage.api.gangs import KAI_GROUPS, VOLCANO_GROUPS, AnyGroup
from moorage.api.meta import Kind
from moorage.api.pods import PODS, Pod
from moorage.kube.errors import NotFoundError
from moorage.kube.eviction import evict
from moorage.kube.reconciler import Reconciler, Requeue
from moorage.placement.gangs import ENTRY, Terms
from moorage.runtime.runtime import Runtime
from moorage.scheduling.gang_upkeep import Roll, group_status, roll
from moorage.scheduling.groups import Groups
from moorage.scheduling.settings import SchedulingSettings

log = structlog.get_logger()

_GATHER_SECONDS = 0.2
_RETRY_SECONDS = 2
# Volcano's own scheduler, where there is one, has written to a new group by then.
_VOLCANO_SECONDS = 3


class GangController:
    def __init__(self, runtime: Runtime, settings: SchedulingSettings, groups: Groups) -> None:
        self._runtime, self._settings, self._groups = runtime, settings, groups
        self._work = Reconciler("gang", self._reconcile)
        self._whole: set[str] = set()
        self._stuck_since: dict[str, float] = {}

    async def run(self) -> None:
        self._groups.listeners.append(lambda key: self._work.queue.add_after(key, _GATHER_SECONDS))
        for key in (*self._groups.members, *self._groups.informers[VOLCANO_GROUPS].items):
            self._work.queue.add(key)
        await self._work.run()

    async def _reconcile(self, key: str) -> Requeue | None:
        members, names = list(self._groups.members.get(key, {}).values()), self._settings.scheduler_names
        if not members or any(pod.spec.scheduler_name not in names for pod in members):
            self._whole.discard(key)
            self._stuck_since.pop(key, None)
            return None if members else await self._enqueue(key)
        gang, group, now = self._runtime.cycle.gangs.get(key), self._groups.group(key), roll(members)
        if gang is None or not isinstance(gang.terms, Terms):
            return None
        minimum, convention = gang.terms.minimum, self._groups.convention(key)
        # With no group there is no record of having been whole, and nothing is evicted on a guess.
        if now.was_whole(minimum) or group is None or (group.status.phase == "Running" and now.live):
            self._whole.add(key)
        elif not now.live:
            self._whole.discard(key)
        again = await self._roll_back_if_due(key, members, now, minimum, group)
        if group and convention and convention.kind and convention.kind is not KAI_GROUPS:
            await self._report(convention.kind, group, now, minimum)
        return again

    async def _roll_back_if_due(
        self, key: str, members: list[Pod], now: Roll, minimum: int, group: AnyGroup | None
    ) -> Requeue | None:
        runtime, clock = self._runtime, self._runtime.clock()
        begun = key in self._stuck_since and now.leaving and now.live < minimum and now.live
        if not (begun or now.is_stuck(minimum, once_whole=key in self._whole)):
            self._stuck_since.pop(key, None)
            return None
        patience = (group and group.spec.schedule_timeout_seconds) or self._settings.gang_timeout_seconds
        if clock < (due := self._stuck_since.setdefault(key, clock) + patience):
            return Requeue(due)
        binding = any(not pod.spec.node_name and pod.metadata.uid in runtime.ledger.claims for pod in members)
        if not binding and ENTRY + key not in runtime.cycle.nominations.by_work:
            message = f"Gang {key} has had fewer than its {minimum} members for {patience:g} s."
            for pod in members:
                if pod.spec.node_name and not (pod.ended or pod.terminating):
                    await runtime.wait_for_lease()
                    if await evict(runtime.client, pod):
                        runtime.background.event(PODS, pod, "GangRolledBack", message, warning=True)
                        log.info("gang member rolled back", gang=key, pod=pod.key)
        return Requeue(runtime.clock() + _RETRY_SECONDS)

    async def _enqueue(self, key: str) -> Requeue | None:
        """A Volcano group that has no pods yet."""
        group = self._groups.informers[VOLCANO_GROUPS].get(key)
        if group is None or group.status.phase not in ("", "Pending"):
            return None
        if "volcano" not in self._settings.scheduler_names:
            if group.status.conditions:
                return None
            if self._runtime.clock() < (
                due := seconds(group.metadata.creation_timestamp, 0) + _VOLCANO_SECONDS
            ):
                return Requeue(due)
        await self._report(VOLCANO_GROUPS, group, Roll(), max(group.spec.min_member, 1))
        return None

    async def _report(self, kind: Kind[AnyGroup], group: AnyGroup, now: Roll, minimum: int) -> None:
        status = group_status(now, minimum, group.status.phase, volcano=kind is VOLCANO_GROUPS)
        if any(getattr(group.status, field) != value for field, value in status.items()):
            try:
                await self._runtime.client.patch(kind, group, {"status": status}, subresource="status")
            except NotFoundError:
                # Volcano's older definitions have no status subresource.
                await self._runtime.client.patch(kind, group, {"status": status})
