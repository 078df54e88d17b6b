"""The agent's settings and its part of the install. It has no work in the controller."""

from collections.abc import Sequence

from moorage.agent.settings import AgentSettings
from moorage.api import hami
from moorage.api.crd import Manifest
from moorage.api.v1alpha1 import handover
from moorage.api.v1alpha1.faults import AGENT_REPORT
from moorage.runtime.component import Component, Rule
from moorage.runtime.manifest_builders import (
    account,
    from_field,
    manifest,
    policy,
    service,
    user_of,
    workload,
)
from moorage.runtime.template import Prefixed, Setting, Template, When, if_set

ACCOUNT = "moorage-agent"
NODE_LABEL = "moorage.dev/agent"
OPERATOR_CLIENT_LABEL = "nvidia.com/gpu.deploy.client"

_HOST_ROOT = "/host"
_WRITTEN_FOLDERS = {
    "plugins": "agent.pluginDir",
    "library": "agent.libPath",
    "lock": "agent.lockDir",
    "cdi": "agent.cdiDir",
}
_PORTS = {"http": 9394}
_RULES = (
    Rule("", ("pods",), ("list", "watch")),
    Rule("", ("nodes",), ("get",)),
    # A write to the status may change annotations too, and unlike one to the node it cannot change the spec.
    Rule("", ("nodes/status",), ("patch",)),
)


class AgentComponent(Component):
    name = "agent"
    section = AgentSettings

    @classmethod
    def manifests(cls) -> Sequence[Template]:
        return [
            *account(ACCOUNT, _RULES),
            *_own_node_only(),
            manifest("apps/v1", "DaemonSet", ACCOUNT, spec=_daemon_set()),
            *service(ACCOUNT, _PORTS),
        ]


def _own_node_only() -> list[Manifest]:
    """RBAC cannot say this, and without it one node could register cards for all."""
    own = "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])"
    new, old = (f"{name}.metadata.?annotations.orValue({{}})" for name in ("object", "oldObject"))
    written = f"k in ['{hami.REGISTRATION}', '{hami.LINK_SCORES}', '{AGENT_REPORT}']"
    return policy(
        ACCOUNT,
        [("UPDATE", "nodes/status")],
        matchConditions=[
            {"name": "by-an-agent", "expression": f"request.userInfo.username == '{user_of(ACCOUNT)}'"}
        ],
        validations=[
            {
                "expression": f"object.metadata.name in {own}",
                "message": "an agent may change only its own node",
            },
            {
                "expression": f"object.metadata.?labels == oldObject.metadata.?labels"
                f" && {new}.all(k, {written} || {new}[?k] == {old}[?k])"
                f" && {old}.all(k, {written} || k == '{hami.LOCK}' || k in {new})",
                "message": "an agent may change no label, and no annotation but its registration, its signals"
                " and the node lock, which it may only remove",
            },
        ],
    )


def _daemon_set() -> Manifest:
    def variable(name: str, value: str) -> Manifest:
        return {"name": name, "value": value}

    env = [
        from_field("NODE_NAME", "spec.nodeName"),
        variable(handover.DEVICES, "all"),
        variable("NVIDIA_DRIVER_CAPABILITIES", "utility"),
        When("agent.mig", variable("NVIDIA_MIG_MONITOR_DEVICES", "all")),
    ]
    # Containers of any user write their usage into folders that the agent reads and removes.
    capabilities = {"drop": ["ALL"], "add": ["DAC_OVERRIDE", When("agent.mig", "SYS_ADMIN")]}
    return workload(
        ACCOUNT,
        ["agent", f"--host-root={_HOST_ROOT}"],
        {"http": Setting("agent.port")},
        security={
            "runAsUser": 0,
            "capabilities": capabilities,
            "privileged": if_set("agent.privileged"),
            # Kubernetes lets neither of these go with a ban on escalation.
            "allowPrivilegeEscalation": When("!agent.mig !agent.privileged", False),
        },
        volumes=_volumes(),
        container={"env": env, "resources": Setting("agent.resources")},
        pod={
            "nodeSelector": {NODE_LABEL: "true", OPERATOR_CLIENT_LABEL: When("agent.gpuOperator", "true")},
            "affinity": _unless_paused_by_the_operator(),
            "tolerations": [{"operator": "Exists"}],
            "priorityClassName": if_set("agent.priorityClassName"),
            "runtimeClassName": if_set("agent.runtimeClassName"),
        },
    )


def _volumes() -> list[tuple[Manifest, Manifest]]:
    """The node's files, to find the driver and the runtime in, and over them the folders that it writes."""
    # Without propagation, the agent's copy of the Operator's driver mount would keep that mount busy.
    root = {"mountPath": _HOST_ROOT, "readOnly": True, "mountPropagation": "HostToContainer"}
    volumes: list[tuple[Manifest, Manifest]] = [(root, {"name": "host", "hostPath": {"path": "/"}})]
    for name, setting in _WRITTEN_FOLDERS.items():
        source = {"name": name, "hostPath": {"path": Setting(setting), "type": "DirectoryOrCreate"}}
        volumes.append(({"mountPath": Prefixed(_HOST_ROOT, setting)}, source))
    return volumes


def _unless_paused_by_the_operator() -> Manifest:
    """The GPU Operator changes this label to clear a node of NVML's users, for a new driver or MIG layout."""
    tests = ({"operator": "DoesNotExist"}, {"operator": "In", "values": ["true"]})
    terms = [{"matchExpressions": [{"key": OPERATOR_CLIENT_LABEL, **test}]} for test in tests]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}


COMPONENT = AgentComponent
