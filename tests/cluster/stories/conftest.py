"""One sandbox for all the stories. Each has nodes of a model of its own, so none needs clearing away."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from moorage.kube.client import connect
from moorage.kube.credentials import Target
from moorage.kube.informer import Informer

STORIES = Path(__file__).parents[3] / "examples" / "stories"


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    folder, moorage = tmp_path_factory.mktemp("stories"), [sys.executable, "-m", "moorage"]
    try:
        subprocess.run([*moorage, "up", "--dir", folder, "--empty", "--detach"], check=True)
        yield folder
    finally:
        subprocess.run([*moorage, "down", "--dir", folder], check=True)
    assert not any("Traceback" in log.read_text() for log in (folder / "logs").glob("*.log"))


class User:
    """A shell in examples/stories, the sandbox's HTTP ports, and a record of what the API server stored."""

    def __init__(self, folder, client, session):
        self.folder, self.client, self.session = folder, client, session
        self.endpoints = json.loads((folder / "endpoints.json").read_text())
        self.watches, self._first, self._history = [], {}, []

    async def run(self, command, code=0):
        pipe, script = asyncio.subprocess.PIPE, f"source {self.folder}/env && {command}"
        child = await asyncio.create_subprocess_exec(
            "bash", "-c", script, cwd=STORIES, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe
        )
        out, err = await child.communicate()
        assert child.returncode == code, (command, out.decode(), err.decode())
        return out.decode()

    async def ask(self, port, path, method="GET", headers=None, **options):
        headers = {"Authorization": f"Bearer {self.endpoints['token']}", **(headers or {})}
        async with self.session.request(
            method, self.endpoints[port] + path, headers=headers, **options
        ) as reply:
            return reply.status, await reply.text()

    async def call(self, function, body, seconds):
        headers = {"function-id": function, "Echo-Seconds": str(seconds)}
        return await self.ask("gateway", "/", "POST", headers, data=body)

    async def dashboard(self, words):
        return json.loads((await self.ask("controller", "/dashboard/view", params={"q": words}))[1])

    async def rentals(self, claims):
        """The cloud's own record of what was rented for these claims."""
        listed = json.loads((await self.ask("cloud", "/simulated/record"))[1])
        return [rental for rental in listed if any(claim.key in rental["name"] for claim in claims)]

    async def record(self, *kinds):
        informers = [Informer(self.client, kind) for kind in kinds]
        for informer in informers:
            await informer.load()
            self._first[informer.kind] = dict(informer.items)
            informer.subscribe(lambda old, new, kind=informer.kind: self._note(kind, old, new))
        self._history.clear()
        self.watches = [asyncio.create_task(informer.run()) for informer in informers]

    def _note(self, kind, old, new):
        # A deletion has no version of its own here, and follows whatever came before it in its watch.
        earlier = (at for at, other, _, _ in reversed(self._history) if other is kind)
        at = int(new.metadata.resource_version) if new else next(earlier, 0)
        self._history.append((at, kind, (new or old).key, new))

    def states(self):
        """The recorded objects, by kind and key, after each write in the API server's order."""
        state = dict(self._first)
        yield dict(state)
        for _, kind, key, item in sorted(self._history, key=lambda event: event[0]):
            state[kind] = {k: v for k, v in (state[kind] | {key: item}).items() if v}
            yield dict(state)


@pytest.fixture
async def user(sandbox):
    async with connect(Target(sandbox / "kubeconfig")) as client, aiohttp.ClientSession() as session:
        opened = User(sandbox, client, session)
        yield opened
        for watch in opened.watches:
            watch.cancel()
        await asyncio.gather(*opened.watches, return_exceptions=True)
        await opened.run("moorage audit")
