"""The annotations by which a gang asks for its members to be close together: Moorage's, Kueue's and KAI's."""

REQUIRED = "moorage.dev/required-topology"
PREFERRED = "moorage.dev/preferred-topology"
TOPOLOGY_WAIT = "moorage.dev/topology-wait"
SLICE_SIZE = "moorage.dev/slice-size"
SLICE_REQUIRED = "moorage.dev/slice-topology"
MIX_MODELS = "moorage.dev/mix-models"

KUEUE = "kueue.x-k8s.io/"
KUEUE_REQUIRED = f"{KUEUE}podset-required-topology"
KUEUE_PREFERRED = f"{KUEUE}podset-preferred-topology"
KUEUE_UNCONSTRAINED = f"{KUEUE}podset-unconstrained-topology"
KUEUE_SLICE_SIZE = f"{KUEUE}podset-slice-size"
KUEUE_SLICE_REQUIRED = f"{KUEUE}podset-slice-required-topology"
KUEUE_NESTED_SLICES = f"{KUEUE}podset-slice-required-topology-constraints"
KUEUE_ROLES_TOGETHER = f"{KUEUE}podset-group-name"
PLACED_BY_KUEUE = f"{KUEUE}workload"
"""On a pod to which Kueue has given a topology domain itself, as a node selector."""

KAI_TOPOLOGY = "kai.scheduler/topology"
KAI_REQUIRED = "kai.scheduler/topology-required-placement"
KAI_PREFERRED = "kai.scheduler/topology-preferred-placement"
KAI_SLICE_SIZE = "kai.scheduler/segment-size"
KAI_SLICE_REQUIRED = "kai.scheduler/segment-topology-required-placement"
KAI_SLICE_PREFERRED = "kai.scheduler/segment-topology-preferred-placement"

ASKING_KEYS = frozenset(
    {
        *(REQUIRED, PREFERRED, SLICE_SIZE, SLICE_REQUIRED),
        *(KUEUE_REQUIRED, KUEUE_PREFERRED, KUEUE_SLICE_SIZE, KUEUE_SLICE_REQUIRED, KUEUE_NESTED_SLICES),
        *(KAI_REQUIRED, KAI_PREFERRED, KAI_SLICE_SIZE, KAI_SLICE_REQUIRED, KAI_SLICE_PREFERRED),
    }
)
"""Any of these on its pods makes a Job a gang."""
ALL_KEYS = ASKING_KEYS | {TOPOLOGY_WAIT, MIX_MODELS, KUEUE_UNCONSTRAINED, KUEUE_ROLES_TOGETHER, KAI_TOPOLOGY}
