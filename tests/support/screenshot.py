"""Photographs the dashboard of a lively sandbox: `python -m tests.support.screenshot FOLDER`.

`fleet-wide.png` is the one in the docs.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

from tests.support.browser import chromium_page
from tests.support.lively import add_quotas_racks_and_trouble, lively_sandbox

WIDTHS = {"wide": 1440, "narrow": 390}
VIEWS = {"fleet": ("dark", ""), "team": ("light", "&team=speech&why=speech/finetune-0&open=a100-2")}


def half_way(view):
    """The rollout has done one node, and waits for a slow pod to leave the next."""
    cards = (card for node in view["nodes"]["rows"] for card in node["cards"])
    running = all(row["state"] == "Running" for row in view["boards"]["rentals"]["rows"])
    return running and any(holder["role"] == "leaving" for card in cards for holder in card["holders"])


async def photograph(address, folder):
    for view, (colours, choices) in VIEWS.items():
        async with chromium_page(color_scheme=colours) as page:
            await page.goto(address + choices)
            await page.locator("dl.explanation" if "why=" in choices else ".line").first.wait_for()
            for size, width in WIDTHS.items():
                await page.set_viewport_size({"width": width, "height": 900})
                await page.screenshot(path=folder / f"{view}-{size}.png", full_page=True)


async def main(folder):
    with tempfile.TemporaryDirectory() as state:
        async with lively_sandbox(Path(state), "--set=dashboard.sampleSeconds=1") as sandbox:
            await sandbox.until(half_way)
            await add_quotas_racks_and_trouble(sandbox)
            await photograph(sandbox.endpoints["dashboard"], folder)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
