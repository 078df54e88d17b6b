"""NodeRollout and DeploymentPolicy. Their fields are those of NodeWright's Skyhook and DeploymentPolicy."""

from enum import StrEnum
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from moorage.api.crd import Column, CustomKind, rule
from moorage.api.durations import Duration
from moorage.api.fields import PlainStatus, Quantity
from moorage.api.k8s.pods import Toleration
from moorage.api.meta import API, GROUP, Condition, Kind, Object, Wire

PAUSE = f"{GROUP}/pause"
DISABLE = f"{GROUP}/disable"
IGNORE = f"{GROUP}/ignore"
RESET_BATCHES = f"{GROUP}/reset-batches"
UNDO = f"{GROUP}/undo"
"""Names a revision. While the spec has it, a later version that is in its way is uninstalled."""
DEFAULT_COMPARTMENT = "__default__"

# Each becomes part of a label or an annotation's name, which may have 63 characters.
LONGEST_NAME = 53
PACKAGE_NAME = "^[a-z][-a-z0-9]{0,41}[a-z]$"
CONFIG_KEY = "^[.]?[-_a-zA-Z0-9][-._a-zA-Z0-9]{0,251}$"
# Semantic versions have no leading zeros, but NVIDIA's drivers do: 580.65.06.
_NUMBER = "[0-9]{1,9}"
SEMVER = f"^v?{_NUMBER}([.]{_NUMBER}([.]{_NUMBER}(-[0-9A-Za-z][-.0-9A-Za-z]*)?([+][-.0-9A-Za-z]+)?)?)?$"

Positive = Annotated[int, Meta(ge=1, le=1_000_000)]
Percent = Annotated[int, Meta(ge=1, le=100)]
Short = Annotated[str, Meta(max_length=63)]
Version = Annotated[str, Meta(max_length=63, pattern=SEMVER)]
Image = Annotated[str, Meta(max_length=255, pattern="^[A-Za-z0-9][-A-Za-z0-9._:/@]*$")]


class Status(StrEnum):
    COMPLETE = "complete"
    IN_PROGRESS = "in_progress"
    ERRORING = "erroring"
    BLOCKED = "blocked"
    WAITING = "waiting"
    PAUSED = "paused"
    DISABLED = "disabled"
    UNKNOWN = "unknown"


class InterruptType(StrEnum):
    """In rising order: of several that are due together, the last is run."""

    NOOP = "noop"
    SERVICE = "service"
    RESTART_ALL_SERVICES = "restartAllServices"
    REBOOT = "reboot"


class Expression(Wire):
    key: Annotated[str, Meta(min_length=1, max_length=317)]
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: Annotated[tuple[Short, ...], Meta(max_length=5000)] = ()


class Selection(Wire):
    """A label selector, with the checks that the API server makes on its own."""

    match_labels: dict[str, Short] = {}
    match_expressions: Annotated[
        tuple[
            Annotated[
                Expression,
                rule(
                    "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
                    "In and NotIn need values, and Exists and DoesNotExist take none",
                ),
            ],
            ...,
        ],
        Meta(max_length=32),
    ] = ()


class Interrupt(Wire):
    type: InterruptType
    services: Annotated[
        tuple[Annotated[str, Meta(max_length=255, pattern=r"^[A-Za-z0-9][-A-Za-z0-9:_.@\\]*$")], ...],
        Meta(max_length=64),
    ] = ()


class PackageResources(Wire):
    cpu_request: Quantity
    cpu_limit: Quantity
    memory_request: Quantity
    memory_limit: Quantity


class Uninstall(Wire):
    enabled: bool = False
    apply: bool = False


class PackageEnvVar(Wire):
    name: Annotated[str, Meta(min_length=1, max_length=255)]
    value: str = ""
    value_from: dict[str, Any] | None = None


class PackageSpec(Wire):
    version: Version
    image: Image
    name: Short = ""
    container_sha: Annotated[str, Meta(pattern="^sha256:[0-9a-f]{64}$")] | None = msgspec.field(
        name="containerSHA", default=None
    )
    agent_image_override: Image | None = None
    interrupt: Interrupt | None = None
    depends_on: Annotated[dict[str, Version], Meta(max_length=32)] = {}
    config_map: Annotated[
        dict[str, str],
        Meta(max_length=128),
        rule("self.all(k, !k.contains('/') && !k.startsWith('..'))", "each key is a file name"),
    ] = {}
    config_interrupts: Annotated[dict[str, Interrupt], Meta(max_length=128)] = {}
    env: Annotated[tuple[PackageEnvVar, ...], Meta(max_length=128)] = ()
    resources: PackageResources | None = None
    graceful_shutdown: Duration | None = None
    stage_timeout: Duration | None = None
    uninstall: Annotated[
        Uninstall,
        rule("!self.?apply.orValue(false) || self.?enabled.orValue(false)", "apply needs enabled: true"),
    ] = msgspec.field(default_factory=Uninstall)


class InterruptionBudget(Wire):
    percent: Annotated[int, Meta(ge=0, le=100)] | None = None
    count: Annotated[int, Meta(ge=0, le=1_000_000)] | None = None


class PolicyOptions(Wire):
    reset_batch_state_on_completion: bool | None = None


class DrainOptions(Wire):
    timeout: Duration | None = None
    delete_empty_dir_data: bool = True
    force: bool = True
    ignore_daemon_sets: bool = True


class MaintenanceWindow(Wire):
    start: Annotated[str, Meta(pattern="^([01][0-9]|2[0-3]):[0-5][0-9]$")]
    duration: Duration
    days: tuple[Literal["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"], ...] = ()
    time_zone: Short = "UTC"


class RolloutSpec(Wire):
    packages: Annotated[
        dict[str, PackageSpec],
        Meta(max_length=32),
        rule(
            f"self.all(n, n.matches('{PACKAGE_NAME}'))",
            "a package's name is 2 to 43 lower-case letters, digits and dashes, with a letter at each end",
            (
                "self.all(n, !has(self[n].dependsOn) || self[n].dependsOn.all(d, d in self"
                " && self[d].version == self[n].dependsOn[d]))",
                "dependsOn must give the name and the exact version of another package",
            ),
        ),
    ] = {}
    node_selectors: Selection = msgspec.field(default_factory=Selection)
    pod_non_interrupt_labels: Selection = msgspec.field(default_factory=Selection)
    interruption_budget: Annotated[
        InterruptionBudget | None,
        rule("!(has(self.percent) && has(self.count))", "give percent or count, not both"),
    ] = None
    deployment_policy: Annotated[str, Meta(max_length=253)] = ""
    deployment_policy_options: PolicyOptions = msgspec.field(default_factory=PolicyOptions)
    additional_tolerations: Annotated[tuple[Toleration, ...], Meta(max_length=64)] = ()
    drain: DrainOptions = msgspec.field(default_factory=DrainOptions)
    maintenance_windows: Annotated[tuple[MaintenanceWindow, ...], Meta(max_length=32)] = ()
    serial: bool = False
    runtime_required: bool = False
    auto_taint_new_nodes: bool = False
    priority: Positive = 200
    sequencing: Literal["node", "all"] = "node"


class BatchState(Wire):
    current_batch: int = 1
    batch_size: int = 0
    """Of the current batch, once a strategy has changed it."""
    consecutive_failures: int = 0
    completed_nodes: int = 0
    failed_nodes: int = 0
    should_stop: bool = False
    last_batch_size: int = 0
    last_batch_failed: bool = False


class CompartmentStatus(Wire, omit_defaults=False):
    matched: int = 0
    ceiling: int = 0
    in_progress: int = 0
    completed: int = 0
    progress_percent: int = 0
    batch: tuple[str, ...] = ()
    """The first nodes of the current batch."""
    batch_state: BatchState = msgspec.field(default_factory=BatchState)


class RolloutStatus(Wire):
    status: Status | None = None
    message: str = ""
    observed_generation: int = 0
    complete_nodes: str = ""
    nodes_in_progress: int = 0
    node_counts: dict[str, int] = {}
    package_list: str = ""
    listed_packages: Annotated[tuple[Short, ...], Meta(max_length=32)] = ()
    """The packages that some node still has."""
    compartment_statuses: dict[str, CompartmentStatus] = {}
    round: int = 0
    """Goes up whenever batches and node order start afresh."""
    last_reset: str = ""
    completed_revision: str = ""
    """Of the packages with which it was last complete."""
    previous_revision: str = ""
    """Of those before them."""
    conditions: tuple[Condition, ...] = ()


class NodeRollout(Object):
    spec: Annotated[
        RolloutSpec,
        rule(
            "self.?deploymentPolicy.orValue('') == '' || !has(self.interruptionBudget)"
            " || !(has(self.interruptionBudget.count) || has(self.interruptionBudget.percent))",
            "give interruptionBudget or deploymentPolicy, not both",
        ),
    ]
    status: RolloutStatus = msgspec.field(default_factory=RolloutStatus)


class Fixed(Wire):
    initial_batch: Positive = 1
    batch_threshold: Percent = 100
    failure_threshold: Positive | None = None
    safety_limit: Percent = 50


class Linear(Fixed):
    delta: Positive = 1


class Exponential(Fixed):
    growth_factor: Annotated[int, Meta(ge=2, le=1000)] = 2


class BatchStrategy(Wire):
    fixed: Fixed | None = None
    linear: Linear | None = None
    exponential: Exponential | None = None


class NodeBudget(Wire):
    percent: Percent | None = None
    count: Positive | None = None


class Pace(Wire):
    budget: Annotated[
        NodeBudget, rule("has(self.percent) != has(self.count)", "give one of percent and count")
    ]
    strategy: Annotated[
        BatchStrategy | None,
        rule(
            "[has(self.fixed), has(self.linear), has(self.exponential)].exists_one(given, given)",
            "give one of fixed, linear and exponential",
        ),
    ] = None


class CompartmentSpec(Pace, kw_only=True):
    name: Annotated[Short, rule(f"self != '{DEFAULT_COMPARTMENT}' && self != ''", "that name is reserved")]
    selector: Selection


class PolicySpec(Wire):
    default: Pace
    compartments: Annotated[
        tuple[CompartmentSpec, ...],
        Meta(max_length=32),
        rule(
            "self.all(a, self.exists_one(b, a.name == b.name))",
            "two compartments have the same name",
            ("self.all(a, self.exists_one(b, a.selector == b.selector))", "two have the same selector"),
        ),
    ] = ()
    reset_batch_state_on_completion: bool = True


class DeploymentPolicy(Object):
    spec: PolicySpec
    status: PlainStatus = msgspec.field(default_factory=PlainStatus)


ROLLOUTS = Kind(API, "NodeRollout", "noderollouts", NodeRollout)
POLICIES = Kind(API, "DeploymentPolicy", "deploymentpolicies", DeploymentPolicy)
ROLLOUT_DEFINITION = CustomKind(
    ROLLOUTS,
    (
        Column("Status", ".status.status"),
        Column("Priority", ".spec.priority", "integer"),
        Column("Complete", ".status.completeNodes"),
        Column("Packages", ".status.packageList"),
    ),
    rules=(
        (f"size(self.metadata.name) <= {LONGEST_NAME}", f"the name may have {LONGEST_NAME} characters"),
        (
            "!has(oldSelf.status) || !has(oldSelf.status.listedPackages) || !has(oldSelf.spec.packages)"
            " || oldSelf.status.listedPackages.all(n, !(n in oldSelf.spec.packages)"
            " || (has(self.spec.packages) && n in self.spec.packages)"
            " || !has(oldSelf.spec.packages[n].uninstall) || !has(oldSelf.spec.packages[n].uninstall.enabled)"
            " || !oldSelf.spec.packages[n].uninstall.enabled)",
            "a package with uninstall.enabled is still on nodes: set its uninstall.apply first",
        ),
    ),
)
POLICY_DEFINITION = CustomKind(
    POLICIES, (Column("Used by", '.status.conditions[?(@.type=="Ready")].message'),)
)
