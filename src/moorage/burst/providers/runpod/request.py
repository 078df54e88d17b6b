"""The body that asks RunPod for a pod, and what RunPod cannot be asked for."""

import json
import math
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta

from moorage.api.v1alpha1.pools import Scope
from moorage.api.v1alpha1.routing import WITHOUT
from moorage.burst.providers import start_script
from moorage.burst.providers.runpod import exits, market
from moorage.burst.providers.runpod.api import JOB_SUFFIX
from moorage.burst.workload import Workload
from moorage.runtime.settings import Section

LARGEST_BODY = 102_400
_MOST_ENV = 50
# Room for what the offer adds to a body: its name, card, data centre and registry.
_OFFER_BYTES = 512
# A CPU pod's disk is capped by its size: 20 GB for the smallest, and 80 GB for 8 vCPUs.
_SMALLEST_CPU_DISK_GIB = 20
_LARGEST_CPU_DISK_GIB = 80
_DISK_GIB_PER_VCPU = 10
_VOLUME_PATH = "/mnt/moorage-volume"


class RunPodSettings(Section):
    url: str = "https://api.runpod.io/v2"
    proxy_url: str = "https://{id}-{port}.proxy.runpod.net"
    disk_gib: Annotated[int, Meta(ge=1)] = 50
    registry_idle_seconds: Annotated[float, Meta(ge=0)] = 300
    min_cuda_version: Annotated[str, Meta(pattern=r"^([0-9]{1,2}\.[0-9]{1,2})?$")] = ""


def objection(workload: Workload, settings: RunPodSettings) -> str:
    if not workload.command and workload.finite:
        return "it reports no exit code, so with this restartPolicy the pod needs spec.containers[0].command"
    if not workload.command and workload.working_dir:
        return "workingDir needs spec.containers[0].command"
    if problem := start_script.objection(workload) or _objection_to_claims(workload):
        return problem
    body = body_of("", workload, Scope(""), settings, {})
    if len(body["env"]) > _MOST_ENV:
        return f"it takes {_MOST_ENV} env variables, and the pod and its files need {len(body['env'])}"
    return start_script.too_large(workload, len(json.dumps(body)) + _OFFER_BYTES, LARGEST_BODY)


def _objection_to_claims(workload: Workload) -> str:
    claims = workload.claims
    if len({mount.storage.source for mount in claims if mount.storage}) > 1:
        names = " and ".join(dict.fromkeys(mount.claim for mount in claims))
        return f"it mounts one network volume, and the pool maps {names} to different ones"
    for mount in claims:
        if mount.read_only:
            return (
                f"it cannot mount the claim {mount.claim} read-only. "
                f'If the pod may write there, annotate it {WITHOUT}: "readOnly".'
            )
    if _links(workload) and not workload.command:
        return f"mounting a part of the claim {claims[0].claim} needs spec.containers[0].command"
    return ""


def _links(workload: Workload) -> dict[str, str]:
    """RunPod mounts a whole volume at one path, so anything else is a link into it."""
    claims = workload.claims
    if len(claims) == 1 and not claims[0].storage_path:
        return {}
    return {mount.path: f"{_VOLUME_PATH}/{mount.storage_path}" for mount in claims}


def vcpus(workload: Workload, cpu: market.Cpu | None) -> int:
    """The size of a pod without a GPU: a power of two."""
    for_memory = workload.ram_mib / 1024 / (cpu.ram_gb_per_vcpu if cpu else 2)
    for_disk = min(workload.disk_gib, _LARGEST_CPU_DISK_GIB) / _DISK_GIB_PER_VCPU
    return 1 << (math.ceil(max(2, workload.vcpus, for_memory, for_disk)) - 1).bit_length()


def body_of(
    name: str, workload: Workload, offer: Scope, settings: RunPodSettings, cpus: Mapping[str, market.Cpu]
) -> dict[str, Any]:
    links = _links(workload)
    files = start_script.file_variables(workload, links)
    usual_disk_gib = settings.disk_gib if workload.gpus else min(settings.disk_gib, _SMALLEST_CPU_DISK_GIB)
    body: dict[str, Any] = {
        "name": name + JOB_SUFFIX * workload.finite,
        "image": workload.image,
        "cloud": "SECURE",
        "env": {**workload.env, **files},
        "disk": workload.disk_gib or usual_disk_gib,
        # Left out, this would default to ports on a proxy that asks nobody for a password.
        "ports": [f"{port.number}/{port.protocol}" for port in workload.published],
    }
    if workload.gpus:
        body["gpu"] = _gpu(workload, offer, settings)
    else:
        cpu = cpus.get(offer.accelerator_id)
        body["cpu"] = {"id": offer.accelerator_id, "vcpuCount": vcpus(workload, cpu)}
    if workload.claims and (storage := workload.claims[0].storage):
        path = _VOLUME_PATH if links else workload.claims[0].path
        body["mounts"] = {"network": [{"volumeId": storage.source, "path": path}]}
    if offer.region:
        body["dataCenterIds"] = [offer.region]
    if workload.command:
        body["entrypoint"] = list(exits.entrypoint(name, workload, files))
    # As in Kubernetes, a command replaces the image's arguments too.
    if workload.command or workload.args:
        body["cmd"] = list(workload.args)
    return body


def _gpu(workload: Workload, offer: Scope, settings: RunPodSettings) -> dict[str, object]:
    least = {
        "minVcpuCountPerGpu": math.ceil(workload.vcpus / workload.gpus),
        "minRamPerGpu": math.ceil(workload.ram_mib / 1024 / workload.gpus),
        "minCudaVersion": workload.min_cuda_version or settings.min_cuda_version,
    }
    return {"id": offer.accelerator_id, "count": workload.gpus} | {k: v for k, v in least.items() if v}
