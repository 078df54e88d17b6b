"""Turns a waiting pod into a request, and a bound pod into a claim."""

import contextlib
import math
from functools import lru_cache

from moorage.api import hami
from moorage.api.fields import seconds
from moorage.api.k8s.pods import (
    BORROWER,
    LEAVE_BY,
    PREEMPTIBLE,
    SLOT,
    Affinity,
    Pod,
    PodAffinity,
    PodAffinityTerm,
    SpreadConstraint,
)
from moorage.api.k8s.selectors import NOTHING, compiled, equal_to
from moorage.api.meta import find_condition
from moorage.api.operators.gangs import GROUP_LABEL, gang_key
from moorage.errors import InputError
from moorage.ledger.amounts import CARDS_WITHOUT_IDS, Amounts
from moorage.ledger.claims import ALWAYS, Claim, HostBlock, Owner, PodInfo, PodTerm, Preemptibility, Window
from moorage.placement.model.requests import CardPolicy, CardRules, Request, Spread
from moorage.placement.sources.allocated_cards import held_cards
from moorage.placement.sources.card_requests import GpuDefaults, pod_rules, read_card_requests, read_policy
from moorage.placement.sources.effective_requests import peak, pod_resources

NOMINATION = "Nomination"
"""The kind of the owner of room that is held for a pod while its victims end."""

_MOST_SHARED = 1024
# A kubelet takes a few seconds past the grace period to report that a pod is gone.
_STUCK_AFTER_SECONDS = 30
_KAI_SHARES = {"gpu-fraction": "nvidia.com/gpumem-percentage", "gpu-memory": "nvidia.com/gpumem"}
_NO_DEFAULTS = GpuDefaults()
_NO_AFFINITY = Affinity()
_NO_TERMS = PodAffinity()
_INLINE_DISKS = {
    "aws_elastic_block_store": "awsElasticBlockStore",
    "azure_disk": "azureDisk",
    "cinder": "cinder",
    "gce_persistent_disk": "gcePersistentDisk",
    "iscsi": "iscsi",
    "portworx_volume": "portworxVolume",
    "rbd": "rbd",
    "vsphere_volume": "vsphereVolume",
}


class UnsupportedError(InputError):
    """The pod has a hard constraint that Moorage does not implement."""


def slot_id(name: str) -> str:
    """The id of a Reservation's claim."""
    return f"slot/{name}"


def slot_name(claim_id: str) -> str:
    return claim_id.removeprefix("slot/")


def pod_owner(pod: Pod) -> Owner:
    return Owner("Pod", pod.metadata.namespace, pod.metadata.name)


def pod_request(
    pod: Pod, defaults: GpuDefaults = _NO_DEFAULTS, *, from_owners: bool = False, claims_apart: bool = False
) -> Request:
    """Raises InputError, naming the field, if the pod can be placed nowhere as it is written.

    `from_owners` says whether its owner can make it a member of a gang. With `claims_apart`, the caller sees
    to its ResourceClaims, which are other objects.
    """
    if pod.spec.resource_claims and not claims_apart:
        raise UnsupportedError(
            "spec.resourceClaims needs the API resource.k8s.io/v1, of Kubernetes 1.34 and later. "
            f"Ask for {hami.GPU} instead, or use another scheduler for this pod."
        )
    _refuse_unsupported(pod)
    spec, meta = pod.spec, pod.metadata
    affinity = spec.affinity or _NO_AFFINITY
    card_requests = read_card_requests(pod, defaults)
    if not card_requests:
        _refuse_kai_share(pod)
    return Request(
        resources=tuple(sorted(pod_resources(pod).items())),
        card_requests=card_requests,
        rules=pod_rules(pod, card_requests) if card_requests else CardRules(),
        policy=read_policy(meta.annotations),
        seconds=_lifetime_seconds(pod),
        evictable=_evictable(pod),
        tolerations=spec.tolerations,
        node_selector=equal_to(spec.node_selector or {}),
        node_affinity=affinity.node_affinity.required if affinity.node_affinity else None,
        preferred_nodes=affinity.node_affinity.preferred if affinity.node_affinity else (),
        pod_info=_pod_info(pod, from_owners=from_owners),
        needs=tuple(_term(term, pod) for term in (affinity.pod_affinity or _NO_TERMS).required),
        spreads=tuple(_spread(constraint, pod) for constraint in spec.topology_spread_constraints),
        owned_claims=tuple((f"{pod.key}-{v.name}", meta.uid) for v in spec.volumes if v.ephemeral),
    )


def pod_claim(pod: Pod, last: Claim | None = None, *, from_owners: bool = False) -> Claim:
    """What a bound pod holds, whoever bound it, but for its ResourceClaims. `last` is its claim so far."""
    block = None
    try:
        amounts = held_cards(pod)
    except InputError as error:
        # Unknown is not free: keep what the pod was last known to hold, or else hold every card.
        amounts = Amounts({}, dict(last.amounts.cards) if last else {})
        if not amounts.cards:
            block = HostBlock(f"pod {pod.key}: {error}", cards_only=True)
    resources = amounts.resources | pod_resources(pod)
    for name in pod.resources_by_claim:
        resources.pop(name, None)
    amounts.resources = _shared_resources(tuple(resources.items()))
    notes = pod.metadata.annotations
    slot = notes.get(SLOT)
    borrows = _evictable(pod) or notes.get(BORROWER) == "true"
    policies = hami.comma_list(notes.get(hami.CARD_POLICY, ""))
    # The slot that a pod is charged to can change after its Binding, and the ledger knows best.
    if last and last.host != pod.spec.node_name:
        last = None
    known = last and last.parent
    return Claim(
        id=pod.metadata.uid,
        owner=pod_owner(pod),
        host=pod.spec.node_name,
        amounts=amounts,
        window=_window(pod),
        preemptibility=Preemptibility.EVICTABLE
        if borrows
        else Preemptibility.PROTECTED
        if slot
        else Preemptibility.FIXED,
        parent=known or (slot_id(slot) if slot else None),
        priority=pod.spec.priority,
        block=block,
        pod_info=_pod_info(pod, from_owners=from_owners),
        needs_idle_cards=bool(amounts.card_count) and CardPolicy.MUTEX in policies,
        started=last.started if last else bound_at(pod),
        stuck_from=seconds(pod.metadata.deletion_timestamp) + _STUCK_AFTER_SECONDS,
    )


def bound_at(pod: Pod) -> float:
    scheduled = find_condition(pod.status.conditions, "PodScheduled")
    bound = scheduled.last_transition_time if scheduled and scheduled.status == "True" else None
    return seconds(bound or pod.metadata.creation_timestamp, 0)


def is_tied_to_node(pod: Pod) -> bool:
    return any(owner.kind in ("DaemonSet", "Node") for owner in pod.metadata.owner_references)


def nomination_id(pod_id: str) -> str:
    return f"nomination/{pod_id}"


def nominated_claim(pod: Pod) -> Claim:
    """The room that another scheduler is clearing for a pod. Which cards a share will be on is not known."""
    amounts = Amounts(pod_resources(pod))
    with contextlib.suppress(InputError):
        card_requests = read_card_requests(pod, GpuDefaults())
        whole = ((one.role, Amounts({CARDS_WITHOUT_IDS: one.count})) for one in card_requests if one.whole)
        amounts.add(peak(whole))
    return Claim(
        id=nomination_id(pod.metadata.uid),
        owner=Owner(NOMINATION, pod.metadata.namespace, pod.metadata.name),
        host=pod.status.nominated_node_name,
        amounts=amounts,
        running=False,
        priority=pod.spec.priority,
        pod_info=_pod_info(pod),
    )


def _evictable(pod: Pod) -> bool:
    return pod.metadata.labels.get(PREEMPTIBLE) == "true"


def _lifetime_seconds(pod: Pod) -> float:
    deadline = pod.spec.active_deadline_seconds
    return math.inf if deadline is None else deadline + pod.spec.termination_grace_period_seconds


def _window(pod: Pod) -> Window:
    if pod.spec.active_deadline_seconds is None:
        return ALWAYS
    scheduled = find_condition(pod.status.conditions, "PodScheduled")
    began = pod.status.start_time or (scheduled.last_transition_time if scheduled else None)
    end = began.timestamp() + _lifetime_seconds(pod) if began else math.inf
    # A slow start moves the deadline, but not the slot that the pod was let in ahead of.
    due = pod.metadata.annotations.get(LEAVE_BY, "")
    return Window(end=min(end, int(due)) if due.isascii() and due.isdecimal() and len(due) < 13 else end)


def _pod_info(pod: Pod, *, from_owners: bool = False) -> PodInfo:
    spec, namespace = pod.spec, pod.metadata.namespace
    affinity = spec.affinity or _NO_AFFINITY
    near, apart = affinity.pod_affinity or _NO_TERMS, affinity.pod_anti_affinity or _NO_TERMS
    lasting = [c for c in spec.init_containers if c.restart_policy == "Always"] + list(spec.containers)
    pod_info = PodInfo(
        namespace=namespace,
        labels=tuple(sorted(pod.metadata.labels.items())),
        ports=tuple(port for container in lasting for port in container.ports if port.host_port > 0),
        repels=tuple(_term(term, pod) for term in apart.required),
        likes=tuple(
            (_term(preference.pod_affinity_term, pod), sign * preference.weight)
            for sign, terms in ((1, near), (-1, apart))
            for preference in terms.preferred
        ),
        volume_claims=tuple(
            f"{namespace}/{claim.claim_name}" if claim else f"{pod.key}-{volume.name}"
            for volume in spec.volumes
            if (claim := volume.persistent_volume_claim) or volume.ephemeral
        ),
        terminating=pod.terminating,
        gang=gang_key(pod, from_owners=from_owners),
        guaranteed=pod.metadata.labels.get(PREEMPTIBLE) == "false",
        tied_to_node=is_tied_to_node(pod),
    )
    return _shared_pod_info(pod_info)


@lru_cache(maxsize=_MOST_SHARED)
def _shared_pod_info(pod_info: PodInfo) -> PodInfo:
    """Replicas are equal in this, and one copy for all of them saves memory."""
    return pod_info


@lru_cache(maxsize=_MOST_SHARED)
def _shared_resources(resources: tuple[tuple[str, int], ...]) -> dict[str, int]:
    """One copy serves all equal pods, since a claim's amounts are never changed."""
    return dict(resources)


def _term(term: PodAffinityTerm, pod: Pod) -> PodTerm:
    selector = term.namespace_selector
    own = () if term.namespaces or selector is not None else (pod.metadata.namespace,)
    return PodTerm(
        term.topology_key,
        compiled(term.label_selector),
        term.namespaces + own,
        None if selector is None else compiled(selector),
    )


def _spread(constraint: SpreadConstraint, pod: Pod) -> Spread:
    labels = pod.metadata.labels
    selector = compiled(constraint.label_selector)
    if selector is not NOTHING:
        selector += equal_to({key: labels[key] for key in constraint.match_label_keys if key in labels})
    return Spread(
        PodTerm(constraint.topology_key, selector, (pod.metadata.namespace,)),
        constraint.max_skew,
        required=constraint.when_unsatisfiable == "DoNotSchedule",
        min_domains=constraint.min_domains,
        honor_affinity=constraint.node_affinity_policy == "Honor",
        honor_taints=constraint.node_taints_policy == "Honor",
    )


def _refuse_kai_share(pod: Pod) -> None:
    """It would run with no card."""
    for annotation, resource in _KAI_SHARES.items():
        if annotation in pod.metadata.annotations:
            fix = f"Give its container the limits {hami.GPU}: 1 and {resource}."
            raise UnsupportedError(f"KAI's annotation {annotation} is not supported. {fix}")


def _refuse_unsupported(pod: Pod) -> None:
    spec = pod.spec
    if spec.workload_ref is not None:
        raise UnsupportedError(
            f"spec.workloadRef is not supported. Name a PodGroup with the label {GROUP_LABEL}."
        )
    if spec.scheduling_group and not spec.scheduling_group.pod_group_name:
        raise UnsupportedError("spec.schedulingGroup is supported only with a podGroupName.")
    for index, volume in enumerate(spec.volumes):
        for attribute, field in _INLINE_DISKS.items():
            if getattr(volume, attribute) is not None:
                raise UnsupportedError(
                    f"spec.volumes[{index}].{field} is not supported. Use a PersistentVolumeClaim."
                )
