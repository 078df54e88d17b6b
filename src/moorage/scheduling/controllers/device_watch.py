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
        self._groups: dict[Hashable, dict[str, None]] = {}
        """The keys of the waiting pods that have claims, by what those came to."""
        self._group_of: dict[str, Hashable] = {}
        self._devices_changed = False
        self._classes_changed = False
        self._eased_everywhere = False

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
        self.untrack(pod.key)
        group = (request.devices, request.card_requests, request.rules) if request else _NOT_READY
        self._group_of[pod.key] = group
        self._groups.setdefault(group, {})[pod.key] = None

    def untrack(self, key: str) -> None:
        group = self._group_of.pop(key, None)
        if group is not None:
            del self._groups[group][key]
            if not self._groups[group]:
                del self._groups[group]

    def catch_up(self) -> None:
        runtime = self._runtime
        if self._classes_changed:
            self._classes_changed = False
            for pod in list(runtime.unbound.values()):
                self._read_again(pod.key)
            runtime.cycle.retry(lambda request: request.may_take_cards)
        if self._devices_changed:
            self._devices_changed = False
            for group in list(self._groups):
                self._read_group_again(group)
        if self._eased_everywhere:
            self._eased_everywhere = False
            runtime.cycle.retry(lambda request: request.devices is not None)

    def _read_group_again(self, group: Hashable) -> None:
        """If one comes to the same as before, all do. Claims that are not ready each have their own cause."""
        for key in list(self._groups.get(group, ())):
            self._read_again(key)
            if group != _NOT_READY and self._group_of.get(key) == group:
                return

    def _on_claim(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        claim = new or old
        assert claim is not None
        if old and new and _has_only_gained_pods(old, new):
            # The write of an attempt that has been given up may land while its pod waits again.
            for consumer in new.status.reserved_for[len(old.status.reserved_for) :]:
                self._read_again(f"{new.metadata.namespace}/{consumer.name}")
        else:
            self._read_users_again(claim.key)

    def _read_users_again(self, claim_key: str) -> None:
        for key in sorted(self._runtime.devices.lister.users.get(claim_key, ())):
            if key in self._group_of:
                self._read_again(key)

    def _on_pool(self, old: DevicePool | None, new: DevicePool | None) -> None:
        self._devices_changed = True
        self._eased_everywhere |= any(pool and not pool.node for pool in (old, new))
        self._notify()

    def _on_class(self) -> None:
        self._classes_changed = True
        self._notify()

    def _on_change(self, change: Change) -> None:
        host, old, new = change
        if old and old.devices:
            gone = (held for held in old.devices if new is None or held not in new.devices)
            # The ledger's own wake-ups go by host. These two can help a pod on any.
            self._eased_everywhere |= any(held.fleet_wide or (held.key and not old.running) for held in gone)
        elif self._groups and old is None and new is None:
            # A node's cards have changed, or have come after their slices.
            host_state = self._runtime.ledger.host_state(host)
            self._devices_changed |= bool(host_state and host_state.host.pools)


def _has_only_gained_pods(old: ResourceClaim, new: ResourceClaim) -> bool:
    """That changes nothing for its other pods, of which there may be hundreds."""
    before, after = old.status.reserved_for, new.status.reserved_for
    return (
        len(before) < len(after) < MOST_CONSUMERS
        and after[: len(before)] == before
        and old.status.allocation == new.status.allocation
        and old.metadata.deletion_timestamp == new.metadata.deletion_timestamp
    )
