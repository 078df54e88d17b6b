"""The polling form. A polled call lives on the replica that accepted it, which is named in its id."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import msgspec
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from moorage import clock
from moorage.api.v1alpha1.api_keys import KeyScope
from moorage.api.v1alpha1.functions import LONGEST_WINDOW_SECONDS
from moorage.functions.gateway.auth import Authenticator, Caller
from moorage.functions.gateway.call import Call
from moorage.functions.gateway.call_log import HUNG_UP
from moorage.functions.gateway.calls import MIB, STREAM, Calls, asked_window, label
from moorage.functions.gateway.headers import PEER, VERSION, passed, stamp
from moorage.functions.gateway.owners import Owners
from moorage.functions.gateway.problems import ProblemError
from moorage.functions.gateway.shares import SharedLimit
from moorage.functions.settings import FunctionSettings
from moorage.functions.state import FunctionsState
from moorage.http.connection_pool import Reply
from moorage.http.server import json_response, too_deep

_POLL_SECONDS = 60
_SHORTEST_PATIENCE = 10


@dataclass(slots=True)
class Result:
    status: int
    headers: CIMultiDict[str]
    body: bytes

    @classmethod
    def of(cls, problem: ProblemError) -> "Result":
        response = problem.response()
        assert isinstance(response.body, bytes)
        return cls(response.status, response.headers, response.body)


@dataclass(slots=True)
class Pending:
    call: Call
    task: asyncio.Task[Result]
    pollers: int = 0
    stored_bytes: int = 0
    delivered: bool = False
    expiry: asyncio.TimerHandle | None = None


class _InferenceError(msgspec.Struct):
    error: str


class Polling:
    def __init__(
        self,
        state: FunctionsState,
        authenticator: Authenticator,
        owners: Owners,
        calls: Calls,
        settings: FunctionSettings,
    ) -> None:
        self._state = state
        self._authenticator = authenticator
        self._owners = owners
        self._calls = calls
        self._settings = settings
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=5),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )
        """For questions to other replicas, which may be asked twice."""
        self.pending: dict[str, Pending] = {}
        self.stored_bytes = SharedLimit(settings.stored_mib * MIB - 1, settings.result_mib * MIB)
        self._stored_calls = SharedLimit(settings.stored_calls)
        self._delivered: dict[str, None] = {}

    @property
    def undelivered(self) -> int:
        return len(self.pending) - len(self._delivered)

    async def pexec(
        self, request: web.BaseRequest, caller: Caller, function: str, version: str = ""
    ) -> web.StreamResponse:
        call = await self._calls.accept(request, caller, function, version)
        call.headers.setdefault("Content-Type", "application/json")
        if request.headers.get("Accept") == STREAM:
            return await self._calls.pass_on(request, call)
        return await self.submit(call, asked_window(request.headers) or _POLL_SECONDS)

    async def submit(self, call: Call, wait: float) -> web.Response:
        """Starts an accepted call, and polls it once."""
        if not self._make_room(call.caller.account, 0, 1):
            self._calls.end(call, 429)
            raise ProblemError(429, "the gateway holds as many uncollected results as it may", 1)
        self._stored_calls.add(call.caller.account, 1)
        # An error's body is read here, so it must not be compressed.
        call.headers.popall("Accept-Encoding", None)
        call.deadline = clock.monotonic() + LONGEST_WINDOW_SECONDS
        pending = self.pending[call.id] = Pending(call, asyncio.create_task(self._work(call)))
        pending.task.add_done_callback(lambda _: self._ended(pending))
        try:
            response = await self._poll(pending, wait)
        except asyncio.CancelledError:
            self._forget(call.id)
            raise
        if pending.delivered:
            self._forget(call.id)
        return response

    async def _work(self, call: Call) -> Result:
        async def read(reply: Reply) -> Result:
            body = bytearray()
            while chunk := await reply.content.readany():
                body += chunk
                if len(body) > self._settings.result_mib * MIB:
                    raise ProblemError(
                        413,
                        f"the call ran, but its result is over {self._settings.result_mib} MiB",
                    )
            if reply.status >= 400 and PEER not in reply.headers:
                detail = "Inference error"
                with suppress(msgspec.DecodeError, UnicodeDecodeError):
                    if not too_deep(bytes(body)):
                        detail = msgspec.json.decode(body, type=_InferenceError).error
                raise ProblemError(reply.status, detail, source="inference-service")
            # A container's own 202 would keep the client polling for ever.
            return Result(200 if reply.status == 202 else reply.status, passed(reply.headers), bytes(body))

        try:
            async with asyncio.timeout(LONGEST_WINDOW_SECONDS):
                return await self._calls.relay.send(call, self._calls.carrier(read))
        except TimeoutError:
            return Result.of(ProblemError(504, "the call did not end within an hour"))
        except ProblemError as problem:
            return Result.of(problem)

    def _ended(self, pending: Pending) -> None:
        team = pending.call.caller.account
        self._calls.end(pending.call, HUNG_UP if pending.task.cancelled() else pending.task.result().status)
        if pending.call.id not in self.pending or pending.task.cancelled():
            return
        result = pending.task.result()
        if not self._make_room(team, len(result.body), 0) and not pending.pollers:
            lost = Result.of(
                ProblemError(507, "the call ran, but the gateway had no room to keep its result")
            )
            result.status, result.headers, result.body = lost.status, lost.headers, lost.body
        pending.stored_bytes = len(result.body)
        self.stored_bytes.add(team, pending.stored_bytes)
        if not pending.pollers:
            self._expire(pending, self._settings.result_seconds)

    def _make_room(self, team: str, size: int, count: int) -> bool:
        """Results that were already read give way."""
        while not (self.stored_bytes.allows(team, size) and self._stored_calls.allows(team, count)):
            if not self._delivered:
                return False
            self._forget(next(iter(self._delivered)))
        return True

    def _expire(self, pending: Pending, seconds: float) -> None:
        """Never sooner than was promised before."""
        loop = asyncio.get_running_loop()
        when = loop.time() + seconds
        if pending.expiry:
            when = max(when, pending.expiry.when())
            pending.expiry.cancel()
        pending.expiry = loop.call_at(when, self._forget, pending.call.id)

    def _forget(self, call_id: str) -> None:
        if pending := self.pending.pop(call_id, None):
            self._delivered.pop(call_id, None)
            self.stored_bytes.add(pending.call.caller.account, -pending.stored_bytes)
            self._stored_calls.add(pending.call.caller.account, -1)
            pending.task.cancel()
            if pending.expiry:
                pending.expiry.cancel()

    async def _poll(self, pending: Pending, wait: float) -> web.Response:
        if pending.expiry:
            pending.expiry.cancel()
            pending.expiry = None
        pending.pollers += 1
        try:
            await asyncio.wait([pending.task], timeout=max(wait, 0))
        finally:
            pending.pollers -= 1
            if not pending.pollers and pending.call.id in self.pending:
                done = pending.task.done()
                self._expire(
                    pending, self._settings.result_seconds if done else max(2 * wait, _SHORTEST_PATIENCE)
                )
        if pending.task.cancelled():
            raise ProblemError(404, "the call was cancelled")
        result = pending.task.result() if pending.task.done() else Result(202, CIMultiDict(), b"")
        pending.delivered = pending.task.done()
        if pending.delivered and pending.call.id in self.pending:
            self._delivered[pending.call.id] = None
        response = web.Response(status=result.status, headers=result.headers.copy(), body=result.body)
        label(response.headers, pending.call, result.status)
        return response

    async def status(self, request: web.BaseRequest, caller: Caller, call_id: str) -> web.Response:
        caller.need(KeyScope.INVOKE)
        wait = asked_window(request.headers) or _POLL_SECONDS
        if pending := self._own(caller, call_id):
            return await self._poll(pending, wait)
        return await self._ask_acceptor(request, f"/v2/nvcf/pexec/status/{call_id}", call_id, wait)

    async def position(self, request: web.BaseRequest, caller: Caller, call_id: str) -> web.StreamResponse:
        caller.need(KeyScope.QUEUES)
        if not (pending := self._own(caller, call_id)):
            return await self._ask_acceptor(request, request.path, call_id, 1)
        version = pending.call.version
        _, place = await self.queue_state(version.metadata.uid, call_id)
        ids = {"functionId": version.spec.function_id, "functionVersionId": version.id}
        return json_response(ids | {"positionInQueue": place})

    def _own(self, caller: Caller, call_id: str) -> Pending | None:
        pending = self.pending.get(call_id)
        return pending if pending and self._authenticator.sees(caller, pending.call.function) else None

    async def _ask_acceptor(
        self, request: web.BaseRequest, path: str, call_id: str, wait: int
    ) -> web.Response:
        name = call_id[:8]
        replica = self._state.replicas.get(name)
        if replica is None or name == self._owners.name or self._calls.from_peer(request.headers):
            raise ProblemError(
                404, "there is no such call: its id is wrong, it has expired, or its gateway is gone"
            )
        headers = {
            "Authorization": request.headers["Authorization"],
            PEER: replica.token,
            "NVCF-POLL-SECONDS": str(wait),
        }
        try:
            async with (
                asyncio.timeout(wait + 10),
                self.session.get(
                    URL(replica.url).with_path(path), headers=headers, allow_redirects=False
                ) as reply,
            ):
                response = web.Response(
                    status=reply.status, headers=passed(reply.headers), body=await reply.read()
                )
        except (aiohttp.ClientError, TimeoutError):
            raise ProblemError(504, "the gateway that accepted the call does not answer") from None
        if "NVCF-REQID" in reply.headers:
            stamp(response.headers, call_id, response.status)
        if VERSION in reply.headers:
            response.headers[VERSION] = reply.headers[VERSION]
        return response

    async def queue_state(self, version_id: str, call_id: str = "") -> tuple[int, int]:
        """The queue's depth, and a call's position in it."""
        if queue := self._owners.queues.get(version_id):
            return len(queue.waiting), queue.position(call_id)
        if not (owner := self._owners.owner(version_id)):
            return 0, 0
        url, query = f"{owner.url}/peer/queue", {"version": version_id, "call": call_id}
        try:
            async with (
                asyncio.timeout(5),
                self.session.get(url, params=query, headers={PEER: owner.token}) as reply,
            ):
                return msgspec.json.decode(await reply.read(), type=tuple[int, int])
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            raise ProblemError(503, "the queue's owner does not answer", 1) from None
