"""The `dashboard` section of the settings."""

from typing import Annotated

from msgspec import Meta

from moorage.runtime.settings import ComponentSection


class DashboardSettings(ComponentSection):
    sample_seconds: Annotated[float, Meta(ge=1, le=3600)] = 60
    """Between two samples for the charts, which keep 1,440."""
