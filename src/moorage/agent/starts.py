"""Answers the kubelet's two calls about each GPU container, from what the agent knows at that moment."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import structlog

from moorage.agent.capabilities import HandoverPlan, NodeCapabilities
from moorage.agent.checkpoint import read_holders
from moorage.agent.containers import Containers
from moorage.agent.inventory import Inventory
from moorage.agent.local_pods import LOCAL_PODS, LocalPod
from moorage.agent.node_lock import unanswered
from moorage.agent.protocol import device_plugin_pb2 as messages
from moorage.agent.registration import inventory_fault, offered_devices, registered_cards
from moorage.agent.settings import AgentSettings
from moorage.agent.start_checks import allocation_problem, runtime_problem
from moorage.api import hami
from moorage.api.k8s.nodes import NODES, Node
from moorage.api.v1alpha1.handover import AgentHandover
from moorage.errors import MoorageError
from moorage.kube.client import Client
from moorage.kube.errors import KubeError
from moorage.kube.informer import Informer

log = structlog.get_logger()

# The kubelet gives PreStartContainer 30 s. It sets Allocate no limit, but admits no other pod meanwhile.
_PRE_START_SECONDS = 20
_LOCK_SECONDS = 10
# A runtime learns of a new CDI file from a watch. If it is late, the start fails and the kubelet tries again.
_NOTICE_SECONDS = 0.2


@dataclass
class AgentView:
    """What the agent knows of its node. `process` keeps it up to date."""

    settings: AgentSettings
    inventory: Inventory
    broken: set[str]
    capabilities: NodeCapabilities
    plan: HandoverPlan

    @property
    def cards(self) -> list[hami.RegisteredCard]:
        return registered_cards(self.inventory.devices, self.broken, self.settings)

    @property
    def fault(self) -> str:
        """Why no new container may be given cards."""
        return self.plan.fault or inventory_fault(offered_devices(self.inventory.devices, self.settings))


class Starts:
    def __init__(
        self, client: Client, node: str, plugins: Path, containers: Containers, view: AgentView
    ) -> None:
        self._client = client
        self._node = node
        self._plugins = plugins
        self._containers = containers
        self._view = view
        self._allowed: set[str] = set()
        self.pods = Informer(client, LOCAL_PODS, params={"fieldSelector": f"spec.nodeName={node}"})

    def pods_by_uid(self) -> dict[str, LocalPod]:
        return {pod.metadata.uid: pod for pod in self.pods.items.values()}

    async def allocate(self, ids: Sequence[str]) -> messages.ContainerAllocateResponse:
        view = self._view
        if view.fault:
            raise MoorageError(f"node {self._node} is closed: {view.fault}")
        try:
            if view.plan.handover is AgentHandover.CDI:
                return self._containers.answer_by_cdi(view.capabilities, view.settings)
            return self._containers.answer_by_env(await self._locked_grants(len(ids)), view.settings)
        except OSError as error:
            raise MoorageError(f"cannot make a container's files: {error}") from error

    async def pre_start(self, ids: Sequence[str]) -> None:
        try:
            changed = self._admit(ids)
        except MoorageError:
            # The watch may be behind the kubelet's, so only a fresh listing may refuse.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.pods.catch_up(), _PRE_START_SECONDS)
            changed = self._admit(ids)
        if changed:
            await asyncio.sleep(_NOTICE_SECONDS)

    def has_served_lock(self, node: Node) -> bool:
        """Whether the node's lock names a pod that the kubelet has asked all that it will about."""
        pod = self.pods.get(hami.lock_holder(node.metadata.annotations))
        return pod is not None and not unanswered(pod, read_holders(self._plugins))

    async def _locked_grants(self, count: int) -> Sequence[hami.Grant]:
        """The cards of the next container of the pod that the lock names, if this call may be for it."""
        try:
            async with asyncio.timeout(_LOCK_SECONDS):
                node = await self._client.get(NODES, self._node)
                holder = hami.lock_holder(node.metadata.annotations) if node else ""
                if holder and not self._is_waiting(holder):
                    await self.pods.catch_up()
        except (TimeoutError, KubeError) as error:
            # A pod with the injected env needs no lock, and any other is refused before it starts.
            log.warning("the node lock cannot be read", error=repr(error))
            return ()
        if not self._is_waiting(holder):
            return ()
        grants = unanswered(self.pods.items[holder], read_holders(self._plugins))[0]
        return grants if len(grants) == count else ()

    def _is_waiting(self, key: str) -> bool:
        pod = self.pods.get(key)
        if pod is None or pod.ended or pod.status.start_time:
            return False
        return bool(unanswered(pod, read_holders(self._plugins)))

    def _admit(self, ids: Sequence[str]) -> bool:
        """Prepare the start of the pod that holds these ids, or refuse it. Returns whether a file changed."""
        view = self._view
        holders = read_holders(self._plugins)
        pods = self.pods_by_uid()
        self._allowed &= pods.keys()
        owners = (pods.get(holder.pod_uid) for holder in holders if holder.ids == set(ids))
        pod = next((pod for pod in owners if pod and not pod.ended), None)
        if pod is None:
            raise MoorageError(f"no pod of this node is known to hold {', '.join(ids)}")
        own = [holder for holder in holders if holder.pod_uid == pod.metadata.uid]
        problem = allocation_problem(pod, pods, holders, view.cards, self._allowed)
        problem = problem or runtime_problem(pod, own, view.capabilities, view.settings.runtime_class_name)
        if problem:
            raise MoorageError(problem)
        # A card that has been excluded since is still its holders' own.
        devices = [*view.inventory.devices, *offered_devices(view.inventory.devices, view.settings)]
        try:
            changed = self._containers.prepare(pod, own, view.capabilities, devices)
        except OSError as error:
            raise MoorageError(f"cannot write the files of pod {pod.key}: {error}") from error
        self._allowed.add(pod.metadata.uid)
        return changed
