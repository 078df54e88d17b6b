"""Deals faults from a shuffled deck, so that every kind comes once before any comes again."""

import asyncio
import json
import os
import random
import re
import signal
import time

from moorage.kube.errors import KubeError
from moorage.sandbox import cloud, cloud_model
from tests.soak.churn import NODES
from tests.soak.rig import LEASE_SECONDS
from tests.soak.stored import LEADER, REGISTRATION, cards_of, instant
from tests.support.cluster import eventually

_PATIENCE_SECONDS = 180
# Most of a leader's time is spent idle, where a fault finds nothing half done.
_AMBUSHES = (
    "POST .*/binding",
    "(POST|PATCH) .*/resourceclaims.*",
    "POST .*/commitmentchanges",
    "(POST|PUT|DELETE) .*/reservations(/[^/]*)?",
    "PUT .*/nodeclaims/.*",
    "PATCH .*/nodes/(h|a)100.*",
    "POST .*/(eviction|jobs)",
)
_AT_THE_CLOUD = "(POST|DELETE) /v2/pods.*"
_AMBUSH_SECONDS = 6


class Faults:
    def __init__(self, rig, world, tally, seed):
        self._rig, self._world, self._tally = rig, world, tally
        self._dice = random.Random(f"{seed} faults")
        self._ending = {"leader killed": self.kill_leader, "leader frozen": self.freeze_leader}
        self._ending["gateway killed"] = self.kill_gateway
        self._loud = self._ending | {"API server killed": self.restart_apiserver}
        self._quiet = {
            "standby killed": self.kill_standby,
            "watches dropped": self.drop_watches,
            "watches stalled": self.stall_watches,
            "API replies lost": self.lose_replies,
            "cloud outage": self.cloud_outage,
            "cloud sold out": self.sell_out,
            "card failed": self.fail_card,
        }
        self.names = [*self._loud, *self._quiet]
        self.sparing = False
        """While set, the leader and the gateway are left to live, so that their memory can be watched."""

    async def run(self, pause_seconds):
        """Two decks are dealt side by side, so faults overlap."""
        self.trouble_cloud()
        try:
            async with asyncio.TaskGroup() as group:
                for deck in (self._loud, self._quiet):
                    group.create_task(self._deal(deck, random.Random(self._dice.random()), pause_seconds))
        finally:
            self._rig.cloud.set_faults(cloud.Faults())

    async def _deal(self, deck, dice, pause_seconds):
        while True:
            for name in dice.sample(list(deck), len(deck)):
                await asyncio.sleep(pause_seconds * dice.uniform(0.5, 1.5))
                if not (self.sparing and name in self._ending):
                    await deck[name](random.Random(dice.random()))
                    self._tally.count(name)

    def trouble_cloud(self, **rates):
        """The cloud is never quite well."""
        usual = {"lost_reply": 0.06, "error_before": 0.03, "error_after": 0.06, "throttle": 0.005}
        usual |= {"slow_listing": 0.1, "hide_seconds": 1}
        self._rig.cloud.set_faults(cloud.Faults(self._dice.randrange(2**30), **usual | rates))

    async def _leader(self):
        return await eventually(lambda: self._rig.leader(self._world), _PATIENCE_SECONDS)

    async def _ambush(self, call, strike, hold=None):
        """Strike the leader as it makes such a call, which goes on once `hold` is set. Returns the leader."""
        leader, struck = await self._leader(), asyncio.Event()

        async def trap(request):
            if re.fullmatch(call, f"{request.method} {request.path}") and not struck.is_set():
                struck.set()
                strike(leader)
                self._tally.count("leaders struck in a write")
                if hold:
                    await hold.wait()

        self._rig.trap = trap
        try:
            await asyncio.wait_for(struck.wait(), _AMBUSH_SECONDS)
        except TimeoutError:
            strike(leader)
        finally:
            self._rig.trap = None
        return leader

    async def kill_leader(self, dice):
        await self._ambush(dice.choice((*_AMBUSHES, *[_AT_THE_CLOUD] * 3)), lambda leader: leader.stop(0))
        await self._leader()

    async def freeze_leader(self, dice):
        """It wakes once its successor is at work. The write that it was about to send arrives only then."""
        thawed = asyncio.Event()
        try:
            leader = await self._ambush(dice.choice(_AMBUSHES), self._freeze, thawed)
            await eventually(lambda: self._rig.leader(self._world) is not leader, _PATIENCE_SECONDS)
            await asyncio.sleep(dice.uniform(0, 2 * LEASE_SECONDS))
        finally:
            thawed.set()
            self._thaw()

    def _freeze(self, controller):
        self._rig.frozen = controller
        if controller.running:
            os.kill(controller.pid, signal.SIGSTOP)

    def _thaw(self):
        frozen, self._rig.frozen = self._rig.frozen, None
        if frozen and frozen.running:
            os.kill(frozen.pid, signal.SIGCONT)

    async def _standby(self):
        leader = await self._leader()
        return next(controller for controller in self._rig.controllers if controller is not leader)

    async def kill_gateway(self, _):
        self._rig.gateway.stop(0)

    async def kill_standby(self, _):
        (await self._standby()).stop(0)

    async def restart_apiserver(self, _):
        """A leader that is spared must not lose its lease to a slow start, so its standby sits this out."""
        plane, world = self._rig.plane, self._world
        try:
            if self.sparing:
                self._freeze(await self._standby())
            plane.apiserver.stop(0)
            plane.apiserver.start()
            killed_at = time.time()
            await eventually(
                lambda: instant(world["leases"][LEADER]["spec"]["renewTime"]) > killed_at, _PATIENCE_SECONDS
            )
            # Left running, its watches back off for up to a minute, and rollouts wait for their Jobs.
            self._rig.controller_manager.stop(0)
        finally:
            self._thaw()

    async def drop_watches(self, _):
        self._rig.proxy.drop_watches()

    async def stall_watches(self, dice):
        proxy = self._rig.proxy
        proxy.watches_flow.clear()
        try:
            await asyncio.sleep(dice.uniform(1, 5))
        finally:
            proxy.watches_flow.set()

    async def lose_replies(self, dice):
        """For a while, a fifth of Moorage's writes get no answer. Half of those have landed."""
        proxy = self._rig.proxy

        async def unreliable(request, body):
            if request.method == "GET" or (luck := dice.random()) > 0.2:
                return None
            if luck < 0.1:
                await proxy.forward(request, body)
            return proxy.hang_up(request)

        self._rig.unreliable = unreliable
        try:
            await asyncio.sleep(dice.uniform(2, 6))
        finally:
            self._rig.unreliable = None

    async def cloud_outage(self, dice):
        self.trouble_cloud(**{dice.choice(("lost_reply", "error_before", "error_after")): 0.8})
        await asyncio.sleep(dice.uniform(2, 6))
        self.trouble_cloud()

    async def sell_out(self, dice):
        """One model is gone everywhere, until the next is."""
        gpu = dice.choice(cloud_model.GPUS[:4])
        self._rig.cloud.sold_out = {(gpu.id, centre) for centre in cloud_model.CENTRES}

    async def fail_card(self, dice):
        """One card is broken, until the next is."""
        victim = f"GPU-{dice.choice(list(NODES))}-{dice.randrange(4)}"
        for stored in [self._world["nodes"][name] for name in NODES]:
            cards = [card | {"health": card["id"] != victim} for card in cards_of(stored).values()]
            while cards != list(cards_of(stored).values()):
                try:
                    patch = {"metadata": {"annotations": {REGISTRATION: json.dumps(cards)}}}
                    stored = await self._rig.cluster.patch(stored, patch)
                except KubeError:
                    await asyncio.sleep(1)
