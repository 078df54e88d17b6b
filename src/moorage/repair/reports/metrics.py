"""Gauges of the open faults and of the breaker."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moorage.api.v1alpha1.faults import FaultPhase
from moorage.repair.state import NO_NODE, RepairState


class FaultCollector(Collector):
    def __init__(self, state: RepairState) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        faults = [fault for fault in list(self._state.faults.items.values()) if fault.is_open]
        of_nodes = [fault for fault in faults if fault.spec.node != NO_NODE]
        phases = Counter(fault.status.phase or FaultPhase.REPORTED for fault in of_nodes)
        by_phase = GaugeMetricFamily("moorage_faults", "Open faults.", labels=["phase"])
        for phase in FaultPhase:
            if phase is not FaultPhase.RELEASED:
                by_phase.add_metric([phase], phases[phase])
        each = GaugeMetricFamily("moorage_fault_info", "Each open fault.", labels=["node", "card", "cause"])
        subjects = Counter((f.spec.node, f.spec.signal.card, f.spec.signal.cause) for f in of_nodes)
        for labels, count in subjects.items():
            each.add_metric(labels, count)
        tripped = len(faults) > len(of_nodes)
        yield from (by_phase, each)
        yield GaugeMetricFamily("moorage_repair_breaker_tripped", "1 until a person resets it.", tripped)
