"""Random bookings, pods, failures and time. The checks add up specs and pods, without the ledger's sums."""

import contextlib
import math
import random
from collections import Counter

import pytest

from moorage.api.fields import seconds
from moorage.api.v1alpha1.reservations import read_resources
from moorage.commitments.decisions.draft import RejectionError
from moorage.commitments.decisions.status import slot_fault
from moorage.errors import InputError
from moorage.ledger.amounts import CARDS_WITHOUT_IDS
from tests.support.builders import node, stock_node
from tests.support.promises import PREEMPTIBLE, World, commitment, failing

TEAMS = ("red", "green", "blue")
CARDS = {"a": 4, "b": 4, "c": 2, "stock": 4}
MIB = 16000
TICK = 100


class Story:
    def __init__(self, seed):
        self.dice, self.world, self.serial = random.Random(seed), World(), 0
        self.world.add(*(self.node(name) for name in CARDS))
        self.seen = Counter()

    def node(self, name):
        return stock_node(name, CARDS[name]) if name == "stock" else node(name, CARDS[name], MIB)

    def name(self):
        self.serial += 1
        return f"n{self.serial}"

    def book(self):
        dice, world = self.dice, self.world
        booked = list(world.state.commitments)
        ends = [seconds(c.spec.end) for c in world.state.commitments.values() if c.spec.end]
        ends = [end for end in ends if end > world.ledger.now]
        start = dice.choice([None, None, world.ledger.now + TICK * dice.randint(1, 4), *ends[-2:]])
        end = dice.choice([None, *((start or world.ledger.now) + TICK * n for n in (1, 2, 3, 5))])
        gpus = dice.choice([{}, {}, {"perNode": 2}, {"memoryMiB": 6000}])
        name = dice.choice(booked) if booked and dice.random() < 0.3 else self.name()
        count, lend = dice.randint(1, 3) * gpus.get("perNode", 1), dice.random() < 0.5
        with contextlib.suppress(RejectionError, InputError):
            world.book(
                commitment(name, count, dice.choice(TEAMS), start=start, end=end, gpus=gpus, lend=lend)
            )
            self.seen["back to back" if start in ends else "booked"] += 1

    def cancel(self):
        if booked := list(self.world.state.commitments):
            self.world.cancel(self.dice.choice(booked))

    def start_pod(self):
        dice = self.dice
        size = dice.choice([{"cards": 1}, {"cards": 2}, {"mib": 3000}, {"mib": 9000}, {}])
        life = dice.choice(
            [{}, {"labels": PREEMPTIBLE}, {"labels": PREEMPTIBLE}, {"activeDeadlineSeconds": 150}]
        )
        self.world.run(
            self.name(), dice.choice([*TEAMS, "default"]), cpu=dice.choice([1, 4, 6]), **size, **life
        )

    def end_pod(self):
        if pods := [c.id for c in self.world.ledger.claims.values() if c.running] + list(self.world.waiting):
            self.world.end(self.dice.choice(pods))

    def fail_or_mend(self):
        name, dice = self.dice.choice("abc"), self.dice
        if dice.random() < 0.2:
            for claim in list(self.world.ledger.claims.values()):
                if claim.running and claim.host == name:
                    self.world.end(claim.id)
            self.world.ledger.remove_host(name)
        else:
            self.world.add(failing(self.node(name), *dice.sample(range(CARDS[name]), dice.randint(0, 1))))

    def wait(self):
        self.world.settle(self.world.ledger.now + self.dice.choice([TICK // 2, TICK]))

    def step(self):
        moves = (self.book, self.cancel, self.start_pod, self.end_pod, self.fail_or_mend, self.wait)
        self.dice.choices(moves, (5, 1, 7, 3, 1, 4))[0]()
        self.check_only_failures_harm_slots()
        self.world.settle()
        self.check_only_failures_harm_slots()
        self.check_nothing_is_promised_twice()
        self.check_nothing_runs_twice()
        self.check_owners_run()

    def pods(self):
        return [claim for claim in self.world.ledger.claims.values() if claim.running]

    def check_only_failures_harm_slots(self):
        """A slot would move away from a pod that had been let onto its room, and hide the mistake."""
        for name, slot in self.world.state.slots.items():
            if slot.target_host and (found := slot_fault(self.world.state, name, slot)):
                assert "has failed" in found.why or "is gone" in found.why, (name, found)

    def check_nothing_is_promised_twice(self):
        now, slots = self.world.ledger.now, self.world.state.slots.values()
        for instant in {max(seconds(slot.start_time, now), now) for slot in slots}:
            held = Counter()
            for slot in slots:
                if slot.target_host and seconds(slot.start_time, -math.inf) <= instant < seconds(
                    slot.end_time
                ):
                    held.update({card.id: card.memory_mib for card in slot.cards})
                    held[slot.target_host, "cpu"] += read_resources(slot.resources)["cpu"]
                    held["stock"] += slot.gpus.count * (slot.target_host == "stock")
            self.check_within_limits(held)

    def check_nothing_runs_twice(self):
        held = Counter()
        for pod in self.pods():
            held.update({card: share.memory_mib for card, share in pod.amounts.cards.items()})
            held[pod.host, "cpu"] += pod.amounts.resources.get("cpu", 0)
            held["stock"] += pod.amounts.resources.get(CARDS_WITHOUT_IDS, 0)
        self.check_within_limits(held)

    def check_within_limits(self, held):
        for what, amount in held.items():
            assert amount <= (
                CARDS["stock"] if what == "stock" else 64_000 if isinstance(what, tuple) else MIB
            ), what

    def check_owners_run(self):
        """A pod of the size of any sound slot that its team is not using must start, on that very node."""
        world, now = self.world, self.world.ledger.now
        for name, slot in list(world.state.slots.items()):
            begun = slot.target_host and seconds(slot.start_time, now) <= now
            if not begun or name not in world.state.slots or slot_fault(world.state, name, slot):
                continue
            if any(
                p.owner.namespace == slot.team and p.host == slot.target_host and p.amounts.card_count
                for p in self.pods()
            ):
                continue
            if self.dice.random() < 0.7 or any(key.startswith(slot.team) for key in world.waiting):
                continue
            size = {"cards": slot.gpus.count, "mib": slot.gpus.memory_mib, "cpu": slot.resources["cpu"]}
            probe, evicted = self.name(), len(world.evicted)
            world.run(probe, slot.team, nodeSelector={"kubernetes.io/hostname": slot.target_host}, **size)
            world.settle()
            assert world.ledger.claim(f"{slot.team}/{probe}"), (
                name,
                slot,
                world.refusals[f"{slot.team}/{probe}"],
            )
            self.seen["reclaimed" if len(world.evicted) > evicted else "ran"] += 1
            world.end(f"{slot.team}/{probe}")
            world.settle()


def tell(seeds):
    seen = Counter()
    for seed in seeds:
        story = Story(seed)
        for step in range(60):
            try:
                story.step()
            except AssertionError as error:
                raise AssertionError(f"seed {seed}, step {step}") from error
        seen += story.seen
    return seen


@pytest.mark.slow
def test_no_card_is_promised_twice_and_an_owner_that_fits_its_slot_runs():
    assert set(tell(range(4))) == {"booked", "back to back", "ran", "reclaimed"}


@pytest.mark.slow
def test_the_same_over_many_more_stories():
    assert min(tell(range(4, 44)).values()) > 5
