import json

import pytest

from tests.soak.checker import CHECKS
from tests.soak.rig import control_plane
from tests.soak.run import open_soak


@pytest.fixture
def own_plane(tmp_path):
    with control_plane(tmp_path) as plane:
        yield plane


@pytest.mark.timeout(700)
@pytest.mark.lengthy
async def test_a_short_soak_is_clean_and_each_check_fails_once_its_guard_is_removed(own_plane, tmp_path):
    async with open_soak(own_plane, tmp_path, seed=1) as soak:
        report = await soak.run(seconds=30)
        print(json.dumps(report, indent=2))
        assert (report["problems"], report["breaches"]) == ([], {check: [] for check in CHECKS})

        report = await soak.run_without(CHECKS, seconds=180)
        print(json.dumps(report, indent=2))
        assert [check for check in CHECKS if not report["breaches"][check]] == []
