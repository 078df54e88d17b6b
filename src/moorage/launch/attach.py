"""Joins this process's input, and its terminal, to a container, by the protocol of `kubectl attach`.

Each message of the WebSocket begins with the number of its channel.
"""

import asyncio
import concurrent.futures
import contextlib
import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator

import aiohttp
import msgspec

from moorage.errors import MoorageError
from moorage.kube.client import Client
from moorage.kube.errors import KubeError
from moorage.kube.transport import WebSocket
from moorage.launch.manifests import CONTAINER
from moorage.launch.progress import MEMBERS, Member

_PROTOCOL = "v5.channel.k8s.io"
_STDIN = b"\x00"
_STDOUT = b"\x01"
_STATUS = b"\x03"
_RESIZE = b"\x04"
_CLOSE = b"\xff"


class DetachedError(MoorageError):
    """The connection was refused or lost. The container may still be waiting for input."""


async def attach(client: Client, pod: Member, *, terminal: bool, write: Callable[[bytes], None]) -> None:
    """Returns when the container's output ends. `write` is given that output."""
    meta = pod.metadata
    params = {"container": CONTAINER, "stdin": "true", "stdout": "true", "tty": str(terminal).lower()}
    outgoing: asyncio.Queue[bytes] = asyncio.Queue(maxsize=16)
    try:
        async with client.websocket(
            MEMBERS.path(meta.namespace, meta.name, "attach"), params, _PROTOCOL
        ) as socket:
            with _raw_terminal(outgoing) if terminal else contextlib.nullcontext():
                threading.Thread(
                    target=_read_input, args=(asyncio.get_running_loop(), outgoing), daemon=True
                ).start()
                sender = asyncio.create_task(_send(socket, outgoing))
                try:
                    await _receive(socket, write)
                finally:
                    sender.cancel()
    except KubeError as error:
        raise DetachedError(f"cannot attach to pod {meta.name}: {error}") from error


async def _receive(socket: WebSocket, write: Callable[[bytes], None]) -> None:
    async for message in socket:
        if message.type is not aiohttp.WSMsgType.BINARY:
            continue
        channel, data = message.data[:1], message.data[1:]
        if channel == _STDOUT:
            write(data)
        elif channel == _STATUS and data:
            status = msgspec.json.decode(data)
            if status.get("status") != "Success":
                raise DetachedError(f"the connection to the pod failed: {status.get('message')}")
            return
    raise DetachedError("the connection to the pod was lost")


async def _send(socket: WebSocket, outgoing: asyncio.Queue[bytes]) -> None:
    # `_receive` reports a broken connection.
    with contextlib.suppress(aiohttp.ClientError, OSError):
        while True:
            await socket.send_bytes(await outgoing.get())


def _read_input(loop: asyncio.AbstractEventLoop, outgoing: asyncio.Queue[bytes]) -> None:
    """In a thread, since an event loop cannot wait on a plain file."""

    def put(message: bytes) -> None:
        asyncio.run_coroutine_threadsafe(outgoing.put(message), loop).result()

    # The terminal, or the loop, may be closed first.
    with contextlib.suppress(OSError, RuntimeError, concurrent.futures.CancelledError):
        while data := os.read(sys.stdin.fileno(), 2**15):
            put(_STDIN + data)
        put(_CLOSE + _STDIN)


@contextlib.contextmanager
def _raw_terminal(outgoing: asyncio.Queue[bytes]) -> Iterator[None]:
    """Meanwhile every key, Ctrl-C too, goes to the container, and so does the window's size."""
    terminal = sys.stdin.fileno()

    def send_size() -> None:
        size = os.get_terminal_size(terminal)
        with contextlib.suppress(asyncio.QueueFull):
            outgoing.put_nowait(_RESIZE + msgspec.json.encode({"Width": size.columns, "Height": size.lines}))

    loop = asyncio.get_running_loop()
    before = termios.tcgetattr(terminal)
    tty.setraw(terminal, termios.TCSANOW)
    loop.add_signal_handler(signal.SIGWINCH, send_size)
    send_size()
    try:
        yield
    finally:
        loop.remove_signal_handler(signal.SIGWINCH)
        with contextlib.suppress(termios.error):
            termios.tcsetattr(terminal, termios.TCSADRAIN, before)
