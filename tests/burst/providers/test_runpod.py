import asyncio
import json
import subprocess

import pytest
from aiohttp import web

from moorage.api.v1alpha1.pools import CloudVolume, PoolProvider, PoolSpec, Scope, Tier
from moorage.burst.catalog import load_catalog
from moorage.burst.decisions.offers import for_provider
from moorage.burst.provider import CloudError, Fault, State
from moorage.burst.providers import start_script
from moorage.burst.providers.runpod import exits
from moorage.burst.providers.runpod.errors import classify, problem_text
from moorage.burst.providers.runpod.limits import RateLimits
from moorage.burst.workload import Login, Mount, Port, Workload
from moorage.errors import InputError
from moorage.sandbox.cloud import problem
from moorage.sandbox.cloud_model import Readings
from tests.support.burst import AWKWARD_ARGS, AWKWARD_VALUE
from tests.support.runpod import after_doing_it, instead, violations

LOGIN = Login("registry.example", "me", "first-password")
SHORTAGES = (
    "There are no longer any instances available with the request specifications.",
    "There are no instances currently available",
    "This machine does not have the resources to deploy your pod. Please try a different machine",
    *("No Instances Available", "no instance available", "OUT OF CAPACITY", "no capacity", "Sold out"),
)


@pytest.mark.parametrize(
    ("status", "text", "fault"),
    [
        *((400, text, Fault.NO_CAPACITY) for text in SHORTAGES),
        *(
            (400, text, Fault.IMAGE_PULL)
            for text in ("image not available", "manifest unavailable", "pull: no capacity")
        ),
        (400, "unsupported image manifest", Fault.IMAGE_PULL),
        (401, "registry: unauthorized", Fault.IMAGE_PULL),
        *(
            (400, text, Fault.UNSUPPORTED_ACCELERATOR)
            for text in ("invalid gpu", "Unknown GPU", "gpu type", "unsupported")
        ),
        (400, "There are no longer any instances available with enough disk space.", Fault.DENIED),
        (
            400,
            "Your account balance is too low to rent a pod. Please add funds to your account.",
            Fault.BILLING,
        ),
        (400, "something else", Fault.UNEXPLAINED),
        (400, "Container Disk must be less than or equal to 20", Fault.REJECTED),
        (401, "unauthorized", Fault.AUTH),
        (402, "", Fault.BILLING),
        (403, "forbidden", Fault.DENIED),
        (422, 'env: "please add funds, sold out" is too long', Fault.INVALID_REQUEST),
        (429, "no capacity", Fault.THROTTLED),
        (500, "create pod: There are no instances currently available", Fault.NO_CAPACITY),
        *((status, "", Fault.UNKNOWN) for status in (302, 408, 500, 502)),
    ],
)
def test_a_refusal_is_classed_by_status_and_words(status, text, fault):
    assert classify(status, text) is fault


def test_an_error_is_read_in_any_of_runpods_forms_and_a_gateways_page_is_not():
    assert problem_text(b'{"title": "t", "detail": "d", "errors": ["a", "b"]}') == "d; a; b"
    assert problem_text(b'{"error": "e", "status": 500}') == problem_text(b'{"message": "e"}') == "e"
    assert problem_text(b"<html>no capacity</html>") == problem_text(b"\xff") == ""


def test_calls_stay_inside_every_window_and_leave_room_for_deletes():
    limits, sent = RateLimits(), []
    for tick in range(2 * 3600 * 2):
        if not limits.take(now := tick / 2, urgent=True):
            sent.append(now)
    for window, quota in ((60, 60), (3600, 3000)):
        assert min(later - earlier for earlier, later in zip(sent, sent[quota:], strict=False)) > window

    limits = RateLimits()
    for _ in range(45):
        limits.take(0, urgent=False)
    assert (limits.wait_seconds(1, urgent=False), limits.wait_seconds(1, urgent=True)) == (60, 0)
    limits.learn(200, {"RateLimit-Policy": '"minute";q=600;w=60'}, 1)
    assert limits.wait_seconds(1, urgent=False) == 0
    limits.learn(200, {"RateLimit": '"minute";r=0;t=7, "hour";r=9;t=900'}, 1)
    assert limits.wait_seconds(1, urgent=True) == 7
    limits.learn(429, {"Retry-After": "12"}, 1)
    assert limits.wait_seconds(1, urgent=True) == 12


def test_no_instance_is_made_while_deletes_wait_for_the_limit():
    limits = RateLimits()
    waits = [limits.take(0, urgent=True) for _ in range(61)]
    assert waits[-2:] == [0, 61]
    assert limits.take(62, urgent=False) > limits.take(62, urgent=True) == 0


@pytest.mark.slow
async def test_a_rush_of_creates_stays_inside_the_documented_limit_and_leaves_room_to_delete(on_runpod):
    cloud = on_runpod.server
    cloud.calls_per_minute = 60
    await asyncio.gather(*(on_runpod.create() for _ in range(200)), return_exceptions=True)

    assert len(cloud.calls) == len(cloud.live) == 45
    assert on_runpod.provider.pause_seconds() > 0 and await on_runpod.provider.delete(cloud.live[0].id, "")


def test_the_wrapper_runs_the_command_once_with_its_exact_argv_and_env_and_keeps_its_code(tmp_path):
    show = 'printf "%s\\0" "$PWD" "$ODD" "$@"; tr "\\0" "\\n" < /proc/$$/environ | grep -c "^a.b=c$"; exit 7'
    env = {"ODD": AWKWARD_VALUE, "a.b": "c"}
    workload = Workload("i", ("sh", "-c", show, "sh"), env=env, working_dir="/usr", restart_policy="Never")
    argv = [*exits.entrypoint("name", workload, {}), *AWKWARD_ARGS]
    (tmp_path / "sleep").symlink_to("/bin/false")

    def start():
        return subprocess.run(
            argv,
            env=env | {"TMPDIR": str(tmp_path), "PATH": f"{tmp_path}:/usr/bin:/bin"},
            capture_output=True,
            text=True,
            timeout=20,
        ).stdout

    first, restarted, mark = start(), start(), f"{exits.mark('name')} 7\n"
    started, _, first = first.partition("\n")
    assert exits.start_id("name", started)
    assert first.split("\0") == ["/usr", AWKWARD_VALUE, *AWKWARD_ARGS, f"1\n{mark}"]
    assert restarted == mark
    assert (exits.exit_code("name", f"no newline{mark[:-1]}"), exits.exit_code("another", mark[:-1])) == (
        7,
        None,
    )
    assert (exits.without_mark(f"no newline{mark[:-1]}"), exits.without_mark(mark[:-1])) == (
        "no newline",
        None,
    )


def test_a_killed_job_does_not_run_again_though_an_empty_dir_has_replaced_the_folder_of_its_note(tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    (tmp_path / "sleep").symlink_to("/bin/false")
    mounts = (Mount("scratch", str(scratch), is_empty_dir=True),)
    workload = Workload("i", ("sh", "-c", "echo ran; kill -9 $PPID"), mounts=mounts, restart_policy="Never")
    files = start_script.file_variables(workload)
    argv = [word.replace("/tmp/.", f"{scratch}/.") for word in exits.entrypoint("name", workload, files)]
    env = files | {"TMPDIR": str(scratch), "PATH": f"{tmp_path}:/usr/bin:/bin"}

    def start():
        return subprocess.run(argv, env=env, capture_output=True, text=True, timeout=20).stdout

    assert start().endswith("\nran\n")
    assert start() == f"{exits.mark('name')} 137\n"


async def test_a_network_volume_that_two_namespaces_share_is_refused_by_name(on_runpod):
    workload = Workload("i", ("work",), mounts=(Mount("data", "/data", claim="vision/data"),))

    def beside(claim, source):
        volumes = (
            CloudVolume("vision/data", "runpod", "vol1", "a"),
            CloudVolume(claim, "runpod", source, "b"),
        )
        pool = PoolSpec(providers=(PoolProvider("runpod"),), volumes=volumes)
        return for_provider(workload, pool, "runpod", on_runpod.provider)

    assert beside("vision/results", "vol1").claims[0].storage_path == "a"
    assert beside("speech/data", "vol2").claims[0].storage_path == "a"
    with pytest.raises(InputError, match="vision/data and speech/data to vol1"):
        beside("speech/data", "vol1")


@pytest.mark.slow
def test_the_schema_check_refuses_what_runpod_would():
    body = {"name": "a", "image": "b", "gpu": {"id": "c"}}
    assert violations("POST", "/v2/pods", {}, json.dumps(body)) == []
    assert violations("POST", "/v2/pods", {}, json.dumps(body | {"interruptible": True}))
    assert violations("GET", "/v2/pods", {"name": "a"}, b"")
    assert violations("GET", "/v2/pods", {}, b"", 200, "application/json", b'{"pods": [{"id": "a"}]}')


@pytest.mark.slow
async def test_a_poll_costs_a_call_per_page_and_prices_are_live(on_runpod):
    cloud, provider = on_runpod.server, on_runpod.provider
    cloud.page_size, cloud.prices["NVIDIA L4"] = 3, 0.39
    for _ in range(6):
        await on_runpod.create(restart_policy="Never", command=("sleep", "infinity"))
    await on_runpod.create(gpus=2, vcpus=5, ram_mib=9000, disk_gib=80, published=(Port(8000),))
    await on_runpod.create(gpus=0, vcpus=3, offer=Scope("runpod", Tier.ON_DEMAND, "", "cpu", "cpu5c"))
    sized, plain = cloud.creates[-2:]
    assert sized["gpu"] == {"id": "NVIDIA L4", "count": 2, "minVcpuCountPerGpu": 3, "minRamPerGpu": 5}
    assert (sized["disk"], sized["ports"], plain["cpu"]) == (
        80,
        ["8000/http"],
        {"id": "cpu5c", "vcpuCount": 4},
    )

    cloud.calls.clear()
    listed = await on_runpod.listed()
    assert (len(listed), sum(path == "/v2/pods" for *_, path in cloud.calls)) == (8, 3)
    cloud.calls.clear()
    await on_runpod.listed()
    assert len(cloud.calls) == 3
    assert [i.endpoint for i in listed.values() if i.endpoint] == [
        f"https://{cloud.live[-2].id}-8000.proxy.runpod.net"
    ]

    prices = await provider.prices(load_catalog("runpod"))
    assert (prices[0].accelerator_type, prices[0].hourly_usd, prices[0].updated) == ("L4", 0.39, "live")
    assert provider.regions(["eu", "XX-1", "AP"]) == ["EU-RO-1", "EU-SE-1", "XX-1", "AP-JP-1"]

    cloud.on("GET", "/pods", lambda request, handler: handler(request))
    cloud.on("GET", "/pods", (500, "the second page"))
    with pytest.raises(CloudError):
        await on_runpod.listed()
    cloud.on("DELETE", "/pods/.*", instead(lambda: web.Response(status=404, text="<html>")))
    with pytest.raises(CloudError):
        await provider.delete(cloud.live[0].id, "")
    cloud.live[-1].status = "ERROR"
    assert (await provider.get(cloud.live[-1].id, "")).state is State.FAILED


@pytest.mark.slow
async def test_credentials_are_shared_by_content_survive_a_race_and_go_when_unused(on_runpod):
    cloud, both = on_runpod.server, asyncio.Barrier(2)

    async def together(request, handler):
        await both.wait()
        return await handler(request)

    cloud.on("POST", "/registries", together, times=2)
    providers = (on_runpod.provider, on_runpod.provider, on_runpod.load())
    made = await asyncio.gather(*(provider.create(on_runpod.order(login=LOGIN)) for provider in providers))
    ((first, entry),) = cloud.account.registries.items()
    assert [body["registry"] for body in cloud.creates] == [first] * 3
    assert sum(call[1:] == ("POST", "/v2/registries") for call in cloud.calls) == 2
    assert "me" not in entry.name and LOGIN.password not in entry.name

    await on_runpod.create(login=Login("registry.example", "me", "second-password"))
    cloud.account.registries["theirs"] = type(entry)("somebody-elses", "a", "b")
    for instance in made:
        await on_runpod.provider.delete(instance.id, "")
    await on_runpod.listed()
    await on_runpod.provider.tidy()
    assert [entry.password for entry in cloud.account.registries.values()] == ["second-password", "b"]


@pytest.mark.slow
async def test_a_failed_registry_create_is_settled_by_a_second_listing(on_runpod):
    cloud = on_runpod.server

    def passing(request, handler):
        return handler(request)

    for status in (400, 409, 500):
        cloud.on("POST", "/registries", after_doing_it(lambda status=status: problem(status, "exists")))
        await on_runpod.create(login=Login("r", "me", f"password-{status}"))
        assert cloud.account.registries[cloud.creates[-1]["registry"]].password == f"password-{status}"

    async def without_ids(request, handler):
        entries = json.loads((await handler(request)).body)["registries"]
        return web.json_response({"registries": [entry | {"id": ""} for entry in entries]})

    for number, (first, second, fault) in enumerate(
        (
            ((500, "original"), passing, Fault.UNAVAILABLE),
            ((400, "original"), (503, "later"), Fault.UNAVAILABLE),
            (after_doing_it(lambda: problem(409, "original")), without_ids, Fault.UNAVAILABLE),
            ((401, "original"), passing, Fault.DENIED),
            ((422, "original"), passing, Fault.IMAGE_PULL),
        )
    ):
        cloud.on("GET", "/registries", passing)
        cloud.on("POST", "/registries", first)
        cloud.on("GET", "/registries", second)
        with pytest.raises(CloudError, match="original") as failure:
            await on_runpod.create(login=Login("r", "me", f"other-{number}"))
        assert (failure.value.fault, failure.value.unsettled, len(cloud.creates)) == (fault, False, 3)


@pytest.mark.slow
async def test_a_request_has_its_disk_cuda_version_and_network_volume_and_a_tcp_port_is_found(on_runpod):
    cloud, cpu = on_runpod.server, Scope("runpod", Tier.ON_DEMAND, "", "cpu", "cpu5c")
    cloud.account.readings = Readings(listing_without_runtime=True, cpu_disk_cap=True)
    await on_runpod.create(gpus=0, offer=cpu)
    await on_runpod.create(gpus=0, offer=cpu, disk_gib=50)
    assert [(body["disk"], body["cpu"]["vcpuCount"]) for body in cloud.creates] == [(20, 2), (50, 8)]

    await on_runpod.load(minCudaVersion="12.4").create(on_runpod.order())
    assert cloud.creates[-1]["gpu"]["minCudaVersion"] == "12.4"
    with pytest.raises(CloudError) as failure:
        await on_runpod.create(min_cuda_version="13.0")
    assert failure.value.fault is Fault.DENIED

    storage = CloudVolume("default/data", "runpod", "vol1", region="EU-RO-1")
    mounts = (Mount("data", "/data", claim=storage.claim, storage=storage),)
    made = await on_runpod.create(mounts=mounts, published=(Port(22, "tcp"),))
    assert cloud.creates[-1]["mounts"] == {"network": [{"volumeId": "vol1", "path": "/data"}]}
    public = f"192.0.2.1:{cloud.live[-1].public_port(22)}"
    listed = (await on_runpod.listed(on_runpod.load()))[made.id]
    assert (listed.endpoint, listed.public_ports) == (public, {22: public})
