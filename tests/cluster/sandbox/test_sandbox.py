import json
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.builders import node, pod

MOORAGE = [sys.executable, "-m", "moorage"]


def shell(folder, command, stdin=None):
    """A command as a user runs it, after the line that `up` prints."""
    script = f"source {folder}/env && {command}"
    return subprocess.run(
        ["bash", "-c", script], input=stdin, capture_output=True, text=True, check=True
    ).stdout


def processes_of(folder):
    return [p for p in psutil.process_iter(["cmdline"]) if str(folder) in " ".join(p.info["cmdline"] or ())]


@pytest.mark.lengthy
def test_up_shows_the_shares_ctrl_c_leaves_nothing_and_the_next_up_finds_the_same_state(tmp_path):
    folder = tmp_path / "sandbox"
    with subprocess.Popen([*MOORAGE, "up", "--dir", folder], stdout=subprocess.PIPE, text=True) as up:
        try:
            shown = ""
            while "Ctrl-C" not in shown:
                shown += (line := up.stdout.readline())
                assert line, shown
            # Two on one card or all three, by the mix that has been learned when each arrives.
            cards = [line for line in shown.splitlines() if line.startswith("a10-1 ")]
            assert sorted(line.count("research/notebook-") for line in cards) in ([1, 2], [0, 3])
            assert "research/too-big" in shown
            listening = [c for p in processes_of(folder) for c in p.net_connections() if c.status == "LISTEN"]
            assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
            before = shell(folder, "moorage status -o json"), (folder / "endpoints.json").read_text()
        finally:
            up.send_signal(signal.SIGINT)
    assert (up.returncode, processes_of(folder)) == (0, [])

    try:
        subprocess.run([*MOORAGE, "up", "--dir", folder, "--detach"], check=True)
        assert shell(folder, "moorage status -o json") == before[0]
        assert json.loads((folder / "endpoints.json").read_text())["token"] == json.loads(before[1])["token"]
        assert shell(folder, "moorage doctor") == ""
        again = subprocess.run([*MOORAGE, "up", "--dir", folder, "--detach"], capture_output=True, text=True)
        assert (again.returncode, "is running" in again.stderr) == (1, True)

        bare = {"apiVersion": "v1", "kind": "Node", "metadata": node("mine", model="NVIDIA L4")["metadata"]}
        template = pod("job", cards=1, restartPolicy="Never", nodeSelector={"kubernetes.io/hostname": "mine"})
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}}
        for manifest in (bare, job | {"spec": {"template": {"spec": template["spec"]}}}):
            shell(folder, "kubectl apply -f -", json.dumps(manifest))
        shell(folder, "kubectl wait --for=condition=Complete job/job --timeout=90s")
        shell(folder, "kubectl create job no-card --image=example/image:1")
        shell(folder, "kubectl wait --for=condition=Complete job/no-card --timeout=90s")
        scheduler = "kubectl get pod -l job-name=no-card -o jsonpath={..schedulerName}"
        assert shell(folder, scheduler) == "default-scheduler"
        # It has outlasted the restart, and has the users of the pods that controllers made.
        records = json.loads(shell(folder, "moorage history -A -o json"))
        users = [
            (one["name"], one["user"]) for one in records if one["name"] in ("job", "trainer", "embedder-0")
        ]
        assert sorted(users) == [("embedder-0", "admin"), ("job", "admin"), ("trainer", "admin")]
        shell(folder, f"moorage history export {tmp_path}/trace")
        assert "\nmine,64000,524288,1,NVIDIA L4\n" in (tmp_path / "trace/nodes.csv").read_text()
        endpoints = json.loads((folder / "endpoints.json").read_text())
        headers = f"-H 'Authorization: Bearer {endpoints['token']}' -H 'function-id: serving/echo'"
        assert (
            shell(folder, f"curl -s --noproxy '*' {endpoints['gateway']}/echo {headers} -d hello") == "hello"
        )
        shell(folder, "kubectl delete -n research pod/trainer --timeout=25s && moorage audit")
    finally:
        subprocess.run([*MOORAGE, "down", "--dir", folder], check=True)
    deadline = time.monotonic() + 10
    while processes_of(folder):
        assert time.monotonic() < deadline
    assert not any("Traceback" in log.read_text() for log in (folder / "logs").glob("*.log"))
