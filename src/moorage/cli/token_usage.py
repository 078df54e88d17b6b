"""The tokens in `moorage usage`."""

from collections.abc import Iterable
from datetime import date

import msgspec

from moorage.api.periods import period_label
from moorage.api.v1alpha1.language_models import TOKEN_RECORDS, TokenRecord
from moorage.api.v1alpha1.teams import Period
from moorage.kube.client import Client
from moorage.kube.errors import ForbiddenError, NotFoundError


class TokenRow(msgspec.Struct, rename="camel"):
    period: str
    team: str
    key: str
    model: str
    calls: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    estimated_calls: int = 0


COLUMNS = TokenRow.__struct_fields__
_SUMS = COLUMNS[COLUMNS.index("calls") :]


async def token_records(client: Client, *, required: bool) -> list[TokenRecord]:
    """Unless they were asked for, a user who may not read them still gets the GPU-hours."""
    try:
        return await client.list(TOKEN_RECORDS)
    except (ForbiddenError, NotFoundError):
        if required:
            raise
        return []


def token_rows(
    records: Iterable[TokenRecord], period: Period | None, since: date, until: date
) -> list[TokenRow]:
    rows: dict[tuple[str, str, str, str], TokenRow] = {}
    for record in records:
        if not since <= record.spec.day <= until:
            continue
        for count in record.spec.counts:
            key = (period_label(period, record.spec.day), count.team, count.key, count.model)
            row = rows.setdefault(key, TokenRow(*key))
            for name in _SUMS:
                setattr(row, name, getattr(row, name) + getattr(count, name))
    return [rows[key] for key in sorted(rows)]
