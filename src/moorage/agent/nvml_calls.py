"""Calls into NVML that may never return, as those about a sick card.

Each runs in a thread of its own, which is left behind if it is late. Its card is not asked again until it has
returned, so a card costs one wait and one thread however long it hangs.
"""

import threading
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, TypeVar

import pynvml
import structlog

from moorage import clock

log = structlog.get_logger()

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

WAIT_SECONDS = 10


class _Call(NamedTuple):
    key: Hashable
    began_at: float


class NvmlCalls:
    """A card's key is its index. Several threads may ask at once."""

    def __init__(self, wait_seconds: float = WAIT_SECONDS) -> None:
        self._wait_seconds = wait_seconds
        self._lock = threading.Lock()
        self._running: dict[Future[Any], _Call] = {}
        self._is_paused = False

    def ask(self, questions: Mapping[K, Callable[[], T]]) -> dict[K, T]:
        """The answers that come in time. A call that NVML refuses has none."""
        futures = {key: self._start(key, question) for key, question in questions.items()}
        started = {key: future for key, future in futures.items() if future}
        done, _ = wait(started.values(), self._wait_seconds)
        answers = {}
        for key, future in started.items():
            try:
                if future in done:
                    answers[key] = future.result()
                else:
                    log.error("NVML is slow to answer", about=key)
            except pynvml.NVMLError as error:
                log.error("NVML gives no answer", about=key, error=str(error))
        return answers

    def late_seconds(self, key: Hashable) -> float:
        """For how long a call that was not waited for has been running, or 0."""
        with self._lock:
            ages = [clock.monotonic() - call.began_at for call in self._running.values() if call.key == key]
        oldest = max(ages, default=0)
        return oldest if oldest >= self._wait_seconds else 0

    def pause(self) -> bool:
        """Start no more calls. Returns whether none is running."""
        with self._lock:
            self._is_paused = True
            return not self._running

    def resume(self) -> None:
        self._is_paused = False

    def _start(self, key: Hashable, question: Callable[[], T]) -> Future[T] | None:
        if self.late_seconds(key):
            return None
        future = Future[T]()
        with self._lock:
            if self._is_paused:
                return None
            self._running[future] = _Call(key, clock.monotonic())
        # A pool's threads would keep the process from exiting.
        threading.Thread(target=self._run, args=(future, question), daemon=True).start()
        return future

    def _run(self, future: Future[T], question: Callable[[], T]) -> None:
        try:
            future.set_result(question())
        except Exception as error:
            future.set_exception(error)
        finally:
            with self._lock:
                del self._running[future]
