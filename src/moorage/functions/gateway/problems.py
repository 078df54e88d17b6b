"""The gateway's own errors, as application/problem+json. OpenAI's clients find their own form in `error`."""

import math
from collections.abc import Mapping
from http import HTTPStatus

import msgspec
from aiohttp import web

from moorage.api.v1alpha1.functions import Function
from moorage.errors import MoorageError

_TITLES = {status.value: status.phrase for status in HTTPStatus}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class ProblemError(MoorageError):
    def __init__(
        self,
        status: int,
        detail: str,
        retry_after: float = 0,
        source: str = "nvcf",
        *,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.retry_after = retry_after
        self.detail = detail[:2000].encode(errors="replace").decode()
        self.function: Function | None = None
        """The one that was called, if that is known, for the metrics."""
        self._source = source
        self._code = code or _OPENAI_CODES.get(status)
        self._headers = headers or {}

    def response(self) -> web.Response:
        title = _TITLES.get(self.status, "Error")
        kind = f"urn:{self._source}:problem-details:{title.lower().replace(' ', '-')}"
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {
            "message": self.detail,
            "type": _OPENAI_TYPES.get(self.status, usual),
            "param": None,
            "code": self._code,
        }
        body = msgspec.json.encode(
            {"type": kind, "title": title, "status": self.status, "detail": self.detail, "error": error}
        )
        headers = dict(self._headers)
        if self.retry_after:
            headers["Retry-After"] = str(math.ceil(self.retry_after))
        if self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return web.Response(
            body=body, status=self.status, headers=headers, content_type="application/problem+json"
        )
