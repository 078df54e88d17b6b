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
    """The label's key."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How the label is compared with the values."""
    values: Annotated[tuple[Short, ...], Meta(max_length=5000)] = ()
    """For In and NotIn."""


class Selection(Wire):
    """A label selector, with the checks that the API server makes on its own."""

    match_labels: dict[str, Short] = {}
    """Labels that must all be there."""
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
    """Requirements that must all be met."""


class Interrupt(Wire):
    type: InterruptType
    """What is restarted."""
    services: Annotated[
        tuple[Annotated[str, Meta(max_length=255, pattern=r"^[A-Za-z0-9][-A-Za-z0-9:_.@\\]*$")], ...],
        Meta(max_length=64),
    ] = ()
    """For the type service: the systemd units."""


class PackageResources(Wire):
    cpu_request: Quantity
    """The CPU that its pods request."""
    cpu_limit: Quantity
    """The most CPU that they may use."""
    memory_request: Quantity
    """The memory that its pods request."""
    memory_limit: Quantity
    """The most memory that they may use."""


class Uninstall(Wire):
    enabled: bool = False
    """It can be uninstalled, and is when the rollout is deleted."""
    apply: bool = False
    """Uninstall it now."""


class PackageEnvVar(Wire):
    name: Annotated[str, Meta(min_length=1, max_length=255)]
    """The variable's name."""
    value: str = ""
    """Its value."""
    value_from: dict[str, Any] | None = None
    """Where its value comes from, as in a container."""


class PackageSpec(Wire):
    version: Version
    """A semantic version, which is also the image's tag."""
    image: Image
    """The package's image."""
    name: Short = ""
    """Kept for NodeWright's manifests. The package's key is its name."""
    container_sha: Annotated[str, Meta(pattern="^sha256:[0-9a-f]{64}$")] | None = msgspec.field(
        name="containerSHA", default=None
    )
    """The image's digest, which is pulled in place of the tag."""
    agent_image_override: Image | None = None
    """Another image to run its stages with."""
    interrupt: Interrupt | None = None
    """What is restarted after an install, an upgrade or an uninstall."""
    depends_on: Annotated[dict[str, Version], Meta(max_length=32)] = {}
    """The packages that go first, with their exact versions."""
    config_map: Annotated[
        dict[str, str],
        Meta(max_length=128),
        rule("self.all(k, !k.contains('/') && !k.startsWith('..'))", "each key is a file name"),
    ] = {}
    """Files for its steps, by name."""
    config_interrupts: Annotated[dict[str, Interrupt], Meta(max_length=128)] = {}
    """What is restarted after a change to those files, by name or glob."""
    env: Annotated[tuple[PackageEnvVar, ...], Meta(max_length=128)] = ()
    """The environment of its steps."""
    resources: PackageResources | None = None
    """For its pods. Default: the namespace's LimitRange."""
    graceful_shutdown: Duration | None = None
    """How long its pods have to end, once they are told to."""
    stage_timeout: Duration | None = None
    """How long one attempt at a stage may take. 0 is no limit."""
    uninstall: Annotated[
        Uninstall,
        rule("!self.?apply.orValue(false) || self.?enabled.orValue(false)", "apply needs enabled: true"),
    ] = msgspec.field(default_factory=Uninstall)
    """Whether and when it is uninstalled."""


class InterruptionBudget(Wire):
    percent: Annotated[int, Meta(ge=0, le=100)] | None = None
    """The percentage of its nodes."""
    count: Annotated[int, Meta(ge=0, le=1_000_000)] | None = None
    """The number of nodes."""


class PolicyOptions(Wire):
    reset_batch_state_on_completion: bool | None = None
    """Start at batch 1 after completion or a new version. Default: the policy's."""


class DrainOptions(Wire):
    timeout: Duration | None = None
    """How long a drain may take. Default: no limit."""
    delete_empty_dir_data: bool = True
    """Evict pods that have an emptyDir."""
    force: bool = True
    """Evict pods that nothing makes again."""
    ignore_daemon_sets: bool = True
    """Go on although the node has pods of DaemonSets."""


class MaintenanceWindow(Wire):
    start: Annotated[str, Meta(pattern="^([01][0-9]|2[0-3]):[0-5][0-9]$")]
    """The time of day at which it opens, such as 23:00."""
    duration: Duration
    """How long it stays open."""
    days: tuple[Literal["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"], ...] = ()
    """The days on which it opens. Default: all."""
    time_zone: Short = "UTC"
    """Such as Europe/Berlin."""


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
    """What to install, by name."""
    node_selectors: Selection = msgspec.field(default_factory=Selection)
    """The nodes to work on. Default: all."""
    pod_non_interrupt_labels: Selection = msgspec.field(default_factory=Selection)
    """A drain waits for these pods to end before it evicts any."""
    interruption_budget: Annotated[
        InterruptionBudget | None,
        rule("!(has(self.percent) && has(self.count))", "give percent or count, not both"),
    ] = None
    """How many nodes are worked on at a time. Default: all."""
    deployment_policy: Annotated[str, Meta(max_length=253)] = ""
    """A DeploymentPolicy's name, in place of the budget."""
    deployment_policy_options: PolicyOptions = msgspec.field(default_factory=PolicyOptions)
    """What it does differently from that policy."""
    additional_tolerations: Annotated[tuple[Toleration, ...], Meta(max_length=64)] = ()
    """For its pods. A node with a taint that is not tolerated is blocked."""
    drain: DrainOptions = msgspec.field(default_factory=DrainOptions)
    """How a node is drained before an interrupt."""
    maintenance_windows: Annotated[tuple[MaintenanceWindow, ...], Meta(max_length=32)] = ()
    """When a node's turn may begin. Default: always."""
    serial: bool = False
    """Run one package at a time on a node."""
    runtime_required: bool = False
    """A node keeps the runtime-required taint until this rollout is complete on it."""
    auto_taint_new_nodes: bool = False
    """Put that taint on nodes that join."""
    priority: Positive = 200
    """Lower goes first."""
    sequencing: Literal["node", "all"] = "node"
    """Whether later rollouts wait for this one on each node, or on all its nodes."""


class BatchState(Wire):
    current_batch: int = 1
    """The number of the batch under way."""
    batch_size: int = 0
    """Of the current batch, once a strategy has changed it."""
    consecutive_failures: int = 0
    """How many batches in a row have failed."""
    completed_nodes: int = 0
    """The nodes that have succeeded so far."""
    failed_nodes: int = 0
    """The nodes that have failed so far."""
    should_stop: bool = False
    """Whether failures have stopped the batches."""
    last_batch_size: int = 0
    """How many nodes the last batch had."""
    last_batch_failed: bool = False
    """Whether the last batch failed."""


class CompartmentStatus(Wire, omit_defaults=False):
    matched: int = 0
    """How many nodes it has."""
    ceiling: int = 0
    """The most that may be worked on at a time."""
    in_progress: int = 0
    """How many are being worked on."""
    completed: int = 0
    """How many are complete."""
    progress_percent: int = 0
    """The same, as a percentage."""
    batch: tuple[str, ...] = ()
    """The first nodes of the current batch."""
    batch_state: BatchState = msgspec.field(default_factory=BatchState)
    """How its batches have gone."""


class RolloutStatus(Wire):
    status: Status | None = None
    """How far it has got."""
    message: str = ""
    """What it waits for, or what has failed."""
    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    complete_nodes: str = ""
    """Complete nodes and all nodes, such as 3/8."""
    nodes_in_progress: int = 0
    """How many nodes are being worked on."""
    node_counts: dict[str, int] = {}
    """How many nodes have each status."""
    package_list: str = ""
    """Its packages, with their versions."""
    listed_packages: Annotated[tuple[Short, ...], Meta(max_length=32)] = ()
    """The packages that some node still has."""
    compartment_statuses: dict[str, CompartmentStatus] = {}
    """The progress of each compartment, by name."""
    round: int = 0
    """Goes up whenever batches and node order start afresh."""
    last_reset: str = ""
    """The last request to start afresh that was carried out."""
    completed_revision: str = ""
    """Of the packages with which it was last complete."""
    previous_revision: str = ""
    """Of those before them."""
    conditions: tuple[Condition, ...] = ()
    """The latest observations of its state."""


class NodeRollout(Object):
    """Packages, config and reboots to roll across nodes, in batches."""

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
    """The size of the first batch."""
    batch_threshold: Percent = 100
    """A batch fails if under this percentage of it succeeds."""
    failure_threshold: Positive | None = None
    """Stop after this many failed batches in a row. Default: never."""
    safety_limit: Percent = 50
    """Past this percentage of the nodes, failures neither stop nor shrink the batches."""


class Linear(Fixed):
    delta: Positive = 1
    """The nodes that are added after a batch, or taken off after a failed one."""


class Exponential(Fixed):
    growth_factor: Annotated[int, Meta(ge=2, le=1000)] = 2
    """What the size is multiplied by after a batch, or divided by after a failed one."""


class BatchStrategy(Wire):
    fixed: Fixed | None = None
    """All batches have one size."""
    linear: Linear | None = None
    """Batches grow by a number of nodes."""
    exponential: Exponential | None = None
    """Batches grow by a factor."""


class NodeBudget(Wire):
    percent: Percent | None = None
    """The percentage of the compartment's nodes."""
    count: Positive | None = None
    """The number of nodes."""


class Pace(Wire):
    budget: Annotated[
        NodeBudget, rule("has(self.percent) != has(self.count)", "give one of percent and count")
    ]
    """The most nodes that are worked on at a time."""
    strategy: Annotated[
        BatchStrategy | None,
        rule(
            "[has(self.fixed), has(self.linear), has(self.exponential)].exists_one(given, given)",
            "give one of fixed, linear and exponential",
        ),
    ] = None
    """How batches grow. Default: each is the whole budget."""


class CompartmentSpec(Pace, kw_only=True):
    name: Annotated[Short, rule(f"self != '{DEFAULT_COMPARTMENT}' && self != ''", "that name is reserved")]
    """Its name in the rollout's status."""
    selector: Selection
    """Its nodes."""


class PolicySpec(Wire):
    default: Pace
    """The pace for nodes that are in no compartment."""
    compartments: Annotated[
        tuple[CompartmentSpec, ...],
        Meta(max_length=32),
        rule(
            "self.all(a, self.exists_one(b, a.name == b.name))",
            "two compartments have the same name",
            ("self.all(a, self.exists_one(b, a.selector == b.selector))", "two have the same selector"),
        ),
    ] = ()
    """Groups of nodes that each advance at a pace of their own."""
    reset_batch_state_on_completion: bool = True
    """Start at batch 1 after completion or a new version."""


class DeploymentPolicy(Object):
    """The pace at which NodeRollouts go through groups of nodes."""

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
