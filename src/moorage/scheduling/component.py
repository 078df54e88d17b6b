"""The component that schedules pods."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from aiohttp import web

from moorage.api.k8s.admission import CONFIGURATIONS
from moorage.api.k8s.config_data import SECRETS
from moorage.api.k8s.devices import RESOURCE_SLICES
from moorage.api.k8s.disruptions import DISRUPTION_BUDGETS, DisruptionBudget
from moorage.api.k8s.nodes import NODES
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.k8s.quotas import QUOTAS, Quota
from moorage.api.k8s.resource_claims import RESOURCE_CLAIMS
from moorage.api.operators.gangs import GROUP_KINDS, KUBERNETES_GROUPS, POD_GROUPS, VOLCANO_GROUPS
from moorage.api.operators.owners import GANG_JOBS, OWNER_KINDS, GangJob
from moorage.api.v1alpha1.topologies import OTHERS_TOPOLOGIES, TOPOLOGIES, TOPOLOGY_DEFINITION
from moorage.kube.cache import Unreadable
from moorage.kube.client import Client
from moorage.kube.errors import NotFoundError
from moorage.placement.queue.backfill import BackfillOptions
from moorage.runtime.component import Component, Finding, Rule, Topic, reading
from moorage.runtime.explanations import Explanation
from moorage.runtime.manifest_builders import InstallSettings
from moorage.runtime.runtime import Runtime
from moorage.runtime.template import Template
from moorage.scheduling.controllers.fence import POLICIES, Fence
from moorage.scheduling.controllers.gang_losses import GangLosses
from moorage.scheduling.controllers.gangs import GangController
from moorage.scheduling.controllers.monitor_labels import MonitorLabels
from moorage.scheduling.controllers.preemption import PreemptionController
from moorage.scheduling.controllers.scheduler import Scheduler
from moorage.scheduling.decisions.intake import is_ours
from moorage.scheduling.manifests import FENCE, scheduling_manifests
from moorage.scheduling.reports.audit import audit_fleet
from moorage.scheduling.reports.audit_devices import audit_devices
from moorage.scheduling.reports.explain import explain_on_leader
from moorage.scheduling.reports.hami_metrics import ClosedNodes, hami_lines
from moorage.scheduling.reports.topics import answer_explain, answer_queue
from moorage.scheduling.reports.topology import explain_topology
from moorage.scheduling.routes.extender import Extender
from moorage.scheduling.routes.extender_api import extender_routes
from moorage.scheduling.routes.webhook import Webhook
from moorage.scheduling.settings import SchedulingSettings
from moorage.scheduling.state import SchedulingState
from moorage.scheduling.webhook_manifests import WEBHOOK

_MOST_NAMED = 3


def _allows_more(old: DisruptionBudget, new: DisruptionBudget) -> bool:
    """A pod that has stopped being ready may no longer count."""
    return new.allowed > old.allowed or (
        new.lets_unready_pods_go() and new.status.current_healthy != old.status.current_healthy
    )


class SchedulingComponent(Component):
    name = "scheduling"
    section = SchedulingSettings
    kinds = (TOPOLOGY_DEFINITION,)
    reads = tuple(
        dict.fromkeys(
            reading(QUOTAS, DISRUPTION_BUDGETS, *GROUP_KINDS, *OWNER_KINDS, TOPOLOGIES, *OTHERS_TOPOLOGIES)
        )
    )
    writes = (
        Rule("", ("pods/binding", "pods/eviction"), ("create",)),
        *(
            Rule(kind.group, ("podgroups", "podgroups/status"), ("patch",))
            for kind in (POD_GROUPS, VOLCANO_GROUPS)
        ),
        Rule(KUBERNETES_GROUPS[0].group, ("podgroups/status",), ("patch",)),
        Rule("", ("pods/status", "persistentvolumes", "persistentvolumeclaims", "nodes"), ("patch",)),
        Rule(RESOURCE_CLAIMS.group, ("resourceclaims",), ("create", "patch", "delete")),
        Rule(RESOURCE_CLAIMS.group, ("resourceclaims/status", "resourceclaims/binding"), ("patch",)),
        Rule(POLICIES.group, (POLICIES.plural,), ("get", "list", "watch", "patch"), (FENCE,)),
        Rule(CONFIGURATIONS.group, (CONFIGURATIONS.plural,), ("get", "patch"), (WEBHOOK,)),
        Rule("", (SECRETS.plural,), ("get", "patch"), (WEBHOOK,), own_namespace=True),
    )
    for_viewers = (POD_GROUPS,)
    for_editors = (POD_GROUPS,)

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._settings = settings = runtime.settings.section(self.name, SchedulingSettings)
        self._fence = Fence(runtime)
        self._webhook = (
            Webhook(runtime, settings) if settings.webhook.enabled and settings.webhook.listen else None
        )
        self._extender: Extender
        self._state = SchedulingState(runtime, settings)
        self._gang_losses = GangLosses(runtime, settings, self._state)
        runtime.cycle.backfill.settings = BackfillOptions(
            settings.backfill.after_seconds, settings.backfill.earmarks
        )
        runtime.informer(QUOTAS).subscribe(self._on_quota, self._on_unreadable_quota)
        runtime.informer(DISRUPTION_BUDGETS).subscribe(self._on_budget)

    @classmethod
    def manifests(cls) -> Sequence[Template]:
        return scheduling_manifests()

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        install = self.runtime.settings.section("install", InstallSettings)
        return extender_routes(lambda: self._extender, trust_loopback=not install.host_network)

    @property
    def ready(self) -> bool:
        return self._webhook is None or self._webhook.identity.ready

    async def serve(self) -> None:
        self.runtime.metrics.register(ClosedNodes(self.runtime))
        if self._webhook:
            await self._webhook.serve()

    async def take_over(self) -> None:
        await self._fence.take_over()

    async def lead(self) -> None:
        scheduler = Scheduler(self.runtime, self._settings)
        self._extender = Extender(self.runtime, self._settings, scheduler)
        self.runtime.informer(QUOTAS).subscribe(self._warn_of_mistake)
        if self._settings.gangs_from_owners:
            self.runtime.informer(GANG_JOBS).subscribe(self._warn_of_no_gang)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._fence.keep())
            group.create_task(MonitorLabels(self.runtime).run())
            group.create_task(PreemptionController(self.runtime).run())
            group.create_task(GangController(self.runtime, self._settings, self._state).run())
            await scheduler.run()

    def card_metrics(self) -> Iterable[str]:
        return hami_lines(self.runtime)

    def topics(self) -> Mapping[str, Topic]:
        return {
            "queue": partial(answer_queue, self.runtime),
            "explain": partial(answer_explain, self.runtime),
        }

    async def explanation(self, pod: Pod) -> Explanation:
        return await self.runtime.background.run(explain_on_leader(self.runtime, pod))

    def explain(self, pod: Pod) -> list[str]:
        key = self.runtime.gang_of(pod)
        notes = list(explain_topology(self.runtime, pod, key))
        if is_ours(pod, self._settings):
            notes += itertools.islice(self._state.absentees(key, self._settings.scheduler_names), _MOST_NAMED)
        return notes

    def _on_budget(self, old: DisruptionBudget | None, new: DisruptionBudget | None) -> None:
        disruptions = self.runtime.engine.listers.disruptions
        if new:
            disruptions.put(new)
        elif old:
            disruptions.remove(old)
        if old and (new is None or new.spec != old.spec or _allows_more(old, new)):
            self.runtime.cycle.reconsider_victims()

    def _on_quota(self, old: Quota | None, new: Quota | None) -> None:
        quotas = self.runtime.engine.listers.quotas
        if new:
            quotas.put(new, self._settings.memory_factor)
        elif old:
            quotas.remove(old)

    def _on_unreadable_quota(self, key: str, unreadable: Unreadable | None) -> None:
        quotas = self.runtime.engine.listers.quotas
        if unreadable:
            quotas.unreadable[key] = unreadable.why
        else:
            del quotas.unreadable[key]

    def _warn_of_mistake(self, old: Quota | None, new: Quota | None) -> None:
        # The quota still counts as HAMi reads it: blocking its namespace would make a switch an outage.
        if new and new.mistake and not (old and old.mistake == new.mistake):
            self.runtime.recorder.event(QUOTAS, new, "QuotaInBytes", new.mistake, warning=True)

    def _warn_of_no_gang(self, old: GangJob | None, new: GangJob | None) -> None:
        if new and new.mistake and not (old and old.mistake):
            self.runtime.recorder.event(GANG_JOBS, new, "NotAGang", new.mistake, warning=True)

    @classmethod
    async def audit(cls, client: Client) -> list[Finding]:
        mistakes = [Finding(f"quota {q.key}", q.mistake) for q in await client.list(QUOTAS) if q.mistake]
        pods = await client.list(PODS)
        findings = [*audit_fleet(await client.list(NODES), pods), *mistakes]
        # Kubernetes before 1.34 does not have these kinds.
        with contextlib.suppress(NotFoundError):
            findings += audit_devices(
                await client.list(RESOURCE_SLICES), await client.list(RESOURCE_CLAIMS), pods
            )
        return findings


COMPONENT = SchedulingComponent
