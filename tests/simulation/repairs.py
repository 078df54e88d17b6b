"""For tests of repair in a simulated world: raising faults, and watching every write for broken promises."""

import asyncio
import json
from collections import Counter, defaultdict

from moorage.api.meta import API
from moorage.runtime.settings import Settings
from moorage.sandbox.agent import SIMULATE_XID
from moorage.sandbox.kubelet import EXIT_CODE, RUN_SECONDS
from tests.simulation.api_server import resources
from tests.simulation.staging import SETTINGS
from tests.simulation.store import JOBS, PODS
from tests.support.builders import node

FAULTS = resources()[API, "faults"]
NODES = resources()["v1", "nodes"]
EVENTS = resources()["v1", "events"]
IN_TURN = ("Resetting", "DrainingNode", "Rebooting", "Validating")


class Workshop:
    def __init__(self, stage, *settings):
        self.stage = stage
        self.store = stage.world.store
        self.configure(*settings)
        self.jobs = defaultdict(list)
        """By node: the stage of each Job that was made."""
        self.failing = []
        """The next Job of each stage in here fails."""
        self.hanging = set()
        self.reboots = Counter()
        self.phases = defaultdict(list)
        self.most_in_turn = 0
        self._in_turn = {}
        self.breaches = []
        self.store.listeners.append(self._on_write)

    def configure(self, *settings):
        """For the replicas that start from now on."""
        self.stage.world.settings = Settings(overrides=[*SETTINGS, "leader.leaseSeconds=3", *settings])

    def node(self, name):
        return self.store.items(NODES)[name]

    def faults(self, phase=None, on=None):
        return [
            fault
            for fault in self.store.items(FAULTS).values()
            if phase in (None, fault.get("status", {}).get("phase"))
            and on in (None, fault["spec"].get("node"))
        ]

    def events(self, reason, saying=""):
        found = (event for event in self.store.items(EVENTS).values() if event["reason"] == reason)
        return {event["involvedObject"]["name"] for event in found if saying in event["message"]}

    def broken(self, name):
        """The cards that the leader's ledger gives no work."""
        host = self.stage.world.leader.runtime.ledger.host_state(name).host
        return [card.id for card in host.cards if not card.healthy]

    async def xid(self, name, card, code):
        await self.annotate(name, SIMULATE_XID, f"GPU-{name}-{card}:{code}")
        await self.stage.until(lambda: SIMULATE_XID not in self.node(name)["metadata"]["annotations"])

    async def annotate(self, name, key, value):
        await self.stage.patch(node(name), {"metadata": {"annotations": {key: value}}})

    async def reaches(self, phase, count=1, on=None, saying="", seconds=300):
        def matching():
            found = [f for f in self.faults(phase, on) if saying in f["status"].get("message", "")]
            return found if len(found) >= count else None

        return (await self._until(matching, seconds))[-1]

    async def settled(self, seconds=300):
        """Once no fault is open, and the nodes show that."""
        await self._until(lambda: self.faults() and self.faults() == self.faults("Released"), seconds)
        nodes = self.store.items(NODES).values()
        await self.stage.until(
            lambda: not any("moorage.dev/repair" in n["metadata"]["annotations"] for n in nodes), seconds
        )

    async def clear(self, fault):
        await self.stage.patch(fault, {"spec": {"cleared": True}})

    async def _until(self, check, seconds):
        try:
            return await self.stage.until(check, seconds)
        except TimeoutError:
            statuses = {fault["metadata"]["name"]: fault.get("status") for fault in self.faults()}
            raise AssertionError(f"the faults are {statuses}, and the Jobs {dict(self.jobs)}") from None

    def _on_write(self, write):
        if write.resource is JOBS and write.old is None:
            self.jobs[write.new["spec"]["template"]["spec"]["nodeName"]].append(_stage_of(write.new))
        elif write.resource is PODS and write.old is None and _stage_of(write.new):
            self._script(write)
        elif write.resource == NODES and write.old and write.new:
            self._on_node(write)
        elif write.resource == FAULTS and write.new:
            phase = write.new.get("status", {}).get("phase")
            if phase and [phase] != self.phases[write.key][-1:]:
                self.phases[write.key].append(phase)
            self._in_turn.pop(write.key, None)
            if phase in IN_TURN:
                self._in_turn[write.key] = write.new["spec"]["node"]
            self.most_in_turn = max(self.most_in_turn, len(set(self._in_turn.values())))

    def _script(self, write):
        stage = _stage_of(write.new)
        notes = {RUN_SECONDS: "999999"} if stage in self.hanging else {}
        if stage in self.failing:
            self.failing.remove(stage)
            notes[EXIT_CODE] = "1"
        asyncio.get_running_loop().call_soon(
            self.store.patch, PODS, write.key, {"metadata": {"annotations": notes}}
        )
        spec = write.new["spec"]
        if stage == "reset":
            note = json.loads(self.node(spec["nodeName"])["metadata"]["annotations"]["moorage.dev/repair"])
            card = spec["containers"][0]["env"][0]["value"]
            if card not in note["closed"] or any(
                card in str(pod["metadata"]) for pod in self._tenants(spec["nodeName"])
            ):
                self.breaches.append(f"{card} was reset while in service")

    def _on_node(self, write):
        old, new = (one["status"].get("nodeInfo", {}).get("bootID") for one in (write.old, write.new))
        if old and old != new and new.startswith("simulated-"):
            self.reboots[write.key] += 1
            if self._tenants(write.key) or not write.new["spec"].get("unschedulable"):
                self.breaches.append(f"{write.key} was rebooted while in service")

    def _tenants(self, name):
        pods = self.store.items(PODS).values()
        return [pod for pod in pods if pod["spec"].get("nodeName") == name and not _stage_of(pod)]


def _stage_of(item):
    return item["metadata"].get("labels", {}).get("moorage.dev/stage")
