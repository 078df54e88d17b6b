"""Notices that the fleet has room for rented pods again and, where their pool asks for it, evicts them."""

import msgspec

from moorage import clock
from moorage.api.durations import seconds
from moorage.api.k8s.pods import Pod
from moorage.api.meta import Wire
from moorage.api.v1alpha1.node_claims import NodeClaim
from moorage.api.v1alpha1.routing import cloud_at_once
from moorage.burst.decisions.homecoming import is_restartable, with_room
from moorage.burst.state import BurstState
from moorage.kube.evictor import Cause
from moorage.kube.reconciler import Reconciler
from moorage.placement.model.reserved_room import ReservedRoom
from moorage.placement.sources.card_requests import GpuDefaults
from moorage.runtime.pacing import pace

_PASS_SECONDS = 10
_CAUSE = Cause("ComingHome", "the fleet has room for it again, and its NodePool has spec.comeHome")


class _CardSettings(Wire):
    """The scheduler's, by which the pod's replacement will be placed."""

    default_gpu_count: int = 1
    default_memory_mib: int = 0
    default_cores: int = 0
    memory_factor: int = 1


class HomecomingController:
    def __init__(self, state: BurstState) -> None:
        self._state, self._runtime = state, state.runtime
        section = self._runtime.settings.sections.get("scheduling", {})
        self._defaults = GpuDefaults(
            *msgspec.structs.astuple(msgspec.convert(section, _CardSettings, strict=False))
        )
        self.work = Reconciler("homecoming", self._reconcile, workers=1)

    def wake(self) -> None:
        self.work.queue.add_after("fleet", self._state.settings.poll_seconds or _PASS_SECONDS)

    async def _reconcile(self, _: str) -> None:
        state, runtime = self._state, self._runtime
        rented = self._rented()
        # Room that waiting work has reserved is not free for a replacement, which would only burst again.
        reserved = ReservedRoom(tuple(held for _, held in runtime.cycle.backfill.by_work.values()))
        pods = [pod for _, pod in rented]
        fitting = await pace(with_room(runtime.engine, runtime.ledger, pods, self._defaults, reserved))
        now, uids = clock.now(), {pod.metadata.uid for pod in fitting}
        with_place = [(claim, pod) for claim, pod in rented if pod.metadata.uid in uids]
        state.fleet_room_since = {c.key: state.fleet_room_since.get(c.key, now) for c, _ in with_place}
        for claim, pod in with_place:
            wait_seconds = self._wait_seconds(claim, pod)
            if wait_seconds is not None and now >= state.fleet_room_since[claim.key] + wait_seconds:
                await runtime.evictor.evict(pod, _CAUSE)

    def _rented(self) -> list[tuple[NodeClaim, Pod]]:
        """Those that are leaving come first, since their replacements will take room; then those that may
        leave, the dearest first.
        """
        state, found = self._state, []
        for claim in state.claims.values():
            pod, attempt = state.pod(claim), claim.status.attempt
            if pod is None or cloud_at_once(pod):
                continue
            is_leaving = self._runtime.evictor.has_sent_away(pod)
            if is_leaving or (attempt and attempt.started_at and not claim.status.ending):
                stays = self._wait_seconds(claim, pod) is None
                found.append(((not is_leaving, stays, -claim.status.hourly_usd, claim.key), claim, pod))
        return [(claim, pod) for _, claim, pod in sorted(found, key=lambda entry: entry[0])]

    def _wait_seconds(self, claim: NodeClaim, pod: Pod) -> float | None:
        """None for a pod that is never sent home."""
        pool = self._state.pools.get(claim.spec.pool_ref)
        if pool is None or pool.spec.come_home is None or not is_restartable(pod):
            return None
        return seconds(pool.spec.come_home.after)
