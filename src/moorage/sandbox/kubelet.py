"""Plays kubelet, device plugin and DRA drivers for every Node labelled as simulated. No container runs.

Run as `python -m moorage.sandbox.kubelet KUBECONFIG`.
"""

import asyncio
import contextlib
import math
import sys
from pathlib import Path
from typing import Any

from moorage import clock
from moorage.api import hami
from moorage.api.crd import Manifest
from moorage.api.k8s.devices import RESOURCE_SLICES
from moorage.api.k8s.nodes import NODES, SIMULATED, Node
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.meta import moment
from moorage.api.v1alpha1.instances import INSTANCE, SERVES_ON
from moorage.api.v1alpha1.rollouts import InterruptType
from moorage.disruption.host_jobs import INTERRUPT_LABEL, STAGE_LABEL
from moorage.errors import InputError
from moorage.kube.client import STRATEGIC, Client, connect
from moorage.kube.credentials import Target
from moorage.kube.discovery import Discovery
from moorage.kube.errors import NotFoundError
from moorage.kube.events import event_write
from moorage.kube.heartbeat import HEARTBEAT_SECONDS, healthy_conditions, renew_lease
from moorage.kube.informer import Informer
from moorage.kube.reconciler import Reconciler, Requeue
from moorage.sandbox.agent import SIMULATE_XID, agent_annotations
from moorage.sandbox.dra_drivers import driver_manifests
from moorage.sandbox.echo import EchoServers, pod_address

RUN_SECONDS = "moorage.dev/simulate-run-seconds"
EXIT_CODE = "moorage.dev/simulate-exit-code"
SHUTDOWN_SECONDS = "moorage.dev/simulate-shutdown-seconds"
WAITING = "moorage.dev/simulate-waiting"

_UNSTATED = {"cpu": "64", "memory": "512Gi", "pods": "110"}


class SimulatedKubelet:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.nodes = Informer(client, NODES, params={"labelSelector": f"{SIMULATED}=true"})
        self.pods = Informer(client, PODS, params={"fieldSelector": "spec.nodeName!="})
        self._node_work = Reconciler("simulated node", self._reconcile_node)
        self._pod_work = Reconciler("simulated pod", self._reconcile_pod, workers=8)
        self._node_work.follow(self.nodes)
        self._pod_work.follow(self.pods)
        self.nodes.subscribe(self._on_node)
        self._deleted_at: dict[str, float] = {}
        self._published: dict[str, list[Manifest]] = {}
        """By node, what its DRA drivers have published."""
        self.echo = EchoServers()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for part in (self.nodes, self.pods, self._node_work, self._pod_work):
                group.create_task(part.run())

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if new and not old:
            for key, pod in self.pods.items.items():
                if pod.spec.node_name == new.key:
                    self._pod_work.queue.add(key)

    async def _reconcile_node(self, name: str) -> Requeue | None:
        node = self.nodes.get(name)
        if node is None:
            self._published.pop(name, None)
            return None
        await self._play_dra_drivers(node)
        if status := node_status(node, clock.now()):
            await self._client.patch(
                NODES, node, {"status": status}, subresource="status", content_type=STRATEGIC
            )
        else:
            await self._play_agent(node)
        await renew_lease(self._client, node)
        return Requeue(clock.now() + HEARTBEAT_SECONDS)

    async def _play_dra_drivers(self, node: Node) -> None:
        published = self._published.get(node.key, [])
        try:
            wanted = driver_manifests(node)
        except InputError as error:
            await event_write(self._client, NODES, node, "InvalidSimulation", str(error), warning=True)()
            return
        if wanted == published:
            return
        discovery = Discovery(self._client)
        for manifest in wanted:
            await discovery.apply(manifest)
        names = {manifest["metadata"]["name"] for manifest in wanted}
        for stored in await self._client.list(
            RESOURCE_SLICES, params={"fieldSelector": f"spec.nodeName={node.key}"}
        ):
            is_ours = any(owner.uid == node.metadata.uid for owner in stored.metadata.owner_references)
            if is_ours and stored.key not in names:
                await self._client.delete(RESOURCE_SLICES, stored)
        self._published[node.key] = wanted

    async def _play_agent(self, node: Node) -> None:
        try:
            notes = agent_annotations(node)
        except InputError as error:
            notes = {SIMULATE_XID: None} if SIMULATE_XID in node.metadata.annotations else {}
            if notes:
                await event_write(self._client, NODES, node, "InvalidSimulation", str(error), warning=True)()
        if notes:
            await self._client.patch(NODES, node, {"metadata": {"annotations": notes}}, if_unchanged=True)

    async def _reconcile_pod(self, key: str) -> Requeue | None:
        pod, now = self.pods.get(key), clock.now()
        await self.echo.match(key, pod if pod and pod.spec.node_name in self.nodes.items else None)
        if pod is None or not pod.terminating:
            self._deleted_at.pop(key, None)
        if pod is None or pod.spec.node_name not in self.nodes.items:
            return None
        if pod.terminating:
            grace = pod.metadata.deletion_grace_period_seconds or 0
            gone = self._deleted_at.setdefault(key, now) + min(grace, _number(pod, SHUTDOWN_SECONDS, 1))
            if now < gone:
                return Requeue(gone)
            if not pod.ended and pod.metadata.finalizers:
                await self._report(pod, pod_status(pod, now, exit_code=143))
            await self._client.delete(PODS, pod, grace_seconds=0)
        elif reason := pod.metadata.annotations.get(WAITING):
            if not pod.status.start_time:
                await self._report(pod, waiting_status(pod, now, reason))
        elif pod.status.phase == "Pending":
            await self._report(pod, pod_status(pod, now))
        elif not pod.ended and pod.status.start_time:
            return await self._finish_in_time(pod, pod.status.start_time.timestamp(), now)
        return None

    async def _finish_in_time(self, pod: Pod, began: float, now: float) -> Requeue | None:
        of_a_job = any(owner.kind == "Job" for owner in pod.metadata.owner_references)
        of_a_job |= INSTANCE in pod.metadata.labels and pod.spec.restart_policy == "Never"
        usual = 1 if STAGE_LABEL in pod.metadata.labels else 2 if of_a_job else math.inf
        done = began + _number(pod, RUN_SECONDS, usual)
        deadline = began + (pod.spec.active_deadline_seconds or math.inf)
        if now < (end := min(done, deadline)):
            return Requeue(end)
        if done <= deadline:
            await self.reboot_for(pod)
            await self._report(pod, pod_status(pod, now, exit_code=int(_number(pod, EXIT_CODE, 0)) % 256))
        else:
            await self._report(pod, pod_status(pod, now, exit_code=137) | {"reason": "DeadlineExceeded"})
        return None

    async def reboot_for(self, pod: Pod) -> None:
        """If the pod is a maintenance reboot, give its node the boot ID that that attempt leads to."""
        kind, _, attempt = pod.metadata.annotations.get(INTERRUPT_LABEL, "").partition(" ")
        if kind == InterruptType.REBOOT and (node := self.nodes.get(pod.spec.node_name)):
            patch = {"status": {"nodeInfo": {"bootID": f"simulated-{attempt}"}}}
            await self._client.patch(NODES, node, patch, subresource="status")

    async def _report(self, pod: Pod, status: dict[str, Any]) -> None:
        with contextlib.suppress(NotFoundError):
            patch = {"status": status}
            await self._client.patch(
                PODS, pod, patch, subresource="status", content_type=STRATEGIC, if_unchanged=True
            )


def node_status(node: Node, now: float) -> dict[str, Any]:
    """What a kubelet would add. A `Ready: False` or a GPU count of 0 is a staged fault, and stays."""
    allocatable = node.status.allocatable
    offered = {name: amount for name, amount in _UNSTATED.items() if name not in allocatable}
    with contextlib.suppress(InputError):
        cards = hami.decode_registration(node.metadata.annotations.get(hami.REGISTRATION, "[]"))
        if (seats := sum(card.count for card in cards)) and hami.GPU not in allocatable:
            offered[hami.GPU] = str(seats)
    status: dict[str, Any] = {"capacity": offered, "allocatable": offered} if offered else {}
    if not node.boot_id:
        status["nodeInfo"] = {"bootID": "simulated"}
    if not any(c.type == "Ready" and c.status != "Unknown" for c in node.status.conditions):
        status["conditions"] = healthy_conditions(now, reason="Simulated", message="No kubelet runs.")
    return status


def pod_status(pod: Pod, now: float, exit_code: int | None = None) -> dict[str, Any]:
    """A running pod's status or, with `exit_code`, an ended one's."""
    began, running = pod.status.start_time or moment(now), exit_code is None

    def container(name: str, image: str, code: int | None) -> dict[str, Any]:
        ended = {"exitCode": code, "reason": "Error" if code else "Completed", "finishedAt": moment(now)}
        state = (
            {"running": {"startedAt": began}}
            if code is None
            else {"terminated": ended | {"startedAt": began}}
        )
        return {"name": name, "image": image, "imageID": "", "restartCount": 0, "state": state} | {
            "ready": code is None,
            "started": code is None,
        }

    return {
        "phase": "Running" if running else "Failed" if exit_code else "Succeeded",
        "startTime": began,
        **({"podIP": pod_address(pod)} if SERVES_ON in pod.metadata.annotations else {}),
        "conditions": [
            {"type": kind, "status": str(running or kind == "Initialized"), "lastTransitionTime": moment(now)}
            for kind in ("Initialized", "ContainersReady", "Ready")
        ],
        "initContainerStatuses": [
            container(c.name, c.image, None if running and c.restart_policy == "Always" else 0)
            for c in pod.spec.init_containers
        ],
        "containerStatuses": [container(c.name, c.image, exit_code) for c in pod.spec.containers],
    }


def waiting_status(pod: Pod, now: float, reason: str) -> dict[str, Any]:
    """For a pod whose containers never start, as with the reason ImagePullBackOff."""
    common = {"imageID": "", "restartCount": 0, "ready": False, "state": {"waiting": {"reason": reason}}}
    containers = [{"name": c.name, "image": c.image, **common} for c in pod.spec.containers]
    return {"startTime": moment(now), "containerStatuses": containers}


def _number(pod: Pod, annotation: str, default: float) -> float:
    try:
        value = float(pod.metadata.annotations.get(annotation, default))
    except ValueError:
        return default
    return value if 0 <= value < 10**9 else default


async def _main(kubeconfig: Path) -> None:
    async with connect(Target(kubeconfig)) as client:
        await SimulatedKubelet(client).run()


if __name__ == "__main__":
    asyncio.run(_main(Path(sys.argv[1])))
