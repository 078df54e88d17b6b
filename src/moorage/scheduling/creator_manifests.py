"""While history is on: what the webhook is called for besides pods, and the policy that checks its word.

The webhook fails open and can be skipped, so the policy is what makes `api.v1alpha1.creators` trustworthy.
It says in CEL what `decisions.creators` does.
"""

from moorage.api.crd import Manifest
from moorage.api.v1alpha1.creators import BUILT_IN_OWNERS, FOR_OWNER, POLICY, PREFIX
from moorage.runtime.manifest_builders import policy
from moorage.runtime.template import Setting

_KEY = f"('{PREFIX}' + request.kind.kind.lowerAscii())"
_NEW = f"object.metadata.?annotations.orValue({{}})[?{_KEY}].orValue('')"
_OLD = f"(oldObject == null ? '' : oldObject.metadata.?annotations.orValue({{}})[?{_KEY}].orValue(''))"
_IS_BUILT_IN = f"request.kind.group in {list(BUILT_IN_OWNERS)}"


def _pod_spec(item: str) -> str:
    return f"(request.kind.kind == 'CronJob' ? {item}.spec.jobTemplate : {item}).spec.template.spec"


_RUNS_OTHER_CONTAINERS = (
    f"(oldObject != null && {_IS_BUILT_IN}"
    f" && {_pod_spec('object')}.containers != {_pod_spec('oldObject')}.containers)"
)


def owner_rules(*, with_status: bool = False) -> list[Manifest]:
    """The kinds that make pods: Kubernetes' own, and those of the operators in the settings."""
    rule = {"apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "scope": "Namespaced"}
    suffixes = ("", "/status") if with_status else ("",)
    built_in = [
        rule | {"apiGroups": [group], "resources": [name + suffix for name in names for suffix in suffixes]}
        for group, names in BUILT_IN_OWNERS.items()
    ]
    operators = {"apiGroups": Setting("history.ownerGroups"), "resources": Setting("history.ownerResources")}
    return [*built_in, rule | operators]


def owner_needs_the_webhook() -> str:
    """Scaling, an unchanged apply and a workload with no device are not sent to it."""
    spec = _pod_spec("object")
    wants_devices = (
        f"has({spec}.resourceClaims) || ({spec}.?containers.orValue([]) + {spec}.?initContainers.orValue([]))"
        ".exists(c, c.?resources.?limits.orValue({}).exists(r, r.contains('/')))"
    )
    is_recorded = f"!({_IS_BUILT_IN}) || {_OLD} != '' || {wants_devices}"
    is_recorded += f" || {spec}.?schedulerName.orValue('') in %s"
    return f"{_NEW} != {_OLD} || ((oldObject == null || {_RUNS_OTHER_CONTAINERS}) && ({is_recorded}))"


def creator_policy() -> list[Manifest]:
    controllers = "object.metadata.?ownerReferences.orValue([]).filter(o, o.?controller.orValue(false))"
    own = "request.userInfo.username"
    own += f" + (size(variables.controllers) == 0 ? '' : '{FOR_OWNER}' + variables.controllers[0].uid)"
    allowed = (
        "variables.new == variables.old && !variables.renewed",
        f"(oldObject == null || variables.renewed) && variables.new == {own}",
        # `kubectl replace` drops it, and must work while the webhook is down.
        "variables.new == '' && request.kind.kind != 'Pod'",
    )
    refusal = (
        "' says whose work this is, and only the webhook may write it. Leave it out of manifests."
        " To change the containers while the webhook is down or skipped, remove it.'"
    )
    definition, binding = policy(
        POLICY,
        (("CREATE", "pods"), ("UPDATE", "pods"), ("UPDATE", "pods/status")),
        matchConditions=[{"name": "names-a-user", "expression": f"{_NEW} != '' || {_OLD} != ''"}],
        variables=[
            {"name": "new", "expression": _NEW},
            {"name": "old", "expression": _OLD},
            {"name": "renewed", "expression": _RUNS_OTHER_CONTAINERS},
            {"name": "controllers", "expression": controllers},
        ],
        validations=[
            {
                "expression": " || ".join(f"({one})" for one in allowed),
                "messageExpression": f"'the annotation ' + {_KEY} + {refusal}",
                "reason": "Forbidden",
            }
        ],
    )
    definition["spec"]["matchConstraints"]["resourceRules"] += owner_rules(with_status=True)
    return [definition, binding]
