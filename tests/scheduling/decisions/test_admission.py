from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from moorage.api import hami
from moorage.api.k8s.devices import DeviceClass
from moorage.api.v1alpha1 import handover
from moorage.errors import InputError
from moorage.placement.model.reasons import Reason
from moorage.scheduling.controllers.webhook_certificate import renewed
from moorage.scheduling.decisions.admission import admit, json_patch
from moorage.scheduling.settings import SchedulingSettings
from tests.support import dra
from tests.support.builders import container, node, pod, real_node

STOCK = real_node("stock", 0, allocatable={hami.GPU: "8"})
AGENT = real_node("agent", agent="Ready", changes={"handover": "env"})
CDI = real_node("cdi", agent="Ready", changes={"handover": "cdi"})
OLD_AGENT = real_node("old", agent="Ready")
PRIVILEGED = {"securityContext": {"privileged": True}}
ON_STOCK = {"nodeSelector": {"kubernetes.io/hostname": "stock"}}


@pytest.fixture
def admitted(fleet):
    def run(manifest, **webhook):
        settings = msgspec.convert({"webhook": webhook}, SchedulingSettings)
        once = admit(manifest, settings, fleet.engine, fleet.ledger).pod
        assert list(json_patch(once, admit(once, settings, fleet.engine, fleet.ledger).pod)) == []
        return once

    return run


def env_of(manifest, place=0):
    return {v["name"]: v.get("value") for v in manifest["spec"]["containers"][place].get("env", ())}


def with_env(name, value="x", **options):
    return pod("p", containers=[container(env=[{"name": name, "value": value}], **(options or {"mib": 100}))])


@pytest.mark.parametrize(
    ("written", "added"),
    [
        ({hami.GPU: 1}, {}),
        ({hami.GPU_MEMORY_PERCENT: 100}, {hami.GPU: "1"}),
        ({hami.GPU: 1, hami.GPU_MEMORY_PERCENT: 50}, {}),
        ({hami.GPU_MEMORY: "5k"}, {hami.GPU: "1"}),
        ({hami.GPU_CORES: 30}, {hami.GPU: "1"}),
    ],
)
def test_only_a_missing_count_is_added_to_the_resources(admitted, written, added):
    limits = admitted(pod("p", extra=written))["spec"]["containers"][0]["resources"]["limits"]

    assert limits == {name: str(value) for name, value in written.items()} | added


@pytest.mark.parametrize(
    ("options", "scheduler"),
    [
        ({"cards": 1, "schedulerName": "default-scheduler"}, "moorage"),
        ({"cards": 1, "schedulerName": "hami-scheduler"}, "moorage"),
        ({"cards": 1, "schedulerName": "volcano"}, "volcano"),
        ({"cards": 0, "schedulerName": "default-scheduler"}, "default-scheduler"),
        ({"labels": {"moorage.dev/burst": "cloud"}, "schedulerName": "default-scheduler"}, "moorage"),
    ],
)
def test_only_gpu_and_opted_in_pods_are_taken_over(admitted, options, scheduler):
    assert admitted(pod("p", **options))["spec"]["schedulerName"] == scheduler


def test_settings_add_priority_policy_runtime_class_and_hide_cards_from_other_containers(admitted):
    containers = [container(mib=100, extra={hami.GPU_PRIORITY: 0}), container("logs")]
    options = {"gpuCorePolicy": "force", "runtimeClassName": "nvidia", "overwriteEnv": True}

    result = admitted(pod("p", containers=containers), **options)

    assert {"CUDA_TASK_PRIORITY": "0", "GPU_CORE_UTILIZATION_POLICY": "force"}.items() <= env_of(
        result
    ).items()
    assert env_of(result, 1) == {handover.DEVICES: "none"}
    assert result["spec"]["runtimeClassName"] == "nvidia"


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        (pod("p", containers=[]), "pod has no containers"),
        (pod("p", percent=101), "gpumem-percentage is 101"),
        (pod("p", mib=-1), "Write a whole number"),
        (pod("p", mib="1.5"), "Write a whole number"),
        (pod("p", cores=-5), "Write a whole number"),
        (pod("p", mib="16Gi"), "Write 16384"),
        (pod("p", mib=1, on="a"), "pod has node assigned"),
        (pod("p", cards=1, annotations={handover.CHOICE: "maybe"}), "Write one of: auto"),
        (
            pod("p", mib=1, initContainers=[container("x", **PRIVILEGED)]),
            "x is privileged",
        ),
        (with_env(handover.DEVICES, "all"), "sets NVIDIA_VISIBLE_DEVICES"),
        (with_env("CUDA_DEVICE_MEMORY_LIMIT_0"), "sets CUDA_DEVICE_MEMORY_LIMIT_0"),
        (with_env("CUDA_DEVICE_SM_LIMIT_3"), "sets CUDA_DEVICE_SM_LIMIT_3"),
        (with_env(handover.SHARED_CACHE), "sets CUDA_DEVICE_MEMORY_SHARED_CACHE"),
        (with_env("CUDA_DISABLE_CONTROL", "true"), "sets CUDA_DISABLE_CONTROL"),
        (with_env("GPU_CORE_UTILIZATION_POLICY", "DISABLE"), "sets GPU_CORE_UTILIZATION_POLICY"),
        (
            pod("p", mib=1, initContainers=with_env(handover.DEVICES, "all", cpu=1)["spec"]["containers"]),
            "sets NVIDIA",
        ),
        (pod("p", containers=[container(mib=1, env=handover.container_env("bigger", 1))]), "sets NVIDIA"),
        (
            pod("p", containers=[container(mib=1, volumeMounts=[{"mountPath": "/etc//ld.so.preload"}])]),
            "mounts",
        ),
        (
            pod("p", containers=[container(mib=1, volumeMounts=[{"mountPath": "/a/../usr/local/vgpu"}])]),
            "mounts",
        ),
    ],
)
def test_a_pod_is_refused_with_the_cause(admitted, manifest, cause):
    with pytest.raises(InputError, match=cause):
        admitted(manifest)


def test_env_that_widens_nothing_is_kept(admitted):
    assert (
        env_of(admitted(with_env("CUDA_DISABLE_CONTROL", "true", cards=1)))["CUDA_DISABLE_CONTROL"] == "true"
    )
    assert env_of(admitted(with_env("CUDA_VISIBLE_DEVICES", "0")))["CUDA_VISIBLE_DEVICES"] == "0"


def test_a_config_map_cannot_widen_since_env_names_every_limit(admitted):
    source = {"envFrom": [{"configMapRef": {"name": "anything"}}]}

    result = admitted(pod("p", containers=[container(cards=2, mib=1, **source), container("logs", **source)]))

    limits = {
        f"CUDA_DEVICE_{what}" for what in ("MEMORY_LIMIT_1", "SM_LIMIT", "SM_LIMIT_1", "MEMORY_SHARED_CACHE")
    }
    assert limits | {handover.DEVICES, "GPU_CORE_UTILIZATION_POLICY"} <= env_of(result).keys()
    assert env_of(result, 1) == {handover.DEVICES: "none"}


@pytest.mark.parametrize(
    ("nodes", "options", "injected"),
    [
        ([], {"cards": 1}, False),
        ([], {"mib": 100}, True),
        ([STOCK], {"mib": 100}, True),
        ([CDI], {"mib": 100}, True),
        *(([kind], {"cards": 1}, False) for kind in (STOCK, AGENT, CDI, node("simulated"))),
        ([STOCK, AGENT], {"cards": 1}, False),
        ([OLD_AGENT], {"cards": 1}, True),
        ([OLD_AGENT, CDI], {"cards": 1}, True),
        ([OLD_AGENT, STOCK], {"cards": 1}, False),
        ([OLD_AGENT], {"containers": [container(cards=1, **PRIVILEGED)]}, False),
        ([STOCK], {"cards": 1, "annotations": {handover.CHOICE: "env"}}, True),
        ([AGENT], {"mib": 1, "annotations": {handover.CHOICE: "plugin", handover.INJECTED: "x"}}, False),
    ],
)
def test_the_env_goes_to_shares_and_to_whole_cards_only_for_an_old_agent(
    fleet, admitted, nodes, options, injected
):
    fleet.add(*nodes)

    result = admitted(pod("p", **options))

    assert (handover.DEVICES in env_of(result)) is injected
    assert (handover.INJECTED in result["metadata"]["annotations"]) is injected


@pytest.mark.parametrize("kind", [STOCK, AGENT, CDI, real_node("hami")], ids=lambda n: n["metadata"]["name"])
def test_a_whole_card_pod_that_was_admitted_beside_one_agent_can_use_any_node(fleet, admitted, kind):
    fleet.add(real_node("small", agent="Ready", changes={"handover": "env"}))
    waiting = admitted(pod("p", cards=1, nodeSelector={"pool": "new"}))

    fleet.add(kind | {"metadata": kind["metadata"] | {"labels": {"pool": "new"}}})

    assert fleet.place(waiting).host.name == kind["metadata"]["name"]


FROM_A_MAP = pod("p", containers=[container(cards=1, envFrom=[{"configMapRef": {"name": "anything"}}])])


@pytest.mark.parametrize("overriding", [FROM_A_MAP, with_env("CUDA_DEVICE_SM_LIMIT", "100", cards=1)])
@pytest.mark.parametrize("other", [CDI, STOCK, real_node("hami")])
def test_a_pod_whose_env_could_beat_the_agents_answer_keeps_off_an_agent_without_cdi(
    fleet, admitted, overriding, other
):
    waiting = admitted(overriding)
    fleet.add(AGENT, OLD_AGENT)
    assert fleet.place(waiting).reason is Reason.HANDOVER

    fleet.add(other)

    assert fleet.place(waiting).host.name == other["metadata"]["name"]


def test_such_a_pod_gets_the_env_where_no_stock_node_suits_it(fleet, admitted):
    fleet.add(AGENT)

    assert fleet.place(admitted(FROM_A_MAP)).host.name == "agent"
    assert not env_of(admitted(pod("p", cards=1)))
    assert len(env_of(admitted(with_env("CUDA_DEVICE_ORDER", "PCI_BUS_ID", cards=1)))) == 1


@pytest.mark.parametrize(
    "unconfined",
    [
        pod("p", containers=[container(cards=1, **PRIVILEGED)]),
        with_env(handover.DEVICES, "all", cards=1),
        with_env(handover.DEVICES, "all", cards=1)
        | {"metadata": pod("p", annotations={handover.INJECTED: "forged"})["metadata"]},
    ],
)
def test_a_whole_card_pod_that_reaches_every_card_is_admitted_and_kept_off_shared_ones(
    fleet, admitted, unconfined
):
    fleet.add(AGENT, CDI, OLD_AGENT, real_node("hami"))
    waiting = admitted(unconfined)
    assert fleet.place(waiting).reason is Reason.HANDOVER

    fleet.add(STOCK)

    assert fleet.place(waiting).host.name == "stock"


@pytest.mark.parametrize("name", ["stock", "not-yet-known"])
def test_a_whole_card_pod_may_name_its_node_unless_that_shares_its_cards(fleet, admitted, name):
    fleet.add(STOCK, CDI)

    assert admitted(pod("p", cards=1, on=name)) == pod("p", cards=1, on=name)
    with pytest.raises(InputError, match="pod has node assigned"):
        admitted(pod("p", cards=1, on="cdi"))


def test_cards_named_by_a_mount_are_refused_only_where_they_could_be_shared_ones(fleet, admitted):
    mounting = [container(cards=1, volumeMounts=[{"mountPath": "/var/run/nvidia-container-devices/all"}])]
    fleet.add(STOCK, CDI)

    assert admitted(pod("p", containers=mounting, **ON_STOCK))["spec"]["containers"] == mounting
    with pytest.raises(InputError, match="names its cards by a mount"):
        admitted(pod("p", containers=mounting))


@pytest.mark.parametrize(
    "beyond_moorage",
    [
        {"resourceClaims": [{"name": "imex"}]},
        {"volumes": [{"name": "data", "iscsi": {}}]},
        {"annotations": {hami.NODE_POLICY: "fastest"}},
        {"extra": {"birentech.com/gpu": 1}},
    ],
)
def test_a_plain_pod_that_moorage_cannot_place_stays_with_kube_scheduler(fleet, admitted, beyond_moorage):
    plain = {"cards": 1, "schedulerName": "default-scheduler", **beyond_moorage}
    fleet.add(STOCK)

    admission = admit(pod("p", **plain), SchedulingSettings(), fleet.engine, fleet.ledger)

    assert admission.pod == pod("p", **plain)
    assert admission.warning.startswith("left to default-scheduler")
    with pytest.raises(InputError):
        admitted(pod("p", cards=1, **beyond_moorage))

    fleet.add(CDI)

    assert admitted(pod("p", **plain, **ON_STOCK)) == pod("p", **plain, **ON_STOCK)
    with pytest.raises(InputError):
        admitted(pod("p", **plain))


def test_an_authority_is_renewed_in_its_last_third_and_the_old_one_stays_trusted():
    now = datetime(2027, 1, 1, tzinfo=UTC)
    first = renewed({"ca.crt": b"junk", "ca.key": b"junk"}, now, 90)

    assert renewed(first, now + timedelta(days=59), 90) is None
    assert renewed(first, now + timedelta(days=61), 90)["previous-ca.crt"] == first["ca.crt"]


@pytest.mark.parametrize(
    ("options", "webhook", "has_dra", "scheduler"),
    [
        ({}, {}, True, "moorage"),
        ({"cards": 1}, {"takeOverClaims": False}, True, "moorage"),
        ({}, {"takeOverClaims": False}, True, "default-scheduler"),
        ({}, {}, False, "default-scheduler"),
        ({"on": "stock"}, {}, True, "default-scheduler"),
        ({"volumes": [{"name": "data", "iscsi": {}}]}, {}, True, "default-scheduler"),
    ],
)
def test_a_pod_with_a_claim_gets_the_schedulers_name_if_moorage_can_place_it(
    fleet, options, webhook, has_dra, scheduler
):
    fleet.add(STOCK)
    settings = msgspec.convert({"webhook": webhook}, SchedulingSettings)
    options = options | {"resourceClaims": [{"name": "imex", "resourceClaimName": "imex"}]}

    admission = admit(
        pod("p", schedulerName="default-scheduler", **options),
        settings,
        fleet.engine,
        fleet.ledger,
        has_dra=has_dra,
    )

    assert admission.pod == pod("p", schedulerName=scheduler, **options)


@pytest.mark.parametrize(
    ("resource", "scheduler"),
    [
        ("deviceclass.resource.kubernetes.io/gpus", "moorage"),
        ("example.com/gpu", "moorage"),
        ("example.com/of-a-plugin", "default-scheduler"),
    ],
)
def test_a_pod_whose_limit_a_device_class_serves_gets_the_schedulers_name(fleet, resource, scheduler):
    served = msgspec.convert(dra.device_class("gpus", extendedResourceName="example.com/gpu"), DeviceClass)
    fleet.engine.listers.devices.set_class("gpus", served)
    manifest = pod("p", schedulerName="default-scheduler")
    manifest["spec"]["containers"][0]["resources"] = {"limits": {resource: "1"}}

    admission = admit(manifest, SchedulingSettings(), fleet.engine, fleet.ledger, has_dra=True)

    assert admission.pod["spec"]["schedulerName"] == scheduler
