"""Each check, on a cluster that is only described. tests/cluster/doctor plants faults in a real one."""

import re

import msgspec
import pytest

from moorage.agent.component import NODE_LABEL
from moorage.api import hami
from moorage.api.k8s.admission import Configuration
from moorage.api.k8s.devices import DeviceClass, ResourceSlice
from moorage.api.k8s.nodes import Node
from moorage.api.k8s.resource_claims import ResourceClaim
from moorage.doctor.bundle import without_credentials
from moorage.doctor.checks import diagnose
from moorage.doctor.observe import keep_if_relevant
from moorage.doctor.observed import Observed
from moorage.doctor.probe import judge
from moorage.kube.lease import Lease
from moorage.runtime.settings import Settings
from tests.support import dra, neighbours
from tests.support.builders import container, pod, real_node
from tests.support.fleet import typed_pod
from tests.support.neighbours import HAMI_DEFAULTS, daemon, hami_plugin, hami_scheduler, node_config

FOR_THE_AGENT = {"labels": {NODE_LABEL: "true"}}
STOCK = real_node("stock", 0, allocatable={hami.GPU: "8"})
AGENT = real_node("agent", agent="Ready", changes={"handover": "cdi"}, **FOR_THE_AGENT)
HAMI = real_node("hami")
NEW = real_node("new", 0, **FOR_THE_AGENT)
LEASE = {"metadata": {}, "spec": {"holderIdentity": "a", "renewTime": "1970-01-01T00:16:30.000000Z"}}
INSTALLED = {"installed": Settings(), "lease": msgspec.convert(LEASE, Lease)}
WEBHOOK = {"webhook": msgspec.convert({"metadata": {}}, Configuration)}
GKE = {"server_version": "v1.34.1-gke.1829001"}
EKS = {"server_version": "v1.34.1-eks-113cf36"}


def plain(name="p", **options):
    return pod(name, **{"schedulerName": "default-scheduler", **options})


def controller(name, **status):
    labels = {"app.kubernetes.io/name": "moorage-controller"}
    return pod(name, namespace="moorage-system", labels=labels) | {"status": status}


def report(manifests, settings=(), **facts):
    facts = {"server_version": "v1.34.3", **facts}
    observed = Observed(1000, Settings(overrides=settings), **facts)
    for manifest in manifests:
        if manifest["kind"] == "Node":
            observed.nodes.append(msgspec.convert(manifest, Node))
        elif manifest["kind"] == "ResourceSlice":
            observed.slices.append(msgspec.convert(manifest, ResourceSlice))
        elif manifest["kind"] == "DeviceClass":
            observed.device_classes.append(msgspec.convert(manifest, DeviceClass))
        elif manifest["kind"] == "ResourceClaim":
            claim = msgspec.json.decode(msgspec.json.encode(manifest), type=ResourceClaim)
            observed.claims[claim.key] = claim
        else:
            keep_if_relevant(msgspec.json.encode(manifest), observed)
    return [
        f"{f.severity} {f.check} {' '.join(f.subjects)}: {f.problem} -> {f.fix}" for f in diagnose(observed)
    ]


def hami_files(old="", new="", **entry):
    files = {"device-config.yaml": HAMI_DEFAULTS.replace(old, new), "config.json": node_config(**entry)}
    return {"hami_files": files}


def gpus(node, **options):
    return dra.resource_slice(
        node, "gpu.nvidia.com", [dra.device("a"), dra.device("b")], nodeName=node, **options
    )


def holder(device, **options):
    """A pod on the node dra, and its claim."""
    results = [{"request": "main", "driver": "gpu.nvidia.com", "pool": "dra", "device": device}]
    claim = dra.claim(device, namespace=options.get("namespace", "default"))
    options = {"schedulerName": "default-scheduler", "on": "dra", **options}
    return [
        claim | {"status": {"allocation": {"devices": {"results": results}}}},
        dra.pod_with_claims(device, device, **options),
    ]


DRA = [real_node("dra", 0), gpus("dra"), dra.device_class("gpus", extendedResourceName=hami.GPU)]
SOUND = {
    "claims whose next pods the webhook takes over": (
        [*DRA, *holder("a"), *holder("b", schedulerName="moorage")],
        {},
    ),
    "an empty cluster": ([], {}),
    "a stock fleet": (
        [
            STOCK,
            neighbours.stock_plugin("stock"),
            plain(on="stock", containers=[container(cards=8, securityContext={"privileged": True})]),
        ],
        {},
    ),
    "the agent beside other daemons": (
        [AGENT, neighbours.feature_discovery("agent"), neighbours.rdma_plugin("agent")],
        INSTALLED | WEBHOOK,
    ),
    "a runtime with CDI": ([NEW], {"runtimes": {"new": "containerd://2.0.4-0ubuntu1"}}),
    "HAMi's plugin on its defaults": ([HAMI, hami_plugin("hami", GDS_ENABLED="false")], hami_files()),
    "HAMi kept for another vendor": (
        [hami_scheduler(), pod("p", extra={"huawei.com/Ascend910B": 1}, schedulerName="hami-scheduler")],
        {},
    ),
    "a nodeconfig that is carried over": (
        [HAMI],
        hami_files(name="hami", devicesplitcount=4, filterdevices={"index": [0]})
        | {"settings": ["agent.nodes=[{name: hami, deviceSplitCount: 4, excludeCards: [0]}]"]},
    ),
    "a share that the webhook does not see": (
        [plain(namespace="kube-system", mib="1Gi"), plain(mib="1Gi", labels={hami.WEBHOOK_LABEL: "ignore"})],
        {},
    ),
    "an autoscaler beside stock and tainted nodes": (
        [STOCK, real_node("shared", taints=[{"key": "moorage.dev/dedicated", "effect": "NoSchedule"}])],
        {"has_autoscaler": True},
    ),
    "GKE with the open port": ([], GKE | {"settings": ["install.webhookPort=10250"]}),
    "EKS with Calico for policy alone": ([daemon("aws-node", "a"), daemon("calico-node", "a")], EKS),
}
FAULTS = {
    "blocker devices pool gpu.nvidia.com/dra: both Moorage and default-scheduler": (
        [*DRA, *holder("a"), *holder("b", namespace="kube-system")],
        {},
    ),
    "warning devices pool gpu.nvidia.com/dra: volcano allocates its GPUs": (
        [*DRA, *holder("a", schedulerName="volcano")],
        {},
    ),
    "warning devices pool gpu.nvidia.com/dra: default-scheduler allocates": (
        [*DRA, *holder("a")],
        {"settings": ["scheduling.webhook.takeOverClaims=false"]},
    ),
    "warning devices pool gpu.nvidia.com/gone: .* 1 of its 2": ([gpus("gone", slices=2)], {}),
    "warning devices node stock: NVIDIA's device plugin and a DRA driver": ([STOCK, gpus("stock")], {}),
    "warning devices node dra: only a DRA driver.*extendedResourceName": (DRA[:2], {}),
    "blocker versions Kubernetes v1.31.9.*needs 1.32": ([], {"server_version": "v1.31.9"}),
    "warning versions the install": ([], INSTALLED | {"is_other_version": True}),
    "warning versions node old: its agent is an old one": ([real_node("old", agent="Ready")], {}),
    "blocker install moorage-controller: no controller leads": ([], {"installed": Settings()}),
    "blocker install pod moorage-system/c: it is not ready: ErrImagePull": (
        [
            controller(
                "c", containerStatuses=[{"name": "m", "state": {"waiting": {"reason": "ErrImagePull"}}}]
            )
        ],
        INSTALLED,
    ),
    "warning install pod moorage-system/b: it is not ready": (
        [controller("a", conditions=[{"type": "Ready", "status": "True"}]), controller("b")],
        INSTALLED,
    ),
    "warning webhook GKE.*-> set install.webhookPort=10250": ([], GKE),
    "warning webhook EKS.*-> set install.hostNetwork=true": ([daemon("calico-node", "a")], EKS),
    "blocker webhook.*new GPU pods are refused.*-> set install.webhookPort=10250": (
        [],
        INSTALLED | WEBHOOK | GKE | {"webhook_fault": "context deadline exceeded"},
    ),
    "blocker webhook.*Address is not allowed.*install.hostNetwork=true": (
        [],
        INSTALLED | WEBHOOK | EKS | {"webhook_fault": "Address is not allowed"},
    ),
    "blocker webhook.*left from an install": ([], WEBHOOK),
    "blocker nodes node shut: it takes no new GPU pods.*no way to hand over": (
        [real_node("shut", agent="no way to hand over", changes={"handover": "cdi"})],
        {},
    ),
    "blocker nodes node new: it is labelled for the agent, which has not": ([NEW], INSTALLED),
    "warning nodes node new: containerd://1.6.20 has no CDI": (
        [NEW],
        {"runtimes": {"new": "containerd://1.6.20"}},
    ),
    "warning nodes node new.*enable_cdi": ([NEW], {"runtimes": {"new": "containerd://1.7.27"}}),
    "blocker nodes node new.*agent.handover is cdi": (
        [NEW],
        {"runtimes": {"new": "containerd://1.6.20"}, "settings": ["agent.handover=cdi"]},
    ),
    "blocker nodes node busy.*-> drain it": (
        [real_node("busy", 0, allocatable={hami.GPU: "1"}, **FOR_THE_AGENT), plain(cards=1, on="busy")],
        {},
    ),
    "warning nodes node agent: an autoscaler.*taint": ([STOCK, AGENT], {"has_autoscaler": True}),
    "warning nodes node sliced.*time-slicing": ([real_node("sliced", 0, allocatable={hami.GPU: "80"})], {}),
    "blocker rivals node agent.*infra/nvidia-device-plugin": ([AGENT, neighbours.stock_plugin("agent")], {}),
    "blocker rivals node agent.*infra/hami-device-plugin": ([AGENT, hami_plugin("agent")], {}),
    "warning rivals node agent: its kubelet offers 1 ": (
        [AGENT | {"status": {"allocatable": {hami.GPU: "1"}}}],
        {},
    ),
    "warning rivals pod default/a pod default/b: volcano": (
        [pod(name, cards=1, schedulerName="volcano") for name in "ab"],
        {},
    ),
    "warning rivals pod infra/hami-scheduler": ([hami_scheduler()], {}),
    "blocker rivals.*two schedulers": (
        [hami_scheduler()],
        {"settings": ["scheduling.schedulerNames=[moorage, hami-scheduler]"]},
    ),
    "warning hami.*HAMi 2.9.*-> upgrade": ([HAMI, hami_plugin("hami", "v2.9.1")], {}),
    "warning hami.*HAMi 2.11": ([HAMI, hami_plugin("hami", "v2.11.0")], {}),
    "warning hami.*node-scheduler-policy: spread": (
        [hami_scheduler("spread")],
        {"settings": ["scheduling.enabled=false"]},
    ),
    "warning hami node hami.*MOFED_ENABLED": ([HAMI, hami_plugin("hami", MOFED_ENABLED="true")], {}),
    "warning hami node hami.*GDS_ENABLED": ([HAMI, hami_plugin("hami", GDS_ENABLED="true")], {}),
    "warning hami node hami.*IMEX_CHANNEL_IDS": ([HAMI, hami_plugin("hami", IMEX_CHANNEL_IDS="0")], {}),
    "warning hami.*agent.libPath=/var/vgpu": ([HAMI, hami_plugin("hami", lib_path="/var/vgpu")], {}),
    "warning hami.*gpuCorePolicy=disable": (
        [HAMI, hami_plugin("hami", command=["--disable-core-limit=true"])],
        {},
    ),
    "warning hami.*set scheduling.defaultMemoryMib to 4000": (
        [],
        hami_files("defaultMemory: 0", "defaultMemory: 4000"),
    ),
    "blocker hami resourceCountName": ([], hami_files("Name: nvidia.com/gpu\n", "Name: nvidia.com/vgpu\n")),
    'warning hami node hami.*"deviceMemoryScaling": 1.8, "excludeCards": ."GPU-x", 3.': (
        [HAMI],
        hami_files(name="hami", devicememoryscaling=1.8, filterdevices={"uuid": ["GPU-x"], "index": [3]}),
    ),
    "warning hami node hami: the agent has no dynamic MIG": (
        [HAMI],
        hami_files(name="hami", operatingmode="mig"),
    ),
    "warning hami config.json: it cannot be read": ([], {"hami_files": {"config.json": '{"nodeconfig": 3}'}}),
    "blocker pods pod default/p: the webhook would refuse it.*privileged": (
        [HAMI, plain(on="hami", containers=[container(mib=100, securityContext={"privileged": True})])],
        {},
    ),
    "warning pods pod default/p: the webhook would change its env,": ([HAMI, plain(on="hami", mib=100)], {}),
    "warning pods.*made past the webhook": ([AGENT, plain(mib=100)], INSTALLED),
    "warning pods.*left to default-scheduler": ([STOCK, plain(cards=1, resourceClaims=[{"name": "c"}])], {}),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_cluster_has_no_finding(name):
    manifests, facts = SOUND[name]

    assert report(manifests, **facts) == []


@pytest.mark.parametrize("expected", FAULTS)
def test_a_fault_is_named_and_nothing_else_is(expected):
    manifests, facts = FAULTS[expected]

    (finding,) = report(manifests, **facts)

    assert re.match(expected, finding), finding


@pytest.mark.parametrize(
    ("holding", "output", "problem"),
    [
        ("GPU-a,NVIDIA,512,0:;", "[HAMI-core Msg(1:2:libvgpu.c:8)]: Initializing\nGPU-a, 512\n", ""),
        ("MIG-1,NVIDIA,9728,100:;", "GPU-a, [Insufficient Permissions]\n", ""),
        (None, "GPU-a, 23028\n", ""),
        (None, "GPU-a, 23028\nGPU-b, 23028\n", "given one card, and saw GPU-a, GPU-b"),
        ("GPU-a,NVIDIA,512,0:;", "GPU-b, 512\n", "given GPU-a, and saw GPU-b"),
        ("GPU-a,NVIDIA,512,0:;", "GPU-a, 23028\n", "limit is 512 MiB, and it saw 23028"),
        ("GPU-a,NVIDIA,512,0:;", "No devices were found\n", "saw no GPU"),
    ],
)
def test_the_probe_compares_what_the_pod_saw_with_what_it_injected_by_runtime(holding, output, problem):
    findings = list(judge(typed_pod(pod("p", cards=1, on="a", holding=holding)), output))

    assert [problem in finding.problem for finding in findings] == [True] * bool(problem)


@pytest.mark.parametrize(
    "line",
    [
        "GET https://user:hunter2hunter2@charts.example.com/a.tgz failed",
        '{"url": "https://charts.example.com/a.tgz?X-Amz-Signature=hunter2hunter2"}',
        "Authorization: Bearer hunter2hunter2",
        '{"error": "{\\"password\\": \\"hunter2hunter2\\"}"}',
        "RUNPOD_API_KEY=hunter2hunter2",
        "password: hunter2",
        "{'password': 'hunter2'}",
        "X-Auth-Token: gAAAAAhunter2",
        '"token": "two words hunter2"',
        "login --api-token hunter2",
        "https://user:a/hunter2@charts.example.com/a.tgz",
        "https://user:a@hunter2@charts.example.com/a.tgz",
        "the key nvapi-hunter2hunter2 is unknown",
        "eyJhbGciOiJSUzI1NiJ9.hunter2hunter2.c2ln",
    ],
)
def test_what_looks_like_a_credential_is_cut_out_of_a_bundle(line):
    assert "hunter2" not in without_credentials(line)
    assert "[removed]" in without_credentials(line)
