import os
import sys

import pytest
import structlog
from hypothesis import HealthCheck, settings

from moorage import containment
from moorage.cli import garbage
from tests.support.command import moorage  # noqa: F401
from tests.support.fleet import Fleet
from tests.support.releases import release  # noqa: F401

garbage.collect_rarely()
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# What runs inside a test, such as a simulated kubelet, must not log into a command's captured output.
structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.__stderr__))


@pytest.fixture(autouse=True)
def contained():
    """The failures that were contained.

    A test that expects some takes them out; any that are left fail it.
    """
    failures = []
    containment.reporter.set(failures.append)
    yield failures
    if failures:
        raise failures[0].error


@pytest.fixture
def fleet():
    return Fleet()


def pytest_collection_modifyitems(config, items):
    """The lengthy tests go first. Those for real hardware run only when they are asked for."""
    if "gpu" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]
    items[:] = lengthy_first(items, workers=int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))


def lengthy_first(items, workers):
    """xdist gives each worker one stretch of the list. Half of the stretches begin with lengthy tests.

    One worker would still be at them when all else is done. If all had some, they would starve each other.
    """
    lengthy = [item for item in items if item.get_closest_marker("lengthy")]
    ordered = [item for item in items if not item.get_closest_marker("lengthy")]
    sharers = max(workers // 2, 1)
    for worker in range(sharers):
        start = worker * (len(items) // workers)
        ordered[start:start] = lengthy[worker::sharers]
    return ordered
