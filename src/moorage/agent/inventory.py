"""What NVML says of the node's cards. Every call blocks, so callers use a thread."""

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pynvml

from moorage.agent.nvml_calls import NvmlCalls
from moorage.errors import MoorageError

T = TypeVar("T")

_NVLINK_SCORE = 100
_PCIE_SCORES = {
    pynvml.NVML_TOPOLOGY_SYSTEM: 10,
    pynvml.NVML_TOPOLOGY_NODE: 20,
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: 30,
    pynvml.NVML_TOPOLOGY_MULTIPLE: 40,
    pynvml.NVML_TOPOLOGY_SINGLE: 50,
    pynvml.NVML_TOPOLOGY_INTERNAL: 60,
}
_SWITCH = "switch"


class Device(NamedTuple):
    """A whole card, or one MIG instance."""

    id: str
    card: str
    """The id of the card that it is, or is on."""
    model: str
    memory_mib: int
    """0 if it does not tell, as a card that shares the machine's memory."""
    numa: int
    card_index: int
    """As nvidia-smi numbers the cards."""
    minor: int
    """The number of its card's device node."""
    profile: str = ""
    gpu_instance: int = -1
    compute_instance: int = -1


class Inventory(NamedTuple):
    devices: tuple[Device, ...]
    links: dict[str, dict[str, int]]
    empty: frozenset[str] = frozenset()
    """The cards that are in MIG mode, and have no instance at present."""


class Handle(NamedTuple):
    number: int
    """NVML's index of the card."""
    pointer: Any


class CardLoad(NamedTuple):
    used_bytes: int | None
    percent: int | None
    """NVML has none for MIG."""


class NvmlSession(NamedTuple):
    driver_version: str
    injected_by_runtime: bool
    """Whether the library was there to be loaded, as it is once NVIDIA's runtime has served this pod."""


@contextlib.contextmanager
def nvml(of_the_node: Iterable[Path] = ()) -> Iterator[NvmlSession]:
    """`of_the_node` are copies of the library to fall back on."""
    try:
        injected_by_runtime = _start_nvml(of_the_node)
        version = pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as error:
        raise MoorageError(
            f"NVML cannot be started: {error}. The node needs NVIDIA's driver. Unless NVIDIA's runtime is "
            "its default, set agent.privileged or agent.runtimeClassName."
        ) from error
    try:
        yield NvmlSession(version, injected_by_runtime)
    finally:
        # It may have been closed for a reset.
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _start_nvml(of_the_node: Iterable[Path]) -> bool:
    with contextlib.suppress(pynvml.NVMLError_LibraryNotFound):
        pynvml.nvmlInit()
        return True
    for path in of_the_node:
        # Once a library is loaded, the linker finds it by its name too.
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(path))
            break
    pynvml.nvmlInit()
    return False


def handles(calls: NvmlCalls) -> dict[str, Handle]:
    """The cards that answer, by id."""

    def open_card(index: int) -> tuple[str, Handle]:
        pointer = pynvml.nvmlDeviceGetHandleByIndex(index)
        return pynvml.nvmlDeviceGetUUID(pointer), Handle(index, pointer)

    count = calls.ask({"count": pynvml.nvmlDeviceGetCount}).get("count", 0)
    return dict(calls.ask({index: partial(open_card, index) for index in range(count)}).values())


def read_inventory(calls: NvmlCalls | None = None) -> Inventory:
    """Of the cards that answer."""
    calls = calls or NvmlCalls()
    cards = handles(calls)
    answers = calls.ask({h.number: partial(_devices, card, h.pointer) for card, h in cards.items()})
    devices = tuple(itertools.chain(*answers.values()))
    whole = {device.id: cards[device.id].pointer for device in devices if device.id in cards}
    links = calls.ask({"links": partial(_links, whole)}).get("links", {})
    return Inventory(devices, links, frozenset(c for c, h in cards.items() if answers.get(h.number) == []))


def read_load(device: str) -> CardLoad | None:
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(device)
    except pynvml.NVMLError:
        return None
    return CardLoad(
        optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used, None),
        optional(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu, None),
    )


def busy_processes(device: str, since: float) -> set[int]:
    """The node's ids of those that have run a kernel on a card since that Unix time, if the card tells."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(device)
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int(since * 1e6))
    except pynvml.NVMLError:
        return set()
    return {sample.pid for sample in samples if sample.smUtil}


def optional(read: Callable[[], T], default: T) -> T:
    """For what only some cards and drivers have."""
    try:
        return read()
    except pynvml.NVMLError:
        return default


def _devices(card: str, handle: Any) -> list[Device]:
    def describe(device_id: str, device: Any) -> Device:
        name = pynvml.nvmlDeviceGetName(device)
        model = name if name.startswith("NVIDIA") else f"NVIDIA-{name}"
        return Device(device_id, card, model, _memory_mib(device), numa, card_index, minor)

    card_index = pynvml.nvmlDeviceGetIndex(handle)
    # Only WSL lacks it, and has no device nodes either.
    minor = optional(lambda: pynvml.nvmlDeviceGetMinorNumber(handle), -1)
    nodes = optional(
        lambda: pynvml.nvmlDeviceGetMemoryAffinity(handle, 1, pynvml.NVML_AFFINITY_SCOPE_NODE)[0], 0
    )
    numa = max((nodes & -nodes).bit_length() - 1, 0)
    if optional(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0], 0) != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [describe(card, handle)]
    found = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with contextlib.suppress(pynvml.NVMLError_NotFound):
            instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
            described = describe(pynvml.nvmlDeviceGetUUID(instance), instance)
            found.append(
                described._replace(
                    profile=described.model.split()[-1],
                    gpu_instance=pynvml.nvmlDeviceGetGpuInstanceId(instance),
                    compute_instance=pynvml.nvmlDeviceGetComputeInstanceId(instance),
                )
            )
    return found


def _memory_mib(handle: Any) -> int:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total // 2**20)
    except pynvml.NVMLError_NotSupported:
        return 0


def _links(cards: dict[str, Any]) -> dict[str, dict[str, int]]:
    """HAMi's score for each pair: how near they are on the PCIe tree, plus 100 for each NVLink."""
    peers = {card: list(nvlink_peers(handle)) for card, handle in cards.items()}

    def score(a: str, b: str) -> int:
        level = optional(lambda: pynvml.nvmlDeviceGetTopologyCommonAncestor(cards[a], cards[b]), None)
        address = optional(lambda: pynvml.nvmlDeviceGetPciInfo(cards[b]).busId, None)
        links = peers[a].count(address) + min(peers[a].count(_SWITCH), peers[b].count(_SWITCH))
        return _PCIE_SCORES.get(level, 0) + _NVLINK_SCORE * links

    scores: dict[str, dict[str, int]] = {card: {} for card in cards}
    for a, b in itertools.combinations(cards, 2):
        scores[a][b] = scores[b][a] = score(a, b)
    return scores


def nvlink_peers(handle: Any) -> Iterator[object]:
    """What each active NVLink leads to: a PCI address, or a switch."""
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        # A card refuses the numbers of links that it does not have.
        with contextlib.suppress(pynvml.NVMLError):
            if pynvml.nvmlDeviceGetNvLinkState(handle, link):
                kind = optional(lambda: pynvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, link), None)  # noqa: B023
                switched = kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
                yield _SWITCH if switched else pynvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link).busId
