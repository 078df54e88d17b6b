"""Charges each allocated ResourceClaim to the ledger exactly once.

The ResourceClaim is the holder: its devices are taken for as long as it says so, whatever its pods do. But
quotas, slots, gangs and preemption go by pods. So the devices are charged to the first of these:

1. the pod that would be the last of its pods to be evicted;
2. what is left of a pod that has ended, which counts as terminating until the ResourceClaim is released;
3. a claim of the ResourceClaim's own, which nobody can evict.

Here "claim" alone means the ledger's. Kubernetes' object is always called a ResourceClaim.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from moorage.api.k8s.resource_claims import DeviceResult, ResourceClaim
from moorage.ledger.amounts import Amounts, Share
from moorage.ledger.claims import (
    ALWAYS,
    RESOURCE_CLAIM,
    Claim,
    HostBlock,
    Owner,
    PodInfo,
    Preemptibility,
    Window,
)
from moorage.ledger.devices import HeldDevices
from moorage.ledger.hosts import Handover, Host
from moorage.ledger.ledger import Ledger
from moorage.placement.listers.devices import Devices
from moorage.placement.sources.gpu_drivers import GPU_DRIVERS
from moorage.placement.sources.held_devices import stored_devices

_FLEET_WIDE_HOST = f"{RESOURCE_CLAIM}/"
"""The host of a ResourceClaim that has no pod, and no device that is one node's alone."""
# kube-controller-manager releases a claim within a second or so of its last pod's end.
_RELEASE_OVERDUE_SECONDS = 30


class _Allocated(NamedTuple):
    node: str
    """Empty if it can be charged on any."""
    held: HeldDevices


class DeviceCharges:
    def __init__(self, ledger: Ledger, devices: Devices) -> None:
        self._ledger = ledger
        self._devices = devices
        self._stored: dict[str, _Allocated] = {}
        self._assumed: dict[str, _Allocated] = {}
        """Those that are being written."""
        self._in_pool: dict[str, set[str]] = {}
        self._users: dict[str, set[str]] = {}
        """By ResourceClaim, the ids of the ledger's claims that could be charged for it."""
        self._used_by: dict[str, tuple[str, ...]] = {}
        self._charged_to: dict[str, str] = {}
        self._own_windows: dict[str, Window] = {}
        """Of the pods whose claims in the ledger last longer, for the other pods of a ResourceClaim."""

    # ResourceClaims.

    def on_claim(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        resource_claim = new or old
        assert resource_claim is not None
        key = resource_claim.key
        before = old.status.allocation if old else None
        after = new.status.allocation if new else None
        if before == after and (after is None or key in self._stored):
            return
        for pool in {result.pool_key for result in old.results} if old else ():
            self._in_pool.get(pool, set()).discard(key)
            if not self._in_pool.get(pool, True):
                del self._in_pool[pool]
        self._stored.pop(key, None)
        for result in new.results if new else ():
            self._in_pool.setdefault(result.pool_key, set()).add(key)
        self._read(key)

    def on_pool(self, pool_key: str) -> None:
        """For a change to its devices, or to the cards that they are."""
        for key in sorted(self._in_pool.get(pool_key, ())):
            self._read(key)

    def assume(self, uid: str, keys: tuple[str, ...], chosen: Iterable[HeldDevices]) -> None:
        """For a pod that has just been placed. What was chosen stays held until `forget`, even if it goes."""
        bare = self.bare(uid)
        assert bare is not None
        for held in chosen:
            self._assumed[held.key] = _Allocated(bare.host if held.amounts.resources else "", held)
        self.put_pod(bare, keys)

    def forget(self, held: HeldDevices) -> None:
        """The write has been seen stored, or can no longer land."""
        assumed = self._assumed.get(held.key)
        if assumed and assumed.held is held:
            del self._assumed[held.key]
            self._charge(held.key)

    def is_assumed(self, key: str) -> bool:
        return key in self._assumed

    # Pods.

    def bare(self, claim_id: str) -> Claim | None:
        """A pod's claim, without the devices that are charged to it."""
        claim = self._ledger.claim(claim_id)
        if claim is None or not claim.devices:
            return claim
        amounts = claim.amounts.copy()
        for held in claim.devices:
            amounts.add(held.amounts, -1)
        window = self._own_windows.get(claim_id, claim.window)
        return replace(claim, amounts=amounts, devices=(), sharers=(), window=window)

    def put_pod(self, bare: Claim, keys: tuple[str, ...]) -> None:
        """`keys` are those of the ResourceClaims that the pod uses."""
        if not keys and bare.id not in self._used_by:
            self._ledger.put(bare)
            return
        affected = dict.fromkeys((*keys, *self._used_by.get(bare.id, ())))
        self._set_keys(bare.id, keys)
        self._charge_all(affected, bare)

    def end_pod(self, uid: str) -> None:
        """For a pod that has ended or gone."""
        claim = self._ledger.claim(uid)
        if claim is None or not claim.devices:
            self.withdraw_pod(uid)
        elif claim.owner.kind != RESOURCE_CLAIM:
            self._charge_all(self._used_by.get(uid, ()), self._remnant(claim))

    def withdraw_pod(self, uid: str) -> None:
        """For a pod that was not bound after all."""
        keys = self._used_by.get(uid, ())
        self._set_keys(uid, ())
        self._own_windows.pop(uid, None)
        self._ledger.release(uid)
        for key in keys:
            self._charge(key)

    def _remnant(self, claim: Claim) -> Claim:
        """It keeps the pod's id, so that a nomination that waits for the pod goes on waiting."""
        namespace, _, name = claim.devices[0].key.partition("/")
        return replace(
            claim,
            owner=Owner(RESOURCE_CLAIM, namespace, name),
            amounts=Amounts(),
            devices=(),
            sharers=(),
            window=ALWAYS,
            block=None,
            pod_info=PodInfo(namespace, terminating=True),
            stuck_from=self._ledger.now + _RELEASE_OVERDUE_SECONDS,
        )

    def _set_keys(self, uid: str, keys: tuple[str, ...]) -> None:
        for key in self._used_by.pop(uid, ()):
            self._users[key].discard(uid)
            if not self._users[key]:
                del self._users[key]
        if keys:
            self._used_by[uid] = keys
        for key in keys:
            self._users.setdefault(key, set()).add(uid)

    # The charge.

    def _read(self, key: str) -> None:
        resource_claim = self._devices.claims.get(key)
        results = resource_claim.results if resource_claim else ()
        unpublished = [result for result in results if not self._is_published(result)]
        gpus = [result for result in unpublished if result.driver in GPU_DRIVERS and not result.admin_access]
        if resource_claim and (allocation := resource_claim.status.allocation):
            found = _Allocated(*stored_devices(key, allocation, self._devices.pools, self._host))
            # A driver's slices go whenever it restarts, and its pods run on.
            if not unpublished or key not in self._stored:
                self._stored[key] = _with_unknown_cards(found, gpus)
        self._guard_plugins_cards(key, gpus)
        self._charge(key)

    def _is_published(self, result: DeviceResult) -> bool:
        pool = self._devices.pools.get(result.pool_key)
        return pool is not None and result.device in pool.devices

    def _guard_plugins_cards(self, key: str, unpublished_gpus: list[DeviceResult]) -> None:
        """Only a slice says which of a device plugin's cards is the GPU that a ResourceClaim holds."""
        claim_id = f"unpublished/{key}"
        node = self._stored[key].node if unpublished_gpus else ""
        if not node or self._host(node).handover is Handover.DRA:
            self._ledger.release(claim_id)
            return
        gpu = unpublished_gpus[0]
        message = (
            f"ResourceClaim {key} holds {gpu.device}, which the driver {gpu.driver} does not publish now"
        )
        namespace, _, name = key.partition("/")
        owner = Owner(RESOURCE_CLAIM, namespace, name)
        block = HostBlock(message, cards_only=True)
        self._ledger.put(Claim(claim_id, owner, node, Amounts(), running=False, block=block))

    def _host(self, name: str) -> Host:
        host_state = self._ledger.host_state(name)
        return host_state.host if host_state else Host(name)

    def _allocated(self, key: str) -> _Allocated | None:
        return self._stored.get(key) or self._assumed.get(key)

    def _charge(self, key: str) -> None:
        self._charge_all((key,), None)

    def _charge_all(self, keys: Iterable[str], changed: Claim | None) -> None:
        """`changed` is a pod's bare claim that the ledger does not have yet."""
        touched = dict.fromkeys([changed.id] if changed else ())
        for key in keys:
            before = self._charged_to.pop(key, "")
            after = self._whom_to_charge(key, changed)
            if after:
                self._charged_to[key] = after
            touched |= dict.fromkeys(filter(None, (after, before)))
            self._put_own_claim(key, is_needed=not after)
        for uid in touched:
            if bare := changed if changed and changed.id == uid else self.bare(uid):
                self._put_with_devices(bare, changed)

    def _whom_to_charge(self, key: str, changed: Claim | None) -> str:
        able = self._able_users(key, changed)
        return max(able, key=_staying_power).id if able else ""

    def _able_users(self, key: str, changed: Claim | None) -> list[Claim]:
        allocated = self._allocated(key)
        if allocated is None:
            return []
        users = (
            changed if changed and changed.id == uid else self._ledger.claim(uid)
            for uid in self._users.get(key, ())
        )
        return [user for user in users if user and allocated.node in ("", user.host)]

    def _window_with_sharers(self, bare: Claim, keys: list[str], changed: Claim | None) -> Window:
        """The devices do not come free at one pod's deadline while another pod stays on them."""
        end = bare.window.end
        if end == math.inf:
            return bare.window
        for key in keys:
            for user in self._able_users(key, changed):
                is_other_pod = user.id != bare.id and user.owner.kind != RESOURCE_CLAIM
                if is_other_pod and user.preemptibility is not Preemptibility.EVICTABLE:
                    end = max(end, self._own_windows.get(user.id, user.window).end)
        return Window(bare.window.start, end)

    def _sharers(self, bare: Claim, devices: Iterable[HeldDevices], changed: Claim | None) -> tuple[str, ...]:
        """Only on the host's own devices, since no other is preempted for."""
        users = (
            user for held in devices if held.amounts.resources for user in self._able_users(held.key, changed)
        )
        return tuple(sorted({user.id for user in users} - {bare.id}))

    def _put_with_devices(self, bare: Claim, changed: Claim | None) -> None:
        self._own_windows.pop(bare.id, None)
        keys = [key for key in self._used_by.get(bare.id, ()) if self._charged_to.get(key) == bare.id]
        devices = tuple(allocated.held for allocated in map(self._allocated, keys) if allocated)
        if devices:
            amounts = Amounts.sum((bare.amounts, *(held.amounts for held in devices)))
            window = self._window_with_sharers(bare, keys, changed)
            if window != bare.window:
                self._own_windows[bare.id] = bare.window
            sharers = self._sharers(bare, devices, changed)
            self._ledger.put(replace(bare, amounts=amounts, devices=devices, sharers=sharers, window=window))
        elif bare.owner.kind == RESOURCE_CLAIM:
            self._set_keys(bare.id, ())
            self._ledger.release(bare.id)
        else:
            self._ledger.put(bare)

    def _put_own_claim(self, key: str, *, is_needed: bool) -> None:
        claim_id = f"resource-claim/{key}"
        allocated = self._allocated(key)
        if allocated is None or not is_needed:
            self._ledger.release(claim_id)
            return
        namespace, _, name = key.partition("/")
        owner = Owner(RESOURCE_CLAIM, namespace, name)
        host = allocated.node or _FLEET_WIDE_HOST
        self._ledger.put(Claim(claim_id, owner, host, allocated.held.amounts, devices=(allocated.held,)))


def _with_unknown_cards(found: _Allocated, unpublished_gpus: list[DeviceResult]) -> _Allocated:
    """Each counts for its team as a whole card, like any other that its host does not list."""
    selector = found.held.node_selector
    node = found.node or (selector.only_node if selector else "")
    if not (unpublished_gpus and node):
        return found
    cards = {f"{gpu.pool_key}/{gpu.device}": Share(seats=1) for gpu in unpublished_gpus}
    amounts = Amounts.sum((found.held.amounts, Amounts({}, cards)))
    return _Allocated(node, replace(found.held, amounts=amounts))


def _staying_power(claim: Claim) -> tuple[bool, bool, bool, bool, int, float, str]:
    """Among the pods of one ResourceClaim, it is greatest for the one that would be evicted last."""
    pod_info = claim.pod_info
    assert pod_info is not None
    return (
        claim.owner.kind != RESOURCE_CLAIM,
        # A booking must not count on evicting a borrower while another pod is still stopping on the card.
        claim.preemptibility is not Preemptibility.EVICTABLE,
        not pod_info.terminating,
        pod_info.guaranteed,
        claim.priority,
        # Starts are stored in whole seconds.
        -(claim.started // 1),
        claim.id,
    )
