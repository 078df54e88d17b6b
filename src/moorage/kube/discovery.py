"""Manifests of any kind: where the cluster serves them, and applying them."""

import msgspec

from moorage.api.crd import Manifest
from moorage.api.meta import Kind, Object
from moorage.kube.client import APPLY, Client
from moorage.kube.errors import NotFoundError


class _Served(msgspec.Struct):
    name: str
    kind: str
    namespaced: bool


class _Listing(msgspec.Struct):
    resources: list[_Served]


class Discovery:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._kinds: dict[tuple[str, str], Kind[Object]] = {}

    async def kind(self, api_version: str, name: str) -> Kind[Object]:
        if (api_version, name) not in self._kinds:
            body = await self._client.call("GET", f"/{'apis' if '/' in api_version else 'api'}/{api_version}")
            for served in msgspec.json.decode(body, type=_Listing).resources:
                if "/" not in served.name:
                    found = Kind(api_version, served.kind, served.name, Object, served.namespaced)
                    self._kinds[api_version, served.kind] = found
        if (api_version, name) not in self._kinds:
            raise NotFoundError(404, f"the cluster does not serve {name} in {api_version}")
        return self._kinds[api_version, name]

    async def apply(self, manifest: Manifest) -> None:
        """Server-side apply."""
        kind, meta = await self.kind(manifest["apiVersion"], manifest["kind"]), manifest["metadata"]
        path = kind.path(meta.get("namespace", "default") if kind.namespaced else "", meta["name"])
        params = {"fieldManager": "moorage-install", "force": "true"}
        await self._client.call("PATCH", path, manifest, params=params, content_type=APPLY)
