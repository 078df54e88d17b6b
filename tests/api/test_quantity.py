import pytest

from moorage.api import quantity
from moorage.errors import InputError


@pytest.mark.parametrize(
    ("resource", "text", "expected"),
    [
        ("cpu", "1", 1000),
        ("cpu", "0.1", 100),
        ("cpu", "250m", 250),
        ("cpu", "1n", 1),
        ("cpu", "1e3", 1_000_000),
        ("memory", "16Gi", 16 * 2**30),
        ("memory", "1.5Ki", 1536),
        ("memory", "5k", 5000),
        ("memory", "1E", 10**18),
        ("memory", "9007199254740993", 2**53 + 1),
        ("memory", "100m", 1),
        ("memory", "8Ei", quantity.LARGEST),
    ],
)
def test_amounts_are_exact_and_round_up(resource, text, expected):
    assert quantity.amount(resource, text) == expected


@pytest.mark.parametrize("text", ["", "1 Gi", "16GB", "1K", "Gi", "1e999", "0x10", "\u0661"])
def test_what_is_no_quantity_is_refused(text):
    with pytest.raises(InputError, match="not a quantity"):
        quantity.parse(text)
