"""The interface of a cloud.

A provider translates, and keeps no record. The controller never asks twice under one name, so `create` need
not be idempotent; it must only put the name where `instances` finds it again, and must never retry by itself.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import msgspec

from moorage.api.v1alpha1.pools import Egress, Scope, Tier
from moorage.api.v1alpha1.routing import WITHOUT
from moorage.burst.catalog import CPU, Price
from moorage.burst.identity import Installation
from moorage.burst.workload import Port, Workload
from moorage.errors import InputError, MoorageError
from moorage.runtime.settings import Section

S = TypeVar("S", bound=Section)


class Fault(StrEnum):
    """Each class but UNKNOWN is a promise that the call made nothing."""

    AUTH = "Auth"
    BILLING = "Billing"
    NO_CAPACITY = "NoCapacity"
    QUOTA = "Quota"
    UNSUPPORTED_ACCELERATOR = "UnsupportedAccelerator"
    IMAGE_PULL = "ImagePull"
    INVALID_REQUEST = "InvalidRequest"
    THROTTLED = "Throttled"
    UNAVAILABLE = "Unavailable"
    """The request for the instance was never sent."""
    DENIED = "Denied"
    """This offer is refused to this pod, for now."""
    REJECTED = "Rejected"
    """This offer is refused to this pod, for a reason that is not recognised."""
    UNEXPLAINED = "Unexplained"
    """Refused in words that could mean a shortage as well as a bad request. It is tried again later."""
    UNKNOWN = "Unknown"


class CloudError(MoorageError):
    """With `unsettled`, the cause is known but an instance may exist all the same.

    An unsettled NO_CAPACITY promises that the instance was seen still waiting for a machine.
    """

    def __init__(self, fault: Fault, message: str, *, retry_seconds: float = 0, unsettled: bool = False):
        super().__init__(message)
        self.fault, self.retry_seconds = fault, retry_seconds
        self.unsettled = unsettled or fault is Fault.UNKNOWN


class State(StrEnum):
    QUEUED = "Queued"
    PENDING = "Pending"
    RUNNING = "Running"
    FAILED = "Failed"
    ENDED = "Ended"
    """Its work is over, but it costs until it is deleted."""
    GONE = "Gone"


@dataclass(frozen=True)
class Instance:
    id: str
    name: str
    state: State
    region: str = ""
    hourly_usd: float = 0
    """0 where the provider does not say."""
    endpoint: str = ""
    exit_code: int | None = None
    fault: Fault | None = None
    message: str = ""
    public_ports: Mapping[int, str] = field(default_factory=dict)
    """HOST:PORT by the container's port, where the provider maps them."""
    pending_at: float = math.inf
    """For a provider that has to look: the last time at which it saw that nothing had started."""
    may_have_run: bool = False
    """For one that is gone with no exit code: whether its command may have run unseen."""
    may_have_started: bool = False
    """For one that is Pending only until its output has been read. No start deadline applies to it."""

    @property
    def is_over(self) -> bool:
        return self.state in (State.FAILED, State.ENDED, State.GONE)


class Listing(NamedTuple):
    instances: Sequence[Instance]
    unlisted: frozenset[str] = frozenset()
    """Regions whose listing failed, and of which nothing is therefore known."""


@dataclass(frozen=True)
class Order:
    name: str
    offer: Scope
    hourly_usd: float
    workload: Workload
    seconds: float
    """After this long no request for the instance may be sent any more."""
    egress: Egress = field(default_factory=Egress)


@dataclass(frozen=True)
class Capabilities:
    tiers: tuple[Tier, ...] = (Tier.ON_DEMAND,)
    egress_policy: bool = False
    logs: bool = False
    exec: bool = False
    connect: bool = False
    poll_seconds: float = 15
    create_seconds: float = 90
    volumes: bool = False
    mounts_whole_source: bool = False
    """Whether a pod reaches all of a claim's storage, whatever folder the pool maps the claim to."""
    lists_gone_seconds: float = 0
    """For how long `instances` goes on showing one that is gone, and so proves that none was made."""


@dataclass(frozen=True)
class Setup:
    installation: Installation
    environ: Mapping[str, str] = field(repr=False)
    options: Mapping[str, Any] = field(default_factory=dict)

    def read(self, shape: type[S]) -> S:
        try:
            return msgspec.convert(self.options, shape, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"its settings are wrong: {error}") from error


class Process(Protocol):
    """A command that `exec` has started."""

    def stdout(self) -> AsyncIterator[bytes]: ...
    def stderr(self) -> AsyncIterator[bytes]: ...
    async def write(self, data: bytes) -> None:
        """Empty data closes stdin."""

    async def wait(self) -> int: ...


class Doubts:
    """What `moorage burst check` finds out about a provider, beyond whether a job works there.

    Each method gives answers by question.
    """

    ports: tuple[Port, ...] = ()
    """To publish on the check's instance."""

    async def before(self, order: Order) -> Mapping[str, str]:
        return {}

    async def during(self, instance: Instance) -> Mapping[str, str]:
        """At each poll, until the job has ended."""
        return {}

    async def after(self, instance: Instance) -> Mapping[str, str]:
        return {}


class Provider(ABC):
    """The constructor raises InputError if a key or an SDK is missing. Calls raise CloudError."""

    capabilities: ClassVar[Capabilities]

    def __init__(self, setup: Setup) -> None:
        self.installation = setup.installation

    @abstractmethod
    def regions(self, declared: Sequence[str]) -> list[str]:
        """The candidates for a pool's regions, in order. "" leaves the choice to the provider."""

    @abstractmethod
    async def create(self, order: Order) -> Instance: ...

    @abstractmethod
    async def instances(self, regions: Collection[str]) -> Listing:
        """Every instance of this installation, and no other."""

    @abstractmethod
    async def get(self, instance_id: str, region: str) -> Instance | None: ...

    @abstractmethod
    async def delete(self, instance_id: str, region: str) -> bool:
        """Returns whether the provider knew the instance."""

    async def prices(self, catalog: Sequence[Price]) -> Sequence[Price]:
        """The catalog, brought up to date if the provider publishes one."""
        return catalog

    def quote(self, price: Price, region: str, workload: Workload, catalog: Sequence[Price]) -> float:
        """USD per hour for the whole instance."""
        units = workload.vcpus if price.accelerator_type == CPU else workload.gpus
        return price.hourly_usd * (1 if price.gpu_count else max(units, 1))

    def objection(self, workload: Workload) -> str:
        """What this provider cannot honour, if anything.

        It is asked when offers are ranked, and again once the workload has its variables and files.
        """
        if workload.readiness:
            return f"it runs no readinessProbe. If the pod can do without, annotate it {WITHOUT}."
        return ""

    def pause_seconds(self) -> float:
        """How long until the provider's rate limits allow a create."""
        return 0

    def logs(
        self, instance_id: str, *, tail: int | None, follow: bool, last: bool = False
    ) -> AsyncGenerator[bytes, None]:
        """Whole lines. `last` marks the read before the instance is deleted, which cannot be repeated."""
        raise NotImplementedError

    async def exec(self, instance_id: str, command: Sequence[str], *, tty: bool) -> Process:
        raise NotImplementedError

    async def connect(self, instance_id: str, port: int, *, public: bool) -> tuple[str, str]:
        """A URL for the port, and the token that it needs, if any."""
        raise NotImplementedError

    def doubts(self) -> Doubts:
        return Doubts()

    async def tidy(self) -> None:  # noqa: B027
        """Remove what was made beside instances and is no longer used. It follows a listing."""

    async def close(self) -> None:  # noqa: B027
        pass
