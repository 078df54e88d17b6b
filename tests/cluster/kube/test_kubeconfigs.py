import json

import pytest

from moorage import clock
from moorage.api.certificates import KeyPair, issue
from moorage.kube.client import connect
from moorage.kube.credentials import Target

WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


async def signed_in_as(cluster, folder, user, lean=False):
    config = json.loads(cluster.plane.kubeconfig.read_text())
    config["users"][0]["user"] = user
    (folder / "kubeconfig").write_text(json.dumps(config))
    async with connect(Target(folder / "kubeconfig")) as client:
        return json.loads(await client.call("POST", WHO_AM_I, {}, lean=lean))["status"]["userInfo"]


@pytest.mark.parametrize("lean", [False, True])
async def test_a_kubeconfig_that_impersonates_does_not_act_as_whoever_signs_in(cluster, tmp_path, lean):
    extra = {"example.com/scopes": ["a", "b"]}
    user = {"token": cluster.plane.token, "as": "ada", "as-groups": ["vision", "lab"], "as-user-extra": extra}

    seen = await signed_in_as(cluster, tmp_path, user, lean)

    assert seen == {"username": "ada", "groups": ["vision", "lab", "system:authenticated"], "extra": extra}


async def test_a_token_file_and_a_plugin_s_certificate_sign_in(cluster, tmp_path):
    pki = cluster.plane.pki
    authority = KeyPair((pki / "ca.crt").read_bytes(), (pki / "ca.key").read_bytes())
    certificate, key = issue("ada", clock.utc_now(), 1, by=authority)
    version = "client.authentication.k8s.io/v1"
    status = {"clientCertificateData": certificate.decode(), "clientKeyData": key.decode()}
    reply = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
    (tmp_path / "reply").write_text(reply)
    plugin = {"apiVersion": version, "command": "cat", "args": [str(tmp_path / "reply")]}
    (tmp_path / "token").write_text(cluster.plane.token + "\n")

    assert (await signed_in_as(cluster, tmp_path, {"exec": plugin}))["username"] == "ada"
    assert (await signed_in_as(cluster, tmp_path, {"tokenFile": "token"}))["username"] == "admin"
