"""Photographs the dashboard of a lively sandbox: `python -m tests.support.screenshot FILE`."""

import asyncio
import sys
import tempfile
from pathlib import Path

from tests.support.browser import chromium_page
from tests.support.lively import lively_sandbox


def half_way(view):
    """The rollout has done one node, and waits for a slow pod to leave the next."""
    cards = (card for node in view["nodes"]["rows"] for card in node["cards"])
    running = all(row["state"] == "Running" for row in view["boards"]["rentals"]["rows"])
    return running and any(holder["role"] == "leaving" for card in cards for holder in card["holders"])


async def main(file):
    with tempfile.TemporaryDirectory() as folder:
        async with lively_sandbox(Path(folder)) as sandbox, chromium_page(color_scheme="dark") as page:
            await sandbox.until(half_way)
            await page.goto(sandbox.endpoints["dashboard"])
            await page.get_by_text("Live", exact=True).wait_for()
            await page.screenshot(path=file, full_page=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
