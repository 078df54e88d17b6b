"""The objects that job operators make, written from their documented labels. No operator has been run."""

from moorage.api.v1alpha1.topologies import TOPOLOGIES
from tests.support.builders import node, pod

INDEX = "batch.kubernetes.io/job-completion-index"
JOB_SET = "jobset.sigs.k8s.io/"
LWS = "leaderworkerset.sigs.k8s.io/"
KUBEFLOW = "training.kubeflow.org/"


def topology(*levels, name="default", api_version=TOPOLOGIES.api_version):
    spec = {"levels": [{"nodeLabel": label} for label in levels]}
    return {"apiVersion": api_version, "kind": "Topology", "metadata": {"name": name}, "spec": spec}


def racks(sizes, cards=1, **options):
    """`sizes` are by `block.rack`, and a node is named `block.rack.index`."""
    for path, size in sizes.items():
        block, rack = path.split(".")
        for index in range(size):
            yield node(f"{path}.{index}", cards, labels={"block": block, "rack": rack}, **options)


def owner(api_version, kind, name, annotations=None, **spec):
    meta = {"name": name, "namespace": "default", "uid": f"uid-of-{name}", "annotations": annotations or {}}
    return {"apiVersion": api_version, "kind": kind, "metadata": meta, "spec": spec}


def owned(controller, name, labels=None, **options):
    """One whole card, unless the options say otherwise."""
    manifest = pod(name, labels=labels, **{"cards": 1} | options)
    meta = controller["metadata"]
    reference = {key: controller[key] for key in ("apiVersion", "kind")} | {
        "name": meta["name"],
        "uid": meta["uid"],
    }
    manifest["metadata"]["ownerReferences"] = [reference | {"controller": True}]
    return manifest


def job(name, size, annotations=None, *, labels=None, indexed=True, completions=None, **options):
    """For the real Job controller. The annotations are its pods'."""
    template = {
        "metadata": {"annotations": annotations or {}, "labels": labels or {}},
        "spec": pod("", **{"cards": 1, "restartPolicy": "Never"} | options)["spec"],
    }
    spec = {"parallelism": size, "completions": completions or size, "template": template}
    spec |= {"completionMode": "Indexed"} if indexed else {}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def stateful_set(name, replicas, labels, annotations, first=0, **options):
    """For the real StatefulSet controller, as a LeaderWorkerSet makes it."""
    template = {
        "metadata": {"labels": labels, "annotations": annotations},
        "spec": pod("", cards=1, **options)["spec"],
    }
    spec = {"replicas": replicas, "podManagementPolicy": "Parallel", "ordinals": {"start": first}}
    spec |= {"selector": {"matchLabels": labels}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": name}, "spec": spec}


def definition_of(kind):
    """Of another project's kind. It keeps whatever is stored."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": kind.api_version.partition("/")[2], "served": True, "storage": True, "schema": schema}
    spec = {"group": kind.group, "names": {"kind": kind.name, "plural": kind.plural}, "scope": "Namespaced"}
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return head | {
        "metadata": {"name": f"{kind.plural}.{kind.group}"},
        "spec": spec | {"versions": [version]},
    }


def job_set(name, *roles, annotations=None, **spec):
    """Each role is a name, a number of Jobs, their parallelism, and perhaps more fields."""
    replicated = [
        {"name": role, "replicas": jobs, "template": {"spec": {"parallelism": pods}}, **dict(*more)}
        for role, jobs, pods, *more in roles
    ]
    return owner("jobset.x-k8s.io/v1alpha2", "JobSet", name, annotations, replicatedJobs=replicated, **spec)


def job_set_pods(parent, role, attempt=0, **options):
    name = parent["metadata"]["name"]
    (spec,) = (one for one in parent["spec"]["replicatedJobs"] if one["name"] == role)
    for job_index in range(spec["replicas"]):
        its_job = owner("batch/v1", "Job", f"{name}-{role}-{job_index}")
        for index in range(spec["template"]["spec"]["parallelism"]):
            own = {"jobset-name": name, "jobset-uid": parent["metadata"]["uid"], "replicatedjob-name": role}
            own |= {"job-index": str(job_index), "restart-attempt": str(attempt)}
            labels = {JOB_SET + key: value for key, value in own.items()} | {INDEX: str(index)}
            yield owned(its_job, f"{name}-{role}-{job_index}-{index}" + "-again" * attempt, labels, **options)


def leader_worker_set(name, size, worker_cards=1, **spec):
    limits = {"nvidia.com/gpu": worker_cards, "cpu": 1}
    worker = {"spec": {"containers": [{"name": "main", "resources": {"limits": limits}}]}}
    template = {"size": size, "workerTemplate": worker}
    return owner(
        "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", name, leaderWorkerTemplate=template, **spec
    )


def replica_notes(parent, group):
    """The labels and the annotations that all pods of one replica have."""
    own = {"name": parent["metadata"]["name"], "group-index": str(group), "template-revision-hash": "r1"}
    size = str(parent["spec"]["leaderWorkerTemplate"]["size"])
    return {LWS + key: value for key, value in own.items()}, {f"{LWS}size": size}


def replica_pod(parent, group, index, **options):
    labels, notes = replica_notes(parent, group)
    name = f"{parent['metadata']['name']}-{group}" + (f"-{index}" if index else "")
    labels |= {f"{LWS}worker-index": str(index)}
    return owned(owner("apps/v1", "StatefulSet", name), name, labels, annotations=notes, **options)


def pytorch_job(name, workers, annotations=None, **spec):
    roles = {"Master": {"replicas": 1}, "Worker": {"replicas": workers}}
    return owner("kubeflow.org/v1", "PyTorchJob", name, annotations, pytorchReplicaSpecs=roles, **spec)


def kubeflow_pod(parent, role, index=0, **options):
    name = parent["metadata"]["name"]
    own = {"job-name": name, "replica-index": str(index)}
    is_mpi_operator = parent["apiVersion"].endswith("v2beta1")
    own |= {"operator-name": "mpi-operator", "job-role": role} if is_mpi_operator else {"replica-type": role}
    return owned(
        parent, f"{name}-{role}-{index}", {KUBEFLOW + key: value for key, value in own.items()}, **options
    )


def ray_cluster(name, *groups, **spec):
    return owner("ray.io/v1", "RayCluster", name, workerGroupSpecs=list(groups), **spec)


def ray_pod(parent, name, group="", replica="", **options):
    """With no group it is the head, which has no card."""
    own = {"cluster": parent["metadata"]["name"], "node-type": "worker" if group else "head"}
    own |= {"group": group or "headgroup"} | ({"worker-group-replica-name": replica} if replica else {})
    labels = {f"ray.io/{key}": value for key, value in own.items()}
    return owned(parent, name, labels, **({} if group else {"cards": None}) | options)
