"""What the simulated cloud sells and remembers, in RunPod's wire format."""

import contextlib
import math
import re
import shlex
import zlib
from datetime import UTC, datetime
from typing import Annotated, Any, NamedTuple

import msgspec

CENTRES = ("US-KS-2", "US-TX-3", "EU-RO-1", "EU-SE-1", "AP-JP-1")
VCPU_USD = 0.04
CPU: dict[str, Any] = {
    "id": "cpu5c",
    "name": "Compute-Optimized",
    "group": "Gen 5",
    "vcpu": {"min": 2, "max": 32},
}
CPU |= {"ramGbPerVcpu": 2, "price": {"securePerVcpu": VCPU_USD, "serverlessPerVcpu": VCPU_USD}}
_JOB_SECONDS = 2
_RESTART_SECONDS = 2
_WRAPPER_WORDS = 5
_FIRST_PUBLIC_PORT = 20_000
CUDA_VERSION = (12, 8)
"""What every simulated host's driver supports."""


class Readings(msgspec.Struct, rename="camel", forbid_unknown_fields=True, frozen=True):
    """Where it is in doubt what RunPod does, each switch picks the harder reading."""

    listing_without_runtime: bool = False
    running_while_pulling: bool = False
    cpu_disk_cap: bool = False
    unknown_shortage_text: bool = False
    restart_wipes_disk: bool = False
    log_streams_cut: bool = False


AS_DOCUMENTED = Readings()


class SimulatedGpu(NamedTuple):
    id: str
    memory_gb: int
    hourly_usd: float

    def shown(self, hourly_usd: float) -> dict[str, Any]:
        return {
            "id": self.id,
            "name": self.id.removeprefix("NVIDIA "),
            "pool": None,
            "manufacturer": "NVIDIA",
            "memory": self.memory_gb,
            "secure": True,
            "community": False,
            "price": {"secure": hourly_usd, "community": 0},
            "maxCount": {"secure": 8, "community": 0},
            "availability": "HIGH",
            "dataCenters": [{"id": centre, "name": centre, "availability": "HIGH"} for centre in CENTRES],
        }


GPUS = (
    SimulatedGpu("NVIDIA L4", 24, 0.49),
    SimulatedGpu("NVIDIA A40", 48, 0.49),
    SimulatedGpu("NVIDIA GeForce RTX 4090", 24, 0.74),
    SimulatedGpu("NVIDIA L40S", 48, 1.09),
    SimulatedGpu("NVIDIA A100-SXM4-80GB", 80, 1.59),
    SimulatedGpu("NVIDIA H100 80GB HBM3", 80, 3.49),
    SimulatedGpu("NVIDIA H100 PCIe", 80, 2.89),
    SimulatedGpu("NVIDIA H200", 141, 4.59),
)


class _Request(msgspec.Struct, rename="camel", forbid_unknown_fields=True, omit_defaults=True):
    pass


class _GpuWish(_Request):
    id: str
    count: int
    min_ram_per_gpu: int = 0
    min_vcpu_count_per_gpu: int = 0
    min_cuda_version: Annotated[str, msgspec.Meta(pattern=r"^\d{1,3}\.\d{1,3}$")] | None = None


class _CpuWish(_Request):
    id: str
    vcpu_count: int


class _NetworkMount(_Request):
    volume_id: str
    path: str


class _Mounts(_Request):
    network: Annotated[list[_NetworkMount], msgspec.Meta(max_length=1)]


class CreatePod(_Request):
    name: str
    image: str
    gpu: _GpuWish | None = None
    cpu: _CpuWish | None = None
    cloud: str | None = None
    data_center_ids: list[str] | None = None
    disk: int | None = None
    env: dict[str, str] | None = None
    ports: list[str] | None = None
    registry: str | None = None
    mounts: _Mounts | None = None
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None


class Registry(_Request):
    name: str
    username: str
    password: str


class ScriptedRun(msgspec.Struct):
    """What a container does: it prints `lines`, and after `seconds`, if ever, `last_lines`."""

    lines: list[str] = []
    seconds: float | None = None
    last_lines: list[str] = []
    mark: str = ""
    """That of a shell around the command which says when it starts."""
    stays: bool = False
    """Whether the container lives on after the command. Otherwise it exits, and is restarted."""


def play(body: dict[str, Any]) -> ScriptedRun:
    words = [*body.get("entrypoint", ()), *body.get("cmd", ())]
    mark = words[3] if len(words) > _WRAPPER_WORDS and words[3].startswith("moorage-exit-") else ""
    text = " ".join(words[_WRAPPER_WORDS:] if mark else words)
    run = ScriptedRun([f"simulated: {body['image']} does not really run"])
    if mark:
        run.mark = mark if '"$0 start' in words[2] else ""
        run.stays = "while :" in words[2]
    for said in re.findall(r"\becho ([^;&|\n]*)", text):
        with contextlib.suppress(ValueError):
            run.lines.append(" ".join(shlex.split(said)))
    if mark and not re.search(r"\bsleep inf", text):
        sleeps, code = re.findall(r"\bsleep ([0-9]{1,9})\b", text), re.search(r"\bexit ([0-9]{1,3})\b", text)
        run.seconds = sum(map(int, sleeps)) if sleeps else _JOB_SECONDS
        run.last_lines = [f"{mark} {code[1] if code else int(text == 'false')}"]
    return run


class Rental(msgspec.Struct):
    id: str
    body: dict[str, Any]
    centre: str
    hourly_usd: float
    created_at: float
    starts_at: float | None
    visible_at: float = 0
    deleted_at: float | None = None
    run: ScriptedRun = msgspec.field(default_factory=ScriptedRun)
    status: str = ""
    """Stages a state, in place of the one that follows from the clock."""
    restarts: list[tuple[float, bool]] = []
    """When the container was restarted on request, and whether that wiped its disk."""

    def output(self, now: float) -> list[str]:
        if self.starts_at is None or now < self.starts_at:
            return []
        run, lines = self.run, []
        boots = [(self.starts_at, True), *self.restarts]
        ends = [*(at for at, _ in self.restarts), now]
        noted: list[str] = []
        for number, ((began, is_fresh), end) in enumerate(zip(boots, ends, strict=True)):
            if run.mark and not is_fresh:
                lines += noted
                continue
            lines += [f"{run.mark} start {number}"] if run.mark else []
            is_over = run.seconds is not None and end >= began + run.seconds
            lines += run.lines + run.last_lines * is_over
            noted = run.last_lines if is_over else [f"{run.mark} 137"]
        return lines

    def runs(self, now: float, readings: Readings) -> int:
        """How often its command has been started."""
        end = self.deleted_at or now
        if self.starts_at is None or end < self.starts_at:
            return 0
        runs = 1 + sum(is_wiped for _, is_wiped in self.restarts)
        if readings.restart_wipes_disk and self.run.seconds is not None and not self.run.stays:
            runs += int((end - self.starts_at) / (self.run.seconds + _RESTART_SECONDS))
        return runs

    def public_port(self, private: int) -> int:
        return _FIRST_PUBLIC_PORT + zlib.crc32(f"{self.id}:{private}".encode()) % 40_000

    def shown(
        self, now: float, readings: Readings = AS_DOCUMENTED, *, listed: bool = False
    ) -> dict[str, Any]:
        body, age = self.body, -1 if self.starts_at is None else now - self.starts_at
        if self.restarts:
            age = now - self.restarts[-1][0]
        if self.run.seconds is not None and age >= self.run.seconds and not self.run.stays:
            age = (age - self.run.seconds) % _RESTART_SECONDS
        status = self.status or ("RUNNING" if age >= 0 or readings.running_while_pulling else "PROVISIONING")
        numbers = [int(port[:-4]) for port in body.get("ports", ()) if re.fullmatch(r"[0-9]+/tcp", port)]
        ports = [
            {"private": n, "public": self.public_port(n), "type": "tcp", "ip": "192.0.2.1"} for n in numbers
        ]
        runtime = {"uptime": math.ceil(age), "ports": ports} if age >= 0 else {"uptime": 0, "ports": []}
        has_runtime = status == "RUNNING" and not (listed and readings.listing_without_runtime)
        gpu, cpu = body.get("gpu"), body.get("cpu", {})
        size = {"gpu": {"id": gpu["id"], "count": gpu["count"]}} if gpu else {"cpu": cpu | {"memory": 4}}
        return size | {
            "id": self.id,
            "name": body["name"],
            "status": status,
            "actions": ["terminate"],
            "image": body["image"],
            "args": "",
            "disk": body.get("disk", 50),
            "mounts": body.get("mounts", {}),
            "ports": body.get("ports", ["8888/http", "22/tcp"]),
            "env": body.get("env", {}),
            "registry": body.get("registry"),
            "cloud": "SECURE",
            "dataCenterId": self.centre if age >= 0 else None,
            "template": None,
            "cost": self.hourly_usd,
            "locked": False,
            "globalNetworking": {"enabled": False},
            "runtime": runtime if has_runtime else None,
            "createdAt": stamp(self.created_at),
            "startedAt": stamp(self.starts_at) if self.starts_at and age >= 0 else None,
        }

    def recorded(self) -> dict[str, Any]:
        times = {"createdAt": self.created_at, "deletedAt": self.deleted_at}
        return {"id": self.id, "name": self.body["name"], "hourlyUSD": self.hourly_usd, **times}


class CloudAccount(msgspec.Struct):
    rentals: dict[str, Rental] = {}
    registries: dict[str, Registry] = {}
    readings: Readings = AS_DOCUMENTED


def stamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
