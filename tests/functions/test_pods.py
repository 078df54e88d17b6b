"""Templates, downloads, registry logins and progress, in the pod that they make."""

import asyncio
import hashlib
import os
import ssl
import sys

import msgspec
import pytest
from aiohttp import web

from moorage import clock
from moorage.api import certificates
from moorage.api.meta import ObjectMeta
from moorage.api.v1alpha1.functions import Artifact, FunctionVersion, Scale, Template, VersionSpec
from moorage.api.v1alpha1.instances import InstanceRequest, RequestSpec
from moorage.api.v1alpha1.registry_logins import ArtifactType, RegistryLogin, RegistryLoginSpec
from moorage.api.v1alpha1.tasks import TaskStatus
from moorage.errors import InputError
from moorage.functions.decisions.downloads import Download, PodSources, cache_entry
from moorage.functions.decisions.pods import check_pod, function_pod
from moorage.functions.decisions.progress import with_progress
from moorage.functions.settings import FunctionSettings
from moorage.http.server import listening

MODEL = {"name": "llama", "uri": "hf://org/llama", "version": "v1"}


def pod_of(sources=None, **fields):
    template = msgspec.convert({"image": "i", **fields}, Template)
    version = FunctionVersion(ObjectMeta("v", "n", "id"), VersionSpec("f", "name", template))
    record = InstanceRequest(ObjectMeta("r", "n"), RequestSpec())
    return function_pod(record, version, Scale(), FunctionSettings(), sources or PodSources())


def login(hostname, *kinds):
    return RegistryLogin(ObjectMeta(), RegistryLoginSpec(hostname, kinds, f"for-{hostname}"))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"template": {"metadata": {"labels": {"moorage.dev/instance": "x"}}}}, "instance is set by Moorage"),
        ({"template": {"metadata": {"labels": {"moorage.dev/burst": "x"}}}}, "burst is set by Moorage"),
        ({"template": {"spec": {"containers": [{"name": "main", "$patch": "delete"}]}}}, "cannot be removed"),
        ({"template": {"spec": {"containers": None}}}, "cannot be removed"),
        (
            {"template": {"spec": {"containers": [{"image": "i"}]}}},
            r"template.spec.containers\[0\] needs a name",
        ),
        ({"template": {"spec": {"volumes": {"name": "v"}}}}, "template.spec.volumes must be a list"),
        ({"template": {"spec": {"$retainKeys": []}}}, "is not supported"),
        ({"template": {"spec": {"restartPolicy": "Never"}}}, "restartPolicy"),
        ({"downloads": {"models": [MODEL, MODEL]}}, 'two are called "llama"'),
        ({"downloads": {"models": [MODEL | {"uri": "hf://llama"}]}}, "OWNER/REPOSITORY"),
        ({"downloads": {"models": [MODEL | {"uri": "https://me:secret@a.test/x"}]}}, "cannot hold a login"),
    ],
)
def test_what_cannot_become_a_pod_is_refused_by_its_field(fields, cause):
    with pytest.raises(InputError, match=cause):
        pod_of(**fields)


@pytest.mark.parametrize("field", ["labels", "annotations"])
@pytest.mark.parametrize("directive", ["replace", "delete"])
def test_a_directive_cannot_strip_what_moorage_finds_the_pod_by(field, directive):
    spec = {"image": "i", "template": {"metadata": {field: {"$patch": directive}}}}
    with pytest.raises(InputError, match=f"template.metadata.{field}: .* cannot be removed"):
        check_pod(msgspec.convert(spec, Template))


def test_an_authors_probe_takes_the_place_of_the_built_in_one_and_labels_are_only_text():
    main = {"name": "main", "readinessProbe": {"exec": {"command": ["true"]}}}
    meta = {"labels": {"env": "prod", "ports": "many"}}
    pod = pod_of(template={"metadata": meta, "spec": {"containers": [main], "nodeSelector": {"env": "prod"}}})
    assert pod["spec"]["containers"][0]["readinessProbe"] == {
        "exec": {"command": ["true"]},
        "periodSeconds": 1,
    }
    assert (pod["metadata"]["labels"]["env"], pod["spec"]["nodeSelector"]) == ("prod", {"env": "prod"})


@pytest.mark.parametrize(
    ("image", "host"),
    [
        ("vllm/vllm-openai:1", "docker.io"),
        ("ubuntu:24.04", "docker.io"),
        ("nvcr.io/a/b", "nvcr.io"),
        ("nvcr.io.test/a", None),
    ],
)
def test_a_login_goes_only_to_its_own_registry(image, host):
    logins = [login(name, ArtifactType.CONTAINER) for name in ("docker.io", "nvcr.io")]
    logins.append(login("nvcr.io.test", ArtifactType.MODEL))
    spec = pod_of(PodSources(logins), image=image)["spec"]
    assert spec.get("imagePullSecrets") == (host and [{"name": f"for-{host}"}])


def test_a_download_is_cached_in_a_claim_or_on_the_node_or_else_in_the_pod():
    sources = PodSources([login("huggingface.co", ArtifactType.MODEL)], "moorage", "/cache", ["a"])
    downloads = {"models": [MODEL], "resources": [{"name": "llama", "uri": "https://a.test/x"}]}
    on_node = pod_of(sources, downloads=downloads)["spec"]
    in_claim = pod_of(sources, downloads=downloads | {"claimName": "c"})["spec"]
    in_pod = pod_of(sources._replace(node_cache=""), downloads=downloads)["spec"]
    volumes = [spec["volumes"][1] for spec in (on_node, in_claim, in_pod)]
    assert (
        volumes[0]["hostPath"]["path"],
        "persistentVolumeClaim" in volumes[1],
        "emptyDir" in volumes[2],
    ) == ("/cache/n", True, True)
    assert ["affinity" in spec for spec in (on_node, in_claim, in_pod)] == [True, False, False]
    assert [variable["name"] for variable in on_node["initContainers"][0]["env"]] == ["TOKEN_0"]
    mounts = {mount["mountPath"] for mount in on_node["containers"][0]["volumeMounts"] if "subPath" in mount}
    assert mounts == {"/config/models/llama", "/config/resources/llama"}


def test_progress_never_falls_and_each_name_is_a_result():
    lines = ['{"percentComplete": 40, "name": "a"}', "half", '{"percentComplete": 900}', "[" * 4000]
    lines += [
        '{"percentComplete": 20.5, "name": "b", "metadata": {"loss": 1}}',
        '{"percentComplete": 9, "name": "a"}',
    ]
    status = with_progress(TaskStatus(), lines)
    assert (status.percent_complete, [(r.name, r.metadata) for r in status.results]) == (
        40,
        [("a", {}), ("b", {"loss": 1})],
    )


@pytest.mark.slow
async def test_pods_that_share_a_cache_fetch_a_file_once_and_keep_no_part_of_a_bad_one(tmp_path):
    authority = certificates.issue("authority", clock.utc_now(), 1)
    pair = certificates.issue("files", clock.utc_now(), 1, by=authority, hosts=["127.0.0.1"])
    (tmp_path / "ca.pem").write_bytes(authority.certificate)
    (tmp_path / "own.pem").write_bytes(pair.certificate + pair.key)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tmp_path / "own.pem")
    asked = []

    async def serve(request):
        asked.append((request.path, request.headers.get("Authorization")))
        if request.path == "/cut":
            await (response := web.StreamResponse(headers={"Content-Length": "9"})).prepare(request)
            request.transport.close()
            return response
        return web.Response(body=b"weights", status=404 if request.path == "/none" else 200)

    async def download(artifact):
        argument = msgspec.json.encode(Download(artifact, "TOKEN"))
        env = os.environ | {"SSL_CERT_FILE": str(tmp_path / "ca.pem"), "TOKEN": "t", "NO_PROXY": "127.0.0.1"}
        pipe = asyncio.subprocess.PIPE
        command = (sys.executable, "-m", "moorage", "download", tmp_path, argument)
        child = await asyncio.create_subprocess_exec(*command, env=env, stdout=pipe, stderr=pipe)
        return b"".join(await child.communicate()).decode()

    app = web.Application()
    app.router.add_get("/{name}", serve)
    async with listening(app, "127.0.0.1", 0, tls) as port:
        good = Artifact(
            "m", f"https://127.0.0.1:{port}/m.gguf", sha256=hashlib.sha256(b"weights").hexdigest()
        )
        bad = [
            Artifact("m", f"https://127.0.0.1:{port}/{name}", sha256="0" * 64)
            for name in ("other", "none", "cut")
        ]
        said = await asyncio.gather(*map(download, (good, good, *bad)))
    assert sorted(said[:2]) == ["m: downloaded\n", "m: in the cache\n"]
    assert ("SHA-256" in said[2], "404" in said[3], "not completed" in said[4]) == (True, True, True), said
    assert (tmp_path / cache_entry(good) / "m.gguf").read_bytes() == b"weights"
    assert not any((tmp_path / cache_entry(artifact)).exists() for artifact in bad)
    assert [one for one in asked if one[0] == "/m.gguf"] == [("/m.gguf", "Bearer t")]
