"""The exchange with an instance or with a queue's owner. `relay` says which."""

from collections.abc import Awaitable
from typing import Generic, Protocol, TypeVar

import msgspec
from multidict import CIMultiDict

from moorage import clock
from moorage.functions.decisions.prompts import Prompt
from moorage.functions.decisions.tokens import ReplyMeter, StreamMeter
from moorage.functions.gateway.call import Call
from moorage.functions.gateway.headers import ACCEPTED, MISDIRECTED, PEER
from moorage.functions.gateway.problems import ProblemError
from moorage.functions.gateway.queue import Worker
from moorage.functions.gateway.token_usage import TokenUsage
from moorage.http.connection_pool import ConnectionPool, Content, NotSentError, Reader, Reply

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

_LOAD_ADAPTER = "/v1/load_lora_adapter"
_UNLOAD_ADAPTER = "/v1/unload_lora_adapter"


class MisdirectedError(Exception):
    """The other replica does not own the queue, and no container has seen the call."""

    def __init__(self, *, was_accepted: bool) -> None:
        self.was_accepted = was_accepted


class Carrier(Protocol[R_co]):
    """Each raises NotSentError if it cannot connect, and returns when the caller has had the whole reply."""

    def to_instance(self, call: Call, worker: Worker, headers: CIMultiDict[str]) -> Awaitable[R_co]: ...

    def to_owner(self, call: Call, url: str, headers: CIMultiDict[str]) -> Awaitable[R_co]: ...


class HttpCarrier(Generic[R]):
    def __init__(self, pool: ConnectionPool, usage: TokenUsage, read: Reader[R]) -> None:
        self._pool = pool
        self._usage = usage
        self._read = read

    def to_owner(self, call: Call, url: str, headers: CIMultiDict[str]) -> Awaitable[R]:
        def unless_misdirected(reply: Reply) -> Awaitable[R]:
            if reply.status == MISDIRECTED and PEER in reply.headers:
                raise MisdirectedError(was_accepted=ACCEPTED in reply.headers)
            return self._read(reply)

        return self._pool.exchange(url, call.method, _target(call), headers, call.body, unless_misdirected)

    def to_instance(self, call: Call, worker: Worker, headers: CIMultiDict[str]) -> Awaitable[R]:
        base = worker.url
        if call.prompt and call.version.spec.llm:
            return self._to_engine(call, call.prompt, worker, headers)
        return self._pool.exchange(
            base,
            call.method,
            _target(call),
            headers,
            call.body,
            lambda reply: self._read(_checked(call, base, reply)),
        )

    async def _to_engine(self, call: Call, prompt: Prompt, worker: Worker, headers: CIMultiDict[str]) -> R:
        base = worker.url
        if call.version.spec.llm and call.version.spec.llm.adapters:
            await self._load_adapter(call, prompt.model, worker)
        # The reply is read here, so it must not be compressed.
        headers["Accept-Encoding"] = "identity"
        headers["Content-Type"] = "application/json"
        metering = _Metering(call, prompt)

        def read(reply: Reply) -> Awaitable[R]:
            if reply.status == 404:
                # The engine has lost the adapter, so the next call loads it again.
                worker.adapters.pop(prompt.model, None)
            return self._read(metering.watch(_checked(call, base, reply)))

        try:
            return await self._pool.exchange(base, "POST", _target(call), headers, prompt.for_engine(), read)
        except NotSentError:
            metering.is_charged = False
            raise
        finally:
            if metering.is_charged:
                self._usage.count(call, prompt.model, metering.meter.tokens(), metering.first_output_at)

    async def _load_adapter(self, call: Call, name: str, worker: Worker) -> None:
        assert call.version.spec.llm is not None
        path = next((one.path for one in call.version.spec.llm.adapters if one.name == name), None)
        if path is None or worker.adapters.get(name) == path:
            return
        is_stale = name in worker.adapters

        async def refusal(reply: Reply) -> str:
            text = (await reply.content.readany()).decode(errors="replace")
            is_loaded = reply.status == 200 or "already been loaded" in text
            return "" if is_loaded else f"{reply.status} {text[:300]}"

        body = msgspec.json.encode({"lora_name": name, "lora_path": path})
        headers = {"Content-Type": "application/json"}
        if is_stale:
            await self._pool.exchange(worker.url, "POST", _UNLOAD_ADAPTER, headers, body, refusal)
        if why := await self._pool.exchange(worker.url, "POST", _LOAD_ADAPTER, headers, body, refusal):
            raise ProblemError(502, f"the engine did not load the adapter {name}: {why}")
        worker.adapters[name] = path


class _Metering:
    """What one call to an engine costs. With no reply, that is its estimated prompt."""

    def __init__(self, call: Call, prompt: Prompt) -> None:
        self._call = call
        self._prompt = prompt
        self._content: _MeteredContent | None = None
        self.meter = ReplyMeter(prompt)
        self.is_charged = True
        """False if the engine never got the call, or refused it."""

    @property
    def first_output_at(self) -> float | None:
        return self._content.first_output_at if self._content else None

    def watch(self, reply: Reply) -> Reply:
        """The reply for the caller, which is counted as it is read."""
        if reply.status >= 300:
            self.is_charged = False
            return reply
        shown = CIMultiDict(reply.headers)
        if shown.get("Content-Type", "").startswith("text/event-stream"):
            self.meter = StreamMeter(self._prompt)
            shown.popall("Content-Length", None)
        if self._call.reservation:
            shown.update(self._call.reservation.headers)
        self._content = _MeteredContent(reply.content, self.meter)
        return Reply(reply.status, shown, self._content, reply.reason)


class _MeteredContent:
    def __init__(self, content: Content, meter: ReplyMeter) -> None:
        self._content = content
        self._meter = meter
        self.first_output_at: float | None = None

    def is_eof(self) -> bool:
        return self._content.is_eof()

    def exception(self) -> BaseException | None:
        return self._content.exception()

    def read_nowait(self) -> bytes:
        """Only once all of it has come."""
        return self._feed(self._content.read_nowait()) + self._feed(b"")

    async def readany(self) -> bytes:
        while True:
            chunk = await self._content.readany()
            shown = self._feed(chunk)
            if shown or not chunk:
                return shown

    async def read(self) -> bytes:
        return self._feed(await self._content.read()) + self._feed(b"")

    def _feed(self, chunk: bytes) -> bytes:
        shown = self._meter.feed(chunk)
        if self.first_output_at is None and self._meter.has_output:
            self.first_output_at = clock.monotonic()
        return shown


def _target(call: Call) -> str:
    return call.target or call.version.spec.template.inference.path


def _checked(call: Call, base: str, reply: Reply) -> Reply:
    if PEER in reply.headers:
        raise ProblemError(502, f"the container's reply has the reserved header {PEER}")
    location = reply.headers.get("Location", "")
    if not location.startswith(f"{base}/"):
        return reply
    # A caller cannot reach the instance's own address.
    origin = f"{call.headers['X-Forwarded-Proto']}://{call.headers['X-Forwarded-Host']}"
    headers = CIMultiDict(reply.headers)
    headers["Location"] = origin + location.removeprefix(base)
    return reply._replace(headers=headers)
