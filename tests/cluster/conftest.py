from pathlib import Path

import pytest

from moorage.kube.client import connect
from moorage.kube.credentials import Target
from tests.support.cluster import Cluster, installed_control_plane
from tests.support.proxy import fault_proxy


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.cluster)


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    with installed_control_plane(tmp_path_factory.mktemp("plane")) as started:
        yield started


@pytest.fixture
async def cluster(plane, tmp_path):
    """The shared API server, emptied after the test. A traceback in any process of ours fails the test."""
    async with connect(Target(plane.kubeconfig)) as client:
        hands = Cluster(plane, client, tmp_path)
        yield hands
        await hands.wipe()
    logs = "".join(f"--- {log.name}\n{log.read_text()[-6000:]}" for log in sorted(tmp_path.glob("*.log")))
    print(logs)
    assert not any("Traceback" in log.read_text() for log in tmp_path.glob("*.log"))


@pytest.fixture
async def proxy(plane):
    async with fault_proxy(plane) as started:
        yield started
