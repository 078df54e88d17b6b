"""The commands, and `kubectl drain`, against a real API server and under a function's calls."""

import asyncio
import itertools
import json
import subprocess

from moorage.api.k8s.pods import PODS
from moorage.api.v1alpha1.faults import FAULTS
from moorage.api.v1alpha1.reservations import RESERVATIONS
from moorage.sandbox.agent import SIMULATE_XID
from tests.support.builders import node, pod
from tests.support.cluster import eventually
from tests.support.functions import function, open_serving
from tests.support.promises import commitment


async def test_no_call_is_lost_to_either_drain_or_to_a_failed_card(cluster, moorage):
    async def run(words, code=0):
        result = await asyncio.to_thread(moorage, *words.split(), f"--kubeconfig={cluster.plane.kubeconfig}")
        assert result[0] == code, result
        return result[1] + result[2]

    async def kubectl_drain(name):
        kubectl = (cluster.plane.binaries / "kubectl", f"--kubeconfig={cluster.plane.kubeconfig}")
        drain = ("drain", name, "--delete-emptydir-data", "--timeout=90s")
        await asyncio.to_thread(subprocess.run, [*kubectl, *drain], check=True)

    async def moorage_drain(name):
        await cluster.create(pod("bare", on=name))
        plan = await run(f"drain {name} --dry-run")
        assert "Replaces first: default/" in plan and "default/bare (nothing will make it again)" in plan
        assert "Add --yes" in await run(f"drain {name}", 2)
        assert "is drained" in await run(f"drain {name} --yes")
        assert await cluster.get(pod("bare")) is None
        assert "is undrained" in await run(f"undrain node/{name}")

    async def fail_card(name):
        await cluster.patch(node(name), {"metadata": {"annotations": {SIMULATE_XID: f"GPU-{name}-0:95"}}})

        async def drained():
            return [fault for fault in await cluster.client.list(FAULTS) if fault.status.phase == "Drained"]

        (fault,) = await eventually(drained)
        assert f"{fault.key}   {name}" in await run("fault list")
        assert "Xid95, which calls for: reset" in await run(f"fault get {name}")
        assert "is released" in await run(f"fault clear {fault.key} --dry-run")
        assert not json.loads(await run(f"fault get {fault.key} -o json"))["spec"].get("cleared")

    async def only_instance():
        (instance,) = await serving.until_pods(1, ready=True)
        return await cluster.client.get(PODS, instance.metadata.name, "default")

    await cluster.create(*(node(name) for name in "abc"))
    async with open_serving(cluster) as serving:
        await asyncio.gather(cluster.start_with_webhook("repair.mode=evict"), serving.start_gateway())
        function_id = await serving.declare(function("w", scale={"min": 1, "max": 1, "concurrency": 2}))

        for number, disturb in enumerate((kubectl_drain, moorage_drain, fail_card)):
            instance = await only_instance()
            # This call lasts until another instance answers, which is longer than an evicted pod would.
            gate = str(number)
            held = asyncio.create_task(serving.call(function_id, gate, {"Hold": gate}))
            await eventually(lambda gate=gate: serving.containers.runs[gate.encode()])
            disturbing = asyncio.create_task(disturb(instance.spec.node_name))
            for count in itertools.count():
                reply = await serving.call(function_id, f"call {count}")
                assert reply.status == 200
                if not reply.json["host"].startswith(f"{instance.status.pod_ip}:") or disturbing.done():
                    break
                await asyncio.sleep(0.05)
            await asyncio.sleep(1.5)
            serving.containers.gate(gate).set()
            await disturbing
            assert (await held).status == 200

        instance = await only_instance()
        await cluster.create(commitment("promise", 1, team="namespace/default"))
        (slot,) = await eventually(lambda: cluster.client.list(RESERVATIONS))
        assert slot.spec.target_host == instance.spec.node_name
        assert "would leave commitments short: promise by 1" in await run(
            f"drain {instance.spec.node_name} --yes", 1
        )
        assert 'there is no node "z"' in await run("drain z", 1)
        assert "neither a fault nor a node with an open one" in await run("fault clear z --yes", 1)
