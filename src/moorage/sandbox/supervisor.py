"""Starts a sandbox's processes in order, restarts any that stops, and stops them all at the end.

`python -m moorage.sandbox.supervisor FOLDER [--empty] [SETTING...]` is the detached form. It reports progress
on stdout, ending with READY or an error.
"""

import asyncio
import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path

from moorage import install
from moorage.api.k8s.nodes import NODES
from moorage.api.k8s.pods import PODS
from moorage.api.meta import find_condition
from moorage.dashboard import component as dashboard
from moorage.dashboard.routes import PATH
from moorage.documents import parse_documents
from moorage.errors import InputError, MoorageError, quoted
from moorage.functions import component as functions
from moorage.history.settings import URL_VARIABLE
from moorage.kube.client import Client, connect
from moorage.kube.credentials import Target
from moorage.kube.errors import ConflictError
from moorage.runtime.manifest_builders import user_of
from moorage.runtime.settings import Settings
from moorage.sandbox.binaries import ensure_binaries
from moorage.sandbox.cloud_setup import add_pool, cloud_settings
from moorage.sandbox.control_plane import ControlPlane, write_private
from moorage.sandbox.dra_drivers import GATES
from moorage.sandbox.fleet import example_fleet
from moorage.sandbox.folder import Folder, SandboxRecord
from moorage.sandbox.processes import ChildProcess, free_port
from moorage.sandbox.setup import account_kubeconfig, admission_is_on, apply_all, until

Progress = Callable[[str], None]
_READY, _FAILED = "READY", "FAILED "
# Kubernetes 1.34 has DeviceTaintRules only in this version.
_APISERVER_FLAGS = ("--runtime-config=resource.k8s.io/v1alpha3=true",)
_FIXED = (
    "install",
    "burst.providers.runpod",
    "functions.enabled",
    "functions.gateways",
    "scheduling.enabled",
    *(f"scheduling.webhook.{key}" for key in ("enabled", "allNamespaces", "listen", "url")),
)
"""Settings that join a sandbox's processes to each other, and keep its token from the real RunPod."""


def check_overrides(overrides: Sequence[str]) -> None:
    install.values(Settings(overrides=overrides))
    for path in (override.partition("=")[0] for override in overrides):
        for fixed in _FIXED:
            if f"{path}.".startswith(f"{fixed}.") or fixed.startswith(f"{path}."):
                raise InputError(f"--set {quoted(path)}: a sandbox sets {fixed} itself")


class LocalSandbox:
    def __init__(self, folder: Folder, state: SandboxRecord, binaries: Path, progress: Progress) -> None:
        self.folder, self.state, self._progress = folder, state, progress
        self.plane = ControlPlane(
            folder.path,
            binaries,
            port=state.ports.get("apiserver", 0),
            apiserver_flags=_APISERVER_FLAGS,
            gates=GATES,
        )
        self.state.ports["apiserver"] = self.plane.port
        self.endpoints = {"token": self.plane.token}
        self._viewer_token = self.plane.token_for(user_of(dashboard.ACCOUNT))
        self._processes: list[ChildProcess] = []

    def port(self, name: str) -> int:
        self.state.ports[name] = free_port(self.state.ports.get(name, 0))
        return self.state.ports[name]

    def run_module(self, name: str, module: str, *arguments: object, **env: str) -> ChildProcess:
        command = [sys.executable, "-m", module, *arguments]
        self._processes.append(ChildProcess(name, command, self.folder.logs / f"{name}.log", env).start())
        return self._processes[-1]

    async def start(self, *, empty: bool, overrides: Sequence[str]) -> None:
        plane = self.plane
        self._progress("Starting etcd and kube-apiserver")
        plane.etcd.start()
        plane.apiserver.start()
        await asyncio.to_thread(plane.wait_until_ready)
        plane.controller_manager.start()
        if (plane.binaries / plane.scheduler.name).exists():
            self._processes.append(plane.scheduler.start())
        else:
            self._progress(f"{plane.binaries} has no kube-scheduler, so pods with no card will stay Pending")
        async with connect(Target(plane.kubeconfig)) as client:
            self._progress("Installing Moorage, and starting its controller")
            webhook = f"127.0.0.1:{self.port('webhook')}"
            # The controller runs as a process here, so its Deployment has no pods.
            settings = [
                "install.replicas=0",
                "functions.gateways=0",
                "history.enabled=true",
                "scheduling.podGroupDefinition=true",
                "scheduling.gangsFromOwners=true",
                "scheduling.schedulerNames=[moorage, volcano]",
                f"scheduling.webhook.url=https://{webhook}/webhook",
            ]
            await apply_all(client, install.manifests(Settings(overrides=[*settings, *overrides])))
            self.run_module("kubelet", "moorage.sandbox.kubelet", plane.kubeconfig)
            settings += [*await self._start_cloud(client), f"scheduling.webhook.listen={webhook}"]
            await self._start_controller(client, [*settings, *overrides])
            await self._start_gateway(client, overrides)
            await until("its webhook", lambda: admission_is_on(client))
            await until("kube-controller-manager", lambda: _has_account(client, "default"))
            if not empty and not self.state.populated:
                self._progress("Adding simulated nodes and example workloads")
                await _populate(client)
                self.state.populated = True
        self.folder.save(self.state)
        write_private(self.folder.endpoints, json.dumps(self.endpoints, indent=2))
        path = shlex.quote(f"{plane.binaries}:{Path(sys.executable).parent}")
        write_private(
            self.folder.env,
            f'export KUBECONFIG={shlex.quote(str(plane.kubeconfig))}\nexport PATH={path}:"$PATH"\n'
            f"export MOORAGE_GATEWAY={self.endpoints['gateway']}\n",
        )

    async def _start_cloud(self, client: Client) -> list[str]:
        """Returns the controller's settings for it. Its API key is the administrator's token."""
        port, store = self.port("cloud"), self.folder.path / "cloud.json"
        cloud = self.run_module(
            "cloud", "moorage.sandbox.cloud", port, store, RUNPOD_API_KEY=self.plane.token
        )
        self.endpoints["cloud"] = f"http://127.0.0.1:{port}"
        await add_pool(client)
        await asyncio.to_thread(cloud.wait_until_serving, f"{self.endpoints['cloud']}/healthz")
        return cloud_settings(self.endpoints["cloud"])

    async def _start_controller(self, client: Client, settings: list[str]) -> None:
        address = f"127.0.0.1:{self.port('controller')}"
        kubeconfig = await account_kubeconfig(client, self.plane, install.CONTROLLER_ACCOUNT)
        flags = (f"--kubeconfig={kubeconfig}", f"--listen={address}", *(f"--set={s}" for s in settings))
        env = {"RUNPOD_API_KEY": self.plane.token, URL_VARIABLE: self.folder.history_url}
        controller = self.run_module("controller", "moorage", "controller", *flags, **env)
        self.endpoints["controller"] = f"http://{address}"
        # A browser sends a fragment to nobody, so the token reaches no server's log and no referrer.
        self.endpoints["dashboard"] = f"http://{address}{PATH}#token={self._viewer_token}"
        await asyncio.to_thread(controller.wait_until_serving, f"http://{address}/readyz")

    async def _start_gateway(self, client: Client, settings: Sequence[str]) -> None:
        address = f"127.0.0.1:{self.port('gateway')}"
        kubeconfig = await account_kubeconfig(client, self.plane, functions.ACCOUNT)
        flags = (f"--kubeconfig={kubeconfig}", f"--listen={address}", *(f"--set={s}" for s in settings))
        gateway = self.run_module("gateway", "moorage", "gateway", *flags)
        self.endpoints["gateway"] = f"http://{address}"
        await asyncio.to_thread(gateway.wait_until_serving, f"http://{address}/readyz")

    async def supervise(self) -> None:
        plane = self.plane
        while True:
            await asyncio.sleep(1)
            for process in (plane.etcd, plane.apiserver, plane.controller_manager, *self._processes):
                if not process.running:
                    self._progress(f"{process.name} stopped, and is started again (see {process.log})")
                    process.start()

    def stop(self) -> None:
        for process in reversed(self._processes):
            process.stop(8)
        self.plane.stop()


async def run_sandbox(
    folder: Folder, *, empty: bool, overrides: Sequence[str], progress: Progress, ready: Callable[[], None]
) -> None:
    """Runs until cancelled."""
    state = folder.open()
    with folder.locked():
        sandbox = LocalSandbox(folder, state, await asyncio.to_thread(ensure_binaries, progress), progress)
        try:
            await sandbox.start(empty=empty, overrides=overrides)
            await asyncio.to_thread(ready)
            await sandbox.supervise()
        finally:
            sandbox.stop()


def start_detached(folder: Folder, *, empty: bool, overrides: Sequence[str], progress: Progress) -> None:
    folder.open()
    folder.logs.mkdir(exist_ok=True)
    log = folder.logs / "supervisor.log"
    command = [sys.executable, "-m", __name__, str(folder.path), *["--empty"] * empty, *overrides]
    with log.open("ab") as errors:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        )
    assert child.stdout is not None
    try:
        for line in map(str.rstrip, child.stdout):
            if line == _READY:
                return
            if line.startswith(_FAILED):
                raise MoorageError(line.removeprefix(_FAILED))
            progress(line)
        raise MoorageError(f"the sandbox stopped while it was starting (see {log})")
    except BaseException:
        child.terminate()
        child.wait()
        raise


async def _has_account(client: Client, namespace: str) -> bool:
    """No pod can be created in a namespace before its default service account exists."""
    return b'"default"' in await client.call("GET", f"/api/v1/namespaces/{namespace}/serviceaccounts")


async def _populate(client: Client) -> None:
    for node in example_fleet():
        with contextlib.suppress(ConflictError):
            await client.create(NODES, node)
    examples = parse_documents(
        resources.files(__package__).joinpath("workloads.yaml").read_text(), "examples"
    )
    namespaces = [manifest["metadata"]["name"] for manifest in examples if manifest["kind"] == "Namespace"]
    await apply_all(client, examples[: len(namespaces)])

    async def open_for_pods() -> bool:
        untainted = not any(node.spec.taints for node in await client.list(NODES) if node.key in names)
        return untainted and all([await _has_account(client, namespace) for namespace in namespaces])

    async def decided() -> bool:
        pods = [pod for namespace in namespaces for pod in await client.list(PODS, namespace)]
        conditions = [find_condition(pod.status.conditions, "PodScheduled") for pod in pods]
        refused = sum(bool(condition and condition.status == "False") for condition in conditions)
        return refused + sum(pod.status.phase == "Running" for pod in pods) >= expected

    names = {node["metadata"]["name"] for node in example_fleet()}
    expected = sum(
        manifest["spec"].get("replicas", 1)
        for manifest in examples
        if manifest["kind"] not in ("Namespace", "Function")
    )
    await until("its nodes and namespaces", open_for_pods)
    await apply_all(client, examples[len(namespaces) :])
    await until("its example workloads", decided)


async def _run_detached(folder: Folder, *, empty: bool, overrides: Sequence[str]) -> None:
    def ready() -> None:
        print(_READY, flush=True)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    task = asyncio.current_task()
    assert task is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: task.cancelling() or task.cancel())
    try:
        await run_sandbox(
            folder,
            empty=empty,
            overrides=overrides,
            progress=lambda line: print(line, flush=True),
            ready=ready,
        )
    except MoorageError as error:
        print(f"{_FAILED}{error}", flush=True)
    except asyncio.CancelledError:
        return
    finally:
        # A closing loop shuts its wake-up socket before it drops its handlers.
        asyncio.get_running_loop().remove_signal_handler(signal.SIGTERM)


if __name__ == "__main__":
    given = [word for word in sys.argv[2:] if word != "--empty"]
    asyncio.run(_run_detached(Folder(Path(sys.argv[1])), empty="--empty" in sys.argv, overrides=given))
