"""Manifests and hands for tests of bursting."""

import asyncio
import json
from datetime import datetime

from moorage.api.v1alpha1.node_claims import NODE_CLAIMS
from moorage.api.v1alpha1.routing import BURST, NEBULA, NEBULA_ENABLED, NEBULA_POOL
from moorage.burst.identity import Installation
from moorage.sandbox.cloud_setup import KUBELET_ACCESS
from tests.support.builders import pod
from tests.support.cluster import eventually
from tests.support.runpod import KEY

INSTALLATION = Installation("test")
AWKWARD_ARGS = ("echo \"a b\" 'c' $HOME", "")
AWKWARD_VALUE = 'it\'s "x"=y\\z\nsecond line ü'


def pool(name="cloud", providers=({"name": "runpod"},), budget=None, **spec):
    spec = {"providers": list(providers), "burstAfter": "0s", **spec}
    spec |= {} if budget is None else {"budget": {"maxHourlyUSD": budget}}
    return {
        "apiVersion": "moorage.dev/v1alpha1",
        "kind": "NodePool",
        "metadata": {"name": name},
        "spec": spec,
    }


def burst_pod(name, *, to="cloud", gpu=None, main=None, **options):
    """Its image is its name. With `gpu` it has Nebula's labels; without, it tries the fleet first."""
    labels = (
        {NEBULA_ENABLED: "true", NEBULA_POOL: to, f"{NEBULA}/accelerator-type": gpu} if gpu else {BURST: to}
    )
    manifest = pod(name, labels=labels, **({"cards": 1} | options))
    manifest["spec"]["containers"][0] |= {"image": name, **(main or {})}
    return manifest


def job_pod(name, script, **options):
    return burst_pod(name, main={"command": ["sh", "-c", script]}, **({"restartPolicy": "Never"} | options))


def with_volumes(manifest, **sources):
    """Each is mounted at /NAME."""
    spec = manifest["spec"]
    spec["volumes"] = [{"name": name, **source} for name, source in sources.items()]
    spec["containers"][0]["volumeMounts"] = [{"name": name, "mountPath": f"/{name}"} for name in sources]
    return manifest


def when(text):
    return datetime.fromisoformat(text).timestamp()


class Burst:
    def __init__(self, cluster, cloud):
        self.cluster, self.cloud, self.controller = cluster, cloud, None

    async def start(self, *settings, env=None, **options):
        """Only providers that have a local endpoint are allowed."""
        await self.cluster.apply(KUBELET_ACCESS)
        runpod = {"url": f"{self.cloud.url}/v2", "registryIdleSeconds": 1}
        usual = [
            "allowedProviders=[runpod]",
            f"providers.runpod={json.dumps(runpod)}",
            "kubeletHost=127.0.0.1",
        ]
        usual += [
            f"installationId={INSTALLATION.id}",
            "pollSeconds=0.3",
            "graceSeconds=2",
            "blockJitterSeconds=0",
        ]
        self.controller = await self.cluster.start_controller(
            *(f"burst.{setting}" for setting in (*usual, *settings)),
            env={"RUNPOD_API_KEY": KEY, **(env or {})},
            **options,
        )
        return self.controller

    async def kill(self):
        self.controller.stop(0)
        lease = {"name": "moorage-controller", "namespace": "moorage-system"}
        lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": lease}
        if await self.cluster.get(lease):
            await self.cluster.delete(lease)

    async def claims(self):
        return {claim.spec.pod_ref.name: claim for claim in await self.cluster.client.list(NODE_CLAIMS)}

    async def claim(self, name, holds=lambda status: True, **fields):
        """The pod's claim, once its status has these fields."""
        last = [None]

        async def check():
            last[0] = claim = (await self.claims()).get(name)
            alike = claim and all(getattr(claim.status, key) == value for key, value in fields.items())
            return claim if alike and holds(claim.status) else None

        try:
            return await eventually(check)
        except AssertionError:
            raise AssertionError(f"the claim of {name} never had {fields}: {last[0]}") from None

    async def no_claim(self, name):
        async def check():
            return name not in await self.claims()

        await eventually(check)

    async def pod(self, name, **fields):
        """The pod, once its status has these fields."""
        last = [None]

        async def check():
            last[0] = found = await self.cluster.get(pod(name))
            return found if found and fields.items() <= found["status"].items() else None

        try:
            return await eventually(check)
        except AssertionError:
            raise AssertionError(f"pod {name} never had {fields}: {last[0] and last[0]['status']}") from None

    async def kubectl(self, *arguments, typed=b"", env=None):
        plane, pipe = self.cluster.plane, asyncio.subprocess.PIPE
        command = [
            plane.binaries / "kubectl",
            f"--kubeconfig={plane.kubeconfig}",
            f"--cache-dir={plane.folder}/cache",
        ]
        child = await asyncio.create_subprocess_exec(
            *command, *arguments, stdin=pipe, stdout=pipe, stderr=pipe, env=env
        )
        out, err = await child.communicate(typed)
        return child.returncode, out.decode(), err.decode()

    async def everything_visible(self):
        """All that a user without access to Secrets can read, less the pods' own specs."""
        kinds = [("v1", "Event"), *(("moorage.dev/v1alpha1", kind) for kind in ("NodeClaim", "NodePool"))]
        objects = [await self.cluster.list(*kind) for kind in kinds]
        objects += [item["status"] for item in await self.cluster.list("v1", "Pod")]
        logs = "".join(log.read_text() for log in self.cluster.logs.glob("controller*.log"))
        return json.dumps(objects) + logs + await self.controller.get("/metrics")
