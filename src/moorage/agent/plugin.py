"""A kubelet device plugin that stays registered.

A kubelet that starts deletes every plugin's socket, and a plugin counts as gone once its ListAndWatch stream
ends. In either case this serves and registers again.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import structlog
from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.const import Cardinality, Handler, Status
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from grpclib.server import Server, Stream

from moorage.agent import protocol
from moorage.api import hami
from moorage.errors import MoorageError

log = structlog.get_logger()

_SOCKET = "moorage.sock"
_LOOK_SECONDS = 0.1
_CONNECT_SECONDS = 5

Call = Stream[Any, Any]


class DevicePlugin:
    """`allocate` is given one container's device ids, and returns its ContainerResponse.

    Either callback refuses by raising MoorageError. `changed` is called when `registered` changes.
    """

    def __init__(
        self,
        folder: Path,
        allocate: Callable[[Sequence[str]], Awaitable[Any]],
        pre_start: Callable[[Sequence[str]], Awaitable[None]] | None = None,
        changed: Callable[[], None] = lambda: None,
    ) -> None:
        self._folder, self._allocate, self._pre_start, self._changed = folder, allocate, pre_start, changed
        self._options = protocol.Options(pre_start_required=pre_start is not None)
        self._devices = protocol.DeviceList()
        self._watchers: set[asyncio.Event] = set()

    @property
    def registered(self) -> bool:
        return bool(self._watchers)

    def offer(self, ids: Sequence[str], *, healthy: bool = True) -> None:
        health = "Healthy" if healthy else "Unhealthy"
        devices = protocol.DeviceList(devices=[{"id": device, "health": health} for device in ids])
        if devices != self._devices:
            self._devices = devices
            for watcher in self._watchers:
                watcher.set()

    async def run(self) -> None:
        socket, complaint = self._folder / _SOCKET, ""
        while True:
            server = Server([self])
            try:
                socket.unlink(missing_ok=True)
                await server.start(path=str(socket))
            except OSError as error:
                raise MoorageError(f"cannot serve the kubelet at {socket}: {error.strerror}") from error
            try:
                await self._register()
                complaint = ""
                log.info("registered with the kubelet")
                while self.registered and socket.exists():
                    await asyncio.sleep(_LOOK_SECONDS)
            except (OSError, GRPCError, ProtocolError, StreamTerminatedError) as error:
                if complaint != (complaint := repr(error)):
                    log.warning("cannot register with the kubelet", error=complaint)
            finally:
                server.close()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(server.wait_closed(), 1)
            await asyncio.sleep(_LOOK_SECONDS)

    async def _register(self) -> None:
        request = protocol.RegisterRequest(
            version=protocol.VERSION, endpoint=_SOCKET, resource_name=hami.GPU, options=self._options
        )
        async with (
            asyncio.timeout(_CONNECT_SECONDS),
            Channel(path=str(self._folder / protocol.KUBELET_SOCKET)) as channel,
        ):
            path = f"/{protocol.VERSION}.Registration/Register"
            await UnaryUnaryMethod(channel, path, protocol.RegisterRequest, protocol.Empty)(request)
            while not self.registered:
                await asyncio.sleep(0.01)

    def __mapping__(self) -> dict[str, Handler]:
        async def options(_: Any) -> Any:
            return self._options

        async def allocate(request: Any) -> Any:
            return protocol.AllocateResponse(
                containers=[await self._allocate(c.ids) for c in request.containers]
            )

        async def pre_start(request: Any) -> Any:
            if self._pre_start:
                await self._pre_start(request.ids)
            return protocol.Empty()

        handlers = {
            "GetDevicePluginOptions": _unary(options, protocol.Empty, protocol.Options),
            "Allocate": _unary(allocate, protocol.AllocateRequest, protocol.AllocateResponse),
            "PreStartContainer": _unary(pre_start, protocol.DeviceIds, protocol.Empty),
            "ListAndWatch": Handler(
                self._watch, Cardinality.UNARY_STREAM, protocol.Empty, protocol.DeviceList
            ),
        }
        return {f"/{protocol.VERSION}.DevicePlugin/{name}": handler for name, handler in handlers.items()}

    async def _watch(self, call: Call) -> None:
        await call.recv_message()
        news = asyncio.Event()
        try:
            while True:
                news.clear()
                sent = self._devices
                await call.send_message(sent)
                if news not in self._watchers:
                    self._watchers.add(news)
                    self._changed()
                if sent is self._devices:
                    await news.wait()
        finally:
            self._watchers.discard(news)
            self._changed()


def _unary(answer: Callable[[Any], Awaitable[Any]], request: Any, reply: Any) -> Handler:
    async def handle(call: Call) -> None:
        try:
            await call.send_message(await answer(await call.recv_message()))
        except MoorageError as error:
            log.warning("container refused", error=str(error))
            raise GRPCError(Status.FAILED_PRECONDITION, str(error)) from error

    return Handler(handle, Cardinality.UNARY_UNARY, request, reply)
