"""The caches that the controller and each gateway keep, indexed by UID and by id.

Each gateway renews one Lease of its own. Each version's queue has a Lease that names its owner and carries
its load, and that is written only on a change, so an idle function costs no writes.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from moorage import clock
from moorage.api.k8s.config_data import CONFIG_MAPS
from moorage.api.meta import GROUP, SYSTEM_NAMESPACE, Object
from moorage.api.v1alpha1.functions import FUNCTIONS, VERSIONS, Function, FunctionVersion
from moorage.api.v1alpha1.instances import INSTANCE, INSTANCE_PODS, RECORDS, InstancePod, InstanceRequest
from moorage.api.v1alpha1.registry_logins import REGISTRY_LOGINS
from moorage.api.v1alpha1.tasks import TASKS
from moorage.functions.decisions.scaling import Load
from moorage.functions.mode import MODE_MAP, Mode, mode_of
from moorage.kube.cache import Cache
from moorage.kube.client import Client
from moorage.kube.informer import Informer
from moorage.kube.lease import LEASES, Lease

T = TypeVar("T", bound=Object)
S = TypeVar("S", bound=msgspec.Struct)

GATEWAY = f"{GROUP}/gateway"
"""Label on the Leases, and the annotation that holds their JSON."""
REPLICA, QUEUE = "gateway-", "queue-"


class GatewayReplica(msgspec.Struct, omit_defaults=True):
    url: str = ""
    token: str = ""
    leaving: bool = False
    carried: dict[str, int] = {}
    """Calls that it still runs, by record UID, for queues that it no longer owns."""


class Index(Generic[T]):
    def __init__(self, cache: Cache[T], group: Callable[[T], str]) -> None:
        self._groups: dict[str, dict[str, T]] = {}
        self._group = group
        cache.subscribe(self._changed)

    def all(self, group: str) -> list[T]:
        return list(self._groups.get(group, {}).values())

    def one(self, group: str) -> T | None:
        return next(iter(self._groups.get(group, {}).values()), None)

    def _changed(self, old: T | None, new: T | None) -> None:
        if old:
            members = self._groups[group := self._group(old)]
            del members[old.key]
            if not members:
                del self._groups[group]
        if new:
            self._groups.setdefault(self._group(new), {})[new.key] = new


def note(lease: Lease, shape: type[S]) -> S | None:
    try:
        return msgspec.json.decode(lease.metadata.annotations.get(GATEWAY, ""), type=shape)
    except msgspec.DecodeError:
        return None


class FunctionsState:
    def __init__(self, client: Client, pods: Cache[InstancePod] | None = None) -> None:
        """`pods` is for a process that follows every pod already."""
        self.functions, self.versions = Informer(client, FUNCTIONS), Informer(client, VERSIONS)
        self.records, self.tasks = Informer(client, RECORDS), Informer(client, TASKS)
        self.leases = Informer(client, LEASES, namespace=SYSTEM_NAMESPACE, params={"labelSelector": GATEWAY})
        named = {"fieldSelector": f"metadata.name={MODE_MAP}"}
        self.modes = Informer(client, CONFIG_MAPS, namespace=SYSTEM_NAMESPACE, params=named)
        self.informers: list[Informer[Any]] = [self.functions, self.versions, self.tasks, self.records]
        self.logins = Informer(client, REGISTRY_LOGINS)
        self.informers += [self.leases, self.modes, self.logins]
        if pods is None:
            self.informers.append(pods := Informer(client, INSTANCE_PODS, params={"labelSelector": INSTANCE}))
        self.pods = pods
        self.function_by_uid = Index(self.functions, lambda item: item.metadata.uid)
        self.version_by_uid = Index(self.versions, lambda item: item.metadata.uid)
        self.task_by_uid = Index(self.tasks, lambda item: item.metadata.uid)
        self.functions_by_id = Index(self.functions, lambda item: item.id)
        self.tasks_by_id = Index(self.tasks, lambda item: item.id)
        self.pods_of = Index(self.pods, lambda pod: pod.instance_key)
        self.logins_in = Index(self.logins, lambda item: item.metadata.namespace)
        self.versions_in = Index(self.versions, lambda item: item.metadata.namespace)
        self._versions_of = Index(self.versions, lambda item: item.spec.function_id)
        self._records_of = Index(self.records, lambda item: item.spec.function_version_id)
        self.replicas: dict[str, GatewayReplica] = {}
        self.heard: dict[str, float] = {}
        self.draining = False
        self.leases.subscribe(self._on_lease)
        self.modes.subscribe(lambda _, new: setattr(self, "draining", mode_of(new) == Mode.DRAINING))

    # Anyone can write another's id into an object, so a reference counts only within its namespace.

    def versions_of(self, function: Function) -> list[FunctionVersion]:
        found = self._versions_of.all(function.id)
        return [version for version in found if version.metadata.namespace == function.metadata.namespace]

    def function_of(self, version: FunctionVersion) -> Function | None:
        found = (
            _beside(version, function) for function in self.functions_by_id.all(version.spec.function_id)
        )
        return min(filter(None, found), key=_first_claim, default=None)

    def records_of(self, version: FunctionVersion) -> list[InstanceRequest]:
        found = self._records_of.all(version.metadata.uid)
        return [record for record in found if record.metadata.namespace == version.metadata.namespace]

    def version_of(self, record: InstanceRequest) -> FunctionVersion | None:
        return _beside(record, self.version_by_uid.one(record.spec.function_version_id))

    def queue_lease(self, version_id: str) -> Lease | None:
        return self.leases.get(f"{SYSTEM_NAMESPACE}/{QUEUE}{version_id}")

    def holder(self, version_id: str) -> str:
        lease = self.queue_lease(version_id)
        return lease.spec.holder_identity if lease else ""

    def alive(self, replica: str) -> bool:
        lease = self.leases.get(f"{SYSTEM_NAMESPACE}/{REPLICA}{replica}")
        return (
            lease is not None and clock.monotonic() < self.heard[replica] + lease.spec.lease_duration_seconds
        )

    def load(self, version_id: str) -> Load | None:
        """None unless a live gateway stands behind the report."""
        lease = self.queue_lease(version_id)
        return note(lease, Load) if lease and self.alive(lease.spec.holder_identity) else None

    def carried(self, record_id: str, but: str = "") -> int:
        others = (name for name, replica in self.replicas.items() if replica.carried and name != but)
        return sum(self.replicas[name].carried.get(record_id, 0) for name in others if self.alive(name))

    def _on_lease(self, old: Lease | None, new: Lease | None) -> None:
        lease = new or old
        if lease and lease.metadata.name.startswith(REPLICA):
            name = lease.metadata.name.removeprefix(REPLICA)
            if new:
                self.replicas[name], self.heard[name] = (
                    note(new, GatewayReplica) or GatewayReplica(),
                    clock.monotonic(),
                )
            else:
                del self.replicas[name], self.heard[name]


def _beside(item: Object, other: T | None) -> T | None:
    return other if other and other.metadata.namespace == item.metadata.namespace else None


def _first_claim(function: Function) -> tuple[bool, str]:
    """Of two with one id, the one whose UID it is comes first."""
    return function.id != function.metadata.uid, function.key
