"""What a real API server makes of templates, NVCF's other requests, and an author's way back from an edit."""

import asyncio
import base64
import copy
import json
import subprocess
from pathlib import Path

import msgspec
import yaml

from moorage.api.k8s.pods import EPOCH
from moorage.api.meta import API
from moorage.api.v1alpha1.functions import PodTemplate
from moorage.functions.decisions.pod_templates import with_template
from moorage.sandbox.kubelet import WAITING
from tests.functions.test_pods import pod_of
from tests.support.builders import node
from tests.support.cluster import eventually
from tests.support.functions import PORT, function

EXAMPLE = Path(__file__).parents[3] / "examples" / "functions" / "vllm.yaml"
TEMPLATE = {
    "metadata": {"labels": {"scrape": "yes"}},
    "spec": {
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "imagePullSecrets": [{"name": "registry"}],
        "enableServiceLinks": None,
        "volumes": [
            {"name": "dshm", "emptyDir": {"medium": "Memory"}},
            {"name": "moorage-secrets", "$patch": "delete"},
        ],
        "containers": [
            {"name": "sidecar", "image": "proxy"},
            {
                "name": "main",
                "envFrom": [{"secretRef": {"name": "hf"}}],
                "env": [{"name": "NVCF_ENV", "value": "test"}, {"name": "MORE", "value": "1"}],
                "ports": [{"containerPort": 9090, "name": "metrics"}],
                "resources": {"requests": {"cpu": "1"}},
                "securityContext": {"capabilities": {"$patch": "replace", "add": ["CHOWN"]}},
                "volumeMounts": [
                    {"name": "dshm", "mountPath": "/dev/shm"},
                    {"mountPath": "/var/secrets", "$patch": "delete"},
                ],
            },
        ],
    },
}


def in_any_order(value):
    if isinstance(value, dict):
        return {name: in_any_order(entry) for name, entry in value.items()}
    return (
        sorted(map(in_any_order, value), key=lambda one: json.dumps(one, sort_keys=True))
        if isinstance(value, list)
        else value
    )


def test_a_template_is_merged_as_kubectl_merges_it(plane):
    pod = pod_of(resources={"cpu": 2})
    command = [
        plane.binaries / "kubectl",
        "patch",
        "--local",
        "-f-",
        "-ojson",
        f"--kubeconfig={plane.kubeconfig}",
    ]
    done = subprocess.run(
        [*command, "-p", json.dumps(TEMPLATE)], input=json.dumps(pod), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert in_any_order(with_template(pod, msgspec.convert(TEMPLATE, PodTemplate))) == in_any_order(
        json.loads(done.stdout)
    )


async def until_says(cluster, item, text):
    async def said():
        return text in json.dumps((await cluster.get(item)).get("status"))

    await eventually(said)


async def pods_of(cluster, name):
    return [
        pod for pod in await cluster.list("v1", "Pod") if pod["metadata"]["name"].startswith(f"fn-{name}-")
    ]


async def a_template_has_a_plain_pods_rights(cluster):
    await cluster.namespace("strict", {"pod-security.kubernetes.io/enforce": "baseline"})
    for name, template, cause in (
        (
            "host",
            {"spec": {"volumes": [{"name": "root", "hostPath": {"path": "/"}}]}},
            "violates PodSecurity",
        ),
        ("forger", {"metadata": {"annotations": {EPOCH: "1"}}}, f"the annotation {EPOCH}"),
        ("typo", {"spec": {"toleration": []}}, "spec.toleration"),
        ("hidden", {"metadata": {"labels": {"moorage.dev/instance": "x"}}}, "BadTemplate"),
    ):
        manifest = await cluster.create(function(name, "strict", template=template, scale={"min": 1}))
        await until_says(cluster, manifest, cause)
        assert await pods_of(cluster, name) == []

    # There the node's cache is not allowed, so the pod downloads for itself.
    downloads = {"models": [{"name": "m", "uri": "hf://org/m"}]}
    await cluster.create(function("apart", "strict", downloads=downloads, scale={"min": 1}))
    (pod,) = await eventually(lambda: pods_of(cluster, "apart"))
    assert not any("hostPath" in volume for volume in pod["spec"]["volumes"])


async def a_vllm_pod_runs_on_a_tainted_node_and_goes_back_to_its_weights(serving, run):
    cluster, taint = serving.cluster, {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
    await cluster.create(*(node(name, 2, 80000, "NVIDIA H100", taints=[taint]) for name in ("h1", "h2")))
    example = yaml.safe_load(EXAMPLE.read_text())
    example["spec"]["scale"] |= {"min": 1, "gpu": "H100"}
    bare = copy.deepcopy(example)
    del bare["spec"]["template"]
    bare["metadata"]["name"] = "bare"
    await cluster.create(bare)
    (pod,) = await eventually(lambda: pods_of(cluster, "bare"))
    advice = " ".join((await run("explain", pod["metadata"]["name"], "-o", "json")).split())
    assert "in the Function's spec.template.spec.tolerations, add a toleration" in advice
    assert "change the Function's spec.scale.gpu" in advice

    # Packing would choose h1 by itself, once h2 is empty again.
    await cluster.patch(node("h1"), {"spec": {"unschedulable": True}})
    await serving.declare(example)
    (pod,) = await pods_of(cluster, "chat")
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    mounts = {
        mount["mountPath"]: volumes[mount["name"]] for mount in pod["spec"]["containers"][0]["volumeMounts"]
    }
    assert (pod["spec"]["nodeName"], mounts["/dev/shm"]["emptyDir"]) == ("h2", {"medium": "Memory"})
    assert mounts["/config/models/qwen"]["hostPath"]["path"] == "/var/lib/models/default"
    (version,) = (one for one in await serving.versions() if one.spec.name == "chat")
    assert (version.status.cached_on, version.deployment.scales[0].concurrency) == (("h2",), 32)
    await cluster.patch(node("h1"), {"spec": {"unschedulable": False}})
    await cluster.patch(example, {"spec": {"update": {"strategy": "Recreate"}, "env": [{"name": "A"}]}})

    async def replaced():
        return [
            one for one in await pods_of(cluster, "chat") if one["metadata"]["uid"] != pod["metadata"]["uid"]
        ]

    (new,) = await eventually(replaced)
    assert (await cluster.bound(new["metadata"]["name"])).spec.node_name == "h2"
    assert "h2" in json.dumps(new["spec"]["affinity"])


async def nvcfs_requests_are_served(serving):
    cluster, key = serving.cluster, await serving.key("default", "nvcf")

    async def ask(method, path, body=None, status=200, token=key):
        reply = await serving.request(
            method, path if path[0] == "/" else f"/v2/nvcf/{path}", json=body, key=token
        )
        assert reply.status == status, reply.body
        return reply.json if reply.body else None

    password = base64.b64encode(b"$oauthtoken:s3cret").decode()
    login = {
        "registryHostname": "nvcr.io",
        "artifactTypes": ["CONTAINER"],
        "secret": {"name": "n", "value": password},
    }
    await ask("POST", "registry-credentials", login | {"secret": {"name": "n", "value": "plain"}}, 400)
    made = (await ask("POST", "registry-credentials", login))["registryCredential"]
    one_login = f"registry-credentials/{made['registryCredentialId']}"
    await ask("PATCH", one_login, {"artifactTypeEnums": ["MODEL"], "secret": login["secret"]})
    (listed,) = (await ask("GET", "registry-credentials?artifactType=MODEL"))["registryCredentials"]
    assert (listed["artifactTypes"], password in json.dumps(listed)) == (["CONTAINER", "MODEL"], False)
    await ask("GET", one_login, status=404, token=await serving.key("kube-public", "foreign"))

    create = {"name": "nv", "containerImage": "nvcr.io/a/b:1", "inferenceUrl": "/run", "inferencePort": PORT}
    create |= {"models": [], "resources": [], "containerArgs": None, "containerEnvironment": None}
    create["limits"] = {"nvidia.com/gpumem": 1000}
    made = (await ask("POST", "functions", create))["function"]
    at = f"functions/{made['id']}/versions/{made['versionId']}"
    assert (await ask("PUT", at, {"description": "new"}))["function"]["description"] == "new"
    size = {
        "gpu": "A10",
        "instanceType": "GPU.A10_1x",
        "minInstances": 0,
        "maxInstances": 1,
        "preferredOrder": 1,
    }
    size |= {"availabilityZones": [], "clusters": None, "regions": ["local"]}
    elsewhere = {"deploymentSpecifications": [size | {"availabilityZones": ["far"]}]}
    assert "availabilityZones" in (await ask("POST", f"deployments/{at}", elsewhere, 400))["detail"]
    await ask("POST", f"deployments/{at}", {"deploymentSpecifications": [size]})
    resized = await ask(
        "PUT", f"deployments/{at}", {"deploymentSpecifications": [size | {"maxInstances": 3}]}
    )
    assert resized["deployment"]["deploymentSpecifications"][0]["maxInstances"] == 3

    envelope = {
        "requestBody": {"a": 1},
        "requestHeader": {"pollDurationSeconds": 0, "inputAssetReferences": []},
    }
    first = await serving.request(
        "POST", f"/v2/nvcf/exec/functions/{made['id']}", {"Hold": "exec"}, json=envelope
    )
    assert (first.status, first.json["status"]) == (202, "pending-evaluation")
    serving.containers.gate("exec").set()
    result = await ask("GET", f"exec/status/{first.json['reqId']}")
    assert (result["status"], json.loads(result["response"]["body"])) == ("fulfilled", {"a": 1})
    (pod,) = await pods_of(cluster, "nv")
    secret = await cluster.get(
        {"apiVersion": "v1", "kind": "Secret", "metadata": pod["spec"]["imagePullSecrets"][0]}
    )
    assert json.loads(base64.b64decode(secret["data"][".dockerconfigjson"])) == {
        "auths": {"nvcr.io": {"auth": password}}
    }
    await ask("DELETE", one_login, status=204)

    config = {"uris": ["/v1/chat/completions"], "routingMethod": "round_robin", "tokenRateLimit": "1000-S"}
    model = {"name": "org/m", "version": "main", "uri": "hf://org/m", "llmConfig": config}
    made = (await ask("POST", "functions", create | {"name": "m", "functionType": "LLM", "models": [model]}))[
        "function"
    ]
    update = {"modelUpdates": [{"modelName": "org/m", "llmConfig": {"tokenRateLimit": "9-W"}}]}
    changed = await ask("PUT", f"functions/{made['id']}/versions/{made['versionId']}", update)
    assert changed["function"]["models"] == [model | {"llmConfig": config | {"tokenRateLimit": "9-W"}}]
    rpc = (await ask("POST", "functions", create | {"name": "rpc", "inferenceUrl": "/grpc"}))["function"]
    assert rpc["health"]["protocol"] == "gRPC"

    task = {"name": "t", "containerImage": "i", "description": "d", "tags": ["a"]}
    task["gpuSpecification"] = {"gpu": "B200", "instanceType": "GPU.B200_1x"}
    assert (await ask("POST", "/v1/nvct/tasks", task))["task"].items() >= {"description": "d"}.items()


async def test_templates_logins_downloads_and_nvcfs_other_requests(serving):
    cluster = serving.cluster
    await cluster.install_policies()
    await asyncio.gather(
        cluster.start_controller("functions.nodeCache=/var/lib/models"), serving.start_gateway()
    )

    async def run(*words):
        code, out, err = await cluster.moorage(*words)
        assert code == 0, err
        return out

    await asyncio.gather(
        a_template_has_a_plain_pods_rights(cluster),
        a_vllm_pod_runs_on_a_tainted_node_and_goes_back_to_its_weights(serving, run),
        nvcfs_requests_are_served(serving),
    )


async def test_no_call_is_lost_through_bad_edits_a_replacement_in_place_and_a_rollback(serving, moorage):
    cluster = serving.cluster
    await asyncio.gather(cluster.start_controller(), serving.start_gateway(), serving.start_gateway())

    async def run(words, code=0):
        result = await asyncio.to_thread(
            moorage, "function", *words.split(), f"--kubeconfig={cluster.plane.kubeconfig}"
        )
        assert result[0] == code, result
        return result[1] + result[2]

    async def answering():
        return (await serving.call(fn)).headers["Moorage-Version"]

    async def until_answers(wanted):
        async def reached():
            return await answering() == wanted

        await eventually(reached)

    async def latest_after(spec, state):
        generation = (await cluster.patch(manifest, {"spec": spec}))["metadata"]["generation"]

        async def reached():
            status = (await cluster.get(manifest))["status"]
            is_current = status["observedGeneration"] == generation
            return is_current and f'"reason": "{state}"' in json.dumps(status) and status["latestVersion"]

        return await eventually(reached)

    async def keep_calling(via):
        while True:
            statuses.append((await serving.call(fn, via=via)).status)
            await asyncio.sleep(0.02)

    never_starts = {"metadata": {"annotations": {WAITING: "ImagePullBackOff"}}}
    manifest = function(
        "w", template=never_starts, resources={"nvidia.com/gpu": 1}, scale={"windowSeconds": 1}
    )
    fn, statuses = await serving.declare(manifest), []
    assert (await serving.call(fn)).status == 504
    await latest_after({"scale": {"windowSeconds": 90}}, "Updated")
    # These wait for an instance that never starts, and move to the version that mends it.
    callers = [asyncio.create_task(keep_calling(via)) for via in (0, 1)]
    first = await latest_after({"template": None}, "Updated")
    await until_answers(first)

    await latest_after({"template": never_starts, "image": "example/image:2"}, "UpdateStuck")
    assert await answering() == first
    assert f"would roll back to {first}" in await run("rollback w --dry-run")
    second = await latest_after({"template": None, "resources": {"nvidia.com/gpu": 2}}, "NeedsSpareCard")
    await latest_after({"update": {"strategy": "Recreate"}}, "Updated")
    await until_answers(second)
    await run("rollback w")
    await until_answers(first)
    assert (await cluster.get(manifest))["spec"]["image"] == "example/image:1"

    canary = [{"version": first, "weight": 9}, {"version": "latest", "weight": 1}]
    third = await latest_after({"image": "example/image:3", "traffic": canary}, "Updated")
    await until_answers(third)
    shares = {row["versionName"]: row["trafficPercent"] for row in json.loads(await run("list --json"))}
    assert (shares[first], shares[second], shares[third], "90%" in await run("list")) == (90, 0, 10, True)
    assert await serving.gateways[0].metric("moorage_gateway_calls_total", version=third, status="200")
    for caller in callers:
        caller.cancel()
    assert set(statuses) == {200}

    assert "declares this version" in await run(f"delete w {third} --yes", 2)
    await run(f"delete w {second} --yes")
    assert "would delete" in await run("delete w --dry-run")
    assert len(await serving.versions()) == 4
    await run("delete w --yes")
    assert (await serving.functions(), await serving.versions()) == ([], [])

    # The API server refuses each of its pods, so three failures come at once.
    failing = await cluster.create(function("failing", template={"spec": {"typo": 1}}, scale={"min": 1}))
    await serving.until_status(failing["metadata"]["uid"], ["ERROR"])
    refused = await serving.call(failing["metadata"]["uid"])
    assert (refused.status, refused.headers["Retry-After"], "spec.typo" in refused.json["detail"]) == (
        503,
        "10",
        True,
    )
    assert await cluster.list(API, "Function")
