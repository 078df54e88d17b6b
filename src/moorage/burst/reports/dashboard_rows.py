"""What the dashboard shows of the clouds."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from moorage.api.fields import READY
from moorage.api.meta import find_condition
from moorage.api.v1alpha1.node_claims import ClaimPhase, NodeClaim
from moorage.api.v1alpha1.pools import NodePool
from moorage.burst.decisions.budgets import within_budget
from moorage.burst.decisions.offers import label
from moorage.burst.decisions.transitions import Why
from moorage.errors import some
from moorage.ledger.teams import Teams
from moorage.runtime.dashboard_rows import PoolRow, RentalRow, Tone

_REFUSALS: dict[str, str] = {
    Why.OVER_BUDGET: "over budget",
    Why.UNSUPPORTED: "refused",
    Why.NO_CANDIDATE: "refused",
    Why.CONFIG_ERROR: "refused",
    Why.TEAM_NOT_ALLOWED: "refused",
    Why.ALL_BLOCKED: "without an offer",
    Why.NO_POOL: "refused",
}
"""The reasons for which a pool rents nothing for a pod, each in the words of the pool's state."""


def pool_spend(pools: Collection[NodePool], claims: Iterable[NodeClaim], teams: Teams) -> Iterator[PoolRow]:
    """Each pool, and each name that pods wait for and no pool has."""
    refused = defaultdict[str, list[NodeClaim]](list)
    for claim in claims:
        status = claim.status
        if status.reason in _REFUSALS and not (status.attempt or status.ending):
            refused[claim.spec.pool_ref].append(claim)

    for pool in pools:
        providers = ", ".join(provider.name for provider in pool.spec.providers)
        state, tone, detail = _standing(pool, refused.pop(pool.key, []))
        yield PoolRow(
            pool.key,
            state,
            tone,
            detail or providers,
            pool.status.hourly_usd,
            pool.spec.max_hourly_usd,
            teams=tuple(pool.spec.teams),
            detail_for_teams=providers,
        )
    for name, waiting in refused.items():
        yield PoolRow(
            name or "(no name)",
            "No such pool",
            Tone.BAD,
            f"named by {some(sorted(claim.spec.pod_ref.key for claim in waiting))}",
            None,
            None,
            teams=tuple({teams.payer(claim.spec.pod_ref.namespace) for claim in waiting}),
        )


def _standing(pool: NodePool, refused: list[NodeClaim]) -> tuple[str, Tone, str]:
    """Its state, its tone, and what is wrong."""
    ready = find_condition(pool.status.conditions, READY)
    if not within_budget(pool.spec, pool.status.hourly_usd):
        return "Over budget", Tone.BAD, ""
    if pool.status.orphans:
        return f"{len(pool.status.orphans)} orphaned", Tone.BAD, ""
    if pool.spec.paused:
        return "Paused", Tone.IDLE, ""
    if ready and ready.status != "True":
        return ready.reason, Tone.BAD, ready.message
    if refused:
        first = min(refused, key=lambda claim: claim.spec.pod_ref.key)
        words = {_REFUSALS[claim.status.reason] for claim in refused}
        pods = "1 pod" if len(refused) == 1 else f"{len(refused)} pods"
        state = f"{pods} {words.pop() if len(words) == 1 else 'refused'}"
        return state, Tone.BAD, f"{first.spec.pod_ref.key}: {first.status.message}"
    return (READY, Tone.GOOD, "") if ready else ("Pending", Tone.IDLE, "")


def rentals(claims: Iterable[NodeClaim], now: float) -> Iterator[RentalRow]:
    """The claims for which an instance may exist, and so may be billed."""
    for claim in claims:
        status = claim.status
        if attempt := status.attempt:
            tone = Tone.GOOD if status.phase is ClaimPhase.BOUND else Tone.BUSY
            yield RentalRow(
                claim.spec.pod_ref.key,
                "Delete fails" if attempt.failed_deletes else status.reason,
                Tone.BAD if attempt.failed_deletes else tone,
                f"{claim.spec.pool_ref}: {label(attempt.offer)}",
                attempt.hourly_usd,
                round(status.cost_at(now), 2),
                namespace=claim.spec.pod_ref.namespace,
            )
