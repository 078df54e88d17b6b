"""What the burst controllers share: the latest version of each claim, what each pool spends, and the blocks.

The cache lags behind this process's own writes, and a budget must not. So every write is recorded, and
an offer counts from the moment that it is chosen.
"""

import asyncio
import random
from collections import Counter, defaultdict
from collections.abc import Iterator

import structlog

from moorage import clock
from moorage.api.durations import seconds
from moorage.api.k8s.pods import Pod
from moorage.api.v1alpha1.node_claims import NODE_CLAIMS, ClaimStatus, NodeClaim
from moorage.api.v1alpha1.pools import NODE_POOLS, Block, Failover, NodePool, Scope
from moorage.burst.clouds import Cloud
from moorage.burst.decisions import budgets
from moorage.burst.decisions.blocks import instant, merged
from moorage.burst.decisions.budgets import PoolUsage
from moorage.burst.decisions.offers import Offer
from moorage.burst.decisions.shortages import Shortages
from moorage.burst.decisions.transitions import finished
from moorage.burst.identity import Installation
from moorage.burst.provider import Instance, State
from moorage.burst.settings import BurstSettings
from moorage.burst.timings import Timings
from moorage.kube.errors import KubeError, NotLeadingError, RefusedError
from moorage.kube.reconciler import write_status
from moorage.runtime.runtime import Runtime

log = structlog.get_logger()


class BurstState:
    def __init__(self, runtime: Runtime, settings: BurstSettings, installation: Installation) -> None:
        self.runtime, self.settings, self.installation = runtime, settings, installation
        self.pools = runtime.informer(NODE_POOLS)
        self.informer = runtime.informer(NODE_CLAIMS)
        self.claims = self.informer.items
        self.by_pod: dict[str, str] = {}
        """Claim names by pod UID."""
        self.clouds: dict[str, Cloud] = {}
        self.unstarted: asyncio.Queue[Cloud] = asyncio.Queue()
        stored = (block for pool in self.pools.items.values() for block in pool.status.blocks)
        self.blocks = merged(stored, clock.now())
        self.shortages = Shortages(self.blocks)
        self.timings = Timings(runtime.metrics)
        self.fleet_room_since = {
            name: since.timestamp()
            for name, claim in self.claims.items()
            if (since := claim.status.fleet_room_since)
        }
        """By claim. Each claim's own controller stores it."""
        self._usages: dict[str, tuple[object, PoolUsage]] = {}
        """By pool, each with what it rests on besides the claims."""
        self._open: set[str] = set()
        self._intents: dict[str, Offer] = {}
        self._storing_blocks = asyncio.Lock()
        self.informer.subscribe(self._on_claim)

    def cloud(self, name: str) -> Cloud:
        """A provider is loaded only once a pool or a claim names it."""
        if name not in self.clouds:
            self.clouds[name] = Cloud(name, self.installation, self.settings)
            self.unstarted.put_nowait(self.clouds[name])
        return self.clouds[name]

    def pod(self, claim: NodeClaim) -> Pod | None:
        pod = self.runtime.pods.get(claim.spec.pod_ref.key)
        return pod if pod and pod.metadata.uid == claim.spec.pod_ref.uid else None

    def claim_for(self, pod: Pod) -> NodeClaim | None:
        return self.claims.get(self.by_pod.get(pod.metadata.uid, ""))

    def team(self, claim: NodeClaim) -> str:
        return claim.status.team or self.runtime.ledger.teams.payer(claim.spec.pod_ref.namespace)

    def claims_of(self, pool: NodePool) -> list[NodeClaim]:
        return [claim for claim in self.claims.values() if claim.spec.pool_ref == pool.key]

    def block_seconds(self, claim: NodeClaim) -> float:
        pool = self.pools.get(claim.spec.pool_ref)
        return seconds((pool.spec.failover if pool else Failover()).blocklist_ttl)

    def intend(self, claim: NodeClaim, offer: Offer | None) -> None:
        """Count the offer until the claim is seen at a later version, or until None takes it back."""
        self._usages.clear()
        if offer and claim.key in self.claims:
            self._intents[claim.key] = offer
        else:
            self._intents.pop(claim.key, None)

    def usage(self, pool: NodePool, besides: str = "") -> PoolUsage:
        """Every claim asks after each poll, so one sum serves until something changes or a second passes."""
        if besides in self._open or besides in self._intents:
            return self._add_up(pool, besides)
        listings = [(cloud.observed.began, cloud.deletions) for cloud in self.clouds.values()]
        basis = (pool.metadata.resource_version, listings, int(clock.now()))
        if pool.key not in self._usages or self._usages[pool.key][0] != basis:
            self._usages[pool.key] = (basis, self._add_up(pool, ""))
        return self._usages[pool.key][1]

    def _add_up(self, pool: NodePool, besides: str) -> PoolUsage:
        hourly_usd, counts = 0.0, Counter[str]()
        by_team = defaultdict[str, float](float)
        for name in self._open | self._intents.keys():
            claim = self.claims[name]
            attempt = claim.status.attempt
            offer = Offer(attempt.offer, attempt.hourly_usd) if attempt else self._intents.get(name)
            if offer and claim.spec.pool_ref == pool.key and name != besides:
                hourly_usd += offer.hourly_usd
                counts[offer.scope.provider] += 1
                by_team[self.team(claim)] += offer.hourly_usd
        # An orphan's pool is not known, so it counts against every pool that could have rented it.
        clouds = (self.clouds[entry.name] for entry in pool.spec.providers if entry.name in self.clouds)
        hourly_usd += sum(instance.hourly_usd for cloud in clouds for instance in self.orphans(cloud))
        month_usd = {}
        if pool.spec.has_monthly_budget:
            month_usd = budgets.month_by_team(pool.status.spending, self.claims_of(pool), clock.now())
        return PoolUsage(hourly_usd, counts, by_team, month_usd)

    def why_stop(self, claim: NodeClaim) -> str:
        """The monthly budget that the claim's instance would break, if any."""
        pool, now = self.pools.get(claim.spec.pool_ref), clock.now()
        if pool is None or not (claim.status.attempt and pool.spec.has_monthly_budget):
            return ""
        return budgets.why_stop(pool.spec, self.usage(pool), self.team(claim), now)

    def orphans(self, cloud: Cloud) -> Iterator[Instance]:
        """Instances of this installation that no open attempt accounts for."""
        for instance in cloud.observed.by_id.values():
            claim = self.claims.get(self.installation.claim_of(instance.name) or "")
            if instance.state is not State.GONE and not (
                accounts_for(claim, instance) or cloud.is_deleted(instance.id)
            ):
                yield instance

    async def record(self, claim: NodeClaim, status: ClaimStatus) -> NodeClaim:
        """Store a claim's status, by compare-and-swap."""
        status = finished(claim, status, clock.now())
        try:
            written = await write_status(self.runtime.client, NODE_CLAIMS, claim, status)
        except (RefusedError, NotLeadingError):
            self.intend(claim, None)
            raise
        self.timings.note_change(claim, written)
        return self.informer.record(written)

    async def block(self, claim: NodeClaim, scope: Scope, reason: str) -> None:
        """It holds at once, for all pools. It is stored with the claim's pool, for the next leader."""
        now = clock.now()
        until = now + self.block_seconds(claim) + random.uniform(0, self.settings.block_jitter_seconds)
        self.blocks = merged((*self.blocks, Block(scope, reason, instant(until))), now)
        self.shortages.blocked(scope)
        async with self._storing_blocks:
            if pool := self.pools.get(claim.spec.pool_ref):
                patch = {"status": {"blocks": self.blocks_of(pool)}}
                try:
                    await self.runtime.client.patch(NODE_POOLS, pool, patch, subresource="status")
                except KubeError as error:
                    log.warning("block waits for the pool's next status write", error=str(error))

    def blocks_of(self, pool: NodePool) -> tuple[Block, ...]:
        names = {entry.name for entry in pool.spec.providers}
        return tuple(b for b in merged(self.blocks, clock.now()) if b.scope.provider in names)

    def _on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        if not (old and new) or old.key in self._intents or _cost(old) != _cost(new):
            self._usages.clear()
        if old:
            self._open.discard(old.key)
            self._intents.pop(old.key, None)
        if new:
            self.by_pod[new.spec.pod_ref.uid] = new.key
            if new.status.attempt:
                self._open.add(new.key)
        elif old and self.by_pod.get(old.spec.pod_ref.uid) == old.key:
            del self.by_pod[old.spec.pod_ref.uid]


def _cost(claim: NodeClaim) -> object:
    attempt = claim.status.attempt
    return attempt and (attempt.instance_name, attempt.instance_id, attempt.hourly_usd), claim.status.team


def accounts_for(claim: NodeClaim | None, instance: Instance) -> bool:
    attempt = claim.status.attempt if claim else None
    return bool(
        attempt and attempt.instance_name == instance.name and attempt.instance_id in ("", instance.id)
    )
