"""The Pipeline kind, and the record of a decision. Field names are Cortex's."""

from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta

from moorage.api.crd import Column, CustomKind, rule
from moorage.api.fields import READY_COLUMNS, PlainStatus, Text, Time
from moorage.api.meta import API, Kind, Object, Wire

MOST_DECISIONS = 10
Value = str | bool | int | float | tuple[str, ...] | dict[str, float]
_VALUES = ("stringValue", "boolValue", "intValue", "floatValue", "stringListValue", "floatMapValue")


class Domain(StrEnum):
    PODS = "pods"
    SLOTS = "slots"
    NOVA = "nova"


class Param(Wire):
    key: Text
    """The parameter's name."""
    string_value: str | None = None
    """Its value, if that is text."""
    bool_value: bool | None = None
    """Its value, if that is true or false."""
    int_value: int | None = None
    """Its value, if that is a whole number."""
    float_value: float | None = None
    """Its value, if that is any other number."""
    string_list_value: tuple[str, ...] | None = None
    """Its value, if that is a list of texts."""
    float_map_value: dict[str, float] | None = None
    """Its value, if that is a map of numbers."""

    @property
    def value(self) -> Value | None:
        return next((value for value in msgspec.structs.astuple(self)[1:] if value is not None), None)


_ONE_VALUE = rule(
    " + ".join(f"(has(self.{name}) ? 1 : 0)" for name in _VALUES) + " == 1",
    f"give exactly one of {', '.join(_VALUES)}",
)


class FilterStep(Wire):
    name: Text
    """The name of the filter or weigher."""
    params: Annotated[tuple[Annotated[Param, _ONE_VALUE], ...], Meta(max_length=32)] = ()
    """Its parameters."""
    description: str = ""
    """For people."""


class WeigherStep(FilterStep):
    multiplier: Annotated[float, Meta(ge=-1e6, le=1e6)] = 1.0
    """What its scores are multiplied by."""


class PipelineSpec(Wire):
    scheduling_domain: Domain
    """What it places: pods, slots for GPUs, or VMs and their slots."""
    type: Annotated[str, rule("self == 'filter-weigher'", "only filter-weigher is supported")] = (
        "filter-weigher"
    )
    """Kept for Cortex's manifests."""
    description: str = ""
    """For people."""
    ignore_preselection: Annotated[bool, Meta(description="Rank all hosts, whichever Nova offers.")] = False
    filters: Annotated[tuple[FilterStep, ...], Meta(max_length=64)] = ()
    """The steps that rule hosts out, in order."""
    weighers: Annotated[tuple[WeigherStep, ...], Meta(max_length=64)] = ()
    """The steps that score the hosts that are left."""


class PipelineObject(Object):
    """The filters and weighers that choose a host."""

    spec: PipelineSpec
    status: PlainStatus = msgspec.field(default_factory=PlainStatus)


class StepResult(Wire):
    step_name: str
    """The filter or weigher."""
    hosts_left: int | None = None
    """How many hosts passed a filter."""
    scores: dict[str, float] = {}
    """What a weigher added to each of the best hosts."""


class Decision(Wire):
    time: Time
    """When it was made."""
    pipeline: str
    """The Pipeline that made it."""
    normalized_in_weights: dict[str, float] = {}
    """The weights that the best hosts began with."""
    step_results: tuple[StepResult, ...] = ()
    """What each step did."""
    aggregated_out_weights: dict[str, float] = {}
    """The total scores of the best hosts."""
    ordered_hosts: tuple[str, ...] = ()
    """The best hosts, best first."""
    target_host: str = ""
    """The host that was chosen."""
    cause: str = ""
    """Why a slot had to move."""


PIPELINES = Kind(API, "Pipeline", "pipelines", PipelineObject)
PIPELINE_DEFINITION = CustomKind(PIPELINES, (Column("Domain", ".spec.schedulingDomain"), *READY_COLUMNS))
