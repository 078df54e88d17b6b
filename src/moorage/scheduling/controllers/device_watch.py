"""Finds the waiting pods whose requests a change to a claim, a class or a pool may have changed."""

from collections.abc import Callable, Hashable

from moorage.api.k8s.pods import Pod
from moorage.api.k8s.resource_claims import MOST_CONSUMERS, ResourceClaim
from moorage.ledger.devices import DevicePool
from moorage.ledger.ledger import Change
from moorage.placement.model.requests import Request
from moorage.runtime.runtime import Runtime

_NOT_READY = "not ready"


class DeviceWatch:
    """`read_again` submits a pod anew, by its key, if it waits. `notify` asks for a call of `catch_up`."""

    def __init__(
        self, runtime: Runtime, read_again: Callable[[str], None], notify: Callable[[], None]
    ) -> None:
        self._runtime = runtime
        self._read_again = read_again
        self._notify = notify
        self._alike: dict[Hashable, dict[str, None]] = {}
        """The keys of the waiting pods that have claims, by what those came to."""
        self._likeness: dict[str, Hashable] = {}
        self._devices_changed = False
        self._classes_changed = False
        self._fleet_wide_eased = False

    def subscribe(self) -> None:
        devices = self._runtime.devices
        devices.claims.subscribe(self._on_claim)
        devices.sharing_listeners.append(self._read_users_again)
        devices.feed.pool_listeners.append(self._on_pool)
        devices.feed.class_listeners.append(self._on_class)
        self._runtime.ledger.listeners.append(self._on_change)

    def track(self, pod: Pod, request: Request | None) -> None:
        """The request is None if the pod's claims keep it out of the queue."""
        if not pod.spec.resource_claims:
            return
        self.untrack(pod)
        likeness = (request.devices, request.card_requests, request.rules) if request else _NOT_READY
        self._likeness[pod.key] = likeness
        self._alike.setdefault(likeness, {})[pod.key] = None

    def untrack(self, pod: Pod) -> None:
        likeness = self._likeness.pop(pod.key, None) if self._likeness else None
        if likeness is not None:
            del self._alike[likeness][pod.key]
            if not self._alike[likeness]:
                del self._alike[likeness]

    def catch_up(self) -> None:
        runtime = self._runtime
        if self._classes_changed:
            self._classes_changed = False
            for pod in list(runtime.unbound.values()):
                self._read_again(pod.key)
            runtime.cycle.retry(lambda request: request.may_take_cards)
        if self._devices_changed:
            self._devices_changed = False
            for likeness in list(self._alike):
                self._read_alike_again(likeness)
        if self._fleet_wide_eased:
            self._fleet_wide_eased = False
            runtime.cycle.retry(lambda request: request.devices is not None)

    def _read_alike_again(self, likeness: Hashable) -> None:
        """If one comes to the same as before, all do. Claims that are not ready each have their own cause."""
        for key in list(self._alike.get(likeness, ())):
            self._read_again(key)
            if likeness != _NOT_READY and self._likeness.get(key) == likeness:
                return

    def _on_claim(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        claim = new or old
        assert claim is not None
        if not (old and new and _has_only_gained_a_pod(old, new)):
            self._read_users_again(claim.key)

    def _read_users_again(self, claim_key: str) -> None:
        for key in sorted(self._runtime.devices.lister.users.get(claim_key, ())):
            if key in self._likeness:
                self._read_again(key)

    def _on_pool(self, old: DevicePool | None, new: DevicePool | None) -> None:
        self._devices_changed = True
        self._fleet_wide_eased |= any(pool and not pool.node for pool in (old, new))
        self._notify()

    def _on_class(self) -> None:
        self._classes_changed = True
        self._notify()

    def _on_change(self, change: Change) -> None:
        host, old, new = change
        if old and old.devices and (new is None or new.devices != old.devices):
            still_held = [held.fleet_wide for held in new.devices] if new else []
            self._fleet_wide_eased |= any(
                h.fleet_wide and h.fleet_wide not in still_held for h in old.devices
            )
        elif self._alike and old is None and new is None:
            host_state = self._runtime.ledger.host_state(host)
            self._devices_changed |= bool(host_state and host_state.host.pools)


def _has_only_gained_a_pod(old: ResourceClaim, new: ResourceClaim) -> bool:
    return (
        len(old.status.reserved_for) < len(new.status.reserved_for) < MOST_CONSUMERS
        and old.status.allocation == new.status.allocation
        and old.metadata.deletion_timestamp == new.metadata.deletion_timestamp
    )
