"""Inventory, health and usage, through the real nvidia-ml-py and a stub of its library."""

import os

import msgspec
import pytest

from moorage.agent.checkpoint import DeviceHolder
from moorage.agent.inventory import read_inventory, read_load
from moorage.agent.monitor import Monitor
from moorage.agent.registration import (
    inventory_fault,
    offered_devices,
    registered_cards,
    registration,
    with_missing,
)
from moorage.agent.settings import AgentSettings
from moorage.agent.usage import Activity, DeviceUsage, Orders, give_orders, next_orders, read_usage
from moorage.api import hami
from moorage.api.k8s.nodes import Node
from moorage.api.meta import ObjectMeta
from tests.support.builders import pod
from tests.support.fleet import typed_pod


def test_cards_and_existing_mig_instances_are_registered_in_hamis_format(stub):
    settings = AgentSettings(device_split_count=4, device_memory_scaling=1.5)

    cards = registered_cards(read_inventory().devices, {"GPU-b"}, settings)

    assert registration(cards[1:3], "Ready", "cdi") == (
        '[{"id":"GPU-b","index":1,"count":4,"devmem":36864,"devcore":100,"type":"NVIDIA A10",'
        '"mode":"hami-core","moorageAgent":"Ready","moorageHandover":"cdi"},'
        '{"id":"GPU-c","index":2,"count":4,"devmem":23040,"devcore":100,'
        '"type":"NVIDIA-Tesla T4","numa":1,"mode":"hami-core","health":true,'
        '"moorageAgent":"Ready","moorageHandover":"cdi"}]'
    )
    assert [(c.id, c.count, c.devmem, c.mode) for c in cards[4:]] == [
        ("MIG-1", 1, 9728, "mig"),
        ("MIG-2", 1, 40192, "mig"),
    ]
    assert (read_load("GPU-a"), read_load("MIG-1"), read_load("gone")) == ((2**29, 37), (2**29, None), None)


def test_links_score_the_pcie_tree_and_each_nvlink_direct_or_switched(stub):
    links = read_inventory().links

    assert links["GPU-a"] == {"GPU-b": 230, "GPU-c": 10, "GPU-d": 10}
    assert links["GPU-d"]["GPU-c"] == 230


def test_a_card_that_stops_answering_keeps_its_place(stub):
    before, lost = read_inventory().devices, stub.folder / "lost-GPU-a"
    lost.touch()
    after = read_inventory().devices
    lost.unlink()

    assert after == before[1:]
    assert with_missing(before, after) == before


def test_usage_is_summed_over_a_containers_processes_and_orders_reach_it(compiled, tmp_path):
    compiled.write_region(tmp_path, mib=100, device=1, recent_kernel=2)

    usage = read_usage(tmp_path, 2)
    give_orders(tmp_path, Orders(0, -1))

    assert usage.devices == (DeviceUsage(), DeviceUsage(2, 4, 6, 200 * 2**20, 10))
    assert (usage.orders, read_usage(tmp_path, 2).orders) == ((1, 2), (0, -1))


def test_a_link_a_pipe_or_a_short_file_is_no_region(compiled, tmp_path):
    compiled.write_region(tmp_path, mib=1)
    for name, make in {
        "link": lambda p: p.symlink_to(tmp_path / "usage.cache"),
        "pipe": os.mkfifo,
        "short": lambda p: p.touch(),
    }.items():
        (tmp_path / name).mkdir()
        make(tmp_path / name / "usage.cache")

        give_orders(tmp_path / name, Orders(0, -1))
        assert read_usage(tmp_path / name, 1) is None
    assert read_usage(tmp_path, 1).orders == (1, 0)


def test_low_priority_pauses_only_while_high_is_busy_on_its_card():
    def activity(card, priority, recent_kernel):
        return Activity(frozenset({card}), priority, Orders(0, recent_kernel))

    others = {"low": activity("a", 1, 2), "alone": activity("b", 1, 2)}
    assert next_orders({"high": activity("a", 0, 2), **others}) == {
        "high": (0, 1),
        "low": (1, -1),
        "alone": (0, 1),
    }
    assert next_orders({"high": activity("a", 0, 1), "low": activity("a", 1, -1)}) == {
        "high": (0, 0),
        "low": (0, 0),
    }
    assert next_orders({"peer": activity("a", 1, 2), **others})["low"] == (1, 1)


def test_two_busy_containers_are_held_to_their_cores_although_neither_notes_a_launch():
    def silent(pid, limited=0, priority=1):
        return Activity(frozenset("a"), priority, Orders(limited, 0), frozenset({pid}))

    both = {"x": silent(1), "y": silent(2)}
    assert next_orders(both) == {"x": (0, 0), "y": (0, 0)}
    assert next_orders(both, {"a"}, {1, 2}) == {"x": (1, 0), "y": (1, 0)}
    assert next_orders(both, {"a"}, {1}) == {"x": (0, 0), "y": (1, 0)}
    # NVML names no process: only the silence of a container that is being held to its cores is believed.
    assert next_orders(both, {"a"}) == {"x": (1, 0), "y": (1, 0)}
    assert next_orders({"x": silent(1), "y": silent(2, limited=1)}, {"a"}) == {"x": (0, 0), "y": (1, 0)}
    # And a guess pauses nobody.
    ranked = {"high": silent(1, priority=0), "low": silent(2)}
    assert next_orders(ranked, {"a"})["low"] == (1, 0)
    assert next_orders(ranked, {"a"}, {1})["low"] == (1, -1)


def test_the_monitor_takes_from_nvml_which_container_is_busy(stub, tmp_path):
    pods, holders = {}, []
    for name, pid in (("busy", 100), ("idle", 200)):
        pods[name] = typed_pod(pod(name, mib=500, on="a", holding="GPU-a,NVIDIA,500,10:;"))
        holders.append(DeviceHolder(name, "main", frozenset(), f"/{name}"))
        (tmp_path / name).mkdir()
        stub.write_region(tmp_path / name, mib=100, pid=pid)
    (stub.folder / "busy").write_text("101")

    Monitor("a", tmp_path).look(read_inventory().devices, set(), pods, holders)

    (stub.folder / "busy").unlink()
    assert [read_usage(tmp_path / name, 1).orders.limit_cores for name in pods] == [0, 1]


def test_a_card_that_does_not_tell_its_memory_takes_its_size_from_the_settings(stub):
    before = (stub.folder / "cards").read_text()
    stub.plug_in(["GPU-spark -1 0 0 -1 NVIDIA GB10", "GPU-a -1 24576 0 -1 NVIDIA A10"])
    devices, load = read_inventory().devices, read_load("GPU-spark")
    (stub.folder / "cards").write_text(before)
    sized = AgentSettings(pre_configured_device_memory=120000)

    assert load == (None, 37)
    assert "agent.preConfiguredDeviceMemory" in inventory_fault(offered_devices(devices, AgentSettings()))
    assert inventory_fault(offered_devices(devices, sized)) == ""
    assert [card.devmem for card in registered_cards(devices, (), sized)] == [120000, 24576]


@pytest.mark.parametrize(
    ("name", "labels", "offered"),
    [
        ("a", {}, [("GPU-b", 1, 10), ("GPU-c", 2, 10), ("GPU-d", 3, 10), ("MIG-1", 4, 1), ("MIG-2", 5, 1)]),
        ("a", {"pool": "small", "zone": "z"}, [("GPU-a", 0, 4), ("GPU-d", 3, 4)]),
        ("special", {"pool": "small"}, [("GPU-a", 0, 2), ("GPU-d", 3, 2)]),
    ],
)
def test_a_nodes_own_settings_go_by_name_and_labels_and_the_later_wins(stub, name, labels, offered):
    nodes = [
        {"labels": {"pool": "small"}, "deviceSplitCount": 4, "excludeCards": [1, "GPU-c", "4"]},
        {"name": "special", "deviceSplitCount": 2},
    ]
    settings = msgspec.convert({"excludeCards": [0], "nodes": nodes}, AgentSettings)

    own = settings.for_node(Node(ObjectMeta(name, labels=labels)))

    assert [(c.id, c.index, c.count) for c in registered_cards(read_inventory().devices, (), own)] == offered


def test_the_monitor_reports_each_container_and_pauses_the_one_of_low_priority(stub, tmp_path):
    pods, holders, monitor = {}, [], Monitor("a", tmp_path)
    for name, card, priority in (("high", "GPU-a", 0), ("low", "GPU-a", 1), ("instance", "MIG-2", 1)):
        options = {"holding": f"{card},NVIDIA,500,10:;", "extra": {hami.GPU_PRIORITY: priority}}
        pods[name] = typed_pod(pod(name, mib=500, on="a", **options))
        holders.append(DeviceHolder(name, "main", frozenset(), f"/{name}"))
        (tmp_path / name).mkdir()
        stub.write_region(tmp_path / name, mib=100, recent_kernel=2)

    monitor.look(read_inventory().devices, set(), pods, holders)

    samples = [sample for family in monitor.collect() for sample in family.samples]
    low = {s.name.removeprefix("hami_"): s.value for s in samples if s.labels.get("pod") == "low"}
    assert low.pop("container_last_kernel_elapsed_seconds") >= 60
    sizes = {"used": 200 * 2**20, "limit": 500 * 2**20, "context": 2, "module": 4, "buffer": 6}
    assert low == {f"vgpu_memory_{name}_bytes": size for name, size in sizes.items()} | {
        "container_device_memory_bytes": 200 * 2**20,
        "container_device_utilization_ratio": 10,
    }
    (info,) = (sample.labels for sample in samples if sample.name == "hami_mig_device_info")
    assert (info["pod"], info["device_uuid"], info["profile"]) == ("instance", "GPU-e", "3g.40gb")
    assert [read_usage(tmp_path / name, 1).orders.recent_kernel for name in pods] == [1, -1, 1]
