"""200 jobs that run at RunPod, whose listing has no `runtime`, against its documented rate limits.

    python -m tests.simulation.runpod_quota [--hours 2]

The real provider polls as the controller does. Each minute another job is made, and one ends.
"""

import argparse
import asyncio
import bisect
import functools
import itertools

from moorage import clock
from moorage.api.v1alpha1.pools import Scope, Tier
from moorage.burst.clouds import Cloud
from moorage.burst.controllers.instance_secrets import until_silent
from moorage.burst.provider import CloudError, Fault, Order, State
from moorage.burst.settings import BurstSettings
from moorage.burst.workload import Workload
from moorage.sandbox.cloud_model import Readings
from tests.simulation.loop import run_virtually
from tests.simulation.runpod import cloud_in_memory
from tests.soak.run import running
from tests.support.burst import INSTALLATION

JOBS = 200
QUOTAS = {60: 60, 3600: 3000}
_OFFER = Scope("runpod", Tier.ON_DEMAND, "", "l4:1", "NVIDIA L4")


async def _measure(readings, seconds):
    async with cloud_in_memory(readings) as runpod:
        runpod.calls_per_minute, runpod.log_poll_seconds = QUOTAS[60], 20
        runpod.calls = []
        cloud = Cloud("runpod", INSTALLATION, BurstSettings())
        numbers, lags, create_waits, delete_waits = itertools.count(), [], [], []

        async def when_allowed(call):
            """How long the rate limit held the call back."""
            began = clock.now()
            while True:
                asked_at = clock.now()
                try:
                    await call()
                    return asked_at - began
                except CloudError as error:
                    assert error.fault is Fault.THROTTLED
                    await asyncio.sleep(error.retry_seconds + 0.1)

        async def create(job_seconds):
            number = next(numbers)
            job = Workload("job", ("sleep", str(job_seconds)), gpus=1, restart_policy="Never")
            await cloud.provider.create(Order(INSTALLATION.instance_name(f"{number}", 1), _OFFER, 1, job, 60))

        async def release(instance):
            async for _ in until_silent(cloud.provider.logs(instance.id, tail=None, follow=False, last=True)):
                pass
            await cloud.provider.delete(instance.id, "")
            await cloud.provider.get(instance.id, "")

        async def keep_releasing():
            while True:
                await asyncio.sleep(5)
                for instance in list(cloud.observed.by_id.values()):
                    rental = runpod.account.rentals[instance.id]
                    if instance.state is State.ENDED and not rental.deleted_at:
                        lags.append(clock.now() - rental.starts_at - rental.run.seconds)
                        delete_waits.append(await when_allowed(functools.partial(release, instance)))

        async with running(cloud.run(lambda _: [""], lambda _: None)), running(keep_releasing()):
            await asyncio.sleep(1)
            for _ in range(JOBS):
                await when_allowed(lambda: create(10**8))
            # The rush of starts uses the whole quota for a few minutes more.
            await asyncio.sleep(240)
            for _ in range(int(seconds / 60)):
                create_waits.append(await when_allowed(lambda: create(300)))
                await asyncio.sleep(60)
            seen_running = sum(i.state is State.RUNNING for i in cloud.observed.by_id.values())
        times = [at for at, *_ in runpod.calls]
    peaks = {
        window: max(bisect.bisect_left(times, at + window) - index for index, at in enumerate(times))
        for window in QUOTAS
    }
    last_hour = len(times) - bisect.bisect(times, times[-1] - 3600)
    figures = {"last hour": last_hour, "create wait": max(create_waits), "delete wait": max(delete_waits)}
    return {"peaks": peaks, "running": seen_running, "exit lags": sorted(lags), **figures}


def measure(hours, *, streams_cut):
    readings = Readings(listing_without_runtime=True, running_while_pulling=True, log_streams_cut=streams_cut)
    return run_virtually(lambda: _measure(readings, hours * 3600))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hours", type=float, default=2)
    for streams_cut in (False, True):
        found = measure(parser.parse_args().hours, streams_cut=streams_cut)
        lags = found.pop("exit lags")
        print(f"{streams_cut=} {found}; {len(lags)} exits, seen after {lags[len(lags) // 2]:.0f} s", end="")
        print(f" (median) and {lags[-1]:.0f} s (most)", flush=True)
