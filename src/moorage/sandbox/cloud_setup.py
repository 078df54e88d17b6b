"""Joins the simulated cloud to a sandbox, as the NodePool `cloud`."""

import contextlib
import json

from moorage.api.crd import Manifest
from moorage.api.v1alpha1.pools import NODE_POOLS
from moorage.kube.client import Client
from moorage.kube.discovery import Discovery
from moorage.kube.errors import ConflictError

POOL: Manifest = {
    "metadata": {"name": "cloud", "annotations": {"moorage.dev/note": "Its cloud is simulated."}},
    "spec": {"providers": [{"name": "runpod"}], "burstAfter": "5s", "budget": {"maxHourlyUSD": 40}},
}

_RBAC = "rbac.authorization.k8s.io"
KUBELET_ACCESS: Manifest = {
    "apiVersion": f"{_RBAC}/v1",
    "kind": "ClusterRoleBinding",
    "metadata": {"name": "sandbox-apiserver-to-kubelet"},
    "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": "system:kubelet-api-admin"},
    "subjects": [{"apiGroup": _RBAC, "kind": "User", "name": "server"}],
}
"""What any real cluster has: the user in the API server's certificate may call kubelets."""


def cloud_settings(url: str) -> list[str]:
    """They keep the controller from every real cloud, whatever keys the user's environment holds."""
    runpod = {"url": f"{url}/v2", "proxyUrl": url + "/proxy/{id}/{port}"}
    spot = {"url": f"{url}/spot/v2", "proxyUrl": url + "/spot/proxy/{id}/{port}"}
    return [
        "burst.allowedProviders=[runpod, sandbox-spot]",
        f"burst.providers.sandbox-spot={json.dumps(spot)}",
        f"burst.providers.runpod={json.dumps(runpod)}",
        "burst.kubeletHost=127.0.0.1",
        "burst.pollSeconds=1",
        "burst.graceSeconds=10",
    ]


async def add_pool(client: Client) -> None:
    """A pool that is there already keeps the user's edits."""
    await Discovery(client).apply(KUBELET_ACCESS)
    with contextlib.suppress(ConflictError):
        await client.create(NODE_POOLS, POOL)
