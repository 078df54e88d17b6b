"""What a function's chart may hold."""

import msgspec
import pytest

from moorage.api.meta import ObjectMeta
from moorage.api.v1alpha1.functions import Chart, FunctionVersion, Template, VersionSpec
from moorage.api.v1alpha1.instances import INSTANCE, SERVES_ON, UNJUDGED, InstancePod
from moorage.documents import parse_documents
from moorage.errors import InputError
from moorage.functions.charts import ALLOWED, prepare, render
from moorage.functions.decisions.pods import PodAdditions, address
from moorage.functions.settings import FunctionSettings

CHART = Chart("https://charts.test/a/b.tgz", "entry")


def item(kind, name="x", **fields):
    api_version = ALLOWED[kind].api_version if kind in ALLOWED else "v1"
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}


def pod(main=None, **spec):
    return item(
        "Pod", spec={"containers": [main or {}], **spec}, metadata={"name": "p", "labels": {"app": "a"}}
    )


def prepared(*more):
    service = item(
        "Service", "entry", spec={"selector": {"app": "a"}, "ports": [{"port": 80, "targetPort": 81}]}
    )
    return prepare(
        [*more, service],
        CHART,
        80,
        "release",
        "team",
        PodAdditions(env={"NVCF_ENV": "prod"}, secret="managed"),
    )


def test_its_pods_are_the_instances_and_are_placed_by_moorage():
    _, made = prepared(pod())
    assert (made["metadata"]["labels"][INSTANCE], made["metadata"]["annotations"]) == (
        "release",
        {SERVES_ON: "81"},
    )
    assert made["spec"]["schedulerName"] == "moorage"
    (main,), (volume,) = made["spec"]["containers"], made["spec"]["volumes"]
    assert (volume["secret"]["secretName"], main["volumeMounts"][0]["mountPath"]) == (
        "managed",
        "/var/secrets",
    )
    assert main["env"] == [{"name": "NVCF_ENV", "value": "prod"}]


def test_a_service_may_select_one_pod_of_a_stateful_set_by_a_label_that_kubernetes_adds():
    index = "apps.kubernetes.io/pod-index"
    service = item("Service", "entry", spec={"selector": {"app": "a", index: "0"}, "ports": [{"port": 80}]})
    workers = item("StatefulSet", spec={"template": pod()})
    prepare([workers, service], CHART, 80, "release", "team", PodAdditions())
    meta = workers["spec"]["template"]["metadata"]
    status = {"podIP": "10.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
    version = FunctionVersion(ObjectMeta(), VersionSpec("f", "f", Template(chart=CHART)))
    made = [{"metadata": meta | {"labels": {index: number}}, "status": status} for number in "01"]
    assert [address(msgspec.convert(one, InstancePod), version) for one in made] == ["http://10.0.0.1:80", ""]
    with pytest.raises(InputError, match="selects none"):
        prepare(
            [item("Deployment", spec={"template": pod()}), service], CHART, 80, "r", "team", PodAdditions()
        )


def workload_config(text):
    return item("ConfigMap", "nvcf-workload-config", data={"config.yaml": text})


@pytest.mark.parametrize("flag", [True, False])
def test_it_can_ask_to_be_judged_by_the_pods_that_take_calls_alone(flag):
    config = workload_config(f"featureFlags: {{StatusByWorkerReadiness: {flag}}}")
    _, worker, other = prepared(config, pod(), item("Pod", spec={"containers": [{}]}))
    assert [UNJUDGED in made["metadata"]["annotations"] for made in (worker, other)] == [False, flag]


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        ([item("ClusterRole")], "kind"),
        ([item("Secret", metadata={"name": "x", "namespace": "kube-system"})], "another namespace"),
        ([item("Service", spec={"type": "NodePort"})], "ClusterIP"),
        ([item("Role", rules=[{"verbs": ["get"], "resources": ["secrets"]}])], "only grant"),
        ([item("RoleBinding", roleRef={"kind": "ClusterRole", "name": "admin"})], "own Roles"),
        ([pod(volumes=[{"name": "v", "hostPath": {"path": "/"}}])], "hostPath"),
        ([pod(hostPID=True)], "hostPID"),
        ([pod(serviceAccountName="deployer")], "ServiceAccount"),
        ([pod({"securityContext": {"privileged": True}})], "privileged"),
        (
            [item("CronJob", spec={"jobTemplate": {"spec": {"template": pod(hostNetwork=True)}}})],
            "hostNetwork",
        ),
        ([item("ConfigMap")] * 300, "301 objects"),
        (["text"], "malformed"),
        ([workload_config("featureFlags: {Other: true}")], "Other"),
        ([workload_config("{")], "nvcf-workload-config"),
        ([], "selects none"),
    ],
)
def test_what_it_may_not_hold_is_refused_by_name(objects, cause):
    with pytest.raises(InputError, match=cause):
        prepared(*objects)


@pytest.mark.parametrize("sources", [[], ["https://charts.tes"], ["https://charts.test/other"]])
async def test_it_is_fetched_only_from_a_listed_source(sources):
    with pytest.raises(InputError, match="chartSources"):
        await render(FunctionSettings(chart_sources=sources, helm="/nonexistent"), CHART, {}, "r", "n")


@pytest.mark.parametrize(
    "text",
    ["a: &a [*a]", "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))],
    ids=["endless", "huge"],
)
def test_aliases_cannot_blow_it_up(text):
    with pytest.raises(InputError, match=r"aliases|nest at most"):
        parse_documents(text, "the chart")
