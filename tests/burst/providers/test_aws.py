import fnmatch
import shutil

import pytest
from msgspec.structs import replace

from moorage.api.v1alpha1.pools import CloudVolume, Tier
from moorage.burst.catalog import load_catalog
from moorage.burst.provider import CloudError, Fault, State
from moorage.burst.providers.aws import user_data
from moorage.burst.providers.aws.console import read_console
from moorage.burst.providers.aws.errors import classify
from moorage.burst.providers.aws.settings import AwsSettings
from moorage.burst.workload import Mount, Port, Workload
from tests.support.ec2 import REGION, boot, fleet_errors, refusal


@pytest.mark.parametrize(
    ("codes", "fault"),
    [
        (["InsufficientInstanceCapacity", "VcpuLimitExceeded", "UnauthorizedOperation"], Fault.AUTH),
        (["Unsupported", "VcpuLimitExceeded"], Fault.QUOTA),
        (["InsufficientInstanceCapacity", "RequestLimitExceeded"], Fault.THROTTLED),
        (["UnfulfillableCapacity"], Fault.NO_CAPACITY),
        (["InvalidLaunchTemplateName.NotFoundException"], Fault.UNAVAILABLE),
        (["InvalidGroup.NotFound"], Fault.UNAVAILABLE),
        (["InsufficientFreeAddressesInSubnet"], Fault.NO_CAPACITY),
        (["VolumeLimitExceeded"], Fault.QUOTA),
        (["AuthFailure.ServiceLinkedRoleCreationNotPermitted"], Fault.AUTH),
        ([], Fault.NO_CAPACITY),
        (["Novel"], Fault.UNKNOWN),
    ],
)
def test_of_a_fleets_errors_the_gravest_wins(codes, fault):
    assert classify([(code, "") for code in codes], Fault.UNKNOWN).fault is fault


@pytest.mark.parametrize(
    ("policy", "staged", "outcome"),
    [("Never", {"exit_code": 3}, "3"), ("Always", {"pull_fails": True}, "pull"), ("Always", {}, "")],
)
def test_a_machine_reports_how_its_container_ended_and_then_powers_off(tmp_path, policy, staged, outcome):
    calls, console = boot(user_data.boot_script(Workload("image", restart_policy=policy)), tmp_path, **staged)

    # The container's own line, which looks like a mark, is only a log.
    assert read_console(console).outcome == outcome
    assert set(read_console(console).lines.values()) == (set() if outcome == "pull" else {"moorage-exit 9"})
    assert (calls[-1] == ["shutdown", "-h", "now"]) == bool(outcome)


@pytest.mark.parametrize(
    ("state", "jobs", "outcome"),
    [
        ("starting", "1 multi-user.target start waiting", "0"),
        ("stopping", "", ""),
        ("starting", "9 shutdown.target start waiting", ""),
    ],
)
def test_a_job_that_exits_with_0_because_its_machine_is_taken_away_is_not_done(
    tmp_path, state, jobs, outcome
):
    systemd = (
        f"systemctl() {{ case $1 in is-system-running) echo {state};; list-jobs) echo {jobs};; esac; }}\n"
    )
    _, console = boot(systemd + user_data.boot_script(Workload("image", restart_policy="Never")), tmp_path)

    assert read_console(console).outcome == outcome


@pytest.mark.parametrize(
    ("sub_path", "mounted"),
    [("new/cats", "new/cats"), ("within", "dogs"), ("file", "file"), ("out", None), ("out/new", None)],
)
def test_a_sub_path_is_mounted_only_if_it_stays_inside_its_claim(tmp_path, sub_path, mounted):
    root, outside = tmp_path / "volumes/data", tmp_path / "volumes/data-of-others"
    (root / "dogs").mkdir(parents=True)
    outside.mkdir()
    (root / "file").touch()
    (root / "within").symlink_to("dogs")
    (root / "out").symlink_to(outside)
    storage = CloudVolume("default/data", "aws", "fs-0123")
    mounts = (Mount("data", "/data", sub_path, claim=storage.claim, storage=storage),)
    script = user_data.boot_script(Workload("image", mounts=mounts, restart_policy="Never"))
    programs = "".join(f'{name}() {{ {shutil.which(name)} "$@"; }}\n' for name in ("mkdir", "realpath"))
    programs += 'mount.efs() { :; }; mount() { [ "$2" != --bind ] || realpath "$3" > "$CALLS.bound"; }\n'

    _, console = boot(programs + script.replace("/var/lib/moorage", str(tmp_path)), tmp_path)

    assert read_console(console).outcome == ("0" if mounted else "mount")
    bound = [file.read_text().strip() for file in tmp_path.glob("calls.bound")]
    assert bound == ([str(root / mounted)] if mounted else [])
    assert list(outside.iterdir()) == []


@pytest.mark.slow
async def test_a_launch_names_its_tier_token_and_ports_and_its_end_is_read_from_the_console(on_aws):
    ec2, provider = on_aws.server, on_aws.provider
    made = await on_aws.create(
        offer=replace(on_aws.offer, capacity_type=Tier.SPOT), published=(Port(22, "tcp"),)
    )

    ((fleet,), (template,), (rule,)) = map(
        ec2.called, ("CreateFleet", "CreateLaunchTemplate", "AuthorizeSecurityGroupIngress")
    )
    assert (fleet["ClientToken"], fleet["TargetCapacitySpecification.DefaultTargetCapacityType"]) == (
        made.name,
        "spot",
    )
    assert fleet["LaunchTemplateConfigs.1.Overrides.1.MaxPrice"] == "0.8"
    assert template["LaunchTemplateData.InstanceInitiatedShutdownBehavior"] == "terminate"
    assert rule["IpPermissions.1.FromPort"] == "22" and "--publish=22:22" in ec2.script()
    assert len(ec2.called("DeleteLaunchTemplate")) == 1

    ec2.power_off()
    ec2.consoles[made.id] = "boot noise\r\nmoorage-exit 3\r\n"
    ended = await provider.get(made.id, REGION)
    assert (ended.state, ended.exit_code) == (State.GONE, 3)

    for staged, fault in (
        (fleet_errors("RequestLimitExceeded"), Fault.THROTTLED),
        (refusal("InternalError", 500), Fault.UNKNOWN),
    ):
        ec2.intercept = lambda form, _, staged=staged: staged if form["Action"] == "CreateFleet" else None
        with pytest.raises(CloudError) as failure:
            await on_aws.create()
        assert failure.value.fault is fault
    assert len(ec2.called("CreateFleet")) == 3

    ec2.intercept = lambda _, request: (
        refusal("Unavailable", 503) if "/eu-west-1/" in request.headers["Authorization"] else None
    )
    listing = await provider.instances([REGION, "eu-west-1"])
    assert ([i.id for i in listing.instances], listing.unlisted) == ([made.id], {"eu-west-1"})


@pytest.mark.slow
async def test_a_deleted_machine_that_nobody_asks_after_is_forgotten(on_aws, monkeypatch):
    provider, made = on_aws.provider, await on_aws.create()
    await provider.delete(made.id, REGION)

    await provider.tidy()
    assert list(provider._silent_since) == [made.id]
    monkeypatch.setattr("moorage.burst.providers.aws.provider._TERMINATED_SECONDS", 0)
    await provider.tidy()
    assert not provider._silent_since


def test_the_default_image_is_amazon_linux_2023():
    pattern = AwsSettings().image_name
    assert fnmatch.fnmatch("al2023-ami-ecs-gpu-hvm-2023.0.20260820-kernel-6.1-x86_64-ebs", pattern)
    assert not fnmatch.fnmatch("amzn2-ami-ecs-gpu-hvm-2.0.20260610-x86_64-ebs", pattern)


@pytest.mark.slow
async def test_shapes_and_prices_are_live_and_the_catalog_fills_what_cannot_be_read(on_aws):
    ec2, catalog = on_aws.server, load_catalog("aws")

    async def offers():
        provider = on_aws.load(livePrices=None)
        await on_aws.listed(provider)
        prices = await provider.prices(catalog)
        return {(p.accelerator_id, p.tier): p for p in sorted(prices, key=lambda price: price.region)}

    denied = await offers()
    assert {(p.hourly_usd, p.updated) for p in denied.values()} <= {
        (p.hourly_usd, p.updated) for p in catalog
    }

    ec2.prices = {"g5.12xlarge": 5.0, "gr6.4xlarge": 1.54, "g5g.xlarge": 0.42, "g4ad.xlarge": 0.38}
    ec2.spot_prices = {"g5.12xlarge": [1.6, 2.0]}
    live = await offers()
    four = live["g5.12xlarge", Tier.ON_DEMAND]
    assert (four.accelerator_type, four.gpu_count, four.vcpus, four.memory_mib) == ("A10G", 4, 48, 24576)
    assert (four.hourly_usd, four.region, four.updated) == (5.0, REGION, "live")
    assert live["g5.12xlarge", Tier.SPOT].hourly_usd == 2.5
    # One that the catalog lacks is offered. Those with an Arm CPU or an AMD card are not.
    assert {name for name, _ in live.keys() - denied.keys()} == {"gr6.4xlarge"}
    assert live["g4dn.xlarge", Tier.ON_DEMAND].hourly_usd == 0.526


@pytest.mark.slow
async def test_a_machine_gets_the_settings_role_and_subnet_and_an_encrypted_disk(on_aws):
    from moto.ec2.models import ec2_backends

    ec2, backend = on_aws.server, ec2_backends["123456789012"][REGION]
    vpc = backend.create_vpc("10.7.0.0/16")
    subnet = backend.create_subnet(vpc.id, "10.7.1.0/24", availability_zone=f"{REGION}a")
    ec2.intercept = lambda form, _: fleet_errors() if form["Action"] == "CreateFleet" else None
    for network in ({"vpcs": {REGION: vpc.id}}, {"subnets": {REGION: [subnet.id]}}):
        with pytest.raises(CloudError, match="made no instance"):
            await on_aws.load(instanceProfile="jobs", **network).create(on_aws.order())

        fleet, template = ec2.called("CreateFleet")[-1], ec2.called("CreateLaunchTemplate")[-1]
        assert [value for key, value in fleet.items() if key.endswith("SubnetId")] == [subnet.id]
        assert template["LaunchTemplateData.IamInstanceProfile.Name"] == "jobs"
        assert template["LaunchTemplateData.BlockDeviceMapping.1.Ebs.Encrypted"] == "true"
    assert [form["VpcId"] for form in ec2.called("CreateSecurityGroup")] == [vpc.id]


@pytest.mark.slow
async def test_the_console_gives_the_start_the_logs_and_an_exit_code_however_slow_the_shutdown(
    on_aws, monkeypatch
):
    ec2, provider = on_aws.server, on_aws.provider
    made = await on_aws.create(restart_policy="Never")
    ec2.consoles[made.id] = "cloud-init is pulling\r\n"
    assert (await on_aws.listed())[made.id].state is State.PENDING
    ec2.consoles[made.id] += "moorage-start\r\nmoorage-log 1 one\r\nkernel noise\r\nmoorage-log 2 two\r\n"
    assert (await on_aws.listed())[made.id].state is State.RUNNING
    assert [line async for line in provider.logs(made.id, tail=None, follow=False)] == [b"one\n", b"two\n"]

    machine = ec2.power_off()
    machine._state.name, ec2.consoles[made.id] = "shutting-down", ""
    monkeypatch.setattr("moorage.burst.providers.aws.provider._CONSOLE_SECONDS", 0.001)
    for _ in range(2):
        assert (await provider.get(made.id, REGION)).state is State.PENDING
    machine._state.name = "terminated"
    await provider.get(made.id, REGION)
    silent = await provider.get(made.id, REGION)
    assert (silent.state, silent.exit_code, silent.may_have_run) == (State.GONE, None, True)
    ec2.copies[made.id] = "moorage-exit 3\r\n"
    assert (await provider.get(made.id, REGION)).exit_code == 3

    ec2.power_off("Server.SpotInstanceTermination: Spot Instance was terminated")
    assert (await provider.get(made.id, REGION)).exit_code is None


@pytest.mark.parametrize(
    ("source", "command"),
    [
        ("s3://datasets", "--prefix=images/ datasets /var/lib/moorage/volumes/data"),
        ("fs-0123", "mount -t efs -o tls,iam fs-0123:/images /var/lib/moorage/volumes/data"),
    ],
)
def test_a_claim_is_mounted_by_the_machines_role_and_ecr_needs_no_password(source, command):
    storage = CloudVolume("default/data", "aws", source, "images")
    mounts = (Mount("data", "/data", "cats", read_only=True, claim=storage.claim, storage=storage),)
    script = user_data.boot_script(Workload("123456789012.dkr.ecr.us-east-1.amazonaws.com/a", mounts=mounts))

    assert command in script and "--volume=/var/lib/moorage/sub-paths/0:/data:ro" in script
    assert "/var/lib/moorage/volumes/data/cats /var/lib/moorage/sub-paths/0\n" in script
    assert "ecr-login" in script and "docker login" not in script
