"""Modal as a provider: one Sandbox per instance. The SDK does its work on a thread of its own."""

import asyncio
import contextlib
import dataclasses
import ipaddress
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Iterator, Sequence
from typing import Any

import modal
import modal.exception as errors

from moorage.api.v1alpha1.pools import Egress, EgressMode
from moorage.burst.catalog import CPU, MEMORY, Price
from moorage.burst.provider import (
    Capabilities,
    CloudError,
    Fault,
    Instance,
    Listing,
    Order,
    Process,
    Provider,
    Setup,
    State,
)
from moorage.burst.providers import start_script
from moorage.burst.workload import Workload
from moorage.errors import InputError
from moorage.runtime.settings import Section

INSTALLATION_TAG, NAME_TAG, PRICE_TAG = (
    f"moorage.dev/{key}" for key in ("installation", "name", "hourly-usd")
)
LONGEST_LIFE_SECONDS = 24 * 3600
_BROAD_REGIONS = ("us", "eu", "ap")
_LEAST_VCPUS, _LEAST_MIB = 0.25, 128
_KILLED, _TIMED_OUT = 137, 124
_LARGEST_COMMAND = 2**16
_LARGEST_REQUEST = 120_000
"""A sandbox's arguments and variables share 128 KiB."""
_UNMOUNTABLE = ("/root", "/tmp")
_OUT_OF_MEMORY = ("memory_limit", "memory_thrashing")
_NOT_TO_REPEAT = ("timeout", "idle_timeout", "security_policy")
"""Endings that are no interruption, since another try would end alike."""
_BACKLOG_SECONDS = 1
_QUEUE_CHECK_SECONDS = 5
_STATES = {"created": State.QUEUED, "ready": State.RUNNING}
# ConflictError is an InvalidError, but is also what a sandbox that ends at once raises.
_FAULTS = (
    ((errors.AuthError, errors.PermissionDeniedError), Fault.AUTH),
    (errors.ResourceExhaustedError, Fault.QUOTA),
    (errors.ConflictError, Fault.UNKNOWN),
    (errors.InvalidError, Fault.INVALID_REQUEST),
    (errors.ImageBuildError, Fault.IMAGE_PULL),
)


class ModalSettings(Section):
    app: str = ""
    add_python: str = "3.11"
    """The Python to add to an image that cannot be imported as it is. Empty: none."""


class Modal(Provider):
    capabilities = Capabilities(
        egress_policy=True, logs=True, exec=True, connect=True, create_seconds=300, volumes=True
    )

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._settings = setup.read(ModalSettings)
        self._app_name = self._settings.app or setup.environ.get("MODAL_APP_NAME") or "moorage"
        self._token = [setup.environ.get(f"MODAL_TOKEN_{part}", "").strip() for part in ("ID", "SECRET")]
        if not all(self._token):
            raise InputError("MODAL_TOKEN_ID and MODAL_TOKEN_SECRET are not both set")
        self._opening = asyncio.Lock()
        self._client: Any = None
        self._app: Any = None
        self._known: dict[str, Instance] = {}

    def regions(self, declared: Sequence[str]) -> list[str]:
        return [",".join(dict.fromkeys(declared))]

    def objection(self, workload: Workload) -> str:
        if not (workload.command or workload.args):
            return "it does not run an image's CMD, so the pod needs spec.containers[0].command or args"
        if (workload.deadline_seconds or 0) > LONGEST_LIFE_SECONDS:
            return "activeDeadlineSeconds is over its limit of 24 hours"
        if odd := start_script.odd_variables(workload):
            return f"it takes only letters, digits and _ in a variable's name, and the pod has {odd[0]}"
        if problem := start_script.objection(workload) or _objection_to_claims(workload):
            return problem
        argv, env = command_of(workload)
        argv_size = sum(len(word.encode()) for word in argv)
        if argv_size > _LARGEST_COMMAND:
            return f"the command makes {argv_size} bytes, and it takes {_LARGEST_COMMAND}"
        env_size = sum(len(f"{name}={value}".encode()) for name, value in env.items())
        return start_script.too_large(workload, argv_size + env_size, _LARGEST_REQUEST)

    def quote(self, price: Price, region: str, workload: Workload, catalog: Sequence[Price]) -> float:
        rates = {row.accelerator_type: row.hourly_usd for row in catalog}
        total = super().quote(price, region, workload, catalog) if workload.gpus else 0
        total += rates.get(CPU, 0) * max(workload.vcpus, _LEAST_VCPUS)
        total += rates.get(MEMORY, 0) * max(workload.ram_mib, _LEAST_MIB) / 1024
        broad = all(name in _BROAD_REGIONS for name in region.split(","))
        return total * (1 if not region or price.region else 1.5 if broad else 1.75)

    async def create(self, order: Order) -> Instance:
        deadline = asyncio.get_running_loop().time() + order.seconds
        try:
            async with asyncio.timeout_at(deadline):
                with _translated():
                    app = await self._open()
                    image = await self._import(order.workload)
                    volumes = await self._volumes(order.workload)
        except TimeoutError:
            raise CloudError(Fault.UNAVAILABLE, "Modal is still importing the image") from None
        except CloudError as error:
            raise CloudError(Fault.UNAVAILABLE if error.unsettled else error.fault, str(error)) from None
        tags = {
            INSTALLATION_TAG: self.installation.id,
            NAME_TAG: order.name,
            PRICE_TAG: str(order.hourly_usd),
        }
        argv, env = command_of(order.workload)
        # The SDK returns only once the sandbox has left Modal's queue, and ends it if it is cancelled.
        creating = asyncio.ensure_future(
            modal.Sandbox.create.aio(
                *argv,
                app=app,
                image=image,
                name=order.name,
                tags=tags,
                env=env,
                volumes=volumes,
                client=self._client,
                **_options(order),
            )
        )
        try:
            with _translated():
                sandbox = await self._once_scheduled(creating, order.name, deadline)
        finally:
            creating.cancel()
            await asyncio.gather(creating, return_exceptions=True)
        instance = Instance(sandbox.object_id, order.name, State.PENDING, hourly_usd=order.hourly_usd)
        self._known[instance.id] = instance
        return instance

    async def _once_scheduled(self, creating: asyncio.Future[Any], name: str, deadline: float) -> Any:
        """The SDK's silence may also be a lost reply, so only Modal's own word makes it a shortage."""
        left = deadline - asyncio.get_running_loop().time()
        await asyncio.wait([creating], timeout=left - min(_QUEUE_CHECK_SECONDS, left / 4))
        is_queued = not creating.done() and await self._is_queued(name)
        if creating.done():
            return creating.result()
        if is_queued:
            raise CloudError(Fault.NO_CAPACITY, "it did not leave Modal's queue in time", unsettled=True)
        raise CloudError(Fault.UNKNOWN, "no answer in time")

    async def _is_queued(self, name: str) -> bool:
        query = {"app_id": self._app.app_id, "tags": {NAME_TAG: name}}
        # A refusal of this call must not pass for a refusal of the sandbox.
        with contextlib.suppress(CloudError), _translated():
            async for sandbox in modal.Sandbox.list.aio(client=self._client, **query):
                return (await self._describe(sandbox)).state is State.QUEUED
        return False

    async def _import(self, workload: Workload) -> Any:
        """Modal's older builders need Python in the image. It is not added at once, since it would replace
        the image's own.
        """
        try:
            image = _image(workload, None)
            await image.build.aio(self._app)
        except errors.ImageBuildError:
            if not self._settings.add_python:
                raise
            image = _image(workload, self._settings.add_python)
            await image.build.aio(self._app)
        return image

    async def _volumes(self, workload: Workload) -> dict[str, Any]:
        volumes = {}
        for mount in workload.claims:
            assert mount.storage is not None
            volume = modal.Volume.from_name(mount.storage.source, client=self._client)
            try:
                await volume.hydrate.aio(self._client)
            except errors.NotFoundError:
                problem = f"the claim {mount.claim} is mapped to {mount.storage.source}, which does not exist"
                raise CloudError(Fault.DENIED, problem) from None
            sub_path = f"/{mount.storage_path}" if mount.storage_path else None
            volumes[mount.path] = volume.with_mount_options(read_only=mount.read_only, sub_path=sub_path)
        return volumes

    async def instances(self, regions: Collection[str]) -> Listing:
        with _translated():
            query = {"app_id": (await self._open()).app_id, "tags": {INSTALLATION_TAG: self.installation.id}}
            sandboxes = [found async for found in modal.Sandbox.list.aio(client=self._client, **query)]
            found = await asyncio.gather(*map(self._listed, sandboxes))
        self._known = {instance.id: instance for instance in found if instance}
        return Listing([i for i in self._known.values() if self.installation.claim_of(i.name)])

    async def _listed(self, sandbox: Any) -> Instance | None:
        """The SDK's listing gives ids alone. Tags are read once, and the state only until it is running."""
        known = self._known.get(sandbox.object_id)
        if known and known.state is State.RUNNING and sandbox.returncode is None:
            return known
        with contextlib.suppress(errors.NotFoundError):
            return await self._describe(sandbox)
        return None

    async def _describe(self, sandbox: Any) -> Instance:
        if known := self._known.get(sandbox.object_id):
            name, price = known.name, known.hourly_usd
        else:
            tags = await sandbox.get_tags.aio()
            name, price = tags.get(NAME_TAG, ""), 0.0
            with contextlib.suppress(ValueError):
                price = float(tags.get(PRICE_TAG, ""))
        status = await sandbox.status.aio()
        if sandbox.returncode is None and status.state.value != "terminated":
            state = _STATES.get(status.state.value, State.PENDING)
            return Instance(sandbox.object_id, name, state, hourly_usd=price)
        return _ended(Instance(sandbox.object_id, name, State.GONE), status, sandbox.returncode)

    async def get(self, instance_id: str, region: str) -> Instance | None:
        with _translated(), contextlib.suppress(errors.NotFoundError):
            sandbox = await self._sandbox(instance_id)
            await sandbox.poll.aio()
            return await self._describe(sandbox)
        return None

    async def delete(self, instance_id: str, region: str) -> bool:
        with _translated(), contextlib.suppress(errors.NotFoundError):
            if instance_id:
                await (await self._sandbox(instance_id)).terminate.aio()
                return True
        return False

    async def logs(
        self, instance_id: str, *, tail: int | None, follow: bool, last: bool = False
    ) -> AsyncGenerator[bytes, None]:
        lines = asyncio.Queue[bytes | BaseException | None](1000)

        async def read(stream: Any) -> None:
            try:
                async for line in stream:
                    await lines.put(line.encode())
            except Exception as error:
                await lines.put(error)
            await lines.put(None)

        with _translated():
            sandbox = await self._sandbox(instance_id)
            readers = [asyncio.create_task(read(stream)) for stream in (sandbox.stdout, sandbox.stderr)]
            # Modal streams from the start, so a tail is what has come by the first pause.
            backlog, open_files = (
                deque[bytes](maxlen=tail) if follow and tail is not None else None,
                len(readers),
            )
            try:
                while open_files or backlog is not None:
                    item: bytes | BaseException | None = b""
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(
                            None if backlog is None else _BACKLOG_SECONDS * open_files
                        ):
                            item = await lines.get()
                    if isinstance(item, BaseException):
                        raise item
                    if item is None:
                        open_files -= 1
                    elif backlog is None:
                        yield item
                    elif item:
                        backlog.append(item)
                    else:
                        for line in backlog:
                            yield line
                        backlog = None
            finally:
                for reader in readers:
                    reader.cancel()

    async def exec(self, instance_id: str, command: Sequence[str], *, tty: bool) -> Process:
        with _translated():
            sandbox = await self._sandbox(instance_id)
            return _Command(sandbox, await sandbox.exec.aio(*command, text=False, pty=tty))

    async def connect(self, instance_id: str, port: int, *, public: bool) -> tuple[str, str]:
        with _translated():
            sandbox = await self._sandbox(instance_id)
            if public and (tunnel := (await sandbox.tunnels.aio()).get(port)):
                return tunnel.url, ""
            credentials = await sandbox.create_connect_token.aio(port=port)
            return credentials.url, credentials.token

    async def _open(self) -> Any:
        async with self._opening:
            self._client = self._client or await modal.Client.from_credentials.aio(*self._token)
            if self._app is None:
                self._app = await modal.App.lookup.aio(
                    self._app_name, client=self._client, create_if_missing=True
                )
        return self._app

    async def _sandbox(self, instance_id: str) -> Any:
        await self._open()
        return modal.Sandbox.from_id(instance_id, self._client)


class _Command:
    def __init__(self, sandbox: Any, process: Any) -> None:
        self._sandbox, self._process = sandbox, process

    async def stdout(self) -> AsyncIterator[bytes]:
        async for data in self._process.stdout:
            yield data

    async def stderr(self) -> AsyncIterator[bytes]:
        async for data in self._process.stderr:
            yield data

    async def write(self, data: bytes) -> None:
        if data:
            self._process.stdin.write(data)
        else:
            self._process.stdin.write_eof()
        await self._process.stdin.drain.aio()

    async def wait(self) -> int:
        code = await self._process.wait.aio()
        await self._sandbox.detach.aio()
        return int(code)


def _ended(instance: Instance, status: Any, returncode: int | None) -> Instance:
    """A program may exit with 137 or 124 itself, so Modal's own reason comes first."""
    reason = status.termination_reason.value if status.termination_reason else "unknown"
    code = returncode if status.exit_code is None else status.exit_code
    if reason in ("exited", "failed") or (reason == "unknown" and code not in (None, _KILLED, _TIMED_OUT)):
        return dataclasses.replace(instance, exit_code=code)
    if reason == "unknown":
        reason = "timeout" if code == _TIMED_OUT else "terminated"
    instance = dataclasses.replace(instance, message=": ".join(filter(None, (reason, status.message))))
    if reason in _OUT_OF_MEMORY:
        return dataclasses.replace(instance, exit_code=_KILLED)
    if reason == "start_failed":
        return dataclasses.replace(instance, fault=Fault.INVALID_REQUEST)
    if reason in _NOT_TO_REPEAT:
        return dataclasses.replace(instance, state=State.FAILED)
    return dataclasses.replace(instance, may_have_run=reason != "scheduling_timeout")


def command_of(workload: Workload) -> tuple[list[str], dict[str, str]]:
    """The sandbox's arguments and variables. The variables, and so the files, travel as a Modal Secret."""
    files = start_script.file_variables(workload)
    if not files:
        return [*workload.command, *workload.args], dict(workload.env)
    shell = ["/bin/sh", "-c", start_script.runner(files), "moorage"]
    return [*shell, *start_script.arguments(workload), *workload.args], {**workload.env, **files}


def _objection_to_claims(workload: Workload) -> str:
    sources = [mount.storage.source for mount in workload.claims if mount.storage]
    for mount in workload.claims:
        if mount.path in _UNMOUNTABLE:
            return f"it cannot mount the claim {mount.claim} at {mount.path}"
        if mount.storage and sources.count(mount.storage.source) > 1:
            return (
                f"it cannot mount its volume {mount.storage.source} twice, as the claim {mount.claim} needs"
            )
    return ""


def _image(workload: Workload, add_python: str | None) -> Any:
    login, secret = workload.login, None
    if login:
        secret = modal.Secret.from_dict(
            {"REGISTRY_USERNAME": login.username, "REGISTRY_PASSWORD": login.password}
        )
    image = modal.Image.from_registry(workload.image, secret, add_python=add_python)
    # Modal passes a sandbox's arguments to the image's entrypoint, which a pod's command replaces.
    return image.entrypoint([]) if workload.command else image


def _options(order: Order) -> dict[str, Any]:
    workload, offer, probe = order.workload, order.offer, order.workload.readiness
    count = f":{workload.gpus}" if workload.gpus > 1 else ""
    if probe:
        probe = modal.Probe.with_exec(*probe.command) if probe.command else modal.Probe.with_tcp(probe.port)
    return {
        # With files, the shell enters the folder, since it may be one that the shell makes.
        "workdir": None if start_script.file_variables(workload) else workload.working_dir or None,
        "gpu": offer.accelerator_id + count if workload.gpus else None,
        # Modal counts physical cores, of two vCPUs each.
        "cpu": max(workload.vcpus, _LEAST_VCPUS) / 2,
        "memory": max(workload.ram_mib, _LEAST_MIB),
        "region": offer.region.split(",") if offer.region else None,
        "timeout": min(workload.deadline_seconds or LONGEST_LIFE_SECONDS, LONGEST_LIFE_SECONDS),
        "encrypted_ports": [port.number for port in workload.published],
        "readiness_probe": probe,
        "outbound_policy": _outbound_policy(order.egress),
    }


def _outbound_policy(egress: Egress) -> Any:
    """Also for mode Blocked, since `block_network` would cut the pod off from its own ports too."""
    if egress.mode is EgressMode.OPEN:
        return None
    networks, domains = [], []
    for target in egress.targets:
        try:
            networks.append(str(ipaddress.ip_network(target, strict=False)))
        except ValueError:
            domains.append(target)
    routes = [modal.OutboundRoute.ip(cidrs=networks)] if networks else []
    routes += [modal.OutboundRoute.tls(domains=domains)] if domains else []
    return modal.OutboundPolicy(routes=[*routes, modal.OutboundRoute.any().block()])


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (errors.Error, OSError) as error:
        fault = next((fault for kinds, fault in _FAULTS if isinstance(error, kinds)), Fault.UNKNOWN)
        raise CloudError(fault, f"{type(error).__name__}: {error}") from None
