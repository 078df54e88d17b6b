"""The workloads whose pods are a gang with no PodGroup: Job, JobSet, LeaderWorkerSet, Kubeflow's and Ray's.

A pod's own labels say which gang it is in. Only the gang's size needs the owner.
"""

from typing import Any, NamedTuple

import msgspec
from msgspec import field

from moorage.api.k8s.pods import Pod
from moorage.api.meta import Kind, Object, OwnerReference, Wire
from moorage.api.operators import closeness

GANG = "moorage.dev/gang"
"""On a pod: "true" makes its Job a gang, and "false" keeps it out of any gang that has no PodGroup."""
KAI_SKIP = "kai.scheduler/skip-podgrouper"
JOB_MINIMUMS = ("kai.scheduler/batch-min-member", "kueue.x-k8s.io/job-min-parallelism")
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"

JOB_SET = "jobset.sigs.k8s.io/"
JOB_SET_EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"
LWS = "leaderworkerset.sigs.k8s.io/"
KUBEFLOW = "training.kubeflow.org/"
RAY = "ray.io/"

MEMBER_KEYS = frozenset(
    {
        f"{JOB_SET}jobset-name",
        f"{LWS}name",
        f"{KUBEFLOW}job-name",
        f"{RAY}cluster",
        GANG,
        *closeness.ASKING_KEYS,
    }
)
"""A pod that has none of these, as a label or an annotation, is in no such gang."""
_OPT_IN_KEYS = closeness.ASKING_KEYS | {GANG}


class JobSize(Wire):
    parallelism: int = 1
    completions: int | None = None

    @property
    def at_once(self) -> int:
        return self.parallelism if self.completions is None else min(self.parallelism, self.completions)


class JobProgress(Wire):
    succeeded: int = 0
    failed_indexes: str | None = None


class TemplateMeta(Wire):
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class PodNotes(Wire):
    metadata: TemplateMeta = field(default_factory=TemplateMeta)


class GangJobSpec(JobSize):
    template: PodNotes = field(default_factory=PodNotes)


class GangJob(Object):
    spec: GangJobSpec = field(default_factory=GangJobSpec)
    status: JobProgress = field(default_factory=JobProgress)

    @property
    def mistake(self) -> str:
        """Only its pods can make a Job a gang, since the ledger reads no Job."""
        on_pods = self.spec.template.metadata
        own = sorted(_OPT_IN_KEYS & self.metadata.annotations.keys())
        if not own or MEMBER_KEYS & {*(on_pods.labels or ()), *(on_pods.annotations or ())}:
            return ""
        return f"The annotation {own[0]} on Job {self.key} makes no gang. Put it in spec.template.metadata."


class PodTemplate(Wire):
    metadata: TemplateMeta = field(default_factory=TemplateMeta)
    spec: msgspec.Raw = msgspec.Raw(b"{}")
    """Decoded only if room has to be kept for its pods."""


class JobOfTemplate(JobSize):
    template: PodTemplate = field(default_factory=PodTemplate)


class JobTemplate(Wire):
    metadata: TemplateMeta = field(default_factory=TemplateMeta)
    spec: JobOfTemplate = field(default_factory=JobOfTemplate)


class Dependency(Wire):
    status: str = ""


class ReplicatedJob(Wire):
    name: str
    replicas: int = 1
    template: JobTemplate = field(default_factory=JobTemplate)
    depends_on: tuple[Dependency, ...] | None = None


class StartupPolicy(Wire):
    startup_policy_order: str = ""


class JobSetSpec(Wire):
    replicated_jobs: tuple[ReplicatedJob, ...] = ()
    startup_policy: StartupPolicy | None = None


class JobSet(Object):
    spec: JobSetSpec = field(default_factory=JobSetSpec)


class LeaderWorkerTemplate(Wire):
    worker_template: PodTemplate = field(default_factory=PodTemplate)


class LeaderWorkerSpec(Wire):
    startup_policy: str = ""
    leader_worker_template: LeaderWorkerTemplate = field(default_factory=LeaderWorkerTemplate)


class LeaderWorkerSet(Object):
    spec: LeaderWorkerSpec = field(default_factory=LeaderWorkerSpec)


class ReplicaSpec(Wire):
    replicas: int = 1


class KubeflowSchedulingPolicy(Wire):
    min_available: int | None = None


class RunPolicy(Wire):
    scheduling_policy: KubeflowSchedulingPolicy | None = None


class ElasticPolicy(Wire):
    min_replicas: int | None = None


class KubeflowSpec(Wire):
    pytorch_replica_specs: dict[str, ReplicaSpec] | None = None
    tf_replica_specs: dict[str, ReplicaSpec] | None = None
    mpi_replica_specs: dict[str, ReplicaSpec] | None = None
    run_policy: RunPolicy = field(default_factory=RunPolicy)
    elastic_policy: ElasticPolicy | None = None
    launcher_creation_policy: str = ""


class KubeflowJob(Object):
    spec: KubeflowSpec = field(default_factory=KubeflowSpec)


class WorkerGroup(Wire):
    group_name: str
    replicas: int | None = None
    min_replicas: int = 0
    max_replicas: int = 2**31 - 1
    num_of_hosts: int = 1
    suspend: bool = False


class RaySpec(Wire):
    worker_group_specs: tuple[WorkerGroup, ...] = ()
    enable_in_tree_autoscaling: bool = False


class RayCluster(Object):
    spec: RaySpec = field(default_factory=RaySpec)


GANG_JOBS = Kind("batch/v1", "Job", "jobs", GangJob, namespaced=True)
JOB_SETS = Kind("jobset.x-k8s.io/v1alpha2", "JobSet", "jobsets", JobSet, namespaced=True)
LEADER_WORKER_SETS = Kind(
    "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "leaderworkersets", LeaderWorkerSet, namespaced=True
)
KUBEFLOW_JOBS = {
    name: Kind("kubeflow.org/v1", name, f"{name.lower()}s", KubeflowJob, namespaced=True)
    for name in ("PyTorchJob", "TFJob", "MPIJob")
}
MPI_JOBS = Kind("kubeflow.org/v2beta1", "MPIJob", "mpijobs", KubeflowJob, namespaced=True)
"""The MPI operator's. The training operator has an older one."""
RAY_CLUSTERS = Kind("ray.io/v1", "RayCluster", "rayclusters", RayCluster, namespaced=True)
OWNER_KINDS: tuple[Kind[Any], ...] = (
    GANG_JOBS,
    JOB_SETS,
    LEADER_WORKER_SETS,
    *KUBEFLOW_JOBS.values(),
    MPI_JOBS,
    RAY_CLUSTERS,
)


class DerivedGang(NamedTuple):
    kind: Kind[Any]
    owner: str
    """The owner's name."""
    uid: str = ""
    """The owner's, where the pod says. Names are used again."""
    part: str = ""
    """Which of the owner's gangs: a replica, or an attempt."""

    @property
    def name(self) -> str:
        """No PodGroup can have it, since it has a slash."""
        return ".".join(filter(None, (f"{self.kind.name}/{self.owner}", self.uid[:8], self.part)))


def derived_gang(pod: Pod) -> DerivedGang | None:
    labels = pod.metadata.labels
    if MEMBER_KEYS.isdisjoint(labels) and MEMBER_KEYS.isdisjoint(pod.metadata.annotations):
        return None
    said = pod.metadata.annotations | labels
    if said.get(GANG) == "false" or said.get(KAI_SKIP) == "true":
        return None

    if name := labels.get(f"{LWS}name"):
        replica = f"{labels.get(f'{LWS}group-index', '')}.{labels.get(f'{LWS}template-revision-hash', '')}"
        return DerivedGang(LEADER_WORKER_SETS, name, part=replica.strip("."))
    if name := labels.get(f"{JOB_SET}jobset-name"):
        uid = labels.get(f"{JOB_SET}jobset-uid", "")
        return DerivedGang(JOB_SETS, name, uid, labels.get(f"{JOB_SET}restart-attempt", ""))
    # The MPI operator's launcher is a Job's pod, and does not have the MPIJob's UID.
    if labels.get(f"{KUBEFLOW}operator-name") == "mpi-operator" and f"{KUBEFLOW}job-name" in labels:
        return DerivedGang(MPI_JOBS, labels[f"{KUBEFLOW}job-name"])

    controller = next((owner for owner in pod.metadata.owner_references if owner.controller), None)
    kind = _kind_of(controller, said) if controller else None
    return DerivedGang(kind, controller.name, controller.uid) if kind and controller else None


def _kind_of(controller: OwnerReference, said: dict[str, str]) -> Kind[Any] | None:
    if controller.api_version == "kubeflow.org/v1":
        return KUBEFLOW_JOBS.get(controller.kind)
    if controller.kind == RAY_CLUSTERS.name and said.get(f"{RAY}node-type") in ("head", "worker"):
        return RAY_CLUSTERS
    is_job = (controller.api_version, controller.kind) == (GANG_JOBS.api_version, GANG_JOBS.name)
    opts_in = said.get(GANG) == "true" or not closeness.ASKING_KEYS.isdisjoint(said)
    return GANG_JOBS if is_job and opts_in else None
