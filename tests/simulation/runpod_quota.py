"""200 jobs that run at RunPod, whose listing has no `runtime`, against its documented rate limits.

    python -m tests.simulation.runpod_quota [--hours 25]

The real provider polls as the controller does. Each minute, one job ends and is deleted and another is made.
"""

import argparse
import asyncio
import bisect
import itertools

from moorage import clock
from moorage.api.v1alpha1.pools import Scope, Tier
from moorage.burst.clouds import Cloud
from moorage.burst.controllers.instance_secrets import until_silent
from moorage.burst.provider import CloudError, Order, State
from moorage.burst.settings import BurstSettings
from moorage.burst.workload import Workload
from moorage.sandbox.cloud_model import Readings
from tests.simulation.loop import run_virtually
from tests.simulation.runpod import cloud_in_memory
from tests.soak.run import running
from tests.support.burst import INSTALLATION

JOBS = 200
QUOTAS = {60: 60, 3600: 3000, 86400: 50_000}
_OFFER = Scope("runpod", Tier.ON_DEMAND, "", "l4:1", "NVIDIA L4")


async def _measure(readings, seconds):
    async with cloud_in_memory(readings) as runpod:
        runpod.calls_per_minute, runpod.log_poll_seconds = QUOTAS[60], 20
        runpod.calls = []
        cloud, numbers, refusals, lags = (
            Cloud("runpod", INSTALLATION, BurstSettings()),
            itertools.count(),
            [],
            [],
        )

        async def create(job_seconds):
            number = next(numbers)
            job = Workload("job", ("sleep", str(job_seconds)), gpus=1, restart_policy="Never")
            await cloud.provider.create(Order(INSTALLATION.instance_name(f"{number}", 1), _OFFER, 1, job, 60))

        async def delete_ended():
            for instance in list(cloud.observed.by_id.values()):
                rental = runpod.account.rentals[instance.id]
                if instance.state is State.ENDED and not rental.deleted_at:
                    lags.append(clock.now() - rental.starts_at - rental.run.seconds)
                    async for _ in until_silent(
                        cloud.provider.logs(instance.id, tail=None, follow=False, last=True)
                    ):
                        pass
                    await cloud.provider.delete(instance.id, "")
                    await cloud.provider.get(instance.id, "")

        async with running(cloud.run(lambda _: [""], lambda _: None)):
            await asyncio.sleep(1)
            for _ in range(JOBS):
                while pause := cloud.provider.pause_seconds():
                    await asyncio.sleep(pause + 0.1)
                await create(10**8)
            await asyncio.sleep(120)
            began = clock.now()
            for turn in range(int(seconds / 10)):
                await asyncio.sleep(began + 10 * turn - clock.now())
                try:
                    await delete_ended()
                    if turn % 6 == 0:
                        await create(300)
                except CloudError as error:
                    refusals.append(str(error))
            seen_running = sum(i.state is State.RUNNING for i in cloud.observed.by_id.values())
        times = [at for at, *_ in runpod.calls]
    peaks = {
        window: max(bisect.bisect_left(times, at + window) - index for index, at in enumerate(times))
        for window in QUOTAS
    }
    return {"peaks": peaks, "refusals": len(refusals), "running": seen_running, "exit lags": sorted(lags)}


def measure(hours, *, streams_cut):
    readings = Readings(listing_without_runtime=True, running_while_pulling=True, log_streams_cut=streams_cut)
    return run_virtually(lambda: _measure(readings, hours * 3600))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hours", type=float, default=25)
    for streams_cut in (False, True):
        found = measure(parser.parse_args().hours, streams_cut=streams_cut)
        lags = found.pop("exit lags")
        print(f"{streams_cut=} {found}; {len(lags)} exits, seen after {lags[len(lags) // 2]:.0f} s", end="")
        print(f" (median) and {lags[-1]:.0f} s (most)", flush=True)
