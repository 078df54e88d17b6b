"""The dashboard on an in-memory ledger of 5,000 nodes, 40,000 cards and 50,000 running pods.

    python -m benchmarks.dashboard [SCREENSHOT]

A fifth of the nodes have a slot. For each case it prints the time to answer and the longest time for which
the event loop was held, both in CPU time; and then what Chromium takes, by the clock.
"""

import argparse
import asyncio
import gc
import time

import msgspec

from moorage.dashboard.pages import ViewQuery
from moorage.dashboard.scope import Scope
from moorage.ledger.amounts import Amounts, Share
from moorage.ledger.claims import Claim, Owner, Preemptibility
from moorage.runtime.pacing import pace
from tests.support.browser import chromium_page
from tests.support.builders import node, pod
from tests.support.offline import TOKEN, Offline, holding, refused

NODES, PODS_PER_NODE, WAITING = 5000, 10, 10_000
MODELS = ("NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "NVIDIA H200")


def running(index, number, mib=40960):
    name = f"node-{index}"
    held = holding(name, number % 6, mib)
    return pod(f"job-{index}-{number}", namespace=f"team-{index % 12}", on=name, mib=mib, holding=held)


def large_fleet():
    fleet = Offline()
    for index in range(NODES):
        name = f"node-{index}"
        fleet.add(node(name, 8, 81920, MODELS[index % 3], unschedulable=index % 50 == 7))
        fleet.add(*(running(index, number) for number in range(PODS_PER_NODE)))
        if index % 5 == 0:
            card, owner = Amounts({}, {f"GPU-{name}-7": Share(81920, 100, 1)}), Owner("Reservation", "", name)
            fleet.runtime.ledger.put(
                Claim(
                    name,
                    owner,
                    name,
                    card,
                    running=False,
                    preemptibility=Preemptibility.MOVABLE,
                    slot_group="a",
                    team="a",
                )
            )
    # As the controller does, once it has listed everything.
    gc.freeze()
    return fleet


async def measure(title, work):
    task, longest = asyncio.ensure_future(work), 0.0
    began = last = time.thread_time()
    while not task.done():
        await asyncio.sleep(0)
        longest, last = max(longest, (now := time.thread_time()) - last), now
    size = len(msgspec.json.encode(task.result())) / 1000
    print(
        f"{title:36} {1000 * (last - began):6.0f} ms, longest hold {1000 * longest:4.1f} ms, {size:3.0f} kB"
    )
    # Let the viewer rest, so that the next case does not wait for it.
    await asyncio.sleep(2)


async def crowd(viewer, viewers=32, seconds=10):
    async def look():
        while time.monotonic() < began + seconds:
            await viewer.view(ViewQuery(q="job-4"))

    began, cpu = time.monotonic(), time.thread_time()
    await asyncio.gather(*(look() for _ in range(viewers)))
    share = (time.thread_time() - cpu) / (time.monotonic() - began)
    print(f"{f'{viewers} viewers that never pause':36} {share:6.0%} of the loop's time")


async def in_chromium(fleet, screenshot):
    async with fleet.serving() as url, chromium_page() as page:
        for title, action, shown in (
            ("open", lambda: page.goto(f"{url}#token={TOKEN}"), "node-15"),
            ("next page", page.get_by_label("Pages of nodes").get_by_label("Next page").click, "node-31"),
            ("search", lambda: page.get_by_label("Search").fill("job-4321-"), "node-4321"),
        ):
            await asyncio.sleep(1)
            began = time.monotonic()
            await action()
            await page.locator(".line .name").get_by_text(shown, exact=True).wait_for()
            took, elements = time.monotonic() - began, await page.locator("*").count()
            print(f"{f'Chromium: {title}':36} {1000 * took:6.0f} ms, {elements} elements")
            if screenshot and title == "open":
                await page.screenshot(path=screenshot, full_page=True)


async def measure_all(screenshot):
    fleet = large_fleet()
    viewer = fleet.viewer
    await measure("first view", viewer.view(ViewQuery()))
    await measure("nothing changed", viewer.view(ViewQuery()))
    fleet.add(*(running(index, 0, 20480) for index in range(200)))
    await measure("200 hosts changed", viewer.view(ViewQuery()))
    await measure("first search", viewer.view(ViewQuery(q="job-4321")))
    await measure("later search", viewer.view(ViewQuery(q="job-1234")))
    fleet.add(*(refused(pod(f"waiting-{i}", cards=8), "0/5000 nodes fit") for i in range(WAITING)))
    await measure(f"{WAITING} pods waiting", viewer.view(ViewQuery()))
    await measure("the same pods still wait", viewer.view(ViewQuery()))
    team = Scope.of_namespace(fleet.runtime, "team-1")
    await measure("the view of one team in twelve", viewer.view(ViewQuery(), team))
    await measure("first sample for the charts", pace(viewer.samples.take()))
    await measure("a later sample", pace(viewer.samples.take()))
    await crowd(viewer)
    await in_chromium(fleet, screenshot)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("screenshot", nargs="?", help="a .png file to save the page to")
    asyncio.run(measure_all(parser.parse_args().screenshot))


if __name__ == "__main__":
    main()
