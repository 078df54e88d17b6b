import pytest

from tests.support.gangs import Floor


@pytest.fixture
def floor():
    return Floor()
