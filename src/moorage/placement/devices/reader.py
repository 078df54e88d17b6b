"""Adds to a pod's request what its ResourceClaims and extended resources ask for."""

from collections.abc import Callable

from msgspec.structs import replace

from moorage.api import quantity
from moorage.api.cel import SelectorError, compile_selector
from moorage.api.k8s.pods import Pod
from moorage.api.k8s.quotas import pod_scopes
from moorage.api.k8s.resource_claims import (
    MOST_CONSUMERS,
    MOST_DEVICES,
    Constraint,
    ExactRequest,
    NamedRequest,
    ResourceClaim,
    claim_names,
)
from moorage.errors import InputError
from moorage.ledger.ledger import LedgerView
from moorage.placement.devices.summary import card_summary
from moorage.placement.listers.devices import Devices
from moorage.placement.model.columns import Columns, Recent
from moorage.placement.model.device_requests import (
    ALL,
    Alternatives,
    AttributeConstraint,
    ClaimRequest,
    DeviceNeeds,
    DeviceRequest,
    ExtendedResource,
    Selectors,
    extended_request_name,
)
from moorage.placement.model.requests import Request
from moorage.placement.sources.card_requests import GpuDefaults, read_rules
from moorage.placement.sources.pods import UnsupportedError, pod_request

_MOST_SPECS = 1024


class ClaimNotReadyError(InputError):
    """The pod has to wait for a change to one of its claims, or to a class."""


class ClaimOnItsWayError(ClaimNotReadyError):
    """The same, where a controller should see to that within a moment."""


class DeviceReader:
    """`is_served` says whether the cluster has DRA's API."""

    def __init__(
        self,
        view: LedgerView,
        columns: Columns,
        devices: Devices,
        is_served: Callable[[], bool] = lambda: True,
    ) -> None:
        self._view = view
        self._columns = columns
        self._devices = devices
        self._is_served = is_served
        self._specs: Recent[ClaimRequest] = Recent(_MOST_SPECS)

    def forget_classes(self) -> None:
        """For a change to any of them."""
        self._specs.clear()

    def request(
        self, pod: Pod, defaults: GpuDefaults, *, from_owners: bool = False, as_new: bool = False
    ) -> Request:
        """As `pod_request`. With `as_new`, it is that of a pod made to replace this one."""
        request = pod_request(pod, defaults, from_owners=from_owners, claims_apart=self._is_served())
        if pod.status.extended_resource_claim_status and not as_new:
            raise ClaimOnItsWayError("the ResourceClaim that was made for it is being bound or undone")
        if not (pod.spec.resource_claims or self._devices.classes):
            return request
        claims = self._claims(pod, as_new=as_new)
        extended = self._extended_resources(pod, request)
        if not (claims or extended):
            return request
        by_class = {resource.name for resource in extended}
        resources = tuple(pair for pair in request.resources if pair[0] not in by_class)
        request = replace(request, resources=resources, devices=DeviceNeeds(claims, extended))
        return request if request.card_requests else self._with_card_summary(pod, request, claims)

    def _with_card_summary(self, pod: Pod, request: Request, claims: tuple[ClaimRequest, ...]) -> Request:
        summary = card_summary(self._view, self._columns, self._devices, claims)
        rules = read_rules(pod.metadata.annotations)
        models = replace(rules.models, exact=summary.models)
        rules = replace(rules, models=models, scopes=pod_scopes(pod))
        return replace(request, card_requests=summary.card_requests, rules=rules)

    def _claims(self, pod: Pod, *, as_new: bool) -> tuple[ClaimRequest, ...]:
        from_template = {entry.name for entry in pod.spec.resource_claims if not entry.resource_claim_name}
        found: dict[str, ClaimRequest] = {}
        for entry, name in claim_names(pod).items():
            if entry in from_template:
                claim = self._generated_claim(pod, entry, name)
            else:
                claim = self._named_claim(f"{pod.metadata.namespace}/{name}")
            if not as_new:
                self._check_ready(pod, claim)
            if claim.key in found:
                # Two entries may name one claim.
                continue
            if self._is_untouched(claim) or (as_new and entry in from_template):
                found[claim.key] = self._anonymous_request(claim, entry)
            else:
                found[claim.key] = self._keyed_request(claim, entry)
        return tuple(found.values())

    def _generated_claim(self, pod: Pod, entry: str, name: str | None) -> ResourceClaim:
        claim = self._devices.claims.get(f"{pod.metadata.namespace}/{name}") if name else None
        if claim is None:
            raise ClaimOnItsWayError(
                f"the ResourceClaim for its entry {entry} does not exist yet. "
                "Check that the ResourceClaimTemplate does, and see the pod's Events."
            )
        if not claim.is_owned_by(pod):
            raise ClaimNotReadyError(f"ResourceClaim {claim.key} was made for another pod")
        return claim

    def _is_untouched(self, claim: ResourceClaim) -> bool:
        """Whether it has no devices, none on their way, and no other pod. Then its name does not matter."""
        is_allocated = claim.status.allocation or self._view.devices_of(claim.key)
        return not (is_allocated or self._is_shared(claim))

    def _is_shared(self, claim: ResourceClaim) -> bool:
        return len(self._devices.users.get(claim.key, ())) > 1

    def _named_claim(self, key: str) -> ResourceClaim:
        claim = self._devices.claims.get(key)
        if claim is None:
            raise ClaimNotReadyError(f"there is no ResourceClaim {key}. Create it.")
        return claim

    def _check_ready(self, pod: Pod, claim: ResourceClaim) -> None:
        name = f"ResourceClaim {claim.key}"
        if claim.metadata.deletion_timestamp:
            raise ClaimNotReadyError(f"{name} is being deleted")
        if claim.is_reserved_for(pod):
            raise ClaimOnItsWayError(f"{name} is reserved for it, by a bind that has yet to end or be undone")
        if len(claim.status.reserved_for) >= MOST_CONSUMERS:
            raise ClaimNotReadyError(f"{name} has {MOST_CONSUMERS} pods already, which is the most")
        for result in claim.results:
            pool = self._devices.pools.get(result.pool_key)
            device = pool.devices.get(result.device) if pool else None
            for taint in device.type.taints if device else ():
                if taint.effect == "NoExecute" and not any(
                    one.tolerates(taint) for one in result.tolerations
                ):
                    raise ClaimNotReadyError(f"{name} has the device {result.device}, with the taint {taint}")

    def _keyed_request(self, claim: ResourceClaim, entry: str) -> ClaimRequest:
        if claim.status.allocation:
            return ClaimRequest(entry, key=claim.key)
        return replace(self._anonymous_request(claim, entry), key=claim.key, is_shared=self._is_shared(claim))

    def _anonymous_request(self, claim: ResourceClaim, entry: str) -> ClaimRequest:
        spec = (bytes(claim.spec), entry)
        if known := self._specs.get(spec):
            return known
        try:
            wanted = claim.wanted
            requests = tuple(map(self._alternatives, wanted.requests))
            constraints = tuple(map(_constraint, wanted.constraints))
        except ClaimNotReadyError:
            raise
        except InputError as error:
            raise UnsupportedError(f"ResourceClaim {claim.key}: {error}") from error
        except SelectorError as error:
            raise InputError(f"ResourceClaim {claim.key}: {error}") from error
        least = sum(min(request.least_count for request in alternatives) for alternatives in requests)
        if least > MOST_DEVICES:
            raise InputError(
                f"ResourceClaim {claim.key} asks for {least} devices. The most is {MOST_DEVICES}."
            )
        return self._specs.put(spec, ClaimRequest(entry, requests, constraints))

    def _alternatives(self, request: NamedRequest) -> Alternatives:
        if request.exactly:
            return (self._device_request(request.name, request.exactly),)
        if not request.first_available:
            raise InputError(f"its request {request.name} has neither exactly nor firstAvailable")
        return tuple(
            self._device_request(f"{request.name}/{one.name}", one) for one in request.first_available
        )

    def _device_request(self, name: str, request: ExactRequest) -> DeviceRequest:
        class_name = request.device_class_name
        device_class = self._devices.classes.get(class_name)
        if why := self._devices.unreadable_classes.get(class_name):
            raise ClaimNotReadyError(f"DeviceClass {class_name}: {why}")
        if device_class is None:
            raise ClaimNotReadyError(
                f"there is no DeviceClass {class_name}. Install its driver, or name another."
            )
        selectors = Selectors(
            device_class.expressions, tuple(one.cel.expression for one in request.selectors)
        )
        for expression in (*selectors.of_class, *selectors.of_request):
            compile_selector(expression)
        if request.allocation_mode != "All" and request.count < 1:
            raise InputError(f"its request {name} has the count {request.count}")
        capacity = request.capacity.requests if request.capacity else {}
        return DeviceRequest(
            name=name,
            class_name=class_name,
            selectors=selectors,
            count=ALL if request.allocation_mode == "All" else request.count,
            capacity=tuple((capacity_name, quantity.milli(text)) for capacity_name, text in capacity.items()),
            tolerations=request.tolerations,
            admin_access=request.admin_access,
        )

    def _extended_resources(self, pod: Pod, request: Request) -> tuple[ExtendedResource, ...]:
        """But for cards, which `extended` turns into requests once the host is known."""
        found = []
        for name, amount in request.resources:
            for device_class in self._devices.classes_for(name)[:1]:
                requests = tuple(
                    DeviceRequest(
                        extended_request_name(position, name),
                        device_class.key,
                        Selectors(device_class.expressions),
                        count,
                    )
                    for position, count in _counts(pod, name)
                )
                found.append(ExtendedResource(name, amount, requests))
        return tuple(found)


def _counts(pod: Pod, resource: str) -> list[tuple[int, int]]:
    """The place of each container that asks for the resource, and how many it asks for."""
    written = (
        (one.resources.limits | one.resources.requests).get(resource, "0") for one in pod.all_containers
    )
    counts = enumerate(quantity.amount(resource, text) for text in written)
    return [(position, count) for position, count in counts if count > 0]


def _constraint(constraint: Constraint) -> AttributeConstraint:
    attribute = constraint.match_attribute or constraint.distinct_attribute
    if not attribute:
        raise InputError("a constraint has neither matchAttribute nor distinctAttribute")
    return AttributeConstraint(attribute, constraint.requests, must_differ=not constraint.match_attribute)
