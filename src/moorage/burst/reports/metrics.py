"""Metrics of spending, read from the claims at each scrape."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moorage import clock
from moorage.burst.controllers.orphans import OrphanController
from moorage.burst.provider import Fault
from moorage.burst.state import BurstState


class BurstCollector(Collector):
    def __init__(self, state: BurstState, orphan_controller: OrphanController) -> None:
        self._state, self._orphan_controller = state, orphan_controller

    def collect(self) -> Iterator[Metric]:
        state, now = self._state, clock.now()
        spend, budget, cost, price, claims, orphans, listed, undeleted = families = [
            GaugeMetricFamily(f"moorage_burst_{name}", text, labels=labels)
            for name, text, labels in (
                ("hourly_usd", "What counts against the budget now.", ["pool"]),
                ("budget_hourly_usd", "budget.maxHourlyUSD.", ["pool"]),
                ("claim_cost_usd", "What a claim has cost so far.", ["pool", "namespace", "pod", "claim"]),
                (
                    "claim_hourly_usd",
                    "The price of a claim's open attempt.",
                    ["pool", "namespace", "pod", "claim"],
                ),
                ("claims", "NodeClaims.", ["pool", "phase", "reason"]),
                ("orphans", "Instances that no claim accounts for.", ["provider"]),
                ("provider_up", "1 if the provider's latest listing succeeded.", ["provider"]),
                ("failing_deletes", "Instances that the provider has failed to delete.", ["pool"]),
            )
        ]
        failing = Counter(
            c.spec.pool_ref
            for c in state.claims.values()
            if c.status.attempt and c.status.attempt.failed_deletes
        )
        for name, pool in state.pools.items.items():
            spend.add_metric([name], state.usage(pool).hourly_usd)
            undeleted.add_metric([name], failing[name])
            if pool.spec.max_hourly_usd is not None:
                budget.add_metric([name], pool.spec.max_hourly_usd)
        counts = Counter(
            (c.spec.pool_ref, c.status.phase or "", c.status.reason) for c in state.claims.values()
        )
        for key, count in counts.items():
            claims.add_metric(key, count)
        for claim in state.claims.values():
            if claim.status.attempts:
                labels = [
                    claim.spec.pool_ref,
                    claim.spec.pod_ref.namespace,
                    claim.spec.pod_ref.name,
                    claim.key,
                ]
                cost.add_metric(labels, claim.status.cost_at(now))
                price.add_metric(labels, claim.status.hourly_usd)
        errors = CounterMetricFamily("moorage_burst_errors", "Failed calls.", labels=["provider", "class"])
        # A provider stays loaded once nothing names it, when its faults matter to nobody.
        wanted = {entry.name for pool in state.pools.items.values() for entry in pool.spec.providers}
        wanted |= {c.status.attempt.offer.provider for c in state.claims.values() if c.status.attempt}
        for name, cloud in state.clouds.items():
            orphans.add_metric([name], sum(1 for _ in state.orphans(cloud)))
            if name in wanted:
                listed.add_metric([name], cloud.fresh)
            # A series that appears at 1 shows no increase, so each starts at 0.
            for fault in Fault:
                errors.add_metric([name, fault], cloud.errors[fault])
        yield from (*families, errors, *self._months())
        yield CounterMetricFamily(
            "moorage_burst_orphans_deleted", "Orphans deleted.", self._orphan_controller.deleted
        )

    def _months(self) -> Iterator[Metric]:
        spent = GaugeMetricFamily("moorage_burst_month_usd", "This month's cost.", labels=["pool", "team"])
        budget = GaugeMetricFamily(
            "moorage_burst_budget_monthly_usd", "budget.maxMonthlyUSD.", labels=["pool"]
        )
        for name, pool in self._state.pools.items.items():
            for team, usd in self._state.usage(pool).team_month_usd.items():
                spent.add_metric([name, team], usd)
            if pool.spec.budget and pool.spec.budget.max_monthly_usd is not None:
                budget.add_metric([name], pool.spec.budget.max_monthly_usd)
        yield from (spent, budget)
