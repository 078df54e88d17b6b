"""Puts a bug back, to show that the simulation finds it."""

import contextlib
from unittest import mock

from msgspec.structs import replace

from moorage.ledger.devices import DeviceTotals
from moorage.placement.cycle.backlog import Backlog
from moorage.placement.cycle.cycle import Cycle
from moorage.scheduling.controllers.claim_releaser import ClaimReleaser
from moorage.scheduling.controllers.gangs import GangController
from moorage.scheduling.controllers.scheduler import Scheduler
from moorage.scheduling.decisions.gangs import count_members


def gang_memory():
    """Only the leader's memory tells a gang that is finishing from one that was never whole."""
    usual = GangController._roll_back_if_due

    async def forgetful(self, key, members, minimum, group):
        whole = vars(self).setdefault("whole", set())
        if count_members(members).was_whole(minimum):
            whole.add(key)
        if key not in whole:
            # One more member is taken to be on its way.
            members = [*members, mock.Mock(ended=False, terminating=False, **{"spec.node_name": ""})]
        return await usual(self, key, members, minimum, group)

    return mock.patch.object(GangController, "_roll_back_if_due", forgetful)


@contextlib.contextmanager
def stale_gang_news():
    """Members are told of their gang although they have been deleted since."""

    def next_news(backlog):
        return backlog._gang_news.popleft() if backlog._gang_news else None

    def report_all(scheduler):
        while scheduler._untold:
            uid, refused = scheduler._untold.popitem()
            waiting = next(one for one in refused.waiting if one.id == uid)
            nominated = refused.nominated.get(uid, "")
            scheduler._report(scheduler._pod(waiting), waiting.request, refused.refusal, nominated)

    with (
        mock.patch.object(Backlog, "next_gang_news", next_news),
        mock.patch.object(Scheduler, "_report_some", report_all),
    ):
        yield


def lost_nominations():
    """A new leader takes a nominated node for a mere preference."""
    return mock.patch.object(Cycle, "_next_to_restore", lambda self: None)


@contextlib.contextmanager
def leaked_devices():
    """Nothing that was written to a claim is taken back, and a device that all nodes reach is never freed."""
    usual = DeviceTotals.count

    def count(self, claim_id, held, sign, *, is_running):
        usual(self, claim_id, held if sign > 0 else replace(held, fleet_wide={}), sign, is_running=is_running)

    with (
        mock.patch.object(ClaimReleaser, "_reconcile_claim", mock.AsyncMock(return_value=None)),
        mock.patch.object(DeviceTotals, "count", count),
    ):
        yield


BUGS = {
    "gang-memory": gang_memory,
    "stale-gang-news": stale_gang_news,
    "lost-nominations": lost_nominations,
    "leaked-devices": leaked_devices,
}
