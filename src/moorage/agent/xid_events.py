"""The Xid errors that NVML reports as they happen."""

import ctypes
import time
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import pynvml

from moorage.agent.inventory import Handle
from moorage.agent.nvml_calls import NvmlCalls

WAIT_SECONDS = 0.5
WHOLE_CARD = 0xFFFFFFFF

_KEY = "events"


class XidEvent(NamedTuple):
    xid: int
    card: str
    """Empty if nothing says which."""
    gpu_instance: int = WHOLE_CARD


class XidEvents:
    def __init__(self, calls: NvmlCalls) -> None:
        self._calls = calls
        self._set: Any = None
        self._cards: dict[int | None, str] = {}
        """By handle, since a card that has failed may no longer tell its id."""

    def follow(self, cards: Mapping[str, Handle]) -> None:
        """Also these, if they are new."""
        if self._set is None:
            self._set = self._calls.ask({_KEY: pynvml.nvmlEventSetCreate}).get(_KEY)
        new = {card: handle for card, handle in cards.items() if card not in self._cards.values()}
        if self._set is not None:
            register = partial(
                pynvml.nvmlDeviceRegisterEvents, eventTypes=pynvml.nvmlEventTypeXidCriticalError
            )
            self._calls.ask(
                {h.number: partial(register, h.pointer, eventSet=self._set) for h in new.values()}
            )
            self._cards |= {_address(handle.pointer): card for card, handle in new.items()}

    def next(self) -> XidEvent | None:
        """Blocks for a moment."""
        answers = self._calls.ask({_KEY: self._wait}) if self._set is not None else {}
        if not answers:
            time.sleep(WAIT_SECONDS)
        return answers.get(_KEY)

    def close(self) -> None:
        """Only while no call is running."""
        events = self._set
        self._set = None
        self._cards = {}
        if events is not None:
            pynvml.nvmlEventSetFree(events)

    def _wait(self) -> XidEvent | None:
        try:
            event = pynvml.nvmlEventSetWait(self._set, int(1000 * WAIT_SECONDS))
        except pynvml.NVMLError_Timeout:
            return None
        return XidEvent(event.eventData, self._cards.get(_address(event.device), ""), event.gpuInstanceId)


def _address(pointer: Any) -> int | None:
    return ctypes.cast(pointer, ctypes.c_void_p).value
