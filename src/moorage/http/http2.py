"""HTTP/2 without TLS, as streams of frames, for a relay that does not look into them. h2 does the protocol.

Data is acknowledged only once it has been taken, so a slow reader holds up its own stream and no other.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, NamedTuple, cast

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from yarl import URL

from moorage.http.connection_pool import CONNECT_SECONDS, NotSentError

PREFACE = b"PRI"
Fields = list[tuple[str, str]]
# Enough for each of the 100 streams that h2 allows to fill its own window.
_CONNECTION_WINDOW = 100 * 2**16
_HEADER_EVENTS = (
    events.RequestReceived,
    events.ResponseReceived,
    events.InformationalResponseReceived,
    events.TrailersReceived,
)


class StreamBrokenError(ConnectionError):
    """The other side reset the stream, or the connection is gone."""


class Frame(NamedTuple):
    """Headers, or data."""

    fields: Fields | None = None
    data: bytes = b""
    is_last: bool = False
    window_bytes: int = 0


class Stream:
    def __init__(self, connection: "Http2Connection", number: int) -> None:
        self.connection = connection
        self.number = number
        self.frames: asyncio.Queue[Frame | None] = asyncio.Queue()
        """None comes last if the stream broke."""
        self.task: asyncio.Task[None] | None = None
        self.has_sent_headers = False

    async def receive(self) -> Frame:
        frame = await self.frames.get()
        if frame is None:
            raise StreamBrokenError
        self._acknowledge(frame)
        return frame

    def send_headers(self, fields: Iterable[tuple[str, str]], *, is_last: bool = False) -> None:
        encoded = [
            (name.lower().encode("latin-1"), value.encode("latin-1", "replace")) for name, value in fields
        ]
        try:
            self.connection.h2.send_headers(self.number, encoded, end_stream=is_last)
        except H2Error as error:
            raise StreamBrokenError(str(error)) from error
        self.connection.flush()

    async def send(self, frame: Frame) -> None:
        if frame.fields is not None:
            self.has_sent_headers = True
            self.send_headers(frame.fields, is_last=frame.is_last)
            return
        connection, left = self.connection, frame.data
        try:
            while True:
                room = min(
                    connection.h2.local_flow_control_window(self.number),
                    connection.h2.max_outbound_frame_size,
                )
                if connection.transport.is_closing():
                    raise StreamBrokenError
                if left and (room <= 0 or connection.is_paused):
                    await connection.changed()
                    continue
                part, left = left[:room], left[room:]
                connection.h2.send_data(self.number, part, end_stream=frame.is_last and not left)
                connection.flush()
                if not left:
                    return
        except H2Error as error:
            raise StreamBrokenError(str(error)) from error

    def close(self) -> None:
        """Tells a peer that still sends to stop."""
        self.connection.streams.pop(self.number, None)
        while not self.frames.empty():
            self._acknowledge(self.frames.get_nowait() or Frame())
        with contextlib.suppress(H2Error):
            self.connection.h2.reset_stream(self.number, ErrorCodes.NO_ERROR)
        self.connection.flush()

    def broke(self) -> None:
        self.frames.put_nowait(None)
        if self.task:
            self.task.cancel()

    def _acknowledge(self, frame: Frame) -> None:
        if frame.window_bytes:
            self.connection.h2.acknowledge_received_data(frame.window_bytes, self.number)
            self.connection.flush()


StreamHandler = Callable[[Stream, Frame], Coroutine[Any, Any, None]]
"""Gets a new stream and its headers. It is cancelled if the stream breaks."""


class _GracefulH2(H2Connection):
    """h2 refuses every frame after a GOAWAY, and has no setting for that. RFC 9113 lets streams finish."""

    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        if frame.error_code != ErrorCodes.NO_ERROR:
            return super()._receive_goaway_frame(frame)
        event = events.ConnectionTerminated()
        event.error_code = ErrorCodes.NO_ERROR
        event.last_stream_id = frame.last_stream_id
        return [], [event]


class Http2Connection(asyncio.Protocol):
    def __init__(self, handler: StreamHandler | None = None) -> None:
        """With no handler it is a client."""
        self.h2 = _GracefulH2(H2Configuration(client_side=handler is None))
        self.streams: dict[int, Stream] = {}
        self.is_paused = False
        self._handler = handler
        self._changed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(_CONNECTION_WINDOW)
        self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        for stream in self.streams.values():
            stream.broke()
        self._changed.set()

    def pause_writing(self) -> None:
        self.is_paused = True

    def resume_writing(self) -> None:
        self.is_paused = False
        self._changed.set()

    def data_received(self, data: bytes) -> None:
        try:
            received = self.h2.receive_data(data)
        except H2Error:
            self.flush()
            self.transport.close()
            return
        for event in received:
            self._on_event(event)
        self.flush()
        self._changed.set()

    def flush(self) -> None:
        data = self.h2.data_to_send()
        if data and not self.transport.is_closing():
            self.transport.write(data)

    async def changed(self) -> None:
        """Until a window may have opened."""
        self._changed.clear()
        await self._changed.wait()

    def _on_event(self, event: events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, _HEADER_EVENTS):
            fields = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in event.headers]
            frame = Frame(fields, is_last=getattr(event, "stream_ended", None) is not None)
            if isinstance(event, events.RequestReceived):
                self._serve(event.stream_id, frame)
            elif stream:
                stream.frames.put_nowait(frame)
        elif isinstance(event, events.DataReceived):
            if stream is None:
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif event.flow_controlled_length or event.stream_ended:
                is_last = event.stream_ended is not None
                stream.frames.put_nowait(Frame(None, event.data, is_last, event.flow_controlled_length))
        elif isinstance(event, events.StreamReset) and stream:
            stream.broke()
        elif isinstance(event, events.ConnectionTerminated):
            self._on_goaway(event)

    def _on_goaway(self, event: events.ConnectionTerminated) -> None:
        if event.error_code != ErrorCodes.NO_ERROR or not self.streams:
            self.transport.close()
        elif self._handler is None:
            # Only a server's GOAWAY says which requests will be answered.
            for number, stream in self.streams.items():
                if number > (event.last_stream_id or 0):
                    stream.broke()

    def _serve(self, number: int, head: Frame) -> None:
        assert self._handler is not None
        stream = self.streams[number] = Stream(self, number)
        stream.task = asyncio.create_task(self._handler(stream, head))
        stream.task.add_done_callback(lambda _: stream.close())


async def open_stream(base: str, fields: Fields, *, is_last: bool) -> Stream:
    """A request on a connection of its own, which the caller closes. Raises NotSentError."""
    url = URL(base)
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            _, connection = await asyncio.get_running_loop().create_connection(
                Http2Connection, url.raw_host or "", url.port or 0
            )
    except OSError as error:
        raise NotSentError(str(error)) from error
    stream = connection.streams[1] = Stream(connection, 1)
    try:
        stream.send_headers(
            [(":scheme", "http"), (":authority", url.raw_authority), *fields], is_last=is_last
        )
    except StreamBrokenError:
        connection.transport.abort()
        raise
    return stream
