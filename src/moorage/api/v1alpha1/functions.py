"""The Function and FunctionVersion kinds. `lasting_ids` says what their ids on the wire are."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from moorage.api.crd import Column, CustomKind, rule
from moorage.api.durations import Duration
from moorage.api.meta import API, Condition, Kind, Object, Wire
from moorage.api.v1alpha1.language_models import Llm
from moorage.api.v1alpha1.lasting_ids import noted_id

NO_FUNCTION = "NoFunction"
LLM_CONCURRENCY = 32
LONGEST_WINDOW_SECONDS = 3600

_WINDOW = "[1-9][0-9]{0,8}-[SMHD]"
Rate = Annotated[str, Meta(max_length=64, pattern=f"^{_WINDOW}(,{_WINDOW}){{0,3}}$")]
Port = Annotated[int, Meta(ge=1, le=65535)]
UrlPath = Annotated[str, Meta(max_length=1024, pattern="^/[!-~]*$")]
Name = Annotated[str, Meta(max_length=253, pattern="^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]
DisplayName = Annotated[str, Meta(max_length=128, pattern="^[A-Za-z0-9][-A-Za-z0-9_]*$")]
Text = Annotated[str, Meta(max_length=32768)]
Words = Annotated[tuple[Text, ...], Meta(max_length=256)]
Tags = Annotated[
    tuple[Annotated[str, Meta(max_length=128, pattern="^[-A-Za-z0-9_:=]+$")], ...], Meta(max_length=64)
]
Count = Annotated[int, Meta(ge=0, le=1000)]
Concurrency = Annotated[int, Meta(ge=1, le=16384)]
InstanceType = Annotated[
    str, Meta(max_length=128, pattern=r"^([-A-Za-z0-9]+\.)?GPU\.[-A-Za-z0-9_]+_[1-9][0-9]?x$")
]
Model = Annotated[str, Meta(max_length=63, pattern="^[A-Za-z0-9][-A-Za-z0-9_. ]*$")]


class Phase(StrEnum):
    INACTIVE = "INACTIVE"
    DEPLOYING = "DEPLOYING"
    ACTIVE = "ACTIVE"
    DEGRADING = "DEGRADING"
    DEGRADED = "DEGRADED"
    ERROR = "ERROR"


class Inference(Wire):
    port: Port = 8000
    """The container's port that takes calls."""
    path: UrlPath = "/"
    """Where the polling form sends calls."""


class Health(Wire):
    path: UrlPath
    """The path that answers when the container is ready."""
    port: Port | None = None
    """Default: the inference port."""
    timeout: Duration = "10s"
    """How long one check may take."""
    expected_status: Annotated[int, Meta(ge=200, le=399, description="Default: any of these.")] | None = None
    grpc: Annotated[bool, Meta(description="Ask gRPC's health service, and not the path.")] = False


class Variable(Wire):
    name: Annotated[
        str,
        Meta(max_length=253, pattern="^[A-Za-z_][-A-Za-z0-9_.]*$"),
        rule("!self.startsWith('NVCF_') && !self.startsWith('NVCT_')", "NVCF_ and NVCT_ are reserved"),
    ]
    """The variable's name."""
    value: Text = ""
    """Taken as it is: $(NAME) is not expanded."""


class Chart(Wire):
    url: Annotated[str, Meta(max_length=1024, pattern="^(https?|oci)://[!-~]+$")]
    """Where the Helm chart is."""
    service_name: Name
    """The chart's Service that takes the calls."""
    values: dict[str, Any] = {}
    """Helm values."""


class Burst(Wire):
    pool: Name
    """The NodePool to rent from."""
    public_endpoint: Annotated[
        bool,
        Meta(description="A cloud instance can be called by anyone who learns its address."),
        rule("self", "a function bursts only with publicEndpoint: true"),
    ]


class PodMetadata(Wire):
    labels: Annotated[dict[str, str], Meta(max_length=64)] = {}
    """Added to the pod's labels."""
    annotations: Annotated[dict[str, str], Meta(max_length=64)] = {}
    """Added to the pod's annotations."""


class PodTemplate(Wire):
    """Merged into the pod as a strategic merge patch. The container is called main."""

    metadata: PodMetadata = msgspec.field(default_factory=PodMetadata)
    """The pod's labels and annotations."""
    spec: dict[str, Any] = {}
    """Any part of a pod's spec, such as volumes, tolerations or sidecars."""


ArtifactName = Annotated[str, Meta(max_length=128, pattern="^[A-Za-z0-9][-A-Za-z0-9_.]*$")]
ArtifactUri = Annotated[str, Meta(max_length=2048, pattern="^(hf|https)://[!-~]+$")]


class Artifact(Wire):
    name: ArtifactName
    """The name of its folder in the container."""
    uri: Annotated[ArtifactUri, Meta(description="hf://OWNER/REPOSITORY[/PATH], or the URL of one file.")]
    version: Annotated[
        str, Meta(max_length=128, description="A revision on Hugging Face. Another one is downloaded anew.")
    ] = ""
    sha256: Annotated[str, Meta(pattern="^[0-9a-f]{64}$", max_length=64)] | None = None
    """What the file's SHA-256 must be."""


class Downloads(Wire):
    models: Annotated[tuple[Artifact, ...], Meta(max_length=32, description="At /config/models/NAME.")] = ()
    resources: Annotated[
        tuple[Artifact, ...], Meta(max_length=32, description="At /config/resources/NAME.")
    ] = ()
    secret_name: Annotated[Name, Meta(description="The download's env, such as HF_TOKEN.")] | None = None
    claim_name: Annotated[Name, Meta(description="A PersistentVolumeClaim to cache them in.")] | None = None


class FunctionWorkload(Wire):
    """What runs. The API server judges its pod as it would any other of the namespace."""

    image: Annotated[str, Meta(max_length=1024, pattern="^[!-~]+$")] | None = None
    """The container's image."""
    command: Words = ()
    """Replaces the image's entrypoint."""
    args: Words = ()
    """The container's arguments."""
    env: Annotated[tuple[Variable, ...], Meta(max_length=256)] = ()
    """The container's environment."""
    resources: Annotated[dict[str, int | str], Meta(max_length=32)] = {}
    """The container's limits, such as nvidia.com/gpu, or nvidia.com/gpumem in MiB."""
    run_as_user: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    """The user id that the container runs as."""
    secret_name: Annotated[Name, Meta(description="A Secret to mount at /var/secrets.")] | None = None
    pod_template: PodTemplate | None = msgspec.field(name="template", default=None)
    downloads: Downloads | None = None
    """Models and other files to fetch before the container starts."""


class Template(FunctionWorkload):
    inference: Inference = msgspec.field(default_factory=Inference)
    """Where calls go."""
    health: Annotated[Health, Meta(description="Default: the inference port accepts.")] | None = None
    chart: Chart | None = None
    """A Helm chart to run, in place of an image."""
    burst: Burst | None = None
    """Lets instances run in a cloud when the fleet has no room."""

    @property
    def checked(self) -> bool:
        """Whether the controller must see `health` pass before an instance takes calls.

        A cloud has no kubelet, a chart has probes of its own, and a probe cannot ask for one status.
        """
        if self.health is None or self.health.grpc:
            return False
        return bool(self.burst or self.chart or self.health.expected_status)


class RateLimit(Wire):
    rate_limit: Rate | None = None
    """For the team, such as 5-S,200-M."""
    per_user_rate: Rate | None = None
    """For each key."""
    per_nca_id_rate: Annotated[dict[str, Rate], Meta(max_length=32)] = {}
    """By account, in place of rateLimit."""
    exempted_nca_ids: Annotated[tuple[str, ...], Meta(max_length=32)] = ()
    """Accounts that have no limit."""
    sync_check: bool = False
    """Kept for NVCF's clients. It has no effect."""


class Scale(Wire):
    min: Count = 0
    """The fewest instances. With 0 it stops while it is idle."""
    max: Annotated[int, Meta(ge=1, le=1000)] = 1
    """The most instances."""
    concurrency: Concurrency = 1
    """Calls on each instance at once."""
    idle_timeout: Duration = "5m"
    """How long it has no call before it goes to zero."""
    scale_down_delay: Duration = "30s"
    """How long an instance is spare before it is removed."""
    gpu: Annotated[Model, Meta(description="The model of card, such as H100. Default: any.")] | None = None
    instance_type: InstanceType | None = None
    """NVCF's instance type, such as GPU.H100_2x. It gives the number of cards."""
    values: Annotated[dict[str, Any], Meta(description="Helm values, over the chart's.")] = {}
    window_seconds: (
        Annotated[
            int,
            Meta(
                ge=1, le=LONGEST_WINDOW_SECONDS, description="How long a call waits for its reply to begin."
            ),
        ]
        | None
    ) = None


class DeclaredScale(Scale):
    # Zero stands for none given, and keeps the API server from filling in a default.
    concurrency: Annotated[Concurrency, Meta(description=f"Default: 1, or {LLM_CONCURRENCY} with llm.")] = 0


_BOUNDED = rule("!has(self.min) || self.min <= self.max", "min may not exceed max")
BoundedScale = Annotated[Scale, _BOUNDED]
_TEMPLATE_RULES = (
    (
        "!has(self.chart) || !(has(self.image) || has(self.command) || has(self.args) || has(self.env)"
        " || has(self.resources) || has(self.runAsUser) || has(self.secretName))",
        "chart excludes image, command, args, env, resources, runAsUser and secretName",
    ),
    (
        "!has(self.burst) || !(has(self.chart) || has(self.secretName))",
        "a function that bursts can have no secrets and no chart",
    ),
    (
        "!has(self.burst) || (has(self.health) && !has(self.health.port))",
        "a function that bursts needs health.path and no health.port: a cloud cannot tell when it is ready",
    ),
    (
        "!has(self.chart) || !(has(self.template) || has(self.downloads))",
        "chart excludes template and downloads",
    ),
    ("!has(self.burst) || !has(self.downloads)", "a function that bursts can have no downloads"),
    (
        "!has(self.health) || !has(self.health.grpc) || !self.health.grpc"
        " || !(has(self.burst) || has(self.chart) || has(self.health.expectedStatus))",
        "health.grpc excludes burst, chart and expectedStatus",
    ),
)


class TrafficShare(Wire):
    version: Annotated[Name, Meta(description="A FunctionVersion's name or id, or latest.")]
    weight: Annotated[int, Meta(ge=0, le=1_000_000)]
    """Its part of the calls, against the other weights."""


class UpdateStrategy(StrEnum):
    SURGE = "Surge"
    RECREATE = "Recreate"


class UpdatePolicy(Wire):
    strategy: Annotated[
        UpdateStrategy, Meta(description="Recreate stops the old version first, so it needs no spare card.")
    ] = UpdateStrategy.SURGE
    deadline: Annotated[Duration, Meta(description="For a placed instance to become ready.")] = "30m"


class FunctionSpec(Template):
    """With neither image nor chart, it only groups the versions that are made for it."""

    scale: Annotated[DeclaredScale, _BOUNDED] = msgspec.field(default_factory=DeclaredScale)
    """How many instances run, and on which cards."""
    rate_limit: RateLimit | None = None
    """How many calls it takes in a period."""
    traffic: Annotated[tuple[TrafficShare, ...], Meta(max_length=32)] = ()
    """How versions share the calls that name none. Default: equally."""
    llm: Llm | None = None
    """The language models that it serves."""
    update: UpdatePolicy = msgspec.field(default_factory=UpdatePolicy)
    """How a new version replaces the last."""

    @property
    def full_scale(self) -> Scale:
        scale = Scale(**msgspec.structs.asdict(self.scale))
        scale.concurrency = scale.concurrency or default_concurrency(self.llm)
        return scale

    @property
    def template(self) -> Template | None:
        declared = Template(**{name: getattr(self, name) for name in Template.__struct_fields__})
        return declared if self.image or self.chart else None


def default_concurrency(llm: Llm | None) -> int:
    """An engine is fast only when it has a batch of calls."""
    return LLM_CONCURRENCY if llm else 1


class FunctionStatus(Wire):
    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    conditions: tuple[Condition, ...] = ()
    """The latest observations of its state."""
    function_id: str = ""
    """Its id in the gateway's routes."""
    latest_version: str = ""
    """The FunctionVersion that was made from this spec."""
    phase: Phase | None = None
    """Whether it takes calls."""
    ready_instances: int = 0
    """How many instances are ready."""
    traffic: Annotated[
        tuple[TrafficShare, ...],
        Meta(description="The last good split, used while the spec names an unknown version."),
    ] = ()


class Function(Object):
    """A container that serves calls through the gateway, with as many instances as the calls need."""

    spec: Annotated[FunctionSpec, rule(*_TEMPLATE_RULES[0], *_TEMPLATE_RULES[1:])] = msgspec.field(
        default_factory=FunctionSpec
    )
    status: FunctionStatus = msgspec.field(default_factory=FunctionStatus)

    @property
    def id(self) -> str:
        """The status keeps it through a `kubectl replace`, which drops the annotation."""
        return noted_id(self) or self.status.function_id or self.metadata.uid


class Stage(StrEnum):
    """Where a version stands in an update. One that has taken over has no stage."""

    TRIAL = "Trial"
    """It starts an instance, while another version takes the calls."""
    PROBATION = "Probation"
    """It takes the calls before it has run, and the versions before it are kept in case it fails."""
    STANDBY = "Standby"
    """It is stopped, and comes back if the newer ones fail."""
    FAILED = "Failed"


class Deployment(Wire):
    id: str
    """Its id in the gateway's routes."""
    scales: Annotated[tuple[BoundedScale, ...], Meta(min_length=1, max_length=8)]
    """The bounds, for each kind of instance."""
    created_at: datetime
    """When the version was deployed."""
    updated_at: datetime
    """When the deployment last changed."""
    ending: Annotated[bool, Meta(description="It takes no new call, and goes when its calls end.")] = False
    stage: Annotated[Stage, Meta(description="Its part in an update that has not ended.")] | None = None

    @property
    def closing(self) -> bool:
        """Whether it takes no new call."""
        return self.ending or self.stage in (Stage.STANDBY, Stage.FAILED)

    @property
    def minimum(self) -> int:
        return max(sum(scale.min for scale in self.scales), int(self.stage is Stage.TRIAL))


class Killed(Wire):
    at: datetime
    """When it was killed."""
    reason: Annotated[str, Meta(max_length=1024)] = ""
    """What was given as the reason."""


_FIXED = ("self == oldSelf", "a version cannot be changed; make a new one")


class VersionSpec(Wire):
    function_id: Annotated[str, Meta(max_length=36), rule(*_FIXED)]
    """The id of its Function."""
    name: Annotated[str, Meta(max_length=253, pattern="^[A-Za-z0-9][-A-Za-z0-9_.]*$"), rule(*_FIXED)]
    """The name of its function."""
    template: Annotated[
        Template,
        rule(*_FIXED, ("has(self.image) || has(self.chart)", "give an image or a chart"), *_TEMPLATE_RULES),
    ]
    """What it runs."""
    description: Annotated[str, Meta(max_length=256)] = ""
    """For people."""
    function_type: str = "DEFAULT"
    """NVCF's type of function: DEFAULT or LLM."""
    api_body_format: str = "CUSTOM"
    """Kept for NVCF's clients."""
    tags: Tags = ()
    """Free words, kept for NVCF's clients."""
    rate_limit: RateLimit | None = None
    """How many calls it takes in a period."""
    secret_names: tuple[str, ...] = ()
    """The names of the secrets that it was given through the gateway."""
    deployment: Deployment | None = None
    """Present while it is deployed."""
    killed: Killed | None = None
    """Present from a kill until it is deployed again. It takes no calls meanwhile."""
    llm: Llm | None = None
    """The language models that it serves."""


class InstanceFailure(Wire):
    at: datetime
    """When it failed."""
    request_id: str
    """The InstanceRequest that failed."""
    message: str
    """Why it failed."""
    in_a_row: int = 1
    """How many instances have failed one after another."""


class VersionStatus(Wire):
    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    conditions: tuple[Condition, ...] = ()
    """The latest observations of its state."""
    phase: Phase | None = None
    """Whether it takes calls."""
    deployment_id: str = ""
    """The deployment that this status is about."""
    instances: int = 0
    """How many instances it has."""
    ready_instances: int = 0
    """How many of them are ready."""
    failure: InstanceFailure | None = None
    """The last failure of an instance."""
    version_id: str = ""
    """Its id in the gateway's routes."""
    has_run: Annotated[bool, Meta(description="An instance of it has been ready.")] = False
    cached_on: Annotated[tuple[str, ...], Meta(description="The last nodes that made its downloads.")] = ()


class FunctionVersion(Object):
    """One version of a Function: what it runs, which never changes, and whether it is deployed."""

    spec: VersionSpec
    status: VersionStatus = msgspec.field(default_factory=VersionStatus)

    @property
    def id(self) -> str:
        return noted_id(self) or self.status.version_id or self.metadata.uid

    @property
    def deployment(self) -> Deployment | None:
        """The deployment that is in force: a kill ends it."""
        return None if self.spec.killed or self.metadata.deletion_timestamp else self.spec.deployment

    @property
    def phase(self) -> Phase:
        deployment = self.deployment
        if deployment is None or deployment.closing or self.is_orphaned:
            return Phase.INACTIVE
        if self.status.phase not in (None, Phase.INACTIVE) and self.status.deployment_id == deployment.id:
            return self.status.phase
        return Phase.DEPLOYING if deployment.minimum else Phase.ACTIVE

    @property
    def is_orphaned(self) -> bool:
        """Whether the controller has found that its Function does not exist."""
        return any(condition.reason == NO_FUNCTION for condition in self.status.conditions)

    @property
    def on_trial(self) -> bool:
        return self.spec.deployment is not None and self.spec.deployment.stage is Stage.TRIAL

    @property
    def invocable(self) -> bool:
        return self.phase in (Phase.ACTIVE, Phase.DEGRADING)


FUNCTIONS = Kind(API, "Function", "functions", Function, namespaced=True)
VERSIONS = Kind(API, "FunctionVersion", "functionversions", FunctionVersion, namespaced=True)

_STATE = (Column("Status", ".status.phase"), Column("Ready", ".status.readyInstances", "integer"))
DEFINITIONS = (
    CustomKind(FUNCTIONS, (*_STATE, Column("Id", ".status.functionId")), ("fn",)),
    CustomKind(
        VERSIONS,
        (
            Column("Function", ".spec.name"),
            *_STATE,
            Column("Killed", ".spec.killed.at", "date"),
            Column("Id", ".status.versionId"),
        ),
    ),
)
