import asyncio
from unittest.mock import AsyncMock

import msgspec
import pytest

from moorage.commitments.decisions.nova.wire import Question
from moorage.commitments.decisions.pipelines import built_in_pipelines
from moorage.errors import MoorageError
from tests.support.offline import Offline
from tests.support.promises import flavor_group, hypervisor, question


async def test_calls_that_are_answered_while_they_wait_for_the_lock_do_not_share_the_last_room():
    fleet = Offline()
    fleet.runtime.engine.pipelines |= built_in_pipelines()
    fleet.add(flavor_group(), hypervisor("h1", gib=8), hypervisor("h2", gib=8))
    (nova,) = (component._nova for component in fleet.runtime.components if component.name == "commitments")
    hasty = msgspec.structs.replace(nova._settings.nova, answer_seconds=0.001)
    nova._settings = msgspec.structs.replace(nova._settings, nova=hasty)
    write = nova._store.write = AsyncMock()

    async def ask(vm, host):
        asked = msgspec.json.decode(msgspec.json.encode(question(vm, [host])), type=Question)
        return await nova._answer_in_time(asked, "request")

    async with nova._batches.exclusive():
        assert await ask("first", "h1") == ["h1"]
        assert await ask("second", "h1") == []
        assert await ask("first", "h1") == ["h1"]
        with pytest.raises(MoorageError, match="vm-first has not been stored yet"):
            await ask("first", "h2")
    await asyncio.gather(*nova._holding)

    stored = [(call.args[1], call.args[2].target_host) for call in write.call_args_list]
    assert stored == [("vm-first", "h1"), ("vm-second", "")]
    assert not nova._store.unsettled("vm-first")
