"""Finds out what RunPod's listing does not say: whether a container has started, and how it ended.

A pod may be RUNNING while its image is pulled, and the listing may have no `runtime`. So each pod's log is
followed, which costs one call for as long as RunPod keeps the stream open, and a pod is read by itself only
while it starts. These calls have an allowance of their own, and go to the pod that has waited longest.
"""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from moorage import clock
from moorage.burst.provider import CloudError
from moorage.burst.providers.runpod import exits
from moorage.burst.providers.runpod.api import Api, PodRuntime, RunPodError, RunPodPod

STOPPED = ("EXITED", "ERROR")
_NEVER = -math.inf
"""The last time of what has not happened yet. It sorts first, and any wait since then is over."""
_TAIL = 1000
_KEPT_BYTES = 64 * 1024
_BACKLOG_SECONDS = 2
"""How long RunPod may take to send the lines that it already has."""
_GET_SECONDS = 5
_AGAIN_SECONDS = 30
_PORTS_SECONDS = 300
# A stream may die without a word, or never attach to a container that starts after it was opened.
_SILENCE_SECONDS = 1800
_SILENCE_WHILE_STARTING_SECONDS = 60
_SURELY_UP_SECONDS = 60
# What RunPod may answer for the logs of a pod that has no container.
_NO_CONTAINER = (400, 404, 409)


@dataclass
class Watch:
    """What is known of one pod."""

    pod: RunPodPod
    started: bool = False
    exit_code: int | None = None
    start_ids: set[str] = field(default_factory=set)
    restarted_at: float | None = None
    """When a job that had not started was first seen to restart."""
    stopped_at: float | None = None
    """When it was first seen stopped, if it still is."""
    runtime: PodRuntime | None = None
    runtime_at: float = _NEVER
    logs_at: float = _NEVER
    """Everything that the container wrote before then has been read."""
    lines: deque[bytes] = field(default_factory=deque)
    kept_bytes: int = 0
    stream: asyncio.Task[None] | None = None
    streams: int = 0
    opened_at: float = _NEVER
    heard_at: float = _NEVER
    asked_at: float = _NEVER
    problem: str = ""
    """Why the logs cannot be read."""

    @property
    def is_following(self) -> bool:
        return self.stream is not None and not self.stream.done()

    @property
    def awaits_last_logs(self) -> bool:
        """It has stopped, and its logs have not been read since."""
        return self.stopped_at is not None and self.logs_at <= self.stopped_at

    @property
    def restarted_in_silence(self) -> bool:
        """Its logs have been read since it restarted, and show no start."""
        return not self.started and self.restarted_at is not None and self.logs_at > self.restarted_at

    @property
    def end_noticed_at(self) -> float | None:
        """When it was first seen to stop, or to restart without having started."""
        ends = [self.stopped_at] if self.started else [self.stopped_at, self.restarted_at]
        return min((at for at in ends if at is not None), default=None)

    @property
    def broken(self) -> str:
        """Why a job can give no exit code that could be trusted."""
        if len(self.start_ids) > 1:
            return "its container was restarted with a fresh disk, and began the command again"
        if self.exit_code is None and self.restarted_in_silence:
            return "its container restarted and left no exit code. Does the image have /bin/sh?"
        return ""

    def see_pod(self, pod: RunPodPod, now: float, *, by_itself: bool = False) -> None:
        self.pod = pod
        if pod.status not in STOPPED:
            self.stopped_at = None
        elif self.stopped_at is None:
            self.stopped_at = now
        if not (pod.runtime or by_itself):
            return
        before = self.runtime.uptime if self.runtime else None
        uptime = pod.runtime.uptime if pod.runtime else None
        has_restarted = before and uptime and uptime < before
        if has_restarted and pod.runs_to_completion and not self.started and self.restarted_at is None:
            self.restarted_at = now
        self.runtime, self.runtime_at = pod.runtime, now
        # A job's shell says when it starts, so a short uptime without that is more likely a restart loop.
        self.started |= (uptime or 0) > (_SURELY_UP_SECONDS if pod.runs_to_completion else 0)

    def see_line(self, line: str) -> None:
        name = self.pod.instance_name
        if (start_id := exits.start_id(name, line)) is not None:
            self.start_ids.add(start_id)
        if (code := exits.exit_code(name, line)) is not None:
            self.exit_code = code
        shown = exits.without_mark(line)
        data = b"" if shown is None else shown.encode(errors="replace")[-_KEPT_BYTES:] + b"\n"
        # A container that cannot start may print the same error each time that it is tried.
        varied = bool(self.lines) and data != self.lines[-1]
        self.started |= bool(self.start_ids) or varied or not self.pod.runs_to_completion
        if data:
            self.lines.append(data)
            self.kept_bytes += len(data)
        while self.kept_bytes > _KEPT_BYTES and len(self.lines) > 1:
            self.kept_bytes -= len(self.lines.popleft())

    def wants_logs(self, now: float) -> bool:
        if self.exit_code is not None or self.pod.status not in ("RUNNING", *STOPPED):
            return False
        noticed_at = self.end_noticed_at
        if noticed_at is not None:
            return self.logs_at <= noticed_at and not (self.is_following and self.opened_at > noticed_at)
        if not self.is_following:
            return True
        return now - self.heard_at > (_SILENCE_SECONDS if self.started else _SILENCE_WHILE_STARTING_SECONDS)

    def wants_runtime(self, now: float) -> bool:
        if self.pod.status != "RUNNING" or self.pod.runtime or self.exit_code is not None:
            return False
        waited = now - self.asked_at
        if self.pod.has_tcp_port and self.started:
            # A restart may map the ports anew.
            return not (self.runtime and self.runtime.public_ports) or waited > _PORTS_SECONDS
        if self.started:
            return False
        return not self.pod.runs_to_completion or (self.streams > 0 and waited > _AGAIN_SECONDS)


class Watches:
    def __init__(self, api: Api) -> None:
        self.by_id: dict[str, Watch] = {}
        self.listing_has_runtime = False
        self._api = api
        self._unlisted_since: dict[str, float] = {}

    def see(self, pod: RunPodPod, *, by_itself: bool = False) -> Watch:
        watch = self.by_id.setdefault(pod.id, Watch(pod))
        watch.see_pod(pod, clock.now(), by_itself=by_itself)
        return watch

    async def update(self, listed: Mapping[str, RunPodPod]) -> None:
        """After each listing."""
        self._forget_unlisted(listed)
        self.listing_has_runtime = any(pod.runtime for pod in listed.values())
        gets, streams = [], []
        for watch, is_get in self._due([self.see(pod) for pod in listed.values()]):
            if not self._api.limits.may_watch(clock.monotonic()):
                break
            if is_get:
                gets.append(asyncio.create_task(self._get(watch)))
            else:
                streams.append(self._open(watch))
            # Let the call be counted before the next is allowed.
            await asyncio.sleep(0)
        await asyncio.gather(*gets, *streams)

    def _due(self, watches: list[Watch]) -> Iterator[tuple[Watch, bool]]:
        now, due = clock.now(), []
        for watch in watches:
            if watch.wants_runtime(now):
                due.append((False, watch.asked_at, watch, True))
            if watch.wants_logs(now):
                # A server's log is followed only so that its last lines outlive a lost instance.
                due.append((not watch.pod.runs_to_completion, watch.opened_at, watch, False))
        due.sort(key=lambda entry: entry[:2])
        return ((watch, is_get) for _, _, watch, is_get in due)

    def _forget_unlisted(self, listed: Mapping[str, RunPodPod]) -> None:
        """Not at once: the claim of a lost pod has still to ask for its exit code and its last lines."""
        now, before = clock.now(), self._unlisted_since
        self._unlisted_since = {key: before.get(key, now) for key in self.by_id if key not in listed}
        for key, since in self._unlisted_since.items():
            if now - since > _SILENCE_SECONDS:
                self.forget(key)

    def forget(self, pod_id: str) -> None:
        watch = self.by_id.pop(pod_id, None)
        if watch and watch.stream:
            watch.stream.cancel()

    async def _get(self, watch: Watch) -> None:
        watch.asked_at = clock.now()
        with contextlib.suppress(CloudError):
            watch.see_pod(await self._api.pod(watch.pod.id, _GET_SECONDS), clock.now(), by_itself=True)

    def _open(self, watch: Watch) -> asyncio.Future[None]:
        """What it returns is done once the stream has said something, or has had time to."""
        if watch.stream:
            watch.stream.cancel()
        watch.opened_at = watch.heard_at = clock.now()
        watch.streams += 1
        heard = asyncio.Event()
        watch.stream = asyncio.create_task(self._follow(watch, heard))

        async def wait() -> None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(heard.wait(), _BACKLOG_SECONDS if watch.pod.runs_to_completion else 0)

        return asyncio.create_task(wait())

    async def _follow(self, watch: Watch, heard: asyncio.Event) -> None:
        opened_at, loop, timer = watch.opened_at, asyncio.get_running_loop(), None

        def caught_up() -> None:
            watch.logs_at, watch.problem = opened_at, ""

        try:
            async with contextlib.aclosing(self._api.log_lines(watch.pod.id, _TAIL, urgent=True)) as lines:
                async for line in lines:
                    if line is None:
                        timer = loop.call_later(_BACKLOG_SECONDS, caught_up)
                        continue
                    if not heard.is_set():
                        # The stream begins with lines that an earlier one gave.
                        watch.lines.clear()
                        watch.kept_bytes = 0
                    watch.heard_at = clock.now()
                    watch.see_line(line)
                    heard.set()
                    if watch.exit_code is not None:
                        break
            caught_up()
        except CloudError as error:
            if isinstance(error, RunPodError) and error.from_runpod and error.status in _NO_CONTAINER:
                caught_up()
            elif timer is None:
                watch.problem = f"its logs cannot be read: {error}"
        finally:
            heard.set()
            if timer:
                timer.cancel()

    async def close(self) -> None:
        streams = [watch.stream for watch in self.by_id.values() if watch.stream]
        for stream in streams:
            stream.cancel()
        await asyncio.gather(*streams, return_exceptions=True)
