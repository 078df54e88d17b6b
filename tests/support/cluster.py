"""A real API server for tests and benchmarks, and the processes that they run against it."""

import asyncio
import contextlib
import functools
import inspect
import json
import sys
import time

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from moorage import install
from moorage.api.k8s.admission import CONFIGURATIONS
from moorage.api.k8s.pods import EPOCH, PODS
from moorage.api.meta import find_condition
from moorage.controller.components import all_components
from moorage.kube.client import MERGE, connect
from moorage.kube.credentials import Target
from moorage.kube.discovery import Discovery
from moorage.kube.errors import ConflictError, NotFoundError, StatusError
from moorage.runtime.component import Rule
from moorage.runtime.manifest_builders import account, user_of
from moorage.runtime.settings import Settings
from moorage.sandbox.binaries import ensure_binaries
from moorage.sandbox.control_plane import ControlPlane
from moorage.sandbox.processes import ChildProcess, free_port
from moorage.sandbox.setup import account_kubeconfig, admission_is_on, apply_all
from moorage.scheduling.webhook_manifests import ENFORCING_HOOK, WEBHOOK
from tests.support.builders import pod
from tests.support.forked_command import run_moorage

# These two leave work to kube-controller-manager, which most tests do without.
APISERVER_FLAGS = ("--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",)

ALWAYS_INSTALLED = {"CustomResourceDefinition", "Namespace", "ServiceAccount", "ClusterRole", "Role"}
ALWAYS_INSTALLED |= {"ClusterRoleBinding", "RoleBinding"}
POLICY_KINDS = ("ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding")

# Emptied after each test, with every custom kind. Owners come before what they own.
WIPED = [
    *(("apps/v1", kind) for kind in ("Deployment", "StatefulSet", "ReplicaSet")),
    ("batch/v1", "Job"),
    ("policy/v1", "PodDisruptionBudget"),
    *(
        ("v1", kind)
        for kind in ("Pod", "Node", "PersistentVolumeClaim", "PersistentVolume", "ResourceQuota", "Event")
    ),
    *(("storage.k8s.io/v1", kind) for kind in ("StorageClass", "CSINode", "CSIDriver", "CSIStorageCapacity")),
    ("coordination.k8s.io/v1", "Lease"),
    *(("resource.k8s.io/v1", kind) for kind in ("ResourceClaim", "ResourceClaimTemplate")),
    *(("resource.k8s.io/v1", kind) for kind in ("ResourceSlice", "DeviceClass")),
]


async def eventually(check, seconds=40):
    """The first true result of `check`. An async one costs a server work, so it is asked ever less often."""
    deadline, pause = time.monotonic() + seconds, 0.05
    while True:
        if inspect.isawaitable(result := check()):
            result, pause = await result, min(pause * 1.2, 0.25)
        if result:
            return result
        assert time.monotonic() < deadline, (
            f"still false after {seconds} s: {inspect.getsource(check).strip()}"
        )
        await asyncio.sleep(pause)


async def in_parallel(calls, width=16):
    """Await every coroutine of an iterable, `width` at a time."""
    calls = iter(calls)

    async def worker():
        for call in calls:
            await call

    await asyncio.gather(*(worker() for _ in range(width)))


@contextlib.contextmanager
def installed_control_plane(folder, flags=APISERVER_FLAGS, hosts=()):
    plane = ControlPlane(folder, ensure_binaries(), apiserver_flags=flags, hosts=hosts)

    async def apply():
        async with connect(Target(plane.kubeconfig)) as client:
            # A test that wants the webhook or the policies asks for them: see `start_with_webhook`.
            await apply_all(
                client, [m for m in install.manifests(Settings()) if m["kind"] in ALWAYS_INSTALLED]
            )

    try:
        plane.etcd.start()
        plane.apiserver.start()
        plane.wait_until_ready()
        asyncio.run(apply())
        yield plane
    finally:
        plane.stop()


@contextlib.asynccontextmanager
async def empty_cluster(folder, flags=APISERVER_FLAGS):
    """A cluster of the test's own, with nothing of Moorage in it."""
    plane = ControlPlane(folder / "plane", ensure_binaries(), apiserver_flags=flags)
    try:
        plane.etcd.start()
        plane.apiserver.start()
        plane.wait_until_ready()
        async with connect(Target(plane.kubeconfig)) as client:
            cluster = Cluster(plane, client, folder)
            yield cluster
            cluster.stop_processes()
    finally:
        plane.stop()


class Server(ChildProcess):
    """A long-running command of Moorage's, with its HTTP port."""

    def __init__(self, name, kubeconfig, log, flags, env=None):
        self.url = f"http://127.0.0.1:{free_port()}"
        command = [sys.executable, "-m", "moorage", name, f"--kubeconfig={kubeconfig}"]
        super().__init__(name, [*command, f"--listen={self.url.removeprefix('http://')}", *flags], log, env)

    async def ready(self):
        await asyncio.to_thread(self.wait_until_serving, f"{self.url}/readyz")
        return self

    async def get(self, path):
        async with aiohttp.request("GET", self.url + path) as response:
            return await response.text()

    async def metric(self, name, **labels):
        """The sum of the samples of that name that have these labels."""
        text = await self.get("/metrics" if name.startswith("hami_") else "/metrics?cards=false")
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    async def sees_cards(self, count):
        """Each kind has its own watch, so what is created after a node may reach a controller before it."""

        async def check():
            return round(await self.metric("moorage_cards")) == count

        await eventually(check)


Controller = functools.partial(Server, "controller")


class Cluster:
    """An administrator's hands on the cluster. Objects go in and come out as plain dicts."""

    def __init__(self, plane, client, logs):
        self.plane, self.client, self.logs = plane, client, logs
        self.discovery = Discovery(client)
        self.processes = []
        self.admission = []

    async def path(self, manifest, subresource="", *, collection=False):
        kind, meta = await self.discovery.kind(manifest["apiVersion"], manifest["kind"]), manifest["metadata"]
        namespace = meta.get("namespace", "default") if kind.namespaced else ""
        return kind.path(namespace, "" if collection else meta["name"], subresource)

    async def create(self, *manifests):
        """Create in order, and return the last as stored."""
        for manifest in manifests:
            stored = await self.client.call("POST", await self.path(manifest, collection=True), manifest)
        return json.loads(stored)

    async def create_many(self, manifests):
        await in_parallel(self.create(manifest) for manifest in manifests)

    async def apply(self, *manifests):
        await apply_all(self.client, manifests)

    async def namespace(self, name, labels=None):
        await self.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels or {}}}
        )

    async def get(self, manifest):
        """The stored object that `manifest` names, or None."""
        with contextlib.suppress(NotFoundError):
            return json.loads(await self.client.call("GET", await self.path(manifest)))

    async def list(self, api_version, kind, **params):
        path = (await self.discovery.kind(api_version, kind)).path()
        items = json.loads(await self.client.call("GET", path, params=params))["items"]
        return [item | {"apiVersion": api_version, "kind": kind} for item in items]

    async def events(self, name):
        """The messages about an object, by reason."""
        found = await self.list("v1", "Event", fieldSelector=f"involvedObject.name={name}")
        return {event["reason"]: event["message"] for event in found}

    async def patch(self, manifest, patch, subresource="", content_type=MERGE):
        path = await self.path(manifest, subresource)
        return json.loads(await self.client.call("PATCH", path, patch, content_type=content_type))

    async def delete(self, manifest, grace=0):
        options = {"gracePeriodSeconds": grace, "propagationPolicy": "Background"}
        await self.client.call("DELETE", await self.path(manifest), options)

    async def bound(self, name, namespace="default"):
        """The pod, typed, once it is bound."""

        async def check():
            pod = await self.client.get(PODS, name, namespace)
            return pod if pod and pod.spec.node_name else None

        return await eventually(check)

    async def bound_count(self, count, seconds=60):
        """All bound pods, once there are at least `count`."""

        async def check():
            pods = await self.client.list(PODS, params={"fieldSelector": "spec.nodeName!="})
            return pods if len(pods) >= count else None

        return await eventually(check, seconds)

    async def waiting(self, name, namespace="default", saying=""):
        """The pod's PodScheduled=False condition, once it has one with that in its message."""

        async def check():
            pod = await self.client.get(PODS, name, namespace)
            assert not pod.spec.node_name, f"{name} was bound to {pod.spec.node_name}"
            condition = find_condition(pod.status.conditions, "PodScheduled")
            return condition if condition and saying in condition.message else None

        return await eventually(check)

    def run(self, process):
        """Start a process that is killed when the test ends."""
        self.processes.append(process)
        return process.start()

    async def start_controller(self, *settings, server=None, flags=(), env=None, wait=True):
        """`moorage controller` under the install's service account. Each setting is `section.key=value`."""
        kubeconfig = await account_kubeconfig(self.client, self.plane, install.CONTROLLER_ACCOUNT, server)
        log = self.logs / f"controller-{len(self.processes)}.log"
        controller = self.run(Controller(kubeconfig, log, [*(f"--set={s}" for s in settings), *flags], env))
        return await controller.ready() if wait else controller

    async def account(self, name, *rules):
        """The kubeconfig of a service account that has just these rights."""
        await self.apply(*account(name, rules))
        group, resources, verbs, names, _ = rules[0]
        wanted = {"group": group, "resource": resources[0], "verb": verbs[0], "name": "".join(names[:1])}
        review = {"spec": {"user": user_of(name), "resourceAttributes": wanted}}

        async def granted():
            # The API server's authorizer learns of roles and bindings by a watch.
            path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
            return json.loads(await self.client.call("POST", path, review))["status"]["allowed"]

        await eventually(granted)
        return await account_kubeconfig(self.client, self.plane, name)

    async def hami_account(self):
        return await self.account(
            "hami-device-plugin", Rule("", ("nodes", "pods"), ("get", "list", "watch", "patch"))
        )

    async def install_policies(self, *settings):
        """The guard, the fence and the agent's policy, until the test ends."""
        await self._install(POLICY_KINDS, settings)
        await eventually(self._policies_are_on)

    async def start_with_webhook(self, *settings, **options):
        """The policies, the webhook, and a controller that serves it, until the test ends."""
        settings = await self.install_webhook(*settings)
        listen = f"scheduling.webhook.listen={self.webhook_address}"
        controller = await self.start_controller(listen, *settings, **options)
        await eventually(self._policies_are_on)
        await eventually(lambda: admission_is_on(self.client))
        await eventually(self.webhook_fails_closed)
        return controller

    async def install_webhook(self, *settings):
        """The policies and the webhook, with nothing to serve it yet. Returns the install's settings."""
        self.webhook_address = f"127.0.0.1:{free_port()}"
        settings = (f"scheduling.webhook.url=https://{self.webhook_address}/webhook", *settings)
        await self._install(("Secret", "MutatingWebhookConfiguration", *POLICY_KINDS), settings)
        return settings

    async def webhook_fails_closed(self):
        return bool((await self.client.get(CONFIGURATIONS, WEBHOOK)).hook(ENFORCING_HOOK).rules)

    async def remove_admission(self):
        if not self.admission:
            return
        while self.admission:
            with contextlib.suppress(NotFoundError):
                await self.delete(self.admission.pop())

        async def off():
            return not any(await self._refusals())

        await eventually(off)

    async def _install(self, kinds, settings):
        wanted = [m for m in install.manifests(Settings(overrides=settings)) if m["kind"] in kinds]
        self.admission += wanted
        await self.apply(*wanted)

    async def _policies_are_on(self):
        return all((await self._refusals())[:2])

    async def _refusals(self):
        """Whether dry runs are stopped by the guard, the fence and the webhook."""
        binding = {"metadata": {"name": "probe", "annotations": {EPOCH: "0"}}, "target": {"name": "probe"}}
        found = []
        for path, body in (
            (PODS.path("default"), pod("probe", annotations={EPOCH: "0"})),
            (PODS.path("default", "probe", "binding"), binding),
            (PODS.path("default"), pod("probe", mib="1Gi")),
        ):
            try:
                await self.client.call("POST", path, body, params={"dryRun": "All"})
                found.append(False)
            except StatusError as error:
                found.append("moorage" in str(error).lower())
        return found

    def start_simulated_kubelet(self):
        command = [sys.executable, "-m", "moorage.sandbox.kubelet", self.plane.kubeconfig]
        return self.run(ChildProcess("kubelet", command, self.logs / "kubelet.log"))

    def start_controller_manager(self, *controllers, flags=()):
        """kube-controller-manager, with only the named controllers."""
        command = [*self.plane.controller_manager.command, f"--controllers={','.join(controllers)}"]
        command += ["--pvclaimbinder-sync-period=1s", *flags]
        return self.run(
            ChildProcess("kube-controller-manager", command, self.logs / "kube-controller-manager.txt")
        )

    def start_kube_scheduler(self, flags=(), **configuration):
        config = self.logs / "kube-scheduler.json"
        connection = {"kubeconfig": str(self.plane.kubeconfig), "qps": 5000, "burst": 5000}
        head = {"apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration"}
        body = {"clientConnection": connection, "leaderElection": {"leaderElect": False}, **configuration}
        config.write_text(json.dumps(head | body))
        command = [self.plane.binaries / "kube-scheduler", f"--config={config}", "--secure-port=0", *flags]
        return self.run(ChildProcess("kube-scheduler", command, self.logs / "kube-scheduler.txt"))

    async def moorage(self, *arguments):
        """Run a command as the administrator. Returns its exit code, stdout and stderr."""
        return await run_moorage(*arguments, f"--kubeconfig={self.plane.kubeconfig}")

    async def assert_audit_is_clean(self):
        code, out, err = await self.moorage("audit")
        assert code == 0, out + err

    def stop_processes(self):
        while self.processes:
            self.processes.pop().stop(0)

    async def wipe(self):
        self.stop_processes()
        await self.remove_admission()
        kinds = [custom.kind for component in all_components() for custom in component.kinds]
        for api_version, kind in [(kind.api_version, kind.name) for kind in kinds] + WIPED:
            items = await self.list(api_version, kind)
            await in_parallel(
                self._remove(item) for item in items if item["metadata"].get("namespace") != "kube-system"
            )

    async def _remove(self, item):
        with contextlib.suppress(NotFoundError, ConflictError):
            if item["metadata"].get("finalizers"):
                await self.patch(item, {"metadata": {"finalizers": None}})
            await self.delete(item)
