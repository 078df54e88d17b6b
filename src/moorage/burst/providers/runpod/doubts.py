"""The things about RunPod that its documents leave open, as `moorage burst check` asks them."""

import asyncio
import contextlib
from collections.abc import Mapping

from moorage import clock
from moorage.burst.provider import CloudError, Doubts, Instance, Order, State
from moorage.burst.providers.runpod import exits
from moorage.burst.providers.runpod.api import Api, RunPodPod, pod_path
from moorage.burst.providers.runpod.watch import Watches
from moorage.burst.workload import Port

_LARGE_DISK_GIB = 50
_RESTART_SECONDS = 50
"""Less than the minute after which the job's shell repeats its exit mark by itself."""
_DISK = "A 2-vCPU pod may have a 50 GB disk"
_RESTART = "A restart keeps the disk"


def _yes(holds: object) -> str:
    return "yes" if holds else "no"


class RunPodDoubts(Doubts):
    ports = (Port(22, "tcp"),)

    def __init__(self, api: Api, watches: Watches) -> None:
        self._api, self._watches = api, watches

    async def before(self, order: Order) -> Mapping[str, str]:
        if order.workload.gpus:
            return {_DISK: "not tested: the check rented a GPU"}
        cpu = {"id": order.offer.accelerator_id, "vcpuCount": 2}
        body = {"name": order.name, "image": order.workload.image, "cpu": cpu, "disk": _LARGE_DISK_GIB}
        try:
            pod = await self._api.call("POST", "/pods", RunPodPod, body | {"ports": []})
        except CloudError as error:
            if error.unsettled:
                raise
            return {_DISK: f"no: {error}"}
        await self._api.delete(pod_path(pod.id), urgent=True)
        return {_DISK: "yes"}

    async def during(self, instance: Instance) -> Mapping[str, str]:
        watch = self._watches.by_id[instance.id]
        alone = await self._api.pod(instance.id)
        if alone.status == "RUNNING" and not (watch.started or (alone.runtime and alone.runtime.uptime)):
            return {"A pod is RUNNING before its container starts": "yes"}
        if instance.state is not State.RUNNING:
            return {}
        ports = alone.runtime.public_ports if alone.runtime else {}
        public = ports.get(22, "").rpartition(":")[2]
        return {
            "The listing has `runtime`": _yes(self._watches.listing_has_runtime),
            "A get has `runtime`": _yes(alone.runtime),
            "TCP port 22 is mapped to": f"port {public}" if public else "nothing",
        }

    async def after(self, instance: Instance) -> Mapping[str, str]:
        streams = self._watches.by_id[instance.id].streams
        quotas = self._api.limits.quotas.items()
        return {
            "Log streams that were opened to follow the job": str(streams),
            "Rate limits": ", ".join(f"{quota} in {window} s" for window, quota in quotas),
            _RESTART: await self._restart(instance),
        }

    async def _restart(self, instance: Instance) -> str:
        """The job's shell starts the command again only if its note has gone."""
        deadline = asyncio.get_running_loop().time() + _RESTART_SECONDS
        async with contextlib.aclosing(self._api.log_lines(instance.id, 0)) as lines:
            await anext(lines)
            began = clock.monotonic()
            async with self._api.open("POST", f"{pod_path(instance.id)}/action", {"action": "restart"}):
                pass
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    async for line in lines:
                        if line and exits.start_id(instance.name, line) is not None:
                            return "no"
                        if line and exits.is_exit(line):
                            return "yes"
        return f"not known: nothing was logged in the {clock.monotonic() - began:.0f} s after a restart"
