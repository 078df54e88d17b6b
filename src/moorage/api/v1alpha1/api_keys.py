"""The ApiKey kind: what a caller of the gateway may do, and the hash of its key."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta

from moorage.api.crd import Column, CustomKind
from moorage.api.fields import PlainStatus
from moorage.api.meta import API, Kind, Object, Wire


class KeyScope(StrEnum):
    INVOKE = "invoke_function"
    QUEUES = "queue_details"
    LIST = "list_functions"
    LIST_DETAILS = "list_functions_details"
    REGISTER = "register_function"
    UPDATE = "update_function"
    DELETE = "delete_function"
    DEPLOY = "deploy_function"
    SECRETS = "update_secrets"
    LAUNCH_TASK = "launch_task"
    TASK_DETAILS = "task_details"
    CANCEL_TASK = "cancel_task"
    DELETE_TASK = "delete_task"
    LIST_TASKS = "list_tasks"
    LIST_EVENTS = "list_events"
    LIST_RESULTS = "list_results"
    REGISTRIES = "manage_registry_credentials"


class KeySpec(Wire):
    sha256: Annotated[str, Meta(pattern="^[0-9a-f]{64}$", max_length=64)]
    """The SHA-256 of the key. The key itself is not stored."""
    scopes: Annotated[tuple[KeyScope, ...], Meta(min_length=1, max_length=32)]
    """What it may do."""
    expires_at: Annotated[datetime, Meta(tz=True)]
    """When it stops working."""
    functions: Annotated[tuple[str, ...], Meta(max_length=256, description="Ids. Default: all.")] = ()


class ApiKey(Object):
    """A key to the gateway, for the functions of its namespace's team."""

    spec: KeySpec
    status: PlainStatus = msgspec.field(default_factory=PlainStatus)


API_KEYS = Kind(API, "ApiKey", "apikeys", ApiKey, namespaced=True)
API_KEY_DEFINITION = CustomKind(
    API_KEYS, (Column("Scopes", ".spec.scopes"), Column("Expires", ".spec.expiresAt"))
)
