"""Manifests for teams and gangs, and a cycle that is driven by hand."""

import msgspec

from moorage.api.k8s.disruptions import DisruptionBudget
from moorage.api.operators.closeness import PREFERRED, REQUIRED
from moorage.api.operators.gangs import GROUP_LABEL, POD_GROUPS, AnyGroup, Convention
from moorage.api.v1alpha1.teams import Team
from moorage.ledger.allowances import Allowance
from moorage.placement.cycle.cycle import Cycle
from moorage.placement.queue.backfill import BackfillOptions
from moorage.placement.queue.outcomes import Placed, Refused, Started
from moorage.placement.sources.card_requests import GpuDefaults
from moorage.scheduling.decisions.gang_readers.levels import Topologies
from moorage.scheduling.decisions.gang_readers.terms import GangSources, read_gang
from moorage.scheduling.decisions.intake import as_waiting
from moorage.scheduling.settings import SchedulingSettings
from moorage.teams.decisions.status import allowance
from tests.support.builders import pod
from tests.support.fleet import Fleet, typed_pod
from tests.support.promises import custom


def team(name, *namespaces, **spec):
    return custom("Team", name, namespaces=namespaces, **spec)


def owed(name, gpus=None, *, models=None, **spec):
    """A Team with the namespace of its own name, and a quota."""
    quota = ({} if gpus is None else {"gpus": gpus}) | ({"models": models} if models else {})
    return team(name, name, quota=quota, **spec)


def pods_of(namespace, count, first=0, **options):
    """Named for their namespace. One whole card each, unless the options say otherwise."""
    options = options if {"cards", "mib"} & options.keys() else {"cards": 1, **options}
    return [
        pod(f"{namespace}{index}", namespace=namespace, **options) for index in range(first, first + count)
    ]


def pod_group(
    name, minimum, namespace="default", annotations=None, api_version=POD_GROUPS.api_version, **spec
):
    meta = {"name": name, "namespace": namespace, "annotations": annotations or {}}
    return {
        "apiVersion": api_version,
        "kind": "PodGroup",
        "metadata": meta,
        "spec": {"minMember": minimum, **spec},
    }


def members(gang, count, first=0, labels=None, **options):
    """One whole card each, unless the options say otherwise."""
    options = options if {"cards", "mib"} & options.keys() else {"cards": 1, **options}
    labels = {GROUP_LABEL: gang, **(labels or {})}
    return [pod(f"{gang}-{index}", labels=labels, **options) for index in range(first, first + count)]


def disruption_budget(name, labels, namespace="default"):
    meta, spec = (
        {"name": name, "namespace": namespace},
        {"minAvailable": 1, "selector": {"matchLabels": labels}},
    )
    return {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": meta, "spec": spec}


class Floor:
    """Pods go by name here. Victims stay until `end` is called, as they do for their grace period."""

    def __init__(self, fleet=None, backfill=None):
        self.fleet = fleet or Fleet()
        self.ledger, self.add = self.fleet.ledger, self.fleet.add
        self.cycle = Cycle(self.ledger, self.fleet.engine, backfill or BackfillOptions())
        self.refusals, self.started, self._serial = {}, [], 0
        self._drafts = {}

    def team(self, name, *namespaces, **allowance):
        self.ledger.teams.put(name, namespaces or (name,), Allowance(**allowance))

    def teams(self, *manifests):
        for manifest in manifests:
            typed = msgspec.convert(manifest, Team)
            self.ledger.teams.put(typed.key, typed.spec.namespaces, allowance(typed))

    def topology(self, *levels):
        self.fleet.engine.listers.topologies = [levels]

    def gang(
        self,
        name,
        minimum,
        namespace="default",
        annotations=None,
        *,
        required_topology="",
        preferred_topology="",
        **spec,
    ):
        """Defines it as a PodGroup with these fields would."""
        notes = {REQUIRED: required_topology, PREFERRED: preferred_topology, **(annotations or {})}
        group = msgspec.convert(pod_group(name, minimum, namespace, notes, **spec), AnyGroup)
        topologies = Topologies({"default": self.fleet.engine.listers.default_topology}, {})
        self._drafts[group.key] = draft = read_gang(
            GangSources(Convention("", ()), (), group), topologies, GpuDefaults()
        )
        self.cycle.gangs.define(group.key, draft.terms)

    def protect(self, labels, allowed):
        manifest = disruption_budget("budget", labels) | {"status": {"disruptionsAllowed": allowed}}
        self.fleet.engine.listers.disruptions.put(msgspec.convert(manifest, DisruptionBudget))
        self.cycle.reconsider_victims()

    def queue(self, *manifests):
        for manifest in manifests:
            typed = typed_pod(manifest, uid=manifest["metadata"]["name"])
            waiting = as_waiting(typed, SchedulingSettings())
            if draft := self._drafts.get(waiting.gang):
                self.cycle.gangs.settle(waiting.gang, waiting.id, draft.locate(typed))
            self._serial += 1
            waiting.since = self.ledger.now - 1 / self._serial
            if refusal := self.cycle.submit(waiting):
                self.refusals[waiting.id] = refusal

    def step(self):
        outcome = self.cycle.step()
        if isinstance(outcome, Refused):
            self.refusals |= {waiting.id: outcome.refusal for waiting in outcome.waiting}
        for placed in outcome.members if isinstance(outcome, Started) else [outcome]:
            if isinstance(placed, Placed):
                self.started.append(placed.waiting.id)
                self.refusals.pop(placed.waiting.id, None)
        return outcome

    def run(self, *manifests, after=0):
        """Submit, and decide until there is nothing to do. Returns the pods that were placed."""
        self.ledger.advance(self.ledger.now + after)
        self.queue(*manifests)
        before = len(self.started)
        for _ in range(100_000):
            if not self.step():
                return self.started[before:]
        raise AssertionError("the cycle never rests")

    def end(self, *names):
        for name in names:
            self.cycle.withdraw(name)
            self.ledger.release(name)
        return self.run()

    def why(self, name):
        return self.refusals[name].reason

    def host(self, name):
        return self.ledger.claim(name).host

    def victims(self):
        return self.cycle.nominations.doomed() & self.ledger.claims.keys()
