import os
from pathlib import Path

import pytest

from moorage.kube.client import connect
from moorage.kube.credentials import Target
from tests.support.cluster import APISERVER_FLAGS, Cluster, installed_control_plane
from tests.support.dra import GATED_APISERVER_FLAGS, open_gated_cluster
from tests.support.lab import lab_control_plane, open_lab, what_is_missing
from tests.support.proxy import fault_proxy


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.cluster)
        if "lab" in item.fixturenames:
            item.add_marker(pytest.mark.kubelet)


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
    check_logs(tmp_path)


@pytest.fixture
def lab_plane(request, tmp_path):
    """An indirect parameter replaces the API server's usual flags for tests."""
    if missing := what_is_missing():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"real kubelets need {missing}")
    with lab_control_plane(tmp_path / "plane", getattr(request, "param", APISERVER_FLAGS)) as started:
        yield started


@pytest.fixture
async def lab(lab_plane, tmp_path):
    """A cluster of the test's own that can have real nodes. The whole test runs in its network namespace."""
    async with open_lab(lab_plane, tmp_path) as hands:
        yield hands
    check_logs(tmp_path)


def check_logs(tmp_path):
    logs = "".join(f"--- {log.name}\n{log.read_text()[-6000:]}" for log in sorted(tmp_path.glob("*.log")))
    print(logs)
    assert not any("Traceback" in log.read_text() for log in tmp_path.glob("*.log"))


@pytest.fixture
async def proxy(plane):
    async with fault_proxy(plane) as started:
        yield started


@pytest.fixture(scope="module")
def gated_plane(tmp_path_factory):
    with installed_control_plane(tmp_path_factory.mktemp("gated"), GATED_APISERVER_FLAGS) as started:
        yield started


@pytest.fixture
async def gated_cluster(gated_plane, tmp_path):
    """As `cluster`, on an API server that has every gate of dynamic resource allocation on."""
    async with open_gated_cluster(gated_plane, tmp_path) as hands:
        yield hands
    check_logs(tmp_path)
