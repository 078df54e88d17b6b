import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.api import hami
from moorage.api.k8s.nodes import Node
from moorage.placement.cycle.cycle import Cycle
from moorage.placement.engine.engine import Engine
from moorage.placement.model.reasons import Refusal
from moorage.placement.queue.backfill import BackfillOptions
from moorage.placement.queue.outcomes import Placed, Planning
from moorage.placement.queue.waiting import Waiting
from moorage.placement.sources.pods import pod_owner, pod_request
from moorage.scheduling.reports.audit import audit_fleet
from tests.support.builders import node, pod
from tests.support.fleet import Fleet, typed_pod
from tests.support.randomised import NAMESPACES, constraints, gpu_node, gpu_pod, host_port, node_traits


def submit(cycle, manifest, priority=0, since=0):
    typed = typed_pod(manifest)
    return cycle.submit(Waiting(typed.key, pod_owner(typed), pod_request(typed), priority, since))


def decisions(cycle):
    return [outcome for outcome in iter(cycle.step, None) if not isinstance(outcome, Planning)]


def placed(cycle):
    return [outcome.waiting.owner.name for outcome in decisions(cycle) if isinstance(outcome, Placed)]


def test_pods_go_by_priority_then_by_age_whatever_their_shape(fleet):
    fleet.add(node("a"))
    cycle = Cycle(fleet.ledger, fleet.engine)
    for name, cpu, priority, since in [("d", 1, 0, 4), ("b", 1, 0, 2), ("c", 2, 0, 3), ("a", 1, 9, 5)]:
        submit(cycle, pod(name, cpu=cpu), priority, since)

    assert placed(cycle) == ["a", "b", "c", "d"]


def test_a_thousand_equal_pods_that_cannot_fit_cost_one_decision(fleet):
    fleet.add(node("a"))
    cycle = Cycle(fleet.ledger, fleet.engine)
    for index in range(1000):
        submit(cycle, pod(f"p{index}", cards=2))

    (refused,) = decisions(cycle)

    assert len(refused.waiting) == 1000
    assert submit(cycle, pod("one-more", cards=2)) is refused.refusal


@pytest.mark.slow
def test_a_thousand_different_pods_that_cannot_fit_are_not_tried_as_others_come_and_go(fleet):
    fleet.add(node("a"))
    cycle = Cycle(fleet.ledger, fleet.engine)
    for index in range(500):
        submit(cycle, pod(f"big{index}", mib=20000 + index))
        submit(cycle, pod(f"picky{index}", mib=1, nodeSelector={"rack": str(index)}))
    assert len(decisions(cycle)) == 1000

    submit(cycle, pod("fits", mib=100))
    assert len(decisions(cycle)) == 1
    fleet.ledger.release("default/fits")
    fleet.add(node("b"))
    assert decisions(cycle) == []

    fleet.add(node("c", labels={"rack": "7"}))
    assert placed(cycle) == ["picky7"]


class World:
    """Stored objects, and a cycle that hears of each change to them."""

    def __init__(self, chance):
        self.chance, self.nodes, self.pods, self.fleet = chance, {}, {}, Fleet()
        self.fleet.engine.listers.namespace_labels.update(NAMESPACES)
        self.cycle = Cycle(self.fleet.ledger, self.fleet.engine, BackfillOptions(most=0))

    def add_node(self, step):
        name = f"n{self.chance.randrange(5)}"
        manifest = gpu_node(random.Random(name), name, **node_traits(self.chance))
        self.nodes[name] = manifest
        self.fleet.add(manifest)

    def remove_node(self, step):
        name = f"n{self.chance.randrange(5)}"
        self.nodes.pop(name, None)
        self.fleet.ledger.remove_host(name)

    def add_pod(self, step):
        chance = self.chance
        manifest = gpu_pod(chance, f"p{step}", **(constraints(chance) if chance.random() < 0.6 else {}))
        manifest["spec"]["containers"][0]["ports"] = [host_port(chance)] * (chance.random() < 0.15)
        self.pods[typed_pod(manifest).key] = manifest
        submit(self.cycle, manifest, chance.randrange(3), step)

    def delete_pod(self, step):
        if self.pods:
            del self.pods[key := self.chance.choice(list(self.pods))]
            self.cycle.withdraw(key)
            self.fleet.ledger.release(key)

    def advance_pod(self, step):
        """Its init containers finish, or it starts to terminate."""
        if self.bound():
            manifest = self.chance.choice(self.bound())
            done = {"state": {"terminated": {"exitCode": 0}}}
            inits = [{"name": c["name"], **done} for c in manifest["spec"]["initContainers"]]
            manifest["status"] = {"initContainerStatuses": inits}
            if self.chance.random() < 0.3:
                manifest["metadata"]["deletionTimestamp"] = "2027-01-01T00:00:00Z"
            self.fleet.add(manifest)

    def schedule(self):
        """The holds stay as the cycle made them, so that the comparison below covers them too."""
        while outcome := self.cycle.step():
            for victim in self.cycle.nominations.doomed() & self.pods.keys():
                del self.pods[victim]
                self.fleet.ledger.release(victim)
            if isinstance(outcome, Placed):
                manifest, placement = self.pods[outcome.waiting.id], outcome.placement
                manifest["spec"] |= {"nodeName": placement.host.name, "priority": outcome.waiting.priority}
                if placement.grants and not placement.host.counted:
                    allocation = placement.allocation(len(typed_pod(manifest).all_containers))
                    manifest["metadata"]["annotations"] |= {
                        hami.ALLOCATED: hami.encode_allocation(allocation),
                        hami.ASSIGNED_NODE: placement.host.name,
                    }

    def bound(self):
        return [manifest for manifest in self.pods.values() if "nodeName" in manifest["spec"]]


def contents(ledger):
    """These pods' manifests do not say when they were bound."""
    claims = {key: msgspec.structs.replace(claim, started=0) for key, claim in ledger.claims.items()}
    return claims, {a.host.name: (a.host, a.occupied(ledger.now)) for a in ledger.host_states()}


@pytest.mark.slow
@settings(max_examples=20)
@given(st.integers(0, 2**32))
def test_after_any_events_the_ledger_equals_a_rebuilt_one_and_no_card_is_overbooked_and_no_pod_stranded(seed):
    world = World(chance := random.Random(seed))
    events = [
        *[world.add_pod] * 5,
        *[world.delete_pod, world.add_node, world.advance_pod] * 2,
        world.remove_node,
    ]
    for step in range(80):
        chance.choice(events)(step)
        if chance.random() < 0.3:
            continue
        world.schedule()
        nodes = [msgspec.convert(manifest, Node) for manifest in world.nodes.values()]
        assert list(audit_fleet(nodes, map(typed_pod, world.bound()))) == []
        if chance.random() < 0.7:
            continue

        rebuilt = Fleet()
        rebuilt.add(*world.bound(), *world.nodes.values())
        assert contents(rebuilt.ledger) == contents(world.fleet.ledger)

        fresh = Engine()
        fresh.listers.namespace_labels.update(NAMESPACES)
        for manifest in world.pods.values():
            if "nodeName" not in manifest["spec"]:
                assert isinstance(fresh.place(rebuilt.ledger, pod_request(typed_pod(manifest))), Refusal)
