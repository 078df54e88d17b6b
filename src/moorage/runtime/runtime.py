"""One process's view of the cluster: shared informers, and the ledger that nodes and pods feed."""

import os
import secrets
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry

from moorage.api import storage
from moorage.api.meta import SYSTEM_NAMESPACE, Kind, Object
from moorage.api.nodes import NAMESPACES, NODES, Node
from moorage.api.pods import PODS, SCHEDULER_NAME, Pod
from moorage.kube.background import Background
from moorage.kube.client import Client
from moorage.kube.informer import Informer
from moorage.kube.lease import Elector
from moorage.kube.together import together
from moorage.ledger.book import Ledger
from moorage.placement.cycle import Cycle
from moorage.placement.engine import Engine
from moorage.placement.nodes import node_host
from moorage.placement.pods import pod_claim
from moorage.placement.quotas import Quotas
from moorage.placement.scene import Surroundings
from moorage.placement.storage import Storage
from moorage.runtime.census import Census
from moorage.runtime.job import Job, Rule, reading
from moorage.runtime.settings import LeaderSettings, Settings
from moorage.runtime.unbound import unbound_pods

T = TypeVar("T", bound=Object)

LEASE_NAME = "moorage-controller"
STORAGE_KINDS: tuple[Kind[Any], ...] = (
    storage.VOLUME_CLAIMS,
    storage.VOLUMES,
    storage.STORAGE_CLASSES,
    storage.CSI_NODES,
    storage.CSI_DRIVERS,
    storage.STORAGE_CAPACITIES,
)
RULES = (
    *reading(NODES, NAMESPACES, PODS, *STORAGE_KINDS),
    Rule("", ("events",), ("create",)),
    Rule("coordination.k8s.io", ("leases",), ("create",), own_namespace=True),
    Rule("coordination.k8s.io", ("leases",), ("get", "update"), (LEASE_NAME,), own_namespace=True),
)


class Runtime:
    def __init__(self, client: Client, settings: Settings, clock: Callable[[], float] = time.time) -> None:
        self.client, self.settings, self.clock = client, settings, clock
        self.leader = settings.section("leader", LeaderSettings)
        identity = f"{socket.gethostname()}_{os.getpid()}_{secrets.token_hex(4)}"
        self.elector = Elector(client, SYSTEM_NAMESPACE, LEASE_NAME, identity, self.leader.lease_seconds)
        self.background = Background(client)
        self.metrics = CollectorRegistry()
        self.card_metrics: Callable[[Runtime], Iterable[str]] = lambda _: ()
        """Lines for each card and container, which a scrape can leave out."""
        self.epoch = secrets.token_hex(8)
        """Names this process's one term as the leader. Fenced writes carry it as the annotation EPOCH."""
        self.leading = False
        """Whether the jobs lead here. Until then their routes are passed on to the replica that leads."""
        self.informers: dict[Kind[Any], Informer[Any]] = {}
        self.jobs: list[Job] = []
        """Those that are switched on in this process."""
        self.scheduler_names = settings.sections.get("scheduling", {}).get("schedulerNames") or [
            SCHEDULER_NAME
        ]

        self.nodes, self.pods = self.informer(NODES), self.informer(PODS)
        self.ledger = Ledger(clock())
        self.engine = Engine(Surroundings(storage=Storage(*(self.informer(k).items for k in STORAGE_KINDS))))
        self.engine.around.quotas = Quotas(self.pods.items)
        self.cycle = Cycle(self.ledger, self.engine)
        self.nodes.subscribe(self._on_node)
        self.pods.subscribe(self._on_pod)
        self.informer(NAMESPACES).subscribe(self._on_namespace)
        self.unbound, self.census = unbound_pods(self.pods, self.scheduler_names), Census(self.ledger)

    def informer(self, kind: Kind[T], **options: Any) -> Informer[T]:
        """The one informer of a kind. Ask for it before `load`; the first caller's options hold."""
        if kind not in self.informers:
            self.informers[kind] = Informer(self.client, kind, **options)
        return self.informers[kind]

    async def load(self) -> None:
        """List everything once. Pods come last, so that what they refer to is already known."""
        await together(informer.load() for informer in self.informers.values() if informer is not self.pods)
        await self.pods.load()

    async def wait_for_lease(self) -> None:
        """Return once the lease will outlast a write that is sent now."""
        await self.elector.wait_until_held(self.leader.write_seconds)

    async def write_in_time(self, method: str, path: str, body: object) -> bytes:
        """After `wait_for_lease`: a write that lands while the lease holds, or not at all."""
        seconds = self.leader.write_seconds
        # A wait for Retry-After could outlast the lease.
        return await self.client.send_once(method, f"{path}?timeout={seconds:.2f}s", body, seconds + 1)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if new and not new.virtual:
            self.ledger.put_host(node_host(new))
        elif old and not old.virtual:
            self.ledger.remove_host(old.key)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        # A terminating pod still runs on its card, so only the end of the pod frees it.
        if new and new.spec.node_name and not new.ended and not self._is_virtual(new.spec.node_name):
            self.ledger.put(pod_claim(new, self.ledger.claim(new.metadata.uid)))
        elif (pod := new or old) and (new is None or new.ended):
            self.ledger.release(pod.metadata.uid)

    def _is_virtual(self, name: str) -> bool:
        node = self.nodes.get(name)
        return node is not None and node.virtual

    def _on_namespace(self, old: Object | None, new: Object | None) -> None:
        around = self.engine.around
        if new:
            around.namespace_labels[new.key] = new.metadata.labels
        elif old:
            del around.namespace_labels[old.key]
        if new and (old is None or old.metadata.labels != new.metadata.labels):
            around.columns.clear()
