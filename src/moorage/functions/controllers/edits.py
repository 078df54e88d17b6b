"""Writes to a version's spec, which the controller, the gateway and the commands share."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from moorage import clock
from moorage.api.meta import moment
from moorage.api.v1alpha1.functions import VERSIONS, Deployment, FunctionVersion, Scale
from moorage.errors import InputError, MoorageError
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError, RefusedError

Edit = Callable[[FunctionVersion], dict[str, Any]]
"""Gives the fields of the spec to replace."""

_MOST_EDITS = 10


def new_deployment(scales: Sequence[Scale]) -> Deployment:
    now = moment(clock.now())
    return Deployment(str(uuid.uuid4()), tuple(scales), now, now)


async def change(client: Client, version: FunctionVersion, **fields: Any) -> FunctionVersion:
    """Replace fields of a version's spec, if it is still as shown."""
    spec = msgspec.structs.replace(version.spec, **fields)
    return await client.replace(VERSIONS, msgspec.structs.replace(version, spec=spec))


class GoneError(MoorageError):
    pass


class BusyError(MoorageError):
    pass


async def edit(client: Client, shown: FunctionVersion, fields: Edit) -> FunctionVersion:
    """Decides on the stored version, since the controller writes its status meanwhile."""
    for _ in range(_MOST_EDITS):
        fresh = await client.get(VERSIONS, shown.metadata.name, shown.metadata.namespace)
        if fresh is None or fresh.metadata.uid != shown.metadata.uid:
            raise GoneError(f"the version {shown.key} was deleted")
        try:
            return await change(client, fresh, **fields(fresh))
        except ConflictError:
            continue
        except RefusedError as error:
            raise InputError(str(error)) if error.code == 422 else error from None
    raise BusyError(f"the version {shown.key} keeps changing. Try again.")
