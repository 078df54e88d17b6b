"""Finds the cluster and the credentials for it, by kubectl's rules.

The official client's loader does the work, since it knows exec plugins and token files. It blocks, so
callers run it in a thread.
"""

import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from multidict import CIMultiDict

from moorage.errors import InputError

_AS_USER = "Impersonate-User"


@dataclass(frozen=True)
class Target:
    """A kubeconfig and context. With neither: $KUBECONFIG, then ~/.kube/config, then the pod's account."""

    kubeconfig: Path | None = None
    context: str | None = None


class Credentials:
    def __init__(self, target: Target) -> None:
        self._configuration, self.namespace, user = _load(target)
        self._impersonation = _impersonation(user)
        found = self._configuration
        self.server: str = found.host.rstrip("/")
        self.proxy: str | None = found.proxy or None
        self.server_name: str | None = found.tls_server_name or None
        try:
            self.tls = ssl.create_default_context(cafile=found.ssl_ca_cert)
            # Python 3.13 turns this on, and many clusters' own authorities do not meet it.
            self.tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if not found.verify_ssl:
                self.tls.check_hostname, self.tls.verify_mode = False, ssl.CERT_NONE
            if found.cert_file:
                self.tls.load_cert_chain(found.cert_file, found.key_file)
        except OSError as error:
            raise InputError(f"the certificates in the kubeconfig cannot be used: {error}") from error
        self._authorization: dict[str, str] = {}
        self.renew()

    def renew(self) -> None:
        """Asking for the token makes the loader fetch a new one if it has expired."""
        settings = self._configuration.auth_settings().values()
        # A token file usually ends with a newline.
        self._authorization = {one["key"]: one["value"].strip() for one in settings if one["value"]}

    def headers(self, others: Mapping[str, str] = {}, as_user: str = "") -> CIMultiDict[str]:
        """`others`, and who asks. `as_user` takes the place of whoever the kubeconfig impersonates."""
        impersonation = [(_AS_USER, as_user)] if as_user else self._impersonation
        return CIMultiDict([*others.items(), *self._authorization.items(), *impersonation])


def _impersonation(user: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The official loader skips these fields, which would act with the rights of whoever signs in."""
    headers = [(_AS_USER, user.get("as")), ("Impersonate-Uid", user.get("as-uid"))]
    headers += [("Impersonate-Group", group) for group in user.get("as-groups") or ()]
    for key, values in (user.get("as-user-extra") or {}).items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    given = [(name, str(value)) for name, value in headers if value]
    if not all(value.isprintable() for _, value in given):
        raise InputError("the kubeconfig's user impersonates a name with a control character in it")
    return given


def _load(target: Target) -> tuple[Any, str, Mapping[str, Any]]:
    """The loader's configuration, and the context's namespace and user."""
    from kubernetes import client, config

    named = str(target.kubeconfig or os.environ.get("KUBECONFIG") or "")
    paths = named or str(Path.home() / ".kube" / "config")
    exists = any(Path(path).expanduser().is_file() for path in paths.split(os.pathsep))
    in_cluster = not named and not exists and "KUBERNETES_SERVICE_HOST" in os.environ
    if not exists and not in_cluster:
        raise InputError(
            f"there is no kubeconfig at {paths}. Give --kubeconfig, or start a sandbox: moorage up"
        )
    configuration = client.Configuration()
    try:
        if in_cluster:
            config.load_incluster_config(configuration)
            return configuration, "default", {}
        config.load_kube_config(paths, target.context, configuration, persist_config=False)
        merged = config.kube_config.KubeConfigMerger(paths).config
        chosen = merged["contexts"].get_with_name(target.context or merged["current-context"])
        context = chosen["context"]
        named_user = "users" in merged and merged["users"].get_with_name(context.safe_get("user"), safe=True)
        user = named_user.safe_get("user") if named_user else None
        return configuration, context.safe_get("namespace") or "default", user or {}
    except Exception as error:
        # The loader lets YAML, key and type errors out as they are.
        cause = " ".join(str(error).split())
        raise InputError(f"the kubeconfig {paths} cannot be used: {cause}") from error
