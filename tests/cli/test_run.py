import json

import msgspec
import pytest
import yaml
from msgspec.structs import replace

from moorage.api.k8s.pods import Pod, PodStatus
from moorage.api.meta import OwnerReference
from moorage.api.operators.gangs import gang_key
from moorage.history.decisions.records import State
from moorage.history.decisions.sightings import Seen, sighting_of
from moorage.history.decisions.workloads import Heading, workload_of
from moorage.placement.sources.pods import pod_request


@pytest.fixture
def printed(moorage, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", "/nonexistent")

    def run(*arguments):
        code, out, err = moorage("run", "--dry-run", "-o", "yaml", *arguments)
        assert code == 0, err
        return list(yaml.safe_load_all(out))

    return run


def pod_of(job):
    """As the API server would store it."""
    template = job["spec"]["template"]
    for container in template["spec"]["containers"]:
        limits = container["resources"]["limits"]
        limits |= {name: str(amount) for name, amount in limits.items()}
    metadata = template.get("metadata", {}) | {"name": "a", "namespace": "vision"}
    return msgspec.convert({"metadata": metadata, "spec": template["spec"]}, Pod)


def test_the_flags_become_an_ordinary_job_with_no_cluster(printed, monkeypatch):
    monkeypatch.setenv("MINE", "secret")
    flags = ["--gpus=2", "--gpu-memory=16Gi", "--model=H100", "--cpu=0.5", "--memory=2048", "-n", "vision"]
    flags += ["-e", "MINE", "-e", "A=b=c", "-v", "data:/data", "--label=a=b", "--workdir=/data"]

    (job,) = printed(*flags, "nvcr.io/nvidia/PyTorch_2:25.01", "--", "python", "--model", "gpt2")

    template = job["spec"]["template"]
    (main,) = template["spec"]["containers"]
    assert job["metadata"]["name"].startswith("pytorch-2-")
    assert job["metadata"]["namespace"] == "vision"
    assert template["metadata"] == {"labels": {"a": "b"}, "annotations": {"moorage.dev/gpu-model": "H100"}}
    assert (main["command"], main["workingDir"]) == (["python", "--model", "gpt2"], "/data")
    limits = {"nvidia.com/gpu": 2, "nvidia.com/gpumem": 16384, "cpu": "500m", "memory": "2Gi"}
    assert main["resources"] == {"limits": limits}
    env = {variable["name"]: variable["value"] for variable in main["env"]}
    assert env == {"PET_NPROC_PER_NODE": "2", "MINE": "secret", "A": "b=c"}
    assert [mount["mountPath"] for mount in main["volumeMounts"]] == ["/data", "/dev/shm"]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("1h30m", 5400), ("90", 5400), ("1:30", 90), ("2:00:01", 7201), ("1-2", 93600), ("1-0:01", 86460)],
)
def test_the_time_limit_is_what_backfill_reads_and_does_not_count_the_wait(printed, text, seconds):
    (job,) = printed("--time", text, "image")

    grace_seconds = 30
    assert pod_request(pod_of(job)).seconds == seconds + grace_seconds
    assert "activeDeadlineSeconds" not in job["spec"]


def test_several_nodes_are_a_gang_whatever_the_install_s_settings(printed, moorage):
    job, service = printed("--nodes=4", "--name=train", "image")

    assert gang_key(pod_of(job), from_owners=False) == "vision/train"
    assert service["metadata"]["name"] == job["spec"]["template"]["spec"]["subdomain"]
    listed = json.loads(moorage("run", "--dry-run", "-o", "json", "--nodes=4", "image")[1])
    assert [item["kind"] for item in listed["items"]] == ["Job", "Service"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("image python train.py --model gpt2", "put -- before the command"),
        ("image --time soon", '--time: "soon" is not a duration'),
        ("image --gpu-memory 16GB", '--gpu-memory: "16GB" is not a quantity'),
        ("image --memory 512m", "less than 1 MiB"),
        ("image --cpu 0", "--cpu"),
        ("image --model L4,A10", "one model"),
        ("image --gpus 0 --model L4", "need a card"),
        ("image --name Train", "--name"),
        ("image -t", "write --time"),
        ("image -it --nodes 2", "one node"),
        ("image -i -d", "not both"),
        ("image -e NOT_SET_ANYWHERE", "nor set in your environment"),
        ("image -v /home/me:/data", "PersistentVolumeClaim"),
    ],
)
def test_a_mistake_is_named_before_anything_is_made(moorage, arguments, words):
    code, out, err = moorage("run", "--dry-run", *arguments.split())

    assert (code, out) == (2, "")
    assert words in err


def test_history_knows_a_gang_by_its_job_and_says_that_it_timed_out(printed):
    job, _ = printed("--nodes=2", "--name=train", "--time=1m", "image")
    pod = pod_of(job)
    pod.metadata.owner_references = (OwnerReference("batch/v1", "Job", "train", "1", controller=True),)
    pod.status = PodStatus(phase="Failed", reason="DeadlineExceeded")

    seen = sighting_of(pod, Seen(), team="vision", gang=gang_key(pod), holdings=(), cards_held=0)
    heading = Heading(seen.pod.workload, "vision", seen.kind, seen.name, "vision", "ada", 0)
    workload = workload_of(heading, [replace(seen.pod, job_state=State.FAILED)], 0, 0)

    assert (workload.kind, workload.name, workload.state) == ("Job", "train", State.TIMED_OUT)
