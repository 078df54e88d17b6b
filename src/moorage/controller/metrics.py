"""Metrics of the fleet as a whole, read from the ledger at each scrape."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moorage.runtime.runtime import Runtime


class FleetCollector(Collector):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[Metric]:
        runtime, ledger = self._runtime, self._runtime.ledger
        cards: dict[tuple[str, str], float] = defaultdict(float)
        for account in ledger.accounts():
            host = account.host
            for card, share in zip(host.cards, account.card_use(account.occupied(ledger.now)), strict=True):
                held = min(card.fraction(share), 1)
                usable = card.healthy and not card.cordoned and not host.card_fault
                cards[card.model, "held"] += held
                cards[card.model, "free" if usable else "unavailable"] += 1 - held
        family = GaugeMetricFamily(
            "moorage_cards", "Cards; shares count as fractions.", labels=["model", "state"]
        )
        for labels, value in sorted(cards.items()):
            family.add_metric(labels, value)
        yield family
        yield GaugeMetricFamily("moorage_leader", "1 while this replica leads.", runtime.elector.holds())
        yield GaugeMetricFamily("moorage_claims", "Claims in the ledger.", len(ledger.claims))
        unreadable = sum(len(informer.unreadable) for informer in runtime.informers.values())
        yield GaugeMetricFamily("moorage_unreadable_objects", "Objects that cannot be decoded.", unreadable)
        reports = runtime.background
        yield GaugeMetricFamily(
            "moorage_reports_queued", "Events and conditions not yet written.", len(reports)
        )
        yield CounterMetricFamily(
            "moorage_reports_dropped", "Events and conditions given up.", reports.dropped
        )
