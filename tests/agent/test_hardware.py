"""For a machine with an NVIDIA card: `scripts/test --gpu`. MOORAGE_LIBVGPU names HAMi-core's library."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest

from moorage.agent.capabilities import NodeCapabilities
from moorage.agent.card_checks import check_card
from moorage.agent.checkpoint import DeviceHolder
from moorage.agent.container_runtime import ContainerRuntime
from moorage.agent.containers import Containers
from moorage.agent.driver import find_driver
from moorage.agent.host import on_host
from moorage.agent.inventory import handles, nvml, read_inventory, read_load
from moorage.agent.kernel_log import bus_address
from moorage.agent.local_pods import LocalPod
from moorage.agent.nvml_calls import NvmlCalls
from moorage.agent.registration import registered_cards
from moorage.agent.settings import AgentSettings
from moorage.agent.usage import read_usage
from moorage.agent.xid_events import XidEvents
from moorage.api import hami
from moorage.api.v1alpha1 import handover
from tests.support.builders import pod

pytestmark = pytest.mark.gpu

ALLOCATE = """
import ctypes, sys
cuda, context, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert cuda.cuInit(0) == 0 and cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
sizes = (ctypes.c_size_t(mib << 20) for mib in (512, 4096))
print(*(cuda.cuMemAlloc_v2(ctypes.byref(pointer), size) for size in sizes), flush=True)
sys.stdin.read()
"""


def cards_by_nvidia_smi():
    """Each card's part of `nvidia-smi -q -x`, by its id."""
    report = ElementTree.fromstring(subprocess.check_output(["nvidia-smi", "-q", "-x"]))
    return {card.findtext("uuid"): card for card in report.iter("gpu")}


def test_the_inventory_agrees_with_nvidia_smi():
    cards = cards_by_nvidia_smi()

    with nvml():
        devices = read_inventory().devices

    assert {device.card for device in devices} == cards.keys()
    for device in devices:
        assert str(device.minor) == cards[device.card].findtext("minor_number")
        if not device.profile:
            total = cards[device.card].findtext("fb_memory_usage/total").removesuffix(" MiB")
            assert abs(device.memory_mib - int(total.replace("N/A", "0"))) <= 1
    registered = registered_cards(devices, (), AgentSettings())
    assert list(hami.decode_registration(hami.encode_registration(registered))) == registered


def test_every_card_tells_its_load_and_has_no_fault():
    with nvml():
        devices = read_inventory().devices
        assert devices
        assert all(read_load(device.id) for device in devices)
        calls = NvmlCalls()
        cards = handles(calls)
        events = XidEvents(calls)
        events.follow(cards)
        assert events.next() is None
        events.close()
        assert all(bus_address(check_card(handle.pointer).address) for handle in cards.values())


def test_a_cdi_file_names_only_what_this_machine_has_and_only_its_own_card(tmp_path):
    """It writes only into its own folder. With no CDI file of NVIDIA's, the driver is an empty folder."""
    root = Path(os.environ.get("MOORAGE_HOST_ROOT", "/"))
    scratch = on_host(root, tmp_path)
    (scratch / "lib64").mkdir(parents=True)
    (scratch / "lib64/libcuda.so.1").touch()
    with nvml() as session:
        device = read_inventory().devices[-1]
        driver = find_driver(root, AgentSettings(driver_dir=str(tmp_path)), session.driver_version)
    assert driver, "/dev/nvidiactl or /dev/nvidia-uvm is missing"
    folders = {name: str(tmp_path / name) for name in ("lib_path", "lock_dir", "cdi_dir")}
    settings = AgentSettings(library=__file__, **folders)
    capabilities = NodeCapabilities(ContainerRuntime(""), driver, "", needs_runtime_class=False)
    containers = Containers(root, settings)
    own_folder = containers.answer_by_cdi(capabilities, settings).mounts[0].host_path
    stored = msgspec.convert(pod("p", mib=1024, on="a", holding=f"{device.id},NVIDIA,1024,10:;"), LocalPod)
    holder = DeviceHolder("", "main", frozenset(), own_folder, by_cdi=True)

    containers.prepare(stored, [holder], capabilities, [device])

    specs = [json.loads(file.read_text()) for file in (scratch / "cdi_dir").iterdir()]
    edits = [entry["containerEdits"] for spec in specs for entry in spec["devices"]]
    nodes = [node for part in edits for node in part.get("deviceNodes", ())]
    named = [entry for part in edits for entry in (*part.get("mounts", ()), *part.get("hooks", ()))]
    paths = [entry.get("hostPath") or entry["path"] for entry in (*nodes, *named)]
    assert [path for path in paths if not on_host(root, path).exists()] == []
    minor = cards_by_nvidia_smi()[device.card].findtext("minor_number")
    assert [n["path"] for n in nodes if re.fullmatch(r"/dev/nvidia\d+", n["path"])] == [f"/dev/nvidia{minor}"]


def test_the_library_holds_a_process_to_its_limit_and_the_agent_reads_its_usage(tmp_path):
    if "MOORAGE_LIBVGPU" not in os.environ:
        pytest.skip("MOORAGE_LIBVGPU is not set")
    env = {"LD_PRELOAD": os.environ["MOORAGE_LIBVGPU"], "CUDA_DEVICE_MEMORY_LIMIT_0": "2048m"}
    env[handover.SHARED_CACHE] = str(tmp_path / "usage.cache")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    with subprocess.Popen([sys.executable, "-c", ALLOCATE], env=os.environ | env, **pipes) as child:
        # 2 is CUDA_ERROR_OUT_OF_MEMORY.
        assert child.stdout.readline().split() == ["0", "2"]
        assert 512 <= read_usage(tmp_path, 1).devices[0].used_bytes / 2**20 <= 2048
