"""The component that tells of faults, and repairs them."""

import asyncio
from collections.abc import Iterable

from moorage.api.k8s.pods import Pod
from moorage.api.meta import GROUP
from moorage.api.v1alpha1.faults import FAULT_DEFINITION, FAULTS
from moorage.disruption.host_jobs import RunnerOptions
from moorage.repair.controllers.breaker import BreakerController
from moorage.repair.controllers.nodes import NodeRepairController
from moorage.repair.reports.dashboard_rows import fault_rows
from moorage.repair.reports.metrics import FaultCollector
from moorage.repair.settings import RepairSettings
from moorage.repair.state import RepairState
from moorage.runtime.component import Component, Rule, reading
from moorage.runtime.dashboard_rows import DashboardRow
from moorage.runtime.manifest_builders import InstallSettings
from moorage.runtime.runtime import Runtime


class RepairComponent(Component):
    name = "repair"
    section = RepairSettings
    kinds = (FAULT_DEFINITION,)
    reads = (*reading(FAULTS), Rule("batch", ("jobs",), ("list", "watch"), own_namespace=True))
    writes = (
        Rule(GROUP, ("faults",), ("create", "delete")),
        Rule(GROUP, ("faults/status",), ("update",)),
        Rule("", ("nodes", "nodes/status"), ("patch",)),
        Rule("", ("pods/eviction",), ("create",)),
        Rule("batch", ("jobs",), ("create", "delete"), own_namespace=True),
    )

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.state = RepairState(runtime, runtime.settings.section(self.name, RepairSettings))

    async def lead(self) -> None:
        install = self.runtime.settings.section("install", InstallSettings)
        runner = RunnerOptions.of(self.state.maintenance, install.image, install.image_pull_secrets)
        self.runtime.metrics.register(FaultCollector(self.state))
        async with asyncio.TaskGroup() as group:
            group.create_task(NodeRepairController(self.state, runner).work.run())
            group.create_task(BreakerController(self.state).work.run())

    def dashboard_rows(self) -> Iterable[DashboardRow]:
        return fault_rows(self.state)

    def explain(self, pod: Pod) -> list[str]:
        faults = self.state.faults_on(pod.spec.node_name) if pod.spec.node_name else []
        return [f"Its node has the fault {fault.key}: {fault.summary}." for fault in faults if fault.is_open]


COMPONENT = RepairComponent
