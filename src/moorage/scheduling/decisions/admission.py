"""What the webhook does to a new pod.

A pod that takes whole cards gets the scheduler's name and nothing else, and is refused only where it could
reach a card that others share. A pod with a share is guarded, and gets the env of the lock-free hand-over:
`containers` has both. All of it is pure, and gives the same pod when it is run again on its own result.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from moorage.api import hami
from moorage.api.crd import Manifest
from moorage.api.hami.vendors import BY_WORD, NVIDIA, VENDORS
from moorage.api.k8s.pods import Affinity, Pod, PodSpec
from moorage.api.meta import ObjectMeta
from moorage.api.operators.gangs import gang_key
from moorage.api.v1alpha1 import handover
from moorage.api.v1alpha1.handover import HandoverChoice
from moorage.api.v1alpha1.routing import cloud_at_once, opts_in
from moorage.errors import InputError, quoted
from moorage.ledger.hosts import Host
from moorage.ledger.ledger import LedgerView
from moorage.placement.engine.engine import Engine
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.model.requests import InjectionMode
from moorage.placement.plugins import resource_quotas
from moorage.placement.plugins.node_affinity import selected, tolerated
from moorage.placement.sources.card_requests import injection_mode, read_card_requests
from moorage.placement.sources.node_kinds import kind_of
from moorage.placement.sources.pods import pod_request
from moorage.scheduling.decisions import containers
from moorage.scheduling.settings import SchedulingSettings, WebhookSettings

DEFAULT_SCHEDULER = "default-scheduler"
_SHARE_RESOURCES = hami.RESOURCES - {vendor.count for vendor in VENDORS}


class Admission(NamedTuple):
    pod: Manifest
    """As it should be stored."""
    warning: str = ""


def admit(
    manifest: Manifest,
    settings: SchedulingSettings,
    engine: Engine,
    view: LedgerView,
    *,
    has_dra: bool = False,
) -> Admission:
    """Raises InputError to refuse the pod. `has_dra` says whether the cluster has resource.k8s.io/v1."""
    options = settings.webhook
    pod = msgspec.convert(manifest, Pod)
    if not pod.spec.containers:
        raise InputError("pod has no containers")
    if _scheduler_of(pod) not in (*settings.scheduler_names, *options.take_over, options.scheduler_name):
        return Admission(manifest)
    try:
        # A pod that goes straight to a cloud gets none of the fleet's cards.
        if cloud_at_once(pod) or not read_card_requests(pod, settings.gpu_defaults):
            comes_along = settings.gangs_from_owners and gang_key(pod, from_owners=True)
            if opts_in(pod) or comes_along:
                return Admission(_taken_over(manifest, pod, settings))
            is_for_claims = has_dra and options.take_over_claims and _wants_devices(pod, engine)
            return _admit_for_claims(manifest, pod, settings) if is_for_claims else Admission(manifest)
        request = pod_request(pod, settings.gpu_defaults, claims_apart=has_dra)
    except InputError as error:
        if not _needs_only_kube_scheduler(pod) or _may_land_on_shared_cards(pod, engine, view):
            raise
        return Admission(manifest, f"left to {DEFAULT_SCHEDULER}, since Moorage cannot place it: {error}")

    cycle_state = engine.cycle_state(view, request)
    is_whole = all(card_request.whole for card_request in request.card_requests)
    if pod.spec.node_name and is_whole and not _may_land_on_shared_cards(pod, engine, view):
        return Admission(manifest)
    admitted = _taken_over(manifest, pod, settings)
    _prepare_containers(admitted, cycle_state, _choice(pod, options), options)
    if pod.spec.node_name:
        raise InputError(
            "pod has node assigned: use a nodeSelector, so that the scheduler can choose its cards"
        )
    if any(map(containers.mounts_cards, _containers(admitted))) and _suits(cycle_state, _shares_cards):
        raise InputError(
            "a container names its cards by a mount, and the pod could run on a node that shares them. "
            "Remove the mount, or select nodes with NVIDIA's stock plugin."
        )
    if rejection := resource_quotas.at_admission(cycle_state):
        raise InputError(f"exceeding resource quota: {rejection.problem}")
    return Admission(admitted)


def _wants_devices(pod: Pod, engine: Engine) -> bool:
    """By a ResourceClaim, or by a limit that a DeviceClass serves."""
    limits = (name for container in pod.all_containers for name in container.resources.limits)
    return bool(pod.spec.resource_claims) or any(map(engine.listers.devices.classes_for, limits))


def _admit_for_claims(manifest: Manifest, pod: Pod, settings: SchedulingSettings) -> Admission:
    """It gets the scheduler's name and nothing else, and is never refused."""
    if pod.spec.node_name:
        return Admission(manifest)
    try:
        pod_request(pod, settings.gpu_defaults, claims_apart=True)
    except InputError as error:
        return Admission(manifest, f"left to {_scheduler_of(pod)}, since Moorage cannot place it: {error}")
    return Admission(_taken_over(manifest, pod, settings))


def _scheduler_of(pod: Pod) -> str:
    return pod.spec.scheduler_name or DEFAULT_SCHEDULER


def _containers(manifest: Manifest) -> list[Manifest]:
    return [*manifest["spec"].get("initContainers", ()), *manifest["spec"]["containers"]]


def _taken_over(manifest: Manifest, pod: Pod, settings: SchedulingSettings) -> Manifest:
    """A copy that names this scheduler."""
    manifest = copy.deepcopy(manifest)
    if _scheduler_of(pod) not in settings.scheduler_names:
        manifest["spec"]["schedulerName"] = settings.webhook.scheduler_name or settings.scheduler_names[0]
    return manifest


def _prepare_containers(
    manifest: Manifest, cycle_state: CycleState, choice: HandoverChoice, options: WebhookSettings
) -> None:
    request = cycle_state.request
    vendor = BY_WORD[request.rules.models.vendor]
    listed = _containers(manifest)
    card_requests = {card_request.position: card_request for card_request in request.card_requests}
    for position, card_request in card_requests.items():
        containers.remove_injected_env(listed[position], card_request)
        containers.write_count(listed[position], card_request, vendor)
    manifest["metadata"].get("annotations", {}).pop(handover.INJECTED, None)

    is_whole = all(card_request.whole for card_request in request.card_requests)
    mode = injection_mode(msgspec.convert(manifest, Pod), request.card_requests)
    if vendor is not NVIDIA or mode is InjectionMode.UNCONFINED:
        # The scheduler keeps such a pod on stock nodes, whose cards the env would hide.
        inject = False
    elif choice is HandoverChoice.AUTO:
        inject = _whole_cards_need_env(cycle_state, mode) if is_whole else _share_wants_env(cycle_state)
    else:
        inject = choice is HandoverChoice.ENV

    guarded = inject or not is_whole
    for position, container in enumerate(listed):
        asked = card_requests.get(position)
        if guarded:
            containers.guard(container, asked, vendor, options)
        if vendor is NVIDIA:
            containers.write_env(container, asked, options, guarded=guarded, inject=inject)
    if vendor is NVIDIA and options.runtime_class_name:
        manifest["spec"].setdefault("runtimeClassName", options.runtime_class_name)
    if inject:
        manifest["metadata"].setdefault("annotations", {})[handover.INJECTED] = "injected"


def _choice(pod: Pod, options: WebhookSettings) -> HandoverChoice:
    text = pod.metadata.annotations.get(handover.CHOICE, options.handover)
    if text not in tuple(HandoverChoice):
        raise InputError(f"{handover.CHOICE} is {quoted(text)}. Write one of: {', '.join(HandoverChoice)}.")
    return HandoverChoice(text)


def _whole_cards_need_env(cycle_state: CycleState, mode: InjectionMode) -> bool:
    """Only where a node would refuse the pod without it, since with it the pod can use no stock node."""
    needs_env = _refuses_own_env if mode is InjectionMode.OWN_ENV else _needs_env
    return _suits(cycle_state, needs_env) and not _suits(cycle_state, _is_stock)


def _share_wants_env(cycle_state: CycleState) -> bool:
    """The env beats `envFrom`, and spares the node lock. But it would hide a dynamic MIG instance."""
    return _suits(cycle_state, _wants_env) or not _suits(cycle_state, _makes_instances)


def _needs_only_kube_scheduler(pod: Pod) -> bool:
    """Whether the pod would run as it is written on a cluster without Moorage or HAMi."""
    named = (name for c in pod.all_containers for name in c.resources.limits | c.resources.requests)
    return _scheduler_of(pod) == DEFAULT_SCHEDULER and not opts_in(pod) and _SHARE_RESOURCES.isdisjoint(named)


def _may_land_on_shared_cards(pod: Pod, engine: Engine, view: LedgerView) -> bool:
    """It reads only where the pod may run, since Moorage may be unable to read the rest."""
    spec = pod.spec
    if spec.node_name:
        host_state = view.host_state(spec.node_name)
        return host_state is not None and _shares_cards(host_state.host)
    affinity = Affinity(node_affinity=spec.affinity.node_affinity) if spec.affinity else None
    where = PodSpec(node_selector=spec.node_selector, affinity=affinity, tolerations=spec.tolerations)
    cycle_state = engine.cycle_state(view, pod_request(Pod(ObjectMeta(), where)))
    sharing = cycle_state.hosts_where("shares cards", lambda host_state: _shares_cards(host_state.host))
    return bool((sharing & selected(cycle_state) & tolerated(cycle_state)).any())


def _suits(cycle_state: CycleState, test: Callable[[Host], bool]) -> bool:
    """Whether the pod's selectors, tolerations and models allow a node that passes `test`."""
    models = cycle_state.request.rules.models
    passing = cycle_state.hosts_where(
        (test, models),
        lambda host_state: test(host_state.host) and any(map(models.accepts, host_state.host.cards)),
    )
    return bool((passing & selected(cycle_state) & tolerated(cycle_state)).any())


def _shares_cards(host: Host) -> bool:
    return kind_of(host).rejection(InjectionMode.UNCONFINED) is not None


def _needs_env(host: Host) -> bool:
    return kind_of(host).rejection(InjectionMode.PLUGIN) is not None


def _refuses_own_env(host: Host) -> bool:
    return kind_of(host).rejection(InjectionMode.OWN_ENV) is not None


def _wants_env(host: Host) -> bool:
    return kind_of(host).wants_injected_env


def _is_stock(host: Host) -> bool:
    return host.counted


def _makes_instances(host: Host) -> bool:
    return any(card.profiles for card in host.cards)


def json_patch(before: Any, after: Any, path: str = "") -> Iterator[Manifest]:
    """The operations that turn one JSON value into another."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            inner = f"{path}/{key.replace('~', '~0').replace('/', '~1')}"
            if key not in after:
                yield {"op": "remove", "path": inner}
            elif key not in before:
                yield {"op": "add", "path": inner, "value": after[key]}
            else:
                yield from json_patch(before[key], after[key], inner)
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for index, pair in enumerate(zip(before, after, strict=True)):
            yield from json_patch(*pair, f"{path}/{index}")
    elif before != after:
        yield {"op": "replace", "path": path, "value": after}
