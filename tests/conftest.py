import pytest
from hypothesis import HealthCheck, settings

from tests.support.command import moorage  # noqa: F401
from tests.support.fleet import Fleet

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def fleet():
    return Fleet()
