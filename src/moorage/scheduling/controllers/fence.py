"""Keeps a deposed leader's Bindings, allocations, new slots and stage Jobs from landing.

The leader writes its epoch into the fence policy as a CEL literal. A parameter object would be simpler, but
the API server stops following a built-in one once the policy has been deleted and made again.
"""

import asyncio

import msgspec
import structlog
from prometheus_client import Gauge

from moorage import clock
from moorage.api.k8s.pods import EPOCH, PODS
from moorage.api.k8s.resource_claims import FIELD_MANAGER_PREFIX, RESOURCE_CLAIMS
from moorage.api.meta import SYSTEM_NAMESPACE, Kind, Object, Wire
from moorage.backoff import Backoff
from moorage.kube.client import STRATEGIC
from moorage.kube.errors import (
    ConflictError,
    ForbiddenError,
    KubeError,
    NotFoundError,
    RefusedError,
)
from moorage.kube.informer import Informer
from moorage.kube.reconciler import Reconciler, Requeue
from moorage.kube.retries import retry
from moorage.runtime.manifest_builders import ADMISSION
from moorage.runtime.runtime import Runtime
from moorage.scheduling.manifests import FENCE, FIELD_MANAGER, NOTES

log = structlog.get_logger()

_CONDITION = "not-from-the-leader"
_CONFIRM_SECONDS = 15
_RECHECK_SECONDS = 300
_BACKOFF = Backoff(0.1, 3)
_CONFIRM_BACKOFF = Backoff(0.05, 1, factor=1.1)


class MatchCondition(Wire):
    name: str
    expression: str


class AdmissionPolicySpec(Wire):
    match_conditions: tuple[MatchCondition, ...] = ()


class AdmissionPolicy(Object):
    spec: AdmissionPolicySpec = msgspec.field(default_factory=AdmissionPolicySpec)

    @property
    def published(self) -> MatchCondition | None:
        return next((c for c in self.spec.match_conditions if c.name == _CONDITION), None)


POLICIES = Kind(
    f"{ADMISSION}/v1", "ValidatingAdmissionPolicy", "validatingadmissionpolicies", AdmissionPolicy
)


def _is_forbidden(error: KubeError) -> bool:
    """A 401 passes: the token is being renewed."""
    return isinstance(error, ForbiddenError) and error.code == 403


class Fence:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        by_annotation = f"{NOTES}[?'{EPOCH}'].orValue('') != '{runtime.epoch}'"
        by_query = f"{FIELD_MANAGER} != '{FIELD_MANAGER_PREFIX}{runtime.epoch}'"
        is_claim = f"request.kind.kind == '{RESOURCE_CLAIMS.name}'"
        self._own = MatchCondition(_CONDITION, f"{is_claim} ? {by_query} : {by_annotation}")
        self._in_force = Gauge(
            "moorage_fence_in_force",
            "0 on a leader whose predecessor could still write.",
            registry=runtime.metrics,
        )
        self._in_force.set(True)

    async def take_over(self) -> None:
        """Return once no earlier leader's Binding can land any more, as far as that can be arranged."""
        runtime = self._runtime
        try:
            before = await retry(self._publish, _BACKOFF, is_final=_is_forbidden)
        except ForbiddenError as error:
            await self._go_on_unfenced(f"the fence cannot be set: {error}")
            return
        if before is None:
            self._in_force.set(False)
            log.warning(
                "the admission policies are not installed: allocations are neither guarded nor fenced"
            )
        elif not await retry(self._confirm, _BACKOFF, is_final=lambda _: False):
            await self._go_on_unfenced(f"the fence is not in force; check the binding of the policy {FENCE}")
        elif before.published and not runtime.elector.handed_over:
            # A Binding admitted just before the fence moved may take until its timeout to be stored.
            await asyncio.sleep(runtime.leader.write_seconds)

    async def _go_on_unfenced(self, why: str) -> None:
        """Standing still would stop every GPU pod. A write that is late by less than a lease lands first."""
        self._in_force.set(False)
        log.warning("a deposed leader could still bind", why=why)
        if not self._runtime.elector.handed_over:
            await asyncio.sleep(self._runtime.leader.lease_seconds)

    async def keep(self) -> None:
        """Publish the epoch again whenever the policy is installed afresh."""

        async def republish(_: str) -> Requeue:
            is_installed = await self._publish() is not None
            self._in_force.set(is_installed and await self._confirm())
            # Its binding can be removed or repaired with no change to the policy.
            return Requeue(clock.now() + _RECHECK_SECONDS)

        params = {"fieldSelector": f"metadata.name={FENCE}"}
        policies = Informer(self._runtime.client, POLICIES, params=params, optional=True)
        work = Reconciler("fence", republish, workers=1)
        work.follow(policies)
        await asyncio.gather(policies.run(), work.run())

    async def _publish(self) -> AdmissionPolicy | None:
        """Returns the policy as it was."""
        client, patch = self._runtime.client, {"spec": {"matchConditions": [self._own]}}
        while True:
            policy = await client.get(POLICIES, FENCE)
            if policy is None or policy.published == self._own:
                return policy
            # Held after the read: a later leader's write comes after that, and makes this one conflict.
            await self._runtime.wait_for_lease()
            try:
                await client.patch(POLICIES, policy, patch, content_type=STRATEGIC, if_unchanged=True)
            except (ConflictError, NotFoundError):
                continue
            return policy

    async def _confirm(self) -> bool:
        """The policy admits one epoch at most. So once it admits this one and not another, it is in force."""
        deadline = clock.monotonic() + _CONFIRM_SECONDS
        failures = 0
        while clock.monotonic() < deadline:
            try:
                if not await self._admits("deposed") and await self._admits(self._runtime.epoch):
                    return True
            except ForbiddenError as error:
                if _is_forbidden(error):
                    return False
                raise
            failures += 1
            await asyncio.sleep(_CONFIRM_BACKOFF.after(failures))
        return False

    async def _admits(self, epoch: str) -> bool:
        name = "moorage-fence-probe"
        probe = {"metadata": {"name": name, "annotations": {EPOCH: epoch}}, "target": {"name": name}}
        try:
            path = PODS.path(SYSTEM_NAMESPACE, name, "binding")
            await self._runtime.client.call("POST", path, probe, params={"dryRun": "All"})
        except RefusedError as error:
            if error.code not in (404, 422):
                raise
            return error.code == 404
        return True
