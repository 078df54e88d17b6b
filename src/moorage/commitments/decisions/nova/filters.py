"""The KVM filters, under Cortex's names. Each rule says whether a host stays."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

import structlog

from moorage.api.operators.hypervisors import Hypervisor
from moorage.api.v1alpha1.pipelines import Value
from moorage.api.v1alpha1.reservations import SlotType
from moorage.commitments.decisions.nova.cases import INTERNAL, OF_NO_PROJECT, Case, Intent
from moorage.commitments.decisions.nova.quota import within_quota
from moorage.commitments.decisions.step_params import Builder, Params, read_params
from moorage.ledger.host_state import HostState
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.framework.steps import Filter, FilterMask, filter_mask
from moorage.placement.model.reasons import Reason, Rejection

log = structlog.get_logger()
P = TypeVar("P", bound=Params)

_OPERATORS = ("=", "<", ">", "!=", "s=", "s!", "s<", "s>")
_HYPERVISOR_TYPES = {"kvm": "qemu"}


def _filter(
    name: str, keeps: Callable[[Case, HostState, P], bool], shape: type[P], skipped: Collection[Intent] = ()
) -> tuple[str, Builder]:
    name = f"filter_{name}"
    rejection = Rejection(Reason.FILTERED, f"{name} refuses it", "change the request or the pipeline")

    def build(values: Mapping[str, Value]) -> Filter:
        params = read_params(values, shape)

        def check(cycle_state: CycleState, host_state: HostState) -> Rejection | None:
            case = Case.of(cycle_state)
            return None if case.vm.intent in skipped or keeps(case, host_state, params) else rejection

        return Filter(name, check=check)

    return name, build


def _plain(
    keeps: Callable[[Case, Hypervisor], bool], skipped: Collection[Intent] = ()
) -> tuple[str, Builder]:
    name = keeps.__name__.removeprefix("_")
    return _filter(
        name, lambda case, host_state, _: keeps(case, case.hypervisor(host_state)), Params, skipped
    )


def _status_conditions(case: Case, host: Hypervisor) -> bool:
    return host.in_service


def _correct_az(case: Case, host: Hypervisor) -> bool:
    return case.vm.zone in ("", host.zone)


def _host_instructions(case: Case, host: Hypervisor) -> bool:
    vm = case.vm
    return host.key not in vm.ignore_hosts and (not vm.force_hosts or host.key in vm.force_hosts)


def _image_properties(case: Case, host: Hypervisor) -> bool:
    # Every Hypervisor object is a KVM host.
    types = (case.vm.image.get(key, "").lower() for key in ("img_hv_type", "hypervisor_type"))
    return {"vmware", "baremetal"}.isdisjoint(types)


def _capabilities(case: Case, host: Hypervisor) -> bool:
    specs = case.vm.flavor.extra_specs
    wanted = {key.partition(":")[2]: text for key, text in specs.items() if key.startswith("capabilities:")}
    if any(text.strip().startswith(_OPERATORS) for text in wanted.values()):
        return True
    kind = host.status.domain_capabilities.hypervisor_type.lower()
    has = {
        "cpu_arch": host.status.capabilities.cpu_arch.lower(),
        "hypervisor_type": _HYPERVISOR_TYPES.get(kind, kind),
    }
    return all(has.get(key) == text.lower() for key, text in wanted.items())


def _has_requested_traits(case: Case, host: Hypervisor) -> bool:
    return all(
        (key.removeprefix("trait:") in host.traits) == (text == "required")
        for key, text in case.vm.flavor.extra_specs.items()
        if key.startswith("trait:") and text in ("required", "forbidden")
    )


class _Customers(Params, frozen=True):
    domain_name_prefixes: tuple[str, ...] = ()
    ignored_domain_names: tuple[str, ...] = ()


def _external_customer(case: Case, host_state: HostState, params: _Customers) -> bool:
    domain = case.vm.hints.get("domain_name", "")
    prefixes = params.domain_name_prefixes or case.state.settings.nova.external_domain_prefixes
    external = domain.startswith(prefixes) and domain not in params.ignored_domain_names
    return not external or "CUSTOM_EXTERNAL_CUSTOMER_EXCLUSIVE" in case.hypervisor(host_state).traits


def _has_accelerators(case: Case, host: Hypervisor) -> bool:
    return "accel:device_profile" not in case.vm.flavor.extra_specs or "COMPUTE_ACCELERATORS" in host.traits


def _instance_group_affinity(case: Case, host: Hypervisor) -> bool:
    group = case.vm.group
    return group.policy != "affinity" or not group.hosts or host.key in group.hosts


def _instance_group_anti_affinity(case: Case, host_state: HostState, _: Params) -> bool:
    vm, listed = case.vm, case.state.listed.get(host_state.host.bare_name, frozenset())
    if vm.group.policy != "anti-affinity" or vm.id in listed:
        return True
    coming = {flight.instance_uuid for _, s in case.slots(host_state) if (flight := s.in_flight_reservation)}
    return len(vm.group.members & (listed | coming) - {vm.id}) < vm.group.most_per_host


class _Capacity(Params, frozen=True):
    lock_reserved: bool = False
    ignore_allocations: bool = False
    ignored_reservation_types: tuple[SlotType, ...] = ()


def _has_enough_capacity(case: Case, host_state: HostState, params: _Capacity) -> bool:
    options = case.options
    if case.vm.intent is Intent.REBUILD and case.vm.id in case.state.listed.get(
        host_state.host.bare_name, ()
    ):
        return True
    return case.has_room(
        host_state,
        locked=params.lock_reserved or options.lock_reservations,
        empty=params.ignore_allocations or options.assume_empty_hosts,
        ignored=frozenset((*params.ignored_reservation_types, *(options.ignored_reservation_types or ()))),
    )


def _allowed_projects(case: Case, host: Hypervisor) -> bool:
    return not host.spec.allowed_projects or case.vm.project in host.spec.allowed_projects


def _aggregate_metadata(case: Case, host: Hypervisor) -> bool:
    pod_infos = [
        project.strip()
        for aggregate in host.status.aggregates
        for key, text in (aggregate.metadata or {}).items()
        if key.startswith("filter_tenant_id")
        for project in text.split(",")
    ]
    return not pod_infos or case.vm.project in pod_infos


def _live_migratable(case: Case, host: Hypervisor) -> bool:
    if case.vm.intent is not Intent.LIVE_MIGRATE:
        return True
    name = case.vm.hints.get("source_host") or next(iter(case.state.hosts_listing(case.vm.id)), "")
    source = case.state.hypervisors.get(name)
    if source is None or source.status.capabilities.cpu_arch != host.status.capabilities.cpu_arch:
        return False
    needs, has = source.status.domain_capabilities, host.status.domain_capabilities
    return (
        set(needs.supported_cpu_modes) <= set(has.supported_cpu_modes)
        and set(needs.supported_features) <= set(has.supported_features)
        and set(needs.supported_devices) <= set(has.supported_devices)
    )


def _requested_destination(case: Case, host: Hypervisor) -> bool:
    within = {aggregate.uuid for aggregate in host.status.aggregates}
    in_all = all(within.intersection(map(str.strip, entry.split(","))) for entry in case.vm.aggregates)
    return in_all and case.vm.destination in ("", host.key)


class _Quota(Params, frozen=True):
    enforce: bool = False


def _quota_enforcement(values: Mapping[str, Value]) -> Filter:
    enforce = read_params(values, _Quota).enforce

    def masks(cycle_state: CycleState) -> Iterator[FilterMask]:
        case = Case.of(cycle_state)
        if case.vm.intent in INTERNAL | {Intent.EVACUATE, Intent.LIVE_MIGRATE} or within_quota(case):
            return
        log.warning("project is over its quota", project=case.vm.project, vm=case.vm.id, enforced=enforce)
        if enforce:
            yield filter_mask(
                cycle_state.everywhere(False), Reason.FILTERED, "the project is over its quota", "raise it"
            )

    return Filter("filter_quota_enforcement", masks)


class _Excluded(Params, frozen=True):
    excluded_hosts: tuple[str, ...] = ()


def exclude_hosts(values: Mapping[str, Value]) -> Filter:
    """It reads only names, so it serves every domain."""
    excluded = frozenset(read_params(values, _Excluded).excluded_hosts)

    def masks(cycle_state: CycleState) -> Iterator[FilterMask]:
        allowed = cycle_state.hosts_where(("not among", excluded), lambda a: a.host.bare_name not in excluded)
        yield filter_mask(
            allowed, Reason.FILTERED, "the pipeline excludes it", "take it out of excludedHosts"
        )

    return Filter("filter_exclude_hosts", masks)


KVM_FILTERS: dict[str, Builder] = dict(
    [
        _plain(_status_conditions),
        _plain(_correct_az),
        _plain(_host_instructions),
        _plain(_image_properties, INTERNAL),
        _plain(_capabilities),
        _plain(_has_requested_traits),
        _filter("external_customer", _external_customer, _Customers, OF_NO_PROJECT),
        _plain(_has_accelerators),
        _plain(_instance_group_affinity, INTERNAL),
        _filter("instance_group_anti_affinity", _instance_group_anti_affinity, Params, INTERNAL),
        _filter("has_enough_capacity", _has_enough_capacity, _Capacity),
        _plain(_allowed_projects, OF_NO_PROJECT),
        _plain(_aggregate_metadata, OF_NO_PROJECT),
        _plain(_live_migratable),
        _plain(_requested_destination, INTERNAL),
        ("filter_quota_enforcement", _quota_enforcement),
    ]
)
"""In the order in which the built-in pipelines run them."""
