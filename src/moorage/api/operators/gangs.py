"""How pods say that they start together: the conventions of scheduler-plugins, Volcano, Kueue and others."""

from datetime import datetime
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from moorage.api.crd import Column, CustomKind
from moorage.api.fields import Quantity
from moorage.api.k8s.pods import Pod
from moorage.api.k8s.selectors import LabelSelector
from moorage.api.meta import Kind, Object, Wire
from moorage.api.operators.owners import JOB_SET, KUBEFLOW, LWS, RAY, derived_gang

GROUP_LABEL = "scheduling.x-k8s.io/pod-group"
ROLE = "volcano.sh/task-spec"
KAI_SUBGROUP = "kai.scheduler/subgroup-name"
LEADER = "leader"
WORKER = "worker"
"""With `LEADER`, the roles of owners that have no names of their own for them."""

_ROLE_KEYS = (
    ROLE,
    f"{JOB_SET}replicatedjob-name",
    f"{KUBEFLOW}replica-type",
    f"{KUBEFLOW}job-role",
    f"{RAY}group",
)

_Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]


class GroupSpec(Wire):
    min_member: _Count = 1
    min_resources: dict[str, Quantity] = {}
    schedule_timeout_seconds: _Count = 0


class GroupStatus(Wire):
    phase: str = ""
    occupied_by: str = ""
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    schedule_start_time: datetime | None = None


class PodGroup(Object):
    spec: GroupSpec = msgspec.field(default_factory=GroupSpec)
    status: GroupStatus = msgspec.field(default_factory=GroupStatus)


class NetworkTopology(Wire):
    """Volcano's. A lower tier is closer."""

    mode: str = "hard"
    highest_tier_allowed: int | None = None
    highest_tier_name: str = ""


class SubGroupPolicy(Wire):
    """Volcano's: one subgroup for each combination of the values of `match_label_keys`."""

    name: str = ""
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    sub_group_size: int = 1
    min_sub_groups: int = 0
    network_topology: NetworkTopology | None = None


class TopologyConstraint(Wire):
    """KAI's."""

    topology: str = ""
    required_topology_level: str = ""
    preferred_topology_level: str = ""


class SubGroup(Wire):
    """KAI's."""

    name: str = ""
    parent: str | None = None
    min_member: int | None = None
    min_sub_group: int | None = None
    topology_constraint: TopologyConstraint | None = None


class GangPolicy(Wire):
    min_count: int = 1


class SchedulingPolicy(Wire):
    """Kubernetes' own. Without `gang`, the pods start one by one."""

    gang: GangPolicy | None = None


class TopologyKey(Wire):
    key: str = ""


class SchedulingConstraints(Wire):
    topology: tuple[TopologyKey, ...] = ()


class AnySpec(Wire):
    """The fields of every kind of PodGroup. Their definitions are not ours, so nothing is assumed of them."""

    min_member: int = 1
    min_resources: dict[str, int | float | str] | None = None
    schedule_timeout_seconds: int = 0
    min_task_member: dict[str, int] | None = None
    network_topology: NetworkTopology | None = None
    sub_group_policy: tuple[SubGroupPolicy, ...] | None = None
    min_sub_group: int | None = None
    sub_groups: tuple[SubGroup, ...] | None = None
    topology_constraint: TopologyConstraint | None = None
    scheduling_policy: SchedulingPolicy | None = None
    scheduling_constraints: SchedulingConstraints | None = None
    disruption_mode: str | dict[str, Any] | None = None
    resource_claims: list[Any] | None = None
    parent_composite_pod_group_name: str | None = None


class AnyStatus(Wire):
    phase: str = ""
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    conditions: list[Any] | None = None


class AnyGroup(Object):
    spec: AnySpec = msgspec.field(default_factory=AnySpec)
    status: AnyStatus = msgspec.field(default_factory=AnyStatus)


POD_GROUPS = Kind("scheduling.x-k8s.io/v1alpha1", "PodGroup", "podgroups", AnyGroup, namespaced=True)
VOLCANO_GROUPS = Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups", AnyGroup, namespaced=True)
KAI_GROUPS = Kind("scheduling.run.ai/v2alpha2", "PodGroup", "podgroups", AnyGroup, namespaced=True)
KUBERNETES_GROUPS = tuple(
    Kind(f"scheduling.k8s.io/{version}", "PodGroup", "podgroups", AnyGroup, namespaced=True)
    for version in ("v1beta1", "v1alpha3", "v1alpha2")
)
"""Kubernetes' own, newest first. A cluster serves one or two of them."""
GROUP_KINDS = (POD_GROUPS, VOLCANO_GROUPS, KAI_GROUPS, *KUBERNETES_GROUPS)


def pod_group_definition() -> dict[str, Any]:
    columns = (
        Column("Phase", ".status.phase"),
        Column("MinMember", ".spec.minMember", "integer"),
        Column("Running", ".status.running", "integer"),
    )
    kind = Kind(POD_GROUPS.api_version, POD_GROUPS.name, POD_GROUPS.plural, PodGroup, namespaced=True)
    definition = CustomKind(kind, columns, ("pg",)).definition()
    del definition["spec"]["names"]["categories"]
    return definition


class Convention(NamedTuple):
    name_key: str
    kinds: tuple[Kind[AnyGroup], ...]
    """Where the group is defined, unless the pod gives the minimum itself."""
    minimum_key: str = ""


_LEGACY = "pod-group.scheduling.sigs.k8s.io"
_CONVENTIONS = {
    convention.name_key: convention
    for convention in (
        Convention(GROUP_LABEL, (POD_GROUPS,)),
        Convention("scheduling.k8s.io/group-name", (VOLCANO_GROUPS,)),
        Convention("scheduling.volcano.sh/group-name", (VOLCANO_GROUPS,)),
        Convention(_LEGACY, (POD_GROUPS,)),
        Convention(f"{_LEGACY}/name", (POD_GROUPS,), f"{_LEGACY}/min-available"),
        Convention(
            "gang.scheduling.koordinator.sh/name",
            (POD_GROUPS,),
            "gang.scheduling.koordinator.sh/min-available",
        ),
        Convention("pod-group-name", (KAI_GROUPS,)),
        Convention("kueue.x-k8s.io/pod-group-name", (), "kueue.x-k8s.io/pod-group-total-count"),
    )
}
NAME_KEYS = frozenset(_CONVENTIONS)
_KUBERNETES = Convention("spec.schedulingGroup", KUBERNETES_GROUPS)


def said(item: Object, key: str) -> str:
    """A label's value, or else an annotation's."""
    return item.metadata.labels.get(key) or item.metadata.annotations.get(key, "")


def convention_of(pod: Pod) -> Convention | None:
    """The first that the pod follows."""
    if pod.spec.scheduling_group and pod.spec.scheduling_group.pod_group_name:
        return _KUBERNETES
    if NAME_KEYS.isdisjoint(pod.metadata.labels) and NAME_KEYS.isdisjoint(pod.metadata.annotations):
        return None
    return next((convention for key, convention in _CONVENTIONS.items() if said(pod, key)), None)


def gang_key(pod: Pod, *, from_owners: bool = False) -> str:
    """`namespace/name` of the pod's gang, or "" if it is in none. A PodGroup wins over an owner."""
    namespace = pod.metadata.namespace
    convention = convention_of(pod)
    if convention is _KUBERNETES and pod.spec.scheduling_group:
        return f"{namespace}/{pod.spec.scheduling_group.pod_group_name}"
    if convention:
        return f"{namespace}/{said(pod, convention.name_key)}"
    derived = derived_gang(pod) if from_owners else None
    return f"{namespace}/{derived.name}" if derived else ""


def role_of(pod: Pod) -> str:
    """Members of one role are made from one template."""
    if worker_index := pod.metadata.labels.get(f"{LWS}worker-index"):
        return LEADER if worker_index == "0" else WORKER
    if pod.metadata.labels.get(f"{RAY}node-type") == "head":
        return LEADER
    return next(filter(None, (said(pod, key) for key in _ROLE_KEYS)), "")
