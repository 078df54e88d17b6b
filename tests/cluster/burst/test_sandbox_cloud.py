import json
import subprocess
import sys
from pathlib import Path

import requests

EXAMPLES = Path(__file__).parents[3] / "examples" / "burst"


def test_the_examples_run_on_the_sandboxs_simulated_cloud(tmp_path):
    def shell(command):
        done = subprocess.run(
            ["bash", "-c", f"source {tmp_path}/env && {command}"], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    moorage = [sys.executable, "-m", "moorage"]
    settings = ["--set=burst.installationId=mine"]
    try:
        subprocess.run([*moorage, "up", "--dir", tmp_path, "--empty", "--detach", *settings], check=True)
        shell(f"kubectl apply --dry-run=server -f {EXAMPLES}/pool.yaml")
        shell(f"kubectl apply -f {EXAMPLES}/job.yaml -f {EXAMPLES}/sandboxes.yaml")
        shell(f"kubectl apply -f {EXAMPLES}/live-check.yaml")
        shell("kubectl wait --for=condition=Complete job/overflow --timeout=90s")
        shell("kubectl wait --for=condition=Ready sandboxset/agents --timeout=90s")
        shell("kubectl wait --for=jsonpath='{.status.phase}'=Failed pod/live-check --timeout=90s")
        assert shell("kubectl get pod live-check -o jsonpath='{..terminated.exitCode}'") == "7"
        assert shell("kubectl logs job/overflow").endswith("\ndone\n")
        assert "moorage-mine-" in (tmp_path / "cloud.json").read_text()
        claims = json.loads(shell("moorage burst list -o json"))
        assert [(claim["phase"], claim["accelerator"]) for claim in claims] == [
            *[("Bound", "l4:1")] * 2,
            ("Terminated", "l4:1"),
            ("Terminated", "h200:1"),
        ]

        shell(f"kubectl apply -f {EXAMPLES}/spot.yaml")
        shell("kubectl wait --for=jsonpath='{.status.ready}'=1 job/interruptible --timeout=90s")
        (claim,) = json.loads(shell("moorage burst list --pool spot -o json"))
        endpoints = json.loads((tmp_path / "endpoints.json").read_text())
        with requests.Session() as session:
            session.trust_env = False
            url = f"{endpoints['cloud']}/simulated/interrupt/{claim['instanceID']}"
            session.post(url, headers={"Authorization": f"Bearer {endpoints['token']}"}).raise_for_status()
        lost = claim["pod"].removeprefix("default/")
        shell(f"kubectl wait --for=jsonpath='{{.status.phase}}'=Failed pod/{lost} --timeout=90s")
        assert shell(f"kubectl logs {lost}").endswith("\ntraining\n")
        # With backoffLimit 0, only a pod that was disrupted gets a replacement.
        shell("kubectl wait --for=jsonpath='{.status.ready}'=0 job/interruptible --timeout=90s")
        shell("kubectl wait --for=jsonpath='{.status.ready}'=1 job/interruptible --timeout=90s")
    finally:
        subprocess.run([*moorage, "down", "--dir", tmp_path], check=True)
    assert not any("Traceback" in log.read_text() for log in (tmp_path / "logs").glob("*.log"))
