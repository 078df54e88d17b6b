"""Gangs that have no PodGroup, and get their size from the workload that owns them.

Some owners make their pods in stages. Nothing waits for pods that cannot exist yet: a later stage is a
`late` group, or one with a stand-in if the first stage holds cards while it waits for it.
"""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from moorage.api.k8s.pods import GANG_MINIMUM, GPU_TOLERATION, Pod, PodSpec
from moorage.api.meta import Object, ObjectMeta
from moorage.api.operators import owners
from moorage.api.operators.gangs import LEADER, WORKER, role_of
from moorage.api.operators.owners import (
    DerivedGang,
    GangJob,
    JobSet,
    KubeflowJob,
    LeaderWorkerSet,
    PodTemplate,
    RayCluster,
    ReplicatedJob,
    WorkerGroup,
)
from moorage.errors import InputError
from moorage.placement.gangs.groups import EACH, GangTerms, Group, Position, size_of
from moorage.placement.model.requests import InjectionMode, Request
from moorage.placement.sources.card_requests import GpuDefaults
from moorage.placement.sources.pods import pod_request
from moorage.scheduling.decisions.gang_readers.draft import (
    WHOLE_GANG,
    Draft,
    MemberTerms,
    Notes,
    agreed,
    bounded,
    count_in,
    index_of,
    number,
)

_FOLLOWERS = "followers of "
_LAUNCHER = "launcher"
_FIRST_ROLES = ("master", "chief", _LAUNCHER)


def from_owner(
    gang: DerivedGang, owner: Object, members: Collection[MemberTerms], succeeded: int, defaults: GpuDefaults
) -> Draft:
    """`succeeded` counts the members that have, and that still exist."""
    draft = _read(gang, owner, members, succeeded, defaults)
    recorded = (number(dict(member.notes).get(GANG_MINIMUM, "")) for member in members)
    started_with = max(filter(None, recorded), default=0)
    root = draft.terms.root
    if not 0 < started_with < size_of(root):
        return draft
    # It has been scaled up while it runs. The new members are growth, and what runs is not short of them.
    roles = tuple(
        role if role.name in (LEADER, *_FIRST_ROLES) else role._replace(minimum=0) for role in root.children
    )
    return draft._replace(
        terms=draft.terms._replace(root=root._replace(minimum=started_with, children=roles))
    )


def _read(
    gang: DerivedGang, owner: Object, members: Collection[MemberTerms], succeeded: int, defaults: GpuDefaults
) -> Draft:
    notes = [tuple(owner.metadata.annotations.items()), *(member.notes for member in members)]
    match owner:
        case GangJob():
            return _job(owner, notes, succeeded)
        case JobSet():
            return _job_set(owner, defaults)
        case LeaderWorkerSet():
            return _leader_worker_set(owner, [member.notes for member in members], defaults)
        case KubeflowJob():
            return _kubeflow_job(gang, owner)
        case _:
            assert isinstance(owner, RayCluster)
            return _ray_cluster(owner)


def _job(job: GangJob, notes: Sequence[Notes], succeeded: int) -> Draft:
    minimum = job.spec.at_once
    if text := agreed("minimum", notes, *owners.JOB_MINIMUMS):
        minimum = min(minimum, count_in(" or ".join(owners.JOB_MINIMUMS), text))
    size = bounded(minimum, "spec.parallelism")
    # These will not be made again.
    gone = max(job.status.succeeded - succeeded, 0) + _count_indexes(job.status.failed_indexes or "")
    return Draft(
        GangTerms(Group(minimum=max(size - gone, 1))),
        lambda pod: Position((), (index_of(pod) or 0,)),
        {WHOLE_GANG: size},
        has_partial_slices=gone > 0 or job.spec.completions not in (None, job.spec.at_once),
    )


def _count_indexes(ranges: str) -> int:
    """Of a list such as `1,3-5`."""
    bounds = (part.split("-") for part in ranges.split(",") if part)
    return sum((number(ends[-1]) or 0) - (number(ends[0]) or 0) + 1 for ends in bounds)


def _job_set(job_set: JobSet, defaults: GpuDefaults) -> Draft:
    roles = {role.name: role for role in job_set.spec.replicated_jobs}
    order = {name: position for position, name in enumerate(roles)}
    policy = job_set.spec.startup_policy
    is_in_order = policy is not None and policy.startup_policy_order == "InOrder"

    def is_exclusive(role: ReplicatedJob) -> bool:
        notes = (job_set.metadata.annotations, role.template.metadata.annotations or {})
        return any(owners.JOB_SET_EXCLUSIVE in one for one in notes)

    def is_late(role: ReplicatedJob) -> bool:
        return bool(role.depends_on) or (is_in_order and order[role.name] > 0)

    def request_of(role: ReplicatedJob) -> Request:
        return _pod_to_come(job_set, role.template.spec.template, f"the template of {role.name}", defaults)

    # First stages that hold cards while they wait could take them all, and leave none for a second.
    all_run_together = all(
        one.status != "Complete" for role in roles.values() for one in role.depends_on or ()
    )
    first_stage = [role for role in roles.values() if not is_late(role)]
    has_stages = len(first_stage) < len(roles)
    keeps_room = (
        has_stages and all_run_together and any(request_of(role).card_requests for role in first_stage)
    )

    groups = []
    sizes = {}
    for role in roles.values():
        per_job = role.template.spec.at_once
        size = bounded(role.replicas * per_job, f"the size of {role.name}")
        late = is_late(role)
        if is_exclusive(role):
            # JobSet's webhook refuses a Job's other pods until its first is bound.
            groups.append(Group(role.name, min(role.replicas, size), late=late))
            followers = Group(EACH, per_job - 1, late=True)
            groups.append(Group(_FOLLOWERS + role.name, children=(followers,)))
        else:
            stand_in = request_of(role) if late and keeps_room else None
            groups.append(Group(role.name, size, late=late and not keeps_room, stand_in=stand_in))
            sizes[role.name] = size

    def locate(pod: Pod) -> Position:
        role = roles.get(role_of(pod))
        if role is None:
            return Position()
        job_index = number(pod.metadata.labels.get(f"{owners.JOB_SET}job-index", "")) or 0
        in_job = index_of(pod) or 0
        rank = (order[role.name], job_index * role.template.spec.parallelism + in_job)
        is_follower = is_exclusive(role) and in_job > 0
        return Position((_FOLLOWERS + role.name, str(job_index)) if is_follower else (role.name,), rank)

    return Draft(GangTerms(Group(children=tuple(groups))), locate, sizes)


def _leader_worker_set(owner: LeaderWorkerSet, notes: Sequence[Notes], defaults: GpuDefaults) -> Draft:
    key = f"{owners.LWS}size"
    workers = max(bounded(count_in(key, agreed("size", notes, key)), key) - 1, 0)
    exclusive = agreed("exclusive topology", notes, f"{owners.LWS}exclusive-topology")
    come_later = workers and (exclusive or owner.spec.startup_policy == "LeaderReady")
    template = owner.spec.leader_worker_template.worker_template
    stand_in = _pod_to_come(owner, template, "its workerTemplate", defaults) if come_later else None
    groups = (Group(LEADER, 1), Group(WORKER, workers, stand_in=stand_in))

    def locate(pod: Pod) -> Position:
        index = index_of(pod) or 0
        return Position((role_of(pod),), (index > 0, max(index - 1, 0)))

    terms = GangTerms(Group(required=exclusive, children=groups))
    return Draft(terms, locate, {LEADER: 1, WORKER: workers})


def _pod_to_come(owner: Object, template: PodTemplate, field: str, defaults: GpuDefaults) -> Request:
    meta = ObjectMeta(
        namespace=owner.metadata.namespace,
        labels=template.metadata.labels or {},
        annotations=template.metadata.annotations or {},
    )
    try:
        request = pod_request(Pod(meta, _as_stored(template.spec)), defaults, claims_apart=True)
    except (InputError, msgspec.ValidationError) as error:
        raise InputError(f"{field}: {error}") from error
    # Admission has yet to prepare its containers, and to give it the toleration of a GPU pod.
    rules = msgspec.structs.replace(request.rules, injection_mode=InjectionMode.ANY)
    return msgspec.structs.replace(request, rules=rules, tolerations=(*request.tolerations, GPU_TOLERATION))


def _as_stored(template: msgspec.Raw) -> PodSpec:
    """In a pod, unlike a template, quantities are strings and a limit stands for a missing request."""
    spec = msgspec.json.decode(template, type=dict[str, Any])
    for container in (*spec.get("containers", ()), *spec.get("initContainers", ())):
        resources = container.get("resources") or {}
        limits = {name: str(amount) for name, amount in resources.get("limits", {}).items()}
        requests = {name: str(amount) for name, amount in resources.get("requests", {}).items()}
        container["resources"] = {"limits": limits, "requests": limits | requests}
    return msgspec.convert(spec, PodSpec)


def _kubeflow_job(gang: DerivedGang, job: KubeflowJob) -> Draft:
    spec = job.spec
    written = spec.pytorch_replica_specs or spec.tf_replica_specs or spec.mpi_replica_specs or {}
    sizes = {role.lower(): bounded(one.replicas, f"replicas of {role}") for role, one in written.items()}
    # The training operator's launcher waits for the workers, whatever the policy says.
    launcher_is_late = (
        gang.kind is not owners.MPI_JOBS or spec.launcher_creation_policy == "WaitForWorkersReady"
    )
    first_stage = {role: size for role, size in sizes.items() if not (role == _LAUNCHER and launcher_is_late)}
    leaders = sum(size for role, size in first_stage.items() if role in _FIRST_ROLES)

    minimum = sum(first_stage.values())
    policy = spec.run_policy.scheduling_policy
    if policy and policy.min_available is not None:
        minimum = min(minimum, policy.min_available)
    elif spec.elastic_policy and spec.elastic_policy.min_replicas is not None:
        minimum = min(minimum, spec.elastic_policy.min_replicas)
    is_elastic = minimum < sum(first_stage.values())

    groups = tuple(
        Group(role, 0 if is_elastic and role not in _FIRST_ROLES else size, late=role not in first_stage)
        for role, size in sizes.items()
    )

    def locate(pod: Pod) -> Position:
        role = role_of(pod).lower()
        return Position((role,), (role not in _FIRST_ROLES, role, index_of(pod) or 0))

    root = Group(minimum=bounded(max(minimum, leaders), "its size"), children=groups)
    return Draft(GangTerms(root), locate, sizes)


def _ray_cluster(cluster: RayCluster) -> Draft:
    workers = {group.group_name: group for group in cluster.spec.worker_group_specs}

    def as_group(group: WorkerGroup) -> Group:
        replicas = group.min_replicas if cluster.spec.enable_in_tree_autoscaling else group.replicas or 0
        replicas = 0 if group.suspend else min(max(replicas, group.min_replicas), group.max_replicas)
        minimum = bounded(replicas * group.num_of_hosts, f"the size of {group.group_name}")
        whole_replicas = (Group(EACH, group.num_of_hosts),) if group.num_of_hosts > 1 else ()
        return Group(group.group_name, minimum, children=whole_replicas)

    def locate(pod: Pod) -> Position:
        role = role_of(pod)
        labels = pod.metadata.labels
        replica = labels.get(f"{owners.RAY}worker-group-replica-name")
        hosts = workers[role].num_of_hosts if role in workers else 1
        first_index = (number(labels.get(f"{owners.RAY}worker-group-replica-index", "")) or 0) * hosts
        rank = (role != LEADER, role, first_index + (index_of(pod) or 0))
        return Position((role, replica) if replica else (role,), rank)

    groups = (Group(LEADER, 1), *map(as_group, workers.values()))
    return Draft(GangTerms(Group(children=groups)), locate, {one.name: one.minimum for one in groups})
