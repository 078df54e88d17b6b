"""The series of HAMi's scheduler. Only the leader has them, so that sums over replicas are right."""

import contextlib
from collections.abc import Iterator
from importlib.metadata import version

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moorage.api import mig
from moorage.api.pods import Pod
from moorage.errors import InputError
from moorage.ledger.claims import Window
from moorage.placement.gpu_requests import pod_vendors
from moorage.placement.holdings import pod_allocation
from moorage.placement.requests import Request
from moorage.runtime.hami_series import MIB, Series
from moorage.runtime.runtime import Runtime

_CARD = "node device_uuid device_index device_type"
_CONTAINER = "namespace node pod container_index device_uuid"
_INSTANCE = "mig_uuid profile gpu_instance_id compute_instance_id placement_start placement_size"


class ClosedNodes(Collector):
    def __init__(self, runtime: Runtime) -> None:
        self._ledger = runtime.ledger

    def collect(self) -> Iterator[Metric]:
        now, accounts = self._ledger.now, list(self._ledger.accounts())
        family = GaugeMetricFamily(
            "moorage_nodes_closed", "Nodes that take no new GPU pods.", labels=["cause"]
        )
        closed = (a for a in accounts if a.closure(Window(now), now, wants_cards=True))
        unreadable = sum(any(c.closure and c.closure.cards_only for c in a.claims.values()) for a in closed)
        family.add_metric(["UnreadableAllocation"], unreadable)
        family.add_metric(["CardsUnavailable"], sum(bool(account.host.card_fault) for account in accounts))
        yield family


class HamiCollector(Collector):
    """Each family is made when it is asked for, so that a scrape of a large fleet can pause between them."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[Metric]:
        build = GaugeMetricFamily("hami_build_info", "The version of Moorage.", labels=["version"])
        build.add_metric([f"moorage-{version('moorage')}"], 1)
        yield build
        yield from self._cards()
        yield from self._containers()
        yield from self._quotas()

    def _cards(self) -> Iterator[Metric]:
        ledger = self._runtime.ledger
        rows = [
            ((account.host.name, card.id, card.index, card.model), card, used)
            for account in ledger.accounts()
            for card, used in zip(
                account.host.cards, account.card_use(account.occupied(ledger.now)), strict=True
            )
        ]
        values = {
            ("gpu_memory_limit_bytes", "A card's memory.", ""): lambda c, u: (c.memory_mib * MIB,),
            ("gpu_core_limit_ratio", "A card's cores, in percent.", ""): lambda c, u: (c.cores,),
            ("gpu_core_allocated_ratio", "Cores held, in percent.", ""): lambda c, u: (u.cores,),
            ("gpu_shared_count", "Containers on a card.", ""): lambda c, u: (u.seats,),
            ("node_gpu_memory_allocated_ratio", "Memory held, from 0 to 1.", ""): lambda c, u: (
                u.memory_mib / (c.memory_mib or 1),
            ),
            ("gpu_memory_allocated_bytes", "Memory held.", "device_cores"): lambda c, u: (
                u.memory_mib * MIB,
                u.cores,
            ),
            ("node_gpu_overview", "Memory held.", "device_cores device_memory_limit"): lambda c, u: (
                u.memory_mib * MIB,
                u.cores,
                c.memory_mib,
            ),
        }
        for (name, documentation, more), read in values.items():
            series = Series(name, documentation, f"{_CARD} {more}")
            for labels, card, used in rows:
                value, *extra = read(card, used)  # type: ignore[no-untyped-call]
                series.add(value, *labels, *extra)
            yield series

    def _containers(self) -> Iterator[Metric]:
        memory = Series("vgpu_memory_allocated_bytes", "Memory that a container holds.", _CONTAINER)
        cores = Series("vgpu_core_allocated_ratio", "Cores that a container holds, in percent.", _CONTAINER)
        instances = Series("node_gpu_mig_instance_info", "1.", f"node device_uuid device_index {_INSTANCE}")
        for pod in self._runtime.pods.items.values():
            if not pod.spec.node_name or pod.ended:
                continue
            # An unreadable allocation is counted by moorage_nodes_closed.
            with contextlib.suppress(InputError):
                for vendor in pod_vendors(pod):
                    for position, entry in enumerate(pod_allocation(pod, vendor) or ()):
                        for card in dict.fromkeys(grant.card for grant in entry):
                            labels = (
                                pod.metadata.namespace,
                                pod.spec.node_name,
                                pod.metadata.name,
                                position,
                                card,
                            )
                            memory.add(sum(g.memory_mib for g in entry if g.card == card) * MIB, *labels)
                            cores.add(sum(g.cores for g in entry if g.card == card), *labels)
                self._add_instances(instances, pod)
        yield from (memory, cores, instances)

    def _add_instances(self, series: Series, pod: Pod) -> None:
        account, record = (
            self._runtime.ledger.account(pod.spec.node_name),
            pod.metadata.annotations.get(mig.ALLOCATIONS),
        )
        if account is None or record is None:
            return
        indexes = {card.id: card.index for card in account.host.cards}
        for i in mig.decode_instances(record).values():
            if i.mig_uuid and i.card in indexes:
                made = (i.mig_uuid, i.profile, i.gpu_instance, i.compute_instance)
                series.add(
                    1, account.host.name, i.card, indexes[i.card], *made, i.placement.start, i.placement.size
                )

    def _quotas(self) -> Iterator[Metric]:
        engine = self._runtime.engine
        quotas, scene = engine.around.quotas, engine.scene(self._runtime.ledger, Request())
        most = Series("resource_quota_limit", "A namespace's tightest quota.", "namespace quota_name")
        used = Series("resource_quota_used", "What counts against that quota.", "namespace quota_name limit")
        for namespace, by_name in quotas.by_namespace.items():
            limits = sorted((limit for group in by_name.values() for limit in group), key=lambda x: -x.most)
            for resource, limit in {limit.resource: limit for limit in limits}.items():
                most.add(limit.most, namespace, resource)
                used.add(quotas.used(scene, limit), namespace, resource, limit.most)
        yield from (most, used)
