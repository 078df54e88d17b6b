"""Creates what a function's author wrote, as a user with no more rights than that author.

The controller's own account may do more than a pod's author: the guard lets it write allocations, and a
cluster's policies often exempt it. So the API server gets a chart's objects and a pod with a `template` from
another user, who is bound in that one namespace.
"""

import asyncio
import contextlib

from moorage.api.meta import Kind, Object
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError, ForbiddenError

USER = "moorage:chart-installer"
ROLE = "moorage-chart-installer"
RBAC = "rbac.authorization.k8s.io"
_ROLE_BINDINGS = Kind(f"{RBAC}/v1", "RoleBinding", "rolebindings", Object, namespaced=True)


async def bind(client: Client, namespace: str) -> None:
    binding = {
        "metadata": {"name": ROLE, "namespace": namespace},
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": ROLE},
        "subjects": [{"apiGroup": RBAC, "kind": "User", "name": USER}],
    }
    with contextlib.suppress(ConflictError):
        await client.create(_ROLE_BINDINGS, binding)


async def call(client: Client, method: str, path: str, body: object = None, *, strict: bool = False) -> bytes:
    """With `strict`, a field that the kind does not have is refused by name."""
    params = {"fieldValidation": "Strict"} if strict else None
    # A new RoleBinding takes a moment to count.
    for pause in (0.1, 0.4, 1.5):
        try:
            return await client.call(method, path, body, params=params, as_user=USER)
        except ForbiddenError as error:
            if f'"{USER}" cannot' not in str(error):
                raise
            await asyncio.sleep(pause)
    return await client.call(method, path, body, params=params, as_user=USER)
