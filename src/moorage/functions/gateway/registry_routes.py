"""NVCF's registry credentials, over RegistryLogin objects. Each owns a pull Secret."""

import base64
import binascii
from typing import Annotated

import msgspec
from aiohttp.web import BaseRequest
from msgspec import Meta

from moorage.api.k8s.config_data import SECRETS
from moorage.api.meta import ObjectMeta, owned_by
from moorage.api.v1alpha1.api_keys import KeyScope
from moorage.api.v1alpha1.functions import Tags
from moorage.api.v1alpha1.registry_logins import (
    REGISTRY_LOGINS,
    TOKEN_KEY,
    ArtifactType,
    Hostname,
    RegistryLogin,
    RegistryLoginSpec,
    login_secret,
)
from moorage.errors import InputError, MoorageError, quoted
from moorage.functions.gateway.auth import Caller
from moorage.functions.gateway.context import Route, RouteContext, object_name
from moorage.functions.gateway.problems import ProblemError
from moorage.functions.gateway.wire import Body, Json

_ArtifactTypes = Annotated[tuple[ArtifactType, ...], Meta(min_length=1, max_length=3)]


class _LoginSecret(Body):
    name: Annotated[str, Meta(min_length=1, max_length=128)]
    value: Annotated[str, Meta(max_length=32768)]

    def data(self, hostname: str) -> dict[str, str]:
        try:
            _, colon, password = base64.b64decode(self.value, validate=True).decode().partition(":")
        except (binascii.Error, ValueError):
            colon = password = ""
        if not colon:
            raise InputError("secret.value must be USERNAME:PASSWORD in base64")
        config = {"auths": {hostname: {"auth": self.value}}}
        return {".dockerconfigjson": msgspec.json.encode(config).decode(), TOKEN_KEY: password}


class _CreateBody(Body):
    registry_hostname: Hostname
    artifact_types: _ArtifactTypes
    secret: _LoginSecret
    description: Annotated[str, Meta(max_length=256)] = ""
    tags: Tags = ()


class _UpdateBody(Body):
    secret: _LoginSecret | None = None
    artifact_type_enums: _ArtifactTypes | None = None


class RegistryRoutes(RouteContext):
    def routes(self) -> list[Route]:
        root, scopes = "/v2/nvcf/registry-credentials", (KeyScope.REGISTRIES,)
        return [
            Route("POST", root, self._create, scopes),
            Route("GET", root, self._list, scopes),
            Route("GET", root + "/{}", self._get, scopes),
            Route("PATCH", root + "/{}", self._update, scopes),
            Route("DELETE", root + "/{}", self._delete, scopes),
        ]

    def _visible(self, caller: Caller) -> list[RegistryLogin]:
        logins = () if caller.functions else self.state.logins.items.values()
        return [login for login in logins if self.authenticator.owns(caller, login.metadata.namespace)]

    def _find(self, caller: Caller, login_id: str) -> RegistryLogin:
        for login in self._visible(caller):
            if login.metadata.uid == login_id:
                return login
        raise ProblemError(404, f"there is no registry credential {quoted(login_id)}")

    def _view(self, login: RegistryLogin) -> Json:
        meta, spec = login.metadata, login.spec
        return {
            "registryCredentialId": meta.uid,
            "registryCredentialName": spec.name or meta.name,
            "ncaId": self.authenticator.account(meta.namespace),
            "registryName": spec.hostname,
            "registryHostname": spec.hostname,
            "artifactTypes": spec.artifact_types,
            "description": spec.description,
            "tags": spec.tags,
            "provisionedBy": "USER",
            "createdAt": meta.creation_timestamp,
        }

    async def _create(self, request: BaseRequest, caller: Caller) -> Json:
        namespace = self.home(request, caller)
        body = await self.body(request, caller, _CreateBody)
        data = body.secret.data(body.registry_hostname)
        name = object_name(body.registry_hostname)
        spec = RegistryLoginSpec(
            body.registry_hostname,
            body.artifact_types,
            login_secret(name),
            body.secret.name,
            body.description,
            body.tags,
        )
        login = await self.client.create(REGISTRY_LOGINS, RegistryLogin(ObjectMeta(name, namespace), spec))
        try:
            await self.client.create(SECRETS, _secret(login, data))
        except MoorageError:
            await self.client.delete(REGISTRY_LOGINS, login)
            raise
        self.state.logins.record(login)
        return {"registryCredential": self._view(login)}

    async def _list(self, request: BaseRequest, caller: Caller) -> Json:
        wanted = set(request.query.getall("artifactType", ()))
        if "USER" not in request.query.getall("provisionedBy", ("USER",)):
            return {"registryCredentials": []}
        logins = [one for one in self._visible(caller) if not wanted or wanted & set(one.spec.artifact_types)]
        return {"registryCredentials": [self._view(login) for login in logins]}

    async def _get(self, _: BaseRequest, caller: Caller, login_id: str) -> Json:
        return {"registryCredential": self._view(self._find(caller, login_id))}

    async def _update(self, request: BaseRequest, caller: Caller, login_id: str) -> Json:
        login = self._find(caller, login_id)
        body = await self.body(request, caller, _UpdateBody)
        meta, spec = login.metadata, login.spec
        if spec.secret_name != login_secret(meta.name):
            raise InputError("the credential names a Secret of its own, so it cannot be changed here")
        if body.secret:
            secret = {"apiVersion": "v1", "kind": "Secret", **_secret(login, body.secret.data(spec.hostname))}
            await self.client.call("PUT", SECRETS.path(meta.namespace, spec.secret_name), secret)
        changes = {
            "name": body.secret.name if body.secret else spec.name,
            "artifactTypes": list(dict.fromkeys((*spec.artifact_types, *(body.artifact_type_enums or ())))),
        }
        login = await self.client.patch(REGISTRY_LOGINS, login, {"spec": changes})
        self.state.logins.record(login)
        return {"registryCredential": self._view(login)}

    async def _delete(self, _: BaseRequest, caller: Caller, login_id: str) -> None:
        await self.client.delete(REGISTRY_LOGINS, self._find(caller, login_id))


def _secret(login: RegistryLogin, data: dict[str, str]) -> Json:
    meta = {
        "name": login.spec.secret_name,
        "namespace": login.metadata.namespace,
        "ownerReferences": [owned_by(REGISTRY_LOGINS, login)],
    }
    return {"metadata": meta, "type": "kubernetes.io/dockerconfigjson", "stringData": data}
