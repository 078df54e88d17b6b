"""The scheduler's part of the install: the webhook, the guard on allocations, and the fence."""

import json

from moorage.api import hami
from moorage.api.crd import KEPT_BY_HELM, Manifest
from moorage.api.hami import mig
from moorage.api.hami.vendors import VENDORS
from moorage.api.k8s.pods import EPOCH
from moorage.api.k8s.resource_claims import FIELD_MANAGER_PREFIX, RESOURCE_CLAIMS
from moorage.api.meta import GROUP, SYSTEM_NAMESPACE
from moorage.api.operators.gangs import pod_group_definition
from moorage.api.v1alpha1 import handover
from moorage.api.v1alpha1.commitments import CHANGES
from moorage.api.v1alpha1.reservations import RESERVATIONS
from moorage.api.v1alpha1.routing import SCHEDULERS_ALONE
from moorage.runtime.manifest_builders import CONTROLLER, manifest, policy, user_of
from moorage.runtime.runtime import LEASE_NAME
from moorage.runtime.template import Template, Text, When
from moorage.scheduling.creator_manifests import creator_policy
from moorage.scheduling.webhook_manifests import WANTS_CARDS, WEBHOOK, webhook_configuration

GUARD = "moorage-allocations"
FENCE = "moorage-fence"
REPAIR_GROUP = f"{GROUP}:allocators"

_BINDINGS = (("CREATE", "pods/binding"), ("CREATE", "bindings"))
_ALLOCATIONS = ("UPDATE", f"{RESOURCE_CLAIMS.plural}/status.{RESOURCE_CLAIMS.group}")
_OF_THE_PLUGIN = [hami.BIND_PHASE, mig.ALLOCATIONS, *(vendor.to_allocate for vendor in VENDORS)]
_OF_EVERY_VENDOR = [hami.ASSIGNED_NODE, hami.ASSIGNED_TIME, hami.BIND_TIME, hami.BIND_PHASE]
_GUARDED = [
    *(*SCHEDULERS_ALONE, handover.INJECTED, hami.ASSIGNED_NODE, hami.ASSIGNED_TIME, hami.BIND_TIME),
    *(*_OF_THE_PLUGIN, *(vendor.allocated for vendor in VENDORS)),
]
NOTES = "object.metadata.?annotations.orValue({})"
FIELD_MANAGER = "request.options.?fieldManager.orValue('')"
_OLD_NOTES = "(oldObject == null ? {} : oldObject.metadata.?annotations.orValue({}))"


def scheduling_manifests() -> list[Template]:
    return [
        *(When("scheduling.policies", part) for part in (*_guard(), *_fence())),
        *(When("scheduling.policies history.enabled", part) for part in creator_policy()),
        When("scheduling.podGroupDefinition", _kept(pod_group_definition())),
        # The controller keeps its authority here. With the Secret made for it, it needs no right to make any.
        When("scheduling.webhook.enabled", manifest("v1", "Secret", WEBHOOK)),
        When("scheduling.webhook.enabled", webhook_configuration()),
    ]


def _kept(definition: Manifest) -> Manifest:
    """Deleting a definition deletes its objects, which are the users' own."""
    return definition | {"metadata": definition["metadata"] | {"annotations": KEPT_BY_HELM}}


def _guard() -> list[Manifest]:
    user = "request.userInfo.username"
    changed = "variables.new.filter(k, variables.old[?k] != variables.new[?k])"
    changed += " + variables.old.filter(k, !(k in variables.new))"
    exempt = f"k == '{handover.INJECTED}' && oldObject == null && request.kind.kind == 'Pod'"
    guarded = f"(k in {json.dumps(_GUARDED)} || k.startsWith('{handover.PREFIX}.')) && !({exempt})"
    lease = "group('coordination.k8s.io').resource('leases')"
    lease += f".namespace('{SYSTEM_NAMESPACE}').name('{LEASE_NAME}')"
    allowed = (
        "size(variables.touched) == 0",
        # HAMi's plugin, whatever its account is called: it is one that may release the node's lock.
        f"(oldObject != null && has(object.spec.nodeName) && {user}.startsWith('system:serviceaccount:')"
        f" && variables.touched.all(k, k in {json.dumps(_OF_THE_PLUGIN)})"
        " && authorizer.group('').resource('nodes').name(object.spec.nodeName).check('patch').allowed())",
        # HAMi's scheduler, placing a device that Moorage does not drive. The ledger ignores these there.
        f"(oldObject != null && {user}.startsWith('system:serviceaccount:') && !{WANTS_CARDS}"
        f" && variables.touched.all(k, k in {json.dumps(_OF_EVERY_VENDOR)})"
        " && authorizer.group('').resource('nodes').check('patch').allowed())",
        # A controller under another name: whoever may take the lease can lead. The fence checks that it does.
        f"(request.kind.kind == 'Binding' && '{EPOCH}' in variables.new"
        f" && authorizer.{lease}.check('update').allowed())",
    )
    by_another = Text(
        f"{user} != '{user_of(CONTROLLER)}' && {NOTES} != {_OLD_NOTES}"
        f" && !({user} in %s) && !('{REPAIR_GROUP}' in request.userInfo.groups)",
        "scheduling.trustedUsers",
    )
    refusal = (
        "' belongs to the scheduler: nobody else may set, change or remove it. Leave it out of manifests.'"
    )
    return policy(
        GUARD,
        (("CREATE", "pods"), ("UPDATE", "pods"), ("UPDATE", "pods/status"), *_BINDINGS),
        matchConditions=[{"name": "annotations-changed-by-another", "expression": by_another}],
        variables=[
            {"name": "new", "expression": NOTES},
            {"name": "old", "expression": _OLD_NOTES},
            {"name": "touched", "expression": f"({changed}).filter(k, {guarded})"},
        ],
        validations=[
            {
                "expression": " || ".join(allowed),
                "messageExpression": f"'the annotation ' + string(variables.touched[0]) + {refusal}",
                "reason": "Forbidden",
            }
        ],
    )


def _fence() -> list[Manifest]:
    """As installed it refuses every write with an epoch. The leader adds a condition that exempts its own.

    That condition is in no manifest, so an upgrade leaves it alone. The writes are those that take room or
    may reboot a node, and that no version can guard: Bindings, allocations of ResourceClaims, new slots and
    stage Jobs. Others may restore an object with the epoch that made it.
    """
    binding = f"'{EPOCH}' in {NOTES} || {NOTES}.exists(k, k.startsWith('{GROUP}/'))"
    other = f"'{EPOCH}' in {NOTES} && request.userInfo.username == '{user_of(CONTROLLER)}'"
    allocation = f"{FIELD_MANAGER}.startsWith('{FIELD_MANAGER_PREFIX}')"
    ours = (
        f"request.kind.kind == 'Binding' ? ({binding})"
        f" : request.kind.kind == '{RESOURCE_CLAIMS.name}' ? {allocation} : ({other})"
    )
    created = (*(f"{kind.plural}.{GROUP}" for kind in (CHANGES, RESERVATIONS)), "jobs.batch")
    return policy(
        FENCE,
        (*_BINDINGS, *(("CREATE", resource) for resource in created), _ALLOCATIONS),
        matchConditions=[{"name": "from-moorage", "expression": ours}],
        validations=[{"expression": "false", "message": "the write is not from Moorage's current leader"}],
    )
