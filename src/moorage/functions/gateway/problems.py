"""The gateway's own errors, as application/problem+json."""

import math
from http import HTTPStatus

import msgspec
from aiohttp import web

from moorage.errors import MoorageError

_TITLES = {status.value: status.phrase for status in HTTPStatus}


class ProblemError(MoorageError):
    def __init__(self, status: int, detail: str, retry_after: float = 0, source: str = "nvcf") -> None:
        super().__init__(detail)
        self.status, self.retry_after, self._source = status, retry_after, source

    def response(self) -> web.Response:
        title = _TITLES.get(self.status, "Error")
        kind = f"urn:{self._source}:problem-details:{title.lower().replace(' ', '-')}"
        detail = str(self)[:2000].encode(errors="replace").decode()
        body = msgspec.json.encode({"type": kind, "title": title, "status": self.status, "detail": detail})
        headers = {"Retry-After": str(math.ceil(self.retry_after))} if self.retry_after else {}
        if self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return web.Response(
            body=body, status=self.status, headers=headers, content_type="application/problem+json"
        )
