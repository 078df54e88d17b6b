"""The functions component, and the gateway's part of the install."""

import asyncio
from collections.abc import Iterable, Sequence

from moorage.api.crd import Manifest
from moorage.api.k8s.config_data import CONFIG_MAPS
from moorage.api.k8s.pods import Pod
from moorage.api.meta import GROUP
from moorage.api.v1alpha1 import functions, instances, language_models, registry_logins
from moorage.api.v1alpha1.api_keys import API_KEY_DEFINITION, API_KEYS
from moorage.api.v1alpha1.functions import FUNCTIONS, VERSIONS
from moorage.api.v1alpha1.instances import INSTANCE, INSTANCE_PODS, RECORDS
from moorage.api.v1alpha1.language_models import TOKEN_RECORDS
from moorage.api.v1alpha1.registry_logins import REGISTRY_LOGINS
from moorage.api.v1alpha1.tasks import TASK_DEFINITION, TASKS
from moorage.api.v1alpha1.teams import TEAMS
from moorage.functions import charts, tenant
from moorage.functions.controllers.functions import FunctionController
from moorage.functions.controllers.ids import id_keeper
from moorage.functions.controllers.instances import InstanceController
from moorage.functions.controllers.tasks import TaskController
from moorage.functions.controllers.versions import VersionController
from moorage.functions.decisions.advice import in_own_fields
from moorage.functions.mode import ADOPTED, MODE_MAP, mode_of
from moorage.functions.reports import FunctionCollector, serving
from moorage.functions.settings import FunctionSettings
from moorage.functions.state import FunctionsState
from moorage.kube.authentication import REVIEWS
from moorage.kube.reconciler import Reconciler
from moorage.runtime.component import Component, Rule, reading
from moorage.runtime.dashboard_rows import DashboardRow
from moorage.runtime.manifest_builders import (
    InstallSettings,
    account,
    from_field,
    lease_flow_schema,
    manifest,
    selector,
    service,
    workload,
)
from moorage.runtime.runtime import Runtime
from moorage.runtime.template import Setting, Template, if_set

ACCOUNT = "moorage-gateway"
_PORTS = {"http": 9396}
_READ = ("get", "list", "watch")
_LEASES = ("coordination.k8s.io", ("leases",))
_STATE = (
    *reading(FUNCTIONS, VERSIONS, RECORDS, TASKS, INSTANCE_PODS, REGISTRY_LOGINS),
    Rule(*_LEASES, _READ, own_namespace=True),
    Rule("", ("configmaps",), _READ, (MODE_MAP,), own_namespace=True),
)
_GATEWAY = (
    *_STATE,
    *reading(API_KEYS, TEAMS),
    *(Rule(group, (resource,), ("create",)) for group, resource in REVIEWS),
    Rule(*_LEASES, ("create", "update", "delete"), own_namespace=True),
    Rule(GROUP, ("functions", "functionversions", "tasks"), ("create", "update", "patch", "delete")),
    Rule(GROUP, (REGISTRY_LOGINS.plural,), ("create", "patch", "delete")),
    Rule(GROUP, (TOKEN_RECORDS.plural,), ("list", "create", "patch", "delete")),
    # Neither verb shows what a Secret held.
    Rule("", ("secrets",), ("create", "update")),
)


class FunctionsComponent(Component):
    """Instances are pods, whose claims the ledger has already. So only the leader needs a state."""

    name = "functions"
    section = FunctionSettings
    for_viewers = (FUNCTIONS, VERSIONS, RECORDS, TASKS)
    for_editors = (FUNCTIONS, TASKS)
    kinds = (
        *functions.DEFINITIONS,
        API_KEY_DEFINITION,
        TASK_DEFINITION,
        *instances.DEFINITIONS,
        language_models.DEFINITION,
        registry_logins.DEFINITION,
    )
    writes = (
        *_STATE,
        Rule(GROUP, ("functionversions",), ("create", "update", "patch", "delete")),
        Rule(GROUP, ("functions", "tasks"), ("patch",)),
        Rule(GROUP, ("instancerequests", "miniservices"), ("get", "create", "patch", "delete")),
        Rule(
            GROUP,
            tuple(f"{k.plural}/status" for k in (FUNCTIONS, VERSIONS, RECORDS, TASKS)),
            ("update", "patch"),
        ),
        Rule("", ("pods",), ("create", "patch", "delete")),
        Rule("", ("pods/log",), ("get",)),
        Rule("", ("configmaps",), ("patch",), (MODE_MAP,), own_namespace=True),
        Rule("", ("users",), ("impersonate",), (tenant.USER,)),
        Rule(tenant.RBAC, ("rolebindings",), ("create",)),
        Rule(tenant.RBAC, ("clusterroles",), ("bind",), (tenant.ROLE,)),
    )

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._pods = runtime.pods.labelled(INSTANCE, INSTANCE_PODS)
        self._state: FunctionsState | None = None

    @classmethod
    def manifests(cls) -> Sequence[Template]:
        budget = {"maxUnavailable": 1, "selector": selector(ACCOUNT)}
        return [
            *account(ACCOUNT, _GATEWAY),
            _installer_role(),
            lease_flow_schema(ACCOUNT),
            manifest("apps/v1", "Deployment", ACCOUNT, spec=_deployment()),
            manifest("policy/v1", "PodDisruptionBudget", ACCOUNT, spec=budget),
            *service(ACCOUNT, _PORTS),
        ]

    def reword_fix(self, pod: Pod, fix: str) -> str:
        return in_own_fields(pod, fix)

    def dashboard_rows(self) -> Iterable[DashboardRow]:
        return serving(self._state) if self._state else ()

    async def lead(self) -> None:
        client, teams = self.runtime.client, self.runtime.ledger.teams
        settings = self.runtime.settings.section(self.name, FunctionSettings)
        state = FunctionsState(client, self._pods)

        async def adopt_mode(key: str) -> None:
            stored = state.modes.get(key)
            if stored and stored.metadata.annotations.get(ADOPTED) != mode_of(stored):
                patch = {"metadata": {"annotations": {ADOPTED: mode_of(stored)}}}
                await client.patch(CONFIG_MAPS, stored, patch, if_unchanged=True)

        modes = Reconciler("functions mode", adopt_mode, workers=1)
        modes.follow(state.modes)
        own_image = self.runtime.settings.section("install", InstallSettings).image
        tasks = TaskController(client, state, teams)
        reconcilers = (
            modes,
            id_keeper(client, FUNCTIONS, state.functions),
            id_keeper(client, VERSIONS, state.versions),
            id_keeper(client, TASKS, state.tasks),
            FunctionController(client, state).work,
            VersionController(client, state, self.runtime.ledger, settings).work,
            InstanceController(client, state, settings, own_image).work,
            tasks.work,
            tasks.progress,
        )
        async with asyncio.TaskGroup() as group:
            loaded = [group.create_task(informer.catch_up()) for informer in state.informers]
            for informer in state.informers:
                group.create_task(informer.run())
            await asyncio.wait(loaded)
            self._state = state
            self.runtime.metrics.register(FunctionCollector(state))
            for work in reconcilers:
                group.create_task(work.run())


def _installer_role() -> Manifest:
    """Bound only in the namespaces that have a chart, a template or downloads."""
    rules = [
        {"apiGroups": [kind.group], "resources": [kind.plural], "verbs": ["create", "get"]}
        for kind in charts.ALLOWED.values()
    ]
    rules.append({"apiGroups": [""], "resources": list(charts.READABLE), "verbs": list(_READ)})
    rules.append({"apiGroups": [GROUP], "resources": ["miniservices/finalizers"], "verbs": ["update"]})
    return manifest(f"{tenant.RBAC}/v1", "ClusterRole", tenant.ROLE, local=False, rules=rules)


def _deployment() -> Manifest:
    container = {
        "env": [from_field("POD_IP", "status.podIP")],
        "resources": Setting("functions.gatewayResources"),
        # The Service needs a moment to stop sending calls here.
        "lifecycle": {"preStop": {"sleep": {"seconds": 3}}},
    }
    pod = {
        # An upper bound: the gateway leaves as soon as its calls end, or after functions.shutdownSeconds.
        "terminationGracePeriodSeconds": 3630,
        "priorityClassName": if_set("functions.gatewayPriorityClassName"),
        "nodeSelector": if_set("install.nodeSelector"),
        "tolerations": if_set("install.tolerations"),
    }
    ports = {"http": Setting("functions.gatewayPort")}
    return {
        "replicas": Setting("functions.gateways"),
        "strategy": {"rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}},
        **workload(ACCOUNT, ["gateway", "--advertise=$(POD_IP)"], ports, container=container, pod=pod),
    }


COMPONENT = FunctionsComponent
