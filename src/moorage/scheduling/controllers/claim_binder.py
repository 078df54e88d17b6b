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
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.k8s.resource_claims import (
    FINALIZER,
    RESOURCE_CLAIMS,
    AllocationResult,
    ResourceClaim,
    claim_keys,
    field_manager,
)
from moorage.backoff import Backoff
from moorage.errors import MoorageError
from moorage.kube.errors import ConflictError, KubeError, NotFoundError, RefusedError
from moorage.kube.retries import retry
from moorage.placement.listers.devices import Gate
from moorage.runtime.runtime import Runtime
from moorage.scheduling.controllers.attempt import BindAttempt
from moorage.scheduling.decisions.resource_claims import (
    ClaimStep,
    ClaimUse,
    allocation_result,
    extended_claim,
    extended_status,
    next_step,
    reserved_for,
    unmet_binding_condition,
)

_LOOK_SECONDS = 0.1
_LONGEST_LOOK_SECONDS = 1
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
        while use.key not in claim_keys(attempt.pod) and not attempt.settled.is_set():
            await self._name_claim_in_pod(attempt, use)

    async def _name_claim_in_pod(self, attempt: BindAttempt, use: ClaimUse) -> None:
        runtime = self._runtime
        status = extended_status(attempt.pod, use, attempt.placement.request.container_card_requests)
        patch = {"status": {"extendedResourceClaimStatus": status}}
        try:
            with self._sending():
                pod = await runtime.client.patch(
                    PODS, attempt.pod, patch, subresource="status", if_unchanged=True
                )
        except ConflictError:
            # The watch gives the attempt the pod's next version, or ends it.
            await asyncio.sleep(_LOOK_SECONDS)
            return
        if pod.status.extended_resource_claim_status is None:
            self._devices.note_extended_resources(Gate.OFF)
            raise MoorageError(
                "a DRA driver cannot serve its limits, since the gate DRAExtendedResource is off. "
                "Switch that on, or ask by a ResourceClaim."
            )
        runtime.pods.record(pod)

    async def _reserve(self, attempt: BindAttempt, use: ClaimUse) -> None:
        sent = None
        while not attempt.settled.is_set():
            pod = attempt.pod
            claim = self._devices.claims.get(use.key)
            if claim is None:
                raise MoorageError(f"ResourceClaim {use.key} was deleted")
            match next_step(claim, use, pod, attempt.placement.host, sent):
                case ClaimStep.ADD_FINALIZER:
                    await self._patch(
                        claim, {"metadata": {"finalizers": [*claim.metadata.finalizers, FINALIZER]}}
                    )
                case ClaimStep.ALLOCATE:
                    sent = sent or self._allocation(pod, claim, use)
                    await self._patch(
                        claim, {"status": {"allocation": sent, "reservedFor": reserved_for(claim, pod)}}
                    )
                case ClaimStep.RESERVE:
                    await self._patch(claim, {"status": {"reservedFor": reserved_for(claim, pod)}})
                case ClaimStep.AWAIT_ALLOCATION:
                    await self._wait_for_allocation(use)
                case ClaimStep.NOTHING:
                    return

    def _allocation(self, pod: Pod, claim: ResourceClaim, use: ClaimUse) -> AllocationResult:
        assert use.allocation is not None
        classes = self._devices.lister.classes
        return allocation_result(pod, claim, use.allocation, classes, clock.now(), lambda: str(uuid.uuid4()))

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
                waited = clock.now() - seconds(claim.status.allocation.allocation_timestamp, began)
                if waited > self._timeout_seconds:
                    raise MoorageError(f"after {self._timeout_seconds:g} s, {unmet}")
                await asyncio.sleep(min(_LOOK_SECONDS + waited / 10, _LONGEST_LOOK_SECONDS))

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
