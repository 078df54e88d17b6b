"""One soak: churn and faults for a time, then calm, in which everything that was started must end."""

import asyncio
import contextlib
import gzip
import json
import time

import aiohttp
import psutil

from tests.soak.checker import Checker
from tests.soak.churn import furnish
from tests.soak.device_churn import DeviceChurn, furnish_devices
from tests.soak.devices import held_by_nobody
from tests.soak.faults import Faults
from tests.soak.history import History
from tests.soak.memory import Memory
from tests.soak.rig import open_rig
from tests.soak.tally import Tally
from tests.support.cluster import eventually
from tests.support.rentals import peak_hourly_usd

SPARED = (0.25, 0.75)
"""The part of a long run in which the leader and the gateway are not killed."""
_LONG_SECONDS = 300
_PATIENCE_SECONDS = 180
_MUST_END = ("commitments", "commitmentchanges", "reservations", "nodeclaims", "noderollouts")
_MUST_END += ("functions", "functionversions", "instancerequests", "resourceclaims")


class Soak:
    def __init__(self, rig, history, seed, say):
        self.rig, self.checker, self._history, self._seed, self._say = rig, Checker(), history, seed, say
        self.world, self.memory, self.key = self.checker.world, Memory(), ""
        self.tally = Tally(self.world)

    async def follow(self, copy):
        async for event in self._history.events():
            copy.write(json.dumps(event) + "\n")
            self.tally.follow(event, self.checker.take(event))

    async def catch_up(self):
        latest = await self._history.latest_revision()
        await eventually(lambda: self.world.revision >= latest, _PATIENCE_SECONDS)

    def _look(self):
        """Once a second. As a kubelet would, it starts again whatever has stopped."""
        rig, leader = self.rig, self.rig.leader(self.world)
        for process in rig.cluster.processes:
            if not process.running:
                process.start()
        self.memory.sample("leader", leader)
        self.memory.sample("gateway", rig.gateway)
        self.checker.read_bill(rig.rentals())
        rig.proxy.calls.clear()

    async def _until(self, done, seconds):
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            await asyncio.sleep(1)
            self._look()

    async def run(self, seconds):
        """The report. On a busy machine it runs over, until every job has acted and every fault was dealt."""
        await self.rig.start_controllers()
        tally, long, began, cpu = self.tally, seconds >= _LONG_SECONDS, time.monotonic(), _cpu_seconds()
        churn, faults = self._actors()

        def missing():
            return [
                *tally.idle_jobs(long=long),
                *(f"no fault: {n}" for n in faults.names if not tally.counts[n]),
            ]

        async with running(churn.run(), faults.run(10 if long else 4)):
            while (elapsed := time.monotonic() - began) < seconds:
                faults.sparing = long and SPARED[0] <= elapsed / seconds < SPARED[1]
                await self._until(lambda: False, min(15, seconds - elapsed))
                found = sum(map(len, self.checker.breaches.values()))
                self._say(f"{time.monotonic() - began:.0f} s: {self.world.revision} writes, {found} breaches")
            await self._until(lambda: not missing(), _PATIENCE_SECONDS)
        problems, elapsed = missing(), time.monotonic() - began
        cores = (_cpu_seconds() - cpu) / elapsed
        await self._rest()
        await self._settle(churn)
        await self.catch_up()
        self.checker.read_bill(self.rig.rentals(), final=True)
        problems += [f"never ended: {what}" for what in self._leftovers()]
        problems += [*sorted(churn.problems), *self.memory.growing(), *self._crashes()]
        return self._report(elapsed, faults.names, problems) | {"cores": round(cores, 2)}

    async def run_without(self, checks, seconds):
        """The report of a run that ends once each of those checks has failed. Only the cloud has faults."""
        await self.rig.start_controllers(without=checks)
        began, (churn, faults) = time.monotonic(), self._actors()
        faults.trouble_cloud(lost_reply=0.3)
        # Only a slot that has yet to begin shows that the guard of `promises` is missing.
        churn.booking_leads = (25, 40)
        async with running(churn.run()):
            await self._until(lambda: all(self.checker.breaches[check] for check in checks), seconds)
        return self._report(time.monotonic() - began, (), [])

    def _actors(self):
        common = (self.rig, self.world, self.tally, self._seed)
        return DeviceChurn(*common, self.key), Faults(*common)

    async def _rest(self):
        """Users' pods are still there, so their deletion cannot hide a claim that was left held."""
        await self.catch_up()
        await self._until(lambda: not any(held_by_nobody(self.world)), _PATIENCE_SECONDS)
        self.checker.judge_rest()

    async def _settle(self, churn):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._leftovers() and time.monotonic() < deadline:
            await churn.take_everything_back()
            await asyncio.sleep(1)
            self._look()

    def _leftovers(self):
        return leftovers(self.world, [rental.body["name"] for rental in self.rig.cloud.live])

    def _crashes(self):
        for log in sorted(self.rig.cluster.logs.glob("*.log")):
            if count := log.read_text(errors="replace").count("Traceback"):
                yield f"{log.name} has {count} tracebacks"

    def _report(self, seconds, faults, problems):
        rentals, counts = self.rig.rentals(), dict(sorted(self.tally.counts.items()))
        return {
            "seed": self._seed,
            "seconds": round(seconds),
            "writesChecked": self.world.revision,
            "faults": {name: counts.pop(name, 0) for name in faults},
            "happened": counts | {"instances rented": len(rentals)},
            "hourlyUSD": {"peak": peak_hourly_usd(rentals), "budget": self.checker.money.budget},
            "memory": self.memory.longest_lives(),
            "breaches": {
                check: [f"{subject}: {problem}" for subject, problem in found.items()]
                for check, found in self.checker.breaches.items()
            },
            "problems": problems,
        }


def leftovers(world, live_instances):
    """Finished stage Jobs are kept for their logs."""
    left = [f"{kind} {key}" for kind in _MUST_END for key in world[kind]]
    left += [f"pod {key}" for key in world["pods"] if not key.startswith("moorage-system/")]
    left += [f"the cordon of {key}" for key, n in world["nodes"].items() if n["spec"].get("unschedulable")]
    return left + [f"instance {name}" for name in live_instances]


def _cpu_seconds():
    """Of this process and all that it started, dead or alive."""
    own = psutil.Process()
    total = sum(own.cpu_times()[:4])
    for child in own.children():
        with contextlib.suppress(psutil.Error):
            total += sum(child.cpu_times()[:2])
    return total


@contextlib.asynccontextmanager
async def running(*work):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(part) for part in work]
        yield
        for task in tasks:
            task.cancel()


@contextlib.asynccontextmanager
async def open_soak(plane, folder, seed, say=print):
    """The history that the checker read is kept in the folder, beside the logs."""
    async with aiohttp.ClientSession() as session, open_rig(plane, folder) as rig:
        soak = Soak(rig, History(plane, session), seed, say)
        with gzip.open(folder / "history.jsonl.gz", "wt", compresslevel=1) as copy:
            async with running(soak.follow(copy)):
                soak.key = await furnish(rig.cluster)
                await furnish_devices(rig.cluster)
                yield soak
