"""NVCF's request bodies. A field that is not declared is refused by name."""

import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from moorage.api.v1alpha1 import functions as api
from moorage.api.v1alpha1.functions import FunctionVersion, Scale
from moorage.api.v1alpha1.language_models import Balancing, InferencePath, Llm, ModelName, TokenRate
from moorage.api.v1alpha1.tasks import TaskWork
from moorage.errors import InputError, quoted

Json = dict[str, Any]
Nothing = Annotated[tuple[Any, ...], Meta(max_length=0)]
"""A list of what Moorage does not have. Clients send it empty."""
_USERS_OWN = ("value", "configuration")
_GRPC_PATH = "/grpc"
ROUTING_METHODS = {
    "round_robin": Balancing.ROUND_ROBIN,
    "power_of_two": Balancing.POWER_OF_TWO,
    "random": Balancing.RANDOM,
    "least_busy": Balancing.LEAST_BUSY,
    "prefix": Balancing.PREFIX,
}
_DEFAULT_HEALTH = "/v2/health/ready"
_NUMBER = r"(\d{1,9}(?:\.\d{1,3})?)"
_ISO = re.compile(f"P(?=.)(?:{_NUMBER}D)?(?:T(?=.)(?:{_NUMBER}H)?(?:{_NUMBER}M)?(?:{_NUMBER}S)?)?", re.ASCII)


def duration(iso: str) -> str:
    if not (match := _ISO.fullmatch(iso)):
        raise InputError(f"{quoted(iso)} is not an ISO 8601 duration such as PT10S")
    total = sum(float(n or 0) * unit for n, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
    return f"{min(total, 999_999_999):.3f}".rstrip("0").rstrip(".") + "s"


def without_nulls(value: Any) -> Any:
    """Clients send null for a field that was not given. In users' own values it means something."""
    if isinstance(value, list):
        return [without_nulls(entry) for entry in value]
    if not isinstance(value, dict):
        return value
    given = {name: entry for name, entry in value.items() if entry is not None}
    return {name: entry if name in _USERS_OWN else without_nulls(entry) for name, entry in given.items()}


class Body(msgspec.Struct, rename="camel", forbid_unknown_fields=True, kw_only=True):
    pass


class RateBody(api.RateLimit, forbid_unknown_fields=True):
    pass


class EnvEntry(Body):
    key: str
    value: str


class HealthBody(Body):
    protocol: Literal["HTTP", "gRPC"]
    uri: api.UrlPath
    port: api.Port
    timeout: str
    expected_status_code: Annotated[int, Meta(ge=200, le=399)]


class SecretValue(Body):
    name: Annotated[str, Meta(pattern="^[A-Za-z0-9][-A-Za-z0-9_.]{0,47}$")]
    value: Any


Secrets = Annotated[tuple[SecretValue, ...], Meta(max_length=64)]


def secrets_file(secrets: Sequence[SecretValue]) -> str:
    if len({secret.name for secret in secrets}) < len(secrets):
        raise InputError("secrets must have different names")
    for secret in secrets:
        text = secret.value if isinstance(secret.value, str) else msgspec.json.encode(secret.value).decode()
        if secret.value is None or not 1 <= len(text) <= 32768:
            raise InputError(f"the secret {secret.name} must have 1 to 32768 characters")
    return msgspec.json.encode({secret.name: secret.value for secret in secrets}).decode()


class SecretsBody(Body):
    secrets: Secrets


class LlmConfig(Body):
    uris: Annotated[tuple[InferencePath, ...], Meta(max_length=4)] | None = None
    token_rate_limit: TokenRate | None = None
    routing_method: str | None = None

    def applied_to(self, llm: Llm) -> Llm:
        method = (self.routing_method or "").lower().replace("-", "_")
        if method and method not in ROUTING_METHODS:
            raise InputError(f"routingMethod must be one of {', '.join(ROUTING_METHODS)}")
        return msgspec.structs.replace(
            llm,
            paths=self.uris or llm.paths,
            token_rate_limit=self.token_rate_limit or llm.token_rate_limit,
            balancing=ROUTING_METHODS.get(method, llm.balancing),
        )


class ModelUpdate(Body):
    model_name: ModelName
    llm_config: LlmConfig


def _one_config(configs: Iterable[LlmConfig | None]) -> LlmConfig:
    given = [config for config in configs if config]
    if any(config != given[0] for config in given):
        raise InputError("llmConfig must be the same for all of a function's models")
    return given[0] if given else LlmConfig()


class ArtifactBody(Body):
    name: ModelName
    version: Annotated[str, Meta(max_length=128)] = ""
    uri: str = ""

    def artifact(self) -> api.Artifact:
        if not self.uri.startswith(("hf://", "https://")):
            raise InputError(f"the uri of {self.name} must begin with hf:// or https://")
        return api.Artifact(self.name.replace("/", "--"), self.uri, self.version)


class ModelBody(ArtifactBody):
    llm_config: LlmConfig | None = None


class ContainerBody(Body, kw_only=True):
    name: api.DisplayName
    container_image: str | None = None
    container_args: api.Text = ""
    container_environment: tuple[EnvEntry, ...] = ()
    secrets: Secrets = ()
    description: Annotated[str, Meta(max_length=256)] = ""
    tags: api.Tags = ()
    models: tuple[ModelBody, ...] = ()
    resources: tuple[ArtifactBody, ...] = ()
    telemetries: Annotated[Json, Meta(max_length=0)] = {}

    @property
    def is_llm(self) -> bool:
        return False

    def downloads(self) -> api.Downloads | None:
        """A language model with no uri is in the image, or the engine fetches it."""
        models = tuple(model.artifact() for model in self.models if model.uri or not self.is_llm)
        resources = tuple(resource.artifact() for resource in self.resources)
        if not self.is_llm and any(model.llm_config for model in self.models):
            raise InputError("llmConfig needs functionType: LLM")
        return api.Downloads(models, resources) if models or resources else None

    def workload(self) -> Json:
        try:
            args = tuple(shlex.split(self.container_args))
        except ValueError as error:
            raise InputError(f"containerArgs: {error}") from error
        env = tuple(api.Variable(entry.key, entry.value) for entry in self.container_environment)
        return {"image": self.container_image, "args": args, "env": env, "downloads": self.downloads()}


class CreateBody(ContainerBody, kw_only=True):
    inference_url: Annotated[str, Meta(min_length=1)]
    inference_port: api.Port = 8000
    helm_chart: str | None = None
    helm_chart_service_name: str | None = None
    health: HealthBody | None = None
    health_uri: api.UrlPath | None = None
    rate_limit: RateBody | None = None
    function_type: Literal["DEFAULT", "LLM"] = "DEFAULT"
    api_body_format: Literal["CUSTOM", "PREDICT_V2"] = "CUSTOM"
    limits: dict[str, int | str] = {}
    """Not in NVCF: the container's resources, such as a share of a card."""

    @property
    def is_llm(self) -> bool:
        return self.function_type == "LLM"

    def _llm(self) -> Llm | None:
        if not self.is_llm:
            return None
        if not self.models:
            raise InputError("functionType: LLM needs models")
        llm = Llm(tuple(model.name for model in self.models))
        return _one_config(model.llm_config for model in self.models).applied_to(llm)

    def _health(self) -> api.Health:
        given = self.health
        if given is None and self.inference_url == _GRPC_PATH:
            return api.Health("/", self.inference_port, grpc=True)
        if given is None:
            return api.Health(self.health_uri or _DEFAULT_HEALTH, self.inference_port, expected_status=200)
        if given.protocol == "gRPC":
            return api.Health(given.uri, given.port, duration(given.timeout), grpc=True)
        return api.Health(given.uri, given.port, duration(given.timeout), given.expected_status_code)

    def version(self, function_id: str) -> api.VersionSpec:
        if bool(self.container_image) == bool(self.helm_chart):
            raise InputError("give one of containerImage and helmChart")
        if bool(self.helm_chart) != bool(self.helm_chart_service_name):
            raise InputError("helmChart and helmChartServiceName come together")
        if self.helm_chart and (self.container_args or self.container_environment):
            raise InputError("helmChart excludes containerArgs and containerEnvironment")
        template = api.Template(
            **self.workload(),
            resources=self.limits,
            inference=api.Inference(self.inference_port, "/" + self.inference_url.removeprefix("/")),
            health=self._health(),
            chart=api.Chart(self.helm_chart, self.helm_chart_service_name or "") if self.helm_chart else None,
        )
        return api.VersionSpec(
            function_id,
            self.name,
            template,
            self.description,
            self.function_type,
            self.api_body_format,
            tuple(dict.fromkeys(self.tags)),
            self.rate_limit,
            tuple(secret.name for secret in self.secrets),
            llm=self._llm(),
        )


class UpdateBody(Body):
    tags: api.Tags | None = None
    rate_limit: RateBody | None = None
    description: Annotated[str, Meta(max_length=256)] | None = None
    model_updates: tuple[ModelUpdate, ...] = ()

    def changes(self, version: FunctionVersion) -> Json:
        given: Json = {"tags": self.tags, "rate_limit": self.rate_limit, "description": self.description}
        llm = version.spec.llm
        for update in self.model_updates:
            if llm is None or update.model_name not in llm.names:
                raise InputError(f"modelUpdates: the version has no model {quoted(update.model_name)}")
        if llm and self.model_updates:
            given["llm"] = _one_config(update.llm_config for update in self.model_updates).applied_to(llm)
        return {name: value for name, value in given.items() if value is not None}


class RateUpdateBody(Body):
    rate_limit: RateBody


class GpuBody(Body, kw_only=True):
    gpu: api.Model
    instance_type: api.InstanceType
    backend: Literal["moorage", ""] | None = None
    availability_zones: tuple[str, ...] = ()
    clusters: tuple[str, ...] = ()
    regions: tuple[str, ...] = ()
    attributes: Nothing = ()

    def check_place(self, region: str) -> None:
        """A list of places to choose from is met if this cluster is among them."""
        places = {
            "availabilityZones": self.availability_zones,
            "clusters": self.clusters,
            "regions": self.regions,
        }
        for field, names in places.items():
            if names and region not in names:
                raise InputError(f"{field}: the only one here is {region}")


class ScaleBody(GpuBody, kw_only=True):
    min_instances: api.Count
    max_instances: Annotated[int, Meta(ge=1, le=1000)]
    max_request_concurrency: api.Concurrency | None = None
    preferred_order: int = 0
    configuration: Json = {}
    idle_timeout: str = "PT5M"
    """Not in NVCF."""

    def scale(self, usual_concurrency: int) -> Scale:
        return Scale(
            self.min_instances,
            self.max_instances,
            self.max_request_concurrency or usual_concurrency,
            duration(self.idle_timeout),
            gpu=self.gpu,
            instance_type=self.instance_type,
            values=self.configuration,
        )


class DeployBody(Body):
    deployment_specifications: Annotated[tuple[ScaleBody, ...], Meta(min_length=1, max_length=8)]

    def scales(self, version: FunctionVersion, region: str) -> list[Scale]:
        """In the order in which they are filled. Those with no preferredOrder come last."""
        entries = sorted(
            self.deployment_specifications, key=lambda one: (not one.preferred_order, one.preferred_order)
        )
        for entry in entries:
            entry.check_place(region)
        return [entry.scale(api.default_concurrency(version.spec.llm)) for entry in entries]


class ResizeBody(Body):
    min_instances: api.Count | None = None
    max_instances: Annotated[int, Meta(ge=1, le=1000)] | None = None
    autoscaling_configuration_policy: Literal["PLATFORM_CONFIGURATION"] | None = None


class TaskBody(ContainerBody, kw_only=True):
    gpu_specification: GpuBody
    max_runtime_duration: str | None = None
    max_queued_duration: str = "PT72H"
    termination_grace_period_duration: str = "PT1H"
    result_handling_strategy: Literal["NONE"] = "NONE"

    def work(self) -> TaskWork:
        return TaskWork(
            **self.workload(),
            name=self.name,
            gpu=self.gpu_specification.gpu,
            instance_type=self.gpu_specification.instance_type,
            max_runtime=duration(self.max_runtime_duration) if self.max_runtime_duration else None,
            max_queued=duration(self.max_queued_duration),
            grace_period=duration(self.termination_grace_period_duration),
        )
