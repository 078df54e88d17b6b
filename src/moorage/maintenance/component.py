"""The component that maintains nodes."""

import asyncio
from collections.abc import Iterable
from functools import partial

from moorage import clock
from moorage.api.k8s.pods import Pod
from moorage.api.meta import GROUP
from moorage.api.v1alpha1.rollouts import POLICIES, POLICY_DEFINITION, ROLLOUT_DEFINITION, ROLLOUTS
from moorage.disruption.host_jobs import RunnerOptions
from moorage.disruption.settings import MaintenanceSettings
from moorage.maintenance.commands.convert import CONVERTERS
from moorage.maintenance.controllers.node_drains import NodeDrainController, feed_ledger
from moorage.maintenance.controllers.nodes import NodeController
from moorage.maintenance.controllers.rollouts import RolloutController
from moorage.maintenance.reports.dashboard_rows import rollout_rows
from moorage.maintenance.reports.metrics import RolloutCollector
from moorage.maintenance.state import MaintenanceState
from moorage.runtime.component import Component, Rule, reading
from moorage.runtime.dashboard_rows import DashboardRow
from moorage.runtime.manifest_builders import InstallSettings
from moorage.runtime.runtime import Runtime


class MaintenanceComponent(Component):
    name = "maintenance"
    section = MaintenanceSettings
    kinds = (ROLLOUT_DEFINITION, POLICY_DEFINITION)
    converters = CONVERTERS
    reads = (
        *reading(ROLLOUTS, POLICIES),
        Rule("batch", ("jobs",), ("list", "watch"), own_namespace=True),
        Rule("", ("configmaps",), ("list", "watch"), own_namespace=True),
    )
    writes = (
        Rule(GROUP, ("noderollouts", "deploymentpolicies"), ("patch",)),
        Rule(GROUP, ("noderollouts/status", "deploymentpolicies/status"), ("update",)),
        Rule("", ("nodes", "nodes/status"), ("patch",)),
        Rule("", ("pods/eviction",), ("create",)),
        Rule("batch", ("jobs",), ("create", "patch", "delete"), own_namespace=True),
        Rule("", ("configmaps",), ("create", "delete"), own_namespace=True),
    )

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.state = MaintenanceState(runtime, runtime.settings.section(self.name, MaintenanceSettings))
        runtime.nodes.subscribe(partial(feed_ledger, runtime.ledger))

    async def serve(self) -> None:
        await self.state.keep_assessed()

    async def lead(self) -> None:
        install = self.runtime.settings.section("install", InstallSettings)
        agent = RunnerOptions.of(self.state.settings, install.image, install.image_pull_secrets)
        nodes, rollouts = NodeController(self.state, agent), RolloutController(self.state)
        self.runtime.metrics.register(RolloutCollector(lambda: rollouts.plans))
        async with asyncio.TaskGroup() as group:
            group.create_task(nodes.work.run())
            group.create_task(rollouts.work.run())
            group.create_task(NodeDrainController(self.runtime).work.run())

    def dashboard_rows(self) -> Iterable[DashboardRow]:
        return rollout_rows(self.state, clock.now())

    def explain(self, pod: Pod) -> list[str]:
        node_statuses = self.state.node_statuses.get(pod.spec.node_name, {})
        return [
            f"Rollout {rollout.name} {'is draining' if status.cordoned else 'has yet to drain'} its node."
            for rollout, status in node_statuses.items()
            if status.selected and status.disruptive and not rollout.disabled
        ]


COMPONENT = MaintenanceComponent
