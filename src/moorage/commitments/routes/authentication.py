"""What the LIQUID and Nova routes share: a request id, authentication, and errors as plain text."""

import asyncio
import base64
import hmac
import re
from collections.abc import Awaitable, Callable

import msgspec
import structlog
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from moorage.commitments.controllers.batches import new_request_id
from moorage.commitments.openstack import OpenStack, read_secret
from moorage.errors import InputError, MoorageError
from moorage.kube.authentication import Access, AccessError, Action, Answers, bearer_token
from moorage.kube.client import Client
from moorage.placement.framework.steps import StepError

log = structlog.get_logger()
Route = Callable[[web.Request, str], Awaitable[web.Response]]
"""A handler that is also given the request's id."""

REQUEST_HEADER = "X-Request-ID"
MOST_WAITING = 256
_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_ANSWER_SECONDS = 30


def _text(status: int, message: str) -> web.Response:
    return web.Response(status=status, text=f"{message[:1000]}\n")


class UrlPassword:
    """Nova can be given only a URL. A password in it arrives as Basic authentication."""

    def __init__(self, client: Client, secret_name: str) -> None:
        self._client, self._secret_name = client, secret_name
        self._known: Answers[str] = Answers()

    async def read(self) -> str:
        if (password := self._known.get("")) is None:
            secret = await read_secret(self._client, "nova.secretRef", self._secret_name, ("password",))
            password = secret["password"]
            self._known.put("", password, allowed=True)
        return password

    async def admits(self, request: web.Request) -> bool:
        """False if the request has no password. Raises AccessError if it has a wrong one."""
        scheme, _, encoded = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        if scheme.lower() != "basic":
            return False
        try:
            given = base64.b64decode(encoded).partition(b":")[2]
        except ValueError:
            given = b""
        try:
            password = await self.read()
        except InputError as error:
            raise MoorageError(str(error)) from error
        if not hmac.compare_digest(given, password.encode()):
            raise AccessError(401, "the password is not the one in commitments.nova.secretRef")
        return True


class OpenStackAuthenticator:
    def __init__(self, access: Access, openstack: OpenStack | None) -> None:
        self._access, self._openstack = access, openstack
        self._working: set[asyncio.Task[web.Response]] = set()

    def guard(
        self,
        route: Route,
        action: Action | None,
        *,
        setting: str = "",
        on: bool = True,
        password: UrlPassword | None = None,
    ) -> Handler:
        """`action` is what a Kubernetes caller must be allowed; None lets anybody in.

        A caller that knows `password` needs no token.
        """

        async def answer(request: web.Request, request_id: str) -> web.Response:
            try:
                if action and not (password and await password.admits(request)):
                    await self._check(request, action)
                if not on:
                    return _text(503, f"this route is switched off by {setting}")
                return await route(request, request_id)
            except AccessError as error:
                return _text(error.status, str(error))
            except (InputError, msgspec.DecodeError, UnicodeDecodeError) as error:
                return _text(400, str(error))
            except MoorageError as error:
                log.warning("request failed", error=str(error))
                return _text(500 if isinstance(error, StepError) else 503, str(error))

        async def handler(request: web.Request) -> web.Response:
            given = request.headers.get(REQUEST_HEADER, "")
            request_id = given if _REQUEST_ID.fullmatch(given) else new_request_id()
            with structlog.contextvars.bound_contextvars(request_id=request_id):
                response = await self._in_time(lambda: answer(request, request_id))
                log.info("request", method=request.method, path=request.path[:200], status=response.status)
            response.headers[REQUEST_HEADER] = request_id
            return response

        return handler

    async def _in_time(self, answer: Callable[[], Awaitable[web.Response]]) -> web.Response:
        """A write is never abandoned half way, even if its caller has to be told to ask again."""
        if len(self._working) >= MOST_WAITING:
            return _text(429, f"{MOST_WAITING} requests are waiting already")
        task = asyncio.ensure_future(answer())
        self._working.add(task)
        task.add_done_callback(self._working.discard)
        await asyncio.wait([task], timeout=_ANSWER_SECONDS)
        return (
            task.result()
            if task.done()
            else _text(503, "the outcome is not known yet. Send the request again.")
        )

    async def _check(self, request: web.Request, action: Action) -> None:
        token = request.headers.get("X-Auth-Token", "")
        if token and self._openstack:
            await self._openstack.check(token)
        else:
            await self._access.check(
                token or bearer_token(request.headers.get(hdrs.AUTHORIZATION, "")), action
            )
