import json
from pathlib import Path

import aiohttp
import pytest
import yaml

from moorage.api.v1alpha1.commitments import COMMITMENTS
from moorage.api.v1alpha1.reservations import RESERVATIONS
from moorage.kube.lease import LEASES
from tests.support import openstack
from tests.support.cluster import eventually

EXAMPLES = Path(__file__).parents[3] / "examples" / "commitments"


class Desk:
    """Reads commitments, and calls a controller's routes as an administrator."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.token = yaml.safe_load(cluster.plane.kubeconfig.read_text())["users"][0]["user"]["token"]

    async def until(self, name, wanted):
        """The commitment, once its Ready condition is about its present spec and `wanted` likes it."""

        async def check():
            found = await self.cluster.client.get(COMMITMENTS, name)
            return found if found and found.verdict and wanted(found) else None

        return await eventually(check)

    async def says(self, name, reason):
        return await self.until(name, lambda found: found.verdict.reason == reason)

    async def slots(self, commitment=None):
        found = await self.cluster.client.list(RESERVATIONS)
        return {slot.key: slot for slot in found if commitment in (None, slot.spec.commitment)}

    async def slot(self, name, reason):
        async def check():
            found = await self.cluster.client.get(RESERVATIONS, name)
            current = found and found.status.observed_generation == found.metadata.generation
            return found if current and found.status.conditions[0].reason == reason else None

        return await eventually(check)

    async def kill(self, controller):
        """kill -9, and spare the next controller the wait for the lease."""
        controller.stop(0)
        await self.cluster.client.call("DELETE", LEASES.path("moorage-system"))

    async def gone(self, manifest):
        async def check():
            return await self.cluster.get(manifest) is None

        await eventually(check)

    async def call(self, controller, method, path, body=None, **headers):
        """The status, and the body as JSON or else as text."""
        headers = {"X-Auth-Token": self.token} | {
            key.replace("_", "-"): value for key, value in headers.items()
        }
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        async with aiohttp.request(method, controller.url + path, data=data, headers=headers) as reply:
            self.headers = reply.headers
            return reply.status, await (
                reply.json() if reply.content_type == "application/json" else reply.text()
            )

    async def liquid(self, controller, path, body=None, method="POST", **headers):
        return await self.call(controller, method, f"/commitments/v1/{path}", body, **headers)

    async def version(self, controller):
        async def check():
            status, info = await self.liquid(controller, "info", method="GET")
            return status == 200 and info["version"]

        return await eventually(check)


@pytest.fixture
def desk(cluster):
    return Desk(cluster)


@pytest.fixture
async def hypervisors(cluster):
    """Serves the KVM operator's kind, and empties it afterwards."""
    await cluster.apply(yaml.safe_load((EXAMPLES / "hypervisor-crd.yaml").read_text()))
    yield
    cluster.stop_processes()
    await cluster.client.call("DELETE", "/apis/kvm.cloud.sap/v1/hypervisors")


@pytest.fixture
async def region(cluster):
    """Keystone, Nova and Limes. The Secret `openstack` has the credentials."""
    keys = ("username", "password", "userDomainName", "projectName", "projectDomainName")
    secret = {"apiVersion": "v1", "kind": "Secret", "stringData": dict.fromkeys(keys, openstack.PASSWORD)}
    await cluster.apply(secret | {"metadata": {"name": "openstack", "namespace": "moorage-system"}})
    async with openstack.serving() as started:
        yield started
        cluster.stop_processes()
