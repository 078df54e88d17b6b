"""Kueue's queues. A ClusterQueue becomes a Team with its LocalQueues' namespaces, and a Cohort its parent."""

from collections.abc import Iterator, Sequence

import msgspec

from moorage.api.crd import Manifest
from moorage.api.meta import Wire
from moorage.errors import InputError, quoted
from moorage.ledger.team_tree import MOST_LEVELS
from moorage.teams.commands.convert import drafts, kueue_quotas
from moorage.teams.commands.convert.drafts import Amount, name_of
from moorage.teams.commands.convert.kueue_quotas import FlavorSpec, ResourceGroup, as_limit, as_quota

GROUP = "kueue.x-k8s.io"

_NEVER = "Never"
_LEAST_WEIGHT = 0.001
_REASONS = {
    "namespaceSelector": "a Team lists its namespaces",
    "flavorFungibility": "a pod takes an idle card of any model that it accepts, before it evicts",
    "borrowWithinCohort": "priority orders only a team's own work",
    "admissionScope": "past use always counts, between teams",
}


class _FairSharing(Wire):
    weight: Amount = 1


class _Preemption(Wire):
    within_cluster_queue: str = _NEVER
    reclaim_within_cohort: str = _NEVER


class _ClusterQueue(Wire):
    cohort: str = ""
    """The older name of `cohort_name`."""
    cohort_name: str = ""
    resource_groups: tuple[ResourceGroup, ...] = ()
    fair_sharing: _FairSharing = msgspec.field(default_factory=_FairSharing)
    preemption: _Preemption = msgspec.field(default_factory=_Preemption)
    queueing_strategy: str = "BestEffortFIFO"
    stop_policy: str = "None"

    @property
    def above(self) -> str:
        return self.cohort_name or self.cohort


class _Cohort(Wire):
    parent: str = ""
    """The older name of `parent_name`."""
    parent_name: str = ""
    resource_groups: tuple[ResourceGroup, ...] = ()
    fair_sharing: _FairSharing = msgspec.field(default_factory=_FairSharing)

    @property
    def above(self) -> str:
        return self.parent_name or self.parent


class _LocalQueue(Wire):
    cluster_queue: str = ""
    stop_policy: str = "None"


def cluster_queue(source: Manifest, manifests: Sequence[Manifest]) -> Iterator[Manifest | str]:
    spec = drafts.read_spec(source, _ClusterQueue)
    models = _models(manifests)
    gpus = kueue_quotas.read_gpus(spec.resource_groups, models)
    yield from _implied_cohort(source, spec.above, manifests)
    yield from drafts.left_out(source, spec, _REASONS)
    yield from kueue_quotas.notes_on(spec.resource_groups, models)
    yield from _notes_on_policies(spec)

    # Outside a cohort there is nobody to borrow from.
    limit = as_limit(gpus.nominal, gpus.borrowing if spec.above else dict.fromkeys(gpus.nominal, 0))
    if spec.stop_policy != "None":
        limit = {"gpus": 0}
        yield f"stopPolicy {quoted(spec.stop_policy)} becomes a limit of 0, which stops no running pod"
    elif not gpus.nominal:
        yield "it has no quota of GPUs, so the Team is limited to none"
    queues = _queues_by_namespace(manifests)
    namespaces = sorted(namespace for namespace, queue in queues.items() if queue == name_of(source))
    if not namespaces:
        yield "no LocalQueue here gives it a namespace. Convert them together, or fill in spec.namespaces"
    yield drafts.team(
        source,
        {
            "parent": spec.above,
            "namespaces": namespaces,
            "quota": as_quota(gpus.nominal),
            "limit": limit,
            "weight": _weight(spec.fair_sharing),
            "preemptWithinTeam": spec.preemption.within_cluster_queue != _NEVER,
        },
    )


def cohort(source: Manifest, manifests: Sequence[Manifest]) -> Iterator[Manifest | str]:
    name = name_of(source)
    if any(name_of(queue) == name for queue in drafts.all_of(manifests, GROUP, "ClusterQueue")):
        raise InputError(f"a ClusterQueue and a cohort are both named {quoted(name)}. Rename one")
    spec = drafts.read_spec(source, _Cohort)
    models = _models(manifests)
    own = kueue_quotas.read_gpus(spec.resource_groups, models)
    nominal = _nominal_under(name, manifests)
    yield from _implied_cohort(source, spec.above, manifests)
    yield from drafts.left_out(source, spec, _REASONS)
    yield from kueue_quotas.notes_on(spec.resource_groups, models)
    if not spec.above:
        yield f"the teams of {name} may also borrow idle cards from outside it. To stop that, give it a limit"
    yield drafts.team(
        source,
        {
            "parent": spec.above,
            # Kueue adds a cohort's own quota to its children's. A Team's contains theirs.
            "quota": as_quota(nominal) if any(own.nominal.values()) else None,
            "limit": as_limit(nominal, own.borrowing) if own.nominal else None,
            "weight": _weight(spec.fair_sharing),
        },
    )


def local_queue(source: Manifest, manifests: Sequence[Manifest]) -> Iterator[Manifest | str]:
    spec = drafts.read_spec(source, _LocalQueue)
    namespace = _namespace_of(source)
    chosen = _queues_by_namespace(manifests).get(namespace)
    yield from drafts.left_out(source, spec, {"fairSharing": "weights are between teams"})
    if spec.stop_policy != "None":
        yield "spec.stopPolicy is left out: it has no counterpart"
    if spec.cluster_queue not in map(name_of, drafts.all_of(manifests, GROUP, "ClusterQueue")):
        command = f"moorage team set {spec.cluster_queue} --add-namespace {namespace}"
        yield f"its ClusterQueue is not here. Convert them together, or run: {command}"
    elif chosen != spec.cluster_queue:
        yield f"it is left out: a namespace has one team, and {namespace} is in {chosen}"


def _notes_on_policies(spec: _ClusterQueue) -> Iterator[str]:
    if spec.above and spec.preemption.reclaim_within_cohort != "Any":
        policy = quoted(spec.preemption.reclaim_within_cohort)
        yield f"reclaimWithinCohort was {policy}. A Team takes its quota back from borrowers of any priority"
    if spec.preemption.within_cluster_queue == "LowerOrNewerEqualPriority":
        yield "withinClusterQueue: a Team preempts only work of lower priority"
    if spec.queueing_strategy == "StrictFIFO":
        yield "StrictFIFO is left out: later work may pass, and backfill keeps room for what waits"
    if not drafts.number(spec.fair_sharing.weight, "spec.fairSharing.weight"):
        yield f"a weight of 0 becomes {_LEAST_WEIGHT}"


def _implied_cohort(source: Manifest, name: str, manifests: Sequence[Manifest]) -> Iterator[Manifest | str]:
    """A cohort needs no object in Kueue. Its Team comes before that of the first that names it."""
    if not name or name in map(name_of, drafts.all_of(manifests, GROUP, "Cohort")):
        return
    if _members(name, manifests)[0] is source:
        yield from cohort({"kind": "Cohort", "metadata": {"name": name}}, manifests)


def _members(name: str, manifests: Sequence[Manifest]) -> list[Manifest]:
    queues = drafts.all_of(manifests, GROUP, "ClusterQueue")
    cohorts = drafts.all_of(manifests, GROUP, "Cohort")
    return [
        *(one for one in queues if drafts.read_spec(one, _ClusterQueue).above == name),
        *(one for one in cohorts if drafts.read_spec(one, _Cohort).above == name),
    ]


def _nominal_under(name: str, manifests: Sequence[Manifest], level: int = 1) -> dict[str, float]:
    """Of a cohort and all that is below it, by model."""
    if level >= MOST_LEVELS:
        raise InputError(f"its cohorts go round in a circle, or make more than {MOST_LEVELS} levels")
    models = _models(manifests)
    own = [one for one in drafts.all_of(manifests, GROUP, "Cohort") if name_of(one) == name]
    members = _members(name, manifests)
    queues = [member for member in members if member["kind"] == "ClusterQueue"]
    groups = (drafts.read_spec(one, _Cohort).resource_groups for one in (*own, *queues))
    parts = [kueue_quotas.read_gpus(one, models).nominal for one in groups]
    parts += (
        _nominal_under(name_of(one), manifests, level + 1) for one in members if one["kind"] == "Cohort"
    )
    return kueue_quotas.added(parts)


def _queues_by_namespace(manifests: Sequence[Manifest]) -> dict[str, str]:
    """A namespace that has several goes to the ClusterQueue with the most GPUs."""
    sizes = {}
    for queue in drafts.all_of(manifests, GROUP, "ClusterQueue"):
        groups = drafts.read_spec(queue, _ClusterQueue).resource_groups
        sizes[name_of(queue)] = sum(kueue_quotas.read_gpus(groups, {}).nominal.values())
    named: dict[str, list[str]] = {}
    for local in drafts.all_of(manifests, GROUP, "LocalQueue"):
        if (name := drafts.read_spec(local, _LocalQueue).cluster_queue) in sizes:
            named.setdefault(_namespace_of(local), []).append(name)
    return {namespace: max(names, key=sizes.__getitem__) for namespace, names in named.items()}


def _namespace_of(local: Manifest) -> str:
    return str(local["metadata"].get("namespace") or "default")


def _models(manifests: Sequence[Manifest]) -> dict[str, str]:
    flavors = drafts.all_of(manifests, GROUP, "ResourceFlavor")
    return {name_of(flavor): drafts.read_spec(flavor, FlavorSpec).model for flavor in flavors}


def _weight(fair_sharing: _FairSharing) -> float | None:
    weight = max(drafts.number(fair_sharing.weight, "spec.fairSharing.weight"), _LEAST_WEIGHT)
    return None if weight == 1 else drafts.plain(weight)
