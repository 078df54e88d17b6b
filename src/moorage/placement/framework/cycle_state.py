"""What the steps of a pipeline are given."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from moorage.api.v1alpha1.defrag import Goal
from moorage.ledger.amounts import Amounts
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import LedgerView
from moorage.placement.listers.devices import Devices
from moorage.placement.listers.disruptions import Disruptions
from moorage.placement.listers.quotas import Quotas
from moorage.placement.listers.storage import Storage, VolumeNeeds
from moorage.placement.model.columns import Columns, Counts, Mask
from moorage.placement.model.pod_counts import PodCounts, Value
from moorage.placement.model.requests import Request
from moorage.placement.model.reserved_room import NOTHING_RESERVED, ReservedRoom
from moorage.placement.model.topology import Levels
from moorage.placement.packing.packer import Packer, Ranking


@dataclass
class Listers:
    """What placement reads besides the ledger."""

    packer: Packer = field(default_factory=Packer)
    columns: Columns = field(default_factory=Columns)
    storage: Storage = field(default_factory=Storage)
    devices: Devices = field(default_factory=Devices)
    quotas: Quotas = field(default_factory=Quotas)
    disruptions: Disruptions = field(default_factory=Disruptions)
    movers: dict[str, Goal] = field(default_factory=dict)
    """The controllers whose pods are being moved by a defragmentation, by UID."""
    namespace_labels: dict[str, dict[str, str]] = field(default_factory=dict)
    avoided_nodes: frozenset[str] = frozenset()
    """Hosts that maintenance is at work on, or will drain next."""
    gang_size: Callable[[str], int] = field(default=lambda _: 0)
    """The minimum of a gang, by its key."""
    topologies: Sequence[Levels] = ((),)
    """In the order in which a label is looked for. The first is the default, and may be empty."""
    pod_counts: PodCounts = field(init=False)

    def __post_init__(self) -> None:
        self.pod_counts = PodCounts(self.namespace_labels)

    @property
    def default_topology(self) -> Levels:
        return self.topologies[0]


class CycleState:
    """One request against one state of the fleet."""

    __slots__ = (
        "_ranking",
        "_volumes",
        "device_tries",
        "generations",
        "listers",
        "request",
        "reserved",
        "subject",
        "view",
        "window",
    )

    def __init__(
        self,
        view: LedgerView,
        request: Request,
        listers: Listers,
        subject: object = None,
        reserved: ReservedRoom = NOTHING_RESERVED,
    ) -> None:
        self.view, self.request, self.listers = view, request, listers
        self.subject = subject
        """What the steps of one domain need besides the request, such as a VM's flavor."""
        self.generations = view.generations
        self.window = request.window(view.now)
        self.reserved = reserved.against(self.window)
        self.device_tries = 0
        """How many devices the allocator has tried for this request, on all hosts together."""
        self._ranking: Ranking | None = None
        self._volumes: VolumeNeeds | None = None

    @property
    def ranking(self) -> Ranking:
        if self._ranking is None:
            self._ranking = self.listers.packer.rank(self.view, self.generations, self.request)
        return self._ranking

    @property
    def volumes(self) -> VolumeNeeds:
        if self._volumes is None:
            self._volumes = self.listers.storage.needs(self.request)
        return self._volumes

    def used(self, host_state: HostState) -> Amounts:
        """Exactly what this request has to fit beside."""
        request = self.request
        used = host_state.in_the_way(
            self.view.now,
            self.window,
            running=request.running,
            evictable=request.evictable,
            parent=request.parent,
        )
        return used if self.reserved is NOTHING_RESERVED else self.reserved.beside(host_state, used)

    def everywhere(self, allowed: bool) -> Mask:
        return np.full(len(self.generations), allowed)

    def hosts_where(self, key: Hashable, test: Callable[[HostState], bool]) -> Mask:
        """A test of the host alone, not of its claims. `key` names the test, for the cache."""
        return self.listers.columns.get(self.view, self.view.host_generations, key, test, np.bool_)

    def count_on_hosts(self, key: Hashable, count: Callable[[HostState], int]) -> Counts:
        return self.listers.columns.get(self.view, self.view.host_generations, key, count, np.int64)

    def count_in_host_states(self, key: Hashable, count: Callable[[HostState], int]) -> Counts:
        """A number that depends on the host's claims."""
        return self.listers.columns.get(self.view, self.generations, key, count, np.int64)

    def sum_over_pods(self, key: Hashable, value: Value, among: Collection[str]) -> Counts:
        """The sum of `value` over each host's claims. In the ledger, only those `among` can count."""
        return self.listers.pod_counts.summed(self.view, self.generations, key, value, among)
