import json
import shutil

import pytest
import yaml

from moorage import install
from moorage.api.meta import SYSTEM_NAMESPACE
from moorage.controller.components import all_components
from moorage.errors import InputError
from moorage.install.chart import chart_files
from moorage.runtime.settings import Settings
from tests.support.helm import CHART, PLATFORM_FILES, helm

CHANGED = {
    "install": {
        "image": "example/m:2",
        "replicas": 3,
        "hostNetwork": True,
        "webhookPort": 10250,
        "priorityClassName": "",
        "serviceMonitor": True,
        "alerts": True,
        "grafana": True,
        "nodeSelector": {"pool": "{{ x }}"},
    },
    "scheduling": {
        "trustedUsers": ["a<b", 'c"d'],
        "webhook": {"allNamespaces": False, "url": "https://h:1/webhook"},
    },
    "history": {"enabled": True, "ownerGroups": ["example.com"]},
    "agent": {
        "mig": True,
        "runtimeClassName": "nvidia",
        "deviceMemoryScaling": 1.5,
        "privileged": True,
        "gpuOperator": True,
        "libPath": "/home/kubernetes/bin/vgpu",
        "nodes": [{"labels": {"pool": "small"}, "deviceSplitCount": 4, "excludeCards": [0, "GPU-a"]}],
    },
}
PLATFORMS = [yaml.safe_load(file.read_text()) for file in PLATFORM_FILES]
ALL_OFF = {component.name: {"enabled": False} for component in all_components()}


def installed(*overrides):
    return {(m["kind"], m["metadata"]["name"]): m for m in install.manifests(Settings(overrides=overrides))}


def verbs(manifests):
    roles = [m for (kind, _), m in manifests.items() if kind in ("Role", "ClusterRole")]
    return {
        (resource, verb)
        for m in roles
        for r in m["rules"]
        for resource in r["resources"]
        for verb in r["verbs"]
    }


def comparable(manifests):
    """Without what only Helm needs, and with the settings as data."""

    def without_nulls(value):
        return (
            {k: without_nulls(v) for k, v in value.items() if v is not None}
            if isinstance(value, dict)
            else value
        )

    found = {}
    for manifest in json.loads(json.dumps([m for m in manifests if m and m["kind"] != "Namespace"])):
        if manifest["kind"] == "CustomResourceDefinition":
            manifest["metadata"].pop("annotations", None)
        if manifest["kind"] == "Role":
            manifest["rules"] = manifest["rules"] or []
        if manifest["kind"] == "ConfigMap":
            manifest["data"] = {
                name: without_nulls(json.loads(text)) for name, text in manifest["data"].items()
            }
        if "template" in manifest.get("spec", {}):
            assert len(manifest["spec"]["template"]["metadata"].pop("annotations")["checksum/settings"]) == 64
        found[manifest["kind"], manifest["metadata"]["name"]] = manifest
    return json.loads(json.dumps(sorted(found.items())).replace("\\\\u003c", "<"))


def test_the_committed_chart_is_up_to_date():
    committed = {str(path.relative_to(CHART)): path.read_text() for path in CHART.rglob("*.*")}

    assert committed == chart_files(), "run scripts/chart"


@pytest.mark.slow
@pytest.mark.parametrize("values", [{}, CHANGED, ALL_OFF, {"install": {"shadow": True}}, *PLATFORMS], ids=str)
def test_helm_renders_what_moorage_manifests_prints(values, tmp_path):
    file = tmp_path / "values.yaml"
    file.write_text(yaml.safe_dump(values))

    rendered = helm("template", "moorage", CHART, f"--namespace={SYSTEM_NAMESPACE}", f"--values={file}")

    assert comparable(yaml.safe_load_all(rendered)) == comparable(install.manifests(Settings(file)))


@pytest.mark.slow
def test_the_chart_fills_in_the_settings_that_a_releases_reused_values_lack(release, tmp_path):
    """With `--reuse-values`, Helm takes the old chart's defaults in place of the new one's."""
    old_values = release / "charts/moorage/values.yaml"
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(old_values, chart)

    rendered = helm("template", "moorage", chart, f"--namespace={SYSTEM_NAMESPACE}")

    assert comparable(yaml.safe_load_all(rendered)) == comparable(install.manifests(Settings(old_values)))


@pytest.mark.slow
def test_helm_refuses_mistyped_settings_by_name():
    slips = ("install.replicsa=2", "agents.enabled=false", "scheduling.webhook.handover=both")

    with pytest.raises(AssertionError) as refusal:
        helm("template", "moorage", CHART, f"--namespace={SYSTEM_NAMESPACE}", f"--set={','.join(slips)}")

    assert all(word in str(refusal.value) for word in ("replicsa", "agents", "handover"))


def test_a_job_has_its_rights_and_its_objects_only_while_it_is_on():
    on, off = installed(), installed("scheduling.enabled=false", "agent.enabled=false")

    assert {("persistentvolumes", "patch"), ("mutatingwebhookconfigurations", "patch")} <= verbs(on) - verbs(
        off
    )
    assert {
        ("DaemonSet", "moorage-agent"),
        ("MutatingWebhookConfiguration", "moorage-webhook"),
    } <= on.keys() - off.keys()
    assert "*" not in {word for pair in verbs(on) for word in pair}


def test_a_shadow_install_can_only_read_and_touches_no_pod():
    shadow = installed("install.shadow=true")

    assert {verb for _, verb in verbs(shadow)} == {"get", "list", "watch"}
    assert not [kind for kind, _ in shadow if "Admission" in kind or "Webhook" in kind or kind == "DaemonSet"]
    assert (
        "--shadow"
        in shadow["Deployment", "moorage-controller"]["spec"]["template"]["spec"]["containers"][0]["args"]
    )


def test_the_controllers_ports_and_network_are_settings_and_its_service_stays_the_same():
    usual = installed()
    changed = installed("install.hostNetwork=true", "install.port=19395", "install.webhookPort=10260")

    deployment = changed["Deployment", "moorage-controller"]["spec"]
    spec = deployment["template"]["spec"]
    (main,) = spec["containers"]
    assert (spec["hostNetwork"], spec["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    assert {p["name"]: p["containerPort"] for p in main["ports"]} == {"http": 19395, "webhook": 10260}
    assert {"--listen=:19395", "--set=scheduling.webhook.listen=:10260"} <= set(main["args"])
    assert deployment["strategy"]["rollingUpdate"]["maxUnavailable"] == 1
    assert changed["Service", "moorage-controller"] == usual["Service", "moorage-controller"]


def test_no_pod_of_the_install_listens_on_one_family_or_keeps_its_node_from_being_scaled_down():
    templates = [m["spec"]["template"] for m in installed().values() if "template" in m.get("spec", {})]

    assert len(templates) == 3
    for template in templates:
        assert [a for a in template["spec"]["containers"][0]["args"] if a.startswith("--listen=:")]
        local = [volume["name"] for volume in template["spec"]["volumes"] if "emptyDir" in volume]
        safe = template["metadata"]["annotations"][
            "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
        ]
        assert safe.split(",") == local


def test_a_mistyped_setting_is_refused_by_name():
    with pytest.raises(InputError, match="replicsa"):
        installed("install.replicsa=2")
