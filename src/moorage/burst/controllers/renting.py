"""Rents one instance for a claim: choose, take the pod from the fleet, record, ask, record the answer."""

import dataclasses
import math
from collections.abc import Awaitable, Callable, Sequence

from moorage import clock
from moorage.api.durations import seconds
from moorage.api.k8s.config_data import CONFIG_MAPS, SECRETS
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.v1alpha1.node_claims import TERMINATE_INSTANCE, Attempt, ClaimStatus, NodeClaim, Skipped
from moorage.api.v1alpha1.pools import Block, NodePool, Scope
from moorage.api.v1alpha1.routing import WITHOUT
from moorage.burst.controllers import handoff
from moorage.burst.decisions import environment, transitions
from moorage.burst.decisions.blocks import instant
from moorage.burst.decisions.offers import Choice, Market, Offer, Skip, choose, for_provider, label
from moorage.burst.decisions.routing import is_the_clouds, refused_since
from moorage.burst.decisions.sources import Sources
from moorage.burst.decisions.transitions import Why
from moorage.burst.identity import virtual_node_name
from moorage.burst.pod_spec import FULL_PODS, FullPod
from moorage.burst.provider import CloudError, Fault, Instance, Order
from moorage.burst.state import BurstState
from moorage.burst.workload import Workload, read_workload
from moorage.errors import InputError
from moorage.kube.reconciler import Requeue

MOST_CREATES = 32
"""In flight at once. The other workers stay free for deletes."""
_CONFIG_RETRY_SECONDS = 5
_OBJECTION_SECONDS = 30
_PROBE_POLL_SECONDS = 1
_SHOWN_SKIPS = 3
_PROBING = "another pod is testing it"

Observer = Callable[[NodeClaim, Instance], Awaitable[ClaimStatus]]


class _ObjectionError(InputError):
    """The chosen provider cannot take the workload, now that it has its variables and files."""


class Renter:
    def __init__(self, state: BurstState, observe: Observer) -> None:
        self._state, self._runtime, self._observe = state, state.runtime, observe
        self._specs: dict[str, FullPod] = {}
        self._objections: dict[str, dict[str, tuple[str, float]]] = {}
        """By claim and provider, each with the time to look again, since a ConfigMap may have shrunk."""
        self._creating = 0

    def forget(self, name: str) -> None:
        self._specs.pop(name, None)
        self._objections.pop(name, None)

    async def rent(self, claim: NodeClaim, pod: Pod) -> Requeue | None:
        state = self._state
        if not is_the_clouds(pod) and refused_since(pod) is None:
            return None
        full = await self._spec(claim, pod)
        pool = state.pools.get(claim.spec.pool_ref)
        if refusal := self._pool_refusal(claim, pool):
            return await self._defer(claim, pod, *refusal)
        assert pool is not None
        clouds = {entry.name: state.cloud(entry.name) for entry in pool.spec.providers}
        if full is None or not all(cloud.known for cloud in clouds.values()):
            return None
        try:
            workload = read_workload(full)
        except InputError as error:
            return await self._defer(claim, pod, Why.UNSUPPORTED, str(error))
        now = clock.now()
        markets = {name: self._market(claim, name, now) for name in clouds}
        namespace = claim.spec.pod_ref.namespace
        probes = [Block(scope, _PROBING, instant(now + 1)) for scope in state.shortages.probes(namespace)]
        blocks = (*state.blocks, *state.shortages.blocks(namespace), *claim.status.blocks, *probes)
        usage = state.usage(pool, besides=claim.key)
        choice = choose(workload, pool.spec, markets, blocks, usage, now, state.team(claim))
        if choice.offer is None and any(skip.message.startswith(_PROBING) for skip in choice.skipped):
            return Requeue(now + _PROBE_POLL_SECONDS)
        if choice.offer is None:
            return await self._go_without(claim, pod, choice)
        provider = markets[choice.offer.scope.provider].provider
        if provider and (pause := provider.pause_seconds()):
            message = f"waiting for the rate limit of {choice.offer.scope.provider}"
            return await self._defer(claim, pod, Fault.THROTTLED, message, choice.skipped, now + pause)
        if self._creating >= MOST_CREATES:
            return Requeue(now + 0.5)
        # No await lies between the choice and this, so two claims cannot both take the last of a budget.
        state.intend(claim, choice.offer)
        state.shortages.begin(choice.offer.scope, claim.key, namespace)
        self._creating += 1
        try:
            return await self._carry_out(claim, pod, pool, choice.offer, choice.skipped)
        finally:
            self._creating -= 1
            state.shortages.end(claim.key, namespace)

    def _market(self, claim: NodeClaim, provider: str, now: float) -> Market:
        market = self._state.cloud(provider).market
        objection, until = self._objections.get(claim.key, {}).get(provider, ("", now))
        if now < until and not market.problem:
            return dataclasses.replace(market, problem=(Skip.FIELD_UNSUPPORTED, objection))
        return market

    async def _spec(self, claim: NodeClaim, pod: Pod, *, fresh: bool = False) -> FullPod | None:
        """Of what bursting reads, only a pod's metadata, image and deadline can change."""
        known, meta = self._specs.get(claim.key), pod.metadata
        if known and not fresh and known.metadata.generation >= meta.generation:
            return FullPod(meta, known.spec)
        full = await self._runtime.client.get(FULL_PODS, meta.name, meta.namespace)
        if full is None or full.metadata.uid != meta.uid or full.metadata.deletion_timestamp:
            return None
        self._specs[claim.key] = full
        return full

    def _pool_refusal(self, claim: NodeClaim, pool: NodePool | None) -> tuple[Why, str] | None:
        name, namespace = claim.spec.pool_ref, claim.spec.pod_ref.namespace
        if pool is None or pool.metadata.deletion_timestamp:
            return Why.NO_POOL, f"there is no NodePool {name}" if name else "the pod names no NodePool"
        node = self._runtime.nodes.get(virtual_node_name(name))
        if node is None or not node.virtual:
            return Why.NO_POOL, f"NodePool {name} has no virtual node yet"
        team = self._runtime.ledger.teams.find(namespace)
        if pool.spec.teams and team not in pool.spec.teams:
            who = f"the team {team}" if team else f"the namespace {namespace}, which is in two teams,"
            return Why.TEAM_NOT_ALLOWED, f"{who} is not in spec.teams of NodePool {name}"
        if team is None and pool.spec.budget and pool.spec.budget.teams:
            return (
                Why.TEAM_NOT_ALLOWED,
                f"the namespace {namespace} is in two teams, so neither's budget pays",
            )
        if pool.spec.paused:
            return Why.PAUSED, f"NodePool {name} is paused. Run: moorage burst resume {name}"
        if TERMINATE_INSTANCE not in claim.metadata.finalizers:
            return Why.UNSUPPORTED, f"the NodeClaim lacks the finalizer {TERMINATE_INSTANCE}. Delete it."
        return None

    async def _go_without(self, claim: NodeClaim, pod: Pod, choice: Choice) -> Requeue | None:
        reasons = {skip.reason for skip in choice.skipped}
        passing = {Skip.BLOCKED, Skip.OVER_BUDGET, Skip.SOLD_OUT, Skip.PROVIDER_UNREACHABLE}
        if Skip.REJECTED in reasons and reasons.isdisjoint(passing):
            last = [skip for skip in choice.skipped if skip.reason == Skip.REJECTED][-1]
            message = f"{Fault.INVALID_REQUEST}: every offer was refused, the last with {last.message}"
            status = transitions.deferred(claim.status, "", "", choice.skipped)
            await self._state.record(
                claim, transitions.ended(status, Why.PROVISION_FAILED, message, clock.now())
            )
            return None
        ranked = ((Skip.OVER_BUDGET, Why.OVER_BUDGET), (Skip.BLOCKED, Why.ALL_BLOCKED))
        skip, why = next((pair for pair in ranked if pair[0] in reasons), (None, Why.NO_CANDIDATE))
        shown = sorted(choice.skipped, key=lambda skipped: skipped.reason != skip)
        message = "; ".join(f"{s.offer}: {s.reason}: {s.message}" for s in shown[:_SHOWN_SKIPS])
        more = f"; and {len(shown) - _SHOWN_SKIPS} more" if len(shown) > _SHOWN_SKIPS else ""
        return await self._defer(claim, pod, why, message + more, choice.skipped, choice.retry_at)

    async def _defer(
        self,
        claim: NodeClaim,
        pod: Pod,
        reason: str,
        message: str,
        skipped: Sequence[Skipped] = (),
        until: float = math.inf,
    ) -> Requeue | None:
        await self._state.record(claim, transitions.deferred(claim.status, reason, message, skipped))
        if not claim.status.bound_at:
            await handoff.give_back(self._runtime, pod)
        return Requeue(until)

    async def _carry_out(
        self, claim: NodeClaim, pod: Pod, pool: NodePool, offer: Offer, skipped: Sequence[Skipped]
    ) -> Requeue | None:
        state, number, workload = self._state, claim.status.attempts + 1, None
        try:
            workload = await self._prepare(claim, pod, pool, offer, number)
        except _ObjectionError as error:
            until = clock.now() + _OBJECTION_SECONDS
            self._objections.setdefault(claim.key, {})[offer.scope.provider] = (str(error), until)
            return Requeue(clock.now())
        except InputError as error:
            state.intend(claim, None)
            retry_at = clock.now() + _CONFIG_RETRY_SECONDS
            return await self._defer(claim, pod, Why.CONFIG_ERROR, str(error), until=retry_at)
        finally:
            if workload is None:
                state.intend(claim, None)
        if workload is None:
            return None
        cloud = state.cloud(offer.scope.provider)
        assert cloud.provider is not None
        able, now = cloud.provider.capabilities, clock.now()
        deadline = now + (state.settings.create_seconds or able.create_seconds)
        port = workload.published[0].number if workload.published else workload.first_port
        attempt = Attempt(
            offer=offer.scope,
            hourly_usd=offer.hourly_usd,
            instance_name=state.installation.instance_name(pod.metadata.uid, number),
            requested_at=instant(now),
            settle_at=instant(deadline + state.settings.grace_seconds),
            start_by=instant(now + seconds(pool.spec.failover.start_deadline)),
            connect_port=port if able.connect else 0,
        )
        claim = await state.record(
            claim, transitions.requested(claim.status, attempt, skipped, state.team(claim))
        )
        if workload.waived_volumes:
            message = f"{WITHOUT} leaves out the volumes {', '.join(workload.waived_volumes)}"
            self._runtime.recorder.event(PODS, pod, "VolumesWaived", message, warning=True)
        left = deadline - clock.now()
        order = Order(attempt.instance_name, offer.scope, offer.hourly_usd, workload, left, pool.spec.egress)
        await state.record(claim, await self._create(claim, pod, order))
        return None

    async def _prepare(
        self, claim: NodeClaim, pod: Pod, pool: NodePool, offer: Offer, number: int
    ) -> Workload | None:
        """The complete workload, once the pod is out of the fleet's reach. None if the pod has moved on."""
        client, namespace = self._runtime.client, pod.metadata.namespace
        node = virtual_node_name(claim.spec.pool_ref)
        chosen_for = await self._spec(claim, pod)
        full = await self._spec(claim, pod, fresh=True)
        if full is None or chosen_for is None or full.spec.node_name not in ("", node):
            return None
        workload = read_workload(full)
        if workload != read_workload(chosen_for):
            return None
        secrets, maps = environment.referenced(workload, full)
        sources = Sources(
            {name: secret for name in secrets if (secret := await client.get(SECRETS, name, namespace))},
            {name: found for name in maps if (found := await client.get(CONFIG_MAPS, name, namespace))},
        )
        workload = environment.complete(workload, full, sources, node)
        provider = self._state.cloud(offer.scope.provider).provider
        assert provider is not None
        try:
            workload = for_provider(workload, pool.spec, offer.scope.provider, provider)
        except InputError as error:
            raise _ObjectionError(str(error)) from None
        if not full.spec.node_name:
            await handoff.take(self._runtime, full, number)
        return workload

    async def _create(self, claim: NodeClaim, pod: Pod, order: Order) -> ClaimStatus:
        state, runtime = self._state, self._runtime
        cloud, began = state.cloud(order.offer.provider), clock.monotonic()
        try:
            # A process that was frozen must not send what its successor has since given up on.
            if order.seconds <= 0 or not runtime.elector.holds():
                raise CloudError(Fault.UNAVAILABLE, "the request was not sent in time")
            async with cloud.calling(order.seconds + 1, environment.confidential(order.workload)) as provider:
                instance = await provider.create(order)
        except CloudError as error:
            if error.fault is not Fault.THROTTLED:
                runtime.recorder.event(PODS, pod, error.fault, f"{label(order.offer)}: {error}", warning=True)
            state.timings.note_create(order.offer, error.fault, clock.monotonic() - began)
            if scope := self._scope_to_block(claim, order.offer, error.fault):
                await state.block(claim, scope, error.fault)
            grace_seconds, block_seconds = state.settings.grace_seconds, state.block_seconds(claim)
            return transitions.refused(claim.status, error, clock.now(), grace_seconds, block_seconds)
        state.timings.note_create(order.offer, "Rented", clock.monotonic() - began)
        state.shortages.answered(order.offer, claim.key, rented=True)
        price = instance.hourly_usd or order.hourly_usd
        runtime.recorder.event(PODS, pod, "Rented", f"{label(order.offer)} at ${price:.2f}/h: {instance.id}")
        return await self._observe(claim, instance)

    def _scope_to_block(self, claim: NodeClaim, offer: Scope, fault: Fault) -> Scope | None:
        shortages = self._state.shortages
        if fault is Fault.UNEXPLAINED:
            block = Block(offer, fault, instant(clock.now() + self._state.block_seconds(claim)))
            shortages.note_unexplained(block, claim.key, claim.spec.pod_ref.namespace)
            if shortages.seems_short(offer):
                return offer
        scope = transitions.shared_scope(fault, offer)
        if scope == offer:
            shortages.answered(offer, claim.key, rented=False)
        return scope
