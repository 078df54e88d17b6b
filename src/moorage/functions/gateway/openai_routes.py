"""One base URL for all of a team's language models: the body's `model` says which function gets the call."""

from typing import Any

from aiohttp import web

from moorage.api.fields import seconds
from moorage.api.v1alpha1.api_keys import KeyScope
from moorage.api.v1alpha1.functions import Function
from moorage.functions.gateway.auth import Authenticator, Caller
from moorage.functions.gateway.calls import Calls
from moorage.functions.gateway.models import SESSION, Models, check_path, read_prompt, unknown_model
from moorage.functions.state import FunctionsState
from moorage.http.server import json_response

MODELS = "/v1/models"


class OpenAiRoutes:
    def __init__(self, state: FunctionsState, authenticator: Authenticator, calls: Calls) -> None:
        self._authenticator = authenticator
        self._calls = calls
        self._models = Models(state, authenticator)

    async def infer(self, request: web.BaseRequest, caller: Caller, path: str) -> web.StreamResponse:
        calls = self._calls
        caller.need(KeyScope.INVOKE)
        body = await calls.hold(request, caller)
        try:
            prompt = read_prompt(path, body, request.headers.get(SESSION, ""))
            function, prompt.model = self._models.find(caller, prompt.model)
            version_id = request.headers.get("function-version-id", "")
            call = calls.begin(request, caller, function, version_id, prompt.model)
            assert call.version.spec.llm is not None
            check_path(call.version.spec.llm, request.method, path)
        except BaseException:
            calls.release(caller, body)
            raise
        _, mark, query = request.raw_path.partition("?")
        call.target = path + mark + query
        call.body = body
        call.prompt = prompt
        return await calls.pass_on(request, call)

    def models(self, request: web.BaseRequest, caller: Caller, only: Function | None = None) -> web.Response:
        """Those that are scaled to zero are listed too, since a call wakes them."""
        caller.need(KeyScope.INVOKE, KeyScope.LIST, KeyScope.LIST_DETAILS)
        visible = self._models.visible(caller)
        listed = {name: self._view(name, one) for name, one in visible.items() if only in (None, one)}
        name = request.path.removeprefix(MODELS).removeprefix("/")
        if not name:
            return json_response({"object": "list", "data": list(listed.values())})
        if name not in listed:
            raise unknown_model(name)
        return json_response(listed[name])

    def _view(self, name: str, function: Function) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": int(seconds(function.metadata.creation_timestamp, 0)),
            "owned_by": self._authenticator.account(function.metadata.namespace),
        }
