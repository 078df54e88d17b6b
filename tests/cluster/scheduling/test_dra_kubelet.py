"""Claims from their making to their release, with the real kube-controller-manager and a real kubelet.

MOORAGE_DRA_STAND_IN=1 tests the test: kube-scheduler then takes Moorage's place.
"""

import asyncio
import os

import pytest

from tests.support import dra, dra_driver
from tests.support.builders import container
from tests.support.cluster import eventually
from tests.support.dra_checker import find_faults
from tests.support.dra_inventory import claim_names, results_of

STAND_IN = bool(os.environ.get("MOORAGE_DRA_STAND_IN"))
IS_OURS = f'device.driver == "{dra_driver.NAME}"'
IS_H100 = f'device.attributes["{dra_driver.NAME}"].productName == "NVIDIA H100"'
PREDICATES = {
    IS_OURS: lambda device: device.driver == dra_driver.NAME,
    IS_H100: lambda device: device["productName"] == "NVIDIA H100",
}
DEVICES = [dra_driver.gpu(0, "NVIDIA A100"), dra_driver.gpu(1, "NVIDIA H100")]


def reporting(name, *claims, templates=(), cards=None):
    """A pod that prints its devices, and ends well once its node has the file /tmp/NAME."""
    script = f"echo $(env | grep ^DEVICE_ | sort); until [ -e /host/{name} ]; do sleep 0.1; done"
    mounts = [{"name": "host", "mountPath": "/host"}]
    return dra.pod_with_claims(
        name,
        *claims,
        templates=templates,
        containers=[container(cards=cards, command=["sh", "-c", script], volumeMounts=mounts)],
        volumes=[{"name": "host", "hostPath": {"path": "/tmp"}}],
        restartPolicy="Never",
    )


async def start_scheduler(lab):
    if STAND_IN:
        lab.start_kube_scheduler(dra.GATE_FLAGS, profiles=[{"schedulerName": "moorage"}])
    else:
        await lab.start_controller()


async def assert_runs_with(lab, manifest, device):
    """Returns the pod's claim."""
    name = manifest["metadata"]["name"]
    try:
        await lab.running(name, seconds=60)
    except AssertionError as error:
        error.add_note(f"{(await lab.get(manifest))['status']}\n{await lab.events(name)}")
        raise
    (claim_name,) = claim_names(await lab.get(manifest))
    claim = await lab.get(dra.claim(claim_name))
    assert [result["device"] for result in results_of(claim)] == [device]
    assert (await lab.output(name)).split() == [f"DEVICE_0={device}"]
    return claim


async def is_gone(lab, claim):
    return await lab.get(claim) is None


async def is_released(lab, claim):
    stored = await lab.get(claim)
    return not stored.get("status") and not stored["metadata"].get("finalizers")


async def assert_no_faults(lab):
    kinds = [("v1", "Node"), ("v1", "Pod")]
    kinds += [(dra.API, kind) for kind in ("ResourceSlice", "DeviceClass", "ResourceClaim")]
    assert find_faults([item for kind in kinds for item in await lab.list(*kind)], PREDICATES) == []


@pytest.mark.parametrize("lab_plane", [dra.GATED_APISERVER_FLAGS], indirect=True, ids=["gates-on"])
async def test_a_kubelet_prepares_each_kind_of_claim_and_its_device_is_free_again_after_the_pod(lab):
    lab.start_controller_manager(
        "resourceclaim-controller", "garbage-collector-controller", flags=dra.GATE_FLAGS
    )
    (node,), _ = await asyncio.gather(lab.add_nodes("gpu", cdi=True, gates=dra.GATES), start_scheduler(lab))
    h100 = dra.request("gpu", "gpus", IS_H100)
    templated = reporting("templated", templates=["h100"])
    plain = reporting("plain", cards=1)
    named = reporting("named", "kept")

    async with dra_driver.running_driver(lab, node, DEVICES) as driver:
        await lab.create(
            dra.device_class("gpus", IS_OURS, extendedResourceName="nvidia.com/gpu"),
            dra.claim_template("h100", h100),
            dra.claim("kept", h100),
            templated,
        )
        await lab.bound("templated")
        await lab.create(plain, named)

        made = [await assert_runs_with(lab, templated, "gpu-1"), await assert_runs_with(lab, plain, "gpu-0")]
        await lab.waiting("named")
        await assert_no_faults(lab)

        await node.run("touch", "/tmp/templated", "/tmp/plain")
        kept = await assert_runs_with(lab, named, "gpu-1")
        await node.run("touch", "/tmp/named")

        await eventually(lambda: is_gone(lab, made[0]))
        await eventually(lambda: is_released(lab, kept))
        await eventually(lambda: not driver.prepared)
        if STAND_IN:
            # kube-controller-manager 1.34 does not release this claim when its pod ends. Moorage does.
            await lab.delete(plain)
        await eventually(lambda: is_gone(lab, made[1]))

        if not STAND_IN:
            # Two cards are all there is, so the init container can only have had the same ones.
            reusing = reporting("reusing", cards=2)
            check = ["sh", "-c", 'test -n "$DEVICE_0" -a -n "$DEVICE_1"']
            reusing["spec"]["initContainers"] = [container("check", cards=2, command=check)]
            await lab.create(reusing)
            await lab.running("reusing", seconds=60)
