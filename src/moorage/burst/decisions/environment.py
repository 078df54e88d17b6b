"""Works out a container's environment, command, files and registry login as a kubelet would."""

import base64
import dataclasses
import fnmatch
import json
import re
from collections.abc import Iterable, Mapping

import msgspec

from moorage.api.k8s.config_data import Secret
from moorage.api.v1alpha1 import handover
from moorage.burst.decisions import volumes
from moorage.burst.decisions.sources import SUBSCRIPT, Sources, pod_field
from moorage.burst.pod_spec import EnvVar, FullPod, KeyRef
from moorage.burst.workload import Login, Workload
from moorage.errors import InputError

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_LEGAL_NAME = re.compile(r"[ -<>-~]+")
_BASE64 = re.compile(r"[A-Za-z0-9+/=]{12,}")
_DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io")
_SHORTEST_SECRET = 4


class _Auth(msgspec.Struct):
    username: str = ""
    password: str = ""
    auth: str = ""


class _DockerConfig(msgspec.Struct):
    auths: dict[str, _Auth] = {}


def referenced(workload: Workload, pod: FullPod) -> tuple[set[str], set[str]]:
    """The names of the Secrets, and of the ConfigMaps, that `complete` needs."""
    main = pod.spec.containers[0]
    values = [variable.value_from for variable in main.env if variable.value_from]
    secrets = [*(s.secret_ref for s in main.env_from), *(v.secret_key_ref for v in values)]
    maps = [*(s.config_map_ref for s in main.env_from), *(v.config_map_key_ref for v in values)]
    pulls = {secret.name for secret in pod.spec.image_pull_secrets if secret.name}
    mounted_secrets, mounted_maps = volumes.referenced(workload, pod)
    return (
        {ref.name for ref in secrets if ref} | pulls | mounted_secrets,
        {ref.name for ref in maps if ref} | mounted_maps,
    )


def complete(workload: Workload, pod: FullPod, sources: Sources, node_name: str) -> Workload:
    """Raises InputError, which names objects and keys and never a value."""
    main, env = pod.spec.containers[0], {}
    for source in main.env_from:
        for key, value in _entries(sources, source.secret_ref, source.config_map_ref).items():
            if _LEGAL_NAME.fullmatch(source.prefix + key):
                env[source.prefix + key] = _text(source.prefix + key, value)
    for variable in main.env:
        found = (
            _sourced(variable, pod, sources, node_name)
            if variable.value_from
            else expand(variable.value, env)
        )
        if found is not None and (variable.name, found) != (handover.SHARED_CACHE, handover.CACHE_FILE):
            env[variable.name] = _text(variable.name, found)
    command, args = (
        tuple(_text("the command", expand(w, env)) for w in part) for part in (main.command, main.args)
    )
    mounts = volumes.filled(workload, pod, sources, lambda text: expand(text, env))
    login = _login(pod, sources)
    return dataclasses.replace(workload, env=env, command=command, args=args, login=login, mounts=mounts)


def expand(text: str, env: Mapping[str, str]) -> str:
    """`$(NAME)` becomes its value, if it has one, and `$$` becomes `$`."""
    return _REFERENCE.sub(lambda match: "$" if match[1] is None else env.get(match[1], match[0]), text)


def confidential(workload: Workload) -> list[str]:
    values = list(workload.env.values())
    if workload.login:
        values.append(workload.login.password)
    for mount in workload.mounts:
        for file in mount.files:
            values += [file.content.decode(errors="replace"), base64.b64encode(file.content).decode()]
    return values


def redact(text: str, values: Iterable[str]) -> str:
    """Providers quote requests in their errors: as they are, escaped, a line at a time, or cut short."""
    forms = {
        form
        for value in values
        for form in (value, json.dumps(value)[1:-1], repr(value)[1:-1], *value.splitlines())
        if len(form.strip()) >= _SHORTEST_SECRET
    }
    for form in sorted(forms, key=len, reverse=True):
        text = text.replace(form, "***")
    return _BASE64.sub(lambda run: "***" if any(run[0] in form for form in forms) else run[0], text)


def _text(what: str, value: str | bytes) -> str:
    try:
        text = value if isinstance(value, str) else value.decode()
    except UnicodeDecodeError:
        raise InputError(f"the value of {what} is not UTF-8, which clouds require") from None
    if "\0" in text:
        raise InputError(f"the value of {what} holds a NUL byte, which no process can receive")
    return text


def _entries(sources: Sources, secret: KeyRef | None, config_map: KeyRef | None) -> Mapping[str, str | bytes]:
    ref = secret or config_map
    if ref is None:
        return {}
    found = sources.secrets.get(ref.name) if secret else sources.config_maps.get(ref.name)
    kind = "Secret" if secret else "ConfigMap"
    if found is None and not ref.optional:
        raise InputError(f"the {kind} {ref.name} does not exist")
    if found and ref.key and ref.key not in found.data and not ref.optional:
        raise InputError(f"the {kind} {ref.name} has no key {ref.key}")
    return found.data if found else {}


def _sourced(variable: EnvVar, pod: FullPod, sources: Sources, node_name: str) -> str | bytes | None:
    source = variable.value_from
    assert source is not None
    if ref := source.secret_key_ref or source.config_map_key_ref:
        return _entries(sources, source.secret_key_ref, source.config_map_key_ref).get(ref.key)
    if source.field_ref is None:
        raise InputError(
            f"env {variable.name}: a cloud has values only from Secrets, ConfigMaps and fieldRef"
        )
    path = source.field_ref.field_path
    found = pod_field(pod, path, node_name)
    if found is not None:
        return found
    if match := SUBSCRIPT.fullmatch(path):
        # The webhook points variables at a card allocation. A cloud pod has none, and an empty
        # NVIDIA_VISIBLE_DEVICES would hide the card that was rented for it.
        return None if match[2].startswith(handover.PREFIX) else ""
    raise InputError(f"env {variable.name}: {path} is not known before the instance exists")


def _login(pod: FullPod, sources: Sources) -> Login | None:
    """The most specific entry for the image's registry; among equals, that of the first Secret."""
    first, slash, rest = pod.spec.containers[0].image.partition("/")
    named = slash and ("." in first or ":" in first or first == "localhost")
    host, path = (first, rest) if named else (_DOCKER_HUB[0], pod.spec.containers[0].image)
    matches = []
    for pull in pod.spec.image_pull_secrets:
        if pull.name and pull.name not in sources.secrets:
            raise InputError(f"the Secret {pull.name} of imagePullSecrets does not exist")
        for entry, auth in _auths(sources.secrets[pull.name]).items() if pull.name else ():
            its_host, _, its_path = re.sub(r"^https?://", "", entry).partition("/")
            its_path = re.sub(r"^v[12](/|$)", "", its_path).rstrip("/")
            if _same_registry(its_host, host) and path.startswith(its_path):
                matches.append((len(its_path), pull.name, auth))
    if not matches:
        return None
    _, name, auth = max(matches, key=lambda match: match[0])
    try:
        pair = base64.b64decode(auth.auth).decode() if auth.auth else f"{auth.username}:{auth.password}"
    except ValueError:
        pair = ""
    username, _, password = pair.partition(":")
    if not username or not password:
        raise InputError(f"the Secret {name} has no username and password for {host}, which clouds require")
    return Login(host, username, password)


def _same_registry(pattern: str, host: str) -> bool:
    if pattern in _DOCKER_HUB:
        return host in _DOCKER_HUB
    return pattern.count(".") == host.count(".") and fnmatch.fnmatchcase(host, pattern)


def _auths(secret: Secret) -> dict[str, _Auth]:
    try:
        if ".dockercfg" in secret.data:
            return msgspec.json.decode(secret.data[".dockercfg"], type=dict[str, _Auth])
        return msgspec.json.decode(secret.data[".dockerconfigjson"], type=_DockerConfig).auths
    except (KeyError, ValueError, msgspec.DecodeError):
        raise InputError(f"the Secret {secret.metadata.name} is not a Docker configuration") from None
