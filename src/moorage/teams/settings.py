"""The `teams` section of the settings."""

from typing import Annotated

from msgspec import Meta

from moorage.placement.teams.past_use import HALF_LIFE_HOURS
from moorage.runtime.settings import ComponentSection


class TeamSettings(ComponentSection):
    save_usage_seconds: Annotated[float, Meta(ge=1, le=3600)] = 15
    keep_usage_days: Annotated[int, Meta(ge=31, le=3660)] = 400
    """A month's budget needs 31."""
    past_use_half_life_hours: Annotated[float, Meta(gt=0, le=24 * 365)] = HALF_LIFE_HOURS
    """After this long, what a team has borrowed counts half as much against it."""
