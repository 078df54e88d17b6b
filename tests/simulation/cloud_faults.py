"""200 pods through a faulty RunPod and a controller that is killed, under each reading of RunPod.

    python -m tests.simulation.cloud_faults [--seed 5] [--every 1]

It runs every combination of the simulated cloud's switches, or every Nth, on the virtual clock. The judge
reads the cloud's own record. Exits 1 on a breach.

A job's pod may fail with OutcomeUnknown only if its create did go unanswered, and Moorage ended no instance
of it. If the cloud made none, the job is submitted again, and must then run once and give its exit code.
"""

import argparse
import asyncio
import copy
import itertools
import random
import sys
from collections import Counter
from typing import NamedTuple

from moorage import clock
from moorage.sandbox.cloud import Faults
from moorage.sandbox.cloud_model import CENTRES, Readings
from tests.simulation.loop import run_virtually
from tests.simulation.runpod import SWITCHES, cloud_stage
from tests.simulation.store import PODS
from tests.soak.run import running
from tests.soak.stored import condition
from tests.support.burst import burst_pod, job_pod, pool
from tests.support.rentals import misrented, peak_hourly_usd

POD_COUNT = 200
POOL_HOURLY_USD, POOL_MONTHLY_USD = 40, 200
SMALL_HOURLY_USD, THRIFTY_MONTHLY_USD = 10, 0.6
_BUDGET = {
    "maxHourlyUSD": POOL_HOURLY_USD,
    "maxMonthlyUSD": POOL_MONTHLY_USD,
    "teams": [
        {"team": "namespace/small", "maxHourlyUSD": SMALL_HOURLY_USD},
        {"team": "namespace/thrifty", "maxMonthlyUSD": THRIFTY_MONTHLY_USD},
    ],
}
_RUN_UNSEEN = ("p7", "p8")
"""Jobs whose first instance runs and goes without Moorage ever seeing it."""
_ARRIVALS = 8
"""Pods in each 10 s."""
_START_DEADLINE_SECONDS = 300
_MOST_FAILED_STARTS = 5
_TAKEN_AWAY = ("InstanceLost", "OutcomeUnknown")
_LONGEST_SECONDS = 4 * 3600


class Wish(NamedTuple):
    namespace: str
    kind: str
    seconds: int
    code: int


class Run:
    def __init__(self, stage, seed):
        self._stage, self._cloud, self._dice = stage, stage.cloud, random.Random(seed)
        self._wishes, self._endings, self._interrupted = {}, {}, set()
        self._manifests, self._waiting, self._breaches = {}, [], []
        self._cut_off = set()
        """The names of the instances that a leader had still to record when it was killed."""
        self.happened = Counter()
        rates = {"lost_reply": 0.04, "error_before": 0.03, "error_after": 0.03, "throttle": 0.003}
        self._cloud.set_faults(Faults(seed, slow_listing=0.1, slow_seconds=8, hide_seconds=5, **rates))
        self._cloud.page_size, self._cloud.calls_per_minute = 40, 240

    async def run(self):
        stage = self._stage
        for namespace in ("small", "thrifty"):
            await stage.world.cluster.namespace(namespace)
        manifest = pool(failover={"startDeadline": f"{_START_DEADLINE_SECONDS}s"})
        manifest["spec"]["budget"] = _BUDGET
        await stage.create(manifest)
        self._manifests = {f"p{number}": self._pod(number) for number in range(POD_COUNT)}
        pods = self._waiting = list(self._manifests.values())
        await stage.start()
        async with running(self._mishaps()), asyncio.timeout(_LONGEST_SECONDS):
            while pods or stage.world.store.items(PODS) or stage.stored("nodeclaims"):
                for pod in pods[:_ARRIVALS]:
                    await stage.create(pod)
                del pods[:_ARRIVALS]
                await self._tend()
                await asyncio.sleep(10)
        return [*self._breaches, *self._leaks_and_doubles(), *self._wrong_endings(), *self._overspending()]

    def _pod(self, number):
        dice, name = self._dice, f"p{number}"
        kind = dice.choices(("job", "cpu job", "server"), (7, 1, 2))[0]
        wish = Wish(
            dice.choice(("default", "default", "default", "small")),
            kind,
            dice.randrange(130) if number % 5 == 0 else 10,
            dice.choice((0, 0, 3)),
        )
        self._cloud.pull_seconds[name] = dice.choices((1, 20, 200), (7, 2, 1))[0]
        if number < 3:
            wish = wish._replace(namespace="thrifty", kind="job", seconds=100_000)
        elif number < 7:
            wish = wish._replace(kind="bad image")
            self._cloud.pull_seconds[name] = None
        elif name in _RUN_UNSEEN:
            wish = wish._replace(kind="job")
            self._cloud.run_unseen(name)
            self._interrupted.add(name)
        self._wishes[name] = wish
        if wish.kind == "server" or (wish.kind == "bad image" and number % 2):
            return burst_pod(name, gpu="l4", namespace=wish.namespace)
        script = f"echo {name}; sleep {wish.seconds}; exit {wish.code}"
        manifest = job_pod(name, script, gpu="a40", namespace=wish.namespace)
        if wish.kind == "cpu job":
            del manifest["metadata"]["labels"]["nebula.inftyai.com/accelerator-type"]
            manifest["spec"]["containers"][0]["resources"] = {}
        return manifest

    async def _mishaps(self):
        cloud, dice = self._cloud, self._dice
        for turn in itertools.count():
            await asyncio.sleep(dice.uniform(20, 60))
            cloud.sold_out = {("NVIDIA A40", centre) for centre in CENTRES if turn % 8 == 1}
            if turn % 3 == 2 and turn < 15:
                attempts = (c.get("status", {}).get("attempt") for c in self._stage.stored("nodeclaims"))
                self._cut_off |= {a["instanceName"] for a in attempts if a and not a.get("instanceID")}
                await self._stage.restart()
                self.happened["kills"] += 1
            others = [r for r in cloud.live if self._wishes[r.body["image"]].namespace != "thrifty"]
            if others and cloud.interrupt((victim := dice.choice(others)).id):
                self._interrupted.add(victim.body["image"])

    async def _tend(self):
        """Users delete what has ended, a server once it runs, and a bad image once it has been given up."""
        stage = self._stage
        claims = {c["spec"]["podRef"]["name"]: c.get("status", {}) for c in stage.stored("nodeclaims")}
        for pod in list(stage.world.store.items(PODS).values()):
            name, phase = pod["spec"]["containers"][0]["image"], pod["status"].get("phase")
            wish, claim = self._wishes[name], claims.get(pod["metadata"]["name"], {})
            is_done = {
                "server": phase == "Running",
                "bad image": any(past["outcome"] == "NeverStarted" for past in claim.get("history", ())),
            }.get(wish.kind)
            is_broke = (
                wish.namespace == "thrifty"
                and claim.get("reason") == "OverBudget"
                and self.happened["OverBudget"]
            )
            if name in self._endings or pod["metadata"].get("deletionTimestamp"):
                continue
            if is_done or is_broke or phase in ("Succeeded", "Failed"):
                self._note_ending(name, pod, claim)
                await stage.delete(pod)

    def _note_ending(self, name, pod, claim):
        reason = (condition(pod, "DisruptionTarget") or {}).get("reason", pod["status"].get("phase"))
        self.happened[reason] += 1
        if reason == "OutcomeUnknown":
            asked_for = claim["history"][-1]["instanceName"]
            if asked_for not in self._cloud.unanswered | self._cut_off:
                self._breaches.append(f"{name} failed, although the create of {asked_for} was answered")
            if not self._cloud.named(name):
                self.happened["submitted again"] += 1
                again = copy.deepcopy(self._manifests[name])
                again["metadata"]["name"] = f"{pod['metadata']['name']}-again"
                self._waiting.append(again)
                return
        self._endings[name] = pod

    def _leaks_and_doubles(self):
        cloud, now = self._cloud, clock.now()
        yield from misrented([rental.recorded() for rental in cloud.account.rentals.values()], {})
        for name, wish in self._wishes.items():
            runs = sum(rental.runs(now, cloud.readings) for rental in cloud.named(name))
            if "job" in wish.kind and runs > 1:
                yield f"the command of {name} ran {runs} times"

    def _wrong_endings(self):
        for name, wish in self._wishes.items():
            pod, rentals = self._endings[name], self._cloud.named(name)
            status, disruption = pod["status"], (condition(pod, "DisruptionTarget") or {}).get("reason")
            if wish.namespace == "thrifty":
                if rentals and disruption != "OverBudget":
                    yield f"{name} outlived its team's budget: {status}"
            elif name in self._interrupted and (disruption in _TAKEN_AWAY or wish.kind == "server"):
                continue
            elif wish.kind == "bad image":
                if status["phase"] != "Pending" and len(rentals) < _MOST_FAILED_STARTS:
                    yield f"{name} has a bad image, and was {status['phase']}"
            elif len(rentals) != 1:
                yield f"{name} was healthy, and had {len(rentals)} instances"
            elif wish.kind != "server":
                state = status.get("containerStatuses", [{}])[0].get("state", {})
                if state.get("terminated", {}).get("exitCode") != wish.code:
                    yield f"{name} was healthy, and ended with {status}"

    def _overspending(self):
        """A month's cost only grows, so it was never over its budget if it is not at the end."""
        by_team = {"default": [], "small": [], "thrifty": []}
        for rental in self._cloud.account.rentals.values():
            by_team[self._wishes[rental.body["image"]].namespace].append(rental.recorded())
        everything = list(itertools.chain(*by_team.values()))

        def cost(rentals):
            return sum(
                r["hourlyUSD"] * ((r["deletedAt"] or clock.now()) - r["createdAt"]) / 3600 for r in rentals
            )

        for what, spent, budget in (
            ("the pool, an hour", peak_hourly_usd(everything), POOL_HOURLY_USD),
            ("small, an hour", peak_hourly_usd(by_team["small"]), SMALL_HOURLY_USD),
            ("the pool, this month", cost(everything), POOL_MONTHLY_USD),
            ("thrifty, this month", cost(by_team["thrifty"]), THRIFTY_MONTHLY_USD),
        ):
            self.happened[what] = round(spent, 2)
            if spent > budget:
                yield f"{what}: ${spent:.2f} of ${budget}"


def fault_run(readings, seed):
    """The breaches, and what happened."""

    async def main():
        async with cloud_stage(readings, seed) as stage:
            run = Run(stage, seed)
            return await run.run(), run.happened

    return run_virtually(main, seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=5)
    parser.add_argument("--every", type=int, default=1)
    options = parser.parse_args()
    combinations = list(itertools.product((False, True), repeat=len(SWITCHES)))[:: options.every]
    failed = 0
    for switches in combinations:
        breaches, happened = fault_run(Readings(*switches), options.seed)
        failed += bool(breaches)
        print("".join(map(str, map(int, switches))), breaches or "ok", dict(happened), flush=True)
    print(f"{len(combinations) - failed} of {len(combinations)} combinations of {', '.join(SWITCHES)} pass")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
