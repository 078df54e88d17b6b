"""Real containers and a real chart, on a real kubelet."""

import asyncio
import json

import psutil
import pytest
from aiohttp import web

from moorage.api.meta import API
from moorage.api.v1alpha1.functions import Artifact
from moorage.api.v1alpha1.instances import INSTANCE_PODS, MINI_SERVICES, RECORDS
from moorage.api.v1alpha1.tasks import TASKS
from moorage.functions.decisions.downloads import cache_entry
from moorage.http.server import listening
from tests.support.cluster import eventually
from tests.support.functions import PORT, function, open_serving
from tests.support.helm import helm, helm_program
from tests.support.nvml import StubNvml, a10s

IMAGE = "example/server:1"
SCRIPT = r"""#!/bin/sh
case "$QUERY_STRING" in
go) touch /tmp/go; printf 'Content-Type: text/plain\r\n\r\n' ;;
stream)
  printf 'Content-Type: text/event-stream\r\n\r\ndata: 1\n'
  until [ -e /tmp/go ]; do sleep 0.1; done
  echo 'data: 2' ;;
*) printf 'Content-Type: text/plain\r\n\r\n%s' \
  "$CUDA_DEVICE_MEMORY_LIMIT_0 $NVCF_FUNCTION_NAME $(ls -d /var/secrets)" ;;
esac
"""
COMMAND = ["sh", "-c", f"trap exit TERM; echo listening; httpd -f -p {PORT} -h /www & wait"]
REPORTING = """
cd $NVCT_RESULTS_DIR
report() { echo "{\\"percentComplete\\": $1, \\"name\\": \\"$2\\"}" >new && mv new $NVCT_PROGRESS_FILE_PATH; }
report 40 "$(cat /config/models/m/weights)"
httpd -f -p 8080 -h /www &
until [ -e /tmp/go ]; do sleep 0.1; done
report 100 "shm-$(df -k /dev/shm | awk 'END { print ($2 > 65536) }')"
"""
EXIT_CODE = {"name": "CODE", "value": "3"}
MODEL = Artifact("m", "hf://org/m")
# It leaves what `moorage download` would, which tests/functions/test_pods.py runs for real.
DOWNLOADER = (
    f"#!/bin/sh\nmkdir /cache/{cache_entry(MODEL)} && printf fetched >/cache/{cache_entry(MODEL)}/weights"
)
CHART = """\
apiVersion: v1
kind: Service
metadata: {name: {{ .Release.Name }}-entry}
spec: {selector: {app: {{ .Release.Name }} }, ports: [{port: 80, targetPort: http}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ .Release.Name }} }
spec:
  selector: {matchLabels: {app: {{ .Release.Name }} }}
  template:
    metadata: {labels: {app: {{ .Release.Name }} }}
    spec:
      containers:
      - name: main
        image: IMAGE
        ports: [{name: http, containerPort: PORT}]
        readinessProbe: {tcpSocket: {port: http}, periodSeconds: 1}
        resources: {limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: {{ .Values.mib }} }}
""".replace("IMAGE", IMAGE).replace("PORT", str(PORT))


@pytest.fixture(scope="module", autouse=True)
def helm_is_installed():
    """Before the lab, whose network namespace reaches no package channel."""
    helm_program()


def servers(node):
    inside = {process.pid for process in node._init.children(recursive=True)}
    return [
        p for p in psutil.process_iter(["cmdline"]) if p.pid in inside and "/www" in (p.info["cmdline"] or ())
    ]


def packaged(folder):
    (folder / "server/templates").mkdir(parents=True)
    (folder / "server/Chart.yaml").write_text("{apiVersion: v2, name: server, version: 1.0.0}")
    (folder / "server/templates/all.yaml").write_text(CHART)
    helm("package", folder / "server", f"--destination={folder}")
    return folder


async def test_a_container_and_a_chart_go_from_zero_to_serving_and_back_and_are_killed(lab, tmp_path):
    app = web.Application()
    app.router.add_static("/", packaged(tmp_path / "charts"))
    lab.start_controller_manager("deployment", "replicaset", "garbagecollector")
    async with listening(app, "127.0.0.1", 0) as port, open_serving(lab, simulated=False) as serving:
        source = f"http://127.0.0.1:{port}"
        settings = (f"functions.helm={helm_program()}", f"functions.chartSources=['{source}']")
        settings += ("functions.nodeCache=/var/lib/models", f"install.image={IMAGE}")
        (node,), controller, gateway = await asyncio.gather(
            lab.add_nodes("gpu"), lab.start_with_webhook(*settings), serving.start_gateway()
        )
        files = {"www": None, "www/cgi-bin": None, "www/cgi-bin/run": SCRIPT, "bin/download": DOWNLOADER}
        await asyncio.gather(
            node.add_image(IMAGE, files=files, command=COMMAND),
            node.add_image("example/bare:1", files={"bin/sh": None}),
            lab.start_agent(node, StubNvml(tmp_path / "nvml", a10s(1))),
        )
        scale = {"concurrency": 2, "idleTimeout": "2s"}
        chart = {"url": f"{source}/server-1.0.0.tgz", "serviceName": "entry", "values": {"mib": 2000}}
        plain = await serving.declare(function("plain", image=IMAGE, scale=scale))
        charted = await serving.declare(
            function(
                "charted", chart=chart, inference={"port": 80}, scale=scale, health={"path": "/cgi-bin/run"}
            )
        )
        work = {"image": IMAGE, "command": ["sh", "-c", "echo half >$NVCT_PROGRESS_FILE_PATH; exit $CODE"]}
        downloads = {"models": [{"name": MODEL.name, "uri": MODEL.uri}]}
        for name, fields in {
            "fails": work | {"template": {"spec": {"containers": [{"name": "main", "env": [EXIT_CODE]}]}}},
            "reports": work
            | {"command": ["sh", "-ec", REPORTING], "downloads": downloads, "gracePeriod": "5s"},
            "shell-less": {"image": "example/bare:1", "command": ["true"]},
        }.items():
            await lab.create(
                {"apiVersion": API, "kind": "Task", "metadata": {"name": name}, "spec": {"work": fields}}
            )

        async def follow_progress():
            async def under_way():
                task = await lab.client.get(TASKS, "reports", "default")
                return task if task.status.percent_complete == 40 else None

            pod = await lab.client.get(
                INSTANCE_PODS, f"task-{(await eventually(under_way, 90)).metadata.uid}", "default"
            )
            await serving.session.get(f"http://{pod.status.pod_ip}:8080/cgi-bin/run?go")

        async def serve(fn, limit):
            headers = {"function-id": fn, "Authorization": f"Bearer {serving.token}"}
            async with serving.session.get(f"{gateway.url}/cgi-bin/run?stream", headers=headers) as stream:
                assert await stream.content.readline() == b"data: 1\n"
                assert (await serving.request("GET", "/cgi-bin/run", headers)).body == limit
                await serving.request("GET", "/cgi-bin/run?go", headers)
                assert await stream.content.read() == b"data: 2\n"

        await asyncio.gather(
            serve(plain, b"1000m plain /var/secrets"),
            serve(charted, b"2000m charted /var/secrets"),
            follow_progress(),
        )
        await serving.until_empty(RECORDS, MINI_SERVICES)
        assert (await serving.pods(), await lab.list("apps/v1", "Deployment")) == ([], [])
        task, reports, bare = await lab.client.list(TASKS)
        assert (task.status.phase, task.status.exit_code, task.status.result) == ("ERRORED", 3, "half\n")
        assert (reports.status.phase, reports.status.percent_complete) == ("COMPLETED", 100)
        assert [result.name for result in reports.status.results] == ["fetched", "shm-1"]
        assert (bare.status.phase, bare.status.lacks_shell) == ("COMPLETED", True)

        deployed = await asyncio.gather(
            *(lab.moorage("function", "deploy", fn, "--min=1") for fn in (plain, charted))
        )
        assert [code for code, _, _ in deployed] == [0, 0]
        await serving.until_pods(2, ready=True)

        async def logged():
            return "] listening" in (await lab.moorage("function", "logs", "charted"))[1]

        await eventually(logged)
        assert servers(node)
        controller.stop(0)
        killed = await asyncio.gather(
            *(lab.moorage("function", "kill", fn, "--yes", "--json") for fn in (plain, charted))
        )
        assert [(code, len(json.loads(out)["affected"])) for code, out, _ in killed] == [(0, 1), (0, 1)]
        assert not servers(node)
        assert (await serving.pods(), await lab.list("apps/v1", "Deployment")) == ([], [])
