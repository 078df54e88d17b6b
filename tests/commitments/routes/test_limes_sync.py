import math
import time
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from msgspec.structs import replace

from moorage.commitments.openstack import LimesCommitment, OpenStackError, Project
from moorage.commitments.settings import LimesSettings
from tests.support.offline import Offline
from tests.support.promises import flavor_group, uuid, vm_commitment

NAME = f"commitment-{uuid(1)}"
ENTRY = LimesCommitment("compute", "hw_version_g1_ram", "az-a", 8, int(time.time()) + 9999, uuid(1))


@pytest.fixture
def sync():
    """With one stored commitment. What would be written goes to a mock."""
    fleet = Offline()
    fleet.add(flavor_group(), vm_commitment(NAME, 8, commitmentUUID=uuid(1)))
    (found,) = (component._sync for component in fleet.runtime.components if component.name == "commitments")
    found._settings = LimesSettings(url="http://127.0.0.1")
    found._batches.commit = AsyncMock()
    return found


async def removed_by(sync, *entries):
    openstack = SimpleNamespace(
        projects=AsyncMock(return_value=[Project("p1", "d1", "domain")]),
        commitments=AsyncMock(return_value=list(entries)),
    )
    await sync._sync(openstack, math.inf, is_whole=True)
    plans = [call.args[0] for call in sync._batches.commit.call_args_list]
    return [entry.name for plan in plans for entry in plan.entries if entry.spec is None]


async def test_a_commitment_that_limes_no_longer_lists_is_removed(sync):
    assert await removed_by(sync, replace(ENTRY, uuid=uuid(2), service_type="volumes")) == [NAME]


async def test_a_wrong_service_type_fails_the_sync_and_removes_nothing(sync):
    with pytest.raises(OpenStackError, match=r'"nova".*serviceType is "compute"'):
        await removed_by(sync, replace(ENTRY, service_type="nova"))
    sync._batches.commit.assert_not_called()


@pytest.mark.parametrize(
    "odd", [{"uuid": ""}, {"uuid": "", "service_type": "nova"}, {"uuid": uuid(2), "status": "novel"}]
)
async def test_nothing_is_removed_from_a_project_with_an_entry_that_cannot_be_read(sync, odd):
    assert await removed_by(sync, replace(ENTRY, **odd)) == []
    assert sync._unreadable == {"p1"}
