"""Looks at each container's usage every few seconds: for the metrics, and to share compute by priority."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moorage import clock
from moorage.agent.checkpoint import DeviceHolder
from moorage.agent.host import on_host
from moorage.agent.inventory import CardLoad, Device, busy_processes, read_load
from moorage.agent.nvml_calls import NvmlCalls
from moorage.agent.usage import Activity, ContainerUsage, DeviceUsage, give_orders, next_orders, read_usage
from moorage.api import hami, quantity
from moorage.api.hami.vendors import NVIDIA
from moorage.api.k8s.pods import Pod
from moorage.errors import InputError
from moorage.placement.sources.allocated_cards import pod_allocation
from moorage.runtime.hami_series import MIB, Series

T = TypeVar("T")

_CARD = "node device_index device_uuid device_type"
_CONTAINER = "namespace pod container vdevice_index device_uuid"
_OF_USAGE = {
    "vgpu_memory_used_bytes": "used_bytes",
    "container_device_memory_bytes": "used_bytes",
    "vgpu_memory_context_bytes": "context_bytes",
    "vgpu_memory_module_bytes": "module_bytes",
    "vgpu_memory_buffer_bytes": "buffer_bytes",
    "container_device_utilization_ratio": "percent",
}


class CardUser(NamedTuple):
    pod: Pod
    container: str
    grants: tuple[hami.Grant, ...]
    priority: int
    usage: ContainerUsage | None


class Monitor(Collector):
    def __init__(self, node: str, root: Path, calls: NvmlCalls | None = None) -> None:
        self._calls = calls or NvmlCalls()
        self._node, self._root = node, root
        self._users: dict[str, CardUser] = {}
        self._cards: list[tuple[Device, bool, CardLoad | None]] = []
        self._looked_at = clock.now()

    def look(
        self,
        devices: Sequence[Device],
        broken: set[str],
        pods: Mapping[str, Pod],
        holders: Sequence[DeviceHolder],
    ) -> None:
        """It blocks on NVML and on files. `pods` is by UID."""
        loads = self._ask(devices, read_load)
        self._cards = [(device, device.id not in broken, loads.get(device.id)) for device in devices]
        users = {}
        for holder in holders:
            pod = pods.get(holder.pod_uid)
            if pod and not pod.ended and holder.folder and (user := self._user(pod, holder)):
                users[holder.folder] = user
        self._users = users
        activities = {}
        for folder, user in users.items():
            if user.usage:
                cards = frozenset(grant.card for grant in user.grants)
                activities[folder] = Activity(cards, user.priority, user.usage.orders, user.usage.processes)
        busy = [device for device, _, load in self._cards if load and load.percent]
        busy_cards = {device.id for device in busy}
        processes = self._ask(busy, partial(busy_processes, since=self._looked_at))
        busy_pids = {pid for pids in processes.values() for pid in pids}
        self._looked_at = clock.now()
        for folder, orders in next_orders(activities, busy_cards, busy_pids).items():
            if orders != activities[folder].orders:
                give_orders(on_host(self._root, folder), orders)

    def _ask(self, devices: Sequence[Device], read: Callable[[str], T]) -> dict[str, T]:
        """By device, for the cards that answer."""

        def read_card(index: int) -> dict[str, T]:
            return {device.id: read(device.id) for device in devices if device.card_index == index}

        answers = self._calls.ask({d.card_index: partial(read_card, d.card_index) for d in devices})
        return {device: value for answer in answers.values() for device, value in answer.items()}

    def _user(self, pod: Pod, holder: DeviceHolder) -> CardUser | None:
        ended = {s.name for s in pod.status.init_container_statuses if s.state and s.state.terminated}
        # The scheduler reports an unreadable allocation.
        with contextlib.suppress(InputError):
            for container, grants in zip(pod.all_containers, pod_allocation(pod, NVIDIA) or (), strict=False):
                if container.name == holder.container and container.name not in ended:
                    priority = quantity.amount(
                        hami.GPU_PRIORITY, container.resources.limits.get(hami.GPU_PRIORITY, "1")
                    )
                    usage = read_usage(on_host(self._root, holder.folder), len(grants))
                    return CardUser(pod, container.name, grants, priority, usage)
        return None

    def collect(self) -> Iterator[Metric]:
        yield from self._of_cards()
        yield from self._of_containers()

    def _of_cards(self) -> Iterator[Metric]:
        memory = Series("host_gpu_memory_used_bytes", "Memory in use on a card.", _CARD)
        load = Series("host_gpu_utilization_ratio", "How busy a card is, in percent.", _CARD)
        health = GaugeMetricFamily(
            "moorage_card_healthy", "0 for a card that takes no work.", labels=_CARD.split()
        )
        for index, (device, healthy, reading) in enumerate(self._cards):
            labels = (self._node, str(index), device.id, device.model)
            health.add_metric(labels, healthy)
            if reading and reading.used_bytes is not None:
                memory.add(reading.used_bytes, *labels)
            if reading and reading.percent is not None:
                load.add(reading.percent, *labels)
        yield from (memory, load, health)

    def _of_containers(self) -> Iterator[Metric]:
        used = {
            name: Series(name, f"A container's {field} on a card.", _CONTAINER)
            for name, field in _OF_USAGE.items()
        }
        limit = Series("vgpu_memory_limit_bytes", "A container's limit on a card.", _CONTAINER)
        idle = Series("container_last_kernel_elapsed_seconds", "Time since the last launch.", _CONTAINER)
        instance = Series(
            "mig_device_info", "1.", f"{_CONTAINER} mig_uuid profile gpu_instance_id compute_instance_id"
        )
        instances = {device.id: device for device, _, _ in self._cards if device.profile}
        for pod, container, grants, _, usage in self._users.values():
            for index, grant in enumerate(grants):
                labels = (pod.metadata.namespace, pod.metadata.name, container, index, grant.card)
                limit.add(grant.memory_mib * MIB, *labels)
                own = usage.devices[index] if usage and index < len(usage.devices) else DeviceUsage()
                for name, field in _OF_USAGE.items():
                    used[name].add(getattr(own, field), *labels)
                if usage and usage.last_kernel > 0:
                    idle.add(max(clock.now() - usage.last_kernel, 0), *labels)
                if on := instances.get(grant.card):
                    instance.add(
                        1, *labels[:-1], on.card, on.id, on.profile, on.gpu_instance, on.compute_instance
                    )
        yield from (*used.values(), limit, idle, instance)
