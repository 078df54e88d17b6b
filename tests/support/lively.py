"""A sandbox in which every job has something to show, and cards are in all six states."""

import contextlib
import json
import subprocess
import sys
import time

import aiohttp
import msgspec

from moorage.api import hami
from moorage.api.meta import moment
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from tests.support.builders import node, pod
from tests.support.cluster import Cluster, eventually

DAY = 86400
H100, A100, L4 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB", "NVIDIA L4"
BLOCK, RACK = "example.com/block", "example.com/rack"
NAMESPACES = ("vision", "speech", "research", "serving")


class Sandbox:
    def __init__(self, cluster, folder, printed):
        self.cluster, self.printed = cluster, printed
        self.endpoints = json.loads((folder / "endpoints.json").read_text())

    async def get(self, process, path, token=""):
        headers = {"Authorization": f"Bearer {token or self.endpoints['token']}"}
        async with aiohttp.request("GET", self.endpoints[process] + path, headers=headers) as reply:
            return reply.status, await reply.text()

    async def until(self, holds):
        """Wait for a view of the dashboard of which `holds` is true."""

        async def check():
            return holds(json.loads((await self.get("controller", "/dashboard/view"))[1]))

        await eventually(check, 120)


@contextlib.asynccontextmanager
async def lively_sandbox(folder, *flags):
    command = [sys.executable, "-m", "moorage"]
    try:
        up = [*command, "up", "--empty", "--detach", "--dir", folder, *flags]
        printed = subprocess.run(up, check=True, stdout=subprocess.PIPE, text=True).stdout
        async with connect(Target(folder / "kubeconfig")) as client:
            sandbox = Sandbox(Cluster(None, client, folder), folder, printed)
            await _populate(sandbox)
            yield sandbox
    finally:
        subprocess.run([*command, "down", "--dir", folder], check=True)


def custom(kind, name, namespace="", **spec):
    meta = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": "moorage.dev/v1alpha1", "kind": kind, "metadata": meta, "spec": spec}


def with_a_failed_card(manifest, index):
    notes = manifest["metadata"]["annotations"]
    cards = list(hami.decode_registration(notes[hami.REGISTRATION]))
    cards[index] = msgspec.structs.replace(cards[index], health=False)
    notes[hami.REGISTRATION] = hami.encode_registration(cards)
    return manifest


def _pods(key, count, where, **options):
    """`where` is a pool, or a node."""
    namespace, name = key.split("/")
    selector = {"kubernetes.io/hostname" if "-" in where else "pool": where} if where else {}
    return [pod(f"{name}-{i}", namespace=namespace, nodeSelector=selector, **options) for i in range(count)]


def _place(pool, index):
    return {BLOCK: "east" if pool == "h100" else "west", RACK: f"{pool}-rack-{index // 2 + 1}"}


def _booking(name, team, model, count, start, end, **spec):
    times = {
        key: moment(time.time() + days * DAY).isoformat() for key, days in (("start", start), ("end", end))
    }
    return custom("Commitment", name, team=team, gpus={"model": model, "count": count}, **times, **spec)


def _rollout(name, pool, package, **spec):
    packages = {package: {"image": f"example/{package}", "version": "2.1.0", "interrupt": {"type": "reboot"}}}
    selector = {"matchLabels": {"pool": pool}}
    return custom(
        "NodeRollout",
        name,
        nodeSelectors=selector,
        interruptionBudget={"count": 1},
        packages=packages,
        **spec,
    )


def _function(name, port, least, mib):
    return custom(
        "Function",
        name,
        "serving",
        image=f"example/{name}:3",
        inference={"port": port},
        resources={hami.GPU: 1, hami.GPU_MEMORY: mib},
        scale={"min": least, "max": 10, "gpu": "L4"},
    )


async def _populate(sandbox):
    cluster = sandbox.cluster
    nodes = [
        node(f"{pool}-{i + 1}", 8, mib, model, labels={"pool": pool, **_place(pool, i)})
        for pool, count, mib, model in (
            ("h100", 4, 81920, H100),
            ("a100", 3, 40960, A100),
            ("l4", 2, 23034, L4),
        )
        for i in range(count)
    ]
    with_a_failed_card(nodes[2], 5)
    for namespace in NAMESPACES:
        await cluster.namespace(namespace)
    await cluster.create(*nodes, *(custom("Team", name, namespaces=[name]) for name in NAMESPACES))

    async def open_for_pods():
        accounts = {item["metadata"]["namespace"] for item in await cluster.list("v1", "ServiceAccount")}
        listed = await cluster.list("v1", "Node", labelSelector="pool")
        return accounts >= set(NAMESPACES) and not any(item["spec"].get("taints") for item in listed)

    await eventually(open_for_pods)
    slow = {
        "annotations": {"moorage.dev/simulate-shutdown-seconds": "3600"},
        "terminationGracePeriodSeconds": 3600,
    }
    await cluster.create_many(
        [
            *_pods("research/pretrain", 1, "h100-4", cards=8),
            *_pods("research/ablation", 2, "h100-3", cards=2),
            *_pods("speech/asr", 2, "a100-1", cards=3),
            *_pods("speech/tts", 1, "a100-2", cards=2, **slow),
            *_pods("serving/embed", 7, "l4-1", percent=50),
        ]
    )
    await cluster.bound_count(13)
    # Shares that came first could be spread over the cards that are needed whole.
    await cluster.create_many(_pods("research/notebook", 7, "a100-1", mib=10240))
    await cluster.bound_count(20)
    launch = _booking("vision-launch", "vision", "H100", 16, 0, 3.5, lend=True)
    launch["spec"]["gpus"]["perNode"] = 8
    await cluster.create(launch, _booking("speech-eval", "speech", "L4", 6, 1.6, 5))
    await sandbox.until(lambda view: view["cards"][1] == 1600)
    await cluster.create(
        *_pods("vision/train", 1, "h100-1", cards=8), *_pods("vision/tune", 1, "h100-2", cards=2)
    )
    await cluster.bound_count(22)
    nightly = [{"start": moment(time.time() + DAY / 2).strftime("%H:00"), "duration": "4h"}]
    await cluster.create(
        *_pods("research/sweep", 3, "h100-2", cards=1, labels={"moorage.dev/preemptible": "true"}),
        *_pods("research/distil", 2, "", mib=120000, labels={"moorage.dev/burst": "cloud"}, cards=2),
        *_pods("speech/finetune", 1, "h100", cards=8),
        _function("upscale", 18771, 4, 11500),
        _function("transcribe", 18772, 2, 23000),
        _rollout("gpu-driver", "a100", "driver"),
        _rollout("kernel-patch", "l4", "kernel", maintenanceWindows=nightly),
    )

    def everything_shows(view):
        boards = view["boards"]
        return (
            all(view["cards"])
            and [row["state"] for row in boards["functions"]["rows"]] == ["Active"] * 2
            and boards["rentals"]["total"] == 2
            and boards["pools"]["rows"][0]["hourlyUsd"]
            == sum(r["hourlyUsd"] for r in boards["rentals"]["rows"])
            and boards["timeline"]["total"] == 4
        )

    await sandbox.until(everything_shows)


async def add_quotas_racks_and_trouble(sandbox):
    """A quota tree, a Topology, a refused edit of a booking, and a pod over the cloud's budget."""
    cluster = sandbox.cluster
    await cluster.create(
        custom("Team", "products", quota={"gpus": 44}),
        custom("Topology", "default", levels=[{"nodeLabel": BLOCK}, {"nodeLabel": RACK}]),
        *_pods("research/giant", 1, "", mib=120000, labels={"moorage.dev/burst": "cloud"}, cards=8),
    )
    for team, gpus in (("research", 24), ("vision", 24), ("speech", 16), ("serving", 4)):
        parent = {} if team == "research" else {"parent": "products"}
        await cluster.patch(custom("Team", team), {"spec": {"quota": {"gpus": gpus}, **parent}})
    await cluster.patch(custom("Commitment", "speech-eval"), {"spec": {"gpus": {"count": 60}}})

    def all_of_it_shows(view):
        boards = view["boards"]
        return (
            view["racks"]["page"]["total"]
            and boards["faults"]["total"]
            and boards["pools"]["rows"][0]["state"] == "1 pod over budget"
            and any(row.get("warning") for row in boards["timeline"]["rows"])
        )

    await sandbox.until(all_of_it_shows)
