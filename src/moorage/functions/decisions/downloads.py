"""Gives a pod its downloads, the cache that keeps them, and its namespace's registry logins. Pure."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from yarl import URL

from moorage.api.crd import Manifest
from moorage.api.v1alpha1.functions import Artifact, Downloads, FunctionWorkload
from moorage.api.v1alpha1.registry_logins import TOKEN_KEY, ArtifactType, RegistryLogin
from moorage.errors import InputError, quoted

HUGGING_FACE = "huggingface.co"
_VOLUME = "moorage-downloads"
_CACHE_PATH = "/cache"
_DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io")
_FOLDERS = {ArtifactType.MODEL: "/config/models", ArtifactType.RESOURCE: "/config/resources"}


class PodSources(NamedTuple):
    """Where a namespace's pods get their images and files."""

    logins: Sequence[RegistryLogin] = ()
    download_image: str = ""
    node_cache: str = ""
    """A folder on every node. With none, and no claim, each pod downloads for itself."""
    warm_nodes: Sequence[str] = ()
    """Those whose cache should have the files already."""


class Download(msgspec.Struct, omit_defaults=True):
    """One argument of `moorage download`."""

    artifact: Artifact
    token_variable: str = ""


class Repository(NamedTuple):
    name: str
    path: str
    """A file or a folder in it. Empty for all of it."""


def repository(uri: str) -> Repository | None:
    """None for a URI that is not a repository on Hugging Face."""
    words = uri.partition("://")[2].strip("/").split("/")
    if uri.startswith("hf://"):
        if len(words) < 2:
            raise InputError(f"downloads: {quoted(uri)} must be hf://OWNER/REPOSITORY[/PATH]")
        return Repository("/".join(words[:2]), "/".join(words[2:]))
    if words[0] == HUGGING_FACE and len(words) == 3:
        return Repository("/".join(words[1:]), "")
    return None


def cache_entry(artifact: Artifact) -> str:
    """The same files have one folder, under whatever name a function mounts them."""
    identity = msgspec.json.encode((artifact.uri, artifact.version, artifact.sha256))
    return hashlib.sha256(identity).hexdigest()[:32]


def artifacts(downloads: Downloads | None) -> Iterator[tuple[ArtifactType, Artifact]]:
    if downloads:
        yield from ((ArtifactType.MODEL, artifact) for artifact in downloads.models)
        yield from ((ArtifactType.RESOURCE, artifact) for artifact in downloads.resources)


def cache_entries(work: FunctionWorkload) -> set[str]:
    return {cache_entry(artifact) for _, artifact in artifacts(work.downloads)}


def add_pull_secrets(pod: Manifest, image: str, logins: Sequence[RegistryLogin]) -> None:
    first, slash, _ = image.partition("/")
    has_host = bool(slash) and ("." in first or ":" in first or first == "localhost")
    hosts = (first,) if has_host and first not in _DOCKER_HUB else _DOCKER_HUB
    if names := _secrets_for(logins, ArtifactType.CONTAINER, hosts):
        pod["spec"]["imagePullSecrets"] = [{"name": name} for name in names]


def add_downloads(pod: Manifest, work: FunctionWorkload, sources: PodSources) -> None:
    downloads = work.downloads
    if downloads is None or not cache_entries(work):
        return
    spec = pod["spec"]
    main = spec["containers"][0]
    arguments, env = ["download", _CACHE_PATH], []
    for index, (kind, artifact) in enumerate(artifacts(downloads)):
        folder = f"{_FOLDERS[kind]}/{artifact.name}"
        if any(mount["mountPath"] == folder for mount in main["volumeMounts"]):
            raise InputError(f"downloads: two are called {quoted(artifact.name)}")
        mount = {"name": _VOLUME, "mountPath": folder, "subPath": cache_entry(artifact), "readOnly": True}
        main["volumeMounts"].append(mount)
        download = Download(artifact)
        for secret in _secrets_for(sources.logins, kind, (_host(artifact),))[:1]:
            download.token_variable = f"TOKEN_{index}"
            reference = {"secretKeyRef": {"name": secret, "key": TOKEN_KEY}}
            env.append({"name": download.token_variable, "valueFrom": reference})
        arguments.append(literal(msgspec.json.encode(download).decode()))
    security = dict(main["securityContext"])
    if downloads.claim_name:
        volume: Manifest = {"persistentVolumeClaim": {"claimName": downloads.claim_name}}
    elif sources.node_cache:
        path = f"{sources.node_cache}/{pod['metadata']['namespace']}"
        volume = {"hostPath": {"path": path, "type": "DirectoryOrCreate"}}
        # The kubelet makes that folder for root alone.
        security |= {"runAsUser": 0, "runAsNonRoot": False}
        _prefer(spec, sources.warm_nodes)
    else:
        volume = {"emptyDir": {}}
    spec["volumes"].append({"name": _VOLUME, **volume})
    container = {
        "name": "download",
        "image": sources.download_image,
        "args": arguments,
        "env": env,
        "envFrom": [{"secretRef": {"name": downloads.secret_name}}] if downloads.secret_name else [],
        # An init container adds nothing to the pod's total unless it asks for more than the others.
        "resources": {
            "limits": {
                name: n for name, n in main["resources"]["limits"].items() if name in ("cpu", "memory")
            }
        },
        "securityContext": security,
        "volumeMounts": [{"name": _VOLUME, "mountPath": _CACHE_PATH}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec.setdefault("initContainers", []).append(container)


def literal(text: str) -> str:
    """The kubelet would expand $(NAME), and turn $$ into $."""
    return text.replace("$", "$$")


def _host(artifact: Artifact) -> str:
    if repository(artifact.uri):
        if artifact.sha256:
            raise InputError("downloads: sha256 is for one file over HTTPS. Give a commit as the version.")
        return HUGGING_FACE
    try:
        url = URL(artifact.uri)
    except ValueError as error:
        raise InputError(f"downloads: {quoted(artifact.uri)} is not a URL: {error}") from None
    if url.user or url.password:
        raise InputError("downloads: a uri cannot hold a login. Use a RegistryLogin.")
    return url.host_port_subcomponent or ""


def _secrets_for(logins: Sequence[RegistryLogin], kind: ArtifactType, hosts: Sequence[str]) -> list[str]:
    specs = (login.spec for login in logins)
    return sorted(
        {spec.secret_name for spec in specs if kind in spec.artifact_types and spec.hostname in hosts}
    )


def _prefer(spec: Manifest, nodes: Sequence[str]) -> None:
    # A selector of fields can name only one node.
    fields = ({"key": "metadata.name", "operator": "In", "values": [node]} for node in nodes)
    terms = [{"weight": 100, "preference": {"matchFields": [field]}} for field in fields]
    if terms:
        spec["affinity"] = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}
