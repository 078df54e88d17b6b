"""One seed's run: users and faults for a time, then calm, in which everything that was started must end."""

import asyncio
import contextlib
import hashlib
import json
import random
import traceback
from collections import Counter
from typing import NamedTuple

from moorage import clock
from tests.simulation.loop import run_virtually
from tests.simulation.mishaps import Mishaps
from tests.simulation.queue_checks import QueueChecks
from tests.simulation.unfixed import BUGS
from tests.simulation.users import DeviceUsers, FleetUsers, QueueUsers
from tests.simulation.world import open_world
from tests.soak.checker import Checker
from tests.soak.devices import held_by_nobody, placeable
from tests.soak.history import Event
from tests.soak.rig import SETTINGS
from tests.soak.run import leftovers, running
from tests.soak.stored import condition
from tests.soak.tally import Tally

SECONDS = 150
_LEASE_SECONDS = 6
_SETTLING_SECONDS = 600
_REST_SECONDS = 45
_CROWDS = (QueueUsers, FleetUsers, QueueUsers, DeviceUsers)
"""Seeds take turns at them."""
_SETTINGS = (*SETTINGS, f"leader.leaseSeconds={_LEASE_SECONDS}", "scheduling.gangTimeoutSeconds=8")


class Report(NamedTuple):
    seed: int
    breaches: list[str]
    faults: Counter
    happened: Counter
    writes: int
    digest: str
    """Of every write, in order. A replay has the same."""


def simulate(seed, *, bug=None, verbose=False):
    with BUGS[bug]() if bug else contextlib.nullcontext():
        return run_virtually(lambda: Run(seed, verbose).run(), seed, verbose=verbose)


async def starved_pods(world, make_room):
    """The keys of the pods that still wait, once `make_room` has let none start for a long time."""
    waiting = placeable(world)
    quiet_seconds = 0
    while waiting and quiet_seconds < _REST_SECONDS:
        await make_room()
        await asyncio.sleep(1)
        still_waiting = placeable(world)
        quiet_seconds = quiet_seconds + 1 if still_waiting == waiting else 0
        waiting = still_waiting
    return waiting


class Run:
    def __init__(self, seed, verbose):
        self._seed = seed
        self._verbose = verbose
        self._checker = Checker()
        self._tally = Tally(self._checker.world)
        self._crowd = _CROWDS[seed % len(_CROWDS)]
        self._queue_checks = QueueChecks(self._checker.world) if self._crowd is QueueUsers else None
        self._digest = hashlib.sha256()

    async def run(self):
        dice = random.Random(self._seed)
        asyncio.get_running_loop().reading_seconds = dice.choice(
            (1e-6, 1e-4, 2e-3 if self._queue_checks else 5e-4)
        )
        async with open_world(self._seed, _SETTINGS, self._on_write) as world:
            world.traps.append(self._on_request)
            users = self._crowd(world, self._checker.world, self._tally, self._seed, "")
            await users.furnish()
            async with running(world.keep_controllers(2)):
                await world.until(lambda: world.leader)
                world.faults.rate = dice.choice((0.05, 0.1, 0.15, 0.2))
                async with running(users.run(), Mishaps(world, _LEASE_SECONDS).run()):
                    await asyncio.sleep(SECONDS)
                world.faults.rate = 0
                if self._crowd is DeviceUsers:
                    await self._rest(users)
                left = await self._settle(world, users)
            self._checker.read_bill(list(world.cloud.rentals.values()), final=True)
        breaches = [
            *self._breaches(world),
            *sorted(users.problems),
            *(f"never ended: {what}" for what in left),
        ]
        happened = self._tally.counts + Counter({"instances rented": len(world.cloud.rentals)})
        digest = self._digest.hexdigest()[:12]
        return Report(self._seed, breaches, world.faults.counts, happened, world.store.revision, digest)

    async def _rest(self, users):
        """No claim may stay held by nobody. Then room is made, until every pod has had its turn."""
        world = self._checker.world
        await users.publish_again()
        for _ in range(_REST_SECONDS):
            await asyncio.sleep(1)
            if not any(held_by_nobody(world)):
                break
        self._checker.judge_rest()
        for key in await starved_pods(world, users.make_room):
            why = condition(world["pods"][key], "PodScheduled").get("message")
            users.problems.add(f"{key} waits on an empty fleet: {why}")

    async def _settle(self, world, users):
        for _ in range(_SETTLING_SECONDS):
            await users.take_everything_back()
            await asyncio.sleep(1)
            left = leftovers(self._checker.world, [rental["name"] for rental in world.cloud.live])
            if not left:
                break
        return left

    def _on_write(self, write):
        event = Event(write.revision, clock.now(), write.resource.plural, write.key, write.new)
        line = json.dumps(event)
        self._digest.update(line.encode())
        if self._verbose:
            print(line)
        old = self._checker.take(event)
        self._tally.follow(event, old)
        if self._queue_checks:
            self._queue_checks.take(event, old)

    async def _on_request(self, controller, request):
        if self._queue_checks and request.path.endswith("/binding"):
            namespace, _, name, _ = request.path.split("/")[-4:]
            self._queue_checks.binding_sent(f"{namespace}/{name}")

    def _breaches(self, world):
        found = self._checker.breaches | {"queue": self._queue_checks.breaches if self._queue_checks else {}}
        for check, by_subject in found.items():
            yield from (f"{check}: {subject}: {problem}" for subject, problem in by_subject.items())
        yield from (f"a replica crashed: {crash}" for crash in world.crashes)
        for failure in world.failures[:3]:
            yield f"a failure was contained: {''.join(traceback.format_exception(failure.error))}"
