"""How another component takes a waiting pod out of the scheduler's queue.

It sets an annotation, by compare-and-swap. A Binding names the pod's version too, so of the two writes only
one can land, and the pod never ends up in both hands.
"""

from moorage.api.k8s.pods import BORROWER, EPOCH, GANG_MINIMUM, LEAVE_BY, PLACEMENT, SLOT, Pod

TAKEN_BY = "moorage.dev/taken-by"

BURST = "moorage.dev/burst"
"""Label that names a NodePool: the fleet first, and then that pool."""
CLOUD = "moorage.dev/Cloud"
"""The pod condition that says how renting for the pod is getting on."""
PUBLISH_PORTS = "moorage.dev/publish-ports"
"""Annotation: ports to open to the internet, such as `8000/http,22/tcp`."""
WITHOUT = "moorage.dev/burst-without"
"""Annotation: fields that the pod can do without in a cloud."""
RESTARTABLE = "moorage.dev/restartable"
"""Annotation: "true" lets a pool with `comeHome` evict the pod from its instance, and "false" forbids it.

"true" also lets a pod that is never restarted be rented again when its command may have run unseen.
"""
MIN_CUDA = "moorage.dev/runpod-min-cuda-version"
"""Annotation: the CUDA version that the driver of a RunPod host must support, such as `12.8`."""
PUBLIC_PORTS = "moorage.dev/public-ports"
"""Annotation, as output: where published TCP ports are, such as `22=192.0.2.1:40022`."""
HANDOVER = "moorage.dev/handover-seconds"
"""Annotation: the pod's owner replaces it when its node is drained. The drain waits this long for that."""
SHARED_MEMORY_VOLUME = "moorage-shm"
"""The emptyDir that Moorage mounts at /dev/shm in the pods that it makes. It holds nothing worth keeping."""
ASKED_TO_LEAVE = "moorage.dev/asked-to-leave"
"""Annotation on such a pod: the Unix time at which somebody else's drain first tried to evict it."""
ENDPOINT = "moorage.dev/endpoint"
"""Annotation: a cloud instance's URL or host. It is guarded, unlike Nebula's, so calls may be sent there."""
NEBULA = "nebula.inftyai.com"
NEBULA_ENABLED = f"{NEBULA}/enabled"
NEBULA_POOL = f"{NEBULA}/nodepool"

OPT_IN_LABELS = ("moorage.dev/schedule", BURST, NEBULA_ENABLED)
"""With one of these, unless its value is "false", the webhook takes over a pod that asks for no card."""
SCHEDULERS_ALONE = (PLACEMENT, EPOCH, TAKEN_BY, SLOT, BORROWER, LEAVE_BY, ENDPOINT, GANG_MINIMUM)
"""Moorage's annotations that the guard lets nobody else write. Every one that a Binding sets belongs here."""


def opts_in(pod: Pod) -> bool:
    return any(pod.metadata.labels.get(label, "false") != "false" for label in OPT_IN_LABELS)


def cloud_at_once(pod: Pod) -> bool:
    """Whether the pod carries Nebula's opt-in, and so never waits for the fleet."""
    return pod.metadata.labels.get(NEBULA_ENABLED) == "true"


def wanted_pool(pod: Pod) -> str | None:
    """The NodePool that the pod opts in to. Empty if it opts in and names none."""
    labels = pod.metadata.labels
    if cloud_at_once(pod):
        return labels.get(NEBULA_POOL, "")
    return None if labels.get(BURST) == "false" else labels.get(BURST)


def left_to_another_component(pod: Pod) -> bool:
    return TAKEN_BY in pod.metadata.annotations or cloud_at_once(pod)
