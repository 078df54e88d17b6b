"""Pods, as far as scheduling reads them."""

from datetime import datetime
from typing import Annotated

import msgspec

from moorage.api.k8s.nodes import Taint
from moorage.api.k8s.selectors import LabelSelector, NodeSelector, NodeSelectorTerm
from moorage.api.meta import Condition, FrozenWire, Kind, Object, Wire

SCHEDULER_NAME = "moorage"
PREEMPTIBLE = "moorage.dev/preemptible"
EPOCH = "moorage.dev/epoch"
"""Annotation on every fenced write, such as a Binding: `Runtime.epoch`. The fence refuses any other value."""
PLACEMENT = "moorage.dev/placement"
"""Annotation set by the Binding: why the pod went where it did."""
SLOT = "moorage.dev/slot"
"""Annotation set by the Binding: the Reservation that the pod was placed in."""
BORROWER = "moorage.dev/borrower"
"""Annotation set by the Binding: the pod stays evictable even if its author removes the label."""
GANG_MINIMUM = "moorage.dev/gang-minimum"
"""Annotation: the minimum that the pod's gang had when the pod was bound, where its owner decides that."""
LEAVE_BY = "moorage.dev/leave-by"
"""Annotation set by the Binding: the Unix time at which a slot that the pod runs ahead of starts."""
DISRUPTION_TARGET = "DisruptionTarget"
"""The condition of a pod that is being sent away through no fault of its own."""
VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
_LIMIT_VARIABLES = ("CUDA_DEVICE_MEMORY_LIMIT", "CUDA_DEVICE_MEMORY_SHARED_CACHE", "CUDA_DEVICE_SM_LIMIT")

# The API server keeps these in range, but the webhook and the extender are sent pods that it has not checked.
_Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]
_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class Named(FrozenWire, frozen=True):
    name: str = ""


class Resources(Wire):
    requests: dict[str, str] = {}
    limits: dict[str, str] = {}


class ContainerPort(FrozenWire, frozen=True):
    host_port: int = 0
    host_ip: str = msgspec.field(name="hostIP", default="")
    protocol: str = "TCP"


class Present(Wire):
    """A field whose presence matters and whose content does not."""


class SchedulingGroup(Wire):
    pod_group_name: str = ""


class Variable(Wire):
    name: str
    value: str = ""
    value_from: Present | None = None


class SecurityContext(Wire):
    privileged: bool | None = None


class Container(Wire):
    name: str
    image: str = ""
    resources: Resources = msgspec.field(default_factory=Resources)
    ports: tuple[ContainerPort, ...] = ()
    restart_policy: str = ""
    security_context: SecurityContext | None = None
    env: tuple[Variable, ...] = ()
    """Only the entries that name cards, and the first that sets a limit. The rest would fill the cache."""
    env_from: tuple[Present, ...] = ()

    def __post_init__(self) -> None:
        if self.env:
            devices = [variable for variable in self.env if variable.name == VISIBLE_DEVICES]
            limits = [variable for variable in self.env if variable.name.startswith(_LIMIT_VARIABLES)]
            self.env = (*devices, *limits[:1])


class Toleration(FrozenWire, frozen=True):
    key: str = ""
    """The key of the taint. Empty matches every taint."""
    operator: str = "Equal"
    """Equal or Exists."""
    value: str = ""
    """What the taint's value must be, with Equal."""
    effect: str = ""
    """The effect of the taint. Empty matches all."""

    def tolerates(self, taint: Taint) -> bool:
        if self.effect not in ("", taint.effect) or self.key not in ("", taint.key):
            return False
        return self.operator == "Exists" or (self.operator in ("", "Equal") and self.value == taint.value)


GPU_TOLERATION = Toleration("nvidia.com/gpu", "Exists")
"""GPU nodes often carry this taint, and GPU pods are given the toleration on admission."""


class PreferredNodes(FrozenWire, frozen=True):
    weight: _Int32
    preference: NodeSelectorTerm = NodeSelectorTerm()


_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class NodeAffinity(Wire):
    required: NodeSelector | None = msgspec.field(name=_REQUIRED, default=None)
    preferred: tuple[PreferredNodes, ...] = msgspec.field(name=_PREFERRED, default=())


class PodAffinityTerm(Wire):
    """The API server has already merged `matchLabelKeys` and `mismatchLabelKeys` into the selector."""

    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None


class PreferredPods(Wire):
    weight: _Int32
    pod_affinity_term: PodAffinityTerm


class PodAffinity(Wire):
    required: tuple[PodAffinityTerm, ...] = msgspec.field(name=_REQUIRED, default=())
    preferred: tuple[PreferredPods, ...] = msgspec.field(name=_PREFERRED, default=())


class Affinity(Wire):
    node_affinity: NodeAffinity | None = None
    pod_affinity: PodAffinity | None = None
    pod_anti_affinity: PodAffinity | None = None


class SpreadConstraint(Wire):
    max_skew: _Int32
    topology_key: str
    when_unsatisfiable: str
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"


class ClaimSource(Wire):
    claim_name: str


class Volume(Wire):
    name: str
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: Present | None = None
    empty_dir: Present | None = None
    aws_elastic_block_store: Present | None = None
    azure_disk: Present | None = None
    cinder: Present | None = None
    gce_persistent_disk: Present | None = None
    iscsi: Present | None = None
    portworx_volume: Present | None = None
    rbd: Present | None = None
    vsphere_volume: Present | None = None


class PodResourceClaim(Wire):
    """In a pod's spec it has no claim name if a template is to make the claim."""

    name: str
    resource_claim_name: str = ""


class PodSpec(Wire):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    node_name: str = ""
    scheduler_name: str = ""
    priority: int = 0
    priority_class_name: str = ""
    preemption_policy: str = ""
    restart_policy: str = ""
    node_selector: dict[str, str] | None = None
    affinity: Affinity | None = None
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[SpreadConstraint, ...] = ()
    volumes: tuple[Volume, ...] = ()
    resources: Resources | None = None
    overhead: dict[str, str] | None = None
    scheduling_gates: tuple[Named, ...] = ()
    resource_claims: tuple[PodResourceClaim, ...] = ()
    workload_ref: Present | None = None
    scheduling_group: SchedulingGroup | None = None
    active_deadline_seconds: _Int64 | None = None
    termination_grace_period_seconds: _Int64 = 30


class Terminated(Wire):
    exit_code: int = 0
    finished_at: datetime | None = None


class ContainerState(Wire):
    terminated: Terminated | None = None


class ContainerStatus(Wire):
    name: str
    state: ContainerState | None = None
    allocated_resources: dict[str, str] | None = None
    resources: Resources | None = None


class RequestMapping(Wire):
    container_name: str
    resource_name: str
    request_name: str


class ExtendedResourceClaimStatus(Wire):
    resource_claim_name: str
    request_mappings: tuple[RequestMapping, ...] = ()


class PodStatus(Wire):
    phase: str = ""
    reason: str = ""
    conditions: tuple[Condition, ...] = ()
    start_time: datetime | None = None
    nominated_node_name: str = ""
    pod_ip: str = msgspec.field(name="podIP", default="")
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[PodResourceClaim, ...] = ()
    extended_resource_claim_status: ExtendedResourceClaimStatus | None = None


class Pod(Object):
    spec: PodSpec
    status: PodStatus = msgspec.field(default_factory=PodStatus)

    @property
    def ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def terminating(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    @property
    def unbound(self) -> bool:
        """Whether it has no node and still wants one, from whichever scheduler."""
        return not (self.spec.node_name or self.ended or self.terminating)

    @property
    def all_containers(self) -> tuple[Container, ...]:
        """Init containers first: the order in which allocations are written."""
        return self.spec.init_containers + self.spec.containers

    @property
    def resources_by_claim(self) -> set[str]:
        """The extended resources that it gets from a DRA driver, and not from a device plugin."""
        status = self.status.extended_resource_claim_status
        return {mapping.resource_name for mapping in status.request_mappings} if status else set()

    @property
    def initialized(self) -> bool:
        """Whether every init container that is not a sidecar has exited 0."""
        done = {
            status.name
            for status in self.status.init_container_statuses
            if status.state and status.state.terminated and status.state.terminated.exit_code == 0
        }
        return all(c.restart_policy == "Always" or c.name in done for c in self.spec.init_containers)


PODS = Kind("v1", "Pod", "pods", Pod, namespaced=True)
