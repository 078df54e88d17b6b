"""A card fails on a real kubelet. `nvidia-smi` and `reboot` are stand-ins on its throwaway root."""

import asyncio
import json

import pytest

from moorage.api import hami
from moorage.api.v1alpha1.faults import FAULTS
from tests.support.builders import slow_to_leave
from tests.support.cluster import eventually
from tests.support.gpu_pods import gpu_pod
from tests.support.nvml import StubNvml, a10s
from tests.support.packages import agent_image

# As the real one, it refuses a reset while persistence mode is on, or while a process has NVML open.
NVIDIA_SMI = """#!/bin/sh
echo "nvidia-smi $*" >>/var/log/host-calls
case "$*" in
  *persistence_mode*) echo Enabled ;;
  *--persistence-mode=0) touch /run/not-persistent ;;
  *--gpu-reset) [ -e /run/not-persistent ] && [ ! -e %s/open ] || exit 255 ;;
esac
"""


@pytest.mark.timeout(600)
@pytest.mark.lengthy
async def test_xid_95_is_reset_xid_79_reboots_and_a_repeat_stops_for_a_person(lab, tmp_path):
    nvml = StubNvml(tmp_path / "nvml", a10s(2))
    lab.start_controller_manager("job-controller", "garbage-collector-controller")
    settings = ("repair.mode=auto", "maintenance.agentImage=example/agent:1")
    (node,), _ = await asyncio.gather(
        lab.add_nodes("gpu", lent=[nvml.folder]), lab.start_with_webhook(*settings)
    )
    stand_in = node.root / "usr/bin/nvidia-smi"
    stand_in.write_text(NVIDIA_SMI % nvml.folder)
    stand_in.chmod(0o755)
    agent, _ = await asyncio.gather(
        lab.start_agent(node, nvml), node.add_image("example/agent:1", files=agent_image())
    )

    async def reaches(*phases):
        async def check():
            await asyncio.sleep(0.2)
            return sorted(fault.status.phase or "" for fault in await lab.client.list(FAULTS)) == sorted(
                phases
            )

        await eventually(check, 180)

    def on_card(name, card):
        return gpu_pod(name, 1000, annotations={hami.USE_CARDS: card})

    await lab.create(on_card("hit", "GPU-0"), on_card("neighbour", "GPU-1"))
    await lab.running("hit", "neighbour")
    nvml.raise_xid(0, 95)
    await reaches("Released")
    assert [call.removeprefix("nvidia-smi --id=GPU-0 ").split(",")[0] for call in node.calls()] == [
        "--query-gpu=persistence_mode --format=csv",
        "--persistence-mode=0",
        "--gpu-reset",
        "--persistence-mode=1",
        "--query-gpu=uuid",
    ]
    assert await lab.has_ended("hit")
    assert {"GpuFault", "EvictedForFault"} <= (await lab.events("hit")).keys()
    await lab.create(slow_to_leave(on_card("after", "GPU-0")))
    await lab.running("after", "neighbour")

    nvml.raise_xid(1, 79)
    await eventually(lambda: "reboot" in node.calls(), 180)
    assert await lab.has_ended("after")
    assert await lab.has_ended("neighbour")
    agent.stop(0)
    await node.reboot()
    await lab.start_agent(node, nvml)
    await reaches("Released", "Released")

    nvml.raise_xid(1, 79)
    await reaches("Released", "Released", "NeedsPerson")
    await lab.create(gpu_pod("last", 1000))
    (last,) = await lab.running("last")
    assert last.metadata.annotations[hami.ALLOCATED].startswith("GPU-0,")
    assert node.calls().count("reboot") == 1

    (listed,) = json.loads((await lab.moorage("fault", "list", "-o", "json"))[1])
    assert "it is back after the reboot" in listed["status"]["message"]
    assert (await lab.moorage("fault", "clear", "gpu", "--yes"))[0] == 0
    await lab.create(on_card("cleared", "GPU-1"))
    await lab.running("cleared")
