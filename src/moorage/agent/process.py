"""`moorage agent`.

A pod that reaches the kubelet while no plugin is registered fails for good. So the registration says Ready
only while the kubelet is listening, and a stopping agent says so first, and goes on serving for a moment.
An agent that cannot get cards into new containers says why, and still serves the ones that restart.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import structlog
from aiohttp import web
from prometheus_client import CollectorRegistry, Counter

from moorage import clock
from moorage.agent.capabilities import HandoverPlan, NodeCapabilities, find_capabilities, plan_handover
from moorage.agent.checkpoint import read_holders
from moorage.agent.container_runtime import LOCAL_NODES, ContainerRuntime, LocalNode, read_runtime
from moorage.agent.containers import Containers
from moorage.agent.driver import nvml_libraries
from moorage.agent.health import HealthWatch, broken_devices
from moorage.agent.host import on_host
from moorage.agent.inventory import NvmlSession, nvml
from moorage.agent.monitor import Monitor
from moorage.agent.nvml_calls import WAIT_SECONDS, NvmlCalls
from moorage.agent.plugin import DevicePlugin
from moorage.agent.registration import cannot_start, node_patch, registration
from moorage.agent.settings import AgentSettings
from moorage.agent.starts import AgentView, Starts
from moorage.api import hami
from moorage.api.k8s.pods import Pod
from moorage.api.v1alpha1.faults import RepairNote, repair_note_of
from moorage.api.v1alpha1.handover import AgentHandover, AgentState
from moorage.errors import MoorageError
from moorage.http.server import application, healthy, listening, metrics_response
from moorage.kube.client import Client, connect
from moorage.kube.credentials import Target
from moorage.kube.reconciler import Reconciler, Requeue

log = structlog.get_logger()

_INVENTORY_SECONDS = 30
_MONITOR_SECONDS = 5
_LINGER_SECONDS = 2
_REPAIR_SECONDS = 1
"""How often the controller's note is read while a card is out. An agent has no right to watch Nodes."""


class AgentOptions(NamedTuple):
    node: str
    root: Path
    settings: AgentSettings
    webhook_sets_runtime_class: bool = False


class NodeAgent:
    def __init__(self, client: Client, options: AgentOptions, session: NvmlSession) -> None:
        node, root, settings, _ = options
        self._client = client
        self._options = options
        self._session = session
        self._plugins = on_host(root, settings.plugin_dir)
        self._containers = Containers(root, settings)
        calls = NvmlCalls(min(WAIT_SECONDS, settings.hang_seconds))
        self._health = HealthWatch(root, on_host(root, self._containers.library.home), settings, calls)
        self._report = self._health.report()
        self._note = RepairNote()
        inventory = self._health.inventory
        if not inventory.devices:
            raise MoorageError("NVML finds no card, and no MIG instance, on this node")
        unknown = "the node has not been looked at yet"
        capabilities = NodeCapabilities(ContainerRuntime(""), None, unknown, needs_runtime_class=False)
        plan = HandoverPlan(AgentHandover.ENV, unknown)
        self._view = AgentView(settings, inventory, broken_devices(self._report), capabilities, plan)
        self._starts = Starts(client, node, self._plugins, self._containers, self._view)
        self._survey_due = 0.0
        self._stopping = False
        self._said = ""
        self._announced = asyncio.Event()
        self._publisher = Reconciler("registration", self._publish, workers=1)
        self._publisher.follow(self._starts.pods, lambda pod: [node] if _awaits_unlock(pod) else [])
        self._plugin = DevicePlugin(self._plugins, self._starts.allocate, self._pre_start, self._refresh)
        self._monitor = Monitor(node, root, calls)
        self._metrics = CollectorRegistry()
        self._metrics.register(self._monitor)
        self._refusals = Counter("moorage_containers_refused", "Starts refused.", registry=self._metrics)

    def routes(self) -> list[web.RouteDef]:

        async def ready(_: web.Request) -> web.Response:
            serving = self._said == AgentState.READY and self._plugin.registered
            return web.Response(text=f"{self._state}\n", status=200 if serving else 503)

        async def metrics(_: web.Request) -> web.Response:
            return await metrics_response(self._metrics)

        return [web.get("/healthz", healthy), web.get("/readyz", ready), web.get("/metrics", metrics)]

    async def run(self) -> None:
        await self._starts.pods.load()
        self._refresh()
        work = asyncio.create_task(self._work())
        try:
            await asyncio.shield(work)
        finally:
            self._stopping = True
            self._refresh()
            await asyncio.wait([work], timeout=_LINGER_SECONDS)
            work.cancel()
            await asyncio.wait([work])

    async def _work(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._starts.pods.run())
            group.create_task(self._publisher.run())
            group.create_task(self._watch_health())
            group.create_task(self._watch_usage())
            # A node that offers cards and has no registration would be taken for one with the stock plugin.
            await self._announced.wait()
            await self._plugin.run()

    @property
    def _state(self) -> str:
        if self._stopping:
            return AgentState.STOPPED
        if fault := self._view.fault:
            return f"{AgentState.CLOSED}: {fault}"
        return AgentState.READY if self._plugin.registered else AgentState.UNREGISTERED

    def _refresh(self) -> None:
        self._offer()
        self._publisher.queue.add(self._options.node)

    def _offer(self) -> None:
        cards = self._view.cards
        # An id is only a ticket: a container seldom runs on the card that its id names. Were a broken card's
        # ids unhealthy, a restarting kubelet would fail their holders, wherever those run.
        ids = [f"{card.id}-{seat}" for card in cards for seat in range(card.count)]
        self._plugin.offer(ids, healthy=any(card.health for card in cards))

    async def _publish(self, name: str) -> Requeue:
        node = await _own_node(self._client, name)
        if clock.monotonic() >= self._survey_due and not self._stopping:
            await self._survey(node)
        view = self._view
        state = self._state
        self._note = repair_note_of(node)
        registered = registration(view.cards, state, view.plan.handover)
        if patch := node_patch(node, registered, view.inventory, self._report):
            node = await self._client.patch(LOCAL_NODES, node, patch, subresource="status")
            log.info(
                "registration written", state=state, handover=view.plan.handover, broken=sorted(view.broken)
            )
        self._said = state
        self._announced.set()
        if self._starts.has_served_lock(node):
            unlock = {"metadata": {"annotations": {hami.LOCK: None}}}
            await self._client.patch(LOCAL_NODES, node, unlock, subresource="status", if_unchanged=True)
        if view.broken or self._note.closed or self._report.let_go:
            return Requeue(clock.now() + _REPAIR_SECONDS)
        return Requeue(clock.now() + self._survey_due - clock.monotonic())

    async def _survey(self, node: LocalNode) -> None:
        """A node's labels, its runtime's settings and NVIDIA's CDI file can all come after the agent."""
        view = self._view
        root = self._options.root
        settings = self._options.settings.for_node(node)
        runtime = await read_runtime(node, root, settings.runtime_socket)
        if runtime.config is None and runtime.name == view.capabilities.runtime.name:
            # It may only be restarting.
            runtime = view.capabilities.runtime
        view.capabilities = await asyncio.to_thread(find_capabilities, runtime, self._session, root, settings)
        view.settings = self._health.settings = settings
        view.plan = plan_handover(
            view.capabilities, settings, webhook_sets_runtime_class=self._options.webhook_sets_runtime_class
        )
        self._survey_due = clock.monotonic() + (_MONITOR_SECONDS if view.fault else _INVENTORY_SECONDS)
        self._offer()

    async def _pre_start(self, ids: Sequence[str]) -> None:
        with self._refusals.count_exceptions(MoorageError):
            await self._starts.pre_start(ids)

    async def _watch_health(self) -> None:
        view = self._view
        # A node's own settings may exclude cards, and its note may ask for NVML to stay closed.
        await self._announced.wait()
        while True:
            stepping = asyncio.create_task(asyncio.to_thread(self._health.step, self._note))
            try:
                await asyncio.shield(stepping)
            finally:
                # NVML must not be shut down under a thread that still waits for its events.
                await asyncio.wait([stepping])
            report = self._health.report()
            if (view.inventory, self._report) != (self._health.inventory, report):
                self._report = report
                view.inventory = self._health.inventory
                view.broken = broken_devices(report)
                self._refresh()

    async def _watch_usage(self) -> None:
        while True:
            try:
                holders = read_holders(self._plugins)
                seen = (self._view.inventory.devices, self._view.broken, self._starts.pods_by_uid(), holders)
                await asyncio.to_thread(self._monitor.look, *seen)
                folders = {holder.folder for holder in holders}
                await asyncio.to_thread(self._containers.sweep, folders, clock.now())
            except (MoorageError, OSError) as error:
                log.warning("usage cannot be read", error=str(error))
            await asyncio.sleep(_MONITOR_SECONDS)


def _awaits_unlock(pod: Pod) -> bool:
    """Whether it was bound under the node lock, and may be starting."""
    return pod.metadata.annotations.get(hami.BIND_PHASE) == "allocating" and pod.status.phase == "Pending"


async def _own_node(client: Client, name: str) -> LocalNode:
    node = await client.get(LOCAL_NODES, name)
    if node is None:
        raise MoorageError(f"there is no node {name}")
    return node


async def run_agent(target: Target, options: AgentOptions, host: str, port: int) -> None:
    """Runs until cancelled."""
    async with connect(target) as client:
        with contextlib.ExitStack() as stack:
            try:
                session = stack.enter_context(nvml(nvml_libraries(options.root, options.settings)))
                agent = NodeAgent(client, options, session)
            except MoorageError as error:
                # Only a new container can be given a driver that comes later, so the agent does not wait.
                node = await _own_node(client, options.node)
                await client.patch(LOCAL_NODES, node, cannot_start(node, str(error)), subresource="status")
                raise
            async with listening(application(agent.routes()), host, port) as port:
                log.info("listening", address=f"{host}:{port}")
                await agent.run()
