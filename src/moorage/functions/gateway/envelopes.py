"""NVCF's older form of polling, under /v2/nvcf/exec, which wraps a call and its result in JSON."""

from typing import Annotated

import msgspec
from aiohttp import web

from moorage.api.v1alpha1.functions import LONGEST_WINDOW_SECONDS
from moorage.errors import InputError
from moorage.functions.gateway.auth import Caller
from moorage.functions.gateway.calls import asked_window
from moorage.functions.gateway.context import Route, RouteContext
from moorage.functions.gateway.wire import Body, Nothing

_POLL_SECONDS = 60


class _RequestHeader(Body):
    poll_duration_seconds: Annotated[int, msgspec.Meta(ge=0, le=LONGEST_WINDOW_SECONDS)] | None = None
    input_asset_references: Nothing | None = None
    metering_data: Nothing | None = None


class _Envelope(Body):
    request_body: msgspec.Raw
    request_header: _RequestHeader | None = None


class EnvelopeRoutes(RouteContext):
    def routes(self) -> list[Route]:
        root = "/v2/nvcf/exec"
        return [
            Route("POST", root + "/functions/{}", self._call),
            Route("POST", root + "/functions/{}/versions/{}", self._call),
            Route("GET", root + "/status/{}", self._status),
        ]

    async def _call(
        self, request: web.BaseRequest, caller: Caller, function: str, version: str = ""
    ) -> web.Response:
        call = await self.calls.accept(request, caller, function, version)
        try:
            envelope = msgspec.json.decode(call.body, type=_Envelope)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self.calls.end(call, 400)
            raise InputError(f"the body is not an envelope with a requestBody: {error}") from None
        body = bytes(envelope.request_body)
        self.calls.held_bytes.add(caller.account, len(body) - len(call.body))
        call.body = body
        call.headers["Content-Type"] = "application/json"
        asked = envelope.request_header.poll_duration_seconds if envelope.request_header else None
        wait = (asked_window(request.headers) or _POLL_SECONDS) if asked is None else max(asked, 1)
        return _wrapped(await self.polling.submit(call, wait))

    async def _status(self, request: web.BaseRequest, caller: Caller, call_id: str) -> web.Response:
        return _wrapped(await self.polling.status(request, caller, call_id))


def _wrapped(polled: web.Response) -> web.Response:
    """An error stays a problem document."""
    if polled.status >= 400:
        return polled
    envelope: dict[str, object] = {"reqId": polled.headers["NVCF-REQID"], "status": "pending-evaluation"}
    if polled.status != 202:
        body = polled.body if isinstance(polled.body, bytes) else b""
        try:
            result: object = msgspec.json.decode(body, type=msgspec.Raw)
        except (msgspec.DecodeError, RecursionError):
            result = body.decode(errors="replace")
        envelope |= {"status": "fulfilled", "percentComplete": 100, "response": result}
    headers = polled.headers.copy()
    headers.popall("Content-Length", None)
    headers["Content-Type"] = "application/json"
    return web.Response(status=polled.status, headers=headers, body=msgspec.json.encode(envelope))
