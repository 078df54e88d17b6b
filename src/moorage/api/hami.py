"""HAMi's resource names and annotation formats, which Moorage reads and writes unchanged."""

import re
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec

from moorage.errors import InputError, quoted

GPU = "nvidia.com/gpu"
GPU_MEMORY = "nvidia.com/gpumem"
GPU_MEMORY_PERCENT = "nvidia.com/gpumem-percentage"
GPU_CORES = "nvidia.com/gpucores"
GPU_PRIORITY = "nvidia.com/priority"
RESOURCES = frozenset({GPU, GPU_MEMORY, GPU_MEMORY_PERCENT, GPU_CORES, GPU_PRIORITY})

USE_MODELS = "nvidia.com/use-gputype"
AVOID_MODELS = "nvidia.com/nouse-gputype"
USE_CARDS = "nvidia.com/use-gpuuuid"
AVOID_CARDS = "nvidia.com/nouse-gpuuuid"
NUMA_BIND = "nvidia.com/numa-bind"
MODES = "nvidia.com/vgpu-mode"
NODE_POLICY = "hami.io/node-scheduler-policy"
CARD_POLICY = "hami.io/gpu-scheduler-policy"
CARD_WEIGHTS = "hami.io/device-scoring-weights"

REGISTRATION = "hami.io/node-nvidia-register"
LINK_SCORES = "hami.io/node-nvidia-score"
CARD_CORDON = "hami.io/device-cordon"

ASSIGNED_NODE = "hami.io/vgpu-node"
ASSIGNED_TIME = "hami.io/vgpu-time"
ALLOCATED = "hami.io/vgpu-devices-allocated"
TO_ALLOCATE = "hami.io/vgpu-devices-to-allocate"
BIND_TIME = "hami.io/bind-time"
BIND_PHASE = "hami.io/bind-phase"

INT32_MAX = 2**31 - 1
MAX_CARDS_PER_NODE = 64

_Amount = Annotated[int, msgspec.Meta(ge=0, le=INT32_MAX)]
_NUMBER = re.compile(r"\+?\d{1,10}", re.ASCII)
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


class _LinkRow(msgspec.Struct):
    uuid: str
    score: dict[str, int] | None = None


class Grant(NamedTuple):
    """What one container gets of one card."""

    card: str
    memory_mib: int
    cores: int


Allocation = tuple[tuple[Grant, ...], ...]
"""One entry per container, init containers first."""


def comma_list(text: str) -> tuple[str, ...]:
    return tuple(item for part in text.split(",") if (item := part.strip()))


def decode_registration(text: str) -> tuple[RegisteredCard, ...]:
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
            if not _CARD_ID.fullmatch(card.id):
                raise ValueError(f"{quoted(card.id)} is not a card id")
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InputError(f"{REGISTRATION} cannot be read: {error}") from error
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


def decode_allocation(text: str) -> Allocation:
    entries = text.split(";")
    if not entries[-1]:
        entries.pop()
    try:
        return tuple(
            tuple(_grant(device) for device in entry.split(":") if device not in ("", ",,0,0"))
            for entry in entries
        )
    except ValueError as error:
        raise InputError(f"{ALLOCATED} cannot be read: {error}") from error


def _grant(device: str) -> Grant:
    fields = device.split(",")
    if len(fields) < 4 or not fields[0]:
        raise ValueError(f"{quoted(device)} is not id,type,MiB,cores")
    return Grant(fields[0], _number(fields[2]), _number(fields[3]))


def encode_allocation(allocation: Allocation) -> str:
    """Position is the only link to a container, so a container with no card still gets its entry."""
    return "".join(
        "".join(f"{grant.card},NVIDIA,{grant.memory_mib},{grant.cores}:" for grant in entry) + ";"
        for entry in allocation
    )
