"""The settings of the functions component, which the gateway reads too."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from moorage.runtime.settings import ComponentSection, Port

Positive = Annotated[int, Meta(ge=1)]


class FunctionSettings(ComponentSection):
    gateways: Annotated[int, Meta(ge=0, le=100)] = 2
    gateway_resources: dict[str, Any] = msgspec.field(
        default_factory=lambda: {"requests": {"cpu": "250m", "memory": "768Mi"}}
    )
    gateway_port: Port = 9396
    gateway_priority_class_name: str = ""
    lease_seconds: Annotated[int, Meta(ge=2, le=300)] = 10
    shutdown_seconds: Annotated[int, Meta(ge=1, le=3600)] = 300
    handover_seconds: Positive = 600
    drain_seconds: Positive = 3600
    body_mib: Positive = 16
    result_mib: Positive = 5
    queued_mib: Positive = 256
    stored_mib: Positive = 256
    queued_calls: Positive = 10_000
    stored_calls: Positive = 100_000
    result_seconds: Positive = 60
    open_calls: Positive = 20_000
    idle_seconds: Positive = 75
    stall_seconds: Positive = 30
    access_log: bool = True
    usage_days: Positive = 400
    node_cache: Annotated[str, Meta(pattern="^(/[-A-Za-z0-9_.]+)*$")] = ""
    """A folder on every node, in which downloads are kept."""
    helm: str = "helm"
    chart_sources: list[str] = []
    """A chart's URL must begin with one of these, since the controller fetches it."""
    region: Annotated[str, Meta(pattern="^[-A-Za-z0-9_.]+$")] = "local"
