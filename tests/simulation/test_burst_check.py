"""`moorage burst check`, on the virtual clock."""

import asyncio
import base64
import hashlib
import re

import msgspec
import pytest

from moorage.api.v1alpha1.pools import PoolSpec
from moorage.burst.commands.check import Check, cheapest, open_clouds
from moorage.burst.settings import BurstSettings
from moorage.sandbox.cloud import Faults
from moorage.sandbox.cloud_model import Readings
from tests.simulation.loop import run_virtually
from tests.simulation.runpod import HARDEST, KEY, cloud_in_memory

pytestmark = pytest.mark.slow
POOL = msgspec.convert({"providers": [{"name": "runpod"}]}, PoolSpec)


def answer_as_the_job_would(cloud):
    rent = cloud.rent

    def staged(body):
        rental = rent(body)
        if env := body.get("env"):
            data, mode = re.search(r"printf %s (\S+) .*\nchmod (\d+)", env["MOORAGE_FILES_0"]).groups()
            value, file = (
                hashlib.sha256(b).hexdigest() for b in (env["VALUE"].encode(), base64.b64decode(data))
            )
            rental.run.lines += [f"env {value}  -", f"file {file}  -", f"mode {mode}"]
        return rental

    cloud.rent = staged


def checked(readings, stage=answer_as_the_job_would, *, interrupt_after=None):
    """The report, or None. Whatever happens, nothing is left and it costs no more than was shown."""

    async def main():
        async with cloud_in_memory(readings) as cloud:
            clouds = await open_clouds(POOL, BurstSettings(), None)
            plan = cheapest(POOL, clouds, image="image", gpu="", job_seconds=120, seconds=900)
            cloud.pull_seconds["image"] = 40
            stage(cloud)
            check = asyncio.create_task(Check(plan, BurstSettings(), lambda _: None).run())
            await asyncio.wait([check], timeout=interrupt_after)
            check.cancel()
            await asyncio.wait([check])
            await clouds["runpod"].provider.close()
        rentals = cloud.account.rentals.values()
        assert rentals and cloud.live == []
        assert sum(r.hourly_usd * (r.deleted_at - r.created_at) / 3600 for r in rentals) <= plan.most_usd
        report = None if check.cancelled() else check.result()
        assert not any(word in repr(report) for word in (KEY, "192.0.2.1", *cloud.account.rentals))
        return report

    return run_virtually(main)


@pytest.mark.parametrize("readings", [Readings(), HARDEST], ids=["as documented", "hardest"])
def test_the_report_tells_which_reading_is_true(readings):
    report = checked(readings)

    answers = {result.question: result.answer for result in report.results}
    assert report.passed and "cpu" in report.offer, answers
    assert (
        Readings(
            listing_without_runtime=answers["The listing has `runtime`"] == "no",
            running_while_pulling="A pod is RUNNING before its container starts" in answers,
            cpu_disk_cap=answers["A 2-vCPU pod may have a 50 GB disk"] != "yes",
            unknown_shortage_text=readings.unknown_shortage_text,
            restart_wipes_disk=answers["A restart keeps the disk"] == "no",
            log_streams_cut=answers["Log streams that were opened to follow the job"] != "1",
        )
        == readings
    ), answers


def test_a_check_that_fails_or_is_interrupted_leaves_nothing_behind():
    def failed(stage):
        return [result.question for result in checked(HARDEST, stage).results if result.ok is False]

    assert "A file arrives byte for byte" in failed(lambda _: None)
    assert failed(lambda cloud: cloud.pull_seconds.update(image=None)) == ["The job ends in time"]

    def lose_the_first_reply(cloud):
        cloud.set_faults(Faults(lost_reply=1, hide_seconds=20))
        asyncio.get_running_loop().call_later(1, cloud.set_faults, Faults())
        cloud.account.readings = Readings()

    assert failed(lose_the_first_reply) == ["The provider answers"]
    assert checked(HARDEST, interrupt_after=60) is None
