"""Manifests for tests, both pure and against a cluster."""

import msgspec

from moorage.api import hami
from moorage.api.k8s.nodes import SIMULATED
from moorage.sandbox.fleet import simulated_node


def node(
    name, cards=1, memory_mib=16000, model="NVIDIA A10", *, annotations=None, allocatable=None, **options
):
    """A simulated node whose cards are `GPU-<name>-<index>`."""
    spec = {key: options.pop(key) for key in ("taints", "unschedulable") if key in options}
    manifest = simulated_node(name, cards, model, memory_mib, **options)
    manifest["metadata"]["annotations"] |= annotations or {}
    manifest["status"]["allocatable"] |= allocatable or {}
    return manifest | {"spec": spec}


def stock_node(name, cards=1, **options):
    """A node with NVIDIA's stock plugin."""
    return node(name, 0, allocatable={hami.GPU: str(cards)}, **options)


def container(
    name="main", *, cards=None, mib=None, percent=None, cores=None, cpu=None, memory=None, extra=None, **more
):
    if cards is None and (mib, percent, cores) != (None, None, None):
        cards = 1
    asked = {hami.GPU: cards, hami.GPU_MEMORY: mib, hami.GPU_MEMORY_PERCENT: percent, hami.GPU_CORES: cores}
    asked |= {"cpu": cpu, "memory": memory, **(extra or {})}
    limits = {resource: str(value) for resource, value in asked.items() if value is not None}
    return {"name": name, "image": "example/image:1", "resources": {"limits": limits}, **more}


def sidecar(name="sidecar", **options):
    return container(name, restartPolicy="Always", **options)


def pod(name, *, namespace="default", labels=None, annotations=None, on=None, holding=None, **options):
    """Options that `container` takes describe its one container; all others are fields of the spec.

    `on` binds it to a node, and `holding` is then its allocation annotation.
    """
    keys = ("cards", "mib", "percent", "cores", "cpu", "memory", "extra", "ports")
    main = container(**{key: options.pop(key) for key in keys if key in options})
    notes = dict(annotations or {}) | ({hami.ALLOCATED: holding, hami.ASSIGNED_NODE: on} if holding else {})
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "labels": labels or {}, "annotations": notes},
        "spec": {
            "schedulerName": "moorage",
            "containers": [main],
            **({"nodeName": on} if on else {}),
            **options,
        },
    }


def slow_to_leave(manifest):
    """On a real kubelet this pod takes a while to stop, and its object stays after it has."""
    manifest["metadata"]["finalizers"] = ["example.com/keep"]
    manifest["spec"]["containers"][0]["lifecycle"] = {"preStop": {"exec": {"command": ["sleep", "12"]}}}
    return manifest


def real_node(name, cards=1, memory_mib=16000, *, agent="", changes=None, **options):
    """Not simulated: it has HAMi's plugin, or an agent in that state. `changes` apply to each card."""
    manifest = node(name, cards, memory_mib, **options)
    del manifest["metadata"]["labels"][SIMULATED]
    notes = manifest["metadata"]["annotations"]
    if cards:
        listed = hami.decode_registration(notes[hami.REGISTRATION])
        notes[hami.REGISTRATION] = hami.encode_registration(
            [msgspec.structs.replace(card, agent=agent, **(changes or {})) for card in listed]
        )
    return manifest


def quota(name="gpu", namespace="default", *, mib=None, cores=None, **spec):
    limits = {f"limits.{hami.GPU_MEMORY}": mib, f"limits.{hami.GPU_CORES}": cores}
    hard = {resource: str(value) for resource, value in limits.items() if value is not None}
    meta = {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": meta, "spec": {"hard": hard, **spec}}
