"""What the dashboard and the metrics say of functions, read from the state when they ask."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moorage.api.v1alpha1.functions import Phase
from moorage.functions.state import FunctionsState
from moorage.runtime.dashboard_rows import FunctionRow, Tone

_TONES = {Phase.ACTIVE: Tone.GOOD, Phase.DEPLOYING: Tone.BUSY, Phase.INACTIVE: Tone.IDLE}


def serving(state: FunctionsState) -> Iterator[FunctionRow]:
    """Each version that is deployed, was killed, or still has instances."""
    for version in list(state.versions.items.values()):
        spec, status, deployment = version.spec, version.status, version.deployment
        if not (deployment or spec.killed or status.instances):
            continue
        load, tone = state.load(version.metadata.uid), _TONES.get(version.phase, Tone.BAD)
        detail = spec.template.image or (spec.template.chart.url if spec.template.chart else "")
        yield FunctionRow(
            f"{version.metadata.namespace}/{spec.name}",
            "Killed" if spec.killed else version.phase.capitalize(),
            tone,
            status.failure.message if status.failure and tone is Tone.BAD else detail,
            status.ready_instances,
            status.instances,
            sum(scale.max for scale in deployment.scales) if deployment else 0,
            load.demand if load else None,
            namespace=version.metadata.namespace,
        )


class FunctionCollector(Collector):
    def __init__(self, state: FunctionsState) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        phases, instances = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
        for version in self._state.versions.items.values():
            name, status = (version.metadata.namespace, version.spec.name), version.status
            phases[*name, version.phase] += 1
            instances[*name, "ready"] += status.ready_instances
            instances[*name, "unready"] += status.instances - status.ready_instances
        for noun, label, counts in (("versions", "phase", phases), ("instances", "state", instances)):
            labels = ["namespace", "function", label]
            family = GaugeMetricFamily(
                f"moorage_function_{noun}", f"Of a function, by {label}.", labels=labels
            )
            for values, count in counts.items():
                family.add_metric(values, count)
            yield family
