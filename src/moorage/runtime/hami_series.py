"""Gauges under HAMi's names, so that its dashboards work."""

from prometheus_client.core import GaugeMetricFamily

MIB = 2**20
ZONE = "vGPU"


class Series(GaugeMetricFamily):
    def __init__(self, name: str, documentation: str, labels: str) -> None:
        super().__init__(f"hami_{name}", documentation, labels=[*labels.split(), "zone"])

    def add(self, value: float, *labels: object) -> None:
        self.add_metric([*map(str, labels), ZONE], value)
