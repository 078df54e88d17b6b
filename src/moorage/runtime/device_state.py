"""All that a process knows of dynamic resource allocation, wired to its informers."""

from collections.abc import Callable
from typing import Any

import msgspec

from moorage.api.k8s.devices import DEVICE_CLASSES, RESOURCE_SLICES, TAINT_RULE_KINDS, pool_key
from moorage.api.k8s.pods import Pod
from moorage.api.k8s.resource_claims import RESOURCE_CLAIMS, claim_keys
from moorage.api.meta import Kind, Wire
from moorage.containment import Listeners
from moorage.kube.cache import Cache, Unreadable
from moorage.kube.informer import Informer
from moorage.ledger.ledger import Ledger
from moorage.placement.devices.reader import DeviceReader
from moorage.placement.framework.cycle_state import Listers
from moorage.placement.listers.devices import Devices, Gate
from moorage.runtime.device_charges import DeviceCharges
from moorage.runtime.device_feed import DeviceFeed

DEVICE_KINDS: tuple[Kind[Any], ...] = (RESOURCE_CLAIMS, RESOURCE_SLICES, DEVICE_CLASSES, *TAINT_RULE_KINDS)


class _Result(Wire):
    driver: str = ""
    pool: str = ""


class _Devices(Wire):
    results: tuple[_Result, ...] = ()


class _Allocation(Wire):
    devices: _Devices = msgspec.field(default_factory=_Devices)


class _Status(Wire):
    allocation: _Allocation = msgspec.field(default_factory=_Allocation)


class _ClaimedPools(Wire):
    """What can still be read of a ResourceClaim that cannot be decoded."""

    status: _Status = msgspec.field(default_factory=_Status)


class DeviceState:
    def __init__(
        self, informer: Callable[..., Informer[Any]], pods: Cache[Pod], ledger: Ledger, listers: Listers
    ) -> None:
        claims, slices, classes, *rules = (informer(kind, optional=True) for kind in DEVICE_KINDS)
        self.claims = claims
        self.lister = listers.devices = Devices(claims.items)
        self.feed = DeviceFeed(self.lister, slices, classes, rules)
        self.charges = DeviceCharges(ledger, self.lister)
        self.reader = DeviceReader(ledger, listers.columns, self.lister, lambda: claims.is_served)
        self.sharing_listeners = Listeners[[str]]()
        """Told the key of a claim that has come to be named by several pods, or by one again."""
        self.feed.class_listeners.append(self.reader.forget_classes)
        claims.subscribe(self.charges.on_claim, self._on_unreadable_claim)
        pods.subscribe(self._on_pod)

    def note_extended_resources(self, gate: Gate) -> None:
        if self.lister.extended_resources is not gate:
            self.lister.extended_resources = gate
            self.feed.class_listeners.notify()

    def _on_unreadable_claim(self, key: str, unreadable: Unreadable | None) -> None:
        """Unknown is not free: the pools that it names give nothing out."""
        results = unreadable.part(_ClaimedPools).status.allocation.devices.results if unreadable else ()
        self.feed.close_pools(key, {pool_key(result.driver, result.pool) for result in results})

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        before = claim_keys(old) if old and not old.ended else ()
        after = claim_keys(new) if new and not new.ended else ()
        if before == after:
            return
        if (
            new
            and new.status.extended_resource_claim_status
            and self.lister.extended_resources is Gate.UNKNOWN
        ):
            self.note_extended_resources(Gate.ON)
        pod = new or old
        assert pod is not None
        users = self.lister.users
        for key in dict.fromkeys((*before, *after)):
            pods = users.setdefault(key, set())
            was_shared = len(pods) > 1
            if key in after:
                pods.add(pod.key)
            else:
                pods.discard(pod.key)
            if not pods:
                del users[key]
            if was_shared != (len(pods) > 1):
                self.sharing_listeners.notify(key)
