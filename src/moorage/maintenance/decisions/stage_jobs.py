"""The Job that runs one stage on one node, and the immutable ConfigMap that it mounts."""

import json
from importlib.metadata import version

import msgspec

from moorage.api import durations
from moorage.api.crd import Manifest
from moorage.api.k8s.nodes import Node
from moorage.api.meta import GROUP, SYSTEM_NAMESPACE, Kind, Object
from moorage.api.v1alpha1.rollouts import ROLLOUTS
from moorage.disruption.host_jobs import (
    HOST,
    INTERRUPT_LABEL,
    NODE_LABEL,
    STAGE_LABEL,
    HostJob,
    RunnerOptions,
    host_container,
    host_pod,
    label_value,
    payload,
    unique_name,
)
from moorage.disruption.runner_variables import ATTEMPT_VARIABLE, BOOT_VARIABLE, OF_THE_HOST, OWN_VARIABLE
from moorage.maintenance.decisions.node_state import STATE, TURN, Entry
from moorage.maintenance.decisions.packages import Package
from moorage.maintenance.decisions.rollout import Rollout

ROLLOUT_LABEL = f"{GROUP}/name"
PACKAGE_LABEL = f"{GROUP}/package"
RECORDED_LABEL = f"{GROUP}/state-recorded"
CONFIG_HASH = f"{GROUP}/config-hash"
"""An annotation. The package is an annotation too, where no length limit cuts it."""

_AGENT_VERSION = version("moorage")
_PACKAGE = "/skyhook-package"


class StageJob(HostJob):
    """The Job of a rollout."""


class PackageData(Object):
    """A ConfigMap, of which only the name matters: it is made from its content."""


STAGE_JOBS = Kind("batch/v1", "Job", "jobs", StageJob, namespaced=True)
PACKAGE_DATA = Kind("v1", "ConfigMap", "configmaps", PackageData, namespaced=True)


def job_name(rollout: Rollout, node: Node, entry: Entry) -> str:
    """Every run has a name of its own, so no Job's end can be taken for another's."""
    readable = f"{rollout.name}-{entry.name}-{entry.stage}-{node.key}"
    return unique_name(
        readable, rollout.stored.metadata.uid, node.metadata.uid, entry.key, entry.stage, entry.run
    )


def data_name(rollout: Rollout, package: str, config_hash: str) -> str:
    return f"{unique_name(f'{rollout.name}-{package}', rollout.stored.metadata.uid, package)}-{config_hash}"


def _metadata(rollout: Rollout, name: str) -> Manifest:
    owner = {"apiVersion": ROLLOUTS.api_version, "kind": ROLLOUTS.name, "name": rollout.name}
    owners = [owner | {"uid": rollout.stored.metadata.uid, "controller": True}]
    return {"name": name, "namespace": SYSTEM_NAMESPACE, "ownerReferences": owners}


def data_manifest(rollout: Rollout, package: Package) -> Manifest:
    meta = _metadata(rollout, data_name(rollout, package.name, package.config_hash))
    return {
        "metadata": meta | {"labels": {ROLLOUT_LABEL: rollout.name}},
        "immutable": True,
        "data": package.spec.config_map,
    }


def job_manifest(rollout: Rollout, node: Node, entry: Entry, order: int, agent: RunnerOptions) -> Manifest:
    """An interrupt needs nothing of its package, which may have left the spec since it began."""
    package = rollout.packages.get(entry.name)
    labels = {
        ROLLOUT_LABEL: rollout.name,
        PACKAGE_LABEL: label_value(f"{entry.name}-{entry.version}"),
        STAGE_LABEL: entry.stage.value,
        NODE_LABEL: label_value(node.key),
        f"{GROUP}/generation": str(rollout.generation),
    } | ({INTERRUPT_LABEL: "True"} if entry.attempt else {})
    notes = {NODE_LABEL: node.key, PACKAGE_LABEL: entry.name, CONFIG_HASH: entry.mounted}
    home = f"{agent.copy_dir_root}/{rollout.name}"
    revision = f"{rollout.stored.metadata.uid}-{rollout.generation}"
    copy_dir = f"{home}/{entry.name}-{entry.version}-{revision}"
    variables = {
        "SKYHOOK_RESOURCE_ID": f"{rollout.name}-{revision}_{entry.name}_{entry.version}",
        "SKYHOOK_ROOT_DIR": home,
        "SKYHOOK_LOG_DIR": f"{agent.log_dir_root}/{rollout.name}",
        "SKYHOOK_NODE_ORDER": str(order),
        "COPY_RESOLV": "false",
    } | ({ATTEMPT_VARIABLE: entry.attempt.id, BOOT_VARIABLE: entry.attempt.boot_id} if entry.attempt else {})
    override = package.spec.agent_image_override if package else None
    own_env = msgspec.to_builtins(package.spec.env) if package else ()
    if overridden := [variable["name"] for variable in own_env if variable["name"] in OF_THE_HOST]:
        variables[OWN_VARIABLE] = ",".join(overridden)

    def running(name: str, mode: str, *more: str) -> Manifest:
        env = [*own_env, *({"name": key, "value": value} for key, value in variables.items())]
        program = (
            {"image": override} if override else {"image": agent.image, "command": ["moorage", "run-stage"]}
        )
        return _container(name, package) | program | {"args": [mode, HOST, copy_dir, *more], "env": env}

    pod = _pod(rollout, node, package, agent)
    pod_notes = dict(notes)
    if entry.attempt:
        pod_notes[INTERRUPT_LABEL] = f"{entry.attempt.interrupt.type} {entry.attempt.id}"
        pod |= {
            "restartPolicy": "OnFailure",
            "initContainers": [running("interrupt", "interrupt", payload(entry.attempt.interrupt))],
        }
    else:
        assert package is not None and package.config_hash == entry.mounted
        checks = [running(mode, mode) for mode in (entry.stage.value, f"{entry.stage}-check")]
        pod["initContainers"] = [
            _unpacking(rollout, node, package, copy_dir, pod["volumes"], pod_notes),
            *checks,
        ]
    ignore_disruptions = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
    return {
        "metadata": _metadata(rollout, job_name(rollout, node, entry))
        | {"labels": labels, "annotations": notes},
        "spec": {
            "backoffLimit": agent.backoff_limit,
            "podReplacementPolicy": "Failed",
            # The API server allows a failure policy only with restartPolicy Never.
            **({} if entry.attempt else {"podFailurePolicy": ignore_disruptions}),
            "template": {"metadata": {"labels": labels, "annotations": pod_notes}, "spec": pod},
        },
    }


def _pod(rollout: Rollout, node: Node, package: Package | None, agent: RunnerOptions) -> Manifest:
    timeout = package.timeout_seconds if package else 0
    grace = package.spec.graceful_shutdown if package else None
    # A pod needs a main container. This one is not privileged, and does nothing.
    done = {"name": "done", "image": agent.image, "command": ["true"], **_resources(package)}
    return host_pod(node.key, agent) | {
        "tolerations": rollout.tolerations,
        "activeDeadlineSeconds": min(max(int(timeout), 1), 2**31 - 1) if timeout else None,
        "terminationGracePeriodSeconds": int(durations.seconds(grace)) if grace else None,
        "containers": [done],
    }


def _container(name: str, package: Package | None) -> Manifest:
    return host_container(name) | _resources(package)


def _resources(package: Package | None) -> Manifest:
    """None are stated unless the package states them, so that the namespace's LimitRange decides."""
    sizes = package.spec.resources if package else None
    if sizes is None:
        return {}
    requests = {"cpu": str(sizes.cpu_request), "memory": str(sizes.memory_request)}
    return {
        "resources": {
            "requests": requests,
            "limits": {"cpu": str(sizes.cpu_limit), "memory": str(sizes.memory_limit)},
        }
    }


def _unpacking(
    rollout: Rollout,
    node: Node,
    package: Package,
    copy_dir: str,
    volumes: list[Manifest],
    notes: dict[str, str],
) -> Manifest:
    """The container that copies the package to the host. Adds what it mounts to `volumes` and `notes`."""
    container: Manifest = _container("unpack", package) | {
        "image": package.image,
        "command": ["/bin/sh", "-c", f'mkdir -p "$1" && cp -a {_PACKAGE}/. "$1"', "unpack", HOST + copy_dir],
    }
    # One mount for each file, so that the image's own files in those folders stay.
    files = _node_metadata(rollout, node)
    notes |= {f"{GROUP}/{name}": text for name, text in files.items()}
    items = [
        {"path": name, "fieldRef": {"fieldPath": f"metadata.annotations['{GROUP}/{name}']"}} for name in files
    ]
    volumes.append({"name": "node-metadata", "downwardAPI": {"items": items}})
    if package.spec.config_map:
        volumes.append(
            {
                "name": "configmaps",
                "configMap": {"name": data_name(rollout, package.name, package.config_hash)},
            }
        )
    for volume, names in (("node-metadata", files), ("configmaps", package.spec.config_map)):
        container["volumeMounts"] += [
            {"name": volume, "mountPath": f"{_PACKAGE}/{volume}/{name}", "subPath": name}
            for name in sorted(names)
        ]
    return container


def _node_metadata(rollout: Rollout, node: Node) -> dict[str, str]:
    def described(package: Package) -> Manifest:
        fields = msgspec.to_builtins(package.spec)
        kept = {
            key: fields[key]
            for key in ("agentImageOverride", "interrupt", "configInterrupts")
            if key in fields
        }
        return {"name": package.name, "version": package.spec.version, "image": package.repository, **kept}

    notes = {
        key: text for key, text in node.metadata.annotations.items() if not key.startswith((STATE, TURN))
    }
    packages = {name: described(package) for name, package in rollout.packages.items()}
    return {
        "labels.json": json.dumps(node.metadata.labels),
        "annotations.json": json.dumps(notes),
        "packages.json": json.dumps({"agentVersion": _AGENT_VERSION, "packages": packages}),
    }
