"""Reads a pod, and the moments at which the leader saw it change, into a sighting."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from moorage.api.fields import seconds
from moorage.api.k8s.jobs import JOBS, Job
from moorage.api.k8s.pods import DISRUPTION_TARGET, PODS, PREEMPTIBLE, Pod
from moorage.api.meta import Object, OwnerReference, find_condition
from moorage.api.operators.gangs import convention_of
from moorage.api.operators.owners import derived_gang
from moorage.errors import InputError
from moorage.history.decisions.records import Asked, Holding, PodRecord, Sighting, State, storable
from moorage.ledger.amounts import CPU, MEMORY
from moorage.placement.model.requests import CardRequest, Models, Role
from moorage.placement.sources.card_requests import GpuDefaults, pod_vendors, read_card_requests, read_rules
from moorage.placement.sources.effective_requests import pod_resources
from moorage.placement.sources.pods import bound_at

_LAG_SECONDS = 5
_PREEMPTIBLE = {"true": True, "false": False}
_DEFAULTS = GpuDefaults()
_ANY_MODEL = Models()
_WHOLE_CARD = CardRequest()
_DEADLINE = "DeadlineExceeded"


class Seen(NamedTuple):
    """When the leader saw each thing happen. None for what has not, or had before it began to look."""

    created: float | None = None
    bound: float | None = None
    ended: float | None = None
    is_gone: bool = False
    was_sent_away: bool = False


def sighting_of(
    pod: Pod, seen: Seen, *, team: str, gang: str, holdings: Sequence[Holding], cards_held: int
) -> Sighting:
    """Its user and the state of its Job are left for the caller."""
    meta = pod.metadata
    owner = controller_of(pod)
    job = job_of(pod)
    kind, name, gang_name = _workload(pod, job, gang)
    card_requests = _card_requests(pod)
    held = holdings[-1].gpus if holdings else {}
    submitted, started, ended = _times(pod, seen)
    record = PodRecord(
        uid=meta.uid,
        workload=owner_key(meta.namespace, job.uid) if job and not gang_name else meta.uid,
        namespace=meta.namespace,
        name=meta.name,
        owner_uid=owner_key(meta.namespace, owner.uid) if owner else "",
        team=team,
        node=pod.spec.node_name,
        model=storable("+".join(sorted(held))),
        cards=cards_held or _cards_asked(card_requests),
        gpus=sum(held.values()),
        asked=_asked(pod, card_requests, in_gang=bool(gang)),
        submitted=submitted,
        started=started,
        ended=ended,
        state=_state(pod, seen),
        exit_code=_exit_code(pod) if pod.ended else None,
    )
    return Sighting(record, tuple(holdings), kind, storable(name), storable(gang_name))


def owner_key(namespace: str, uid: str) -> str:
    """A pod's author can name any UID as its owner, and must not reach another namespace's record so."""
    return storable(f"{namespace}/{uid}")


def controller_of(item: Object) -> OwnerReference | None:
    return next((owner for owner in item.metadata.owner_references if owner.controller), None)


def job_of(pod: Pod) -> OwnerReference | None:
    owner = controller_of(pod)
    return owner if owner and (owner.api_version, owner.kind) == (JOBS.api_version, JOBS.name) else None


def job_state(job: Job, *, is_gone: bool = False) -> State:
    if job.succeeded:
        return State.COMPLETED
    if job.failed_at:
        failure = find_condition(job.status.conditions, "Failed")
        return State.TIMED_OUT if failure and failure.reason == _DEADLINE else State.FAILED
    return State.CANCELLED if is_gone else State.RUNNING


def _workload(pod: Pod, job: OwnerReference | None, gang: str) -> tuple[str, str, str]:
    """Its kind, its name, and for a gang what its members have in common."""
    if gang and convention_of(pod):
        group = gang.partition("/")[2]
        # A group that is named after its Job, as that of `moorage run` is, is known by that Job.
        return (JOBS.name, group, "") if job and job.name == group else ("PodGroup", group, gang)
    derived = derived_gang(pod) if gang else None
    if derived and derived.kind.name != JOBS.name:
        return derived.kind.name, derived.owner, gang
    if job:
        return JOBS.name, job.name, ""
    return PODS.name, pod.metadata.name, ""


def _times(pod: Pod, seen: Seen) -> tuple[float, float | None, float | None]:
    submitted = _finer(seconds(pod.metadata.creation_timestamp, 0), seen.created)
    started = max(submitted, _finer(bound_at(pod), seen.bound)) if pod.spec.node_name else None
    if not (pod.ended or seen.is_gone):
        return submitted, started, None
    finished = _finished_at(pod) if pod.ended else None
    if finished is not None:
        ended = _finer(finished, seen.ended)
    elif seen.ended is not None:
        ended = seen.ended
    else:
        ended = max((seconds(one.last_transition_time, 0) for one in pod.status.conditions), default=0)
    return submitted, started, max(ended, started or submitted)


def _finer(stored: float, seen: float | None) -> float:
    """The API server keeps whole seconds. The leader's own reading is better, unless the news came late."""
    return seen if seen is not None and abs(seen - stored) < _LAG_SECONDS else stored


def _finished_at(pod: Pod) -> float | None:
    statuses = (*pod.status.init_container_statuses, *pod.status.container_statuses)
    ends = (status.state.terminated for status in statuses if status.state and status.state.terminated)
    return max((end.finished_at.timestamp() for end in ends if end.finished_at), default=None)


def _exit_code(pod: Pod) -> int | None:
    """The first that is not 0. Sidecars are left out, since they are killed once the work is done."""
    sidecars = {one.name for one in pod.spec.init_containers if one.restart_policy == "Always"}
    codes = [
        status.state.terminated.exit_code
        for status in (*pod.status.init_container_statuses, *pod.status.container_statuses)
        if status.name not in sidecars and status.state and status.state.terminated
    ]
    return next(filter(None, codes), 0 if pod.status.phase == "Succeeded" else None)


def _state(pod: Pod, seen: Seen) -> State:
    if not (pod.ended or seen.is_gone):
        return State.RUNNING if pod.spec.node_name else State.PENDING
    disruption = find_condition(pod.status.conditions, DISRUPTION_TARGET)
    if seen.was_sent_away or (disruption and disruption.status == "True") or pod.status.reason == "Evicted":
        return State.EVICTED
    if pod.status.reason == _DEADLINE:
        return State.TIMED_OUT
    # A pod that is deleted after its end gets no grace period.
    if not pod.ended or pod.metadata.deletion_grace_period_seconds:
        return State.CANCELLED
    return State.COMPLETED if pod.status.phase == "Succeeded" else State.FAILED


def _card_requests(pod: Pod) -> tuple[CardRequest, ...]:
    with contextlib.suppress(InputError):
        return read_card_requests(pod, _DEFAULTS)
    return ()


def _cards_asked(card_requests: Sequence[CardRequest]) -> int:
    together = sum(one.count for one in card_requests if one.role is not Role.INIT)
    return max([together, *(one.count for one in card_requests)])


def _asked(pod: Pod, card_requests: Sequence[CardRequest], *, in_gang: bool) -> Asked:
    spec = pod.spec
    resources: dict[str, int] = {}
    models = _ANY_MODEL
    with contextlib.suppress(InputError):
        resources = pod_resources(pod)
        if card_requests:
            models = read_rules(pod.metadata.annotations, pod_vendors(pod)[0]).models
    share = card_requests[-1] if card_requests else _WHOLE_CARD
    node_affinity = spec.affinity.node_affinity if spec.affinity else None
    return Asked(
        cpu_milli=resources.get(CPU, 0),
        memory_mib=resources.get(MEMORY, 0) // 2**20,
        card_memory_mib=share.memory_mib,
        card_percent=share.memory_percent,
        card_cores=share.cores,
        model=storable(models.named),
        use_models=models.use,
        avoid_models=models.avoid,
        node_selector=spec.node_selector,
        node_affinity=node_affinity.required if node_affinity else None,
        # Every pod has two for nodes that have failed, which say nothing of where it may go.
        tolerations=tuple(one for one in spec.tolerations if not one.key.startswith("node.kubernetes.io/")),
        priority=spec.priority,
        deadline_seconds=spec.active_deadline_seconds,
        preemptible=_PREEMPTIBLE.get(pod.metadata.labels.get(PREEMPTIBLE, "")),
        in_gang=in_gang,
    )
