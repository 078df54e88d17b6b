"""The page in Chromium, on caches that can hold what an API server would refuse."""

import re
import time

import pytest
from playwright.async_api import expect
from yarl import URL

from moorage.api.k8s.nodes import HOSTNAME
from moorage.api.meta import moment
from moorage.runtime.component import Component
from moorage.runtime.dashboard_rows import (
    FaultRow,
    FunctionRow,
    PoolRow,
    RentalRow,
    RolloutRow,
    TimelineRow,
    TimelineSpan,
    Tone,
)
from tests.support.browser import chromium_page
from tests.support.builders import node, pod
from tests.support.lively import custom
from tests.support.offline import TOKEN, Offline, holding, refused

pytestmark = pytest.mark.slow
NODE_NAMES = ".line .name"
MARKUP = '"><img src=x onerror=alert(1)><b>&amp;'
PARTS = ("table", ".card", "#nodes .boxes", "#timeline", "#waiting", "#cloud", "#rollouts", "#functions")
PARTS += ("#faults", "#teams", "#racks", ".explanation")


class Rude(Component):
    name = "rude"

    def dashboard_rows(self):
        head = (MARKUP, MARKUP, Tone.BAD, MARKUP)
        now = self.runtime.ledger.now
        yield TimelineRow(*head, [TimelineSpan(now, float("inf"), "booked", MARKUP)])
        yield from (
            PoolRow(*head, 1, 0),
            RentalRow(*head, 1, 2),
            RolloutRow(*head, {}),
            FaultRow(*head, now, MARKUP),
            FunctionRow(*head, 0, 1, 2, None),
        )


async def test_a_viewer_signs_in_searches_sees_markup_as_text_and_is_told_of_an_outage():
    offline = Offline()
    offline.runtime.components.append(Rude(offline.runtime))
    offline.add(
        *(node(f"n-{i}", 2) for i in range(40)),
        node(MARKUP, 1, labels={"rack": MARKUP}),
        node("z", 1, model=MARKUP),
    )
    offline.add(
        pod(MARKUP, on="n-30", cards=1, holding=holding("n-30", 0, 4000)),
        refused(pod("w", cards=9, nodeSelector={"is": MARKUP}), MARKUP, MARKUP),
        custom("Team", MARKUP),
        custom("Topology", "default", levels=[{"nodeLabel": "rack"}]),
    )

    offline.queue_waiting_pods()

    async with chromium_page() as page:
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        async with offline.serving() as url:
            await page.goto(url)
            for token, outcome in (("guess", "the token is not valid"), (TOKEN, "Live")):
                await page.get_by_label("Token").fill(token)
                await page.get_by_label("Token").press("Enter")
                await expect(page.get_by_text(outcome, exact=True)).to_be_visible()

            await page.get_by_label("Pages of nodes").get_by_label("Next page").click()
            await expect(page.get_by_label("Pages of nodes")).to_contain_text("of 42")
            await expect(page.locator(NODE_NAMES).first).to_have_text("n-15")
            await page.get_by_label("Search").fill("<b>")
            await expect(page.locator(NODE_NAMES)).to_have_text([MARKUP, "n-30", "z"])
            await page.locator(".line").nth(1).click()
            await page.get_by_role("button", name="default/w").click()
            await expect(page.locator(".explanation")).to_contain_text("To fit")
            for part in PARTS:
                assert MARKUP in "".join(await page.locator(part).all_text_contents()), part
            assert await page.locator("main img, main b").count() == 0

            await page.reload()
            await expect(page.locator("table")).to_contain_text("25% used, 75% free")
            offline.add(pod("twice", on="n-30", cards=1, holding=holding("n-30", 0, 16000)))
            await expect(page.locator("#alarms")).to_contain_text("More runs than fits on 1 card")

        await expect(page.locator("#alarms")).to_contain_text("What you see is from")
        used = page.locator(".tile.used")
        await used.click()
        await expect(page.locator("#alarms")).to_contain_text("filter waits")
        await expect(page.locator("#nodes .note")).to_have_text("3 nodes")
        await expect(used).to_have_attribute("aria-pressed", "false")
        async with offline.serving(URL(url).port):
            await expect(page.locator("#nodes .note")).to_have_text("1 node with used cards")
            await expect(page.locator("#pulse")).to_have_text("Live")
            await page.get_by_text("Sign out").click()
            assert "n-30" not in await page.locator("main").text_content()
    assert all(address.startswith(url) and TOKEN not in address for address in asked)


LONG = "gke-ml-prod-gpu-pool-l4-7f3a9c1e-{}"
CUT_OFF = """() => [...document.querySelectorAll("header *, main *")]
    .filter((one) => !one.closest(".card, .track, .bar, svg, input") && one.clientWidth > 0)
    .filter((one) => one.scrollWidth > one.clientWidth + 12 || one.getBoundingClientRect().right > innerWidth)
    .map((one) => one.outerHTML.slice(0, 120))"""
"""What does not fit its box or the screen. A tile's text and a bar's times are given again in full."""


def busy_fleet():
    fleet = Offline()
    fleet.add(*(node(LONG.format(1000 + i), 4, model="NVIDIA L4") for i in range(20)))
    first = LONG.format(1000)
    terms = {"team": "vision", "gpus": {"count": 2}, "start": "2031-05-04T09:00:00Z"}

    def running(name, namespace, *share):
        manifest = pod(name, namespace=namespace, on=first, cards=1, holding=holding(first, *share))
        manifest["spec"]["activeDeadlineSeconds"] = 3600
        return manifest | {"status": {"phase": "Running", "startTime": moment(time.time())}}

    big = pod("a-" + "very-" * 20 + "big", namespace="cv", cards=4, nodeSelector={HOSTNAME: first})
    fleet.add(
        custom("Team", "vision", namespaces=["cv"], quota={"gpus": 4}),
        running("alone", "cv", 0, 4000, 25),
        running("one", "cv", 1, 4000),
        running("two", "default", 1, 8000),
        refused(big, "no room " * 40 + "x" * 200),
        custom("Commitment", "a-" + "long-" * 12 + "booking", **terms),
    )
    fleet.queue_waiting_pods()
    fleet.runtime.cycle.step()
    return fleet


async def tab_to(page, target):
    for _ in range(80):
        await page.keyboard.press("Tab")
        if await target.evaluate("(one) => one === document.activeElement"):
            return
    pytest.fail(f"Tab does not reach {target}")


async def test_the_keyboard_alone_reaches_everything_and_keeps_its_place_on_a_wide_and_a_narrow_screen():
    offline = busy_fleet()
    async with offline.serving() as url, chromium_page() as page:
        await page.goto(f"{url}#token={TOKEN}&state=odd&nodes=-3&waiting=1e99&past=x&range=y&model=NVIDIA+L4")
        await expect(page.locator("#nodes .note")).to_have_text("20 nodes with L4 cards")
        assert page.url == f"{url}#model=NVIDIA+L4"

        await tab_to(page, page.get_by_role("button", name="very-big"))
        await page.keyboard.press("Enter")
        terms = ["Asked for", "Why it waits", "What to change", "When it starts"]
        await expect(page.locator(".explanation dt")).to_have_text(terms)
        await expect(page.locator(".explanation dd").first).to_contain_text("4 whole GPUs")
        await expect(page.locator(".explanation dd").last).to_have_text(re.compile(r"By \d+ \w+ 20\d\d, "))

        show_all = page.get_by_role("button", name="Show all")
        await tab_to(page, show_all)
        await page.keyboard.press("Enter")
        await expect(page.locator("#nodes .note")).to_have_text("20 nodes")
        await expect(show_all).to_be_focused()

        pager = page.get_by_label("Pages of nodes")
        await tab_to(page, pager.get_by_label("Next page"))
        await page.keyboard.press("Enter")
        await expect(pager).to_contain_text("17\N{EN DASH}20 of 20")
        await expect(pager.get_by_label("Next page")).to_be_focused()
        await page.keyboard.press("Shift+Tab")
        await page.keyboard.press("Space")
        await expect(page.locator(NODE_NAMES).first).to_have_text(LONG.format(1000))

        line = page.get_by_role("button", name=LONG.format(1000))
        await tab_to(page, line)
        await page.keyboard.press("Enter")
        offline.add(node("a-newcomer", 1))
        await expect(page.locator(NODE_NAMES).first).to_have_text("a-newcomer")
        await expect(line).to_be_focused()

        await expect(page.locator(".tile.used")).to_have_text("Used1 cardheld by running pods")
        await expect(line.locator(".card")).to_have_text(["aloneholds 25%", "2 podshold 75%", "free", "free"])
        await expect(page.locator("#nodes table")).to_contain_text("3.9 GiB of memory, 25% of its cores")
        await expect(page.locator("#timeline")).to_contain_text("2 GPU, from 4 May 2031, 09:00")
        for width in (1440, 360):
            await page.set_viewport_size({"width": width, "height": 800})
            assert await page.evaluate(CUT_OFF) == []

        await tab_to(page, page.locator("#teams").get_by_role("button", name="vision"))
        await page.keyboard.press("Enter")
        await expect(page.locator("#team")).to_contain_text("Holds0.5 cards")
        await expect(page.locator("#teams")).to_be_focused()
        assert "default/two" not in await page.locator("main").text_content()

        await page.get_by_text("Sign out").press("Enter")
        for namespace, where, outcome in (
            ("", "#refusal", "name a namespace"),
            ("cv", "#team", "Team vision"),
        ):
            await expect(page.get_by_label("Token")).to_be_focused()
            await page.keyboard.type("person:cv")
            await page.keyboard.press("Tab")
            await page.keyboard.type(f"{namespace}\n")
            await expect(page.locator(where)).to_contain_text(outcome)
        await expect(page.get_by_text("Show the whole fleet")).to_have_count(0)
        assert await page.evaluate(CUT_OFF) == []
