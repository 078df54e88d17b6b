"""One process's view of the cluster: shared informers, and the ledger that nodes and pods feed."""

import asyncio
import os
import secrets
import socket
from functools import partial
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry

from moorage import clock
from moorage.api.k8s import storage
from moorage.api.k8s.nodes import NAMESPACES, NODES
from moorage.api.k8s.pods import PODS, SCHEDULER_NAME, Pod
from moorage.api.meta import SYSTEM_NAMESPACE, Kind, Object
from moorage.api.operators.gangs import gang_key
from moorage.backoff import Backoff
from moorage.kube.cache import Unreadable
from moorage.kube.client import Client
from moorage.kube.event_recorder import EventRecorder
from moorage.kube.evictor import Evictor
from moorage.kube.informer import Informer
from moorage.kube.leader_writer import LeaderWriter
from moorage.kube.lease import Elector
from moorage.kube.retries import retry
from moorage.kube.together import together
from moorage.ledger.ledger import Ledger
from moorage.placement.cycle.cycle import Cycle
from moorage.placement.engine.engine import Engine
from moorage.placement.framework.cycle_state import Listers
from moorage.placement.listers.disruptions import Disruptions
from moorage.placement.listers.quotas import Quotas
from moorage.placement.listers.storage import Storage
from moorage.runtime.audience import Audience
from moorage.runtime.card_statistics import CardStatistics
from moorage.runtime.component import Component, Rule, reading
from moorage.runtime.device_state import DEVICE_KINDS, DeviceState
from moorage.runtime.failures import FailureReporter
from moorage.runtime.ledger_feed import LedgerFeed
from moorage.runtime.pacing import Background
from moorage.runtime.settings import LeaderSettings, Settings
from moorage.runtime.unbound import unbound_pods

T = TypeVar("T", bound=Object)

LEASE_NAME = "moorage-controller"
_TICK_SECONDS = 1
_LIST_BACKOFF = Backoff(0.1, 3)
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
    *dict.fromkeys(reading(*DEVICE_KINDS)),
    Rule("", ("events",), ("create",)),
    Rule("coordination.k8s.io", ("leases",), ("create",), own_namespace=True),
    Rule("coordination.k8s.io", ("leases",), ("get", "update"), (LEASE_NAME,), own_namespace=True),
)


class Runtime:
    def __init__(self, client: Client, settings: Settings) -> None:
        self.settings = settings
        self.leader = settings.section("leader", LeaderSettings)
        identity = f"{socket.gethostname()}_{os.getpid()}_{secrets.token_hex(4)}"
        self.elector = Elector(client, SYSTEM_NAMESPACE, LEASE_NAME, identity, self.leader.lease_seconds)
        self.writer = LeaderWriter(client, self.elector, self.leader.write_seconds)
        self.client = Client(self.writer)
        """Writes only while this replica leads, and raises NotLeadingError otherwise."""
        self.unguarded_client = client
        """For what a standby or a command may write too, such as the webhook's certificate."""
        self.recorder = EventRecorder(client)
        self.evictor = Evictor(self.client, self.recorder, self.concealed)
        self.background = Background()
        self.metrics = CollectorRegistry()
        self.epoch = secrets.token_hex(8)
        """Names this process's one term as the leader. Fenced writes carry it as the annotation EPOCH."""
        self.leading = False
        """Whether the components lead here.

        Until then their routes are passed on to the replica that leads.
        """
        self.informers: dict[Kind[Any], Informer[Any]] = {}
        self.failures = FailureReporter(self.informers, self.recorder, self.metrics)
        self.components: list[Component] = []
        """Those that are switched on in this process."""
        self.scheduler_names = settings.sections.get("scheduling", {}).get("schedulerNames") or [
            SCHEDULER_NAME
        ]

        self.gangs_from_owners = settings.sections.get("scheduling", {}).get("gangsFromOwners") is True

        self.nodes = self.informer(NODES)
        self.pods = self.informer(PODS)
        self.ledger = Ledger(clock.now())
        self.engine = Engine(Listers(storage=self._storage()))
        self.engine.listers.quotas = Quotas(self.pods.items)
        self.engine.listers.disruptions = Disruptions(self.pods.items)
        self.cycle = Cycle(self.ledger, self.engine)
        self.devices = DeviceState(self.informer, self.pods, self.ledger, self.engine.listers)
        self.feed = LedgerFeed(
            self.ledger, self.nodes, self.pods, self.devices, self.scheduler_names, self.gangs_from_owners
        )
        self.informer(NAMESPACES).subscribe(self._on_namespace)
        self.unbound = unbound_pods(self.pods, self.scheduler_names)
        self.card_statistics = CardStatistics(self.ledger)

    def informer(self, kind: Kind[T], **options: Any) -> Informer[T]:
        """The one informer of a kind. Ask for it before `load`, and give its options only the first time.

        To watch the same objects under another selector, define another Kind, with a struct of its own.
        """
        assert not (options and kind in self.informers), f"{kind.name} has an informer already"
        if kind not in self.informers:
            self.informers[kind] = Informer(self.client, kind, **options)
            self.informers[kind].unreadable_listeners.append(partial(self._on_unreadable, kind))
        return self.informers[kind]

    def gang_of(self, pod: Pod) -> str:
        """The key of the pod's gang, or "" if it is in none."""
        return gang_key(pod, from_owners=self.gangs_from_owners)

    def concealed(self, pod: Pod, message: str) -> str:
        """A message that is to be stored in the pod's namespace, without other teams' names."""
        return Audience.of_namespace(self, pod.metadata.namespace).conceal(message)

    async def load(self, tries: int = 1) -> None:
        """List everything once. Pods come last, so that what they refer to is already known."""
        others = (informer for informer in self.informers.values() if informer is not self.pods)
        await together(retry(informer.load, _LIST_BACKOFF, tries=tries) for informer in others)
        await retry(self.pods.load, _LIST_BACKOFF, tries=tries)
        self.advance_ledger()

    def advance_ledger(self) -> None:
        """Bring the ledger's time up to date, before a decision. A query leaves that to `keep_time`."""
        now = clock.now()
        if now < self.ledger.now - clock.LARGEST_DRIFT_SECONDS:
            self.ledger.rewind(now)
        else:
            self.ledger.advance(now)

    async def keep_time(self) -> None:
        while True:
            self.advance_ledger()
            self.devices.feed.advance(self.ledger.now)
            await asyncio.sleep(_TICK_SECONDS)

    async def wait_for_lease(self) -> None:
        """Return once the lease will outlast a write that is sent now."""
        await self.elector.wait_until_held(self.leader.write_seconds)

    def _storage(self) -> Storage:
        lister = Storage(
            claims=self.informer(storage.VOLUME_CLAIMS).items,
            volumes=self.informer(storage.VOLUMES).items,
            classes=self.informer(storage.STORAGE_CLASSES).items,
            csi_nodes=self.informer(storage.CSI_NODES).items,
            drivers=self.informer(storage.CSI_DRIVERS).items,
        )
        self.informer(storage.VOLUMES).subscribe(lister.index.on_volume)
        self.informer(storage.STORAGE_CAPACITIES).subscribe(lister.index.on_capacity)
        return lister

    def _on_unreadable(self, kind: Kind[Any], unreadable: Unreadable) -> None:
        if self.elector.holds():
            self.failures.on_unreadable(kind, unreadable)

    def _on_namespace(self, old: Object | None, new: Object | None) -> None:
        listers = self.engine.listers
        if new:
            listers.namespace_labels[new.key] = new.metadata.labels
        elif old:
            del listers.namespace_labels[old.key]
        if new and (old is None or old.metadata.labels != new.metadata.labels):
            listers.pod_counts.clear()
