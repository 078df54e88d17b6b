"""What is sent to each cloud, run in real containers, beside the same pod on a real kubelet."""

import base64
import gzip

import pytest

from moorage.api.k8s.config_data import CONFIG_MAPS, SECRETS
from moorage.api.k8s.pods import PODS
from moorage.api.v1alpha1.pools import Scope
from moorage.burst.commands.check import EXPECTED_OUTPUT, check_job
from moorage.burst.decisions.environment import complete
from moorage.burst.decisions.sources import Sources
from moorage.burst.pod_spec import FULL_PODS
from moorage.burst.providers import modal
from moorage.burst.providers.aws.console import read_console
from moorage.burst.providers.aws.user_data import user_data
from moorage.burst.providers.runpod import exits
from moorage.burst.providers.runpod.request import RunPodSettings, body_of
from moorage.burst.workload import read_workload
from tests.support.builders import pod
from tests.support.burst import AWKWARD_ARGS, AWKWARD_VALUE
from tests.support.cluster import eventually
from tests.support.images import image_archive
from tests.support.real_node import PODMAN, PODMAN_RUN

IMAGE = "localhost/job:1"
REPORT = r"""
find -L /etc/app /auth /both /pod /etc/motd -type f ! -path '*/..*' | sort | while read -r file; do
  echo "$file `stat -Lc %a "$file"` `sha256sum < "$file"`"
done
for folder in /scratch /dev/shm; do touch $folder/new && echo "$folder `ls $folder`"; done
stat -Lc %a /scratch; pwd; printf '%s|' "$ODD" "$@" | sha256sum; env | grep -c MOORAGE
exit 7
"""
# The machine's Docker is podman here, with no card to give and no registry to pull from.
DOCKER = f"""#!/bin/bash
case $1 in
  pull) ;;
  run) shift; for word; do shift; [ "$word" = --gpus=all ] || set -- "$@" "$word"; done
    exec {" ".join(PODMAN_RUN)} "$@";;
  *) exec {" ".join(PODMAN)} "$@";;
esac
"""


def sources():
    def encoded(data):
        return base64.b64encode(data).decode()

    meta = {"name": "files", "namespace": "default"}
    texts = {"app.conf": AWKWARD_VALUE + "\n\n", "empty": "", "run.sh": "echo $(hi) `x`"}
    binary = {"blob": encoded(bytes(range(256)) * 100)}
    return (
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": meta, "data": texts, "binaryData": binary},
        {"apiVersion": "v1", "kind": "Secret", "metadata": meta, "data": {"key": encoded(b"\0\xffkey")}},
    )


def job(name, command):
    script = {"key": "run.sh", "path": "bin/it's a script", "mode": 0o750}
    fields = [{"path": f, "fieldRef": {"fieldPath": f"metadata.{f}"}} for f in ("name", "labels")]
    memory = {"containerName": "main", "resource": "limits.memory", "divisor": "1Mi"}
    both = [{"configMap": {"name": "files", "items": [script]}}, {"secret": {"name": "files"}}]
    volumes = {
        "/etc/app": {"configMap": {"name": "files"}},
        "/auth": {"secret": {"secretName": "files", "defaultMode": 0o400}},
        "/both": {"projected": {"sources": both, "defaultMode": 0o440}},
        "/pod": {"downwardAPI": {"items": [*fields, {"path": "mib", "resourceFieldRef": memory}]}},
        "/scratch": {"emptyDir": {}},
        "/dev/shm": {"emptyDir": {"medium": "Memory"}},
    }
    mounts = [{"name": f"v{number}", "mountPath": path} for number, path in enumerate(volumes)]
    mounts.append({"name": "v0", "mountPath": "/etc/motd", "subPath": "app.conf"})
    manifest = pod(name, on="real", memory="200Mi", labels={"b": "2", "a": "1"}, restartPolicy="Never")
    manifest["spec"]["volumes"] = [{"name": f"v{n}", **source} for n, source in enumerate(volumes.values())]
    main = {"image": IMAGE, "command": command, "args": list(AWKWARD_ARGS), "workingDir": "/scratch/work"}
    main |= {"env": [{"name": "ODD", "value": AWKWARD_VALUE}], "volumeMounts": mounts}
    manifest["spec"]["containers"][0] |= main
    return manifest


async def on_kubelet(lab, name):
    async def ended():
        found = await lab.get(pod(name))
        return found["status"]["phase"] == "Failed" and found["status"]["containerStatuses"][0]["state"]

    code = (await eventually(ended, 120))["terminated"]["exitCode"]
    return code, (await lab.client.call("GET", PODS.path("default", name, "log"))).decode().splitlines()


async def start(node, name, argv, env):
    variables = [f"--env={key}={value}" for key, value in env.items()]
    await node.run(*PODMAN_RUN, "--detach", f"--name={name}", *variables, IMAGE, *argv)


async def output(node, name):
    return (await node.run(*PODMAN, "logs", name)).splitlines()


async def on_runpod(node, name, workload):
    """Its container is then restarted, as RunPod may, and must not run the command again."""
    body = body_of(name, workload, Scope("runpod"), RunPodSettings(), {})
    await start(node, name, [*body["entrypoint"], *body["cmd"]], body["env"])

    async def after_exits(count):
        lines = await output(node, name)
        return lines if sum(map(exits.is_exit, lines)) >= count else None

    await eventually(lambda: after_exits(1))
    await node.run(*PODMAN, "restart", "--time=0", name)
    lines = await eventually(lambda: after_exits(2))
    return exits.exit_code(name, lines[-1]), [line for line in lines if exits.without_mark(line) is not None]


async def on_modal(node, name, workload):
    await start(node, name, *modal.command_of(workload))
    return int(await node.run(*PODMAN, "wait", name)), await output(node, name)


async def on_aws(node, name, workload):
    """The node is the machine. Its `shutdown` is a stand-in, and its console a file."""
    folder = node.root / "root"
    for program, text in (("docker", DOCKER), ("sleep", "#!/bin/sh\nexec /usr/bin/sleep 0.2\n")):
        (folder / program).write_text(text)
        (folder / program).chmod(0o755)
    (folder / "user-data").write_bytes(gzip.decompress(user_data(workload)))
    (node.root / "dev/console").write_text("")
    await node.run("env", "PATH=/root:/usr/sbin:/usr/bin", "bash", "/root/user-data")
    await node.run(*PODMAN, "rm", "--force", "workload")
    console = read_console((node.root / "dev/console").read_text())
    assert node.calls()[-1] == "shutdown -h now"
    return int(console.outcome), list(console.lines.values())


@pytest.mark.lengthy
async def test_each_clouds_start_script_gives_the_files_modes_and_exit_code_that_a_kubelet_does(lab):
    (node,) = await lab.add_nodes("real")
    hidden = {"etc/app/from-the-image": "a mount hides it", "etc/motd": "so does a subPath"}
    (node.root / "root/job.tar").write_bytes(image_archive([IMAGE], hidden))
    await node.import_image("/root/job.tar")
    await node.run(*PODMAN, "load", "--quiet", "--input=/root/job.tar")
    await lab.create(*sources(), job("report", ["sh", "-c", REPORT, "sh"]), job("absent", ["/no/such"]))
    stored = [{"files": await lab.client.get(kind, "files", "default")} for kind in (SECRETS, CONFIG_MAPS)]

    for name, code, line_count in (("report", 7, 18), ("absent", 128, 0)):
        expected = await on_kubelet(lab, name)
        assert (expected[0], len(expected[1])) == (code, line_count), expected
        full = await lab.client.get(FULL_PODS, name, "default")
        workload = complete(read_workload(full), full, Sources(*stored), "real")
        for run in (on_runpod, on_modal, on_aws):
            assert await run(node, f"{name}-{run.__name__}", workload) == expected, run.__name__

    code, lines = await on_runpod(node, "check", check_job(IMAGE, 0, 60))
    assert (code, [line.removesuffix("  -") for line in lines]) == (7, list(EXPECTED_OUTPUT.values()))
