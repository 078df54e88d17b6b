"""What the dashboard shows of the clouds."""

from collections.abc import Iterable, Iterator

from moorage.api.fields import READY
from moorage.api.meta import find_condition
from moorage.api.v1alpha1.node_claims import ClaimPhase, NodeClaim
from moorage.api.v1alpha1.pools import NodePool
from moorage.burst.decisions.budgets import within_budget
from moorage.burst.decisions.offers import label
from moorage.runtime.dashboard_rows import PoolRow, RentalRow, Tone


def pool_spend(pools: Iterable[NodePool]) -> Iterator[PoolRow]:
    for pool in pools:
        spec, status = pool.spec, pool.status
        ready = find_condition(status.conditions, READY)
        detail = ", ".join(provider.name for provider in spec.providers)
        if not within_budget(spec, status.hourly_usd):
            state, tone = "Over budget", Tone.BAD
        elif status.orphans:
            state, tone = f"{len(status.orphans)} orphaned", Tone.BAD
        elif spec.paused or ready is None:
            state, tone = "Paused" if spec.paused else "Pending", Tone.IDLE
        elif ready.status != "True":
            state, tone, detail = ready.reason, Tone.BAD, ready.message
        else:
            state, tone = READY, Tone.GOOD
        yield PoolRow(pool.key, state, tone, detail, status.hourly_usd, spec.max_hourly_usd)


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
            )
