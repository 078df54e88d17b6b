"""The controller between stand-ins for Nova's scheduler and for Limes."""

import asyncio
from collections import Counter

from moorage.api.v1alpha1.commitments import COMMITMENTS
from moorage.api.v1alpha1.flavors import FLAVOR_GROUPS
from tests.support.cluster import eventually
from tests.support.openstack import Limes, NovaScheduler, flavor, store_commitment
from tests.support.promises import hypervisor, uuid

RAM = "hw_version_g1_ram"
SMALL, LARGE = (flavor(f"g1.{gib}", gib, **{"quota:hw_version": "g1"}) for gib in (8, 32))
STOCK = flavor("m1.large", 8)


async def start(cluster, region, *settings, **options):
    usual = [f"keystone.url={region.url}/v3", "keystone.secretRef=openstack", "nova.secretRef=openstack"]
    usual += [f"nova.url={region.url}/compute/v2.1", "nova.discoverFlavors=true", "nova.inventorySeconds=2"]
    usual += [f"limes.url={region.url}/limes", "limes.settleSeconds=2"]
    controller = await cluster.start_controller(*(f"commitments.{s}" for s in (*usual, *settings)), **options)
    return controller, Limes(region, f"{controller.url}/commitments/v1")


def scheduler(region, controller, password="dummy"):
    url = controller.url.replace("//", f"//nova:{password}@" if password else "//")
    return NovaScheduler(region, f"{url}/scheduler/nova/external")


async def report_hosts(cluster, region):
    """As the KVM operator does."""
    for host, gib in region.host_gib.items():
        vms = region.vms_on(host)
        used = (sum(vm.flavor["vcpus"] for vm in vms), gib - region.free_mib(host) // 1024)
        await cluster.apply(hypervisor(host, gib=gib, used=used, vms=[vm.id for vm in vms]))


async def scanned(limes):
    async def check():
        return await limes.scan() == 200

    await eventually(check)


async def test_nova_boots_a_batch_and_migrates_a_vm_and_limes_sees_it_in_gib(
    cluster, desk, hypervisors, region, proxy
):
    region.host_gib = {f"h{number}": 256 for number in range(10)}
    controller, limes = await start(cluster, region, "nova.answerSeconds=2", server=proxy.url)
    nova = scheduler(region, controller)

    # With nothing known, an error lets Nova boot the VM, and lets Limes keep its resources.
    assert ((await nova.boot(STOCK, "p2"))[0].host, nova.errors.pop()) == ("h0", 503)
    assert (await limes.scan(), limes.info) == (503, None)
    region.vms.clear()
    for password in ("", "wrong"):
        stranger = scheduler(region, controller, password)
        await stranger.boot(STOCK, "p2")
        assert stranger.errors == [401]
    assert await controller.metric("moorage_nova_replies_total", status="401") == 2

    region.vms.clear()
    await report_hosts(cluster, region)
    region.flavors = [SMALL, LARGE, STOCK]
    await scanned(limes)
    (group,) = await cluster.client.list(FLAVOR_GROUPS)
    assert (group.name, [size.name for size in group.flavors]) == ("g1", ["g1.32", "g1.8"])

    batch = await nova.boot(LARGE, "p1", 10)
    holds = {
        name: (s.spec.target_host, s.spec.resources["memory"]) for name, s in (await desk.slots()).items()
    }
    assert holds == {f"vm-{vm.id}": (vm.host, "32Gi") for vm in batch}
    assert max(Counter(vm.host for vm in batch).values()) == 1
    await report_hosts(cluster, region)
    for vm in batch:
        await desk.slot(f"vm-{vm.id}", "Arrived")

    mover, source = batch[0], batch[0].host
    await nova.live_migrate(mover)
    hold = (await desk.slots())[f"vm-{mover.id}"].spec
    assert (hold.target_host, hold.resources["memory"]) == (mover.host, "32Gi") and mover.host != source
    await report_hosts(cluster, region)

    async def counted():
        return (await limes.usage("p1"))[RAM] == 10 * 32

    await eventually(counted)
    assert limes.info["resources"][RAM]["unit"] == "GiB"

    # A hold that the API server is slow to store follows the answer.
    stored = asyncio.Event()

    async def delay_holds(request, _):
        if request.method == "POST" and request.path.endswith("/reservations"):
            await stored.wait()

    proxy.intercept = delay_holds
    (late,) = await nova.boot(STOCK, "p2")
    stored.set()

    async def held():
        return (await desk.slots()).get(f"vm-{late.id}")

    assert (await eventually(held)).spec.target_host == late.host
    assert nova.errors == []


async def test_limes_rolls_a_commitment_back_and_an_external_domain_keeps_to_its_own_hosts(
    cluster, desk, hypervisors, region
):
    region.host_gib, region.flavors = {"shared": 256, "theirs": 64}, [SMALL, LARGE]
    region.domains["customer"] = "iaas-acme"
    store_commitment(region, "customer", RAM, 32, older := uuid(1))
    exclusive = {"customTraits": ["CUSTOM_EXTERNAL_CUSTOMER_EXCLUSIVE"], "allowedProjects": ["customer"]}
    await cluster.create(hypervisor("shared"), hypervisor("theirs", gib=64, spec=exclusive))
    controller, limes = await start(
        cluster, region, "nova.externalDomainPrefixes=[iaas-]", "limes.intervalSeconds=3"
    )
    await scanned(limes)

    async def only(*keys):
        async def check():
            names = {found.key for found in await cluster.client.list(COMMITMENTS)}
            holding = {slot.spec.commitment for slot in (await desk.slots()).values()}
            return names == holding == {f"commitment-{key}" for key in keys}

        await eventually(check)

    await desk.says(f"commitment-{older}", "Accepted")
    assert [slot.spec.target_host for slot in (await desk.slots()).values()] == ["theirs"]
    assert await limes.commit("customer", RAM, 64) is None

    # The second try fits only once the room of the first is free again.
    assert await limes.commit("p1", RAM, 256, roll_back=True)
    await only(older)
    kept = await limes.commit("p1", RAM, 256)
    await desk.says(f"commitment-{kept}", "Accepted")
    assert await controller.metric("moorage_limes_sync_failing") == 0
    await only(older, kept)
    assert " chose " in (await cluster.moorage("commit", "explain", kept))[1]

    nova = scheduler(region, controller)
    assert [vm.host for vm in await nova.boot(LARGE, "customer", 3)] == ["theirs", "theirs", ""]
    assert (await nova.boot(LARGE, "p2"))[0].host == ""
    assert (await nova.boot(LARGE, "p1"))[0].host == "shared"
    assert nova.errors == []
