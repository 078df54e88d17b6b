"""etcd, kube-apiserver, kube-controller-manager and kube-scheduler, on loopback, with one folder of state."""

import base64
import hmac
import json
import secrets
import ssl
from collections.abc import Mapping, Sequence
from pathlib import Path

from moorage import clock
from moorage.api.certificates import issue
from moorage.sandbox.processes import ChildProcess, free_port


def write_private(path: Path, data: str | bytes) -> None:
    """Replace a file whole, readable by its owner alone."""
    draft = path.with_name(f".{path.name}.new")
    draft.touch(mode=0o600)
    draft.write_bytes(data.encode() if isinstance(data, str) else data)
    draft.replace(path)


class ControlPlane:
    def __init__(
        self,
        folder: Path,
        binaries: Path,
        *,
        port: int = 0,
        apiserver_flags: Sequence[str] = (),
        hosts: Sequence[str] = (),
        gates: Sequence[str] = (),
    ) -> None:
        """`gates` are the feature gates to switch on."""
        gate_flags = [f"--feature-gates={gate}=true" for gate in gates]
        self.folder, self.binaries, self.kubeconfig = folder, binaries, folder / "kubeconfig"
        self.pki = pki = folder / "pki"
        self.port = free_port(port)
        self.url = f"https://127.0.0.1:{self.port}"
        self.token = self._make_secrets(hosts)
        self.write_kubeconfig(self.kubeconfig, self.token)

        # etcd holds every secret and has no users, so it asks for a certificate even on loopback.
        store, peer = (f"https://127.0.0.1:{free_port()}" for _ in range(2))
        tls = {
            "cert-file": pki / "server.crt",
            "key-file": pki / "server.key",
            "trusted-ca-file": pki / "ca.crt",
        }
        self.etcd = self.process(
            "etcd",
            f"--data-dir={folder / 'etcd'}",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            *(f"--{side}{flag}={path}" for side in ("", "peer-") for flag, path in tls.items()),
            "--client-cert-auth",
            "--peer-client-cert-auth",
        )
        self.apiserver = self.process(
            "kube-apiserver",
            f"--etcd-servers={store}",
            f"--etcd-cafile={pki / 'ca.crt'}",
            f"--etcd-certfile={pki / 'server.crt'}",
            f"--etcd-keyfile={pki / 'server.key'}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            f"--tls-cert-file={pki / 'server.crt'}",
            f"--tls-private-key-file={pki / 'server.key'}",
            f"--client-ca-file={pki / 'ca.crt'}",
            f"--kubelet-client-certificate={pki / 'server.crt'}",
            f"--kubelet-client-key={pki / 'server.key'}",
            f"--token-auth-file={pki / 'tokens.csv'}",
            "--authorization-mode=Node,RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={pki / 'accounts.key'}",
            f"--service-account-signing-key-file={pki / 'accounts.key'}",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--allow-privileged",
            *gate_flags,
            *apiserver_flags,
        )
        self.controller_manager = self.process(
            "kube-controller-manager",
            f"--kubeconfig={self._controller_manager_kubeconfig()}",
            f"--service-account-private-key-file={pki / 'accounts.key'}",
            f"--root-ca-file={pki / 'ca.crt'}",
            f"--flex-volume-plugin-dir={folder / 'volume-plugins'}",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=200",
            "--kube-api-burst=400",
            *gate_flags,
        )
        self.scheduler = self.process(
            "kube-scheduler",
            f"--kubeconfig={self.kubeconfig}",
            "--leader-elect=false",
            "--secure-port=0",
            *gate_flags,
        )

    def process(self, program: str, *flags: str) -> ChildProcess:
        """One of the installed programs, not yet started."""
        # etcd 3.4 runs on Arm only when told to.
        env = {"ETCD_UNSUPPORTED_ARCH": "arm64"} if program == "etcd" else {}
        return ChildProcess(
            program, [self.binaries / program, *flags], self.folder / "logs" / f"{program}.log", env
        )

    def wait_until_ready(self) -> None:
        tls = ssl.create_default_context(cafile=self.pki / "ca.crt")
        self.apiserver.wait_until_serving(f"{self.url}/readyz", tls)

    def stop(self) -> None:
        # The API server keeps nothing, and would wait a minute for open watches to end.
        self.controller_manager.stop(0)
        self.apiserver.stop(0)
        self.etcd.stop()

    def _controller_manager_kubeconfig(self) -> Path:
        """With the administrator's rights under its usual name, which tells history whose pods it makes."""
        acting = {"as": "system:kube-controller-manager", "as-groups": ["system:masters"]}
        return self.write_kubeconfig(self.pki / "controller-manager.kubeconfig", self.token, acting=acting)

    def write_kubeconfig(
        self, path: Path, token: str, server: str | None = None, acting: Mapping[str, object] | None = None
    ) -> Path:
        authority = base64.b64encode((self.pki / "ca.crt").read_bytes()).decode()
        cluster = {"server": server or self.url, "certificate-authority-data": authority}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": "sandbox", "user": {"token": token, **(acting or {})}}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
            "current-context": "sandbox",
        }
        write_private(path, json.dumps(config, indent=2))
        return path

    def token_for(self, user: str) -> str:
        """A short token that stays the same. The API server reads these only when it starts."""
        token = hmac.digest(self.token.encode(), user.encode(), "sha256").hex()[:32]
        tokens, line = self.pki / "tokens.csv", f"{token},{user},{user}\n"
        if line not in (known := tokens.read_text()):
            write_private(tokens, known + line)
        return token

    def _make_secrets(self, hosts: Sequence[str]) -> str:
        """The administrator's token. Its file is written last, and so marks the keys as complete."""
        tokens = self.pki / "tokens.csv"
        if not tokens.exists():
            self.pki.mkdir(parents=True, exist_ok=True, mode=0o700)
            now = clock.utc_now()
            authority = issue("moorage-sandbox", now, 3650)
            pairs = {"ca": authority, "accounts": issue("accounts", now, 3650)}
            pairs["server"] = issue(
                "server", now, 3650, by=authority, hosts=("127.0.0.1", "localhost", *hosts)
            )
            for name, pair in pairs.items():
                write_private(self.pki / f"{name}.crt", pair.certificate)
                write_private(self.pki / f"{name}.key", pair.key)
            write_private(tokens, f"{secrets.token_hex(24)},admin,admin,system:masters\n")
        return tokens.read_text().partition(",")[0]
