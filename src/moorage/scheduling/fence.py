"""Keeps a deposed leader's Bindings, new slots and stage Jobs from landing.

The leader writes its epoch into the fence policy as a CEL literal. A parameter object would be simpler, but
the API server stops following a built-in one once the policy has been deleted and made again.
"""

import asyncio
import time

import msgspec
import structlog

from moorage.api.meta import SYSTEM_NAMESPACE, Kind, Object, Wire
from moorage.api.pods import EPOCH, PODS
from moorage.kube.backoff import backoff_seconds
from moorage.kube.client import STRATEGIC
from moorage.kube.errors import ConflictError, ForbiddenError, KubeError, NotFoundError, RefusedError
from moorage.kube.informer import Informer
from moorage.kube.reconciler import Reconciler
from moorage.runtime.parts import ADMISSION
from moorage.runtime.runtime import Runtime
from moorage.scheduling.manifests import FENCE, NOTES

log = structlog.get_logger()

_CONDITION = "not-from-the-leader"
_CONFIRM_SECONDS = 15


class MatchCondition(Wire):
    name: str
    expression: str


class PolicySpec(Wire):
    match_conditions: tuple[MatchCondition, ...] = ()


class Policy(Object):
    spec: PolicySpec = msgspec.field(default_factory=PolicySpec)

    @property
    def published(self) -> MatchCondition | None:
        return next((c for c in self.spec.match_conditions if c.name == _CONDITION), None)


POLICIES = Kind(f"{ADMISSION}/v1", "ValidatingAdmissionPolicy", "validatingadmissionpolicies", Policy)


class Fence:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._own = MatchCondition(_CONDITION, f"{NOTES}[?'{EPOCH}'].orValue('') != '{runtime.epoch}'")

    async def take_over(self) -> None:
        """Return once no earlier leader's Binding can land any more."""
        runtime, failures = self._runtime, 0
        while True:
            try:
                before = await self._publish()
                if before:
                    await self._confirm()
                break
            except ForbiddenError as error:
                log.warning("the fence cannot be set, so a deposed leader could still bind", error=str(error))
                return
            except KubeError as error:
                failures += 1
                log.warning("the fence cannot be set yet", error=str(error))
                await asyncio.sleep(backoff_seconds(failures, longest=3))
        if before is None:
            log.warning(
                "the admission policies are not installed: allocations are neither guarded nor fenced"
            )
        elif before.published and not runtime.elector.handed_over:
            # A Binding admitted just before the fence moved may take until its timeout to be stored.
            await asyncio.sleep(runtime.leader.write_seconds)

    async def keep(self) -> None:
        """Publish the epoch again whenever the policy is installed afresh."""

        async def republish(_: str) -> None:
            await self._publish()

        params = {"fieldSelector": f"metadata.name={FENCE}"}
        policies = Informer(self._runtime.client, POLICIES, params=params, optional=True)
        work = Reconciler("fence", republish, workers=1)
        work.follow(policies)
        await asyncio.gather(policies.run(), work.run())

    async def _publish(self) -> Policy | None:
        """Returns the policy as it was."""
        client, patch = self._runtime.client, {"spec": {"matchConditions": [self._own]}}
        while True:
            policy = await client.get(POLICIES, FENCE)
            if policy is None or policy.published == self._own:
                return policy
            # Held after the read: a later leader's write comes after that, and makes this one conflict.
            await self._runtime.elector.wait_until_held(0)
            try:
                await client.patch(POLICIES, policy, patch, content_type=STRATEGIC, if_unchanged=True)
            except (ConflictError, NotFoundError):
                continue
            return policy

    async def _confirm(self) -> None:
        """The policy admits one epoch at most. So once it admits this one and not another, it is in force."""
        deadline = time.monotonic() + _CONFIRM_SECONDS
        while await self._admits("deposed") or not await self._admits(self._runtime.epoch):
            if time.monotonic() > deadline:
                log.warning(
                    "the fence is not in force; check its ValidatingAdmissionPolicyBinding", name=FENCE
                )
                return
            await asyncio.sleep(0.05)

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
