"""The controller of NodePools: each one's status and virtual node."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from moorage import clock
from moorage.api.fields import ready_condition
from moorage.api.k8s.nodes import NODES, VIRTUAL, Node
from moorage.api.meta import Condition, with_condition
from moorage.api.v1alpha1.node_claims import NODE_CLAIMS, ClaimPhase, NodeClaim
from moorage.api.v1alpha1.pools import EACH_TEAM, NODE_POOLS, NodePool, PoolStatus
from moorage.burst.controllers import virtual_node
from moorage.burst.controllers.orphans import OrphanController
from moorage.burst.decisions.budgets import next_spending
from moorage.burst.decisions.offers import Skip, cannot_serve
from moorage.burst.identity import virtual_node_name
from moorage.burst.state import BurstState
from moorage.errors import some
from moorage.kube.heartbeat import HEARTBEAT_SECONDS, renew_lease
from moorage.kube.reconciler import Reconciler, Requeue, write_status

MOST_LISTED = 300
_LONGEST_NAME = 63
_GATHER_SECONDS = 0.2
_PROBLEMS = {
    Skip.PROVIDER_UNREGISTERED: "UnknownProvider",
    Skip.CATALOG_INVALID: "CatalogInvalid",
    Skip.PROVIDER_UNREACHABLE: "ProviderUnreachable",
}


class PoolController:
    def __init__(
        self, state: BurstState, orphan_controller: OrphanController, kubelet: virtual_node.Address
    ) -> None:
        self._state, self._runtime, self._orphan_controller, self._kubelet = (
            state,
            state.runtime,
            orphan_controller,
            kubelet,
        )
        self._reported: set[str] = set()
        self._renewed: dict[str, float] = {}
        # Two queues, so that a status write that keeps failing cannot let a node's Lease lapse.
        self.node_work = Reconciler("virtual node", self._reconcile_node, kind=NODE_POOLS)
        self.work = Reconciler("node pool", self._reconcile, kind=NODE_POOLS)
        for work in (self.work, self.node_work):
            work.follow(state.pools)
            work.follow(self._runtime.nodes, _its_pool)
        self._runtime.informer(NODE_CLAIMS).subscribe(self._on_claim)
        self._runtime.ledger.teams.listeners.append(self.wake_all)

    def wake_all(self) -> None:
        for name in self._state.pools.items:
            self.work.queue.add(name)

    def _on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        for claim in filter(None, (old, new)):
            self.work.queue.add_after(claim.spec.pool_ref, _GATHER_SECONDS)

    async def _reconcile(self, name: str) -> None:
        state, pool = self._state, self._state.pools.get(name)
        if pool is None:
            return
        clouds = [state.cloud(entry.name) for entry in pool.spec.providers]
        if not all(cloud.known for cloud in clouds):
            return
        node = self._runtime.nodes.get(virtual_node_name(name))
        placed = Counter(
            claim.status.attempt.offer.provider
            for claim in state.claims.values()
            if claim.spec.pool_ref == name and claim.status.attempt and claim.status.phase is ClaimPhase.BOUND
        )
        regions = {
            cloud.name: {"", *(cloud.provider.regions(entry.regions) if cloud.provider else ())}
            for cloud, entry in zip(clouds, pool.spec.providers, strict=True)
        }
        offers = [
            price.listed(cloud.name)
            for cloud in clouds
            for price in cloud.prices
            if price.tier in pool.spec.capacity_types and price.region in regions[cloud.name]
        ]
        spending = (
            next_spending(pool.status.spending, state.claims_of(pool), clock.now())
            if pool.spec.has_monthly_budget
            else None
        )
        status = PoolStatus(
            observed_generation=pool.metadata.generation,
            conditions=with_condition(pool.status.conditions, self._readiness(pool, node), clock.now()),
            node_name=node.key if node and node.virtual else "",
            placed=dict(placed),
            hourly_usd=round(state.usage(pool).hourly_usd, 6),
            blocks=state.blocks_of(pool),
            offers=tuple(offers[:MOST_LISTED]),
            orphans=tuple(
                orphan for cloud in clouds for orphan in self._orphan_controller.orphan_statuses(cloud)
            )[:MOST_LISTED],
            spending=spending,
        )
        await write_status(self._runtime.client, NODE_POOLS, pool, status)

    def _mismatches(self, pool: NodePool) -> list[str]:
        """Why no provider that is loaded can ever rent for the pool. Empty if one can."""
        found = [
            cannot_serve(pool.spec, entry.name, provider, tier)
            for entry in pool.spec.providers
            if (provider := self._state.cloud(entry.name).provider)
            for tier in pool.spec.capacity_types
        ]
        reasons = [f"{skipped.offer}: {skipped.message}" for skipped in found if skipped]
        return list(dict.fromkeys(reasons)) if len(reasons) == len(found) else []

    def _entries_without_effect(self, pool: NodePool) -> Iterator[str]:
        """They leave the pool Ready, since a Team may be made later."""
        budgets = pool.spec.budget.teams if pool.spec.budget else ()
        names = [*pool.spec.teams, *(entry.team for entry in budgets if entry.team != EACH_TEAM)]
        teams = self._runtime.ledger.teams
        if unknown := [name for name in names if name not in teams and not name.startswith("namespace/")]:
            yield f"there is no Team {some(sorted(set(unknown)))}. For a namespace, write namespace/NAME"
        providers = {entry.name for entry in pool.spec.providers}
        if unlisted := {volume.provider for volume in pool.spec.volumes} - providers:
            yield f"spec.volumes names {some(sorted(unlisted))}, which spec.providers does not list"

    def _readiness(self, pool: NodePool, node: Node | None) -> Condition:
        problems = [
            (_PROBLEMS[problem[0]], f"{entry.name}: {problem[1]}")
            for entry in pool.spec.providers
            if (problem := self._state.cloud(entry.name).market.problem)
        ]
        problems += [("NoUsableProvider", mismatch) for mismatch in self._mismatches(pool)]
        if len(pool.key) > _LONGEST_NAME:
            problems.insert(
                0, ("InvalidName", f"pods name a pool in a label, of at most {_LONGEST_NAME} characters")
            )
        elif node and not node.virtual:
            problems.insert(0, ("NodeNameTaken", f"a real node is named {node.key}. Rename the pool."))
        reason = problems[0][0] if problems else "Paused" if pool.spec.paused else "Valid"
        message = "; ".join([*(text for _, text in problems), *self._entries_without_effect(pool)])
        return ready_condition(reason == "Valid", reason, message, pool.metadata.generation)

    async def _reconcile_node(self, name: str) -> Requeue | None:
        runtime, client, now = self._runtime, self._runtime.client, clock.now()
        node = runtime.nodes.get(virtual_node_name(name))
        if len(name) > _LONGEST_NAME or (node and not node.virtual):
            return None
        # Kubernetes deletes the pods of a node that is gone, so the node outlives its pool until they end.
        in_use = any(
            claim.spec.pool_ref == name
            and (claim.status.attempt or (claim.status.bound_at and not claim.status.ending))
            for claim in self._state.claims.values()
        )
        if name not in self._state.pools.items and not in_use:
            if node:
                await client.delete(NODES, node)
            self._renewed.pop(name, None)
            return None
        node = node or await virtual_node.create_node(client, name)
        if node.metadata.uid not in self._reported or not node.ready:
            await virtual_node.report_node(client, node, self._kubelet, now)
            self._reported.add(node.metadata.uid)
        if now >= self._renewed.get(name, -math.inf) + HEARTBEAT_SECONDS - 1:
            await renew_lease(client, node)
            self._renewed[name] = now
        return Requeue(self._renewed[name] + HEARTBEAT_SECONDS)


def _its_pool(node: Node) -> Iterable[str]:
    return (node.metadata.labels[VIRTUAL],) if node.virtual else ()
