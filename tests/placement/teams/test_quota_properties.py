"""Seeded fleets, trees and work, checked by arithmetic of the test's own, with restarts in between."""

import itertools
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from moorage.placement.preemption.evictions import Grounds
from moorage.placement.queue.outcomes import Refused
from tests.support.builders import node, pod
from tests.support.gangs import Floor, members, team

TEAMS = ("red", "blue", "green", "grey", "loose")
CARD_MIB = 16000


class World:
    """Evicted work comes back, as a Job's does."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.nodes = [node(f"n{index}", chance.choice((2, 4, 8))) for index in range(chance.randint(2, 5))]
        self.specs = self.tree()
        self.past_use = {name: chance.choice((0, 0, 1_500_000, 6_000_000)) for name in self.specs}
        self.pods, self.gangs, self.sizes = {}, {}, {}
        self.askers, self.evictions = set(), Counter()
        self.serials = itertools.count()
        self.floor = self.new_floor()

    def tree(self):
        chance = self.chance
        specs = {"research": {"weight": chance.choice((1, 3))}}
        for name in TEAMS[:-1]:
            specs[name] = {"weight": chance.choice((1, 1, 2, 5))}
            if name == "red" or chance.random() < 0.8:
                specs[name]["quota"] = {"gpus": chance.choice((0, 1, 2.5, 4, 6))}
            if chance.random() < 0.5:
                specs[name]["parent"] = "research"
            if chance.random() < 0.2:
                specs[name]["minRuntime"] = "40s"
        for spec in specs.values():
            if chance.random() < 0.2:
                spec["limit"] = {"gpus": chance.choice((4, 8))}
        return specs

    def new_floor(self):
        floor = Floor()
        floor.add(*self.nodes)
        for name, spec in self.specs.items():
            floor.teams(team(name, *([name] if name in TEAMS else []), **spec))
            floor.ledger.teams.set_past_use(name, self.past_use[name])
        for (name, namespace), minimum in self.gangs.items():
            floor.gang(name, minimum, namespace)
        return floor

    def submit(self):
        chance, name = self.chance, f"w{next(self.serials)}"
        options = {"namespace": chance.choice(TEAMS), "priority": chance.choice((0, 0, 0, 10))}
        if chance.random() < 0.25:
            size, cards = chance.randint(2, 4), chance.choice((1, 2))
            self.gangs[name, options["namespace"]] = minimum = chance.randint(2, size)
            self.floor.gang(name, minimum, options["namespace"])
            made, gpus = members(name, size, cards=cards, **options), cards
        else:
            gpus = chance.choice((0.25, 0.5, 1, 1, 2, 4))
            size = {"mib": int(gpus * CARD_MIB)} if gpus < 1 else {"cards": gpus}
            made = [pod(name, **size, **options)]
        for manifest in made:
            self.pods[manifest["metadata"]["name"]] = manifest
            self.sizes[manifest["metadata"]["name"]] = gpus
        self.floor.queue(*made)

    def running(self):
        return sorted(name for name in self.pods if self.floor.ledger.claim(name))

    def team_of(self, name):
        return self.pods[name]["metadata"]["namespace"]

    def held(self, team_name, without=()):
        """With the room that is kept for its nominated pods."""
        nominations = self.floor.cycle.nominations.by_work.values()
        names = [*self.running(), *(name for nomination in nominations for name in nomination.hosts)]
        return sum(
            self.sizes[name] for name in names if self.team_of(name) == team_name and name not in without
        )

    def decide(self):
        floor = self.floor
        for _ in range(10_000):
            doomed = set(floor.victims())
            before = {name: self.held(name, doomed) for name in TEAMS}
            outcome = floor.step()
            if outcome is None:
                return
            if isinstance(outcome, Refused) and outcome.nominated:
                self.check_victims(outcome, doomed, before)
        raise AssertionError("the cycle never rests")

    def check_victims(self, outcome, doomed, before):
        nomination = self.floor.cycle.nominations.by_work[
            self.floor.cycle.entry_of(min(outcome.nominated)).id
        ]
        asker = nomination.work.owner.namespace
        for victim in set(nomination.preempted) - doomed:
            self.evictions[nomination.grounds] += 1
            loser = self.team_of(victim)
            if nomination.grounds is not Grounds.PRIORITY:
                self.askers.update(nomination.hosts)
            if loser != asker and "quota" in self.specs.get(loser, {}):
                assert before[loser] > self.specs[loser]["quota"]["gpus"], f"{victim} was inside its quota"
                if "minRuntime" in self.specs[loser] and "-" not in victim:
                    assert self.floor.ledger.now - self.floor.ledger.claim(victim).started >= 40

    def settle(self):
        """End the victims, and make them again. Whoever reclaimed has then started."""
        self.decide()
        for _ in range(100):
            victims = sorted(self.floor.victims())
            if not victims:
                assert self.askers <= set(self.floor.started)
                self.askers.clear()
                return
            for victim in victims:
                self.floor.ledger.release(victim)
            self.floor.queue(*(self.pods[victim] for victim in victims))
            self.decide()
        raise AssertionError("evictions never stop")

    def finish_something(self):
        if running := self.running():
            job = self.chance.choice(running).partition("-")[0]
            for name in [name for name in self.pods if name.partition("-")[0] == job]:
                del self.pods[name]
                self.floor.cycle.withdraw(name)
                self.floor.ledger.release(name)

    def shares(self):
        self.floor.cycle.catch_up()
        return {
            name: self.floor.cycle.queue.fair_shares.share(name) for name in (*self.specs, "namespace/loose")
        }

    def restart(self):
        """From what is stored: the bound pods, and the nominated nodes of the others."""
        old, shares = self.floor, self.shares()
        nominated = {
            pod: host for one in old.cycle.nominations.by_work.values() for pod, host in one.hosts.items()
        }
        running = self.running()
        self.floor = self.new_floor()
        self.floor.started = old.started
        self.floor.ledger.advance(old.ledger.now)
        for name in self.chance.sample(running, len(running)):
            self.floor.ledger.put(replace(old.ledger.claim(name)))
        for name in sorted(self.pods.keys() - set(running)):
            waiting = old.cycle.waiting(name)
            waiting.nominated = nominated.get(name, "")
            self.floor.cycle.submit(waiting)
        assert self.shares() == shares


def run(seed):
    world = World(seed)
    chance = world.chance
    for _ in range(30):
        chance.choice([world.submit] * 3 + [world.finish_something])()
        world.floor.ledger.advance(world.floor.ledger.now + chance.choice((0, 1, 20)))
        world.decide()
        if chance.random() < 0.15:
            world.restart()
        world.settle()

    # From here on demand is fixed, though past use goes on changing.
    quiet = 0
    for _ in range(60):
        before = world.evictions.total()
        world.floor.ledger.teams.set_past_use(chance.choice(TEAMS[:-1]), chance.randrange(8_000_000))
        world.floor.ledger.advance(world.floor.ledger.now + 60)
        world.settle()
        quiet = quiet + 1 if world.evictions.total() == before else 0
        if quiet == 12:
            return world.evictions
    raise AssertionError("evictions go on with fixed demand")


@pytest.mark.slow
def test_only_borrowers_are_reclaimed_and_only_for_work_that_starts_and_evictions_stop():
    evictions = sum(map(run, range(12)), Counter())

    assert evictions[Grounds.QUOTA] and evictions[Grounds.SHARE]
