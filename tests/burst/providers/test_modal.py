import dataclasses
import re

import pytest
from msgspec.structs import replace

from moorage.api.v1alpha1.pools import CloudVolume, Egress, EgressMode
from moorage.burst.catalog import load_catalog
from moorage.burst.provider import CloudError, Fault, State
from moorage.burst.workload import Mount, Port, Readiness, Workload
from tests.support.modal_server import State as ModalState

pytestmark = pytest.mark.slow


def routes(box):
    return [str(route) for route in box.definition.outbound_policy.routes]


async def test_a_sandbox_gets_its_size_regions_egress_probe_and_ports(on_modal):
    modal, provider = on_modal.server, on_modal.provider
    order = on_modal.order(gpus=2, vcpus=4, ram_mib=2048, readiness=Readiness(port=80), published=(Port(80),))
    egress = Egress(EgressMode.ALLOWLIST, ("10.0.0.1", "2001:db8::1", "10.1.0.0/16", "*.example.com"))
    made = await provider.create(
        dataclasses.replace(order, egress=egress, offer=replace(order.offer, region="us,eu"))
    )

    box = modal.boxes[made.id]
    resources, (networks, domains, rest) = box.definition.resources, routes(box)
    assert (resources.gpu_config.count, resources.milli_cpu, resources.memory_mb) == (2, 2000, 2048)
    assert re.findall('"(.*)"', networks) == ["10.0.0.1/32", "2001:db8::1/128", "10.1.0.0/16"]
    assert re.findall('"(.*)"', domains) == ["*.example.com"] and "block" in rest
    assert (list(box.definition.scheduler_placement.regions), box.definition.timeout_secs) == (
        ["us", "eu"],
        86400,
    )
    assert box.definition.readiness_probe.tcp_port == 80
    assert await provider.connect(made.id, 80, public=True) == ("https://tunnel.invalid", "")
    box.state = ModalState.STATE_STARTING
    assert (await on_modal.listed())[made.id].state is State.PENDING
    box.state = ModalState.STATE_READY
    await on_modal.listed()
    modal.calls.clear()
    assert (await on_modal.listed())[made.id].state is State.RUNNING
    assert modal.calls == ["SandboxListPage"]

    box.output += ["two\n", "three\n"]
    box.exit(3)
    assert [line async for line in provider.logs(made.id, tail=2, follow=True)] == [b"two\n", b"three\n"]
    assert (await provider.get(made.id, "")).exit_code == 3

    plain = await provider.create(
        dataclasses.replace(on_modal.order(gpus=0, env={"A": "b"}), egress=Egress(EgressMode.BLOCKED))
    )
    assert routes(modal.boxes[plain.id]) == [rest]
    assert modal.boxes[plain.id].env == {"A": "b"} and await provider.delete(plain.id, "")

    catalog = load_catalog("modal")
    quotes = [
        provider.quote(catalog[1], region, Workload("i", gpus=2, vcpus=2, ram_mib=1024), catalog)
        for region in ("", "us", "us-east")
    ]
    assert quotes == pytest.approx([1.766, 1.766 * 1.5, 1.766 * 1.75])


async def test_a_bad_image_makes_no_sandbox_and_one_that_stays_queued_is_given_up_but_not_forgotten(on_modal):
    modal = on_modal.server
    modal.image_fails = True
    with pytest.raises(CloudError) as failure:
        await on_modal.create()
    assert (failure.value.fault, modal.boxes) == (Fault.IMAGE_PULL, {})

    modal.image_fails, modal.queued_gpus = False, {"L4"}
    with pytest.raises(CloudError) as failure:
        await on_modal.provider.create(dataclasses.replace(on_modal.order(), seconds=2))
    assert (failure.value.fault, failure.value.unsettled, len(modal.boxes)) == (Fault.NO_CAPACITY, True, 1)


async def test_a_create_that_hangs_while_its_sandbox_runs_is_no_shortage(on_modal):
    async def no_task_yet(request):
        return {}

    on_modal.server.SandboxGetTaskId = no_task_yet
    with pytest.raises(CloudError) as failure:
        await on_modal.provider.create(dataclasses.replace(on_modal.order(), seconds=2))
    assert failure.value.fault is Fault.UNKNOWN


async def test_python_is_added_only_to_an_image_that_the_builder_refuses_without_it(on_modal):
    modal = on_modal.server
    await on_modal.create()
    assert not any(image.context_mount_id for image in modal.images)

    modal.needs_python = True
    await on_modal.create(image="bare:1")
    assert any(image.context_mount_id for image in modal.images) and len(modal.live) == 2


async def test_an_ending_is_read_from_modals_own_reason(on_modal):
    for code, reason, expected in (
        (137, "failed", (State.GONE, 137)),
        (124, "failed", (State.GONE, 124)),
        (0, "exited", (State.GONE, 0)),
        (1, "memory_limit", (State.GONE, 137)),
        (137, "preempted", (State.GONE, None)),
        (124, "timeout", (State.FAILED, None)),
    ):
        made = await on_modal.create()
        on_modal.server.boxes[made.id].exit(code, reason)
        ended = await on_modal.provider.get(made.id, "")
        assert (ended.state, ended.exit_code) == expected, reason


async def test_a_claim_is_a_modal_volume_and_an_odd_variable_leaves_the_pod_to_the_next_provider(on_modal):
    modal, storage = on_modal.server, CloudVolume("default/data", "modal", "datasets", "images")
    mounts = (Mount("data", "/data", "cats", read_only=True, claim=storage.claim, storage=storage),)
    with pytest.raises(CloudError, match="default/data is mapped to datasets, which does not exist"):
        await on_modal.create(mounts=mounts)
    assert modal.boxes == {}

    modal.volumes.add("datasets")
    (mount,) = modal.boxes[(await on_modal.create(mounts=mounts)).id].definition.volume_mounts
    assert (mount.volume_id, mount.mount_path, mount.read_only) == ("vo-datasets", "/data", True)
    assert mount.sub_path == "/images/cats"
    assert "app.mode" in on_modal.provider.objection(on_modal.order(env={"app.mode": "x"}).workload)
