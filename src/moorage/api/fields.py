"""Field types that several kinds share, with the limits that their schemas enforce."""

import math
from datetime import datetime
from typing import Annotated

from msgspec import Meta

from moorage.api.crd import Column
from moorage.api.meta import Condition, Wire

READY = "Ready"
QUANTITY_PATTERN = r"^[0-9]{1,15}(\.[0-9]{1,9})?(m|k|[MGTP]|[KMGTP]i)?$"
_TIME = r"^[12]\d{3}-\d\d-\d\dT\d\d:\d\d:[0-5]\d(\.\d{1,9})?(Z|[+-][01]\d:[0-5]\d)$"

Text = Annotated[str, Meta(max_length=253)]
Time = Annotated[
    datetime,
    # The API server takes times that Python cannot, and an object that cannot be read cannot be reported on.
    Meta(
        tz=True,
        extra_json_schema={"pattern": _TIME},
    ),
]
Quantity = Annotated[
    int | str, Meta(extra_json_schema={"pattern": QUANTITY_PATTERN, "minimum": 0, "maximum": 10**15})
]


class PlainStatus(Wire):
    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    conditions: tuple[Condition, ...] = ()
    """The latest observations of its state."""


READY_COLUMNS = (
    Column("Ready", '.status.conditions[?(@.type=="Ready")].status'),
    Column("Reason", '.status.conditions[?(@.type=="Ready")].reason'),
)


def ready_condition(holds: bool, reason: str, message: str = "", generation: int = 0) -> Condition:
    return Condition(READY, str(holds), reason, message, observed_generation=generation)


def seconds(time: datetime | None, default: float = math.inf) -> float:
    return default if time is None else time.timestamp()
