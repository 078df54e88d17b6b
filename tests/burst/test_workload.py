import json

import msgspec
import pytest

from moorage.api.k8s.config_data import ConfigMap, Secret
from moorage.api.meta import ObjectMeta
from moorage.api.v1alpha1 import handover
from moorage.api.v1alpha1.routing import PUBLISH_PORTS, WITHOUT
from moorage.burst.decisions.environment import Sources, complete, expand, redact
from moorage.burst.pod_spec import FullPod
from moorage.burst.workload import Port, Readiness, read_workload
from moorage.errors import InputError
from tests.support.builders import container
from tests.support.burst import burst_pod

SOURCES = Sources(
    {"s": Secret(ObjectMeta(), data={"A": b"secret", "RAW": b"\xff"})},
    {"m": ConfigMap(ObjectMeta(), data={"A": "map", "B": "$(A)", "NO=T": "x"})},
)


def full(**options):
    return msgspec.convert(burst_pod("p", **options), FullPod)


def completed(sources=SOURCES, **options):
    pod = full(**options)
    return complete(read_workload(pod), pod, sources, "node")


def ref(name, kind, /, **fields):
    return {"name": name, "valueFrom": {kind: fields}}


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("$(A)$(A)", "$(B)$(B)"),
        ("$$(A)", "$(A)"),
        ("$$$(A)", "$$(B)"),
        ("$(C) $A $ $(", "$(C) $A $ $("),
        ("$() $$", "$() $"),
    ],
)
def test_references_expand_as_in_kubernetes(text, expanded):
    assert expand(text, {"A": "$(B)", "B": "b"}) == expanded


def test_later_sources_win_and_only_earlier_variables_expand():
    env = [
        {"name": "C", "value": "$(A)/$(D)"},
        ref("A", "secretKeyRef", name="s", key="A"),
        {"name": "D", "value": "d"},
    ]
    env += [ref("E", "secretKeyRef", name="s", key="none", optional=True), *handover.container_env("main", 1)]
    env += [
        ref("F", "fieldRef", fieldPath="metadata.labels['moorage.dev/burst']"),
        ref("G", "fieldRef", fieldPath="metadata.labels['x']"),
    ]
    env_from = [{"configMapRef": {"name": "m"}}, {"secretRef": {"name": "none", "optional": True}}]

    workload = completed(main={"env": env, "envFrom": env_from, "command": ["$(D)"], "args": ["$(B)", ""]})

    assert workload.env == {"A": "secret", "B": "$(A)", "C": "map/$(D)", "D": "d", "F": "cloud", "G": ""}
    assert (workload.command, workload.args) == (("d",), ("$(A)", ""))
    assert "secret" not in repr(workload)


@pytest.mark.parametrize(
    ("variable", "words"),
    [
        (ref("X", "secretKeyRef", name="none", key="A"), "the Secret none does not exist"),
        (ref("X", "configMapKeyRef", name="m", key="Z"), "the ConfigMap m has no key Z"),
        (ref("X", "secretKeyRef", name="s", key="RAW"), "the value of X is not UTF-8"),
        (ref("X", "fieldRef", fieldPath="status.podIP"), "status.podIP is not known"),
        (ref("X", "resourceFieldRef", resource="limits.cpu"), "env X"),
    ],
)
def test_a_value_that_cannot_be_had_is_named(variable, words):
    with pytest.raises(InputError, match=words):
        completed(main={"env": [variable]})


@pytest.mark.parametrize(
    ("image", "user"),
    [
        ("ubuntu", "hub"),
        ("me/app:1", "hub"),
        ("r.example/app", "host"),
        ("r.example/team/app", "team"),
        ("a.b.example/x", "any"),
        ("q.example/x", None),
    ],
)
def test_only_the_login_for_the_images_own_registry_is_sent(image, user):
    entries = {
        "https://index.docker.io/v1/": "hub",
        "r.example": "host",
        "r.example/team": "team",
        "*.b.example": "any",
    }
    auths = {entry: {"username": name, "password": "p:w"} for entry, name in entries.items()}
    sources = Sources(
        {"pull": Secret(ObjectMeta(), data={".dockerconfigjson": json.dumps({"auths": auths}).encode()})}, {}
    )

    login = completed(sources, main={"image": image}, imagePullSecrets=[{"name": "pull"}]).login

    assert (login and (login.username, login.password)) == (user and (user, "p:w"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"containers": [container(), container("proxy")]}, "spec.containers[1] (proxy)"),
        ({"volumes": [{"name": "data", "hostPath": {"path": "/"}}]}, f'{WITHOUT}: "volumes/data"'),
        ({"hostNetwork": True}, "spec.hostNetwork"),
        (
            {"main": {"securityContext": {"runAsUser": 1}, "livenessProbe": {"grpc": {}}}},
            '"securityContext,livenessProbe"',
        ),
        ({"extra": {"amd.com/gpu": 1}}, "the resource amd.com/gpu"),
        ({"main": {"image": "--privileged"}}, "is not an image reference"),
        ({"annotations": {PUBLISH_PORTS: "80/udp"}}, '"80/udp"'),
        ({"annotations": {WITHOUT: "sidecars"}}, '"sidecars"'),
    ],
)
def test_what_no_cloud_can_honour_is_refused_by_name(options, words):
    with pytest.raises(InputError) as refusal:
        read_workload(full(**options))
    assert words in str(refusal.value)


def test_a_pod_says_which_card_ports_and_probe_it_wants():
    volumes = [{"name": "kube-api-access-x", "projected": {}}]
    main = {"ports": [{"name": "web", "containerPort": 80}], "readinessProbe": {"httpGet": {"port": "web"}}}
    workload = read_workload(full(gpu="h100", cards=None, volumes=volumes, securityContext={}, main=main))
    assert (workload.gpus, workload.published, workload.readiness) == (1, (), Readiness(port=80))

    notes = {WITHOUT: "readinessProbe", PUBLISH_PORTS: "80, 22/TCP"}
    workload = read_workload(full(mib=8000, cpu="500m", main=main, annotations=notes))
    assert (workload.gpu_memory_mib, workload.vcpus, workload.readiness) == (8000, 0.5, None)
    assert workload.published == (Port(80), Port(22, "tcp"))

    untyped = full(gpu="h100")
    del untyped.metadata.labels["nebula.inftyai.com/accelerator-type"]
    with pytest.raises(InputError, match="without the label"):
        read_workload(untyped)


def test_a_secret_is_hidden_however_it_is_quoted():
    value = 'pa"ss\nword-two'
    assert (
        redact(f"{value} {json.dumps(value)} {value!r} word-two 1", [value, "1"]) == "*** \"***\" '***' *** 1"
    )
