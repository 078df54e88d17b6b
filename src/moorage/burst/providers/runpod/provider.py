"""RunPod as a provider. It has no tags and no idempotency key, so a pod's name is its only mark."""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Collection, Sequence
from typing import Any

from moorage import clock
from moorage.burst.catalog import CPU, Price
from moorage.burst.provider import (
    Capabilities,
    CloudError,
    Doubts,
    Fault,
    Instance,
    Listing,
    Order,
    Provider,
    Setup,
    State,
)
from moorage.burst.providers.runpod import exits, market, request
from moorage.burst.providers.runpod.api import Api, Pods, RunPodError, RunPodPod, pod_path
from moorage.burst.providers.runpod.doubts import RunPodDoubts
from moorage.burst.providers.runpod.registries import Registries
from moorage.burst.providers.runpod.watch import Watch, Watches
from moorage.burst.workload import Workload
from moorage.errors import InputError

_STATES = {"RUNNING": State.RUNNING, "ERROR": State.FAILED, "EXITED": State.ENDED, "TERMINATED": State.GONE}
_MOST_PAGES = 1000
_MOST_TAIL = 5000


class RunPod(Provider):
    capabilities = Capabilities(
        logs=True, poll_seconds=10, create_seconds=60, volumes=True, mounts_whole_source=True
    )

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._settings = setup.read(request.RunPodSettings)
        key = setup.environ.get("RUNPOD_API_KEY", "").strip()
        if not key:
            raise InputError("RUNPOD_API_KEY is not set")
        self._api = Api(self._settings.url, key)
        self._registries = Registries(
            self._api, self.installation.prefix, key, self._settings.registry_idle_seconds
        )
        self._centres: Sequence[str] = market.DATA_CENTRES
        self._cpus: dict[str, market.Cpu] = {}
        self._registries_in_use: set[str] = set()
        self._watches = Watches(self._api)

    def regions(self, declared: Sequence[str]) -> list[str]:
        return market.expand(declared, self._centres)

    def objection(self, workload: Workload) -> str:
        return request.objection(workload, self._settings) or super().objection(workload)

    def pause_seconds(self) -> float:
        return self._api.limits.wait_seconds(clock.monotonic(), urgent=False)

    def quote(self, price: Price, region: str, workload: Workload, catalog: Sequence[Price]) -> float:
        if price.accelerator_type == CPU:
            return price.hourly_usd * request.vcpus(workload, self._cpus.get(price.accelerator_id))
        return super().quote(price, region, workload, catalog)

    async def prices(self, catalog: Sequence[Price]) -> Sequence[Price]:
        query = {"include": "AVAILABILITY", "product": "POD", "cloud": "SECURE"}
        gpus = (
            await self._api.call("GET", "/catalog/gpus", market.GpuListing, params=query, urgent=True)
        ).gpus
        if not self._cpus:
            self._cpus = {c.id: c for c in (await self._api.call("GET", "/catalog/cpus", market.Cpus)).cpus}
        self._centres = (
            sorted({stock.id for gpu in gpus for stock in gpu.data_centers or ()}) or self._centres
        )
        return list(market.live_prices(catalog, gpus, list(self._cpus.values())))

    async def create(self, order: Order) -> Instance:
        workload, deadline = order.workload, clock.monotonic() + order.seconds
        body = self._body(order)
        if workload.login:
            body["registry"] = await self._registries.ensure(workload.login)
        if (left := deadline - clock.monotonic()) <= 0:
            raise CloudError(Fault.UNAVAILABLE, "the registry credentials took too long")
        try:
            pod = await self._api.call("POST", "/pods", RunPodPod, body, seconds=left)
        except RunPodError as error:
            if error.fault is Fault.NO_CAPACITY and workload.min_cuda_version:
                # Hosts with an older driver may be free for other pods.
                raise CloudError(Fault.DENIED, str(error)) from None
            raise
        if not pod.id:
            raise CloudError(Fault.UNKNOWN, "POST /pods: the reply has no id")
        self._api.limits.note_create()
        return self._instance(self._watches.see(pod))

    def _body(self, order: Order) -> dict[str, Any]:
        return request.body_of(order.name, order.workload, order.offer, self._settings, self._cpus)

    async def instances(self, regions: Collection[str]) -> Listing:
        pods = await self._all_pods()
        self._registries_in_use = {
            pod.registry for pod in pods if pod.registry and pod.status != "TERMINATED"
        }
        ours = {pod.id: pod for pod in pods if self.installation.claim_of(pod.instance_name)}
        await self._watches.update(ours)
        watches = (self._watches.by_id.get(pod_id) for pod_id in ours)
        return Listing([self._instance(watch) for watch in watches if watch])

    async def _all_pods(self) -> list[RunPodPod]:
        pods, params = list[RunPodPod](), {"limit": "1000"}
        for _ in range(_MOST_PAGES):
            page = await self._api.call("GET", "/pods", Pods, params=params, urgent=True)
            pods += page.pods
            if not (page.pagination and page.pagination.has_next_page):
                return pods
            if page.pagination.next_cursor in (None, "", params.get("cursor")):
                break
            params["cursor"] = page.pagination.next_cursor or ""
        raise CloudError(Fault.UNKNOWN, "GET /pods: the pages do not end")

    def _instance(self, watch: Watch) -> Instance:
        pod, ports = watch.pod, watch.runtime.public_ports if watch.runtime else {}
        instance = Instance(
            pod.id,
            pod.instance_name,
            _STATES.get(pod.status, State.PENDING),
            pod.data_center_id or "",
            pod.cost or 0,
            self._endpoint(pod, ports),
            exit_code=watch.exit_code,
            public_ports=ports,
            may_have_run=pod.runs_to_completion,
        )
        if instance.state is State.GONE:
            return instance
        if watch.broken:
            return dataclasses.replace(instance, state=State.FAILED, exit_code=None, message=watch.broken)
        if watch.exit_code is not None:
            return dataclasses.replace(instance, state=State.ENDED)
        if pod.runs_to_completion and watch.awaits_last_logs:
            # A job has not ended until its logs have been asked how.
            return dataclasses.replace(
                instance, state=State.PENDING, may_have_started=True, message=watch.problem
            )
        if pod.status == "RUNNING" and not watch.started:
            looked_at = min(watch.runtime_at, watch.logs_at) if pod.runs_to_completion else watch.runtime_at
            instance = dataclasses.replace(instance, state=State.PENDING, pending_at=looked_at)
        return dataclasses.replace(instance, message=watch.problem if pod.runs_to_completion else "")

    def _endpoint(self, pod: RunPodPod, public_ports: dict[int, str]) -> str:
        number, _, protocol = (pod.ports or ("",))[0].partition("/")
        if protocol == "http":
            return self._settings.proxy_url.replace("{id}", pod.id).replace("{port}", number)
        return public_ports.get(int(number), "") if number.isdecimal() else ""

    async def get(self, instance_id: str, region: str) -> Instance | None:
        try:
            return self._instance(self._watches.see(await self._api.pod(instance_id), by_itself=True))
        except RunPodError as error:
            if not error.not_found:
                raise
        watch = self._watches.by_id.get(instance_id)
        if watch is None or not (watch.started or watch.exit_code is not None):
            return None
        return dataclasses.replace(self._instance(watch), state=State.GONE, message="")

    async def delete(self, instance_id: str, region: str) -> bool:
        known = bool(instance_id) and await self._api.delete(pod_path(instance_id), urgent=True)
        self._watches.forget(instance_id)
        return known

    async def logs(
        self, instance_id: str, *, tail: int | None, follow: bool, last: bool = False
    ) -> AsyncGenerator[bytes, None]:
        # The wrapper's own lines are among the last, so a plain read leaves the tail to the caller.
        count = min(tail, _MOST_TAIL) if follow and tail is not None else _MOST_TAIL
        try:
            async with contextlib.aclosing(self._api.log_lines(instance_id, count, urgent=last)) as lines:
                async for line in lines:
                    if line is None:
                        continue
                    if (shown := exits.without_mark(line)) is not None:
                        yield shown.encode(errors="replace") + b"\n"
                    if exits.is_exit(line):
                        return
        except RunPodError as error:
            watch = self._watches.by_id.get(instance_id)
            if error.fault is Fault.THROTTLED or watch is None or not watch.lines:
                raise
            # A lost pod takes its logs with it, so these are all that is left.
            for kept in list(watch.lines):
                yield kept

    def doubts(self) -> Doubts:
        return RunPodDoubts(self._api, self._watches)

    async def tidy(self) -> None:
        await self._registries.tidy(self._registries_in_use)

    async def close(self) -> None:
        await self._watches.close()
        await self._api.close()
