"""Relays gRPC, unary or streaming, frame by frame. So it needs no .proto, and a message may have any size.

A call's frames cannot be sent twice. So a replica that forwards one holds them back until the queue's owner
has a place and a connection, which that says with the status 100.
"""

import asyncio
import contextlib
from typing import NamedTuple
from urllib.parse import quote

from multidict import CIMultiDict

from moorage import clock
from moorage.api.v1alpha1.api_keys import KeyScope
from moorage.functions.gateway.auth import Authenticator
from moorage.functions.gateway.call import Call
from moorage.functions.gateway.call_log import HUNG_UP, CallLog
from moorage.functions.gateway.calls import Calls
from moorage.functions.gateway.carriers import MisdirectedError
from moorage.functions.gateway.headers import ACCEPTED, MISDIRECTED, PEER, VERSION, passed
from moorage.functions.gateway.problems import ProblemError
from moorage.functions.gateway.queue import Worker
from moorage.functions.settings import FunctionSettings
from moorage.http.http2 import Fields, Frame, Stream, StreamBrokenError, open_stream

_UNAVAILABLE = 14
_CODES = {400: 3, 401: 16, 403: 7, 404: 5, 408: 4, 409: 9, 429: 8, 504: 4}
"""gRPC's status for each of the gateway's own."""
_STATUSES = {"0": 200, "1": HUNG_UP, "3": 400, "4": 504, "5": 404, "6": 409, "7": 403, "8": 429, "9": 400}
_STATUSES |= {"10": 409, "11": 400, "12": 501, "14": 503, "16": 401}
"""For the metrics and the log. Any other is 500."""
_GO_ON = [(":status", "100")]


class _Head(NamedTuple):
    method: str
    headers: CIMultiDict[str]
    remote: str | None


class GrpcCalls:
    def __init__(
        self, authenticator: Authenticator, calls: Calls, call_log: CallLog, settings: FunctionSettings
    ) -> None:
        self._authenticator = authenticator
        self._calls = calls
        self._call_log = call_log
        self._settings = settings

    async def handle(self, stream: Stream, first: Frame) -> None:
        headers = CIMultiDict(first.fields or ())
        headers.setdefault("Host", headers.get(":authority", ""))
        peer = stream.connection.transport.get_extra_info("peername")
        try:
            call = await self._accept(_Head(headers[":method"], headers, peer[0] if peer else None))
        except ProblemError as problem:
            if not self._calls.from_peer(headers):
                self._call_log.refused(
                    headers[":method"],
                    headers.get(":path", "").partition("?")[0],
                    problem.status,
                    problem.function,
                )
            elif problem.status in (401, 403, 404):
                # The other replica knew this key and function, so the caches differ, and soon will not.
                problem.status = MISDIRECTED
            _refuse(stream, problem)
            return
        status = HUNG_UP
        try:
            async with asyncio.timeout(call.deadline - clock.monotonic()) as patience:
                carrier = _GrpcCarrier(stream, first.is_last, patience, self._settings)
                status = await self._calls.relay.send(call, carrier)
        except TimeoutError:
            status = _refuse(stream, ProblemError(504, "no instance was free within the window"))
        except ProblemError as problem:
            status = _refuse(stream, problem, was_accepted=call.accepted)
        except StreamBrokenError:
            status = _refuse(stream, ProblemError(502, "the call was cut off, and may or may not have run"))
        finally:
            self._calls.end(call, status)

    async def _accept(self, head: _Head) -> Call:
        headers = head.headers
        if not headers.get("Content-Type", "").startswith("application/grpc") or ":path" not in headers:
            raise ProblemError(400, "HTTP/2 is only for gRPC. Use HTTP/1.1.")
        caller = await self._authenticator.caller(headers.get("Authorization", ""))
        caller.need(KeyScope.INVOKE)
        if "function-id" not in headers:
            raise ProblemError(400, "give the metadata function-id")
        function = self._authenticator.function(caller, headers["function-id"])
        call = self._calls.begin(head, caller, function, headers.get("function-version-id", ""))
        call.target = headers[":path"]
        self._calls.enter(caller)
        return call


def _refuse(stream: Stream, problem: ProblemError, *, was_accepted: bool = False) -> int:
    fields = [
        ("grpc-status", str(_CODES.get(problem.status, _UNAVAILABLE))),
        ("grpc-message", quote(problem.detail)),
    ]
    if problem.status == MISDIRECTED:
        fields += [(PEER, "problem"), *([(ACCEPTED, "true")] if was_accepted else [])]
    if not stream.has_sent_headers:
        fields = [(":status", "200"), ("content-type", "application/grpc"), *fields]
    with contextlib.suppress(StreamBrokenError):
        stream.send_headers(fields, is_last=True)
    return problem.status


class _GrpcCarrier:
    """Returns the call's status, as HTTP would name it."""

    def __init__(
        self, caller: Stream, has_ended: bool, patience: asyncio.Timeout, settings: FunctionSettings
    ) -> None:
        self._caller = caller
        self._caller_has_ended = has_ended
        self._patience = patience
        self._settings = settings

    async def to_instance(self, call: Call, worker: Worker, headers: CIMultiDict[str]) -> int:
        if not worker.url.startswith("http://"):
            raise ProblemError(502, "gRPC is not relayed to a cloud's HTTPS endpoint")
        server = await self._open(call, worker.url, headers)
        try:
            if call.forwarded:
                self._caller.send_headers(_GO_ON)
            return await self._exchange(call, server)
        finally:
            server.connection.transport.close()

    async def to_owner(self, call: Call, url: str, headers: CIMultiDict[str]) -> int:
        owner = await self._open(call, url, headers)
        try:
            first = await owner.receive()
            if first.fields == _GO_ON:
                return await self._exchange(call, owner)
            said = CIMultiDict(first.fields or ())
            if PEER in said:
                raise MisdirectedError(was_accepted=ACCEPTED in said)
            await self._caller.send(first)
            return _STATUSES.get(said.get("grpc-status", ""), 500)
        finally:
            owner.connection.transport.close()

    async def _open(self, call: Call, base: str, headers: CIMultiDict[str]) -> Stream:
        fields = [
            (":method", call.method),
            (":path", call.target or "/"),
            ("te", "trailers"),
            *headers.items(),
        ]
        return await open_stream(base, fields, is_last=self._caller_has_ended)

    async def _exchange(self, call: Call, server: Stream) -> int:
        self._patience.reschedule(None)
        try:
            async with asyncio.timeout(None) as idle:
                self._note_traffic(idle)
                sending = asyncio.create_task(self._send_request(server, idle))
                try:
                    return await self._send_reply(call, server, idle)
                finally:
                    sending.cancel()
        except TimeoutError:
            raise ProblemError(408, "the caller has been silent, or has not read, for too long") from None

    def _note_traffic(self, idle: asyncio.Timeout) -> None:
        """Once the caller has said all, the silence is the container's, which may take its time."""
        if not idle.expired():
            limit = asyncio.get_running_loop().time() + self._settings.idle_seconds
            idle.reschedule(None if self._caller_has_ended else limit)

    async def _send_request(self, server: Stream, idle: asyncio.Timeout) -> None:
        # A container may answer without reading it all, and its answer then says how the call ended.
        with contextlib.suppress(StreamBrokenError):
            while not self._caller_has_ended:
                frame = await self._caller.receive()
                self._caller_has_ended = frame.is_last
                self._note_traffic(idle)
                await server.send(frame)

    async def _send_reply(self, call: Call, server: Stream, idle: asyncio.Timeout) -> int:
        while True:
            frame = await server.receive()
            self._note_traffic(idle)
            if frame.fields is not None:
                frame = frame._replace(fields=_reply_fields(call, frame.fields))
            async with asyncio.timeout(self._settings.stall_seconds):
                await self._caller.send(frame)
            if frame.is_last:
                return _STATUSES.get(dict(frame.fields or ()).get("grpc-status", ""), 500)


def _reply_fields(call: Call, fields: Fields) -> Fields:
    given = CIMultiDict(fields)
    kept = list(passed(given).items())
    if ":status" not in given:
        return kept
    return [
        (":status", given[":status"]),
        *kept,
        ("nvcf-reqid", call.id),
        (VERSION, call.version.metadata.name),
    ]
