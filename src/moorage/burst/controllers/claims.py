"""The controller of NodeClaims. `steps.next_step` decides; this carries the step out."""

import math

from msgspec.structs import replace

from moorage import clock
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.v1alpha1.node_claims import NODE_CLAIMS, TERMINATE_INSTANCE, Attempt, ClaimStatus, NodeClaim
from moorage.api.v1alpha1.pools import Block, NodePool
from moorage.burst.controllers import handoff, instance_secrets
from moorage.burst.controllers.renting import MOST_CREATES, Renter
from moorage.burst.decisions import budgets, reruns, transitions
from moorage.burst.decisions.blocks import instant
from moorage.burst.decisions.steps import (
    Choose,
    ClearUp,
    Observe,
    ObservedCloud,
    Record,
    Release,
    Verify,
    Wait,
    WriteOff,
    may_be_hidden,
    next_step,
)
from moorage.burst.decisions.transitions import Disruption, Why
from moorage.burst.provider import CloudError, Fault, Instance, State
from moorage.burst.state import BurstState
from moorage.kube.reconciler import Reconciler, Requeue, set_finalizer

_CONFIRM_AGAIN_SECONDS = 2
_LONGEST_IDLE_HOLD_SECONDS = 5
_UNANSWERED_BLOCK_SECONDS = 300
"""Longer than a Job waits before it replaces its third, fourth or fifth failed pod."""


class ClaimController:
    def __init__(self, state: BurstState) -> None:
        self._state, self._runtime = state, state.runtime
        self._renter = Renter(state, self._observe)
        self._verified: dict[str, float] = {}
        self.work = work = Reconciler(
            "node claim", self._reconcile, workers=2 * MOST_CREATES, kind=NODE_CLAIMS
        )
        work.follow(self._runtime.informer(NODE_CLAIMS))
        work.follow(self._runtime.pods, lambda pod: filter(None, [state.by_pod.get(pod.metadata.uid)]))
        self._runtime.informer(NODE_CLAIMS).subscribe(self._on_claim)
        state.pools.subscribe(self._on_pool)
        self._runtime.ledger.teams.listeners.append(self.wake_all)

    def wake_all(self) -> None:
        """In the order of the fleet's queue, which is then the order in which a budget is shared out."""

        def urgency(claim: NodeClaim) -> tuple[int, float]:
            pod = self._state.pod(claim)
            since = pod.metadata.creation_timestamp if pod else None
            return (-pod.spec.priority if pod else 0, since.timestamp() if since else 0)

        live = (c for c in self._state.claims.values() if c.status.attempt or not c.status.ending)
        for claim in sorted(live, key=urgency):
            self.work.queue.add(claim.key)

    def _on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        if old and (new is None or new.status.ending):
            self._renter.forget(old.key)
            self._verified.pop(old.key, None)

    def _on_pool(self, old: NodePool | None, new: NodePool | None) -> None:
        def terms(pool: NodePool | None) -> object:
            return pool and (pool.spec, pool.status.node_name)

        if terms(old) != terms(new) or (old and new and new.status.hourly_usd < old.status.hourly_usd):
            self.wake_all()
        # These may wait for the pool to take their cost over, or to stop caring about it.
        for claim in self._state.claims.values():
            if claim.metadata.deletion_timestamp and claim.status.month_cost_usd:
                self.work.queue.add(claim.key)

    async def _reconcile(self, name: str) -> Requeue | None:
        state, now = self._state, clock.now()
        claim = state.claims.get(name)
        if claim is None:
            return None
        pod, attempt = state.pod(claim), claim.status.attempt
        observed = state.cloud(attempt.offer.provider).observed if attempt else ObservedCloud()
        match next_step(claim, pod, observed, now, state.block_seconds(claim), state.why_stop(claim)):
            case Record(status):
                await state.record(claim, status)
            case WriteOff(status):
                assert pod is not None
                await self._write_off(claim, pod, status)
            case Observe(instance):
                claim = await state.record(claim, await self._observe(claim, instance))
            case Verify():
                await self._verify(claim, observed)
            case Release():
                await state.record(claim, await self._release(claim, pod))
            case Choose():
                assert pod is not None
                return await self._renter.rent(claim, pod)
            case ClearUp():
                await self._clear_up(claim, pod)
            case Wait(until):
                if (
                    pod
                    and not (attempt or claim.status.bound_at)
                    and until > now + _LONGEST_IDLE_HOLD_SECONDS
                ):
                    await handoff.give_back(self._runtime, pod)
                if until < math.inf:
                    return Requeue(until)
        if pod and (claim := state.claims.get(name)):
            await self._publish(claim, pod)
        return None

    async def _write_off(self, claim: NodeClaim, pod: Pod, status: ClaimStatus) -> None:
        attempt = _attempt(claim)
        await self._state.record(claim, status)
        sequel = "It is not started again" if status.ending else "It will be started again"
        message = f"the command may have run on {attempt.instance_name}, which was never listed. {sequel}."
        self._runtime.recorder.event(PODS, pod, Disruption.OUTCOME_UNKNOWN, message, warning=True)
        if status.ending:
            # This pod cannot move on to the next offer, so its Job's later pods must.
            until = instant(clock.now() + _UNANSWERED_BLOCK_SECONDS)
            block = Block(attempt.offer, f"{Fault.UNKNOWN}: it leaves requests unanswered", until)
            self._state.shortages.note_unexplained(block, claim.key, pod.metadata.namespace)

    async def _observe(self, claim: NodeClaim, instance: Instance | None) -> ClaimStatus:
        state, status, now, pod = self._state, claim.status, clock.now(), self._state.pod(claim)
        attempt = _attempt(claim)
        if instance and not attempt.instance_id:
            status = transitions.adopted(status, instance, now, state.settings.grace_seconds)
            if instance.state is State.GONE:
                # A listing may not say how it ended, so the next step asks.
                return status
        if status.ending or attempt.outcome or pod is None:
            return status
        if instance and not attempt.started_at and (misfit := self._misfit(claim, instance)):
            await state.block(claim, attempt.offer, misfit[0])
            status = transitions.given_up(status, *misfit)
            assert status.attempt is not None
            attempt = replace(status.attempt, hourly_usd=max(attempt.hourly_usd, instance.hourly_usd))
            status = replace(status, attempt=attempt)
            if reruns.has_started_after_all(attempt, instance, pod):
                return reruns.started_after_all(status, pod, now)
            return status
        since = state.fleet_room_since.get(claim.key)
        status = replace(status, fleet_room_since=instant(since) if since else None, team=state.team(claim))
        return transitions.observed(status, instance, pod.spec.restart_policy, now)

    def _misfit(self, claim: NodeClaim, instance: Instance) -> tuple[Why, str] | None:
        """A provider may take the region as a mere preference, and may charge more than its catalog said."""
        attempt, pool = _attempt(claim), self._state.pools.get(claim.spec.pool_ref)
        provider = self._state.cloud(attempt.offer.provider).provider
        if pool is None or provider is None or instance.is_over:
            return None
        if attempt.offer.region and instance.region not in ("", attempt.offer.region):
            entries = (entry for entry in pool.spec.providers if entry.name == attempt.offer.provider)
            if not any(instance.region in provider.regions(entry.regions) for entry in entries):
                return Why.WRONG_REGION, f"instance {instance.id} was put in {instance.region}"
        if instance.hourly_usd > attempt.hourly_usd + budgets.TOLERANCE_USD:
            others, team = self._state.usage(pool, besides=claim.key), self._state.team(claim)
            if budgets.why_not_rent(pool.spec, others, team, instance.hourly_usd, clock.now()):
                return Why.PRICE_RAISED, f"at ${instance.hourly_usd:.2f}/h, {instance.id} is over the budget"
        return None

    async def _verify(self, claim: NodeClaim, observed: ObservedCloud) -> None:
        attempt = _attempt(claim)
        if self._verified.get(claim.key) == observed.began:
            return
        self._verified[claim.key] = observed.began
        async with self._state.cloud(attempt.offer.provider).calling() as provider:
            instance = await provider.get(attempt.instance_id, attempt.offer.region)
        if instance and transitions.is_overdue(attempt, instance, observed.began):
            await self._state.record(claim, transitions.never_started(claim.status))
        elif instance or not may_be_hidden(attempt, clock.now()):
            await self._state.record(claim, await self._observe(claim, instance))

    async def _release(self, claim: NodeClaim, pod: Pod | None) -> ClaimStatus:
        state, attempt = self._state, _attempt(claim)
        cloud = state.cloud(attempt.offer.provider)
        try:
            if pod and not pod.terminating and claim.status.bound_at and not attempt.failed_deletes:
                await instance_secrets.keep_logs(self._runtime.client, cloud, claim)
            async with cloud.calling() as provider:
                known = await provider.delete(attempt.instance_id, attempt.offer.region)
                left = await provider.get(attempt.instance_id, attempt.offer.region)
        except CloudError as error:
            if error.fault is Fault.THROTTLED:
                retry_at = instant(clock.now() + max(error.retry_seconds, 1))
                return replace(claim.status, retry_at=retry_at, reason=error.fault, message=str(error))
            return transitions.delete_failed(claim.status, error, clock.now())
        now = clock.now()
        if may_still_exist(attempt, left, now, was_known=known):
            return replace(claim.status, retry_at=instant(now + _CONFIRM_AGAIN_SECONDS))
        cloud.note_deleted(attempt.instance_id)
        return transitions.closed(claim.status, now, state.block_seconds(claim))

    async def _publish(self, claim: NodeClaim, pod: Pod) -> None:
        attempt = claim.status.attempt
        if attempt is None or attempt.outcome or claim.status.ending or not attempt.instance_id:
            return
        offer = attempt.offer
        spec = replace(claim.spec, provider=offer.provider, capacity_type=offer.capacity_type)
        spec = replace(spec, region=attempt.region or offer.region, accelerator=offer.accelerator)
        if spec != claim.spec:
            self._state.informer.record(
                await self._runtime.client.replace(NODE_CLAIMS, replace(claim, spec=spec))
            )
        elif attempt.connect_port and attempt.started_at:
            url = await instance_secrets.connect(
                self._runtime, self._state.cloud(offer.provider), attempt, pod
            )
            status = replace(claim.status, endpoint=url, attempt=replace(attempt, connect_port=0))
            await self._state.record(claim, status)

    async def _clear_up(self, claim: NodeClaim, pod: Pod | None) -> None:
        """A claim stays as long as its pod does, to show what the pod cost."""
        client, ending = self._runtime.client, claim.status.ending
        withdrawn = ending is not None and ending.reason == Why.WITHDRAWN
        if pod and withdrawn:
            await handoff.give_back(self._runtime, pod)
        if claim.metadata.deletion_timestamp:
            if (pod is None or pod.ended or withdrawn) and not self._awaits_settling(claim):
                await set_finalizer(client, NODE_CLAIMS, claim, TERMINATE_INSTANCE, present=False)
        elif pod is None or withdrawn:
            await client.delete(NODE_CLAIMS, claim)

    def _awaits_settling(self, claim: NodeClaim) -> bool:
        pool = self._state.pools.get(claim.spec.pool_ref)
        if pool is None or not pool.spec.has_monthly_budget:
            return False
        return budgets.awaits_settling(claim, pool.status.spending, clock.now())


def may_still_exist(attempt: Attempt, seen: Instance | None, now: float, *, was_known: bool) -> bool:
    """After a delete. `was_known` is whether the cloud knew the instance when it was told to delete it."""
    if seen is not None:
        return seen.state is not State.GONE
    # A cloud may not list an instance for a while after making it.
    return not was_known and may_be_hidden(attempt, now)


def _attempt(claim: NodeClaim) -> Attempt:
    assert claim.status.attempt is not None
    return claim.status.attempt
