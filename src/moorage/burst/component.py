"""The component that bursts pods to clouds."""

from collections.abc import Iterator
from typing import Any

from moorage import clock
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.meta import GROUP, Kind
from moorage.api.v1alpha1.node_claims import NODE_CLAIM_DEFINITION, NODE_CLAIMS
from moorage.api.v1alpha1.pools import NODE_POOL_DEFINITION, NODE_POOLS
from moorage.api.v1alpha1.routing import wanted_pool
from moorage.api.v1alpha1.sandboxes import SANDBOX_DEFINITION, SANDBOX_SET_DEFINITION, SANDBOX_SETS, SANDBOXES
from moorage.burst.commands.convert import CONVERTERS
from moorage.burst.decisions.routing import why_never
from moorage.burst.leader import run_burst
from moorage.burst.reports.dashboard_rows import pool_spend, rentals
from moorage.burst.reports.explain import audit_burst, explain_burst
from moorage.burst.settings import BurstSettings
from moorage.kube.authentication import REVIEWS
from moorage.kube.client import Client
from moorage.runtime.component import Component, Finding, Rule, reading
from moorage.runtime.dashboard_rows import DashboardRow
from moorage.runtime.runtime import Runtime

_KINDS: tuple[Kind[Any], ...] = (NODE_POOLS, NODE_CLAIMS, SANDBOXES, SANDBOX_SETS)


class BurstComponent(Component):
    name = "burst"
    section = BurstSettings
    for_viewers = (SANDBOXES, SANDBOX_SETS)
    for_editors = (SANDBOXES, SANDBOX_SETS)
    kinds = (NODE_POOL_DEFINITION, NODE_CLAIM_DEFINITION, SANDBOX_DEFINITION, SANDBOX_SET_DEFINITION)
    converters = CONVERTERS
    reads = reading(*_KINDS)
    writes = (
        Rule(GROUP, ("nodeclaims",), ("create", "update", "patch", "delete")),
        Rule(GROUP, ("sandboxes",), ("create", "delete")),
        Rule(GROUP, tuple(f"{kind.plural}/status" for kind in _KINDS), ("update", "patch")),
        Rule("", ("pods",), ("create", "patch", "delete")),
        Rule("", ("pods/binding", "pods/eviction"), ("create",)),
        Rule("", ("pods/status", "nodes/status"), ("patch",)),
        Rule("", ("nodes",), ("create", "delete")),
        Rule("", ("secrets",), ("get", "create", "update")),
        Rule("", ("configmaps",), ("get",)),
        Rule("coordination.k8s.io", ("leases",), ("create", "patch")),
        *(Rule(group, (resource,), ("create",)) for group, resource in REVIEWS),
    )

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        for kind in _KINDS:
            runtime.informer(kind)

    async def lead(self) -> None:
        runtime = self.runtime
        await run_burst(runtime, runtime.settings.section(self.name, BurstSettings), runtime.scheduler_names)

    def dashboard_rows(self) -> Iterator[DashboardRow]:
        runtime = self.runtime
        claims = list(runtime.informer(NODE_CLAIMS).items.values())
        yield from pool_spend(list(runtime.informer(NODE_POOLS).items.values()), claims, runtime.ledger.teams)
        yield from rentals(claims, clock.now())

    def explain(self, pod: Pod) -> list[str]:
        runtime = self.runtime
        claims = runtime.informer(NODE_CLAIMS).items.values()
        claim = next((claim for claim in claims if claim.spec.pod_ref.uid == pod.metadata.uid), None)
        pool = runtime.informer(NODE_POOLS).get(wanted_pool(pod) or "")
        never = why_never(pod, runtime.scheduler_names, runtime.gang_of(pod))
        return list(explain_burst(pod, claim, pool, clock.now(), never))

    @classmethod
    async def audit(cls, client: Client) -> list[Finding]:
        claims = await client.list(NODE_CLAIMS)
        pods = await client.list(PODS) if claims else []
        return list(audit_burst(pods, claims, await client.list(NODE_POOLS)))


COMPONENT = BurstComponent
