"""Accepts a call, holds its body within the limits, and passes its reply on as it comes."""

import asyncio
import hmac
import random
from collections.abc import Mapping
from typing import Protocol, TypeVar

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from moorage import clock
from moorage.api.v1alpha1.api_keys import KeyScope
from moorage.api.v1alpha1.functions import LONGEST_WINDOW_SECONDS, Function, FunctionVersion
from moorage.functions.gateway.auth import Authenticator, Caller
from moorage.functions.gateway.call import Call
from moorage.functions.gateway.call_log import HUNG_UP, CallLog
from moorage.functions.gateway.carriers import HttpCarrier
from moorage.functions.gateway.headers import (
    ACCEPTED,
    PEER,
    PINNED,
    VERSION,
    WAIT,
    passed,
    say_who_called,
    stamp,
)
from moorage.functions.gateway.owners import Owners
from moorage.functions.gateway.problems import ProblemError
from moorage.functions.gateway.relay import Relay
from moorage.functions.gateway.shares import SharedLimit
from moorage.functions.gateway.token_usage import TokenUsage
from moorage.functions.settings import FunctionSettings
from moorage.functions.state import FunctionsState
from moorage.http.connection_pool import ConnectionPool, Reader, Reply
from moorage.http.replies import relay_reply

R = TypeVar("R")

MIB = 2**20
STREAM = "text/event-stream"
_BODY_SECONDS = 60
_SHORT_WINDOW_SECONDS = 60
_LONG_WINDOW_SECONDS = 1200


class Head(Protocol):
    """What a request says before its body, in either version of HTTP."""

    @property
    def method(self) -> str: ...
    @property
    def headers(self) -> Mapping[str, str]: ...
    @property
    def remote(self) -> str | None: ...


def asked_window(headers: Mapping[str, str]) -> int | None:
    text = headers.get("NVCF-POLL-SECONDS", headers.get("NVCF-POLL_SECONDS"))
    if text is None:
        return None
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text) <= LONGEST_WINDOW_SECONDS):
        raise ProblemError(
            400, f"NVCF-POLL-SECONDS must be a whole number from 0 to {LONGEST_WINDOW_SECONDS}"
        )
    return int(text) or 1


def _default_window(headers: Mapping[str, str], version: FunctionVersion) -> int:
    deployment = version.spec.deployment
    if deployment and deployment.scales[0].window_seconds:
        return deployment.scales[0].window_seconds
    is_long = version.spec.llm is not None or headers.get("Accept") == STREAM
    return _LONG_WINDOW_SECONDS if is_long else _SHORT_WINDOW_SECONDS


class Calls:
    def __init__(
        self,
        state: FunctionsState,
        authenticator: Authenticator,
        owners: Owners,
        usage: TokenUsage,
        call_log: CallLog,
        settings: FunctionSettings,
    ) -> None:
        self._authenticator = authenticator
        self._owners = owners
        self._usage = usage
        self._call_log = call_log
        self._settings = settings
        self.relay = Relay(state, authenticator, owners, settings)
        self.pool = ConnectionPool()
        self.held_bytes = SharedLimit(settings.queued_mib * MIB, settings.body_mib * MIB)
        self.open_calls = SharedLimit(settings.open_calls)

    def from_peer(self, headers: Mapping[str, str]) -> bool:
        token = headers.get(PEER)
        return token is not None and token.isascii() and hmac.compare_digest(token, self._owners.me.token)

    async def direct(
        self, request: web.BaseRequest, caller: Caller, function_id: str, version_id: str
    ) -> web.StreamResponse:
        target = request.raw_path
        if not target.startswith("/"):
            if not target.lower().startswith(("http://", "https://")):
                raise ProblemError(400, "the request's target must be a path")
            # The host that it names has no say in where the call goes.
            target = "/" + request.rel_url.raw_path_qs.removeprefix("/")
        call = await self.accept(request, caller, function_id, version_id)
        call.target = target
        if request.headers.get("Upgrade", "").lower() == "websocket" and request.method == "GET":
            call.headers.update({"Connection": "Upgrade", "Upgrade": "websocket"})
        return await self.pass_on(request, call)

    async def accept(
        self, request: web.BaseRequest, caller: Caller, function_id: str, version_id: str
    ) -> Call:
        """The call takes up room until it is given to `end`."""
        caller.need(KeyScope.INVOKE)
        call = self.begin(request, caller, self._authenticator.function(caller, function_id), version_id)
        try:
            call.body = await self.hold(request, caller)
        except ProblemError as problem:
            problem.function = call.function
            raise
        return call

    def begin(self, head: Head, caller: Caller, function: Function, version_id: str, model: str = "") -> Call:
        headers = head.headers
        forwarded = self.from_peer(headers)
        pinned = self._authenticator.version(function, version_id) if version_id else None
        try:
            version = pinned if pinned and forwarded else self.relay.choose(function, pinned, model)
            if self._owners.me.leaving and not forwarded:
                raise ProblemError(503, "this gateway is shutting down", 1)
        except ProblemError as problem:
            problem.function = function
            raise
        inward = passed(headers, inward=True)
        if forwarded:
            call_id = headers["NVCF-REQID"]
            wait = int(headers[WAIT]) + 1
            is_pinned = headers.get(PINNED) != "False"
            # A replica of an earlier release says nothing of the caller.
            if "X-Forwarded-Host" not in inward:
                say_who_called(inward, head.remote or "", "")
        else:
            # An id opens nothing without a key, so it need only be unique.
            tail = random.randbytes(11).hex()
            call_id = f"{self._owners.name}-{tail[:4]}-4{tail[4:7]}-8{tail[7:10]}-{tail[10:]}"
            wait = asked_window(headers) or _default_window(headers, version)
            is_pinned = pinned is not None
            say_who_called(inward, head.remote or "", headers.get("Host", ""))
        now = clock.monotonic()
        return Call(
            call_id,
            caller,
            headers["Authorization"],
            function,
            version,
            is_pinned,
            head.method,
            None,
            inward,
            now,
            now + wait,
            forwarded,
            forwarded and ACCEPTED in headers,
        )

    def enter(self, caller: Caller) -> None:
        if not self.open_calls.allows(caller.account, 1):
            raise ProblemError(429, f"the gateway has {self._settings.open_calls} calls open already", 1)
        self.open_calls.add(caller.account, 1)

    async def hold(self, request: web.BaseRequest, caller: Caller, most_bytes: int = 0) -> bytes:
        """The request's body. It and the request count against the limits until `release`."""
        self.enter(caller)
        if not request.body_exists:
            return b""
        try:
            return await self._read_body(request, caller.account, most_bytes or self._settings.body_mib * MIB)
        except BaseException:
            self.release(caller, b"")
            raise

    def release(self, caller: Caller, body: bytes) -> None:
        self.open_calls.add(caller.account, -1)
        if body:
            self.held_bytes.add(caller.account, -len(body))

    def end(self, call: Call, status: int) -> None:
        self.release(call.caller, call.body)
        call.body = b""
        call.prompt = None
        if call.reservation:
            # Nothing, unless an engine has counted it.
            call.reservation.settle(0)
        if not call.forwarded:
            self._call_log.ended(call, status)

    async def _read_body(self, request: web.BaseRequest, team: str, most_bytes: int) -> bytes:
        stated = request.content_length or 0
        self._check_room(team, stated, stated, most_bytes)
        if request.content.is_eof() and stated:
            body = request.content.read_nowait()
            self.held_bytes.add(team, len(body))
            return body
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunks, size = [], 0
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while chunk := await request.content.readany():
                    self._check_room(team, size + len(chunk), len(chunk), most_bytes)
                    chunks.append(chunk)
                    size += len(chunk)
                    self.held_bytes.add(team, len(chunk))
        except BaseException as error:
            self.held_bytes.add(team, -size)
            if isinstance(error, TimeoutError):
                raise ProblemError(408, f"the body did not arrive in {_BODY_SECONDS} s") from None
            if isinstance(
                error, web.RequestPayloadError | ConnectionError | aiohttp.http.HttpProcessingError
            ):
                raise ProblemError(400, "the body is cut short or wrongly encoded") from None
            raise
        return b"".join(chunks)

    def _check_room(self, team: str, total: int, more: int, most_bytes: int) -> None:
        if total > most_bytes:
            raise ProblemError(413, f"a body may be at most {most_bytes // MIB} MiB")
        if not self.held_bytes.allows(team, more):
            raise ProblemError(429, f"the gateway holds {self._settings.queued_mib} MiB of calls already", 1)

    def carrier(self, read: Reader[R]) -> HttpCarrier[R]:
        return HttpCarrier(self.pool, self._usage, read)

    async def pass_on(self, request: web.BaseRequest, call: Call) -> web.StreamResponse:
        status = HUNG_UP

        async def read(reply: Reply) -> web.StreamResponse:
            nonlocal status
            patience.reschedule(None)
            if reply.status == 101 and "Upgrade" not in call.headers:
                raise ProblemError(502, "the container switched protocols unasked")
            headers = passed(reply.headers)
            label(headers, call, reply.status)
            response, is_whole = await relay_reply(request, reply, headers, self._settings.idle_seconds)
            if is_whole:
                status = reply.status
            elif reply.content.exception():
                status = 502
            return response

        try:
            async with asyncio.timeout(call.deadline - clock.monotonic()) as patience:
                return await self.relay.send(call, self.carrier(read))
        except TimeoutError:
            response = ProblemError(504, "no reply came within the poll window").response()
            status = response.status
        except ProblemError as problem:
            response = problem.response()
            status = response.status
        finally:
            self.end(call, status)
        label(response.headers, call, status)
        if call.forwarded:
            response.headers.update({PEER: "problem"} | ({ACCEPTED: "true"} if call.accepted else {}))
        return response


def label(headers: CIMultiDict[str], call: Call, status: int) -> None:
    stamp(headers, call.id, status)
    headers[VERSION] = call.version.metadata.name
