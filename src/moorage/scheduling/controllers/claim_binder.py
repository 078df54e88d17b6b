"""Allocates a pod's ResourceClaims and reserves them for it, before its Binding.

Every write names the claim's version, and each step is worked out afresh from the claim as it is then. The
devices stay held in the ledger until the outcome of the last write is known, even if the pod goes meanwhile.
Nothing is undone here: `claim_releaser` does that, after a failure as after a crash.
"""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any

from moorage import clock
from moorage.api.fields import seconds
from moorage.api.k8s.pods import PODS
from moorage.api.k8s.resource_claims import (
    FINALIZER,
    RESOURCE_CLAIMS,
    AllocationResult,
    ResourceClaim,
    field_manager,
)
from moorage.backoff import Backoff
from moorage.errors import MoorageError
from moorage.kube.errors import ConflictError, KubeError, NotFoundError, RefusedError
from moorage.kube.retries import retry
from moorage.runtime.runtime import Runtime
from moorage.scheduling.controllers.attempt import BindAttempt
from moorage.scheduling.decisions.resource_claims import (
    ClaimUse,
    allocation_result,
    extended_claim,
    extended_status,
    reserved_for,
    unmet_binding_condition,
)

_LOOK_SECONDS = 0.1
_BACKOFF = Backoff(0.1, 5)


class ClaimBinder:
    """`sending` goes around each write, so that the writes count as binds in flight."""

    def __init__(
        self, runtime: Runtime, timeout_seconds: float, sending: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._runtime = runtime
        self._devices = runtime.devices
        self._timeout_seconds = timeout_seconds
        self._sending = sending

    async def bind(self, attempt: BindAttempt) -> None:
        """Return once the pod may be bound, or no longer needs to be. Raises MoorageError otherwise."""
        try:
            # Pods that share several claims may each wait for one that another allocates.
            for use in sorted(attempt.claims, key=lambda use: use.allocation is None):
                if use.is_for_extended_resources:
                    await self._make_claim(attempt, use)
                await self._reserve(attempt, use)
        finally:
            self.forget(attempt)
        await self._wait_for_drivers(attempt)

    def forget(self, attempt: BindAttempt) -> None:
        """None of the attempt's writes can land any more."""
        for use in attempt.claims:
            if use.allocation:
                self._devices.charges.forget(use.allocation.held)

    async def _make_claim(self, attempt: BindAttempt, use: ClaimUse) -> None:
        runtime = self._runtime
        body = extended_claim(attempt.pod, use)
        while self._devices.claims.get(use.key) is None and not attempt.settled.is_set():
            await self._write(use.key, lambda: runtime.client.create(RESOURCE_CLAIMS, body))
        if attempt.settled.is_set():
            return
        patch = {"status": {"extendedResourceClaimStatus": extended_status(attempt.pod, use)}}
        with self._sending():
            pod = await runtime.client.patch(PODS, attempt.pod, patch, subresource="status")
        runtime.pods.record(pod)
        if pod.status.extended_resource_claim_status is None:
            self._devices.stop_serving_extended_resources()
            raise MoorageError(
                "a DRA driver cannot serve its limits, since the gate DRAExtendedResource is off. "
                "Switch that on, or ask by a ResourceClaim."
            )

    async def _reserve(self, attempt: BindAttempt, use: ClaimUse) -> None:
        uid = ""
        written = None
        while not attempt.settled.is_set():
            claim = self._devices.claims.get(use.key)
            if claim is None or claim.metadata.deletion_timestamp or uid not in ("", claim.metadata.uid):
                raise MoorageError(f"ResourceClaim {use.key} was deleted")
            uid = claim.metadata.uid
            if claim.status.allocation:
                _check_allocation(attempt, use, claim, written)
                if claim.is_reserved_for(attempt.pod):
                    return
                await self._patch(claim, {"status": {"reservedFor": reserved_for(claim, attempt.pod)}})
            elif use.allocation is None:
                await self._wait_for_allocation(use)
            elif FINALIZER not in claim.metadata.finalizers:
                await self._patch(
                    claim, {"metadata": {"finalizers": [*claim.metadata.finalizers, FINALIZER]}}
                )
            else:
                classes = self._devices.lister.classes
                written = written or allocation_result(
                    attempt.pod, claim, use.allocation, classes, clock.now(), lambda: str(uuid.uuid4())
                )
                status = {"allocation": written, "reservedFor": reserved_for(claim, attempt.pod)}
                await self._patch(claim, {"status": status})

    async def _wait_for_allocation(self, use: ClaimUse) -> None:
        if not self._devices.charges.is_assumed(use.key):
            raise MoorageError(f"ResourceClaim {use.key} has lost its allocation")
        await asyncio.sleep(_LOOK_SECONDS)

    async def _wait_for_drivers(self, attempt: BindAttempt) -> None:
        began = clock.now()
        for use in attempt.claims:
            while not attempt.settled.is_set():
                claim = self._devices.claims.get(use.key)
                if not (claim and claim.status.allocation and claim.is_reserved_for(attempt.pod)):
                    raise MoorageError(f"ResourceClaim {use.key} is no longer reserved for the pod")
                unmet = unmet_binding_condition(claim)
                if not unmet:
                    break
                if (
                    clock.now()
                    > seconds(claim.status.allocation.allocation_timestamp, began) + self._timeout_seconds
                ):
                    raise MoorageError(f"after {self._timeout_seconds:g} s, {unmet}")
                await asyncio.sleep(_LOOK_SECONDS)

    async def _patch(self, claim: ResourceClaim, patch: dict[str, Any]) -> None:
        await self._write(claim.key, lambda: patch_claim(self._runtime, claim, patch))

    async def _write(self, key: str, send: Callable[[], Awaitable[ResourceClaim]]) -> None:
        """Return once the cache shows whether the write has landed. Raises if it was refused."""
        await self._runtime.wait_for_lease()
        try:
            with self._sending():
                self._devices.claims.record(await send())
        except (ConflictError, NotFoundError):
            await self._read_again(key)
        except RefusedError:
            raise
        except KubeError as error:
            await asyncio.sleep(max(error.lands_by - clock.monotonic(), _LOOK_SECONDS))
            await self._read_again(key)

    async def _read_again(self, key: str) -> None:
        claims = self._devices.claims
        namespace, _, name = key.partition("/")
        cached = claims.get(key)
        claim = await retry(
            lambda: self._runtime.client.get(RESOURCE_CLAIMS, name, namespace),
            _BACKOFF,
            is_final=lambda _: False,
        )
        if claim:
            claims.record(claim)
        elif cached:
            claims.record_gone(cached)
        else:
            await asyncio.sleep(_LOOK_SECONDS)


async def patch_claim(runtime: Runtime, claim: ResourceClaim, patch: dict[str, Any]) -> ResourceClaim:
    """Only at this version. The fence admits a write to its status only from the current leader."""
    return await runtime.client.patch(
        RESOURCE_CLAIMS,
        claim,
        patch,
        subresource="status" if "status" in patch else "",
        if_unchanged=True,
        params=field_manager(runtime.epoch),
        lean=True,
    )


def _check_allocation(
    attempt: BindAttempt, use: ClaimUse, claim: ResourceClaim, written: AllocationResult | None
) -> None:
    allocation = claim.status.allocation
    assert allocation is not None
    host = attempt.placement.host
    is_as_chosen = written is not None and _devices_in(written) == _devices_in(allocation)
    if use.allocation and not is_as_chosen:
        raise MoorageError(f"ResourceClaim {use.key} was allocated by somebody else meanwhile")
    if allocation.node_selector and not allocation.node_selector.admits(host.name, host.labels):
        raise MoorageError(f"ResourceClaim {use.key} has devices that node {host.name} cannot reach")


def _devices_in(allocation: AllocationResult) -> list[tuple[str, str, str]]:
    return [(result.pool_key, result.device, result.share_id) for result in allocation.devices.results]
