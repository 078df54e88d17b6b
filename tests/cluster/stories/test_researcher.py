"""A researcher with only `edit` in one namespace, on real kubelets. The steps share one lab."""

import asyncio
import csv
import json
import os
import pty
import signal
import sys
import termios
from asyncio.subprocess import DEVNULL, PIPE

import pytest

from moorage import install
from moorage.api.k8s.jobs import JOBS
from moorage.api.k8s.pods import PODS
from moorage.history.settings import URL_VARIABLE
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from moorage.kube.errors import ForbiddenError
from moorage.runtime.settings import Settings
from tests.support.builders import pod
from tests.support.cluster import eventually
from tests.support.gangs import team
from tests.support.nvml import StubNvml, a10s
from tests.support.real_node import IMAGE

NAMESPACE = "vision"
RBAC = "rbac.authorization.k8s.io"
SECRET = "zanzibar"
WITH_HISTORY = ("history.enabled=true", "history.saveSeconds=0.5")
UNTIL_STOPPED = "trap exit TERM; sleep 600 & wait"


class Researcher:
    def __init__(self, lab, kubeconfig):
        self.lab = lab
        self.env = os.environ | {"KUBECONFIG": str(kubeconfig)}
        self.started = []

    async def start(self, verb, *arguments, stdin=DEVNULL, stdout=PIPE):
        command = [sys.executable, "-m", "moorage", verb, "-n", NAMESPACE, *arguments]
        child = await asyncio.create_subprocess_exec(
            *command, env=self.env, stdin=stdin, stdout=stdout, stderr=PIPE
        )
        self.started.append(child)
        return child

    async def moorage(self, *arguments, typed=None):
        """The exit code, stdout and stderr."""
        child = await self.start(*arguments, stdin=PIPE if typed else DEVNULL)
        out, err = await child.communicate(typed)
        assert SECRET.encode() not in out + err
        return child.returncode, out.decode(), err.decode()

    async def pods(self, job):
        return await self.lab.client.list(PODS, NAMESPACE, {"labelSelector": f"job-name={job}"})


async def hears(stream, words):
    heard = b""
    while words.encode() not in heard:
        more = await stream.read(4096)
        assert more, f"{words!r} is not in {heard.decode()!r}"
        heard += more
    return heard.decode()


@pytest.fixture
async def ada(lab, tmp_path):
    """The lab has the nodes x and y, with one A10 each."""
    nvmls = [StubNvml(tmp_path / name, a10s(1)) for name in "xy"]
    lab.start_controller_manager("job-controller", "clusterrole-aggregation-controller")
    history = install.manifests(Settings(overrides=WITH_HISTORY))
    await lab.apply(*(one for one in history if one["metadata"]["name"] == "moorage-history"))
    database = {URL_VARIABLE: f"sqlite:///{tmp_path}/history.db"}
    nodes, _ = await asyncio.gather(
        lab.add_nodes("x", "y", lent=[nvml.folder for nvml in nvmls]),
        lab.start_with_webhook(*WITH_HISTORY, env=database),
    )
    await asyncio.gather(*map(lab.start_agent, nodes, nvmls))
    await lab.namespace(NAMESPACE)
    await lab.namespace(SECRET)
    # Another team has a pod that waits, and one that runs beside Ada's.
    waits = pod(f"{SECRET}-waits", namespace=SECRET, cards=2)
    runs = pod(f"{SECRET}-runs", namespace=SECRET, cpu="10m")
    runs["spec"]["containers"][0] |= {"image": IMAGE, "command": ["sh", "-c", UNTIL_STOPPED]}
    await lab.create(team(SECRET, SECRET), waits, runs)
    metadata = {"name": "ada", "namespace": NAMESPACE}
    await lab.create(
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata},
        {
            "apiVersion": f"{RBAC}/v1",
            "kind": "RoleBinding",
            "metadata": metadata,
            "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "edit"},
            "subjects": [{"kind": "ServiceAccount", **metadata}],
        },
    )
    path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/ada/token"
    token = json.loads(await lab.client.call("POST", path, {"spec": {}}))["status"]["token"]
    kubeconfig = lab.plane.write_kubeconfig(tmp_path / "ada.kubeconfig", token)
    async with connect(Target(kubeconfig)) as client:
        with pytest.raises(ForbiddenError):
            await client.list(PODS)
    researcher = Researcher(lab, kubeconfig)
    yield researcher
    for child in researcher.started:
        if child.returncode is None:
            child.kill()
            await child.wait()


@pytest.mark.timeout(300)
async def test_a_researcher_runs_jobs_with_rights_in_one_namespace(lab, ada):
    await asyncio.gather(
        a_gang_waits_for_a_shell_and_then_runs(ada),
        a_share_gets_its_input_and_returns_its_exit_code(ada),
        a_job_ends_at_its_time_limit(ada),
        ctrl_c_deletes_a_job_that_cannot_start(ada),
        a_job_says_why_it_has_no_pod(ada),
    )
    await history_has_her_jobs_under_her_name(ada)
    stored = [one for kind in ("Pod", "Event") for one in await lab.list("v1", kind)]
    assert SECRET not in json.dumps([one for one in stored if one["metadata"]["namespace"] == NAMESPACE])
    await lab.assert_audit_is_clean()


async def history_has_her_jobs_under_her_name(ada):
    async def ended():
        code, out, err = await ada.moorage("history", "-o", "csv")
        assert code == 0, err
        rows = {row["name"]: row for row in csv.DictReader(out.splitlines())}
        return rows if "train" in rows and rows["train"]["state"] == "Completed" else None

    rows = await eventually(ended)
    assert {row["user"] for row in rows.values()} == {f"system:serviceaccount:{NAMESPACE}:ada"}
    assert [rows[name]["exit_code"] for name in ("shell", "share", "train")] == ["5", "3", "0"]


async def a_gang_waits_for_a_shell_and_then_runs(ada):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (31, 97))
    modes = termios.tcgetattr(theirs)
    screen = asyncio.StreamReader()
    loop = asyncio.get_running_loop()
    loop.add_reader(ours, lambda: screen.feed_data(os.read(ours, 4096)))
    shell = await ada.start(
        "run", "-it", "--name=shell", "--gpu-memory=1Gi", IMAGE, stdin=theirs, stdout=theirs
    )
    await hears(shell.stderr, "press Enter")
    os.write(ours, b"\r")
    await hears(screen, "# ")

    # There is no DNS. A pod's own name in /etc/hosts is the one that DNS would serve for it.
    script = 'echo "$PET_NODE_RANK of $PET_NNODES meets $PET_MASTER_ADDR as $(hostname -f)"'
    gang = await ada.start("run", "--name=train", "--nodes=2", "--time=1h", IMAGE, "--", "sh", "-c", script)
    await hears(gang.stderr, "2 members")
    assert [one.spec.node_name for one in await ada.pods("train")] == ["", ""]
    (_, queue, _), (_, explained, _) = await asyncio.gather(
        ada.moorage("queue", "-o", "json"), ada.moorage("explain", "job/train")
    )
    (row,) = (row for row in json.loads(queue)["rows"] if row["name"] == "train")
    assert (row["pods"], row["asked"], row["position"] > 0) == (2, "1 whole GPU", True)
    assert "Its gang is number" in explained

    os.write(ours, b"echo size $(stty size); sleep 600\r")
    await hears(screen, "size 31 97")
    os.write(ours, b"\x03")
    await hears(screen, "# ")
    os.write(ours, b"exit 5\r")
    assert await shell.wait() == 5
    assert termios.tcgetattr(theirs) == modes
    loop.remove_reader(ours)
    os.close(ours)
    os.close(theirs)

    out, err = await gang.communicate()
    assert gang.returncode == 0, err
    assert sorted(out.decode().splitlines()) == [
        f"[{rank}] {rank} of 2 meets train-0.train as train-{rank}.train.vision.svc." for rank in (0, 1)
    ]
    members = await ada.pods("train")
    assert {(one.spec.node_name, one.spec.active_deadline_seconds) for one in members} == {
        ("x", 3600),
        ("y", 3600),
    }
    (service,) = await ada.lab.list("v1", "Service", fieldSelector="metadata.name=train")
    assert service["spec"]["selector"].items() <= members[0].metadata.labels.items()
    assert [owner["name"] for owner in service["metadata"]["ownerReferences"]] == ["train"]


async def a_share_gets_its_input_and_returns_its_exit_code(ada):
    script = 'echo $CUDA_DEVICE_MEMORY_LIMIT_0 "$TEXT"; wc -l; exit 3'
    flags = ("--name=share", "--gpu-memory=2Gi", "--model=a10", "--env=TEXT=$$ $(PET_NPROC_PER_NODE) ü", "-i")

    code, out, err = await ada.moorage("run", *flags, IMAGE, "--", "sh", "-c", script, typed=b"a\n" * 100_000)

    assert (code, out) == (3, "2048m $$ $(PET_NPROC_PER_NODE) ü\n100000\n"), err
    assert "Job vision/share failed: its command exited with 3." in err


async def a_job_ends_at_its_time_limit(ada):
    code, _, err = await ada.moorage("run", "--gpus=0", "--time=2s", IMAGE, "--", "sh", "-c", UNTIL_STOPPED)

    assert (code, "it reached its --time" in err) == (124, True), err


async def ctrl_c_deletes_a_job_that_cannot_start(ada):
    typo = await ada.start("run", "--name=typo", "--gpus=0", "127.0.0.1:1/missing:1")
    await hears(typo.stderr, "127.0.0.1:1/missing")

    typo.send_signal(signal.SIGINT)

    assert await typo.wait() == 130
    assert await ada.lab.client.get(JOBS, "typo", NAMESPACE) is None


async def a_job_says_why_it_has_no_pod(ada):
    refused = await ada.start("run", "--priority-class=missing", IMAGE)
    await hears(refused.stderr, "FailedCreate: forbidden: no PriorityClass with name missing")
    refused.terminate()
    assert await refused.wait() == 143
