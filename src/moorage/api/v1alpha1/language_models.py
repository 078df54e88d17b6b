"""What a Function says of the language models that it serves, and the record of the tokens that they used."""

from datetime import date
from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta

from moorage.api.crd import Column, CustomKind
from moorage.api.fields import PlainStatus
from moorage.api.meta import API, Kind, Object, Wire

_WINDOW = "[1-9][0-9]{0,11}-[SMHDW]"
TokenRate = Annotated[str, Meta(max_length=80, pattern=f"^{_WINDOW}(,{_WINDOW}){{0,4}}$")]
ModelName = Annotated[str, Meta(max_length=256, pattern="^[!-~]+$")]
MetricName = Annotated[str, Meta(max_length=256, pattern="^[A-Za-z_:][A-Za-z0-9_:]*$")]


class InferencePath(StrEnum):
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    EMBEDDINGS = "/v1/embeddings"
    RESPONSES = "/v1/responses"


class Balancing(StrEnum):
    PREFIX = "Prefix"
    LEAST_BUSY = "LeastBusy"
    ROUND_ROBIN = "RoundRobin"
    POWER_OF_TWO = "PowerOfTwo"
    RANDOM = "Random"


class Adapter(Wire):
    name: ModelName
    """What callers send as the model."""
    path: Annotated[str, Meta(min_length=1, max_length=1024, description="As the engine sees it.")]


class EngineMetrics(Wire):
    """By default, the names of vLLM, SGLang, llama.cpp and TensorRT-LLM are known."""

    path: Annotated[str, Meta(max_length=1024, pattern="^/[!-~]*$")] = "/metrics"
    """Where the engine serves its metrics."""
    waiting: Annotated[MetricName, Meta(description="A gauge of the calls that wait in it.")] | None = None
    cache_use: Annotated[MetricName, Meta(description="A gauge of its KV cache, from 0 to 1.")] | None = None


class Llm(Wire):
    models: Annotated[
        tuple[ModelName, ...], Meta(min_length=1, max_length=256, description="As the engine names them.")
    ]
    adapters: Annotated[
        tuple[Adapter, ...], Meta(max_length=256, description="LoRA adapters, each loaded at its first call.")
    ] = ()
    paths: Annotated[tuple[InferencePath, ...], Meta(max_length=4, description="Default: all.")] = ()
    balancing: Balancing = Balancing.PREFIX
    """How calls are spread over the instances."""
    token_rate_limit: Annotated[TokenRate, Meta(description="For the team, such as 100000-M.")] | None = None
    per_key_token_rate: TokenRate | None = None
    """For each key, such as 10000-M."""
    metrics: EngineMetrics = msgspec.field(default_factory=EngineMetrics)

    @property
    def names(self) -> tuple[str, ...]:
        """All that a caller may send as `model`."""
        return (*self.models, *(adapter.name for adapter in self.adapters))


class TokenCount(Wire):
    team: str
    """The caller's team."""
    key: str
    """The caller's key."""
    model: str
    """The model that was called."""
    calls: int = 0
    """How many calls were made."""
    input_tokens: int = 0
    """The tokens of their prompts."""
    cached_tokens: Annotated[int, Meta(description="The part of the input that the engine had cached.")] = 0
    output_tokens: int = 0
    """The tokens of their replies."""
    estimated_calls: Annotated[int, Meta(description="Those that ended without the engine's count.")] = 0


class TokenRecordSpec(Wire):
    day: date
    """The day, in UTC."""
    counts: tuple[TokenCount, ...] = ()
    """The totals, by team, key and model."""


class TokenRecord(Object):
    """Part of one gateway's totals for one day. Only that gateway writes it."""

    spec: TokenRecordSpec
    status: PlainStatus = msgspec.field(default_factory=PlainStatus)


TOKEN_RECORDS = Kind(API, "TokenRecord", "tokenrecords", TokenRecord)
DEFINITION = CustomKind(TOKEN_RECORDS, (Column("Day", ".spec.day"),))
