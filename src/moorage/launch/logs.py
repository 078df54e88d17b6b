"""A pod's output, line by line and once, although the connection may break during a long run."""

import asyncio
import re
from collections.abc import Callable

from moorage.backoff import Backoff
from moorage.kube.client import Client
from moorage.kube.errors import KubeError, is_verdict
from moorage.launch.manifests import CONTAINER
from moorage.launch.progress import MEMBERS, Member

_BACKOFF = Backoff(0.5, 10)
_TRIES = 3
_STAMP = re.compile(r"(?P<second>[-0-9]{10}T[:0-9]{8})(\.[0-9]+)?(?P<zone>Z|[-+][:0-9]{5})")
_NO_KUBELET = "no preferred addresses found"


class LogPosition:
    """The API resumes a log only at a whole second, so this counts the lines that the last one has had."""

    def __init__(self) -> None:
        self.second = ""
        self._printed = 0
        self._to_skip = 0

    def resume(self) -> dict[str, str]:
        """The parameters that ask for the rest."""
        self._to_skip = self._printed
        return {"sinceTime": self.second} if self.second else {}

    def new_text(self, line: bytes) -> bytes | None:
        """The line without its time, or None if it has been printed."""
        stamp, _, text = line.partition(b" ")
        match = _STAMP.fullmatch(stamp.decode("latin-1"))
        if match is None:
            return line
        second = match["second"] + match["zone"]
        if second > self.second:
            self.second = second
            self._printed = self._to_skip = 0
        elif second < self.second:
            # stdout and stderr are stamped apart. A resumed log leaves this line out, so it is not counted.
            return text
        if self._to_skip:
            self._to_skip -= 1
            return None
        self._printed += 1
        return text


async def print_log(
    client: Client,
    pod: Member,
    *,
    is_running: Callable[[], bool],
    write: Callable[[bytes], None],
    tell: Callable[[str], None],
) -> None:
    """Returns when the container has ended and all is printed, or when no more can be had."""
    meta = pod.metadata
    path = MEMBERS.path(meta.namespace, meta.name, "log")
    prefix = f"[{pod.rank}] ".encode() if pod.rank else b""
    position = LogPosition()
    failures = 0
    while True:
        # A kubelet also ends the stream in good order when it rotates the log, so only this try is the last.
        has_ended = not is_running()
        params = {"container": CONTAINER, "follow": "true", "timestamps": "true", **position.resume()}
        try:
            async with client.stream(path, params, None) as lines:
                failures = 0
                async for line in lines:
                    text = position.new_text(line)
                    if text is not None:
                        write(prefix + text + b"\n")
            if has_ended:
                return
        except KubeError as error:
            if not pod.container.container_id and _NO_KUBELET in str(error):
                tell("The node is simulated: no command runs there, so there is no log.")
                return
            if has_ended and is_verdict(error) and position.second:
                return
            failures += 1
            if failures == _TRIES:
                tell(f"The log of {meta.name} cannot be read: {error}")
            if has_ended and failures >= _TRIES:
                return
        await asyncio.sleep(_BACKOFF.jittered(max(failures, 1)))
