"""The request of Nova's external scheduler. Nova wraps each object, and only its data is read."""

import re
from typing import Annotated, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from moorage.api.v1alpha1.flavors import Flavor
from moorage.commitments.decisions.nova.cases import Intent, Options, ServerGroup, Vm
from moorage.commitments.decisions.nova.flavor_groups import KVM_TYPES
from moorage.commitments.decisions.pipelines import GENERAL_PURPOSE, HANA
from moorage.errors import InputError, quoted

T = TypeVar("T")
Short = Annotated[str, Meta(max_length=253)]
_INSTANCE_ID = re.compile(r"[a-z0-9]([-a-z0-9]{0,126}[a-z0-9])?")


class Wrapped(Struct, Generic[T]):
    data: T = field(name="nova_object.data")


class _Flavor(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=255)]
    vcpus: Annotated[int, Meta(ge=1, le=100_000)]
    memory_mb: Annotated[int, Meta(ge=1, le=2**30)]
    root_gb: Annotated[int, Meta(ge=0, le=2**30)] | None = None
    extra_specs: Annotated[dict[Short, Annotated[str, Meta(max_length=255)]], Meta(max_length=256)] | None = (
        None
    )


class _Image(Struct):
    properties: Wrapped[dict[str, object]] | None = None


class _Group(Struct):
    policy: str | None = None
    hosts: list[str] | None = None
    members: list[str] | None = None
    rules: dict[str, int | str] | None = field(name="_rules", default=None)


class _Destination(Struct):
    host: str | None = None
    aggregates: list[str] | None = None


class _Spec(Struct):
    flavor: Wrapped[_Flavor]
    project_id: Short | None = None
    instance_uuid: str | None = None
    availability_zone: Short | None = None
    num_instances: Annotated[int, Meta(ge=0, le=10_000)] | None = None
    scheduler_hints: dict[str, object] | None = None
    ignore_hosts: list[str] | None = None
    force_hosts: list[str] | None = None
    image: Wrapped[_Image] | None = None
    instance_group: Wrapped[_Group] | None = None
    requested_destination: Wrapped[_Destination] | None = None


class _Context(Struct):
    project_id: Short | None = None
    request_id: Short | None = None


class _Host(Struct):
    host: str


class Question(Struct):
    spec: Wrapped[_Spec]
    hosts: list[_Host] | None = None
    weights: dict[str, float] | None = None
    context: _Context | None = None
    pipeline: str | None = None
    options: Options | None = None

    def offered(self) -> dict[str, float]:
        weights = self.weights or {}
        if odd := {host.host for host in self.hosts or ()} ^ weights.keys():
            raise InputError(
                f"hosts and weights must name the same hosts, and only one has {quoted(min(odd))}"
            )
        return weights

    def checked_options(self) -> Options:
        options = self.options or Options()
        skips = (options.skip_history, options.skip_inflight, options.skip_committed_resource_tracking)
        if options.read_only and not all(skips):
            raise InputError(
                "options.read_only needs skip_history, skip_inflight and skip_committed_resource_tracking"
            )
        if options.max_candidates < 0:
            raise InputError("options.max_candidates must not be negative")
        return options

    def pipeline_name(self) -> str:
        if self.pipeline:
            return self.pipeline
        specs = self.spec.data.flavor.data.extra_specs or {}
        kind = specs.get("capabilities:hypervisor_type", "").lower()
        name = {"required": HANA, "forbidden": GENERAL_PURPOSE}.get(
            specs.get("trait:CUSTOM_HANA_EXCLUSIVE_HOST", "forbidden")
        )
        if name and kind in KVM_TYPES:
            return name
        if name and kind == "vmware vcenter server":
            return name.replace("kvm-", "vmware-")
        raise InputError(
            "pipeline is empty, and the flavor's capabilities:hypervisor_type and "
            "trait:CUSTOM_HANA_EXCLUSIVE_HOST do not imply one"
        )

    def vm(self) -> Vm:
        spec, size = self.spec.data, self.spec.data.flavor.data
        hints = {key: text for key, hint in (spec.scheduler_hints or {}).items() if (text := _first(hint))}
        vm_id = spec.instance_uuid or ""
        if vm_id and not _INSTANCE_ID.fullmatch(vm_id):
            raise InputError(f"instance_uuid: {quoted(vm_id)} is not lower-case letters, digits and dashes")
        image = spec.image.data.properties.data if spec.image and spec.image.data.properties else {}
        destination = spec.requested_destination.data if spec.requested_destination else _Destination()
        return Vm(
            flavor=Flavor(size.name, size.vcpus, size.memory_mb, size.root_gb or 0, size.extra_specs or {}),
            project=spec.project_id or (self.context and self.context.project_id) or "",
            id=vm_id,
            zone=spec.availability_zone or "",
            is_of_batch=(spec.num_instances or 1) > 1,
            intent=next((i for i in Intent if i == hints.get("_nova_check_type")), Intent.CREATE),
            hints=hints,
            image={key: value for key, value in image.items() if isinstance(value, str)},
            group=_group(spec.instance_group.data) if spec.instance_group else ServerGroup(),
            ignore_hosts=frozenset(spec.ignore_hosts or ()),
            force_hosts=frozenset(spec.force_hosts or ()),
            destination=destination.host or "",
            aggregates=tuple(destination.aggregates or ()),
        )


def _first(hint: object) -> str:
    first = hint[0] if isinstance(hint, list) and hint else hint
    return first if isinstance(first, str) else ""


def _group(group: _Group) -> ServerGroup:
    try:
        most = msgspec.convert((group.rules or {}).get("max_server_per_host", 1), int, strict=False)
    except msgspec.ValidationError as error:
        raise InputError("instance_group._rules.max_server_per_host is not a number") from error
    return ServerGroup(group.policy or "", frozenset(group.hosts or ()), frozenset(group.members or ()), most)
