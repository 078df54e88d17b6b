import pytest

from tests.support.promises import World


@pytest.fixture
def world():
    return World()
