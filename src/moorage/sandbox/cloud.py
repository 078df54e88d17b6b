"""A simulated RunPod, on loopback. Nothing runs and nothing is billed.

A container is played from the words of its command: `echo` gives its output, `sleep` its duration and `exit`
its code. As at RunPod, one that exits is restarted. `/simulated/record` tells what was rented and when,
`/simulated/faults` makes calls fail, `/simulated/readings` switches between readings of RunPod's behaviour,
and `/simulated/interrupt/ID` takes an instance away. Under `/spot` is a second account, at lower prices.

Run as `python -m moorage.sandbox.cloud PORT STATE_FILE`, with the key in RUNPOD_API_KEY.
"""

import asyncio
import contextlib
import hmac
import math
import os
import random
import secrets
import sys
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web

from moorage import clock
from moorage.sandbox import cloud_model as model
from moorage.sandbox.cloud_model import CloudAccount, Readings, Rental, stamp
from moorage.sandbox.control_plane import write_private
from moorage.sandbox.echo import echo

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_MOST_REMEMBERED = 20_000
_LARGEST_BODY = 102_400
_DISK_GB_PER_VCPU, _LARGEST_CPU_DISK_GB = 10, 80
_SPOT_SHARE = 0.4
_SHORTAGE = "There are no longer any instances available with the requested specifications."
_UNKNOWN_SHORTAGE = "We could not place your pod right now."


class Faults(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """Each rate is a chance per call."""

    seed: int = 0
    lost_reply: float = 0
    error_before: float = 0
    error_after: float = 0
    throttle: float = 0
    slow_listing: float = 0
    slow_seconds: float = 1
    hide_seconds: float = 0
    """How long a new pod stays out of listings, gets and deletes."""


def problem(status: int, detail: str, **headers: str) -> web.Response:
    body = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    return web.json_response(body, status=status, content_type="application/problem+json", headers=headers)


class SimulatedCloud:
    def __init__(self, key: str, store: Path | None = None) -> None:
        self.key, self.url, self._store = key, "", store
        self.account = (
            msgspec.json.decode(store.read_bytes(), type=CloudAccount)
            if store and store.exists()
            else CloudAccount()
        )
        self.faults, self._dice = Faults(), random.Random(0)
        self.calls: deque[tuple[float, str, str]] = deque(maxlen=_MOST_REMEMBERED)
        self.page_size, self.calls_per_minute, self.start_seconds = 1000, 6000, 1.0
        self.log_poll_seconds, self.stream_seconds = 0.1, 100.0
        self.spot: SimulatedCloud | None = None
        self.sold_out: set[tuple[str, str]] = set()
        """Pairs of GPU id and data centre. The catalog does not show it, as a real one lags too."""
        self.prices = {gpu.id: gpu.hourly_usd for gpu in model.GPUS}
        self.app = web.Application(middlewares=[self._gate])
        self.app.add_routes(
            [
                web.get("/v2/pods", self._list),
                web.post("/v2/pods", self._create),
                web.get("/v2/pods/{id}", self._get),
                web.delete("/v2/pods/{id}", self._delete),
                web.get("/v2/pods/{id}/logs", self._logs),
                web.post("/v2/pods/{id}/action", self._act),
                web.get("/v2/registries", self._list_registries),
                web.post("/v2/registries", self._create_registry),
                web.delete("/v2/registries/{id}", self._delete_registry),
                web.get("/v2/catalog/{kind:gpus|cpus}", self._catalog),
                web.get("/simulated/record", self._record),
                web.put("/simulated/faults", self._put_faults),
                web.put("/simulated/readings", self._put_readings),
                web.post("/simulated/interrupt/{id}", self._interrupt),
                web.get("/healthz", self._health),
                web.route("*", "/proxy/{id}/{port}{path:.*}", self._proxy),
            ]
        )

    @property
    def live(self) -> list[Rental]:
        return [rental for rental in self.account.rentals.values() if rental.deleted_at is None]

    @property
    def readings(self) -> Readings:
        return self.account.readings

    def add_spot_market(self) -> None:
        store = self._store and self._store.with_stem(f"{self._store.stem}-spot")
        self.spot = SimulatedCloud(self.key, store)
        self.spot.prices = {card: round(usd * _SPOT_SHARE, 3) for card, usd in self.prices.items()}
        self.app.add_subapp("/spot", self.spot.app)

    def interrupt(self, pod_id: str) -> bool:
        """As when a spot machine is reclaimed: it goes without warning, and its logs with it."""
        rental = self._visible(pod_id)
        if rental is None:
            return self.spot is not None and self.spot.interrupt(pod_id)
        rental.deleted_at = clock.now()
        self._save()
        return True

    def _save(self) -> None:
        if self._store:
            write_private(self._store, msgspec.json.encode(self.account))

    def set_faults(self, faults: Faults) -> None:
        self.faults, self._dice = faults, random.Random(faults.seed)

    def rent(self, body: dict[str, Any]) -> Rental:
        now, gpu = clock.now(), body.get("gpu")
        cost = (
            self.prices[gpu["id"]] * gpu.get("count", 1) if gpu else model.VCPU_USD * body["cpu"]["vcpuCount"]
        )
        rental = Rental(
            secrets.token_hex(7), body, self._centres(body)[0], round(cost, 6), now, now + self.start_seconds
        )
        rental.visible_at, rental.run = now + self.faults.hide_seconds, model.play(body)
        self.account.rentals[rental.id] = rental
        for old in [r.id for r in self.account.rentals.values() if r.deleted_at][:-_MOST_REMEMBERED]:
            del self.account.rentals[old]
        return rental

    @contextlib.asynccontextmanager
    async def serving(self, port: int = 0) -> AsyncIterator[web.AppRunner]:
        runner = web.AppRunner(self.app, access_log=None, shutdown_timeout=0.05)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", port).start()
            self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            yield runner
        finally:
            await runner.cleanup()

    @web.middleware
    async def _gate(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        path = request.path.removeprefix("/spot")
        if request.match_info.apps[-1] is not self.app or path.startswith(("/healthz", "/proxy/")):
            return await handler(request)
        if not hmac.compare_digest(
            request.headers.get("Authorization", "").encode(errors="replace"), f"Bearer {self.key}".encode()
        ):
            return problem(401, "the API key is missing or wrong")
        if not path.startswith("/v2/"):
            return await handler(request)
        now, faults, roll, quota = clock.now(), self.faults, self._dice.random, self.calls_per_minute
        self.calls.append((now, request.method, path))
        policy = f'"minute";q={quota};w=60, "hour";q={quota * 50};w=3600'
        policy += f', "day";q={quota * 50_000 // 60};w=86400'
        excess = self.calls[-quota - 1][0] + 60 - now if len(self.calls) > quota else 0
        if excess > 0 or roll() < faults.throttle:
            return problem(429, "too many requests", **{"Retry-After": str(max(math.ceil(excess), 1))})
        if roll() < faults.error_before:
            return problem(503, "simulated outage")
        response = await handler(request)
        if request.method != "GET":
            self._save()
        if response.prepared:
            return response
        if path == "/v2/pods" and request.method == "GET" and roll() < faults.slow_listing:
            await asyncio.sleep(faults.slow_seconds)
        if roll() < faults.lost_reply and request.transport:
            request.transport.abort()
        response.headers["RateLimit-Policy"] = policy
        return problem(500, "simulated failure") if roll() < faults.error_after else response

    def _visible(self, pod_id: str) -> Rental | None:
        rental = self.account.rentals.get(pod_id)
        return rental if rental and rental.deleted_at is None and rental.visible_at <= clock.now() else None

    def _centres(self, body: dict[str, Any]) -> list[str]:
        card = body.get("gpu", {}).get("id", "")
        wanted = body.get("dataCenterIds") or model.CENTRES
        return [
            centre for centre in wanted if centre in model.CENTRES and (card, centre) not in self.sold_out
        ]

    async def _list(self, request: web.Request) -> web.Response:
        after, limit = request.query.get("cursor", "").removeprefix("+/="), request.query.get("limit", "")
        size = min(int(limit) if limit.isdecimal() else 100, self.page_size) or 1
        rest = sorted((r for r in self.live if r.id > after and self._visible(r.id)), key=lambda r: r.id)
        more = len(rest) > size
        pagination = {"hasNextPage": more, "nextCursor": f"+/={rest[size - 1].id}" if more else None}
        return web.json_response(
            {
                "pods": [r.shown(clock.now(), self.readings, listed=True) for r in rest[:size]],
                "pagination": pagination,
            }
        )

    async def _create(self, request: web.Request) -> web.Response:
        if len(await request.read()) > _LARGEST_BODY:
            return problem(413, "the request body is too large")
        try:
            body = msgspec.to_builtins(msgspec.json.decode(await request.read(), type=model.CreatePod))
        except msgspec.DecodeError as error:
            return problem(422, str(error))
        if ("gpu" in body) == ("cpu" in body):
            return problem(400, "give exactly one of gpu and cpu")
        if "gpu" in body and body["gpu"]["id"] not in self.prices:
            return problem(400, "unknown gpu type")
        if body.get("registry") and body["registry"] not in self.account.registries:
            return problem(400, "the registry does not exist")
        if "cpu" in body and self.readings.cpu_disk_cap:
            most = min(body["cpu"]["vcpuCount"] * _DISK_GB_PER_VCPU, _LARGEST_CPU_DISK_GB)
            if body.get("disk", 0) > most:
                return problem(400, f"Container Disk must be less than or equal to {most}")
        cuda = tuple(map(int, body.get("gpu", {}).get("minCudaVersion", "0.0").split(".")))
        if cuda > model.CUDA_VERSION or not self._centres(body):
            return problem(400, _UNKNOWN_SHORTAGE if self.readings.unknown_shortage_text else _SHORTAGE)
        return web.json_response(self.rent(body).shown(clock.now(), self.readings), status=201)

    async def _get(self, request: web.Request) -> web.Response:
        rental = self._visible(request.match_info["id"])
        return (
            web.json_response(rental.shown(clock.now(), self.readings))
            if rental
            else problem(404, "no such pod")
        )

    async def _delete(self, request: web.Request) -> web.Response:
        if (rental := self._visible(request.match_info["id"])) is None:
            return problem(404, "no such pod")
        rental.deleted_at = clock.now()
        return web.Response(status=204)

    async def _act(self, request: web.Request) -> web.Response:
        if (rental := self._visible(request.match_info["id"])) is None:
            return problem(404, "no such pod")
        if await request.json() != {"action": "restart"}:
            return problem(422, "only the action restart is simulated")
        rental.restarts.append((clock.now(), self.readings.restart_wipes_disk))
        return web.json_response(rental.shown(clock.now(), self.readings))

    async def _logs(self, request: web.Request) -> web.StreamResponse:
        if (rental := self._visible(request.match_info["id"])) is None:
            return problem(404, "no such pod")
        stream, tail = (
            web.StreamResponse(headers={"Content-Type": "text/event-stream"}),
            request.query.get("tail", ""),
        )
        sent = max(len(rental.output(clock.now())) - (int(tail) if tail.isdecimal() else 100), 0)
        cut_at = clock.now() + self.stream_seconds if self.readings.log_streams_cut else math.inf
        with contextlib.suppress(ConnectionError):
            await stream.prepare(request)
            while rental.deleted_at is None and request.transport and clock.now() < cut_at:
                for line in rental.output(now := clock.now())[sent:]:
                    event = msgspec.json.encode({"source": "container", "line": line, "ts": stamp(now)})
                    await stream.write(b"id: %s\ndata: %s\n\n" % (stamp(now).encode(), event))
                    sent += 1
                await asyncio.sleep(self.log_poll_seconds)
        return stream

    async def _list_registries(self, _: web.Request) -> web.Response:
        entries = self.account.registries.items()
        return web.json_response({"registries": [{"id": key, "name": entry.name} for key, entry in entries]})

    async def _create_registry(self, request: web.Request) -> web.Response:
        try:
            entry = msgspec.json.decode(await request.read(), type=model.Registry)
        except msgspec.DecodeError as error:
            return problem(422, str(error))
        self.account.registries[key := secrets.token_hex(8)] = entry
        return web.json_response({"id": key, "name": entry.name}, status=201)

    async def _delete_registry(self, request: web.Request) -> web.Response:
        key = request.match_info["id"]
        if any(rental.body.get("registry") == key for rental in self.live):
            return problem(400, "a pod uses this registry")
        return (
            web.Response(status=204)
            if self.account.registries.pop(key, None)
            else problem(404, "no such registry")
        )

    async def _catalog(self, request: web.Request) -> web.Response:
        if request.match_info["kind"] == "cpus":
            return web.json_response({"cpus": [model.CPU]})
        return web.json_response({"gpus": [gpu.shown(self.prices[gpu.id]) for gpu in model.GPUS]})

    async def _record(self, _: web.Request) -> web.Response:
        return web.json_response([rental.recorded() for rental in self.account.rentals.values()])

    async def _put_faults(self, request: web.Request) -> web.Response:
        try:
            self.set_faults(msgspec.json.decode(await request.read(), type=Faults))
        except msgspec.DecodeError as error:
            return problem(422, str(error))
        return web.Response(status=204)

    async def _put_readings(self, request: web.Request) -> web.Response:
        try:
            self.account.readings = msgspec.json.decode(await request.read(), type=Readings)
        except msgspec.DecodeError as error:
            return problem(422, str(error))
        self._save()
        return web.Response(status=204)

    async def _interrupt(self, request: web.Request) -> web.Response:
        is_known = self.interrupt(request.match_info["id"])
        return web.Response(status=204) if is_known else problem(404, "no such pod")

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="simulated\n")

    async def _proxy(self, request: web.Request) -> web.StreamResponse:
        """A published port answers as an echo server, for as long as its pod is rented."""
        rental = self._visible(request.match_info["id"])
        if rental is None or f"{request.match_info['port']}/http" not in rental.body.get("ports", ()):
            return problem(404, "no such port")
        answer = asyncio.create_task(echo(request))
        try:
            while self._visible(request.match_info["id"]):
                if (await asyncio.wait([answer], timeout=0.2))[0]:
                    return answer.result()
        finally:
            answer.cancel()
        return problem(502, "the pod has gone")


async def _main(port: int, store: Path) -> None:
    cloud = SimulatedCloud(os.environ["RUNPOD_API_KEY"], store)
    cloud.add_spot_market()
    async with cloud.serving(port):
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_main(int(sys.argv[1]), Path(sys.argv[2])))
