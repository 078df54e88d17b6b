"""HAMi's resource names and annotation formats, which Moorage reads and writes unchanged."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Annotated, NamedTuple

import msgspec

from moorage.api import quantity
from moorage.api.hami import mig
from moorage.api.hami.vendors import BY_RESOURCE, NVIDIA, Vendor
from moorage.api.meta import moment
from moorage.errors import InputError, quoted

GPU = NVIDIA.count
GPU_MEMORY = NVIDIA.memory
GPU_MEMORY_PERCENT = NVIDIA.memory_percent
GPU_CORES = NVIDIA.cores
GPU_PRIORITY = NVIDIA.priority
RESOURCES = frozenset(BY_RESOURCE)
"""Every vendor's."""

USE_MODELS = "nvidia.com/use-gputype"
AVOID_MODELS = "nvidia.com/nouse-gputype"
USE_CARDS = "nvidia.com/use-gpuuuid"
AVOID_CARDS = "nvidia.com/nouse-gpuuuid"
NUMA_BIND = "nvidia.com/numa-bind"
MODES = "nvidia.com/vgpu-mode"
NODE_POLICY = "hami.io/node-scheduler-policy"
CARD_POLICY = "hami.io/gpu-scheduler-policy"
CARD_WEIGHTS = "hami.io/device-scoring-weights"

REGISTRATION = NVIDIA.registration
LINK_SCORES = "hami.io/node-nvidia-score"
CARD_CORDON = "hami.io/device-cordon"
LOCK = "hami.io/mutex.lock"
WEBHOOK_LABEL = "hami.io/webhook"

ASSIGNED_NODE = "hami.io/vgpu-node"
ASSIGNED_TIME = "hami.io/vgpu-time"
ALLOCATED = NVIDIA.allocated
TO_ALLOCATE = NVIDIA.to_allocate
BIND_TIME = "hami.io/bind-time"
BIND_PHASE = "hami.io/bind-phase"

INT32_MAX = 2**31 - 1
MAX_CARDS_PER_NODE = 64

_Amount = Annotated[int, msgspec.Meta(ge=0, le=INT32_MAX)]
_NUMBER = re.compile(r"\+?\d{1,10}", re.ASCII)
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")
# An id is written into the allocation grammar, so it cannot hold that grammar's separators.
_CARD_ID = re.compile(r"[^,:;\s]{1,128}")


class RegisteredCard(msgspec.Struct, frozen=True, omit_defaults=True):
    """One card of a node's registration. Zero values are omitted on the wire, so no `health` is unhealthy."""

    id: str
    index: _Amount = 0
    count: _Amount = 0
    devmem: _Amount = 0
    devcore: _Amount = 0
    type: str = ""
    numa: int = 0
    mode: str = ""
    health: bool = False
    profiles: Annotated[tuple[mig.Profile, ...], msgspec.Meta(max_length=64)] | None = msgspec.field(
        name="migProfiles", default=None
    )
    agent: str = msgspec.field(name="moorageAgent", default="")
    """The state of Moorage's agent, if that wrote the registration. HAMi ignores the field."""
    handover: str = msgspec.field(name="moorageHandover", default="")
    """How that agent gives cards to a container: an `AgentHandover`. Empty if it needs the injected env."""

    @property
    def most_cores(self) -> int:
        """A profile's cores are rounded up, so a full MIG card holds a few more than `devcore`."""
        slices = [-(-p.cores // p.slice_count) for p in self.profiles or () if p.slice_count]
        places = [max(p.slice_count, len(p.placements)) for p in self.profiles or ()]
        return max(self.devcore, max(slices, default=0) * max(places, default=0))


class _LinkRow(msgspec.Struct):
    uuid: str
    score: dict[str, int] | None = None


class Grant(NamedTuple):
    """What one container gets of one card."""

    card: str
    memory_mib: int
    cores: int
    instance: tuple[str, mig.Span] | None = None
    """On a card in dynamic MIG mode, the profile and where it lies."""


class Lock(NamedTuple):
    """A node's lock. The legacy form has the time alone."""

    since: float
    holder: str = ""
    """`namespace/name` of the pod."""


Allocation = tuple[tuple[Grant, ...], ...]
"""One entry per container, init containers first."""


def is_card_id(text: str) -> bool:
    return bool(_CARD_ID.fullmatch(text))


def comma_list(text: str) -> tuple[str, ...]:
    return tuple(item for part in text.split(",") if (item := part.strip()))


def leftover_resources(allocatable: Mapping[str, str], vendor: Vendor) -> list[str]:
    """The kubelet overlooks a request for memory or cores only while the node lacks the key altogether."""
    return [name for name in vendor.resources[1:] if not quantity.amount(name, allocatable.get(name, "1"))]


def decode_registration(text: str, vendor: Vendor = NVIDIA) -> tuple[RegisteredCard, ...]:
    """The cards of a JSON or legacy CSV registration, by index."""
    try:
        if text.lstrip().startswith("["):
            cards = msgspec.json.decode(text, type=list[RegisteredCard])
        elif ":" in text:
            cards = [_csv_card(row) for row in text.strip().split(":") if row]
        else:
            raise ValueError("it is neither a JSON list nor CSV rows that end in a colon")
        if len(cards) > MAX_CARDS_PER_NODE:
            raise ValueError(f"it lists {len(cards)} cards, and the limit is {MAX_CARDS_PER_NODE}")
        if len({card.id for card in cards}) < len(cards):
            raise ValueError("it lists a card twice")
        for card in cards:
            if not is_card_id(card.id):
                raise ValueError(f"{quoted(card.id)} is not a card id")
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InputError(f"{vendor.registration} cannot be read: {error}") from error
    return tuple(sorted(cards, key=lambda card: card.index))


def encode_registration(cards: Sequence[RegisteredCard]) -> str:
    return msgspec.json.encode(cards).decode()


def _csv_card(row: str) -> RegisteredCard:
    fields = row.split(",")
    if len(fields) not in (7, 9):
        raise ValueError(f"the row {quoted(row)} has {len(fields)} fields, not 7 or 9")
    card, count, memory, cores, model, numa, health, index, mode = (*fields, "0", "hami-core")[:9]
    if health.lower() not in ("true", "t", "1", "false", "f", "0"):
        raise ValueError(f"the health {quoted(health)} is neither true nor false")
    return RegisteredCard(
        id=card,
        index=_number(index),
        count=_number(count),
        devmem=_number(memory),
        devcore=_number(cores),
        type=model,
        numa=-1 if numa == "-1" else _number(numa),
        mode=mode,
        health=health.lower() in ("true", "t", "1"),
    )


def _number(text: str) -> int:
    if not _NUMBER.fullmatch(text) or int(text) > INT32_MAX:
        raise ValueError(f"{quoted(text)} is not a number from 0 to {INT32_MAX}")
    return int(text)


def decode_links(text: str) -> dict[str, dict[str, int]]:
    """How well each pair of cards is connected; higher is better, and a missing pair is 0."""
    try:
        return {row.uuid: row.score or {} for row in msgspec.json.decode(text, type=list[_LinkRow])}
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InputError(f"{LINK_SCORES} cannot be read: {error}") from error


def encode_links(links: Mapping[str, dict[str, int]]) -> str:
    return msgspec.json.encode([_LinkRow(card, scores) for card, scores in links.items()]).decode()


def decode_allocation(text: str, vendor: Vendor = NVIDIA) -> Allocation:
    entries = text.split(";")
    if not entries[-1]:
        entries.pop()
    try:
        return tuple(
            tuple(_grant(device) for device in entry.split(":") if device not in ("", ",,0,0"))
            for entry in entries
        )
    except ValueError as error:
        raise InputError(f"{vendor.allocated} cannot be read: {error}") from error


def _grant(device: str) -> Grant:
    fields = device.split(",")
    if len(fields) < 4 or not fields[0]:
        raise ValueError(f"{quoted(device)} is not id,type,MiB,cores")
    return Grant(fields[0], _number(fields[2]), _number(fields[3]))


def encode_allocation(allocation: Allocation, vendor: Vendor = NVIDIA) -> str:
    """Position is the only link to a container, so a container with no card still gets its entry."""
    return "".join(
        "".join(f"{grant.card},{vendor.word},{grant.memory_mib},{grant.cores}:" for grant in entry) + ";"
        for entry in allocation
    )


def with_instances(allocation: Allocation, record: str) -> Allocation:
    """`allocation` with its MIG record. A container's entry is recorded whole or not at all."""
    instances = mig.decode_instances(record)
    entries = [list(entry) for entry in allocation]
    for (position, place), found in instances.items():
        entry = entries[position] if position < len(entries) else []
        whole = all((position, other) in instances for other in range(len(entry)))
        if not whole or place >= len(entry) or entry[place].card != found.card:
            raise InputError(f"{mig.ALLOCATIONS} does not match {ALLOCATED}")
        entry[place] = entry[place]._replace(instance=(found.profile, found.placement))
    return tuple(map(tuple, entries))


def instances_in(allocation: Allocation) -> list[mig.MigInstance]:
    return [
        mig.MigInstance(position, place, grant.card, *grant.instance)
        for position, entry in enumerate(allocation)
        for place, grant in enumerate(entry)
        if grant.instance
    ]


def decode_lock(text: str) -> Lock:
    stamp, *holder = text.split(",")
    try:
        since = datetime.fromisoformat(stamp)
        if since.tzinfo is None or len(holder) not in (0, 2) or not all(map(_NAME.fullmatch, holder)):
            raise ValueError
        return Lock(since.timestamp(), "/".join(holder))
    except (ValueError, OverflowError):
        raise InputError(f"{LOCK} cannot be read: {quoted(text)} is not time,namespace,pod") from None


def lock_holder(node_annotations: Mapping[str, str]) -> str:
    """`namespace/name`, or empty. The scheduler replaces a lock that cannot be read."""
    with contextlib.suppress(InputError, KeyError):
        return decode_lock(node_annotations[LOCK]).holder
    return ""


def encode_lock(lock: Lock) -> str:
    return f"{moment(lock.since):%Y-%m-%dT%H:%M:%SZ},{lock.holder.replace('/', ',')}"
