"""API keys. A key names the object that holds its hash, so a copied hash opens nothing."""

import hashlib
import secrets
from collections.abc import Sequence

from moorage import clock
from moorage.api.meta import ObjectMeta, moment
from moorage.api.v1alpha1.api_keys import ApiKey, KeyScope, KeySpec

PREFIX = "nvapi-"
DEFAULT_SCOPES = (KeyScope.INVOKE, KeyScope.QUEUES, KeyScope.LIST, KeyScope.LIST_DETAILS)


def digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def object_key(token: str) -> str:
    return "/".join(token.removeprefix(PREFIX).split("_")[:2])


def mint(
    namespace: str, name: str, scopes: Sequence[KeyScope], seconds: float, functions: Sequence[str] = ()
) -> tuple[str, ApiKey]:
    token = f"{PREFIX}{namespace}_{name}_{secrets.token_hex(32)}"
    spec = KeySpec(digest(token), tuple(scopes), moment(clock.now() + seconds), tuple(functions))
    return token, ApiKey(ObjectMeta(name, namespace), spec)
