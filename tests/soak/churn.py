"""Users of all five jobs. Each stream of requests has dice of its own, so a seed gives the same wishes.

What comes of them depends on timing, and no two runs are alike.
"""

import asyncio
import contextlib
import itertools
import math
import random

import aiohttp

from moorage import clock
from moorage.api.k8s.pods import PREEMPTIBLE
from moorage.api.meta import moment
from moorage.api.operators.gangs import GROUP_LABEL
from moorage.api.v1alpha1.api_keys import API_KEYS, KeyScope
from moorage.api.v1alpha1.routing import BURST
from moorage.functions.keys import mint
from moorage.kube.errors import KubeError
from moorage.sandbox.kubelet import RUN_SECONDS, SHUTDOWN_SECONDS
from tests.soak.stored import KEPT, ROLE, condition, ended, instant, labels, notes
from tests.support.builders import node, pod
from tests.support.burst import burst_pod, job_pod, pool
from tests.support.functions import function
from tests.support.gangs import pod_group, team
from tests.support.rollouts import REBOOT, package, rollout

BUDGET_USD = 3
CARD_MIB = 40960
NODES = {f"h100-{i}": "NVIDIA H100" for i in range(6)} | {f"a100-{i}": "NVIDIA A100" for i in range(3)}
BOOKING_TEAMS = ("vision", "speech")
_NAMESPACES = (*BOOKING_TEAMS, "vision-dev", "batch", "research", "serving")
LEAVES_AT = "soak/leaves-at"
_URGENT = {"priorityClassName": "urgent"}
_WAVE_SECONDS = 100
_MOST_PODS = 130
_JOBS_KEPT_SECONDS = 60
_MADE_HERE = ("pods", "podgroups", "commitments", "functions", "noderollouts", "resourceclaims")


def custom(kind, name, spec, **meta):
    return {
        "apiVersion": "moorage.dev/v1alpha1",
        "kind": kind,
        "metadata": {"name": name, **meta},
        "spec": spec,
    }


async def furnish(cluster, nodes=NODES):
    """Returns an API key for the functions."""
    for namespace in _NAMESPACES:
        await cluster.namespace(namespace)
    budget = {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "borrowers", "namespace": "research"},
        "spec": {"minAvailable": 2, "selector": {"matchLabels": {ROLE: "borrower"}}},
    }
    await cluster.create(
        *(node(name, 4, CARD_MIB, model, labels={"pool": name[:4]}) for name, model in nodes.items()),
        team("vision", "vision", "vision-dev", weight=2),
        team("speech", "speech"),
        team("research", "research", limit={"gpus": 6}),
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}}
        | {"value": 1000},
        pool(budget=BUDGET_USD, burstAfter="1s", failover={"blocklistTTL": "2s"}),
        budget,
    )
    key, stored = mint("serving", "soak", tuple(KeyScope), 7 * 86400, ())
    await cluster.client.create(API_KEYS, stored)
    return key


class Churn:
    relies_on_the_webhook = True
    booking_leads = (0, 0, 6, 12, 25)
    """The seconds from making a booking to its start."""

    def __init__(self, rig, world, tally, seed, key):
        self._rig, self._cluster, self._world, self._tally = rig, rig.cluster, world, tally
        self._seed, self._key, self._began = seed, key, clock.now()
        self._serial = itertools.count(world.revision * 1000)
        self.problems, self._deleting = set(), set()

    def paces(self):
        """The mean seconds between two acts of each sort."""
        paces = {self.add_pod: 0.6, self.add_cloud_pod: 3, self.book: 7, self.amend: 9, self.use_booking: 2}
        return paces | {self.roll_out: 5, self.deploy: 20, self.call: 0.4, self.tidy: 1, self.add_gang: 10}

    async def run(self):
        async with aiohttp.ClientSession() as self._session, asyncio.TaskGroup() as group:
            for act, seconds in self.paces().items():
                group.create_task(self._stream(group, act, seconds))

    async def _stream(self, group, act, seconds):
        dice = random.Random(f"{self._seed} {act.__name__}")
        while True:
            group.create_task(self._try(act, random.Random(dice.random())))
            await asyncio.sleep(seconds * dice.uniform(0.2, 1.8))

    async def _try(self, act, dice):
        try:
            await act(dice)
        except KubeError as error:
            self._tally.count("users' requests that failed")
            # An outage is no reason to call a request invalid, and then part of the churn is not happening.
            # But an API server that has just started may not have read the PriorityClasses yet.
            if getattr(error, "code", 0) in (400, 403, 422) and "no PriorityClass" not in str(error):
                self.problems.add(f"a user's request was refused: {str(error)[-200:]}")

    def _name(self, role):
        return f"{role}-{next(self._serial)}"

    def _shaped(self, dice, role, namespace, marks=None, **options):
        """Half end by themselves, and some are slow to stop."""
        timing = {RUN_SECONDS: str(dice.randint(4, 15))} if dice.random() < 0.5 else {}
        timing[SHUTDOWN_SECONDS] = str(dice.choice((0, 1, 4)))
        options |= {"terminationGracePeriodSeconds": 4, "restartPolicy": "Never", "cpu": 2}
        return pod(self._name(role), namespace=namespace, labels=marks, annotations=timing, **options)

    async def _submit(self, manifest, role, seconds):
        if len(self._world["pods"]) < _MOST_PODS or role == "owner":
            manifest["metadata"]["labels"][ROLE] = role
            manifest["metadata"]["annotations"][LEAVES_AT] = str(clock.now() + seconds)
            if self.relies_on_the_webhook:
                del manifest["spec"]["schedulerName"]
            await self._cluster.create(manifest)

    async def add_pod(self, dice):
        """Demand comes in waves, from twice the fleet to a fraction of it."""
        if dice.random() > 0.6 + 0.4 * math.cos(2 * math.pi * (clock.now() - self._began) / _WAVE_SECONDS):
            return
        share = {"mib": dice.choice((4000, 10000, 20000, 30000)), "cores": dice.choice((None, 20, 50))}
        size = dice.choices((share, {"cards": 1}, {"cards": 2}, {"cards": 4}), (8, 6, 3, 1))[0]
        role, marks, more = dice.choices(
            (
                ("plain", {}, {}),
                ("borrower", {PREEMPTIBLE: "true"}, {}),
                ("brief", {}, {"activeDeadlineSeconds": dice.randint(3, 10)}),
                ("overflow", {BURST: "cloud"}, {}),
                ("urgent", {}, _URGENT),
            ),
            (3, 4, 2, 2, 2),
        )[0]
        namespace = dice.choices(("batch", "research", "vision-dev"), (4, 4, 1))[0]
        manifest = self._shaped(dice, role, namespace, marks, **size, **more)
        if role == "overflow":
            manifest["spec"]["containers"][0]["command"] = ["sleep", "8"]
        await self._submit(manifest, role, dice.uniform(2, 35))

    async def add_gang(self, dice):
        """Some are urgent, some draw on their team's bookings, and some have a member to spare."""
        name, size, seconds = self._name("gang"), dice.randint(2, 4), dice.uniform(15, 40)
        namespace = dice.choice(("batch", "batch", "research", "vision-dev"))
        shape = {"cards": dice.choice((1, 1, 2))} | dice.choice(({}, _URGENT))
        leaves = {LEAVES_AT: str(clock.now() + seconds + 5)}
        await self._cluster.create(pod_group(name, size, namespace, leaves, scheduleTimeoutSeconds=8))
        for _ in range(size + (dice.random() < 0.3)):
            member = self._shaped(dice, "member", namespace, {GROUP_LABEL: name}, **shape)
            await self._submit(member, "member", seconds)

    async def add_cloud_pod(self, dice):
        name, options = self._name("cloud"), {"namespace": "batch", "gpu": dice.choice(("l4", "a40", "l40s"))}
        manifest = job_pod(name, "sleep 3", **options) if dice.random() < 0.5 else burst_pod(name, **options)
        await self._submit(manifest, "cloud", dice.uniform(1, 25))

    async def book(self, dice):
        start = clock.now() + dice.choice(self.booking_leads)
        end = start + dice.uniform(15, 60)
        gpus = dice.choices(
            ({"count": dice.randint(1, 3)}, {"count": 2, "perNode": 2}, {"count": 2, "memoryMiB": 20000}),
            (4, 2, 1),
        )[0] | dice.choice(({}, {"model": "H100"}))
        spec = {"team": dice.choice(BOOKING_TEAMS), "gpus": gpus, "lend": dice.random() < 0.6}
        spec |= {"start": moment(start), "end": moment(end)}
        leaves = {LEAVES_AT: str(end + dice.uniform(-12, 8))}
        await self._cluster.create(custom("Commitment", self._name("booking"), spec, annotations=leaves))

    def _bookings(self):
        now, stored = clock.now(), self._world["commitments"].values()
        accepted = ((c, c.get("status", {}).get("acceptedSpec")) for c in stored)
        return [(c, spec) for c, spec in accepted if spec and instant(spec["end"]) > now]

    async def amend(self, dice):
        """Resize, extend, move or split a booking."""
        if bookings := self._bookings():
            booking, spec = dice.choice(bookings)
            step = spec["gpus"].get("perNode", 1)
            change = dice.choice(
                (
                    {"gpus": {"count": step * dice.randint(1, 3)}},
                    {"end": moment(instant(spec["end"]) + 10)},
                    {"team": dice.choice(BOOKING_TEAMS)},
                    None,
                )
            )
            if change:
                await self._cluster.patch(booking, {"spec": change})
            else:
                part = spec | {
                    "splitFrom": booking["metadata"]["name"],
                    "gpus": spec["gpus"] | {"count": step},
                }
                leaves = {LEAVES_AT: notes(booking)[LEAVES_AT]}
                await self._cluster.create(custom("Commitment", self._name("part"), part, annotations=leaves))

    async def use_booking(self, dice):
        """An owner's pod is patient, so that a wait that never ends would be seen."""
        begun = [spec for _, spec in self._bookings() if instant(spec["start"]) < clock.now()]
        owners = sum(labels(p).get(ROLE) == "owner" for p in self._world["pods"].values())
        if owners < sum(spec["gpus"]["count"] for spec in begun):
            manifest = self._shaped(dice, "owner", dice.choice(begun)["team"], cards=1)
            manifest["metadata"]["annotations"][RUN_SECONDS] = str(dice.randint(4, 20))
            await self._submit(manifest, "owner", 60)

    async def roll_out(self, dice):
        """Every edit reboots the nodes again. Most wait for the last one to be done."""
        config = {"configMap": {"boot.conf": self._name("edit")}}
        if (stored := self._world["noderollouts"].get("tuning")) is None:
            packages = {"kernel": package(interrupt=REBOOT, configInterrupts={"*.conf": REBOOT}, **config)}
            await self._cluster.create(rollout("tuning", packages, "h100", interruptionBudget={"count": 2}))
        elif stored.get("status", {}).get("status") == "complete" or dice.random() < 0.02:
            await self._cluster.patch(stored, {"spec": {"packages": {"kernel": config}}})

    async def deploy(self, dice):
        """One function is always up. The other scales to zero, may burst, and is deleted now and then."""
        quick = {"max": 3, "idleTimeout": "3s", "scaleDownDelay": "2s"}
        cloud = {"pool": "cloud", "publicEndpoint": True}
        wanted = (
            function("steady", "serving", scale=quick | {"min": 1}),
            function("spiky", "serving", scale=quick, burst=cloud, health={"path": "/health"}),
        )
        if missing := [
            f for f in wanted if f"serving/{f['metadata']['name']}" not in self._world["functions"]
        ]:
            await self._cluster.create(*missing)
        elif dice.random() < 0.2:
            await self._cluster.delete(wanted[1])
        else:
            await self._cluster.patch(dice.choice(wanted), {"spec": {"image": self._name("example/image:v")}})

    async def call(self, dice):
        spike = (clock.now() - self._began) % 30 < 12 and "serving/spiky" in self._world["functions"]
        name, body = "spiky" if spike and dice.random() < 0.6 else "steady", self._name("call").encode()
        headers = {"Authorization": f"Bearer {self._key}", "function-id": f"serving/{name}"}
        headers |= {"Echo-Seconds": str(dice.choice((0, 0, 0.3, 1.5))), "NVCF-POLL-SECONDS": "30"}
        try:
            async with self._session.post(
                f"{self._rig.gateway.url}/run", data=body, headers=headers
            ) as reply:
                status, answer = reply.status, await reply.read()
        except aiohttp.ClientError:
            self._tally.count("calls with no gateway")
            return
        self._tally.count("calls answered" if status == 200 else f"calls that got {status}")
        if status == 200 and answer != body:
            self.problems.add(f"{body} was answered with {answer[:80]}")

    async def tidy(self, _):
        now = clock.now()
        for kind in ("pods", "podgroups", "commitments", "resourceclaims"):
            for item in [item for item in self._world[kind].values() if LEAVES_AT in notes(item)]:
                refused = kind == "commitments" and "acceptedSpec" not in item.get("status", {})
                is_spent = kind == "pods" and ended(item) and KEPT not in notes(item)
                over = condition(item, "Ready") if refused else is_spent
                if over or float(notes(item)[LEAVES_AT]) < now:
                    await self._delete(item)
        # Stage Jobs are kept for an hour, in which they would look like a leak.
        for job in list(self._world["jobs"].values()):
            kept = now - instant(job["status"].get("completionTime"))
            if "ttlSecondsAfterFinished" in job["spec"] and kept > _JOBS_KEPT_SECONDS:
                await self._delete(job)

    async def _delete(self, item):
        """Once at a time, or a slow API server would be buried in repeats."""
        meta = item["metadata"]
        if "deletionTimestamp" not in meta and meta["uid"] not in self._deleting:
            self._deleting.add(meta["uid"])
            try:
                with contextlib.suppress(KubeError):
                    await self._cluster.delete(item, grace=None)
            finally:
                self._deleting.discard(meta["uid"])

    async def take_everything_back(self):
        """Delete what users made. What Moorage made for them is Moorage's to remove."""
        for kind in _MADE_HERE:
            for item in list(self._world[kind].values()):
                if kind not in ("pods", "resourceclaims") or LEAVES_AT in notes(item):
                    await self._delete(item)
