import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.ledger.allowances import MICRO, GpuQuota
from moorage.placement.teams.division import Claimant, divide
from moorage.placement.teams.past_use import averaged


def shares(total, *claimants):
    in_micro = [
        Claimant(demand * MICRO, quota * MICRO, weight, past * MICRO)
        for demand, quota, weight, past in claimants
    ]
    return [share / MICRO for share in divide(total * MICRO, in_micro)]


@pytest.mark.parametrize(
    ("total", "claimants", "expected"),
    [
        (100, [(10, 40, 1, 0), (100, 30, 1, 0), (100, 10, 3, 0)], [10, 42.5, 47.5]),
        (100, [(10, 40, 1, 0), (100, 30, 1, 5), (100, 10, 3, 45)], [10, 50, 40]),
        (100, [(10, 0, 1, 0), (100, 0, 1, 0), (100, 0, 1, 0)], [10, 45, 45]),
        (100, [(10, 0, 1, 0), (20, 0, 1, 99)], [10, 20]),
        (8, [(8, 0, 1, 8), (8, 0, 1, 0)], [0, 8]),
        (8, [(8, 6, 1, 0), (8, 6, 1, 0), (8, 0, 1, 0)], [6, 6, 0]),
    ],
)
def test_quotas_come_first_and_the_rest_goes_by_weight_and_past_use(total, claimants, expected):
    assert shares(total, *claimants) == expected


amounts = st.integers(0, 200)


@given(
    amounts, st.lists(st.tuples(amounts, amounts, st.floats(0.001, 1000), amounts), min_size=1, max_size=8)
)
def test_a_share_is_between_what_is_owed_and_what_is_wanted_and_no_wanted_card_is_left(total, claimants):
    found = shares(total, *claimants)

    owed = [min(demand, quota) for demand, quota, _, _ in claimants]
    demands = [demand for demand, *_ in claimants]
    assert all(least <= share <= most for least, share, most in zip(owed, found, demands, strict=True))
    assert sum(found) == pytest.approx(max(sum(owed), min(total, sum(demands))), abs=1e-3)


@pytest.mark.parametrize(
    ("gpus", "models", "held", "borrowed"),
    [
        (32, {}, {"NVIDIA H100": 30, "NVIDIA A100": 4}, 2),
        (32, {"H100": 16}, {"NVIDIA H100": 40, "NVIDIA A100": 8}, 24),
        (32, {"H100": 16}, {"NVIDIA H100": 16, "NVIDIA A100": 20}, 4),
        (None, {"H100": 16}, {"NVIDIA H100": 8, "NVIDIA A100": 3}, 3),
        (None, {"A10": 4}, {"NVIDIA A100": 1}, 1),
        (None, {"A100": 1, "A100 80GB": 4}, {"A100-80GB": 4, "A100-40GB": 2}, 1),
    ],
)
def test_a_card_is_borrowed_if_its_model_or_the_total_has_no_room(gpus, models, held, borrowed):
    in_micro = {model: count * MICRO for model, count in held.items()}
    assert GpuQuota.written(gpus, models).borrowed(in_micro) == borrowed * MICRO


def test_past_use_halves_in_a_half_life_however_often_it_is_sampled_and_comes_to_rest():
    sampled = 8
    for _ in range(288):
        sampled = averaged(sampled, 0, 300, 86400)
    assert (averaged(8, 0, 86400, 86400), round(sampled, 3)) == (4, 4)
    assert averaged(0, 8, 86400, 86400) == 4
    assert averaged(8, 0, 10 * 86400, 86400) == 0
