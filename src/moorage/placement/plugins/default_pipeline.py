"""The filters and weighers of the pods that Moorage schedules. A new built-in one joins this list."""

from moorage.placement.framework.pipeline import Pipeline
from moorage.placement.plugins import (
    host_fit,
    node_affinity,
    pod_affinity,
    recent_failures,
    volumes,
    whole_racks,
)

DEFAULT = Pipeline(
    "default",
    filters=(
        node_affinity.TAINTS,
        node_affinity.NODE_AFFINITY,
        volumes.VOLUMES,
        pod_affinity.HOST_PORTS,
        pod_affinity.POD_AFFINITY,
        pod_affinity.TOPOLOGY_SPREAD,
    ),
    # The multipliers of the preferences are kube-scheduler's, so that any of them outweighs packing.
    weighers=(
        host_fit.PACKING,
        node_affinity.PREFERRED_NODES,
        node_affinity.SOFT_TAINTS,
        node_affinity.NOT_NEXT_FOR_MAINTENANCE,
        recent_failures.NO_RECENT_FAILURE,
        pod_affinity.PREFERRED_PODS,
        pod_affinity.PREFERRED_SPREAD,
        whole_racks.WHOLE_RACKS,
    ),
)
