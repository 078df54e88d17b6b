"""What the management routes share: reading a body, naming an object, and storing secrets."""

import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import msgspec
from aiohttp import web

from moorage.api.k8s.config_data import SECRETS
from moorage.api.meta import Kind, Object, owned_by
from moorage.api.v1alpha1.api_keys import KeyScope
from moorage.errors import InputError
from moorage.functions.decisions.pods import managed_secret
from moorage.functions.gateway.auth import Authenticator, Caller
from moorage.functions.gateway.calls import MIB, Calls
from moorage.functions.gateway.polling import Polling
from moorage.functions.gateway.problems import ProblemError
from moorage.functions.gateway.wire import SecretValue, secrets_file, without_nulls
from moorage.functions.settings import FunctionSettings
from moorage.functions.state import FunctionsState
from moorage.http.server import DEEPEST_BODY, too_deep
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError

B = TypeVar("B")


class Route(NamedTuple):
    method: str
    path: str
    """Each `{}` is an id, passed to the handler after the request and the caller."""
    handler: Callable[..., Awaitable[object]]
    """Returns a response, a body for JSON, or None for 204."""
    scopes: tuple[KeyScope, ...] = ()


def object_name(display: str) -> str:
    return f"{re.sub('[^a-z0-9]+', '-', display.lower())[:40].strip('-')}-{secrets.token_hex(4)}"


@dataclass
class RouteContext:
    client: Client
    state: FunctionsState
    authenticator: Authenticator
    calls: Calls
    polling: Polling
    settings: FunctionSettings

    async def body(self, request: web.BaseRequest, caller: Caller, shape: type[B]) -> B:
        data = await self.calls.hold(request, caller, MIB)
        self.calls.release(caller, data)
        if too_deep(data):
            raise InputError(f"the body nests more than {DEEPEST_BODY} levels deep")
        try:
            return msgspec.convert(without_nulls(msgspec.json.decode(data)), shape)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(str(error)) from error

    def home(self, request: web.BaseRequest, caller: Caller) -> str:
        """The namespace for something new."""
        namespace = request.headers.get("Moorage-Namespace", caller.namespace)
        if not re.fullmatch("[a-z0-9][-a-z0-9]{0,62}", namespace):
            raise InputError("Moorage-Namespace is not a namespace's name")
        if caller.functions or not self.authenticator.owns(caller, namespace):
            raise ProblemError(403, f"the key cannot create anything in the namespace {namespace}")
        return namespace

    async def store_secrets(self, kind: Kind[Any], owner: Object, values: Sequence[SecretValue]) -> None:
        meta, name = owner.metadata, managed_secret(owner.metadata.name)
        secret = {
            "metadata": {
                "name": name,
                "namespace": meta.namespace,
                "ownerReferences": [owned_by(kind, owner)],
            },
            "stringData": {"secrets.json": secrets_file(values)},
        }
        try:
            await self.client.create(SECRETS, secret)
        except ConflictError:
            await self.client.call("PUT", SECRETS.path(meta.namespace, name), secret)
