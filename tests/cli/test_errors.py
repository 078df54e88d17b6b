import json

import pytest

from moorage.sandbox.processes import free_port


def kubeconfig(tmp_path, server):
    contexts = [{"name": "c", "context": {"cluster": "c", "user": "c"}}]
    config = {
        "clusters": [{"name": "c", "cluster": {"server": server}}],
        "contexts": contexts,
        "current-context": "c",
    }
    (tmp_path / "config").write_text(json.dumps(config | {"users": [{"name": "c", "user": {"token": "t"}}]}))
    return tmp_path / "config"


@pytest.mark.parametrize("command", [("status",), ("audit",), ("explain", "p")])
def test_an_unreachable_cluster_is_one_line_and_exit_1(moorage, tmp_path, command):
    server = f"https://127.0.0.1:{free_port()}"

    code, out, err = moorage(*command, "--kubeconfig", kubeconfig(tmp_path, server))

    assert (code, out, err.count("\n")) == (1, "", 1)
    assert err.startswith(f"error: cannot reach the cluster at {server}")


@pytest.mark.parametrize("content", [None, "", "{{{", "[]", "clusters: 3"])
def test_a_missing_or_broken_kubeconfig_is_named(moorage, tmp_path, content):
    if content is not None:
        (tmp_path / "config").write_text(content)

    code, _, err = moorage("status", "--kubeconfig", tmp_path / "config")

    assert code == 2
    assert str(tmp_path / "config") in err


def test_an_unknown_context_is_named(moorage, tmp_path):
    code, _, err = moorage(
        "audit", "--kubeconfig", kubeconfig(tmp_path, "https://127.0.0.1:1"), "--context", "prod"
    )

    assert code == 2
    assert "prod" in err


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("scheduling.bindsInFlight=0", "bindsInFlight"),
        ("scheduling.bindsInflight=9", "unknown field `bindsInflight`"),
        ("schedule.enabled=false", 'no settings section "schedule"'),
        ("enabled", "section.key=value"),
    ],
)
def test_a_bad_setting_is_named(moorage, setting, message):
    code, _, err = moorage("manifests", "--set", setting)

    assert code == 2
    assert message in err


def test_up_refuses_a_folder_whose_files_it_would_overwrite(moorage, tmp_path):
    (tmp_path / "kubeconfig").write_text("precious")

    assert moorage("up", "--dir", tmp_path, "--detach")[0] == 2
    assert (tmp_path / "kubeconfig").read_text() == "precious"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("burst.catalogdir=x", "unknown field `catalogdir`"),
        ("burst.providers={}", "sets burst.providers.runpod itself"),
        ("burst.providers.runpod.url=http://127.0.0.1:1", "sets burst.providers.runpod itself"),
        ("scheduling.enabled=false", "sets scheduling.enabled itself"),
    ],
)
def test_up_refuses_a_setting_that_it_could_not_run_with(moorage, tmp_path, setting, message):
    code, _, err = moorage("up", "--dir", tmp_path / "sandbox", "--set", setting)

    assert (code, message in err, list(tmp_path.iterdir())) == (2, True, [])
