"""The page's files, which hold no data and are open to all, and its two routes for data, which need a token.

The token travels in a header and never in a cookie, so no other site can make a browser send it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import TypeVar

import msgspec
import structlog
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from moorage.dashboard.pages import PodQuery, ScopeQuery, ViewQuery
from moorage.dashboard.scope import Scope
from moorage.dashboard.sign_in import SignIn
from moorage.dashboard.view import Viewer
from moorage.http.server import json_response
from moorage.kube.authentication import AccessError, bearer_token
from moorage.kube.errors import KubeError

log = structlog.get_logger()

Q = TypeVar("Q", bound=ScopeQuery)

PATH = "/dashboard/"
MOST_AT_ONCE = 32
_REVIEW_SECONDS = 5
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        # With these the browser itself refuses to turn any string into markup.
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def dashboard_routes(viewer: Viewer, sign_in: SignIn) -> list[web.RouteDef]:
    data = _DataRoutes(sign_in)
    routes = [
        web.get(f"{PATH}view", data.handler(ViewQuery, viewer.view)),
        web.get(f"{PATH}explanation", data.handler(PodQuery, viewer.explanation)),
        web.get("/", _to_the_page),
        web.get(PATH[:-1], _to_the_page),
    ]
    for file in resources.files(__package__).joinpath("static").iterdir():
        if kind := _TYPES.get(file.name.rpartition(".")[2]):
            path = PATH + file.name.removesuffix("index.html")
            routes.append(web.get(path, _file(file.read_bytes(), kind)))
    return routes


class _DataRoutes:
    def __init__(self, sign_in: SignIn) -> None:
        self._sign_in = sign_in
        self._places = asyncio.Semaphore(MOST_AT_ONCE)

    def handler(self, shape: type[Q], build: Callable[[Q, Scope], Awaitable[object]]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            if self._places.locked():
                return _refusal(429, f"{MOST_AT_ONCE} requests are being answered already")
            query = msgspec.convert(dict(request.query), shape, strict=False)
            async with self._places:
                response = await self._answer(request, query, build)
            response.headers.update(_HEADERS)
            return response

        return handle

    async def _answer(
        self, request: web.Request, query: Q, build: Callable[[Q, Scope], Awaitable[object]]
    ) -> web.Response:
        token = bearer_token(request.headers.get(hdrs.AUTHORIZATION, ""))
        try:
            async with asyncio.timeout(_REVIEW_SECONDS):
                scope = await self._sign_in.scope(token, query.team, query.namespace)
        except AccessError as error:
            return _refusal(error.status, str(error))
        except (KubeError, TimeoutError) as error:
            log.warning("token cannot be checked", error=str(error) or "no answer in time")
            return _refusal(503, "the API server cannot check the token now")
        answer = await build(query, scope)
        return _refusal(404, "there is no such pod in this view") if answer is None else json_response(answer)


def _refusal(status: int, message: str) -> web.Response:
    challenge = {hdrs.WWW_AUTHENTICATE: "Bearer"} if status == 401 else None
    return web.Response(status=status, text=f"{message}\n", headers=challenge)


def _file(body: bytes, content_type: str) -> Handler:
    async def serve(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)

    return serve


async def _to_the_page(_: web.Request) -> web.Response:
    # Relative, like every address in the page, so that a proxy may put it under any prefix.
    raise web.HTTPFound(PATH[1:])
