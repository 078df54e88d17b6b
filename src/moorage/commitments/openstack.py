"""Calls to Keystone, Nova and Limes. Their libraries block, so each call runs in a thread."""

import asyncio
import ssl
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import msgspec

from moorage.api.k8s.config_data import SECRETS
from moorage.api.meta import SYSTEM_NAMESPACE
from moorage.api.v1alpha1.flavors import Flavor
from moorage.commitments.settings import KeystoneSettings
from moorage.commitments.state import Server
from moorage.errors import InputError, MoorageError
from moorage.kube.authentication import AccessError, Answers, token_digest
from moorage.kube.client import Client

R = TypeVar("R")

_KEYS = ("username", "password", "userDomainName", "projectName", "projectDomainName")
_PAGE = 1000
_CALL_SECONDS = 60
_THREADS = 8
# From this version on, a server comes with its flavor's size and extra specs.
_NOVA_VERSION = {"OpenStack-API-Version": "compute 2.47"}


class OpenStackError(MoorageError):
    """Keystone, Nova or Limes gave no usable answer."""


class Project(NamedTuple):
    id: str
    domain_id: str
    domain_name: str


class LimesCommitment(msgspec.Struct):
    """As Limes lists it. Times are Unix seconds."""

    service_type: str
    resource_name: str
    availability_zone: str
    amount: int
    expires_at: int
    uuid: str = ""
    unit: str = ""
    status: str = ""
    confirm_by: int | None = None
    confirmed_at: int | None = None


class _Commitments(msgspec.Struct):
    commitments: list[LimesCommitment] | None


class _Role(msgspec.Struct):
    name: str


class _Token(msgspec.Struct):
    roles: list[_Role] = []


class _Validation(msgspec.Struct):
    token: _Token


class _Flavor(msgspec.Struct):
    original_name: str
    vcpus: int
    ram: int
    disk: int = 0
    extra_specs: dict[str, str] = {}


class _Server(msgspec.Struct):
    id: str
    tenant_id: str
    flavor: _Flavor
    created: datetime
    name: str = ""
    status: str = ""
    metadata: dict[str, str] = {}
    host: str | None = msgspec.field(name="OS-EXT-SRV-ATTR:host", default=None)
    zone: str | None = msgspec.field(name="OS-EXT-AZ:availability_zone", default=None)


class _Servers(msgspec.Struct):
    servers: list[_Server]
    servers_links: list[dict[str, str]] = []


async def read_secret(client: Client, setting: str, name: str, keys: tuple[str, ...]) -> dict[str, str]:
    """Raises InputError, naming the setting, if the Secret is missing or lacks a key."""
    secret = await client.get(SECRETS, name, SYSTEM_NAMESPACE)
    where = f"commitments.{setting}: the Secret {SYSTEM_NAMESPACE}/{name}"
    if secret is None:
        raise InputError(f"{where} does not exist")
    values = {key: secret.data.get(key, b"").decode(errors="replace").rstrip("\n") for key in keys}
    if missing := [key for key, value in values.items() if not value]:
        raise InputError(f"{where} lacks {', '.join(missing)}")
    return values


class OpenStack:
    def __init__(self, client: Client, settings: KeystoneSettings) -> None:
        self._client, self._settings = client, settings
        self._keystone = f"{settings.url.rstrip('/').removesuffix('/v3')}/v3"
        self._threads = ThreadPoolExecutor(_THREADS, "openstack")
        self._session: Any = None
        self._verdicts: Answers[int] = Answers()

    async def credentials(self) -> dict[str, str]:
        return await read_secret(self._client, "keystone.secretRef", self._settings.secret_ref, _KEYS)

    async def check(self, token: str) -> None:
        """Raises AccessError unless the token is valid and carries one of the configured roles."""
        key, roles = token_digest(token), self._settings.roles
        if (verdict := self._verdicts.get(key)) is None:
            url = f"{self._keystone}/auth/tokens"
            status, body = await self._get(url, {"X-Subject-Token": token}, {"nocatalog": ""})
            verdict = 401
            if status != 404:
                held = _decode(status, body, _Validation, "Keystone").token.roles
                verdict = 200 if any(role.name in roles for role in held) else 403
            self._verdicts.put(key, verdict, allowed=verdict == 200)
        if verdict != 200:
            lacking = f"the token has none of the roles {', '.join(roles)}"
            raise AccessError(verdict, "the token is not valid" if verdict == 401 else lacking)

    async def servers(self, nova_url: str) -> dict[str, Server]:
        """Decoded here, since the SDK's objects would cost seconds for each listing of a large region."""
        found: dict[str, Server] = {}
        params = {"all_tenants": "1", "limit": str(_PAGE)}
        while True:
            reply = await self._get(f"{nova_url.rstrip('/')}/servers/detail", _NOVA_VERSION, params)
            page, known = _decode(*reply, _Servers, "Nova"), len(found)
            for vm in page.servers:
                size, os_type = vm.flavor, vm.metadata.get("os_type", "unknown")
                flavor = Flavor(size.original_name, size.vcpus, size.ram, size.disk, size.extra_specs)
                where = (vm.host or "", vm.zone or "")
                found[vm.id] = Server(
                    vm.id, vm.tenant_id, flavor, *where, vm.created, vm.name, vm.status, os_type
                )
            if len(found) == known or not page.servers_links:
                return found
            params["marker"] = page.servers[-1].id

    async def flavors(self, nova_url: str) -> list[Flavor]:
        """Private ones too."""

        def read(session: Any) -> list[Flavor]:
            compute = _connection(session, compute_endpoint_override=nova_url).compute
            found = compute.flavors(details=True, get_extra_specs=True, is_public="None")
            return [Flavor(f.name, f.vcpus, f.ram, f.disk, dict(f.extra_specs)) for f in found]

        return await self._call(read)

    async def projects(self) -> list[Project]:
        def read(session: Any) -> list[Project]:
            identity = _connection(session, identity_endpoint_override=self._keystone).identity
            names = {domain.id: domain.name for domain in identity.domains()}
            return [Project(p.id, p.domain_id, names.get(p.domain_id, "")) for p in identity.projects()]

        return await self._call(read)

    async def commitments(self, limes_url: str, project: Project) -> list[LimesCommitment] | None:
        """Those that are neither superseded nor expired. None if Limes does not know the project."""
        path = f"domains/{quote(project.domain_id, safe='')}/projects/{quote(project.id, safe='')}"
        status, body = await self._get(f"{limes_url.rstrip('/').removesuffix('/v1')}/v1/{path}/commitments")
        return None if status == 404 else _decode(status, body, _Commitments, "Limes").commitments or []

    async def _get(
        self, url: str, headers: Mapping[str, str] | None = None, params: Mapping[str, str] | None = None
    ) -> tuple[int, bytes]:
        reply = await self._call(
            lambda session: session.get(url, headers=dict(headers or {}), params=params, raise_exc=False)
        )
        return reply.status_code, reply.content

    async def _call(self, work: Callable[[Any], R]) -> R:
        loop = asyncio.get_running_loop()
        if self._session is None:
            keys = await self.credentials()
            self._session = await loop.run_in_executor(self._threads, _session, self._keystone, keys)
        try:
            return await loop.run_in_executor(self._threads, work, self._session)
        except Exception as error:
            if getattr(error, "http_status", None) != 401:
                raise OpenStackError(f"OpenStack cannot be read: {error}") from error
            # The Secret is read again, in case its password has been changed.
            self._session = None
            problem = "Keystone refused the credentials in commitments.keystone.secretRef (HTTP 401)"
            raise OpenStackError(problem) from error


def _session(keystone_url: str, keys: Mapping[str, str]) -> Any:
    """It logs in when it must. The libraries are slow to import, and most installations never call them."""
    from keystoneauth1 import session
    from keystoneauth1.identity import v3

    password = v3.Password(
        auth_url=keystone_url,
        username=keys["username"],
        password=keys["password"],
        user_domain_name=keys["userDomainName"],
        project_name=keys["projectName"],
        project_domain_name=keys["projectDomainName"],
    )
    # The system's authorities, as for every other call, and not those that come with `requests`.
    paths = ssl.get_default_verify_paths()
    verify = paths.cafile or paths.capath or True
    made = session.Session(password, verify=verify, timeout=_CALL_SECONDS, redirect=False, app_name="moorage")
    made.session.trust_env = False
    return made


def _connection(session: Any, **endpoints: str) -> Any:
    from openstack import connection

    return connection.Connection(session=session, **endpoints)


def _decode(status: int, body: bytes, shape: type[R], service: str) -> R:
    if status != 200:
        raise OpenStackError(f"{service} answered HTTP {status}")
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.DecodeError as error:
        raise OpenStackError(f"{service}'s answer cannot be read: {error}") from error
