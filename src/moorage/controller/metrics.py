"""Metrics of the fleet as a whole, read from the ledger at each scrape."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moorage import clock
from moorage.api.fields import seconds
from moorage.ledger.card_states import WHOLE, CardState
from moorage.runtime.runtime import Runtime


class FleetCollector(Collector):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[Metric]:
        runtime, ledger = self._runtime, self._runtime.ledger
        if runtime.leading:
            yield from self._fleet()
        failing = GaugeMetricFamily(
            "moorage_watch_failing", "1 while a kind cannot be read.", labels=["kind"]
        )
        for kind, informer in runtime.informers.items():
            failing.add_metric([kind.name], informer.failing)
        yield failing
        yield GaugeMetricFamily("moorage_leader", "1 while this replica leads.", runtime.elector.holds())
        yield GaugeMetricFamily("moorage_claims", "Claims in the ledger.", len(ledger.claims))
        unreadable = sum(len(informer.unreadable) for informer in runtime.informers.values())
        yield GaugeMetricFamily("moorage_unreadable_objects", "Objects that cannot be decoded.", unreadable)
        evictions = CounterMetricFamily("moorage_evictions", "Pods sent away.", labels=["reason"])
        for reason, count in runtime.evictor.counts.items():
            evictions.add_metric([reason], count)
        yield evictions
        reports = runtime.recorder
        yield GaugeMetricFamily(
            "moorage_reports_queued", "Events and conditions not yet written.", len(reports)
        )
        yield CounterMetricFamily(
            "moorage_reports_dropped", "Events and conditions given up.", reports.dropped
        )

    def _fleet(self) -> Iterator[Metric]:
        """Only the leader has these, so that sums over replicas are right.

        A scrape refreshes the card statistics.
        """
        runtime, card_statistics = self._runtime, self._runtime.card_statistics
        cards = GaugeMetricFamily("moorage_cards", "Shares count as fractions.", labels=["model", "state"])
        for model, count in card_statistics.models():
            for state, part in zip(CardState, count.split, strict=True):
                cards.add_metric([model, state], part / WHOLE)
        yield cards
        yield GaugeMetricFamily(
            "moorage_cards_overbooked", "Cards that run more than fits.", card_statistics.overbooked
        )
        born = (
            p.metadata.creation_timestamp for p in runtime.unbound.values() if not p.spec.scheduling_gates
        )
        now = clock.now()
        wait = max(now - seconds(min(filter(None, born), default=None), now), 0)
        yield GaugeMetricFamily("moorage_longest_wait_seconds", "The age of the oldest waiting pod.", wait)
