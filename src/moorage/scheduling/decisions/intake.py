"""Which pods wait for this scheduler, and what the cycle is given for each."""

from functools import partial

from moorage.api.fields import seconds
from moorage.api.k8s.pods import Pod
from moorage.api.operators.gangs import gang_key, said
from moorage.api.operators.owners import GANG
from moorage.api.v1alpha1.routing import left_to_another_component
from moorage.errors import InputError, quoted
from moorage.placement.devices.reader import DeviceReader
from moorage.placement.queue.waiting import Waiting
from moorage.placement.sources.pods import UnsupportedError, pod_owner, pod_request
from moorage.scheduling.settings import SchedulingSettings


def is_ours(pod: Pod, settings: SchedulingSettings) -> bool:
    """Whether the pod waits for this scheduler now."""
    spec = pod.spec
    idle = not (spec.node_name or spec.scheduling_gates or pod.terminating or pod.ended)
    return idle and spec.scheduler_name in settings.scheduler_names and not left_to_another_component(pod)


def controller_of(pod: Pod) -> str:
    """The UID of whatever would make the pod again."""
    return next((owner.uid for owner in pod.metadata.owner_references if owner.controller), "")


def as_waiting(
    pod: Pod, settings: SchedulingSettings, devices: DeviceReader | None = None, *, as_new: bool = False
) -> Waiting:
    """Raises InputError if the pod can be placed nowhere as it is written, or as its claims are.

    With `as_new`, it stands for a pod that is made to replace this one.
    """
    if said(pod, GANG) not in ("", "true", "false"):
        raise InputError(f'{GANG} is {quoted(said(pod, GANG))}. Write "true" or "false".')
    if said(pod, GANG) == "true" and not gang_key(pod, from_owners=settings.gangs_from_owners):
        why = (
            "its owner is not one that can be a gang"
            if settings.gangs_from_owners
            else "the setting scheduling.gangsFromOwners is off"
        )
        raise UnsupportedError(f"{GANG} cannot be honoured: {why}. Name a PodGroup instead.")
    read = partial(devices.request, as_new=as_new) if devices else pod_request
    return Waiting(
        pod.metadata.uid,
        pod_owner(pod),
        read(pod, settings.gpu_defaults, from_owners=settings.gangs_from_owners),
        pod.spec.priority,
        seconds(pod.metadata.creation_timestamp, 0),
        preempts=settings.preemption and pod.spec.preemption_policy != "Never",
        nominated=pod.status.nominated_node_name,
        controller=controller_of(pod),
        reclaims=pod.spec.preemption_policy != "Never",
    )
