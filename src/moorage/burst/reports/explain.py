"""What `moorage explain` and `moorage audit` say about bursting."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from moorage.api.k8s.pods import Pod
from moorage.api.v1alpha1.node_claims import NodeClaim
from moorage.api.v1alpha1.pools import NodePool
from moorage.api.v1alpha1.routing import wanted_pool
from moorage.burst.controllers.pods import due_at
from moorage.burst.decisions.budgets import TOLERANCE_USD, payer, within_budget
from moorage.burst.decisions.offers import label
from moorage.burst.decisions.routing import is_taken
from moorage.burst.identity import virtual_node_name
from moorage.runtime.component import Finding


def explain_burst(
    pod: Pod, claim: NodeClaim | None, pool: NodePool | None, now: float, never: str
) -> Iterator[str]:
    """`never` is why the pod will not burst however long it waits, if that is so."""
    if claim is None:
        name = wanted_pool(pod)
        if name is None or pod.spec.node_name or pod.ended:
            return
        due = due_at(pod, pool)
        if never:
            yield f"It cannot burst. {never}"
        elif pool is None:
            yield f"It cannot burst: there is no NodePool {name}."
        elif due is None:
            yield f"It bursts to NodePool {name} once the fleet has had no room for {pool.spec.burst_after}."
        else:
            yield f"It bursts to NodePool {name} " + (f"in {due - now:.0f} s." if due > now else "next.")
        return
    status = claim.status
    yield f"NodeClaim {claim.key} in pool {claim.spec.pool_ref}: {status.reason or 'New'}: {status.message}"
    if status.attempt or status.closed_cost_usd:
        yield f"It costs ${status.hourly_usd:.2f}/h, and has cost ${status.cost_at(now):.2f} so far."
    if status.fleet_room_since:
        yield f"The fleet has had room for it since {status.fleet_room_since:%Y-%m-%d %H:%M:%S} UTC."
    for past in status.history:
        yield f"Tried {label(past.offer)}: {past.outcome}" + (f": {past.message}" if past.message else "")
    for skip in status.skipped:
        yield f"Skipped {skip.offer}: {skip.reason}: {skip.message}"


def audit_burst(
    pods: Iterable[Pod], claims: Iterable[NodeClaim], pools: Iterable[NodePool]
) -> Iterator[Finding]:
    by_uid = {pod.metadata.uid: pod for pod in pods}
    spent: dict[str, float] = defaultdict(float)
    by_team: dict[tuple[str, str], float] = defaultdict(float)
    for claim in claims:
        if (attempt := claim.status.attempt) is None:
            continue
        spent[claim.spec.pool_ref] += attempt.hourly_usd
        by_team[claim.spec.pool_ref, payer(claim)] += attempt.hourly_usd
        pod = by_uid.get(claim.spec.pod_ref.uid)
        # Only a pod that was taken counts: the listings are made one after another.
        if pod and is_taken(pod) and pod.spec.node_name not in ("", virtual_node_name(claim.spec.pool_ref)):
            yield Finding(
                f"pod {pod.key}", f"it is on {pod.spec.node_name}, and also at {label(attempt.offer)}"
            )
    for pool in pools:
        if not within_budget(pool.spec, spent[pool.key]):
            problem = f"over budget: ${spent[pool.key]:.2f}/h of ${pool.spec.max_hourly_usd:.2f}/h"
            yield Finding(f"nodepool {pool.key}", problem)
        for (name, team), usd in by_team.items():
            limit = pool.spec.budget.of_team(team).max_hourly_usd if pool.spec.budget else None
            if name == pool.key and limit is not None and usd > limit + TOLERANCE_USD:
                yield Finding(
                    f"nodepool {pool.key}", f"{team} is over budget: ${usd:.2f}/h of ${limit:.2f}/h"
                )
