"""Gangs that are named: by a PodGroup of any kind, or by pods that carry their own minimum."""

from collections.abc import Callable, Collection

from moorage.api import hami, quantity
from moorage.api.k8s.pods import Pod
from moorage.api.k8s.selectors import compiled, matches
from moorage.api.operators import gangs
from moorage.api.operators.gangs import (
    AnySpec,
    Convention,
    NetworkTopology,
    SubGroup,
    TopologyConstraint,
    role_of,
    said,
)
from moorage.errors import InputError, quoted
from moorage.placement.gangs.groups import EACH, MOST_DEPTH, GangTerms, Group, Path, Position
from moorage.scheduling.decisions.gang_readers.draft import (
    Draft,
    MemberTerms,
    agreed,
    bounded,
    count_in,
    index_of,
)
from moorage.scheduling.decisions.gang_readers.levels import Topologies

# Operators copy every request of the pods into minResources, under a quota's names too.
_COUNTED_ELSEWHERE = hami.RESOURCES - {hami.GPU}
_FIRST_ROLES = ("master", "chief", "leader", "launcher")

PathOf = Callable[[Pod], Path]


def from_members(convention: Convention, members: Collection[MemberTerms]) -> Draft:
    key = convention.minimum_key
    text = agreed("minimum", [member.notes for member in members], key)
    if not text:
        raise InputError(f"no member has {key}")
    return _draft(GangTerms(Group(minimum=bounded(count_in(key, text), key))), lambda _: ())


def from_group(spec: AnySpec, topologies: Topologies) -> Draft:
    if spec.scheduling_policy:
        return _from_kubernetes(spec)
    root = Group(minimum=bounded(spec.min_member, "spec.minMember"))
    root = _within_tier(root, spec.network_topology, topologies, "spec")
    root = _constrained(root, spec.topology_constraint)
    if spec.sub_groups:
        root, path_of = _with_kai_subgroups(root, spec)
    elif spec.sub_group_policy:
        root, path_of = _with_volcano_subgroups(root, spec, topologies)
    else:
        root, path_of = _with_tasks(root, spec)

    constraints = (spec.topology_constraint, *(one.topology_constraint for one in spec.sub_groups or ()))
    topology = next((one.topology for one in constraints if one and one.topology), "")
    return _draft(GangTerms(root, topology=topology, resources=_min_resources(spec)), path_of)


def _draft(terms: GangTerms, path_of: PathOf) -> Draft:
    def locate(pod: Pod) -> Position:
        role = role_of(pod)
        job_index = pod.metadata.labels.get("jobset.sigs.k8s.io/job-index", "").zfill(10)
        return Position(path_of(pod), (role not in _FIRST_ROLES, role, job_index, index_of(pod) or 0))

    return Draft(terms, locate)


def _min_resources(spec: AnySpec) -> tuple[tuple[str, int], ...]:
    resources = {
        name: quantity.amount(name, str(amount))
        for name, amount in (spec.min_resources or {}).items()
        if name not in _COUNTED_ELSEWHERE and not name.startswith(("requests.", "limits.", "count/"))
    }
    return tuple(sorted(resources.items()))


def _from_kubernetes(spec: AnySpec) -> Draft:
    unsupported = {
        "resourceClaims": spec.resource_claims,
        "parentCompositePodGroupName": spec.parent_composite_pod_group_name,
    }
    for field, value in unsupported.items():
        if value:
            raise InputError(f"spec.{field} is not supported")
    gang = spec.scheduling_policy.gang if spec.scheduling_policy else None
    minimum = bounded(gang.min_count, "spec.schedulingPolicy.gang.minCount") if gang else 1
    keys = spec.scheduling_constraints.topology if spec.scheduling_constraints else ()
    mode = spec.disruption_mode or ""
    goes_whole = mode == "PodGroup" or (isinstance(mode, dict) and "all" in mode)
    root = Group(minimum=minimum, required=keys[0].key if keys else "")
    return _draft(GangTerms(root, goes_whole=goes_whole, mixes_models=gang is None), lambda _: ())


def _with_tasks(root: Group, spec: AnySpec) -> tuple[Group, PathOf]:
    tasks = {task: count for task, count in (spec.min_task_member or {}).items() if count > 0}
    # Volcano heeds the tasks only where the minimum covers them all.
    if sum(tasks.values()) > spec.min_member:
        tasks = {}
    children = tuple(Group(task, count) for task, count in sorted(tasks.items()))
    return root._replace(children=children), lambda pod: (said(pod, gangs.ROLE),)


def _within_tier(group: Group, wanted: NetworkTopology | None, topologies: Topologies, field: str) -> Group:
    if wanted is None:
        return group
    label = topologies.label_of_tier(wanted.highest_tier_allowed or 1, wanted.highest_tier_name)
    if wanted.mode == "soft":
        return group._replace(preferred=label)
    if not label:
        tier = (
            quoted(wanted.highest_tier_name) if wanted.highest_tier_name else wanted.highest_tier_allowed or 1
        )
        fix = "List the tiers' node labels in the Topology named default."
        raise InputError(f"{field}.networkTopology: no level stands for tier {tier}. {fix}")
    return group._replace(required=label)


def _with_volcano_subgroups(root: Group, spec: AnySpec, topologies: Topologies) -> tuple[Group, PathOf]:
    policies = spec.sub_group_policy or ()
    children = []
    for number, policy in enumerate(policies):
        field = f"spec.subGroupPolicy[{number}]"
        if not policy.name:
            raise InputError(f"{field} has no name")
        each = Group(EACH, bounded(policy.sub_group_size, f"{field}.subGroupSize"))
        each = _within_tier(each, policy.network_topology, topologies, field)
        children.append(Group(policy.name, children=(each,), least_children=policy.min_sub_groups))

    def path_of(pod: Pod) -> Path:
        labels = pod.metadata.labels
        for policy in policies:
            is_selected = policy.label_selector is None or matches(compiled(policy.label_selector), labels)
            if is_selected and all(key in labels for key in policy.match_label_keys):
                return policy.name, ",".join(labels[key] for key in policy.match_label_keys) or "all"
        return ()

    return root._replace(children=tuple(children)), path_of


def _constrained(group: Group, constraint: TopologyConstraint | None) -> Group:
    if constraint is None:
        return group
    return group._replace(
        required=constraint.required_topology_level, preferred=constraint.preferred_topology_level
    )


def _with_kai_subgroups(root: Group, spec: AnySpec) -> tuple[Group, PathOf]:
    by_parent: dict[str, list[SubGroup]] = {}
    for subgroup in spec.sub_groups or ():
        by_parent.setdefault(subgroup.parent or "", []).append(subgroup)
    paths: dict[str, Path] = {}

    def with_children(group: Group, path: Path, least: int | None) -> Group:
        subgroups = by_parent.get(group.name, [])
        if not subgroups:
            return group
        if len(path) >= MOST_DEPTH:
            raise InputError(f"spec.subGroups are nested more than {MOST_DEPTH} deep")
        if least is not None and least > len(subgroups):
            raise InputError(f"minSubGroup is {least}, of {len(subgroups)} subgroups")
        children = tuple(read(subgroup, path) for subgroup in subgroups)
        # KAI counts a parent's children, and not its pods.
        return group._replace(minimum=0, children=children, least_children=least)

    def read(subgroup: SubGroup, above: Path) -> Group:
        name = subgroup.name
        if not name or name in paths:
            raise InputError(f"spec.subGroups: the name {quoted(name)} is empty, or used twice")
        paths[name] = (*above, name)
        minimum = 1 if subgroup.min_member is None else bounded(subgroup.min_member, f"minMember of {name}")
        group = _constrained(Group(name, minimum), subgroup.topology_constraint)
        return with_children(group, paths[name], subgroup.min_sub_group)

    root = with_children(root, (), spec.min_sub_group)
    for subgroup in spec.sub_groups or ():
        if subgroup.name not in paths:
            raise InputError(
                f"spec.subGroups: the parents of {quoted(subgroup.name)} are missing, or a circle"
            )
    return root, lambda pod: paths.get(said(pod, gangs.KAI_SUBGROUP), ())
